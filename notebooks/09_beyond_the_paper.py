# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 9. Beyond the paper: what groks fastest?
#
# The paper compares its methods at one learning rate, one initialisation and one optimiser. Each of those
# moves grokking too. If they are all tuned, what gets to 99% on held-out inputs first and stays there, and does
# LIHR still add to it?
#
# **The answer.** Use small embeddings, **a high learning rate that soon falls**, and Muon, an optimiser that moves each
# weight matrix equally far in all its directions. On the paper's model at $p = 97$, that reaches 99%
# after a median of 125 steps on $a + b$ and 105 on $a \times b$. Under
# each of five fresh seeds it then stays there for 1,000 more steps. At a constant rate, Muon touches 99% and falls
# back. LIHR does not make the recipe faster, and the recipe does not solve $a^2 + ab + b^2$.
#
# **What the paper says** (Appendix C.2): a small initialisation helps on addition, and does not suffice on
# harder tasks. The other contestants are not in it. The best public figure that we know for its model is
# from *Clip to Grok* (NiftyliuS/cliptogrok on GitHub, 2026, self-reported): a median of 550 steps to 95% on
# $a \times b$ at $p = 97$.

# %% tags=["parameters"]
profile = "small"  # smoke, quick, small, paper, or a YAML file
overrides = {}  # changes to the profile, such as {"lr": 1e-3, "seeds": [0, 1]}
train = "auto"  # True, False, or "auto": only if it takes under 20 minutes
device = "auto"
workers = None  # all CPUs
results = None  # results/ in the project
fresh_since = 0.0  # runs finished before this POSIX time are trained again
backend = "local"  # or stack, gpus, slurm: see docs/scaling.md

# %% tags=["plan"]
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch
from scipy.stats import qmc

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, task, seeds = study.profile.leaderboard, study.profile.tasks[0], study.profile.seeds
print(study)

# %% [markdown]
# ## The recipe
#
# These are all of its settings. The rest are the defaults of `lihr.RunConfig`, which are the paper's: two layers
# of width 128, batches of 512, and half of the pairs for training. From step 80 on, the rate halves every 50 steps.
# The recipe has no [partners](02_lihr_training.ipynb#the-method), the inputs that LIHR mixes in, so nothing held out can leak.

# %% tags=["plan"]
recipe = {
    "optimizer": "muon",
    "lr": 0.03,  # 300 times the paper's
    "weight_decay": 0.75,
    "init_std": 0.1,  # embeddings ten times smaller than PyTorch's default
    "schedule": "halving",  # down to a fiftieth of the rate
    "halve_from": 80,
    "halve_every": 50,
}

# %% [markdown]
# To train it, which takes a minute or two on one CPU core:
#
# ```python
# run = lihr.train(lihr.RunConfig(task="add", p=97, max_steps=300, eval_every=5, **recipe))
# run.steps_to_grok
# ```
#
# Here is the same in plain PyTorch, for a new transformer with its layers in `model.blocks`.


# %%
def share_of_rate(step: int) -> float:
    return max(0.5 ** (max(step - 80, 0) / 50), 1 / 50)


def train_by_recipe(model: torch.nn.Module, batches: Iterable) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight.data *= 0.1
    matrices = [w for w in model.blocks.parameters() if w.ndim == 2]
    rest = [w for w in model.parameters() if not any(w is matrix for matrix in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.03, weight_decay=0.75, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.03, weight_decay=0.75, betas=(0.9, 0.98)),
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, share_of_rate) for each in optimizers]
    for inputs, labels in batches:
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        for each in optimizers + schedules:
            each.step()


# %% [markdown]
# ## Does it hold?
#
# We tuned it on a validation split (see *How the recipe was tuned*, below), froze it, and only then ran five seeds that no other
# run had used. Each seed has its own split, start and batches. Every held-out input is scored **every 5 steps**, and a run
# *stays* if no score after its first 99% is below 99%.
#
# The recipe is made for the paper's size. `small` trains it there, and every other profile shows those runs.

# %% tags=["plan"]
full_size = study if study.profile.name == "small" and not overrides else study.published("small")
watched = full_size.profile.confirmation | {"eval_every": 5, "fixed_budget": True}


def muon(label: str, settings: dict, method: str = "weight_decay", **changes: Any) -> lihr.Arm:
    return lihr.Arm(method, label, **(watched | settings | changes))


