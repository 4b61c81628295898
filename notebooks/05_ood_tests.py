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
# # 5. Out of domain
#
# A language model has learnt $a + b \bmod p$ from numbers below $p$. Now it is asked about larger ones.
#
# **The question:** does LIHR carry it there, and if so, by what means?
#
# **The answer:** not with the partners that the paper prints, which never hold a large number. On $a + b$ every such
# model only guesses, and gets 3% right. If a partner may also add $p$ to an operand, LIHR-RAND reaches 95%, where the paper has 86%.
# But it has then met large numbers in training, and held-out pairs too. Our set-up forces the outcome either way, so we give no verdict on the paper's Table 6.
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §3.2 and Table 6). With at least one operand
# from $p$ to $2p - 1$, every baseline falls to 1% or less on Llama-3.2-1B. LIHR keeps 86% on addition, 91% on
# multiplication and 33% on the quadratic.
#
# The results here come from a Llama with two layers of width 64, at $p = 31$.
# [Notebook 6](06_language_models.ipynb) introduces the model, the prompts and the methods.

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
import matplotlib.pyplot as plt
import torch

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
tasks = study.profile.ood_tasks
print(study)

# %% [markdown]
# ## Two groups
#
# LIHR mixes each prompt with a *partner* that has the same answer. The rules that make partners form a *group*.
# The paper's rules reduce both operands modulo $p$, and we call that the **literal** group.
#
# Adding $p$ to an operand keeps the answer too. The **lifted** group, which is our addition, does so to
# each operand half of the time. Here are some partners from each, and how many hold a large operand.

# %%
generator = torch.Generator().manual_seed(0)
for group in ("literal", "lifted"):
    config = study.profile.config(tasks[0], "lihr_rand", study.profile.seeds[0], group=group)
    task = config.build_task()
    x, answer = task.train_inputs[0], task.words[task.train_labels[0]]
    partners = task.transform(x.repeat(10_000, 1), generator)
    large = (partners[:, [0, 2]] >= task.num_classes).any(dim=1)  # the operands are words 0 and 2
    print(f"{group}: {task.text(x)} {answer} becomes")
    print(*(f"    {task.text(gx)} {answer}" for gx in partners[:3]), sep="\n")
    print(f"    {large.double().mean():.0%} of the partners have an operand of p or more.")

# %% [markdown]
# Our model has one token for each number. Under the literal group, the token for $p + 3$ is never part of an input,
# so nothing can teach the model that it acts like $3$. No regulariser changes that. Under the lifted group, large
# operands are outside the data set, but no longer outside the training.
#
# ## The experiment
#
# Weight decay, sharpness-aware minimisation (SAM) and noise stability optimisation (NSO) use no partners. LIHR-RAND
# and plain data augmentation run with each group. A method marked **orbit** may draw any partner, as the paper's
# algorithm is printed, and so *leaks* held-out pairs into training. The others never see a held-out pair, lifted or not.

# %% tags=["plan"]
arms = lihr.experiments.ood_arms(study.profile)
arms.append(lihr.Arm("lihr_rand", "LIHR-RAND, lifted orbit", group="lifted", partners="orbit"))
runs = study.runs(tasks, arms)

# %% [markdown]
# ## Table 6
#
# As in the paper, *out of domain* means every pair of numbers below $2p$ with an operand of $p$ or more.

# %% tags=["hide-input"]
scores = lihr.accuracies(runs)
parts = ["ood_acc", "ood_unshown_acc", "test_acc", "train_acc"]
scores[parts] *= 100  # in percent, as the paper prints them

keys = ["task", "task_title", "method", "arm"]
table = lihr.summarize(scores, "ood_acc", by=keys, format="{:.1f}")
table = table.rename(columns={"mean": "ood_acc", "std": "ood_acc_std"})
for part in parts[1:]:
    table[part] = lihr.summarize(scores, part, by=keys)["mean"]
table = table.merge(lihr.paper_table(6), how="left")

ours = table.ood_acc.map("{:.1f}".format).where(table.ood_acc.notna(), table.text)
cells = table.assign(cell=ours + (" (" + table.paper_text.str.split(" ±").str[0] + ")").fillna(""))
shown = cells.pivot(index="arm", columns="task_title", values="cell")
shown = shown.loc[table.arm.unique(), table.task_title.unique()].rename_axis("Method")
caption = "Table 6. Accuracy out of domain, in percent: ours (the paper's)."
study.table("table_6", table.drop(columns=["text", "paper_text"]), caption, runs, shown)

# %% [markdown]
# Without the lifted group, no method does better than always giving the commonest answer. That scores 3% on addition, and 6% on
# the other two tasks. With the lifted group, a model is about as good on large numbers as on small ones (but for the last row's
# quadratic), and augmentation gets there without any noise or mixing.
#
# The paper's value stands beside each LIHR row, because we do not know which of them it ran. Of those rows, the last comes closest on
# addition and multiplication. Perhaps the authors' partners were not fully reduced modulo $p$, but that is only our guess.
#
# ## Where the answers are right
#
# Each square below is the whole table of a task, with a dot for each pair $(a, b)$. It is yellow where the model
# is right. The training and held-out pairs fill the lower left quarter, and the other three quarters are out of domain.

# %%
shown_arms = ["Weight decay", "LIHR-RAND, orbit", "LIHR-RAND, lifted", "LIHR-RAND, lifted orbit"]
first = runs[runs.arm.isin(shown_arms) & (runs.seed == study.profile.seeds[0])]
answers = lihr.answers(first)

shape = len(tasks), first.arm.nunique()
figure, axes = plt.subplots(
    *shape, figsize=(10, 2.7 * len(tasks)), layout="constrained", squeeze=False
)
for ax, run in zip(axes.flat, first.itertuples(), strict=True):
    if len(own := answers[answers.id == run.id]):
        right = own.pivot(index="b", columns="a", values="correct").astype(float)
        ax.imshow(right, cmap="cividis", vmin=0, vmax=1, origin="lower")
    else:
        ax.text(run.p, run.p, run.status, ha="center", va="center", color="0.4")
    ax.axhline(run.p - 0.5, color="white")
    ax.axvline(run.p - 0.5, color="white")
    ticks = [0, run.p, 2 * run.p - 1]
    ax.set(title=f"{run.task_title}\n{run.arm}", xlabel="a", ylabel="b", xticks=ticks, yticks=ticks)
    ax.grid(False)
alt = "Maps of the pairs that each model answers rightly. Only the lifted group fills the outer quarters."
study.figure("ood_maps", figure, first, alt=alt)

# %% [markdown]
# Without the lifted group, even a model that knows the whole lower left quarter knows nothing outside it. The thin lines there are
# luck. On the two rising diagonals, the model mostly answers as if the number that it knows stood in both places.
#
# With the lifted group, the outer quarters fill in. In the third column all four are near copies, errors included:
# the model has learnt that $a + p$ is another name for $a$, but it has not learnt the arithmetic.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"text_methods": ["data_aug", "lihr_rand"]}`: does the lifted group need the noise and the mixing?
# - `{"alpha": 0.2}`: a large operand is then never more than a fifth of a mix. Is that enough?
