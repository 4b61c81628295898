"""The time, peak memory and accuracy of `top_eigenvalues` and `slq` on large models.

    .venv/bin/python benchmarks/large_models.py [--save benchmarks/large_models.json]

It downloads DistilBERT and SmolLM2-135M, and takes about half an hour on one thread. Each estimator
has a process of its own. It fails if one needs over 8 GB, or if it is inaccurate: λmax is held to a
second difference of the loss, and the spectrum to moments from direct products. Two made-up losses
have a known λmax.
"""

import argparse
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from loky import ProcessPoolExecutor
from torch import Tensor, nn

import lihr_utils as lihr
from lihr_utils.curvature.estimate import sign_probes
from lihr_utils.curvature.vectors import dot
from lihr_utils.runs.machine import describe_machine

MODELS = {
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
}
SENTENCES, LABELS = ["The film was long, but I liked it.", "It tries hard and it fails."], [1, 0]
KNOWN_TOPS = {"Spike": 1001, "One weight": 2}
ESTIMATORS = ["top_eigenvalues", "slq"]
MOST_GB, AGREEMENT, MOMENTS = 8.0, 1e-3, 8


def problem(name: str) -> tuple[nn.Module, Callable[[Any, Any], Tensor], Any]:
    """Return a model, its loss and one batch."""
    if name == "Spike":  # 500(w·u)² + ½‖w‖² for a unit vector u

        def loss_fn(model: Any, u: Tensor) -> Tensor:
            return 500 * (model.weight * u).sum() ** 2 + model.weight.square().sum() / 2

        return nn.Linear(30_000_000, 1, bias=False), loss_fn, torch.full((1, 30_000_000), 3e7**-0.5)
    if name == "One weight":
        return nn.Linear(67_000_000, 1, bias=False), lambda m, _: m.weight[0, 0] ** 2, torch.ones(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    if name == "DistilBERT":
        kind: Any = transformers.AutoModelForSequenceClassification
        batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor(LABELS)
    else:
        kind, batch = (
            transformers.AutoModelForCausalLM,
            tokenizer(SENTENCES[0], return_tensors="pt"),
        )
        batch["labels"] = batch["input_ids"]
    model = kind.from_pretrained(MODELS[name], dtype=torch.float32)
    return model.eval(), lambda model, batch: model(**batch).loss, batch


class KeepFloat64(torch.overrides.TorchFunctionMode):
    """Skips the casts to float32 in Llama's norms and loss, whose rounding would swamp a step."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cast = function in (Tensor.to, Tensor.float) and args[0].dtype == torch.float64
        return args[0] if is_cast else function(*args, **kwargs or {})


@torch.no_grad()
def second_difference(model: nn.Module, loss: Callable[[], Tensor], u: Tensor, top: float) -> float:
    """Return the loss's curvature along the unit vector u, in float64 and without autograd."""
    weights = nn.utils.parameters_to_vector(model.double().parameters())

    def at(distance: float) -> float:
        nn.utils.vector_to_parameters(weights.add(u, alpha=distance), model.parameters())
        return float(loss())

    # A longer step would cross a ReLU's kink, or feel the fourth derivative.
    with KeepFloat64():
        step = math.sqrt(1e-5 * (middle := at(0)) / top)
        return (at(step) + at(-step) - 2 * middle) / step**2


def moment_error(H: lihr.Hessian, spectrum: lihr.Spectrum) -> float:
    """Return the worst relative error in the spectrum's moments, against vᵀHᵏv on its probes."""
    probes, scale = spectrum.trace.samples, float(spectrum.nodes.abs().max())
    direct = torch.zeros(MOMENTS, dtype=torch.float64)
    for v in sign_probes(H, probes, seed=0):
        for k in range(0, MOMENTS, 2):
            before, v = v, (H @ v).div_(scale)
            direct[k : k + 2] += torch.tensor([dot(before, v), dot(v, v)]) / (probes * len(v))
    powers = (spectrum.nodes / scale) ** torch.arange(1, MOMENTS + 1)[:, None]
    return float((powers @ spectrum.weights / direct - 1).abs().max())


def measure(name: str, estimator: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, loss_fn, batch = problem(name)
    H, start = lihr.Hessian(model, loss_fn, [batch]), time.process_time()
    found = getattr(lihr, estimator)(H)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if estimator == "slq":
        top, residual = float(found.nodes[-1]), found.residuals[-1]
        error = moment_error(H, found)
    else:
        top, residual, u = float(found.values[0]), found.residuals[0], found.vectors[:, 0]
        truth = KNOWN_TOPS.get(name) or second_difference(
            model, lambda: loss_fn(model, batch), u, top
        )
        error = abs(top / truth - 1)
    return {
        "weights": H.shape[0],
        "top": float(f"{top:.7g}"),
        "residual": float(f"{residual:.2g}"),
        "relative_error": float(f"{error:.2g}"),
        "cpu_seconds": round(seconds, 1),
        "peak_gb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="add the measurements to this JSON file")
    names = [*KNOWN_TOPS, *MODELS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these alone")
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    options, missed = parser.parse_args(), False
    record = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    for name, estimator in product(options.only, options.estimators):
        with ProcessPoolExecutor(1) as process:
            row = process.submit(measure, name, estimator).result()
        print(name, estimator, row, flush=True)
        rows = record.setdefault(name, {})
        rows[estimator] = row | {"machine": describe_machine(torch.device("cpu"), True)}
        gap = max(abs(each["top"] / row["top"] - 1) for each in rows.values())
        missed |= row["peak_gb"] > MOST_GB or max(gap, row["relative_error"]) > AGREEMENT
        if options.save:
            options.save.write_text(json.dumps(record, indent=2) + "\n")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
