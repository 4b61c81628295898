"""What a profile's notebooks ask of its store, found by running their cells tagged "plan"."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lihr_utils.cli.sources import tagged_cells
from lihr_utils.models.catalogue import is_pretrained
from lihr_utils.runs.building import architecture
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.study.gathering import Measured
from lihr_utils.study.grid import Grid
from lihr_utils.study.study import Study

_IMPORT = "from lihr_utils.study.study import Study"


@dataclass
class Demand:
    """It grows as runs finish: a measurement needs its run, and notebook 09's race its search."""

    runs: dict[str, RunConfig] = field(default_factory=dict)
    measurements: dict[Path, Measurement] = field(default_factory=dict)
    unstored: set[str] = field(default_factory=set)
    """The runs that were missing just then. Whoever trains one may have made it grow."""


class _Listener(Study):
    """Notes what a notebook asks for. It trains, shows and writes nothing."""

    def __init__(self, demand: Demand, *parameters: Any) -> None:
        super().__init__(*parameters)
        self.demand = demand

    def run(self, name: str, *grids: Grid) -> None:
        wanted = [c for grid in grids for c in grid.all_configs() if self.profile.trains(c)]
        unstored = [c for c in wanted if self.train and self.store.find(c) is None]
        for config in (c for c in unstored if is_pretrained(c.model)):
            architecture(config)  # a notebook may skip a model that cannot be fetched
        self.demand.unstored |= {config.run_id for config in unstored}
        self.demand.runs |= {config.run_id: config for config in wanted}

    def measure(self, name: str, wanted: Sequence[Measurement]) -> Measured:
        self.demand.measurements |= {each.path: each for each in wanted if each.path}
        return Measured(wanted, self.store)

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    table = figure = say = _ignore


def demand_of(source: Path, parameters: Mapping[str, Any]) -> Demand:
    demand = Demand()
    # As in a kernel, what a cell defines belongs to __main__, and so reaches workers by value.
    names = {"__name__": "__main__", **parameters, "Study": partial(_Listener, demand)}
    with redirect_stdout(io.StringIO()):
        for cell in tagged_cells(source, "plan"):
            exec(compile(cell.replace(_IMPORT, ""), str(source), "exec"), names)
    return demand
