import numpy as np
import pytest
import torch
from helpers import assert_identical, swap, task_with, tiny, train

import lihr_utils as lihr
from lihr_utils.methods.optimizers import OPTIMIZERS, Weights
from lihr_utils.models.answers import hidden_weights
from lihr_utils.runs.building import initial_model
from lihr_utils.tasks.partners import PARTNER_RULES

LR, DECAY, SHAPES = 0.05, 0.7, [(6, 4), (4,), (5, 4)]


def trajectory(name, steps=6):
    """A hidden matrix, a hidden vector and an embedding, under gradients that are given."""
    random = np.random.default_rng(0)
    start = [random.normal(size=shape) for shape in SHAPES]
    gradients = [[random.normal(size=shape) for shape in SHAPES] for _ in range(steps)]
    weights = [torch.nn.Parameter(torch.tensor(w)) for w in start]
    stages = list(OPTIMIZERS[name](Weights(weights, weights[:2]), LR, DECAY))
    for step in gradients:
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = torch.tensor(gradient)
        for stage in stages:
            stage.step()
    return zip(
        start, zip(*gradients, strict=True), (w.detach().numpy() for w in weights), strict=True
    )


def plain_adamw(w, gradients, edit=lambda w, g: g):
    mean = square = 0
    for t, g in enumerate(gradients, start=1):
        g = edit(w, g)
        mean, square = 0.9 * mean + 0.1 * g, 0.98 * square + 0.02 * g**2
        w = w * (1 - LR * DECAY) - LR * mean / (1 - 0.9**t) / (
            np.sqrt(square / (1 - 0.98**t)) + 1e-8
        )
    return w


def test_grokfast_adds_twice_the_slow_gradient():
    for start, gradients, end in trajectory("grokfast"):
        slow = [
            sum(0.02 * 0.98 ** (t - s) * gradients[s] for s in range(t + 1))
            for t in range(len(gradients))
        ]
        amplified = [g + 2 * h for g, h in zip(gradients, slow, strict=True)]
        np.testing.assert_allclose(end, plain_adamw(start, amplified))


def test_ortho_grad_steps_across_the_weights_at_the_gradients_length():
    def across(w, g):
        rest = g - w * (w * g).sum() / (w * w).sum()
        return rest * np.linalg.norm(g) / np.linalg.norm(rest)

    for start, gradients, end in trajectory("ortho_grad"):
        np.testing.assert_allclose(end, plain_adamw(start, gradients, across))


def test_muon_moves_hidden_matrices_along_the_polar_factor_and_the_rest_as_adamw():
    (start, (gradient,), end), *others = trajectory("muon", steps=1)
    update = (start * (1 - LR * DECAY) - end) / (LR * 0.2 * 6**0.5)
    u, _, vt = np.linalg.svd(gradient, full_matrices=False)
    # Five Newton-Schulz steps leave the singular values between about 0.7 and 1.2.
    np.testing.assert_allclose(u.T @ update @ vt.T, np.eye(4), atol=0.35)
    for start, gradients, end in others:
        np.testing.assert_allclose(end, plain_adamw(start, gradients))


def test_norm_clip_is_lion_and_caps_hidden_rows_alone():
    for index, (w, gradients, end) in enumerate(trajectory("norm_clip")):
        momentum = 0
        for g in gradients:
            w, momentum = w - LR * np.sign(0.9 * momentum + 0.1 * g), 0.97 * momentum + 0.03 * g
            if index < 2:
                w = w * np.minimum(1, 2 / np.linalg.norm(w, axis=-1, keepdims=True))
        np.testing.assert_allclose(end, w)
    assert np.linalg.norm(end, axis=-1).max() > 2


def test_norm_clip_starts_rows_at_two_and_has_no_decay():
    config = tiny(optimizer="norm_clip")
    norms = torch.cat([w.norm(dim=-1).flatten() for w in initial_model(config).parameters()])
    assert {round(norm, 4) for norm in norms.tolist()} == {0, 2}
    assert config.settings["weight_decay"] == 0
    with pytest.warns(UserWarning, match="'norm_clip' ignores weight_decay=3"):
        assert config.replace(weight_decay=3).run_id == config.run_id


@pytest.mark.parametrize("settings", [{}, {"task": "text_add", "model": "qwen3"}], ids=str)
def test_hidden_weights_leave_out_the_embeddings_and_the_output_layer(settings):
    model = initial_model(tiny(method="grok_transfer", **settings))
    hidden = set(map(id, hidden_weights(model)))
    for name, weight in model.named_parameters():
        assert (id(weight) in hidden) != any(s in name for s in ("embed", "positions", "head")), (
            name
        )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimiser_learns_under_lihr_and_resumes_bit_for_bit(optimizer, tmp_path, device):
    config = tiny(method="lihr_rand", optimizer=optimizer, max_steps=10)
    whole = train(config, device=device)
    assert whole.history["train_loss"].iloc[-1] < whole.history["train_loss"].iloc[0]
    first = train(config.replace(max_steps=5), tmp_path, device)
    assert list(tmp_path.rglob("state.safetensors"))
    assert_identical(train(config, tmp_path, device), whole)
    assert first.model().head.weight.ne(whole.model().head.weight).any()


def test_init_std_scales_the_transformers_embeddings_alone():
    usual, small = (initial_model(tiny(init_std=std)).state_dict() for std in (None, 0.02))
    for name, weight in usual.items():
        factor = 0.02 if name.startswith(("embed", "positions")) else 1
        torch.testing.assert_close(small[name], weight * factor)
    assert tiny(init_std=1).run_id == tiny().run_id != tiny(init_std=0.02).run_id


@pytest.mark.parametrize("task", ["add", "quad", task_with(swap)], ids=str)
@pytest.mark.parametrize("rule", PARTNER_RULES)
def test_a_validation_split_never_shows_a_held_out_input(task, rule):
    whole, cut = (tiny(task=task, validation_fraction=f).build_task() for f in (None, 0.25))

    def rows(*tensors):
        return sorted(map(tuple, torch.cat(tensors).tolist()))

    assert rows(cut.train_inputs, cut.test_inputs) == rows(whole.train_inputs)
    assert len(cut.test_inputs) == len(whole.train_inputs) // 4
    inputs = cut.train_inputs.repeat(50, 1)
    drawn = PARTNER_RULES[rule](cut, inputs, torch.Generator().manual_seed(0))
    assert (drawn != inputs).any()
    assert not set(rows(drawn)) & set(rows(whole.test_inputs))
    assert bool(set(rows(drawn)) & set(rows(cut.test_inputs))) == (rule == "orbit")


def test_a_validation_run_scores_its_split_and_reopens(tmp_path):
    config = tiny(method="lihr_rand", validation_fraction=0.25)
    run, task = train(config, tmp_path), config.build_task()
    right = run.model()(task.test_inputs).argmax(dim=1) == task.test_labels
    assert run.history["test_acc"].iloc[-1] == right.double().mean()
    (loaded,) = lihr.load_runs(tmp_path)
    assert loaded.config.run_id == config.run_id != tiny(method="lihr_rand").run_id
