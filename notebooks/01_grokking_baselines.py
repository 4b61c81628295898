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
# # 1. Grokking, and the baselines
#
# Show a small transformer half of an addition table, and ask it for the other half. It soon
# answers every training question and still fails many of the others. Much later, with nothing
# changed, it gets those right too. That delay is called **grokking**.
#
# **The question.** How long is the delay, and do the usual remedies shorten it?
#
# **The answer.** On $a + b$ at the paper's size, the model knows its training half at step 2,100, and
# the other half at step 10,300, on average over three seeds. Two of six remedies shorten that clearly.
# With noise on the weights it takes 5,867 steps, and with a head start from a smaller network 1,567.
# Two others change little, and two are slower.
#
# **What the paper says** (Zhang, Zhang, Liu and Ré, 2025, §2.2). On $a^2 + ab + b^2$, strong weight
# decay brings generalisation about, but it takes "2.3× relatively more" steps than memorising does, and
# the curves are unstable. Dropout steadies them and saves 8% of the steps. Sharpness-aware minimisation
# (SAM) steadies them too, and needs more steps.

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
from torch.nn import functional as F

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
full = study if study.profile.name == "paper" else study.published("paper")
reduced = study.published("small") if study is full else study
sizes = {"full": full, "reduced": reduced}
print(study)

# %% [markdown]
# Results come at two sizes. **Full size** is the paper's own setting, read from the committed runs.
# **Reduced size** is the profile of the first cell, which you can change and train on a laptop. `small`
# has a quarter of the table, half the width and ten times the learning rate, so it needs fewer steps.
#
# ## The task and the model
#
# An input is four tokens, `a + b =`, and its label is the sum modulo a prime $p$. The numbers are bare
# symbols: nothing tells the model that 3 comes after 2. A random half of the pairs is for
# training, and the rest is *held out* to test on.

# %%
config = full.profile.config(full.profile.tasks[0], "weight_decay", seed=0)
task = config.build_task()
print(task)
for tokens, label in zip(task.train_inputs[:3].tolist(), task.train_labels[:3], strict=True):
    print(f"The tokens {tokens} hold a = {tokens[0]} and b = {tokens[2]}. The label is {label}.")

# %% [markdown]
# The model is a transformer of two layers, which answers at the `=`. Plain training is the optimiser AdamW
# with strong *weight decay*: each step also shrinks every weight a little. Here is one step.

# %%
model = config.build_model()
optimizer = torch.optim.AdamW(
    model.parameters(), lr=config.lr, betas=(0.9, 0.98), weight_decay=config.weight_decay
)
x, y = task.train_inputs[: config.batch_size], task.train_labels[: config.batch_size]

loss = F.cross_entropy(model(x), y)
loss.backward()
optimizer.step()

print(f"The model has {sum(weight.numel() for weight in model.parameters()):,} weights.")
print(f"Its loss on this batch falls from {loss:.3f} to {F.cross_entropy(model(x), y):.3f}.")

# %% [markdown]
# ## What grokking looks like
#
# Now take thousands of such steps, under three *seeds*. A seed picks the split, the initial weights and the
# batches. We say that a run has *grokked* when it first gets 99% of the held-out inputs right, and
# stop it ten evaluations later. Runs are stored, so nothing is trained twice.


# %% tags=["plan"]
def at_both_sizes(methods: list[str], on_curve_task: bool = False) -> pd.DataFrame:
    frames = []
    for scale, size in sizes.items():
        task = (on_curve_task and size.profile.curve_task) or size.profile.tasks[0]
        frames.append(size.runs(task, methods).assign(scale=scale))
    return pd.concat(frames, ignore_index=True)


plain = at_both_sizes(["weight_decay"])


