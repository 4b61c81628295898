"""`trace` and `slq` beside PyHessian, hessian-eigenthings and curvlinops, in one run.

    .venv/bin/pip install --no-deps -r benchmarks/requirements.txt
    .venv/bin/python benchmarks/curvature.py [--save benchmarks/curvature.json]

Every library gets the same trained model, the same 1,024 examples and one thread. The models are
the profile's transformer, an MLP and a small CNN. Times are CPU seconds. It takes about five
minutes, and fails if the transformer misses a target.
"""

import argparse
import copy
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import curvlinops
import hessian_eigenthings as eigenthings
import pyhessian
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.profiles import load_profile
from lihr_utils.runs.machine import describe_machine

EXAMPLES, PRODUCTS, LANCZOS_STEPS, CHUNKS = 1024, (48, 99), 48, (256, 128, 64)
PILOT, FEWEST_PROBES, ROUNDS, CLOSE = 24, 3, 3, 1.5
TRACE_TARGET, SLQ_TARGET = 16.0, 1.0


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def fitted(model: nn.Module, x: Tensor, y: Tensor) -> "Libraries":
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for rows in torch.randint(EXAMPLES, (400, 128)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return Libraries(model.eval(), x, y)


def small_models() -> dict[str, "Libraries"]:
    """An MLP and a CNN, trained to tell ten noisy 8 × 8 patterns apart."""
    torch.manual_seed(0)
    y = torch.randint(10, (EXAMPLES,))
    x = torch.randn(10, 1, 8, 8)[y] / 3 + torch.randn(EXAMPLES, 1, 8, 8)
    mlp = nn.Flatten(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()
    cnn = nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 16, 3), nn.GELU(), nn.Flatten()
    return {
        name: fitted(nn.Sequential(*layers, nn.Linear(256, 10)), x, y)
        for name, layers in {"MLP": mlp, "CNN": cnn}.items()
    }


class Libraries:
    """Each method builds its operator anew, so that building it counts for everyone."""

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        self.model, self.x, self.y = model, x, y

    def trace(self, chunk: int, probes: int, seed: int = 0) -> Any:
        return lihr.trace(self.ours(chunk), probes, seed, progress=False)

    def ours(self, chunk: int) -> lihr.Hessian:
        batches = list(zip(self.x.split(chunk), self.y.split(chunk), strict=True))
        return lihr.Hessian(self.model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), batches)

    def pyhessian(self) -> Any:
        model = copy.deepcopy(self.model)  # it leaves a graph in .grad
        return pyhessian.hessian(model, nn.CrossEntropyLoss(), (self.x, self.y), cuda=False)

    def eigenthings(self) -> Any:
        loss = eigenthings.supervised_loss(F.cross_entropy)
        return eigenthings.HessianOperator(self.model, [(self.x, self.y)], loss)

    def curvlinops(self) -> Any:
        weights, data = list(self.model.parameters()), [(self.x, self.y)]
        return curvlinops.HessianLinearOperator(
            self.model, nn.CrossEntropyLoss(), weights, data, check_deterministic=False
        )


def compare_traces(libraries: Libraries, products: int) -> dict[str, Any]:
    """Give each rival so many products, then time `trace` to the best one's standard error."""
    rivals = {
        "PyHessian": lambda: libraries.pyhessian().trace(products, tol=-math.inf),
        "hessian-eigenthings": lambda: eigenthings.trace(
            libraries.eigenthings(), num_matvecs=products, seed=0
        ),
        "curvlinops": lambda: curvlinops.hutchinson_trace(libraries.curvlinops(), products),
    }
    (samples, result, value), seconds = zip(*map(timed, rivals.values()), strict=True)
    plain_stderr = statistics.stdev(samples) / math.sqrt(len(samples))
    values = statistics.fmean(samples), result.estimate, float(value)
    # curvlinops reports no error, but this is PyHessian's estimator.
    errors = plain_stderr, result.stderr, plain_stderr
    table = {
        name: dict(zip(("value", "stderr", "seconds"), row, strict=True))
        for name, *row in zip(rivals, values, errors, seconds, strict=True)
    }
    # One timing cannot rank rivals that are close, so `trace` must beat each of those.
    costs = {name: row["seconds"] * row["stderr"] ** 2 for name, row in table.items()}
    best = [name for name, cost in costs.items() if cost <= CLOSE * min(costs.values())]
    wanted = min(table[name]["stderr"] for name in best)
    work: dict[str, Callable[[], Any]] = {name: rivals[name] for name in best}
    for chunk in CHUNKS:
        # The probes follow from another seed's spread, so that no lucky error bar sets them.
        spread = libraries.trace(chunk, PILOT, seed=1).stderr * math.sqrt(PILOT)
        probes = max(FEWEST_PROBES, math.ceil((spread / wanted) ** 2))
        while (estimate := libraries.trace(chunk, probes)).stderr > wanted:
            probes = math.ceil(1.1 * probes)
        name = f"trace, batches of {chunk}"
        table[name] = {"value": estimate.value, "stderr": estimate.stderr, "probes": probes}
        work[name] = partial(libraries.trace, chunk, probes)
    # They take turns, so that a fast or a slow spell of the machine falls on all alike.
    with torch.random.fork_rng():
        rounds = [{name: timed(each)[1] for name, each in work.items()} for _ in range(ROUNDS)]
    for name in work:
        table[name]["seconds"] = statistics.median(each[name] for each in rounds)
        if name not in best:
            quickest = min(table[rival]["seconds"] for rival in best)
            table[name]["speed_ratio"] = quickest / table[name]["seconds"]
    return table


