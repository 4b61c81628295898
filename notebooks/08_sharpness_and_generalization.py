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
# LIHR rests on the idea that flatter is better. *A Modern Look at the Relationship between Sharpness
# and Generalization* (Andriushchenko, Croce, Müller, Hein and Flammarion, 2023) tested that idea on
# populations of vision and language models.
#
# **What its poster says.** Sharpness does not correlate well with test error. It does correlate,
# negatively, with the learning rate, most of all within subgroups of like models. Even in a toy
# model, which measure is right depends on the data.
#
# **The question:** does the label-invariant trace do better than the measures that failed there?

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
from lihr_utils.report import curvature_plots, curvature_tables
from lihr_utils.report.curvature_tables import correlation_table, correlations
from lihr_utils.report.language_tables import ood_arms
from lihr_utils.report.toy_problems import diagonal_networks
from lihr_utils.runs.measures import ood_sharpness, sharpness
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.study.grid import METHOD_LABELS, Arm
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, first_task = study.profile.curvature, study.profile.tasks[0]
torch.set_num_threads(1)  # on matrices this small, more threads only wait for each other

# %% [markdown]
# ## The measures
#
# *Adaptive* sharpness moves each weight in proportion to its size, and records the rise of the loss
# on a batch of $m$ training inputs:
#
# $$S_\text{avg} = \mathbb{E}_{\delta \sim \mathcal{N}(0,\ \rho^2 \operatorname{diag} w^2)}\,
# L(w + \delta) - L(w), \qquad
# S_\text{max} = \max_{\lVert \delta / |w| \rVert \le \rho} L(w + \delta) - L(w).$$
#
# *Normalised* means that each row of logits is first divided by its standard deviation.
#
# A measure marked † draws partners from the whole orbit, so it **touches held-out inputs**, and knows
# their labels. It is partly a test score, and has a head start. The others see training inputs alone.

# %% tags=["plan"]
measures = {
    "trace": "trace",
    "trace_train": "invariant trace",
    "trace_orbit": "invariant trace †",
    "top": "λmax",
    "average": "average-case",
    "average_normalised": "average-case, normalised",
    "worst_inf": "worst-case L∞",
    "worst_inf_normalised": "worst-case L∞, normalised",
    "worst_2": "worst-case L2",
    "worst_2_normalised": "worst-case L2, normalised",
    "loss_train": "mixed loss",
    "loss_orbit": "mixed loss †",
}
settings = sizes.sharpness_settings
print(settings)

# %% [markdown]
# ## A population
#
# Sharpness can be compared only on one loss surface, so all models share an architecture and a split.
# Left to finish, they would all reach 100%. So we stop them at one budget, at which most have fitted
# the training set and are at different points on their way to the rest. Models whose training loss is
# still high are not near a minimum, and are left out.

# %% tags=["plan"]
arms = [Arm(method, **changes) for method, changes in sizes.population]
grid = study.grid([first_task], arms, sizes.population_seeds)
study.run("08", grid)

runs = [run for arm in arms for run in grid.runs(first_task, arm)]
measured = study.measure("08_population", [Measurement(sharpness, run, **settings) for run in runs])
models = measured.frame[measured.frame["train_loss"] <= sizes.population_max_loss]
population = (
    f"{len(models)} of {len(runs)} models on {grid.title(first_task)}, at step "
    f"{sizes.population_steps:,} and a training loss of at most {sizes.population_max_loss:g}"
)
origin = f"{measured.provenance()}; {population}"
study.figure(
    "sharpness_scatter",
    curvature_plots.scatter_grid(models, measures, "error", "held-out error"),
    origin,
)

# %% [markdown]
# ## Against error, and against the learning rate
#
# Kendall's $\tau$ is 1 if the sharper of any two models always has the larger error, and $-1$ if it
# never has. The 95% intervals come from resampling the models. Models that differ in their seed alone
# are more alike than that assumes, so the intervals are, if anything, too narrow.

