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
# # 9. Beyond the paper: what groks fastest?
#
# The paper compares regularisers at one learning rate, one initialisation and one optimiser. Each of
# those moves grokking too, and several newer methods were made for the purpose.
#
# **The questions:** if everything is tuned alike and no held-out input leaks, what gets to 99% first?
# Does LIHR still add to it? And what would we recommend?
#
# **What the paper says** (Appendix C.2): a small initialisation helps on addition, and does not suffice on
# harder tasks. The other contestants are not in it. The best public figure that we know for its model is
# from *Clip to Grok* (NiftyliuS/cliptogrok on GitHub, 2026, self-reported): a median of 550
# steps on $a \times b$ at $p = 97$. That figure is for 95% accuracy, so we give 95% beside our 99%.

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
from lihr_utils.report import leaderboard_views as views
from lihr_utils.report.leaderboard import SMALL_INIT_STD, Leaderboard
from lihr_utils.study.grid import Arm
from lihr_utils.study.intervals import saving_cell
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
board = Leaderboard(study)
sizes, task = board.sizes, board.task

# %% [markdown]
# ## The contestants
#
# LIHR decides where the gradient $g$ is taken, and an optimiser decides what is done with it. So the two
# combine freely, as in `RunConfig(method="lihr_rand", optimizer="muon")`.
#
# | Contestant | Setting | What it does |
# | --- | --- | --- |
# | Tuned AdamW | `optimizer="adamw"` | Nothing new: only the rate and the decay are searched. |
# | Small init | `init_std=0.02` | AdamW, from embeddings 50 times smaller than PyTorch's default. |
# | Grokfast (Lee et al., 2024) | `optimizer="grokfast"` | Keeps a slow average $h \leftarrow 0.98h + 0.02g$, and hands AdamW $g + 2h$. |
# | OrthoGrad (Prieto et al., 2025) | `optimizer="ortho_grad"` | Takes from each tensor's $g$ the part along its weights, and hands AdamW the rest at the old length. |
# | Muon (Jordan et al., 2024) | `optimizer="muon"` | Evens out the singular values of each hidden matrix's update. AdamW trains the rest. |
# | Norm clipping (*Clip to Grok*) | `optimizer="norm_clip"` | Starts every row of weights at norm 2, steps with Lion, and caps hidden rows at 2. It has no decay. |
#
# Each enters twice: alone, and with LIHR-RAND on top, at the profile's $\alpha$ and with leak-free
# partners.

# %% [markdown]
# ## An equal search
#
# Every entry gets the same number of trials and of steps, under one seed. A tenth of the training set is
# cut off for validation, and the held-out inputs play no part: not even a partner can be one. The trial
# that first reaches 99% on validation is chosen; if none does, the one that came nearest.
#
# The candidates are spread evenly over ranges on a log scale. With LIHR they have the same rates and
# decays, and a $\sigma$ besides, so LIHR pays for its extra setting as you would.

# %% tags=["plan"]
for candidate in board.entries[1].candidates[:3]:
    print(f"{board.entries[1].label}: {candidate}")

search = board.search()
study.run("09_search", search)

# %%
study.figure("search", views.search_plot(board), search)
caption = (
    f"The search on {search.title(task)}: {sizes.search_trials} trials of at most "
    f"{sizes.search_steps:,} steps for each entry, scored on validation inputs."
)
study.table("search", views.search_table(board), caption, search)
study.say(*views.search_cautions(board))

# %% [markdown]
# ## The leaderboard
#
# Each entry now trains with its chosen settings on the whole training set, under every seed. The seeds
# keep the search's split, so that the search has seen none of their held-out inputs. Entries rank by
# their mean steps, and one with a seed that missed 99% ranks below all that have none. All take one pass
# through the model a step, so passes rank them as steps do. CPU seconds also count the
# optimiser and the drawing of partners. They depend on the machine, and on what else it was doing:
# trust a factor of two, and not a tenth.
#
# High rates make rough curves, so the first evaluation at 99% may be followed by a dip. "Held" counts the
# seeds that stayed there for the next ten evaluations.

# %% tags=["plan"]
race = board.race()
study.run("09_race", race)
study.figure("leaderboard", views.race_plot(board), race)
caption = (
    f"The leaderboard on {race.title(task)}: mean ± standard deviation over seeds, up to 99% "
    "held-out accuracy. Each cost has its own rank in brackets."
)
study.table("leaderboard", views.race_table(board), caption, race)

# %% [markdown]
# Does LIHR add to a tuned optimiser? Here is the share of the steps that it saves, seed against seed, with
# a 95% interval. A negative share is a loss.

