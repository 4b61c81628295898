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
# The same methods and the same loop, now on Llama and Qwen3.
#
# **The question:** does LIHR raise their held-out accuracy, and how much of that is left once no
# held-out input leaks, and once trivial predictors are counted?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, Figures 1b, 2c and 2d, Tables 2 and 5). On
# arithmetic, the baselines stop near 74% on the symmetric tasks and near 50% on the others. On graphs
# they leave a wide gap between training and test. Data augmentation adds 16 points on average in Table
# 2, and LIHR half a point more. The paper trains Llama-3.2-1B from scratch and Qwen3-8B with LoRA, as
# does our `paper` profile. `small` trains tiny models of both families from scratch, and `quick` a tiny Llama.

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
import pandas as pd
import torch

import lihr_utils as lihr
from lihr_utils.report import language_plots, language_tables
from lihr_utils.study.grid import Arm
from lihr_utils.study.paper import paper_tasks
from lihr_utils.study.study import Study
from lihr_utils.tasks.audit import leaked_share
from lihr_utils.tasks.catalogue import task_title
from lihr_utils.tasks.graphs import QUESTIONS

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
tasks, seed = study.profile.text_tasks, study.profile.seeds[0]
graphs = [name for name in tasks if name in QUESTIONS]
arithmetic = [name for name in tasks if name not in QUESTIONS]

# %% [markdown]
# ## The prompts
#
# To mix $x$ with $gx$, the two must line up token by token. So numbers have a fixed width, and a graph's
# nodes are renamed in place: each edge keeps its position, and the question follows the new names. The
# group of a graph task is every permutation of the nodes. Only the answer carries a loss.

# %%
built = {name: study.profile.config(name, "lihr_rand", seed).build_task() for name in tasks}
for task in built.values():
    row = task.by_length(task.train_inputs)[len(task.train_inputs) // 4]
    x, answer = task.train_inputs[row], task.words[task.train_labels[row]]
    gx = task.transform(x[None], torch.Generator().manual_seed(0))[0]
    print(f" x  {task.text(x)} {answer}\ngx  {task.text(gx)} {answer}\n")

# %% [markdown]
# Does each transformation keep the label, and how often is a draw from the whole orbit a held-out input?

# %%
rows = [
    {
        "Task": task_title(name),
        "Labels checked": f"{lihr.check_invariance(task, draws=1):,}",
        "Orbit draws that are held out": f"{leaked_share(task):.2%}",
    }
    for name, task in built.items()
]
caption = "A changed label would have raised an error."
study.table("language_leakage", pd.DataFrame(rows), caption, f"seed {seed}")

# %% [markdown]
# ## The experiment
#
# On arithmetic, each method with partners runs twice: leak-free, and on the whole orbit as the paper's
# algorithm is written. A graph has so many relabellings that the two are nearly the same distribution,
# as the table above shows, so graphs get the leak-free run alone.
#
# These runs do not stop on grokking. Each uses its whole budget, which is the same for every method.

# %% tags=["plan"]
in_figure_2 = [name for name in graphs if name in ("shortest_distance", "triangle_count")] or graphs
arms = language_tables.accuracy_arms(study.profile, dropout_on=in_figure_2)
grid = study.grid(tasks, arms)
study.run("06", grid)
study.table("language_setup", language_tables.setup_table(grid), "The models and budgets.", grid)

# %% [markdown]
# ## The whole curves
#
# A table reads one step of these curves, and another step could give another ranking. On a symmetric
# task, a model that has only memorised, and ignores the order of $a$ and $b$, scores about 50%: half of the held-out pairs $(a, b)$ have
# $(b, a)$ in the training set.

# %%
for kind, names in {"arithmetic": arithmetic, "graph": graphs}.items():
    if names:
        study.figure(f"{kind}_curves", language_plots.curves(grid, names, arms), grid)

# %% [markdown]
# ## Figure 1b

# %%
if in_figure_1 := [name for name in arithmetic if name in paper_tasks(2)]:
    study.figure("figure_1b", language_plots.final_accuracy(grid, in_figure_1, table=2), grid)

# %% [markdown]
# ## Figures 2c and 2d
#
# The gap between training and held-out accuracy on graphs, without any partners.

# %%
baselines = [arm for arm in arms if arm.method in ("weight_decay", "dropout", "sam")]
if graphs and baselines:
    figure = language_plots.curves(grid, in_figure_2, baselines, training=True)
    study.figure("figure_2cd", figure, grid)

# %% [markdown]
# ## Tables 2 and 5
#
# Accuracy is exact match, read three ways.
#
# - **Held-out** is the usual one.
# - **No twin** leaves out the held-out pairs whose mirror image is a training pair, on the symmetric
#   tasks, and the graphs that are isomorphic to a training graph.
# - **All inputs** counts the training set too. Compare the *memoriser* there with the paper's baselines.
#   We infer from the match that the paper scores all pairs; it does not say so.
#
# The rows in brackets are predictors that understand nothing. A model has learnt something only as far
# as it beats them.

# %%
for number in (2, 5):
    names = [name for name in paper_tasks(number) if name in tasks] or paper_tasks(number)
    shown = study.grid(names, arms)
    caption = (
        f"Accuracy in percent, beside the paper's Table {number}, which is from far larger models. "
        f"{language_tables.budget_text(shown)}."
    )
    study.table(f"table_{number}", language_tables.accuracy_table(shown, number), caption, shown)

# %% [markdown]
# ## What we see

# %%
compared = [Arm("weight_decay"), Arm("lihr_rand")]
study.say(*(language_tables.finding(grid, name, compared) for name in tasks))

# %% [markdown]
# In the committed runs of `small`:
#
# - **On graphs, partners help,** as the paper says. The gain is large on node degree. On triangles it only brings the
#   model level with a trivial predictor, and on flow and cycles no model beats the best one.
# - **On arithmetic, LIHR does not help at this budget.** Our baselines solve $a + b$ and $a \times b$, where the
#   paper's stop near 74%, and LIHR is still learning them. So its average over Table 2 is a gain on graphs
#   against a loss here. [Notebook 11](11_claims.ipynb) gives both.
# - **The leak matters on the quadratics.** Augmentation solves them only if it may draw held-out pairs. On the four basic
#   operations, the leaking runs are behind instead: they have more pairs to fit, and have not fitted them yet.
# - **LIHR-MAX stays near chance on the four basic operations,** even on its training set. The same code matches
#   the formula in our tests, and here it does fit the quadratics' training pairs. We suspect the paper's α of 0.5, at which the
#   worst of several mixtures is too hard for so small a model ([what we tried](../docs/deviations.md#reduced-language-models)).
#
# None of this is at the paper's size, where the models have about ten thousand times the weights.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"max_steps": 1500}`: does the ranking hold at a later step?
# - `{"init_std": 0.05}`: the noise is then small beside the weights. Does the ranking change?
# - `{"text_tasks": ["max_flow"]}`: can any method beat min(deg s, deg t)?
# - `{"model": "qwen3"}`, or the name of any causal language model on the Hugging Face Hub, with
#   `"lora_rank": 8`. A pretrained model is far slower; the notebook prints an estimate first.
#
# [Notebook 10](10_your_own_task.ipynb) takes all of this to a task of your own.
