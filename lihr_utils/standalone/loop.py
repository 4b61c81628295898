"""LIHR-RAND as one `with` block in a plain PyTorch loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.checks import is_finite_number, positive_number, whole_number
from lihr_utils.mixing import mixed_embeddings, mixed_inputs, token_embeddings
from lihr_utils.noise import fingerprints, trainable, weight_noise
from lihr_utils.randomness import keyed_generator
from lihr_utils.standalone.examples import read_examples, split_batch
from lihr_utils.standalone.partners import Partners, Transform


class LIHR:
    """Inside `with regularise(batch):`, the model has noisy weights and sees mixed inputs.

    `transform(example, generator)` gets one row of the batch, without its padding and on the CPU,
    and returns one with the same shape and label. Token ids are mixed as embeddings, and real
    numbers as they are. No partner is one of the `held_out` examples. Given `label(example)`,
    every partner's label is checked.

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
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is a {type(model).__name__}: must be a torch.nn.Module.")
        if not callable(transform):
            raise ValueError(f"transform={transform!r}: must be a function (example, generator).")
        if not is_finite_number(alpha) or not 0 <= alpha <= 1:
            raise ValueError(f"alpha={alpha!r}: must be a number in [0, 1].")
        positive_number("sigma", sigma, or_zero=True)
        self._model, self._alpha, self._sigma = model, float(alpha), sigma
        self._seed = whole_number("seed", seed, 0)
        self._input_name: str = getattr(model, "main_input_name", "input_ids")
        self._partners = Partners(transform, label, read_examples(held_out, self._input_name))
        self._step, self._generator = -1, torch.Generator()
        self._weights_seen: list[int] = []

    @contextmanager
    def __call__(self, batch: Any, step: int | None = None) -> Iterator[None]:
        """`batch` is a tensor of inputs, a tuple that starts with one, or a Hugging Face mapping.

        The draws depend on the seed and the step alone. Steps are counted from 0 as the weights
        change; pass `step` to count them yourself, as after resuming from a checkpoint.
        """
        weights = trainable(self._model.parameters())
        self._move_to(self._counted_step(weights) if step is None else step)
        mixing = self._mixing(batch) if self._alpha > 0 else nullcontext()
        noise = keyed_generator(self._seed, "noise", self._step, weights[0].device)
        with weight_noise(weights, self._sigma, noise), mixing:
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

    def _mixing(self, batch: Any) -> AbstractContextManager[None]:
        inputs, examples = split_batch(batch, self._input_name)
        self._partners.check_held_out(examples)
        partners = inputs.detach().to("cpu", copy=True)
        for row, example in zip(partners, examples, strict=True):
            row[example.kept] = self._partners.draw(example, self._generator)
        if inputs.is_floating_point():
            return mixed_inputs(self._model, inputs, partners, self._alpha)
        return mixed_embeddings(token_embeddings(self._model), inputs, partners, self._alpha)
