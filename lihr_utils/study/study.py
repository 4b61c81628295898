"""What every notebook starts with: a profile, its store, and a place for figures and tables."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure

from lihr_utils.backends import BackendLike, open_backend
from lihr_utils.files import write_atomically
from lihr_utils.profiles import COMMITTED, load_profile
from lihr_utils.report import tables
from lihr_utils.report.summaries import NOT_RUN
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.progress import duration
from lihr_utils.runs.run import Run
from lihr_utils.runs.screen import in_notebook, open_screen, relay_warnings
from lihr_utils.runs.store import open_store
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.runs.sweep import Plan
from lihr_utils.study import markup, style
from lihr_utils.study.folders import result_folders
from lihr_utils.study.gathering import Measured, make_missing
from lihr_utils.study.grid import Arm, Grid
from lihr_utils.tasks.task import Task

UNASKED_SECONDS = 20 * 60
RUN_LIST_PREFIX, MEASUREMENT_LIST_PREFIX = "runs_", "measurements_"
REMAINING = "remaining"
"""The table of what is not run at `paper`, and what it would cost."""

Origin = Grid | Measured | str


class Study:
    """The arguments are those of a notebook's `parameters` cell.

    `train` is True, False, or "auto", which trains only if that takes under 20 minutes.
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
        # transformers' import asks for widgets, which our progress bars do without.
        warnings.filterwarnings("ignore", "IProgress not found")
        self.profile, self.overrides = load_profile(profile, overrides), dict(overrides or {})
        self.train, self.backend = train, open_backend(backend, device, workers)
        self.folders = result_folders(self.profile.name, results)
        self.store = self.folders.store(fresh_since)
        self._runs: dict[str, Run] = {}

    def published(self, profile: str) -> Self:
        """Look at another profile's committed records. What is drawn from them is saved here."""
        if profile == self.profile.name:
            return self
        other = copy.copy(self)
        other.profile, other.overrides, other.train = load_profile(profile), {}, False
        other.store, other._runs = open_store(result_folders(profile).committed_runs), {}
        return other

    def grid(
        self, tasks: Sequence[str | Task], arms: Sequence[Arm], seeds: Sequence[int] | None = None
    ) -> Grid:
        return Grid(self.profile, tasks, arms, seeds or self.profile.seeds, self._look_up)

    def _look_up(self, config: RunConfig) -> Run:
        if (run := self._runs.get(config.run_id)) is None or not run.record:
            run = self._runs[config.run_id] = Run(config, self.store, self.store.find(config))
        return run

    def run(self, name: str, *grids: Grid) -> None:
        """Train what the store lacks of the profile's methods, and list every run in a CSV file."""
        configs = [config for grid in grids for config in grid.all_configs()]
        wanted = list(filter(self.profile.trains, configs))
        plan = Plan(wanted, self.store, self.backend, only_looking=not self.train)
        with open_screen() as screen:
            screen.line(plan.summary())
            if self.train == "auto" and plan.longest_seconds > UNASKED_SECONDS:
                screen.line(
                    f"That is over {duration(UNASKED_SECONDS)}, so nothing is trained. "
                    "Set train = True in the parameters cell to go ahead."
                )
            elif self.train:
                plan.train(screen)
            elif plan.remaining:
                screen.line('Training is off, so the remaining runs read "not run".')
        if failed := [run for run in plan.runs() if run.error]:
            raise RuntimeError(f"{len(failed)} run(s) failed; the others are stored. {failed[0]}")
        self.list_runs(name, [self._look_up(config) for config in configs])

    def measure(self, name: str, wanted: Sequence[Measurement]) -> Measured:
        """Make the measurements that the store lacks, and list all of them in a CSV file."""
        longest = {False: 0, "auto": UNASKED_SECONDS, True: math.inf}[self.train]
        with open_screen() as screen:
            make_missing(wanted, self.store, self.backend, screen, longest)
        measured = Measured(wanted, self.store)
        self.list_measurements(name, measured.frame)
        return measured

    def list_runs(self, name: str, runs: Sequence[Run]) -> None:
        self._list(RUN_LIST_PREFIX + name, tables.runs_table(runs))

    def list_measurements(self, name: str, frame: pd.DataFrame) -> None:
        self._list(MEASUREMENT_LIST_PREFIX + name, frame)

    def _list(self, name: str, frame: pd.DataFrame) -> None:
        listed = frame.assign(profile=self._source(None))
        write_atomically(self.folders.tables / f"{name}.csv", markup.to_csv(listed))

    def _source(self, origin: Origin | None) -> str:
        changes = ", ".join(f"{name}={value}" for name, value in self.overrides.items())
        parts = [self.profile.name + (f" with {changes}" if changes else "")]
        if self.profile.meaningless:
            parts.append("a smoke test, whose numbers mean nothing")
        if origin:
            parts.append(origin if isinstance(origin, str) else origin.provenance())
        if self.profile.name in COMMITTED and not self.overrides and NOT_RUN in parts[-1]:
            cost = f", at the cost in results/paper/tables/{REMAINING}.md"
            command = f"./run_all.sh --profile {self.profile.name}"
            parts.append(f"{command} fills them{cost * (self.profile.name == 'paper')}")
        return "; ".join(parts)

    def table(self, name: str, frame: pd.DataFrame, caption: str, origin: Origin) -> None:
        """Show a table and save it as CSV, Markdown and LaTeX, naming where it comes from."""
        source = self._source(origin)
        caption = f"{caption} Profile {source}."
        markdown = markup.to_markdown(frame, caption)
        files = {
            # Without the mark, Excel reads ± and α in a legacy encoding.
            "csv": "\ufeff" + markup.to_csv(frame.assign(Profile=source)),
            "md": markdown,
            "tex": markup.to_latex(frame, caption),
        }
        for kind, content in files.items():
            write_atomically(self.folders.tables / f"{name}.{kind}", content)
        _show({"text/markdown": markdown}, f"{caption}\n{frame.to_string(index=False)}\n")

    def figure(self, name: str, figure: Figure, origin: Origin) -> None:
        """Show a figure and save it as PNG and PDF, naming where it comes from."""
        files = style.render(figure, f"Profile {self._source(origin)}.", self.profile.meaningless)
        for kind, content in files.items():
            write_atomically(self.folders.figures / f"{name}.{kind}", content)
        _show({"image/png": files["png"]}, f"Figure: {name}.png")

    def say(self, *sentences: str) -> None:
        """Show computed findings as prose, so that they stay true under every profile."""
        markdown = "\n".join(f"- {markup.markdown_text(sentence)}" for sentence in sentences)
        _show({"text/markdown": markdown}, "\n".join(sentences))


def _show(rich: dict[str, Any], plain: str) -> None:
    if in_notebook():
        from IPython.display import display

        display(rich | {"text/plain": plain}, raw=True)
    else:
        print(plain)
