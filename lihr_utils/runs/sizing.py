"""How large a run is, worked out without building or downloading its weights."""

import json
from dataclasses import dataclass
from functools import cache

import torch

from lihr_utils.models import causal_lm, pretrained
from lihr_utils.models.catalogue import KNOWN_SIZES, is_pretrained
from lihr_utils.runs.building import initial_model, lora_of, spec_of
from lihr_utils.runs.config import RunConfig

TOKENS_A_WORD = 4
"""About what a pretrained model's tokenizer makes of a word such as `3-7`."""
_COPIES_OF_WEIGHTS = 6
"""The weights, their gradient, Adam's two moments, the clean copy and a perturbation."""
_ACTIVATIONS_A_LAYER, _ANSWER_TOKENS = 32, 4


@dataclass(frozen=True)
class Size:
    trainable: int
    frozen: int
    width: int
    layers: int
    vocabulary: int
    positions: int | None = None

    @property
    def parameters(self) -> int:
        return self.trainable + self.frozen


_own_sizes: dict[tuple[str, str], Size] = {}


def _own_size(config: RunConfig) -> Size:
    """A user's model must be built to be counted. What its activations need stays unknown."""
    task = config.build_task()
    if (key := (config._code["model"], task.data_fingerprint)) not in _own_sizes:
        weights = list(initial_model(config).parameters())
        trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
        frozen = sum(weight.numel() for weight in weights) - trainable
        _own_sizes[key] = Size(trainable, frozen, 0, 0, task.num_classes)
    return _own_sizes[key]


def model_size(config: RunConfig) -> Size:
    if callable(config.model):
        return _own_size(config)
    if config.model == "transformer":
        task, width = config.build_task(), config.width
        weights = 12 * config.layers * width**2 + (task.vocab_size + task.num_classes) * width
        return Size(weights, 0, width, config.layers, task.num_classes)
    settings = config.settings
    if is_pretrained(config.model):
        described = KNOWN_SIZES.get(settings["model"]) or [settings["model"], settings["revision"]]
    else:
        described = spec_of(config)
    return _on_meta_device(json.dumps(described), lora_of(config), settings["dropout"])


@cache
def _on_meta_device(described: str, lora: tuple[int, float] | None, dropout: float) -> Size:
    given = json.loads(described)
    is_spec = isinstance(given, dict)
    config = causal_lm.config_from_spec(given) if is_spec else pretrained.load_config(*given)
    causal_lm.checked(config, dropout)
    with torch.device("meta"):
        weights = list(causal_lm.build(config, None, lora).parameters())
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    frozen, text = sum(weight.numel() for weight in weights) - trainable, config.get_text_config()
    shape = text.hidden_size, text.num_hidden_layers, text.vocab_size
    return Size(trainable, frozen, *shape, getattr(text, "max_position_embeddings", None))


def memory_needed(config: RunConfig) -> float:
    """Roughly, in bytes: the copies of the weights, and what a backward pass keeps."""
    task, size = config.build_task(), model_size(config)
    rows, length, logits = config._batch_rows, task.length, size.vocabulary
    rows = min(rows, config.micro_batch_size or rows)
    frozen_bytes = 4
    if is_pretrained(config.model):
        length, logits = length * TOKENS_A_WORD, logits * _ANSWER_TOKENS
        frozen_bytes = getattr(torch, config.precision).itemsize
    if config.model == "transformer":
        kept = float(size.layers * (16 + length))
    elif config.gradient_checkpointing:
        kept = size.layers + _ACTIVATIONS_A_LAYER
    else:
        kept = size.layers * _ACTIVATIONS_A_LAYER
    activations = rows * (length * size.width * kept + 3 * logits)
    casts = 2 * size.trainable if config.precision == "bfloat16" else 0
    return (
        4 * (_COPIES_OF_WEIGHTS * size.trainable + activations) + frozen_bytes * size.frozen + casts
    )
