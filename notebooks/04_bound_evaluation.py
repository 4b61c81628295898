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
# # 4. The Hessian measure, and a real bound
#
# The paper's Theorem 4.1 bounds the loss over the group, $L_\mathcal{G}$, by the training loss and a
# term of curvature. For a loss in $[0, C]$ and $n$ examples,
#
# $$L_\mathcal{G} \le (1 + \epsilon) \hat L_\mathcal{G} + (1 + \epsilon) \sqrt{\frac{C \mathcal{H}}{n}}
# + O\big(n^{-3/4} \log \delta^{-1}\big), \qquad
# \mathcal{H} = \sup_{W} \sup_{g}\ W^\top \mathbb{E}\big[\nabla_+^2 \ell(f_W(gx), y)\big] W,$$
#
# where $\nabla_+^2$ is the Hessian with its negative eigenvalues set to zero.
#
# **The questions:** does $\sqrt{C \mathcal{H} / n}$ tell models that generalise from those that do
# not? And what does it guarantee?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §3.2 and Figure 4). On $a + b$, weight
# decay has a measure of 0.53 and a gap of 1.28, and LIHR 0.06 and 0.01. LIHR's measure is 14% below
# NSO's, and a compression bound gives 1.38.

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

import lihr_utils as lihr
from lihr_utils.report import curvature_plots, curvature_tables
from lihr_utils.report.summaries import last_step
from lihr_utils.runs.measures import bounds
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.study.grid import Arm
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, first_task = study.profile.curvature, study.profile.tasks[0]

# %% [markdown]
# ## The positive part
#
# $W^\top H_+ W$ is not $\max(W^\top H W, 0)$: negative directions must be removed before they can
# cancel anything. Lanczos, started at $W$, finds how $W$ is spread over the eigenvalues, and we sum
# over the positive ones. On a matrix small enough to diagonalise:

# %%
H = torch.tensor([[1.0, 3.0, 0.0], [3.0, -2.0, 1.0], [0.0, 1.0, 0.5]], dtype=torch.float64)
W = torch.tensor([1.0, -1.0, 1.0], dtype=torch.float64)
eigenvalues, eigenvectors = torch.linalg.eigh(H)

print(f"WᵀHW                {W @ H @ W:7.4f}")
print(f"WᵀH₊W, diagonalised {eigenvalues.clamp(min=0) @ (W @ eigenvectors) ** 2:7.4f}")
print(f"WᵀH₊W, by Lanczos   {lihr.positive_form(H, W).value:7.4f}")

# %% [markdown]
# ## The experiment
#
# The paper does not say how it computes the measure, so we give four readings.
#
# - The theorem truncates each example's Hessian and then averages, $\mathbb{E}[H_+]$. That takes a
#   Lanczos run for each example, so we use a subsample. The cheaper $(\mathbb{E} H)_+$ is never
#   larger on the same examples.
# - The theorem has $W$. A bound around the initial weights would have $W - W_0$.
#
# All four are at the trained weights and at training inputs under a random $g$, which may turn them
# into held-out ones. Cross-entropy has no upper limit, so we cap each example's at $C$, twice the
# loss of a uniform guess. Each method is measured at its last step. To see a large gap too, we add
# weight decay at the moment when it has just memorised its training set, and at LIHR's last step.

# %% tags=["plan"]
methods = ["weight_decay", "dropout", "sam", "frob_sam", "nso", "data_aug", "mixup"]
arms = [Arm(method) for method in [*methods, "grok_transfer", "lihr_max", "lihr_rand"]]
grid = study.grid([first_task], arms)
study.run("04", grid)

settings = sizes.bound_settings
wanted = {
    "Weight decay, memorised": [
        Measurement(bounds, run, fitted, **settings)
        for run in grid.runs(first_task, arms[0])
        if (fitted := run.steps_to(0.99, "train")) is not None or not run.record
    ],
    "Weight decay, at LIHR's last step": [
        Measurement(bounds, run, min(last_step(run), last_step(other)), **settings)
        if run.record and other.record
        else Measurement(bounds, other if run.record else run, **settings)
        for run, other in zip(*(grid.runs(first_task, arms[i]) for i in (0, -1)), strict=True)
    ],
}
for arm in arms:
    wanted[arm.label] = [Measurement(bounds, run, **settings) for run in grid.runs(first_task, arm)]

measured = study.measure("04", [each for group in wanted.values() for each in group])
models = {name: measured.of(group) for name, group in wanted.items()}

