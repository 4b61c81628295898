"""Asking Slurm about a store's jobs. It takes squeue, since many sites have no accounting."""

import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from lihr_utils.runs.store import Store

COMMANDS = ["sbatch", "srun", "squeue", "scontrol"]
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "UNKNOWN"}
_ANSWER_SECONDS = 120


class SlurmError(OSError):
    """Slurm refused a request, or did not answer."""


@dataclass(frozen=True)
class Entry:
    """Slurm forgets a job some minutes after its end."""

    state: str = "UNKNOWN"
    reason: str = "None"

    @property
    def live(self) -> bool:
        return self.state not in _ENDED


def missing_commands() -> list[str]:
    return [command for command in COMMANDS if shutil.which(command) is None]


def job_name(store: Store) -> str:
    """By this, a ticket from another cluster or store is never taken for a job of this one."""
    return f"lihr-{hashlib.sha256(os.fsencode(store.root.resolve())).hexdigest()[:8]}"


def entries(store: Store) -> dict[str, Entry]:
    options = ["--all", "--array", "--noheader", "--states=all", "--format=%i|%T|%r"]
    lines = _ask("squeue", *options, f"--name={job_name(store)}").splitlines()
    rows = (line.strip().split("|", 2) for line in lines if line.count("|") >= 2)
    return {job: Entry(state, reason) for job, state, reason in rows}


def largest_array() -> int:
    """submitit does not split an array at the site's limit. 0 there forbids arrays."""
    pattern = r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)"
    limits = re.findall(pattern, _ask("scontrol", "show", "config"), re.M)
    return max(1, min(map(int, limits), default=1000))


def _ask(*command: str) -> str:
    # A user's defaults for squeue could hide our jobs, which would then be submitted again.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s.") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
