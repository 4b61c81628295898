"""Whether sharpness ranks models: the poster's conclusions, and the paper's claim against them."""

import math
from functools import lru_cache, partial
from typing import Any

import pandas as pd

from lihr_utils.claims.evidence import Evidence, Role
from lihr_utils.claims.rule import Band, Claim, Direction
from lihr_utils.profiles.curvature import CurvatureSizes
from lihr_utils.study.arms import METHOD_LABELS, Arm
from lihr_utils.study.correlation import kendall
from lihr_utils.study.experiments import diagonal_networks, ood_arms
from lihr_utils.study.intervals import UNKNOWN, Finding

_POSTERS_MEASURE, _WEAK = "worst_inf_normalised", 0.3


def _tau(models: pd.DataFrame, measure: str, against: str, less: str | None = None) -> Finding:
    models = models.dropna(subset=[measure, against, less or measure])
    found = kendall(models[measure], models[against], None if less is None else models[less])
    least, most = UNKNOWN if math.isnan(found.tau) else (found.tau, found.tau)
    low, high = UNKNOWN if math.isnan(found.low) else (found.low, found.high)
    return Finding(least, most, low, high, len(models), "model")


def _in_population(
    role: Role,
    against: str,
    evidence: Evidence,
    measure: str = _POSTERS_MEASURE,
    less: str | None = None,
) -> Finding:
    task, sizes = evidence.profile.tasks[0], evidence.sizes
    arms = [Arm(method, METHOD_LABELS[method], **changes) for method, changes in sizes.population]
    runs = pd.concat([evidence.required(task, arm, sizes.population_seeds) for arm in arms])
    models = evidence.values("sharpness", runs, **sizes.sharpness_settings)
    near_a_minimum = models[models["train_loss"] <= sizes.population_max_loss]
    return _tau(evidence.use(near_a_minimum, role), measure, against, less)


def _out_of_domain(evidence: Evidence) -> Finding:
    profile = evidence.profile
    arms = ood_arms(profile, **profile.small_llama)
    arms = [arm for arm in arms if not arm.changes.keys() & {"group", "partners"}]
    evidence.notes.append("The arms with the whole orbit or the lifted group are left out.")
    runs = pd.concat([evidence.runs(profile.ood_tasks[0], arm, scored="ood_acc") for arm in arms])
    models = evidence.values("ood_sharpness", runs, **evidence.sizes.ood_sharpness_settings)
    return _tau(models, _POSTERS_MEASURE, "error")


@lru_cache(maxsize=4)
def _networks(sizes: tuple[tuple[str, Any], ...]) -> pd.DataFrame:
    return diagonal_networks(CurvatureSizes(**dict(sizes))).measures


def _in_diagonal_networks(measure: str, evidence: Evidence) -> Finding:
    sizes = tuple(each for each in evidence.sizes if each[0].startswith("diagonal_"))
    return _tau(_networks(sizes), measure, "test_loss")


def claims() -> list[Claim]:
    # No profile has the poster's models, or the paper's Llama.
    of_the_paper = partial(Claim, format="{:.2f}", like_for_like=False)
    of_the_poster = partial(of_the_paper, made_in="poster")
    adaptive = "adaptive worst-case sharpness"
    others = {"the plain trace": {"measure": "trace"}}
    no_universal = "Which sharpness predicts generalisation depends on the data"
    return [
        of_the_poster(
            "S1",
            f"τ of {adaptive} with held-out error",
            "Sharpness does not imply generalisation",
            Band(-math.inf, _WEAK),
            partial(_in_population, "poster", "error"),
            readings=others,
        ),
        of_the_poster(
            "S2",
            f"τ of {adaptive} with the learning rate",
            "Sharpness falls as the rate rises",
            Direction(-1),
            partial(_in_population, "poster", "lr"),
            readings=others,
        ),
        of_the_poster(
            "S3",
            f"τ of {adaptive} with out-of-domain error",
            "In some settings, sharper minima generalise better",
            Direction(-1),
            _out_of_domain,
        ),
        of_the_poster(
            "S4",
            "τ with test loss in diagonal networks: the measure that suits sparse data, ‖β‖₁",
            no_universal,
            Direction(),
            partial(_in_diagonal_networks, "trace_balancing"),
            on_a_toy=True,
        ),
        of_the_poster(
            "S5",
            "τ with test loss in diagonal networks: one that does not, adaptive λmax",
            no_universal,
            Band(-math.inf, _WEAK),
            partial(_in_diagonal_networks, "top_usual"),
            on_a_toy=True,
        ),
        *(
            of_the_paper(
                name,
                f"τ with held-out error: the invariant trace's less that of {title}",
                "A much more accurate predictor than existing measures (§1)",
                Direction(),
                partial(_in_population, "tested", "error", measure="trace_train", less=other),
                readings={"whole orbit": {"measure": "trace_orbit"}},
            )
            for name, title, other in [
                ("S6", "the plain trace", "trace"),
                ("S7", adaptive, _POSTERS_MEASURE),
            ]
        ),
    ]
