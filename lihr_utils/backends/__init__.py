"""Where jobs run: on this machine's CPUs or GPUs, or on a Slurm cluster."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lihr_utils.backends.local import Local, visible_gpus
from lihr_utils.backends.site import read_site
from lihr_utils.backends.slurm import Slurm
from lihr_utils.checks import known_name, unknown_name, whole_number
from lihr_utils.reading import parse_yaml
from lihr_utils.runs.machine import device_name, resolve_device

NAMES = ["local", "stack", "gpus", "slurm"]
DEFAULT_STACK = 64

Backend = Local | Slurm
BackendLike = str | os.PathLike[str] | Mapping[str, Any]


def open_backend(
    backend: BackendLike = "local", device: str | torch.device = "auto", workers: int | None = None
) -> Backend:
    """Check a back end: a name, a mapping with `name` and further settings, or a file of one."""
    settings = _settings_of(backend)
    if "name" not in settings:
        raise ValueError(f"backend={backend!r}: must have a name, one of {', '.join(NAMES)}.")
    name = known_name("backend", settings.pop("name"), NAMES)
    stack = whole_number("stack", settings.pop("stack", DEFAULT_STACK if name == "stack" else 1), 1)
    if workers is not None:
        whole_number("workers", workers, 1)
    if name == "slurm":
        return Slurm(read_site(settings), device_name(device), workers, stack)
    for unknown in settings:
        raise unknown_name(f"setting of backend {name!r}", unknown, ["name", "stack"])
    devices = visible_gpus(device) if name == "gpus" else [resolve_device(device)]
    return Local(devices, workers, stack, isolated=name == "gpus")


def _settings_of(backend: object) -> dict[str, Any]:
    if isinstance(backend, str | os.PathLike):
        path = Path(backend).expanduser()
        if isinstance(backend, str) and not path.suffix and len(path.parts) <= 1:
            return {"name": backend}
        if not path.is_file():
            raise ValueError(f"backend={str(backend)!r}: there is no such file.")
        backend = parse_yaml(path.read_bytes(), str(path))
        if not isinstance(backend, dict):
            raise ValueError(f"{path}: a back end must be lines of `name: value`.")
    if not isinstance(backend, Mapping):
        raise ValueError(f"backend={backend!r}: must be a name, a mapping or a YAML file.")
    settings = {str(key).strip().lower().replace("-", "_"): v for key, v in backend.items()}
    if len(settings) < len(backend):
        raise ValueError(f"backend={dict(backend)!r}: a setting is there in two spellings.")
    return settings
