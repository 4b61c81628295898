"""A study: what it trains, what it plans, and the tables and figures that it saves."""

import csv
import io

import pandas as pd
import pytest
import torch
from helpers import assert_same_weights
from matplotlib import pyplot as plt

import lihr_utils as lihr
from lihr_utils.cli.planning import demand_of
from lihr_utils.cli.sources import NotebookError
from lihr_utils.runs import recording
from lihr_utils.study import markup
from lihr_utils.study import study as study_module
from lihr_utils.study.folders import result_folders


@pytest.fixture
def study(tmp_path):
    overrides = {"methods": ["weight_decay", "lihr_rand"]}
    return lihr.Study("smoke", overrides, True, "cpu", 1, tmp_path)


def test_a_study_returns_its_runs_its_gaps_and_its_leaks(study):
    leaking = lihr.Arm("lihr_rand", "Leaky", only_on=["add"], partners="orbit")
    runs = study.runs(["add", "sub"], ["sam", leaking], seeds=[1])
    assert runs[["task", "arm", "seed", "status"]].to_numpy().tolist() == [
        ["add", "SAM", 1, "not run"],
        ["add", "Leaky", 1, "censored"],
        ["sub", "SAM", 1, "not run"],
    ]
    run = runs["run"][1]
    task = run.config.build_task()
    right = run.model()(task.test_inputs).argmax(dim=1) == task.test_labels
    assert runs["test_acc"][1] == pytest.approx(right.float().mean().item())
    assert runs["leak"].tolist() == [0, lihr.leakage(task, "orbit").held_out, 0]
    assert study.palette["Leaky"] == study.palette["lihr_rand"] != study.palette["SAM"]
    with pytest.warns(UserWarning, match="retraining"):
        assert_same_weights(run.config.build_model(), run.model(0))
    assert study.runs("add", []).empty


@pytest.mark.parametrize(
    ("train", "limit", "trains"),
    [("auto", 0, False), ("auto", 1e6, True), (True, 0, True), (False, 1e6, False)],
)
def test_a_notebook_starts_no_long_training_unasked(study, monkeypatch, train, limit, trains):
    monkeypatch.setattr(study_module, "UNASKED_SECONDS", limit)
    study.train = train
    assert study.runs("add", "weight_decay", 0, stored_only=True)["status"].item() == "not run"
    status = study.runs("add", "weight_decay", 0)["status"].item()
    assert status == ("censored" if trains else "not run")


def test_the_advice_on_long_training_works_when_followed(study, monkeypatch, capsys):
    monkeypatch.setattr(study_module, "UNASKED_SECONDS", 0)
    study.train = "auto"
    study.runs("add", "weight_decay", 0)
    exec(capsys.readouterr().err.split("`")[1], {"study": study})
    assert study.runs("add", "weight_decay", 0)["status"].item() == "censored"


