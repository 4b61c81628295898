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
# # 2. LIHR: label-invariant Hessian regularisation
#
# $3 + 5$ and $4 + 4$ have the same answer, and we know so without doing either sum. LIHR uses such
# knowledge. It mixes each input with a *partner* that has the same label, and takes the
# gradient at noisy weights.
#
# **The questions.** Does that shorten grokking? And if so, is it the shared label that helps, or
# would any partner, or the noise alone, do as well?
#
# **The answer.** It does shorten it, but we could not confirm that the shared label is why.
#
# - On $a + b$ at the paper's size, over eight seeds, LIHR groks in 6,388 steps where weight decay
#   takes 10,612. Random partners do just as well, and a method with weight noise and no partners (NSO) takes fewer steps,
#   though more computing.
# - On $a - b$ and $a / b$ at that size, over three seeds, LIHR saves 49% and 44% of weight decay's steps, much as in the paper.
#   It beats NSO on the first, and we cannot tell the two apart on the second.
# - On the harder $a^2 + ab + b^2$ at that size, over three seeds, the variant that takes the hardest of several partners (LIHR-MAX)
#   reaches 99% in 37% fewer steps than NSO, where the paper has 44%. The variant that draws one partner (LIHR-RAND) leads at 95% accuracy.
#   It keeps a clear lead at 98% only with held-out inputs as partners, which the paper's algorithm allows.
# - At a reduced size, the shared label matters only once the partner is 40% of the mix, where it prevents harm. There, LIHR helps on all four basic operations.
#   It falls short on the two quadratics, but those train at 50 times the paper's learning rate.
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §3). On $a + b$, weight decay
# takes 15,000 steps, and its two variants of LIHR take 6,700 and 5,300. LIHR beats every baseline of
# [notebook 1](01_grokking_baselines.ipynb), and both the noise and the partners are essential.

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
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from itertools import cycle

import matplotlib.pyplot as plt
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.nn import functional as F

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
full = study if study.profile.name == "paper" else study.published("paper")
reduced = study.published("small") if study is full else study
sizes = {"full": full, "reduced": reduced}
print(study)

# %% [markdown]
# ## The delay, without and with LIHR
#
# As in notebook 1, **full size** is the paper's own setting, read from the committed runs. **Reduced size** is the
# profile of the first cell. Steps at one size cannot be compared with those at the other.

# %% tags=["plan"]
race = full.runs(full.profile.tasks[0], ["weight_decay", "lihr_rand"], full.profile.ablation_seeds)

# %%
figure, panels = plt.subplots(
    1, 2, figsize=(10, 3.4), sharex=True, sharey=True, layout="constrained"
)
for ax, (arm, runs) in zip(panels, race.groupby("arm", sort=False), strict=True):
    for curve in (run.history for run in runs.run):
        ax.plot(curve.step, curve.train_acc, color="silver", lw=2.5, label="training half")
        colour = study.palette[arm]
        ax.plot(curve.step, curve.test_acc, color=colour, lw=1, zorder=3, label="held-out half")
    fit, grok = runs[["steps_to_fit", "steps_to_99"]].mean(skipna=False)
    if pd.notna(grok - fit):
        band = ax.axvspan(fit, grok, color="#FBEFD0", label=f"delay: {grok - fit:,.0f} steps")
        ax.legend(handles=[*ax.lines[:2], band], loc="lower right", frameon=True)
        ax.set_title(f"{arm} groks at step {grok:,.0f} on average")
    ax.set(xlabel="steps", ylim=(0, 1.03))
    ax.xaxis.set_major_formatter("{x:,.0f}")
panels[0].set_ylabel(f"right answers to {race.task_title[0]} (mod {race.p[0]:.0f})")
panels[0].yaxis.set_major_formatter("{x:.0%}")
alt = "Under weight decay, held-out accuracy follows training accuracy after a long delay. Under LIHR the delay is short."
study.figure("grokking_and_lihr", figure, race, alt=alt)

# %% [markdown]
# A line is one seed, and the band is the mean delay: from 99% on the training half to 99% on the held-out half.
# LIHR shortens it from both ends. It memorises about 2,500 steps later, and groks about 4,200 steps sooner.
#
# ## The method
#
# ### Partners come from a symmetry
#
# Each task has a *group* of transformations $g$ that keep the label. The *orbit* of an
# input $x$ is everything that the group can turn it into, and a partner $gx$ is drawn from there.
#
# | Task | $g(a, b)$, modulo $p$ | Transformations |
# | --- | --- | --- |
# | $a + b$ | $(a + k,\ b - k)$ | $p$ |
# | $a - b$ | $(a + k,\ b + k)$ | $p$ |
# | $a \times b$ | $(ka,\ b/k)$ for $k \ne 0$ | $p - 1$ |
# | $a / b$ | $(ka,\ kb)$ for $k \ne 0$ | $p - 1$ |
# | $a^2 + ab + b^2$ | any two of $a$, $b$ and $-a-b$, in either order, or their negatives | 12 |
# | $a^2 + ab + b^2 + a$ | all that $(b - 1,\ a + 1)$ and $(a,\ -a-b)$ generate | 6 |

# %%
titles = {"add": "a + b", "sub": "a − b", "mul": "a × b", "div": "a / b"}
titles |= {"quad": "a² + ab + b²", "quad_asym": "a² + ab + b² + a"}
p = study.profile.picture_p
x = torch.tensor([[2, p, 5 % p, p + 1]])  # the tokens of "2 ∘ 5 ="

