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
# # 3. Curvature along invariant directions
#
# Why should mixing along an orbit help? The paper's answer is curvature. Move an input $x$ part of
# the way towards another, and measure how sharply the loss bends *in the weights* there.
#
# **The question:** as a model groks, does it become flatter towards inputs of the same orbit than
# towards inputs with another label? And if so, is that more than a change in its confidence?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, Figures 3 and 5). On Llama checkpoints
# trained with SAM, at $\alpha = 0.4$, the two traces start level, and the invariant one ends up to
# 4.8 times lower. The loss under weight noise ends up to 9.8 times lower. We look at the small
# transformer first, and then at a small Llama.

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

import lihr_utils as lihr
from lihr_utils.report import curvature_plots, curvature_tables
from lihr_utils.report.language_tables import model_text
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.measures import along_direction
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.study.gathering import checkpoint_steps
from lihr_utils.study.grid import Arm
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, first_task = study.profile.curvature, study.profile.tasks[0]
alpha = sizes.measure_alpha

# %% [markdown]
# ## The label-invariant trace
#
# Definition 2.5 averages the Hessian's trace over partners $gx$:
#
# $$\mathcal{H}(x, y) = \mathbb{E}_{g}\ \operatorname{Tr} \nabla_W^2\,
# \ell\big(f_W(x + \alpha (gx - x)),\ y\big).$$
#
# The Hessian is never formed. For a vector $v$ of random signs, $v^\top H v$ averages to the trace,
# and $Hv$ costs one more backward pass. So two small functions are all that it takes: one draws the
# partners, and one gives the loss. Here they are on an untrained model.

# %%
config = study.profile.config(first_task, "sam", study.profile.seeds[0])
task, model = config.build_task(), initial_model(config)
batch = task.train_inputs[: config.batch_size], task.train_labels[: config.batch_size]


def with_partners(batch: tuple, generator: torch.Generator) -> tuple:
    x, y = batch
    return x, task.transform(x, generator), y


def mixed_loss(model: torch.nn.Module, batch: tuple) -> torch.Tensor:
    x, gx, y = batch
    mixed = model.embed(x) + alpha * (model.embed(gx) - model.embed(x))
    return F.cross_entropy(model.from_embeddings(mixed), y)


problem = model, mixed_loss, [batch], with_partners
print("trace:", lihr.invariant_trace(*problem, directions=sizes.directions))
print("perturbed loss:", lihr.perturbed_loss(*problem, sizes.measure_sigma, sizes.directions))

# %% [markdown]
# ## The experiment
#
# We take checkpoints of notebook 1's SAM run, and mix its training inputs in four ways:
#
# - with the **whole orbit**, as in Definition 2.5. About half of those partners are held out;
# - with the orbit's **training inputs** alone, which needs no held-out input;
# - with a training input of a **different label**, the paper's control;
# - **not at all**, which gives the ordinary trace.

# %% tags=["plan"]
sam = Arm("sam")
grid = study.grid([first_task], [sam])
study.run("03", grid)
runs = grid.runs(first_task, sam)

shared = sizes.direction_settings


def at_checkpoints(runs: list[lihr.Run], every: int) -> list[Measurement]:
    return [
        Measurement(along_direction, run, step, direction=d, alpha=alpha, normalised=n, **shared)
        for run in runs
        for step in checkpoint_steps(run, every)
        for d in ("orbit", "train", "different", "none")
        for n in (False, True)
    ]


over_training = study.measure("03_training", at_checkpoints(runs, sizes.trace_every))

# %% [markdown]
# ## Figures 3 and 5
#
# The bars are two standard errors, over the partners, the probes and the weight noise. They do not
# cover the choice of training inputs, which is the same for every curve. Each seed has its own line.

# %%
title = f"SAM on {grid.title(first_task)}, α = {alpha:g}, σ = {sizes.measure_sigma:g}"
plain = over_training.where(normalised=False)
study.figure("figures_3_and_5", curvature_plots.along_training(plain, runs, title), over_training)

# %% [markdown]
# ## The confidence control
#
# The curvature of cross-entropy vanishes as a model grows sure of the right answer, and a mix of two
# different labels leaves it unsure. So the gap above might be a gap in confidence and no more. To
# take confidence out, divide each row of logits by its standard deviation and measure again.

# %%
normalised = over_training.where(normalised=True)
study.figure(
    "confidence_control",
    curvature_plots.along_training(normalised, runs, f"{title}, with normalised logits"),
    over_training,
)

# %% [markdown]
# ## How far to mix
#
# The same at the last checkpoint, for several $\alpha$. Past one half, a mix with another label is
# mostly that other input, so the model is far from a minimum there, and the trace can turn negative.
# At $\alpha = 1$ an invariant mix is a clean input again.

# %% tags=["plan"]
over_alpha = study.measure(
    "03_alpha",
    [
        Measurement(along_direction, run, direction=d, alpha=a, normalised=False, **shared)
        for run in runs
        for a in sizes.measure_alphas
        for d in ("orbit", "train", "different")
    ],
)
title = f"SAM on {grid.title(first_task)}, at its last step"
study.figure("trace_by_alpha", curvature_plots.along_alpha(over_alpha.frame, title), over_alpha)

# %% [markdown]
# ## On a small Llama
#
# Figures 3 and 5 again, on the paper's architecture and with the task as text
# ([notebook 6](06_language_models.ipynb) introduces both).

# %% tags=["plan"]
text_task, llama_sam = study.profile.ood_tasks[0], Arm("sam", "SAM", **study.profile.small_llama)
llama_grid = study.grid([text_task], [llama_sam])
study.run("03_llama", llama_grid)
llamas = llama_grid.runs(text_task, llama_sam)
on_llama = study.measure("03_llama", at_checkpoints(llamas, sizes.llama_trace_every))

title = (
    f"SAM on {llama_grid.title(text_task)} as text ({model_text(llamas[0].settings)}), "
    f"α = {alpha:g}, σ = {sizes.measure_sigma:g}"
)
figure = curvature_plots.along_training(on_llama.where(normalised=False), llamas, title)
study.figure("figures_3_and_5_llama", figure, on_llama)

# %% [markdown]
# ## What we see
#
# A ratio above 1 means that the invariant direction is the flatter. If it were confidence alone, the
# normalised trace's ratio would fall back to 1.

# %%
for name, which, measured in (
    ("direction_ratios", "The small transformer", over_training),
    ("direction_ratios_llama", "The small Llama", on_llama),
):
    study.table(
        name,
        curvature_tables.direction_ratios(measured.frame),
        f"{which}. Different-label over invariant, ± one standard error: at the start, once the "
        "training set is fitted, and at the end. The paper has up to 4.8 for the trace and 9.8 for "
        "the loss. “Undefined” says that the divisor is not clearly above zero.",
        measured,
    )
    study.say(*curvature_tables.last_ratios(measured.frame))

# %% [markdown]
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"measure_alpha": 0.2}`: LIHR trains at this $\alpha$. How much of the gap is left there?
# - `{"directions": 32}`: the bars shrink as the square root, and become more reliable too.
# - Put `Arm("weight_decay")` in the place of SAM: does the gap need a sharpness-aware method?
#
# [Notebook 4](04_bound_evaluation.ipynb) turns curvature into a statement about generalisation.
