"""What LIHR-RAND adds to a training step of a small Llama.

    .venv/bin/python benchmarks/language.py [--device cuda] [--save benchmarks/language.json]

It takes two minutes on an otherwise idle core, and fails if the CPU target is missed.
"""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext

import torch
from training import milliseconds, read_options

import lihr_utils as lihr
from lihr_utils.profiles import load_profile
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.machine import describe_machine, resolve_device
from lihr_utils.runs.trainer import Trainer

TARGET, TASKS, ROUNDS = 1.15, ["text_add", "node_degree"], 30
SMALL = load_profile("small", {"per_task": {"text": {"p": 47, "batch_size": 256}}})


def own_loop_step(device: torch.device, with_lihr: bool) -> Callable[[], None]:
    """A user's loop on node degree, whose transform is called once for each example."""
    config = SMALL.config("node_degree", "lihr_rand", 0)
    task, model = config.build_task(), initial_model(config).lm.to(device)
    optimizer, generator = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(0)
    regularise = lihr.LIHR(model, lambda row, generator: task.transform(row[None], generator)[0])

    def step() -> None:
        rows = torch.randperm(len(task.train_inputs), generator=generator)[: config.batch_size]
        x, y = task.train_inputs[rows].to(device), task.train_labels[rows].to(device)
        batch = {"input_ids": x, "attention_mask": x != task.padding}
        optimizer.zero_grad()
        with regularise(batch) if with_lihr else nullcontext():
            torch.nn.functional.cross_entropy(model(**batch).logits[:, -1], y).backward()
        optimizer.step()

    return step


def main() -> int:
    options = read_options(__doc__)
    device = resolve_device(options.device)

    pairs = {
        task: {
            name: Trainer(SMALL.config(task, method, 0), device).take_step
            for name, method in (("plain", "weight_decay"), ("lihr_rand", "lihr_rand"))
        }
        for task in TASKS
    }
    pairs["own_loop"] = {"plain": own_loop_step(device, False)}
    pairs["own_loop"]["lihr_rand"] = own_loop_step(device, True)
    measured = {}
    for name, steps in pairs.items():
        ms = milliseconds(steps, device, threads=1, rounds=ROUNDS)
        ratio = ms["lihr_rand"] / ms["plain"]
        measured[name] = {f"{k}_ms": round(v, 1) for k, v in ms.items()} | {
            "ratio": round(ratio, 3)
        }
        print(f"{name:12} {ms['plain']:6.1f} ms plain {ms['lihr_rand']:6.1f} ms LIHR {ratio:5.2f}×")
    if options.save:
        record = {"machine": describe_machine(device, True)} | measured
        options.save.write_text(json.dumps(record, indent=2) + "\n")
    if device.type == "cpu" and (missed := [t for t in TASKS if measured[t]["ratio"] > TARGET]):
        print(f"Over {TARGET}×: {', '.join(missed)}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
