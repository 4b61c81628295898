"""Seeds into a table cell or a sentence. A censored run is never dropped or taken at its budget."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from lihr_utils.runs.curve import GROKKED, PASSES
from lihr_utils.runs.run import Run

NOT_RUN = "not run"


def spread(values: Sequence[float], digits: int) -> str:
    mean = f"{fmean(values):,.{digits}f}"
    return f"{mean} ± {stdev(values):,.{digits}f}" if len(values) > 1 else mean


def each_seed(cells: Sequence[str]) -> str:
    if len(cells) > 1 and len(set(cells)) == 1:
        return cells[0] if cells[0] in (NOT_RUN, "—") else f"{cells[0]} (all)"
    return "; ".join(cells)


def last_step(run: Run) -> int:
    return int(run.record["outcome"]["steps"])


def steps_cell(
    runs: Sequence[Run], accuracy: float = GROKKED, unit: float = 1.0, digits: int = 0
) -> str:
    """Give mean ± standard deviation where every seed got there, and otherwise each seed."""
    steps = [run.steps_to(accuracy) for run in runs]
    if None not in steps and all(run.status != "diverged" for run in runs):
        return spread([step / unit for step in steps if step is not None], digits)

    def single(run: Run, step: int | None) -> str:
        if step is not None:
            return f"{step / unit:,.{digits}f}" + " then diverged" * (run.status == "diverged")
        if run.status in ("grokked", "censored"):
            return f"> {last_step(run) / unit:,.{digits}f}"
        return run.status

    return each_seed([single(run, step) for run, step in zip(runs, steps, strict=True)])


def ratio_cell(runs: Sequence[Run], base: Sequence[Run]) -> str:
    """Give steps in units of the base's mean steps, as the paper's Table 1 does."""
    if all(run.status == NOT_RUN for run in runs):
        return NOT_RUN
    unit = mean_steps(base)
    return steps_cell(runs, unit=unit, digits=2) if unit else "no base"


def passes(cost: dict[str, float]) -> float:
    return sum(cost[name] for name in PASSES)


def cost_cell(
    runs: Sequence[Run], cost: Callable[[dict[str, float]], float], digits: int = 0
) -> str:
    costs = [run.cost_to_grok for run in runs]
    if None not in costs:
        return spread([cost(each) for each in costs if each is not None], digits)
    return each_seed(["—" if each is None else f"{cost(each):,.{digits}f}" for each in costs])


def held_cell(runs: Sequence[Run]) -> str:
    held = [h for run in runs if run.record and (h := run.record["outcome"]["held"]) is not None]
    return f"{sum(held)} of {len(held)}" if held else "—"


def last_accuracy_cell(runs: Sequence[Run]) -> str:
    """Give each seed's last held-out accuracy, which tells a near miss from a failure."""
    ended = ("grokked", "censored")
    return each_seed(
        [f"{run.history['test_acc'].iloc[-1]:.0%}" if run.status in ended else "—" for run in runs]
    )


def mean_steps(runs: Sequence[Run]) -> float | None:
    """Return the mean steps to grok, or None unless every seed got there."""
    steps = [run.steps_to_grok for run in runs if run.steps_to_grok is not None]
    return fmean(steps) if len(steps) == len(runs) else None


def compare(name: str, runs: Sequence[Run], other_name: str, others: Sequence[Run]) -> str:
    """Say which of two arms grokked sooner. Equal seeds share a split, a start and batches."""
    if not all(run.record for run in [*runs, *others]):
        return f"{name} against {other_name}: not run in full."
    text = f"{name} against {other_name}: {steps_cell(runs)} against {steps_cell(others)} steps"
    mean, other_mean = mean_steps(runs), mean_steps(others)
    if mean and other_mean:
        change = mean / other_mean - 1
        size = f"{abs(change):.0%} {'fewer' if change < 0 else 'more'}"
        text += f", which is {size if change else 'the same'}"
    if len(runs) == 1:
        return f"{text} (one seed, so the spread is unknown)."
    pairs = list(zip(runs, others, strict=True))
    sooner, later = sum(_sooner(a, b) for a, b in pairs), sum(_sooner(b, a) for a, b in pairs)
    return f"{text}; sooner in {sooner} and later in {later} of {len(pairs)} seeds."


def _sooner(run: Run, other: Run) -> bool:
    if run.steps_to_grok is None:
        return False
    if other.steps_to_grok is None:
        return other.status == "diverged" or run.steps_to_grok <= last_step(other)
    return run.steps_to_grok < other.steps_to_grok


def delay(run: Run) -> str:
    """Say how long a run spent between fitting its training set and generalising."""
    fitted, seed = run.steps_to(GROKKED, "train"), f"Seed {run.settings['seed']}"
    if fitted is None:
        unfitted = " Training accuracy stayed under 99%." if run.record else ""
        return f"{seed}: {run.summary()}.{unfitted}"
    accuracy = run.history.set_index("step").loc[fitted, "test_acc"]
    text = f"{seed} fitted its training set by step {fitted:,}, at {accuracy:.0%} held-out accuracy"
    if run.status == "grokked" and run.steps_to_grok and fitted:
        return f"{text}, and {run.summary()}: {run.steps_to_grok / fitted:.1f} times as many steps."
    return f"{text}; {run.summary()}."
