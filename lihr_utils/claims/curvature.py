"""The paper's claims about the Hessian, its bound and its estimators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor

from lihr_utils.claims.evidence import Evidence
from lihr_utils.claims.rule import Band, Claim, Effect
from lihr_utils.curvature.estimate import Estimate
from lihr_utils.curvature.spectrum import slq
from lihr_utils.curvature.traces import hutchinson, hutchpp
from lihr_utils.study.arms import METHOD_LABELS, Arm
from lihr_utils.study.experiments import wishart_matrices
from lihr_utils.study.intervals import Finding, over_seeds, positive_over_seeds

_TIMES, _PERCENT, _NUMBER = "{:.1f}×", "{:.0%}", "{:.2f}"
_PROBE_SEEDS, _ITERATIONS = 10, 100
_GENERALISED = 0.95
_ONE_DRAW = 5
"""The paper's errors are single draws at a size that it does not give, so allow this factor."""


def _small_llamas(evidence: Evidence, method: str) -> pd.DataFrame:
    arm = Arm(method, METHOD_LABELS[method], **evidence.profile.small_llama)
    return evidence.runs(evidence.profile.ood_tasks[0], arm, "baseline")


def _direction_ratio(
    quantity: str,
    step: int | None,
    evidence: Evidence,
    direction: str = "orbit",
    normalised: bool = False,
    on_log_scale: bool = True,
    on_a_llama: bool = True,
) -> Finding:
    task = evidence.profile.tasks[0]
    runs = _small_llamas(evidence, "sam") if on_a_llama else evidence.runs(task, Arm("sam"))
    if step is None and (best := runs["test_acc"].max()) < _GENERALISED:
        evidence.notes.append(
            f"The paper ties this to generalising, and our models get at most {best:.0%} "
            "of the held-out pairs right."
        )
    sizes = evidence.sizes
    settings = {**sizes.direction_settings, "alpha": sizes.measure_alpha, "normalised": normalised}
    top, bottom = (
        evidence.values("along_direction", runs, at=step, direction=each, **settings)
        for each in ("different", direction)
    )
    clear_of_zero = bottom[quantity] > 2 * bottom[f"{quantity}_stderr"]
    if not clear_of_zero.all():
        evidence.notes.append(
            f"Under {(~clear_of_zero).sum()} of {len(runs)} seeds, the invariant {quantity} is not "
            "clearly above zero, so it gives no ratio."
        )
    ratios = list((top[quantity] / bottom[quantity]).where(clear_of_zero))
    # A trace can be negative.
    return positive_over_seeds(ratios, on_log_scale and quantity != "trace")


def _bound(
    evidence: Evidence, method: str = "lihr_rand", equal_steps: bool = False
) -> pd.DataFrame:
    runs = evidence.runs("add", Arm(method), "baseline")
    until = evidence.runs("add", Arm("lihr_rand"))["steps"] if equal_steps else None
    runs = runs.assign(read_at=runs["steps"].clip(upper=until))
    return evidence.values("bounds", runs, at="read_at", **evidence.sizes.bound_settings)


def _smaller_gap(evidence: Evidence, equal_steps: bool = True) -> Finding:
    plain, ours = _bound(evidence, "weight_decay", equal_steps)["gap"], _bound(evidence)["gap"]
    if (ours < plain).all():
        evidence.notes.append(
            "LIHR-RAND's gap is the smaller under every seed, and weight decay's gap is "
            f"from {plain.min():.2f} to {plain.max():.2f}."
        )
    return over_seeds(list(plain - ours))


def _lower_measure(
    other: str,
    evidence: Evidence,
    form: str = "each_w",
    equal_steps: bool = False,
    on_log_scale: bool = True,
) -> Finding:
    ours, theirs = _bound(evidence), _bound(evidence, other, equal_steps)
    ratios = ours[form] / theirs[form]
    if ratios.min() > 1 and (factor := ours["test_loss"].mean() / theirs["test_loss"].mean()) > 2:
        evidence.notes.append(
            f"The measure grows with the loss, and {METHOD_LABELS[other]}'s held-out loss "
            f"is {factor:.0f} times lower."
        )
    return positive_over_seeds(list(ratios), on_log_scale).mapped(lambda left: 1 - left)


def _lihr_measure(evidence: Evidence, form: str = "each_w", on_log_scale: bool = True) -> Finding:
    return positive_over_seeds(list(_bound(evidence)[form]), on_log_scale)


def _compression(evidence: Evidence, form: str = "each_w", on_log_scale: bool = True) -> Finding:
    bounds = _bound(evidence)
    return positive_over_seeds(list(bounds["compression"] / bounds[form]), on_log_scale)


def _estimator(
    name: str, title: str, claimed: float, estimate: Callable[[Tensor, int], Estimate]
) -> Claim:
    def measure(evidence: Evidence) -> Finding:
        matrix = wishart_matrices(evidence.sizes.matrix_size)["Spiked Wishart"]
        values = [estimate(matrix, seed).value for seed in range(_PROBE_SEEDS)]
        return over_seeds([abs(value / float(matrix.trace()) - 1) for value in values], "draw")

    quantity = f"Error in the spiked matrix's trace: {title}"
    band = Band(-math.inf, _ONE_DRAW * claimed)
    says = f"{100 * claimed:g}% (A.4)"
    return Claim(name, quantity, says, band, measure, "{:.2%}", like_for_like=False, on_a_toy=True)