fresh_seeds = range(2000, 2005)
fresh = full_size.runs(["add", "mul"], muon("Recipe", recipe, max_steps=1150), fresh_seeds)


# %% tags=["hide-input"]
def held_out(runs: pd.DataFrame) -> pd.DataFrame:
    return lihr.curves(runs).query("split == 'test'")


def after_99(runs: pd.DataFrame) -> pd.DataFrame:
    """Add how long each run was watched after its first 99%, and its lowest score in that time."""
    lowest = held_out(runs).query("step > steps_to_99").groupby("id").accuracy.min()
    return runs.assign(watched=runs.steps - runs.steps_to_99, lowest_after_99=runs.id.map(lowest))


def draw(runs: pd.DataFrame, ax: plt.Axes, hue: str = "seed", legend: bool = True) -> None:
    if len(curves := held_out(runs)):
        look = {"hue": hue, "palette": "colorblind", "legend": legend, "estimator": None}
        sns.lineplot(curves, x="step", y="accuracy", ax=ax, **look)
    ax.axhline(0.99, color="grey", linestyle=":")
    ax.set(xlabel="step", ylabel="held-out accuracy", ylim=(0, 1.03))


# %%
figure, axes = plt.subplots(2, 2, figsize=(10, 5.4), width_ratios=[1, 2], layout="constrained")
for (early, late), (title, own) in zip(axes, fresh.groupby("task_title", sort=False), strict=True):
    draw(own, early, legend=False)
    draw(own, late, legend=late is axes[0, 1])
    early.set(title=f"{title}: the first 200 steps", xlim=(0, 200))
    late.set(title=f"{title}: the whole run, from 98% up", ylim=(0.98, 1.001), ylabel="")
if axes[0, 1].get_legend():
    sns.move_legend(axes[0, 1], "lower right", ncols=5)
alt = "Held-out accuracy of the recipe under five fresh seeds, on addition and multiplication."
full_size.figure("recipe", figure, fresh, alt=alt)

# %% [markdown]
# A line is one seed, and the dotted line is 99%. The right panels magnify the top, where a dip would show.

# %% tags=["hide-input"]
columns = {"task_title": "Task", "seed": "Seed", "steps_to_99": "Steps to 99%"}
columns |= {"watched": "Steps watched after that", "lowest_after_99": "Lowest in that time"}
formats = dict.fromkeys(["Steps to 99%", "Steps watched after that"], "{:,.0f}")
formats |= {"Seed": "{}", "Lowest in that time": "{:.2%}"}
each = after_99(fresh)[["task", *columns, "held"]]
caption = "The recipe on the paper's model at p = 97, scored every 5 steps."
full_size.table(
    "recipe", each, caption, fresh, each[list(columns)].rename(columns=columns), formats
)

# %% [markdown]
# ## Why the rate must fall
#
# Take the first of those seeds on $a \times b$, and train it with and without the schedule. This time we score
# **every step**. The two runs are the same until step 80.

# %% tags=["plan"]
constant = {name: recipe[name] for name in ("optimizer", "lr", "weight_decay", "init_std")}
closely = {"eval_every": 1, "max_steps": 220}
arms = [muon("Recipe", recipe, **closely), muon("Constant rate", constant, **closely)]
every_step = full_size.runs("mul", arms, fresh_seeds[:1])

# %%
figure, ax = plt.subplots(figsize=(8, 3.4), layout="constrained")
draw(every_step, ax, hue="arm")
if ax.get_legend():
    ax.get_legend().set_title("")
alt = "Held-out accuracy at every step, with a falling learning rate and with a constant one."
full_size.figure("recipe_constant_rate", figure, every_step, alt=alt)

# %% [markdown]
# At the constant rate, the model reaches 99% at step 110 and is down to 28% at step 141. Its training accuracy drops
# to 29% with it, so this is an unstable optimiser, and not overfitting. Muon evens out each update, so its steps do not
# shrink as the gradient does: they stay as large as the rate says, even when the model is already right. The schedule shrinks
# them, and the same run then never falls below 99%.
#
# This also shows what a score every 5 steps can catch. The collapse lasts 18 steps, so it cannot be missed. The two shallow dips
# after it last 3 steps and 1, and one that short could hide between two scores in the ten runs above.
#
# ## Does LIHR add anything, and does the recipe carry over?
#
# LIHR-RAND joins the recipe under the same seeds, with partners from the training set, the paper's share $\alpha = 0.2$ of them in the mix, and
# the weight noise $\sigma$ that the search below chose for it with Muon. These runs stop 50 steps after 99%, so they
# test speed alone. We also try the recipe, unchanged, on $a^2 + ab + b^2$ with 90% of its pairs, for 400 steps.

