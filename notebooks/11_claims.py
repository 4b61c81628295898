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
# # 11. Does the paper hold?
#
# In part, as far as we can test it. LIHR does shorten grokking. On $a + b$ at the paper's size, LIHR-RAND, the variant that draws one partner, saves 40% of the steps
# of plain weight decay, where the paper has 55%. On $a^2 + ab + b^2$ it saves 29% of the steps to 95% accuracy, where the paper has a saving of 36%,
# counted at full accuracy. But our three seeds show [no clear lead by 98%](02_lihr_training.ipynb#the-last-percent-on-the-quadratic), and at our usual 99% they give no verdict.
# With held-out inputs as partners, which the paper's algorithm allows, it saves 38% of weight decay's steps to 95%, and still 30% to 98%.
#
# We could not confirm that the partner must share the input's label. On $a + b$, random partners reach 99% as soon. They may fall behind at the paper's 100%,
# which 5 of 8 runs reach with a shared label before we stop, and 1 with random partners.
#
# The abstract of Zhang, Zhang, Liu and Ré (2025) makes three larger claims.
#
# **Over 60% fewer steps than the other remedies: inconclusive, though the hardest task comes close to the paper's table.** The claim is a mean over three tasks.
# It sets LIHR-MAX, which takes the hardest of several partners (four, by our choice), against its closest rival, NSO (noise stability optimisation).
# We compare with the paper's table, where LIHR-MAX takes 42% fewer steps than NSO. Put the other way, NSO takes 72% more.
# At the paper's size, our LIHR-MAX saves 13% of NSO's steps, with a 95% interval from −16% to 35%. So three seeds do not settle whether it leads at all,
# and the interval stops short of the table's figure.
#
# - On $a^2 + ab + b^2$, LIHR-MAX saves 37% of NSO's steps, with an interval from 33% to 41%, and the paper has 44%.
# - On $a \times b$ it saves 5%, with an interval from −90% to 53%, and the paper has 44%.
# - On $a + b$ it saves −9%, which is a loss, with an interval from −78% to 34%, and the paper has 36%.
#
# A little over half of the gap is the rival's: on $a + b$ and $a \times b$, our NSO takes about 30% fewer steps than the paper's.
# The rest is LIHR-MAX's, which takes about a fifth more steps than the paper's on all three tasks. Two of our choices may cost LIHR-MAX some lead too.
# We have not run it with held-out partners at this size. And we count steps to 99% where the paper counts to 100%, which on $a + b$ and $a \times b$
# LIHR-MAX reaches in 5 of 6 runs before we stop, and NSO in 1.
#
# The claim names two more rivals. **Against SAM (sharpness-aware minimisation), our runs point the paper's way.** Over the three tasks, LIHR-MAX saves at least 54% of its steps,
# where the paper's table has 66%. That is only a bound, and gives no verdict, because one run of SAM stops just short of 99%.
# Counted to 95%, the saving is 55%, with an interval from 37% to 69%, and the rule would call that reproduced.
#
# Our GrokTransfer is too unlike the paper's to give a verdict. On the first two tasks it is far faster, and beats LIHR-MAX,
# not counting the steps of the tiny network that it trains first. On the third that network fails, and GrokTransfer never fits its training set.
#
# Over eight seeds of $a + b$, the simpler LIHR-RAND takes 14% more steps than NSO, where the paper has 19% fewer, so we do not reproduce that lead. With held-out partners
# it takes 3% more. Either way it computes fewer gradients, since a step of NSO needs two. On $a^2 + ab + b^2$ it saves 37% of NSO's steps to 95%, but has no clear lead at 99%.
#
# **16.5% more accuracy for language models: not tested as a whole, but it appears on the arithmetic.** The claim is a mean
# over six tasks, and our tiny models do not fit the three on graphs. On the other three, under the protocol that we infer for the paper, LIHR-RAND
# gains 19.8 points over SAM, and the paper has 25.5. It falls short only on the quadratic, where it is
# [still learning when our runs end](06_language_models.ipynb). The paper credits most of its gain to plain augmentation, and we agree:
# ours gains 25.7, and the paper's 25.1. But that protocol lets held-out
# inputs into training as partners, and without them LIHR-RAND is 8.9 points behind SAM after the same 800 steps, though on $a + b$ it goes on learning. This rests on
# three seeds of a Llama with about a ten-thousandth of the paper's weights. The graphs give no verdict, but there LIHR-RAND needs no held-out inputs
# to gain 19.9 points on a node's degree. On counting triangles it gains 12.2, which only brings it level with a trivial predictor.
#
# **69% more accuracy on numbers larger than any in training: not tested.** The transformations that the paper prints, which we reduce modulo $p$, never make
# a large number, so under them every method must guess. With a *lifted* group of our own, which may add $p$ to an operand, LIHR-RAND
# gains 79.0 points on the three tasks, and the paper has 68.8. But it then meets large numbers in training, as partners,
# and held-out pairs too.
#
# Below is a row for each quantitative claim, with a verdict from one rule. A claim that we do not reproduce is not thereby
# shown to be wrong. We found no code release, so [our choices](../docs/deviations.md) may differ from the authors'.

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
import re

