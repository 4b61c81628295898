"""Notebooks 01 and 02: their text against the committed runs, their plan and their code."""

import ast
import re
from functools import cache
from itertools import cycle, product
from statistics import fmean, geometric_mean

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PROJECT, published, says, tiny
from scipy.stats import binomtest

import lihr_utils as lihr
from lihr_utils.cli.planning import demand_of
from lihr_utils.profiles import load_profile
from lihr_utils.profiles.paper_queue import transformer_queue
from lihr_utils.runs.trainer import Trainer

SOURCE = PROJECT / "notebooks" / "02_lihr_training.py"
BASIC, QUADRATICS = ["add", "sub", "mul", "div"], ["quad", "quad_asym"]


@cache
def runs(profile, method, task="add"):
    return lihr.Study(profile, train=False).runs(task, method, stored_only=True)


@cache
def leaking_on_the_quadratic():
    arm = lihr.Arm("lihr_rand", partners="orbit")
    return lihr.Study("paper", train=False).runs("quad", arm, stored_only=True)


def mean(profile, method, task="add", column="steps_to_99"):
    return runs(profile, method, task)[column].mean(skipna=False)


def against_decay(profile, method, task="add"):
    return lihr.compare(runs(profile, method, task), runs(profile, "weight_decay", task))


def test_the_paper_profile_plans_the_whole_queue(tmp_path):
    parameters = {"profile": "paper", "overrides": {}, "train": False, "device": "cpu"}
    parameters |= {"workers": 1, "results": tmp_path, "fresh_since": 0.0, "backend": "local"}
    queue = transformer_queue(load_profile("paper"))
    queued = {config.run_id for part in queue.values() for config in part}
    assert len(queued) > 200
    assert queued <= demand_of(SOURCE, parameters).runs.keys()


def test_the_seeds_that_the_evidence_page_counts():
    arms = {lihr.Arm(method).label: method for method in load_profile("paper").methods}
    arms["LIHR-RAND with the leak"] = lihr.Arm("lihr_rand", partners="orbit")
    arms["LIHR-RAND with random partners"] = lihr.Arm("lihr_rand", partners="random")
    arms["Noise alone"] = lihr.Arm("lihr_rand", alpha=0.0)
    page = (PROJECT / "docs" / "evidence.md").read_text(encoding="utf-8")
    study = lihr.Study("paper", train=False)
    tasks = ["add", "mul", "quad", "sub", "div"]
    for names, *counts in re.findall(r"^\| (.+)" + r" \| (\d|not run)" * len(tasks), page, re.M):
        for name in names.split(", "):
            own = study.runs(tasks, arms.pop(name), range(10), stored_only=True)
            stored = (own.status != "not run").groupby(own.task).sum()[tasks]
            assert [str(count or "not run") for count in stored] == counts, name
    assert list(arms.values()) == ["mixup"]


def test_grok_transfer_is_as_good_as_its_first_network():
    stored = pd.concat(runs("small", "grok_transfer", t) for t in load_profile("small").tasks)
    learnt = np.array([run.record["pretraining"]["validation_acc"] >= 0.7 for run in stored.run])
    fails = stored[stored.steps_to_99.isna()].task.value_counts()
    assert stored[learnt].steps_to_99.notna().all()
    assert fails.to_dict() == {"add": 1, "sub": 1, "mul": 1, "quad": 3, "quad_asym": 3}
    says(
        "docs/deviations.md",
        f"all {learnt.sum()} runs whose MLP",
        f"{fails.sum()} of the other {(~learnt).sum()} do not",
    )


def shown_function(name, *helpers):
    nodes = ast.parse(SOURCE.read_text(encoding="utf-8")).body
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    functions = [node for node in nodes if getattr(node, "name", "") in (name, *helpers)]
    names = {"Subject": lihr.Subject, "Batch": tuple}
    exec("\n".join(map(ast.unparse, imports + functions)), names)
    return names[name]


def test_the_lines_that_are_shown_give_the_librarys_gradient():
    shown, library = (Trainer(tiny(method="lihr_rand"), torch.device("cpu")) for _ in range(2))
    step = shown.next_step()
    batch = step.inputs, step.draw_partners(), step.labels
    shown_function("lihr_gradient")(shown.model, batch, step.noise_generator)
    library.rule(library.next_step())
    torch.testing.assert_close(*([w.grad for w in each.parameters] for each in (shown, library)))


def test_the_terms_that_are_measured_add_up_to_frob_sams_gradient():
    trainer = Trainer(tiny(method="frob_sam"), torch.device("cpu"))
    step, subject = trainer.next_step(), lihr.Subject(trainer.model, trainer.config, trainer.device)
    batch = step.inputs, step.labels
    _, plain = shown_function("loss_and_gradient")(subject, batch)
    term = shown_function("penalty_term", "loss_and_gradient")(subject, batch, step.noise_generator)
    trainer.rule(trainer.next_step())
    library = torch.cat([w.grad.flatten() for w in trainer.parameters])
    assert (library - plain - term).norm() < 0.01 * term.norm()


