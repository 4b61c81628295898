import csv
import dataclasses
import io
from pathlib import Path

import pandas as pd
import pytest
from helpers import tiny

from lihr_utils.report import plots, summaries, tables
from lihr_utils.runs.curve import outcome
from lihr_utils.runs.formats import Record
from lihr_utils.runs.run import Run
from lihr_utils.study import markup, style
from lihr_utils.study import study as study_module
from lihr_utils.study.folders import result_folders
from lihr_utils.study.grid import Arm
from lihr_utils.study.paper import paper_cell
from lihr_utils.study.study import Study


def made_up(fate):
    """A run with a budget of 5,000 that groks at step `fate`, or ends as `fate` says."""
    if fate == "not run":
        return Run(tiny(), None, None)
    grokked = isinstance(fate, int)
    loss = float("nan") if fate == "diverged" else 1.0
    rows = [{"step": fate if grokked else 5000, "test_acc": 0.995 if grokked else 0.5}]
    rows[0] |= {"train_loss": loss, "test_loss": loss}
    return Run(tiny(), None, Record(Path(), {"id": "x", "outcome": outcome(rows)}, rows))


def runs(*fates):
    return [made_up(fate) for fate in fates]


@pytest.mark.parametrize(
    ("fates", "cell", "ratio"),
    [
        ([1000], "1,000", "2.00"),
        ([1000, 2000, 3000], "2,000 ± 1,000", "4.00 ± 2.00"),
        ([1000, "censored"], "1,000; > 5,000", "2.00; > 10.00"),
        (["censored", "censored"], "> 5,000 (all)", "> 10.00 (all)"),
        ([1000, "diverged", "not run"], "1,000; diverged; not run", "2.00; diverged; not run"),
        (["not run", "not run"], "not run", "not run"),
    ],
)
def test_no_seed_is_dropped_or_taken_at_its_budget(fates, cell, ratio):
    assert summaries.steps_cell(runs(*fates)) == cell
    assert summaries.ratio_cell(runs(*fates), runs(400, 600)) == ratio


def test_there_is_no_ratio_to_a_censored_base():
    assert summaries.ratio_cell(runs(1000), runs(400, "censored")) == "no base"


@pytest.mark.parametrize(
    ("one", "other", "ending"),
    [
        ([600], [1000], "which is 40% fewer (one seed, so the spread is unknown)."),
        ([1000, 2000], [1500, 500], "which is 50% more; sooner in 1 and later in 1 of 2 seeds."),
        ([900, "censored"], ["censored"] * 2, "steps; sooner in 1 and later in 0 of 2 seeds."),
        ([900], ["not run"], "not run in full."),
    ],
)
def test_comparisons_say_what_the_runs_show(one, other, ending):
    assert summaries.compare("A", runs(*one), "B", runs(*other)).endswith(ending)


def test_the_papers_values_are_looked_up_as_printed():
    assert paper_cell(4, "add", "lihr_max") == "5,300 ± 500"
    assert paper_cell(1, "quad", "sam") == "2.9 ± 0.0"
    assert paper_cell(7, "mul", "lihr_rand", 0.4) == "6,800 ± 400"
    assert paper_cell(7, "quad", "lihr_rand", 0.6) == "did not grok"
    assert paper_cell(4, "sub", "dropout") == "—"


def test_text_stays_text_in_every_format():
    frame = pd.DataFrame({"name": ["=1+1", "a|b\n<i>*x*", r"\input{y}_5% $"], "n": [-1, 2, 3]})
    cells = list(csv.reader(io.StringIO(markup.to_csv(frame))))
    assert cells[1:3] == [["'=1+1", "-1"], ["a|b\n<i>*x*", "2"]]
    assert r"| a\|b &lt;i>\*x\* | 2 |" in markup.to_markdown(frame, "")
    assert r"\textbackslash{}input\{y\}\_5\% \$ & 3 \\" in markup.to_latex(frame, "")


@pytest.fixture
def study(tmp_path):
    return Study("smoke", {"methods": ["weight_decay", "lihr_rand"]}, True, "cpu", 1, tmp_path)


def test_seconds_from_two_machines_say_which(study):
    grid = study.grid(["add"], [Arm("weight_decay"), Arm("sam"), Arm("lihr_rand")])
    study.run("test", grid)

    def look_up(config):
        run = grid.look_up(config)
        if run.record:
            run.record["machine"]["hardware"] = f"CPU of {config.method}"
        return run

    frame = tables.steps_table(dataclasses.replace(grid, look_up=look_up))
    assert frame["Timed on"].tolist() == ["CPU of weight_decay", "—", "CPU of lihr_rand"]


def test_a_grid_shows_its_runs_its_gaps_and_its_leaks(study):
    leaking = Arm("lihr_rand", partners="orbit")
    grid = study.grid(["add"], [Arm("weight_decay"), Arm("sam"), leaking])
    study.run("test", grid)
    frame = tables.steps_table(grid)
    assert frame["Steps to 99%"].tolist() == ["> 15 (all)", "not run", "> 15 (all)"]
    assert frame["Paper"].tolist() == ["15,000 ± 1,000", "16,000 ± 2,000", "—"]
    assert "leaks 4" in frame["Method"][2]
    ends = frame["Ends at"][0].split("; ")
    for shown, run in zip(ends, grid.runs("add", grid.arms[0]), strict=True):
        task = run.config.build_task()
        right = run.model()(task.test_inputs).argmax(dim=1) == task.test_labels
        assert shown == f"{right.float().mean():.0%}"
    assert frame["Ends at"][1] == "—"
    assert "Timed on" not in frame

    study.table("steps", frame, "Steps.", grid)
    for kind in ("csv", "md", "tex"):
        text = (study.folders.tables / f"steps.{kind}").read_text(encoding="utf-8")
        assert "smoke with methods" in text
        assert "seeds 0, 1" in text

    curves = plots.held_out_curves(grid, "add").axes[0].lines
    drawn = [run for arm in (grid.arms[0], leaking) for run in grid.runs("add", arm)]
    assert [list(line.get_ydata()) for line in curves] == [list(r.history.test_acc) for r in drawn]
    dots = plots.steps_to_grok(grid).axes[0]
    assert [line.get_marker() for line in dots.lines] == [">"] * 4
    assert [text.get_text() for text in dots.texts] == ["not run"]


def test_a_stamp_shows_and_drawing_repeats_byte_for_byte(study):
    def draw(meaningless):
        grid = study.grid(["add"], [Arm("sam")])
        return style.render(plots.steps_to_grok(grid), r"costs $\nothing$", meaningless)

    assert draw(False) == draw(False) != draw(True)


@pytest.mark.parametrize(
    ("train", "limit", "trains"),
    [("auto", 0, False), ("auto", 1e6, True), (True, 0, True), (False, 1e6, False)],
)
def test_a_notebook_starts_no_long_training_unasked(study, monkeypatch, train, limit, trains):
    monkeypatch.setattr(study_module, "UNASKED_SECONDS", limit)
    study.train, grid = train, study.grid(["add"], [Arm("weight_decay")], seeds=[0])
    study.run("test", grid)
    assert grid.runs("add", grid.arms[0])[0].status == ("censored" if trains else "not run")


def test_nothing_is_written_among_the_tracked_files_of_another_checkout(tmp_path):
    results = tmp_path.resolve() / "results"
    assert result_folders("small", results).runs == results / "small" / "runs"
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "run_all.sh").touch()
    folders = result_folders("small", results)
    assert folders.runs.parent == folders.tables.parent == results / "small" / "local"
    assert result_folders("quick", results).runs == results / "quick" / "runs"