# %%
overall = {
    "Held-out error": correlations(models, measures, "error"),
    "Learning rate": correlations(models, measures, "lr"),
}
study.figure("sharpness_tau", curvature_plots.correlations(overall), origin)
caption = "Kendall's τ with its 95% interval. † touches held-out inputs."
study.table("sharpness_tau", correlation_table(overall), caption, origin)

# %% [markdown]
# ## Within subgroups
#
# A measure may only be telling the methods apart, or the learning rates. Hold each fixed, and see what
# is left. Fewer than eight models give no interval, and fewer than four no $\tau$.

# %%
by_method = {METHOD_LABELS[m]: models[models["method"] == m] for m in sizes.population_methods}
by_lr = {f"lr {lr:g}": models[models["lr"] == lr] for lr in sizes.population_lrs}
for name, groups, against, words in (
    ("error", by_method | by_lr, "error", "held-out error"),
    ("lr", by_method, "lr", "the learning rate"),
):
    taus = {
        f"{g} (n = {len(own)})": correlations(own, measures, against) for g, own in groups.items()
    }
    table = correlation_table(taus)
    study.table(f"subgroups_{name}", table, f"Against {words}, within subgroups. {caption}", origin)

# %% [markdown]
# ## Out of domain
#
# The poster also sets sharpness against error under a shift of distribution. Our shift is that of
# [notebook 5](05_ood_tests.ipynb), operands of $p$ or more, and our models are its small Llamas: every
# method, group and seed on its first task. They are measured on training inputs, with leak-free partners.
#
# Two cautions. Each seed has its own split here. And the models trained with the lifted group have seen
# large operands, while the others have not, so a measure can score well just by telling the two kinds
# apart. The table therefore also looks within each kind.

# %% tags=["plan"]
text_task = study.profile.ood_tasks[0]
ood_grid = study.grid([text_task], ood_arms(study.profile, **study.profile.small_llama))
study.run("08_ood", ood_grid)

ood_settings = sizes.ood_sharpness_settings
kinds = {"Literal group or none": [], "Lifted group": []}
for arm in ood_grid.arms:
    kinds["Lifted group" if "group" in arm.changes else "Literal group or none"] += [
        Measurement(ood_sharpness, run, **ood_settings) for run in ood_grid.runs(text_task, arm)
    ]
ood = study.measure("08_ood", [each for own in kinds.values() for each in own])

ood_measures = {
    "trace": "trace",
    "trace_literal": "invariant trace, literal group",
    "trace_lifted": "invariant trace, lifted group",
    "average_normalised": "average-case, normalised",
    "worst_inf_normalised": "worst-case L∞, normalised",
}
figure = curvature_plots.scatter_grid(ood.frame, ood_measures, "error", "out-of-domain error")
study.figure("sharpness_ood", figure, ood)
groups = {"All": ood.frame} | {kind: ood.of(own) for kind, own in kinds.items()}
taus = {
    f"{g} (n = {len(own)})": correlations(own, ood_measures, "error") for g, own in groups.items()
}
caption = f"Kendall's τ with the out-of-domain error, on {ood_grid.title(text_task)} as text."
study.table("sharpness_ood", correlation_table(taus), caption, ood)
study.say(
    "Where every error is near that of a guess, τ ranks little but noise.",
    *(
        f"{kind}: the errors run from {own['error'].min():.1%} to {own['error'].max():.1%}."
        for kind in kinds
        if not (own := groups[kind]).empty
    ),
)

# %% [markdown]
# ## One function, three sharpnesses
#
# Multiply each attention layer's values by 8 and divide its output weights by 8: the model computes
# exactly what it did. Multiply the logits by 2: it predicts exactly what it did. A measure that
# explains generalisation should notice neither.

# %% tags=["plan"]
rescalings = {
    "As trained": {},
    "Values × 8, undone after": {"value_scale": 8.0},
    "Logits × 2": {"logit_scale": 2.0},
}
wanted = {
    name: Measurement(sharpness, runs[0], **settings, **change)
    for name, change in rescalings.items()
}
rescaled = study.measure("08_rescaled", list(wanted.values()))
versions = {name: rescaled.of([each]) for name, each in wanted.items()}
table = curvature_tables.by_model(versions, {"error": "held-out error"} | measures)
study.table(
    "reparametrisation",
    table.set_index("Model").T.reset_index(names="Measure"),
    "The population's first model under two rescalings that change no prediction.",
    rescaled,
)