def test_the_measure_of_frob_sams_term_on_a_term_that_is_known():
    config = tiny(batch_size=1000, max_steps=20, lr=3e-3, weight_decay=0.0)
    plain, other = (
        Trainer(config.replace(method=name), torch.device("cpu"))
        for name in ("weight_decay", "frob_sam")
    )
    plain.run(lambda: None)
    before, after = (plain.curve[index]["train_acc"] for index in (0, -1))
    assert before < after < 1
    subject = lihr.Subject(other.model, other.config, other.device)
    measure = shown_function("penalty_noise", "accuracy_after", "loss_and_gradient")
    shown = measure.__globals__

    def measured(*factors):
        factor = cycle(factors)
        shown["penalty_term"] = lambda s, b, _: next(factor) * shown["loss_and_gradient"](s, b)[1]
        return measure(subject, draws=4, steps=20)

    cancelling = measured(-1)
    assert cancelling["with_term"] == pytest.approx(before)
    assert cancelling["without_term"] == pytest.approx(after)
    assert before < cancelling["random_sign"] < after
    assert cancelling["cosine"] == pytest.approx(1, abs=1e-3)
    alternating = measured(1, -7)
    assert [alternating["size"], alternating["cosine"]] == pytest.approx([5, -1 / 3], abs=1e-3)


@pytest.mark.parametrize("name", BASIC)
def test_on_the_basic_operations_an_orbit_is_all_inputs_of_one_label(name):
    task, generator = lihr.modular_task(name, p=7), torch.Generator().manual_seed(0)
    inputs = torch.cat([task.train_inputs, task.test_inputs])
    for label in range(7):
        alike = inputs[task.label(inputs) == label]
        orbits = [task.transform(x.repeat(200, 1), generator).unique(dim=0) for x in alike]
        distinct = {str(orbit.tolist()) for orbit in orbits}
        assert len(distinct) == (3 if (name, label) == ("mul", 0) else 1)


def test_the_share_of_same_label_partners_in_the_orbit():
    shares = published("same_label").set_index("task").share
    assert list(shares[["a + b", "a − b", "a / b"]]) == [1, 1, 1]
    assert shares.filter(like="²").max() < 0.2
    # Products of 0 are (0, b), (a, 0) and (0, 0); every other label is one orbit.
    x = lihr.modular_task("mul", p=97).train_inputs
    a, b = x[:, 0] == 0, x[:, 2] == 0
    orbits = [int(each.sum()) for each in (a & ~b, b & ~a, a & b)]
    outside = sum(orbits) - sum(size**2 for size in orbits) / sum(orbits)
    assert shares["a × b"] == pytest.approx(1 - outside / len(x))
    says("02", f"agree {shares['a × b']:.1%} of the time")


def test_the_delay():
    fit, grok = (mean("paper", "weight_decay", column=f"steps_to_{goal}") for goal in ("fit", 99))
    says("01", f"half at step {fit:,.0f}, and the other half at step {grok:,.0f}")
    says("01", f"it is {grok - fit:,.0f} steps long")


def test_the_race_over_eight_seeds():
    study = lihr.Study("paper", train=False)
    race = study.runs("add", ["lihr_rand", "weight_decay"], range(8), stored_only=True)
    means = race.groupby("method")[["steps_to_fit", "steps_to_99"]].mean()
    later, sooner = (means.loc["lihr_rand"] - means.loc["weight_decay"]).round(-2) * [1, -1]
    says("02", f"about {later:,.0f} steps later, and groks about {sooner:,.0f} steps sooner")
    ours, plain = means.steps_to_99
    says("02", f"in {ours:,.0f} steps where weight decay takes {plain:,.0f}")


def test_the_norm():
    for run in runs("paper", "weight_decay").run:
        until_grokking = run.history[run.history.step <= run.steps_to_grok]
        assert until_grokking.weight_norm.is_monotonic_decreasing
    later = []
    for run in runs("small", "weight_decay").run:
        norm = run.history.set_index("step").weight_norm
        assert norm[0] - norm[1500] > 0.9 * (norm[0] - norm.min())
        later += norm.loc[1500 : run.steps_to_grok].tolist()
    says("01", "over by step 1,500", f"wanders between {min(later):.0f} and {max(later):.0f}")


def test_the_baselines():
    nso, transfer = mean("paper", "nso"), mean("paper", "grok_transfer")
    says("01", f"it takes {nso:,.0f} steps", f"smaller network {transfer:,.0f}")
    assert against_decay("paper", "nso").sooner == against_decay("small", "nso").sooner == 3
    assert against_decay("paper", "sam").later == against_decay("paper", "frob_sam").later == 3
    slow, usual = (runs("paper", method).steps_to_fit for method in ("frob_sam", "weight_decay"))
    says("01", f"needs {slow.min():,.0f} steps or more", f"needs {usual.max():,.0f} at most")
    theirs = lihr.paper_table(4).query("task == 'add'").set_index("method").paper
    says("01", f"saves {against_decay('paper', 'nso').saving:.0%} of the steps at full size")
    says("01", f"{1 - theirs.nso / theirs.weight_decay:.0%} in the paper")
    says("01", f"{theirs.grok_transfer / transfer:.1f} times as fast")
    perfect = runs("paper", "grok_transfer").steps_to_100.mean(skipna=False)
    says("01", f"or {theirs.grok_transfer / perfect:.1f} times if we too count to 100%")
    first = [run.record["pretraining"]["steps"] for run in runs("paper", "grok_transfer").run]
    says("01", f"the {min(first):,} to {max(first):,} of its tiny network")
    assert runs("small", "grok_transfer").steps_to_99.isna().sum() == 1
    for profile in ("paper", "small"):
        plain = runs(profile, "weight_decay").steps_to_99
        for method in ("dropout", "data_aug"):
            assert abs(mean(profile, method) - plain.mean()) < plain.std()


