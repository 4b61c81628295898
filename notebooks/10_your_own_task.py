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
# LIHR asks one thing of you: a function that changes an example and keeps its label.
#
# **The question:** would it help on *your* task? Here is the whole way to an answer, on one that the
# paper does not have: products in the permutation group $S_n$. We define it, check it, train it against
# baselines and measure its curvature. Then we take LIHR out of this project, into a plain PyTorch loop
# and a `transformers.Trainer`, and end on a pretrained model.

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
from itertools import permutations

import torch
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.models.pretrained import ModelUnavailableError
from lihr_utils.report import curvature_tables, language_tables, tables
from lihr_utils.report.plots import held_out_curves
from lihr_utils.report.summaries import compare
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.runs.subject import Subject
from lihr_utils.study.grid import Arm
from lihr_utils.study.study import Study

study = Study(profile, overrides, train, device, workers, results, fresh_since, backend)
sizes, seed = study.profile.curvature, study.profile.seeds[0]

# %% [markdown]
# ## 1. Define the task
#
# An input is the four tokens `a after b =`, and its label is the permutation $a \circ b$. For any
# permutation $g$,
#
# $$(a \circ g) \circ (g^{-1} \circ b) = a \circ b,$$
#
# so that is our transformation. It takes its randomness from the generator that it is handed, which
# keeps runs repeatable. The `words` are needed only by the pretrained model at the end.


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


task = permutation_task("permutations", study.profile.permuted)
print(task)
print(task.text(task.train_inputs[0]), task.words[task.train_labels[0]])

# %% [markdown]
# ## 2. Check the invariance
#
# `check_invariance` transforms every training input, and looks up the label of what comes out. Try it
# on a tempting mistake too. Swapping $a$ and $b$ is fine for addition, but permutations do not commute.

# %%
print(f"{lihr.check_invariance(task):,} transformed inputs keep their label.")

data = ("train_inputs", "train_labels", "test_inputs", "test_labels", "words")
swapped = lihr.Task(
    name="swapped",
    transform=lambda rows, generator: rows[:, [2, 1, 0, 3]],
    **{field: getattr(task, field) for field in data},
)
try:
    lihr.check_invariance(swapped)
except ValueError as error:
    print(error)

# %% [markdown]
# ## 3. Measure the leak
#
# A transformed training input may be a held-out one. If it arrives with its label, held-out accuracy
# means little. `lihr.leakage(task, partners)` says how often that happens; the default rule, `train`,
# rejects such draws.

# %%
caption = "What each rule for partners shows the model, over 20 draws for each training input."
study.table("own_leakage", tables.leakage_table([task], draws=20), caption, "seed 0")

# %% [markdown]
# ## 4. Sweep against baselines
#
# In a script of your own, this step is
#
# ```python
# configs = [lihr.RunConfig(task=task, method=m, seed=s) for m in methods for s in seeds]
# runs = lihr.sweep(configs, store="my-runs")
# ```
#
# Here the sizes come from the profile. Two controls are worth their time: noise alone tells you whether
# the mixing matters, and random partners tell you whether your invariance does. Such differences are
# small, so the controls run only where the profile has several seeds.

# %% tags=["plan"]
weight_decay, lihr_rand = Arm("weight_decay"), Arm("lihr_rand")
controls = [
    Arm("lihr_rand", "Noise only", alpha=0),
    Arm("lihr_rand", "Random partners", partners="random"),
]
if len(study.profile.seeds) == 1:
    controls = []
grid = study.grid([task], [weight_decay, *controls, lihr_rand])
study.run("10", grid)
study.figure("own_curves", held_out_curves(grid, task), grid)
study.say(
    *(
        compare(lihr_rand.label, grid.runs(task, lihr_rand), arm.label, grid.runs(task, arm))
        for arm in (weight_decay, *controls)
    )
)

# %% [markdown]
# ## 5. Measure the curvature
#
# The Hessian tools need a model, a loss and some batches. In your script the model is `run.model()`;
# `Measurement` fetches it for us, and stores what the function returns.


# %% tags=["plan"]
def curvature(subject: Subject, examples: int, probes: int) -> dict[str, float]:
    def loss_fn(model: nn.Module, batch: tuple) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    H = lihr.Hessian(subject.model, loss_fn, subject.batches(128, examples))
    trace, top = lihr.trace(H, probes), lihr.top_eigenvalues(H, rtol=0.01)
    return {"trace": trace.value, "stderr": trace.stderr, "top": float(top.values[0])}


settings = {"examples": sizes.examples, "probes": sizes.directions}
wanted = {
    arm.label: [Measurement(curvature, run, **settings) for run in grid.runs(task, arm)]
    for arm in grid.arms
}
measured = study.measure("10", [each for group in wanted.values() for each in group])
columns = {"test_acc": "Held-out accuracy", "train_loss": "Training loss", "trace": "Trace"}
columns |= {"stderr": "Its standard error", "top": "λmax"}
study.table(
    "own_curvature",
    curvature_tables.by_model({name: measured.of(own) for name, own in wanted.items()}, columns),
    "The Hessian on training inputs, at each run's last step. A lower loss alone flattens it.",
    measured,
)

