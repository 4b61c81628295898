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
# moves grokking too. If they are all tuned alike, what gets to 99% on held-out inputs first, and does LIHR
# still add to it?
#
# **The answer.** The optimiser Muon gets there first, but **its fast recipe does not hold**. On the paper's
# model and $a \times b$ it touches 99% after a median of 150 steps. Then every seed falls back, the worst to
# 39%. Norm clipping at its authors' rate takes 420 steps, and all three of its seeds stayed there for the 100
# steps that we watched. LIHR saves steps at a low learning rate, but a higher rate alone saves more, less steadily.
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
from dataclasses import asdict

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from scipy.stats import qmc

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, task, seeds = study.profile.leaderboard, study.profile.tasks[0], study.profile.seeds
print(study)

# %% [markdown]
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
    "Steps that LIHR saves": pd.Series({label: str(each) for label, each in saved.items()}),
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
    held_out = own[own.split == "test"]
    sns.lineplot(
        held_out, x="step", y="accuracy", hue="seed", palette="colorblind", legend=place == 0
    )
    ax.axhline(0.99, color="grey", linestyle=":")
    ax.set(
        xlim=(0, curves.step.max()), ylim=(0, 1.03), ylabel="held-out accuracy" * (place % 3 == 0)
    )
alt = "Held-out accuracy against steps for the winner, alone and with LIHR, and for norm clipping."
study.figure("confirmation", figure, confirmation, alt=alt)

# %% [markdown]
# A line is one seed, and it ends ten evaluations after it first touches the dotted 99%. Muon shoots up and then
# swings: three of its six runs drop below 50%. Their training accuracy drops with it, so this is an unstable
# optimiser and not overfitting. With LIHR it is slower, and its dips are shallower. Norm clipping climbs and stays.

# %% tags=["hide-input"]
since_99 = curves.step >= curves.id.map(confirmation.set_index("id").steps_to_99)
lowest = curves[since_99 & (curves.split == "test")].groupby("id").accuracy.min()
each = confirmation[["task", "task_title", "arm", "seed", "steps_to_95", "steps_to_99", "held"]]
each = each.assign(lowest_after_99=confirmation.id.map(lowest))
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
    shown.append([names[name].capitalize(), f"{value:g}", *steps.text, str(saving)])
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
# - **Muon at its winning rate is a record, and not a recipe.** It shows how early 99% can be touched. A few steps
#   later, the same model may get most inputs wrong.
# - **To get there and stay, try norm clipping at its authors' rate:** `optimizer="norm_clip", lr=1e-3`. We ran
#   that only on $a \times b$ at the paper's size. In the search, at reduced size, no rate under 0.003 got there within 1,000 steps.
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
# - Choose for steadiness: sort `complete(search)` by `"held"` first, descending. Who wins then?
# - Set `overrides = {"search_trials": 24}`. The earlier trials are kept. Does the ranking survive a finer search?
# - Set `overrides = {"tasks": ["sub"]}`. No mirrored pair helps there. Is the winner the same?
#
# [Notebook 11](11_claims.ipynb) returns to the paper, and judges its claims one by one.
