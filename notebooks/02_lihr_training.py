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
# # 2. LIHR: label-invariant Hessian regularisation
#
# $3 + 5$ and $4 + 4$ have the same answer, and we know so without doing either sum. LIHR uses such
# knowledge. It mixes each input with a label-preserving transform of itself, and takes the
# gradient at noisy weights.
#
# **The questions:** does that shorten grokking? And if so, is it the invariance that helps, or
# would any mixing, or the noise alone, do as well?
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §3). On $a + b$ at $p = 97$, weight decay
# takes 15,000 steps, LIHR-RAND 6,700 and LIHR-MAX 5,300. LIHR takes 57% fewer steps than mixup, an
# $\alpha$ between 0 and 1 does best, and both the noise and the augmentation are essential.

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
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.report import plots, tables
from lihr_utils.report.summaries import compare
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.runs.subject import Subject
from lihr_utils.runs.trainer import Trainer
from lihr_utils.study import schematic as diagrams
from lihr_utils.study.grid import Arm
from lihr_utils.study.intervals import signed
from lihr_utils.study.paper import tabled_tasks
from lihr_utils.study.study import Study
from lihr_utils.tasks.modular import OPERATIONS, is_prime

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
first_task = study.profile.tasks[0]
config = study.profile.config(first_task, "lihr_rand", study.profile.seeds[0])
p, alpha, sigma = (config.settings[name] for name in ("p", "alpha", "sigma"))
print(config.settings)

# %% [markdown]
# ## The groups and their orbits
#
# Each task has a group $\mathcal{G}$ of transformations that keep the label. The *orbit* of an
# input $x$ is everything that the group can turn it into, $\{gx : g \in \mathcal{G}\}$.
#
# | Task | $g(a, b)$, modulo $p$ | Elements |
# | --- | --- | --- |
# | $a + b$ | $(a + k,\ b - k)$ | $p$ |
# | $a - b$ | $(a + k,\ b + k)$ | $p$ |
# | $a \times b$ | $(ka,\ b/k)$ for $k \ne 0$ | $p - 1$ |
# | $a / b$ | $(ka,\ kb)$ for $k \ne 0$ | $p - 1$ |
# | $a^2 + ab + b^2$ | any two of $a$, $b$ and $-a-b$, in either order, or their negatives | 12 |
# | $a^2 + ab + b^2 + a$ | all that $(b - 1,\ a + 1)$ and $(a,\ -a-b)$ generate | 6 |
#
# For the first four, an orbit is almost always a whole label class: to know the group is to know
# the task. The quadratics' groups keep their size as $p$ grows, so they tell less and less.

# %%
study.figure("orbits", diagrams.orbits(study.profile.picture_p), "exact, with no run")

# %% [markdown]
# A transformation that changed a label would teach the model wrong answers, so check it first.
# `check_invariance` raises an error with a counterexample if it finds one. Division and
# multiplication need a prime, so we fall back on the picture's if the profile's $p$ is none.

# %%
prime = p if is_prime(p) else study.profile.picture_p
all_tasks = [lihr.modular_task(name, prime, seed=config.seed) for name in OPERATIONS]
for task in all_tasks:
    print(f"{task.name}: all {lihr.check_invariance(task):,} transformed inputs kept their label")

# %% [markdown]
# ## The group can leak held-out inputs
#
# An orbit does not respect the split. Algorithm 1 draws $gx$ from the whole orbit, so $gx$ is often
# a held-out input, and it arrives with its label. We therefore make the choice of partner explicit:
#
# - `train`: the orbit less the held-out inputs. It is the default, and leaks nothing.
# - `orbit`: the whole orbit, as the algorithm is written. Its results are marked as leaking.
# - `random`: any training input, with the label of $x$ kept. It is the control: mixing without
#   invariance.

# %%
study.table(
    "leakage",
    tables.leakage_table(all_tasks, draws=20),
    f"What the partners are, over 20 draws for each training input, at p = {prime} and the "
    "paper's training fractions.",
    f"seed {config.seed}",
)

