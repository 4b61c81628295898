"""Protection from the parts of PyTorch that would change a model or a curvature in silence."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lihr_utils.noise import plain_autograd
from lihr_utils.precision import full_precision


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Use eval mode, and kernels with a second derivative; then put everything back."""
    modules = list(model.modules())
    with ExitStack() as stack:
        stack.enter_context(plain_autograd())
        stack.enter_context(full_precision())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # Without gradients, torch.nn's encoder would compute another function on padded rows.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in modules):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        for module in modules:
            stack.callback(setattr, module, "training", module.training)
            module.training = False  # not eval(): some LoRA layers merge their adapters there
            for name, tensor in _changed_by_forward(module):
                stack.callback(_put_back, module, name, tensor, tensor.detach().clone())
        yield


def _changed_by_forward(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_buffers(recurse=False)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        yield "weight", module.weight


def _put_back(module: nn.Module, name: str, tensor: Tensor, value: Tensor) -> None:
    setattr(module, name, tensor)
    # A needless write would invalidate a graph that the caller still holds.
    if tensor.layout == torch.strided and not torch.equal(tensor, value):
        tensor.detach().copy_(value)


class PlainWeightNorm(TorchFunctionMode):
    """Spells out weight_norm, whose fused kernel has a wrong second derivative."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_weight_norm if function is torch._weight_norm else function)(*args, **kwargs or {})


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def has_weight_norm(model: nn.Module) -> bool:
    """Know it by the names that torch's two versions of it give to the weights' lengths."""
    return any(name.endswith(("_g", ".original0")) for name, _ in model.named_parameters())


@contextmanager
def naming_missing_derivatives() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (found := re.search(r"derivative for \W?([\w:]+)\W? is not impl", str(error))):
            raise
        name = found[1].removeprefix("aten::").removesuffix("_backward").strip("_")
        raise ValueError(
            f"PyTorch has no second derivative for {name}. Write it with plain tensor operations."
        ) from error


def check_devices(model: nn.Module) -> None:
    devices = {weight.device.type for weight in model.parameters()}
    if "mps" in devices:
        raise ValueError(
            "model is on Apple's MPS, which lacks the float64 that the estimators sum in. "
            "Move it and its batches to the CPU."
        )
    if "cuda" in devices and any(getattr(m, "use_kernels", False) for m in model.modules()):
        warnings.warn(
            "The model may run kernels from the Hugging Face Hub, which can lack a second "
            "derivative. Load it with from_pretrained(..., use_kernels=False).",
            stacklevel=4,
        )


def refuse_cut_graph(loss: Tensor, gradient: Sequence[Tensor | None]) -> None:
    """Autograd would skip the part behind these nodes, and report too little curvature."""
    reached = [part for part in gradient if part is not None]
    if len(reached) < len(gradient) and "CheckpointFunctionBackward" in _node_names([loss]):
        raise ValueError(
            "Reentrant gradient checkpointing hides parameters from autograd.grad. Pass "
            "use_reentrant=False to checkpoint(), or turn checkpointing off."
        )
    if "torch::autograd::Error" in _node_names(reached):
        raise ValueError(
            "The model has an operation with no second derivative, such as a custom kernel marked "
            "@once_differentiable. Use a plain PyTorch form of it."
        )
    if not reached:
        warnings.warn("The loss depends on none of the selected parameters.", stacklevel=2)


def _node_names(tensors: Iterable[Tensor]) -> set[str]:
    return {node.name() for node in uses_in_graph(tensors)}


def uses_in_graph(tensors: Iterable[Tensor]) -> Counter[Any]:
    """Count how often the result of each node of autograd's graph is used."""
    uses: Counter[Any] = Counter()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None:
            uses[node] += 1
            waiting += [earlier for earlier, _ in node.next_functions] if uses[node] == 1 else []
    return uses
