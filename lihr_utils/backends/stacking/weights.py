"""The members' weights as the rows of one tensor, and one optimiser step for all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lihr_utils.methods.optimizers import ADAM_BETAS
from lihr_utils.runs.trainer import Trainer

_ALIGNMENT = 64
"""A GPU's fastest kernels need each row to start at a round address."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


class StackedWeights:
    """A member's tensors become views of its row, so it saves itself as it would alone."""

    def __init__(self, members: Sequence[Trainer]) -> None:
        self.members = members
        self.shapes = {name: w.shape for name, w in members[0].model.named_parameters()}
        self.flat = _joined([member.parameters for member in members]).requires_grad_()
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.sizes.append(self.flat.shape[1] - sum(self.sizes))
        rows = zip(members, self.flat.detach(), strict=True)
        self.adamw_rows = {m: row for m, row in rows if m.settings["optimizer"] == "adamw"}
        self.stages = [s for m in members if m not in self.adamw_rows for s in m.stages.values()]
        if self.adamw_rows:
            self.stages.append(self._shared_adamw())

    def _shared_adamw(self) -> torch.optim.AdamW:
        """Its parameters are whole rows. Those with one rate and decay take one fused step."""
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for member, row in self.adamw_rows.items():
            key = member.settings["lr"], member.settings["weight_decay"]
            groups.setdefault(key, []).append(row)
        settings = [
            {"params": rows, "lr": k[0], "weight_decay": k[1]} for k, rows in groups.items()
        ]
        adamw = torch.optim.AdamW(settings, betas=ADAM_BETAS, fused=True)
        states = [_adamw_states(member) for member in self.adamw_rows]
        joined = {
            name: _joined([[state[name] for state in own] for own in states])
            for name in ("step", *_MOMENTS)
        }
        self.members_steps = joined["step"]
        for index, row in enumerate(self.adamw_rows.values()):
            adamw.state[row] = {name: joined[name][index] for name in _MOMENTS}
            adamw.state[row]["step"] = self.members_steps[index, 0].clone()
        return adamw

    def named(self) -> dict[str, Tensor]:
        """Return the model's tensors, each with a leading dimension of members."""
        *parts, _ = self.flat.split(self.sizes, dim=1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(-1, *shape) for (name, shape), part in named}

    def step(self) -> None:
        assert self.flat.grad is not None
        for member, gradient in zip(self.members, self.flat.grad.unbind(), strict=True):
            if member in self.adamw_rows:
                self.adamw_rows[member].grad = gradient
            else:
                for weight, part in zip(
                    member.parameters, gradient.split(self.sizes), strict=False
                ):
                    weight.grad = part.view_as(weight)
        capturing = self.flat.is_cuda and torch.cuda.is_current_stream_capturing()
        for stage in self.stages:
            for group in stage.param_groups:
                # AdamW insists on being told, though its fused kernel is the same either way.
                group["capturable"] = capturing
            stage.step()
        if self.adamw_rows:
            self.members_steps += 1


def _adamw_states(member: Trainer) -> list[dict[str, Tensor]]:
    """AdamW makes its state at its first step, which a member may never take by itself."""
    state = member.stages["optimizer"].state
    for weight in member.parameters:
        if not state[weight]:
            state[weight] = {name: torch.zeros_like(weight) for name in _MOMENTS}
            state[weight]["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
    return [state[weight] for weight in member.parameters]


@torch.no_grad()
def _joined(rows: list[list[Tensor]]) -> Tensor:
    """Lay each list of tensors end to end in a row, and make them views of it."""
    sizes = [tensor.numel() for tensor in rows[0]]
    joined = torch.stack([torch.cat([tensor.flatten() for tensor in row]) for row in rows])
    joined = F.pad(joined, (0, -sum(sizes) % _ALIGNMENT))
    for tensors, row in zip(rows, joined, strict=True):
        for tensor, part in zip(tensors, row[: sum(sizes)].split(sizes), strict=True):
            tensor.data = part.view_as(tensor)
    return joined.detach()
