"""The notebooks in a real JupyterLab, started by open_lab.sh in a copy of the project."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from browser import chromium
from helpers import PROJECT

NOTEBOOK = "notebooks/10_your_own_task.ipynb"
SHOWN = "window.jupyterapp?.shell.currentWidget"
OPEN = "path => jupyterapp.serviceManager.contents.get(path)"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    project = home / "a project"
    for folder in ("notebooks", "docs", "scripts"):
        shutil.copytree(PROJECT / folder, project / folder, ignore=shutil.ignore_patterns(".*"))
    shutil.copy(PROJECT / "open_lab.sh", project)
    (project / "scripts" / "environment.sh").write_text(f"python={shlex.quote(sys.executable)}")
    own = {f"JUPYTER_{kind}_DIR": str(home / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    flags += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    with chromium() as browser:
        server = subprocess.Popen([project / "open_lab.sh", *flags], env=os.environ | own, cwd=home)
        try:
            while not list((home / "RUNTIME").glob("jpserver-*-open.html")):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            about = json.loads(next((home / "RUNTIME").glob("jpserver-*.json")).read_text())
            page = browser.new_page()
            page.goto(f"{about['url']}lab/tree/{NOTEBOOK}?token={about['token']}")
            page.wait_for_function(f"{SHOWN}?.model?.metadata.language_info?.version")
            yield SimpleNamespace(page=page, project=project, url=about["url"])
        finally:
            server.terminate()
            server.wait()


def test_jupyterlab_starts_at_the_tour_saves_notebooks_unchanged_and_opens_the_manual(lab):
    start = lab.page.request.get(lab.url, max_redirects=0).headers["location"]
    assert start.startswith("/lab/tree/notebooks/00_tour.ipynb")

    saved = lab.project / NOTEBOOK
    before = saved.stat().st_mtime_ns
    lab.page.evaluate(f"{SHOWN}.context.save()")
    assert saved.stat().st_mtime_ns > before
    # The others go through the server alone, which is where Jupytext joins and parts a pair.
    for path in (lab.project / "notebooks").glob("*.ipynb"):
        save = f"({OPEN})(path).then(model => jupyterapp.serviceManager.contents.save(path, model))"
        lab.page.evaluate(f"path => {save}", f"notebooks/{path.name}")
    for path in (lab.project / "notebooks").glob("[0-9]*.*"):
        assert path.read_bytes() == (PROJECT / "notebooks" / path.name).read_bytes(), path.name

    lab.page.evaluate(f"{SHOWN}.content.scrollToItem({SHOWN}.content.widgets.length - 1)")
    lab.page.locator("a[href*='docs/your_model.md']").last.click()
    lab.page.locator(".jp-MarkdownViewer h1").wait_for()
    assert lab.page.evaluate(f"{SHOWN}.context.path") == "docs/your_model.md"

    check_which_file_of_a_pair_wins(lab)


def check_which_file_of_a_pair_wins(lab):
    """As docs/running.md says."""
    notebook = lab.project / NOTEBOOK
    source = notebook.with_suffix(".py")
    source.write_text(source.read_text("utf-8") + "\n# %%\nedited = True\n", "utf-8")
    assert lab.page.evaluate(OPEN, NOTEBOOK)["content"]["cells"][-1]["source"] == "edited = True"
    os.utime(source, (0, notebook.stat().st_mtime - 60))
    with pytest.raises(Exception, match="is more recent than"):
        lab.page.evaluate(OPEN, NOTEBOOK)
    source.touch()
    assert lab.page.evaluate(OPEN, NOTEBOOK)["content"]["cells"][-1]["source"] == "edited = True"
