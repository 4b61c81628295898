"""What is not run at `paper`, and a rough cost, from the records and with no timing of its own."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import pandas as pd

from lihr_utils.report.summaries import NOT_RUN
from lihr_utils.runs.preflight import forward_equivalents, operations_a_row
from lihr_utils.study.grid import Arm
from lihr_utils.study.paper import NO_VALUE, paper_mean
from lihr_utils.study.study import Study
from lihr_utils.tasks.catalogue import LANGUAGE_TASKS
from lihr_utils.tasks.modular import OPERATIONS

GPU_OPERATIONS_A_SECOND = 4e14
CAPTION = (
    "What is not run, and a rough cost. A CPU run is taken to need the steps of the paper's "
    "Table 4, or else its whole budget, with each pass as long as in our records of weight decay "
    "on a + b. A GPU run is counted in operations, at an assumed "
    f"{GPU_OPERATIONS_A_SECOND / 1e12:.0f} TFLOP/s; none has been timed. Evaluation, measurements "
    "and the stages after notebook 09's search are not counted, and notebooks share runs."
)

Row = Mapping[str, str]


def _hours(study: Study, row: Row, seconds_a_step: float) -> tuple[float, float]:
    """Return CPU hours and GPU hours."""
    task, method, steps = row["task"], row["method"], float(row["max_steps"])
    config = study.profile.config(task if task in LANGUAGE_TASKS else "add", method, 0)
    if task in LANGUAGE_TASKS and row["model"] == config.model:
        operations = operations_a_row(config) * config.batch_size * forward_equivalents(config)
        return 0.0, steps * operations / GPU_OPERATIONS_A_SECOND / 3600
    if task in OPERATIONS:
        steps = min(
            steps, paper_mean(4, task, method) or paper_mean(4, task, "weight_decay") or steps
        )
    plain, own = (study.profile.config("add", name, 0) for name in ("weight_decay", method))
    return steps * seconds_a_step * forward_equivalents(own) / forward_equivalents(
        plain
    ) / 3600, 0.0


def remaining_table(study: Study, runs_by_notebook: Mapping[str, Sequence[Row]]) -> pd.DataFrame:
    plain = Arm("weight_decay")
    costs = [run._cost for run in study.grid(["add"], [plain]).runs("add", plain) if run.record]
    pace = fmean(c["cpu_seconds"] / c["gradient_passes"] for c in costs) if costs else 0.0
    rows = []
    for notebook, listed in runs_by_notebook.items():
        distinct = {row["run"]: row for row in listed}.values()
        if hours := [_hours(study, row, pace) for row in distinct if row["status"] == NOT_RUN]:
            cpu, gpu = (
                f"{float(f'{sum(each):.2g}'):,g}" if any(each) else NO_VALUE
                for each in zip(*hours, strict=True)
            )
            rows.append(
                {
                    "Command": f"./run_all.sh --profile {study.profile.name} --only {notebook}",
                    "Runs missing": f"{len(hours)} of {len(distinct)}",
                    "CPU core-hours": cpu,
                    "GPU hours": gpu,
                }
            )
    return pd.DataFrame(rows or [{"Runs missing": "none"}])