# %% [markdown]
# ## The method (Figure 1a)
#
# LIHR-RAND descends the loss at mixed inputs and noisy weights:
#
# $$\mathbb{E}_{U \sim \mathcal{N}(0, \sigma^2 I)}\ \mathbb{E}_{g \sim \mathcal{G}}\
# \ell\big(f_{W + U}(x + \alpha (gx - x)),\ y\big).$$
#
# Tokens cannot be mixed, so their embeddings are. To second order, the noise adds
# $\frac{\sigma^2}{2} \operatorname{Tr} \nabla_W^2 \ell$ to the loss. That is the *Hessian
# regularisation* of the name, and it acts at the mixed inputs. LIHR-MAX draws several partners
# for each input and keeps the one whose mix has the largest loss.

# %%
study.figure("figure_1a", diagrams.method(study.profile.picture_p, alpha), "a schematic, not data")

# %% [markdown]
# That is the whole method. The optimiser steps after the `with` block, on the clean weights.


# %%
def lihr_gradient(
    model: torch.nn.Module,
    x: torch.Tensor,
    gx: torch.Tensor,
    y: torch.Tensor,
    generator: torch.Generator,
) -> None:
    with lihr.weight_noise(model.parameters(), sigma, generator):
        mixed = model.embed(x) + alpha * (model.embed(gx) - model.embed(x))
        F.cross_entropy(model.from_embeddings(mixed), y).backward()


# %% [markdown]
# The experiments below run a faster form of these lines. Let us make sure that it is the same
# method: on one batch, with the same partners and noise, the two gradients must agree.

# %%
ours, library = Trainer(config, torch.device("cpu")), Trainer(config, torch.device("cpu"))
step = ours.next_step()
partners = step.draw_partners() if alpha > 0 else step.inputs
lihr_gradient(ours.model, step.inputs, partners, step.labels, step.noise_generator)
library.rule(library.next_step())

visible, fast = (torch.cat([w.grad.flatten() for w in t.parameters]) for t in (ours, library))
difference = (visible - fast).norm() / fast.norm()
assert difference < 1e-4
print(f"relative difference between the gradients: {difference:.1e}")

# %% [markdown]
# ## The experiments
#
# There are four grids: the methods and tasks of Table 4, LIHR-RAND at several $\alpha$, mixup, and an
# ablation. Runs that notebook 1 made are taken from the store.

# %% tags=["plan"]
weight_decay, lihr_rand, lihr_max = Arm("weight_decay"), Arm("lihr_rand"), Arm("lihr_max")
names = ["dropout", "sam", "frob_sam", "nso", "data_aug", "grok_transfer"]
baselines = [Arm(name, only_on=tabled_tasks(name, first_task)) for name in names]
methods = study.grid(study.profile.tasks, [weight_decay, *baselines, lihr_max, lihr_rand])

main_tasks = study.profile.alpha_tasks or study.profile.tasks
by_alpha = [Arm("lihr_rand", f"α = {a:g}, with noise", alpha=a) for a in study.profile.alphas]
alphas = study.grid(main_tasks, [*by_alpha, Arm("data_aug", "α = 1, no noise")])

mixup = Arm("mixup")
mixing = study.grid(main_tasks, [weight_decay, mixup, lihr_rand])

arms = {}
for noise, scale in {"no noise": 0.0, "noise": sigma}.items():
    arms[noise, "none"] = Arm("lihr_rand", f"{noise}, no partner", alpha=0.0, sigma=scale)
    for rule in ("train", "orbit", "random"):
        arms[noise, rule] = Arm("lihr_rand", f"{noise}, {rule}", sigma=scale, partners=rule)
# With α = 0 and σ = 0, LIHR is weight decay, bit for bit.
arms["no noise", "none"] = Arm("weight_decay", "no noise, no partner")
ablation = study.grid([first_task], list(arms.values()), study.profile.ablation_seeds)
leaking = Arm("data_aug", "Data augmentation, orbit", partners="orbit")
augmentation = study.grid([first_task], [Arm("data_aug"), leaking])

study.run("02", methods, alphas, mixing, ablation, augmentation)

# %% [markdown]
# ## Tables 4 and 1: LIHR beside every baseline
#
# Table 4 counts steps, and Table 1 divides them by those of LIHR-MAX. The paper's values are for
# $p = 97$ and about 100% accuracy. Under any profile but `paper`, compare the order of the methods
# and the ratios, not the steps. "Ends at" is each seed's held-out accuracy at its last step, which
# tells a near miss from a failure.

