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
# # 10. LIHR on a task of your own
#
# LIHR asks one thing of you: a function that changes an example and keeps its label. Would it help on *your*
# task? This notebook goes the whole way to an answer, and one cell of it is yours to replace. We define a task,
# check it, train it against baselines and measure its curvature. If you have a method or a model of your own,
# section 6 compares it with LIHR. Then we use LIHR in a plain PyTorch loop, in a `transformers.Trainer` and on a
# pretrained model.
#
# **The answer for our example,** products of permutations, which the paper does not have: LIHR shows no clear
# gain. It takes 2,025 ± 931 steps to 99% held-out accuracy, and weight decay takes 2,367 ± 978, so three seeds
# cannot tell them apart. It does end in a much flatter minimum, but so does its noise alone.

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
import tempfile
from dataclasses import asdict, replace
from itertools import permutations
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr

study = lihr.Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, seed = study.profile.curvature, study.profile.seeds[0]
print(study)

# %% [markdown]
# ## 1. Define the task
#
# A task is rows of token ids, a class for each row, and a transform. In our example, an input is the four tokens
# `a after b =`, where $a$ and $b$ are permutations of $n$ things. Its label is the permutation $a \circ b$. For
# any permutation $g$,
#
# $$(a \circ g) \circ (g^{-1} \circ b) = a \circ b,$$
#
# so that is our transform. It gets a batch of rows, and takes its randomness from the generator that it is
# handed, which keeps runs repeatable. The `words` are optional: only a pretrained model reads them.