# %% tags=["plan"]
arm = muon("Recipe + LIHR", recipe, "lihr_rand", sigma=0.0075, max_steps=400, fixed_budget=False)
with_lihr = full_size.runs(["add", "mul"], arm, fresh_seeds)
quadratic = full_size.runs("quad", muon("Recipe", recipe, max_steps=400), fresh_seeds[:3])


# %% tags=["hide-input"]
numbers, shown = [], []
for title, own in fresh.groupby("task_title", sort=False):
    both = [own, with_lihr[with_lihr.task_title == title]]
    saving = lihr.compare(both[1], own)
    steps = lihr.summarize(pd.concat(both), by="method").set_index("method")
    numbers.append({"task": own.task.iloc[0], **steps["mean"], **asdict(saving)})
    shown.append([title, *steps.text, saving.text])
shown = pd.DataFrame(shown, columns=["Task", "Recipe", "Recipe + LIHR", "Steps that LIHR saves"])
caption = "Steps to 99% as mean ± standard deviation, and the share saved, seed against seed, with its 95% interval."
full_size.table("recipe_lihr", pd.DataFrame(numbers), caption, pd.concat([fresh, with_lihr]), shown)

columns = {"seed": "Seed", "steps_to_99": "Steps to 99%", "lowest_after_99": "Lowest after that"}
columns |= {"train_acc": "Last training accuracy", "test_acc": "Last held-out accuracy"}
formats = dict.fromkeys(columns.values(), "{:.1%}") | {"Seed": "{}", "Steps to 99%": "{:.0f}"}
each = after_99(quadratic)[list(columns)]
caption = "The recipe on a² + ab + b², for 400 steps. A dash means that it did not get there."
full_size.table("recipe_quadratic", each, caption, quadratic, each.rename(columns=columns), formats)

# %% [markdown]
# **LIHR adds no speed here.** A negative share is a loss. On $a \times b$ it takes 25% more steps, and is later under every
# seed. On $a + b$ it takes 11% more, with an interval that includes zero, and one seed slips back just under 99%. We did not tune $\sigma$ again for the recipe.
#
# **The recipe fails on the quadratic.** No seed gets past 38% on held-out inputs within the 400 steps, by which the rate is
# at its floor. They end at 15% to 21%, with about two thirds of the training set right. We did not tune it for this task.
#
# The rest of this notebook shows where the recipe comes from: a contest that Muon wins, and the tuning that
# makes it stay. It ends with what LIHR gains at lower rates.
#
# ## The contestants
#
# LIHR decides where the gradient $g$ is taken, and an optimiser decides what is done with it. So the two
# combine freely, as in `lihr.RunConfig(method="lihr_rand", optimizer="muon")`.
#
# | Contestant | What it does |
# | --- | --- |
# | Tuned AdamW | Nothing new: only the learning rate and the weight decay are searched. |
# | Small init | AdamW, from embeddings 50 times smaller than PyTorch's default. |
# | Grokfast (Lee et al., 2024) | Keeps a slow average $h \leftarrow 0.98h + 0.02g$, and hands AdamW $g + 2h$. |
# | OrthoGrad (Prieto et al., 2025) | Removes the part of $g$ that only rescales a tensor, and hands AdamW the rest at the old length. |
# | Muon (Jordan et al., 2024) | Evens out the singular values of each hidden matrix's update. AdamW trains the rest. |
# | Norm clipping (*Clip to Grok*) | Starts every row of weights at norm 2, and caps hidden rows at 2. It has no decay, and steps with Lion, which moves every weight by the whole rate. |
#
# Each enters twice: alone, and with LIHR-RAND on top. No held-out input is ever used as a partner.