import matplotlib.pyplot as plt
import pandas as pd

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
print(study)

# %% [markdown]
# ## The rule
#
# We ask two questions, and keep them apart. *Does the paper's result appear under its own protocol?* That is the
# verdict. *Does it survive without the leak?* That is our own finding, and stands beside it. The **leak** is that
# LIHR mixes each training input with a partner of the same label, and a partner drawn from the whole orbit (all
# transforms of the input) is often a held-out input. [Notebook 2](02_lihr_training.ipynb) shows it.
#
# The paper speaks of this once: at $\alpha = 1$ in Table 7, it excludes test data (B.3). Elsewhere we infer its protocol from its
# algorithm and its baselines. We settled the protocols and the gate [after seeing results](../docs/deviations.md#choices-made-after-seeing-results).
#
# | Results | The protocol that gives the verdict | Why |
# | --- | --- | --- |
# | Steps to grok (Tables 1, 4, 7) | Leak-free partners, and 99% on held-out pairs. Where LIHR then misses 99%, or the verdict would go against it, we try partners from the whole orbit too | The paper's augmentation is no faster than weight decay there, which fits only leak-free draws |
# | Language models (Tables 2, 5) | The whole orbit, scored on all pairs | That is Algorithm 1 as printed, and §2.1 draws the test set independently of the training set |
# | Out of domain (Table 6) | None | Modulo $p$, the printed transforms never make a large operand |
#
# ### The gate
#
# Our runs often stand in for larger ones. They give a verdict, for or against, only if they pass four conditions,
# which are checked on their records. Otherwise the claim is **not tested**, and its row says why.
#
# 1. **Fit.** Every compared run gets 95% of its training set right. At the paper's own setting, a failure to do so is a result.
# 2. **Regime.** Our baselines behave like the paper's: within 10 points of its accuracy or, at its size, within a factor of 2 of its steps.
# 3. **Not forced.** The set-up must not settle the result in advance, as it does if every method must guess, or if the baseline leaves no room for half of the claimed gain.
# 4. **Rate.** The transformer's learning rate is in the paper's range, from 0.0001 to 0.001.
#
# Nor do we judge a difference that is within the paper's own standard deviations, or a figure from a method that we have not implemented.
#
# ### The verdicts
#
# A claim is measured once for each seed, against a baseline with the same seed. The mean over seeds has Student's 95%
# interval, shown in brackets. Ratios are averaged on a log scale. We hold ours against the paper's *tables* where they
# give the figure, and otherwise against its text.
#
# | What the interval shows | At the paper's setting | At a reduced one |
# | --- | --- | --- |
# | The paper's sign, with a mean from ¾ to 1½ times its effect | reproduced | agrees |
# | The paper's sign, with a mean that is smaller or larger | same direction | agrees |
# | Less than half of the paper's effect | much smaller | disagrees |
# | The opposite sign, or a tie | not reproduced | disagrees |
# | None of these | inconclusive | inconclusive |
#
# - A verdict is given *at paper* or *at small*, after the profile of its runs. `paper` has the paper's own setting, and decides where it was run. Otherwise the reduced one, `small`, does. Toy problems of our own making, such as
#   random matrices, always take their verdict from the right-hand column.
# - Some claims give only a sign, or a range. They hold if the whole interval is inside it, and fail if it is outside.
# - A **tie** has to be shown: the 90% interval of the steps saved must lie within ±10%. That is an equivalence test.
# - A run that never reaches its target gives only a bound, "at least" or "at most". With fewer than six seeds, a bound has no
#   interval and decides nothing. With more, it has the sign test's.
# - Each interval stands alone, so among this many rows, expect one or two to mislead by chance.

