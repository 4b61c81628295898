"""The sizes of notebook 09. The defaults are those of `small`."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from lihr_utils.checks import known_name
from lihr_utils.methods.optimizers import OPTIMIZERS
from lihr_utils.settings import Settings, list_of, whole
from lihr_utils.tasks.modular import OPERATIONS

CONTESTANTS = [*(name for name in OPTIMIZERS if name != "sgd"), "small_init"]
_NAMES_IN: dict[str, tuple[str, Any]] = {
    "contestants": ("contestant", CONTESTANTS),
    "confirmation_tasks": ("task", OPERATIONS),
}

Positive = Annotated[float, Field(gt=0)]


class LeaderboardSizes(Settings):
    contestants: list[str] = list_of(CONTESTANTS, "optimisers, or small_init")
    search_trials: int = whole(12, 1, 1000)
    search_steps: int = whole(1000, 1, 10_000_000)
    race_steps: int = whole(3000, 1, 10_000_000)
    race_eval_every: int = whole(10, 1, 10_000_000)

    vary_init_std: list[Positive] = list_of([0.02, 0.1, 0.3, 1.0], "numbers above 0")
    vary_lr: list[Positive] = list_of([1e-3, 3e-3, 1e-2], "rates above 0")
    vary_train_fraction: list[Positive] = list_of([0.4, 0.5, 0.6, 0.8], "numbers in (0, 1)")

    confirmation_tasks: list[str] = list_of(["mul", "add"], "tasks")

    @field_validator(*_NAMES_IN)
    @classmethod
    def _spell_names(cls, names: list[str], info: ValidationInfo) -> list[str]:
        kind, known = _NAMES_IN[str(info.field_name)]
        return [known_name(kind, name, known) for name in names]
