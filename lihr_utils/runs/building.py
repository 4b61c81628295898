"""From a config to a model, by way of an architecture that a record can hold."""

from functools import lru_cache
from typing import Any

from lihr_utils.methods.optimizers import start_on_sphere
from lihr_utils.models import pretrained
from lihr_utils.models.answers import Model
from lihr_utils.models.catalogue import PRESETS, Spec, family_spec, is_pretrained
from lihr_utils.models.language import LanguageModel
from lihr_utils.models.spelling import aligned_words
from lihr_utils.models.transformer import Transformer
from lihr_utils.randomness import keyed_default_generator, keyed_generator
from lihr_utils.runs.config import RunConfig, uses_group
from lihr_utils.runs.own_code import own_model
from lihr_utils.tasks.task import Task

_ALIGNMENT_DRAWS = 8


def architecture(config: RunConfig) -> dict[str, Any]:
    """Return the arguments of `Transformer`, or those of `LanguageModel` under that key."""
    task, settings = config.build_task(), config.settings
    if callable(config.model):
        return {"factory": settings["model"]}
    shared = {
        "vocab_size": task.vocab_size,
        "num_classes": task.num_classes,
        "dropout": settings["dropout"],
        "embedding_rank": settings.get("embedding_rank"),
    }
    if config.model == "transformer":
        sizes = {name: settings[name] for name in ("width", "layers", "heads")}
        return shared | sizes | {"length": task.length}
    shared |= {"padding": task.padding, "lora": lora_of(config)}
    if not is_pretrained(config.model):
        return {"LanguageModel": shared | {"spec": spec_of(config)}}
    source = settings["model"], settings["revision"]
    words = _words_for(task, source, uses_group(settings))
    shared |= {"source": source, "words": words, "frozen_dtype": config.precision}
    return {"LanguageModel": shared}


def lora_of(config: RunConfig) -> tuple[int, float] | None:
    settings = config.settings
    return (settings["lora_rank"], settings["lora_alpha"]) if "lora_rank" in settings else None


def spec_of(config: RunConfig) -> Spec:
    """Describe a language model that starts from random weights."""
    task, model = config.build_task(), config.model
    assert not callable(model)
    if isinstance(model, str):
        model = PRESETS.get(model) or family_spec(model, config.width, config.layers, config.heads)
    needed = max(task.vocab_size, task.num_classes)
    spec = {"vocab_size": needed} | model
    if spec["vocab_size"] < needed:
        raise ValueError(f"model has vocab_size={spec['vocab_size']}: the task needs {needed}.")
    return spec if config.init_std is None else spec | {"initializer_range": config.init_std}


@lru_cache(maxsize=16)
def _words_for(task: Task, source: tuple[str, str], must_align: bool) -> list[str]:
    """A method without partners gets the same text as one with them, where there is such a text."""
    assert task.words is not None
    tokenizer, rows = pretrained.load_tokenizer(*source), task.train_inputs
    if task.transform is not None:
        repeated = rows.repeat(max(_ALIGNMENT_DRAWS, 4096 // len(rows)), 1)
        try:
            partners = task.transformed(repeated, keyed_generator(0, "alignment"))
            return aligned_words(tokenizer, task.words, task.padding, repeated, partners)
        except ValueError:
            if must_align:
                raise
    return aligned_words(tokenizer, task.words, task.padding, rows, rows)


def build_model(architecture: dict[str, Any], seed: int) -> Model:
    with keyed_default_generator(seed, "initialisation"):
        if "LanguageModel" in architecture:
            return LanguageModel(**architecture["LanguageModel"])
        return Transformer(**architecture)


def initial_model(config: RunConfig) -> Model:
    config._check_code()
    if callable(config.model):
        with keyed_default_generator(config.seed, "initialisation"):
            model = own_model(config.model, config.build_task())
    else:
        model = build_model(architecture(config), config.seed)
    if isinstance(model, Transformer) and model.as_built and config.init_std is not None:
        model.scale_embeddings(config.init_std)
    if config.optimizer == "norm_clip":
        start_on_sphere(list(model.parameters()))
    return model
