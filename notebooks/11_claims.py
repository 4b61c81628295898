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
# # 11. The claims ledger
#
# **The question:** does the paper hold?
#
# Here is a row for each quantitative claim of Zhang, Zhang, Liu and Ré (2025), and for each conclusion of
# the poster of Andriushchenko et al. (2023). This notebook reads what the others have stored, and a fixed
# rule gives each verdict. Only five rows, on random matrices and diagonal networks, are computed afresh.
#
# A claim that we do not reproduce is not thereby shown to be wrong. The paper has no code release that we
# could find and leaves much open, so [our choices](../docs/deviations.md) may differ from its authors'. And
# most rows are judged at a reduced size, where an effect can be larger, smaller or absent.

# %% tags=["parameters"]
profile = "small"  # smoke, quick, small, paper, or a YAML file
overrides = {}  # changes to the profile, such as {"lr": 1e-3, "seeds": [0, 1]}
train = "auto"  # True, False, or "auto": only if it takes under 20 minutes
device = "auto"
workers = None  # all CPUs
results = None  # results/ in the project
fresh_since = 0.0  # runs finished before this POSIX time are trained again
backend = "local"  # or stack, gpus, slurm: see docs/scaling.md

# %%
import torch

from lihr_utils.claims.ledger import Ledger, effects_plot
from lihr_utils.claims.rule import Effect
from lihr_utils.study.intervals import PERCENT, over_seeds
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
torch.set_num_threads(1)  # on matrices this small, more threads only wait for each other

# %% [markdown]
# ## The rule
#
# A claim is measured once for each seed, against a baseline with the same seed. That gives a mean and
# Student's 95% interval. Ratios of positive quantities, and the bound's measure, are averaged on a log scale, or
# their intervals would reach below zero. Traces, which can be negative, the estimators' errors (C9 to C12) and the
# added time (L12) keep a plain mean. A rank correlation has its interval from resampling the models. We
# compare with the paper's *tables* where they give the quantity, and otherwise with its text.
#
# | Verdict | A claimed effect | A claimed sign | A claimed level |
# | --- | --- | --- | --- |
# | reproduced | The interval is on the paper's side of no effect, and the mean is from ¾ to 1½ times its effect. | The whole interval has that sign. | The interval is inside the band that the row states. |
# | same direction | The interval is on the paper's side, but the mean is smaller or larger. | | |
# | not reproduced | The interval reaches no effect or lies beyond, and stays under half of the paper's effect. | None of it has. | The interval is outside the band. |
# | inconclusive | Anything else. | Anything else. | Anything else. |
# | not run | A run or measurement is missing at both sizes. | The same. | The same. |
#
# - **A reduced size never earns "reproduced"**, and gets "same direction" in its place. So does a claim
#   whose setting even our `paper` profile lacks, such as curvature on Llama-3.2-1B, or the poster's.
# - The verdict is that of `paper` where it was run, and otherwise that of the reduced profile.
# - Partners are leak-free, and grokking is 99% held-out accuracy. "Other readings" says where the whole
#   orbit, 95%, 100%, or the other size would change a verdict, as far as those runs are stored.
# - It says the same of a part of a row's tasks: arithmetic alone, graphs alone, or all but the quadratics. We chose these
#   parts, and 95%, after seeing the results, and a part is held to the claim for the whole. So they explain a verdict, and never give it.
# - For the curvature rows, we chose the log scale after seeing C5 to C8. So "Other readings" also says where a
#   plain mean would change their verdict.
# - A censored or diverged run gives a bound on its steps, and the row then reads "at least" or "at most".
#   The interval's near end counts such a run at its budget, and so may be too narrow.
# - A row is "undetermined", and so inconclusive, if the runs do not bound it at all. Both sides may have missed 99%,
#   a divisor may not be clearly above zero (C1), or the records of two timed runs may not name the same CPU (L12).
# - One seed gives no interval, and is always inconclusive.
# - Each interval stands alone. Among this many rows, expect one or two to mislead by chance.
#
# Three seeds make wide intervals. Suppose that a paper claims a saving of 50%, and try some made-up seeds:

# %%
for savings in ([0.45, 0.5, 0.55], [0.15, 0.2, 0.25], [0.1, 0.5, 0.6], [-0.05, 0.0, 0.05]):
    found = over_seeds(savings)
    print(f"{savings!s:20} {found.text(PERCENT):30} {Effect(0.5).judge(found)}")

# %% [markdown]
# ## At a glance

# %%
ledger = Ledger(study)
study.say(ledger.tally())
ledger.list_sources("11")
origin = ledger.provenance()
study.figure("claims", effects_plot(ledger), origin)

# %% [markdown]
# ## Steps to grok
#
# Some of the paper's percentages (T9, T11) fit its tables only with the other denominator: where A takes 42% *fewer*
# steps than B, B takes 72% *more*. So both are given. "Steps saved" is always the first kind.
# [Notebook 2](02_lihr_training.ipynb) has the runs. GrokTransfer's steps (T11, T12, T22) leave out those of its small MLP, whose
# settings we tuned on validation inputs. LIHR keeps the paper's α, and [its σ is our choice](../docs/deviations.md).
# `small` trains the quadratics at 50 times the paper's rate, which
# [may be unfair to LIHR](../docs/deviations.md#the-reduced-profiles). They decide T9, and leave most rows that include them undetermined.

# %%
caption = "In brackets: the 95% interval."
study.table("claims_training", ledger.table("training"), f"Steps to grok. {caption}", origin)

# %% [markdown]
# ## Language models
#
# From notebooks [5](05_ood_tests.ipynb) and [6](06_language_models.ipynb). The reduced models have about a
# ten-thousandth of the paper's weights, and are read at a budget of our choosing, at which some are still
# learning. Unlike the paper's, our baselines solve the four basic operations, which leaves little to gain in L1 and L6.
# These are the rows that a larger run is the most likely to change.

# %%
study.table("claims_language", ledger.table("language"), f"Language models. {caption}", origin)

# %% [markdown]
# ## Curvature, the bound and the estimators
#
# From notebooks [3](03_hessian_directions.ipynb), [4](04_bound_evaluation.ipynb) and
# [7](07_spectrum_estimators.ipynb). The paper does not say at which step it measures its gaps; since its weight
# decay has not yet generalised, we read both at LIHR's last step. It gives its errors of estimation with no spread and no size, so they hold here
# up to five times its figure. Read C2 and C3 beside notebook 3's control, which shows how much of each ratio is
# left once the model's confidence is taken out.

# %%
study.table("claims_curvature", ledger.table("curvature"), f"Curvature. {caption}", origin)

# %% [markdown]
# ## Sharpness and generalisation
#
# From [notebook 8](08_sharpness_and_generalization.ipynb). The poster's models were large and had
# converged, and ours are small and caught while they grok. A verdict says whether its conclusion carries
# over to them. We count a $\tau$ of up to 0.3 as no good correlation. S3 says little where the models only guess out of
# domain, so see the range of their errors in that notebook.

# %%
study.table("claims_sharpness", ledger.table("sharpness"), f"Sharpness. {caption}", origin)

# %% [markdown]
# ## Something to try
#
# - Fill a "not run": [Evidence](../docs/evidence.md) has the commands and their costs.
# - Run the other notebooks with `{"seeds": [0, 1, 2, 3, 4]}`, and then this one. Which rows stop being
#   inconclusive?
# - Disagree with the rule: it is one short file, `lihr_utils/claims/rule.py`.
