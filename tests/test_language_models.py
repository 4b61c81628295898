"""Language models in our loop, against the Hugging Face model called in the ordinary way."""

import math

import pytest
import torch
from helpers import assert_identical, sweep, tiny, train
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.methods import METHODS
from lihr_utils.profiles import load_profile
from lihr_utils.runs import measures
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.sizing import memory_needed, model_size
from lihr_utils.runs.subject import Subject
from lihr_utils.runs.trainer import Trainer
from lihr_utils.study.accuracies import of_run

CPU = torch.device("cpu")
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2}


def config_of(model="llama", **changes):
    sizes = {} if isinstance(model, str) else {"width": 128}
    return tiny(**{"task": "node_degree", "model": model, "init_std": 0.2} | sizes | changes)


def gradient(trainer):
    trainer.rule(trainer.next_step())
    return torch.cat([weight.grad.flatten() for weight in trainer.parameters])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("alpha", [0.0, 1e-30, 0.3, 1.0])
@pytest.mark.parametrize("name", ["llama", "qwen3", GPT2], ids=["llama", "qwen3", "gpt2"])
def test_a_padded_mixed_batch_equals_each_row_alone(name, alpha, side, device):
    """At α = 0, and at one too small to matter, the reference is the path through ids."""
    config = config_of(name)
    task, model = config.build_task(), initial_model(config).to(device)
    x = task.train_inputs[:6]
    gx = task.transformed(x, torch.Generator().manual_seed(0))
    assert len((x == task.padding).sum(dim=1).unique()) > 1
    embed, expected = model.lm.get_input_embeddings(), []
    for row, partner in zip(x.to(device), gx.to(device), strict=True):
        row, partner = (each[each != task.padding][None] for each in (row, partner))
        mixed = (1 - alpha) * embed(row) + alpha * embed(partner)
        given = {"input_ids": row} if alpha < 1e-9 else {"inputs_embeds": mixed}
        expected.append(model.lm(**given).logits[0, -1])
    if side == "right":
        order = (x == task.padding).byte().argsort(dim=1, stable=True)
        x, gx = x.gather(1, order), gx.gather(1, order)
    found, expected = model(x.to(device), gx.to(device), alpha), torch.stack(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    ours, theirs = (
        torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        for logits in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_a_published_configuration_gives_its_architecture():
    from transformers import OPTConfig

    published = OPTConfig(hidden_size=24, ffn_dim=8, num_hidden_layers=1, vocab_size=99, unread=1)
    table = initial_model(config_of(published)).lm.get_input_embeddings().weight.detach()
    assert table.shape == (99, 24)
    assert float(table.std()) == pytest.approx(0.2, rel=0.1)


def test_logits_are_computed_at_the_answer_alone():
    config, shapes = config_of(), []
    model = initial_model(config)
    model.lm.lm_head.register_forward_hook(lambda *call: shapes.append(call[2].shape[:2]))
    model(config.build_task().train_inputs[:5])
    assert shapes == [(5, 1)]


def test_tied_embeddings_are_perturbed_once_and_one_noise_serves_every_micro_batch():
    config = config_of(task="text_add", p=31, method="lihr_rand", sigma=0.1, micro_batch_size=4)
    trainer, seen = Trainer(config, CPU), []
    lm = trainer.model.lm
    assert lm.lm_head.weight is lm.get_input_embeddings().weight
    clean = lm.lm_head.weight.detach().clone()
    lm.lm_head.register_forward_hook(lambda head, *_: seen.append(head.weight.detach() - clean))
    gradient(trainer)
    assert len(seen) == 4
    assert all(torch.equal(noise, seen[0]) for noise in seen)
    assert float(seen[0].std()) == pytest.approx(0.1, rel=0.1)  # twice would give 0.141
    assert torch.equal(lm.lm_head.weight, clean)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["lihr_rand", "dropout"])
def test_gradient_checkpointing_reruns_layers_and_changes_no_gradient(method, lora, device):
    config, calls = config_of(method=method, **lora), []
    checkpointed = Trainer(config.replace(gradient_checkpointing=True), device)
    layer = checkpointed.model.lm.get_decoder().layers[0]
    layer.input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    torch.manual_seed(0)
    found = gradient(checkpointed)
    torch.manual_seed(0)
    torch.testing.assert_close(found, gradient(Trainer(config, device)), rtol=1e-3, atol=1e-5)
    assert len(calls) == 2


def test_bfloat16_computes_in_16_bits_at_the_noisy_weights_and_keeps_weights_in_32(device):
    config, kinds = config_of(method="lihr_rand", sigma=0.1), []
    trainer = Trainer(config.replace(precision="bfloat16"), device)
    trainer.model.lm.lm_head.register_forward_hook(lambda *call: kinds.append(call[2].dtype))
    found, exact = gradient(trainer), gradient(Trainer(config, device))
    without_noise = gradient(Trainer(config.replace(sigma=0), device))
    assert kinds == [torch.bfloat16]
    assert {weight.dtype for weight in trainer.parameters} == {torch.float32}
    assert (found - exact).norm() < 0.1 * exact.norm() < 0.3 * (without_noise - exact).norm()


def test_the_papers_small_decay_is_not_rounded_away_under_bfloat16():
    config = config_of("qwen3", task="text_add", precision="bfloat16", lr=5e-5, weight_decay=10)
    trainer = Trainer(config, CPU)
    unseen = trainer.model.lm.get_input_embeddings().weight[7]  # an operand out of domain
    before = unseen.norm().item()
    trainer.run()
    assert unseen.norm().item() / before == pytest.approx((1 - 5e-4) ** 20, rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_a_llama_and_a_raised_budget_continues_it(method, tmp_path, device):
    config = config_of(task="text_add", method=method, max_steps=10)
    train(config.replace(max_steps=5), tmp_path, device)
    continued = train(config, tmp_path, device)
    assert continued.history["train_loss"].iloc[-1] < continued.history["train_loss"].iloc[0]
    assert_identical(continued, train(config, device=device))


def test_a_stored_run_opens_with_its_model_and_its_answers(tmp_path):
    train(config_of(task="text_add", max_steps=60, lr=0.01), tmp_path)
    (run,) = lihr.load_runs(tmp_path)
    task, lm = run.config.build_task(), run.model().lm
    a, b = torch.meshgrid(torch.arange(14), torch.arange(14), indexing="ij")
    rows = torch.stack([a, torch.full_like(a, 14), b, torch.full_like(a, 15)], dim=-1)
    right = lm(rows.flatten(0, 1)).logits[:, -1].argmax(dim=1).view(14, 14) == (a + b) % 7
    answers = lihr.answers([run]).pivot(index="a", columns="b", values="correct")
    assert answers.to_numpy().tolist() == right.tolist()
    held_out = set(map(tuple, task.test_inputs[:, ::2].tolist()))
    parts = {
        "all": lambda a, b: max(a, b) < 7,
        "test": lambda a, b: (a, b) in held_out,
        "no_twin": lambda a, b: (a, b) in held_out and (b, a) in held_out,
        "ood": lambda a, b: max(a, b) >= 7,
        "ood_unshown": lambda a, b: max(a, b) >= 7 and (a % 7, b % 7) in held_out,
    }
    for name, within in parts.items():
        own = [float(right[i, j]) for i in range(14) for j in range(14) if within(i, j)]
        assert of_run(run)[name] == pytest.approx(sum(own) / len(own)), name
    assert of_run(run)["test"] == run.history["test_acc"].iloc[-1]
    values = measures.ood_sharpness(Subject(run.model(), run.config, CPU), 8, 8, 2, 0.4, 0.05, 0.01)
    assert values["error"] == pytest.approx(1 - of_run(run)["ood"])
    assert all(map(math.isfinite, values.values()))


def test_the_history_of_a_graph_run_scores_each_prompt_as_the_model_does_alone():
    config = config_of("qwen3", method="lihr_rand", partners="random")
    run, task = train(config), config.build_task()
    lm = run.model().lm
    logits = torch.stack([lm(x[x != task.padding][None]).logits[0, -1] for x in task.test_inputs])
    loss = F.cross_entropy(logits, task.test_labels).item()
    assert run.history["test_loss"].iloc[-1] == pytest.approx(loss, rel=1e-4)


def test_a_run_that_keeps_no_weights_stores_none(tmp_path):
    run = train(config_of(keep_weights=False), tmp_path)
    assert run.record
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_papers_models_have_their_published_sizes_and_fit_80_gb():
    paper = load_profile("paper", {"train_graphs": 40, "test_graphs": 1})
    assert model_size(paper.config("text_add", "sam", 0)).parameters == 1_235_814_400
    qwen = model_size(paper.config("max_flow", "sam", 0))
    assert qwen.frozen == 8_190_735_360
    # Rank 16 on q, o (4096 by 4096), k, v (by 1024) and three MLP matrices (by 12288).
    assert qwen.trainable == 36 * 16 * (2 * 8192 + 2 * 5120 + 3 * 16384)
    assert max(map(memory_needed, paper.language_configs())) < 70e9


@pytest.mark.parametrize("task", ["text_add", "max_flow"])
def test_a_model_too_large_for_the_machine_is_refused_before_training(task, monkeypatch, tmp_path):
    monkeypatch.setattr("lihr_utils.runs.preflight.memory_bytes", lambda device: 16e9)
    config = load_profile("paper", {"train_graphs": 4, "test_graphs": 1}).config(task, "sam", 0)
    with pytest.raises(ValueError, match=r"parameters this needs about \d+ GB.*`small` profile"):
        sweep([tiny(), config], tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"model_type": "lama"}, "no such kind of model"),
        (GPT2 | {"n_layers": 1}, "Did you mean 'n_layer'"),
        ({"model_type": "bert"}, "must be a causal language model"),
        ({"model_type": "rwkv"}, "cannot ignore padding"),
        (GPT2 | {"n_positions": 8}, "has 8 positions"),
        (GPT2 | {"vocab_size": 5}, "the task needs"),
    ],
)
def test_a_faulty_spec_is_refused_before_training(spec, message):
    with pytest.raises(ValueError, match=message):
        sweep([config_of(spec, init_std=None)])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows, generator: rows[:, 1:], "must align token by token"),
        (lambda rows, generator: rows.flip(1), "changes a length"),
        (lambda rows, generator: rows.roll(1, dims=0).where(rows > 0, 0), "changes a label"),
    ],
)
def test_a_transform_that_changes_a_length_or_a_label_is_refused(transform, message, tmp_path):
    task = lihr.Task(
        name="padded",
        train_inputs=[[0, 1, 2], [0, 2, 1], [0, 2, 2]],
        train_labels=[0, 1, 2],
        test_inputs=[[1, 1, 1]],
        test_labels=[0],
        transform=transform,
        padding=0,
    )
    with pytest.raises(ValueError, match=message):
        sweep([tiny(task=task, model="llama", method="lihr_rand")], tmp_path)
    assert not list(tmp_path.iterdir())
