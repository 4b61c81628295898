"""Let the search find a function by what it does, where Sphinx knows only its name."""

import inspect
import pkgutil
import re
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.search import js_index


def summary(name: str) -> str:
    try:
        member = pkgutil.resolve_name(name)
    except AttributeError:  # a field, which only instances have
        return ""
    first_paragraph = (inspect.getdoc(member) or "").split("\n\n")[0]
    # The search page shows this text as HTML.
    return re.sub(r"[`<>&]", "", " ".join(first_paragraph.split())).removesuffix(".")


def describe_objects(app: Sphinx, error: Exception | None) -> None:
    """The search matches a query's other words against an object's kind, so say more there."""
    if error is not None:
        return
    path = Path(app.outdir, "searchindex.js")
    index = js_index.loads(path.read_text(encoding="utf-8"))
    kinds = index["objnames"]
    for prefix, objects in index["objects"].items():
        for entry in objects:
            domain, kind, _ = kinds[str(entry[1])]
            if kind != "attribute" and prefix and (text := summary(f"{prefix}.{entry[-1]}")):
                entry[1] = len(kinds)
                kinds[str(entry[1])] = [domain, kind, text]
    path.write_text(js_index.dumps(index), encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("build-finished", describe_objects)
