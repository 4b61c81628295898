"""A few steps of a user's code on a throwaway model, so that a fault shows before any training."""

import tempfile
import warnings
from pathlib import Path

import torch

from lihr_utils.models.answers import stored_weights
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.formats import STATE, read_tensors, write_tensors
from lihr_utils.runs.jobs import cause_of
from lihr_utils.runs.machine import training_numerics
from lihr_utils.runs.trainer import Trainer


def rehearse(config: RunConfig, device: torch.device) -> None:
    own = ", ".join(f"{name}={config._named(name)}" for name in config._code)
    try:
        with training_numerics(1, device):
            resumes = _resumes_exactly(config, device)
    except Exception as error:
        message = f"A trial of {own} failed, so nothing is trained. {cause_of(error)}"
        raise ValueError(message) from error
    if not resumes:
        warnings.warn(
            f"With {own}, a resumed run would differ from an unbroken one. Draw random numbers "
            "with PyTorch, and keep state in step.state, buffers or the optimiser's state.",
            stacklevel=5,
        )


def _resumes_exactly(config: RunConfig, device: torch.device) -> bool:
    unbroken, resumed = Trainer(config, device), Trainer(config, device)
    unbroken._evaluate()
    unbroken.take_step()
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_tensors(Path(folder, STATE), *unbroken.state())
        except (TypeError, RuntimeError) as error:
            allowed = "numbers, text and tensors of 32 bits or more, each under a key of its own"
            raise ValueError(f"Its state may hold only {allowed} ({error}).") from None
        resumed.restore(*read_tensors(Path(folder, STATE)))
    ends = []
    for trainer in (unbroken, resumed):
        trainer.take_step()
        ends.append(stored_weights(trainer.model).values())
    return all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(*ends, strict=True))
