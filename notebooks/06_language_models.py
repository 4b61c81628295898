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
# # 6. Language models: arithmetic as text, and graphs
#
# **The question:** does LIHR raise the accuracy of a language model, and where does the gain come from?
#
# **The answer:** on arithmetic it does, as in the paper: on $a + b$, from 73% of all pairs to 99.7%. But that gain comes
# from a leak. LIHR as printed trains on held-out pairs, and plain data augmentation gains at least as much from them.
#
# Without the leak there is no gain in the same 800 steps: LIHR-RAND gets 26% of the held-out pairs right, and weight decay 46%.
# With eight times the steps, LIHR-RAND does pass 80% in all three seeds, and weight decay in one. Our graph models are too weak to test the paper.
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, Figures 1b, 2c and 2d, Tables 2 and 5). On
# arithmetic, the baselines stop near 74% where the order of $a$ and $b$ does not matter, and near 50% where it
# does. On graphs they leave a wide gap between training and test. Data augmentation adds 16 points on average in
# Table 2, and LIHR half a point more.
#
# The paper trains Llama-3.2-1B from scratch and fine-tunes Qwen3-8B. That is our `paper` profile, which we have not
# run on these tasks. The results here come from models of the same two families with two layers of width 64.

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
import dataclasses
import math

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
tasks = study.profile.text_tasks
arithmetic = [name for name in tasks if name.startswith("text_")]
graphs = [name for name in tasks if name not in arithmetic]
print(study)

# %% [markdown]
# ## The prompts and their partners
#
# A *partner* $gx$ is an input with the same answer as $x$. For arithmetic it is another pair of numbers. For a graph
# it is the same graph with its nodes renamed, in the question too. LIHR trains on a mix of the two prompts'
# embeddings, so they must line up token by token: numbers have a fixed width, and each edge keeps its place.

# %%
seed, generator = study.profile.seeds[0], torch.Generator().manual_seed(0)
data = {name: study.profile.config(name, "lihr_rand", seed).build_task() for name in tasks}

