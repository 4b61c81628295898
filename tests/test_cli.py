"""The command as users run it. These tests execute every notebook at the `smoke` profile."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import zipfile

import jupytext
import nbformat
import pandas as pd
import psutil
import pytest
import torch
from helpers import PROJECT, is_alive, python_path, started, wait_for

import lihr_utils as lihr
from lihr_utils import cli
from lihr_utils.cli import executing as notebooks
from lihr_utils.cli.executing import execute
from lihr_utils.cli.publish import own_profile, publish_notebook
from lihr_utils.cli.side_by_side import can_run_side_by_side, side_by_side
from lihr_utils.cli.sources import NotebookError, notebook_sources
from lihr_utils.profiles import load_profile

SOURCES = notebook_sources()
WITHOUT_JUPYTER = """
import sys
sys.modules |= dict.fromkeys("papermill jupytext nbformat nbclient ipykernel IPython".split())
from lihr_utils.cli import main
sys.exit(main())
"""


def call(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def shown_by(source):
    """List the kind and name of each figure and table among a notebook's committed outputs."""
    cells = nbformat.read(source.with_suffix(".ipynb"), as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [each for out in outputs for each in out.get("metadata", {}).get("lihr", {}).items()]


def test_every_notebook_runs_from_a_wheel_in_an_awkward_place(tmp_path, real_device):
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=PROJECT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    foreign = tmp_path / "jupyter" / "kernels" / "python3"
    foreign.mkdir(parents=True)
    spec = {"argv": ["false"], "display_name": "Python 3", "language": "python"}
    (foreign / "kernel.json").write_text(json.dumps(spec))
    folder = tmp_path / "my {work} folder's"
    folder.mkdir()

    def command(verb, *start):
        return call(
            *(sys.executable, *start, verb, "--profile", "smoke", "--device", real_device),
            *("--workers", 1),
            HF_HUB_OFFLINE=1,
            HF_HUB_CACHE=tmp_path / "no models",
            cwd=folder,
            PYTHONPATH=python_path(tmp_path / "site"),
            JUPYTER_DATA_DIR=tmp_path / "jupyter",
            JUPYTER_PREFER_ENV_PATH=0,
        )

    # `lihr train` must find all that the notebooks will ask for.
    results = folder / "results" / "smoke"
    assert "remaining. About" in command("train", "-c", WITHOUT_JUPYTER).stderr
    assert [path.name for path in results.iterdir()] == ["runs"]
    done = command("run", "-m", "lihr_utils.cli")
    assert set(re.findall(r"(\d+) remaining", done.stderr)) == {"0"}

    # Whatever the committed notebooks show is saved under this profile too.
    for kind, name in {each for source in SOURCES for each in shown_by(source)}:
        for suffix in {"figure": ("png", "pdf"), "table": ("csv", "md", "tex")}[kind]:
            saved = (results / f"{kind}s" / f"{name}.{suffix}").exists()
            assert saved or name.startswith(("distilbert", "own_lora")), name  # they download
    for path in results.glob("tables/*.md"):
        assert "Profile " in path.read_text(encoding="utf-8")
    assert {run.record["machine"]["device"] for run in lihr.load_runs(results / "runs")} == {
        real_device.type
    }
    # The ledger finds what the other notebooks stored; `smoke` lacks further tasks and methods.
    ledger = pd.concat(map(pd.read_csv, (results / "tables").glob("claims_*.csv")))
    found = ledger.loc[ledger.verdict != "not run", "claim"]
    counts = {"T": 8, "C": 13, "S": 7}
    assert set(found) == {"T19", "T20", "T21", "T22", "T23"} | {
        f"{k}{i + 1}" for k, n in counts.items() for i in range(n)
    }
    assert all(path.read_text("utf-8").isascii() for path in results.glob("tables/*.tex"))
    assert "Warning" not in done.stderr
    last = (results / "notebooks" / "10_your_own_task.ipynb").read_text(encoding="utf-8")
    assert "This section is skipped: model='HuggingFaceTB/SmolLM2-135M' cannot be loaded" in last
    for source in SOURCES:
        notebook = nbformat.read(results / "notebooks" / f"{source.stem}.ipynb", as_version=4)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert notebook.metadata.kernelspec.name == "python3"
        assert any("image/png" in output.get("data", {}) for output in outputs)
        assert not any(output.get("name") == "stderr" for output in outputs)
        shown = json.dumps([output.get("data") for output in outputs])
        assert not re.search(r"\d (s|min|h) left", shown), "a progress bar was saved"


def test_exploring_leaves_git_clean_and_publish_promotes_only_the_profiles_runs(tmp_path):
    project = tmp_path / "project"
    for name in ("lihr_utils", "notebooks"):
        shutil.copytree(PROJECT / name, project / name, ignore=shutil.ignore_patterns("*.ipynb"))
    for name in ("run_all.sh", ".gitignore"):
        shutil.copy(PROJECT / name, project)
    (project / "README.md").write_text("![a figure](figures/grokking.png)")
    small = project / "lihr_utils" / "profiles" / "small.yaml"
    small.write_text("base: smoke\nmethods: [weight_decay]\nseeds: [0]\n")
    call("git", "init", "-q", cwd=project)
    call("git", "add", ".", cwd=project)

    def untracked():
        return set(call("git", "ls-files", "-o", "--exclude-standard", cwd=project).stdout.split())

    command, options = [sys.executable, "-m", "lihr_utils.cli"], ["--profile", "small", "--only", 1]
    call(*command, "run", *options, "--workers", 1, "-p", "seeds", "[0,1]", cwd=project)
    assert untracked() == set()

    done = call(*command, "publish", *options, cwd=project)
    assert '6 run(s) are not stored, and are published as "not run"' in done.stdout
    (run,) = lihr.load_runs(project / "results" / "small" / "runs")
    assert run.config.seed == 0
    published = {"figures/grokking.png", "notebooks/01_grokking_baselines.ipynb"}
    assert untracked() > published | {"results/small/tables/baselines.md"}
    assert not any(name.endswith("safetensors") for name in untracked())
    table = (project / "results" / "small" / "tables" / "baselines.md").read_text(encoding="utf-8")
    assert "with seeds" not in table
    assert "not run" in table


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_source_also_runs_as_a_plain_script_with_nothing_trained(source, tmp_path, capsys):
    text = source.read_text(encoding="utf-8").replace('train = "auto"', "train = False")
    text = text.replace("results = None", f"results = {str(tmp_path)!r}")
    (script := tmp_path / "script.py").write_text(
        re.sub(r'(?m)^profile = "\w+"', 'profile = "smoke"', text), "utf-8"
    )
    runpy.run_path(str(script))
    assert "not run" in capsys.readouterr().out
    assert not (tmp_path / "smoke" / "runs").exists()


def test_a_warning_in_a_notebook_reaches_the_terminal(tmp_path, capsys):
    header = SOURCES[0].read_text(encoding="utf-8").split("# %%")[0]
    code = "import warnings; from lihr_utils import screen\nscreen.relay_warnings()\n"
    (source := tmp_path / "99_warns.py").write_text(f"{header}# %%\n{code}warnings.warn('damaged')")
    execute(source, tmp_path, {})
    assert capsys.readouterr().err.count("Warning: damaged") == 1


@pytest.mark.timeout(180)
def test_a_notebook_full_of_controls_comes_to_its_end(tmp_path):
    header = SOURCES[0].read_text(encoding="utf-8").split("# %%")[0]
    control = "# %%\nfrom ipywidgets import interact\ninteract(lambda n: 'a' * n, n=50_000)\n"
    (source := tmp_path / "99_controls.py").write_text(f"{header}{control * 60}# %%\n6 * 7")
    assert '"42"' in execute(source, tmp_path, {}).read_text()


def test_the_kernels_own_log_stays_off_the_terminal(tmp_path, capfd):
    header = SOURCES[0].read_text(encoding="utf-8").split("# %%")[0]
    cell = "# %%\nget_ipython().kernel.log.error('a late interrupt')\n6 * 7"
    (source := tmp_path / "99_logs.py").write_text(header + cell)
    assert '"42"' in execute(source, tmp_path, {}).read_text()
    assert "a late interrupt" not in capfd.readouterr().err


def test_ctrl_c_ends_the_kernel_and_its_workers(tmp_path):
    arguments = ["run", "--profile", "smoke", "--device", "cpu", "--results", tmp_path]
    arguments += ["--only", "01", "-p", "max_steps", "1e6", "-p", "fixed_budget", "true"]
    with started("-m", "lihr_utils.cli", *arguments) as process:
        wait_for(lambda: list(tmp_path.rglob(".lock")))
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
        wait_for(lambda: not any(map(is_alive, children)), seconds=60)
    assert process.returncode == 130
    assert "interrupted" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "cell 2 raised ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", "its kernel died"),
    ],
)
def test_a_failing_notebook_is_named_and_earlier_outputs_are_kept(code, cause, tmp_path):
    header = SOURCES[0].read_text(encoding="utf-8").split("# %%")[0]
    source = tmp_path / "99_broken.py"
    source.write_text(f"{header}# %%\nprint(6 * 7)\n\n# %%\n{code}\n")
    (tmp_path / "99_broken.ipynb").write_text("the last good copy")
    with pytest.raises(NotebookError, match=f"99_broken: {cause}"):
        execute(source, tmp_path, {})
    assert (tmp_path / "99_broken.ipynb").read_text() == "the last good copy"
    assert '"42\\n"' in (tmp_path / "99_broken.failed.ipynb").read_text()


