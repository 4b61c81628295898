"""Promoting freshly drawn results into the files that git tracks."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

import jupytext
import nbformat

from lihr_utils.files import write_atomically
from lihr_utils.runs.formats import HISTORY, RECORD, is_sound_measurement
from lihr_utils.runs.store import Store, set_aside
from lihr_utils.study.folders import Folders
from lihr_utils.study.origins import NOTHING_RUN

_WIDGET = "application/vnd.jupyter.widget-view+json"
_IN_PLACE_OF_A_WIDGET = "The controls appear here when you run this notebook in JupyterLab."


def listed_runs(folders: Folders, sources: list[Path]) -> tuple[set[str], set[str]]:
    """Return the ids of the runs that these notebooks drew from, and of those that they lacked."""
    stored: set[str] = set()
    missing: set[str] = set()
    for row in _listed(folders.tables, "runs", sources):
        (missing if row["status"] == "not run" else stored).add(row["id"])
    return stored, missing


def _listed(tables: Path, kind: str, sources: list[Path]) -> Iterator[dict[str, str]]:
    for source in sources:
        if (path := tables / f"{kind}_{source.stem[:2]}.csv").exists():
            with path.open(encoding="utf-8") as file:
                yield from csv.DictReader(file)


def publish_runs(folders: Folders, ids: set[str]) -> int:
    """Copy records and curves, without checkpoints. A record that is replaced is set aside."""
    assert folders.committed_runs is not None
    count = 0
    for record in Store(folders.runs).records():
        relative = record.folder.relative_to(folders.runs)
        target = folders.committed_runs / relative
        contents = {name: (record.folder / name).read_bytes() for name in (HISTORY, RECORD)}
        earlier = {
            name: (target / name).read_bytes() for name in contents if (target / name).exists()
        }
        if record.fields["id"] not in ids or earlier == contents:
            continue
        if earlier:
            kept = record.folder.with_name(f"{relative.name}.committed")
            for name, content in earlier.items():
                write_atomically(kept / name, content)
            set_aside(kept, "replaced")
        for name, content in contents.items():
            write_atomically(target / name, content)
        count += 1
    return count


def publish_measurements(folders: Folders, sources: list[Path]) -> int:
    """Copy the measurements that these notebooks drew from."""
    assert folders.committed_runs is not None
    count = 0
    for row in _listed(folders.tables, "measurements", sources):
        local, target = folders.runs / row["file"], folders.committed_runs / row["file"]
        if is_sound_measurement(local) and not is_sound_measurement(target):
            write_atomically(target, local.read_bytes())
            count += 1
    return count


def publish_tables(folders: Folders, since: float) -> int:
    """Copy the tables drawn since a POSIX time; older ones may come from exploring."""
    assert folders.tracked is not None
    paths = [path for path in sorted(folders.tables.glob("*.*")) if _has_results(path)]
    return _copy_new(paths, folders.tracked / "tables", since)


def _has_results(table: Path) -> bool:
    """A table of nothing but "not run" is not worth a file."""
    shown = table.with_suffix(".md")
    caption = shown.read_text(encoding="utf-8").partition("\n")[0] if shown.exists() else ""
    return not 0 < caption.count("Profile ") <= caption.count(NOTHING_RUN)


def publish_figures(folders: Folders, project: Path, since: float) -> int:
    """Copy the paper's figures, and the pictures that the README shows."""
    readme = (project / "README.md").read_text(encoding="utf-8")
    shown = {folders.figures / name for name in re.findall(r"\]\(figures/([\w.-]+)\)", readme)}
    paths = sorted({*shown, *folders.figures.glob("figure_*")})
    return _copy_new(paths, project / "figures", since)


def _copy_new(paths: list[Path], folder: Path, since: float) -> int:
    new = [path for path in paths if path.is_file() and path.stat().st_mtime >= since]
    for path in new:
        write_atomically(folder / path.name, path.read_bytes())
    return len(new)


def own_profile(source: Path) -> str | None:
    """Return the profile that a notebook's parameters cell names, which its outputs must show."""
    found = re.search(r'^profile = "(\w+)"', source.read_text(encoding="utf-8"), re.M)
    return found[1] if found else None


def _with_prints_joined(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Where a kernel cuts its printed text depends on timing, and would show in every diff."""
    # nbclient's `coalesce_streams` would also move a print above the table that it follows.
    joined: list[nbformat.NotebookNode] = []
    for output in outputs:
        if joined and output.output_type == "stream" and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def publish_notebook(executed: Path, source: Path) -> None:
    """Pair a source with its outputs, less the parameters and timings that papermill added."""
    notebook = jupytext.read(source)
    cells = nbformat.read(executed, as_version=4).cells
    ran = [cell for cell in cells if "injected-parameters" not in cell.metadata.get("tags", [])]
    count = 0
    for index, (cell, result) in enumerate(zip(notebook.cells, ran, strict=True)):
        cell.id = f"cell-{index}"  # random ids would change on every publication
        if cell.cell_type == "code":
            cell.execution_count = count = count + 1
            cell.outputs = _with_prints_joined(result.outputs)
            for output in cell.outputs:
                if "execution_count" in output:
                    output.execution_count = count
                if _WIDGET in output.get("data", {}):  # it is dead without its kernel
                    output.data = {"text/plain": _IN_PLACE_OF_A_WIDGET}
    notebook.metadata.jupytext.pop("text_representation", None)
    write_atomically(source.with_suffix(".ipynb"), nbformat.writes(notebook) + "\n")
