"""The time, peak memory and accuracy of `top_eigenvalues` and `slq` on large models.

    .venv/bin/python benchmarks/large_models.py [--save benchmarks/large_models.json]

It downloads DistilBERT and SmolLM2-135M, and takes about half an hour on one thread. Each estimator
has a process of its own. It fails if one needs over 8 GB, or if the two disagree on λmax.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from loky import ProcessPoolExecutor

import lihr_utils as lihr
from lihr_utils.runs.machine import describe_machine

MODELS = {
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
}
SENTENCES, LABELS = ["The film was long, but I liked it.", "It tries hard and it fails."], [1, 0]
MOST_GB, AGREEMENT = 8.0, 1e-3


def hessian(name: str) -> lihr.Hessian:
    if name == "Spike":  # 500(w·u)² + ½‖w‖², whose λmax is 1,001
        model, u = torch.nn.Linear(30_000_000, 1, bias=False), torch.full((30_000_000,), 3e7**-0.5)

        def loss_fn(model: Any, _: Any) -> torch.Tensor:
            return 500 * (model.weight * u).sum() ** 2 + model.weight.square().sum() / 2

        return lihr.Hessian(model, loss_fn, [(torch.ones(1),)])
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
    return lihr.Hessian(model, lambda model, batch: model(**batch).loss, [batch])


def measure(name: str, estimator: str, probes: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    H, start = hessian(name), time.process_time()
    if estimator == "slq":
        spectrum = lihr.slq(H, probes=probes)
        top, residual = spectrum.nodes[-1], spectrum.residuals[-1]
    else:
        pairs = lihr.top_eigenvalues(H)
        top, residual = pairs.values[0], pairs.residuals[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "weights": H.shape[0],
        "top": round(float(top), 3),
        "residual": float(f"{residual:.2g}"),
        "cpu_seconds": round(time.process_time() - start, 1),
        "peak_gb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
        **({"probes": probes} if estimator == "slq" else {}),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="add the measurements to this JSON file")
    parser.add_argument("--only", nargs="+", choices=["Spike", *MODELS], help="these models alone")
    parser.add_argument("--probes", type=int, default=4, help="slq's; they run one after another")
    options, missed = parser.parse_args(), False
    record = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    for name in options.only or ["Spike", *MODELS]:
        rows = {}
        for estimator in ("top_eigenvalues", "slq"):
            with ProcessPoolExecutor(1) as process:
                rows[estimator] = process.submit(measure, name, estimator, options.probes).result()
            print(name, estimator, rows[estimator], flush=True)
        missed |= max(row["peak_gb"] for row in rows.values()) > MOST_GB
        missed |= abs(rows["slq"]["top"] / rows["top_eigenvalues"]["top"] - 1) > AGREEMENT
        record[name] = rows | {"machine": describe_machine(torch.device("cpu"), True)}
        if options.save:
            options.save.write_text(json.dumps(record, indent=2) + "\n")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
