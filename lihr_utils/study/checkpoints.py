"""Measuring anyone's checkpoints for a study of sharpness, with one in memory at a time."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lihr_utils.checks import brief, mixing_share, positive_number
from lihr_utils.curvature.directions import invariant_trace
from lihr_utils.curvature.estimate import checked_count
from lihr_utils.curvature.guards import evaluating
from lihr_utils.curvature.hessian import Hessian
from lihr_utils.curvature.objective import LossFn, Selection, Weight
from lihr_utils.curvature.sharpness import average_sharpness, worst_sharpness
from lihr_utils.curvature.traces import trace
from lihr_utils.screen import open_screen
from lihr_utils.study.ranking import MEASURES, SharpnessStudy
from lihr_utils.transforms import Transform

_TAKEN = ["model", "status", "group", "parameters", *MEASURES]


def sharpness_study(
    models: Iterable[Any] | Mapping[Any, Any],
    loss_fn: LossFn,
    batches: Iterable[Any],
    errors: Any,
    *,
    groups: Any = None,
    normalised_loss_fn: LossFn | None = None,
    transform: Transform | None = None,
    alpha: float = 0.2,
    rho_average: float = 0.05,
    rho_inf: float = 0.002,
    probes: int = 32,
    seed: int = 0,
    weight: Weight | None = None,
    parameters: Selection = None,
    progress: bool = True,
) -> SharpnessStudy:
    """Measure each model's sharpness on the same batches, and rank it against its errors.

    `models` is a list, a generator or a mapping by name, of modules or of functions that load one.
    Each is let go before the next is asked for. `errors` is a number for each, or a function of
    the model, or a mapping of names to several of those. `groups` is a label for each.

    `normalised_loss_fn`, the loss after `normalize_logits`, adds the poster's normalised measures,
    and `transform` the paper's invariant trace. A model that fails keeps its row, with a `status`.
    """
    if isinstance(models, nn.Module | str) or not isinstance(models, Iterable):
        raise ValueError(f"models={brief(models)}: must be a list, a generator or a mapping.")
    positive_number("rho_average", rho_average)
    positive_number("rho_inf", rho_inf)
    probes, alpha = checked_count("probes", probes), mixing_share(alpha)
    targets = _targets(errors)
    given = targets | ({} if groups is None else {"group": groups})
    columns = {name: _for_each(name, values, models) for name, values in given.items()}
    # A loader may shuffle, and every model must meet the same batches.
    if isinstance(batches, Iterable) and not isinstance(batches, Tensor | Mapping):
        batches = list(batches)
    losses = {"": loss_fn} | ({"_normalised": normalised_loss_fn} if normalised_loss_fn else {})
    selected: dict[str, Any] = {"weight": weight, "parameters": parameters}
    same: dict[str, Any] = {"seed": seed, "progress": False}

    def measure(model: nn.Module) -> dict[str, Any]:
        H = Hessian(model, loss_fn, batches, **selected)
        found: dict[str, Any] = {"trace": trace(H, probes, **same)}
        if transform is not None:
            mixed = partial(invariant_trace, transform=transform, alpha=alpha, directions=probes)
            found["invariant_trace"] = mixed(model, loss_fn, batches, **selected, **same)
        for suffix, loss in losses.items():
            problem, rest = (model, loss, batches), selected | same
            found[f"average{suffix}"] = average_sharpness(*problem, rho_average, probes, **rest)
            found[f"worst_inf{suffix}"] = worst_sharpness(*problem, rho_inf, **rest)
        row = {name: each.value for name, each in found.items()}
        row |= {f"{n}_stderr": x.stderr for n, x in found.items() if not isinstance(x, float)}
        row |= {"weight_norm": float(H.weights().double().norm()), "parameters": H.shape[0]}
        with evaluating(model), torch.no_grad():
            return row | {name: float(f(model)) for name, f in columns.items() if callable(f)}

    frame = pd.DataFrame(_rows(models, measure, progress))
    for name, values in ((name, each) for name, each in columns.items() if not callable(each)):
        if len(values) != len(frame):  # a generator's length shows only now, so keep the work
            warnings.warn(f"{_mismatch(name, values, frame)} It is left empty.", stacklevel=2)
        frame[name] = values if len(values) == len(frame) else float("nan")
    if frame["parameters"].nunique() > 1:
        warnings.warn("The models differ in size: sharpness compares only one kind.", stacklevel=2)
    return SharpnessStudy(frame, list(targets), by=None if groups is None else "group")


def _targets(errors: Any) -> dict[str, Any]:
    several = isinstance(errors, Mapping) and not any(map(_is_one_value, errors.values()))
    targets = dict(errors) if several or isinstance(errors, pd.DataFrame) else {"error": errors}
    if not targets or any(not isinstance(name, str) or name in _TAKEN for name in targets):
        raise ValueError(f"errors has {list(targets)}: must have names, not {', '.join(_TAKEN)}.")
    return targets


def _is_one_value(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def _for_each(name: str, given: Any, models: Any) -> Callable[[nn.Module], float] | list[Any]:
    """Return a function as it is, and otherwise a value for each model, by name if it has one."""
    if callable(given) and name != "group":
        return given
    if isinstance(given, pd.Series) and isinstance(models, Mapping):
        # Evenly spaced names, such as steps, can be a RangeIndex too.
        named = not isinstance(given.index, pd.RangeIndex) or models.keys() <= set(given.index)
        given = given.to_dict() if named else given
    if isinstance(given, Mapping):
        if not isinstance(models, Mapping):
            raise ValueError(f"{name} goes by name, so models must be a mapping by those names.")
        if missing := [key for key in models if key not in given]:
            raise ValueError(f"{name} goes by name, and lacks the models {brief(missing)}.")
        given = [given[key] for key in models]
    try:
        if isinstance(given, str | set):  # a set has no order
            raise TypeError
        values = [each if name == "group" else float(each) for each in given]
    except (TypeError, ValueError):
        kind = "a label" if name == "group" else "a function of the model, or a number"
        raise ValueError(f"{name}={brief(given)}: must be {kind} for each model.") from None
    if isinstance(models, Sized) and len(values) != len(models):
        raise ValueError(_mismatch(name, values, models))
    return values


def _mismatch(name: str, values: Sized, models: Sized) -> str:
    return f"{name} has {len(values)} values for {len(models)} models: it needs one for each."


def _rows(models: Any, measure: Callable[[nn.Module], Any], progress: bool) -> list[dict[str, Any]]:
    names = list(models) if isinstance(models, Mapping) else None
    rows: list[dict[str, Any]] = []
    with open_screen(progress) as screen:
        # No enumerate or zip: they would hold on to one model while the next is loaded.
        for item in models.values() if isinstance(models, Mapping) else models:
            name, is_loader = names[len(rows)] if names else len(rows), _is_loader(item)
            screen.status(len(rows) / len(models) if isinstance(models, Sized) else 0, f"{name}")
            try:
                values = measure(_module(item() if is_loader else item))
                rows.append({"model": name, "status": "measured"} | values)
            except Exception as error:
                rows.append({"model": name, "status": f"{type(error).__name__}: {error}"})
                warnings.warn(f"Model {name!r} is left out. {rows[-1]['status']}", stacklevel=3)
            del item
            if is_loader or isinstance(models, Iterator):
                gc.collect()  # a model may refer to itself
    if not rows:
        raise ValueError("models is empty. A generator can be used only once.")
    if all(row["status"] != "measured" for row in rows):
        raise ValueError(f"No model could be measured. {rows[0]['status']}")
    return rows


def _module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"It is of type {type(model).__name__}: must be a torch.nn.Module. For a path or a "
            "state dict, give a function that builds the model, loads it and returns it."
        )
    return model


def _is_loader(item: Any) -> bool:
    return callable(item) and not isinstance(item, nn.Module)