# %%
def draw_each_seed(runs: pd.DataFrame) -> plt.Figure:
    """A row for each size and method that has been run, and a column for each seed."""
    rows = list(runs[runs.status != "not run"].groupby(["scale", "arm"], sort=False))
    height, columns = 0.5 + 1.9 * max(len(rows), 1), runs.seed.nunique()
    figure, grid = plt.subplots(
        max(len(rows), 1), columns, figsize=(10, height), squeeze=False,
        sharex="row", sharey=True, layout="constrained",
    )  # fmt: skip
    for panels, ((scale, arm), own) in zip(grid, rows, strict=False):
        for ax, run in zip(panels, own.itertuples(), strict=False):
            curve = run.run.history
            end = run.steps_to_99 if pd.notna(run.steps_to_99) else run.steps
            ax.axvspan(run.steps_to_fit, end, color="#FBEFD0", label="the delay")
            ax.plot(curve.step, curve.train_acc, color="silver", lw=2.5, label="training")
            ax.plot(curve.step, curve.test_acc, color="#0077BB", lw=1.1, label="held out")
            ax.set(title=f"{arm}, {scale} size, seed {run.seed}", ylim=(0, 1.03))
            ax.locator_params("x", nbins=4)
        panels[0].set_ylabel(f"accuracy on\n{run.task_title}")
    if rows:
        grid[0, 0].legend(loc="lower right", frameon=True)
    figure.supxlabel("steps", size="medium")
    return figure


alt = "Training accuracy reaches 100% early. Held-out accuracy waits near 50%, and follows much later."
study.figure("grokking", draw_each_seed(plain), plain, alt=alt)

# %% [markdown]
# The grey line is the accuracy on the training half, and the blue one that on the held-out half. The band
# runs from where the first reaches 99% to where the second does, or else to the end. At full size it is 8,200 steps long on average.
# The sudden dips are the instability that the paper describes.
#
# **Why does the blue line wait at 50%?** The model learns early that $a + b = b + a$. So it gets a held-out
# sum right if the mirror image of that sum is in the training half, and that is so for half of them.
# [The tour](00_tour.ipynb) shows these answers in the table.

# %%
mirror_images = task.test_inputs[:, [2, 1, 0, 3]].tolist()
training = set(map(tuple, task.train_inputs.tolist()))
share = sum(tuple(each) in training for each in mirror_images) / len(mirror_images)
print(f"{share:.0%} of the held-out inputs have their mirror image in the training set.")

# %% [markdown]
# ### Do the weights shrink as it groks?
#
# A common account of grokking is that weight decay trades the memorised table for a rule that needs smaller
# weights. So we follow their *norm*, the root of the sum of their squares.

# %%
figure, panels = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
for ax, (scale, own) in zip(panels, plain.groupby("scale"), strict=True):
    curves = lihr.curves(own).query("split == 'test'")
    if len(curves):
        look = {"x": "step", "y": "weight_norm", "hue": "seed", "palette": "colorblind", "ax": ax}
        sns.lineplot(curves, estimator=None, **look)
        ax.plot("step", "weight_norm", "ko", data=curves.query("step == steps_to_99"), label="99%")
    ax.set(title=f"Weight decay, {scale} size", xlabel="steps", ylabel="norm of the weights")
alt = "The norm of the weights falls from the first step. At reduced size it levels off before grokking."
study.figure("weight_norm", figure, plain, alt=alt)

