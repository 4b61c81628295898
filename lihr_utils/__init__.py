"""A companion to "Label-Invariant Hessian Regularization Mitigates Grokking in Mathematical
Reasoning". Only the names in `__all__`, and the `lihr` command, are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lihr_utils.curvature.compression import compression_bound
from lihr_utils.curvature.coresets import coreset
from lihr_utils.curvature.directions import invariant_trace, perturbed_loss
from lihr_utils.curvature.hessian import Hessian
from lihr_utils.curvature.sharpness import average_sharpness, normalize_logits, worst_sharpness
from lihr_utils.curvature.spectrum import Spectrum, positive_form, slq, top_eigenvalues
from lihr_utils.curvature.traces import hutchinson, hutchpp, layer_traces, trace
from lihr_utils.noise import weight_noise
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.run import Run, load_runs
from lihr_utils.runs.subject import Subject
from lihr_utils.runs.sweep import sweep, train
from lihr_utils.standalone.loop import LIHR
from lihr_utils.symmetries.search import find_symmetries
from lihr_utils.tasks.audit import check_invariance, leakage
from lihr_utils.tasks.modular import modular_task
from lihr_utils.tasks.task import Task

if TYPE_CHECKING:
    from lihr_utils.claims.ledger import ledger
    from lihr_utils.standalone.hf_trainer import LIHRTrainer
    from lihr_utils.study import experiments
    from lihr_utils.study.accuracies import accuracies, answers
    from lihr_utils.study.arms import Arm
    from lihr_utils.study.checkpoints import sharpness_study
    from lihr_utils.study.comparing import compare
    from lihr_utils.study.correlation import kendall
    from lihr_utils.study.frames import curves, to_frame
    from lihr_utils.study.paper import paper_table
    from lihr_utils.study.plots import plot_curves, plot_steps
    from lihr_utils.study.ranking import SharpnessStudy
    from lihr_utils.study.schematic import plot_schematic
    from lihr_utils.study.study import Study
    from lihr_utils.study.summary import summarize

__all__ = [
    "LIHR",
    "Arm",
    "Hessian",
    "LIHRTrainer",
    "Run",
    "RunConfig",
    "SharpnessStudy",
    "Spectrum",
    "Study",
    "Subject",
    "Task",
    "accuracies",
    "answers",
    "average_sharpness",
    "check_invariance",
    "compare",
    "compression_bound",
    "coreset",
    "curves",
    "experiments",
    "find_symmetries",
    "hutchinson",
    "hutchpp",
    "invariant_trace",
    "kendall",
    "layer_traces",
    "leakage",
    "ledger",
    "load_runs",
    "modular_task",
    "normalize_logits",
    "paper_table",
    "perturbed_loss",
    "plot_curves",
    "plot_schematic",
    "plot_steps",
    "positive_form",
    "sharpness_study",
    "slq",
    "summarize",
    "sweep",
    "to_frame",
    "top_eigenvalues",
    "trace",
    "train",
    "weight_noise",
    "worst_sharpness",
]

# transformers, pandas and matplotlib take seconds to load, and a worker needs none of them.
_LAZY = {
    "LIHRTrainer": "standalone.hf_trainer",
    "Arm": "study.arms",
    "SharpnessStudy": "study.ranking",
    "Study": "study.study",
    "accuracies": "study.accuracies",
    "answers": "study.accuracies",
    "compare": "study.comparing",
    "curves": "study.frames",
    "kendall": "study.correlation",
    "ledger": "claims.ledger",
    "paper_table": "study.paper",
    "plot_curves": "study.plots",
    "plot_schematic": "study.schematic",
    "plot_steps": "study.plots",
    "sharpness_study": "study.checkpoints",
    "summarize": "study.summary",
    "to_frame": "study.frames",
}


def __getattr__(name: str) -> Any:
    if name == "experiments":
        return import_module("lihr_utils.study.experiments")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"lihr_utils.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