@pytest.mark.skipif(not can_run_side_by_side(), reason="notebooks run in turn on this system")
def test_side_by_side_overlaps_notebooks_and_stops_at_a_failure(tmp_path):
    one, other, broken, dying = (tmp_path / name for name in ("one", "other", "broken", "dying"))

    def run(source):
        if source == broken:
            raise NotebookError("broken: cell 1")
        if source == dying:
            os._exit(1)
        source.touch()
        wait_for(lambda: one.exists() and other.exists(), seconds=60)
        print(source.name, file=sys.stderr)

    printed = {source: text for source, text, _ in side_by_side(run, [one, other], 2)}
    assert printed == {one: "one\n", other: "other\n"}
    for source, cause in ((broken, "broken: cell 1"), (dying, "dying: the process")):
        with pytest.raises(NotebookError, match=cause):
            list(side_by_side(run, [source, tmp_path / "later"], 1))
    assert not (tmp_path / "later").exists()


@pytest.fixture
def executed(monkeypatch):
    calls = []
    monkeypatch.setattr(
        notebooks, "execute", lambda source, _, values: calls.append((source, values))
    )
    return calls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-p sigam 0.1", "unknown parameter 'sigam'. Did you mean 'sigma'?"),
        ("-p alpha 2", "alpha=2: must be a number in [0, 1]"),
        ("-p seeds [0,", "-p seeds, line 1: not valid YAML"),
        ("-p fresh_since 1e12", "in the past"),
        ("-p train maybe", "must be true or false"),
        ("-p tasks mul -p p 48", "must be prime"),
        ("-p width 2048 -p layers 24 -p p 997 -p batch_size 65536", "needs about"),
        ("-p model llama-3.2-1b -p batch_size 65536 -p p 997", "micro_batch_size"),
        ("-p model ./nowhere", "there is no folder with a config.json"),
        ("--profile quik", "Did you mean 'quick'?"),
        ("--profile missing.yaml", "no such file"),
        ("--only 01,77", "unknown notebook '77'"),
        ("--workers 0", "workers=0"),
        ("--backend stak", "Did you mean 'stack'?"),
        ("--backend {name:", "--backend, line 1: not valid YAML"),
        ("--device cuda", "CUDA is not available"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(
    arguments, message, executed, capsys, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["run", "--results", str(tmp_path), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not executed
    assert not list(tmp_path.iterdir())


def test_values_after_p_mean_what_they_say(executed, tmp_path):
    arguments = "--only 2 -p lr 1e-4 -p fixed_budget false -p seeds [0,1] -p train false"
    assert cli.main(["run", "--results", str(tmp_path), *arguments.split()]) == 0
    ((source, values),) = executed
    assert (source.stem, values["train"]) == ("02_lihr_training", False)
    assert values["overrides"] == {"lr": 0.0001, "fixed_budget": False, "seeds": [0, 1]}
    config = load_profile("quick", values["overrides"]).config("add", "sam", 0)
    assert config.run_id == load_profile("quick").config("add", "sam", 0, lr=0.0001).run_id


def test_a_failed_notebook_makes_the_command_fail(monkeypatch, capsys, tmp_path):
    def fail(*_):
        raise NotebookError("01_x: cell 3 raised")

    monkeypatch.setattr(notebooks, "execute", fail)
    assert cli.main(["run", "--results", str(tmp_path)]) == 1
    assert "01_x: cell 3 raised" in capsys.readouterr().err


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_notebook_declares_the_commands_parameters_and_matches_its_pair(
    source, executed, tmp_path
):
    cells = jupytext.read(source).cells
    (cell,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    declared = {}
    exec(cell.source, {}, declared)
    cli.main(["run", "--results", str(tmp_path)])
    assert declared.keys() - {"scratch", "tempfile", "time"} == executed[0][1].keys()  # the tour's

    paired = nbformat.read(source.with_suffix(".ipynb"), as_version=4).cells
    assert [cell.source for cell in paired] == [cell.source for cell in cells], "run lihr publish"
    assert all(cell.execution_count for cell in paired if cell.cell_type == "code")
    shown = json.dumps([cell.get("outputs") for cell in paired])
    assert f"Profile {own_profile(source)};" in shown


def test_a_published_notebook_does_not_depend_on_where_printed_text_was_cut(tmp_path):
    source, executed, v4 = tmp_path / "page.py", tmp_path / "ran.ipynb", nbformat.v4
    source.write_text("# %%\nreport()\n")
    one, two, three = (v4.new_output("stream", text=text) for text in "123")
    warning = v4.new_output("stream", name="stderr", text="careful")
    table = v4.new_output("display_data", {"text/plain": "table"})
    cell = v4.new_code_cell("report()", outputs=[one, two, warning, table, three])
    nbformat.write(v4.new_notebook(cells=[cell]), executed)
    publish_notebook(executed, source)
    (cell,) = nbformat.read(source.with_suffix(".ipynb"), as_version=4).cells
    assert [output.get("text") for output in cell.outputs] == ["12", "careful", None, "3"]
