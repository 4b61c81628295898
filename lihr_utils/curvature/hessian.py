"""Exact Hessian-vector products, a batch at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.curvature.guards import naming_missing_derivatives
from lihr_utils.curvature.objective import LossFn, Objective, Selection, Weight
from lihr_utils.curvature.progress import count_one, showing
from lihr_utils.curvature.symmetry import check_symmetry
from lihr_utils.curvature.vectors import require_room
from lihr_utils.precision import full_precision

Product = Callable[[Tensor], Tensor]
"""Multiplies one flat vector."""
BlockProduct = Callable[[list[Tensor]], list[Tensor]]
Weighted = list[tuple[float, Any]]
VECTORS_IN_A_PRODUCT = 4
"""The vector, the gradient, and the product in parts and joined."""


class Hessian:
    """The Hessian of a mean loss in a model's weights, as an operator: `H.shape`, `H @ v`.

    `loss_fn(model, batch)` returns a batch's mean loss, and is deterministic. A batch counts by
    its first tensor's length, or by `weight(batch)`. `parameters` selects a block of the Hessian,
    by tensors or by name patterns such as "blocks.1.*". A vector is flat, with the selected
    trainable parameters in the model's order. Products use the weights as they are at that time.
    Before the first, two more `check` that the operator is repeatable and symmetric.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> batches = [(torch.tensor([[1.0], [1.0]]),), (torch.tensor([[4.0]]),)]
    >>> Hessian(model, lambda model, batch: model(*batch).square().mean(), batches) @ torch.ones(1)
    tensor([12.])
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        batches: Iterable[Any],
        weight: Weight | None = None,
        *,
        parameters: Selection = None,
        check: bool = True,
    ) -> None:
        self._objective = Objective(model, loss_fn, batches, weight, parameters)
        weights, given = self._objective.parameters, self._objective.batches
        self._batch_count = len(given) if isinstance(given, list | tuple) else None
        self._sizes = [weight.numel() for weight in weights]
        self.shape = (sum(self._sizes), sum(self._sizes))
        self.dtype = reduce(torch.promote_types, (w.dtype for w in weights), torch.float32)
        self.device = weights[0].device
        self._unchecked, self._showing = check, self._objective.showing
        self._objective.warn_if_coarse()

    def __repr__(self) -> str:
        return f"Hessian({self.shape[0]:,} parameters, {self.dtype})"

    def __matmul__(self, vectors: Any) -> Tensor:
        """Multiply a vector of shape (n,), or the columns of a matrix of shape (n, k)."""
        vectors = checked_vectors(self, vectors)
        with self._holding() as multiply:
            if vectors.ndim == 1:
                return multiply([vectors])[0]
            return torch.stack(multiply(list(vectors.T)), dim=1)

    def weights(self) -> Tensor:
        """Return a copy of the selected parameters, as one flat vector."""
        return self._flatten([weight.detach() for weight in self._objective.parameters])

    def _flatten(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat(
            [part.to_dense().reshape(-1).to(self.device, self.dtype) for part in parts]
        )

    def _product_on(self, batch: Any) -> Product:
        """Build the gradient's graph once; each product is then one backward pass through it."""
        weights = self._objective.parameters
        gradient = self._objective.gradient(self._objective.loss(batch), create_graph=True)
        multiply = differentiated(gradient, weights)
        return lambda vector: finite(self._flatten(multiply(vector.split(self._sizes))))

    def _map_batches(
        self, work: Callable[[int, Product], Any], shortcut: Callable[[int, Any], Any] | None = None
    ) -> Weighted:
        """Return each batch's weight and `work(index, product)`, with one graph alive at a time.

        A result of `shortcut(index, batch)` that is not None stands in for the work's. On a list of
        batches, a shortcut must see to the check.
        """
        parts = []
        with self._evaluating(check=shortcut is None or not self._batch_count):
            for index, (weight, batch) in enumerate(self._objective.weighted_batches()):
                if shortcut is None or (result := shortcut(index, batch)) is None:
                    self._check_once()
                    result = work(index, self._product_on(batch))
                parts.append((weight, result))
        return parts

    @contextmanager
    def _holding(self) -> Iterator[BlockProduct]:
        """Multiply many times at fixed weights. A lone batch keeps its graph throughout."""
        with self._evaluating():
            if self._batch_count == 1:
                only = self._product_on(next(iter(self._objective.batches)))
                yield lambda vectors: [only(vector) for vector in vectors]
            else:
                yield self._one_pass

    def _one_pass(self, vectors: list[Tensor], batches: Weighted | None = None) -> list[Tensor]:
        sums, total = [torch.zeros_like(vector) for vector in vectors], 0.0
        for weight, batch in batches or self._objective.weighted_batches():
            multiply = self._product_on(batch)
            for running, vector in zip(sums, vectors, strict=True):
                running.add_(multiply(vector), alpha=weight)
            total += weight
            del multiply  # or two graphs would be alive while the next is built
        return [running.div_(total) for running in sums]

    @contextmanager
    def _evaluating(self, check: bool = True) -> Iterator[None]:
        advice = "Choose a block of it with parameters=."
        require_room(VECTORS_IN_A_PRODUCT, self.shape[0] * self.dtype.itemsize, self.device, advice)
        with self._objective.evaluating():
            if check:
                self._check_once()
            yield

    def _check_once(self) -> None:
        if self._unchecked:
            # A list is the same on each pass, so its first batch can speak for it.
            first = [next(self._objective.weighted_batches())] if self._batch_count else None
            self._check_on(first)
            self._unchecked = False

    def _check_on(self, batches: Weighted | None) -> None:
        like = torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape[0])
        _, batch = batches[0] if batches else next(self._objective.weighted_batches())
        check_symmetry(
            lambda vectors: self._one_pass(vectors, batches),
            like,
            lambda: self._objective.loss(batch).item(),
        )