# %% tags=["plan"]
contestants = {
    "adamw": ("Tuned AdamW", {"optimizer": "adamw"}),
    "small_init": ("Small init", {"optimizer": "adamw", "init_std": 0.02}),
    "grokfast": ("Grokfast", {"optimizer": "grokfast"}),
    "ortho_grad": ("OrthoGrad", {"optimizer": "ortho_grad"}),
    "muon": ("Muon", {"optimizer": "muon"}),
    "norm_clip": ("Norm clipping", {"optimizer": "norm_clip"}),
}
entries = {}
for label, settings in (contestants[name] for name in sizes.contestants):
    entries[label] = lihr.Arm("weight_decay", label, **settings)
    entries[f"{label} + LIHR"] = lihr.Arm("lihr_rand", f"{label} + LIHR", **settings)


def entered(label: str, settings: dict) -> lihr.Arm:
    budget = {"max_steps": sizes.race_steps, "eval_every": sizes.race_eval_every}
    return lihr.Arm(entries[label].method, label, **(entries[label].changes | budget | settings))


# %% [markdown]
# ## An equal search
#
# The search and the leaderboard run on $a + b$, at the reduced size of notebook 1.
# Every entry gets the same number of trials and of steps, under one seed. A tenth of the training set is
# cut off to score them. The held-out inputs play no part, so they can judge the winners afterwards.
#
# The candidates are spread evenly over their ranges, on a log scale. With LIHR they have the same rates
# and decays, and a noise $\sigma$ besides, so LIHR pays for its extra setting as you would.


# %% tags=["plan"]
def candidates(entry: lihr.Arm, count: int) -> list[dict]:
    ranges = {"lr": (1e-3, 3e-2), "weight_decay": (0.3, 3.0), "sigma": (0.002, 0.04)}
    unused = {"sigma"} if entry.method != "lihr_rand" else set()
    if entry.changes["optimizer"] == "norm_clip":
        ranges["lr"], unused = (5e-4, 1.5e-2), unused | {"weight_decay"}
    points = qmc.Halton(3, scramble=False).random(count + 1)[1:]  # the first is a corner
    return [
        {
            name: float(f"{low * (high / low) ** position:.2g}")
            for (name, (low, high)), position in zip(ranges.items(), point, strict=True)
            if name not in unused
        }
        for point in points
    ]


tried = [
    (label, each) for label in entries for each in candidates(entries[label], sizes.search_trials)
]
trial = {"max_steps": sizes.search_steps, "validation_fraction": 0.1}
search = study.runs(task, [entered(label, trial | each) for label, each in tried], seeds[:1])
search["candidate"] = [each for _, each in tried]

# %% [markdown]
# An entry keeps the trial that first reaches 99% on validation, or if none does, the one that came nearest.


# %% tags=["plan"]
def complete(runs: pd.DataFrame) -> pd.DataFrame:
    """Keep the entries whose runs are all there: each stage waits for the one before."""
    return runs[~runs.arm.isin(runs.arm[runs.status == "not run"])]


in_order = complete(search).sort_values(["steps_to_99", "best_test_acc"], ascending=[True, False])
best = in_order.drop_duplicates("arm").sort_index()
chosen = dict(zip(best.arm, best.candidate, strict=True))

# %% tags=["hide-input"]
markers = {"stayed at 99%": "o", "did not stay": "X", "not there by this step": "^"}
colours = {"alone": study.palette["weight_decay"], "with LIHR": study.palette["lihr_rand"]}


def dots(runs: pd.DataFrame) -> pd.DataFrame:
    """A mark for each run: at its step of 99%, or at its last step if it never got there."""
    runs = runs[runs.status != "not run"]
    outcome = runs.held.map({1: "stayed at 99%"}).fillna("did not stay")
    return runs.assign(
        step=runs.steps_to_99.fillna(runs.steps),
        outcome=outcome.where(runs.steps_to_99.notna(), "not there by this step"),
        entry=runs.method.map({"weight_decay": "alone", "lihr_rand": "with LIHR"}),
        side=runs.method.map({"weight_decay": -1, "lihr_rand": 1}),
    )


def scatter(marks: pd.DataFrame, x: str, y: str, ax: plt.Axes) -> None:
    if len(marks):
        look = {"palette": colours, "markers": markers, "s": 45, "legend": False}
        sns.scatterplot(marks, x=x, y=y, hue="entry", style="outcome", ax=ax, **look)
    if not ax.figure.legends:
        keys = [
            plt.Line2D([], [], color=colours[name], linewidth=5, label=name) for name in colours
        ]
        look = {"color": "grey", "linestyle": ""}
        keys += [plt.Line2D([], [], marker=markers[name], label=name, **look) for name in markers]
        ax.figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))


