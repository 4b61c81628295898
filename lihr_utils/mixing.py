"""Mixing inputs inside anyone's model, whose own forward pass stays as it is.

Passing `inputs_embeds` would not do: some models treat ids and embeddings differently.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.transforms import IF_IMAGES, Columns, check_alignment, input_name, input_of


@contextmanager
def mixed_batch(model: nn.Module, batch: Any, drawn: Columns, alpha: float) -> Iterator[None]:
    """Mix the batch's input with its partners, and each other column that differs in them."""
    name = input_name(model)
    inputs = input_of(batch, name)
    parts = batch if isinstance(batch, Mapping) else {name: inputs}
    tokens = not inputs.is_floating_point()
    if tokens and not (_tables(model) or (inputs.ndim == 2 and token_embeddings(model))):
        raise ValueError(
            f"Inputs of {inputs.dtype} are mixed as token ids, but the model has no nn.Embedding. "
            + IF_IMAGES
        )
    with ExitStack() as stack:
        for key, partners in drawn.items():
            if key not in parts or (key != name and is_same(partners, parts[key])):
                continue
            if parts[key].is_floating_point():
                stack.enter_context(mixed_inputs(model, parts[key], partners, alpha))
            else:
                embeddings = token_embeddings(model) if key == name else _tables(model)
                stack.enter_context(mixed_embeddings(embeddings, parts[key], partners, alpha, key))
        if tokens and "token_type_ids" not in parts:
            stack.enter_context(_watched_token_types(model, inputs, drawn[name]))
        yield


@contextmanager
def _watched_token_types(model: nn.Module, inputs: Tensor, partners: Tensor) -> Iterator[None]:
    """The model may be given token types that are not in the batch, and so cannot be mixed."""
    seen: list[Tensor] = []

    def note(forward: Callable[..., Tensor], types: Tensor) -> Tensor:
        seen.append(types)
        return forward(types)

    tables = [m for name, m in model.named_modules() if name.endswith("token_type_embeddings")]
    with _intercepted(tables, note):
        yield
    for types in seen:
        if types.shape == inputs.shape:
            given = {"input_ids": inputs.cpu(), "token_type_ids": types.cpu()}
            check_alignment(given, {"input_ids": partners}, "input_ids")


@contextmanager
def _intercepted(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper(forward, ...)` in place of each module's `forward`.

    A hook would not do: torch.compile goes on using a graph that it traced without the hook.
    """

    def around(forward: Callable[..., Any]) -> Callable[..., Any]:
        # torch.compile knows a closure by its code, but would trace each new partial anew.
        return lambda *arguments, **named: wrapper(forward, *arguments, **named)

    with ExitStack() as stack:
        for module in modules:
            own = vars(module)
            if "forward" in own:
                stack.callback(own.update, forward=own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = around(module.forward)
        yield


def _tables(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def token_embeddings(model: nn.Module) -> list[nn.Module]:
    """Return a Hugging Face model's input embedding, however wrapped, or else every table."""
    for module in model.modules():
        if callable(find := getattr(module, "get_input_embeddings", None)):
            # A decoder's input is the label, which stays as it is.
            in_two = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
            encoder: Any = getattr(module, "get_encoder", None)
            return [encoder().get_input_embeddings() if in_two else find()]
    return _tables(model)


@contextmanager
def mixed_embeddings(
    embeddings: Sequence[nn.Module],
    tokens: Tensor,
    partners: Tensor,
    alpha: float,
    column: str = "input_ids",
) -> Iterator[None]:
    """Make a look-up of `tokens` give e(x) + α(e(gx) − e(x)); raise if there was none."""
    mixed = False

    def mix(forward: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
        nonlocal mixed
        output = forward(*arguments, **named)
        if not arguments or not is_same(arguments[0], tokens):
            return output
        mixed = True
        return output.lerp(forward(partners.to(arguments[0])), alpha)

    with _intercepted(embeddings, mix):
        yield
    if not mixed:
        hint = IF_IMAGES if tokens.dtype == torch.uint8 else ""
        raise never_used(f"the model's embedding of {column}", hint)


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

    def mix(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return forward(*map(swap, arguments), **{name: swap(x) for name, x in named.items()})

    with _intercepted([model], mix):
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


def never_used(where: str, hint: str = "") -> RuntimeError:
    return RuntimeError(
        f"The batch never reached {where}, so nothing was mixed. Call the model on the very inputs "
        f"that were transformed, in LIHR's case inside the `with` block: slice or reshape them "
        f"before. {hint}".strip()
    )
