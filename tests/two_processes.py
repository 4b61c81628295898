"""One of two processes that train with `LIHRTrainer`; `test_standalone.py` starts both."""

import os
import sys
from pathlib import Path

import torch
from test_standalone import EXAMPLES, flat, gradient, llama, make_trainer, shuffle_prompt
from transformers import TrainerCallback


def train(folder, rank):
    torch.distributed.init_process_group(
        "gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank
    )
    model, seen = llama(), {"noisy": [], "inputs": [], "gradients": []}

    def note_pass(embedding, arguments, output):
        if embedding.training:
            seen["noisy"].append(flat(model))
            seen["inputs"].append(output.detach().clone())

    class NoteGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen["gradients"].append(gradient(model))

    model.get_input_embeddings().register_forward_hook(note_pass)
    twice = EXAMPLES[:4] * 2 + EXAMPLES[4:] * 2  # so that both processes get the same batches
    named = {"train_dataset": twice, "candidates": 2, "callbacks": [NoteGradient]}
    make_trainer(model, folder, shuffle_prompt, {"ddp_backend": "gloo"}, **named).train()
    torch.save(seen | {"end": flat(model)}, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(os.environ["RANK"]))