# %%
shown = [weight_decay, Arm("sam"), Arm("nso"), Arm("data_aug"), lihr_max, lihr_rand]
drawn = study.grid([first_task], shown)
study.figure("lihr_curves", plots.held_out_curves(drawn, first_task), drawn)
study.figure("steps_to_grok", plots.steps_to_grok(methods), methods)

# %%
study.table(
    "table_4",
    tables.steps_table(methods),
    "Table 4. Steps to grok: mean ± standard deviation over seeds. The paper's are at p = 97.",
    methods,
)
study.table(
    "table_1",
    tables.ratio_table(methods, lihr_max),
    "Table 1. Steps to 99%, in units of the mean for LIHR-MAX. “No base” says that LIHR-MAX did "
    "not get there under every seed.",
    methods,
)

# %%
runs = {arm.label: methods.runs(first_task, arm) for arm in methods.arms}
pairs = [
    ("LIHR-RAND", "Weight decay"),
    ("LIHR-RAND", "NSO"),
    ("LIHR-RAND", "GrokTransfer"),
    ("LIHR-MAX", "LIHR-RAND"),
]
study.say(*(compare(one, runs[one], other, runs[other]) for one, other in pairs))

# %% [markdown]
# ## Table 7: how far to mix
#
# At $\alpha = 1$ the model sees $gx$ alone. With `train` partners that is another training input
# with its own label, so the step is an ordinary one on a resampled batch. Expect it to behave
# like weight decay without noise, and like noise alone with it.

# %%
study.figure("alpha", plots.steps_to_grok(alphas), alphas)
study.table(
    "table_7",
    tables.alpha_table(alphas),
    "Table 7. Steps to grok of LIHR-RAND by α. The paper's are at p = 97.",
    alphas,
)

# %% [markdown]
# ## Against mixup
#
# Mixup also mixes embeddings, but with any other input of the batch, and it mixes the two labels
# in the same proportion. It needs no group.

# %%
drawn = study.grid(main_tasks[:1], mixing.arms)
study.figure("mixup", plots.held_out_curves(drawn, main_tasks[0]), drawn)
study.table("mixup", tables.steps_table(mixing), "LIHR-RAND beside mixup.", mixing)
study.say(
    *(
        f"On {mixing.title(task)}, "
        + compare("LIHR-RAND", mixing.runs(task, lihr_rand), "mixup", mixing.runs(task, mixup))
        for task in main_tasks
    )
)

# %% [markdown]
# ## When mixing merges two tokens
#
# The group of $a^2 + ab + b^2$ contains $(a, b) \mapsto (-a, -b)$. The cheapest way to be indifferent to a
# mix with that partner is to give $a$ and $-a$ one embedding. But the model is then blind to the sign of
# *each* operand, which is no symmetry of the task: it cannot tell the answer from $a^2 - ab + b^2$.
#
# Two numbers show whether that happens. One is the cosine between the embeddings of $a$ and $-a$. The other counts
# the held-out errors that are exactly this wrong answer, as about one in $p$ would be by chance. We added
# this check on seeing LIHR fall short on this task at `small`. It need not be the only cause: that profile trains the
# quadratics at five times its usual rate, where noise can do harm. So the check takes the usual rate.
# These further runs enter no other table and no verdict.


# %% tags=["plan"]
def sign_blindness(subject: Subject) -> dict[str, float]:
    p = subject.config.settings["p"]
    numbers = torch.arange(1, p, device=subject.device)
    cosines = F.cosine_similarity(subject.model.embed(numbers), subject.model.embed(p - numbers))
    ((x, y),) = subject.batches(p * p, split="test")
    a, b, answers = x[:, 0], x[:, 2], subject.model(x).argmax(dim=1)
    wrong, mirrored = answers != y, answers == (a * a - a * b + b * b) % p
    return {
        "cosine": cosines.mean().item(),
        "errors": wrong.sum().item(),
        "mirrored": (wrong & mirrored).sum().item(),
    }


if has_quadratic := "quad" in study.profile.tasks:
    at_usual_rate = [Arm(arm.method, arm.label, lr=config.lr) for arm in (weight_decay, lihr_rand)]
    merging = study.grid(["quad"], at_usual_rate)
    study.run("02_merging", merging)
    checks = {
        arm.label: [Measurement(sign_blindness, run) for run in merging.runs("quad", arm)]
        for arm in at_usual_rate
    }
    measured = study.measure("02", [each for group in checks.values() for each in group])

