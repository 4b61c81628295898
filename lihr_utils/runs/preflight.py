"""What happens before any training: checks that need the data, and an estimate of the time."""

import json
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from lihr_utils.methods import METHODS
from lihr_utils.models.catalogue import SIZED_BY_SETTINGS, is_pretrained
from lihr_utils.randomness import CPU
from lihr_utils.runs.building import architecture
from lihr_utils.runs.config import RunConfig, uses_group
from lihr_utils.runs.machine import memory_bytes, training_numerics
from lihr_utils.runs.rehearsal import rehearse
from lihr_utils.runs.sizing import TOKENS_A_WORD, memory_needed, model_size
from lihr_utils.runs.trainer import Trainer
from lihr_utils.tasks.audit import judge_transform
from lihr_utils.tasks.task import Task

_ALL_THE_SAME_FOR_SPEED = {"task", "seed", "split_seed", "partners", "lr", "weight_decay", "alpha"}
_ALL_THE_SAME_FOR_SPEED |= {"sigma", "rho", "max_steps", "eval_every", "transfer_steps", "group"}
_TRIAL_ROWS, _TRIAL_PRETRAINING_STEPS, _LARGEST_TRIAL = 1024, 20, 20_000_000
_SHARE_OF_PEAK = 0.5
_trials: dict[tuple[torch.device, str], tuple[float, float, float]] = {}


def check_runnable(configs: Iterable[RunConfig], device: torch.device | None) -> None:
    """The device is None where it is on another machine."""
    audited: set[Task] = set()
    rehearsed: set[str] = set()
    for config in configs:
        if device is not None:
            _check_memory(config, device)
        positions, length = model_size(config).positions, config.build_task().length
        if positions is not None and 0 < positions < length:
            raise ValueError(f"model has {positions} positions, and the task's rows need {length}.")
        task = config.task
        if isinstance(task, Task) and uses_group(config.settings) and task not in audited:
            judge_transform(task)
            audited.add(task)
        architecture(config)  # for a pretrained model: is it there, and do x and gx align?
        if config._code and model_size(config).parameters <= _LARGEST_TRIAL:
            kind = _kind(config) + str(config.settings["task"])
            if kind not in rehearsed:
                rehearse(config, device or CPU)
                rehearsed.add(kind)


def _kind(config: RunConfig) -> str:
    """Runs of one kind take the same way through the code."""
    settings = config.settings
    kind = {name: value for name, value in settings.items() if name not in _ALL_THE_SAME_FOR_SPEED}
    return json.dumps([0 < settings.get("alpha", 0) < 1, kind], sort_keys=True)


def _check_memory(config: RunConfig, device: torch.device) -> None:
    if (needed := memory_needed(config)) <= (available := memory_bytes(device)):
        return
    model = f"model={config._named('model')!r}"
    if config.model in SIZED_BY_SETTINGS:
        model = f"width={config.width}, layers={config.layers}"
    remedies = ["a smaller model", "micro_batch_size"]
    if config.model != "transformer" and not callable(config.model):
        remedies += ["gradient_checkpointing", "lora_rank with precision='bfloat16'"]
    raise ValueError(
        f"{model}, batch_size={config.batch_size}: with {model_size(config).parameters:,} "
        f"parameters this needs about {needed / 1e9:.0f} GB, and the {device.type} has "
        f"{available / 1e9:.0f} GB. Try {', '.join(remedies)}, or the `small` profile."
    )


def seconds_per_step(config: RunConfig, device: torch.device) -> float:
    """Estimate the time for a step, with its share of evaluation and pretraining."""
    settings, task = config.settings, config.build_task()
    key = device, _kind(config)
    if key not in _trials:
        try:
            too_large = model_size(config).parameters > _LARGEST_TRIAL
            _trials[key] = (_by_counting if too_large else _trial)(config, device)
        except Exception:
            return 0.0  # the real run will meet the same error, and report it
    step, row, pretraining_step = _trials[key]
    evaluation = row * (len(task.train_inputs) + len(task.test_inputs))
    pretraining = pretraining_step * settings.get("transfer_steps", 0)
    return step + evaluation / config.eval_every + pretraining / config.max_steps


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _trial(config: RunConfig, device: torch.device) -> tuple[float, float, float]:
    """Time a step, the scoring of a row and a step of pretraining, on a throwaway model."""
    with training_numerics(1, device):
        trainer = Trainer(config, device)
        task = trainer.task
        # The first step pays for allocation and warm-up; padded batches differ in length.
        steps = sorted(_seconds(trainer.take_step, device) for _ in range(3))
        step = steps[task.padding is not None]
        x, y = task.train_inputs[:_TRIAL_ROWS], task.train_labels[:_TRIAL_ROWS]
        row = _seconds(lambda: trainer.score(x, y), device) / len(x)
        pretraining = _seconds(lambda: trainer.pretrain(_TRIAL_PRETRAINING_STEPS), device)
    return step, row, pretraining / _TRIAL_PRETRAINING_STEPS


def _by_counting(config: RunConfig, device: torch.device) -> tuple[float, float, float]:
    """The same from the number of operations, where a trial would itself take minutes."""
    row = operations_a_row(config) / (_SHARE_OF_PEAK * _peak_rate(device, config.precision))
    return forward_equivalents(config) * config._batch_rows * row, row, 0.0


def operations_a_row(config: RunConfig) -> float:
    """Count the operations of a forward pass on one input of average length."""
    task = config.build_task()
    words = float((task.train_inputs != (-1 if task.padding is None else task.padding)).sum())
    tokens = words / len(task.train_inputs) * (TOKENS_A_WORD if is_pretrained(config.model) else 1)
    return 2 * model_size(config).parameters * tokens


def forward_equivalents(config: RunConfig) -> float:
    """Count what a step costs, in forward passes over its batch."""
    size = model_size(config)
    method = "weight_decay" if callable(config.method) else config.method  # a guess: one pass
    own = tuple((name, getattr(config, name)) for name in METHODS[method].defaults)
    gradient_passes, forward_passes = _passes(method, own)
    forwards = 2 + size.trainable / size.parameters + config.gradient_checkpointing
    return forwards * gradient_passes + forward_passes


@cache
def _passes(method: str, settings: tuple[tuple[str, Any], ...]) -> tuple[float, float]:
    """A tiny run counts the passes that a method makes."""
    tiny = Trainer(RunConfig(p=5, width=4, method=method, **dict(settings)), torch.device("cpu"))
    tiny.take_step()
    return tiny.cost["gradient_passes"], tiny.cost["forward_passes"]


@cache
def _peak_rate(device: torch.device, precision: str) -> float:
    """Measure the operations a second in a matrix product."""
    n = 4096 if device.type == "cuda" else 512
    with training_numerics(threads=1):
        matrix = torch.ones(n, n, dtype=getattr(torch, precision), device=device)
        return 2 * n**3 / min(_seconds(lambda: matrix @ matrix, device) for _ in range(3))
