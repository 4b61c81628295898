"""Training speed at the paper's setting, against a stock PyTorch model timed in the same run.

    .venv/bin/python benchmarks/training.py [--device cuda] [--save benchmarks/training.json]

It takes about five minutes on two otherwise idle cores, and fails if a CPU target is missed.
"""

import argparse
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.methods import METHODS
from lihr_utils.runs.machine import describe_machine, resolve_device
from lihr_utils.runs.trainer import Trainer

PAPER = lihr.RunConfig(task="add", p=97, width=128, batch_size=512, lr=1e-4, eval_every=100)
ROUNDS, STEPS_A_ROUND, SWEEP_STEPS, WORKERS = 10, 5, 3000, 2
SPEED_TARGETS = {"weight_decay": 1.8, "lihr_rand": 1.3, "sweep": 2.4}
WORKER_LIMIT_MB = 1000


class StockTransformer(nn.Module):
    """The same architecture and parameter count, from torch.nn's own layers."""

    def __init__(self, task: lihr.Task, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(task.vocab_size, width)
        self.positions = nn.Embedding(task.length, width)
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, task.num_classes)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(task.length))

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.encoder(self.embed(tokens) + self.positions.weight, self.mask, is_causal=True)
        return self.head(states[:, -1])


def baseline_step(device: torch.device) -> Callable[[], None]:
    task = PAPER.build_task()
    model = StockTransformer(task, PAPER.width, PAPER.layers, PAPER.heads).to(device)
    ours = Trainer(PAPER, device).parameters
    assert sum(w.numel() for w in model.parameters()) == sum(w.numel() for w in ours)
    optimizer = torch.optim.AdamW(model.parameters(), PAPER.lr, weight_decay=PAPER.weight_decay)
    inputs, labels = task.train_inputs.to(device), task.train_labels.to(device)

    def step() -> None:
        batch = torch.randperm(len(inputs), device=device)[: PAPER.batch_size]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()

    return step


def milliseconds(
    steps: dict[str, Callable[[], None]],
    device: torch.device,
    threads: int,
    rounds: int = ROUNDS,
    clock: Callable[[], float] = time.perf_counter,
    steps_a_round: int = STEPS_A_ROUND,
) -> dict[str, float]:
    """Time the steps in turns, so that a slow spell hits all of them; drop the first round."""
    torch.set_num_threads(threads)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = clock()
            for _ in range(steps_a_round):
                step()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times[name].append((clock() - start) * 1000 / steps_a_round)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def time_sweep(device: torch.device) -> tuple[float, float]:
    """Return steps a second, from the call to its return, and the peak MB of any worker."""
    peak, done = 0, threading.Event()

    def watch_memory() -> None:
        nonlocal peak
        while not done.wait(0.25):
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    peak = max(peak, child.memory_info().rss)

    configs = [PAPER.replace(seed=seed, max_steps=SWEEP_STEPS) for seed in range(WORKERS)]
    threading.Thread(target=watch_memory, daemon=True).start()
    start = time.perf_counter()
    runs = lihr.sweep(configs, workers=WORKERS, device=device, progress=False)
    seconds = time.perf_counter() - start
    done.set()
    return sum(run.record["outcome"]["steps"] for run in runs) / seconds, peak / 1e6


def read_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save", type=Path, help="write the measurements to this JSON file")
    return parser.parse_args()


def main() -> int:
    options = read_options(__doc__)
    device = resolve_device(options.device)

    baseline = {"baseline": baseline_step(device)}
    ours = {name: Trainer(PAPER.replace(method=name), device).take_step for name in METHODS}
    step_ms = milliseconds(baseline | ours, device, threads=1)
    machine = describe_machine(device)
    before = milliseconds(baseline, device, WORKERS)["baseline"]
    sweep_rate, worker_mb = time_sweep(device)
    after = milliseconds(baseline, device, WORKERS)["baseline"]
    baseline_rate = 1000 / min(before, after)

    ratios = {name: step_ms["baseline"] / ms for name, ms in step_ms.items()}
    for name, ms in step_ms.items():
        print(f"{name:14} {ms:7.1f} ms a step {ratios[name]:5.2f}× the baseline's speed")
    ratios["sweep"] = sweep_rate / baseline_rate
    print(
        f"sweep on {WORKERS} workers: {sweep_rate:.1f} steps/s, {ratios['sweep']:.2f}× the "
        f"baseline's {baseline_rate:.1f} on {WORKERS} threads; {worker_mb:.0f} MB a worker"
    )
    if options.save:
        measured = {
            "machine": machine,
            "step_ms": {name: round(ms, 1) for name, ms in step_ms.items()},
            "speed_ratio": {name: round(ratio, 2) for name, ratio in ratios.items()},
            "sweep_steps_per_second": round(sweep_rate, 1),
            "baseline_steps_per_second": round(baseline_rate, 1),
            "worker_peak_mb": round(worker_mb),
        }
        options.save.write_text(json.dumps(measured, indent=2) + "\n")

    missed = [
        f"{name} under {goal}×" for name, goal in SPEED_TARGETS.items() if ratios[name] < goal
    ]
    if worker_mb >= WORKER_LIMIT_MB:
        missed.append(f"a worker over {WORKER_LIMIT_MB} MB")
    if missed and device.type == "cpu":
        print(f"Missed: {'; '.join(missed)}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