def test_an_interruption_takes_one_line_and_training_then_resumes(study, monkeypatch, capsys):
    monkeypatch.setattr(recording, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(recording, "REPORT_EVERY_SECONDS", 0)
    seen = []

    def interrupt_once(config, row):
        seen.append(row["step"])
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        study.runs("add", "weight_decay", 0, on_eval=interrupt_once)
    (line,) = caught.value._render_traceback_()
    assert "The work is kept" in line
    run = study.runs("add", "weight_decay", 0, on_eval=interrupt_once)["run"].item()
    assert "Resuming 1 of them" in capsys.readouterr().err
    steps = run.history["step"].tolist()
    assert seen == steps[:2] + steps  # a resumed run starts with its earlier rows


def test_a_saved_table_holds_numbers_and_says_where_it_is_from(study, capsys):
    runs = study.runs("add", ["weight_decay", "sam"])
    numbers = pd.DataFrame({"arm": ["A", "B"], "mean": [12345.0, None], "share": [-0.001, -0.25]})
    study.table("steps", numbers.set_index("arm"), "Steps.", runs, formats={"share": "{:.0%}"})
    saved = pd.read_csv(study.folders.tables / "steps.csv")
    pd.testing.assert_frame_equal(saved.drop(columns="source"), numbers)
    for kind in ("csv", "md", "tex"):
        text = (study.folders.tables / f"steps.{kind}").read_text(encoding="utf-8")
        assert "smoke with methods" in text
        assert "seeds 0, 1; 2 of 4 runs not run" in text
    shown = (study.folders.tables / "steps.md").read_text(encoding="utf-8")
    assert "| A | 12,345 | 0% |\n| B | — | −25% |" in shown
    with pytest.raises(ValueError, match="plain file name"):
        study.table("../steps", numbers, "Steps.", runs)


def test_a_figure_is_saved_closed_and_stamped_with_each_profile(study, capsys):
    committed = study.published("paper").runs("add", "weight_decay")
    assert set(committed["status"]) == {"grokked"}
    own = study.runs("add", "sam")
    study.figure("both", axes := lihr.plot_curves(committed), [committed, own])
    assert {path.name for path in study.folders.figures.iterdir()} == {"both.png", "both.pdf"}
    assert not plt.fignum_exists(axes.figure.number)
    assert "Profile paper; seeds 0, 1, 2" in (stamp := capsys.readouterr().out)
    assert "seeds 0, 1; not run at all" in stamp


def test_other_settings_than_the_committed_ones_are_pointed_out(study):
    assert "The text describes the committed results" in str(study)
    assert "The text describes" in str(lihr.Study("small", {"lr": 0.01}))
    assert str(lihr.Study("small")) == "Profile small."


def test_text_stays_text_in_every_format():
    frame = pd.DataFrame({"name": ["=1+1", "a|b\n<i>*x*", r"\input{y}_5% $"], "n": [-1, 2, 3]})
    cells = list(csv.reader(io.StringIO(markup.to_csv(frame))))
    assert cells[1:3] == [["'=1+1", "-1"], ["a|b\n<i>*x*", "2"]]
    assert r"| a\|b &lt;i>\*x\* | 2 |" in markup.to_markdown(frame, "")
    assert r"\textbackslash{}input\{y\}\_5\% \$ & 3 \\" in markup.to_latex(frame, "")


def test_accuracies_and_answers_of_a_text_run_are_those_of_its_model(study):
    runs = study.runs("text_add", "weight_decay", 0)
    run, answers = runs["run"].item(), lihr.answers(runs)
    task = run.config.build_task()
    held_out = answers[answers["split"] == "test"]
    right = run.model()(task.test_inputs).argmax(dim=1) == task.test_labels
    assert held_out["correct"].tolist() == right.tolist()
    assert torch.equal(torch.tensor(held_out["b"].tolist()), task.test_inputs[:, 2])
    scores = lihr.accuracies(runs, trivial=True).set_index("arm")
    by_domain = answers.groupby(answers["split"] == "ood")["correct"].mean()
    assert scores.loc["Weight decay", ["all_acc", "ood_acc"]].tolist() == by_domain.tolist()
    assert scores.loc["(Memoriser)", "train_acc"] == 1


def notebook(folder, *cells):
    (source := folder / "99_mine.py").write_text("".join(f"# %%{cell}\n\n" for cell in cells))
    return source


PLAN = ' tags=["hide-input", "plan"]\n'
ASKING = "runs = study.runs('add', ['sam', 'nso'], [0])"


@pytest.mark.parametrize(
    "start",
    [
        "import lihr_utils as lihr; study = lihr.Study('smoke', results=results)",
        "from lihr_utils import Study as S; study = S(results=results, profile='smoke')",
    ],
)
def test_planning_finds_runs_however_the_study_is_imported_and_writes_nothing(start, tmp_path):
    drawing = "study.table('t', runs, 'Runs.', runs)\nstudy.published('paper').runs('add', 'sam')"
    source = notebook(tmp_path, PLAN + start, PLAN + ASKING, PLAN + drawing, "\n1 / 0")
    demand = demand_of(source, {"results": tmp_path / "results"})
    assert [config.method for config in demand.runs.values()] == ["sam", "nso"]
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("cells", "message"),
    [([PLAN + "pass", "\n" + ASKING], "line 5: .* needs the tag"), ([PLAN + "pass"], "a Study")],
)
def test_planning_raises_rather_than_find_nothing(cells, message, tmp_path):
    with pytest.raises(NotebookError, match=message):
        demand_of(notebook(tmp_path, *cells), {})


def test_nothing_is_written_among_the_tracked_files_of_another_checkout(tmp_path):
    results = tmp_path.resolve() / "results"
    assert result_folders("small", results).runs == results / "small" / "runs"
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "run_all.sh").touch()
    folders = result_folders("small", results)
    assert folders.runs.parent == folders.tables.parent == results / "small" / "local"
    assert result_folders("quick", results).runs == results / "quick" / "runs"
