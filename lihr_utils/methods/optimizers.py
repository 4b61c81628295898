"""The optimisers by name. Each is a list of stages that step in turn, after any gradient rule."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

ADAM_BETAS, LION_BETAS = (0.9, 0.98), (0.9, 0.97)
GROKFAST_MEMORY, GROKFAST_GAIN = 0.98, 2.0
ROW_NORM = 2.0
_TINY = 1e-30

Betas = tuple[float, float]
Stages = Iterator[Optimizer]


@dataclass(frozen=True)
class Weights:
    """A model's trainable tensors. `hidden` leaves out the embeddings and the output layer."""

    all: list[Tensor]
    hidden: list[Tensor]


class _Stage(Optimizer):
    """Calls `update(weight, gradient, state)` on each weight that has a gradient."""

    def __init__(self, weights: list[Tensor], update: Callable[..., None], lr: float = 0) -> None:
        super().__init__(weights, {"lr": lr})
        self.update = update

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                self.update(weight, weight.grad, self.state[weight])


def _average(state: dict[str, Tensor], like: Tensor) -> Tensor:
    if "average" not in state:
        state["average"] = torch.zeros_like(like)
    return state["average"]


def adamw(weights: Weights, lr: float, decay: float, betas: Betas = ADAM_BETAS) -> Stages:
    yield torch.optim.AdamW(weights.all, lr, betas, weight_decay=decay, fused=True)


def sgd(weights: Weights, lr: float, decay: float) -> Stages:
    yield torch.optim.SGD(weights.all, lr, weight_decay=decay)


def grokfast(weights: Weights, lr: float, decay: float, betas: Betas = ADAM_BETAS) -> Stages:
    """Amplify the slow part of the gradient (Lee, Kang, Kim and Lee, 2024)."""

    def amplify(_: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> None:
        slow = _average(state, gradient).lerp_(gradient, 1 - GROKFAST_MEMORY)
        gradient.add_(slow, alpha=GROKFAST_GAIN)

    yield _Stage(weights.all, amplify)
    yield from adamw(weights, lr, decay, betas)


def ortho_grad(weights: Weights, lr: float, decay: float, betas: Betas = ADAM_BETAS) -> Stages:
    """Drop the part of the gradient that only scales a tensor (Prieto et al., 2025)."""

    def project(weight: Tensor, gradient: Tensor, _: object) -> None:
        w, length = weight.flatten(), gradient.norm()
        gradient.sub_(weight * (w @ gradient.flatten() / (w @ w + _TINY)))
        gradient.mul_(length / (gradient.norm() + _TINY))

    yield _Stage(weights.all, project)
    yield from adamw(weights, lr, decay, betas)


def muon(weights: Weights, lr: float, decay: float, betas: Betas = ADAM_BETAS) -> Stages:
    """Orthogonalise the updates of the hidden matrices, at the size of AdamW's on the rest."""
    matrices = [weight for weight in weights.hidden if weight.ndim == 2]
    yield torch.optim.Muon(matrices, lr, decay, adjust_lr_fn="match_rms_adamw")
    if rest := [weight for weight in weights.all if not any(weight is m for m in matrices)]:
        yield from adamw(Weights(rest, []), lr, decay, betas)


def norm_clip(weights: Weights, lr: float, decay: float) -> Stages:
    """Take Lion's step without decay, then cap each hidden row's norm ("Clip to Grok", 2026)."""

    def lion(weight: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> None:
        momentum, rate = _average(state, gradient), signs.param_groups[0]["lr"]
        weight.sub_(momentum.lerp(gradient, 1 - LION_BETAS[0]).sign_(), alpha=rate)
        momentum.lerp_(gradient, 1 - LION_BETAS[1])

    def clip(weight: Tensor, *_: object) -> None:
        weight.div_((weight.norm(dim=-1, keepdim=True) / ROW_NORM).clamp(min=1))

    signs = _Stage(weights.all, lion, lr)
    yield signs
    yield _Stage(weights.hidden, clip)


@torch.no_grad()
def start_on_sphere(weights: list[Tensor]) -> None:
    """Give each row the norm at which `norm_clip` caps it. A vector is one row; zeros stay."""
    for weight in weights:
        weight.mul_(ROW_NORM / (weight.norm(dim=-1, keepdim=True) + _TINY))


OPTIMIZERS: dict[str, Callable[..., Stages]] = {
    build.__name__: build for build in (adamw, grokfast, ortho_grad, muon, norm_clip, sgd)
}
WITH_BETAS = ("adamw", "grokfast", "ortho_grad", "muon")

TO_ZERO: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
"""The schedules that end at `max_steps`, so that each budget is a run of its own."""
SCHEDULES = ["constant", *TO_ZERO, "halving"]
HALVING_FLOOR = 1 / 50


def rate_factor(step: int, settings: Mapping[str, Any]) -> float:
    """Return the share of the full rate for the update after `step` steps."""
    schedule, warmup = settings["schedule"], settings["warmup_steps"]
    if step < warmup:
        return (step + 1) / warmup
    if schedule == "halving":
        halvings = max(0, step - max(warmup, settings["halve_from"])) / settings["halve_every"]
        return max(0.5**halvings, HALVING_FLOOR)
    if schedule in TO_ZERO:
        return TO_ZERO[schedule]((step - warmup) / (settings["max_steps"] - warmup))
    return 1.0
