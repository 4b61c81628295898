"""What every notebook starts with: a profile, its store, and a place for figures and tables."""

import copy
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pandas as pd

from lihr_utils.backends import BackendLike, open_backend
from lihr_utils.checks import known_name
from lihr_utils.files import write_atomically
from lihr_utils.models.catalogue import is_pretrained
from lihr_utils.profiles import load_profile
from lihr_utils.runs.building import architecture
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.measures import Measure
from lihr_utils.runs.progress import OnEval, duration
from lihr_utils.runs.run import Run
from lihr_utils.runs.store import COMMITTED, open_store
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.runs.sweep import Plan
from lihr_utils.screen import Screen, in_notebook, open_screen, relay_warnings
from lihr_utils.study import markup, style
from lihr_utils.study.arms import METHOD_LABELS, Arm
from lihr_utils.study.demand import join_planning
from lihr_utils.study.folders import NOTEBOOK_NUMBER, result_folders
from lihr_utils.study.frames import Runs, curves, labelled_frame, to_frame
from lihr_utils.study.gathering import GO_AHEAD, Gathering, Steps, make_missing
from lihr_utils.study.origins import Origin, by_profile
from lihr_utils.tasks.catalogue import TASKS
from lihr_utils.tasks.task import Task

UNASKED_SECONDS = 20 * 60


