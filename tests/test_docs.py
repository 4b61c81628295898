import json
import re

import pytest
from helpers import PROJECT

import lihr_utils as lihr
from lihr_utils.profiles import SETTINGS

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
REFERENCE = "".join(
    (PROJECT / "docs" / name).read_text(encoding="utf-8")
    for name in ("reference.md", "curvature.md", "language_models.md", "your_model.md")
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_covers_the_public_surface():
    for name in [*lihr.__all__, *lihr.RunConfig.model_fields]:
        assert re.search(rf"[`#] ?{name}\b", REFERENCE), name


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", REFERENCE, re.S), ids=len)
def test_the_references_examples_run(code):
    names = {}
    exec(code, names)
    assert names["lihr"] is lihr


def test_every_setting_of_a_profile_is_documented():
    text = REFERENCE + (PROJECT / "docs" / "running.md").read_text(encoding="utf-8")
    assert [name for name in SETTINGS if not re.search(rf"`{name}\b", text)] == []


def test_the_map_covers_the_paper_and_names_files_that_its_notebooks_draw():
    rows = re.findall(
        r"^\| (.+?) \|.*\(\.\./notebooks/(\w+)\.ipynb\) \| (.+) \|$",
        (PROJECT / "docs" / "paper_map.md").read_text(encoding="utf-8"),
        re.M,
    )
    for kind, count in (("Figure", 6), ("Table", 7)):
        named = " ".join(place for place, *_ in rows if place.startswith(kind))
        assert set(re.findall(r"\d", named)) == {str(n + 1) for n in range(count)}
    for _, notebook, names in rows:
        cells = json.loads((PROJECT / "notebooks" / f"{notebook}.ipynb").read_bytes())["cells"]
        notes = [out.get("metadata", {}) for cell in cells for out in cell.get("outputs", [])]
        shown = {name for note in notes for name in note.get("lihr", {}).values()}
        assert set(re.findall(r"`(\w+)`", names)) <= shown, notebook
