import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pandas as pd
import pytest
from filelock import FileLock
from helpers import PROJECT

import lihr_utils as lihr
from lihr_utils.study.markup import markdown_text, to_markdown

NOTEBOOKS = sorted((PROJECT / "notebooks").glob("*.ipynb"))
AWKWARD = r"$1 or $2 | *a* _b_ `c` [d](e) <i> &amp; \ ~~f~~ --flag {g}"
PROSE = "A sentence about as long as a claim of the paper, with the evidence for and against it."
NEW_PAGE = """# A new page

<!-- a marker -->
[front](../README.md) [heading](development.md#layout) [notebook](../notebooks/99_new.ipynb)
[licence](../LICENSE) [citation](../CITATION.cff) [code](../lihr_utils/noise.py)
[table](../results/small/tables/table_2.md) [folder](../results/small/tables/)
[figure](../figures/paper_size.png)
<!-- another marker -->
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.html, self.tags = path.read_text(encoding="utf-8"), []
        self.feed(self.html)
        self.ids = {attributes.get("id") for _, attributes in self.tags}
        self.links = [a["href"] for tag, a in self.tags if tag == "a" and "href" in a]
        self.resources = [
            attributes[name]
            for tag, attributes in self.tags
            for name in ("src", "href", "srcset", "data")
            if tag != "a" and name in attributes
        ]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


read = cache(Page)


def build_with_new_pages(project):
    """Run build_site.sh in a copy that has one more page, and a notebook that must not be run."""
    left_out = shutil.ignore_patterns(
        *(".git", "*venv", ".*_cache", "__pycache__", "build", "quick", "smoke", "*.safetensors")
    )
    shutil.copytree(PROJECT, project, ignore=left_out, dirs_exist_ok=True)
    (project / "scripts" / "environment.sh").write_text(f"python={shlex.quote(sys.executable)}")
    (project / "docs" / "new.md").write_text(NEW_PAGE)
    table = pd.DataFrame([[AWKWARD, *[PROSE] * 6]] * 3, columns=list("ABCDEFG"))
    outputs = [
        nbformat.v4.new_output("display_data", {"text/markdown": text, "text/plain": "unseen"})
        for text in (to_markdown(table, "A caption"), f"- {markdown_text(AWKWARD)}")
    ]
    cells = [
        nbformat.v4.new_markdown_cell("# 99. A new notebook"),
        nbformat.v4.new_code_cell("raise SystemExit", outputs=outputs),
    ]
    metadata = nbformat.read(NOTEBOOKS[0], as_version=4).metadata
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
    nbformat.write(notebook, project / "notebooks" / "99_new.ipynb")
    done = subprocess.run([project / "build_site.sh"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    project = shared / "a project with a site"
    with FileLock(shared / "site.lock"):  # one build serves all of xdist's workers
        if not (project / "built").exists():
            build_with_new_pages(project)
            (project / "built").touch()
    return project / "build" / "site"


def test_the_front_page_is_the_readme_and_leads_to_every_notebook_and_page(site):
    front = read(site / "index.html")
    sources = [*NOTEBOOKS, *(PROJECT / "docs").glob("*.md")]
    wanted = {f"{path.parent.name}/{path.stem}.html" for path in sources}
    assert wanted | {"notebooks/99_new.html", "docs/new.html", "site/api.html"} <= set(front.links)
    assert any(address.endswith(".png") for address in front.resources)
    assert "&lt;!--" not in front.html + read(site / "docs" / "new.html").html


def test_the_api_reference_has_the_public_names_and_no_others(site):
    page = read(site / "site" / "api.html")
    ids = filter(None, page.ids)
    names = {name.split(".")[1] for name in ids if name.startswith("lihr_utils.")}
    assert names == set(lihr.__all__)
    assert "held_out" in re.search(r'id="lihr_utils.LIHRTrainer".*?</dt>', page.html, re.S)[0]


def test_links_and_anchors_resolve(site):
    broken = []
    for path in site.rglob("*.html"):
        for address in {*read(path).links, *read(path).resources}:
            url = urlsplit(address)
            if url.scheme:
                continue
            target = Path(os.path.normpath(path.parent / unquote(url.path or path.name)))
            found = site in target.parents and target.is_file()
            if not found or (url.fragment and unquote(url.fragment) not in read(target).ids):
                broken.append((str(path.relative_to(site)), address))
    assert broken == []


def test_linked_text_files_and_folders_open_as_pages(site):
    links = read(site / "docs" / "new.html").links
    for name in ("LICENSE.html", "lihr_utils/noise.py.html", "results/small/tables.html"):
        assert f"../files/{name}" in links
    assert "Permission is hereby granted" in read(site / "files" / "LICENSE.html").html
    assert "<table" in read(site / "results" / "small" / "tables" / "table_2.html").html


def test_nothing_is_loaded_from_outside(site):
    addresses = [address for path in site.rglob("*.html") for address in read(path).resources]
    for path in site.rglob("*.css"):
        addresses += re.findall(r"(?:url\(|@import)[\s'\"]*([^\s'\")]+)", path.read_text("utf-8"))
    assert [address for address in addresses if urlsplit(address).netloc] == []


@pytest.mark.parametrize("source", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_keeps_its_maths_figures_and_tables(site, source):
    page, cells = read(site / "notebooks" / f"{source.stem}.html"), nbformat.read(source, 4).cells
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    prose = [cell.source for cell in cells if cell.cell_type == "markdown"]
    markdown = "\n\n".join([*prose, *(output.get("text/markdown", "") for output in outputs)])
    tags = [tag for tag, _ in page.tags]
    assert tags.count("img") >= sum("image/png" in output for output in outputs)
    assert tags.count("table") == len(re.findall(r"^\| *:?---", markdown, re.M))

    markdown = re.sub(r"```.*?```|`[^`\n]*`|<span>\$</span>", "", markdown, flags=re.S)
    formulas = re.findall(r"\$\$[^$]+\$\$|\$[^$]+\$", markdown)
    assert page.html.count('class="math notranslate') == len(formulas)
    assert not formulas or any("tex-svg" in address for address in page.resources)


def test_escaped_text_in_an_output_stays_text(site):
    html = read(site / "notebooks" / "99_new.html").html
    text = AWKWARD.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert html.count(f"<p>{text}</p></td>") == 3
    assert f"<li><p>{text}</p></li>" in html
    assert re.search(r'<table class="[^"]*\bwide\b', html)


def test_chromium_draws_the_maths_from_disk(site, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("Chromium is not on PATH")
    pages = [site / "notebooks" / f"{source.stem}.html" for source in NOTEBOOKS]
    # One page's frame around every notebook's formulas, since each start takes seconds.
    pattern = r'<(?:span|div) class="math notranslate.*?</(?:span|div)>'
    formulas = [found for path in pages for found in re.findall(pattern, read(path).html, re.S)]
    broken = [rf'<span class="math">\({tex}\)</span>' for tex in ("a^b^c", r"\nosuchcommand")]
    frame = next(path for path in pages if re.search(pattern, read(path).html, re.S))
    html = read(frame).html.replace("<head>", f'<head><base href="{frame.as_uri()}">')
    html = re.sub(r"<article.*</article>", lambda _: "".join(formulas + broken), html, flags=re.S)
    (tmp_path / "maths.html").write_text(html, encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"),
        *("--virtual-time-budget=10000", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [browser, *flags, (tmp_path / "maths.html").as_uri()]
    drawn = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    # MathJax draws a syntax error as merror, and an unknown command in red.
    pictures = re.findall(r"<mjx-container.*?</mjx-container>", drawn, re.S)
    assert len(pictures) == len(formulas + broken), "MathJax did not run, or a brace is unmatched"
    failed = [
        formula
        for formula, picture in zip(formulas + broken, pictures, strict=True)
        if "merror" in picture or 'fill="red"' in picture
    ]
    assert failed == broken
