"""Give each linked text file or folder a page, as GitHub does. Sphinx would offer a download."""

import os
import shutil
from collections.abc import Iterator
from html import escape
from pathlib import Path
from urllib.parse import quote

from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, YamlLexer, find_lexer_class_for_filename
from sphinx import addnodes
from sphinx.application import Sphinx

Page = tuple[str, dict[str, str], str]
linked: set[Path] = set()


def is_text(path: Path) -> bool:
    """Say whether a file is for reading. The files of a table are for downloading."""
    if path.parent.name == "tables":
        return False
    try:
        return "\0" not in path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return False


def page_name(app: Sphinx, path: Path) -> str:
    docname = app.env.path2doc(path)
    if docname in app.env.found_docs:
        return docname
    return f"files/{path.relative_to(app.srcdir).as_posix()}"


def link_to_pages(app: Sphinx, doctree: nodes.document) -> None:
    docname = app.env.docname
    kinds = addnodes.download_reference | addnodes.pending_xref
    for link in list(doctree.findall(lambda node: isinstance(node, kinds))):
        if link.get("reftype") != "myst":
            continue
        target = link["reftarget"]
        if link["refdomain"] == "doc":  # MyST has taken it for a page, and dropped the suffix
            if target in app.env.found_docs:
                continue
            path = Path(app.env.doc2path(target))
        else:
            path = Path(os.path.normpath(app.env.doc2path(docname).parent / target))
        # Whatever is left alone here is a download, or a broken link that Sphinx reports.
        if app.srcdir in path.parents and (path.is_dir() or is_text(path)):
            linked.add(path)
            uri = app.builder.get_relative_uri(docname, page_name(app, path))
            link.replace_self(nodes.reference("", "", *link.children, refuri=uri, internal=True))


def shown_entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__pycache")))


def folder_html(app: Sphinx, folder: Path) -> str:
    def item(path: Path) -> str:
        if path.is_dir():  # not into subfolders, since a store holds thousands of files
            return escape(f"{path.name}/")
        if is_text(path):
            uri = app.builder.get_relative_uri(page_name(app, folder), page_name(app, path))
        else:
            copy = Path(app.outdir, "files", path.relative_to(app.srcdir))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
            uri = quote(f"{folder.name}/{path.name}")
        return f'<a href="{uri}">{escape(path.name)}</a>'

    return f"<ul>{''.join(f'<li>{item(path)}</li>' for path in shown_entries(folder))}</ul>"


def file_html(path: Path) -> str:
    lexer = YamlLexer if path.suffix == ".cff" else find_lexer_class_for_filename(path.name)
    return highlight(path.read_text(encoding="utf-8"), (lexer or TextLexer)(), HtmlFormatter())


def collect_pages(app: Sphinx) -> Iterator[Page]:
    listed = {path for folder in linked if folder.is_dir() for path in shown_entries(folder)}
    for path in sorted(linked | set(filter(is_text, listed))):
        name = page_name(app, path)
        if name not in app.env.found_docs:
            title = escape(name.removeprefix("files/"))
            body = folder_html(app, path) if path.is_dir() else file_html(path)
            yield name, {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", link_to_pages, priority=400)  # before downloads are collected
    app.connect("html-collect-pages", collect_pages)
