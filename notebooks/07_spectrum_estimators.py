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
# A Hessian is too large to write down, so everything in notebooks 3 and 4 comes from products $Hv$.
# Here we try the estimators where the answer is known.
#
# **The questions:** how close do they come, at what cost, and do their error bars tell the truth?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, Appendix A.4). Stochastic Lanczos
# quadrature (SLQ) matches the true spectrum of two random matrices. After 100 iterations, the trace
# is off by 2% with SLQ, 0.1% with Hutchinson's estimator and 0.2% with Hutch++. On Llama, a coreset
# of 10% of the batches gives the trace to 2%, ten times faster.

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
import math

import pandas as pd
import torch

import lihr_utils as lihr
from lihr_utils.report import curvature_plots
from lihr_utils.report.curvature_tables import number
from lihr_utils.report.toy_problems import wishart_matrices
from lihr_utils.runs.measures import spectra
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.study.gathering import why_empty
from lihr_utils.study.grid import Arm
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, first_task = study.profile.curvature, study.profile.tasks[0]
torch.set_num_threads(1)  # on matrices this small, more threads only wait for each other

# %% [markdown]
# ## Two matrices with known spectra
#
# The Wishart matrix $ZZ^\top / p$, for a square Gaussian $Z$, has its eigenvalues between 0 and about
# 4. The spiked one adds 5, 4 and 3 to the first three entries of its diagonal.
#
# SLQ runs Lanczos from a random vector. The small tridiagonal matrix that comes out has a few
# eigenvalues, the *nodes*, each with a weight, and together they stand in for the whole spectrum.

# %%
p = sizes.matrix_size
matrices = wishart_matrices(p)
spiked = matrices["Spiked Wishart"]

panels = {}
for name, matrix in matrices.items():
    truth = torch.linalg.eigvalsh(matrix)
    spectrum = lihr.slq(matrix, sizes.matrix_steps, sizes.matrix_probes)
    panels[name] = [
        ("true eigenvalues", (truth, torch.full_like(truth, 1 / p))),
        ("SLQ", (spectrum.nodes, spectrum.weights)),
    ]

top = lihr.top_eigenvalues(spiked, k=3)
exact = torch.linalg.eigvalsh(spiked).flip(0)
for value, residual, true_value in zip(top.values, top.residuals, exact, strict=False):
    print(f"eigenvalue {value:.6f} with residual {residual:.0e}; the true one is {true_value:.6f}")

# %% [markdown]
# ## Trained models, and their coresets
#
# For a model, each product is a pass over the data. The paper's shortcut clusters the batches by
# their loss, and keeps one from each cluster. In the library that is `lihr.coreset(H, fraction)`.
# We try it on the small transformer, and on a small Llama that reads the task as text.

# %% tags=["plan"]
grids = {
    "Transformer": study.grid([first_task], [Arm("weight_decay")]),
    "Llama": study.grid(
        study.profile.ood_tasks[:1], [Arm("weight_decay", **study.profile.small_llama)]
    ),
}
study.run("07", *grids.values())

settings = sizes.spectrum_settings
wanted = {
    f"{model} on {grid.title(task)}": [
        Measurement(spectra, run, **settings) for run in grid.runs(task, arm)
    ]
    for model, grid in grids.items()
    for task, arm in grid.cells()
}
measured = study.measure("07", [each for group in wanted.values() for each in group])
frames = {name: measured.of(group) for name, group in wanted.items()}

# %% [markdown]
# ## Figure 6
#
# A model's panel pools the seeds. Where its bars have gaps, Lanczos has put no node; there may
# still be eigenvalues.

# %%
coreset = f"{sizes.coreset_fraction:.0%} coreset"
for name, own in frames.items():
    panels[name] = [
        (label, (own[f"{part}_nodes"].sum(), torch.tensor(own[f"{part}_weights"].sum()) / len(own)))
        for part, label in (("all", "SLQ, all training inputs"), ("coreset", f"SLQ, {coreset}"))
        if not own.empty
    ]
origin = f"matrices of size {p}, from seed 0; models {measured.provenance()}"
study.figure("figure_6", curvature_plots.densities(panels), origin)

# %% [markdown]
# The coreset's error has two parts. Probe noise is in the standard error. The other part is a bias,
# since batches of equal loss need not bend alike, and no error bar shows it. To see the bias, we take
# both traces with `lihr.trace`, at equal numbers of products.

