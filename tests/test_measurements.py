"""The notebooks' measurements: their values, how they are stored, and how they are reported."""

import json
import math
import os
import shutil
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from helpers import PROJECT, approx, assert_same_weights, made_up, tiny, train
from scipy import stats

import lihr_utils as lihr
from lihr_utils.cli import publish
from lihr_utils.runs import formats, measures
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.store import Store
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.runs.subject import Subject
from lihr_utils.runs.trainer import Trainer
from lihr_utils.study.correlation import kendall
from lihr_utils.study.folders import NOTEBOOK_NUMBER, Folders
from lihr_utils.study.origins import by_profile
from lihr_utils.study.study import Study
from lihr_utils.tasks.partners import different_label_partners

DATA = Path(__file__).parent / "data"
GOLDEN = DATA / f"golden-measures-{measures.MEASURES_VERSION}.json"
CPU = torch.device("cpu")
SHARPNESS = {"examples": 16, "m": 8, "probes": 3, "alpha": 0.4}
SHARPNESS |= {"rho_average": 0.05, "rho_inf": 0.002, "rho_2": 0.1}


@pytest.fixture(scope="module")
def run():
    return train(tiny(p=5, width=4, heads=1, layers=1, lr=0.02, max_steps=60))


def subject_of(run):
    return Subject(run.model().double(), run.config, CPU)


def test_measures_move_only_with_their_version(tmp_path):
    # Stored weights, since trained ones would differ between CPUs.
    (run,) = lihr.load_runs(shutil.copytree(DATA / "store-format-1", tmp_path / "store"))
    values = {
        "along": measures.along_direction(subject_of(run), "different", 0.4, True, 0.01, 8, 3),
        "bounds": measures.bounds(subject_of(run), 8, 2, 6),
        "spectra": measures.spectra(subject_of(run), 3, 0.5, 4, 1),
        "sharpness": measures.sharpness(subject_of(run), **SHARPNESS),
    }
    flat = {
        f"{measure}/{name}": float(np.sum(np.square(value)) if isinstance(value, list) else value)
        for measure, each in values.items()
        for name, value in each.items()
        if not name.endswith(("seconds", "drift", "residual"))
    }
    if os.environ.get("NEW_GOLDEN") and not GOLDEN.exists():
        GOLDEN.write_text(json.dumps(flat, indent=1) + "\n")
    assert flat == pytest.approx(json.loads(GOLDEN.read_text()), rel=0.02, abs=1e-4)


def test_the_theorems_measure_and_the_gap_agree_with_dense_hessians(run, monkeypatch):
    monkeypatch.setattr(Subject, "mix", lambda self, _: lambda batch, generator: batch)
    model, task, clip = run.model().double(), run.config.build_task(), 2 * math.log(5)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    weights, start = (
        torch.nn.utils.parameters_to_vector(m.parameters()).detach().double()
        for m in (model, initial_model(run.config))
    )

    def loss(flat, x, y):
        parts = flat.split([shape.numel() for shape in shapes.values()])
        named = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        losses = reference.cross_entropy(reference.logits(named, x, heads=1), y)
        return losses.clamp(max=clip).mean()

    def form(matrix, vector):
        values, vectors = torch.linalg.eigh(matrix)
        return values.clamp(min=0) @ (vector @ vectors) ** 2

    x, y = task.train_inputs, task.train_labels
    hessians = [torch.func.hessian(loss)(weights, x[[i]], y[[i]]) for i in range(3)]
    values = measures.bounds(subject_of(run), examples=3, single_examples=3, steps=2 * len(weights))
    for name, vector in {"w": weights, "moved": weights - start}.items():
        each, mean = sum(form(H, vector) for H in hessians) / 3, form(sum(hessians) / 3, vector)
        assert values[f"each_{name}"] == approx((clip * each / len(x)).sqrt(), rel=1e-4)
        assert values[f"mean_{name}"] == approx((clip * mean / len(x)).sqrt(), rel=1e-4)
    gap = loss(weights, task.test_inputs, task.test_labels) - loss(weights, x, y)
    assert values["gap"] == approx(gap)


def test_rescaling_moves_the_measures_that_it_should(run):
    plain, values, logits = (
        measures.sharpness(subject_of(run), **SHARPNESS, **change)
        for change in ({}, {"value_scale": 8}, {"logit_scale": 2})
    )
    assert plain["error"] == values["error"] == logits["error"]
    assert plain["error"] == approx(1 - run.history["test_acc"].iloc[-1])
    assert values["top"] != approx(plain["top"], rel=0.1)
    for name in ("average", "worst_inf", "worst_2"):
        assert values[name] == approx(plain[name])
        assert logits[name] != approx(plain[name], rel=0.05)
        assert logits[f"{name}_normalised"] == approx(plain[f"{name}_normalised"])