# %% [markdown]
# ## 6. In a plain PyTorch loop
#
# This section and the next do without this project's trainer. LIHR is the two marked lines. Inside the `with` block the
# weights are noisy, and the model's embedding returns the mix of each input with a partner. The noise
# stays the same until the optimiser steps, so accumulated micro-batches share it.
#
# Outside a `Task`, the transform gets one example at a time. Ours works on one row as well as on many.

# %%
torch.manual_seed(seed)
config = study.profile.config(task, "lihr_rand", seed)
width, steps = config.width, 10  # enough to see that it runs
model = nn.Sequential(
    nn.Embedding(task.vocab_size, width),
    nn.Flatten(),
    nn.Linear(task.length * width, 4 * width),
    nn.GELU(),
    nn.Linear(4 * width, task.num_classes),
)
optimizer = torch.optim.AdamW(model.parameters(), config.lr)
before = F.cross_entropy(model(task.train_inputs), task.train_labels).item()

regularise = lihr.LIHR(model, task.transform, alpha=0.2, sigma=0.01, held_out=task.test_inputs)  # 1
for _ in range(steps):
    optimizer.zero_grad()
    for rows in torch.randperm(len(task.train_inputs))[: config.batch_size].chunk(2):
        x, y = task.train_inputs[rows], task.train_labels[rows]
        with regularise(x):  # 2
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y) / 2
            loss.backward()
    optimizer.step()

after = F.cross_entropy(model(task.train_inputs), task.train_labels).item()
print(f"In {steps} steps, the training loss went from {before:.2f} to {after:.2f}.")

# %% [markdown]
# ## 7. In a `transformers.Trainer` script
#
# Write `lihr.LIHRTrainer` for `Trainer`, and give it the transform. An example is now a prompt followed
# by its answer, so the transform leaves the last token alone. Partners stay out of `eval_dataset`.

# %%
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainingArguments


def dataset(prompts: torch.Tensor, answers: torch.Tensor) -> list[dict]:
    pairs = list(zip(prompts.tolist(), answers.tolist(), strict=True))[: sizes.examples]
    return [{"input_ids": [*x, y], "labels": [-100] * len(x) + [y]} for x, y in pairs]


def transform_prompt(tokens: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.cat([task.transform(tokens[:-1], generator), tokens[-1:]])


shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": config.heads}
llama = LlamaForCausalLM(
    LlamaConfig(vocab_size=task.vocab_size, num_hidden_layers=config.layers, **shape)
)
with tempfile.TemporaryDirectory() as folder:
    trainer = lihr.LIHRTrainer(
        llama,
        TrainingArguments(
            folder, max_steps=steps, save_strategy="no", disable_tqdm=True, use_cpu=True
        ),
        train_dataset=dataset(task.train_inputs, task.train_labels),
        eval_dataset=dataset(task.test_inputs, task.test_labels),
        transform=transform_prompt,
    )
    trainer.remove_callback(PrinterCallback)
    outcome = trainer.train()
print(f"{outcome.global_step} steps, at a mean loss of {outcome.training_loss:.2f}.")

# %% [markdown]
# ## 8. A pretrained model, with LoRA
#
# Name a causal language model on the Hugging Face Hub, or a folder, and the task's `words` go through
# its own tokenizer. Before training, $x$ and $gx$ are checked to align under it. The answer is now several
# tokens, and counts only if all are right. Noise and decay reach the adapters alone.
#
# SmolLM2-135M (Hugging Face, Apache 2.0) is a 270 MB download. To keep a CPU's work short we use $S_3$.
# Its 25 training pairs show that the fine-tuning works, and are too few to compare methods.

# %% tags=["plan"]
few = permutation_task("permutations_lora", 3)
smol = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "revision": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
}
fine_tune = study.grid([few], [Arm("lihr_rand", "LIHR-RAND with LoRA", **smol)], [seed])
try:
    study.run("10_lora", fine_tune)
except ModelUnavailableError as error:
    study.say(f"This section is skipped: {error}")
else:
    (run,) = fine_tune.runs(few, fine_tune.arms[0])
    history = language_tables.history_table(run)
    study.table("own_lora", history, f"{smol['model']} on S₃, under LIHR-RAND.", fine_tune)

# %% [markdown]
# ## Something to try
#
# In the first cell, set `profile = "quick"`, which trains one seed in minutes. Then:
#
# - Set `overrides = {"seeds": [0, 1, 2]}` to bring back the controls. Does their order hold at that size?
# - Replace `permutation_task` by your own: rows of token ids, a class for each, and a transform.
# - Add `Arm("lihr_rand", "Whole orbit", partners="orbit")` to the sweep. How much does the leak flatter it?
# - Let the transform use only $g$ that swap two elements. Does a smaller set still help?
#
# [Your own model](../docs/your_model.md) lists what `LIHR` and `LIHRTrainer` take, and their limits.
