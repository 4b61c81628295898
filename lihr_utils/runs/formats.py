"""The files of a stored run. Each carries a checksum, and nothing is unpickled."""

import base64
import csv
import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lihr_utils.files import write_atomically
from lihr_utils.runs.curve import COLUMNS, WHOLE_COLUMNS, Row, own_columns

FORMAT_VERSION = 1
RECORD, HISTORY, STATE = "record.json", "history.csv", "state.safetensors"


class DamagedError(Exception):
    """A stored file is not what was written."""


class UnreadableError(ValueError):
    """A stored file may be sound, but this user or this release cannot read it."""


@dataclass(frozen=True)
class Record:
    """A finished run, as read from its folder."""

    folder: Path
    fields: dict[str, Any]
    curve: list[Row]


def checkpoint_name(step: int | str) -> str:
    return f"step-{step}.safetensors"


def pack_bits(bits: Tensor) -> str:
    return base64.b64encode(np.packbits(bits.numpy()).tobytes()).decode()


def unpack_bits(text: str, count: int) -> Tensor:
    packed = np.frombuffer(base64.b64decode(text), np.uint8)
    return torch.from_numpy(np.unpackbits(packed, count=count)).bool()


def write_record(folder: Path, fields: dict[str, Any], curve: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, [*COLUMNS, *own_columns(curve)], lineterminator="\n")
    writer.writeheader()
    writer.writerows(curve)
    fields = {"format_version": FORMAT_VERSION} | fields
    fields["checksum"] = _checksum(fields, text.getvalue().encode())
    write_atomically(folder / HISTORY, text.getvalue())
    # Last, because a run counts as finished once this file is there.
    write_atomically(folder / RECORD, json.dumps(fields, indent=2) + "\n")


def read_record(folder: Path) -> Record:
    try:
        fields = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        newer = fields["format_version"] > FORMAT_VERSION
        if not newer:
            history = (folder / HISTORY).read_text(encoding="utf-8")
            if fields.pop("checksum") != _checksum(fields, history.encode()):
                raise DamagedError("its record and curve do not match their checksum")
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{type(error).__name__}: {error}") from error
    except OSError as error:
        raise UnreadableError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if newer:
        raise _too_new(folder / RECORD, fields)
    curve: list[Row] = [
        {name: int(text) if name in WHOLE_COLUMNS else float(text) for name, text in row.items()}
        for row in csv.DictReader(io.StringIO(history))
    ]
    return Record(folder, fields, curve)


def write_measurement(path: Path, fields: dict[str, Any]) -> None:
    fields = {"format_version": FORMAT_VERSION} | fields
    write_atomically(path, json.dumps(fields | {"checksum": _checksum(fields)}) + "\n")


def read_measurement(path: Path) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        newer = fields["format_version"] > FORMAT_VERSION
        if not newer and fields.pop("checksum") != _checksum(fields):
            raise DamagedError("it does not match its checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{type(error).__name__}: {error}") from error
    if newer:
        raise _too_new(path, fields)
    return fields


def is_sound_measurement(path: Path) -> bool:
    try:
        return bool(read_measurement(path))
    except (FileNotFoundError, DamagedError):
        return False


def _too_new(path: Path, fields: dict[str, Any]) -> UnreadableError:
    return UnreadableError(
        f"{path} has format version {fields['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade lihr-utils."
    )


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    notes = {"format_version": FORMAT_VERSION} | notes
    metadata = {"notes": json.dumps(notes), "checksum": _tensor_checksum(on_host, notes)}
    write_atomically(path, safetensors.torch.save(on_host, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata()
            tensors = {name: file.get_tensor(name) for name in names}
        notes = json.loads(metadata["notes"])
        if metadata["checksum"] != _tensor_checksum(tensors, notes):
            raise DamagedError("it does not match its checksum")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{type(error).__name__}: {error}") from error
    return tensors, notes


def _tensor_checksum(tensors: dict[str, Tensor], notes: dict[str, Any]) -> str:
    return _checksum(notes, *(tensors[name].numpy().tobytes() for name in sorted(tensors)))


def _checksum(fields: dict[str, Any], *contents: bytes) -> str:
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for content in contents:
        digest.update(content)
    return digest.hexdigest()
