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
# A model's *gap* is its loss on held-out inputs less its loss on training inputs. The paper proves
# a bound on a gap of this kind, and reports the bound's main term, a measure of curvature, for
# trained models.
#
# **The questions.** Does that measure tell models that generalise from those that do not? Is it
# lowest for LIHR? And what does it guarantee?
#
# **The answer.** It mostly tells them apart: at the step where LIHR-RAND has grokked and weight
# decay has not, their measures are 0.24 and 2.4. But it is lowest for weight noise alone (NSO), at
# 0.08, because it largely follows the loss, and NSO's loss is the lower. It guarantees nothing as
# it is computed: for a model that has only memorised, it is below the gap.
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §3.2, §3.3 and Figure 4). On $a + b$,
# weight decay has a measure of 0.53 and a gap of 1.28, and LIHR has 0.06 and 0.01. LIHR's measure
# is 14% below NSO's, and a bound from compression gives 1.38. We measure smaller models than the
# paper's, so compare the order of the methods more than the values. [Notebook 11](11_claims.ipynb)
# has the verdicts.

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
import numpy as np
import pandas as pd
import seaborn as sns
import torch

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
print(study)

# %% [markdown]
# ## The measure
#
# Let $L_\mathcal{G}$ be the loss on new inputs, and $\hat L_\mathcal{G}$ that on the $n$ training
# inputs, both after a random transformation $g$ that keeps the label. For a loss between 0 and $C$,
# Theorem 4.1 says that with probability $1 - \delta$,
#
# $$L_\mathcal{G} \le (1 + \epsilon) \hat L_\mathcal{G} + (1 + \epsilon) \sqrt{\frac{C \mathcal{H}}{n}}
# + O\big(n^{-3/4} \log \delta^{-1}\big),$$
#
# $$\mathcal{H} = \sup_{W} \sup_{g}\ W^\top\, \mathbb{E}\big[H_+(gx, y)\big]\, W.$$
#
# **The measure** is $\sqrt{C \mathcal{H} / n}$. Here $W$ is the vector of all weights, $H$ is the
# Hessian of the loss in them, and $H_+$ is $H$ with its negative eigenvalues set to zero, so that
# directions which curve down cannot cancel those which curve up.
#
# A Hessian is too large to diagonalise. The Lanczos algorithm
# ([notebook 7](07_spectrum_estimators.ipynb)) needs only products $Hv$: started at $W$, it finds
# how $W$ is spread over the eigenvalues, and we sum over the positive ones. On a small matrix, we
# can check it.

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
# We measure every method of [notebook 1](01_grokking_baselines.ipynb) and
# [notebook 2](02_lihr_training.ipynb) on $a + b$, at its last step. Two of them matter most here.
# LIHR mixes each input with a partner and adds noise to the weights. NSO, noise stability
# optimisation, adds the noise alone.
#
# By their last step nearly all have grokked, while the paper's weight decay, with its gap of 1.28,
# has not. So we also take weight decay at two earlier moments: when it has just memorised its
# training set, and at the step where LIHR-RAND stops.
#
# The paper does not say how it computes the measure. We take the trained $W$, and a sample of
# training inputs under a random $g$, which turns about half of them into held-out ones.
# Cross-entropy has no upper limit, so we cap each example's at $C$, twice the loss of a uniform
# guess.

# %% tags=["plan"]
baselines = ["weight_decay", "dropout", "sam", "frob_sam", "nso", "data_aug", "mixup"]
runs = study.runs(study.profile.tasks[0], [*baselines, "grok_transfer", "lihr_max", "lihr_rand"])

decay = runs.query("method == 'weight_decay'")
lihr_steps = decay["seed"].map(runs.query("method == 'lihr_rand'").set_index("seed")["steps"])
MEMORISED, EARLY = "Weight decay, just memorised", "Weight decay, when LIHR stops"
checkpoints = [
    decay.assign(arm=MEMORISED, checkpoint=decay["steps_to_fit"]),
    decay.assign(arm=EARLY, checkpoint=np.minimum(decay["steps"], lihr_steps)),
    runs.assign(checkpoint=runs["steps"]),
]
settings = study.profile.curvature.bound_settings
models = study.measure("bounds", pd.concat(checkpoints), at="checkpoint", **settings)

# %% [markdown]
# ## Figure 4: the measure of each method
#
# Each seed is a dot, and a diamond is the paper's value. The paper gives no step for weight decay,
# so we mark the row whose gap is nearest to its own. Its value for NSO follows from the 14%.

