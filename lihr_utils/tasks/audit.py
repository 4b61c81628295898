"""Two questions to ask of a transformation: does it keep labels, and does it leak?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lihr_utils.checks import known_name, whole_number
from lihr_utils.randomness import keyed_generator
from lihr_utils.tasks.partners import PARTNER_RULES
from lihr_utils.tasks.task import UNKNOWN, Task


@dataclass(frozen=True)
class Leakage:
    """What a partner rule shows the model. Every field is a share, from 0 to 1."""

    held_out: float
    """Partners that are held-out inputs."""
    held_out_reached: float
    """Held-out inputs that came up as a partner at least once in these draws."""
    same_label: float
    """Partners with the label of x, among those whose label is known."""
    unchanged: float
    """Partners that are x itself."""


def check_invariance(task: Task, draws: int = 8, seed: int = 0) -> int:
    """Transform each training input `draws` times; raise ValueError if a label changes.

    Labels come from `task.label`, or else from the task's own examples. Returns how many
    transformed inputs could be judged, and refuses to pass a check that judged none.

    >>> from lihr_utils import modular_task
    >>> check_invariance(modular_task("quad", p=11), draws=5)
    540
    """
    _check_task(task)
    judged = judge_transform(task, draws, seed)
    if judged == 0:
        raise ValueError(
            f"No transformed input of {task.name!r} is among its examples, so none can be judged. "
            "Give the task a `label` function."
        )
    return judged


def judge_transform(task: Task, draws: int = 8, seed: int = 0) -> int:
    """Raise on the first changed label that can be seen, and count the inputs judged."""
    judged = 0
    for draw in range(whole_number("draws", draws, 1)):
        moved = task.transformed(task.train_inputs, keyed_generator(seed, "audit", draw))
        labels = _true_labels(task, moved)
        known = labels != UNKNOWN
        if (changed := known & (labels != task.train_labels)).any():
            row = int(changed.nonzero()[0])
            raise ValueError(
                f"The transform of {task.name!r} changes a label: "
                f"{task.text(task.train_inputs[row])} has label {int(task.train_labels[row])}, "
                f"but it became {task.text(moved[row])}, which has label {int(labels[row])}."
            )
        if task.label is None:
            # Finding x itself among the examples is no evidence.
            known &= (moved != task.train_inputs).flatten(1).any(dim=1)
        judged += int(known.sum())
    return judged


def leakage(task: Task, partners: str = "train", draws: int = 20, seed: int = 0) -> Leakage:
    """Draw `draws` partners for each training input under a rule, and report what they are.

    >>> from lihr_utils import modular_task
    >>> task = modular_task("add", p=47)
    >>> leakage(task, "train").held_out, round(leakage(task, "orbit").held_out, 1)
    (0.0, 0.5)
    """
    _check_task(task)
    rule = PARTNER_RULES[known_name("partners", partners, PARTNER_RULES)]
    reached = torch.zeros(len(task.test_inputs), dtype=torch.bool)
    leaked = known = same_label = unchanged = 0
    for draw in range(whole_number("draws", draws, 1)):
        drawn = rule(task, task.train_inputs, keyed_generator(seed, "audit", draw))
        positions, labels = task.held_out_position(drawn), _true_labels(task, drawn)
        reached[positions[positions >= 0]] = True
        leaked += int((positions >= 0).sum())
        known += int((labels != UNKNOWN).sum())
        same_label += int((labels == task.train_labels).sum())
        unchanged += int((drawn == task.train_inputs).flatten(1).all(dim=1).sum())
    total = draws * len(task.train_inputs)
    return Leakage(
        held_out=leaked / total,
        held_out_reached=int(reached.sum()) / len(reached),
        same_label=same_label / known if known else float("nan"),
        unchanged=unchanged / total,
    )


def leaked_share(task: Task, draws: int = 20, seed: int = 0) -> float:
    """Return `leakage(task, "orbit").held_out` alone, which needs no labels and so is quick."""
    generators = (keyed_generator(seed, "audit", draw) for draw in range(draws))
    drawn = (task.transformed(task.train_inputs, generator) for generator in generators)
    return sum(int(task.is_held_out(rows).sum()) for rows in drawn) / draws / len(task.train_inputs)


def _check_task(task: object) -> None:
    if not isinstance(task, Task):
        raise ValueError(f"task={task!r}: must be a Task, such as modular_task('add').")


def _true_labels(task: Task, inputs: Tensor) -> Tensor:
    if task.label is not None:
        labels = torch.as_tensor(task.label(inputs.clone()))
        if labels.shape != (len(inputs),):
            raise ValueError(
                f"label returned shape {tuple(labels.shape)} for {len(inputs)} rows: "
                "it must return one label for each."
            )
        return labels
    return task._known_labels(inputs)
