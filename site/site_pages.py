"""Adapt pages that were written for GitHub and JupyterLab, without changing their files."""

import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.osutil import relative_uri

CONTENTS = """

```{toctree}
:hidden:
site/paper
```

```{toctree}
:hidden:
:glob:
:caption: Notebooks
notebooks/*
```

```{toctree}
:hidden:
:caption: Documentation
MANUAL
site/api
```
"""
SHORT_CELL = 24  # characters; up to here a cell is a number or a name, and stays on one line
PROSE_CELL = 48


def adapt_source(app: Sphinx, docname: str, source: list[str]) -> None:
    # Study.table hides a dollar from Jupyter's maths in a span. MyST needs an entity for that.
    source[0] = source[0].replace("<span>$</span>", "&#36;")
    if docname == app.config.root_doc:
        # The manual's pages go in the order of the README's table, and any others after them.
        listed = re.findall(r"^\| \[.+?\]\((docs/\w+)\.md\)", source[0], re.MULTILINE)
        others = sorted(name for name in app.env.found_docs if name.startswith("docs/"))
        source[0] += CONTENTS.replace("MANUAL", "\n".join(dict.fromkeys(listed + others)))


def escape_bars(
    app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]
) -> None:
    """In our docstrings |w| is an absolute value, where reStructuredText sees a substitution."""
    for index, line in enumerate(lines):
        if line.startswith(">>>"):
            break
        lines[index] = re.sub(r"(`[^`]*`)|\|", lambda match: match[1] or r"\|", line)


def plain_types(
    app: Sphinx,
    kind: str,
    name: str,
    member: object,
    options: object,
    signature: str | None,
    returns: str | None,
) -> tuple[str, str | None] | None:
    """Drop pydantic's limits from a signature: docs/reference.md gives them in words."""
    if signature is None:
        return None
    return re.sub(r"(?:~?typing\.)?Annotated\[([^,]+), [^]]*]", r"\1", signature), returns


def classify_cells(app: Sphinx, doctree: nodes.document) -> None:
    """Tell site.css how much room each cell needs, which a browser judges badly."""
    for cell in doctree.findall(nodes.entry):
        if len(cell.astext()) <= SHORT_CELL:
            cell["classes"].append("short")
        elif len(cell.astext()) >= PROSE_CELL:
            cell["classes"].append("prose")


def link_pictures(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """A click on a picture opens it at full size."""
    for image in list(doctree.findall(nodes.image)):
        if image["uri"] in app.env.images and not isinstance(image.parent, nodes.reference):
            _, name = app.env.images[image["uri"]]
            uri = relative_uri(app.builder.get_target_uri(docname), f"_images/{name}")
            link = nodes.reference("", "", image.deepcopy(), refuri=uri, classes=["zoom"])
            image.replace_self(link)


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{app.config.root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", adapt_source)
    app.connect("autodoc-process-docstring", escape_bars)
    app.connect("autodoc-process-signature", plain_types)
    app.connect("doctree-read", classify_cells)
    app.connect("doctree-resolved", link_pictures)
    app.connect("build-finished", write_index)