# %% tags=["plan"]
def permutation_task(name: str, n: int) -> lihr.Task:
    elements = list(permutations(range(n)))
    number = {element: index for index, element in enumerate(elements)}
    table = torch.tensor([[number[tuple(a[i] for i in b)] for b in elements] for a in elements])
    inverse, count = table.argmin(dim=1), len(elements)  # the identity has the number 0

    def transform(rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        a, after, b, equals = rows.unbind(dim=-1)
        g = torch.randint(count, a.shape, generator=generator)
        return torch.stack([table[a, g], after, table[inverse[g], b], equals], dim=-1)

    rows = torch.tensor([[a, count, b, count + 1] for a in range(count) for b in range(count)])
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    labels, cut = table[rows[:, 0], rows[:, 2]], round(0.7 * len(rows))
    return lihr.Task(
        name=name,
        train_inputs=rows[:cut],
        train_labels=labels[:cut],
        test_inputs=rows[cut:],
        test_labels=labels[cut:],
        transform=transform,
        words=["".join(str(i + 1) for i in element) for element in elements] + ["after", "="],
    )


# %% [markdown]
# **The next cell is the one to replace.** It has only to define `task`. Here is a whole replacement to start from,
# in which the label is the sum of three digits, and the transform shuffles them:
#
# ```python
# rows = torch.cartesian_prod(*[torch.arange(10)] * 3)
# rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
#
# def shuffle(rows, generator):
#     return rows.gather(1, torch.rand(rows.shape, generator=generator).argsort(dim=1))
#
# task = lihr.Task(name="digit_sums", transform=shuffle,
#                  train_inputs=rows[:500], train_labels=rows[:500].sum(dim=1),
#                  test_inputs=rows[500:], test_labels=rows[500:].sum(dim=1))
# ```
#
# If your examples are [in a table](../docs/reference.md#from-a-table), it is one line:
# `task = lihr.Task.from_table("mine.csv", transform=shuffle)`.

# %% tags=["plan"]
# Your task goes here.
task = permutation_task("permutations", study.profile.permuted)

# %% [markdown]
# ## 2. Check the invariance
#
# `check_invariance` transforms every training input several times, and looks up the label of what comes out. If
# your transform leads outside your examples, give the task a `label` function to judge by.

# %%
print(task)
print(f"The first input is {task.text(task.train_inputs[0])}, of class {task.train_labels[0]}.")
print(f"{lihr.check_invariance(task):,} transformed inputs keep their label.")

# %% [markdown]
# Here is how it catches a tempting mistake. Swapping $a$ and $b$ is fine for addition, but permutations do not
# commute.

# %%
swapped = replace(permutation_task("swapped", 3), transform=lambda rows, _: rows[:, [2, 1, 0, 3]])
try:
    lihr.check_invariance(swapped)
except ValueError as error:
    print(error)

# %% [markdown]
# ## 3. Measure the leak
#
# LIHR mixes each input with a *partner*, a transformed copy of it. That copy may be a held-out input. If it
# reaches the model with its label, held-out accuracy means little. `lihr.leakage` counts how often that happens
# under each rule for partners.

# %%
rules = ["train", "orbit", "random"]
leaks = pd.DataFrame([{"partners": rule} | asdict(lihr.leakage(task, rule)) for rule in rules])
shares = ["Are held out", "Held-out inputs reached", "Keep the label", "Are the input itself"]
shown, formats = leaks.set_axis(["Partners", *shares], axis=1), dict.fromkeys(shares, "{:.1%}")
study.table("own_leakage", leaks, "20 partners for each training input.", "seed 0", shown, formats)

# %% [markdown]
# `orbit` takes whatever the transform gives: 30% of its partners are held-out inputs, and they cover the whole
# held-out set. The default, `train`, rejects such draws. `random` takes any training input, and is a control.
#
# ## 4. Train against baselines
#
# These are the settings of every run below, whatever your task is called. They start from those that the profile
# has for our example. To change one, write it between the braces, as in `{"lr": 1e-3}`.

# %% tags=["plan"]
usual = study.profile.config(replace(task, name="permutations"), "lihr_rand", seed).settings
names = ["layers", "width", "lr", "weight_decay", "batch_size", "max_steps", "eval_every"]
settings = {name: usual[name] for name in names} | {}
mixing = {
    "alpha": usual["alpha"],
    "sigma": usual["sigma"],
} | {}  # how far to mix; the weights' noise
print(f"Every method: {settings}\nLIHR: {mixing}")

# %% [markdown]
# Two controls are worth their time. Noise alone tells you whether the mixing matters, and random partners tell
# you whether your invariance does. Such differences are small, so the controls run only where the profile has
# several seeds. Outside a notebook, `lihr.sweep` does the same for a list of `lihr.RunConfig`.

# %% tags=["plan"]
arms = [
    lihr.Arm("weight_decay", "Weight decay", **settings),
    lihr.Arm("lihr_rand", "LIHR-RAND", **settings, **mixing),
]
if len(study.profile.seeds) > 1:
    arms.append(lihr.Arm("lihr_rand", "Noise only", **settings, **(mixing | {"alpha": 0})))
    arms.append(lihr.Arm("lihr_rand", "Random partners", **settings, **mixing, partners="random"))
runs = study.runs(task, arms)

# %%
figure, axes = plt.subplots(
    1, len(arms), figsize=(10, 3), sharex=True, sharey=True, layout="constrained"
)
for ax, (label, own) in zip(axes, runs.groupby("arm", sort=False), strict=True):
    lihr.plot_curves(own, ax=ax).set(title=label, xlim=(0, settings["max_steps"]))
    ax.get_legend().remove()
    ax.label_outer()
alt = "Held-out accuracy against steps, with a panel for each method and a line for each seed."
study.figure("own_curves", figure, runs, alt=alt)

# %% [markdown]
# A line is one seed, and it ends ten evaluations after it reaches 99%. The seeds of one method differ by more than
# the first three methods do, though only weight decay's lines dip sharply after they get there. Random partners do
# worse: two of three seeds miss 99% within the budget. So here a mix that keeps the label avoids harm, and we cannot
# say that it adds speed.

# %% tags=["hide-input"]
steps = lihr.summarize(runs, by=["arm"])
ours = runs[runs.arm == "LIHR-RAND"]
others = {label: own for label, own in runs.groupby("arm") if label != "LIHR-RAND"}
saved = pd.DataFrame([asdict(lihr.compare(ours, own)) for own in others.values()], list(others))
numbers = steps.join(saved.drop(columns="seeds").rename(columns={"text": "saved"}), on="arm")
shown = pd.DataFrame({"Method": steps.arm, "Steps to 99%": steps.text})
shown["Share of them that LIHR-RAND saves"] = numbers.saved
caption = "Mean ± standard deviation over seeds, and the saving with its 95% interval."
study.table("own_steps", numbers, caption, runs, shown)

# %% [markdown]
# ## 5. Measure the curvature
#
# The Hessian is the matrix of the loss's second derivatives. Its trace says how sharp a minimum is on the whole,
# and its largest eigenvalue how sharp it is in the worst direction. The tools need a model, a loss and some
# batches. In your script the model is `run.model()`. Here `study.measure` hands it to our function as
# `subject.model`, and stores what the function returns.

# %% tags=["plan"]
Subject = lihr.Subject


def curvature(subject: Subject, examples: int, probes: int) -> dict[str, float]:
    def loss_fn(model: nn.Module, batch: tuple) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    H = lihr.Hessian(subject.model, loss_fn, subject.batches(128, examples))
    trace, top = lihr.trace(H, probes), lihr.top_eigenvalues(H, rtol=0.01)
    return {"trace": trace.value, "stderr": trace.stderr, "top": float(top.values[0])}


effort = {"examples": sizes.examples, "probes": sizes.directions}
measured = study.measure(curvature, runs, columns=["trace", "stderr", "top"], **effort)

# %% tags=["hide-input"]
columns = {
    "trace": ("Trace", "{:,.0f}"),
    "top": ("Largest eigenvalue", "{:,.0f}"),
    "train_loss": ("Training loss", "{:.3f}"),
    "test_acc": ("Held-out accuracy", "{:.1%}"),
}
shown = pd.DataFrame({"Method": measured.arm.unique()})
for column, (title, form) in columns.items():
    shown[title] = lihr.summarize(measured, column, by=["arm"], format=form).text
numbers = measured[["arm", "seed", "step", *columns, "stderr"]]
caption = (
    "The Hessian on training inputs at each run's last step: mean ± standard deviation over seeds."
)
study.table("own_curvature", numbers, caption, measured, shown)

# %% [markdown]
# The trace is 5,264 under weight decay, 349 under LIHR and 294 under noise alone. So it is the noise that flattens
# the minimum. Read a trace beside the training loss, since a lower loss alone lowers it.
#
# ## 6. Your own method and model
#
# A model is a function from the task to a network, here a multilayer perceptron (MLP). A method is a function that
# adds to the gradient. Ours is a consistency penalty: it asks for the same logits on an input and on its partner.
# Both go wherever a built-in name goes. Edit either, and its runs are trained again; the others come from the store.


# %% tags=["plan"]
def mlp(task: lihr.Task) -> nn.Module:
    embed, hidden = nn.Embedding(task.vocab_size, 32), nn.Linear(task.length * 32, 256)
    return nn.Sequential(embed, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(256, task.num_classes))


def consistency(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, step: Any) -> None:
    logits = model(inputs)
    penalty = F.mse_loss(logits, model(step.draw_partners()))
    (F.cross_entropy(logits, labels) + penalty).backward()


on_mlp = {name: settings[name] for name in settings.keys() - {"layers", "width"}} | {"model": mlp}
rivals = [
    lihr.Arm("weight_decay", "Weight decay", **on_mlp),
    lihr.Arm("lihr_rand", "LIHR-RAND", **on_mlp, **mixing),
    lihr.Arm(consistency, "Consistency", **on_mlp),
]
race = study.runs(task, rivals)

# %%
alt = "Held-out accuracy of the MLP against steps, with a colour for each method and a line a seed."
study.figure("own_method_curves", lihr.plot_curves(race), race, alt=alt)

by_arm = dict(list(race.groupby("arm", sort=False)))
savings = [lihr.compare(own, by_arm["LIHR-RAND"]) for own in by_arm.values()]
numbers = lihr.summarize(race, by="arm").join(pd.DataFrame(savings)[["saving", "low", "high"]])
shown = pd.DataFrame({"Method": numbers.arm, "Steps to 99%": numbers.text})
shown["Share of LIHR-RAND's that it saves"] = pd.Series(savings)[numbers.arm != "LIHR-RAND"]
caption = (
    "The MLP: mean ± standard deviation, and the saving, paired by seed, with its 95% interval."
)
study.table("own_method", numbers, caption, race, shown)  # also as LaTeX, in tables/own_method.tex

# %% [markdown]
# The penalty reaches 99% sooner than LIHR under all three seeds, and saves 27% of its steps. But the interval runs from
# −15% to 54%, so three seeds do not settle it. A step of the penalty also costs two passes, where LIHR's costs one.
# All three methods have the transformer's settings, and none was tuned for the MLP.
#
# [The reference](../docs/reference.md#your-own-code) has the rest: an optimiser of your own, further metrics,
# TensorBoard, warm-up and schedules.
#
# ## 7. In a plain PyTorch loop
#
# This section and the next do without this project's trainer. LIHR is the two marked lines. Inside the `with`
# block the weights are noisy, and the model's embedding returns the mix of each input with a partner. The noise
# stays the same until the optimiser steps, so accumulated micro-batches share it.
#
# The task's transform serves here too: `batched=True` says that it takes a whole batch.

# %%
torch.manual_seed(seed)
model, few_steps = mlp(task), 10  # enough to see that it runs
optimizer = torch.optim.AdamW(model.parameters(), settings["lr"])
before = F.cross_entropy(model(task.train_inputs), task.train_labels).item()

# %%
held_out = task.test_inputs
regularise = lihr.LIHR(model, task.transform, **mixing, held_out=held_out, batched=True)  # 1
for _ in range(few_steps):
    optimizer.zero_grad()
    for batch in torch.randperm(len(task.train_inputs))[: settings["batch_size"]].chunk(2):
        x, y = task.train_inputs[batch], task.train_labels[batch]
        with regularise(x):  # 2
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y) / 2
            loss.backward()
    optimizer.step()