# %%
alone = list(entries)[::2]
marks = dots(search)
marks["x"] = marks.lr * 1.04**marks.side  # a little apart, so that neither hides the other
figure = plt.figure(figsize=(10, 5.4), layout="constrained")
for place, label in enumerate(alone):
    ax = figure.add_subplot(2, 3, place + 1, title=label, ylim=(0, 1.08 * sizes.search_steps))
    scatter(marks[marks.arm.str.startswith(label)], "x", "step", ax)
    ax.set(xlabel="learning rate", ylabel="steps to 99% on validation" * (place % 3 == 0))
    ax.set(xlim=(4e-4, 3e-2), xscale="log")
    ax.set_xticks([0.001, 0.003, 0.01], ["0.001", "0.003", "0.01"])
    ax.minorticks_off()
alt = "Steps to 99% on validation against the learning rate, for every trial of each contestant."
study.figure("search", figure, search, alt=alt)

# %% [markdown]
# A mark is one trial, and lower is faster. A circle *stayed* at 99% for the next ten evaluations, and a cross
# did not, or got there only at the last step. Few stayed. Muon's trials stayed only at rates under 0.007, and those took 470 steps or
# more. So a search that rewards the first touch of 99% picks a high, unsteady rate.

# %% tags=["hide-input"]
picked = search[["arm"]].drop_duplicates().merge(best, how="left")
picked["trials_at_99"] = picked.arm.map(complete(search).groupby("arm").steps_to_99.count())
columns = {"arm": "Entry", "lr": "Rate", "weight_decay": "Decay", "sigma": "σ"}
columns |= {"steps_to_99": "Its steps to 99%", "trials_at_99": "Trials that got there"}
caption = f"What each entry chose, from {sizes.search_trials} trials of up to {sizes.search_steps:,} steps."
picked = picked[list(columns)]
formats = dict.fromkeys(columns.values(), "{:g}") | {"Entry": "{}"}
study.table("search", picked, caption, search, picked.rename(columns=columns), formats)

# %% [markdown]
# No trial of OrthoGrad reached 99%, so its choice is a weak one. Both entries of Muon, and norm clipping
# with LIHR, chose the highest rate that they tried, so a faster one may lie beyond.
#
# ## The leaderboard
#
# Each entry now trains with its chosen settings on the whole training set, under every seed. The seeds
# keep the search's split, so that the search has seen none of their held-out inputs. Entries rank first by
# the seeds that missed 99%, then by their mean steps, then by the best accuracy that they reached.

# %% tags=["plan"]
arms = [entered(label, chosen[label] | {"split_seed": seeds[0]}) for label in chosen]
race = study.runs(task, arms)


def ranked(runs: pd.DataFrame) -> pd.DataFrame:
    board = runs.groupby("arm", sort=False).agg(
        missed=("steps_to_99", lambda steps: steps.isna().sum()),
        steps_to_99=("steps_to_99", lambda steps: steps.mean(skipna=False)),
        best_test_acc=("best_test_acc", "mean"),
        seconds_to_99=("seconds_to_99", lambda seconds: seconds.mean(skipna=False)),
        held=("held", "sum"),
    )
    return board.sort_values(list(board)[:3], ascending=[True, True, False])


board = ranked(complete(race))

# %%
marks = dots(complete(race))
marks["y"] = marks.arm.map(list(board.index).index) + marks.seed.rank(pct=True) * 0.5 - 0.33
figure, ax = plt.subplots(figsize=(8, 4.6), layout="constrained")
scatter(marks, "step", "y", ax)
ax.set_yticks(range(len(board)), board.index)
ax.set(xlabel="steps to 99% held-out accuracy", ylabel="", xlim=(0, 1.04 * sizes.race_steps))
ax.invert_yaxis()
ax.grid(axis="y")
alt = "Steps to 99% held-out accuracy for each tuned entry and seed, with the fastest entry on top."
study.figure("leaderboard", figure, race, alt=alt)

# %% [markdown]
# A mark is one seed. Muon is first, at 150 ± 26 steps, and entries whose marks overlap are tied. There are no
# circles: **not one of these runs stayed at 99%.**

