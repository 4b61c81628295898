import base64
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
from browser import LAPTOP, PHONE, chromium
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
[figure](../figures/figure_1a.png)
<!-- another marker -->
"""
BROKEN_TEX = ["a^b^c", r"\nosuchcommand"]
# MathJax draws a syntax error as merror, and an unknown command in red.
BAD_MATHS = """() => [...window.MathJax?.startup.document.math ?? []]
    .filter(item => /merror|fill="red"/.test(item.typesetRoot.innerHTML)).map(item => item.math)"""
# On a phone, code and formulas may scroll within their boxes.
TOO_WIDE = """async () => {
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    const boxes = innerWidth > 1000 ? ".table-wrapper, .math-wrapper, .cell pre" : ".table-wrapper";
    return [...document.querySelectorAll(`html, article, ${boxes}`)]
        .filter(box => box.scrollWidth > box.clientWidth + 1)
        .map(box => box.textContent.trim().split("\\n")[0].slice(0, 40));
}"""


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


def downloads(page, suffix):
    return [link for link in page.links if "_downloads/" in link and link.endswith(suffix)]


def build_with_new_pages(project):
    """Run build_site.sh in a copy that has one more page, and a notebook that must not be run."""
    left_out = shutil.ignore_patterns(
        *(".git", "*venv", ".*_cache", "__pycache__", "build", "quick", "smoke", "*.safetensors")
    )
    shutil.copytree(PROJECT, project, ignore=left_out, dirs_exist_ok=True)
    (project / "scripts" / "environment.sh").write_text(f"python={shlex.quote(sys.executable)}")
    (project / "docs" / "new.md").write_text(NEW_PAGE)
    table = pd.DataFrame([[AWKWARD, *[PROSE] * 9]] * 3, columns=list("ABCDEFGHIJ"))
    outputs = [
        nbformat.v4.new_output("display_data", {"text/markdown": text, "text/plain": "unseen"})
        for text in (to_markdown(table, "A caption"), f"- {markdown_text(AWKWARD)}")
    ]
    picture = base64.b64encode((PROJECT / "figures" / "figure_1a.png").read_bytes()).decode()
    about = {"lihr": {"figure": "picture"}, "image/png": {"alt": AWKWARD}}
    outputs.append(nbformat.v4.new_output("display_data", {"image/png": picture}, metadata=about))
    cells = [
        nbformat.v4.new_markdown_cell("# 99. A new notebook"),
        nbformat.v4.new_markdown_cell(" and ".join(f"${tex}$" for tex in BROKEN_TEX)),
        nbformat.v4.new_code_cell('profile = "small"', metadata={"tags": ["parameters"]}),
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
    assert front.links.index("docs/running.html") < front.links.index("docs/curvature.html")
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


def test_every_result_has_a_download_and_every_picture_a_description(site):
    for source in NOTEBOOKS:
        page, cells = (
            read(site / "notebooks" / f"{source.stem}.html"),
            nbformat.read(source, 4).cells,
        )
        outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
        tables = [
            o
            for o in outputs
            if re.search(r"^\| *:?---|<table", "".join(map(str, o.values())), re.M)
        ]
        assert len(downloads(page, ".csv")) == len(tables), source.stem
        assert len(downloads(page, ".png")) == sum("image/png" in o for o in outputs), source.stem
    for path in site.rglob("*.html"):
        for tag, attributes in read(path).tags:
            assert tag != "img" or len(attributes["alt"].split()) >= 5, (path.name, attributes)


def test_the_papers_tables_and_figures_stand_by_number_and_tables_download_as_numbers(site):
    page = read(site / "site" / "paper.html")
    sections = dict(re.findall(r"<h2>(.+?)<a(.*?)</section>", page.html, re.S))
    for kind, count, suffix in (("Table", 7, ".csv"), ("Figure", 6, ".png")):
        own = {title: html for title, html in sections.items() if title.startswith(kind)}
        assert set(re.findall(r"\d", " ".join(own))) == {str(n + 1) for n in range(count)}
        assert all(re.search(rf'_downloads/[^"]+{suffix}"', html) for html in own.values())

    files = {Path(link).stem: site / "site" / link for link in downloads(page, ".csv")}
    for number in (1, 2, 4, 5, 6, 7):
        numbers = pd.read_csv(files[f"table_{number}"]).select_dtypes("number")
        papers = numbers.filter(like="paper")
        assert set(papers.stack().dropna()) & set(lihr.paper_table(number)["paper"]), number
        assert numbers.drop(columns=papers.columns).nunique().max() > 3, number


def test_every_downloaded_table_has_numbers(site):
    tables = {path.name: pd.read_csv(path) for path in (site / "_downloads").rglob("*.csv")}
    assert len(tables) > 20
    assert [name for name, table in tables.items() if table.select_dtypes("number").empty] == []


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page()


def test_pages_fit_a_laptop_and_a_phone_and_draw_their_maths_from_disk(site, tab):
    asked, faults = [], []
    tab.on("request", lambda request: asked.append(request.url))
    pages = [path for name in ("notebooks", "docs", "site") for path in (site / name).iterdir()]
    for path in [site / "index.html", *pages]:
        tab.set_viewport_size(LAPTOP)
        tab.goto(path.as_uri())
        tab.evaluate("window.MathJax?.startup.promise")
        formulas = read(path).html.count('class="math notranslate')
        assert tab.locator("mjx-container").count() == formulas, path.name
        if read(path).html.count("<h2>") > 1:
            assert tab.locator(".toc-drawer").bounding_box()["x"] < LAPTOP["width"] - 200, path.name
        found = {"laptop": tab.evaluate(TOO_WIDE), "maths": tab.evaluate(BAD_MATHS)}
        tab.set_viewport_size(PHONE)
        found["phone"] = tab.evaluate(TOO_WIDE)
        faults += [(path.stem, kind, text) for kind, texts in found.items() for text in texts]
    planted = [("99_new", "laptop", "A")] + [("99_new", "maths", tex) for tex in BROKEN_TEX]
    assert faults == planted
    assert [url for url in asked if not url.startswith(("file:", "data:"))] == []


def test_set_up_is_folded_code_is_copied_and_a_picture_opens_at_full_size(site, tab):
    tab.set_viewport_size(LAPTOP)
    tab.goto((site / "notebooks" / "99_new.html").as_uri())
    assert "profile = " not in tab.locator("article").inner_text()
    tab.get_by_text("Show the parameters").click()
    assert "profile = " in tab.locator("article").inner_text()

    tab.evaluate("addEventListener('copy', event => window.copied = event.target.value)")
    tab.locator(".cell_input button.copybtn").last.click()
    assert tab.evaluate("window.copied") == "raise SystemExit"

    tab.get_by_alt_text(AWKWARD, exact=True).click()
    tab.wait_for_url("**/_images/picture.png")


def test_the_search_finds_a_function_by_what_it_does(site, tab):
    tab.goto((site / "search.html").as_uri() + "?q=Hessian+trace")
    tab.get_by_text("Search finished").wait_for()
    assert "lihr_utils.trace" in tab.locator("ul.search li > a").all_inner_texts()[:5]
