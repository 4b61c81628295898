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
# # 8. Does sharpness predict generalisation?
#
# LIHR rests on the idea that a flat minimum generalises better than a sharp one. The poster of *A
# Modern Look at the Relationship between Sharpness and Generalization* (Andriushchenko, Croce,
# Müller, Hein and Flammarion, 2023) doubts it. We repeat its controlled study on handwritten digits,
# with the paper's label-invariant trace among the measures.
#
# **The question.** Among models that all fit their training set, do the flatter ones make fewer
# errors on new images?
#
# **The answer.** No, not among our 56 convolutional networks and 50 vision transformers. The rank
# correlation of the poster's sharpness with the test error is 0.05 for the first and −0.13 for the
# second, where 1 would be a perfect ranking. The paper's invariant trace does no better, at 0.07 and
# 0.09. What that trace does follow is the learning rate, at −0.73 and −0.76. On $a + b$, among transformers that are still
# grokking, it ranks the errors better than the plain trace does (0.31 against 0.13), and worse than the poster's measure (0.53).
#
# **What the two say.** On arithmetic and other algorithmic tasks, the paper calls its measure "a much more accurate predictor of
# generalization than existing sharpness measures" (Zhang, Zhang, Liu and Ré, 2025, §1). The poster
# finds that sharpness does not correlate well with test error, that it falls as the learning rate
# rises, and that in some settings sharper minima generalise better.
# [Notebook 11](11_claims.ipynb) has the verdicts.
#
# **What is not run.** The poster's populations on ImageNet, from CLIP and on MNLI are not run here.
# Its controlled study is on CIFAR-10, and ours has far smaller images and models.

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
from itertools import product

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch
from matplotlib.ticker import PercentFormatter
from torch import nn

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes = study.profile.curvature
torch.set_num_threads(1)  # on matrices this small, more threads only wait for each other
print(study)

# %% [markdown]
# ## The measures
#
# - The **trace** of the Hessian of the training loss $L$ is the classic measure of sharpness.
# - The **invariant trace** is the paper's: the trace part of the way from an input to a partner with
#   the same label ([notebook 3](03_hessian_directions.ipynb)). An image's partner is a shifted copy.
# - **Adaptive sharpness** is the poster's. It moves each weight in proportion to its size, and
#   records how much the loss rises, on average or in the worst case within a radius $\rho$:
#
# $$S_\text{avg} = \mathbb{E}_{\delta \sim \mathcal{N}(0,\ \rho^2 \operatorname{diag} w^2)}\,
# L(w + \delta) - L(w), \qquad
# S_\text{max} = \max_{\lVert \delta / |w| \rVert \le \rho} L(w + \delta) - L(w).$$
#
# *Normalised* means that the model's scores for the answers, its logits, are first divided by their
# standard deviation. **The poster's measure** is the worst case in the L∞ norm, normalised. We take
# it at $\rho = 0.002$, so each weight may move by 0.2%. As a control, we add the **weight norm**, the
# size of the weights, which knows nothing of curvature.

# %%
POSTERS = {"worst_inf_normalised": "worst case L∞, normalised"}
MAIN = {"trace": "trace", "invariant_trace": "invariant trace"} | POSTERS
CONTROL = {"weight_norm": "weight norm"}

# %% [markdown]
# ## Two populations of image models
#
# scikit-learn's digits have 8 × 8 pixels (Alpaydin and Kaynak, 1998). We train on only 128 of them,
# so that models clearly differ in their errors on the other 1,669. There are two architectures: a
# convolutional network (CNN), and a vision transformer (ViT), which reads patches as tokens.


# %% tags=["plan"]
def cnn(task: lihr.Task) -> nn.Module:
    layers, channels = [], task.train_inputs.shape[1]
    for width, stride in [(16, 1), (32, 2), (32, 2)]:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(task.num_classes))


