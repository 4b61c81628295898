"""Stacked training at the paper's setting, against a stock PyTorch model timed in the same run.

    .venv/bin/python benchmarks/stacking.py --device cuda [--save benchmarks/stacking-gpu.json]

A stack has the six tasks of Table 4 under several seeds. Its time includes the members' draws and
leaves out evaluation, as the baseline's does. On a GPU this fails if the goal is missed.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from training import PAPER, baseline_step, read_options

from lihr_utils.backends.stacking.stack import Stack
from lihr_utils.runs.machine import describe_machine, resolve_device, training_numerics
from lihr_utils.runs.trainer import Trainer
from lihr_utils.tasks.modular import OPERATIONS

GOAL = 30
METHODS = ["weight_decay", "lihr_rand"]
SEEDS = {"cuda": [3, 10], "cpu": [3]}
STEPS_A_ROUND = {"cuda": 100, "cpu": 1}
ROUNDS = 5
UNTIMED_STEPS = {"cuda": 30, "cpu": 0}
"""These use up the draws that a stack's helpers made while a rival was timed."""


def steps_a_second(take_steps: Callable[[int], None], steps: int, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    take_steps(steps)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return steps / (time.perf_counter() - start)


def repeated(step: Callable[[], None]) -> Callable[[int], None]:
    def take_steps(count: int) -> None:
        for _ in range(count):
            step()

    return take_steps


def compare(method: str, seeds: int, device: torch.device) -> dict[str, float]:
    """Time the rivals in turns, and drop the first round. Rates are in one run's steps a second."""
    configs = [
        PAPER.replace(task=task, method=method, seed=seed)
        for task in OPERATIONS
        for seed in range(seeds)
    ]
    stack = Stack([Trainer(config, device) for config in configs])
    rivals = {
        "baseline": (1, repeated(baseline_step(device))),
        "alone": (1, repeated(Trainer(configs[0], device).take_step)),
        "stacked": (len(configs), stack.stepper()),
    }
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(ROUNDS + 1):
        for name, (runs, take_steps) in rivals.items():
            take_steps(UNTIMED_STEPS[device.type])
            rates[name].append(
                runs * steps_a_second(take_steps, STEPS_A_ROUND[device.type], device)
            )
    return {name: round(statistics.median(each[1:]), 1) for name, each in rates.items()}


def main() -> int:
    options = read_options(__doc__)
    device, rows = resolve_device(options.device), []
    with training_numerics(1, device):
        machine = describe_machine(device)
        for method in METHODS:
            for seeds in SEEDS[device.type]:
                rates = compare(method, seeds, device)
                ratio = round(rates["stacked"] / rates["baseline"], 2)
                row = {"method": method, "members": seeds * len(OPERATIONS), "ratio": ratio}
                rows.append(row | {"steps_per_second": rates})
                print(rows[-1], flush=True)
    if options.save:
        options.save.write_text(json.dumps({"machine": machine, "stacks": rows}, indent=2) + "\n")
    # The first row is a stack as Table 4 has them.
    if device.type == "cuda" and rows[0]["ratio"] < GOAL:
        print(f"Missed: {rows[0]['ratio']}× the baseline, where the goal is {GOAL}×.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