def test_figure_2():
    methods = ["weight_decay", "dropout", "sam"]
    to_95 = [mean("small", method, "quad", "steps_to_95") for method in methods]
    says("01", f"95% after {min(to_95):,.0f} to {max(to_95):,.0f} steps")
    for method in methods:
        assert runs("small", method, "quad").query("status == 'censored'").seed.tolist() == [2]
    config = runs("small", "sam", "quad").run[0].config
    for page in ("01", "02"):
        says(page, f"{config.lr / lihr.RunConfig().lr:.0f} times the paper's learning rate")
    says("01", f"among {len(config.build_task().test_inputs)} held-out pairs")
    assert [runs("paper", method, "quad").steps.count() for method in methods] == [3, 3, 3]


def test_dropout_on_the_quadratic_at_full_size():
    dropout, decay = (runs("paper", method, "quad") for method in ("dropout", "weight_decay"))
    for run in dropout.itertuples():
        assert run.run.history.query(f"step >= {run.steps_to_fit}").train_acc.min() >= 0.99
    assert dropout.steps_to_99.isna().all()
    slow, fast = (
        f"{each.steps_to_95.min(skipna=False):,.0f} to {each.steps_to_95.max():,.0f}"
        for each in (dropout, decay)
    )
    says("01", f"after {slow} steps, against weight decay's {fast}")
    theirs = lihr.paper_table(4).query("task == 'quad' and method == 'dropout'").paper.item()
    learnt = published("quadratic_symmetries").query("arm == 'Dropout'")
    assert len(learnt) == 3
    says(
        "02",
        f"{dropout.steps.min():,.0f} steps under any seed, where the paper's takes {theirs:,.0f}",
        f"the negative is {learnt.negative.min():.2f} to {learnt.negative.max():.2f}",
        f"still miss {learnt.with_2_wrong.sum() / learnt.with_2.sum():.0%} of the pairs",
    )


def test_sam_on_the_quadratic_at_full_size():
    sam = runs("paper", "sam", "quad")
    assert lihr.compare(sam, runs("paper", "weight_decay", "quad"), 0.95).later == 3
    for run in sam.itertuples():
        assert run.run.history.query(f"step >= {run.steps_to_fit}").train_acc.min() >= 0.99
    slow, short, fast = sam.itertuples()
    pairs = len(short.run.config.build_task().test_inputs)
    assert round((1 - short.run.history.test_acc.max()) * pairs) == int(0.01 * pairs) + 1
    theirs = lihr.paper_table(4).query("task == 'quad'").set_index("method").paper
    says(
        "01",
        f"after {sam.steps_to_95.min():,.0f} to {sam.steps_to_95.max():,.0f} steps",
        f"after {slow.steps_to_99:,.0f} and {fast.steps_to_99:,.0f}, where the paper's SAM takes",
        f"SAM takes {theirs.sam:,.0f}",
        f"short of it in {short.steps:,.0f} steps",
    )
    least = 1 - geometric_mean(
        runs("paper", "lihr_max", "quad").steps_to_99 / sam.steps_to_99.fillna(sam.steps)
    )
    says(
        "02",
        f"{fast.steps_to_99:,.0f} and {slow.steps_to_99:,.0f} steps, and the paper has",
        f"steps, and the paper has {theirs.sam:,.0f}",
        f"least {least:.0%} of its steps, and the paper has {1 - theirs.lihr_max / theirs.sam:.0%}",
    )


def test_frob_sam_on_the_quadratic_at_full_size():
    stalled = runs("paper", "frob_sam", "quad")
    assert stalled.best_train_acc.max() < 0.7
    for run in stalled.run:
        assert 0.4 < run.history.query("step >= 5000").train_acc.median() < 0.6
    early, last = published("frob_sam_noise").itertuples()
    assert max(abs(early.cosine), abs(last.cosine)) < 0.05
    assert [early.with_term, early.random_sign] == pytest.approx([0.5, 0.5], abs=0.1)
    assert last.size < 1
    assert last.without_term - last.train_acc < 0.05
    for easier in pd.concat(runs("paper", "frob_sam", t) for t in ("add", "mul")).itertuples():
        history = easier.run.history.set_index("step")
        assert history.train_acc[early.step] == pytest.approx(0.5, abs=0.1)
        assert history.test_acc[easier.steps_to_fit] > 0.93
    says(
        "02",
        f"At step {early.step:,} the term is {early.size:.1f} times as large",
        f"rises to {early.without_term:.0%} in 500 steps",
        "with over 93% of the held-out pairs right",
    )
    theirs = lihr.paper_table(4).query("task == 'quad' and method == 'frob_sam'").paper.item()
    says("02", f"no test of the paper's, which takes {theirs:,.0f} steps")