# %% [markdown]
# ## The ledger
#
# `lihr.ledger` applies that rule to the stored runs, and trains nothing. With `readings=True` it also has a row for each
# task alone, for the other size, and for other ways to measure. Those explain a verdict, and never give it.

# %%
everything = lihr.ledger(study, readings=True)
ledger = everything[everything["decides"]]

order = ["reproduced", "same direction", "agrees", "much smaller", "disagrees", "not reproduced"]
order += ["inconclusive", "not tested", "not run"]
tally = pd.crosstab(ledger["verdict"], ledger["made_in"]).reindex(order, fill_value=0).reset_index()
shown = tally.set_axis(["Verdict", "The paper's claims", "The poster's claims"], axis=1)
origin = "each row names the profile and the seeds that it rests on"
study.table("tally", tally, "The verdicts, counted.", origin, shown)

# %% [markdown]
# The figure puts every tested claim that has a size on one scale, where 0 is no effect and 1 is the paper's. A dot is our
# mean and a line is its interval, which may run off the edge. A line that clears 0 has the paper's sign.

# %%
sized = ledger[ledger["paper"].notna() & ledger["ours"].notna() & ledger["stopped_by"].isna()]
effect = sized["paper"] - sized["no_effect"]
share = sized[["ours", "low", "high"]].sub(sized["no_effect"], axis=0).div(effect, axis=0)
share = share.clip(-1, 2).assign(row=range(len(sized)), profile=sized["profile"])

figure, ax = plt.subplots(figsize=(10, 1.2 + 0.26 * len(sized)), layout="constrained")
for (name, own), colour in zip(share.groupby("profile"), ["black", "darkgrey"], strict=False):
    ax.hlines(own["row"], own["low"], own["high"], color=colour)
    ax.plot(own["ours"], own["row"], "o", color=colour, clip_on=False, label=f"Ours at {name}")
for guide in (0, 1):
    ax.axvline(guide, color="grey", linewidth=0.8, zorder=0)
ax.set_yticks(share["row"], sized["claim"] + ". " + sized["quantity"], fontsize=8)
ax.set_xticks(
    [-1, 0, 1, 2], ["opposite,\nor worse", "no\neffect", "the\npaper's", "twice,\nor more"]
)
ax.set(xlim=(-1, 2), ylim=(len(sized) - 0.4, -0.6))
if len(sized):
    figure.legend(loc="outside upper right", ncols=2)
alt = "Our mean and interval for each tested claim, as a share of the paper's effect."
study.figure("claims", figure, origin, alt=alt)

# %% tags=["hide-input"]
TITLES = {"add": "a + b", "mul": "a × b", "quad": "a² + ab + b²", "all": "Mean"}
TITLES |= {"sub": "a − b", "div": "a / b", "quad_asym": "a² + ab + b² + a"}


def in_words(rows: pd.DataFrame) -> pd.Series:
    """A verdict, with what else its row shows of sign and size."""
    sign = rows["sign"].map({"opposite": "opposite sign", "tie": "a tie"})
    size = rows["size"].where(rows["size"].isin(["smaller", "larger", "much smaller"]))
    detail = sign.fillna(size.where(size != rows["verdict"])).astype("string")
    return rows["verdict"] + (" (" + detail + ")").fillna("")


def said_once(names: list[str], reasons: pd.Series) -> list[str | None]:
    """Each row's reasons, with a pointer to an earlier row in place of all of that row's."""
    given, cells = {"": []}, []
    for name, reason in zip(names, reasons.fillna(""), strict=True):
        own = re.split(r"(?<=\.) ", reason) if reason else []
        shared = [other for other in given if set(given[other]) <= set(own)]
        earlier = max(shared, key=lambda other: len(given[other]))
        new = [each for each in own if each not in given[earlier]]
        cells.append(" ".join(new + [f"As for {earlier}."] * bool(earlier)) or None)
        given[name] = own
    return cells


def show(name: str, rows: pd.DataFrame, caption: str, **beside: pd.Series) -> None:
    untested = rows["verdict"] == "not tested"
    why = rows["reason"].mask(untested, said_once(list(rows["claim"]), rows["reason"]))
    shown = {
        "Claim": rows["claim"] + ". " + rows["quantity"],
        "Verdict": in_words(rows) + ", at " + rows["profile"],
        "Ours": rows["text"],
        "Held to": rows["paper_text"],
        **beside,
        "Claimed": rows["says"],
        "Why": (rows.get("tasks_alone", "") + why.fillna("")).str.strip().replace("", None),
    }
    study.table(name, rows, caption, origin, pd.DataFrame(shown))


