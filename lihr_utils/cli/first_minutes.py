"""`lihr first-minutes`: test a GPU, time it, train on it, and pack the results, within a limit."""

import json
import os
import re
import subprocess
import sys
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import psutil
import torch

from lihr_utils.backends import Backend, open_backend
from lihr_utils.files import write_atomically
from lihr_utils.profiles import Profile
from lihr_utils.profiles.paper_queue import language_queue, transformer_queue
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.formats import HISTORY, RECORD
from lihr_utils.runs.interrupts import OutOfTimeError, time_limit
from lihr_utils.runs.machine import checkout, describe_machine
from lihr_utils.runs.store import Store
from lihr_utils.runs.sweep import Plan
from lihr_utils.screen import open_screen
from lihr_utils.study.folders import Folders

REPORT, BENCHMARK = "first-minutes.json", "stacking-gpu.json"
PASSED, OUT_OF_TIME = "passed", "out of time"
SHARE_OF_A_CHECK, SHARE_KEPT_FOR_PACKING = 0.3, 0.03
_OUTPUT_KEPT = 20_000
_SOME_TESTS_FAILED = "failed with status 1"


def first_minutes(
    profile: Profile, folders: Folders, device: torch.device, seconds: float, archive: Path
) -> dict[str, str]:
    """Return each stage's outcome. A check that has passed on this machine is not repeated."""
    end = time.monotonic() + seconds * (1 - SHARE_KEPT_FOR_PACKING)
    store, notes = folders.store(), folders.runs.parent
    report: dict[str, Any] = {"machine": describe_machine(device), "stages": {}}
    with suppress(OSError, ValueError, KeyError):
        if (earlier := json.loads((notes / REPORT).read_bytes()))["machine"] == report["machine"]:
            report = earlier
    stages = report["stages"]
    pack(store, notes, report, archive)  # a path that cannot be written must not cost the minutes
    try:
        for name, arguments in checks(device, notes / BENCHMARK).items():
            if stages.get(name, {}).get("outcome") != PASSED:
                print(f"== {name}", flush=True)
                stages[name] = run_check(arguments, seconds * SHARE_OF_A_CHECK)
        stacks = device.type == "cuda" and stacks_hold(stages["tests"])
        backend = open_backend(
            {"name": "stack"} if stacks else {"name": "local", "stack": 1}, device
        )
        queues = {"Table 4": transformer_queue(profile), "language model": language_queue(profile)}
        for name, queue in queues.items():
            stages[name] = {"outcome": _trained(queue, store, backend, end - time.monotonic())}
    finally:
        pack(store, notes, report, archive)
    return {name: stage["outcome"] for name, stage in stages.items()}


def checks(device: torch.device, figures: Path) -> dict[str, list[str]]:
    """Give Python's arguments for each check."""
    if device.type != "cuda":
        return {}
    workers = min(8, os.cpu_count() or 1)
    return {
        "tests": ["-m", "pytest", "tests", "-qm", "gpu", f"-n{workers}", "--tb=short"],
        "benchmark": ["benchmarks/stacking.py", f"--device={device}", f"--save={figures}"],
    }


def run_check(arguments: Sequence[str], seconds: float) -> dict[str, Any]:
    if (project := checkout()) is None:
        return {"outcome": "failed: the tests and benchmarks are in a clone, and this is not one"}
    # Jupyter forces colours, whose codes would hide a failure from `stacks_hold`.
    start, environment = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1", "PY_COLORS": "0"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen([sys.executable, *arguments], cwd=project, env=environment, **pipes) as check:
        try:
            output, _ = check.communicate(timeout=seconds)
            outcome = f"failed with status {check.returncode}" if check.returncode else PASSED
        except subprocess.TimeoutExpired:
            for process in [*check.children(recursive=True), check]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            output, outcome = check.communicate()[0], f"failed to end within {seconds:.0f} s"
    print("\n".join(output.splitlines()[-12:]), flush=True)
    spent = round(time.monotonic() - start)
    return {"outcome": outcome, "seconds": spent, "output": output[-_OUTPUT_KEPT:]}


def stacks_hold(tests: Mapping[str, Any]) -> bool:
    """A stack that fails its tests would store wrong runs. Another test's failure costs none."""
    if tests["outcome"] != _SOME_TESTS_FAILED:
        return tests["outcome"] == PASSED
    _, has_summary, summary = tests["output"].partition("short test summary info")
    return bool(has_summary) and not re.search(r"^(FAILED|ERROR) \S*stack", summary, re.MULTILINE)


def _trained(
    queue: Mapping[str, list[RunConfig]], store: Store, backend: Backend, seconds: float
) -> str:
    if seconds <= 0:
        return OUT_OF_TIME
    try:
        with time_limit(seconds):
            errors = train_queue(queue, store, backend)
    except OutOfTimeError:
        return OUT_OF_TIME
    except (ValueError, RuntimeError) as error:
        errors = [str(error)]
    return f"failed: {errors[0]}" if errors else PASSED


def train_queue(queue: Mapping[str, list[RunConfig]], store: Store, backend: Backend) -> list[str]:
    """Train part after part, and return the errors. Parts that fit in one stack train together."""
    rounds: list[dict[str, list[RunConfig]]] = []
    for name, configs in queue.items():
        if missing := list({c.run_id: c for c in configs if store.find(c) is None}.values()):
            if not rounds or sum(map(len, rounds[-1].values())) + len(missing) > backend.stack:
                rounds.append({})
            rounds[-1][name] = missing
    errors: list[str] = []
    with open_screen() as screen:
        for parts in rounds:
            plan = Plan([config for part in parts.values() for config in part], store, backend)
            screen.line(f"== {'; '.join(parts)}. {plan.summary()}")
            plan.train(screen)
            errors += [f"{run_id}: {error}" for run_id, error in plan.errors.items()]
    return errors


def pack(store: Store, notes: Path, report: dict[str, Any], archive: Path) -> None:
    """Weights stay behind: with them, three runs would fill the 16 MB that an archive may take."""
    write_atomically(notes / REPORT, json.dumps(report, indent=2) + "\n")
    content = BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as packed:
        for path in filter(Path.exists, [notes / REPORT, notes / BENCHMARK]):
            packed.write(path, path.name)
        for record in Store(store.root).records():
            for path in (record.folder / RECORD, record.folder / HISTORY):
                packed.write(path, "runs" / path.relative_to(store.root))
    write_atomically(archive, content.getvalue())