# %% tags=["hide-input"]
saved = {
    f"{label} + LIHR": lihr.compare(race[race.arm == f"{label} + LIHR"], race[race.arm == label])
    for label in alone
    if {label, f"{label} + LIHR"} <= set(board.index)
}
savings = pd.DataFrame([asdict(each) for each in saved.values()], index=list(saved))
seconds = lihr.summarize(race, "seconds_to_99", by=["arm"], format="{:.1f}").set_index("arm")
shown = pd.DataFrame(index=board.index.rename("Entry")).assign(**{
    "Steps to 99%": lihr.summarize(race, by=["arm"]).set_index("arm").text,
    "Seeds that stayed": board.held.map(lambda count: f"{count:.0f} of {len(seeds)}"),
    "Seconds": seconds.text.where(seconds["mean"].notna()),
    "Steps that LIHR saves": pd.Series({label: each.text for label, each in saved.items()}),
})  # fmt: skip
caption = "The leaderboard, as mean ± standard deviation over seeds."
caption += "".join(f" Timed on {name}." for name in race.hardware.dropna().unique())
study.table("leaderboard", board.join(savings), caption, race, shown)

# %% [markdown]
# The last column compares an entry with its contestant alone, seed against seed, and gives a 95% interval
# where there is one. A negative share is a loss. The results are mixed: with LIHR, Muon is slower under every
# seed, and Grokfast and norm clipping are faster under every seed. Seconds depend on what else the machine was doing, so
# trust a factor of two in them, and not a tenth.
#
# ## Does the winner hold at the paper's size?
#
# The winner was picked by those very runs, so its figure there is flattered. We train it again under new seeds
# with nothing retuned, alone and with LIHR. Under `small` and `paper` that is the paper's model at $p = 97$, on
# two tasks. Beside it runs norm clipping at its authors' rate, to see how far their 550 steps carry over.

# %% tags=["plan"]
size, arms = study.profile.confirmation, []
if len(board) == len(entries):
    winner = board.index[0].removesuffix(" + LIHR")
    arms = [entered(label, chosen[label] | size) for label in (winner, f"{winner} + LIHR")]
if "norm_clip" in sizes.contestants:
    public = entered("Norm clipping", {"lr": 1e-3} | size).changes
    arms.append(lihr.Arm("weight_decay", "Norm clipping, its authors' rate", ["mul"], **public))
new_seeds = [max(seeds) + 1 + index for index in range(len(seeds))]
confirmation = study.runs(sizes.confirmation_tasks, arms, new_seeds)

# %%
curves = lihr.curves(confirmation)
panels = list(curves.groupby(["task_title", "arm"], sort=False))
figure = plt.figure(figsize=(10, 5.4), layout="constrained")
if not panels:
    figure.add_subplot()  # to be marked "not run"