class Study:
    """Experiments at the sizes of a profile, and a place for their figures and tables.

    The arguments are those of a notebook's `parameters` cell. `train` is True, False, or "auto",
    which trains only what takes under 20 minutes; you may set `study.train` later. Making a study
    sets matplotlib's theme. `palette` maps every method, and every arm seen so far, to its colour.
    """

    def __init__(
        self,
        profile: str | Path = "quick",
        overrides: Mapping[str, Any] | None = None,
        train: bool | str = "auto",
        device: str = "auto",
        workers: int | None = None,
        results: str | Path | None = None,
        fresh_since: float = 0.0,
        backend: BackendLike = "local",
    ) -> None:
        if train not in (True, False, "auto"):
            raise ValueError(f"train={train!r}: must be True, False or 'auto'.")
        relay_warnings()
        style.set_theme()
        self.profile, self.overrides = load_profile(profile, overrides), dict(overrides or {})
        self.train, self.backend = train, open_backend(backend, device, workers)
        self.folders = result_folders(self.profile.name, results)
        self.store = self.folders.store(fresh_since)
        self.palette = style.COLOURS | {METHOD_LABELS[m]: c for m, c in style.COLOURS.items()}
        self._runs: dict[str, Run] = {}
        self._lists: dict[str, pd.DataFrame] = {}
        self._demand, self._only_looks = join_planning(), False

    def __repr__(self) -> str:
        text = f"Profile {self._described(self._name)}."
        if self._name not in COMMITTED or self.store.fresh_since:
            text += " The text describes the committed results, which may differ from these."
        return text

    @property
    def _name(self) -> str:
        return self.profile.name + " with changes" * bool(self.overrides)

    def _described(self, name: str) -> str:
        if name != self._name:
            return name
        changes = ", ".join(f"{setting}={value}" for setting, value in self.overrides.items())
        warning = "; a smoke test, whose numbers mean nothing" * self.profile.meaningless
        return self.profile.name + (f" with {changes}" if changes else "") + warning

    def published(self, profile: str) -> Self:
        """Return a study of the committed records of "small" or "paper", which never trains.

        If this study has that profile, unchanged, it is returned itself.
        """
        profile = known_name("profile", profile, COMMITTED)
        if profile == self._name and not self.store.fresh_since:
            return self
        other = copy.copy(self)
        other.profile, other.overrides, other.train = load_profile(profile), {}, False
        other.store = open_store(result_folders(profile).committed_runs)
        other._runs, other._only_looks = {}, True
        return other

    def runs(
        self,
        tasks: str | Task | Iterable[str | Task],
        arms: str | Arm | Iterable[str | Arm],
        seeds: Iterable[int] | None = None,
        *,
        stored_only: bool = False,
        on_eval: OnEval | None = None,
    ) -> pd.DataFrame:
        """Train what the store lacks, and return a row for each task, arm and seed.

        An arm may be a method's name, and the seeds default to the profile's. `to_frame` describes
        the columns, and `sweep` describes `on_eval`. With `stored_only`, nothing is trained.
        """
        seeds = self.profile.seeds if seeds is None else _listed(seeds)
        arms = [arm if isinstance(arm, Arm) else Arm(arm) for arm in _listed(arms)]
        labels, configs = [], []
        for task in _listed(tasks):
            task = task if isinstance(task, Task) else known_name("task", task, TASKS)
            name = task.name if isinstance(task, Task) else task
            if isinstance(task, Task):
                task.forget_transform_fingerprint()
            for arm in (arm for arm in arms if arm.only_on is None or name in arm.only_on):
                labels += [arm.label] * len(seeds)
                configs += [self.profile.config(task, arm.method, s, **arm.changes) for s in seeds]
        asks = bool(configs) and not (stored_only or self._only_looks)
        if asks:
            self._train(configs, on_eval)
        runs = [self._look_up(config) for config in configs]
        for label, run in zip(labels, runs, strict=True):
            self.palette.setdefault(label, style.run_colour(run.settings))
        frame = labelled_frame(runs, labels, self._name)
        if asks:
            self._list("runs", frame, "id")
        return frame

    def curves(self, runs: Runs) -> pd.DataFrame:
        """Return every evaluation of these runs in long form, as `lihr_utils.curves` does."""
        return curves(runs)

    def _look_up(self, config: RunConfig) -> Run:
        if (run := self._runs.get(run_id := config.run_id)) is None or not run.record:
            run = self._runs[run_id] = Run(config, self.store, self.store.find(config))
        return run

    def _train(self, configs: Sequence[RunConfig], on_eval: OnEval | None) -> None:
        wanted = {config.run_id: config for config in configs if self.profile.trains(config)}
        if self._demand:
            unstored = {i: c for i, c in wanted.items() if not self._look_up(c).record}
            for config in (c for c in unstored.values() if self.train and is_pretrained(c.model)):
                architecture(config)  # a notebook may skip a model that cannot be fetched
            self._demand.unstored |= unstored.keys()
            self._demand.runs |= wanted
            return
        plan = Plan(wanted.values(), self.store, self.backend, only_looking=not self.train)
        with _interruptible_screen() as screen:
            screen.line(plan.summary())
            if self.train == "auto" and plan.longest_seconds > UNASKED_SECONDS:
                too_long = f"That is over {duration(UNASKED_SECONDS)}, so nothing is trained."
                screen.line(f"{too_long} {GO_AHEAD}")
            elif self.train:
                plan.train(screen, on_eval)
            elif plan.remaining:
                screen.line('Training is off, so the remaining runs read "not run".')
        self._runs |= dict(zip(wanted, plan.runs(), strict=True))
        if failed := [run for run in plan.runs() if run.error]:
            raise RuntimeError(f"{len(failed)} run(s) failed; the others are stored. {failed[0]}")

    def measure(
        self,
        measure: str | Measure,
        runs: Runs,
        at: Steps = None,
        every: int | None = None,
        variants: Sequence[Mapping[str, Any]] | None = None,
        columns: Sequence[str] = (),
        stored_only: bool = False,
        **settings: Any,
    ) -> pd.DataFrame:
        """Measure the runs' models, store the values, and return a row a run, step and variant.

        `measure` is a built-in one's name, or a function `measure(subject, **settings)` that
        returns a dict; name its keys in `columns` to have them even where nothing is measured.
        It is made at each run's last step; or `at` a step, a list of steps or those in a column
        of `runs`; or at `every` multiple of a step and the last. Each of `variants` adds to the
        settings. A row's `status` is "measured", "not run", "diverged" or "never reached".
        """
        each = [settings | dict(variant) for variant in ([{}] if variants is None else variants)]
        gathering = Gathering(measure, to_frame(runs), at, every, each, columns)
        asks = not (stored_only or self._only_looks)
        if asks:
            self._make(gathering.wanted)
        frame = gathering.frame(self.store)
        if asks:
            self._list("measurements", frame[gathering.own_columns(frame)], "file")
        return frame

    def _make(self, wanted: Sequence[Measurement]) -> None:
        if self._demand:
            self._demand.measurements |= {each.path: each for each in wanted if each.path}
            return
        longest = {False: 0, "auto": UNASKED_SECONDS, True: math.inf}[self.train]
        with _interruptible_screen() as screen:
            make_missing(wanted, self.store, self.backend, screen, longest)

    def _list(self, kind: str, frame: pd.DataFrame, key: str) -> None:
        """Under the `lihr` command, keep a file of all that the notebook has asked for."""
        if self._demand or (number := os.environ.get(NOTEBOOK_NUMBER)) is None:
            return
        rows = pd.concat([self._lists.get(kind), frame.dropna(subset=key).astype(object)])
        self._lists[kind] = rows = rows.drop_duplicates(key, keep="last")
        filled = rows.dropna(axis="columns", how="all") if len(rows) else rows
        write_atomically(self.folders.tables / f"{kind}_{number}.csv", markup.to_csv(filled))

    def table(
        self,
        name: str,
        numbers: pd.DataFrame,
        caption: str,
        origin: Origin,
        shown: pd.DataFrame | None = None,
        formats: Mapping[str, str] | None = None,
    ) -> None:
        """Save `numbers` as CSV, and show them, or the narrower `shown`, as Markdown and LaTeX.

        `origin` is the frame or frames that they come from, or a text. `formats` maps columns to
        patterns such as "{:.0%}"; other numbers get three digits.
        """
        if self._demand:
            return
        source = self._source(origin)
        caption, numbers = f"{caption} Profile {source}.", markup.flat(numbers)
        text = markup.as_text(numbers if shown is None else markup.flat(shown), formats or {})
        markdown = markup.to_markdown(text, caption)
        # Without the mark, Excel reads ± and α in a legacy encoding.
        csv = "\ufeff" + markup.to_csv(numbers.assign(source=source))
        files = {"csv": csv, "md": markdown, "tex": markup.to_latex(text, caption)}
        _save(self.folders.tables, name, files)
        plain = f"{caption}\n{text.to_string(index=False)}\n"
        self._show({"text/markdown": markdown}, plain, {"lihr": {"table": name}})

    def figure(self, name: str, figure: Any, origin: Origin, alt: str | None = None) -> None:
        """Stamp a Figure, Axes or seaborn grid with its origin, save it as PNG and PDF, show it.

        `origin` is as for `table`. `alt` says what it shows, to a reader who cannot see it.
        """
        figure = style.taken_from_pyplot(figure)
        if self._demand:
            return
        meaningless = self.profile.meaningless and self._name in by_profile(origin, self._name)
        source = f"Profile {self._source(origin)}."
        files = style.render(figure, source, meaningless)
        _save(self.folders.figures, name, files)
        notes = {"lihr": {"figure": name}, "image/png": {"alt": alt or style.titles(figure)}}
        self._show({"image/png": files["png"]}, f"Figure: {name}.png. {source}", notes)

    def _source(self, origin: Origin) -> str:
        parts = by_profile(origin, self._name)
        return ". Profile ".join(f"{self._described(name)}; {own}" for name, own in parts.items())

    @staticmethod
    def _show(rich: dict[str, Any], plain: str, metadata: dict[str, Any]) -> None:
        if in_notebook():
            from IPython.display import display

            display(rich | {"text/plain": plain}, raw=True, metadata=metadata)
        else:
            print(plain)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _save(folder: Path, name: str, files: Mapping[str, str | bytes]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .+-]*", name):
        raise ValueError(f"name={name!r}: must be a plain file name, such as 'table_4'.")
    for kind, content in files.items():
        write_atomically(folder / f"{name}.{kind}", content)


class _Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback."""
        return [str(self)]


@contextmanager
def _interruptible_screen() -> Iterator[Screen]:
    try:
        with open_screen() as screen:
            yield screen
    except KeyboardInterrupt:
        raise _Interrupted("Interrupted. The work is kept: run this again to resume.") from None
