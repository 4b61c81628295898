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
# # 7. Can the estimators be trusted?
#
# The Hessian, the matrix of a loss's second derivatives, is too large to write down. All that
# notebooks 3, 4 and 8 say about it is estimated from products $Hv$ with vectors. Here we try the
# estimators where the truth is known.
#
# **The questions.** How close do they come, at what cost, and do their error bars tell the truth?
#
# **The answer.** On the paper's test matrix, 100 products give the trace to about 0.6%, and the
# error bars are then honest. Lanczos draws the whole spectrum well, but is a wasteful way to get
# the trace. On our models, about a tenth of the batches gives the trace to within 9%, about 7 times
# faster.
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, Appendix A.4 and Figure 6). Stochastic
# Lanczos quadrature (SLQ) matches the true spectrum of two random matrices. After 100 iterations,
# the trace is off by 2% with SLQ, 0.1% with Hutchinson's estimator and 0.2% with Hutch++. On a
# Llama language model, a tenth of the batches gives the trace to 2%, ten times faster.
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
import json
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes = study.profile.curvature
torch.set_num_threads(1)  # on matrices this small, more threads only wait for each other
print(study)

# %% [markdown]
# ## Three estimators
#
# The *spectrum* of a matrix is the list of its eigenvalues, and the *trace* is their sum. A *probe*
# is a vector $v$ of random signs.
#
# | Estimator | What it does | What it gives |
# | --- | --- | --- |
# | Hutchinson | Averages $v^\top H v$ over probes, at one product each | The trace |
# | Hutch++ | Spends some products on finding the largest eigenvalues, and probes only the rest | The trace |
# | SLQ | From each probe, builds a small matrix by the Lanczos algorithm, at one product a step. Its eigenvalues, the *nodes*, each get a weight | The spectrum, and from it the trace |
#
# The paper tests them on two matrices. The *Wishart* matrix $ZZ^\top / p$, for a Gaussian $Z$ of
# size $p \times p$, has its eigenvalues between 0 and about 4. The *spiked* one adds 5, 4 and 3 to
# the first three entries of its diagonal.

# %%
p = sizes.matrix_size
matrices = lihr.experiments.wishart_matrices(p)
spiked = matrices["Spiked Wishart"]

print(f"true trace                {spiked.trace():.2f}")
print(f"Hutchinson, 100 products  {lihr.hutchinson(spiked, 100)}")
print(f"Hutchinson, one product   {lihr.hutchinson(spiked, 1).value:.2f}")
print(f"SLQ, 100 steps, one probe {lihr.slq(spiked, 100, probes=1).trace.value:.2f}")
print("largest eigenvalues, true      ", torch.linalg.eigvalsh(spiked).flip(0)[:3].numpy().round(4))
print("largest eigenvalues, by Lanczos", lihr.top_eigenvalues(spiked, k=3).values.numpy().round(4))

# %% [markdown]
# The third and fourth lines agree, and not by luck. On the same probe, SLQ's trace *is*
# Hutchinson's. Its other 99 products tell how the trace is spread over the eigenvalues, and nothing
# about the sum.
#
# ## Trained models, and their coresets
#
# For a model, each product is a pass over the data. The paper's shortcut is a *coreset*: it sorts
# the batches into clusters by their loss, and keeps one batch from each. In the library that is
# `lihr.coreset(H, fraction)`. We try it on two models that were trained on $a + b$ under weight decay:
# the small Llama of [notebook 6](06_language_models.ipynb), and the small transformer.

# %% tags=["plan"]
llama = lihr.Arm("weight_decay", "Small Llama", **study.profile.small_llama)
runs = [
    study.runs(study.profile.ood_tasks[0], llama),
    study.runs(study.profile.tasks[0], lihr.Arm("weight_decay", "Small transformer")),
]
models = study.measure("spectra", pd.concat(runs), **sizes.spectrum_settings)

# %% [markdown]
# ## Figure 6: the spectra


# %%
def draw(ax: plt.Axes, reference: tuple, estimate: tuple, labels: list[str]) -> None:
    """Each spectrum is its nodes and their weights."""
    bins = np.histogram_bin_edges(np.concatenate([reference[0], estimate[0]]), 24)
    ax.hist(reference[0], bins, weights=reference[1], color="#CCCCCC", label=labels[0], log=True)
    ax.hist(estimate[0], bins, weights=estimate[1], histtype="step", lw=1.5, label=labels[1])
    ax.legend()


