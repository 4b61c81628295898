"""Finding a pretrained model on the Hugging Face Hub or in a folder, with clear errors."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

CONFIG = "config.json"
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_WEIGHTS = [
    f"{n}{end}" for n in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
]
_MODEL_FILES = (*_WEIGHT_FILES, "*.json", "*.model", "*.txt")


class ModelUnavailableError(ValueError):
    """A pretrained model is missing, gated or out of reach."""


def is_folder(name: str) -> bool:
    return Path(name).is_absolute()


def resolve_revision(name: str, revision: str | None) -> str:
    """Name the weights for good: by their commit on the Hub, or by a folder's contents."""
    if is_folder(name):
        if not (Path(name) / CONFIG).is_file():
            raise ModelUnavailableError(
                f"model={name!r}: there is no folder with a {CONFIG} there, such as "
                "save_pretrained() writes."
            )
        if not any(any(Path(name).glob(pattern)) for pattern in _WEIGHT_FILES):
            raise ModelUnavailableError(f"model={name!r}: that folder holds no weights.")
        files = sorted(path for pattern in _MODEL_FILES for path in Path(name).glob(pattern))
        return _digest(tuple((f, f.stat().st_size, f.stat().st_mtime_ns) for f in files))
    if revision is not None and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return _commit(name, revision)


@cache
def _digest(files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for path, *_ in files:
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@cache
def _commit(name: str, revision: str | None) -> str:
    """Prefer the copy on this machine, so that run ids stay while the Hub moves on."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _explained(name):
        path = try_to_load_from_cache(name, CONFIG, revision=revision)
        if not isinstance(path, str):
            path = hf_hub_download(name, CONFIG, revision=revision)
    return Path(path).parent.name


def load_config(name: str, revision: str) -> Any:
    from transformers import AutoConfig

    if is_folder(name) and resolve_revision(name, None) != revision:
        raise ModelUnavailableError(
            f"model={name!r}: that folder has changed since the run was made from it."
        )
    with _explained(name):
        return AutoConfig.from_pretrained(name, **_where(name, revision))


@cache
def load_tokenizer(name: str, revision: str) -> Any:
    from transformers import AutoTokenizer

    with _explained(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **_where(name, revision))
        # Without its files, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer. Save one beside it with save_pretrained().")
    return tokenizer


def fetch_weights(name: str, revision: str, quiet: bool) -> None:
    """Download what is not on this machine yet, once, so that no run fails for lack of it."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def is_absent(file: str) -> bool:
        return not isinstance(try_to_load_from_cache(name, file, revision=revision), str)

    if is_folder(name):
        return
    with _explained(name, quiet):
        for file in sorted(_WEIGHTS, key=is_absent):
            with suppress(errors.RemoteEntryNotFoundError):
                path = Path(hf_hub_download(name, file, revision=revision))
                index = json.loads(path.read_bytes()) if path.suffix == ".json" else {}
                for shard in set(index.get("weight_map", {}).values()):
                    hf_hub_download(name, shard, revision=revision)
                return
        raise ValueError("it has no weights for PyTorch.")


def load_weights(name: str, revision: str, config: Any, dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with _explained(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,  # on a GPU it would fetch and run code that no record names
            **_where(name, revision),
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"model={name!r} lacks {len(missing)} weight(s) of a causal language model, such as "
            f"{missing[0]}."
        )
    return model


def _where(name: str, revision: str) -> dict[str, Any]:
    return {"trust_remote_code": False} | ({} if is_folder(name) else {"revision": revision})


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    from transformers.utils import logging

    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


@contextmanager
def _explained(name: str, quiet: bool = True) -> Iterator[None]:
    from huggingface_hub import errors

    advice: dict[type[Exception], str] = {
        errors.GatedRepoError: "it is gated. Accept its licence on its Hugging Face page, and "
        "log in with `hf auth login`.",
        errors.RevisionNotFoundError: "it has no such revision.",
        errors.RepositoryNotFoundError: "there is no such folder, and no such model on the "
        "Hugging Face Hub. If it is private, log in with `hf auth login`.",
        errors.HFValidationError: "there is no such folder, and a Hub name is like owner/model.",
        errors.LocalEntryNotFoundError: "it is not on this machine, and the Hugging Face Hub is "
        "out of reach or does not serve it. Connect, or give a folder that holds it.",
    }
    try:
        with _no_progress_bar() if quiet else nullcontext():
            yield
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None:
            causes.append(cause)
        known = (text for kind, text in advice.items() if any(isinstance(c, kind) for c in causes))
        reason = next(known, " ".join(str(error).split()))
        raise ModelUnavailableError(f"model={name!r} cannot be loaded: {reason}") from error
