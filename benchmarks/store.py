"""Listing, looking up and tabulating stores of up to 5,000 runs.

    .venv/bin/python benchmarks/store.py [--save benchmarks/store.json]

The stores hold copies of one short run's record under other ids, with a curve as long as that of
a run of 15,000 steps at `paper`. It fails unless the time grows linearly.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from training import read_options

import lihr_utils as lihr
from lihr_utils.backends.whereabouts import States
from lihr_utils.runs.formats import write_record
from lihr_utils.runs.machine import describe_machine
from lihr_utils.runs.recording import TrainingJob
from lihr_utils.runs.store import Store

SIZES, EVALUATIONS, ROUNDS = [1250, 2500, 5000], 150, 3
MOST_GROWTH = 1.5
"""Of the time for one run, from the smallest store to the largest. Quadratic growth gives 4."""
SAMPLE = lihr.RunConfig(p=7, width=8, max_steps=EVALUATIONS, eval_every=1, fixed_budget=True)


def fill(store: Store, sample: lihr.Run, size: int) -> list[lihr.RunConfig]:
    configs = [SAMPLE.replace(seed=seed) for seed in range(size)]
    for config in configs:
        fields = sample.record | {"id": config.run_id, "config": config.settings}
        write_record(store.folder(config), fields, sample._curve)
    return configs


def seconds(work: Callable[[], int], size: int) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        assert work() == size
        times.append(time.perf_counter() - start)
    return round(min(times), 2)


def measure(sample: lihr.Run, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        configs, states = fill(store, sample, size), States(store)
        works = {
            "list_and_tabulate": lambda: len(lihr.to_frame(lihr.load_runs(store))),
            "stored_sweep": lambda: len(lihr.sweep(configs, store, device="cpu", progress=False)),
            "status": lambda: sum(states.of(TrainingJob(store, c)) == "done" for c in configs),
        }
        return {name: seconds(work, size) for name, work in works.items()}


def main() -> int:
    options = read_options(__doc__)
    sample = lihr.train(SAMPLE, device="cpu", progress=False)
    times = {size: measure(sample, size) for size in SIZES}
    first, last = SIZES[0], SIZES[-1]
    growth = {n: round(times[last][n] / last / (t / first), 2) for n, t in times[first].items()}
    measured = {"seconds": times, "growth_of_the_time_a_run": growth}
    print(json.dumps(measured, indent=2))
    if options.save:
        machine = describe_machine(torch.device("cpu"))
        options.save.write_text(json.dumps({"machine": machine} | measured, indent=2) + "\n")
    return int(max(growth.values()) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
