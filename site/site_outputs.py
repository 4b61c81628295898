"""Give each table and figure in a notebook's outputs its downloads, and fold the set-up cells."""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

Output = dict[str, Any]
WIDGET = "application/vnd.jupyter.widget-view+json"
TABLE_FORMATS = {"the numbers (CSV)": ".csv", "LaTeX": ".tex"}


def from_root(app: Sphinx, path: Path) -> str:
    return "/" + Path(os.path.relpath(path, app.srcdir)).as_posix()


def downloads(app: Sphinx, files: dict[str, Path]) -> str:
    links = (f"{{download}}`{text} <{from_root(app, path)}>`" for text, path in files.items())
    return f"\n\n{{.downloads}}\nDownload {' or '.join(links)}.\n"


def table_downloads(app: Sphinx, profile: str, name: str) -> str:
    folder = Path(app.srcdir, "results", profile, "tables")
    return downloads(app, {text: folder / (name + end) for text, end in TABLE_FORMATS.items()})


def figure_markdown(app: Sphinx, notebook: str, name: str, output: Output) -> str:
    """Save the picture under its own name, where MyST would name it by a hash."""
    picture = Path(app.doctreedir, "figures", notebook, f"{name}.png")
    picture.parent.mkdir(parents=True, exist_ok=True)
    content = base64.b64decode("".join(output["data"]["image/png"]))
    if not picture.exists() or picture.read_bytes() != content:
        picture.write_bytes(content)
    files = {"the picture (PNG)": picture}
    if (vector := Path(app.srcdir, "figures", f"{name}.pdf")).exists():
        files["PDF"] = vector
    alt = json.dumps(output["metadata"]["image/png"]["alt"], ensure_ascii=False)
    return f"```{{image}} {from_root(app, picture)}\n:alt: {alt}\n```{downloads(app, files)}"


def own_profile(cells: list[dict[str, Any]]) -> str:
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    found = re.search(r'^profile = "(\w+)"', code, re.M)
    return found[1] if found else ""


def shown_result(
    app: Sphinx, notebook: str, profile: str, output: Output
) -> tuple[str, str] | None:
    """Return the name and the Markdown of what `Study.table` or `Study.figure` has shown."""
    match output.get("metadata", {}).get("lihr"):
        case {"figure": name}:
            return name, figure_markdown(app, notebook, name, output)
        case {"table": name}:
            table = "".join(output["data"]["text/markdown"])
            return name, table + table_downloads(app, profile, name)
    return None


def adapt_notebook(app: Sphinx, docname: str, source: list[str]) -> None:
    if Path(app.env.doc2path(docname)).suffix != ".ipynb":
        return
    notebook = json.loads(source[0])
    notebook["metadata"].pop("widgets", None)  # MyST would fetch a library to draw them
    profile = own_profile(notebook["cells"])
    for cell in notebook["cells"]:
        if cell["cell_type"] != "code":
            continue
        if "parameters" in cell["metadata"].get("tags", []):
            cell["metadata"]["tags"] = ["hide-input"]
            cell["metadata"]["mystnb"] = {"code_prompt_show": "Show the parameters"}
        elif re.match(r"(import|from) .*\blihr\.Study\(", "".join(cell["source"]), re.S):
            cell["metadata"]["tags"] = ["hide-input"]
            cell["metadata"]["mystnb"] = {"code_prompt_show": "Show the imports"}
        cell["outputs"] = [each for each in cell["outputs"] if WIDGET not in each.get("data", {})]
        for output in cell["outputs"]:
            if result := shown_result(app, Path(docname).name, profile, output):
                output["data"] = {"text/markdown": result[1]}
    source[0] = json.dumps(notebook)


def adapt_table_page(app: Sphinx, docname: str, source: list[str]) -> None:
    match docname.split("/"):
        case ["results", profile, "tables", name]:
            head = f"---\norphan: true\n---\n# The table `{name}`, at `{profile}`\n\n"
            source[0] = head + source[0] + table_downloads(app, profile, name)


def setup(app: Sphinx) -> None:
    app.connect("source-read", adapt_notebook, priority=400)
    app.connect("source-read", adapt_table_page, priority=400)
