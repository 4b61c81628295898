"""`lihr train`: a profile's runs and measurements, with no Jupyter and nothing drawn."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lihr_utils.cli.planning import demand_of
from lihr_utils.runs.sweep import Plan
from lihr_utils.screen import open_screen
from lihr_utils.study.gathering import make_missing
from lihr_utils.study.study import Study


def train_profile(sources: Sequence[Path], parameters: Mapping[str, Any]) -> list[str]:
    """Train all notebooks' runs from one queue, then those that they lead to. Return the errors."""
    study, errors = Study(**parameters), []
    seen: set[str] = set()
    demands = {source: demand_of(source, parameters) for source in sources}
    with open_screen() as screen:
        while new := {i: c for d in demands.values() for i, c in d.runs.items() if i not in seen}:
            seen |= new.keys()
            plan = Plan(new.values(), study.store, study.backend)
            screen.line(plan.summary())
            plan.train(screen)
            errors += [f"{run_id}: {error}" for run_id, error in plan.errors.items()]
            for source in (s for s in sources if demands[s].unstored & new.keys()):
                demands[source] = demand_of(source, parameters)
        wanted = [each for demand in demands.values() for each in demand.measurements.values()]
        try:
            make_missing(wanted, study.store, study.backend, screen, math.inf)
        except RuntimeError as error:
            errors.append(str(error))
    return errors
