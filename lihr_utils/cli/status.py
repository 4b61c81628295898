"""`lihr status`: how far a profile's runs and measurements have come."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lihr_utils.backends.whereabouts import STATES, States
from lihr_utils.cli.planning import demand_of
from lihr_utils.runs.recording import TrainingJob
from lihr_utils.runs.stored_values import MeasuringJob
from lihr_utils.study.study import Study

MOST_FAILURES = 10
_GROWS = (
    "More will follow: a measurement is counted once its run is done, and a later stage "
    "once the one before it is."
)


def status_text(sources: Sequence[Path], parameters: Mapping[str, Any]) -> str:
    study = Study(**parameters)
    store, states = study.store, States(study.store)
    rows: dict[str, dict[str, str]] = {}
    runs: dict[str, str] = {}
    measurements: dict[str, str] = {}
    for source in sources:
        demand = demand_of(source, parameters)
        own = {i: runs.get(i) or states.of(TrainingJob(store, c)) for i, c in demand.runs.items()}
        if own:
            rows[source.stem] = own
        runs |= own
        for path, each in demand.measurements.items():
            measurements[str(path)] = states.of(MeasuringJob(store, each))
    rows |= {"All runs, each once": runs, "Measurements": measurements}
    counts = [[Counter(row.values())[state] for state in STATES] for row in rows.values()]
    table = pd.DataFrame(counts, list(rows), STATES).to_string()
    lines = [f"Profile {study.profile.name}, in {store.root}", table, *states.cautions]
    if set(runs.values()) - {"done"}:
        lines.append(_GROWS)
    lines += [f"Failed: {i}: {why}" for i, why in list(states.errors.items())[:MOST_FAILURES]]
    if len(states.errors) > MOST_FAILURES:
        lines.append(f"And {len(states.errors) - MOST_FAILURES} more.")
    return "\n".join(lines)
