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
# Müller, Hein and Flammarion, 2023) doubts it. We take its measures of sharpness and the paper's,
# and ask each to rank a population of small transformers.
#
# **The question.** Does the paper's label-invariant trace rank models by their held-out error
# better than the older measures do?
#
# **The answer.** Among our models it does better than the plain trace, and worse than the poster's
# adaptive sharpness: their rank correlations with the error are 0.31, 0.13 and 0.53. Within weight
# decay or SAM alone, it ranks no better than chance, while the mere size of the weights does rank
# them. These models were stopped in the middle of grokking, so this **does not test the poster's
# claim**, which is about models that have finished training.
#
# **What the two say.** The paper calls its measure "a much more accurate predictor of
# generalization than existing sharpness measures" (Zhang, Zhang, Liu and Ré, 2025, §1). The poster
# finds that sharpness does not correlate well with test error, that it falls as the learning rate
# rises, and that even in a toy model the right measure depends on the data.
# [Notebook 11](11_claims.ipynb) has the verdicts.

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
import pandas as pd
import seaborn as sns
import torch

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes = study.profile.curvature
torch.set_num_threads(1)  # on matrices this small, more threads only wait for each other
print(study)

# %% [markdown]
# ## Twelve measures and a control
#
# - The **trace** of the Hessian and its largest eigenvalue, **λmax**, are the classic ones.
# - The **invariant trace** and the **mixed loss** are the paper's: the trace and the loss part of
#   the way to a partner with the same label ([notebook 3](03_hessian_directions.ipynb)). A † marks
#   the version that draws partners from the whole orbit. It sees held-out inputs with their labels,
#   so it has a head start.
# - **Adaptive sharpness** is the poster's. It moves each weight in proportion to its size, and
#   records how much the training loss $L$ rises, on average or in the worst case within a radius
#   $\rho$:
#
# $$S_\text{avg} = \mathbb{E}_{\delta \sim \mathcal{N}(0,\ \rho^2 \operatorname{diag} w^2)}\,
# L(w + \delta) - L(w), \qquad
# S_\text{max} = \max_{\lVert \delta / |w| \rVert \le \rho} L(w + \delta) - L(w).$$
#
# The radius is in the L∞ or the L2 norm. *Normalised* means that the model's scores for the
# answers, its logits, are first divided by their standard deviation. The poster's main measure is
# the worst case in L∞, normalised. As a control, we add the **weight norm**, the size of the
# weights, which knows nothing of curvature.

# %%
MEASURES = {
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
    "worst_inf_normalised": "worst case L∞, normalised",
}
MAIN = {name: MEASURES[name] for name in ("trace", "trace_train", "worst_inf_normalised")}
CONTROL = {"weight_norm": "weight norm"}

# %% [markdown]
# ## A population
#
# Sharpness can be compared only on one loss surface, so all our models share an architecture and a
# split of $a + b$. They differ in learning rate, weight decay, seed and method: weight decay alone,
# SAM (sharpness-aware minimisation) or LIHR-RAND. Left to finish, they would all be nearly perfect,
# with nothing to rank. So we stop them at one step, and keep those whose training loss is low by
# then.

# %% tags=["plan"]
arms = [lihr.Arm(method, **changes) for method, changes in sizes.population]
runs = study.runs(study.profile.tasks[0], arms, sizes.population_seeds)
runs["arm"] = runs["method"].map(lambda method: lihr.Arm(method).label)
measured = study.measure("sharpness", runs, **sizes.sharpness_settings)
models = measured[measured["train_loss"] <= sizes.population_max_loss]
print(f"{len(models)} of {len(runs)} models have a low loss at step {sizes.population_steps:,}.")

# %% [markdown]
# A panel's title is Kendall's rank correlation $\tau$. It is 1 if the sharper of any two models
# always has the larger error, $-1$ if it never has, and near 0 if sharpness says nothing. The 95%
# interval comes from resampling the models. Those that differ only in their seed are more alike
# than that assumes, so it is, if anything, too narrow.


# %%
def scatter(frame: pd.DataFrame, measures: dict, y: str, label: str, **style: object) -> plt.Figure:
    figure, axes = plt.subplots(
        1, len(measures), figsize=(10, 3.5), sharey=True, layout="constrained"
    )
    for ax, (x, title) in zip(axes, measures.items(), strict=True):
        if len(found := frame.dropna(subset=[x, y])):
            sns.scatterplot(found, x=x, y=y, legend=ax is axes[-1], ax=ax, **style)
            ax.set_title(f"τ = {lihr.kendall(found[x], found[y])}")
            if 0 < 5 * found[x].min() < found[x].max():
                ax.set_xscale("log")
                ax.xaxis.set(major_locator=plt.LogLocator(subs=(1, 3)), major_formatter="{x:,g}")
                ax.minorticks_off()
        ax.set(xlabel=title, ylabel=label)
        ax.tick_params(labelsize=8)
    if axes[-1].get_legend():
        sns.move_legend(axes[-1], "center left", bbox_to_anchor=(1, 0.5), title=None)
    return figure


