import errno
import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, assert_same_weights, swap, sweep, task_with, tiny, train

import lihr_utils as lihr
from lihr_utils.runs import formats
from lihr_utils.runs import recording as training
from lihr_utils.runs.machine import name_in_cpuinfo
from lihr_utils.runs.store import Store
from lihr_utils.runs.trainer import Trainer

FORMAT_1 = Path(__file__).parent / "data" / "store-format-1"


@pytest.fixture
def steps_trained(monkeypatch):
    """The steps that real runs take, leaving out the trial steps of the time estimate."""
    steps, real = [], Trainer.take_step

    def take_step(trainer):
        if trainer.curve:
            steps.append(trainer.step)
        real(trainer)

    monkeypatch.setattr(Trainer, "take_step", take_step)
    return steps


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sweep_keeps_its_order_and_trains_each_run_once(tmp_path, steps_trained):
    stored = train(tiny(seed=1), tmp_path)
    runs = sweep([tiny(seed=2), tiny(seed=1), tiny(seed=2)], tmp_path)
    assert [run.config.seed for run in runs] == [2, 1, 2]
    assert len(steps_trained) == 40
    assert_identical(runs[1], stored)
    assert sweep([], tmp_path) == []


@pytest.mark.parametrize("first_budget", [10, 12])
@pytest.mark.parametrize("method", ["lihr_rand", "dropout", "grok_transfer"])
def test_a_higher_budget_continues_a_censored_run(
    method, first_budget, tmp_path, steps_trained, device
):
    short = train(tiny(method=method, max_steps=first_budget), tmp_path, device)
    continued = train(tiny(method=method), tmp_path, device)
    assert steps_trained == list(range(20))
    assert_identical(continued, train(tiny(method=method), device=device))
    assert_identical(short, train(tiny(method=method, max_steps=first_budget), tmp_path))


def test_a_lower_budget_does_not_see_past_itself(tmp_path):
    train(tiny(), tmp_path)
    assert_identical(train(tiny(max_steps=12), tmp_path), train(tiny(max_steps=12)))


def test_a_run_that_stopped_by_itself_serves_every_budget_that_covers_it(tmp_path, steps_trained):
    ended = train(tiny(lr=1e30), tmp_path)
    assert train(tiny(lr=1e30, max_steps=900), tmp_path).id == ended.id
    assert len(steps_trained) == 5
    assert train(tiny(lr=1e30, max_steps=3), tmp_path).id != ended.id


DAMAGE = {
    "cut record": ("record.json", lambda data: data[:100]),
    "edited outcome": ("record.json", lambda data: data.replace(b"censored", b"grokked")),
    "not an object": ("record.json", lambda data: b"[]"),
    "binary": ("record.json", lambda data: b"\xff\xfe\x00"),
    "cut curve": ("history.csv", lambda data: b"".join(data.splitlines(keepends=True)[:-1])),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_record_is_named_set_aside_and_trained_again(kind, tmp_path):
    name, damage = DAMAGE[kind]
    expected, run = train(tiny()), train(tiny(), tmp_path)
    (path,) = tmp_path.rglob(name)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=f"{run.config.trajectory_id}.* is damaged"):
        assert_identical(train(tiny(), tmp_path), expected)
    (kept,) = tmp_path.glob(f"*/20.damaged-*/{name}")
    assert kept.read_bytes() == damaged
    assert len(lihr.load_runs(tmp_path)) == 1


def test_windows_line_endings_are_no_damage(tmp_path):
    run = train(tiny(), tmp_path)
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.csv")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert_identical(lihr.load_runs(tmp_path)[0], run)


