"""What several notebooks, or a notebook and the claims ledger, must state alike."""

from typing import Any

from lihr_utils.methods import METHODS
from lihr_utils.profiles import Profile
from lihr_utils.study.arms import METHOD_LABELS, Arm
from lihr_utils.study.image_population import image_arms, image_sharpness, image_task
from lihr_utils.study.toy_problems import diagonal_networks, wishart_matrices

__all__ = [
    "diagonal_networks",
    "image_arms",
    "image_sharpness",
    "image_task",
    "ood_arms",
    "wishart_matrices",
]

_IN_TABLE_6 = ("weight_decay", "sam", "nso", "data_aug", "lihr_rand")


def ood_arms(profile: Profile, **changes: Any) -> list[Arm]:
    """Table 6's methods and data augmentation, also on the whole orbit and the lifted group."""
    arms = []
    methods = [method for method in _IN_TABLE_6 if method in profile.text_methods]
    for method in methods or profile.text_methods:
        name = METHOD_LABELS[method]
        variants: dict[str, dict[str, str]] = {name: {}}
        if "partners" in METHODS[method].defaults:
            variants[f"{name}, orbit"] = {"partners": "orbit"}
            variants[f"{name}, lifted"] = {"group": "lifted"}
        arms += [Arm(method, label, None, **own, **changes) for label, own in variants.items()]
    return arms