# %%
rows = [
    {
        "Model": name,
        "Seed": str(row.seed),
        "Trace, all inputs": f"{number(row.all_trace)} ± {number(row.all_trace_stderr)}",
        "Trace, coreset": f"{number(row.coreset_trace)} ± {number(row.coreset_trace_stderr)}",
        "Coreset's error": f"{abs(row.coreset_trace / row.all_trace - 1):.1%} ± "
        f"{math.hypot(row.all_trace_stderr, row.coreset_trace_stderr) / abs(row.all_trace):.1%}",
        "Batches kept": f"{row.coreset_batches} of {row.all_batches}",
        "SLQ's speed-up": f"{row.all_seconds / row.coreset_seconds:.1f}×",
    }
    for name, own in frames.items()
    for row in own.itertuples()
]
study.table(
    "coreset",
    pd.DataFrame(rows or [{"Coreset's error": why_empty(measured.frame)}]),
    f"A {coreset} of batches of {sizes.coreset_batch}, ± one standard error. The speed-up counts "
    "the time for choosing it, and is timed once, so it is rough. The paper has 2% and 10×, on Llama.",
    measured,
)

# %% [markdown]
# ## Error against cost
#
# "100 iterations" is no fair unit: one SLQ probe of 100 steps knows no more about the trace than
# Hutchinson's estimator does after *one* product, since the two agree exactly on the same probes. So
# we give each estimator the same number of products, and SLQ spends four on each probe.
#
# Hutch++ first finds the largest eigenvalues, and probes only the rest. That should pay where a few
# of them dominate, as they often do in a trained network. The paper's matrices are not like that, so
# we add one whose $k$-th eigenvalue is $1 / k^2$.

# %%
rotation = torch.linalg.eigh(matrices["Wishart"]).eigenvectors
decaying = rotation / torch.arange(1, p + 1) ** 2 @ rotation.T
estimators = {
    "Hutchinson": lihr.hutchinson,
    "Hutch++": lihr.hutchpp,
    "SLQ": lambda H, products, seed: lihr.slq(H, 4, products // 4, seed).trace,
}
trials = []
for name, matrix in (matrices | {"Eigenvalues 1/k²": decaying}).items():
    truth = float(matrix.trace())
    for products in sizes.matrix_products:
        for estimator, estimate in estimators.items():
            for seed in range(sizes.matrix_seeds):
                result = estimate(matrix, products, seed)
                covered = abs(result.value - truth) <= 2 * result.stderr
                trials.append((name, products, estimator, result.value / truth - 1, covered))
trials = pd.DataFrame(trials, columns=["matrix", "products", "estimator", "error", "covered"])

origin = f"matrices of size {p}; probe seeds 0 to {sizes.matrix_seeds - 1}"
study.figure("estimator_error", curvature_plots.error_against_cost(trials), origin)

# %% [markdown]
# ## What we see
#
# A standard error is itself estimated from the probes. With many, two of them cover the truth 95% of
# the time; with a handful they cover it less often. SLQ has a quarter of Hutchinson's probes here.

# %%
fewest, most = min(sizes.matrix_products), max(sizes.matrix_products)
rows = []
for (name, estimator), own in trials.groupby(["matrix", "estimator"], sort=False):
    row = {"Matrix": name, "Estimator": estimator}
    for products in (fewest, most):
        errors, covered = own.loc[own["products"] == products, ["error", "covered"]].T.to_numpy()
        row[f"Error at {products}"] = f"{(errors**2).mean() ** 0.5:.2%}"
        row[f"Covered at {products}"] = f"{covered.sum()} of {len(covered)}"
    rows.append(row)
study.table(
    "estimators",
    pd.DataFrame(rows),
    "The trace's root-mean-square error by number of products, and how often two standard errors "
    "cover the truth.",
    origin,
)

same_probes = lihr.slq(spiked, sizes.matrix_steps, probes=1).trace, lihr.hutchinson(spiked, 1)
study.say(
    f"The spiked matrix has the trace {spiked.trace():.2f}. From one probe, {sizes.matrix_steps} "
    f"steps of SLQ give {same_probes[0].value:.2f}, and one product gives {same_probes[1].value:.2f}."
)

# %% [markdown]
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"coreset_batch": 8}`: smaller batches give k-means more to choose from. Does the bias fall?
# - `{"matrix_size": 2000}`: why does the *relative* error on the Wishart matrix shrink with its size?
# - Point `lihr.Hessian` at a model of your own: [the curvature page](../docs/curvature.md) shows how.
