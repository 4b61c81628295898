"""LIHR as a drop-in for `transformers.Trainer`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn
from transformers import DataCollatorWithFlattening, Trainer

from lihr_utils.randomness import keyed_generator
from lihr_utils.standalone.examples import Example, is_indexed, read_examples
from lihr_utils.standalone.hardest import Losses
from lihr_utils.standalone.loop import LIHR, check_model
from lihr_utils.standalone.partners import row_key
from lihr_utils.transforms import Transform, input_name, packed_rows

AUDITED_EXAMPLES = 10_000


class LIHRTrainer(Trainer):
    """A `Trainer` that also takes the arguments of `LIHR`, and `TrainingArguments`' seed.

    `held_out` defaults to `eval_dataset`, less the training examples. Before training, the
    transform is tried on the training set, and its labels are compared with those of the examples
    that it lands on.
    """

    def __init__(
        self,
        *arguments: Any,
        transform: Transform,
        alpha: float = 0.2,
        sigma: float = 0.01,
        held_out: Iterable[Any] | None = None,
        label: Callable[[Tensor], Any] | None = None,
        batched: bool = False,
        candidates: int = 1,
        losses: Losses | None = None,
        **named: Any,
    ) -> None:
        if (model := arguments[0] if arguments else named.get("model")) is not None:
            check_model(model)
        super().__init__(*arguments, **named)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise ValueError(
                "LIHRTrainer needs the whole model in each process, on one device: FSDP, "
                "DeepSpeed and DataParallel are not supported. Start one process for each GPU "
                "with torchrun, or set CUDA_VISIBLE_DEVICES to one."
            )
        if self.model_init is not None:
            raise ValueError("LIHRTrainer takes a model, and no model_init.")
        if isinstance(self.data_collator, DataCollatorWithFlattening):
            raise packed_rows()  # it may leave no mark of that in a batch
        assert self.model is not None
        self._input_name: str = input_name(self.model)
        others = self._evaluation_examples() if held_out is None else held_out
        self._regularise: LIHR = LIHR(
            self.model,
            transform,
            alpha,
            sigma,
            held_out=others,
            label=label,
            seed=self.args.seed,
            batched=batched,
            candidates=candidates,
            losses=losses,
        )
        if alpha > 0:
            generator = keyed_generator(self.args.seed, "audit")
            self._regularise._partners.audit(self._training_examples, generator)

    def _evaluation_examples(self) -> Iterator[Example]:
        """Scripts often score their training set too, and that must not bar its partners."""
        given: Any = self.eval_dataset
        datasets = given.values() if isinstance(given, Mapping) else [given]
        training = {row_key(each.inputs) for each in self._training_examples()}
        try:
            for data in datasets:
                if data is not None and data is not self.train_dataset:
                    examples = read_examples(data, self._input_name)
                    yield from (each for each in examples if row_key(each.inputs) not in training)
        except ValueError as error:
            raise ValueError(
                f"eval_dataset cannot be kept out of the partners. {error} Or pass its tokenised "
                "examples as held_out=, or held_out=[] to accept the leak."
            ) from None

    def _training_examples(self) -> Iterable[Example]:
        """A stream, or text that the collator tokenises, is checked batch by batch alone."""
        data: Any = self.train_dataset
        first = data[0] if is_indexed(data) and len(data) else None
        readable = isinstance(first, Mapping) and self._input_name in first
        return islice(read_examples(data, self._input_name), AUDITED_EXAMPLES) if readable else []

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], *arguments: Any, **named: Any
    ) -> Tensor:
        with self._regularise(inputs, step=self.state.global_step):
            return super().training_step(model, inputs, *arguments, **named)
