"""What `model=` can name, and the Hugging Face configuration that each name stands for."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lihr_utils.checks import unknown_name

Spec = dict[str, Any]
"""The fields of a Hugging Face configuration, `model_type` among them."""

_LLAMA: Spec = {
    "model_type": "llama",
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}
_QWEN3: Spec = {
    "model_type": "qwen3",
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
}
_FAMILIES = {"llama": (_LLAMA, 4), "qwen3": (_QWEN3, 3)}
"""Each with the ratio of feed-forward to model width that the paper's member has."""


def family_spec(family: str, width: int, layers: int, heads: int) -> Spec:
    shared, ratio = _FAMILIES[family]
    return shared | {
        "hidden_size": width,
        "intermediate_size": ratio * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
    }


# From the models' published configurations.
PRESETS = {
    "llama-3.2-1b": family_spec("llama", 2048, 16, 32)
    | {"num_key_value_heads": 8, "vocab_size": 128_256}
}
KNOWN_SIZES = {
    "Qwen/Qwen3-8B": family_spec("qwen3", 4096, 36, 32)
    | {"num_key_value_heads": 8, "vocab_size": 151_936}
}
"""Pretrained models that can be sized, and refused, with no connection to the Hub."""

SIZED_BY_SETTINGS = ["transformer", *_FAMILIES]
BUILT_IN = [*SIZED_BY_SETTINGS, *PRESETS]


def is_pretrained(model: object) -> bool:
    return isinstance(model, str) and model not in BUILT_IN


def read_model(value: Any) -> str | Spec:
    """Return a built-in name, a Hub name, a folder's absolute path, or a spec."""
    if callable(getattr(value, "to_diff_dict", None)):
        # A published configuration may carry fields that no model reads.
        known = type(value)().to_dict().keys() - {"transformers_version"}
        value = {k: v for k, v in value.to_diff_dict().items() if k in known}
    if isinstance(value, Mapping):
        return _read_spec(value)
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError(
            f"model is {value!r:.60}: must be {', '.join(BUILT_IN)}, the name or folder of a "
            "Hugging Face causal language model, or a configuration of one."
        )
    name = str(value).strip()
    if isinstance(value, str) and (spelling := name.lower().replace("_", "-")) in BUILT_IN:
        return spelling
    folder = Path(name).expanduser()
    if isinstance(value, Path) or folder.is_dir() or name.startswith((".", "~")):
        return str(folder.resolve())
    if "/" not in name and difflib.get_close_matches(name.lower(), BUILT_IN, cutoff=0.7):
        raise unknown_name("model", name, [*BUILT_IN, "a Hugging Face name or folder"])
    return name


def _read_spec(value: Mapping[str, Any]) -> Spec:
    if not isinstance(value.get("model_type"), str):
        raise ValueError(f"model={dict(value)!r}: a spec must name its model_type, such as 'gpt2'.")
    try:
        spec: Spec = json.loads(json.dumps(dict(value)))
    except TypeError as error:
        raise ValueError(f"model: a spec must fit in JSON, to be stored ({error}).") from None
    return spec
