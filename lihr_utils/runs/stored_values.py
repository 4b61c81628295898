"""Measurements of a stored run's checkpoints, stored so that figures need no weights."""

import hashlib
import inspect
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from lihr_utils.curvature.progress import showing
from lihr_utils.runs import measures
from lihr_utils.runs.formats import DamagedError, read_measurement, write_measurement
from lihr_utils.runs.jobs import Report
from lihr_utils.runs.machine import describe_machine, training_numerics
from lihr_utils.runs.measures import MEASURES_VERSION, Measure
from lihr_utils.runs.recording import LOCK_WAIT_SECONDS
from lihr_utils.runs.run import Run
from lihr_utils.runs.store import Store, set_aside
from lihr_utils.runs.subject import Subject


class Measurement:
    """`measure(subject, **settings)` at one step of a run; by default the last.

    A run that is missing or has diverged has no weights to measure, and so no `path`.
    """

    def __init__(
        self, measure: Measure, run: Run, step: int | None = None, **settings: Any
    ) -> None:
        self.measure, self.run, self.settings = measure, run, settings
        self.step: int = run.record.get("outcome", {}).get("steps", 0) if step is None else step
        self.path: Path | None = None
        if run.status in ("grokked", "censored"):
            # A run that is trained again has another finishing time, and its own measurements.
            identity = [MEASURES_VERSION, run.record["finished"], settings]
            if measure.__module__ != measures.__name__:
                identity.append(inspect.getsource(measure).strip())  # a cell has no version
            digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
            name = f"{measure.__name__}-{self.step}-{digest}.json"
            self.path = run._place / "measurements" / name

    def find(self, store: Store) -> dict[str, Any] | None:
        for path in (layer / self.path for layer in store.layers if self.path):
            try:
                if path.exists():
                    return read_measurement(path)
            except DamagedError as error:
                store.warn_once(f"{path} is damaged ({error}) and is not used.")
        return None


@dataclass(frozen=True)
class MeasuringJob:
    store: Store
    measurement: Measurement

    @property
    def ids(self) -> list[str]:
        return [str(self.measurement.path)]

    @property
    def lock_file(self) -> Path:
        path = self.store.root / self.ids[0]
        return path.with_name(f".{path.stem}.lock")

    def lacking(self) -> list[str]:
        return self.ids if self.measurement.find(self.store) is None else []

    def do(self, device: torch.device, report: Report) -> bool:
        path = self.store.root / self.ids[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.lock_file).acquire(LOCK_WAIT_SECONDS)
        except Timeout:
            return False
        with lock, training_numerics(1, device):
            if self.lacking():
                if path.exists():
                    set_aside(path, "damaged")
                write_measurement(path, self._measure(device))
        return True

    def _measure(self, device: torch.device) -> dict[str, Any]:
        wanted, run = self.measurement, self.measurement.run
        assert run.config is not None
        # If the weights must be retrained, one worker does it and the others wait.
        with self.store.lock(run.config):
            model, notes = run._checkpoint(wanted.step)
        start = time.perf_counter()
        subject = Subject(model.to(device), run.config, device)
        with showing("", 0, visible=False):  # the sweep has its own bar
            values = wanted.measure(subject, **wanted.settings)
        return {
            "run": run.id,
            "step": wanted.step,
            "measure": wanted.measure.__name__,
            "measures_version": MEASURES_VERSION,
            "settings": wanted.settings,
            "values": values,
            "replicate": notes.get("replicate", False),
            "metrics": notes.get("metrics", {}),
            "seconds": round(time.perf_counter() - start, 3),
            "machine": describe_machine(device),
        }