def by_task(name: str, claim: str, reading: str, heading: str, caption: str) -> None:
    """One claim on each of its tasks, at the largest size that was run, beside another reading."""
    rows = everything[everything["claim"] == claim]
    own = rows[rows["reading"] == "as claimed"].drop_duplicates("task")
    own = own.sort_values("decides", kind="stable").reset_index()  # the mean comes last
    other = own[["task", "profile"]].merge(rows[rows["reading"] == reading], how="left")
    tasks = own["task"].str.removeprefix("text_")
    titles = [TITLES.get(task, task.replace("_", " ").capitalize()) for task in tasks]
    shown = {
        "Task": titles,
        "Verdict": in_words(own) + ", at " + own["profile"],
        "Ours": own["text"],
        "Paper": own["paper_text"],
        heading: other["text"],
        "Why": said_once([title.lower() for title in titles], own["reason"]),
    }
    study.table(name, rows, caption, origin, pd.DataFrame(shown))


# %% [markdown]
# ## The abstract's claims, task by task
#
# Each task is held to the paper's figure for that task.

# %%
caption = "The share of NSO's steps to 99% that LIHR-MAX saves. A negative one is a loss."
by_task("abstract_steps", "T9", "95%", "Ours, to 95%", caption)

# %%
caption = "Points of accuracy that LIHR-RAND gains over SAM."
by_task("abstract_accuracy", "L1", "leak-free", "Ours, leak-free", caption)

# %%
caption = "Points of out-of-domain accuracy that LIHR-RAND gains over weight decay."
by_task("abstract_out_of_domain", "L10", "our lifted group", "Ours, lifted orbit", caption)

# %% [markdown]
# ## Steps to grok
#
# Each claim is *held to* the paper's figure or, where it gives none that can be met exactly, to a range of our own.
# "A against B" is the share of B's steps that A saves. [Notebook 2](02_lihr_training.ipynb) has the runs, and
# [notebook 1](01_grokking_baselines.ipynb) explains the baselines. GrokTransfer's steps leave out those of its small first model.
# The paper counts steps to about 100%, and we count them to 99%. A step of SAM or NSO takes two passes through the model, and one of LIHR-RAND takes one.

# %%
of_the_paper = ledger[ledger["made_in"] == "paper"]
training = of_the_paper.query("topic == 'training'")

# A mean that lacks a task at the paper's size still tells of the tasks that it has there.
alone = everything.query("profile == 'paper' and reading == 'as claimed' and stopped_by.isna()")
alone = alone[alone["claim"].isin(training.query("profile != 'paper'")["claim"])]


def tasks_alone(claim: str) -> str:
    own = alone[alone["claim"] == claim]
    saves = " and ".join(f"{row.text} on {TITLES[row.task]}" for row in own.itertuples())
    rest = f"where the paper has {' and '.join(own['paper_text'])}. The rest is about the reduced runs."
    return (
        f"At the paper's size, we can judge only some tasks. It saves {saves}, {rest} "
        if saves
        else ""
    )


training = training.assign(tasks_alone=training["claim"].map(tasks_alone))
show("claims_training", training, "Steps to grok.")

# %% [markdown]
# ## Language models
#
# These are points of accuracy, from notebooks [5](05_ood_tests.ipynb) and [6](06_language_models.ipynb). On graphs our
# models fail the gate, so we judge most claims on the
# arithmetic tasks, against the paper's own figure for just those tasks. L8, L9 and L14 are claimed for a Llama whose accuracy the paper
# does not give, so the gate compares ours with that of Table 2, which is a pretrained Qwen3-8B's.
#
# The leak-free column needs care. Without the leak, augmentation only redraws the training set, so it cannot gain in L2, L3 and L6.
# And the runs on arithmetic end at step 800. On $a + b$, the one task that we trained for longer, leak-free LIHR is then still learning.

# %%
language = of_the_paper.query("topic == 'language'").reset_index(drop=True)
leak_free = everything.query("reading == 'leak-free' and task == 'all'")
leak_free = language[["claim", "profile"]].merge(leak_free, how="left")
language["leak_free"] = leak_free["ours"]
show("claims_language", language, "Language models.", **{"Ours, leak-free": leak_free["text"]})