figure, grid = plt.subplots(2, 3, figsize=(8, 5.6), sharex=True, sharey=True, layout="constrained")
for ax, (name, title) in zip(grid.flat, titles.items(), strict=True):
    task = lihr.modular_task(name, p)
    lihr.check_invariance(task)  # raises an error if the group ever changes a label
    inputs = torch.cat([task.train_inputs, task.test_inputs])
    alike = inputs[task.label(inputs) == task.label(x)]
    orbit = task.transform(x.repeat(50 * p, 1), torch.Generator().manual_seed(0)).unique(dim=0)
    ax.plot(alike[:, 0], alike[:, 2], "s", color="#CFE8F5", ms=11, label="has the label of x")
    ax.plot(orbit[:, 0], orbit[:, 2], "o", color=study.palette["lihr_rand"], label="its orbit")
    ax.plot(x[:, 0], x[:, 2], "ko", fillstyle="none", ms=12, label="x")
    ax.set(title=f"{title}: {len(orbit)} of {len(alike)}", xlabel="a", ylabel="b")
    ax.set(xticks=range(0, p, p // 4 or 1), yticks=range(0, p, p // 4 or 1))
    ax.label_outer()
figure.legend(handles=list(ax.lines), loc="outside upper center", ncols=3)
alt = "For each task, one input, its orbit, and all the inputs that share its label."
study.figure("orbits", figure, f"modulo {p}; no run", alt=alt)

# %% [markdown]
# The titles count how many of the inputs with the label of $x$ its orbit reaches. On the four basic operations it reaches
# them all: to know the group is to know the task. The quadratics' groups stay small as $p$ grows, so they tell less and less.
#
# ### Mix the inputs, and shake the weights
#
# Tokens cannot be mixed, so their *embeddings* are: the model's vectors for $x$ move a share $\alpha$ of the way to
# those for $gx$. Meanwhile every weight $W$ gets Gaussian noise $U$ of deviation $\sigma$. With the model $f$, the label $y$ and the
# loss $\ell$, **LIHR-RAND** descends
#
# $$\mathbb{E}_{U}\ \mathbb{E}_{g}\ \ell\big(f_{W + U}(x + \alpha (gx - x)),\ y\big).$$
#
# To second order, the noise adds $\frac{\sigma^2}{2} \operatorname{Tr} \nabla_W^2 \ell$ to the loss. That trace of the *Hessian*
# says how sharply the loss curves, so the noise is the "Hessian regularisation" of the name. **LIHR-MAX** draws four partners
# for each input, and keeps the one whose mix has the largest loss. Here is the paper's Figure 1a.

# %%
alt = "An input is mixed with each of three partners, and the gradients are taken at noisy weights."
study.figure("figure_1a", lihr.plot_schematic(p), "a schematic, not data", alt=alt)

# %% [markdown]
# In code, it is three lines. The optimiser steps after the `with` block, on the clean weights. The experiments
# run a faster form, which a test holds to the same gradient.


# %%
def lihr_gradient(model: torch.nn.Module, batch: tuple, generator: torch.Generator) -> None:
    x, gx, y = batch
    with lihr.weight_noise(model.parameters(), sigma=0.01, generator=generator):
        mixed = model.embed(x) + 0.2 * (model.embed(gx) - model.embed(x))
        F.cross_entropy(model.from_embeddings(mixed), y).backward()


config, generator = lihr.RunConfig(task="add"), torch.Generator().manual_seed(0)
task, model = config.build_task(), config.build_model()
x, y = task.train_inputs[:3], task.train_labels[:3]
gx = task.transform(x, generator)
lihr_gradient(model, (x, gx, y), generator)
for one, other, held_out in zip(x, gx, task.is_held_out(gx), strict=True):
    print(f"{one[0]} + {one[2]} is mixed with {other[0]} + {other[2]}", "(held out!)" * held_out)

# %% [markdown]
# ### The group can leak held-out inputs
#
# An orbit does not respect the split. The paper's Algorithm 1 draws from the whole orbit, so a partner is often
# a held-out input, and it arrives with its label. So here every run names its rule for `partners`:
#
# - `train` draws from the orbit less the held-out inputs. It leaks nothing, and we use it unless we say otherwise.
# - `orbit` draws from the whole orbit, as the algorithm is written. Its results are marked as leaking.
# - `same_label` draws any training input with the label of $x$. It leaks nothing either, and uses no group.
# - `random` draws any training input, and keeps the label of $x$. It is the control: mixing without a shared label.

# %%
tasks = {title: lihr.modular_task(name, p=97) for name, title in titles.items()}
leaks = pd.DataFrame(
    {"task": title, "partners": rule, **asdict(lihr.leakage(task, rule))}
    for title, task in tasks.items()
    for rule in ("train", "orbit", "same_label", "random")
)
shown = leaks.pivot_table("held_out", "task", "partners", sort=False).rename_axis("Task")
caption = "The share of partners that are held-out inputs, under each rule."
study.table("leakage", leaks, caption, "modulo 97; seed 0", shown, dict.fromkeys(shown, "{:.0%}"))

# %% [markdown]
# With `orbit`, half of the partners leak. The quadratics hold out only a tenth of their pairs, so fewer do there.
#
# ### Without the leak, is the group needed?
#
# Take the held-out inputs out of an orbit of $a + b$. What is left is just the training inputs with the same label, and the
# training set itself tells which those are. So we count how often `same_label` draws a partner that `train` could have drawn.
# To find the orbits, we link each input to 20 of its transforms, and see what hangs together.


# %%
def share_in_orbit(task: lihr.Task) -> float:
    inputs = torch.cat([task.train_inputs, task.test_inputs]).repeat(20, 1)
    moved = task.transform(inputs, torch.Generator().manual_seed(0))
    p = task.num_classes
    start, end, train = (x[:, 0] * p + x[:, 2] for x in (inputs, moved, task.train_inputs))
    _, orbit = connected_components(coo_array(([1] * len(start), (start, end)), (p * p, p * p)))
    rows = pd.DataFrame({"orbit": orbit[train], "label": task.train_labels})
    in_orbit, alike = (rows.groupby(by).transform("size") for by in ("orbit", "label"))
    return (in_orbit / alike).mean()


shares = pd.DataFrame({"task": list(tasks), "share": map(share_in_orbit, tasks.values())})
shown = shares.set_axis(["Task", "In the orbit"], axis=1)
caption = "The share of same-label partners that are in the orbit of x."
study.table("same_label", shares, caption, "modulo 97; seed 0", shown, {"In the orbit": "{:.1%}"})

# %% [markdown]
# On $a + b$, $a - b$ and $a / b$ the two rules draw from the very same inputs. On $a \times b$ they agree 98.9% of the time,
# and differ only on the products that equal 0, which fall into three orbits. **So on the four basic operations, leak-free LIHR
# needs no group at all:** `partners="same_label"` does the same from the labels alone. On the quadratics it is another method.
#
# ## Tables 4 and 1: LIHR beside every baseline
#
# [Notebook 1](01_grokking_baselines.ipynb) explains the baselines. The two that matter most here are SAM (sharpness-aware
# minimisation) and NSO (noise stability optimisation), which shakes the weights as LIHR does, and mixes nothing.
# The paper does not say whether its partners leaked. So at full size we also run LIHR-RAND on the quadratic with `orbit`.


# %% tags=["plan"]
def at_both_sizes(ask: Callable[[lihr.Study], pd.DataFrame]) -> pd.DataFrame:
    frames = [ask(size).assign(scale=scale) for scale, size in sizes.items()]
    return pd.concat(frames, ignore_index=True)


def table_4_runs(size: lihr.Study) -> pd.DataFrame:
    # The paper runs dropout and Frob-SAM on the symmetric tasks only.
    symmetric = ["add", "mul", "quad", size.profile.tasks[0]]
    dropout, frob_sam = (lihr.Arm(name, only_on=symmetric) for name in ("dropout", "frob_sam"))
    arms = ["weight_decay", dropout, "sam", frob_sam, "nso", "data_aug", "grok_transfer"]
    return size.runs(size.profile.tasks, [*arms, "lihr_max", "lihr_rand"])


methods = at_both_sizes(table_4_runs)
at_full_size, at_reduced_size = (methods[methods.scale == scale] for scale in sizes)

with_leak = lihr.Arm("lihr_rand", "LIHR-RAND, orbit", partners="orbit")
arms = [lihr.Arm("lihr_max", "LIHR-MAX, orbit", partners="orbit"), with_leak]
at_full_size = pd.concat([at_full_size, full.runs("quad", arms).assign(scale="full")])
at_full_size = pd.concat(
    [runs for _, runs in at_full_size.groupby("task", sort=False)], ignore_index=True
)

# %% tags=["hide-input"]
table_4 = lihr.paper_table(4)
HEADINGS = {"task_title": "Task", "arm": "Method", "text_to_99": "Steps to 99%"}
HEADINGS |= {"paper_text": "The paper's", "text_to_95": "Steps to 95%", "scale": "Size"}
LEFT_OUT = " Rows with no run are left out."


def begun(runs: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Keep the groups that have a stored run. The line under a result counts what is missing."""
    some = runs.groupby(by).status.transform(lambda status: (status != "not run").any())
    return runs[some.astype(bool)] if some.any() else runs


def steps_of(
    runs: pd.DataFrame, paper: pd.DataFrame = table_4, pattern: str = "{:,.0f}"
) -> pd.DataFrame:
    """A row for each size, task and arm, with the paper's value beside ours at full size."""
    keys = ["profile", "scale", "task", "task_title", "arm", "method"]
    at_99, at_95 = (lihr.summarize(runs, f"steps_to_{goal}", keys, pattern) for goal in (99, 95))
    steps = at_99.merge(at_95, on=[*keys, "seeds"], suffixes=("_to_99", "_to_95"))
    steps["last_test_acc"] = lihr.summarize(runs, "test_acc", keys)["mean"]
    steps["leak"] = lihr.summarize(runs, "leak", keys)["mean"]
    steps = steps.merge(paper, how="left")
    steps["arm"] += [f" (leaks {share:.0%})" if share else "" for share in steps.leak]
    return steps.assign(paper_text=steps.paper_text.where(steps.scale == "full"))


def show(
    name: str,
    steps: pd.DataFrame,
    caption: str,
    runs: pd.DataFrame,
    shown: pd.DataFrame | None = None,
) -> None:
    if shown is None:
        there = steps[steps.text_to_99 != "not run"]
        caption += LEFT_OUT * (0 < len(there) < len(steps))
        shown = (there if len(there) else steps)[list(HEADINGS)].rename(columns=HEADINGS)
        shown = shown.drop(columns=["Size"] * (steps.scale.nunique() == 1))
    study.table(name, steps.drop(columns=steps.filter(like="text")), caption, runs, shown)


def named(name: str, size: lihr.Study) -> str:
    return name if size is study else f"{name}_{size.profile.name}"


def draw_steps(runs: pd.DataFrame, by: list[str], paper: pd.DataFrame | None = None) -> plt.Figure:
    """A panel for each group, a row in it for each arm, and a dot for each seed."""
    groups = list(begun(runs, by).groupby(by, sort=False))
    across, down = min(len(groups), 2), -(-len(groups) // 2)
    height = down * (0.9 + 0.27 * runs.arm.nunique()) + 0.4
    figure, keys = plt.figure(figsize=(4 + 3 * across, height), layout="constrained"), {}
    for place, (_, own) in enumerate(groups):
        marks = None if paper is None else own.merge(paper).groupby("arm").paper.first().to_dict()
        ax = lihr.plot_steps(own, paper=marks, ax=figure.add_subplot(down, across, place + 1))
        ax.set_title(f"{ax.get_title()}, {own.scale.iloc[0]} size")
        if legend := ax.get_legend():
            keys |= {key.get_label(): key for key in legend.legend_handles}
            legend.remove()
    labels = [label.replace("the paper", "the paper, to 100%") for label in keys]
    figure.legend(keys.values(), labels, loc="outside upper center", ncols=5)
    return figure


# %% [markdown]
# ### At full size

# %%
alt = (
    "Steps to 99% for each method and seed at the paper's size, with the paper's value beside them."
)
study.figure(
    "steps_at_full_size", draw_steps(at_full_size, ["task"], table_4), at_full_size, alt=alt
)
caption = "Table 4 at full size. Steps to grok, as mean ± standard deviation over seeds."
show(named("table_4", full), steps_of(at_full_size), caption, at_full_size)

# %% [markdown]
# A dot is one seed, a diamond is the paper's mean, and further left is faster. Like the paper's, this table has three seeds.
# At this size we have run all nine methods on the paper's three main tasks, and its seven methods on $a - b$ and $a / b$, but for SAM on $a - b$.
# A *saving* compares two methods seed against seed, and averages the ratios on a log scale,
# so it can differ a little from what their mean steps suggest.
#
# On $a + b$, both variants of LIHR land within 1,000 steps of the paper's values. But most of our baselines are faster than the paper's,
# so LIHR's lead is smaller: it beats weight decay and SAM under every seed, and loses to GrokTransfer. These three seeds cannot tell it from NSO,
# but [eight seeds](#what-does-the-work) can.
#
# On $a \times b$, LIHR-RAND takes 6,133 steps, close to the paper's 5,900, and weight decay takes 9,600, well under
# the paper's 15,000. LIHR-RAND groks sooner under each seed and saves 36% of the steps, but three seeds leave a wide 95% interval, from −2% to 59%.
# LIHR-MAX saves 35%, from 2% to 58%. Both beat SAM (13,233 steps) under every seed, and also Frob-SAM (18,067), which is
# [slow even to fit its training set](../docs/deviations.md#baselines). But these seeds
# cannot tell either from NSO, which takes 6,667. GrokTransfer is again the fastest,
# with an embedding that [we widened for this task](../docs/deviations.md#baselines). But it takes 2,067 steps where the paper's takes 9,000, so it is no test of the paper's comparison.
#
# On both tasks LIHR is steady: its steps vary less from seed to seed than those of weight decay, dropout, SAM, Frob-SAM, NSO or augmentation.
#
# On $a - b$ and $a / b$, the order of the operands matters, so memorising $(a, b)$ does not answer $(b, a)$. There LIHR-RAND groks before weight decay and augmentation under every seed.
# On $a - b$ it saves 49% of weight decay's steps, with an interval from 25% to 65%, and the paper has 52%. On $a / b$ it saves 44%, from 34% to 53%, and the paper has 43%.
# It also beats NSO on $a - b$ under every seed, saving 20%, with an interval from 3% to 35%, where the paper has 8%.
# On $a / b$ these seeds cannot tell it from NSO: it saves 1%, from −42% to 30%, where the paper has 39%. Our NSO takes 8,167 steps there, and the paper's takes 15,000.
# Against SAM it saves 52% on $a / b$, from 43% to 60%, where the paper has 56%.
# LIHR-MAX takes within 300 steps of LIHR-RAND on both tasks, on average. In the paper it takes 3,800 more on $a / b$, and 2,000 more on $a - b$, which is within its standard deviation there.
# GrokTransfer is the fastest on both. But it takes about a ninth of the paper's steps, so again it is no test of the paper's comparison.
#
# On $a^2 + ab + b^2$, leak-free LIHR-RAND passes 95% before weight decay and NSO under each of the three seeds. It saves 29% of weight decay's steps to there, with an interval
# from 27% to 31%, where the paper has a saving of 36%, counted at full accuracy. It saves 37% of NSO's, from 6% to 57%, where the paper has 46%.
# All three methods then [creep up to 99%](#the-last-percent-on-the-quadratic), and no run stays there.
# NSO touches it after 58,833 steps on average, and the paper's NSO needs 54,000 to reach 100%. LIHR-RAND touches it after 61,333 steps on average, where the paper has 29,000.
# Of the three, weight decay touches it first under two seeds, and not within 80,000 steps under the other, so at 99% we cannot rank them.
# With `orbit`, 9% of the partners are held-out pairs, and LIHR-RAND touches 99% after 46,100 steps on average. That is sooner than without the leak under every seed,
# but still later than the paper's LIHR-RAND.
#
# Leak-free LIHR-MAX touches 99% before all of these under every seed, though it does not stay there either. It takes 37,100 steps on average, and the paper has 30,000, to 100%.
# That saves 37% of NSO's steps, with an interval from 33% to 41%, and the paper has 44%.
# It is a lead in steps alone: LIHR-MAX makes more passes through the model than NSO and, on an AMD EPYC, takes no less CPU time.
#
# Data augmentation touches 99% after 63,100 steps on average, and the paper has 53,000 ± 16,000. It keeps pace with weight decay to 95%, as it should, since without the leak it only redraws the training set.
# Under every seed, LIHR-MAX touches 99% before augmentation does. It saves 41% of the steps, and the paper has 43%. Leak-free LIHR-RAND saves 29% of augmentation's steps to 95%, but has no clear lead at 99%.
#
# SAM touches 99% after 67,100 and 91,300 steps, and the paper has 88,000. Under the remaining seed it does not within 120,000.
# LIHR-MAX saves at least 59% of its steps, and the paper has 66%.
# Our dropout does not reach 99% within 80,000 steps under any seed, where the paper's takes 40,000. [Notebook 1](01_grokking_baselines.ipynb#the-papers-figures-2a-and-2b) draws its curves.
# Our Frob-SAM [stalls](#why-frob-sam-stalls-on-the-quadratic) under every seed before it fits its training set, so it is no test of the paper's, which takes 46,000 steps.
# Our GrokTransfer fails on this task too, and never gets 60% of its training set right. Its tiny first network learns almost nothing here, scoring 5% on its validation pairs.
# It gives $a$ and $-a$ nearly one embedding, which leaves the transformer [blind to signs](#why-lihr-falls-short-on-the-reduced-quadratic). The paper's takes 68,000 steps, so ours is no test of that comparison either.
#
# Steps are not the whole cost, since a step may take several *passes* through the model. And not every run stays at 99%
# for the ten evaluations that we watch it afterwards. The next table shows both for $a + b$.

# %% tags=["hide-input"]
first = at_full_size[at_full_size.task == full.profile.tasks[0]]
on_cpu = [run.record.get("machine", {}).get("device") == "cpu" for run in first.run]
first = first.assign(cpu_seconds_to_99=first.seconds_to_99.where(on_cpu))
costs = {"steps_to_99": "Steps", "passes_to_99": "Passes", "cpu_seconds_to_99": "CPU seconds"}
summaries = {column: lihr.summarize(first, column, "arm").set_index("arm") for column in costs}
numbers = pd.DataFrame({column: each["mean"] for column, each in summaries.items()})
shown = pd.DataFrame({costs[column]: each.text for column, each in summaries.items()})
numbers["stayed"] = shown["Seeds that stayed at 99%"] = first.groupby("arm").held.sum(min_count=1)
perfect = first.steps_to_100.notna().where(first.status != "not run").astype(float)
numbers["perfect"] = shown["That reached 100%"] = perfect.groupby(first.arm).sum(min_count=1)
caption = f"The cost of reaching 99% on {first.task_title.iloc[0]} at full size."
caption += f" Timed on: {'; '.join(first.hardware[on_cpu].unique())}." * any(on_cpu)
study.table("cost", numbers, caption, first, shown.rename_axis("Method"))

# %% [markdown]
# In CPU seconds LIHR-RAND only ties with weight decay, because drawing the noise and the partners takes time too. LIHR-MAX costs
# 2.7 times as much for no fewer steps. GrokTransfer's seconds include its tiny first network, and it is still the cheapest. The runs
# were timed on different machines, so trust a factor of two here, and not a tenth.
#
# Two things here favour LIHR. LIHR-RAND needs about half of NSO's passes. And the paper counts steps to about 100%, which LIHR-MAX reaches
# in all three seeds before we stop, NSO in one, and weight decay in none. Our runs end too soon to compare the methods at that threshold.
#
# ### The last percent on the quadratic
#
# On $a^2 + ab + b^2$, a model gets about 90% of the held-out pairs right just by knowing that $(a, b)$ and its *mirror image* $(b, a)$ have one answer.
# Whatever else it learns shows in the last tenth, so we draw the share of wrong answers, on a log scale.

# %% tags=["plan"]
on_quadratic = full.runs("quad", ["weight_decay", "nso", "lihr_rand", with_leak, "lihr_max"])

# %%
figure, (panels,) = plt.subplots(
    1, on_quadratic.seed.nunique(), figsize=(10, 3.4), squeeze=False,
    sharex=True, sharey=True, layout="constrained",
)  # fmt: skip
for ax, (seed, runs) in zip(panels, on_quadratic.groupby("seed"), strict=True):
    for run in runs.itertuples():
        curve, colour = run.run.history, "orange" if run.leak else study.palette[run.arm]
        ax.plot(curve.step, 1 - curve.test_acc, color=colour, lw=0.8, label=run.arm)
    ax.set(title=f"seed {seed}", xlabel="steps", yscale="log", ylim=(0.005, 0.25))
    ax.locator_params("x", nbins=4)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.grid(axis="y")
ax.set_yticks([0.01, 0.02, 0.05, 0.1, 0.2], ["1%", "2%", "5%", "10%", "20%"])
panels[0].set_ylabel("held-out pairs that are wrong")
figure.legend(handles=list(ax.lines), loc="outside upper center", ncols=5)
alt = "Held-out errors on the quadratic wait near 10%, and then fall slowly towards 1%."
study.figure("quadratic_curves", figure, on_quadratic, alt=alt)

# %% tags=["hide-input"]
is_lihr = on_quadratic.method.str.startswith("lihr")
saved = pd.DataFrame(
    {"arm": arm, "rival": rival, "accuracy": goal, **asdict(lihr.compare(ours, runs, goal))}
    for arm, ours in on_quadratic[is_lihr].groupby("arm", sort=False)
    for rival, runs in on_quadratic[~is_lihr].groupby("arm", sort=False)
    for goal in (0.95, 0.96, 0.97, 0.98, 0.99)
)
shown = saved.assign(accuracy=saved.accuracy.map("{:.0%}".format))
shown = shown.pivot_table("text", ["arm", "accuracy"], "rival", "first", sort=False)
shown = shown.rename_axis(["Method", "Held-out accuracy"])
caption = "The share of each rival's steps that LIHR saves on a² + ab + b², with its 95% interval."
study.table("quadratic_savings", saved, caption, on_quadratic, shown)

# %% [markdown]
# **Weight decay and NSO wait near the mirror's 10%. LIHR-RAND does not, but they catch up.** Without the leak, its lead is clear up to 96% over weight decay, and up to 97% over NSO.
# At 98% the intervals hold both zero and the paper's savings.
# With `orbit` the lead is clear up to 98% over both, and near the paper's savings of 36% and 46%.
# LIHR-MAX keeps its lead without the leak: under every seed, it reaches each level from 95% to 99% before either rival.
# We count the first step that reaches a level, which favours a curve that jumps about as weight decay's does.
#
# NSO has the noise without the partners, and these seeds cannot tell it from weight decay. So on this task, unlike on $a + b$, the early lead seems to come from the partners.
# We have not run random partners here, so we cannot say whether it needs their shared label.
#
# Why is 99% so hard to reach? Of the 941 held-out pairs, 99% allows nine to be wrong. We sort the pairs into three kinds, and count the errors
# in each: those whose mirror image is in the training set, those with $a = b$, which are their own mirror image, and the others.


# %% tags=["plan"]
def errors_by_kind(subject: lihr.Subject) -> dict[str, int]:
    p = subject.config.settings["p"]
    ((trained, _),), ((x, y),) = (subject.batches(p * p, split=each) for each in ("train", "test"))
    in_training = torch.zeros(p, p, dtype=torch.bool, device=subject.device)
    in_training[trained[:, 0], trained[:, 2]] = True
    a, b, wrong = x[:, 0], x[:, 2], subject.model(x).argmax(dim=1) != y
    kinds = {"mirrored": in_training[b, a], "equal": a == b, "other": ~in_training[b, a] & (a != b)}
    counts = {kind: int(pairs.sum()) for kind, pairs in kinds.items()}
    return counts | {f"{kind}_wrong": int(wrong[pairs].sum()) for kind, pairs in kinds.items()}


KINDS = {"mirrored": "Mirror image in training", "equal": "a = b", "other": "The others"}
counted = [*KINDS, *(f"{kind}_wrong" for kind in KINDS)]
errors = full.measure(errors_by_kind, on_quadratic, columns=counted)


# %% tags=["hide-input"]
def wrong_of(counts: pd.DataFrame, kind: str) -> list[str]:
    both = zip(counts[f"{kind}_wrong"], counts[kind], strict=True)
    return [f"{wrong:.0f} of {pairs:.0f}" for wrong, pairs in both]


numbers = errors.loc[errors.status == "measured", ["arm", "seed", "step", "test_acc", *counted]]
shown = numbers[["arm", "seed", "step"]].set_axis(["Method", "Seed", "Step"], axis="columns")
for kind, heading in KINDS.items():
    shown[heading] = wrong_of(numbers, kind)
caption = "Wrong answers among the held-out pairs of a² + ab + b² at full size, at the last step."
study.table("quadratic_errors", numbers, caption, errors, shown, {"Step": "{:,.0f}"})

# %% [markdown]
# **Pairs with $a = b$ are 1% of the held-out set, and give over half of the errors.** A split has only 8 to 10 held-out pairs with $a = b$, and all runs but three miss 6 to 9 of them,
# which is about all that 99% allows. Between them, the runs miss just one pair whose mirror image they have seen, and 7% of the others.
#
# ### What the models learn on the quadratic
#
# How do they get the others right? $(a, b)$ also has the answer of its *negative*, $(-a, -b)$. So a model need not learn the formula: it could
# treat a pair as it treats its negative, and recall that one's answer. We check this in two ways.
#
# - **Does it treat them alike?** A model gives a pair a score for each possible answer. Take away the mean scores of all pairs with the same label, and what is left is that pair's
#   *quirks*. The cosine between the quirks of two pairs is 1 if the model treats them alike, and near 0 if they only share a label. Besides $(a, b)$
#   itself, the orbit has the mirror image, the negatives of both, and eight more pairs, such as $(a, -a - b)$.
# - **Does it need them?** A held-out pair with no mirror image in training may still find its negative there, and that one's mirror image.
#   So it has two negatives in training, one or none.
#   If the model recalls their answer, it must fail where there is none. If it knows the formula, it will not.
#
# We measure the three runs with `orbit`, the three of LIHR-MAX, seed 0 of weight decay and of leak-free LIHR-RAND, and an untrained model.
# The last three rows are dropout's, whose runs fall short of 99%.


# %% tags=["plan"]
def symmetries_learnt(subject: lihr.Subject) -> dict[str, float]:
    p = subject.config.settings["p"]
    (train,), (test,) = (subject.batches(p * p, split=each) for each in ("train", "test"))
    x, y = map(torch.cat, zip(train, test, strict=True))
    a, b, scores = x[:, 0], x[:, 2], subject.model(x)
    rows = torch.arange(p * p, device=subject.device)
    row_of = (a * p + b).argsort()

    def image(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return row_of[first % p * p + second % p]

    labels = F.one_hot(y, p).to(scores.dtype)
    quirks = scores - (labels.T @ scores)[y] / labels.sum(dim=0)[y, None]
    quirks -= quirks.mean(dim=1, keepdim=True)

    def likeness(other: torch.Tensor) -> float:
        return F.cosine_similarity(quirks, quirks[other])[other != rows].mean().item()

    c, trains = -a - b, rows < len(train[0])
    rest = [image(s * u, s * v) for s in (1, -1) for u, v in [(a, c), (c, a), (b, c), (c, b)]]
    found = {"mirror": likeness(image(b, a)), "negative": likeness(image(-a, -b))}
    found["rest"] = max(map(likeness, rest))
    negatives = trains[image(-a, -b)].int() + (trains[image(-b, -a)] & (a != b)).int()
    unmirrored, wrong = ~trains & ~trains[image(b, a)], scores.argmax(dim=1) != y
    for count in range(3):
        pairs = unmirrored & (negatives == count)
        found |= {f"with_{count}": int(pairs.sum()), f"with_{count}_wrong": int(wrong[pairs].sum())}
    return found


NEGATIVES = {"with_2": "Wrong, with two negatives", "with_1": "With one", "with_0": "With none"}
COSINES = {"mirror": "Mirror image", "negative": "Negative", "rest": "Closest of the eight"}
noted = [*COSINES, *NEGATIVES, *(f"{kind}_wrong" for kind in NEGATIVES)]
examined = full.runs("quad", ["weight_decay", "lihr_rand"], [0])
all_seeds = full.runs("quad", [with_leak, "lihr_max", "dropout"])
examined = pd.concat([examined, all_seeds], ignore_index=True)
untrained = full.measure(symmetries_learnt, examined[:1], at=0, columns=noted)
learnt = full.measure(symmetries_learnt, examined, columns=noted)

# %% tags=["hide-input"]
numbers = pd.concat([untrained.assign(arm="Untrained"), learnt], ignore_index=True)
numbers = numbers.loc[numbers.status == "measured", ["arm", "seed", "step", *noted]]
shown = numbers[["arm", "seed", *COSINES]].rename(
    columns={"arm": "Method", "seed": "Seed"} | COSINES
)
for kind, heading in NEGATIVES.items():
    shown[heading] = wrong_of(numbers, kind)
caption = (
    "What models learn of a² + ab + b² at full size. First the mean cosine between the quirks of a "
    "pair and of another in its orbit. Then the wrong answers, by the number of negatives in training."
)
formats = dict.fromkeys(COSINES.values(), "{:.2f}")
study.table("quadratic_symmetries", numbers, caption, learnt, shown, formats)

# %% [markdown]
# **The models that touch 99% have learnt a second symmetry, and seem not to have learnt the formula.** Training raises the cosine between a pair and its negative from about 0 to 0.8 or more.
# That is the telling column, since even an untrained model treats pairs alike if they share an operand. For the other eight pairs of the orbit, the cosine ends under 0.2.
#
# The errors agree. Those models miss 4% of the pairs with two negatives in training, 31% of those with one, and every pair with none, even where `orbit` has shown it as a partner.
# Our splits have only 10 pairs of that last kind, though, and they come down to four cases by mirror and sign. A pair with $a = b$ has at most one negative, which explains a part of their errors.
#
# Dropout's models are only part of the way there after 80,000 steps. Their cosine with the negative is 0.69 to 0.81, and they still miss 33% of the pairs with two negatives in training.
#
# Recall would also be why none of our full-size runs on this task reaches 100%: each split has 2 to 6 held-out pairs with nothing to recall. The paper's models reach about 100%, and we see three possible reasons.
#
# - Its "about 100%" may be this very ceiling. A model that missed only those pairs would score 99.4% to 99.8%.
# - Longer training may find the formula. We stop a run 1,000 steps after it first touches 99%.
# - The paper may score all pairs, trained or not, as [its language models seem to](06_language_models.ipynb). Scored so, every run here but dropout's ends above 99.8%.
#
# ### At reduced size, on all six tasks

# %%
alt = "Steps to 99% for each method and seed on six tasks at reduced size."
study.figure("steps_to_grok", draw_steps(at_reduced_size, ["task"]), at_reduced_size, alt=alt)

# %% tags=["hide-input"]
steps = steps_of(at_reduced_size)


def mean_or_count(goal: int) -> pd.Series:
    count = (
        (steps.seeds - steps[f"missing_to_{goal}"]).astype(str) + " of " + steps.seeds.astype(str)
    )
    return (
        steps[f"mean_to_{goal}"]
        .map("{:,.0f}".format)
        .where(steps[f"missing_to_{goal}"] == 0, count)
    )


cells = mean_or_count(99) + " (" + mean_or_count(95) + ")"
cells = cells.mask(steps.text_to_99.str.contains("not run"), "not run")
shown = steps.assign(cell=cells).pivot_table("cell", "arm", "task_title", "first", sort=False)
caption = "Table 4 at reduced size. Mean steps to 99%, and in brackets to 95%. Where not every seed got there, how many did."
show(named("table_4", reduced), steps, caption, at_reduced_size, shown.rename_axis("Method"))

# %% [markdown]
# An open triangle is a run that had not grokked when its budget ended. On the four basic operations, LIHR-RAND beats
# weight decay under every seed. On the quadratics it never reaches even 95%, which weight decay always does.
# [A later section](#why-lihr-falls-short-on-the-reduced-quadratic) asks why.
#
# The paper's Table 1 divides each method's steps by those of LIHR-MAX, which lets us set both sizes beside it.

# %% tags=["hide-input"]
counts = ["steps", "steps_to_95", "steps_to_99"]
unit = lihr.summarize(methods[methods.method == "lihr_max"], by=["scale", "task"])
unit = methods[["scale", "task"]].merge(unit, how="left")["mean"]
ratios = steps_of(
    methods.assign(**methods[counts].div(unit, axis=0)), lihr.paper_table(1), "{:.1f}"
)
rows = ["task_title", "arm"]
wide = ratios[ratios.paper.notna()].pivot_table("text_to_99", rows, "scale", "first", sort=False)
wide["paper"] = ratios.groupby(rows).paper_text.first()
headings = {"full": "Full size", "paper": "The paper's", "reduced": "Reduced size"}
shown = (
    wide.reindex(columns=list(headings)).rename(columns=headings).rename_axis(["Task", "Method"])
)
caption = "Table 1. Steps to 99%, over the mean of LIHR-MAX. With a dash, LIHR-MAX has no mean to divide by."
show("table_1", ratios, caption, methods[methods.task.isin(lihr.paper_table(1).task)], shown)

# %% [markdown]
# Above 1, a method is slower than LIHR-MAX. On $a + b$ at full size, weight decay takes 1.6 times its steps, against 2.8 in the paper.
# On $a^2 + ab + b^2$, NSO takes 1.6 times its steps, near the paper's 1.8. But LIHR-RAND takes 1.7 times, where the paper has the two variants level, and we have not found why.
#
# ## What does the work?
#
# LIHR has two ingredients, so we cross them on $a + b$: noise or none, with no partner or with those of `train`, `orbit` or `random`. If the
# shared label is what helps, LIHR should beat random partners. The paper's own control is [mixup](#against-mixup).
# *Noise alone* is LIHR at $\alpha = 0$, with one gradient at the noisy weights $W + U$. NSO has no partners either, but averages two gradients, at $W + U$ and $W - U$.

# %% tags=["plan"]
ingredients = [
    lihr.Arm("weight_decay"),
    lihr.Arm("lihr_rand"),
    lihr.Arm("lihr_rand", "LIHR-RAND, random partners", partners="random"),
    lihr.Arm("lihr_rand", "LIHR-RAND, orbit", partners="orbit"),
    lihr.Arm("lihr_rand", "Noise alone", alpha=0.0),
    lihr.Arm("lihr_rand", "Mixing alone", sigma=0.0),
    lihr.Arm("lihr_rand", "Mixing alone, random partners", sigma=0.0, partners="random"),
    lihr.Arm("lihr_rand", "Mixing alone, orbit", sigma=0.0, partners="orbit"),
]


def ablation_runs(size: lihr.Study) -> pd.DataFrame:
    task, more_seeds = size.profile.tasks[0], size.profile.ablation_seeds
    leaking = lihr.Arm("data_aug", "Data augmentation, orbit", partners="orbit")
    rivals = size.runs(task, ["nso", "data_aug"], more_seeds if size is full else None)
    return pd.concat([size.runs(task, ingredients, more_seeds), rivals, size.runs(task, leaking)])


ablation = at_both_sizes(ablation_runs)

# Fast runs finish first, so an arm's further seeds count only once they are all there.
usual = [run.seed in sizes[run.scale].profile.seeds for run in ablation.itertuples()]
complete = (ablation.status != "not run").groupby([ablation.scale, ablation.arm]).transform("all")
ablation = ablation[complete | pd.Series(usual)]

# %%
alt = "Steps to 99% with and without noise, under each rule for partners, at both sizes."
study.figure(
    "ablation", draw_steps(begun(ablation, ["scale", "arm"]), ["scale"]), ablation, alt=alt
)

# %% tags=["hide-input"]
steps = steps_of(ablation)
columns = {name: HEADINGS[name] for name in ("arm", "text_to_99", "text_to_95", "scale")}
shown = steps.loc[steps.text_to_99 != "not run", [*columns, "seeds"]]
shown = shown.rename(columns=columns | {"seeds": "Seeds"})
steps = steps.drop(columns=["paper", "paper_std"])
caption = "The ingredients of LIHR, apart and together." + LEFT_OUT * (len(shown) < len(steps))
show("ablation", steps, caption, ablation, shown)

# %% [markdown]
# Each question below compares two of these rows, seed against seed. The answer is the share of the steps that the first saves,
# with its 95% interval. If the interval holds 0, these seeds cannot tell the two apart.

# %%
questions = {
    "LIHR against weight decay": ("LIHR-RAND", "Weight decay"),
    "LIHR against NSO": ("LIHR-RAND", "NSO"),
    "LIHR against augmentation": ("LIHR-RAND", "Data augmentation"),
    "Noise alone against neither": ("Noise alone", "Weight decay"),
    "Mixing alone against neither": ("Mixing alone", "Weight decay"),
    "Both against noise alone": ("LIHR-RAND", "Noise alone"),
    "Both against mixing alone": ("LIHR-RAND", "Mixing alone"),
    "Shared label against random partners": ("LIHR-RAND", "LIHR-RAND, random partners"),
    "Leaking against leak-free": ("LIHR-RAND, orbit", "LIHR-RAND"),
}
answers = []
for scale, runs in ablation.groupby("scale"):
    for question, arms in questions.items():
        one, other = (runs[runs.arm == arm] for arm in arms)
        one, other = one[one.seed.isin(other.seed)], other[other.seed.isin(one.seed)]
        for goal in (0.99, 0.95):
            saved = asdict(lihr.compare(one, other, goal))
            answers.append({"scale": scale, "question": question, "accuracy": goal, **saved})
answers = pd.DataFrame(answers)

# %% tags=["hide-input"]
to_99, to_95 = (answers[(answers.seeds > 0) & (answers.accuracy == goal)] for goal in (0.99, 0.95))
shown = to_99.merge(to_95, on=["question", "scale"])[["question", "text_x", "text_y", "scale"]]
shown.columns = ["Comparison", "Steps saved to 99%", "To 95%", "Size"]
show("ingredients", answers, "What each ingredient saves.", ablation, shown)

# %% [markdown]
# - **LIHR saves 40% of weight decay's steps at full size,** with an interval from 34% to 45%. To 95% it saves 32%.
# - **Swapping each input for its partner is not enough.** At full size, such plain augmentation takes 10,462 steps, about as many as
#   weight decay, and LIHR saves 39% of them. The paper too finds the two baselines level.
# - **NSO takes fewer steps at full size.** Over eight seeds LIHR-RAND takes 14% more, with an interval from 3% to 27%, where the paper has 19% fewer.
#   LIHR-RAND still needs fewer passes. With the leak it takes 3% more steps, which these seeds cannot tell from none.
# - **At full size, the noise gives most of the gain.** Alone it saves 33% of weight decay's steps. Adding the mixing saves 10% of the steps that remain,
#   with an interval from 1% to 18%. That is a narrow result: to 95% accuracy, the interval includes zero.
# - **Each ingredient helps on its own.** At reduced size, noise alone saves 40% of the steps and mixing alone 37%. Together they save 49%,
#   so adding the mixing to the noise saves 16% of the steps, with an interval from 5% to 26%.
# - **At the paper's $\alpha = 0.2$, the shared label adds no speed that we can measure.** Against random partners it saves −1% at full size, and −3% at reduced size.
#   At that share of the mix, a random partner seems to act as noise on the input. The last few answers may be another matter: at full size,
#   5 of 8 runs with a shared label reach 100% before we stop, and 1 with random partners. Eight seeds cannot tell that from chance.
# - **The leak helps.** It saves a further 10% at full size and 19% at reduced size, where it also takes plain data augmentation from 3,200 steps to 633.
#   But the held-out inputs are then no longer unseen.
#
# ## What is the shared label for?
#
# At $\alpha = 0.2$ the partner is a fifth of the mix. If its label matters, that should show as its share grows, so we repeat the comparison at
# $\alpha = 0.3$ and $0.4$. We stop there: from $0.5$ on, a random partner weighs at least as much as $x$, so the mix no longer tells which label is meant.
# This experiment always shows the profile `small`.

# %% tags=["plan"]
small = study.published("small")
rules = {"train": "Shared label", "random": "Random partners"}
arms = [
    lihr.Arm("lihr_rand", f"{name}, α = {alpha}", alpha=alpha, partners=rule)
    for alpha in (0.2, 0.3, 0.4)
    for rule, name in rules.items()
]
arms.insert(0, lihr.Arm("lihr_rand", "Noise alone", alpha=0.0))
louder = small.runs("add", arms, small.profile.ablation_seeds)

# %%
alt = "Steps to 99% on a + b with shared-label and random partners, at three values of α."
study.figure("partners_by_alpha", lihr.plot_steps(louder), louder, alt=alt)

# %% tags=["hide-input"]
rows, noise_alone = [], louder[louder.alpha == 0]
for alpha, runs in louder[louder.alpha > 0].groupby("alpha"):
    shared, random = (runs[runs.partners == rule] for rule in rules)
    for rival, other in {
        "Against random partners": random,
        "Against noise alone": noise_alone,
    }.items():
        rows.append({"alpha": alpha, "rival": rival, **asdict(lihr.compare(shared, other))})
saved = pd.DataFrame(rows)
shown = saved.pivot_table("text", "alpha", "rival", "first", sort=False).rename_axis("α")
caption = (
    "The share of the steps to 99% that partners with a shared label save, with its 95% interval."
)
study.table("partners_by_alpha", saved, caption, louder, shown)

# %% [markdown]
# **The shared label makes a larger $\alpha$ tolerable,
# and adds no speed that we can measure.** Up to $\alpha = 0.3$, random partners do as well. At $0.4$ they do harm: 4 of their 10
# runs have not grokked by step 8,000, and the shared label saves at least 54% of the steps. But LIHR itself is then no faster than noise alone.
# Its best setting here is still $\alpha = 0.2$, where any partner will do.
#
# ## Table 7: how far to mix
#
# The paper finds that an $\alpha$ between 0 and 1 does best. At $\alpha = 1$ the model sees only the partner. With no leak,
# that is just another training input, so without noise this is plain training on resampled batches.


# %% tags=["plan"]
def main_tasks(size: lihr.Study) -> list[str]:
    return size.profile.alpha_tasks or size.profile.tasks


def table_7_runs(size: lihr.Study) -> pd.DataFrame:
    arms = [lihr.Arm("lihr_rand", f"α = {alpha:g}", alpha=alpha) for alpha in size.profile.alphas]
    return size.runs(main_tasks(size), [*arms, lihr.Arm("data_aug", "α = 1, no noise")])


by_alpha = at_both_sizes(table_7_runs)

# %%
figure, grid = plt.subplots(2, 3, figsize=(10, 5.4), sharex=True, layout="constrained")
for panels, (scale, runs) in zip(grid, by_alpha.groupby("scale"), strict=True):
    for ax, (task, own) in zip(panels, runs.groupby("task", sort=False), strict=False):
        for run in own[own.status != "not run"].itertuples():
            place = run.alpha + 0.2 * (run.method == "data_aug") + 0.02 * (run.seed % 3 - 1)
            if pd.notna(run.steps_to_99):
                ax.plot(place, run.steps_to_99, "o", color=study.palette[run.method])
            else:
                ax.plot(place, run.steps, "^", color=study.palette[run.method], fillstyle="none")
        title = f"{titles[task]}, {scale} size" + ": not run" * (not ax.lines)
        if scale == "full":
            theirs = lihr.paper_table(7).query("task == @task")
            ax.plot(theirs.alpha.replace(1, 1.2), theirs.paper, "kD", fillstyle="none")
        ax.set(title=title, ylim=(0, 1.05 * ax.get_ylim()[1]))
    panels[0].set_ylabel("steps to 99%")
ax.set_xticks([0.2, 0.4, 0.6, 0.8, 1, 1.2], ["0.2", "0.4", "0.6", "0.8", "1", "1, no\nnoise"])
figure.supxlabel("α, the partner's share of the mix", size="medium")
study.figure("alpha", figure, by_alpha, alt="Steps to 99% against α, on three tasks at both sizes.")

# %% [markdown]
# A dot is one seed, a triangle one that had not got there by that step, and a diamond the paper's mean.

# %% tags=["hide-input"]
table_7 = lihr.paper_table(7).drop(columns="method")
table_7["arm"] = [f"α = {alpha:g}" + ", no noise" * (alpha == 1) for alpha in table_7.pop("alpha")]
steps = steps_of(by_alpha, table_7)
steps["alpha"] = steps.arm.map(by_alpha.groupby("arm").alpha.first())
show("table_7", steps, "Table 7. Steps to grok of LIHR-RAND, by α.", by_alpha)

# %% [markdown]
# The paper's values at $\alpha = 0.2$ differ between its Tables 4 and 7, such as 6,700 and 8,500 on $a + b$. Ours are the same runs in both.
#
# At reduced size, on $a + b$ and $a \times b$, $\alpha = 0.2$ is the fastest on average, where the paper's best is $0.4$. Every $\alpha$ beats the
# paper's $\alpha = 1$. But we read that as plain augmentation, which also lacks the noise. Give it the noise back, and it takes 2,033
# steps on $a + b$, against 1,883 at $\alpha = 0.2$. So most of that gap is the noise, and mixing half-way is slower than not mixing.
#
# ## Against mixup
#
# *Mixup* also mixes embeddings, but with any other input of the batch, and it mixes the two labels in the same proportion. It needs
# no group. The paper says that LIHR takes 57% fewer steps.

# %% tags=["plan"]
mixing = at_both_sizes(lambda size: size.runs(main_tasks(size), ["mixup", "lihr_rand"]))

# %% tags=["hide-input"]
show("mixup", steps_of(mixing), "LIHR-RAND beside mixup.", mixing)

# %% [markdown]
# At reduced size LIHR saves 18% of mixup's steps on $a + b$, and 23% on $a \times b$. Much of that is the last few answers: to 95% on $a + b$,
# the two are level. On the quadratic neither reaches 99%, and only mixup reaches 95%.
#
# ## Why LIHR falls short on the reduced quadratic
#
# The group of $a^2 + ab + b^2$ contains $(a, b) \mapsto (-a, -b)$. The cheapest way to be indifferent to a
# mix with that partner is to give $a$ and $-a$ one embedding. But the model is then blind to the sign of
# *each* operand, which is no symmetry of the task: it cannot tell the answer from $a^2 - ab + b^2$.
#
# Two numbers show whether that happens. One is the cosine between the embeddings of $a$ and $-a$, which is 1 if they point the same way.
# The other counts the held-out errors that are exactly this wrong answer, as about one in $p$ would be by chance.

# %% tags=["plan"]
Subject = lihr.Subject


def sign_blindness(subject: Subject) -> dict[str, float]:
    p = subject.config.settings["p"]
    numbers = torch.arange(1, p, device=subject.device)
    cosines = F.cosine_similarity(subject.model.embed(numbers), subject.model.embed(p - numbers))
    ((x, y),) = subject.batches(p * p, split="test")
    a, b, answers = x[:, 0], x[:, 2], subject.model(x).argmax(dim=1)
    wrong, mirrored = answers != y, answers == (a * a - a * b + b * b) % p
    return {
        "cosine": cosines.mean().item(),
        "errors": wrong.sum().item(),
        "mirrored": (wrong & mirrored).sum().item(),
    }


size = reduced if "quad" in reduced.profile.tasks else study.published("small")
usual_rate = size.profile.run["lr"]
arms = [lihr.Arm("weight_decay", "Weight decay", lr=usual_rate)]
arms += [lihr.Arm("lihr_rand", "LIHR-RAND", lr=usual_rate)]
noted = ["cosine", "errors", "mirrored"]
signs = size.measure(sign_blindness, size.runs("quad", arms), columns=noted)
with_transfer = pd.concat([examined, full.runs("quad", "grok_transfer")], ignore_index=True)
full_size_signs = full.measure(sign_blindness, with_transfer, columns=noted)

# %% tags=["hide-input"]
columns = {"arm": "Method", "seed": "Seed", "test_acc": "Held-out accuracy", "cosine": "Cosine"}
columns |= {"errors": "Errors", "mirrored": "Of them, a² − ab + b²"}
numbers = signs[[*columns, "step", "train_acc"]]
caption = f"Blindness to signs on a² + ab + b² at reduced size, at the last step, with learning rate {usual_rate:g}."
formats = {"Held-out accuracy": "{:.1%}", "Cosine": "{:.2f}"}
study.table(
    "sign_blindness", numbers, caption, signs, signs[list(columns)].rename(columns=columns), formats
)

# %% [markdown]
# It does happen. LIHR draws $a$ and $-a$ together, and 26 of its 56 errors are that wrong answer, against 2 of 30 under weight decay.
#
# That need not be the only cause. To save time, `small` trains the quadratics at five times its usual rate, where
# [noise can do harm](09_beyond_the_paper.ipynb). There, LIHR-RAND does not even reach 99% on its training set, and one seed of each variant stays under 60%.
# So this check takes the usual rate, and its runs enter no other table and no verdict.
#
# Here is the same check at the paper's size, on the models that we [examined above](#what-the-models-learn-on-the-quadratic), and on GrokTransfer's.

# %% tags=["hide-input"]
numbers = full_size_signs.loc[full_size_signs.status == "measured", [*columns, "step", "train_acc"]]
shown = numbers[list(columns)].rename(columns=columns)
caption = "Blindness to signs on a² + ab + b² at full size, at the last step."
study.table("sign_blindness_paper", numbers, caption, full_size_signs, shown, formats)

# %% [markdown]
# LIHR still raises the cosine, from weight decay's −0.52 to about 0, but $a$ and $-a$ stay distinct, and [every one of its runs touches 99%](#at-full-size).
# Over four models of LIHR-RAND, 11 of its 49 errors are that wrong answer, against none of 10 in the one model of weight decay. Over the three of LIHR-MAX, it is 7 of 37.
#
# GrokTransfer shows what full blindness looks like. Its cosine is above 0.99, and under all three seeds, every one of its errors is that wrong answer.
# The transformer goes on training the embedding that it was handed, but does not part $a$ from $-a$ in 80,000 steps.
#
# ## Why Frob-SAM stalls on the quadratic
#
# Frob-SAM penalises how much the loss varies under noise on the weights. So it adds a term to the plain gradient, which it estimates from two random shifts of the weights.
# To see how good that estimate is, we draw it 100 times on one batch. Two draws have a cosine near 1 if they point the same way, and near 0 if they are unrelated.
#
# To see what the term does, we train on for 500 steps with a new optimiser, once in each of three ways: with the term, without it, and with its sign
# drawn at random at each step. A random sign keeps the term's noise, and cancels the rest on average.

# %% tags=["plan"]
Batch = tuple[torch.Tensor, ...]


def loss_and_gradient(subject: Subject, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    loss = F.cross_entropy(subject.model(batch[0]), batch[1])
    parts = torch.autograd.grad(loss, list(subject.model.parameters()))
    return loss.detach(), torch.cat([part.flatten() for part in parts])


def penalty_term(subject: Subject, batch: Batch, generator: torch.Generator) -> torch.Tensor:
    settings, drawn = subject.config.settings, []
    for _ in range(2):
        with lihr.weight_noise(subject.model.parameters(), settings["rho"], generator):
            drawn.append(loss_and_gradient(subject, batch))
    (loss, gradient), (other_loss, other_gradient) = drawn
    covariance = (loss - other_loss) * (gradient - other_gradient) / 2
    return settings["penalty"] / settings["rho"] ** 2 * covariance


def accuracy_after(subject: Subject, signs: list[int], generator: torch.Generator) -> float:
    """Train a copy with a new optimiser, one step for each of the term's signs."""
    subject, settings = deepcopy(subject), subject.config.settings
    weights, batches = list(subject.model.parameters()), subject.batches(settings["batch_size"])
    adamw = torch.optim.AdamW(weights, **{k: settings[k] for k in ("lr", "betas", "weight_decay")})
    for sign, batch in zip(signs, cycle(batches), strict=False):
        _, gradient = loss_and_gradient(subject, batch)
        if sign:
            gradient += sign * penalty_term(subject, batch, generator)
        for w, part in zip(weights, gradient.split([w.numel() for w in weights]), strict=True):
            w.grad = part.view_as(w)
        adamw.step()
    return torch.cat([subject.model(x).argmax(-1) == y for x, y in batches]).double().mean().item()


def penalty_noise(subject: Subject, draws: int = 100, steps: int = 500) -> dict[str, float]:
    batch, *_ = subject.batches(subject.config.settings["batch_size"])
    generator = torch.Generator().manual_seed(0)
    terms = torch.stack([penalty_term(subject, batch, generator) for _ in range(draws)])
    _, plain = loss_and_gradient(subject, batch)
    directions = F.normalize(terms)
    signs = {"with_term": [1] * steps, "without_term": [0] * steps}
    signs["random_sign"] = (2 * torch.randint(2, (steps,), generator=generator) - 1).tolist()
    return {
        "size": (terms.norm() / plain.norm()).item() / draws**0.5,
        "cosine": ((directions @ directions.T).sum().item() - draws) / (draws * (draws - 1)),
    } | {name: accuracy_after(subject, each, generator) for name, each in signs.items()}


columns = {"size": "Size over the plain gradient's", "cosine": "Cosine between two draws"}
columns |= {"with_term": "With the term", "random_sign": "With a random sign"}
columns |= {"without_term": "Without it"}
stalled = full.runs("quad", "frob_sam", [0])
noisiness = full.measure(penalty_noise, stalled, [5_000, 80_000], columns=list(columns))

# %% tags=["hide-input"]
columns = {"step": "Step", "train_acc": "Training accuracy"} | columns
numbers = noisiness.loc[noisiness.status == "measured", list(columns)]
caption = "Frob-SAM's penalty term on a² + ab + b² at full size, under seed 0. Its size is a root mean square over the draws. The last three columns are training accuracies 500 steps later."
patterns = ["{:,.0f}", "{:.0%}", "{:.1f}×", "{:.3f}", *["{:.0%}"] * 3]
formats = dict(zip(columns.values(), patterns, strict=True))
study.table("frob_sam_noise", numbers, caption, noisiness, numbers.rename(columns=columns), formats)

# %% [markdown]
# **The term is nearly all noise, and early on that noise keeps the model from memorising.** At step 5,000 the term is 4.9 times as large as the plain gradient.
# Without it, training accuracy rises to 88% in 500 steps. With it, or with its noise alone, accuracy stays near half.
#
# On $a + b$ and $a \times b$, Frob-SAM is also near half at that step. There it fits its training set only as it finds the rule, with over 93% of the held-out pairs right.
# On the quadratic it stays near half to the end. The noise does not explain all of that: at the last step the term is small, and removing it brings no quick rise.
#
# The LIHR paper gives no settings for Frob-SAM. Ours come from Frob-SAM's authors, who chose them for another model, optimiser and kind of data.
# We have not tried a weaker penalty from the start, or more than two shifts.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, run all cells
# again, and watch the results at reduced size.
#
# - `{"ablation_seeds": [0, 1, 2, 3, 4]}`: does the gap between LIHR and random partners keep its sign?
# - `{"alpha": 0.5}`: a partner now weighs as much as $x$. What happens to `orbit`, and to
#   `random`, whose mix no longer tells which label is meant?
# - `{"tasks": ["mul"]}`: does the picture carry over to another group?
#
# [Notebook 3](03_hessian_directions.ipynb) turns to the paper's explanation. [Notebook 9](09_beyond_the_paper.ipynb) asks what is
# left of the gain once the optimiser is tuned, and [notebook 11](11_claims.ipynb) gives each claim a verdict.
