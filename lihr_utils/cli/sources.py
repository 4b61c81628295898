"""The notebooks' sources: finding them, and reading their cells without Jupyter."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from lihr_utils.checks import unknown_name
from lihr_utils.runs.machine import checkout


class NotebookError(Exception):
    """A notebook did not run to its end."""


def notebook_sources(only: str | None = None) -> list[Path]:
    """List the sources, or those that a text such as "01,02" names."""
    folder = (checkout() or Path(__file__).parents[1]) / "notebooks"
    sources = sorted(folder.glob("[0-9][0-9]_*.py"))
    if only is None:
        return sources
    chosen = set()
    for name in re.split(r"[,\s]+", only.strip(", ")):
        wanted = Path(name).stem.lower()
        matches = {s for s in sources if wanted == s.stem or wanted.zfill(2) == s.stem[:2]}
        if not matches:
            raise unknown_name("notebook", name, [source.stem for source in sources])
        chosen |= matches
    return sorted(chosen)


def code_cells(source: Path) -> Iterator[tuple[list[str], str]]:
    """Yield each cell's tags, and its code after blank lines that keep its line numbers."""
    line = 0
    for cell in re.split(r"^(?=# %%)", source.read_text(encoding="utf-8"), flags=re.M):
        tags = re.match(r"# %% .*tags=(\[.*?\])", cell)
        yield json.loads(tags[1]) if tags else [], "\n" * line + cell
        line += cell.count("\n")
