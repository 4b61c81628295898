"""An arm of an experiment: a method, its settings and the label under which it is shown."""

from collections.abc import Iterable, Mapping
from typing import Any

from lihr_utils.checks import known_name
from lihr_utils.methods import METHODS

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


def default_label(method: str, changes: Mapping[str, Any]) -> str:
    name = METHOD_LABELS.get(method, method)
    return ", ".join([name, *(f"{setting}={value}" for setting, value in changes.items())])


class Arm:
    """A method, and the settings in which it departs from a study's profile.

    `label` names it in frames and figures. `only_on` keeps it to the tasks of these names.

    >>> Arm("lihr_rand", alpha=0.4).label
    'LIHR-RAND, alpha=0.4'
    """

    def __init__(
        self,
        method: str,
        label: str | None = None,
        only_on: Iterable[str] | None = None,
        **changes: Any,
    ) -> None:
        self.method, self.changes = known_name("method", method, METHODS), changes
        self.label = label or default_label(self.method, changes)
        if isinstance(only_on, str):
            only_on = [only_on]
        self.only_on = None if only_on is None else list(only_on)

    def __repr__(self) -> str:
        return f"Arm({self.label})"