def pooled(seeds: pd.DataFrame, inputs: str) -> tuple:
    nodes, weights = seeds[f"{inputs}_nodes"].tolist(), seeds[f"{inputs}_weights"].tolist()
    return np.concatenate(nodes), np.concatenate(weights) / len(seeds)


# %%
figure, axes = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
for ax, (name, matrix) in zip(axes[0], matrices.items(), strict=True):
    truth = torch.linalg.eigvalsh(matrix), np.full(p, 1 / p)
    found = lihr.slq(matrix, sizes.matrix_steps, sizes.matrix_probes)
    draw(ax, truth, (found.nodes, found.weights), ["true eigenvalues", "SLQ"])
    ax.set(title=name, xlabel="eigenvalue", ylabel="share of the eigenvalues")

for ax, (name, own) in zip(axes[1], models.groupby("arm", sort=False), strict=True):
    if len(own := own.dropna(subset="all_trace")):
        draw(ax, pooled(own, "all"), pooled(own, "coreset"), ["SLQ, all inputs", "SLQ, coreset"])
    ax.set(title=name, xlabel="eigenvalue", ylabel="share of the eigenvalues")

alt = "Estimated spectra over their references, for two random matrices and two trained models."
study.figure("figure_6", figure, models, alt=alt)

# %% [markdown]
# The line should follow the grey bars. In the upper row it does, down to the three spikes, each a
# single eigenvalue among 500.
#
# The lower row pools the seeds, and has no truth to compare with: the bars are SLQ on all training
# inputs. A trained model's spectrum is quite unlike the test matrices'. Mind the logarithmic axis:
# over 99.8% of the eigenvalues fall in the one bar at zero, and a few are far larger. The coreset
# finds the same shape. Where a bar is missing, Lanczos has put no node, though there may be
# eigenvalues.
#
# ## How good is a coreset's trace?
#
# Batches of equal loss need not bend alike, so a coreset has a bias, which its error bar does not
# show. To see it, we take both traces with `lihr.trace`, and enough probes to make their noise
# small.

# %%
noise = np.hypot(models["all_trace_stderr"], models["coreset_trace_stderr"])
about = ["arm", "seed", "all_trace", "coreset_trace", "all_batches", "coreset_batches"]
coresets = models[about].assign(
    error=(models["coreset_trace"] / models["all_trace"] - 1).abs(),
    stderr=noise / models["all_trace"].abs(),
    paper_error=0.02,
    speed_up=models["all_seconds"] / models["coreset_seconds"],
    paper_speed_up=10,
)

# %% tags=["hide-input"]
titles = {"arm": "Model", "seed": "Seed", "error": "Error", "paper_error": "Paper's error"}
titles |= {"stderr": "Probe noise", "speed_up": "Speed-up", "paper_speed_up": "Paper's speed-up"}
formats = {"Error": "{:.1%}", "Paper's error": "{:.0%}", "Probe noise": "± {:.1%}"}
formats |= {"Speed-up": "{:.1f}×", "Paper's speed-up": "{:.0f}×"}
caption = "A coreset against all training inputs. Probe noise is one standard error."
if hardware := " and ".join(models.dropna(subset="all_trace")["hardware"].unique()):
    caption += (
        f" The speed-up is SLQ's, with the time to choose the coreset, timed once on {hardware}."
    )
shown = coresets[list(titles)].rename(columns=titles)
study.table("coreset", coresets, caption, models, shown, formats)

# %% [markdown]
# The errors are at most 8.3%. They are of the paper's size for the transformer, with 4 of 35 batches,
# and larger for the Llama, with only 2 of 15 batches. Those shares also limit the speed-up.
#
# ## Error against cost
#
# The paper gives each estimator "100 iterations", which leaves SLQ with a single probe. Here each
# gets the same number of products, and SLQ spends four on each probe. Hutch++ should pay where a
# few eigenvalues make up most of the trace. The paper's matrices are not like that, so we add one
# whose $k$-th eigenvalue is $1 / k^2$.

