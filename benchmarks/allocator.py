"""A training step at the paper's setting, with glibc's allocator as it comes and as workers set it.

    .venv/bin/python benchmarks/allocator.py [--save benchmarks/allocator.json]

Two processes, one for each setting, take turns. It fails if the workers' setting is slower.
"""

import json
import resource
import statistics
import sys
import time
from functools import cache

import loky
from training import PAPER, read_options

from lihr_utils.backends.workers import KEEP_FREED_MEMORY
from lihr_utils.randomness import CPU
from lihr_utils.runs.machine import describe_machine, training_numerics
from lihr_utils.runs.trainer import Trainer

ROUNDS, STEPS_A_ROUND = 10, 10
METHODS = ("weight_decay", "lihr_rand", "lihr_max")
SETTINGS = {"default": {}, "workers": KEEP_FREED_MEMORY}


@cache
def trainer_of(method: str) -> Trainer:
    return Trainer(PAPER.replace(method=method), CPU)


def cost_of_a_step(method: str) -> tuple[float, float]:
    """Return CPU milliseconds, the kernel's among them, and page faults."""
    with training_numerics(1):
        trainer = trainer_of(method)
        start, faults = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(STEPS_A_ROUND):
            trainer.take_step()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        return (time.process_time() - start) * 1000 / STEPS_A_ROUND, faults / STEPS_A_ROUND


def compare(method: str) -> dict[str, dict[str, float] | float]:
    pools = {name: loky.ProcessPoolExecutor(1, env=env) for name, env in SETTINGS.items()}
    rounds = [
        {name: pool.submit(cost_of_a_step, method).result() for name, pool in pools.items()}
        for _ in range(ROUNDS + 1)
    ][1:]
    for pool in pools.values():
        pool.shutdown()

    def medians(column: int) -> dict[str, float]:
        return {n: round(statistics.median(r[n][column] for r in rounds), 1) for n in SETTINGS}

    ratio = statistics.median(each["default"][0] / each["workers"][0] for each in rounds)
    return {"step_ms": medians(0), "page_faults": medians(1), "speed_ratio": round(ratio, 2)}


def main() -> int:
    options, rows = read_options(__doc__), {}
    for method in METHODS:
        rows[method] = compare(method)
        print(method, rows[method], flush=True)
    if options.save:
        with training_numerics(1):
            measured = {"machine": describe_machine(CPU), "methods": rows}
        options.save.write_text(json.dumps(measured, indent=2) + "\n")
    return statistics.geometric_mean(row["speed_ratio"] for row in rows.values()) < 1


if __name__ == "__main__":
    from allocator import main as importable_main  # so that the processes keep their trainers

    sys.exit(importable_main())
