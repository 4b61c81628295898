"""Bringing finished runs from another store into this one. No file is ever overwritten."""

import os
import shutil
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lihr_utils.files import write_atomically
from lihr_utils.runs.formats import (
    HISTORY,
    RECORD,
    STATE,
    DamagedError,
    Record,
    UnreadableError,
    checkpoint_name,
    is_sound_measurement,
)
from lihr_utils.runs.store import (
    LOCK,
    Store,
    budget_of,
    replicate_name,
    run_folders,
    set_aside,
    sound_record,
)

NEW, REPLICATE, KNOWN = "new", "replicates", "there already"
UNFINISHED = "unfinished"
LEFT_OUT = DAMAGED, UNREADABLE, BUSY = "damaged", "unreadable", "being trained here"


@contextmanager
def folders_in(sources: list[Path]) -> Iterator[list[Path]]:
    """Find the runs of stores, of profiles' folders of results, and of archives of either."""
    with tempfile.TemporaryDirectory() as scratch:
        yield [f for i, s in enumerate(sources) for f in _runs_in(s, Path(scratch, str(i), s.name))]


def _runs_in(source: Path, scratch: Path) -> list[Path]:
    if not source.exists():
        raise ValueError(f"source={str(source)!r}: there is no such folder or archive.")
    top = source if source.is_dir() else scratch
    if top == scratch:
        try:
            with zipfile.ZipFile(source) as archive:
                archive.extractall(scratch)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"source={str(source)!r}: it is no whole .zip ({error}).") from None
    stores = top, top / "local" / "runs", top / "runs"
    found = [folder for store in stores for folder in run_folders(store)]
    if not found:
        raise ValueError(
            f"source={str(source)!r}: it holds no run. Name a store, or results/<profile>."
        )
    return found


def merge(folders: list[Path], store: Store) -> Iterator[tuple[Path, str]]:
    """Yield what became of each run. Trouble with one does not keep the others out."""
    # Measurements without a record go last: a folder that is there before its run is set aside.
    for folder in sorted(folders, key=lambda folder: not os.access(folder / RECORD, os.F_OK)):
        try:
            if (folder / RECORD).exists():
                yield folder, _merge_locked(sound_record(folder), store)
                continue
            # A store keeps here what it measures of a run in the layer under it.
            target = store.root / folder.parent.name / folder.name
            _copy_missing(_measurements(folder), folder, target)
            if (folder / STATE).exists():
                yield folder, UNFINISHED
        except DamagedError as error:
            yield folder, f"{DAMAGED}: {error}"
        except (UnreadableError, OSError) as error:
            if isinstance(error, OSError) and not str(error.filename).startswith(str(folder)):
                raise  # it is our own disk that refuses
            yield folder, f"{UNREADABLE}: {str(error).rstrip('.')}"


def _merge_locked(record: Record, store: Store) -> str:
    trajectory = store.root / record.folder.parent.name
    trajectory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(trajectory / LOCK, timeout=0):
            return _merge_one(record, store, trajectory)
    except Timeout:
        return BUSY


def _merge_one(record: Record, store: Store, trajectory: Path) -> str:
    """The first record of an id stays the one that tables use."""
    budget = str(budget_of(record.folder))
    present = store.versions(trajectory.name, budget)
    for known in present:
        if known.fields == record.fields:
            target = trajectory / known.folder.name
            # If it is known from a lower layer, this folder may be another training's.
            is_anothers = target != known.folder and any(
                (target / name).exists() for name in (RECORD, STATE)
            )
            files = (_measurements if is_anothers else _extras)(record.folder)
            _copy_missing(files, record.folder, target)
            return KNOWN
    is_first = not any(known.folder.name == budget for known in present)
    target = trajectory / (budget if is_first else replicate_name(budget, record))
    # Whole or not at all, since a folder with a record counts as a finished run.
    partial = trajectory / f".{uuid.uuid4().hex}.partial"
    try:
        files = [record.folder / HISTORY, record.folder / RECORD, *_extras(record.folder)]
        _copy_missing(files, record.folder, partial)
        if target.exists():  # another trajectory's checkpoints must not pass for this one's
            set_aside(target, "damaged" if (target / RECORD).exists() else "replaced")
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return NEW if is_first else REPLICATE


def _extras(folder: Path) -> list[Path]:
    """Checkpoints are checked when they are read."""
    return [*folder.glob(checkpoint_name("*")), *folder.glob(STATE), *_measurements(folder)]


def _measurements(folder: Path) -> list[Path]:
    return [path for path in folder.glob("measurements/*.json") if is_sound_measurement(path)]


def _copy_missing(files: list[Path], source: Path, target: Path) -> None:
    for path in files:
        if not (copy := target / path.relative_to(source)).exists():
            write_atomically(copy, path.read_bytes())