# %% [markdown]
# A dot marks where a run groks. At full size the norm falls all the way there, from the very first step.
# At reduced size most of its fall is over by step 1,500, long before the dots. From there to the dot, it
# only wanders between 22 and 30. So the total norm does not tell when a model groks.
#
# ## The baselines
#
# The paper compares its method with six remedies. Each keeps the weight decay, and changes the gradient or the
# start. Below, $W$ is the weights and $\nabla L$ the gradient of the loss on a batch.
#
# | Method | What it changes | Gradients a step |
# | --- | --- | --- |
# | Dropout | A tenth of each layer's outputs are set to zero at random. | 1 |
# | SAM, *sharpness-aware minimisation* | The gradient is taken a little uphill, at $W + \rho\,\nabla L / \lVert\nabla L\rVert$. That favours minima where the loss is flat. | 2 |
# | Frob-SAM, *Frobenius SAM* | It penalises how much the loss varies under small noise on the weights. | 3 |
# | NSO, *noise stability optimisation* | It averages the gradients at $W + U$ and $W - U$, for Gaussian noise $U$. | 2 |
# | Data augmentation | Each input is swapped for a training input that is known to share its label. | 1 |
# | GrokTransfer | A tiny network learns the task first, and hands over its *embedding*, its vector for each number. | 1 |
#
# Under one seed, all methods get the same split, the same batches and, but for that embedding, the same start.

# %% tags=["plan"]
remedies = ["dropout", "sam", "frob_sam", "nso", "data_aug", "grok_transfer"]
baselines = at_both_sizes(["weight_decay", *remedies])

# %%
at_full_size = baselines[baselines.scale == "full"]
curves = lihr.curves(at_full_size).query("split == 'test'")
figure, grid = plt.subplots(2, 3, figsize=(10, 5), sharex=True, sharey=True, layout="constrained")
for ax, method in zip(grid.flat, remedies, strict=True):
    for name, colour in {"weight_decay": "#D5D5D5", method: study.palette[method]}.items():
        for _, one_seed in curves[curves.method == name].groupby("seed"):
            ax.plot(one_seed.step, one_seed.accuracy, color=colour, lw=1.2)
    ax.set_title(at_full_size.arm[at_full_size.method == method].iloc[0])
figure.supxlabel("steps", size="medium")
figure.supylabel("held-out accuracy at full size", size="medium")
alt = "Held-out accuracy of six methods, each in a panel of its own, with weight decay behind it."
study.figure("baseline_curves", figure, at_full_size, alt=alt)

# %% [markdown]
# Each panel has a method's three seeds, with plain weight decay behind them in pale grey. A line that rises
# further to the left has grokked sooner. GrokTransfer skips the wait at 50%, and NSO shortens it. Dropout
# and SAM do away with the dips, as the paper says.

# %% tags=["hide-input"]
keys = ["profile", "scale", "task", "method", "arm"]
at_99, at_95 = (lihr.summarize(baselines, f"steps_to_{goal}", keys) for goal in (99, 95))
numbers = at_99.merge(at_95, on=[*keys, "seeds"], suffixes=("_to_99", "_to_95"))
numbers = numbers.merge(lihr.paper_table(4).assign(scale="full"), how="left")
columns = {"arm": "Method", "text_to_99": "Steps to 99%", "paper_text": "The paper's"}
columns |= {"text_to_95": "Steps to 95%", "scale": "Size"}
shown = numbers[list(columns)].rename(columns=columns)
caption = "Steps to grok, as mean ± standard deviation over seeds."
study.table(
    "baselines", numbers.drop(columns=numbers.filter(like="text")), caption, baselines, shown
)

# %% [markdown]
# A run that does not get there within its budget of steps is shown as "> budget", beside the other seeds. It is
# never dropped or averaged in. The paper counts the steps to about 100%, which takes longer than 99%.
#
# - **NSO is faster than weight decay under every seed,** at both sizes. It saves 43% of the steps at full size,
#   and 45% in the paper. But each of its steps takes two gradients.
# - **SAM and Frob-SAM are slower under every seed** at full size. In the paper they are level with weight decay.
#   Frob-SAM needs 15,900 steps or more just to fit its training set, where weight decay needs 2,100 at most.
#   [Its settings](../docs/deviations.md#baselines) were made for images, and others might serve it better here.
# - **Dropout and data augmentation differ from weight decay by less than the seeds do.**
# - **GrokTransfer is 4.4 times as fast as in the paper,** or 2.9 times if we too count to 100%. Its steps leave out the 600 to 3,000 of its tiny network,
#   whose settings the paper does not give and [we tuned](../docs/deviations.md#baselines). It is also the least
#   reliable: at reduced size, one seed never groks.
#
# ## The paper's Figures 2a and 2b
#
# The paper shows grokking on a harder task, $a^2 + ab + b^2$, with 90% of the pairs in training. Its Figure 2a is
# weight decay, and its Figure 2b adds dropout or SAM.

