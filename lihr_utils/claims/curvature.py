"""The paper's claims about the Hessian, its bound and its estimators."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import pandas as pd
from torch import Tensor

from lihr_utils.claims.evidence import Evidence
from lihr_utils.claims.rule import Band, Claim, Effect
from lihr_utils.curvature.estimate import Estimate
from lihr_utils.curvature.spectrum import slq
from lihr_utils.curvature.traces import hutchinson, hutchpp
from lihr_utils.report.summaries import last_step
from lihr_utils.report.toy_problems import wishart_matrices
from lihr_utils.runs import measures
from lihr_utils.study.grid import Arm
from lihr_utils.study.intervals import (
    PERCENT,
    TIMES,
    Finding,
    over_seeds,
    positive_over_seeds,
    signed,
)

NUMBER, FINE_PERCENT = signed("{:.2f}"), signed("{:.2%}")
_PROBE_SEEDS, _ITERATIONS = 10, 100
_ONE_DRAW = 5
"""The paper's errors are single draws at a size that it does not give, so allow this factor."""


def _column(frame: pd.DataFrame, name: str) -> pd.Series:
    return frame.reindex(columns=[name])[name]


def _direction_ratio(
    quantity: str,
    step: int | None,
    evidence: Evidence,
    direction: str = "train",
    normalised: bool = False,
    on_log_scale: bool = True,
) -> Finding:
    profile = evidence.profile
    runs = evidence.runs(profile.ood_tasks[0], Arm("sam", **profile.small_llama))
    settings = evidence.sizes.direction_settings | {
        "alpha": evidence.sizes.measure_alpha,
        "normalised": normalised,
    }
    top, bottom = (
        evidence.values(
            measures.along_direction, runs, [step] * len(runs), direction=each, **settings
        )
        for each in ("different", direction)
    )
    clear_of_zero = _column(bottom, quantity) > 2 * _column(bottom, f"{quantity}_stderr")
    ratios = list((_column(top, quantity) / _column(bottom, quantity)).where(clear_of_zero))
    # A trace can be negative.
    return over_seeds(ratios) if quantity == "trace" else positive_over_seeds(ratios, on_log_scale)


def _bound(evidence: Evidence, method: str, name: str, equal_steps: bool = False) -> pd.Series:
    runs, lihr = (evidence.runs("add", Arm(each)) for each in (method, "lihr_rand"))
    steps = (
        [min(map(last_step, two)) for two in zip(runs, lihr, strict=True)] if equal_steps else None
    )
    return _column(
        evidence.values(measures.bounds, runs, steps, **evidence.sizes.bound_settings), name
    )


def _lower_measure(
    other: str,
    evidence: Evidence,
    reading: str = "each_w",
    equal_steps: bool = False,
    on_log_scale: bool = True,
) -> Finding:
    lihr, baseline = (
        _bound(evidence, "lihr_rand", reading),
        _bound(evidence, other, reading, equal_steps),
    )
    return positive_over_seeds(list(lihr / baseline), on_log_scale).mapped(lambda left: 1 - left)


def _smaller_gap(evidence: Evidence, equal_steps: bool = True) -> Finding:
    plain = _bound(evidence, "weight_decay", "gap", equal_steps)
    return over_seeds(list(plain - _bound(evidence, "lihr_rand", "gap")))


def _lihr_measure(
    evidence: Evidence, reading: str = "each_w", on_log_scale: bool = True
) -> Finding:
    return positive_over_seeds(list(_bound(evidence, "lihr_rand", reading)), on_log_scale)


def _compression_ratio(
    evidence: Evidence, reading: str = "each_w", on_log_scale: bool = True
) -> Finding:
    bound, measure = (_bound(evidence, "lihr_rand", name) for name in ("compression", reading))
    return positive_over_seeds(list(bound / measure), on_log_scale)


def _estimator(
    name: str, title: str, claimed: float, estimate: Callable[[Tensor, int], Estimate]
) -> Claim:
    def measure(evidence: Evidence) -> Finding:
        matrix = wishart_matrices(evidence.sizes.matrix_size)["Spiked Wishart"]
        values = [estimate(matrix, seed).value for seed in range(_PROBE_SEEDS)]
        return over_seeds(
            [abs(value / float(matrix.trace()) - 1) for value in values], "probe seed"
        )

    quantity = f"Error of the spiked matrix's trace: {title}"
    band = Band(-math.inf, _ONE_DRAW * claimed)
    says = f"{100 * claimed:g}% (A.4)"
    return Claim(name, quantity, says, band, measure, FINE_PERCENT, like_for_like=False)


