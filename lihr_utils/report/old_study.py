"""The methods of `Study` that only the notebooks not yet converted use."""

from typing import Any

from lihr_utils.study import markup
from lihr_utils.study.frames import to_frame
from lihr_utils.study.gathering import Measured
from lihr_utils.study.grid import Grid


class OldMethods:
    def grid(self: Any, tasks: Any, arms: Any, seeds: Any = None) -> Grid:
        return Grid(self.profile, tasks, arms, seeds or self.profile.seeds, self._look_up)

    def run(self: Any, name: str, *grids: Grid) -> None:
        configs = [config for grid in grids for config in grid.all_configs()]
        self._train(configs, None)
        self.list_runs(name, [self._look_up(config) for config in configs])

    def _old_measure(self: Any, wanted: Any) -> Measured:
        self._make(wanted)
        measured = Measured(wanted, self.store)
        self.list_measurements("", measured.frame)
        return measured

    def list_runs(self: Any, name: str, runs: Any) -> None:
        self._list("runs", to_frame(runs), "id")

    def list_measurements(self: Any, name: str, frame: Any) -> None:
        self._list("measurements", frame, "file")

    def say(self: Any, *sentences: str) -> None:
        markdown = "\n".join(f"- {markup.markdown_text(sentence)}" for sentence in sentences)
        if not self._demand:
            self._show({"text/markdown": markdown}, "\n".join(sentences), {})
