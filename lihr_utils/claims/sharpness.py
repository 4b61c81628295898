"""Whether sharpness ranks models: the poster's conclusions, and the paper's claim against them."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import pandas as pd

from lihr_utils.claims.evidence import Evidence, NotRunError
from lihr_utils.claims.rule import Band, Claim, Direction
from lihr_utils.profiles.curvature import CurvatureSizes
from lihr_utils.runs.fingerprint import BySource
from lihr_utils.study.arms import METHOD_LABELS, Arm
from lihr_utils.study.correlation import kendall
from lihr_utils.study.experiments import diagonal_networks, image_arms, image_sharpness, image_task
from lihr_utils.study.intervals import UNKNOWN, Finding, signed

_POSTERS_MEASURE, _WEAK, _FORMAT = "worst_inf_normalised", 0.3, "{:.2f}"
IMAGE_MODELS = {
    "CNNs": BySource("cnn", "6676b02fe7293bbd"),
    "vision transformers": BySource("vit", "4c3b3e5660d4c792"),
}
"""The models whose runs are judged. A test holds these digests to the source that defines them."""


def _tau(models: pd.DataFrame, measure: str, against: str, less: str | None = None) -> Finding:
    models = models.dropna(subset=[measure, against, less or measure])
    found = kendall(models[measure], models[against], None if less is None else models[less])
    least, most = UNKNOWN if math.isnan(found.tau) else (found.tau, found.tau)
    low, high = UNKNOWN if math.isnan(found.low) else (found.low, found.high)
    return Finding(least, most, low, high, len(models), "model")


def _in_population(less: str, evidence: Evidence, measure: str = "trace_train") -> Finding:
    task, sizes = evidence.profile.tasks[0], evidence.sizes
    arms = [Arm(method, METHOD_LABELS[method], **changes) for method, changes in sizes.population]
    runs = pd.concat([evidence.required(task, arm, sizes.population_seeds) for arm in arms])
    models = evidence.values("sharpness", runs, **sizes.sharpness_settings)
    near_a_minimum = models[models["train_loss"] <= sizes.population_max_loss]
    return _tau(evidence.use(near_a_minimum, "tested"), measure, "error", less)


@lru_cache(maxsize=2)
def _image_models(evidence: Evidence) -> pd.DataFrame | None:
    profile, sizes = evidence.profile, evidence.sizes
    arms = image_arms(profile, IMAGE_MODELS.values())
    runs = evidence.study.runs(image_task(profile), arms, sizes.image_seeds, stored_only=True)
    try:
        models = evidence.values(image_sharpness, runs, **sizes.image_sharpness_settings)
    except NotRunError:
        return None
    return models[models["train_acc"] >= sizes.image_min_accuracy]


def _on_images(
    pick: Callable[..., str], evidence: Evidence, against: str, measure: str = _POSTERS_MEASURE
) -> Finding:
    """Sharpness compares only models of one architecture, so each has its own τ.

    A general claim must hold for both, and `pick` is max; one about some settings has min.
    """
    if (models := _image_models(evidence)) is None:
        raise NotRunError
    evidence.use(models, "poster")
    found = {
        title: _tau(models[models["model"] == own.name], measure, against)
        for title, own in IMAGE_MODELS.items()
    }
    chosen = pick(found, key=lambda title: found[title].high)
    (other,) = found.keys() - {chosen}
    text = found[other].text(signed(_FORMAT))
    evidence.notes.append(f"This is the {chosen}' τ. The {other} have {text}.")
    return found[chosen]


@lru_cache(maxsize=4)
def _networks(sizes: tuple[tuple[str, Any], ...]) -> pd.DataFrame:
    return diagonal_networks(CurvatureSizes(**dict(sizes))).measures


def _in_diagonal_networks(measure: str, evidence: Evidence) -> Finding:
    sizes = tuple(each for each in evidence.sizes if each[0].startswith("diagonal_"))
    return _tau(_networks(sizes), measure, "test_loss")


def claims() -> list[Claim]:
    # No profile has the poster's models, or the paper's Llama.
    of_the_paper = partial(Claim, format=_FORMAT, like_for_like=False)
    of_the_poster = partial(of_the_paper, made_in="poster")
    adaptive = "adaptive worst-case sharpness"
    others = {"the plain trace": {"measure": "trace"}}
    others |= {"the invariant trace": {"measure": "invariant_trace"}}
    no_universal = "Different measures of sharpness go with different generalisation (Figure 7)"
    return [
        of_the_poster(
            "S1",
            f"τ of {adaptive} with test error on images",
            "Sharpness does not correlate well with generalisation",
            Band(-math.inf, _WEAK),
            partial(_on_images, max, against="error"),
            readings=others,
        ),
        of_the_poster(
            "S2",
            f"τ of {adaptive} with the learning rate",
            "Sharpness falls as the rate rises, especially within one recipe (Figure 6)",
            Direction(-1),
            partial(_on_images, max, against="lr"),
            readings=others,
        ),
        of_the_poster(
            "S3",
            f"τ of {adaptive} with the error on noisy images",
            "In some settings, sharper minima generalise better",
            Direction(-1),
            partial(_on_images, min, against="noisy_error"),
            readings=others | {"shifted images": {"against": "shifted_error"}},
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
                partial(_in_population, other),
                readings={"whole orbit": {"measure": "trace_orbit"}},
            )
            for name, title, other in [
                ("S6", "the plain trace", "trace"),
                ("S7", adaptive, _POSTERS_MEASURE),
            ]
        ),
    ]