def test_a_partner_of_another_label_is_uniform_over_all_such_training_inputs():
    task, generator = lihr.modular_task("add", p=5), torch.Generator().manual_seed(0)
    for label in task.train_labels.unique():
        drawn = different_label_partners(task, label.repeat(3000), generator)
        counts = Counter(map(tuple, drawn.tolist()))
        assert set(counts) == set(
            map(tuple, task.train_inputs[task.train_labels != label].tolist())
        )
        assert stats.chisquare(list(counts.values())).pvalue > 1e-3


calls = []


def weight_sum(subject, factor):
    calls.append(factor)
    if factor < 0:
        raise ArithmeticError("negative")
    return {"sum": factor * sum(weight.sum().item() for weight in subject.model.parameters())}


@pytest.fixture
def study(tmp_path):
    calls.clear()
    return Study("smoke", train=True, device="cpu", workers=1, results=tmp_path)


def test_a_measurement_is_made_once_and_then_needs_no_weights(study):
    run = train(tiny(checkpoint_every=10), study.store)

    def measure():
        variants = [{"factor": factor} for factor in (1, 2, 2)]
        return study.measure(weight_sum, [run], at=[0, 10, 99], variants=variants)

    first = measure()
    assert first["sum"][0] == approx(sum(w.sum().item() for w in run.model(0).parameters()))
    assert first["test_loss"].tolist()[::3] == run.history["test_loss"][[0, 2]].tolist()
    for path in study.store.root.rglob("*.safetensors"):
        path.unlink()
    pd.testing.assert_frame_equal(measure(), first)
    assert len(calls) == 4


def test_missing_checkpoints_are_retrained_in_one_go(study, monkeypatch):
    run = train(tiny(checkpoint_every=5), study.store)
    expected = run.model(5)
    for path in study.store.root.rglob("*.safetensors"):
        path.unlink()
    steps, real = [], Trainer.take_step
    monkeypatch.setattr(Trainer, "take_step", lambda trainer: (steps.append(1), real(trainer)))
    measured = study.measure(weight_sum, [run], every=15, factor=1)
    assert (len(steps), measured["step"].tolist()) == (20, [0, 15, 20])
    assert not measured["replicate"].any()
    assert_same_weights(run.model(5), expected)


def test_weights_that_depart_from_the_record_are_owned_up_to(study):
    run = train(tiny(), study.store)
    run._curve[1]["test_loss"] += 0.01  # as other hardware would have it
    stamp = by_profile(study.measure(weight_sum, [run], at=10, factor=1), "smoke")["smoke"]
    assert "1 of 1 measurements made on retrained weights that depart" in stamp
    with pytest.warns(UserWarning, match="replicate"):
        run.model(10)


def test_replicates_are_counted_among_the_measurements_that_were_made():
    frame = pd.DataFrame({"id": list("abc"), "seed": 0, "replicate": [True, False, False]})
    stamp = by_profile(frame.assign(status=["measured", "measured", "not run"]), "smoke")["smoke"]
    assert "1 of 3 measurements not run; 1 of 2 measurements made on retrained" in stamp


def test_a_replicate_is_shown_with_its_own_losses_and_accuracies(study):
    run = train(tiny(), study.store)
    (row,) = (row for row in run._curve if row["step"] == 10)
    true = {name: row[name] for name in ("train_loss", "test_loss", "test_acc")}
    row |= {"train_loss": 7.0, "test_loss": 8.0, "test_acc": 0.987}  # as on other hardware
    evaluated, between = study.measure(weight_sum, [run], at=[10, 12], factor=1).to_dict("records")
    assert [evaluated["replicate"], between["replicate"]] == [True, True]
    assert {name: evaluated[name] for name in true} == true
    assert math.isnan(between["test_acc"])


def test_a_replicate_that_groks_sooner_is_still_trained_to_the_step_asked_for(study, monkeypatch):
    run = train(tiny(eval_every=1), study.store)
    expected = run.model(20)
    for path in study.store.root.rglob("*.safetensors"):
        path.unlink()
    real, grokked = Trainer._metrics, {"test_acc": 1.0, "test_loss": 0.0}
    monkeypatch.setattr(Trainer, "_metrics", lambda trainer: real(trainer) | grokked)
    with pytest.warns(UserWarning, match="retraining|At step 20 its held-out accuracy is 100"):
        assert_same_weights(run.model(20), expected)


