"""What the training loop and the measures ask of a model, whichever kind it is."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lihr_utils.mixing import mixed_embeddings, token_embeddings
from lihr_utils.models.language import NO_TARGET, LanguageModel
from lihr_utils.models.shared_prefixes import fast_logits
from lihr_utils.models.transformer import Transformer

Model = nn.Module
"""A `Transformer`, a `LanguageModel`, or a user's own module from inputs to logits."""


def answer_tokens(model: Model, labels: Tensor) -> Tensor:
    """Write labels as (batch, tokens). The small transformer's answer is the label itself."""
    return model.answers[labels] if isinstance(model, LanguageModel) else labels[:, None]


def answer_logits(
    model: Model, inputs: Tensor, labels: Tensor, partners: Tensor | None = None, alpha: float = 0.0
) -> Tensor:
    """Return logits of shape (batch, tokens, vocabulary), in 32 bits or more."""
    if isinstance(model, LanguageModel):
        logits = model.answer_logits(inputs, labels, partners, alpha)
    elif isinstance(model, Transformer) and model.as_built:
        logits = fast_logits(model, inputs, partners, alpha)[:, None]
    else:
        logits = _own_logits(model, inputs, partners, alpha)[:, None]
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _own_logits(model: Model, inputs: Tensor, partners: Tensor | None, alpha: float) -> Tensor:
    if partners is None or alpha in (0, 1):
        return model(partners if partners is not None and alpha else inputs)
    if inputs.is_floating_point():
        return model(inputs.lerp(partners, alpha))
    logits = None
    try:
        with mixed_embeddings(token_embeddings(model), inputs, partners, alpha):
            logits = model(inputs)
    except RuntimeError:
        if logits is None:
            raise
        raise ValueError(
            "Tokens are mixed as embeddings, so the model must pass its whole input through an "
            "nn.Embedding. Slice or reshape after that, as in self.embed(inputs)[:, 0]."
        ) from None
    return logits


def answer_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return each example's loss: the negative log-probability of its whole answer."""
    losses = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
    return losses.view_as(tokens).sum(dim=1)


def exact_matches(logits: Tensor, tokens: Tensor) -> Tensor:
    """Say for each example whether greedy decoding gives its answer."""
    return ((logits.argmax(dim=-1) == tokens) | (tokens == NO_TARGET)).all(dim=1)


def losses_under(
    model: Model, inputs: Tensor, label_sets: Tensor, partners: Tensor | None, alpha: float
) -> Tensor:
    """Return the losses of one batch under each row of `label_sets`, in as few passes as can be."""
    logits, losses = None, []
    for labels in label_sets:
        # Only an answer of several tokens is itself read by the model.
        if logits is None or logits.shape[1] > 1:
            logits = answer_logits(model, inputs, labels, partners, alpha)
        losses.append(answer_losses(logits, answer_tokens(model, labels)))
    return torch.stack(losses)


def hidden_weights(model: Model) -> list[Tensor]:
    """Return the trainable tensors that belong to no embedding and not to the output layer."""
    if isinstance(model, LanguageModel):
        edges = [model.lm.get_input_embeddings(), model.lm.get_output_embeddings()]
    elif isinstance(model, Transformer):
        edges = [model.embed, model.head]
    else:
        edges = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    edges += [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outer = {id(weight) for module in filter(None, edges) for weight in module.parameters()}
    return [w for w in model.parameters() if w.requires_grad and id(w) not in outer]


def stored_weights(model: Model) -> dict[str, Tensor]:
    """Return what a checkpoint holds: tied weights once, and no frozen, pretrained ones."""
    if not isinstance(model, LanguageModel):
        return dict(model.named_parameters()) | dict(model.named_buffers())
    all_needed = model.source is None
    return {name: w for name, w in model.named_parameters() if all_needed or w.requires_grad}


@torch.no_grad()
def load_stored_weights(model: Model, weights: dict[str, Tensor]) -> None:
    own = stored_weights(model)
    if own.keys() != weights.keys():
        example = min(own.keys() ^ weights.keys())
        raise ValueError(
            f"The checkpoint and the model differ in their weights, such as {example}. Was it "
            "written with other versions of transformers and peft? Its record names them."
        )
    for name, weight in own.items():
        weight.copy_(weights[name])


def transferred_factor(model: Model) -> Tensor:
    """Return A, where GrokTransfer has made the embedding a product A·B."""
    if isinstance(model, LanguageModel):
        return model.lm.get_input_embeddings().narrow.weight
    return model.get_parameter("embed.0.weight")