# %% [markdown]
# ## A model that we understand
#
# A *diagonal linear network* predicts $x^\top \beta$ with $\beta = u \odot v$. On whitened data and at
# zero loss, its sharpness has a closed form, which depends on the vector $c$ that rescales the Hessian
# to $\tilde H = \operatorname{diag}(c)\, H \operatorname{diag}(c)$:
#
# | $c$ | $\frac12 \operatorname{Tr} \tilde H$ | $\frac12 \lambda_{\max}(\tilde H)$ |
# | --- | --- | --- |
# | $(\sqrt{\lvert u/v \rvert},\ \sqrt{\lvert v/u \rvert})$ | $\lVert \beta \rVert_1$ | $\lVert \beta \rVert_\infty$ |
# | $(\lvert u \rvert,\ \lvert v \rvert)$, the usual one | $\lVert \beta \rVert_2^2$ | $\lVert \beta \rVert_\infty^2$ |
#
# If the true $\beta$ is sparse, a small $\lVert \beta \rVert_1$ is what generalises, and only one of the
# four measures it. Let us train such networks, from starts of different sizes and at different learning
# rates, on fewer examples than features. One feature in ten matters.

# %%
toy = diagonal_networks(sizes, relevant_every=10)
networks = toy.measures


def half_mse(network: torch.nn.Module, batch: tuple) -> torch.Tensor:
    return (batch[0] @ (network["u"] * network["v"]) - batch[1]).square().mean() / 2


# The measures use the Hessian's closed form. Check it on one network, if any has fitted its data.
for u, v in zip(toy.u[:1], toy.v[:1], strict=True):
    network = torch.nn.ParameterDict({"u": u, "v": v})
    H = lihr.Hessian(network, half_mse, [(toy.X, toy.y)]) @ torch.eye(2 * len(u))
    assert torch.allclose(H, toy.hessian(u, v))

# %%
toy_measures = {
    "trace_balancing": "½ Tr, c = √|u/v|  (about ‖β‖₁)",
    "top_balancing": "½ λmax, c = √|u/v|",
    "trace_usual": "½ Tr, c = |w|  (about ‖β‖₂²)",
    "top_usual": "½ λmax, c = |w|",
}
study.figure(
    "diagonal_networks",
    curvature_plots.scatter_grid(networks, toy_measures, "test_loss", "test loss"),
    f"seed 0; the {len(networks)} of {sizes.diagonal_models} networks with a training loss under "
    f"1e-4, on {sizes.diagonal_examples} examples of {sizes.diagonal_features} features",
)

# %% [markdown]
# ## What we see
#
# Our data are not whitened, so the closed forms hold only roughly. Remember too what this population
# is: models caught in the middle of grokking, which the poster's were not.

# %%
findings = [f"The population is {population}."]
if len(models):
    low, high = models["error"].min(), models["error"].max()
    findings.append(f"Its held-out errors run from {low:.1%} to {high:.1%}.")
for against, taus in overall.items():
    if all(pd.isna(tau.low) for tau in taus.values()):
        findings.append(f"Against the {against.lower()}, these models give no intervals.")
        continue
    for verb, names in {
        "Rising": [name for name, tau in taus.items() if tau.low > 0],
        "Falling": [name for name, tau in taus.items() if tau.high < 0],
    }.items():
        listed = "; ".join(names) or "none"
        findings.append(f"{verb} with the {against.lower()}, by their whole interval: {listed}.")
if len(networks):
    off = (networks["trace_balancing"] / networks["l1"] - 1).abs().max()
    findings.append(f"In the diagonal networks, the first measure is within {off:.0%} of ‖β‖₁.")
study.say(*findings)

# %% [markdown]
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - Raise `population_steps`: do the signs hold at another budget?
# - `{"rho_inf": 0.02}`: worst-case sharpness depends on its radius. Does its $\tau$?
# - Set `relevant_every=1`, for a dense $\beta$. Which of the four measures ranks the networks now?