def differentiated(
    gradient: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """Make the product with a vector in parts, which is 0 in any last ones that it lacks."""
    # An input that enters linearly, or not at all, has a gradient with no graph.
    curved = {i: g for i, g in enumerate(gradient) if g is not None and g.requires_grad}

    def multiply(parts: Sequence[Tensor]) -> Sequence[Tensor]:
        count_one()
        wanted, slopes = inputs[: len(parts)], {i: g for i, g in curved.items() if i < len(parts)}
        if not slopes:
            return [torch.zeros_like(each) for each in wanted]
        along = [parts[i].reshape(g.shape).to(g) for i, g in slopes.items()]
        with naming_missing_derivatives():
            products = torch.autograd.grad(
                list(slopes.values()), wanted, along, retain_graph=True, materialize_grads=True
            )
        return [product.detach().to_dense() for product in products]

    return multiply


def finite(product: Any) -> Any:
    if not math.isfinite(product.sum()):
        raise ValueError("The loss is finite, but its second derivative is not.")
    return product


class Dense:
    """A symmetric matrix behind the interface that the estimators use."""

    _batch_count = 1

    def __init__(self, matrix: Any) -> None:
        try:
            matrix = torch.as_tensor(matrix).detach()
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"H is a {type(matrix).__name__}: must be a Hessian or a symmetric matrix."
            ) from None
        if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1] or matrix.is_complex():
            raise ValueError(f"H has shape {tuple(matrix.shape)}: must be a real square matrix.")
        self.matrix: Tensor = matrix if matrix.dtype == torch.float32 else matrix.double()
        if not self.matrix.isfinite().all():
            raise ValueError("H holds a NaN or an infinity.")
        if (self.matrix - self.matrix.T).abs().max() > 1e-4 * self.matrix.abs().max():
            raise ValueError("H must be symmetric.")
        self.shape = (len(matrix), len(matrix))
        self.dtype, self.device = self.matrix.dtype, self.matrix.device

    def _showing(self, name: str, passes: int, visible: bool) -> AbstractContextManager[None]:
        return showing(name, passes, visible)

    def _map_batches(self, work: Callable[[int, Product], Any], _: Any = None) -> Weighted:
        with self._holding() as multiply:
            return [(1.0, work(0, lambda vector: multiply([vector])[0]))]

    @contextmanager
    def _holding(self) -> Iterator[BlockProduct]:
        def multiply(vectors: list[Tensor]) -> list[Tensor]:
            for _ in vectors:
                count_one()
            return list(torch.stack(vectors) @ self.matrix)

        with full_precision():
            yield multiply


Operator = Hessian | Dense


def as_operator(H: Hessian | Tensor) -> Operator:
    return H if isinstance(H, Hessian) else Dense(H)


def checked_vectors(H: Operator, vectors: Any) -> Tensor:
    vectors = torch.as_tensor(vectors, dtype=H.dtype, device=H.device).detach()
    if vectors.ndim not in (1, 2) or len(vectors) != H.shape[0] or vectors.numel() == 0:
        raise ValueError(
            f"The vector has shape {tuple(vectors.shape)}: must be flat, of length {H.shape[0]}."
        )
    if not vectors.isfinite().all():
        raise ValueError("The vector holds a NaN or an infinity.")
    return vectors