# %% [markdown]
# ## Figure 4
#
# The first panel is the theorem's reading. A bar is twice the error: the swing of the last Lanczos
# steps, joined for $\mathbb{E}[H_+]$ with the standard error over its subsample. Take the bars as
# rough. The subsample is small, and a short Lanczos run can sit to one side.

# %%
readings = {
    "each_w": "E[H₊], W",
    "mean_w": "(E H)₊, W",
    "each_moved": "E[H₊], W − W₀",
    "mean_moved": "(E H)₊, W − W₀",
}
title = f"The measure √(C·H/n) on {grid.title(first_task)}, in four readings"
study.figure("figure_4", curvature_plots.by_model(models, readings, title), measured)

# %% [markdown]
# ## Beside the gaps, and a bound that holds
#
# The *gap* is the capped loss on held-out inputs less that on training inputs. The *group gap*, which
# the theorem is about, first sends both through a random $g$.
#
# The *compression bound* rounds the weights to the coarsest grid that costs at most one point of
# training accuracy, compresses them, and counts the bits. Few models have so short a description, so
# with probability 95% the rounded model's error rate on a random input is at most
#
# $$\text{training error} + \sqrt{\frac{\text{bits} \cdot \ln 2 + \ln 20}{2n}}.$$
#
# An error rate cannot pass 1, so a bound above 1 is vacuous.

# %%
outcomes = {"gap": "Gap", "group_gap": "Group gap", "compression": "Compression bound"}
title = f"Measured gaps in loss, and the bound on the error rate, on {grid.title(first_task)}"
study.figure("gaps", curvature_plots.by_model(models, outcomes, title), measured)
accuracy = {"test_acc": "Held-out accuracy"}
study.table(
    "bounds",
    curvature_tables.by_model(models, accuracy | readings | outcomes | {"bits": "Bits"}),
    "The measure √(C·H/n) in four readings, the gaps and the compression bound: mean ± standard "
    "deviation over seeds. A low accuracy says that a run ended in a collapse, or never grokked.",
    measured,
)

# %% [markdown]
# ## What we see

# %%
frame, findings = measured.frame, ["Nothing is measured."]
if not frame.empty:
    count, first = len(frame), frame.iloc[0]
    drift = frame[[f"{reading}_drift" for reading in readings]].stack()
    findings = [
        f"Here C = {first['clip']:.2f} and n = {first['n']:,}.",
        f"The compression bound is vacuous for {(frame['compression'] >= 1).sum()} of {count} models.",
        f"The theorem's reading is below the gap for {(frame['each_w'] < frame['gap']).sum()} of "
        f"them, and below the group gap for {(frame['each_w'] < frame['group_gap']).sum()}.",
        f"Over the last third of the Lanczos steps, H swung by "
        f"{drift.median():.0%} in the median, and by {drift.max():.0%} at most. The measure, "
        "a square root, swings half as much.",
    ]
for name in ("Weight decay, memorised", "Weight decay", "NSO", "LIHR-RAND"):
    measure, gap = (curvature_tables.over_seeds(models[name], c) for c in ("each_w", "gap"))
    findings.append(f"{name}: the theorem's reading is {measure}, and the gap {gap}.")
study.say(*findings)

# %% [markdown]
# ## What the measure does and does not guarantee
#
# It is a measure, and no certificate.
#
# - The theorem takes the worst weights of a whole class, the worst $g$ and the true distribution. We
#   have one model, a random $g$ and a sample.
# - The $O(n^{-3/4})$ term has unknown constants, and is left out. The paper's own 0.53 is below its
#   gap of 1.28.
# - The theorem needs a smooth, bounded loss. Ours is bounded by a cap, which has a corner, and beyond
#   which an example has no curvature at all.
# - It speaks of the group gap. Where orbits are whole label classes, as on $a + b$, a random $g$
#   turns training and held-out inputs into nearly the same distribution. That gap is then close to
#   zero for *any* model, even one that has only memorised.
#
# The compression bound is a guarantee, with its constants, for the rounded model. It is about a random
# input of the whole table, and it is loose because the weights take far more bits than there are
# examples. It counts the weights as they are; the paper's 1.38 is from another method.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"single_examples": 64, "bound_steps": 128}`: which differences between methods survive?
# - `{"fixed_budget": True}`: all methods now train equally long. How much of Figure 4 was the time
#   since grokking?
#
# [Notebook 8](08_sharpness_and_generalization.ipynb) asks whether any such measure *ranks* models.