after = F.cross_entropy(model(task.train_inputs), task.train_labels).item()
print(f"In {few_steps} steps, the training loss went from {before:.2f} to {after:.2f}.")

# %% [markdown]
# ## 8. In a `transformers.Trainer` script
#
# An example is now a prompt followed by its answer, so the transform leaves the last token alone. A label of
# −100 means that a token is not scored.

# %%
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainingArguments


def dataset(prompts: torch.Tensor, answers: torch.Tensor) -> list[dict]:
    pairs = list(zip(prompts.tolist(), answers.tolist(), strict=True))[: sizes.examples]
    return [{"input_ids": [*x, y], "labels": [-100] * len(x) + [y]} for x, y in pairs]


def transform_prompt(tokens: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.cat([task.transform(tokens[:, :-1], generator), tokens[:, -1:]], dim=1)


shape = {
    "hidden_size": settings["width"],
    "intermediate_size": 4 * settings["width"],
    "num_attention_heads": usual["heads"],
}
shape["vocab_size"] = max(task.vocab_size, task.num_classes)  # an answer is a token too
llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=settings["layers"], **shape))

# %% [markdown]
# Write `lihr.LIHRTrainer` for `Trainer`, and give it the transform. No partner is ever one of `eval_dataset`.

# %%
with tempfile.TemporaryDirectory() as folder:
    trainer = lihr.LIHRTrainer(
        llama,
        TrainingArguments(
            folder, max_steps=few_steps, save_strategy="no", disable_tqdm=True, use_cpu=True
        ),
        train_dataset=dataset(task.train_inputs, task.train_labels),
        eval_dataset=dataset(task.test_inputs, task.test_labels),
        transform=transform_prompt,
        batched=True,
        **mixing,
    )
    trainer.remove_callback(PrinterCallback)
    outcome = trainer.train()