# %%
by_arm = {"hue": "arm", "style": "arm", "palette": study.palette}
figure = scatter(models, MAIN, "error", "held-out error", **by_arm)
figure.axes[0].yaxis.set_major_formatter("{x:.0%}")
alt = "Held-out error against three measures of sharpness, with a dot for each model."
study.figure("sharpness_scatter", figure, measured, alt=alt)

# %% tags=["hide-input"]
numbers = models[["arm", "seed", "lr", "weight_decay", "train_acc", "error", *MEASURES, *CONTROL]]
shown = numbers.groupby("arm", sort=False).agg(
    **{
        "Models": ("error", "count"),
        "Lowest training accuracy": ("train_acc", "min"),
        "Lowest held-out error": ("error", "min"),
        "Highest held-out error": ("error", "max"),
    }
)
formats = dict.fromkeys(shown.columns[1:], "{:.1%}")
caption = "The population. The download has every measure of every model."
study.table("sharpness_models", numbers, caption, measured, shown.rename_axis("Method"), formats)

# %% [markdown]
# Each dot is a model. All 68 get over 99% of their training set right, and their held-out errors
# run from 0% to 90%. The invariant trace mostly sorts them by method: LIHR-RAND, which trains to
# lower it, is on the left, and weight decay on the right.
#
# ## Against the error, and against the learning rate


# %%
def correlate(groups: dict[str, pd.DataFrame], measures: dict, against: str) -> pd.DataFrame:
    rows = []
    for group, own in groups.items():
        for column, measure in measures.items():
            tau, count = lihr.kendall(own[column], own[against]), own[column].count()
            row = {"against": against, "group": group, "models": count, "measure": measure}
            row |= {"tau": tau.tau, "low": tau.low, "high": tau.high}
            rows.append(row | {"text": str(tau) if count else "not run"})
    return pd.DataFrame(rows)


# %%
targets = {"error": "Held-out error", "lr": "Learning rate"}
taus = pd.concat(correlate({"All": models}, MEASURES | CONTROL, against) for against in targets)

figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
for ax, (against, own) in zip(axes, taus.groupby("against", sort=False), strict=True):
    ax.hlines(own["measure"], own["low"], own["high"], color="#0077BB")
    ax.plot(own["tau"], own["measure"], "o", color="#0077BB")
    ax.axvline(0, color="grey", lw=0.8)
    ax.set_xticks([-1, -0.5, 0, 0.5, 1])
    ax.set(title=targets[against], xlabel="Kendall's τ", xlim=(-1, 1), ylim=(len(own) - 0.5, -0.5))
alt = "Rank correlations of twelve measures with the held-out error and with the learning rate."
study.figure("sharpness_tau", figure, measured, alt=alt)

# %% [markdown]
# Each dot is a τ, and its line the interval. The two classic measures cannot be told from zero in
# either panel. The other ten measures of sharpness all rise with the error, and all fall with the
# learning rate, as the poster's do. The two panels are linked: a higher rate also takes a model
# further through grokking by the step at which we stop it.
#
# A measure may only be telling the methods apart, or the rates. So we hold each of them fixed, and
# see what is left.

# %%
methods = dict(list(models.groupby("arm", sort=False)))
rates = {f"Learning rate {lr:g}": own for lr, own in models.groupby("lr")}
groups = {"All": models} | methods
by_error = correlate(groups | rates, MEASURES | CONTROL, "error")
by_rate = correlate(groups, MEASURES | CONTROL, "lr")


# %% tags=["hide-input"]
def show(name: str, taus: pd.DataFrame, measures: dict, caption: str, origin: object) -> None:
    shown = taus.set_index(["group", "models", "measure"])["text"].unstack(sort=False)
    shown = shown[list(measures.values())].rename_axis(index=["Group", "Models"], columns=None)
    study.table(name, taus.drop(columns="text"), caption, origin, shown)


caption = "Kendall's τ with {}, and its 95% interval. The download has every measure."
show(
    "sharpness_and_error", by_error, MAIN | CONTROL, caption.format("the held-out error"), measured
)
show("sharpness_and_rate", by_rate, MAIN, caption.format("the learning rate"), measured)

# %% [markdown]
# The invariant trace keeps its link with the error among LIHR-RAND's models, at 0.51, and loses it
# under weight decay (0.04) and SAM (−0.09). Under those two, the plain trace even has the wrong
# sign. The poster's measure holds up better. But at the lowest rate, where every model still gets
# over half of the held-out inputs wrong, none of the twelve measures ranks them.
#
# Now look at the control. Under weight decay and under SAM, the weight norm ranks the models better
# than any of the twelve, at 0.44 and 0.50. Weight decay shrinks the weights as a model groks, so
# their norm is a clock of its progress. A correlation in this population need not have anything to
# do with flatness.
#
# The link with the learning rate grows stronger within a method. For the poster's measure, τ is
# between −0.67 and −0.83 in each. The poster, too, finds it strongest within groups of like models.
#
# ## One function, three sharpnesses
#
# Why might the trace do so badly? Multiply each attention layer's values by 8 and divide its output
# weights by 8: the model computes exactly what it did. Or multiply its logits by 2: it predicts
# exactly what it did. A measure that explains generalisation should notice neither.