def compare_spectra(libraries: Libraries) -> dict[str, float]:
    def eig(matrix: Tensor, eigenvectors: bool) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(matrix)
        return values[:, None], vectors

    torch.eig = eig  # PyHessian 0.1 ends on this function, which PyTorch has removed
    steps = LANCZOS_STEPS
    work = {
        "PyHessian": lambda: libraries.pyhessian().density(iter=steps, n_v=1),
        "hessian-eigenthings": lambda: eigenthings.spectral_density(
            libraries.eigenthings(), num_runs=1, lanczos_steps=steps, seed=0
        ),
        # Given the boundaries, it spends no products on finding them.
        "curvlinops": lambda: curvlinops.lanczos_approximate_spectrum(
            libraries.curvlinops(), steps, boundaries=(-1e4, 1e4)
        ),
        "slq": lambda: lihr.slq(libraries.ours(EXAMPLES), steps, probes=1, progress=False),
    }
    rounds = [{name: timed(each)[1] for name, each in work.items()} for _ in range(2)]
    return {name: min(each[name] for each in rounds) for name in work}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the measurements to this JSON file")
    parser.add_argument("--profile", default="small", help="whose weight-decay model to measure")
    parser.add_argument("--store", type=Path, help="keep that model in this folder for next time")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Using backward.. with create_graph")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    config = load_profile(options.profile).config("add", "weight_decay", seed=0)
    task = config.build_task()
    model = lihr.train(config, options.store, device="cpu", progress=False).model()
    libraries = Libraries(model, task.train_inputs[:EXAMPLES], task.train_labels[:EXAMPLES])
    libraries.ours(EXAMPLES) @ libraries.ours(EXAMPLES).weights()  # warm-up, at nobody's cost
    traces: dict[str, dict[int, Any]] = {}
    for kind, each in {"transformer": libraries, **small_models()}.items():
        for products in PRODUCTS:
            table = traces.setdefault(kind, {})[products] = compare_traces(each, products)
            print(f"The {kind}, with the others at {products} products:")
            for name, row in table.items():
                ratio = f"{row['speed_ratio']:5.1f}× sooner" if "speed_ratio" in row else ""
                error = f"{row['value']:9.5g} ± {row['stderr'] / row['value']:<7.2%}"
                print(f"  {name:22}{error}{row['seconds']:6.2f} s {ratio}", flush=True)
    spectra = compare_spectra(libraries)
    for name, seconds in spectra.items():
        print(f"{name:24}{LANCZOS_STEPS} Lanczos steps {seconds:6.2f} s")
    slq_ratio = min(seconds for name, seconds in spectra.items() if name != "slq") / spectra["slq"]
    print(f"slq runs at {slq_ratio:.2f}× the speed of the fastest other")
    if options.save:
        measured = {
            "machine": describe_machine(torch.device("cpu")),
            "profile": options.profile,
            "trace_by_model_and_products_of_the_others": traces,
            "lanczos_seconds": {name: round(seconds, 2) for name, seconds in spectra.items()},
            "slq_speed_ratio": round(slq_ratio, 2),
        }
        rounded = json.loads(json.dumps(measured), parse_float=lambda x: float(f"{float(x):.5g}"))
        options.save.write_text(json.dumps(rounded, indent=2) + "\n")
    trace_ratio = min(
        max(row.get("speed_ratio", 0) for row in table.values())
        for table in traces["transformer"].values()
    )
    return int(trace_ratio < TRACE_TARGET or slq_ratio < SLQ_TARGET)


if __name__ == "__main__":
    sys.exit(main())
