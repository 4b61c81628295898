"""The long runs of the paper's tables, in the order in which they tell the most."""

from collections.abc import Sequence
from typing import Any

from lihr_utils.profiles import Profile
from lihr_utils.runs.config import RunConfig

_DECIDING = ["weight_decay", "lihr_rand", "nso", "lihr_max"]
_ON_EVERY_TASK = [*_DECIDING, "sam", "data_aug", "grok_transfer"]
_TABLE_1 = [*_ON_EVERY_TASK, "dropout", "frob_sam"]


def transformer_queue(profile: Profile) -> dict[str, list[RunConfig]]:
    """Name each part. Within one, every method gets a seed before any gets the next."""
    close = profile.ablation_seeds or profile.seeds

    def runs(
        tasks: str, methods: list[str], seeds: Sequence[int] = profile.seeds, **changes: Any
    ) -> list[RunConfig]:
        cells = [(t, m) for t in tasks.split() if t in profile.tasks for m in methods]
        return [profile.config(t, m, seed, **changes) for t, m in cells for seed in seeds]

    parts = {
        "the abstract's claim on the quadratic": runs("quad", _DECIDING),
        "Table 1 on a × b": runs("mul", _TABLE_1),
        "Table 1 and the close comparisons on a + b": [
            *runs("add", _TABLE_1),
            *runs("add", ["weight_decay", "lihr_rand", "nso", "data_aug"], close),
            *runs("add", ["lihr_rand"], close, partners="random"),
            *runs("add", ["lihr_rand"], close, alpha=0.0),
            *runs("add", ["lihr_rand"], close, partners="orbit"),
        ],
        "the rest of Table 1": runs("quad", _TABLE_1[len(_DECIDING) :]),
        "the quadratic with the leak": runs("quad", ["lihr_rand", "lihr_max"], partners="orbit"),
        "Table 4 on a − b and a / b": runs("sub div", _ON_EVERY_TASK),
        "Table 7 and mixup on a + b and a × b": [
            *(c for alpha in profile.alphas for c in runs("add mul", ["lihr_rand"], alpha=alpha)),
            *runs("add mul", ["mixup"]),
        ],
        "the rest of Table 4": runs("quad_asym", _ON_EVERY_TASK),
    }
    return {name: sorted(part, key=lambda config: config.seed) for name, part in parts.items()}


def language_queue(profile: Profile) -> dict[str, list[RunConfig]]:
    arms: dict[str, Any] = {"weight_decay": {}, "lihr_rand": {"partners": "orbit"}}
    configs = [profile.config("text_add", m, s, **arms[m]) for s in profile.seeds for m in arms]
    return {"a + b as text": configs}