# %% tags=["plan"]
rescalings = {
    "As trained": {},
    "Values × 8, output ÷ 8": {"value_scale": 8.0},
    "Logits × 2": {"logit_scale": 2.0},
}
variants = list(rescalings.values())
rescaled = study.measure("sharpness", runs.head(1), variants=variants, **sizes.sharpness_settings)

# %%
rows = {"error": "held-out error"} | MEASURES
table = rescaled[list(rows)].set_axis(rescalings).rename(columns=rows).T.rename_axis("Measure")
caption = "The population's first model, under two rescalings that change no prediction."
study.table("reparametrisation", table, caption, rescaled)

# %% [markdown]
# The first rescaling makes the trace 12 times larger, and the paper's invariant trace too. The
# second all but erases the plain trace. Only the three normalised adaptive measures stay as they
# were under both, which is why the poster uses them.
#
# ## Out of domain
#
# The poster also sets sharpness against the error on a shifted distribution. Our shift is that of
# [notebook 5](05_ood_tests.ipynb): operands larger than any in the training set. Our models are its
# small Llamas on $a + b$, each seed with its own split. Those trained with the *lifted* group have
# met large operands as partners, and the others never have.

# %% tags=["plan"]
arms = lihr.experiments.ood_arms(study.profile, **study.profile.small_llama)
llamas = study.runs(study.profile.ood_tasks[0], arms)
llamas["kind"] = (llamas["group"] == "lifted").map({True: "Lifted group", False: "Others"})
shifted = study.measure("ood_sharpness", llamas, **sizes.ood_sharpness_settings)

# %%
measures = {"trace": "trace", "trace_literal": "invariant trace"}
measures["worst_inf_normalised"] = MEASURES["worst_inf_normalised"]
figure = scatter(shifted, measures, "error", "out-of-domain error", hue="kind", style="kind")
figure.axes[0].yaxis.set_major_formatter("{x:.0%}")
alt = "The out-of-domain error of small Llamas against three measures of sharpness."
study.figure("sharpness_ood", figure, shifted, alt=alt)

# %% tags=["hide-input"]
more = {
    "trace_lifted": "invariant trace, lifted group",
    "average_normalised": "average case, normalised",
}
taus = correlate({"All": shifted} | dict(list(shifted.groupby("kind"))), measures | more, "error")
ranges = shifted.groupby("kind")["error"].agg(lowest_error="min", highest_error="max")
caption = "Kendall's τ with the out-of-domain error. Fewer than eight models give no interval."
show("sharpness_ood", taus.join(ranges, on="group"), measures, caption, shifted)

# %% [markdown]
# There is nothing to rank here. The models that never met a large operand all guess, and their
# errors lie within one point of each other, so their τ orders mere noise. Over all models, no
# measure's τ can be told from zero. This population cannot test the poster's
# remark that sharper minima may do better out of domain.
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
figure = scatter(networks, measures, "test_loss", "test loss", color="#0077BB")
alt = "The test loss of diagonal networks against four measures. Only the first rises with it."
study.figure("diagonal_networks", figure, origin, alt=alt)

if len(networks):  # so few examples are not quite uncorrelated
    off = (networks["trace_balancing"] / networks["l1"] - 1).abs().max()
    print(f"The first measure is within {off:.0%} of ‖β‖₁.")

# %% tags=["hide-input"]
taus = correlate({"All": networks}, measures, "test_loss")
show("diagonal_networks", taus, measures, "Kendall's τ with the test loss.", origin)

# %% [markdown]
# The first measure ranks the networks almost perfectly. The other three rank them the wrong way
# round: by those, the sharper network tends to generalise better. Adaptive sharpness, the best
# guide among our transformers, misleads here. That is the poster's point: which measure is right
# depends on the data.
#
# ## What this does and does not show
#
# - It shows that among models caught in the middle of grokking, adaptive sharpness says something
#   about how far each has come, and that the invariant trace says less.
# - It does not show that sharpness predicts generalisation in the poster's sense. The poster
#   compares models whose training is over. Ours differ mainly in their progress, which the weight
#   norm shows too. Two of our three learning rates are also above the paper's range.
# - It does not show that flatness *causes* generalisation. The rescalings change the trace at will,
#   and no prediction with it.
#
# ## Something to try
#
# - Set `relevant_every=1` for the diagonal networks, so that every feature matters. Which measure
#   ranks the networks now?
# - Put `"loss_train"`, the mixed loss, into `MAIN`. It needs no Hessian: does it rank better than
#   its trace?
# - Set `profile = "quick"` in the first cell, and `overrides = {"population_steps": 700}`. Do the
#   signs hold at another step?
