import json
import shutil

import pytest
from helpers import PROJECT, assert_identical, sweep, tiny, train

import lihr_utils as lihr
from lihr_utils import cli
from lihr_utils.methods.optimizers import OPTIMIZERS, adamw
from lihr_utils.runs import machine, merging
from lihr_utils.runs.formats import write_measurement
from lihr_utils.runs.recording import StoredTraining
from lihr_utils.runs.store import Store, open_store
from lihr_utils.runs.trainer import Trainer


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def adamw_of_another_machine(weights, lr, decay, betas):
    return adamw(weights, lr, decay, (0.9, 0.97))


@pytest.fixture
def merge(capsys):
    def merge(*arguments, status=0):
        assert cli.main(["merge", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return merge


def test_one_id_from_two_machines_is_a_replicate_and_nothing_is_overwritten(
    tmp_path, merge, monkeypatch
):
    here, there, third = (tmp_path / name for name in ("here", "over there", "third"))
    ours, _ = sweep([tiny(), tiny(seed=1)], here)
    shutil.copytree(here / tiny(seed=1).trajectory_id, there / tiny(seed=1).trajectory_id)
    monkeypatch.setattr(machine, "_cpu_name", lambda: "Another CPU")
    monkeypatch.setitem(OPTIMIZERS, "adamw", adamw_of_another_machine)
    theirs, new = sweep([tiny(), tiny(seed=2)], there)
    before, source = contents(here), contents(there)

    said = merge(there, "--into", here)
    assert all(f"1 {kind}" in said for kind in ("new", "replicates", "there already"))
    assert before.items() <= (after := contents(here)).items()
    assert "3 there already" in merge(there, "--into", here)
    assert (contents(here), contents(there)) == (after, source)

    merge(here, "--into", third)
    for store in (here, third):
        runs = {run.id: run for run in lihr.load_runs(store)}
        assert len(runs) == 3
        assert_identical(runs[new.id], new)
        assert_identical(runs[ours.id], ours)
        (replicate,) = runs[ours.id].replicates
        assert replicate.record["machine"]["hardware"] == "Another CPU"
        assert_identical(replicate, theirs)
        assert not replicate.history.equals(ours.history)
        assert runs[new.id].replicates == []


def test_a_local_start_is_set_aside_and_not_mixed_with_the_merged_run(tmp_path, merge):
    here, there = open_store(tmp_path / "here"), tmp_path / "there"
    begun = StoredTraining(here, tiny(checkpoint_every=3), machine.resolve_device("cpu"), print)
    begun.trainer.run(begun.after_step, until=4)
    begun.save_state()
    assert "1 unfinished" in merge(here.root, "--into", tmp_path / "empty")
    earlier = contents(here.folder(tiny()))

    train(tiny(), there)
    with here.lock(tiny()):
        assert "being trained here" in merge(there, "--into", here.root, status=1)
    assert contents(here.folder(tiny())) == earlier
    merge(there, "--into", here.root)
    assert contents(here.folder(tiny())) == contents(open_store(there).folder(tiny()))
    assert contents(next(here.root.glob("*/20.replaced-*"))) == earlier


def test_a_run_that_cannot_be_read_is_named_and_the_rest_are_merged(tmp_path, merge):
    here, there = tmp_path / "here", tmp_path / "there"
    sound, damaged = sweep([tiny(), tiny(seed=1)], there)
    path = damaged._folder / "record.json"
    (damaged._folder / "step-5.safetensors").mkdir()  # not even root can read this
    assert f"{damaged._folder}, which is unreadable" in merge(there, "--into", here, status=1)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade" in merge(there, "--into", here, status=1)
    path.write_text("{")
    assert f"{damaged._folder}, which is damaged" in merge(there, "--into", here, status=1)
    assert [run.id for run in lihr.load_runs(here)] == [sound.id]
    assert "no such folder" in merge(tmp_path / "nowhere", "--into", here, status=2)
    assert "holds no run" in merge(tmp_path, "--into", here, status=2)


def test_a_profiles_folder_brings_both_layers_with_their_measurements(tmp_path, merge, monkeypatch):
    source = tmp_path / "copy"
    committed = train(tiny(), source / "runs")
    layered = Store(source / "local" / "runs", source / "runs")
    train(tiny(seed=1), layered)
    write_measurement(layered.folder(tiny()) / "measurements" / "a.json", {"values": 1})
    (layered.folder(tiny()) / "measurements" / "damaged.json").write_text("{")
    monkeypatch.setattr(Trainer, "run", None)  # nothing may be trained from here on

    assert "2 new" in merge(source, "--profile", "smoke", "--results", tmp_path / "results")
    store = tmp_path / "results" / "smoke" / "runs"
    assert_identical(train(tiny(), store), committed)
    assert [path.name for path in store.glob("*/20/measurements/*")] == ["a.json"]


def test_a_committed_runs_checkpoints_stay_out_of_a_local_runs_folder(tmp_path, monkeypatch):
    there = open_store(tmp_path / "there")
    train(tiny(), there)
    shutil.copytree(there.root, tmp_path / "committed")
    monkeypatch.setitem(OPTIMIZERS, "adamw", adamw_of_another_machine)
    local = train(tiny(), tmp_path / "local")._folder
    for checkpoint in local.glob("*.safetensors"):
        checkpoint.unlink()
    before = contents(local)
    layered = Store(tmp_path / "local", tmp_path / "committed")
    assert [said for _, said in merging.merge([there.folder(tiny())], layered)] == [merging.KNOWN]
    assert contents(local) == before


def test_a_store_of_format_1_merges(tmp_path, merge):
    sample = PROJECT / "tests" / "data" / "store-format-1"
    merge(sample, "--into", tmp_path)
    assert contents(tmp_path) == contents(sample)
