"""Stacked training at the paper's setting, against a stock PyTorch model timed in the same run.

    .venv/bin/python benchmarks/stacking.py --device cuda [--save benchmarks/stacking-gpu.json]

A stack has several of Table 4's tasks under three seeds. Its time includes the members' draws and
leaves out evaluation, as the baseline's does. This fails if the host's share grows with a stack.
Without a GPU, waits are counted on the tests' pretend one.
"""

import json
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from training import PAPER, baseline_step, read_options

from lihr_utils.backends.stacking.helpers import BLOCK_STEPS, Helpers
from lihr_utils.backends.stacking.together import (
    Lane,
    evaluate_if_due,
    new_stream,
    take_steps,
    wait_for,
)
from lihr_utils.methods import METHODS
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.machine import describe_machine, resolve_device, training_numerics
from lihr_utils.runs.trainer import Trainer
from lihr_utils.tasks.modular import OPERATIONS

GOAL, MOST_DRAW_MS = 30, 0.5
SEEDS, ROUNDS = 3, 3
STEPS_A_ROUND = {"cuda": 100, "cpu": 1}
UNTIMED_STEPS = {"cuda": 150, "cpu": 0}
"""These use up the draws that a stack's helpers made while a rival was timed."""


class Counting(TorchDispatchMode):
    """Counts the operations that do work, and those that bring a value to the host."""

    operations = reads = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        on_host = isinstance(result, torch.Tensor) and result.is_cpu
        copied_back = "_to_copy" in str(operation) and on_host and not args[0].is_cpu
        self.reads += "_local_scalar_dense" in str(operation) or copied_back
        self.operations += not operation.is_view and "profiler" not in str(operation)
        return result


def steps_a_second(take: Callable[[int], None], steps: int, device: torch.device) -> float:
    wait_for(device)
    start = time.perf_counter()
    take(steps)
    wait_for(device)
    return steps / (time.perf_counter() - start)


def repeated(step: Callable[[], None], count: int) -> None:
    for _ in range(count):
        step()


def hosts_share(
    lanes: list[Lane], configs: list[list[RunConfig]], device: torch.device
) -> dict[str, float]:
    """Count before a graph is captured, which would hide the operations inside it."""
    with Counting() as step:
        for lane in lanes:
            with torch.cuda.stream(lane.stream):
                lane.stack.update()
        wait_for(device)
    if device.type == "cuda":
        with Counting() as evaluation:
            evaluate_if_due(lanes)
        waits = evaluation.reads
    else:
        waits = sum(map(pretend_waits, configs))
    return {
        "operations_a_step": step.operations,
        "waits_an_evaluation": waits,
        "draw_ms_a_stack": round(statistics.mean(map(draw_ms, lanes)), 3),
    }


def pretend_waits(configs: list[RunConfig]) -> int:
    pretend = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "pretend_gpu.py"))
    with pretend["PretendGpu"]().installed() as gpu:
        members = [Trainer(config, pretend["CUDA"]) for config in configs]
        with closing(Helpers(members)) as helpers:
            twin = Lane(members, helpers, new_stream(pretend["CUDA"]))
            before = gpu.waits
            evaluate_if_due([twin])
            return gpu.waits - before


def draw_ms(lane: Lane) -> float:
    """Time this process's part in a step's batches and partners, with helpers as on a GPU."""
    draws, steps = lane.stack.draws, 4 * BLOCK_STEPS
    with (
        mock.patch("lihr_utils.backends.stacking.helpers.count_helpers", return_value=2),
        closing(Helpers(lane.members)) as helpers,
        mock.patch.multiple(draws, helpers=helpers, from_host=None),
    ):
        repeated(draws.receive, BLOCK_STEPS)
        start = time.process_time()
        repeated(draws.receive, steps)
        return (time.process_time() - start) * 1000 / steps


def compare(methods: list[str], tasks: int, device: torch.device) -> dict[str, Any]:
    """Time the rivals in turns, and drop the first round. Rates are in one run's steps a second."""
    cells = [(task, seed) for task in list(OPERATIONS)[:tasks] for seed in range(SEEDS)]
    configs = [[PAPER.replace(task=t, method=m, seed=seed) for t, seed in cells] for m in methods]
    stacks = [[Trainer(config, device) for config in stack] for stack in configs]
    members = [member for stack in stacks for member in stack]
    with closing(Helpers(members)) as helpers:
        lanes = [Lane(stack, helpers, new_stream(device)) for stack in stacks]
        counts = hosts_share(lanes, configs, device)
        rivals = {"baseline": (1, partial(repeated, baseline_step(device)))}
        if len(methods) == 1:
            alone = Trainer(PAPER.replace(method=methods[0]), device)
            rivals["alone"] = 1, partial(repeated, alone.take_step)
        rivals["stacked"] = len(members), partial(take_steps, lanes)
        rates: dict[str, list[float]] = {name: [] for name in rivals}
        for _ in range(ROUNDS + 1):
            for name, (runs, take) in rivals.items():
                take(UNTIMED_STEPS[device.type] * (name == "stacked"))
                rates[name].append(runs * steps_a_second(take, STEPS_A_ROUND[device.type], device))
    medians = {name: round(statistics.median(each[1:]), 1) for name, each in rates.items()}
    ratio = round(medians["stacked"] / medians["baseline"], 2)
    row = {"methods": methods, "members": len(members), "ratio": ratio, "steps_per_second": medians}
    return row | counts


def main() -> int:
    options = read_options(__doc__)
    device, rows = resolve_device(options.device), []
    sizes = [([method], tasks) for method in ("weight_decay", "lihr_rand") for tasks in (1, 6)]
    with training_numerics(1, device, repeatable=False):
        machine = describe_machine(device)
        for methods, tasks in sizes + [(list(METHODS), 1)] * (device.type == "cuda"):
            rows.append(compare(methods, tasks, device))
            print(rows[-1], flush=True)
    if options.save:
        options.save.write_text(json.dumps({"machine": machine, "stacks": rows}, indent=2) + "\n")
    if device.type == "cuda":
        print(f"A stack of 18 makes {rows[1]['ratio']}× the baseline's steps; the goal is {GOAL}×.")
    missed = [
        f"{name} grows from {few[name]} to {many[name]}"
        for few, many in (rows[0:2], rows[2:4])
        for name in ("operations_a_step", "waits_an_evaluation")
        if many[name] > few[name]
    ]
    if (slowest := max(row["draw_ms_a_stack"] for row in rows)) >= MOST_DRAW_MS:
        missed.append(f"draws take {slowest} ms a step")
    if missed:
        print(f"Missed: {'; '.join(missed)}.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
