"""Where a profile's results go, so that exploring never changes a tracked file."""

from dataclasses import dataclass
from pathlib import Path

from lihr_utils.runs.machine import checkout
from lihr_utils.runs.store import COMMITTED, Store, is_tracked

NOTEBOOK_NUMBER = "LIHR_NOTEBOOK"
"""The `lihr` command sets this variable, and the lists of a notebook's runs are named after it."""


@dataclass(frozen=True)
class Folders:
    home: Path
    """`<results>/<profile>`."""
    tracked: Path | None
    """The checkout's folder for this profile, if git keeps its runs and tables."""

    @property
    def _untracked(self) -> Path:
        in_git = self.home == self.tracked or is_tracked(self.home)
        return self.home / "local" if in_git else self.home

    @property
    def runs(self) -> Path:
        return self._untracked / "runs"

    @property
    def committed_runs(self) -> Path | None:
        return self.tracked / "runs" if self.tracked else None

    @property
    def tables(self) -> Path:
        return self._untracked / "tables"

    @property
    def figures(self) -> Path:
        return self.home / "figures"

    @property
    def notebooks(self) -> Path:
        return self.home / "notebooks"

    def store(self, fresh_since: float = 0.0) -> Store:
        return Store(self.runs, self.committed_runs, fresh_since)


def result_folders(profile: str, results: str | Path | None = None) -> Folders:
    """`results` defaults to `results/` in the checkout, or else in the working folder."""
    project = checkout()
    root = Path(results).expanduser() if results else (project or Path.cwd()) / "results"
    if root.exists() and not root.is_dir():
        raise ValueError(f"results={str(root)!r}: must be a folder, and this is a file.")
    tracked = (project / "results").resolve() / profile if project else None
    return Folders(root.resolve() / profile, tracked if profile in COMMITTED else None)
