"""A cluster's settings, checked as far as can be done without asking the cluster."""

import math
import re
from dataclasses import dataclass
from typing import Any

from lihr_utils.checks import whole_number

DEFAULT_MINUTES, DEFAULT_REQUEUES = 60, 100
_OURS = ["array", "job_name", "output", "error", "open_mode", "signal", "wrap", "wait"]
_OURS += ["clusters", "nodes", "ntasks", "ntasks_per_node", "parsable", "quiet"]
_OURS += ["requeue", "no_requeue", "test_only"]
_VARIABLES = {"array": "ARRAY_INX", "time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
_VARIABLES |= {"cpu_freq": "CPU_FREQ_REQ", "switches": "REQ_SWITCH", "bb": "BURST_BUFFER"}
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


@dataclass(frozen=True)
class Site:
    minutes: int
    requeues: int
    setup: list[str]
    options: dict[str, Any]
    """For sbatch, by their long names."""
    variables: list[str]
    """sbatch puts its environment before a script's options, so these must not reach it."""


def read_site(settings: dict[str, Any]) -> Site:
    options = dict(settings)
    minutes = _minutes(options.pop("time", DEFAULT_MINUTES))
    requeues = whole_number("requeues", options.pop("requeues", DEFAULT_REQUEUES), 0)
    setup = options.pop("setup", [])
    lines = [setup] if isinstance(setup, str) else setup
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError(f"setup={setup!r}: must be a list of shell commands.")
    for name, value in options.items():
        if name in _OURS:
            raise ValueError(f"{name}={value!r}: the Slurm back end decides this. Leave it out.")
        if not re.fullmatch(r"[a-z][a-z0-9_]+", name):
            raise ValueError(f"{name}={value!r}: must be a long option of sbatch, without dashes.")
        if not isinstance(value, str | int | float) or not str(value).isprintable():
            raise ValueError(f"{name}={value!r}: must be one line of text, a number, or true.")
    variables = [f"SBATCH_{_VARIABLES.get(n, n.upper())}" for n in (*_OURS, "time", *options)]
    passed_on = {name: value for name, value in options.items() if value is not False}
    return Site(minutes, requeues, lines, passed_on, variables)


def _minutes(time: object) -> int:
    """Read any of sbatch's forms, since submitit tells a time-out by the minutes."""
    minutes = 0
    if match := _TIME.fullmatch(str(time).strip()):
        days, first, second, third = (int(part or 0) for part in match.groups())
        starts_with_hours = match[1] is not None or match[4] is not None
        rest = first * 60 + second + third / 60 if starts_with_hours else first + second / 60
        minutes = math.ceil(days * 24 * 60 + rest)
    if minutes < 1:
        raise ValueError(f"time={time!r}: must be minutes above 0, or such as 2:00:00 or 1-12.")
    return minutes