def test_figure_2a_at_full_size():
    decay = runs("paper", "weight_decay", "quad")
    theirs = lihr.paper_table(4).query("task == 'quad' and method == 'weight_decay'").paper.item()
    for run in decay.run:
        task = run.config.build_task()
        training = set(map(tuple, task.train_inputs.tolist()))
        mirrored = fmean(tuple(x) in training for x in task.test_inputs[:, [2, 1, 0, 3]].tolist())
        waiting = run.history.query("4000 <= step <= 15000").test_acc.median()
        assert waiting == pytest.approx(mirrored, abs=0.005)
        assert mirrored == pytest.approx(0.9, abs=0.015)
    first, second = decay.steps_to_99[decay.seed.isin([0, 2])]
    (stalled,) = decay.query("status == 'censored'").itertuples()
    says(
        "01",
        f"at steps {first:,.0f} and {second:,.0f}, and fall back",
        f"reach about 100% at step {theirs:,.0f}",
        f"is at {stalled.test_acc:.1%} when its {stalled.steps:,.0f} steps end",
        f"fits that set by step {decay.steps_to_fit.max():,.0f}",
        f"takes {geometric_mean(decay.steps_to_95 / decay.steps_to_fit):.1f} times as long",
    )
    last_dip = decay.run.map(lambda run: run.history.query("train_acc < 0.99").step.max())
    first, second = (decay.steps_to_99 / last_dip)[decay.seed.isin([0, 2])]
    says(
        "01",
        f"for the last time at steps {last_dip.min():,.0f} to {last_dip.max():,.0f}",
        f"seeds 0 and 2 take {first:.1f} and {second:.1f} times as long",
    )


def test_tables_4_and_1():
    table = published("table_4_paper").dropna(subset="mean_to_99").set_index("method")
    counts = table.task.value_counts().to_dict()
    assert counts == {"add": 9, "mul": 9, "quad": 5, "sub": 6, "div": 7}
    table = table[table.task == "add"]
    assert (table.mean_to_99 - table.paper)[["lihr_rand", "lihr_max"]].abs().max() < 1000
    ours = runs("paper", "lihr_rand")
    sooner = {m: lihr.compare(ours, runs("paper", m)).sooner for m in table.index}
    assert [sooner[m] for m in ("weight_decay", "sam", "nso", "grok_transfer")] == [3, 3, 1, 0]
    for task in BASIC:
        assert against_decay("small", "lihr_rand", task).sooner == 3
    for task in QUADRATICS:
        assert runs("small", "lihr_rand", task).steps_to_95.isna().all()
        assert runs("small", "weight_decay", task).steps_to_95.notna().all()
    ratio = published("table_1").iloc[0]
    assert ratio.mean_to_99 == pytest.approx(
        mean("paper", "weight_decay") / mean("paper", "lihr_max")
    )
    says("02", f"takes {ratio.mean_to_99:.1f} times its steps, against {ratio.paper} in the paper")


def test_the_product_at_full_size():
    theirs = lihr.paper_table(4).query("task == 'mul'").set_index("method").paper
    ours, plain = (mean("paper", method, "mul") for method in ("lihr_rand", "weight_decay"))
    says("02", f"takes {ours:,.0f} steps, close to the paper's {theirs.lihr_rand:,.0f}")
    says("02", f"takes {plain:,.0f}, well under the paper's {theirs.weight_decay:,.0f}")
    saved = against_decay("paper", "lihr_rand", "mul")
    assert saved.sooner == saved.seeds == 3
    says("02", f"saves {saved.saving:.0%} of the steps, but")
    says("02", f"interval, from {saved.low:.0%} to {saved.high:.0%}")
    saved = against_decay("paper", "lihr_max", "mul")
    says("02", f"saves {saved.saving:.0%}, from {saved.low:.0%} to {saved.high:.0%}")
    transfer = mean("paper", "grok_transfer", "mul")
    says("02", f"{transfer:,.0f} steps where the paper's takes {theirs.grok_transfer:,.0f}")
    says("02", f"from NSO, which takes {mean('paper', 'nso', 'mul'):,.0f}")
    for method in ("lihr_rand", "lihr_max"):
        saved = lihr.compare(runs("paper", method, "mul"), runs("paper", "nso", "mul"))
        assert saved.low < 0 < saved.high
    table = published("table_4_paper").set_index(["task", "method"]).sort_index()
    assert table.mean_to_99["mul"].idxmin() == "grok_transfer"
    sam, frob_sam = table.mean_to_99["mul"][["sam", "frob_sam"]]
    says("02", f"SAM ({sam:,.0f} steps)", f"Frob-SAM ({frob_sam:,.0f})")
    for method, rival in product(["lihr_rand", "lihr_max"], ["sam", "frob_sam"]):
        assert lihr.compare(runs("paper", method, "mul"), runs("paper", rival, "mul")).sooner == 3
    for spread in (table.std_to_99[task] for task in ("add", "mul")):
        rivals = spread[["weight_decay", "dropout", "sam", "frob_sam", "nso", "data_aug"]]
        assert spread[["lihr_rand", "lihr_max"]].max() < rivals.min()


