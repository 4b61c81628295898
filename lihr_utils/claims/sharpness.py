"""Whether sharpness ranks models: the poster's conclusions, and the paper's claim against them."""

import math
from functools import lru_cache, partial
from typing import Any

import pandas as pd

from lihr_utils.claims.evidence import Evidence
from lihr_utils.claims.rule import Band, Claim, Direction
from lihr_utils.profiles.curvature import CurvatureSizes
from lihr_utils.report.language_tables import ood_arms
from lihr_utils.report.toy_problems import diagonal_networks
from lihr_utils.runs import measures
from lihr_utils.study.correlation import kendall
from lihr_utils.study.grid import Arm
from lihr_utils.study.intervals import UNKNOWN, Finding, signed

_POSTERS_MEASURE, _WEAK = "worst_inf_normalised", 0.3


def _tau(models: pd.DataFrame, measure: str, against: str, less: str | None = None) -> Finding:
    models = models.reindex(columns=list({measure, against, less or measure})).dropna()
    found = kendall(models[measure], models[against], None if less is None else models[less])
    least, most = UNKNOWN if math.isnan(found.tau) else (found.tau, found.tau)
    low, high = UNKNOWN if math.isnan(found.low) else (found.low, found.high)
    return Finding(least, most, low, high, len(models), "model")


def _in_population(
    against: str, evidence: Evidence, measure: str = _POSTERS_MEASURE, less: str | None = None
) -> Finding:
    task, sizes = evidence.profile.tasks[0], evidence.sizes
    arms = [Arm(method, **changes) for method, changes in sizes.population]
    runs = [run for arm in arms for run in evidence.runs(task, arm, sizes.population_seeds)]
    models = evidence.values(measures.sharpness, runs, **sizes.sharpness_settings)
    near_a_minimum = models.get("train_loss", models["lr"] * math.nan) <= sizes.population_max_loss
    return _tau(models[near_a_minimum], measure, against, less)


def _out_of_domain(evidence: Evidence, pooled: bool = False) -> Finding:
    profile = evidence.profile
    arms = ood_arms(profile, **profile.small_llama)
    arms = [arm for arm in arms if pooled or not arm.changes.keys() & {"group", "partners"}]
    runs = [run for arm in arms for run in evidence.runs(profile.ood_tasks[0], arm)]
    models = evidence.values(measures.ood_sharpness, runs, **evidence.sizes.ood_sharpness_settings)
    return _tau(models, _POSTERS_MEASURE, "error")


@lru_cache(maxsize=4)
def _networks(sizes: tuple[tuple[str, Any], ...]) -> pd.DataFrame:
    return diagonal_networks(CurvatureSizes(**dict(sizes))).measures


def _in_diagonal_networks(measure: str, evidence: Evidence) -> Finding:
    sizes = tuple(each for each in evidence.sizes if each[0].startswith("diagonal_"))
    return _tau(_networks(sizes), measure, "test_loss")


def claims() -> list[Claim]:
    # No profile has the poster's models, or the paper's Llama.
    claim = partial(Claim, write=signed("{:.2f}"), like_for_like=False)
    adaptive = "adaptive worst-case sharpness"
    others = {"the plain trace": {"measure": "trace"}}
    no_universal = "Poster: which sharpness predicts generalisation depends on the data"
    return [
        claim(
            "S1",
            f"τ of {adaptive} with held-out error",
            "Poster: sharpness does not imply generalisation",
            Band(-math.inf, _WEAK),
            partial(_in_population, "error"),
            readings=others,
        ),
        claim(
            "S2",
            f"τ of {adaptive} with the learning rate",
            "Poster: negative",
            Direction(-1),
            partial(_in_population, "lr"),
            readings=others,
        ),
        claim(
            "S3",
            f"τ of {adaptive} with out-of-domain error, under the paper's group",
            "Poster: in some settings, sharper minima generalise better",
            Direction(-1),
            _out_of_domain,
            readings={"the lifted and leaking models pooled in": {"pooled": True}},
        ),
        claim(
            "S4",
            "τ with test loss, in diagonal networks on sparse data: the measure for them, ‖β‖₁",
            no_universal,
            Direction(),
            partial(_in_diagonal_networks, "trace_balancing"),
        ),
        claim(
            "S5",
            "The same for one that does not suit them, adaptive λmax",
            no_universal,
            Band(-math.inf, _WEAK),
            partial(_in_diagonal_networks, "top_usual"),
        ),
        *(
            claim(
                name,
                f"τ with held-out error: the invariant trace's less that of {title}",
                "Paper: a much more accurate predictor than existing measures (§1)",
                Direction(),
                partial(_in_population, "error", measure="trace_train", less=other),
                readings={"the whole orbit, which leaks": {"measure": "trace_orbit"}},
            )
            for name, title, other in [
                ("S6", "the plain trace", "trace"),
                ("S7", adaptive, _POSTERS_MEASURE),
            ]
        ),
    ]
