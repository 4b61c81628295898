"""A folder of runs: `<trajectory id>/<budget>/record.json`, with its curve and checkpoints."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock
from torch import Tensor

from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.curve import own_stop
from lihr_utils.runs.formats import (
    RECORD,
    DamagedError,
    Record,
    UnreadableError,
    read_record,
    read_tensors,
)
from lihr_utils.runs.machine import is_checkout

COMMITTED = ["small", "paper"]
"""The profiles whose records and tables are kept in git."""
LOCK = ".lock"
_RUN_FOLDER = re.compile(r"([0-9]+)(\.replicate-[0-9a-f]+)?")


@dataclass(frozen=True)
class Store:
    """New runs go to `root`, which is laid over the read-only folder `committed`.

    Whatever was written before `fresh_since`, a POSIX time, is passed over.
    """

    root: Path
    committed: Path | None = None
    fresh_since: float = 0.0
    _warned: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @property
    def layers(self) -> list[Path]:
        return [self.root] if self.committed is None else [self.root, self.committed]

    @property
    def retrained(self) -> Path:
        """Where retrained weights go: beside their records, unless git tracks those."""
        root = self.root.resolve()
        in_git = root.name == "runs" and is_tracked(root.parent)
        return root.parent / "local" / "retrained" if in_git else self.root

    def folder(self, config: RunConfig) -> Path:
        return self.root / config.trajectory_id / str(config.max_steps)

    def lock_file(self, config: RunConfig) -> Path:
        return self.root / config.trajectory_id / LOCK

    def lock(self, config: RunConfig) -> BaseFileLock:
        """Return the lock of a run and its other budgets. It ends with the process holding it."""
        path = self.lock_file(config)
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)

    def find(self, config: RunConfig) -> Record | None:
        """Return the config's record, or one with another budget that ended the same way."""
        folders = [f for layer in self.layers for f in budgets(layer / config.trajectory_id)]
        for folder in sorted(folders, key=lambda f: int(f.name) != config.max_steps):
            record = self._read_or_warn(folder)
            if record is None or record.fields["finished"] < self.fresh_since:
                continue
            steps = record.curve[-1]["step"]
            ended_alike = (
                own_stop(record.curve, record.fields["config"]) == steps <= config.max_steps
                and steps % config.eval_every == 0
            )
            if int(folder.name) == config.max_steps or ended_alike:
                return record
        return None

    def records(self) -> Iterator[Record]:
        """Yield every sound record; one in `root` hides its twin in `committed`."""
        seen = set()
        for folder in (folder for layer in self.layers for folder in run_folders(layer)):
            try:
                record = self._read_or_warn(folder) if folder.name.isdecimal() else None
            except (UnreadableError, OSError) as error:
                self.warn_once(f"The run in {folder} is left out. {error}")
                continue
            if record is not None and record.fields["id"] not in seen:
                seen.add(record.fields["id"])
                yield record

    def versions(self, trajectory: str, budget: str) -> list[Record]:
        """List every sound record of one id, in all layers, with its replicates."""
        folders = (f for layer in self.layers for f in sorted(layer.glob(f"{trajectory}/*")))
        own = (folder for folder in folders if budget_of(folder) == budget)
        return list(filter(None, map(self._read_or_warn, own)))

    def warn_once(self, message: str) -> None:
        """A notebook looks a run up many times, and its workers get a copy of this store."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    def _read_or_warn(self, folder: Path) -> Record | None:
        try:
            return sound_record(folder) if (folder / RECORD).exists() else None
        except DamagedError as error:
            # Only the holder of the run's lock may move the folder.
            self.warn_once(
                f"The run in {folder} is damaged ({error}) and is not used. "
                "Training it again sets it aside."
            )
            return None


StoreLike = Store | str | os.PathLike[str] | None


def open_store(store: StoreLike) -> Store:
    """Open a folder as a store. None gives a temporary one, which lasts while it is in use."""
    if isinstance(store, Store):
        return store
    if store is None:
        temporary = Store(Path(tempfile.mkdtemp(prefix="lihr-runs-")))
        weakref.finalize(temporary, shutil.rmtree, temporary.root, ignore_errors=True)
        return temporary
    if not isinstance(store, str | os.PathLike) or not os.fspath(store).strip():
        raise ValueError(f"store={store!r}: must be the path of a folder, or None.")
    root = Path(store).expanduser().absolute()
    if root.exists() and not root.is_dir():
        raise ValueError(f"store={str(store)!r}: must be a folder, and this is a file.")
    return Store(root)


def is_tracked(home: Path) -> bool:
    """Say whether this is `results/<profile>` of any checkout, and git keeps its runs."""
    results = home.parent
    return home.name in COMMITTED and results.name == "results" and is_checkout(results.parent)


def run_folders(root: Path) -> Iterator[Path]:
    """Yield the folders of a store's runs and of their replicates."""
    for trajectory in sorted(root.glob("*-*/")):
        if not os.access(trajectory, os.R_OK | os.X_OK):  # glob would pass over it in silence
            warnings.warn(f"{trajectory} cannot be read, so it is left out.", stacklevel=2)
        yield from filter(budget_of, sorted(trajectory.glob("*/")))


def budgets(trajectory: Path) -> list[Path]:
    """List a trajectory's run folders, less those set aside."""
    return sorted(folder for folder in trajectory.glob("*") if folder.name.isdecimal())


def budget_of(folder: Path) -> str | None:
    """Read the name of a run's folder or a replicate's; None for any other."""
    return match[1] if (match := _RUN_FOLDER.fullmatch(folder.name)) else None


def replicate_name(budget: str, record: Record) -> str:
    digest = hashlib.sha256(json.dumps(record.fields, sort_keys=True).encode()).hexdigest()
    return f"{budget}.replicate-{digest[:12]}"


def set_aside(path: Path, reason: str) -> Path:
    """Rename a file or folder so that the store passes over it. Nothing is ever deleted."""
    stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S%f")
    return path.rename(path.with_name(f"{path.name}.{reason}-{stamp}"))


def sound_record(folder: Path) -> Record:
    record = read_record(folder)
    if record.fields["id"] != f"{folder.parent.name}-{budget_of(folder)}":
        raise DamagedError(f"it belongs to run {record.fields['id']}")
    return record


def sound_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Read a checkpoint if it is there; a damaged one is named and set aside."""
    try:
        return read_tensors(path) if path.exists() else None
    except DamagedError as error:
        kept = set_aside(path, "damaged").name
        warnings.warn(f"{path} is damaged ({error}). It is set aside as {kept}.", stacklevel=2)
        return None