# %%
paper = pd.DataFrame(
    {"each_w": [0.53, 0.06 / (1 - 0.14), 0.06], "gap": [1.28, np.nan, 0.01]},
    index=[EARLY, "NSO", "LIHR-RAND"],
)
ROWS = {name: row for row, name in enumerate(models["arm"].unique())}


def draw_rows(panels: dict[str, str]) -> plt.Figure:
    figure, axes = plt.subplots(
        1, len(panels), figsize=(10, 4.6), sharey=True, layout="constrained"
    )
    y = models["arm"].map(ROWS) + 0.25 * models["seed"].rank(pct=True) - 0.15
    colours = models["method"].map(study.palette)
    for ax, (column, label) in zip(axes, panels.items(), strict=True):
        ax.scatter(models[column], y, c=colours, s=24)
        if (error := models.get(f"{column}_stderr")) is not None:
            ax.hlines(y, models[column] - 2 * error, models[column] + 2 * error, colours, lw=1)
        if (models[column] > 0).all():
            ax.set_xscale("log")
            ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        ax.set(
            xlabel=label, yticks=range(len(ROWS)), yticklabels=ROWS, ylim=(len(ROWS) - 0.5, -0.5)
        )
        ax.grid(axis="y")
    figure.suptitle(f"{runs['task_title'].iloc[0]} (mod {runs['p'].iloc[0]:g})")
    return figure


# %%
figure = draw_rows({"each_w": "the measure √(C·H/n)", "gap": "gap in loss"})
for ax, column in zip(figure.axes, paper, strict=True):
    ax.plot(paper[column], paper.index.map(ROWS), "D", color="black", mfc="none", label="the paper")
figure.legend(handles=figure.axes[0].lines, loc="outside upper right")
alt = "The Hessian measure and the gap in loss of each method, with the paper's values marked."
study.figure("figure_4", figure, models, alt=alt)


# %% tags=["hide-input"]
def over_seeds(column: str, format: str) -> pd.Series:
    return lihr.summarize(models, column, by=["arm"], format=format).set_index("arm")["text"]


shown = pd.DataFrame(
    {
        "Measure": over_seeds("each_w", "{:.2f}"),
        "Paper's measure": paper["each_w"].map("{:.2f}".format),
        "Gap": over_seeds("gap", "{:.3f}"),
        "Paper's gap": paper["gap"],
        "Held-out accuracy": over_seeds("test_acc", "{:.0%}"),
    },
    index=pd.Index(ROWS, name="Model"),
)
about = ["arm", "seed", "step", "train_acc", "test_acc", "test_loss", "clip", "n"]
values = models.filter(regex="^(each_|mean_|gap|group_gap|compression|bits)")
numbers = models[about].join(values).join(paper.add_prefix("paper_"), on="arm")
study.table("bounds", numbers, "Mean ± standard deviation over the seeds.", models, shown)

# %% [markdown]
# Both axes are logarithmic. The two rows of weight decay that have not grokked stand far to the
# right in both panels. From weight decay to LIHR-RAND at the same step, the measure falls by 90%,
# where the paper has 89%. Once weight decay has grokked too, its measure is like LIHR's. Unlike in
# the paper, LIHR-RAND's measure is 3.0 times NSO's.
#
# GrokTransfer is the exception: its two runs that generalise have a small gap and a measure
# above 1. They stop at step 750, long before the others, and are the sharpest of all for their
# loss, as the next figure shows.
#
# Two methods have a low accuracy in the table. GrokTransfer never grokked under one seed, and two
# of Frob-SAM's unstable runs ended in a dip. The bars are twice a rough error, from the small
# sample of inputs and from the swing of the last Lanczos steps.
#
# ## Why NSO's measure is the lowest
#
# Cross-entropy flattens as a model grows sure of the right answers: its curvature is then roughly
# proportional to the loss itself. So we should expect the measure, a square root, to grow as the
# square root of the loss.

# %%
figure, ax = plt.subplots(figsize=(10, 4.6), layout="constrained")
if len(found := models.dropna(subset="each_w")):
    named = found.assign(method=found["arm"].replace([MEMORISED, EARLY], "Weight decay"))
    sns.scatterplot(named, x="test_loss", y="each_w", hue="method", palette=study.palette, s=55)
    losses = np.geomspace(found["test_loss"].min(), found["test_loss"].max())
    for factor in (1, 3):
        ax.plot(losses, factor * losses**0.5, color="grey", lw=0.8, ls="--", zorder=0)
        ax.annotate(f" {factor} × √loss", (losses[-1], factor * losses[-1] ** 0.5), color="grey")
    ax.set(xscale="log", yscale="log", xlabel="held-out loss", ylabel="the measure √(C·H/n)")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
    sns.move_legend(ax, "center left", bbox_to_anchor=(1.1, 0.5), title=None)