def test_the_difference_and_the_quotient_at_full_size():
    theirs = lihr.paper_table(4).set_index(["task", "method"]).paper
    table = published("table_4_paper").set_index(["task", "method"]).sort_index().mean_to_99

    def saving(task, rival):
        saved = lihr.compare(runs("paper", "lihr_rand", task), runs("paper", rival, task))
        interval = f"from {saved.low:.0%} to {saved.high:.0%}"
        # The paper's 42.5% on a / b rounds up.
        paper = f"{1 - theirs[task, 'lihr_rand'] / theirs[task, rival] + 1e-9:.0%}"
        return saved.sooner, f"{saved.saving:.0%}", interval, paper

    _, on_sub, interval, paper_sub = saving("sub", "weight_decay")
    interval = f"with an interval {interval}"
    says("02", f"{on_sub} of weight decay's steps, {interval}, and the paper has {paper_sub}")
    _, on_div, interval, paper_div = saving("div", "weight_decay")
    says("02", f"saves {on_div}, {interval}, and the paper has {paper_div}")
    says("02", f"saves {on_sub} and {on_div} of weight decay's steps")
    says("README.md", f"{on_sub} of weight decay's steps on a − b and {on_div} on a / b")
    says("README.md", f"where the paper has {paper_sub} and {paper_div}")
    sooner, saved, interval, paper = saving("sub", "nso")
    assert sooner == 3
    says("02", f"saving {saved}, with an interval {interval}, where the paper has {paper}")
    _, saved, interval, paper = saving("div", "nso")
    says("02", f"it saves {saved}, {interval}, where the paper has {paper}")
    says("02", f"{table['div', 'nso']:,.0f} steps there, and the paper's takes")
    _, saved, interval, paper = saving("div", "sam")
    says("02", f"it saves {saved} on $a / b$, {interval}, where the paper has {paper}")
    for task in ("sub", "div"):
        assert abs(table[task, "lihr_max"] - table[task, "lihr_rand"]) < 300
        says("02", f"{theirs[task, 'lihr_max'] - theirs[task, 'lihr_rand']:,.0f} more on")
        assert saving(task, "weight_decay")[0] == saving(task, "data_aug")[0] == 3
        assert table[task].idxmin() == "grok_transfer"
        assert round(theirs[task, "grok_transfer"] / table[task, "grok_transfer"]) == 9
    assert list(table[["sub", "div"]].loc[pd.isna].index) == [("sub", "sam")]


def test_the_quadratic_at_full_size():
    asked = pd.concat(runs("paper", method, "quad") for method in load_profile("paper").methods)
    stored = asked[asked.status != "not run"]
    assert set(asked.method) - set(stored.method) == {"mixup"}
    assert set(stored.method.value_counts()) == {3}
    ours, decay = (runs("paper", name, "quad") for name in ("lihr_rand", "weight_decay"))
    to_95, to_99 = (lihr.compare(ours, decay, goal) for goal in (0.95, 0.99))
    assert (to_95.sooner, to_99.later, decay.steps_to_99.isna().sum()) == (3, 2, 1)
    assert not stored.held.any()
    theirs = lihr.paper_table(4).query("task == 'quad'").set_index("method").paper
    augmented = runs("paper", "data_aug", "quad")
    assert abs(lihr.compare(augmented, decay, 0.95).saving) < 0.05
    steps = augmented.steps_to_99.mean(skipna=False)
    says("02", f"{steps:,.0f} steps on average, and the paper has {theirs.data_aug:,.0f} ±")
    hardest = lihr.compare(runs("paper", "lihr_max", "quad"), augmented)
    assert hardest.sooner == 3
    assert lihr.compare(ours, augmented).low < 0
    says(
        "02",
        f"saves {hardest.saving:.0%} of the steps, and the paper has "
        f"{1 - theirs.lihr_max / theirs.data_aug:.0%}",
        f"saves {lihr.compare(ours, augmented, 0.95).saving:.0%} of augmentation's steps to 95%",
    )
    transferred = runs("paper", "grok_transfer", "quad")
    assert transferred.best_train_acc.max() < 0.6
    for run in transferred.run:
        says("02", f"scoring {run.record['pretraining']['validation_acc']:.0%} on its validation")
    says("02", f"The paper's takes {theirs.grok_transfer:,.0f} steps, so ours is no test")
    saving = 1 - theirs.lihr_rand / theirs.weight_decay
    claimed = f"where the paper has a saving of {saving:.0%}, counted at full accuracy"
    says("11", f"saves {to_95.saving:.0%} of the steps to 95% accuracy, {claimed}")
    says(
        "02",
        f"saves {to_95.saving:.0%} of weight decay's steps to there",
        f"from {to_95.low:.0%} to {to_95.high:.0%}, {claimed}",
        f"after {ours.steps_to_99.mean(skipna=False):,.0f} steps on average",
        f"on average, where the paper has {theirs.lihr_rand:,.0f}",
    )