print(f"{outcome.global_step} steps, at a mean loss of {outcome.training_loss:.2f}.")

# %% [markdown]
# ## 9. A pretrained model, with LoRA
#
# Name a causal language model on the Hugging Face Hub, or a folder, and a task's `words` go through its own
# tokenizer. The answer is now several tokens, and counts only if all are right. LoRA (low-rank adaptation) freezes
# the model and trains small matrices beside it. Noise and decay reach those alone.
#
# SmolLM2-135M (Hugging Face, Apache 2.0) is a 270 MB download. To keep a CPU's work short, this section has a tiny
# task of its own: permutations of three things. If yours has `words`, pass it for `few`, with the printed settings.

# %% tags=["plan"]
few = permutation_task("permutations_lora", 3)
smol = {"model": "HuggingFaceTB/SmolLM2-135M"}
smol["revision"] = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
usual_lora = study.profile.config(few, "lihr_rand", seed, **smol).settings
names = ["lora_rank", "lora_alpha", "lr", "weight_decay", "sigma", "batch_size", "max_steps"]
lora = {name: usual_lora[name] for name in [*names, "eval_every"]} | {}
print(*(f"{name}={value}" for name, value in lora.items()), sep=", ")

try:
    tuned = study.runs(few, lihr.Arm("lihr_rand", "LIHR-RAND with LoRA", **smol, **lora), [seed])
except ValueError as error:
    tuned = None
    print(f"This section is skipped: {error}")

# %% tags=["hide-input"]
if tuned is not None:
    columns = {"step": "Step", "train_loss": "Training loss", "train_acc": "Training accuracy"}
    columns |= {"test_loss": "Held-out loss", "test_acc": "Held-out accuracy"}
    history = tuned.run.iloc[0].history.reindex(columns=list(columns))
    formats = {"Training accuracy": "{:.0%}", "Held-out accuracy": "{:.0%}"}
    formats |= {"Training loss": "{:.2f}", "Held-out loss": "{:.2f}"}
    caption = f"{smol['model']} under LIHR-RAND."
    study.table("own_lora", history, caption, tuned, history.rename(columns=columns), formats)

# %% [markdown]
# The model learns its 25 training pairs by heart, which shows that the fine-tuning works. It gets only 27% of the
# held-out pairs right: there are too few pairs to learn the rule from, or to compare methods on.
#
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains one seed in minutes. Then:
#
# - Paste the sums of digits into the task's cell in section 1, and run the notebook again.
# - Set `overrides = {"seeds": [0, 1, 2]}` to bring back the controls. Does their order hold at that size?
# - Add `lihr.Arm("lihr_rand", "Whole orbit", **settings, **mixing, partners="orbit")` to `arms`. How much does the
#   leak flatter it?
# - In section 6, give the penalty a weight of 0.1, or put your own idea in its place.
#
# [Your own model](../docs/your_model.md) lists what `LIHR` and `LIHRTrainer` take, and their limits.
