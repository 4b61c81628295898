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
# # 12. Finding the symmetries from the data
#
# LIHR needs a *group*: transformations of an input that keep its label. The paper assumes that you know it,
# and leaves finding it as an open question (Zhang, Zhang, Liu and Ré, 2025, Remark A.7).
#
# **The question.** Can the training examples alone reveal the group, and does the found one help?
#
# **The answer.** They can reveal it, and it helps plain augmentation, but not LIHR at its usual setting.
# On $a^2 + ab + b^2$ modulo 47, the search finds all 96 symmetries from 15% of the table, where the paper
# uses 12. On half of the table, augmenting with them groks in 467 steps, while weight decay is still at 51% after 4,000. But once
# the group is known, a plain lookup answers everything with no network at all.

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
import itertools
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
p, seeds = study.profile.run["p"], study.profile.seeds
print(study)

# %% [markdown]
# ## What the search finds
#
# We take the paper's quadratic, $a^2 + ab + b^2$ modulo $p$, and make it harder: only half of the pairs are for training,
# where the paper uses 90%. `find_symmetries` sees those and nothing else. It tries two kinds of map.
#
# - An *affine* map replaces $a$ and $b$ by sums of their multiples, such as $(a, b) \mapsto (b,\ -a - b)$. The images of three inputs
#   settle one. So it guesses those images among the examples with the same labels, and drops each guess that an example contradicts.
# - A *relabelling* renames the symbols of $a$ and those of $b$, and may swap the two. That needs no arithmetic.
#
# A fifth of the examples is hidden from the search. A map counts only if it also joins so many of those to examples of their own
# label that chance would do so less than once in $10^{12}$.

# %% tags=["plan"]
tasks = {seed: lihr.modular_task("quad", p, train_fraction=0.5, seed=seed) for seed in seeds}
groups = {seed: lihr.find_symmetries(task) for seed, task in tasks.items()}
task, found = tasks[seeds[0]], groups[seeds[0]]
print(found)

# %% [markdown]
# Every other symmetry is a chain of these *generators*. The *orbit* of an input is all that the group can turn it into.

# %%
inputs = torch.cat([task.train_inputs, task.test_inputs])
x = task.train_inputs[:1]
alike = inputs[task.label(inputs) == task.label(x)]

figure, panels = plt.subplots(1, 2, figsize=(8, 4.3), sharey=True, layout="constrained")
transforms = {"The paper's group": task.transform, "The found group": found.transform}
for ax, (name, transform) in zip(panels, transforms.items(), strict=True):
    orbit = transform(x.repeat(50 * p, 1), torch.Generator().manual_seed(0)).unique(dim=0)
    ax.plot(alike[:, 0], alike[:, 2], "s", color="#CFE8F5", ms=9, label="has the label of x")
    ax.plot(orbit[:, 0], orbit[:, 2], ".", color=study.palette["lihr_rand"], label="its orbit")
    ax.plot(x[:, 0], x[:, 2], "ko", fillstyle="none", ms=12, label="x")
    ax.set(title=f"{name} reaches {len(orbit)} of {len(alike)}", xlabel="a", aspect="equal")
panels[0].set_ylabel("b")
figure.legend(handles=list(ax.lines), loc="outside upper center", ncols=3)
alt = "The paper's group reaches a quarter of the inputs that share a label, and the found one all of them."
study.figure("found_orbits", figure, f"modulo {p}; the split of seed {seeds[0]}", alt=alt)

# %% [markdown]
# A square is an input with the label of $x$, and a dot marks those in its orbit. The found group reaches them all, each by two of its maps.
#
# The task is like a squared distance, and its symmetries are the turns and reflections of a circle. The paper uses twelve of them.
# Algebra says that there are $2(p + 1) = 96$ at $p = 47$, and $2(p - 1) = 192$ at the paper's $p = 97$.
#
# ## How many examples does it take?
#
# With the orbits in hand, a held-out input needs no network: look for a training example in its orbit, and copy that label.
# We try this *lookup* with ever smaller training sets.