for place, ((title, label), own) in enumerate(panels):
    ax = figure.add_subplot(-(-len(panels) // 3), 3, place + 1, title=f"{label}\n{title}")
    draw(confirmation[confirmation.id.isin(own.id)], ax, legend=place == 0)
    ax.set(xlim=(0, curves.step.max()), ylabel="held-out accuracy" * (place % 3 == 0))
alt = "Held-out accuracy against steps for the winner, alone and with LIHR, and for norm clipping."
study.figure("confirmation", figure, confirmation, alt=alt)

# %% [markdown]
# A line is one seed, and it ends ten evaluations after it first touches the dotted 99%. **The winner does not hold.**
# On $a \times b$ it touches 99% after a median of 150 steps. Then every seed falls back, the worst to 39%, and over both
# tasks three of its six runs drop below 50%. Its rate is constant, so it swings, as in *Why the rate must fall*.
# With LIHR it is slower, and its dips are shallower. Norm clipping takes 420 steps, and stayed for the 100 steps that we watched.

# %% tags=["hide-input"]
kept = ["task", "task_title", "arm", "seed", "steps_to_95", "steps_to_99", "held"]
each = after_99(confirmation)[[*kept, "lowest_after_99"]]
columns = {"task_title": "Task", "arm": "Entry", "seed": "Seed", "steps_to_95": "Steps to 95%"}
columns |= {"steps_to_99": "Steps to 99%", "lowest_after_99": "Lowest after that"}
formats = {"Steps to 95%": "{:,.0f}", "Steps to 99%": "{:,.0f}", "Lowest after that": "{:.2%}"}
caption = (
    "Held-out accuracy under new seeds. A dash means that the run did not get there, or is missing."
)
shown = each[list(columns)].rename(columns=columns)
study.table("confirmation", each, caption, confirmation, shown, formats)

# %% [markdown]
# Norm clipping takes a median of 400 steps to 95% in our code, against the 550 that its authors report.
#
# ## How the recipe was tuned
#
# We started from the winner, with a rate that halves every 50 steps from step 120, down to a fiftieth. That schedule comes from three
# trials that we did not store, so we cannot show that they ignored held-out inputs. Below are all the later ones, each picked from the results so far.
# A trial is at the paper's size, and is scored every 10 steps on a tenth of its training set. It trains on pairs that another
# seed holds out, but only its settings carry over.

# %% tags=["plan"]
first = recipe | {"lr": 0.02, "weight_decay": 1.1, "init_std": 1.0, "halve_from": 120}
smaller = first | {"init_std": 0.1}
trials = [  # round, settings, steps, and the seeds on each task
    (1, first, 300, {"add": [3, 4], "mul": [3, 4]}),
    (1, smaller, 300, {"add": [3, 4], "mul": [3, 4]}),
    (2, smaller, 200, {"add": [1001]}),
    (2, smaller | {"lr": 0.01, "weight_decay": 2.2}, 200, {"add": [4, 1001]}),
    (2, first | {"init_std": 0.02}, 200, {"add": [4, 1001]}),
    (2, recipe | {"halve_from": 120}, 200, {"add": [4, 1001]}),
    (2, recipe, 200, {"add": [4, 1001], "mul": [4]}),
]
tuning = []
for number, settings, steps, seeds_on in trials:
    arm = muon(f"{number}", settings, max_steps=steps, eval_every=10, validation_fraction=0.1)
    tuning += [full_size.runs(name, arm, own) for name, own in seeds_on.items()]
tuning = pd.concat(tuning, ignore_index=True).fillna({"init_std": 1.0})
first_attempt = full_size.runs("add", muon("First attempt", first, max_steps=300), [1000, 1001])

# %% tags=["hide-input"]
columns = {"arm": "Round", "lr": "Rate", "weight_decay": "Decay", "init_std": "Embeddings"}
columns |= {"halve_from": "Halving from"}
tuning["result"] = [
    f"{run.task_title}, seed {run.seed}: {text}"
    for run, text in zip(tuning.itertuples(), lihr.summarize(tuning, by="id").text, strict=True)
]
shown = tuning.groupby(list(columns), sort=False).result.agg("; ".join).reset_index()
shown = shown.rename(columns=columns | {"result": "Steps to 99% on validation"})
each = tuning[[*columns, "task", "seed", "steps", "steps_to_99", "held"]]
formats = dict.fromkeys(list(columns.values())[1:], "{:g}")
caption = "Every tuning run of the recipe. The last row is the recipe."
full_size.table(
    "recipe_tuning", each.rename(columns={"arm": "round"}), caption, tuning, shown, formats
)

# %% [markdown]
# **Our first attempt failed.** In round 1 all eight runs stayed, so we froze the first row, which leaves the embeddings
# alone, and began on $a + b$ with the fresh seeds 1000 to 1004. Seed 1000 reached 99% at step 130 and stayed until step 300. Seed 1001
# crept up to it at step 255, and then slipped to 98.8%. One slip is a failure, so we broke off there, and the other runs were never finished.
#
# Round 2 made seed 1001 a tuning seed. Small embeddings and a higher rate make the climb early and steep, and the earlier
# halving brings the rate down by the time that it ends. We froze the last row, and tested it on the seeds 2000 to 2004, as shown at the top.
#
# ## Where LIHR's gain comes from
#
# Back to the untuned settings of [notebook 2](02_lihr_training.ipynb). We move one of them at a time, for
# weight decay and LIHR alike. Nothing is tuned again, not even $\sigma$.

# %% tags=["plan"]
values = {"init_std": sizes.vary_init_std, "lr": sizes.vary_lr}
values["train_fraction"] = sizes.vary_train_fraction
moves = [(name, value) for name in values for value in values[name]]
methods = ["weight_decay", "lihr_rand"]
swept = study.runs(
    task, [lihr.Arm(method, **{name: value}) for name, value in moves for method in methods]
)
swept[["setting", "value"]] = [move for move in moves for _ in range(len(methods) * len(seeds))]

# %%
names = {"init_std": "initial size of the embeddings", "lr": "learning rate"}
names["train_fraction"] = "share of pairs in training"
figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), sharey=True, layout="constrained")
for ax, name in zip(axes, values, strict=True):
    marks = dots(swept[swept.setting == name])
    marks["x"] = marks.value.map(values[name].index) + 0.15 * marks.side
    marks["x"] += 0.15 * marks.seed.rank(pct=True) - 0.1
    scatter(marks, "x", "step", ax)
    ax.set_xticks(range(len(values[name])), [f"{value:g}" for value in values[name]])
    ax.set(xlabel=names[name], ylabel="steps to 99% held-out accuracy")
