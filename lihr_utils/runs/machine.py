"""The machine that a run trains on: its device, its threads, and how a record describes it."""

import json
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from lihr_utils.noise import plain_autograd
from lihr_utils.precision import full_precision

DISTRIBUTION = "lihr-utils"


def checkout() -> Path | None:
    """Return the project's folder if this code runs from one, and None from an installed wheel."""
    root = Path(__file__).resolve().parents[2]
    return root if is_checkout(root) else None


def is_checkout(folder: Path) -> bool:
    return (folder / "run_all.sh").is_file() and (folder / "notebooks").is_dir()


def device_name(name: str | torch.device) -> str:
    """Check the form alone, for a device that may be on another machine."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text := str(name).strip().lower()):
        raise ValueError(f"device={name!r}: must be auto, cpu, cuda or cuda:N.")
    return text


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    if (text := device_name(name)) == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    if text == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(
            f"device={name!r}: CUDA is not available to PyTorch {torch.__version__} here. "
            "Use device 'cpu', or install a CUDA build on a machine with a GPU."
        )
    index = int(text.partition(":")[2]) if ":" in text else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise ValueError(f"device={name!r}: this machine has {torch.cuda.device_count()} GPU(s).")
    return torch.device("cuda", index)


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


@contextmanager
def training_numerics(
    threads: int, device: torch.device | None = None, repeatable: bool = True
) -> Iterator[None]:
    """Shield a run from the caller's global settings, which are no part of its id.

    To be `repeatable` bit for bit, a GPU must not add gradients up in whichever order they come.
    """
    callers_threads, callers_dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        on_gpu = device is not None and device.type == "cuda"
        gpu_numerics = _gpu_numerics(device, repeatable) if on_gpu else nullcontext()
        with plain_autograd(), full_precision(), gpu_numerics:
            yield
    finally:
        torch.set_num_threads(callers_threads)
        torch.set_default_dtype(callers_dtype)


@contextmanager
def _gpu_numerics(device: torch.device | None, repeatable: bool) -> Iterator[None]:
    callers_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if repeatable else "default")
    try:
        with torch.cuda.device(device):  # some calls go to the current GPU, wherever tensors are
            yield
    finally:
        torch.set_deterministic_debug_mode(callers_mode)


def describe_machine(device: torch.device, language_model: bool = False) -> dict[str, Any]:
    libraries = ("transformers", "peft", "networkx") if language_model else ()
    return {
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        **{name: metadata.version(name) for name in libraries},
        **_project_version(),
    }


@cache
def _cpu_name() -> str:
    with suppress(OSError):
        if name := name_in_cpuinfo(Path("/proc/cpuinfo").read_text()):
            return name
    return platform.processor() or platform.machine()


def name_in_cpuinfo(text: str) -> str | None:
    fields = dict(re.findall(r"^(.+?)\s*: (.*\S)", text.partition("\n\n")[0], re.MULTILINE))
    name = fields.get("model name")
    # A virtual machine may give one name to generations that round and run differently.
    if name and "hypervisor" in fields.get("flags", "").split():
        return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return name


@cache
def _project_version() -> dict[str, str | None]:
    version = commit = None
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution(DISTRIBUTION)
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        version, commit = distribution.version, origin.get("vcs_info", {}).get("commit_id")
    if (root := checkout()) and (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            changed = _git(root, "status", "--porcelain", "--", "lihr_utils")
            commit = _git(root, "rev-parse", "HEAD") + ("+changes" if changed else "")
    return {"lihr_utils": version, "commit": commit}


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    return done.stdout.strip()