# %%
def lookup_accuracy(task: lihr.Task) -> float:
    orbits = [task.transform.orbit_of(x).tolist() for x in (task.train_inputs, task.test_inputs)]
    label_of = dict(zip(orbits[0], task.train_labels.tolist(), strict=True))
    answers = torch.tensor([label_of.get(orbit, -1) for orbit in orbits[1]])
    return (answers == task.test_labels).double().mean().item()


rows = []
for fraction, seed in itertools.product([0.05, 0.1, 0.15, 0.5], seeds):
    fewer = lihr.modular_task("quad", p, train_fraction=fraction, seed=seed)
    own = groups[seed] if fraction == 0.5 else lihr.find_symmetries(fewer)
    right = all(torch.equal(task.label(g(inputs)), task.label(inputs)) for g in own.generators)
    rows.append((fraction, seed, own.status, own.order, right, lookup_accuracy(own.task)))
searches = pd.DataFrame(rows, columns=["fraction", "seed", "status", "order", "right", "lookup"])

# %%
figure, panels = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
names = {"order": "symmetries found", "lookup": "held-out accuracy of the lookup"}
for ax, (column, name) in zip(panels, names.items(), strict=True):
    sns.stripplot(searches, x="fraction", y=column, hue="seed", dodge=True, jitter=False,
                  palette="colorblind", legend=ax is panels[1], ax=ax)  # fmt: skip
    ax.set(xlabel="share of the pairs in training", ylabel=name)
sns.move_legend(panels[1], "center left", bbox_to_anchor=(1, 0.5))
origin = f"modulo {p}; seeds {', '.join(map(str, seeds))}; no run"
alt = "The number of symmetries found, and the lookup's accuracy, against the training share."
study.figure("symmetries_by_fraction", figure, origin, alt=alt)

# %% tags=["hide-input"]
shown = searches.groupby("fraction", as_index=False).agg(
    {"order": lambda orders: "; ".join(map(str, orders)), "right": "sum", "lookup": "mean"}
)
shown.columns = ["In training", "Symmetries, by seed", "Seeds with no wrong map", "Lookup"]
formats = {"In training": "{:.0%}", "Lookup": "{:.1%}"}
caption = "The search on a² + ab + b², checked against the whole table."
study.table("symmetries_by_fraction", searches, caption, origin, shown, formats)

# %% [markdown]
# From 15% on, every seed finds the whole group, and the lookup is all but perfect. At 5% the search says "not enough
# evidence", and returns only the identity, the map that moves nothing. It never returned a wrong map.
#
# ## Does the found group speed up grokking?
#
# Data augmentation trains on a random member of each example's orbit, and LIHR mixes the example with one. Both draw from the whole
# orbit here, held-out inputs included. With the paper's group that is a [leak](02_lihr_training.ipynb#the-group-can-leak-held-out-inputs),
# since knowledge from outside labels those inputs. **With the found group it is no leak:** all that it knows came from the training set.


