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
# A model that has learnt $a + b \bmod p$ from operands below $p$ is now shown larger ones.
#
# **The question:** does LIHR carry it there, and if so, by what means?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §3.2 and Table 6). With at least one operand
# in $[p, 2p)$, every baseline falls to 1% or less on Llama-3.2-1B. LIHR keeps 86% on addition, 91% on
# multiplication and 33% on the quadratic.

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
import torch

from lihr_utils.report import language_plots, language_tables
from lihr_utils.study.accuracies import accuracy_cell
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
tasks, seed = study.profile.ood_tasks, study.profile.seeds[0]

# %% [markdown]
# ## Two groups
#
# The paper's transformations all reduce their result modulo $p$. So under that **literal** group, no
# training step ever sees an operand of $p$ or more, whatever the method.
#
# Adding $p$ to an operand keeps the label too. The **lifted** group, which is our addition, does so to
# each operand half of the time. It *shows* the model large operands, so they are out of domain only
# for the data, and no longer for the training.

# %%
for group in ("literal", "lifted"):
    task = study.profile.config(tasks[0], "lihr_rand", seed, group=group).build_task()
    x, answer = task.train_inputs[:1], task.words[task.train_labels[0]]
    partners = task.transform(x.repeat(4, 1), torch.Generator().manual_seed(0))
    print(f"{group}: {task.text(x[0])} {answer} becomes")
    print(*(f"    {task.text(gx)} {answer}" for gx in partners), sep="\n")

# %% [markdown]
# ## The experiment
#
# Each method with partners runs three times: on the literal group without leaks, on its whole orbit
# ([notebook 2](02_lihr_training.ipynb) explains the leak), and on the lifted group without leaks. There,
# a lift of a held-out pair counts as held out. Plain data augmentation, which Table 6 leaves out, is
# here if the profile has it.

# %% tags=["plan"]
grid = study.grid(tasks, language_tables.ood_arms(study.profile))
study.run("05", grid)
study.table("ood_setup", language_tables.setup_table(grid), "The models and their budgets.", grid)

# %% [markdown]
# ## Table 6
#
# *Out of domain* is every pair in $[0, 2p)^2$ with an operand of $p$ or more, as in the paper. Half of
# those are lifts of training pairs, which the lifted group shows with their labels. So the harder test
# is on the lifts *of held-out pairs*. A guess scores $1/p$.

# %%
caption = f"Accuracy in percent. {language_tables.budget_text(grid)}."
study.table("table_6", language_tables.ood_table(grid), caption, grid)

# %% [markdown]
# ## Where the answers are right
#
# The training and held-out pairs fill the lower left quarter. The other three are out of domain.

# %%
for name in tasks:
    study.figure(f"ood_map_{name}", language_plots.accuracy_maps(grid, name), grid)

# %% [markdown]
# ## What we see

# %%
lihr_arms = [arm for arm in grid.arms if arm.method == "lihr_rand"] or grid.arms
study.say(
    *(
        f"{grid.title(name)}, out of domain, in percent. "
        + "; ".join(
            f"{grid.label(name, arm)}: {accuracy_cell(grid.runs(name, arm), 'ood')}"
            for arm in lihr_arms
        )
        + "."
        for name in tasks
    )
)

# %% [markdown]
# Our models start from random weights and have one token for each number. Under the literal group, the
# embedding of $p + 3$ never gets a gradient from an input, so nothing can tie it to that of $3$. No
# regulariser changes that. The paper does not say how its numbers are tokenised, or whether its
# transformations ever leave $[0, p)$, so we cannot tell which of the two groups its Table 6 used.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"text_methods": ["data_aug", "lihr_rand"]}`: does the lifted group need the noise and the mixing?
# - `{"alpha": 0.2}`: the model then never sees more than a fifth of a large operand. Is that enough?
#
# [Notebook 6](06_language_models.ipynb) stays in domain, and adds the graph tasks.
