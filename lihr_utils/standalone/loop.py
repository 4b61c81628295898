"""LIHR as one `with` block in a plain PyTorch loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.checks import mixing_share, positive_number, whole_number
from lihr_utils.mixing import mixed_batch
from lihr_utils.noise import fingerprints, trainable, weight_noise
from lihr_utils.randomness import keyed_generator
from lihr_utils.standalone.examples import read_examples
from lihr_utils.standalone.hardest import Losses, cross_entropies, hardest_partners
from lihr_utils.standalone.partners import Partners
from lihr_utils.transforms import Columns, Transform, columns_of, input_name

MOST_CANDIDATES = 64


class LIHR:
    """Inside `with regularise(batch):`, the model has noisy weights and sees mixed inputs.

    With `batched=True`, `transform(inputs, generator)` is that of a `Task`: it gets rows of the
    batch on the CPU, and returns rows with the same shape and labels. Otherwise it gets one row,
    without its padding. It may return a mapping, such as `input_ids` with their `token_type_ids`.
    Token ids are mixed as embeddings, and real numbers as they are. No partner is one of the
    `held_out` examples. Given `label`, which is called like `transform`, every label is checked.

    Several `candidates` make it LIHR-MAX: each example is mixed with the one of largest loss. That
    is the cross-entropy under the batch's labels, or `losses(model, batch)`, one for each example.

    U stays the same until the weights change, so the blocks of an accumulated step share it.

    >>> model = nn.Sequential(nn.Embedding(5, 8), nn.Flatten(), nn.Linear(16, 9))
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> x, y = torch.tensor([[1, 2], [4, 0]]), torch.tensor([3, 4])
    >>> regularise = LIHR(model, lambda pair, generator: pair.flip(0), alpha=0.2, sigma=0.01)
    >>> with regularise(x):
    ...     nn.functional.cross_entropy(model(x), y).backward()
    >>> optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module,
        transform: Transform,
        alpha: float = 0.2,
        sigma: float = 0.01,
        *,
        held_out: Iterable[Any] = (),
        label: Callable[[Tensor], Any] | None = None,
        seed: int = 0,
        batched: bool = False,
        candidates: int = 1,
        losses: Losses | None = None,
    ) -> None:
        check_model(model)
        if not callable(transform):
            raise ValueError(f"transform={transform!r}: must be a function (inputs, generator).")
        if not isinstance(batched, bool):
            raise ValueError(f"batched={batched!r}: must be True or False.")
        if losses is not None and not callable(losses):
            raise ValueError(f"losses={losses!r}: must be a function (model, batch).")
        positive_number("sigma", sigma, or_zero=True)
        self._model, self._alpha, self._sigma = model, mixing_share(alpha), sigma
        self._seed = whole_number("seed", seed, 0)
        self._candidates = whole_number("candidates", candidates, 1, MOST_CANDIDATES)
        self._losses = losses or cross_entropies
        name = input_name(model)
        self._partners = Partners(transform, batched, label, read_examples(held_out, name), name)
        self._step, self._generator = -1, torch.Generator()
        self._weights_seen: list[int] = []

    @contextmanager
    def __call__(self, batch: Any, step: int | None = None) -> Iterator[None]:
        """`batch` is a tensor of inputs, a tuple `(inputs, labels)`, or a Hugging Face mapping.

        The draws depend on the seed and the step alone. Steps are counted from 0 as the weights
        change; pass `step` to count them yourself, as after resuming from a checkpoint.
        """
        weights = trainable(self._model.parameters())
        self._move_to(self._counted_step(weights) if step is None else step)
        drawn = self._draw(batch) if self._alpha > 0 else []
        noise = keyed_generator(self._seed, "noise", self._step, weights[0].device)
        with weight_noise(weights, self._sigma, noise):
            if len(drawn) > 1:
                drawn = [hardest_partners(self._model, batch, drawn, self._alpha, self._losses)]
            with mixed_batch(self._model, batch, drawn[0], self._alpha) if drawn else nullcontext():
                yield

    def _counted_step(self, weights: list[Tensor]) -> int:
        earlier, self._weights_seen = self._weights_seen, fingerprints(weights)
        return self._step + (earlier != self._weights_seen)

    def _move_to(self, step: int) -> None:
        if whole_number("step", step, 0) != self._step:
            # Replicas share U, and each draws its own partners.
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank = torch.distributed.get_rank() if distributed else 0
            self._step = int(step)
            self._generator = keyed_generator(self._seed, f"partners/{rank}", self._step)

    def _draw(self, batch: Any) -> list[Columns]:
        given = columns_of(batch, self._partners.name)
        self._partners.check_held_out(batch)
        return [self._partners.draw(given, self._generator) for _ in range(self._candidates)]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}: must be a torch.nn.Module.")