# %% [markdown]
# ## Curvature, the bound and the estimators
#
# These come from notebooks [3](03_hessian_directions.ipynb), [4](04_bound_evaluation.ipynb),
# [7](07_spectrum_estimators.ipynb) and [8](08_sharpness_and_generalization.ipynb). The paper does not say at which step it
# measures its gaps. Its weight decay has not yet generalised there, so we read both at LIHR's last step. Nor does it say which
# variant of LIHR it measured, or with what cap $C$ on the loss. We take LIHR-RAND and a cap of our own, and read "not vacuous" as a measure
# below 1, which is no guarantee. C7 asks that of LIHR-RAND alone: weight decay's measure is 1.8 even after it has grokked, where
# the paper has 0.53. So too, C5's 97% is a 38-fold fall, and the paper's 89% only a 9-fold one.
#
# Notebook 4 computes the measure in [four ways](04_bound_evaluation.ipynb#three-other-ways-to-compute-it). The usual one, $\mathbb{E}[H_+]$,
# rests on 32 inputs and understates NSO's measure, so C6 takes $(\mathbb{E} H)_+$, which rests on 1,024. NSO's measure is the lower on average
# in all four. But the two that use 1,024 inputs leave the sign open, and one of them has the paper's 14% inside its interval.
#
# The paper gives its errors of estimation with no spread and no size, so we allow five times its figure. C9 to C11 are mean absolute errors on
# a matrix of size 1,000, so they differ from notebook 7's root-mean-square errors at size 500. Kendall's $\tau$ is a rank correlation, from −1 to 1,
# and its interval comes from resampling the models.

# %%
curvature = of_the_paper.query("topic in ['curvature', 'sharpness']")
show("claims_curvature", curvature, "Curvature.")

# %% [markdown]
# ## The poster's claims
#
# The poster of Andriushchenko et al. (2023) asks whether sharpness predicts generalisation. Its claims are not the paper's, and are
# counted apart. We agree that sharpness does not rank models by their test error. That it falls as the learning rate rises is clear
# only for our vision transformers. The poster sees it best [within one recipe](08_sharpness_and_generalization.ipynb#within-one-recipe) of training, and there
# it falls in 7 of our 8 groups, clearly in 3. That sharper models can do better on noisy images is clear for neither architecture.
#
# S1 to S3 rest on [notebook 8](08_sharpness_and_generalization.ipynb)'s convolutional networks (CNNs) and vision transformers, which fit 128
# handwritten digits. The poster's ImageNet, CLIP and MNLI populations are not run. Its models have test errors of up to 37%, so the gate
# accepts ours up to 47%. Each architecture has its own $\tau$: S1 and S2 must hold for both, and S3, which speaks of some settings, for either.
# We count a $\tau$ of up to 0.3 as no good correlation.

# %%
show("claims_poster", ledger[ledger["made_in"] == "poster"], "The poster's claims.")

# %% [markdown]
# ## Where another reading would change a verdict
#
# The paper leaves some choices open. These are the rows where another choice, made at the same size, gives another verdict.
# "95%" counts the steps to that accuracy, and "plain mean" averages the ratios themselves, not their logarithms.
# T15's row may be a fault of ours, since [we have not found why our dropout is slow](01_grokking_baselines.ipynb#the-papers-figures-2a-and-2b).
# The download has every row of the ledger.

# %%
whole = everything[(everything["task"] == "all") & everything["stopped_by"].isna()]
both = whole.merge(
    ledger[["claim", "profile", "verdict"]], on=["claim", "profile"], suffixes=["", "_given"]
)
changed = both[both["verdict"] != both["verdict_given"]]
shown = {
    "Claim": changed["claim"],
    "Verdict": changed["verdict_given"],
    "Reading": changed["reading"],
}
shown |= {"Would be": in_words(changed), "Ours, so read": changed["text"]}
study.table("ledger", everything, "Other readings.", origin, pd.DataFrame(shown))

# %% [markdown]
# ## Something to try
#
# Check a row yourself. This cell gets T1 from the runs alone. Put `"nso"` in the place of `"weight_decay"` to get T4.

# %%
paper = study.published("paper")
ours = paper.runs("add", "lihr_rand", seeds=range(8), stored_only=True)
baseline = paper.runs("add", "weight_decay", seeds=range(8), stored_only=True)
print(lihr.compare(ours, baseline))

# %% [markdown]
# - Look at `everything[everything["claim"] == "T10"]`. Does the verdict depend on the task, or on the size?
# - Give a "not tested" row a fairer test: [Evidence](../docs/evidence.md) has the commands.
# - Disagree with us. The gate and the rule are two short files, `gate.py` and `rule.py` in `lihr_utils/claims/`.
