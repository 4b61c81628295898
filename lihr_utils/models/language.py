"""A Hugging Face causal language model that reads a task's rows and answers in its tokens."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.mixing import mixed_embeddings
from lihr_utils.models import causal_lm, pretrained, spelling
from lihr_utils.models.catalogue import Spec
from lihr_utils.models.spelling import ABSENT

NO_TARGET = -100
_ENDS_WITH_A_PLAIN_MLP = ("llama", "qwen3")


class LanguageModel(nn.Module):
    """Rows of shape (batch, length) in, logits of the answer's first token out.

    `lm` is the Hugging Face model. One from a `spec` takes a task's ids as its tokens; a
    pretrained one, from a `source` (name, revision), has the task's `words` tokenised for it.
    """

    lm: Any
    spelt: Tensor
    answers: Tensor
    opening: Tensor

    def __init__(
        self,
        vocab_size: int,
        num_classes: int,
        padding: int | None = None,
        spec: Spec | None = None,
        source: Sequence[str] | None = None,
        words: Sequence[str] = (),
        dropout: float = 0.0,
        lora: Sequence[Any] | None = None,
        frozen_dtype: str = "float32",
        embedding_rank: int | None = None,
    ) -> None:
        super().__init__()
        self.source = None if source is None else (source[0], source[1])
        if self.source is None:
            assert spec is not None
            config = causal_lm.config_from_spec(spec)
            spelt = [[token] for token in range(vocab_size)]
            answers, opening = [[token] for token in range(num_classes)], []
            self.filler = padding or 0
        else:
            config = pretrained.load_config(*self.source)
            tokenizer = pretrained.load_tokenizer(*self.source)
            spelt, opening = spelling.spell(tokenizer, words), spelling.opening(tokenizer)
            answers = spelling.spell_answers(tokenizer, words[:num_classes])
            self.filler = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
        if padding is not None:
            spelt[padding] = []
        self.lm = causal_lm.build(
            causal_lm.checked(config, dropout),
            self.source,
            None if lora is None else (lora[0], lora[1]),
            getattr(torch, frozen_dtype),
        )
        self.register_buffer("spelt", spelling.as_table(spelt), persistent=False)
        self.register_buffer("answers", spelling.as_table(answers, NO_TARGET), persistent=False)
        self.register_buffer("opening", torch.tensor(opening, dtype=torch.long), persistent=False)
        base = self.lm.get_base_model() if lora else self.lm
        self._takes_positions = "position_ids" in inspect.signature(base.forward).parameters
        self._spares_last_mlp = config.model_type in _ENDS_WITH_A_PLAIN_MLP
        # Built last, so that every other weight starts as it does without the factors.
        if embedding_rank is not None:
            table = self.lm.get_input_embeddings()
            self.lm.set_input_embeddings(
                FactoredRows(table, vocab_size, num_classes, embedding_rank)
            )

    def forward(self, rows: Tensor, partners: Tensor | None = None, alpha: float = 0.0) -> Tensor:
        return self.answer_logits(rows, None, partners, alpha)[:, 0]

    def tokens(self, rows: Tensor) -> Tensor:
        """Spell rows out, and move all their gaps to the left."""
        spelt = torch.cat([self.opening.expand(len(rows), -1), self.spelt[rows].flatten(1)], dim=1)
        return spelt.gather(1, (spelt != ABSENT).byte().argsort(dim=1, stable=True))

    def answer_logits(
        self, rows: Tensor, labels: Tensor | None, partners: Tensor | None, alpha: float
    ) -> Tensor:
        """Predict each token of the answer from the true ones before it: (batch, tokens, vocab).

        A partner of another length, as the controls draw them, is aligned at its end.
        """
        if partners is not None and alpha in (0, 1):
            rows, partners = partners if alpha else rows, None
        sides = [self.tokens(each) for each in (rows, partners) if each is not None]
        present = (torch.stack(sides) != ABSENT).any(dim=0)
        start = int(present.any(dim=0).byte().argmax())
        given = rows[:, :0] if labels is None else self.answers[labels, :-1]
        ids, *other = (torch.cat([side[:, start:], given], dim=1) for side in sides)
        ids, *other = (each.where(each >= 0, self.filler) for each in (ids, *other))
        mask = torch.cat([present[:, start:], torch.ones_like(given, dtype=torch.bool)], dim=1)

        arguments = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
        if self._takes_positions:
            arguments["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        count = given.shape[1] + 1
        with ExitStack() as stack:
            stack.enter_context(self._only_last(count))
            if other:
                embeddings = [self.lm.get_input_embeddings()]
                stack.enter_context(mixed_embeddings(embeddings, ids, other[0], alpha))
            return self.lm(**arguments).logits[:, -count:]

    @contextmanager
    def _only_last(self, count: int) -> Iterator[None]:
        """Spare the output layer the prompt's positions, and where we can, the last MLP too."""
        modules = [self.lm.get_output_embeddings()]
        # One position's MLP output is broadcast over the residual stream, of which only that
        # position is read.
        if self._spares_last_mlp and count == 1:
            modules.append(self.lm.get_decoder().layers[-1].post_attention_layernorm)
        with ExitStack() as hooks:
            for module in filter(None, modules):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: x[0][:, -count:]))
            yield

    def checkpoint_gradients(self) -> None:
        self._spares_last_mlp = False  # the layer would run again later, without the hook
        renamed = getattr(self.lm, "activation_checkpointing_enable", None)  # in later transformers
        (renamed or self.lm.gradient_checkpointing_enable)({"use_reentrant": False})


class FactoredRows(nn.Module):
    """GrokTransfer's embedding: A·B for the first `count` tokens, and the table for the rest."""

    def __init__(self, table: Any, vocab_size: int, count: int, rank: int) -> None:
        super().__init__()
        self.table, self.count = table, count
        self.narrow = nn.Embedding(vocab_size, rank)
        self.widen = nn.Linear(rank, table.embedding_dim, bias=False)
        # So that a row of A with unit entries gives a row of the table's size.
        nn.init.normal_(self.widen.weight, std=float(table.weight.detach().std()) / rank**0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.table(tokens)
        factored = self.widen(self.narrow(tokens)).to(rows.dtype)
        return torch.where((tokens < self.count)[..., None], factored, rows)
