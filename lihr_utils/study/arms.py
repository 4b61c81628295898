"""An arm of an experiment: a method, its settings and the label under which it is shown."""

from collections.abc import Iterable, Mapping
from typing import Any

from lihr_utils.checks import known_name
from lihr_utils.methods import METHODS
from lihr_utils.runs.own_code import Function, checked, name_of

METHOD_LABELS = {
    "weight_decay": "Weight decay",
    "dropout": "Dropout",
    "sam": "SAM",
    "frob_sam": "Frob-SAM",
    "nso": "NSO",
    "data_aug": "Data augmentation",
    "mixup": "Mixup",
    "grok_transfer": "GrokTransfer",
    "lihr_rand": "LIHR-RAND",
    "lihr_max": "LIHR-MAX",
}


def default_label(method: str | Function, changes: Mapping[str, Any]) -> str:
    name = name_of(method, METHODS) if callable(method) else METHOD_LABELS.get(method, method)
    shown = {k: name_of(v) if callable(v) else v for k, v in changes.items() if k != "metrics"}
    return ", ".join([name, *(f"{setting}={value}" for setting, value in shown.items())])


class Arm:
    """A method, by name or as your function, and the settings in which it departs from a profile.

    `label` names it in frames and figures. `only_on` keeps it to the tasks of these names.

    >>> Arm("lihr_rand", alpha=0.4).label
    'LIHR-RAND, alpha=0.4'
    """

    def __init__(
        self,
        method: str | Function,
        label: str | None = None,
        only_on: Iterable[str] | None = None,
        **changes: Any,
    ) -> None:
        self.method: Any = (
            checked("method", method) if callable(method) else known_name("method", method, METHODS)
        )
        self.changes = changes
        self.label = label or default_label(self.method, changes)
        if isinstance(only_on, str):
            only_on = [only_on]
        self.only_on = None if only_on is None else list(only_on)

    def __repr__(self) -> str:
        return f"Arm({self.label})"