# %% tags=["plan"]
def race(seed: int) -> pd.DataFrame:
    task, found = tasks[seed], groups[seed]
    # The profile's usual rate and half of its budget, whatever it sets for this task.
    pace = {"lr": study.profile.run["lr"], "max_steps": study.profile.run["max_steps"] // 2}

    def arms(group: str) -> list[lihr.Arm]:
        names = {"data_aug": "Augmentation", "lihr_rand": "LIHR-RAND"}
        return [lihr.Arm(m, f"{names[m]}, {group}", partners="orbit", **pace) for m in names]

    plain = lihr.Arm("weight_decay", "Weight decay, no group", **pace)
    before = study.runs(task, [plain, *arms("the paper's group")], [seed])
    far = lihr.Arm(
        "lihr_rand", "LIHR-RAND, found group, α = 0.8", partners="orbit", alpha=0.8, **pace
    )
    return pd.concat([before, study.runs(found.task, [*arms("found group"), far], [seed])])


runs = pd.concat(map(race, seeds), ignore_index=True)

# %%
alt = "Held-out accuracy against steps, with no group, the paper's group and the found one."
figure, grid = plt.subplots(2, 3, figsize=(10, 5), sharex=True, sharey=True, layout="constrained")
for ax, (arm, own) in zip(grid.flat, runs.groupby("arm", sort=False), strict=True):
    for run in own[own.status != "not run"].run:
        ax.plot(run.history.step, run.history.test_acc, color=study.palette[arm], lw=1)
    ax.set_title(arm + " (leaks)" * int(own.leak.max() > 0))
figure.supxlabel("steps", size="medium")
figure.supylabel("held-out accuracy", size="medium")
study.figure("found_group_curves", figure, runs, alt=alt)

# %% tags=["hide-input"]
steps = lihr.summarize(runs, "steps_to_99", "arm")
accuracy = lihr.summarize(runs, "test_acc", "arm", "{:.1%}")
numbers = steps[["arm"]].assign(steps_to_99=steps["mean"], last_test_acc=accuracy["mean"])
names = steps.arm + (lihr.summarize(runs, "leak", "arm")["mean"] > 0).map(
    {True: " (leaks)", False: ""}
)
shown = pd.DataFrame({"Method": names, "Steps to 99%": steps.text, "Last accuracy": accuracy.text})
lookup = searches.lookup[searches.fraction == 0.5].mean()
numbers.loc[len(numbers)] = ["Lookup, found group", None, lookup]
shown.loc[len(shown)] = ["Lookup, found group", "no training", f"{lookup:.1%}"]
study.table("found_group", numbers, "Grokking on half of a² + ab + b².", runs, shown)

# %% [markdown]
# A line is one seed. Without a group, the model only learns that $a$ and $b$ may swap, which gives it half of the held-out inputs.
# Augmentation groks in 467 steps with the found group, and in 550 with the paper's. So the data can replace the outside knowledge,
# and eight times as many symmetries add little speed.
#
# LIHR-RAND gains little from the paper's group, and nothing from the found one. The likely cause is the partner's share of the mix, $\alpha = 0.2$:
# a mix is then mostly the training input, so the model need never learn the partner's answer. With $\alpha = 0.8$ it ends at 97%.
# [Notebook 6](06_language_models.ipynb) finds the same on text.
#
# ## A table of your own
#
# Any CSV with two operands and a label will do. This one has the products of the 24 orders in which four cards can lie, so it
# holds no numbers at all. Put your own file's path in its place.

# %%
orders = ["".join(order) for order in itertools.permutations("ABCD")]
products = [
    {"first": one, "second": other, "label": other.translate(str.maketrans("ABCD", one))}
    for one, other in itertools.product(orders, orders)
]
with tempfile.TemporaryDirectory() as folder:
    pd.DataFrame(products).to_csv(path := Path(folder, "shuffles.csv"), index=False)
    mine = lihr.Task.from_table(path, label="label", train_fraction=0.7)

symmetries = lihr.find_symmetries(mine)
print(symmetries)
print(f"The lookup answers {lookup_accuracy(symmetries.task):.0%} of the held-out rows.")

# %% [markdown]
# It has found that a shuffle added to the end of the first can be undone at the start of the second: 24 symmetries, one for each
# shuffle. `symmetries.task` is ready for a sweep, as in [notebook 10](10_your_own_task.ipynb).
# [The reference](../docs/reference.md#finding-symmetries) gives the search's limits.
#
# ## Something to try
#
# - Change one label in `products`. A single training example that contradicts a map rejects it. How many symmetries are left?
# - Search `lihr.modular_task("add", p)`. Why are there so many more than the paper's $p$?
# - Offer a guess of your own: `lihr.find_symmetries(task, {"swap": lambda x: x[:, [2, 1, 0, 3]]})`.
