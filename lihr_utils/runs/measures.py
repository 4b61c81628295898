"""The slow measurements of the notebooks. Each maps a model and its settings to named numbers."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from lihr_utils.curvature.compression import compression_bound
from lihr_utils.curvature.coresets import coreset
from lihr_utils.curvature.directions import invariant_trace, perturbed_loss
from lihr_utils.curvature.estimate import Estimate
from lihr_utils.curvature.hessian import Hessian
from lihr_utils.curvature.objective import LossFn
from lihr_utils.curvature.sharpness import average_sharpness, worst_sharpness
from lihr_utils.curvature.spectrum import positive_form, slq, top_eigenvalues
from lihr_utils.curvature.traces import trace
from lihr_utils.models.transformer import Transformer
from lihr_utils.randomness import keyed_generator
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.subject import Subject, cross_entropy, error_rate
from lihr_utils.tasks.text import GROUPS

MEASURES_VERSION = 1
"""Raise this when a change moves any measurement; the golden values tell you when."""

Values = dict[str, Any]
Measure = Callable[..., Values]

PROBE_BATCH, SCORING_BATCH, GROUP_DRAWS = 128, 2048, 16
DIRECTIONS = ["orbit", "train", "different", "none"]
CLIP_IN_CHANCE_LOSSES, TRACE_PASSES = 2, 8


def _with_error(name: str, estimate: Estimate) -> Values:
    return {name: estimate.value, f"{name}_stderr": estimate.stderr}


def _mean(subject: Subject, loss_fn: LossFn, split: str, direction: str = "none") -> Estimate:
    batches, mix = subject.batches(SCORING_BATCH, None, split), subject.mix(direction)
    draws = 1 if direction == "none" else GROUP_DRAWS
    return perturbed_loss(subject.model, loss_fn, batches, mix, 0, draws, seed=int(split == "test"))


def _scores(subject: Subject, split: str) -> Values:
    """Score the weights anew: retrained ones may not be those of the recorded curve."""
    return {
        "train_loss": _mean(subject, cross_entropy(), "train").value,
        "error": _mean(subject, error_rate, split).value,
    }


def along_direction(
    subject: Subject,
    direction: str,
    alpha: float,
    normalised: bool,
    sigma: float,
    examples: int,
    directions: int,
) -> Values:
    """The trace (Figure 3) and the perturbed loss (Figure 5) at mixed training inputs."""
    batches = subject.batches(PROBE_BATCH, examples)
    problem = subject.model, cross_entropy(alpha, normalised), batches, subject.mix(direction)
    # The error of a ratio between two directions takes their draws to be independent.
    seed = DIRECTIONS.index(direction)
    values = _with_error("trace", invariant_trace(*problem, directions, seed))
    return values | _with_error("loss", perturbed_loss(*problem, sigma, directions, seed))


def bounds(subject: Subject, examples: int, single_examples: int, steps: int) -> Values:
    """√(C·H/n) in four readings, the gaps that it is about, and the compression bound."""
    model, task = subject.model, subject.config.build_task()
    clip = CLIP_IN_CHANCE_LOSSES * math.log(task.num_classes)
    loss_fn, n = cross_entropy(alpha=1.0, clip=clip), len(task.train_inputs)
    values: Values = {"clip": clip, "n": n}

    for name, direction in (("gap", "none"), ("group_gap", "orbit")):
        test, train = (_mean(subject, loss_fn, split, direction) for split in ("test", "train"))
        values[name] = test.value - train.value
    values["group_gap_stderr"] = math.hypot(test.stderr, train.stderr)

    def on_transformed_inputs(size: int, count: int) -> Hessian:
        generator, mix = keyed_generator(0, "bound"), subject.mix("orbit")
        batches = [mix(batch, generator) for batch in subject.batches(size, count)]
        # One example's loss may round to 0. It then adds nothing, and is not worth a warning.
        return Hessian(model, loss_fn, batches, check=size > 1)

    mean = on_transformed_inputs(examples, examples)
    singles = on_transformed_inputs(1, single_examples)
    start = torch.nn.utils.parameters_to_vector(initial_model(subject.config).parameters()).detach()
    weights = mean.weights()
    # W lies mostly where the eigenvalues are near zero, so its form is the slower to settle.
    vectors = {"w": (weights, steps), "moved": (weights - start.to(weights), steps // 2)}
    for name, (vector, own_steps) in vectors.items():
        for kind, H in (("mean", mean), ("each", singles)):
            form = positive_form(H, vector, own_steps, each_batch=True)
            sampling = (
                statistics.stdev(form.per_batch) / len(form.per_batch) ** 0.5 if H is singles else 0
            )
            measure, scale = math.sqrt(clip * form.value / n), form.value or 1.0
            # A square root halves a relative error.
            values[f"{kind}_{name}_stderr"] = measure * math.hypot(sampling, form.drift) / scale / 2
            values |= {f"{kind}_{name}": measure, f"{kind}_{name}_drift": form.drift / scale}

    compressed = compression_bound(model, error_rate, subject.batches(SCORING_BATCH))
    return values | {"compression": compressed.value, "bits": compressed.bits}


def spectra(subject: Subject, batch_size: int, fraction: float, steps: int, probes: int) -> Values:
    """The spectrum and trace on all training inputs and on a coreset, and the time for each."""
    everything = Hessian(subject.model, cross_entropy(), subject.batches(batch_size))
    clock = time.process_time if subject.device.type == "cpu" else time.perf_counter
    few = coreset(everything, fraction)
    slq(few, steps=2, probes=1)  # pays for imports and warm-up
    values: Values = {"all_batches": everything._batch_count, "coreset_batches": few._batch_count}
    for seed, name in enumerate(("all", "coreset")):
        start = clock()
        H = everything if name == "all" else coreset(everything, fraction)
        spectrum = slq(H, steps, probes)
        values[f"{name}_seconds"] = clock() - start
        values[f"{name}_nodes"] = spectrum.nodes.tolist()
        values[f"{name}_weights"] = spectrum.weights.tolist()
        # Equal products on both sides, so that the coreset's bias is not lost in probe noise.
        count = TRACE_PASSES if name == "all" else round(TRACE_PASSES / fraction)
        values |= _with_error(f"{name}_trace", trace(H, count, seed, per_example=False))
    return values


def sharpness(
    subject: Subject,
    examples: int,
    m: int,
    probes: int,
    alpha: float,
    rho_average: float,
    rho_inf: float,
    rho_2: float,
    value_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> Values:
    """Every measure of notebook 08, after rescalings that change no prediction."""
    model = subject.model
    assert isinstance(model, Transformer)
    model.rescale(value_scale, logit_scale)
    chunks, batches = subject.batches(PROBE_BATCH, examples), subject.batches(m, examples)
    H = Hessian(model, cross_entropy(), chunks)
    values = _with_error("trace", trace(H, probes, per_example=False))
    values |= _scores(subject, "test")
    for rule in ("train", "orbit"):
        mixed = model, cross_entropy(alpha), chunks, subject.mix(rule)
        values |= _with_error(f"trace_{rule}", invariant_trace(*mixed, probes))
        values |= _with_error(f"loss_{rule}", perturbed_loss(*mixed, 0, probes))
    top = top_eigenvalues(
        Hessian(model, cross_entropy(), subject.batches(examples, examples)), rtol=1e-2
    )
    values |= {"top": float(top.values[0]), "top_residual": float(top.residuals[0])}
    for suffix, normalised in (("", False), ("_normalised", True)):
        problem = model, cross_entropy(normalised=normalised), batches
        values |= _with_error(f"average{suffix}", average_sharpness(*problem, rho_average, probes))
        values[f"worst_inf{suffix}"] = worst_sharpness(*problem, rho_inf, "inf")
        values[f"worst_2{suffix}"] = worst_sharpness(*problem, rho_2, 2)
    return values


def ood_sharpness(
    subject: Subject,
    examples: int,
    m: int,
    probes: int,
    alpha: float,
    rho_average: float,
    rho_inf: float,
) -> Values:
    """The out-of-domain error of a model on text arithmetic, and a few of its sharpnesses."""
    model, chunks = subject.model, subject.batches(PROBE_BATCH, examples)
    values = _with_error("trace", trace(Hessian(model, cross_entropy(), chunks), probes, sketch=0))
    values |= _scores(subject, "ood")
    # Every model meets the same partners, whichever group it was trained with.
    for group in GROUPS:
        mix = dataclasses.replace(subject, config=subject.config.replace(group=group)).mix("train")
        estimate = invariant_trace(model, cross_entropy(alpha), chunks, mix, probes)
        values |= _with_error(f"trace_{group}", estimate)
    problem = model, cross_entropy(normalised=True), subject.batches(m, examples)
    values |= _with_error("average_normalised", average_sharpness(*problem, rho_average, probes))
    return values | {"worst_inf_normalised": worst_sharpness(*problem, rho_inf, "inf")}


def _and_errors(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_stderr")]


_READINGS = ["mean_w", "each_w", "mean_moved", "each_moved"]
_OF_A_SPECTRUM = ["batches", "seconds", "nodes", "weights", *_and_errors("trace")]
_OF_ANY_MODEL = ["train_loss", "error", *_and_errors("trace", "average_normalised")]

BUILT_IN: dict[Measure, list[str]] = {
    along_direction: _and_errors("trace", "loss"),
    bounds: [
        *["clip", "n", "gap", *_and_errors("group_gap", *_READINGS), "compression", "bits"],
        *(f"{reading}_drift" for reading in _READINGS),
    ],
    spectra: [f"{part}_{name}" for part in ("all", "coreset") for name in _OF_A_SPECTRUM],
    sharpness: [
        *_OF_ANY_MODEL,
        *_and_errors("trace_train", "loss_train", "trace_orbit", "loss_orbit", "average"),
        *["top", "top_residual", "worst_inf", "worst_2"],
        *["worst_inf_normalised", "worst_2_normalised"],
    ],
    ood_sharpness: [
        *_OF_ANY_MODEL,
        *_and_errors("trace_literal", "trace_lifted"),
        "worst_inf_normalised",
    ],
}
"""The names of each measure's values, so that a frame has them even where nothing is measured."""