# %% tags=["plan"]
def vit(task: lihr.Task) -> nn.Module:
    _, channels, *sides = task.train_inputs.shape
    width, stride = 32, max(2, min(sides) // 8)

    class Patches(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Conv2d(channels, width, 2 * stride, stride)  # they overlap by half
            count = (sides[0] // stride - 1) * (sides[1] // stride - 1)
            self.positions = nn.Parameter(0.2 * torch.randn(count, width))

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.embed(images).flatten(2).mT + self.positions

    style = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(width, 2, 2 * width, **style) for _ in range(2)]
    mean_over_patches = [nn.AdaptiveAvgPool2d((1, None)), nn.Flatten()]
    head = [nn.LayerNorm(width), nn.Linear(width, task.num_classes)]
    return nn.Sequential(Patches(), *blocks, *mean_over_patches, *head)


# %% [markdown]
# Each is trained at seven learning rates, under two seeds and by four recipes: plain, on images
# that are *shifted* by up to a pixel, with *mixup*, which blends two images and their labels, or with
# both. The optimiser is Adam, without weight decay. Like the poster, we keep the models that fit: they
# get at least 99% of their training set right.
#
# `image_sharpness` puts each through [`lihr.sharpness_study`](../docs/curvature.md#ranking-your-checkpoints),
# which takes your own checkpoints too. It also scores the model on three versions of the test images:
# clean, shifted, and with Gaussian noise, which no recipe trains on.

# %% tags=["plan"]
task = lihr.experiments.image_task(study.profile)
arms = lihr.experiments.image_arms(study.profile, [cnn, vit])
trained = study.runs(task, arms, sizes.image_seeds)

ERRORS = {"error": "Test error", "shifted_error": "Shifted error", "noisy_error": "Noisy error"}
values = [*ERRORS, "trace", "invariant_trace", "average", "average_normalised"]
values += ["worst_inf", "worst_inf_normalised"]
settings = sizes.image_sharpness_settings
scored = study.measure(lihr.experiments.image_sharpness, trained, columns=values, **settings)

# %%
scored["architecture"] = scored["model"].map({"cnn": "CNN", "vit": "ViT"})
scored["group"] = scored["architecture"] + ", " + scored["arm"].str.lower()
scored["fits"] = scored["train_acc"] >= sizes.image_min_accuracy
fitted = scored[scored["fits"] | scored["train_acc"].isna()]  # a missing run stays, as "not run"

# %% tags=["hide-input"]
numbers = scored[["architecture", "arm", "lr", "seed", "train_acc", "fits", *values, *CONTROL]]
shown = scored.groupby("group", sort=False)["fits"].agg(Models="size", Fit="sum")
for column, title in ERRORS.items():
    ends = fitted.dropna(subset=column).groupby("group")[column].agg(["min", "max"])
    shown[title] = pd.Series({g: f"{low:.1%} to {high:.1%}" for g, low, high in ends.itertuples()})
caption = "The errors of the models that fit. The download has every measure of every model."
study.table("images_models", numbers, caption, scored, shown.rename_axis("Group"))

# %% [markdown]
# Of the 112 models, 106 fit. The other 6 are ViTs with both shifts and mixup, and are left out from
# here on. The test errors run from 4% to 12% among the CNNs, and from 9% to 15% among the ViTs.
# Models that never trained on shifted images get most of those wrong: one pixel is a long way in so
# small an image.
#
# ## Sharpness against the test error
#
# Sharpness can be compared only on one loss surface, so we never mix the two architectures. A
# panel's title is Kendall's rank correlation $\tau$. It is 1 if the sharper of any two models always
# has the larger error, $-1$ if it never has, and near 0 if sharpness says nothing. The 95% interval
# comes from resampling the models. Those of one recipe are more alike than that assumes, so it
# describes these four recipes, and not training at large.


# %% tags=["hide-input"]
def scatter(frames: dict[str, pd.DataFrame], measures: dict, y: str, **style: object) -> plt.Figure:
    """A panel for each frame and measure. The frame's name labels its y axis."""
    shape, size = (len(frames), len(measures)), (10, 0.4 + 2.9 * len(frames))
    figure, _ = plt.subplots(*shape, figsize=size, sharey="row", layout="constrained")
    panels = product(frames.items(), measures.items())
    for ax, ((label, frame), (x, title)) in zip(figure.axes, panels, strict=True):
        if len(found := frame.dropna(subset=[x, y])):
            sns.scatterplot(found, x=x, y=y, legend=ax is figure.axes[-1], ax=ax, **style)
            ax.set_title(f"τ = {lihr.kendall(found[x], found[y])}")
            if 0 < 30 * found[x].min() < found[x].max():
                ax.set_xscale("log")
                ax.xaxis.set_major_formatter("{x:,g}")
                ax.minorticks_off()
        ax.set(xlabel=title, ylabel=label)
        ax.tick_params(labelsize=8)
    if ax.get_legend():
        sns.move_legend(ax, "center left", bbox_to_anchor=(1, 0.5), title=None)
    return figure


def show(name: str, taus: pd.DataFrame, measures: dict, target: str, origin: object) -> None:
    """A table of τ, with a row for each group."""
    shown = taus.pivot(index="group", columns="measure", values="text")[list(measures.values())]
    shown.insert(0, "Models", taus.groupby("group")["models"].max())
    shown = shown.loc[taus["group"].unique()].rename_axis(index="Group", columns=None)
    caption = f"Kendall's τ with {target}, and its 95% interval. The download has every measure."
    study.table(name, taus.drop(columns="text"), caption, origin, shown)


# %%
rows = {f"{name}: test error": own for name, own in fitted.groupby("architecture")}
figure = scatter(rows, MAIN, "error", hue="arm", style="arm")
for ax in figure.axes:
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
alt = "Test error against three measures of sharpness, with a dot for each CNN and each ViT."
study.figure("images_scatter", figure, scored, alt=alt)

# %% [markdown]
# Each dot is a model, and its colour is its recipe. If flat models generalised better, the dots
# would rise to the right. They do not. The CNNs lie in four bands: the recipe decides their error,
# and within a band the trace changes tenfold or more while the error hardly moves. The poster too finds tenfold
# differences in sharpness at like errors. By the trace, the
# plain models are the flattest and those with shifts and mixup the sharpest, yet the latter are the
# best CNNs. Mixup keeps a model from becoming certain of its answers, and a certain model's loss is
# flat.
#
# ## Every measure, against three errors and the learning rate

# %%
targets = ERRORS | {"lr": "Learning rate"}
overall = lihr.SharpnessStudy(fitted, targets, by="architecture", overall=False)
alt = "Rank correlations of seven measures with three errors and the learning rate."
study.figure("images_tau", overall.plot(), scored, alt=alt)

# %% [markdown]
# Each dot is a τ, and its line the interval. A line that crosses zero shows no link.
#
# - **Test error.** No measure has a τ above 0.1. The three that are neither normalised nor invariant
#   lean the wrong way, at about −0.2.
# - **Shifted error.** The invariant trace is made of these very shifts, yet its τ is
#   only 0.14 and 0.18.
# - **Noisy error.** The sign depends on the architecture. A larger trace goes with more errors among
#   the CNNs (0.38), and with fewer among the ViTs (−0.20).
# - **Learning rate.** The invariant trace falls steeply as the rate rises. But the weights grow with
#   the rate, as the control shows, and a trace depends on their scale, as we show further down. The
#   poster's measure does not, and its link is weak: −0.03 and −0.20.
#
# ## Within one recipe
#
# A measure may only be telling the recipes apart. So we hold the recipe fixed, and see what is
# left. The models in such a group differ in their learning rate and their seed alone.

# %%
within = lihr.SharpnessStudy(fitted, targets, by="group", overall=False)
taus = dict(list(pd.concat([overall.correlations, within.correlations]).groupby("against")))
show("images_and_error", taus["error"], MAIN, "the test error", scored)

# %% [markdown]
# No interval within a recipe clears zero. With at most 14 models in a group, and errors that differ
# little, these rows could show only a strong link.

# %%
show("images_and_rate", taus["lr"], MAIN, "the learning rate", scored)

# %% [markdown]
# Both traces fall with the rate in every group. The poster finds the same of its own measure, most
# clearly within such groups. For us that measure clearly falls in 3 of the 8, and among the CNNs
# with mixup it rises (0.66).
#
# That rise comes from normalising: without it, the same worst case falls (−0.96). Training minimised
# the plain loss, so a model is not at a minimum of the normalised one. At so small a radius, the *slope*
# of that loss makes up over four fifths of the measure in this group, and curvature only the rest. A higher
# rate leaves the scores of the wrong answers more scattered, and the normalised loss higher and steeper.

# %%
show("images_and_noise", taus["noisy_error"], MAIN, "the error on noisy images", scored)
show("images_and_shift", taus["shifted_error"], MAIN, "the error on shifted images", scored)

# %% [markdown]
# Here sharpness does say something. In all four groups without mixup, the poster's measure rises
# with the error on noisy images, with a τ from 0.48 to 0.74. Among the ViTs that link is lost when
# the recipes are pooled. The measure also rises with the error on shifted images, clearly so in 3 of
# the 4 groups that trained on shifts.
#
# Do sharper models ever do better, as the poster finds in some settings? By its own measure, never
# clearly. By the trace they do over all ViTs, on clean images and on noisy ones.
#
# ## Transformers in the middle of grokking
#
# The paper's own ground is arithmetic. So we also rank small transformers on $a + b$, which differ
# in learning rate, weight decay, seed and method: weight decay alone, SAM (sharpness-aware
# minimisation) or LIHR-RAND. Left to finish, they would all be nearly perfect. So we stop them at one
# step, and keep those whose training loss is low. Unlike the poster's, they have not finished learning.
#
# These get twelve measures. New are the Hessian's largest eigenvalue λmax, the worst case in the L2
# norm, and the *mixed loss*, the loss part of the way to a partner. A † marks partners from the whole
# orbit, which holds held-out inputs, and so gives a head start.

# %% tags=["plan"]
arms = [lihr.Arm(method, **changes) for method, changes in sizes.population]
runs = study.runs(study.profile.tasks[0], arms, sizes.population_seeds)
runs["arm"] = runs["method"].map(lambda method: lihr.Arm(method).label)
measured = study.measure("sharpness", runs, **sizes.sharpness_settings)
grokking = measured[~(measured["train_loss"] > sizes.population_max_loss)]

# %% tags=["hide-input"]
TWELVE = {
    "trace": "trace",
    "top": "λmax",
    "trace_train": "invariant trace",
    "trace_orbit": "invariant trace †",
    "loss_train": "mixed loss",
    "loss_orbit": "mixed loss †",
    "average": "average case",
    "average_normalised": "average case, normalised",
    "worst_2": "worst case L2",
    "worst_2_normalised": "worst case L2, normalised",
    "worst_inf": "worst case L∞",
} | POSTERS
ranked = lihr.SharpnessStudy(grokking, "error", columns=TWELVE | CONTROL, by="arm")
show("sharpness_and_error", ranked.correlations, MAIN | CONTROL, "the held-out error", measured)

# %% [markdown]
# Over all 68, the invariant trace does better than the plain trace, and worse than the poster's
# measure: their τ are 0.31, 0.13 and 0.53. It keeps its link with the error among LIHR-RAND's models,
# at 0.51, and loses it under weight decay (0.04) and SAM (−0.09).
#
# Under those two, the weight norm ranks the models better than any of the twelve, at 0.44 and 0.50.
# Weight decay shrinks the weights as a model groks, so their norm is a clock of its progress. A
# correlation in this population need not have anything to do with flatness.
#
# ## One function, three sharpnesses
#
# Why might the trace mislead? Take one of those transformers. Multiply each attention layer's values
# by 8 and divide its output weights by 8: it computes exactly what it did. Or multiply its logits by
# 2: it predicts exactly what it did. A measure that explains generalisation should notice neither.

# %% tags=["plan"]
rescalings = {
    "As trained": {},
    "Values × 8, output ÷ 8": {"value_scale": 8.0},
    "Logits × 2": {"logit_scale": 2.0},
}
variants = list(rescalings.values())
rescaled = study.measure("sharpness", runs.head(1), variants=variants, **sizes.sharpness_settings)

# %%
rows = {"error": "held-out error"} | TWELVE
table = rescaled[list(rows)].set_axis(rescalings).rename(columns=rows).T.rename_axis("Measure")
caption = "The first grokking transformer, under two rescalings that change no prediction."
study.table("reparametrisation", table, caption, rescaled)

# %% [markdown]
# The first rescaling makes the trace 12 times larger, and the paper's invariant trace too. The
# second all but erases the plain trace. Only the three normalised adaptive measures stay as they
# were under both, which is why the poster uses them.
#
# ## A model that we understand
#
# The poster ends with a *diagonal linear network*, which predicts $x^\top \beta$ with
# $\beta = u \odot v$, the product of two weight vectors entry by entry. Rescale its Hessian by a
# vector $c$, to $\tilde H = \operatorname{diag}(c)\, H \operatorname{diag}(c)$. At zero loss, and
# for uncorrelated features of unit variance, each choice of $c$ measures another norm of $\beta$:
#
# | $c$ | $\frac12 \operatorname{Tr} \tilde H$ | $\frac12 \lambda_{\max}(\tilde H)$ |
# | --- | --- | --- |
# | Balancing: $(\sqrt{\lvert u/v \rvert},\ \sqrt{\lvert v/u \rvert})$ | $\lVert \beta \rVert_1$ | $\lVert \beta \rVert_\infty$ |
# | Adaptive, as above: $(\lvert u \rvert,\ \lvert v \rvert)$ | $\lVert \beta \rVert_2^2$ | $\lVert \beta \rVert_\infty^2$ |
#
# If few features matter, a small $\lVert \beta \rVert_1$ is what generalises, and only one of the
# four measures it. We train such networks to fit fewer examples than there are features, from
# starts of different sizes and at different rates. One feature in ten matters.

# %%
networks = lihr.experiments.diagonal_networks(sizes, relevant_every=10).measures
measures = {
    "trace_balancing": "½ trace, balancing",
    "top_balancing": "½ λmax, balancing",
    "trace_usual": "½ trace, adaptive",
    "top_usual": "½ λmax, adaptive",
}
origin = (
    f"seed 0; the {len(networks)} of {sizes.diagonal_models} networks that fit "
    f"{sizes.diagonal_examples} examples of {sizes.diagonal_features} features"
)
figure = scatter({"test loss": networks}, measures, "test_loss", color="#0077BB")
alt = "The test loss of diagonal networks against four measures. Only the first rises with it."
study.figure("diagonal_networks", figure, origin, alt=alt)

if len(networks):  # so few examples are not quite uncorrelated
    off = (networks["trace_balancing"] / networks["l1"] - 1).abs().max()
    print(f"The first measure is within {off:.0%} of ‖β‖₁.")

# %% tags=["hide-input"]
ranked = lihr.SharpnessStudy(networks, "test_loss", columns=measures)
show("diagonal_networks", ranked.correlations, measures, "the test loss", origin)

# %% [markdown]
# The first measure ranks the networks almost perfectly. The other three rank them the wrong way
# round: by those, the sharper network tends to generalise better. Adaptive sharpness, the best
# guide among our grokking transformers, misleads here. That is the poster's point: which measure is right
# depends on the data.
#
# ## What this does and does not show
#
# - On these images, no measure of sharpness tells you which of two fitted models will have the lower
#   test error. That agrees with the poster, and holds for the paper's invariant trace too.
# - It is one split of one small data set, with one radius for each measure, and shifts are only a
#   rough symmetry of digits. The poster's larger populations are not run, and the paper makes its
#   claim on arithmetic.
# - Among models in the middle of grokking, sharpness says something about how far each has come. So
#   does the size of their weights.
# - Nothing here shows that flatness *causes* generalisation. The rescalings change the trace at
#   will, and no prediction with it.
#
# ## Something to try
#
# - Run the study on [your own images](../docs/curvature.md#your-own-images), such as CIFAR-10: set
#   `overrides = {"images": "cifar10.npz", "image_train": 1000, "image_steps": 10000}` in the first cell.
# - Set `overrides = {"rho_inf": 0.02}`. Does a radius ten times as large change the ranking?
# - Set `relevant_every=1` for the diagonal networks, so that every feature matters. Which measure
#   ranks the networks now?
