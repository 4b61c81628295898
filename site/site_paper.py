"""Fill site/paper.md with the paper's tables and figures, as docs/paper_map.md lists them."""

import json
import re
from pathlib import Path

from site_outputs import own_profile, shown_result
from sphinx.application import Sphinx
from sphinx.util import logging

PAGE = "site/paper"
ROW = re.compile(
    r"^\| ((Table|Figure).+?) \| (.+?) \|.*?/notebooks/(\w+)\.ipynb\).*?\|(.+)\|$", re.M
)


def results_of(app: Sphinx, notebook: str) -> dict[str, str]:
    path = Path(app.srcdir, "notebooks", f"{notebook}.ipynb")
    app.env.note_dependency(path)
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    profile = own_profile(cells)
    outputs = (output for cell in cells for output in cell.get("outputs", []))
    return dict(filter(None, (shown_result(app, notebook, profile, each) for each in outputs)))


def fill_page(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname != PAGE:
        return
    paper_map = Path(app.srcdir, "docs", "paper_map.md")
    app.env.note_dependency(paper_map)
    rows = ROW.findall(paper_map.read_text(encoding="utf-8"))
    rows.sort(key=lambda row: (row[1] != "Table", row[0].split()[1]))
    for place, _, subject, notebook, names in rows:
        results = results_of(app, notebook)
        subject = subject.replace("](", "](../docs/")
        link = f"[Notebook {notebook[:2]}](../notebooks/{notebook}.ipynb)"
        parts = [f"## {place}", f"{subject}. {link} explains it."]
        for name in re.findall(r"`(\w+)`", names):
            if name in results:
                parts.append(results[name])
            else:
                warning = f"docs/paper_map.md names {name}, which {notebook} does not show."
                logging.getLogger(__name__).warning(warning)
        source[0] += "\n\n" + "\n\n".join(parts)


def setup(app: Sphinx) -> None:
    app.connect("source-read", fill_page, priority=400)