for task in (data[name] for name in arithmetic[:1] + graphs[:3]):
    row = task.by_length(task.train_inputs)[len(task.train_inputs) // 4]  # a short prompt
    x, answer = task.train_inputs[row], task.words[task.train_labels[row]]
    gx = task.transform(x[None], generator)[0]
    print(f" x  {task.text(x)} {answer}\ngx  {task.text(gx)} {answer}\n")

# %% [markdown]
# ## The experiment
#
# The baselines use no partners. They are weight decay alone, dropout, sharpness-aware minimisation (SAM), noise
# stability optimisation (NSO) and GrokTransfer, which starts from the embeddings of a smaller network. Data
# augmentation trains on $gx$ in place of $x$. LIHR-RAND mixes $x$ with a random partner, and LIHR-MAX with the
# hardest of several; both add noise to the weights.
#
# The partners of $x$ form its *orbit*, and some of them are held-out inputs. So on arithmetic each method with
# partners runs twice. One run draws from the **whole orbit**, as the paper's algorithm is printed, and so *leaks*
# held-out pairs into training with their answers. The other draws **training inputs** only.

# %% tags=["plan"]
in_figure_2 = [name for name in graphs if name in ("shortest_distance", "triangle_count")] or graphs

arms = []
for method in study.profile.text_methods:
    own = in_figure_2 if method == "dropout" else tasks  # the paper has dropout in Figure 2 alone
    arms.append(lihr.Arm(method, only_on=[t for t in own if method in study.profile.methods_on(t)]))
    if method in ("data_aug", "lihr_rand", "lihr_max"):
        arms.append(lihr.Arm(method, f"{arms[-1].label}, orbit", arithmetic, partners="orbit"))
runs = study.runs(tasks, arms)

# %% [markdown]
# Every method gets the same number of steps, and is scored at the last. The table's last column says how often a
# draw from the whole orbit is a held-out input. A graph has so many renamings that this is rare, so graphs get the
# leak-free run alone.


# %% tags=["hide-input"]
def leak(task: lihr.Task) -> float:
    partners = task.transform(task.train_inputs.repeat(8, 1), generator)
    return task.is_held_out(partners).double().mean().item()


settings = ["task_title", "model", "p", "batch_size", "lr", "weight_decay", "alpha", "max_steps"]
setup = runs[runs.method != "data_aug"].groupby("task", sort=False)[settings].first()
setup["training_inputs"] = [len(task.train_inputs) for task in data.values()]
setup["held_out_inputs"] = [len(task.test_inputs) for task in data.values()]
setup["leak"] = [leak(task) for task in data.values()]
headers = {
    "task_title": "Task",
    "model": "Model",
    "training_inputs": "Training inputs",
    "batch_size": "Batch",
    "alpha": "α",
    "max_steps": "Steps",
    "leak": "Orbit draws held out",
}
shown = setup[list(headers)].rename(columns=headers).reset_index(drop=True)
formats = {"Batch": "{:.0f}", "α": "{:g}", "Steps": "{:,.0f}", "Orbit draws held out": "{:.1%}"}
caption = "Our settings. The paper gives its own in Table 3."
study.table("language_setup", setup, caption, f"inputs of seed {seed}", shown, formats)

# %% [markdown]
# ## How to score a model
#
# An answer counts if it is exactly right. But on which inputs? Take a *memoriser*: it looks a pair up in the training
# set, in either order where the order does not matter, and otherwise guesses. On $a + b$ it gets about half of the
# held-out pairs right, because their mirror images are training pairs. Of **all** pairs it gets three quarters, and on
# $a - b$ half. Those are the paper's baselines, 74% and 50%, so we infer that the paper scores all pairs.
#
# We therefore call this *the paper's protocol*: on arithmetic, partners from the whole orbit and accuracy on all
# pairs; on graphs, held-out accuracy. Each task also gets its best *trivial predictor*, such as the memoriser, which
# understands nothing. A model has learnt something only as far as it beats that.

# %%
scores = lihr.accuracies(runs, trivial=True)
parts = ["train_acc", "test_acc", "no_twin_acc", "all_acc"]
scores[parts] *= 100  # in percent, as the paper prints them

is_arithmetic = scores.task.isin(arithmetic)
scores["accuracy"] = scores.all_acc.where(is_arithmetic, scores.test_acc)
scores["papers_protocol"] = ~(is_arithmetic & (scores.partners == "train"))
paper = pd.concat([lihr.paper_table(2), lihr.paper_table(5)])
scores = scores.merge(paper[["task", "method", "paper", "paper_std"]], how="left")

# %% tags=["hide-input"]
# Name the rows of the figures and tables, and keep the best of each task's trivial predictors.
scores["name"] = scores.arm.str.removesuffix(", orbit")
scores.loc[~scores.papers_protocol, "name"] += ", no leak"

is_trivial = scores.status == "trivial"
best = scores[is_trivial].groupby(["task", "arm"]).accuracy.mean().groupby("task").idxmax()
is_best = scores.set_index(["task", "arm"]).index.isin(best)
scores.loc[is_best, "name"] = "Best trivial predictor"
named = scores[(is_best | ~is_trivial) & (scores.method != "dropout")]

# %% [markdown]
# ## Arithmetic under the paper's protocol (Figure 1b)


# %%
def bars(frame: pd.DataFrame, label: str) -> plt.Figure:
    """A panel for each task, with a bar for each method's mean and a dot for each seed."""
    names, panels = list(frame.name.unique()), frame.groupby("task_title", sort=False)
    figure = plt.figure(figsize=(10, 2.7 * math.ceil(len(panels) / 3)), layout="constrained")
    for index, (title, own) in enumerate(panels):
        ax = figure.add_subplot(math.ceil(len(panels) / 3), min(3, len(panels)), index + 1)
        rows, means = own.name.map(names.index), own.groupby("name").accuracy.mean().reindex(names)
        colours = [study.palette.get(name, "0.7") for name in names]
        ax.barh(range(len(names)), means, color=colours, alpha=0.5)
        for name in own.name[own.status == "not run"].unique():
            ax.text(2, names.index(name), "not run", va="center", color="0.4")
        ax.plot(own.accuracy, rows, "k.", label="one seed")
        ax.plot(own.paper, rows, "kD", markerfacecolor="none", label="the paper")
        ax.set_yticks(range(len(names)), names if index % 3 == 0 else [""] * len(names))
        ax.set(title=title, xlabel=label, xlim=(0, 104), ylim=(len(names) - 0.4, -0.6))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if arithmetic:
    own = named[named.papers_protocol & named.task.isin(arithmetic)]
    alt = "Accuracy on all pairs for each method and arithmetic task, beside the paper's."
    figure = bars(own, "% right, of all pairs")
    figure.suptitle("Augmentation and LIHR draw from the whole orbit, which leaks held-out pairs")
    study.figure("figure_1b", figure, runs[runs.id.isin(own.id)], alt=alt)

# %% [markdown]
# A bar is the mean of the seeds, and a diamond is the paper's value. The top bar is the memoriser. Weight decay, SAM and NSO
# end beside it, within 2 points of the paper on all six tasks, and every run gets at least 98% of its training pairs right.
# So this small model has the same gap to close as the paper's large one. Augmentation closes nearly all of it. So does LIHR, except
# on the two quadratics, to which we return below.
#
# ## Tables 2 and 5
#
# The same numbers, with the graph tasks. The rows marked *no leak* are ours: they score the same pairs, but draw partners from the
# training set alone. The files behind the tables also hold the standard deviations, and each way of scoring.


# %% tags=["hide-input"]
def wide(frame: pd.DataFrame, column: str, with_paper: bool = False) -> pd.DataFrame:
    """A row for each method and a column for each task."""
    cells = lihr.summarize(frame, column, by=["name", "task_title"], format="{:.0f}")
    cells["text"] = cells["mean"].map("{:.1f}".format).where(cells["mean"].notna(), cells.text)
    if with_paper:
        theirs = frame.groupby(["name", "task_title"], sort=False).paper.first()
        cells["text"] += ["" if pd.isna(value) else f" ({value:.1f})" for value in theirs]
    table = cells.pivot(index="name", columns="task_title", values="text")
    return table.loc[frame.name.unique(), frame.task_title.unique()].rename_axis("Method")


def numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """The mean and standard deviation of each accuracy, left empty if a seed is missing."""
    described = ["task_title", "method", "partners", "papers_protocol", "paper", "paper_std"]
    table = frame.groupby(["task", "arm"], sort=False)[described].first().reset_index()
    for part in ("accuracy", *parts):
        table[[part, f"{part}_std"]] = lihr.summarize(frame, part)[["mean", "std"]]
    return table


in_order = named.sort_values("papers_protocol", ascending=False, kind="stable")
in_order["paper"] = in_order.paper.where(in_order.papers_protocol)
for number in (2, 5):
    listed = lihr.paper_table(number).task
    if len(own := in_order[in_order.task.isin(listed)]):
        shown, full = wide(own, "accuracy", True), numbers(scores[scores.task.isin(listed)])
        caption = f"Table {number}. Accuracy in percent: ours (the paper's). On arithmetic, partners leak unless a row says otherwise."
        study.table(f"table_{number}", full, caption, runs[runs.task.isin(listed)], shown)

# %% [markdown]
# On graphs there is no leak to remove, and GrokTransfer has no numbers to embed, so those cells hold a dash.
#
# ## Without the leak
#
# Now the stricter test, which is ours: partners from the training set only, and accuracy on the held-out pairs.

# %%
if arithmetic:
    own = named[named.task.isin(arithmetic) & (named.partners != "orbit")]
    caption = "Held-out accuracy in percent, when no held-out pair is seen in training."
    shown = wide(own, "test_acc")
    study.table("leak_free", numbers(own), caption, runs[runs.id.isin(own.id)], shown)

# %% [markdown]
# At this step, no method beats the memoriser by more than 3 points. In the first three columns nearly every right answer is the mirror image of a
# training pair: of the other held-out pairs, no method gets more than 6% right, which is what a constant answer can score. So LIHR and
# GrokTransfer trail only because they get fewer of the mirror images. In LIHR the cause is the mixing, since NSO, which has only noise, and
# augmentation, which has only partners, lose next to nothing.
#
# A table reads one step of training. The curves show whether another step would tell another story.

# %%
compared = ["Weight decay", "Data augmentation, orbit", "LIHR-RAND, orbit", "LIHR-RAND"]
own = runs[runs.task.isin(arithmetic) & runs.arm.isin(compared)]
no_leak = "LIHR-RAND, no leak"
curves = lihr.curves(own).replace({"arm": {"LIHR-RAND": no_leak}})
if len(curves):
    grid = sns.relplot(
        curves[curves.split == "test"].eval("percent = 100 * accuracy"),
        kind="line",
        x="step",
        y="percent",
        hue="arm",
        style="arm",
        dashes={arm: (3, 1.5) if arm.endswith("orbit") else "" for arm in curves.arm.unique()},
        palette={**study.palette, no_leak: study.palette["lihr_rand"]},
        units="seed",
        estimator=None,
        col="task_title",
        col_wrap=min(3, len(arithmetic)),
        height=2.5,
        aspect=1.1,
    )
    grid.set_titles("{col_name}").set_ylabels("% right, of held-out pairs").legend.set_title("")
    alt = "Held-out accuracy over training on each arithmetic task, with and without the leak."
    study.figure("arithmetic_curves", grid, own, alt=alt)

# %% [markdown]
# Each line is one seed, and the dashed ones train on the very pairs that they are tested on. Augmentation learns those within
# 250 steps. LIHR is slower, and on $a - b$, $a / b$ and $a^2 + ab + b^2$ it is still rising at the end, so our short budget understates it.
#
# ## Without the leak, and with more time
#
# Would LIHR learn the rule by itself? We train it and weight decay on $a + b$ for eight times as long, with no leak.
# This experiment and the next always show the profile `small`.

# %% tags=["plan"]
small = study.published("small")
labels = {"weight_decay": "Weight decay", "lihr_rand": "LIHR-RAND, no leak"}
longer = small.runs("text_add", [lihr.Arm(m, label, max_steps=6400) for m, label in labels.items()])

# %%
ax = lihr.plot_curves(longer, splits=("train", "test"))
ax.axvline(small.profile.config("text_add", "lihr_rand", 0).max_steps, color="0.6", linestyle=":")
alt = "Accuracy on a + b over a long training, for weight decay and for LIHR without the leak."
study.figure("longer_training", ax, longer, alt=alt)

# %% [markdown]
# The dotted line marks the step at which the tables are read. LIHR-RAND climbs steadily, leaves the memoriser behind by step 3,200 in every
# seed, and ends between 81% and 87%. Weight decay stays at 48% in two seeds. In the third it *groks*: after thousands of steps without progress, it
# jumps to 100%. So LIHR does learn without the leak, only far more slowly. Three seeds on one task are too few to say that it beats weight decay.
#
# ## Why LIHR falls short on the quadratics
#
# At $\alpha = 0.5$ the model never sees a held-out pair by itself, but only as half of a mix with a training pair from its orbit.
# A large orbit gives many such mixes, and the model learns the pair that they share. The quadratics' orbits are small, and a few
# mixes may simply be memorised. If that is the cause, then $a \times b$ should suffer when we shrink its group, and a larger $\alpha$
# should help, because it brings the mix closer to the held-out pair.


# %% tags=["plan"]
def with_a_small_group(seed: int) -> lihr.Task:
    """a × b, with the partners (ka, b / k) for just those k whose sixth power is 1."""
    task = small.profile.config("text_mul", "lihr_rand", seed).build_task()
    p = task.num_classes
    factors = torch.tensor([[k, pow(k, -1, p)] for k in range(1, p) if pow(k, 6, p) == 1])

    def transform(inputs: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        drawn = factors[torch.randint(len(factors), (len(inputs),), generator=generator)]
        partners = inputs.clone()
        partners[:, [0, 2]] = inputs[:, [0, 2]] * drawn % p  # the operands are words 0 and 2
        return partners

    return dataclasses.replace(task, transform=transform)


two_alphas = [lihr.Arm("lihr_rand", f"α = {a}", partners="orbit", alpha=a) for a in (0.5, 0.8)]
by_group = [small.runs(["text_mul", "text_quad", "text_quad_asym"], two_alphas)]
for seed in small.profile.seeds:
    cut = small.runs(with_a_small_group(seed), two_alphas, [seed])
    by_group.append(cut.assign(task_title="a × b, small group"))


# %% tags=["hide-input"]
def orbit_size(run: lihr.Run) -> int:
    """How many different partners a typical training pair has, itself included."""
    task = run.config.build_task()
    drawn = (task.transform(x.repeat(2000, 1), generator) for x in task.train_inputs[:21])
    return int(torch.tensor([len(each.unique(dim=0)) for each in drawn]).median())


own = pd.concat(by_group, ignore_index=True).eval("percent = 100 * test_acc")
own["orbit"] = own.task_title.map(own.groupby("task_title").run.first().map(orbit_size))
table = lihr.summarize(own, "percent", ["task_title", "orbit", "arm"], format="{:.1f}")
shown = table.pivot(index=["orbit", "task_title"], columns="arm", values="text")
shown = shown[::-1].swaplevel().rename_axis(["Task", "Pairs in an orbit"])
caption = "Held-out accuracy of LIHR-RAND in percent, with partners from the whole orbit."
formats = {"Pairs in an orbit": "{:.0f}"}
study.table("orbit_sizes", table.drop(columns="text"), caption, own, shown, formats)

# %% [markdown]
# Both happen. With 6 pairs in an orbit in place of 30, $a \times b$ falls from 99% to 78%. And $\alpha = 0.8$ lifts all four rows above 90%.
# The size of the orbit is not the whole story, since the quadratics score less than $a \times b$ does with its small group.
# Tables 2 and 5 keep the paper's $\alpha = 0.5$.
#
# ## Graphs (Figures 2c and 2d)

# %%
if graphs:
    figure, axes = plt.subplots(
        1, len(in_figure_2), figsize=(10, 3.6), layout="constrained", squeeze=False
    )
    baselines = runs[runs.method.isin(["weight_decay", "dropout", "sam"])]
    for ax, name in zip(axes[0], in_figure_2, strict=True):
        lihr.plot_curves(baselines[baselines.task == name], splits=("train", "test"), ax=ax)
        ax.get_legend().set_visible(name == in_figure_2[-1])
    alt = "Training and held-out accuracy of the baselines on graph tasks, with a gap between them."
    study.figure("figure_2cd", figure, baselines[baselines.task.isin(in_figure_2)], alt=alt)

# %% [markdown]
# Dashed lines are training accuracy, and solid ones held-out accuracy. On triangles the baselines memorise their 250 graphs,
# and end 71 points lower on new ones; the paper's gap is 43. On distance our gap is 9 points and the paper's 29.
# As in the paper, dropout and SAM do little to close either. Its gaps are those of a Llama trained from scratch, so they do not follow from its Table 2, which is Qwen3-8B's.

# %%
if graphs:
    own = named[named.task.isin(graphs)]
    alt = "Held-out accuracy for each method and graph task, beside the paper's."
    figure = bars(own, "% right, of held-out inputs")
    study.figure("graph_accuracy", figure, runs[runs.task.isin(graphs)], alt=alt)

# %% [markdown]
# Renaming the nodes helps on all five tasks, with no leak: augmentation lifts node degree from 54% to 82%. LIHR adds less than a point
# to that on any task. But these small models are far from the paper's. Only on distance and degree do they clearly beat a trivial
# predictor. Except on cycles, the methods with partners end below 95% even on their training graphs, and LIHR-MAX on distance at 67%.
# So the graph tasks give no verdict on the paper.
#
# ## Does a graph's partner need the same answer?
#
# On $a + b$, [notebook 2](02_lihr_training.ipynb) finds that a random partner can do as well as one with the same answer. Here is that control on node
# degree: the partner is any training prompt of the same length, which is mostly about another graph. We try the paper's $\alpha = 0.8$, and two
# values at which $x$ still outweighs its partner. This experiment always shows the profile `small`.

# %% tags=["plan"]
rules = {"train": "The graph, renamed", "same_length": "Any prompt of its length"}
arms = [
    lihr.Arm("lihr_rand", f"{name}, α = {alpha}", alpha=alpha, partners=rule)
    for rule, name in rules.items()
    for alpha in (0.2, 0.4, 0.8)
]
by_partner = small.runs("node_degree", arms)

# %% tags=["hide-input"]
own, by = (
    by_partner.eval("held_out = 100 * test_acc \n training = 100 * train_acc"),
    ["partners", "alpha"],
)
table = lihr.summarize(own, "held_out", by, "{:.1f}")
table["training_mean"] = lihr.summarize(own, "training", by)["mean"]
cells = table.pop("text") + table.training_mean.map(" ({:.0f})".format)
shown = table.assign(cell=cells).pivot_table("cell", "partners", "alpha", "first", sort=False)
shown = shown.rename(index=rules, columns="α = {}".format).rename_axis("Partner")
caption = "Held-out accuracy of LIHR-RAND on node degree in percent, and in brackets its training accuracy."
study.table("graph_partners", table, caption, by_partner, shown)

# %% [markdown]
# These runs cannot settle it, since none of the methods reaches 95% on its training set. Only the renamed graph at $\alpha = 0.8$ lifts the model
# far above weight decay's 54%, to 79%. The mix is then mostly the partner, so this is close to plain augmentation, and a partner with another
# answer simply teaches wrong labels: it gets 37%. At $\alpha = 0.2$ and $0.4$ the renamed graph leads by 3 and 6 points, which three seeds
# cannot tell from nothing.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"init_std": 0.02}`: the usual start for a large model is a very small one for this model. Does weight decay still only memorise?
# - `{"alpha": 0.2}`: with less of the partner in each mix, how much of the leak gets through?
# - `{"text_tasks": ["max_flow"]}`: can any method beat the smaller of the two nodes' degrees?
# - `{"model": "qwen3"}`, or the name of any causal language model on the Hugging Face Hub, with
#   `"lora_rank": 8`. A pretrained model is far slower; the notebook prints an estimate first.
#
# [Notebook 10](10_your_own_task.ipynb) takes all of this to a task of your own.