def _spectra(evidence: Evidence) -> pd.DataFrame:
    runs = _small_llamas(evidence, "weight_decay")
    return evidence.values("spectra", runs, **evidence.sizes.spectrum_settings)


def _coreset_error(evidence: Evidence) -> Finding:
    found = _spectra(evidence)
    return over_seeds(list(abs(found["coreset_trace"] / found["all_trace"] - 1)))


def _coreset_speed_up(evidence: Evidence, on_log_scale: bool = True) -> Finding:
    found = _spectra(evidence)
    return positive_over_seeds(list(found["all_seconds"] / found["coreset_seconds"]), on_log_scale)


def claims() -> list[Claim]:
    on_a_small_llama = partial(Claim, like_for_like=False)
    directions: dict[str, dict[str, Any]] = {
        "leak-free": {"direction": "train"},
        "normalised logits": {"normalised": True},
        "the small transformer": {"on_a_llama": False},
    }
    plain_mean: dict[str, dict[str, Any]] = {"plain mean": {"on_log_scale": False}}
    other_forms = {"W − W₀": {"form": "each_moved"}, "(E H)₊, W − W₀": {"form": "mean_moved"}}
    forms = {"(E H)₊": {"form": "mean_w"}} | other_forms | plain_mean
    at_the_end = {"weight decay's last step": {"equal_steps": False}}
    ratio = "different-label over invariant, on a small Llama"
    return [
        on_a_small_llama(
            "C1",
            f"Trace at the start: {ratio}",
            "Comparable (§2.2)",
            Band(0.5, 2),
            partial(_direction_ratio, "trace", 0),
            _TIMES,
            directions,
        ),
        on_a_small_llama(
            "C2",
            f"Trace at the end: {ratio}",
            "Up to 4.8× (Figure 3)",
            Effect(4.8, none=1),
            partial(_direction_ratio, "trace", None),
            _TIMES,
            directions,
        ),
        on_a_small_llama(
            "C3",
            f"Perturbed loss at the end: {ratio}",
            "Up to 9.8× (Figure 5)",
            Effect(9.8, none=1),
            partial(_direction_ratio, "loss", None),
            _TIMES,
            directions | plain_mean,
        ),
        Claim(
            "C4",
            "Gap in loss on a + b: weight decay's less LIHR-RAND's, at LIHR's last step",
            "1.28 against 0.01 (§3.2)",
            Effect(1.28 - 0.01),
            _smaller_gap,
            _NUMBER,
            at_the_end,
        ),
        Claim(
            "C5",
            "Fall in √(C·H/n) on a + b: from weight decay to LIHR-RAND, at LIHR's last step",
            "0.53 to 0.06 (§3.2)",
            Effect(1 - 0.06 / 0.53),
            partial(_lower_measure, "weight_decay", equal_steps=True),
            _PERCENT,
            forms | at_the_end,
        ),
        Claim(
            "C6",
            "Fall in √(C·H/n) on a + b: from NSO to LIHR-RAND, as (E H)₊",
            "14% (§3.3)",
            Effect(0.14),
            # The small sample of E[H₊] understates NSO's, which would count against the paper.
            partial(_lower_measure, "nso", form="mean_w"),
            _PERCENT,
            {"E[H₊]": {"form": "each_w"}} | other_forms | plain_mean,
        ),
        Claim(
            "C7",
            "√(C·H/n) of LIHR-RAND on a + b",
            "Not vacuous (§3.3)",
            Band(-math.inf, 1),
            _lihr_measure,
            _NUMBER,
            forms,
        ),
        Claim(
            "C8",
            "Our simpler compression bound over that measure",
            "23× (§3.3)",
            Effect(23, none=1),
            _compression,
            _TIMES,
            forms,
            like_for_like=False,
            other_method="Ours compresses with bzip2. The paper's PAC-Bayes bound is not run.",
        ),
        _estimator(
            "C9",
            "SLQ, one probe of 100 steps",
            0.02,
            lambda H, seed: slq(H, _ITERATIONS, 1, seed).trace,
        ),
        _estimator(
            "C10",
            "Hutchinson, 100 products",
            0.001,
            lambda H, seed: hutchinson(H, _ITERATIONS, seed),
        ),
        _estimator(
            "C11", "Hutch++, 100 products", 0.002, lambda H, seed: hutchpp(H, _ITERATIONS, seed)
        ),
        on_a_small_llama(
            "C12",
            "Error in a coreset's trace, on a small Llama",
            "2% (A.4)",
            Band(-math.inf, _ONE_DRAW * 0.02),
            _coreset_error,
            _PERCENT,
        ),
        on_a_small_llama(
            "C13",
            "A coreset's speed-up, on a small Llama",
            "10× (A.4)",
            Effect(10, none=1),
            _coreset_speed_up,
            _TIMES,
            plain_mean,
        ),
    ]