# %%
study.say(
    *(
        f"{alone.label}: {saving_cell(board.runs(with_lihr), board.runs(alone))}."
        for alone, with_lihr in views.pairs(board)
    )
)

# %% [markdown]
# ## Where LIHR's gain comes from
#
# Back to the profile's own, untuned settings, those of [notebook 2](02_lihr_training.ipynb). We move one
# of them at a time, for weight decay and LIHR alike. Nothing is tuned again, $\sigma$ included, and
# beside small embeddings the same $\sigma$ is a far larger noise.

# %% tags=["plan"]
values = {
    "init_std": sizes.vary_init_std,
    "lr": sizes.vary_lr,
    "train_fraction": sizes.vary_train_fraction,
}
sweeps = {
    name: {v: [Arm(method, **{name: v}) for method in ("weight_decay", "lihr_rand")] for v in own}
    for name, own in values.items()
}
swept = study.grid([task], [arm for own in sweeps.values() for two in own.values() for arm in two])
study.run("09_sweeps", swept)

study.figure("lihr_gain", views.sweep_plot(swept, sweeps), swept)
caption = (
    f"Steps to 99% on {swept.title(task)}, and the share that LIHR saves with its 95% interval."
)
study.table("lihr_gain", views.sweep_table(swept, sweeps), caption, swept)

# %% [markdown]
# Is a small initialisation a trick for addition alone? Try it on the task of Figure 2, which is the
# quadratic under `small` and `paper`. These are the steps that it saves weight decay.

# %% tags=["plan"]
usual, small_init = Arm("weight_decay"), Arm("weight_decay", init_std=SMALL_INIT_STD)
both = study.grid(sorted({task, study.profile.curve_task or task}), [usual, small_init])
study.run("09_small_init", both)
study.say(
    *(
        f"{both.title(name)}: {saving_cell(both.runs(name, small_init), both.runs(name, usual))}."
        for name in both.tasks
    )
)

# %% [markdown]
# ## The recipe, confirmed
#
# Our recipe is the top of the leaderboard. It was picked by those very runs, so its figure there is
# flattered. To confirm it, we train it under new seeds with nothing retuned, alone and with LIHR. Under
# `small` and `paper` that is at $p = 97$ on the paper's model, and on a second task too.
#
# One row runs norm clipping at its authors' rate. It shows how far their 550 steps carry over to our
# code, which has another implementation of the model.

# %% tags=["plan"]
confirmation = board.confirmation()
study.run("09_confirmation", confirmation)
caption = (
    "Steps to 95% and 99% held-out accuracy. The public figure is 550, to 95% on a × b (mod 97)."
)
study.table("confirmation", views.confirmation_table(confirmation), caption, confirmation)

# %% [markdown]
# ## What we see

# %%
study.say(*views.recipe_findings(board))
if recipe := board.recipe():
    settings = recipe.contestant.settings | board.chosen(recipe)
    arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    print(f"lihr.RunConfig(method={recipe.arm().method!r}, {arguments})")

# %% [markdown]
# **What we recommend,** from the committed runs of `small`:
#
# - **To get there first, take Muon, and stop on validation.** It beats the public 550 steps, and also the
#   method behind that figure as our code runs it, which is the fairer comparison. But accuracy then dips, as it does
#   under every entry that got there: the search rewards the first touch of 99%, and so favours high rates.
# - **To stay there, take norm clipping at its authors' rate.** Its seeds all held, which those of no tuned entry did.
#   We ran it on $a \times b$ alone, and watched only briefly.
# - **Tune the optimiser before you add LIHR.** A higher rate alone saves more steps than LIHR does at the profile's
#   rate. After tuning, LIHR clearly speeds up only norm clipping. It slows Muon, though it makes its dips shallower.
#
# Mind the limits. The search had one seed and a small validation split, so it finds good settings and
# not the best; entries whose seeds overlap are tied. AdamW's rank shows it: one seed misses 99% at the chosen
# decay, while in the sweep over rates every seed gets there at 0.01 and the usual decay, on its own split.
# And the recipe is for a table that the model can learn exactly. Where data are scarce and the orbits large, as in
# [notebook 6](06_language_models.ipynb), partners bring new examples, which no optimiser can.
#
# ## Something to try
#
# Change `overrides` in the first cell, and run the notebook again.
#
# - `{"search_trials": 24}`: the earlier trials are kept. Does the ranking survive a finer search?
# - `{"tasks": ["sub"]}`: no mirrored pair helps here. Is the winner the same?
# - `{"train_fraction": 0.35, "search_steps": 3000}`: does LIHR gain as the data run short?
#
# [Notebook 11](11_claims.ipynb) returns to the paper, and judges its claims one by one.
