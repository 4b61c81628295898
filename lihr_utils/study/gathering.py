"""Making the measurements that a store lacks, and gathering them into a frame."""

import inspect
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import pandas as pd

from lihr_utils.backends import Backend
from lihr_utils.checks import known_name, unknown_name, whole_number
from lihr_utils.runs.curve import METRICS
from lihr_utils.runs.measures import BUILT_IN, Measure
from lihr_utils.runs.notes import failures
from lihr_utils.runs.progress import duration
from lihr_utils.runs.run import Run
from lihr_utils.runs.sizing import memory_needed
from lihr_utils.runs.store import Store
from lihr_utils.runs.stored_values import Measurement, MeasuringJob
from lihr_utils.screen import Screen
from lihr_utils.study.frames import NAMES, NOT_RUN

Steps = str | int | Iterable[int] | None
"""The name of a column that holds a step for each run, or steps for all of them."""

GO_AHEAD = "To go ahead, run `study.train = True`, and then this cell again."
_MEMORY_IN_TRAINING_STEPS = 8
_SETTLING_JOBS = 3
"""Jobs for each worker, after which their pace says more than the time that starting took."""


def make_missing(
    wanted: Sequence[Measurement],
    store: Store,
    backend: Backend,
    screen: Screen,
    longest_seconds: float,
) -> None:
    """Measure until all is stored, or until the pace shows that it would take too long."""
    # Late steps first: retraining to one of them leaves the earlier checkpoints behind.
    distinct = {each.path: each for each in sorted(wanted, key=lambda m: -m.step) if each.path}
    jobs = [MeasuringJob(store, m) for m in distinct.values() if m.find(store) is None]
    screen.line(f"Measurements: {len(distinct) - len(jobs)} stored, {len(jobs)} remaining.")
    if not jobs or longest_seconds == 0:
        return
    configs = [job.measurement.run.config for job in jobs]
    largest = _MEMORY_IN_TRAINING_STEPS * max(memory_needed(c) for c in configs if c)
    count, start, errors = backend.workers(len(jobs), largest), time.monotonic(), []
    failures(store).clear(job.ids[0] for job in jobs)
    with closing(backend.run(jobs, largest, lambda *_: None, screen)) as endings:
        for done, (job, error) in enumerate(endings, start=1):
            if error:
                failures(store).write(job.ids, error)
                errors.append(f"{job.ids[0]}: {error}")
            left = (time.monotonic() - start) / done * (len(jobs) - done)
            screen.status(done / len(jobs), f"about {duration(left)} left | {done}/{len(jobs)}")
            if backend.device and done >= _SETTLING_JOBS * count and left > longest_seconds:
                screen.line(f"The rest would take {duration(left)}. {GO_AHEAD}")
                break
        else:
            screen.line(f"Measured in {duration(time.monotonic() - start)}.")
    if errors:
        raise RuntimeError(
            f"{len(errors)} measurement(s) failed; the others are stored. {errors[0]}"
        )


class Gathering:
    """One measure of some runs, at some of their steps, under each of several settings."""

    def __init__(
        self,
        measure: str | Measure,
        runs: pd.DataFrame,
        at: Steps,
        every: int | None,
        variants: Sequence[Mapping[str, Any]],
        columns: Sequence[str],
    ) -> None:
        function = _checked(measure, variants)
        if at is not None and every is not None:
            raise ValueError(f"at={at!r}, every={every!r}: give one of them.")
        if isinstance(at, str) and at not in runs:
            raise unknown_name("column", at, runs.columns)
        self.runs, self.variants = runs, variants
        self.columns = ["step", "variant", *METRICS, "replicate", "hardware", "file"]
        self.columns += [name for variant in variants for name in variant]
        self.values = [*columns, *BUILT_IN.get(function, [])]
        self.rows = [
            (row, index, None if step is None else Measurement(function, row["run"], step, **own))
            for row in runs.to_dict("records")
            for step in _steps(row, at, every)
            for index, own in enumerate(variants)
        ]
        self.wanted = [each for *_, each in self.rows if each]

    def frame(self, store: Store) -> pd.DataFrame:
        rows = []
        for of_run, index, each in self.rows:
            row = of_run | dict.fromkeys([*self.columns, *self.values], math.nan)
            row |= {"variant": index, "replicate": False, **self.variants[index]}
            rows.append(row | _found(of_run["run"], each, store))
        names = [*self.runs.columns, *self.columns, *self.values, *(n for row in rows for n in row)]
        return pd.DataFrame(rows, columns=list(dict.fromkeys(names)))

    def own_columns(self, frame: pd.DataFrame) -> list[str]:
        """List the columns that do more than repeat a run's settings and outcome."""
        own = {*NAMES, *self.columns, *self.values}
        return [name for name in frame if name in own or name not in self.runs]


def _checked(measure: str | Measure, variants: Sequence[Mapping[str, Any]]) -> Measure:
    built_in = {function.__name__: function for function in BUILT_IN}
    if not callable(measure):
        measure = built_in[known_name("measure", measure, built_in)]
    for settings in variants:
        try:
            inspect.signature(measure).bind("subject", **settings)
        except TypeError as error:
            raise ValueError(f"The settings do not fit {measure.__name__}: {error}.") from None
    return measure


def _steps(row: Mapping[str, Any], at: Steps, every: int | None) -> Sequence[int | None]:
    """None stands for a step that the run does not have."""
    if not row["run"].record:
        return [None]
    last = row["run"].record["outcome"]["steps"]
    if at is None:
        earlier = [] if every is None else range(0, last, whole_number("every", every, 1))
        return [*earlier, last]
    if isinstance(at, str):
        return [int(row[at]) if 0 <= row[at] <= last else None]
    steps = [whole_number("at", step, 0) for step in (at if isinstance(at, Iterable) else [at])]
    return [step for step in steps if step <= last] or [None]


def _found(run: Run, measurement: Measurement | None, store: Store) -> dict[str, Any]:
    if not run.record or run.status == "diverged":
        return {"status": "diverged" if run.record else NOT_RUN}
    if measurement is None or measurement.path is None:
        return {"status": "never reached"}
    row: dict[str, Any] = {"step": measurement.step, "status": NOT_RUN}
    for scores in (scores for scores in run._curve if scores["step"] == measurement.step):
        row |= {name: scores[name] for name in METRICS}
    if found := measurement.find(store):
        row |= {"status": "measured", "file": measurement.path.as_posix()}
        row |= {"replicate": found["replicate"], "hardware": found["machine"]["hardware"]}
        # A replicate has losses and accuracies of its own, which are not the record's.
        row |= found.get("metrics", {}) | found["values"]
    return row
