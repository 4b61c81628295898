"""A companion to "Label-Invariant Hessian Regularization Mitigates Grokking in Mathematical
Reasoning". Only the names in `__all__`, and the `lihr` command, are public.
"""

from typing import TYPE_CHECKING, Any

from lihr_utils.curvature.compression import compression_bound
from lihr_utils.curvature.coresets import coreset
from lihr_utils.curvature.directions import invariant_trace, perturbed_loss
from lihr_utils.curvature.hessian import Hessian
from lihr_utils.curvature.sharpness import average_sharpness, normalize_logits, worst_sharpness
from lihr_utils.curvature.spectrum import positive_form, slq, top_eigenvalues
from lihr_utils.curvature.traces import hutchinson, hutchpp, trace
from lihr_utils.noise import weight_noise
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.run import Run, load_runs
from lihr_utils.runs.sweep import sweep, train
from lihr_utils.standalone.loop import LIHR
from lihr_utils.tasks.audit import check_invariance, leakage
from lihr_utils.tasks.modular import modular_task
from lihr_utils.tasks.task import Task

if TYPE_CHECKING:
    from lihr_utils.standalone.hf_trainer import LIHRTrainer

__all__ = [
    "LIHR",
    "Hessian",
    "LIHRTrainer",
    "Run",
    "RunConfig",
    "Task",
    "average_sharpness",
    "check_invariance",
    "compression_bound",
    "coreset",
    "hutchinson",
    "hutchpp",
    "invariant_trace",
    "leakage",
    "load_runs",
    "modular_task",
    "normalize_logits",
    "perturbed_loss",
    "positive_form",
    "slq",
    "sweep",
    "top_eigenvalues",
    "trace",
    "train",
    "weight_noise",
    "worst_sharpness",
]


def __getattr__(name: str) -> Any:
    if name != "LIHRTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lihr_utils.standalone.hf_trainer import LIHRTrainer  # transformers takes seconds to load

    return LIHRTrainer
