"""What `LIHR` adds to a step of a small CNN, in a user's own loop.

    .venv/bin/python benchmarks/own_loop.py [--device cuda] [--save benchmarks/own_loop.json]

It takes a minute of one core, and fails if the CPU target is missed.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from training import milliseconds, read_options

import lihr_utils as lihr
from lihr_utils.runs.machine import describe_machine, resolve_device

TARGET, HELD_TO_IT, ROUNDS, HELD_OUT = 1.25, ["batched", "batched_held_out"], 120, 10_000
BATCHES = {"28x28": (128, 1, 28, 28), "8x8": (256, 1, 8, 8)}
"""The target is for the first. The second shows the fixed cost against a step of a few ms."""


def maybe_mirror(images: Tensor, generator: torch.Generator) -> Tensor:
    """Mirror each image with probability ½. It takes one image as well as a batch."""
    mirrored = torch.rand((*images.shape[:-3], 1, 1, 1), generator=generator) < 0.5
    return torch.where(mirrored, images.flip(-1), images)


def cnn_step(
    shape: tuple[int, ...], device: torch.device, settings: dict[str, Any] | None
) -> Callable[[], None]:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * (shape[-1] // 4) ** 2, 10)),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    x, y = torch.rand(shape).to(device), torch.randint(10, shape[:1]).to(device)
    regularise = nullcontext if settings is None else lihr.LIHR(model, maybe_mirror, **settings)

    def step() -> None:
        optimizer.zero_grad()
        with regularise((x, y)):
            nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def measure(shape: tuple[int, ...], device: torch.device) -> dict[str, dict[str, float]]:
    variants = {
        "plain": None,
        "batched": {"batched": True},
        "batched_held_out": {"batched": True, "held_out": torch.rand(HELD_OUT, *shape[1:])},
        "one_by_one": {},
        "batched_max": {"batched": True, "candidates": 4},
    }
    steps = {name: cnn_step(shape, device, settings) for name, settings in variants.items()}
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    # Single steps in turns: longer rounds gave unsteady ratios on a busy machine.
    ms = milliseconds(steps, device, threads=1, rounds=ROUNDS, clock=clock, steps_a_round=1)
    return {k: {"ms": round(v, 1), "ratio": round(v / ms["plain"], 3)} for k, v in ms.items()}


def main() -> int:
    options = read_options(__doc__)
    device = resolve_device(options.device)

    measured = {images: measure(shape, device) for images, shape in BATCHES.items()}
    for images, rows in measured.items():
        for name, row in rows.items():
            print(f"{images:6} {name:18} {row['ms']:6.1f} ms {row['ratio']:5.2f}×")
    if options.save:
        record = {"machine": describe_machine(device, False)} | measured
        options.save.write_text(json.dumps(record, indent=2) + "\n")
    missed = [name for name in HELD_TO_IT if measured["28x28"][name]["ratio"] > TARGET]
    if device.type == "cpu" and missed:
        print(f"Over {TARGET}×: {', '.join(missed)}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