@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:-4] + b"\0\0\0\1"])
def test_a_damaged_state_is_not_resumed_from(damage, tmp_path):
    train(tiny(max_steps=10), tmp_path)
    (path,) = tmp_path.rglob("state.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="state.safetensors is damaged"):
        assert_identical(train(tiny(), tmp_path), train(tiny()))
    assert list(tmp_path.rglob("state.safetensors.damaged-*"))


def test_a_record_from_a_later_release_is_left_alone(tmp_path):
    train(tiny(), tmp_path)
    (path,) = tmp_path.rglob("record.json")
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        train(tiny(), tmp_path)


def test_a_run_that_this_copy_cannot_read_or_rebuild_is_named_and_the_rest_open(tmp_path):
    sound, newer, unreadable, foreign = sweep([tiny(seed=seed) for seed in range(4)], tmp_path)
    (newer._folder / "record.json").write_text(json.dumps({"format_version": 99}))
    (unreadable._folder / "history.csv").unlink()
    (unreadable._folder / "history.csv").mkdir()  # not even root can read this
    fields = foreign.record | {"config": foreign.settings | {"method": "asam"}}
    formats.write_record(foreign._folder, fields, foreign._curve)
    with pytest.warns(UserWarning, match="left out|without its config") as caught:
        runs = {run.id: run for run in lihr.load_runs(tmp_path)}
    said = [str(warning.message) for warning in caught]
    for run, cause in ((newer, "Upgrade"), (unreadable, "cannot be read"), (foreign, "'asam'")):
        assert any(run.config.trajectory_id in text and cause in text for text in said)
    assert runs.keys() == {sound.id, foreign.id}
    assert_identical(runs[foreign.id], foreign)
    assert set(lihr.to_frame(runs.values())["arm"]) == {"Weight decay", "asam"}


def test_retrained_weights_stay_out_of_a_folder_that_git_tracks(tmp_path, steps_trained):
    (tmp_path / "run_all.sh").touch()
    (tmp_path / "notebooks").mkdir()
    train(tiny(), tracked := tmp_path / "results" / "small" / "runs")
    before = contents(tracked)
    with pytest.warns(UserWarning, match="retraining"):
        first = lihr.load_runs(tracked)[0].model(step=3)
    assert_same_weights(lihr.load_runs(tracked)[0].model(step=3), first)
    assert (contents(tracked), len(steps_trained)) == (before, 23)
    assert len(contents(tracked.parent / "local")) == 1


def test_retraining_shows_its_progress_and_a_departure_gives_both_accuracies(monkeypatch, capsys):
    run = train(tiny())
    true = run._curve[2]["test_acc"]
    run._curve[2] |= {"test_loss": 9.0, "test_acc": 0.706}  # as other hardware might have it
    monkeypatch.setattr("lihr_utils.runs.run.seconds_per_step", lambda *_: 60.0)
    monkeypatch.setattr("lihr_utils.runs.retraining.REPORT_EVERY_SECONDS", 0)
    monkeypatch.setattr("lihr_utils.screen.LOG_EVERY_SECONDS", 0)
    both = f"At step 10 its held-out accuracy is {true:.1%}, and the record's 70.6%"
    with pytest.warns(UserWarning, match="about 12 min"), pytest.warns(UserWarning, match=both):
        run.model(12)
    assert "at step 6 of 12" in capsys.readouterr().err
    with pytest.warns(UserWarning, match=both):
        run.model(12)


def test_a_store_of_format_1_opens_whole(tmp_path):
    store = shutil.copytree(FORMAT_1, tmp_path / "store")
    (run,) = lihr.load_runs(store)
    assert (run.config.method, run.config.width, run.status) == ("lihr_rand", 4, "censored")
    assert run.history["step"].tolist() == [0, 5, 10]
    task = run.config.build_task()
    loss = torch.nn.functional.cross_entropy(run.model()(task.test_inputs), task.test_labels)
    assert loss.item() == pytest.approx(run.history["test_loss"].iloc[-1], rel=1e-5)
    _, notes = formats.read_tensors(next(store.rglob("state.safetensors")))
    assert notes["step"] == 10


def test_records_of_older_numerics_open_as_superseded_and_are_not_reused(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        for module in ("config", "recording"):
            earlier.setattr(f"lihr_utils.runs.{module}.NUMERICS_VERSION", 0)
        old_id = train(tiny(), tmp_path).id
    assert train(tiny(), tmp_path).id != old_id
    runs = {run.superseded: run for run in lihr.load_runs(tmp_path)}
    assert_identical(runs[True], runs[False])
    with pytest.raises(ValueError, match="superseded"):
        runs[True].model(step=5)


def test_a_run_of_a_task_from_a_cell_opens_without_that_task(tmp_path):
    run = train(tiny(task=task_with(swap), method="lihr_rand"), tmp_path)
    (loaded,) = lihr.load_runs(tmp_path)
    assert loaded.config is None
    assert_identical(loaded, run)


def test_fresh_retrains_once_and_deletes_nothing(tmp_path, steps_trained):
    train(tiny(max_steps=10), tmp_path)
    train(tiny(), tmp_path)
    before = set(contents(tmp_path).values())
    steps_trained.clear()
    fresh = Store(tmp_path, fresh_since=time.time())
    train(tiny(), fresh)
    train(tiny(), fresh)
    assert steps_trained == list(range(20))
    assert before <= set(contents(tmp_path).values())


def test_committed_records_are_read_and_never_written(tmp_path, steps_trained):
    committed = tmp_path / "committed"
    train(tiny(), committed)
    before = contents(committed)
    stored, _ = sweep([tiny(), tiny(seed=1)], Store(tmp_path / "local", committed))
    assert len(steps_trained) == 40
    with pytest.warns(UserWarning, match="retraining"):
        stored.model(step=3)
    assert contents(committed) == before


def test_a_record_is_written_even_if_the_weights_find_no_room(tmp_path, monkeypatch):
    def no_room(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(training, "write_tensors", no_room)
    with pytest.raises(OSError, match="No space left"):
        sweep([tiny(), tiny(seed=1)], tmp_path)
    assert [run.id for run in lihr.load_runs(tmp_path)] == [tiny().run_id]


def test_a_store_must_be_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="must be a folder"):
        train(tiny(), tmp_path / "file")
    for store in (2, ""):
        with pytest.raises(ValueError, match="must be the path of a folder"):
            train(tiny(), store)
    with pytest.raises(ValueError, match="no such folder"):
        lihr.load_runs(tmp_path / "missing")


def test_an_interrupted_fresh_run_leaves_the_old_record_in_use_and_resumes(
    tmp_path, steps_trained, monkeypatch
):
    old = train(tiny(), tmp_path)
    fresh = Store(tmp_path, fresh_since=time.time())
    time.sleep(0.05)  # the file system's clock is coarser than this one
    real = Trainer.take_step

    def interrupt(trainer):
        if trainer.step == 12:
            raise KeyboardInterrupt
        real(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(training, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(Trainer, "take_step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(tiny(), fresh)
    assert [run.record for run in lihr.load_runs(tmp_path)] == [old.record]
    steps_trained.clear()
    assert train(tiny(), fresh).record["finished"] > old.record["finished"]
    assert steps_trained == list(range(12, 20))
    assert len(list(tmp_path.glob("*/20.*/record.json"))) == 1


def test_a_damaged_record_is_named_once(tmp_path):
    train(tiny(), tmp_path)
    next(tmp_path.rglob("record.json")).write_text("{")
    with pytest.warns(UserWarning, match="is damaged") as caught:
        sweep([tiny()], tmp_path)
    assert len(caught) == 1


def test_a_transform_that_was_changed_in_place_gets_a_new_run(tmp_path):
    swapping = [True]
    task = task_with(lambda x, generator: swap(x, generator) if swapping[0] else x)
    config = tiny(task=task, method="lihr_rand")
    first = train(config, tmp_path)
    swapping[0] = False
    assert train(config, tmp_path).id != first.id


def test_retrained_weights_are_returned_even_if_they_cannot_be_stored(tmp_path, monkeypatch):
    def read_only(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    run = train(tiny(), tmp_path)
    monkeypatch.setattr("lihr_utils.runs.run.write_tensors", read_only)
    with pytest.warns(UserWarning, match="retraining|not stored") as caught:
        assert_same_weights(run.model(10), train(tiny(max_steps=10)).model())
    assert "Read-only" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("flags", "name"), [("avx2", "A CPU"), ("avx2 hypervisor", "A CPU (family 25, model 1)")]
)
def test_a_virtual_cpu_is_named_by_its_generation(flags, name):
    core = f"cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: A CPU\nbugs\t:\nflags\t\t: {flags}\n\n"
    assert name_in_cpuinfo(core * 2) == name
    assert name_in_cpuinfo("processor\t: 0\nFeatures\t: fp asimd\n") is None