def test_how_far_the_lead_on_the_quadratic_lasts():
    saved = published("quadratic_savings").query("arm == 'LIHR-RAND'")
    at_98 = saved[saved.accuracy == 0.98].set_index("rival").high
    clear = saved[saved.low > 0].groupby("rival").accuracy.agg(list)
    assert clear.to_dict() == {"NSO": [0.95, 0.96, 0.97], "Weight decay": [0.95, 0.96]}
    ours, nso, decay = (runs("paper", m, "quad") for m in ("lihr_rand", "nso", "weight_decay"))
    for goal in (0.95, 0.96, 0.97, 0.98):
        noise = lihr.compare(nso, decay, goal)
        assert noise.low < 0 < noise.high
    assert lihr.compare(nso, decay).later == 2
    to_95, to_99 = (lihr.compare(ours, nso, goal) for goal in (0.95, 0.99))
    assert to_95.sooner == 3
    theirs = lihr.paper_table(4).query("task == 'quad'").set_index("method").paper
    assert at_98["NSO"] > 1 - theirs.lihr_rand / theirs.nso
    assert at_98["Weight decay"] > 1 - theirs.lihr_rand / theirs.weight_decay
    claimed = f"the paper has {1 - theirs.lihr_rand / theirs.nso:.0%}"
    says("README.md", "leads weight decay and NSO at 95% accuracy, and at 98% clearly only with")
    says(
        "02",
        f"{to_95.saving:.0%} of NSO's, from {to_95.low:.0%} to {to_95.high:.0%}, where {claimed}",
        f"after {nso.steps_to_99.mean(skipna=False):,.0f} steps on average",
        f"the paper's NSO needs {theirs.nso:,.0f}",
    )
    says(
        "11",
        "no clear lead by 98%",
        f"saves {to_95.saving:.0%} of NSO's steps to 95%, but has no clear lead at 99%",
    )
    assert to_99.low < 0 < to_99.high


def test_the_leak_on_the_quadratic():
    ours = leaking_on_the_quadratic()
    decay, nso, clean = (runs("paper", m, "quad") for m in ("weight_decay", "nso", "lihr_rand"))
    for rival, goal in product((decay, nso), (0.95, 0.96, 0.97, 0.98)):
        assert lihr.compare(ours, rival, goal).low > 0
    assert (lihr.compare(ours, clean).sooner, ours.held.any()) == (3, False)
    theirs = lihr.paper_table(4).query("task == 'quad'").set_index("method").paper
    claimed = " and ".join(
        f"{1 - theirs.lihr_rand / theirs[m]:.0%}" for m in ("weight_decay", "nso")
    )
    first = f"{lihr.compare(ours, decay, 0.95).saving:.0%}"
    says(
        "02",
        f"{ours.leak.mean():.0%} of the partners are held-out pairs",
        f"touches 99% after {ours.steps_to_99.mean(skipna=False):,.0f} steps",
        f"the paper's savings of {claimed}",
    )
    to_98 = lihr.compare(ours, decay, 0.98).saving
    says("11", f"saves {first} of weight decay's steps to 95%, and still {to_98:.0%} to 98%")


def test_lihr_max_on_the_quadratic():
    ours, nso, decay, rand = (
        runs("paper", m, "quad") for m in ("lihr_max", "nso", "weight_decay", "lihr_rand")
    )
    for rival, goal in product((decay, nso), (0.95, 0.96, 0.97, 0.98, 0.99)):
        assert lihr.compare(ours, rival, goal).sooner == 3
    for other in (rand, leaking_on_the_quadratic()):
        assert lihr.compare(ours, other).sooner == 3
    assert (ours.seconds_to_99 / nso.seconds_to_99).between(1, 1.2).all()
    assert (ours.passes_to_99 > nso.passes_to_99).all()
    assert not ours.leak.any()
    theirs = lihr.paper_table(4).query("task == 'quad'").set_index("method").paper
    saved, claimed = (
        lihr.compare(ours, nso),
        f"the paper has {1 - theirs.lihr_max / theirs.nso:.0%}",
    )
    says(
        "README.md",
        f"99% in {saved.saving:.0%} fewer steps than NSO, where {claimed}",
    )
    interval = f"with an interval from {saved.low:.0%} to {saved.high:.0%}, and {claimed}"
    says("11", f"saves {saved.saving:.0%} of NSO's steps, {interval}")
    unit = ours.steps_to_99.mean(skipna=False)
    table_1 = lihr.paper_table(1).query("task == 'quad'").set_index("method").paper
    assert table_1.lihr_rand == table_1.lihr_max
    says(
        "02",
        f"99% in {saved.saving:.0%} fewer steps than NSO, where {claimed}",
        f"It takes {unit:,.0f} steps on average, and the paper has {theirs.lihr_max:,.0f}, to 100%",
        f"{nso.steps_to_99.mean() / unit:.1f} times its steps, near the paper's {table_1.nso}",
        f"LIHR-RAND takes {rand.steps_to_99.mean() / unit:.1f} times",
        f"saves {saved.saving:.0%} of NSO's steps, {interval}",
    )