# %%
rotation = torch.linalg.eigh(matrices["Wishart"]).eigenvectors
decaying = rotation / torch.arange(1, p + 1) ** 2 @ rotation.T
estimators = {
    "Hutchinson": lihr.hutchinson,
    "Hutch++": lihr.hutchpp,
    "SLQ": lambda H, products, seed: lihr.slq(H, 4, products // 4, seed).trace,
}
rows = []
for name, matrix in (matrices | {"Eigenvalues 1/k²": decaying}).items():
    truth = float(matrix.trace())
    for estimator, products, seed in product(
        estimators, sizes.matrix_products, range(sizes.matrix_seeds)
    ):
        found = estimators[estimator](matrix, products, seed)
        covered = abs(found.value - truth) <= 2 * found.stderr
        rows.append((name, estimator, products, abs(found.value / truth - 1), covered))
trials = pd.DataFrame(rows, columns=["matrix", "estimator", "products", "error", "covered"])


def root_mean_square(errors: pd.Series) -> float:
    return np.sqrt(np.mean(np.square(errors)))


errors = trials.groupby(["matrix", "estimator", "products"], sort=False, as_index=False).agg(
    error=("error", root_mean_square), covered=("covered", "mean")
)


# %%
colours = dict(zip(estimators, ["#0077BB", "#EE7733", "#009988"], strict=True))
figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), sharey=True, layout="constrained")
for ax, (name, own) in zip(axes, trials.groupby("matrix", sort=False), strict=True):
    cost = {"x": "products", "y": "error", "hue": "estimator", "palette": colours, "ax": ax}
    sns.lineplot(errors[errors["matrix"] == name], marker="o", legend=ax is axes[0], **cost)
    sns.scatterplot(own, s=10, alpha=0.25, linewidth=0, legend=False, **cost)
    ax.set(title=name, xscale="log", yscale="log", ylabel="relative error of the trace")
    ax.set_xticks(sizes.matrix_products, sizes.matrix_products)
    ax.minorticks_off()
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
origin = f"matrices of size {p}; probe seeds 0 to {sizes.matrix_seeds - 1}"
alt = "The error of three trace estimators against the number of products, on three matrices."
study.figure("estimator_error", figure, origin, alt=alt)

# %% tags=["hide-input"]
ends = min(sizes.matrix_products), max(sizes.matrix_products)
shown = errors.set_index(["matrix", "estimator"]).rename_axis(["Matrix", "Estimator"])
shown = pd.DataFrame(
    {
        f"{column.capitalize()} at {products}": shown.loc[shown["products"] == products, column]
        for column in ("error", "covered")
        for products in ends
    }
)
formats = {title: "{:.2%}" if title.startswith("Error") else "{:.0%}" for title in shown}
caption = (
    "The trace's root-mean-square error by the number of products. “Covered” is the share of trials "
    "in which the truth lies within two standard errors."
)
study.table("estimators", errors, caption, origin, shown, formats)

# %% [markdown]
# A line is the root-mean-square error, and each faint dot is one trial. On the paper's matrices,
# plain Hutchinson is the best of the three. Where a few eigenvalues dominate, Hutch++ wins by far:
# 0.05% against 7.5% at 100 products.
#
# An honest error bar covers the truth in 95% of the trials. At 100 products ours do so in 97%, over
# all rows. At 12 products they do so in only 85%, since the standard error is itself estimated from
# a handful of probes. A single row has just 20 trials, so its share is rough.
#
# ## Beside the paper's errors
#
# Last, the paper's own comparison on the spiked matrix, with SLQ as one probe of 100 steps.

# %%
iterations = estimators | {"SLQ": lambda H, steps, seed: lihr.slq(H, steps, 1, seed).trace}
rows = []
for name, paper in {"Hutchinson": 0.001, "Hutch++": 0.002, "SLQ": 0.02}.items():
    found = [iterations[name](spiked, 100, seed).value for seed in range(sizes.matrix_seeds)]
    error = np.abs(np.array(found) / float(spiked.trace()) - 1)
    rows.append((name, root_mean_square(error), paper, (error <= paper).mean()))
beside = pd.DataFrame(rows, columns=["Estimator", "Our error", "Paper", "Trials at least as good"])
formats = {"Our error": "{:.1%}", "Paper": "{:.1%}", "Trials at least as good": "{:.0%}"}
caption = "The error of the spiked matrix's trace after 100 iterations; ours is a root mean square."
study.table("estimators_100", beside, caption, origin, formats=formats)

