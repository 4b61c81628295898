"""Mixing token embeddings inside anyone's model, whose own forward pass stays as it is.

Passing `inputs_embeds` would not do: some models treat ids and embeddings differently.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def token_embeddings(model: nn.Module) -> list[nn.Module]:
    """Return a Hugging Face model's input embedding, however wrapped, or else every table."""
    for module in model.modules():
        if callable(find := getattr(module, "get_input_embeddings", None)):
            # A decoder's input is the label, which stays as it is.
            in_two = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
            encoder: Any = getattr(module, "get_encoder", None)
            return [encoder().get_input_embeddings() if in_two else find()]
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


@contextmanager
def mixed_embeddings(
    embeddings: Sequence[nn.Module], tokens: Tensor, partners: Tensor, alpha: float
) -> Iterator[None]:
    """Make a look-up of `tokens` give e(x) + α(e(gx) − e(x)); raise if there was none."""
    mixed = False

    def mix(embedding: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor | None:
        nonlocal mixed
        if not arguments or not is_same(arguments[0], tokens):
            return None
        mixed = True
        # Calling the module itself would run this hook again.
        return output.lerp(embedding.forward(partners.to(arguments[0])), alpha)

    with ExitStack() as hooks:
        for embedding in embeddings:
            hooks.enter_context(embedding.register_forward_hook(mix, prepend=True))
        yield
    if not mixed:
        raise never_used("the model's token embedding")


@contextmanager
def mixed_inputs(
    model: nn.Module, inputs: Tensor, partners: Tensor, alpha: float
) -> Iterator[None]:
    """The same for real-valued inputs, which are mixed on their way into the model."""
    mixed = False

    def swap(value: Any) -> Any:
        nonlocal mixed
        if not is_same(value, inputs):
            return value
        mixed = True
        return value.lerp(partners.to(value), alpha)

    def mix(_: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return tuple(map(swap, arguments)), {name: swap(value) for name, value in named.items()}

    with model.register_forward_pre_hook(mix, with_kwargs=True):
        yield
    if not mixed:
        raise never_used("the model")


def is_same(value: Any, tensor: Tensor) -> bool:
    """A copy on another device counts, since users move a batch wherever it suits them."""
    return value is tensor or (
        isinstance(value, Tensor)
        and value.shape == tensor.shape
        and value.is_floating_point() == tensor.is_floating_point()
        and torch.equal(value, tensor.to(value))
    )


def never_used(where: str) -> RuntimeError:
    return RuntimeError(
        f"The batch never reached {where}, so nothing was mixed. Call the model inside the "
        "`with` block, on the very inputs that LIHR was given: slice or reshape them before. "
        "A compiled model must have its first call inside a block."
    )
