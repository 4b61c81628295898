"""The ordinary gradient. Weight decay belongs to the optimiser, and dropout to the model."""

from lihr_utils.methods.step import Step


def plain(step: Step) -> None:
    step.backward()