def test_the_last_percent_on_the_quadratic():
    errors = published("quadratic_errors")
    stored = pd.concat(runs("paper", m, "quad") for m in ("weight_decay", "nso", "lihr_rand"))
    stored = pd.concat([stored, leaking_on_the_quadratic(), runs("paper", "lihr_max", "quad")])
    _, _, _, fewest, *_, most = sorted(errors.equal_wrong)
    assert stored.steps_to_100.isna().all()
    # The three kinds cover the held-out pairs, and their errors are those that training recorded.
    (pairs,) = set(errors.mirrored + errors.equal + errors.other)
    wrong = errors.mirrored_wrong + errors.equal_wrong + errors.other_wrong
    assert list(1 - wrong / pairs) == pytest.approx(list(stored.test_acc))
    held_out = [run.config.build_task().test_inputs for run in stored.run]
    assert list(errors.equal) == [(x[:, 0] == x[:, 2]).sum() for x in held_out]
    total = errors.sum(numeric_only=True)
    assert (total.mirrored_wrong, int(0.01 * pairs)) == (1, 9)
    assert total.equal_wrong > total.other_wrong
    share = pairs / stored.p.iloc[0] ** 2
    assert (share * stored.test_acc + (1 - share) * stored.train_acc).min() > 0.998
    says(
        "02",
        f"Of the {pairs:.0f} held-out pairs, 99% allows nine",
        f"{total.other_wrong / total.other:.0%} of the others",
        f"are {total.equal / (pairs * len(errors)):.0%} of the held-out set",
        f"all runs but three miss {fewest:.0f} to {most:.0f} of them",
        f"only {errors.equal.min():.0f} to {errors.equal.max():.0f} held-out pairs with",
    )


def test_what_the_models_learn_on_the_quadratic():
    table = published("quadratic_symmetries")
    untrained, trained = table.iloc[0], table.query("step > 0 and arm != 'Dropout'")
    assert len(trained) == 8
    assert abs(untrained.negative) < 0.05 < 0.5 < min(untrained.mirror, untrained.rest)
    assert trained.rest.max() < 0.2 < 0.8 <= trained.negative.min()
    for seed, run in enumerate(leaking_on_the_quadratic().run):
        task = run.config.build_task()
        p, known = task.num_classes, {(a, b) for a, _, b, _ in task.train_inputs.tolist()}
        unmirrored = [(a, b) for a, _, b, _ in task.test_inputs.tolist() if (b, a) not in known]
        negatives = [len(known & {(-a % p, -b % p), (-b % p, -a % p)}) for a, b in unmirrored]
        for count in range(3):
            assert set(table[table.seed == seed][f"with_{count}"]) == {negatives.count(count)}
    both = trained.merge(published("quadratic_errors"), on=["arm", "seed"], validate="1:1")
    wrong = both.with_0_wrong + both.with_1_wrong + both.with_2_wrong
    assert list(wrong) == list(both.equal_wrong + both.other_wrong)
    total, best = trained.sum(numeric_only=True), 1 - trained.with_0 / len(task.test_inputs)
    assert total.with_0_wrong == total.with_0
    says(
        "02",
        f"miss {total.with_2_wrong / total.with_2:.0%} of the pairs with two negatives",
        f"{total.with_1_wrong / total.with_1:.0%} of those with one",
        f"only {trained.drop_duplicates('seed').with_0.sum():.0f} pairs of that last kind",
        f"has {trained.with_0.min():.0f} to {trained.with_0.max():.0f} held-out pairs with nothing",
        f"would score {best.min():.1%} to {best.max():.1%}",
    )


def test_blindness_to_signs_at_full_size():
    signs = published("sign_blindness_paper")
    plain, ours = signs[signs.arm == "Weight decay"], signs[signs.arm.str.startswith("LIHR")]
    blind = signs[signs.arm == "GrokTransfer"]
    assert blind.step.tolist() == [80_000] * 3
    assert blind.cosine.min() > 0.99
    assert blind.mirrored.tolist() == blind.errors.tolist()
    assert ours.cosine.abs().max(skipna=False) < 0.1
    assert plain.mirrored.tolist() == [0]
    rand, hardest = (ours[ours.arm.str.startswith(arm)] for arm in ("LIHR-RAND", "LIHR-MAX"))
    assert (len(rand), len(hardest)) == (4, 3)
    says("02", f"{rand.mirrored.sum():.0f} of its {rand.errors.sum():.0f} errors")
    says("02", f"LIHR-MAX, it is {hardest.mirrored.sum():.0f} of {hardest.errors.sum():.0f}")
    says("02", f"from weight decay's {plain.cosine.item():.2f} to about 0")
    says("02", f"against none of {plain.errors.sum():.0f}")


def test_the_cost():
    seconds = published("cost").set_index("arm").cpu_seconds_to_99
    assert seconds["LIHR-RAND"] == pytest.approx(seconds["Weight decay"], rel=0.05)
    assert seconds.idxmin() == "GrokTransfer"
    cost = published("cost").set_index("arm")
    assert cost.perfect[["LIHR-MAX", "NSO", "Weight decay"]].tolist() == [3, 1, 0]
    assert cost.passes_to_99["LIHR-RAND"] / cost.passes_to_99["NSO"] == pytest.approx(0.5, abs=0.05)
    says("02", f"{seconds['LIHR-MAX'] / seconds['LIHR-RAND']:.1f} times as much")