axes[0].set_ylim(bottom=0)
alt = "Steps to 99% with and without LIHR, as the initialisation, the rate and the amount of data change."
study.figure("lihr_gain", figure, swept, alt=alt)

# %% [markdown]
# A mark is one seed. Where LIHR's marks lie lower, it saves steps: 43% of them at the usual settings, and 50%
# with the least data. That gain is gone with the smallest embeddings, beside which the same $\sigma$ is a far
# larger noise. In the middle panel, weight decay alone needs only 383 steps at a rate of 0.01, far fewer than
# LIHR's 1,883 at the usual 0.001. At that high rate it does not stay at 99%, and two of LIHR's three seeds
# never get there. At 0.003, LIHR is both sooner and steadier.

# %% tags=["hide-input"]
numbers, shown = [], []
for (name, value), own in swept.groupby(["setting", "value"], sort=False):
    steps = lihr.summarize(own, by=["method"]).set_index("method")
    saving = lihr.compare(own[own.method == "lihr_rand"], own[own.method == "weight_decay"])
    numbers.append({"setting": name, "value": value, **steps["mean"], **asdict(saving)})
    shown.append([names[name].capitalize(), f"{value:g}", *steps.text, saving.text])
shown = pd.DataFrame(
    shown, columns=["Setting", "Value", "Weight decay", "LIHR-RAND", "Steps saved"]
)
caption = "Steps to 99%, and the share that LIHR saves with its 95% interval."
study.table("lihr_gain", pd.DataFrame(numbers), caption, swept, shown)

# %% [markdown]
# ## Is a small initialisation a trick for addition alone?
#
# Try it on a harder task too, with weight decay.

# %% tags=["plan"]
arms = [lihr.Arm("weight_decay", "Usual"), lihr.Arm("weight_decay", "Small", init_std=0.02)]
started = study.runs(sorted({task, study.profile.curve_task or task}), arms)
steps = lihr.summarize(started, by=["task_title", "arm"])
shown = steps[["task_title", "arm", "text"]].set_axis(
    ["Task", "Embeddings", "Steps to 99%"], axis=1
)
study.table("small_init", steps, "Weight decay, from two sizes of embeddings.", started, shown)

# %% [markdown]
# On addition it cuts the steps from 3,267 to 1,167. On the quadratic, one seed gains, one loses and one never
# gets there either way. That fits what the paper says. But `small` trains this task at a rate above the paper's
# range, so it is no test of the paper.
#
# ## What to take from this
#
# - **To get there fast and stay, use the recipe:** Muon at a high rate, which falls as the accuracy climbs.
#   It is tuned for this model and these two tasks. Elsewhere, tune `halve_from` first, with `validation_fraction=0.1`.
# - **The first touch of 99% is not enough.** A few steps later, the same model may get most inputs wrong. Keep training, and score often.
# - **Tune the learning rate before you add LIHR,** and tune it again afterwards.
#
# The search had one seed and a small validation split, so it finds good settings and not the best. AdamW shows
# that: one seed misses 99% with its chosen settings, while every seed gets there at a rate of 0.01 and the usual
# decay, each on its own split. And all this is for a table that the model can learn exactly. Where data are
# scarce, as on the graphs of [notebook 6](06_language_models.ipynb), partners bring new examples, which no
# optimiser can.
#
# ## Something to try
#
# - Train the recipe with `task="sub"`, or with `p=47`. Does it still hold, and does a later `halve_from` help?
# - Choose for steadiness: sort `complete(search)` by `"held"` first, descending. Who wins then?
# - Set `overrides = {"search_trials": 24}`. The earlier trials are kept. Does the ranking survive a finer search?
# - Set `overrides = {"tasks": ["sub"]}`. No mirrored pair helps there. Is the winner the same?
#
# [Notebook 11](11_claims.ipynb) returns to the paper, and judges its claims one by one.