# %% tags=["plan"]
quadratic = at_both_sizes(["weight_decay", "dropout", "sam"], on_curve_task=True)

# %%
alt = "Training and held-out accuracy on the quadratic, with a panel for each method and seed."
study.figure("figure_2ab", draw_each_seed(quadratic), quadratic, alt=alt)

# %% [markdown]
# With weight decay at full size, the paper's models reach about 100% at step 45,000. Our seeds 0 and 2 touch 99% at steps 49,700 and 44,800, and fall back.
# Seed 1 is at 98.6% when its 80,000 steps end, and [notebook 2](02_lihr_training.ipynb#the-last-percent-on-the-quadratic) shows which answers it misses.
# Held-out accuracy first waits near 90%, which is again the share of pairs whose mirror image is in the training set.
# The rest of the climb [seems to come from a second symmetry](02_lihr_training.ipynb#what-the-models-learn-on-the-quadratic), that $(-a, -b)$ has the answer of $(a, b)$, and not from the formula.
#
# Weight decay fits that set by step 2,900 under every seed, and on average takes 9.6 times as long to reach even 95% on the held-out pairs. The paper's model
# takes only 2.3 times as long to generalise fully, or 3.3 times if "more" is meant literally. Much depends on when a model counts as having fitted, which the
# paper's text leaves open, and our copy of it lacks the figures. Our training accuracy keeps dipping below 99%, for the last time at steps 12,400 to 18,400.
# Counted from there, seeds 0 and 2 take 3.1 and 3.6 times as long to touch 99% on the held-out pairs. We chose that count after seeing the curves, so it is only a possible explanation.
#
# Dropout steadies training, as the paper says: once its training accuracy has reached 99%, it never falls below that again.
# But ours is slow, where the paper's saves 8% of the steps. It reaches 95% on the held-out pairs after 53,200 to 74,100 steps, against weight decay's 26,700 to 28,100,
# and no seed reaches 99%. Its models are [still learning the second symmetry](02_lihr_training.ipynb#what-the-models-learn-on-the-quadratic) when the runs end.
# We have not found why dropout delays that, so we do not hold it against the paper, which gives neither the rate of its dropout nor where it acts.
#
# SAM is steady but slow, as the paper says. Its training accuracy too never falls back below 99%. It reaches 95% on the held-out pairs after 42,800 to 51,000 steps, later than weight decay under every seed.
# Seeds 0 and 2 touch 99% after 91,300 and 67,100, where the paper's SAM takes 88,000. Seed 1 is at best one right answer short of it in 120,000 steps.
#
# At reduced size the task trains at 50 times the paper's learning rate, to save
# time, so those panels are no test of the paper. They do show its picture of instability: weight decay keeps falling
# back, while dropout and SAM hold steady. All three methods pass 95% after 1,100 to 1,300 steps on average. When one then touches
# 99% is partly luck, as that allows only two errors among 221 held-out pairs. Under seed 2, none does.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains in minutes. Then change `overrides`, run all cells
# again, and watch the results at reduced size.
#
# - `{"weight_decay": 0.1}`: does the model still grok within the budget?
# - `{"train_fraction": 0.4}`: how fast does the delay grow as the data shrinks?
# - `{"tasks": ["sub"]}`: $a - b$ is not $b - a$. What becomes of the wait at 50%?
#
# [Notebook 2](02_lihr_training.ipynb) adds the paper's own method, which joins NSO's noise to the symmetry of the task.
