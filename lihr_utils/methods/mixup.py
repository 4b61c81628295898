"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, 2018), on token embeddings."""

import torch

from lihr_utils.methods.step import Step


def mixup(step: Step) -> None:
    """Mix inputs and losses with those of a permuted batch, by one Beta(1, 1) draw."""
    share = float(torch.rand((), generator=step.partner_generator))
    order = torch.randperm(len(step.inputs), generator=step.partner_generator)
    order = order.to(step.inputs.device)
    step.backward(step.inputs[order], share, partner_labels=step.labels[order])