# %% [markdown]
# The order is the paper's, and our errors are larger. That is to be expected. With $m$ probes, the
# relative error on such a matrix is about $\sqrt{2 / (mp)}$, which for our $p = 500$ is 0.6% with
# 100 probes and 6% with one. The paper does not give its $p$, or say that it averages over trials.
# A larger matrix, or a lucky draw, gives its figures.
#
# ## A real model: DistilBERT
#
# The same calls work on a pretrained model. This one has 67 million weights, and was fine-tuned to
# tell good film reviews from bad ones. Its Hessian would fill 18 petabytes. We take the loss on
# eight short reviews, written for this notebook to be hard, and ask for the spectrum and for each
# layer's share of the trace.

# %%
REVIEWS = {
    "Slow, but it stays with you.": 1,
    "Not as bad as I had feared.": 1,
    "I never once looked at my watch.": 1,
    "Silly, and I would go again.": 1,
    "The popcorn was the best part.": 0,
    "A fine cast with nothing to do.": 0,
    "Pretty pictures, and little else.": 0,
    "The trailer was funnier.": 0,
}
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def measure_distilbert(steps: int = 48, probes: int = 2, trace_probes: int = 64) -> dict:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    batch = AutoTokenizer.from_pretrained(MODEL)([*REVIEWS], padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor([*REVIEWS.values()])
    H = lihr.Hessian(model, lambda model, batch: model(**batch).loss, [batch])

    spectrum, layers = lihr.slq(H, steps, probes), lihr.layer_traces(H, trace_probes)

    origin = f"{MODEL}, {len(REVIEWS)} reviews; {probes} probes of {steps} steps, and "
    return {
        "origin": f"{origin}{trace_probes} probes for the traces; seed 0",
        "size": H.shape[0],
        "spectrum": [x.tolist() for x in (spectrum.nodes, spectrum.weights, spectrum.residuals)],
        "layers": layers.to_dict("list"),
    }


# %% [markdown]
# Measuring downloads 270 MB and takes a few minutes, so the `small` profile comes with the result.

# %%
measure_again = False

own = study.folders.tables / "distilbert.json"
if measure_again:
    own.parent.mkdir(parents=True, exist_ok=True)
    own.write_text(json.dumps(measure_distilbert()) + "\n")
places = [own, *([study.folders.tracked / "tables" / own.name] if study.folders.tracked else [])]
stored = next((json.loads(path.read_text()) for path in places if path.exists()), None)
if stored is None:
    print("DistilBERT was not measured under this profile. Set measure_again = True.")

# %%
if stored:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    lihr.Spectrum(*map(torch.tensor, stored["spectrum"]), trace=None).plot(left)
    left.set(title="DistilBERT's spectrum")

    layers = pd.DataFrame(stored["layers"])
    right.errorbar(layers.index, layers["value"], 2 * layers["stderr"], fmt="o", ms=3, lw=1)
    right.axhline(0, color="grey", lw=0.8)
    starts = layers.index[layers["name"].str.endswith("q_lin")]
    right.set_xticks([0, *starts], ["", *range(len(starts))])
    right.set(title="Its trace by layer", xlabel="layers in order, by block", ylabel="trace")
    alt = "DistilBERT's spectral density on a log axis, and its layers' traces with error bars."
    study.figure("distilbert", figure, stored["origin"], alt=alt)

    largest = layers.loc[layers["value"].abs().nlargest(5).index]
    largest.columns = ["Layer", "Trace", "Standard error"]
    caption = f"The five of DistilBERT's {len(layers)} layers whose trace is largest in size."
    study.table("distilbert_layers", layers, caption, stored["origin"], largest)

# %% [markdown]
# On the left, over 99.99% of the eigenvalues lie within 10 of zero, and a few stand far out, from
# −1,992 to 976. Each outer bump stands for about one eigenvalue, which only a log axis can show.
# Its height is rough, since it rests on two probes.
#
# On the right, a bar is two standard errors. The layers' traces sum to about −7,700, a rough figure,
# since their errors add up. The word and position embeddings, the first two points, give the most.
# At a minimum no eigenvalue is
# negative. But the model never trained on these reviews, so it is at no minimum of their loss,
# which here bends down more than up. A trace measures sharpness only on data that the model fits.
#
# ## Something to try
#
# - Set `overrides = {"matrix_size": 2000}` in the first cell. Do the errors halve, as that formula
#   says?
# - Give `decaying` the eigenvalues $1 / k$. Does Hutch++ still win?
# - Point `lihr.Hessian` at a model of your own: [the curvature page](../docs/curvature.md) shows
#   how.
