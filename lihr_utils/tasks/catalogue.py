"""The built-in tasks by name: the settings that each takes, its title, and building it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lihr_utils.tasks.graphs import QUESTIONS, graph_task
from lihr_utils.tasks.modular import OPERATIONS, modular_task, training_size
from lihr_utils.tasks.task import Task
from lihr_utils.tasks.text import TEXT_OPERATIONS, text_task

LANGUAGE_TASKS = [*TEXT_OPERATIONS, *QUESTIONS]
TASKS = [*OPERATIONS, *LANGUAGE_TASKS]
TASK_SETTINGS = ["p", "train_fraction", "group", "train_graphs", "test_graphs"]


def task_defaults(name: str) -> dict[str, Any]:
    """Return the settings that a task takes. Stored run ids depend on these: never edit one."""
    if name in QUESTIONS:
        return {"train_graphs": 250, "test_graphs": 500}
    if name in TEXT_OPERATIONS:
        return {"p": 97, "train_fraction": 0.5, "group": "literal"}
    return {"p": 97, "train_fraction": OPERATIONS[name].train_fraction}


def task_title(name: str) -> str:
    if name in QUESTIONS:
        return QUESTIONS[name].title
    operation = OPERATIONS.get(TEXT_OPERATIONS.get(name, name))
    return operation.formula if operation else name


def least_training_size(name: str, settings: Mapping[str, Any]) -> int:
    """Check a task's settings without building it; say how many inputs it trains on at least."""
    if name in QUESTIONS:
        return int(settings["train_graphs"])
    return training_size(TEXT_OPERATIONS.get(name, name), settings["p"], settings["train_fraction"])


@lru_cache(maxsize=64)
def named_task(name: str, seed: int, **settings: Any) -> Task:
    if name in QUESTIONS:
        return graph_task(name, seed=seed, **settings)
    return (text_task if name in TEXT_OPERATIONS else modular_task)(name, seed=seed, **settings)