def test_the_ingredients():
    answers = published("ingredients").set_index(["scale", "accuracy", "question"])
    full, reduced = (answers.saving[scale][0.99] for scale in ("full", "reduced"))
    both, label = "LIHR against weight decay", "Shared label against random partners"
    says(
        "02", f"saves {full[both]:.0%} of weight decay's", f"Together they save {reduced[both]:.0%}"
    )
    to_99, to_95 = (answers.loc["full", accuracy, both] for accuracy in (0.99, 0.95))
    says("02", f"from {to_99.low:.0%} to {to_99.high:.0%}. To 95% it saves {to_95.saving:.0%}")
    says("02", f"Alone it saves {full['Noise alone against neither']:.0%} of weight decay's")
    to_99, to_95 = (answers.loc["full", each, "Both against noise alone"] for each in (0.99, 0.95))
    says("02", f"saves {to_99.saving:.0%} of the steps that remain")
    says("02", f"{to_99.low:.0%} to {to_99.high:.0%}. That")
    assert to_95.low < 0 < to_99.low
    noise, mixing = (reduced[f"{each} alone against neither"] for each in ("Noise", "Mixing"))
    says("02", f"noise alone saves {noise:.0%} of the steps and mixing alone {mixing:.0%}")
    more = answers.loc["reduced", 0.99, "Both against noise alone"]
    says("02", f"saves {more.saving:.0%} of the steps, with an interval from {more.low:.0%} to")
    says("02", f"{full[label]:.0%} at full size, and {reduced[label]:.0%} at reduced size")
    assert (answers.xs(label, level="question").eval("low < 0 < high")).all()
    leak = "Leaking against leak-free"
    says("02", f"a further {full[leak]:.0%} at full size and {reduced[leak]:.0%} at reduced size")
    steps = published("ablation").set_index(["scale", "arm"]).mean_to_99
    swapped, saved = steps["full", "Data augmentation"], full["LIHR against augmentation"]
    says("02", f"augmentation takes {swapped:,.0f} steps", f"LIHR saves {saved:.0%} of them")
    assert swapped == pytest.approx(steps["full", "Weight decay"], rel=0.05)
    nso = answers.loc["full", 0.99, "LIHR against NSO"]
    says("02", f"{-nso.saving:.0%} more, with an interval from {-nso.high:.0%} to {-nso.low:.0%}")
    assert nso.seeds == 8
    orbit = published("ledger").query("claim == 'T4' and reading == 'whole orbit'").iloc[0]
    says("02", f"With the leak it takes {-orbit.ours:.0%} more steps")
    assert orbit.low < 0 < orbit.high
    assert steps["full", "LIHR-RAND"] < 2 * steps["full", "NSO"]  # in passes
    clean, leaking = steps["reduced"].filter(like="Data augmentation")
    says("02", f"from {clean:,.0f} steps to {leaking:,.0f}")


def test_the_last_answers_with_and_without_a_shared_label():
    arms = [lihr.Arm("lihr_rand", rule, partners=rule) for rule in ("train", "random")]
    found = lihr.Study("paper", train=False).runs("add", arms, range(8), stored_only=True)
    shared, random = found.groupby("arm", sort=False).steps_to_100.count()
    says("02", f"{shared} of 8 runs with a shared label", f"and {random} with random partners")
    perfect = found.assign(perfect=found.steps_to_100.notna()).pivot(index="seed", columns="arm")
    differing = perfect["perfect"].query("train != random")
    assert binomtest(differing["train"].sum(), len(differing)).pvalue > 0.05


def test_alpha_and_mixup():
    steps = published("table_7").query("scale == 'reduced'").set_index(["task", "arm"]).mean_to_99
    for task in ("add", "mul"):
        assert (steps[task].idxmin(), steps[task].idxmax()) == ("α = 0.2", "α = 1, no noise")
        assert min(steps[task][["α = 0.4", "α = 0.6"]]) > steps[task]["α = 1"]
    whole, fifth = steps["add"][["α = 1", "α = 0.2"]]
    says("02", f"takes {whole:,.0f} steps on $a + b$, against {fifth:,.0f}")

    def saved(task, accuracy=0.99):
        pair = (runs("small", method, task) for method in ("lihr_rand", "mixup"))
        return lihr.compare(*pair, accuracy).saving

    says("02", f"{saved('add'):.0%} of mixup's steps on $a + b$, and {saved('mul'):.0%} on")
    assert abs(saved("add", 0.95)) < 0.05
    quadratic = runs("small", "mixup", "quad")
    assert quadratic.steps_to_99.isna().all()
    assert quadratic.steps_to_95.notna().all()


def test_blindness_to_signs():
    for method in ("lihr_rand", "lihr_max"):
        assert (runs("small", method, "quad").best_train_acc < 0.6).sum() == 1
    signs = published("sign_blindness").groupby("arm")
    ours, plain = (signs.get_group(arm) for arm in ("LIHR-RAND", "Weight decay"))
    assert plain.cosine.max() < 0 < ours.cosine.min()
    says("02", f"{ours.mirrored.sum()} of its {ours.errors.sum()} errors")
    says("02", f"against {plain.mirrored.sum()} of {plain.errors.sum()}")


def test_what_the_shared_label_is_for():
    saved = published("partners_by_alpha").set_index(["rival", "alpha"])
    random, noise = saved.loc["Against random partners"], saved.loc["Against noise alone"]
    assert random.eval("low < 0 < high").to_dict() == {0.2: True, 0.3: True, 0.4: False}
    says("02", f"saves at least {random.at_least[0.4]:.0%} of the steps")
    assert noise.saving.idxmax() == 0.2
    assert noise.saving[0.4] < 0
    arm = lihr.Arm("lihr_rand", alpha=0.4, partners="random")
    loud = lihr.Study("small", train=False).runs("add", arm, range(10), stored_only=True)
    says("02", f"{(loud.status == 'censored').sum()} of their {len(loud)} runs have not grokked")