def _coreset_ratio(evidence: Evidence, top: str, bottom: str) -> pd.Series:
    profile = evidence.profile
    runs = evidence.runs(profile.ood_tasks[0], Arm("weight_decay", **profile.small_llama))
    frame = evidence.values(measures.spectra, runs, **evidence.sizes.spectrum_settings)
    return _column(frame, top) / _column(frame, bottom)


def _coreset_speed_up(evidence: Evidence, on_log_scale: bool = True) -> Finding:
    ratios = _coreset_ratio(evidence, "all_seconds", "coreset_seconds")
    return positive_over_seeds(list(ratios), on_log_scale)


def claims() -> list[Claim]:
    on_a_small_llama = partial(Claim, like_for_like=False)
    directions: dict[str, dict[str, object]] = {
        "the whole orbit, as in Definition 2.5": {"direction": "orbit"},
        "normalised logits": {"normalised": True},
    }
    plain_mean = {"a plain mean over seeds": {"on_log_scale": False}}
    readings: dict[str, Mapping[str, object]] = {
        "(E H)₊": {"reading": "mean_w"},
        "W − W₀": {"reading": "each_moved"},
        **plain_mean,
    }
    at_the_end = {"weight decay at its own last step": {"equal_steps": False}}
    ratio = "different-label over invariant, on a small Llama"
    return [
        on_a_small_llama(
            "C1",
            f"Trace at the start: {ratio}",
            "Comparable (§2.2)",
            Band(0.5, 2),
            partial(_direction_ratio, "trace", 0),
            TIMES,
            readings=directions,
        ),
        on_a_small_llama(
            "C2",
            f"Trace at the end: {ratio}",
            "Up to 4.8× (Figure 3)",
            Effect(4.8, none=1),
            partial(_direction_ratio, "trace", None),
            TIMES,
            readings=directions,
        ),
        on_a_small_llama(
            "C3",
            f"Perturbed loss at the end: {ratio}",
            "Up to 9.8× (Figure 5)",
            Effect(9.8, none=1),
            partial(_direction_ratio, "loss", None),
            TIMES,
            readings={**directions, **plain_mean},
        ),
        Claim(
            "C4",
            "Gap in loss on a + b: weight decay's less LIHR-RAND's, at LIHR's last step",
            "1.28 against 0.01 (§3.2)",
            Effect(1.28 - 0.01),
            _smaller_gap,
            NUMBER,
            readings=at_the_end,
        ),
        Claim(
            "C5",
            "Fall in √(C·H/n) on a + b: from weight decay to LIHR-RAND, at LIHR's last step",
            "0.53 to 0.06 (§3.2)",
            Effect(1 - 0.06 / 0.53),
            partial(_lower_measure, "weight_decay", equal_steps=True),
            PERCENT,
            readings={**readings, **at_the_end},
        ),
        Claim(
            "C6",
            "Fall in √(C·H/n) on a + b: from NSO to LIHR-RAND",
            "14% (§3.3)",
            Effect(0.14),
            partial(_lower_measure, "nso"),
            PERCENT,
            readings=readings,
        ),
        Claim(
            "C7",
            "√(C·H/n) of LIHR-RAND on a + b",
            "Not vacuous (§3.3)",
            Band(-math.inf, 1),
            _lihr_measure,
            NUMBER,
            readings=readings,
        ),
        Claim(
            "C8",
            "Our simpler compression bound over that measure",
            "23× (§3.3)",
            Effect(23, none=1),
            _compression_ratio,
            TIMES,
            readings=readings,
            like_for_like=False,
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
            "Error of a coreset's trace, on a small Llama",
            "2% (A.4)",
            Band(-math.inf, _ONE_DRAW * 0.02),
            lambda e: over_seeds(list(abs(_coreset_ratio(e, "coreset_trace", "all_trace") - 1))),
            PERCENT,
        ),
        on_a_small_llama(
            "C13",
            "A coreset's speed-up, on a small Llama",
            "10× (A.4)",
            Effect(10, none=1),
            _coreset_speed_up,
            TIMES,
            readings=plain_mean,
        ),
    ]