def test_what_is_missing_or_diverged_is_a_row_and_a_failure_spares_the_rest(study):
    run, diverged = train(tiny(), study.store), train(tiny(lr=1e30), study.store)
    with pytest.raises(RuntimeError, match=r"1 measurement.* failed.*ArithmeticError: negative"):
        study.measure(weight_sum, [run], variants=[{"factor": -1}, {"factor": 1}])
    runs = lihr.to_frame([run, diverged, made_up("not run"), run, run])
    runs["mine"] = [20, 5, 5, 10, math.nan]
    measured = study.measure(weight_sum, runs, at="mine", stored_only=True, factor=1)
    statuses = ["measured", "diverged", "not run", "not run", "never reached"]
    assert measured["status"].tolist() == statuses
    assert measured["sum"].notna().tolist() == [True, False, False, False, False]
    stamp = by_profile(measured, "smoke")["smoke"]
    assert "2 of 5 measurements not run; 1 of 5 measurements lost" in stamp


@pytest.mark.parametrize(
    ("measure", "arguments", "message"),
    [
        ("bonds", {}, "Did you mean 'bounds'"),
        ("bounds", {"examples": 1}, "do not fit bounds: missing a required argument"),
        (weight_sum, {"factor": 1, "at": "step_to_fit"}, "Did you mean 'steps_to_fit'"),
        (weight_sum, {"factor": 1, "at": 1, "every": 1}, "give one of them"),
        (weight_sum, {"factor": 1, "every": 0}, "every=0"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_measured(study, measure, arguments, message):
    with pytest.raises(ValueError, match=message):
        study.measure(measure, [made_up("censored")], **arguments)


def test_a_built_in_measure_has_its_columns_even_where_nothing_is_measured(study):
    for measure, names in measures.BUILT_IN.items():
        path = next(PROJECT.glob(f"results/small/runs/*/*/measurements/{measure.__name__}-*"))
        stored = formats.read_measurement(path)
        assert sorted(names) == sorted(stored["values"])
        frame = study.measure(measure.__name__, [made_up("not run")], **stored["settings"])
        assert frame[names].isna().all(axis=None)


def test_a_damaged_measurement_is_set_aside_and_a_retrained_run_gets_its_own(study):
    runs = [train(tiny(), study.store)]
    path = study.store.root / study.measure(weight_sum, runs, factor=1)["file"].item()
    path.write_text(path.read_text().replace('"sum": ', '"sum": 1e9, "was": '))
    with pytest.warns(UserWarning, match="is damaged"):
        assert study.measure(weight_sum, runs, factor=1)["sum"].item() < 1e9
    assert list(path.parent.glob("*.damaged-*"))
    again = train(tiny(), Store(study.store.root, fresh_since=time.time()))
    assert Measurement(weight_sum, again, factor=1).find(study.store) is None


def test_published_measurements_redraw_from_the_committed_folder_alone(
    study, tmp_path, monkeypatch
):
    run = train(tiny(), study.store)
    study.measure(weight_sum, [run], factor=5)
    monkeypatch.setenv(NOTEBOOK_NUMBER, "99")
    drawn = study.measure(weight_sum, [run], factor=1)
    folders = Folders(study.folders.home, tmp_path / "tracked")
    publish.publish_runs(folders, {run.id})
    assert publish.publish_measurements(folders, [Path("99_notebook.py")]) == 1
    shutil.rmtree(study.store.root)
    study.store, study.train = Store(study.store.root, folders.committed_runs), False
    redrawn = study.measure(weight_sum, [train(tiny(), study.store)], factor=1)
    pd.testing.assert_frame_equal(redrawn.drop(columns="run"), drawn.drop(columns="run"))


def test_a_measurement_of_format_1_opens_and_a_later_one_is_refused(tmp_path):
    found = formats.read_measurement(DATA / "measurement-format-1.json")
    assert (found["measure"], found["values"]["trace_stderr"] > 0) == ("along_direction", True)
    (tmp_path / "later.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="Upgrade"):
        formats.read_measurement(tmp_path / "later.json")


def test_the_interval_of_tau_is_scipys_bootstrap_ties_included():
    rng = np.random.default_rng(1)
    x = rng.integers(3, size=40)
    y = x + rng.normal(size=40)
    reference = stats.bootstrap(
        (x, y),
        lambda a, b: stats.kendalltau(a, b).statistic,
        n_resamples=1500,
        paired=True,
        vectorized=False,
        method="percentile",
        rng=rng,
    )
    tau = kendall(x, y)
    assert (tau.low, tau.high) == pytest.approx(tuple(reference.confidence_interval), abs=0.03)
    assert str(kendall([1, 2, 3, 4], [1, 3, 2, 4])) == "0.67"
    assert str(kendall([1, 1, 1, 1], [1, 2, 3, 4])) == str(kendall([1, 2], [1, 2])) == "undefined"
