"""Building a Hugging Face causal language model: from a spec or pretrained, with LoRA or not."""

import copy
import warnings
from typing import Any

import torch
from torch import nn

from lihr_utils.checks import unknown_name
from lihr_utils.models import pretrained
from lihr_utils.models.catalogue import Spec

_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
_UNSUPPORTED = {"rwkv": "cannot ignore padding", "xlnet": "does not read from left to right"}


def config_from_spec(spec: Spec) -> Any:
    from transformers import CONFIG_MAPPING

    fields = copy.deepcopy(spec)
    if (kind := fields.pop("model_type")) not in CONFIG_MAPPING:
        raise ValueError(f"model_type={kind!r}: transformers has no such kind of model.")
    default = CONFIG_MAPPING[kind]()
    known = [*default.to_dict(), *default.attribute_map]
    if "initializer_range" in fields.keys() - known:  # `init_std` arrives under that name
        fields["init_std"] = fields.pop("initializer_range")
    for name in fields.keys() - known:  # transformers would take it, and ignore it
        raise unknown_name(f"field of {kind}", name, known)
    # These belong to a tokenizer, and may lie beyond a task's small vocabulary.
    special: Spec = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    try:
        return CONFIG_MAPPING[kind](**fields | special)
    except Exception as error:
        raise ValueError(f"model is no valid {kind} spec: {' '.join(str(error).split())}") from None


def checked(config: Any, dropout: float) -> Any:
    """Refuse what is no causal model. The run's dropout, on attention, replaces the model's own."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    kind = type(config)
    reads_ahead = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING or reads_ahead:
        raise ValueError(f"model is a {config.model_type}: must be a causal language model.")
    if config.model_type in _UNSUPPORTED:
        raise ValueError(
            f"model is a {config.model_type}, which {_UNSUPPORTED[config.model_type]}."
        )
    text = config.get_text_config()
    rates = [k for k, v in text.to_dict().items() if "drop" in k and type(v) in (int, float)]
    if dropout > 0 and not set(rates) & set(_ATTENTION_DROPOUT):
        raise ValueError(f"dropout={dropout}: a {config.model_type} has no attention dropout.")
    for name in rates:
        setattr(text, name, dropout if name in _ATTENTION_DROPOUT else 0.0)
    return config


def build(
    config: Any,
    source: tuple[str, str] | None,
    lora: tuple[int, Any] | None,
    frozen_dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """`source` is a name and a revision, and `lora` a rank and its α.

    What trains stays in float32: in 16 bits, rounding would swallow both decay and noise.
    """
    from transformers import AutoModelForCausalLM

    if source is None:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    else:
        model = pretrained.load_weights(*source, config, frozen_dtype if lora else torch.float32)
    if lora is None:
        return model.train()

    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        settings = LoraConfig(r=lora[0], lora_alpha=lora[1], target_modules="all-linear")
        return get_peft_model(model, settings).train()