alt = "The measure against the held-out loss. NSO and LIHR lie along one line, below weight decay."
study.figure("measure_and_loss", figure, models, alt=alt)

# %% [markdown]
# It does, roughly. Along a dashed line, models differ in their loss and are otherwise equally flat.
# NSO and LIHR-RAND lie along nearly the same one: their measures are 1.4 and 1.2 times the root of
# the loss. NSO's measure is lower because its held-out loss is 11 times lower. That is likely to be
# the price of mixing, since LIHR trains on blurred inputs and ends less sure of the clean ones.
# Weight decay's grokked models lie higher, at 3.4 times the root, so the noise does flatten a model
# beyond what its loss explains.
#
# The figure also gives a reason for care. The measure looks at held-out inputs, with their labels,
# so it is in part a test score. It does not foretell generalisation from the training set alone.
#
# ## Three other ways to compute it
#
# The theorem removes the negative eigenvalues of each example's Hessian and then averages,
# $\mathbb{E}[H_+]$. That takes a Lanczos run for each example, which is why our sample is small. It
# is cheaper to average first, $(\mathbb{E} H)_+$, which on the same examples is never larger. And
# where the theorem has $W$, its proof starts from $W - W_0$, the distance from the initial weights.

# %%
readings = {"mean_w": "(E H)₊, W", "each_moved": "E[H₊], W − W₀", "mean_moved": "(E H)₊, W − W₀"}
alt = "The measure of each method in three other readings. NSO's is the lowest in each."
study.figure("measure_readings", draw_rows(readings), models, alt=alt)

# %% [markdown]
# Averaging first changes little. The choice of vector matters: with $W - W_0$, a model that has
# just memorised looks *better* than weight decay's grokked models. NSO is the lowest in all four
# readings.
#
# ## What the measure guarantees
#
# Nothing, as it is computed here. For weight decay that has just memorised, it is 2.9, and the gap
# is 4.0. The paper's own 0.53 is likewise below its gap of 1.28. That does not contradict the
# theorem, for four reasons.
#
# - The theorem takes the worst weights of a whole class, the worst $g$ and the true distribution.
#   We have one model, a random $g$ and a sample.
# - Its last term has unknown constants, and is left out.
# - It needs a smooth, bounded loss. Our cap has a corner, beyond which an example has no curvature.
# - It bounds the *group gap*, $L_\mathcal{G} - \hat L_\mathcal{G}$. On $a + b$, a random $g$ turns
#   an input into any other with its label, so training and held-out inputs become nearly the same.
#   That gap is then small for *any* model.
#
# For contrast, here is a bound that does hold. Round the weights to the coarsest grid that costs at
# most one point of training accuracy, compress them, and count the bits. Few models have so short a
# description, so with probability 95% the rounded model's error rate on a random input is at most
#
# $$\text{training error} + \sqrt{\frac{\text{bits} \cdot \ln 2 + \ln 20}{2n}}.$$

# %%
columns = {"each_w": "Measure", "group_gap": "Group gap", "gap": "Gap"}
columns |= {"compression": "Compression bound", "bits": "Bits"}
means = models.groupby("arm")[list(columns)].mean().loc[[MEMORISED, "NSO", "LIHR-RAND"]]
means = means.rename(columns=columns).rename_axis("Model")
formats = {"Group gap": "{:.4f}", "Compression bound": "{:.1f}", "Bits": "{:,.0f}"}
caption = (
    "Means over the seeds. The gaps are in loss, and the compression bound is on the error rate."
)
study.table("guarantees", means, caption, models, formats=formats)

# %% [markdown]
# The measure is above the group gap for all 36 models, but the memoriser shows how little that
# says: its group gap is 0.1. The compression bound is true and useless. It is above 8 for every
# model, and an error rate cannot pass 1. The weights take hundreds of thousands of bits, against
# 1,104 training examples. The paper's 1.38 comes from another method, which we do not run.
#
# ## Something to try
#
# Set `profile = "quick"` in the first cell, which trains and measures in minutes. Then change
# `overrides` and run the notebook again.
#
# - `{"fixed_budget": True}`: all methods now train equally long. How much of Figure 4 was the time
#   since grokking?
# - `{"single_examples": 64, "bound_steps": 128}`: the bars shrink. Which differences survive?
#
# [Notebook 8](08_sharpness_and_generalization.ipynb) asks whether such measures can *rank* models.