# %%
if has_quadratic:
    rows = [
        {
            "Method": label,
            "Seed": str(row.seed),
            "Step": f"{row.step:,}",
            "Training": f"{row.train_acc:.1%}",
            "Held out": f"{row.test_acc:.1%}",
            "Cosine": signed("{:.2f}")(row.cosine),
            "Errors that are a² − ab + b²": f"{row.mirrored} of {row.errors}",
        }
        for label, group in checks.items()
        for row in measured.of(group).itertuples()
    ]
    caption = (
        f"Accuracy and blindness to signs on {merging.title('quad')}, with learning rate "
        f"{config.lr:g}, at each run's last step."
    )
    table = pd.DataFrame(rows or [{"Method": "not run"}])
    study.table("sign_blindness", table, caption, measured)
else:
    study.say("This profile leaves that task out.")

# %% [markdown]
# ## The ablation that the paper lacks
#
# LIHR has two ingredients, so cross them: noise or none, with no partner or one of the three
# kinds. If invariance is what helps, `train` should beat `random`. If leakage helps, `orbit` should
# beat `train`.

# %%
study.figure("ablation", plots.steps_to_grok(ablation), ablation)
study.table(
    "ablation",
    tables.ablation_table(ablation, arms),
    f"Steps to 99% on {ablation.title(first_task)}, at α = {alpha:g} and σ = {sigma:g}.",
    ablation,
)

# %% [markdown]
# ## What we see
#
# Each line changes one thing. A difference of a few evaluations under one seed is no evidence:
# look for one that has the same sign under every seed.

# %%
questions = {
    "Does noise help on its own?": [("noise", "none"), ("no noise", "none")],
    "Does mixing help on its own?": [("no noise", "train"), ("no noise", "none")],
    "Does mixing add to noise?": [("noise", "train"), ("noise", "none")],
    "Does noise add to mixing?": [("noise", "train"), ("no noise", "train")],
    "Does invariance matter?": [("noise", "train"), ("noise", "random")],
    "Does the leak matter?": [("noise", "orbit"), ("noise", "train")],
}
findings = []
for question, cells in questions.items():
    names = [f"“{ablation.label(first_task, arms[cell])}”" for cell in cells]
    one, other = (ablation.runs(first_task, arms[cell]) for cell in cells)
    findings.append(f"{question} {compare(names[0], one, names[1], other)}")
clean, leaky = (augmentation.runs(first_task, arm) for arm in augmentation.arms)
leak = compare(f"“{augmentation.label(first_task, leaking)}”", leaky, "its leak-free form", clean)
study.say(*findings, f"And at α = 1? {leak}")

# %% [markdown]
# ## At the paper's size
#
# The same on $a + b$ at $p = 97$, with the paper's model and settings. These runs take hours, so they
# come from the committed records of the profile `paper`, and only that profile trains them.

# %%
paper = study.published("paper")
controls = [
    Arm("lihr_rand", "LIHR-RAND, random partners", partners="random"),
    Arm("lihr_rand", "Noise alone", alpha=0.0),
]
shown = paper.grid(["add"], [weight_decay, lihr_rand, *controls])
paper.figure("paper_size", plots.curves_and_steps(shown), shown)
full_size = paper.grid(["add"], [*methods.arms, *controls])
caption = "Table 4 on a + b at the paper's size, with two controls: mean ± standard deviation."
paper.table("paper_size", tables.steps_table(full_size), caption, full_size)

# %% [markdown]
# [Notebook 9](09_beyond_the_paper.ipynb) asks what is left of the gain once the optimiser is tuned, and
# [notebook 11](11_claims.ipynb) gives each claim a verdict.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, and run
# the notebook again.
#
# - `{"ablation_seeds": [0, 1, 2, 3, 4]}`: does the gap between `train` and `random` keep its sign?
# - `{"alpha": 0.5}`: a held-out partner now weighs as much as $x$. What happens to `orbit`, and to
#   `random`, whose mix no longer tells which label is meant?
# - `{"tasks": ["mul"]}`: does the picture carry over to another group?
