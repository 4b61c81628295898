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
# # 1. Grokking, and the baselines
#
# Show a small transformer half of an addition table, and ask it for the other half. It soon
# answers every training question and still fails most of the others. Much later, with nothing
# changed, it gets those right too. That delay is called **grokking**.
#
# **The question:** how long is the delay, and do the usual regularisers shorten it?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §2.2). On $a^2 + ab + b^2$, strong weight
# decay brings generalisation about, but after 2.3 times the steps that overfitting takes, and
# with unstable curves. Dropout and SAM steady the curves; dropout saves 8% of the steps, and SAM
# needs more.
#
# All sizes come from a *profile*. Every figure and table names its profile and seeds, and only
# `paper` has the paper's sizes.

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
from torch.nn import functional as F

from lihr_utils.models.transformer import Transformer
from lihr_utils.report import plots, tables
from lihr_utils.report.summaries import compare, delay
from lihr_utils.study.grid import Arm
from lihr_utils.study.paper import tabled_tasks
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
first_task = study.profile.tasks[0]
config = study.profile.config(first_task, "weight_decay", study.profile.seeds[0])
print(config.settings)

# %% [markdown]
# ## The task
#
# An input is four tokens, `a ∘ b =`, and its label is the result modulo $p$. The numbers are bare
# symbols: nothing tells the model that 3 comes after 2. A random share of the pairs is for
# training, and the rest is held out.

# %%
task = config.build_task()
print(task)
for tokens, label in zip(task.train_inputs[:3].tolist(), task.train_labels[:3], strict=True):
    print(f"tokens {tokens} stand for {tokens[0]} ∘ {tokens[2]} =, and the label is {label}")

# %% [markdown]
# ## The model, and one step
#
# The model is a causal pre-norm transformer that answers at the `=`
# (`lihr_utils/models/transformer.py`). The first baseline is nothing more than AdamW with strong
# weight decay, which shrinks every weight by a factor $1 - \eta\lambda$ at each step:

# %%
torch.manual_seed(config.seed)
model = Transformer(
    task.vocab_size, task.num_classes, task.length, config.width, config.layers, config.heads
)
optimizer = torch.optim.AdamW(
    model.parameters(), lr=config.lr, betas=(0.9, 0.98), weight_decay=config.weight_decay
)
x, y = task.train_inputs[: config.batch_size], task.train_labels[: config.batch_size]

loss = F.cross_entropy(model(x), y)
loss.backward()
optimizer.step()

print(f"{sum(weight.numel() for weight in model.parameters()):,} parameters")
print(f"loss on this batch: {loss:.3f} before the step, {F.cross_entropy(model(x), y):.3f} after")

# %% [markdown]
# ## The baselines
#
# The other baselines keep that optimiser and change the gradient or the start. $L$ is the loss on
# a batch and $W$ the weights.
#
# | Method | What changes | Gradients a step |
# | --- | --- | --- |
# | Dropout | Units of each residual branch are dropped at random. | 1 |
# | SAM | The gradient is taken a little uphill, at $W + \rho\,\nabla L / \lVert\nabla L\rVert$. | 2 |
# | Frob-SAM | The variance of $L$ under small weight noise is penalised. | 3 |
# | NSO | The gradients at $W + U$ and $W - U$ are averaged, for Gaussian $U$. | 2 |
# | Data augmentation | Each input is swapped for a training input that is known to share its label. | 1 |
# | GrokTransfer | The embedding starts from the one that a small MLP has learnt. | 1 |
#
# Under one seed, all methods get the same split, the same initial weights (GrokTransfer's
# embedding aside) and the same batches. Runs are stored, so the next cell trains only once. As in
# the paper's Table 4, dropout and Frob-SAM skip the asymmetric tasks.

# %% tags=["plan"]
curve_task = study.profile.curve_task or first_task
names = ["weight_decay", "dropout", "sam", "frob_sam", "nso", "data_aug", "grok_transfer"]
weight_decay, dropout, sam, *others = (
    Arm(name, only_on=tabled_tasks(name, first_task, curve_task)) for name in names
)

baselines = study.grid(study.profile.tasks, [weight_decay, dropout, sam, *others])
curves = study.grid([curve_task], [weight_decay, dropout, sam])

study.run("01", baselines, curves)

# %% [markdown]
# ## What grokking looks like
#
# We say that a run has grokked at its first evaluation with 99% held-out accuracy. It stops ten
# evaluations later. Watch the right panel during the delay: the training loss has little left to
# ask for, so weight decay is free to trade the memorised table for a solution of smaller norm.
# Sudden dips, where there are any, are the instability that the paper describes.

# %%
plain = study.grid([first_task], [weight_decay])
study.figure("grokking", plots.anatomy(plain, first_task, weight_decay), plain)
study.say(*map(delay, baselines.runs(first_task, weight_decay)))

# %% [markdown]
# ## Figures 2a and 2b
#
# The paper draws these for $a^2 + ab + b^2$, and so do the profiles `small` and `paper`. That task
# is too slow for `quick`, which uses $a + b$. Our vertical lines mark 99%, and the paper's 100%.
# To save time, `small` trains the quadratics at five times its usual rate. That nearly removes the plateau, and makes
# their curves rough and the step at which one first touches 99% partly a matter of luck.

# %%
panels = {"(a) Weight decay": [weight_decay], "(b) With dropout or SAM": [dropout, sam]}
study.figure("figure_2ab", plots.training_curves(curves, curve_task, panels), curves)

plain = curves.runs(curve_task, weight_decay)
study.say(
    compare("Dropout", curves.runs(curve_task, dropout), "weight decay", plain),
    compare("SAM", curves.runs(curve_task, sam), "weight decay", plain),
)

# %% [markdown]
# ## All the baselines
#
# A run that does not reach 99% within its budget is *censored*. It is shown as "> budget", and is
# never dropped or averaged in. Steps alone flatter a method that takes several gradients a step,
# so the table also counts passes through the transformer and CPU seconds, both up to 99%. "Held"
# counts the seeds that stayed at 99% afterwards.

# %%
drawn = study.grid([first_task], baselines.arms)
study.figure("baseline_curves", plots.held_out_curves(drawn, first_task), drawn)
study.table(
    "baselines",
    tables.steps_table(baselines),
    "Steps to grok: mean ± standard deviation over seeds. The paper's Table 4 is at p = 97.",
    baselines,
)

# %% [markdown]
# ## What we see
#
# GrokTransfer needs a word of caution. Its MLP has done much of the work before the transformer
# takes a step, and that work shows in the CPU seconds but not in the steps or passes.

# %%
plain = baselines.runs(first_task, weight_decay)
findings = [
    compare(arm.label, baselines.runs(first_task, arm), "weight decay", plain) for arm in others
]
for run in baselines.runs(first_task, Arm("grok_transfer")):
    if mlp := run.record.get("pretraining"):
        findings.append(
            f"Under seed {run.settings['seed']}, GrokTransfer's MLP first took {mlp['steps']:,} "
            f"steps, and reached {mlp['validation_acc']:.0%} on its validation split."
        )
study.say(*findings)

# %% [markdown]
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"weight_decay": 0.1}`: does the model still grok within the budget?
# - `{"train_fraction": 0.4}`: how fast does the delay grow as the data shrinks?
# - `{"seeds": [0, 1, 2]}`: which of the differences above are larger than those between seeds?
#
# [Notebook 2](02_lihr_training.ipynb) adds what none of these methods but augmentation uses: the
# symmetry of the task.
