from collections import Counter

import pytest
import torch
from helpers import swap, task_with, tiny, train

import lihr_utils as lihr
from lihr_utils.methods import METHODS, grok_transfer
from lihr_utils.models import answers
from lihr_utils.models.transformer import Transformer
from lihr_utils.runs import trainer
from lihr_utils.tasks.modular import OPERATIONS, orbit
from lihr_utils.tasks.partners import same_label_partners, same_length_partners, train_partners


def as_set(rows):
    return set(map(tuple, rows.tolist()))


@pytest.mark.parametrize("fraction", [0.1, 0.5])
@pytest.mark.parametrize("name", OPERATIONS)
def test_train_partners_are_uniform_over_the_orbit_less_the_held_out_inputs(name, fraction):
    task, draws = lihr.modular_task(name, 13, fraction), 3000
    training = as_set(task.train_inputs[:, [0, 2]])
    for x in task.train_inputs[:4]:
        allowed = set(orbit(name, 13, int(x[0]), int(x[2]))) & training
        drawn = train_partners(task, x.repeat(draws, 1), torch.Generator().manual_seed(0))
        counts = Counter(map(tuple, drawn[:, [0, 2]].tolist()))
        assert set(counts) == allowed
        expected = draws / len(allowed)
        assert all(abs(count - expected) < 4.5 * expected**0.5 for count in counts.values())


def test_same_length_partners_are_uniform_over_the_training_inputs_of_a_length():
    task, draws = lihr.RunConfig(task="node_degree").build_task(), 6000
    rows = [tuple(row) for row in task.train_inputs.tolist()]
    for x in task.train_inputs[::700]:
        drawn = same_length_partners(task, x.repeat(draws, 1), torch.Generator().manual_seed(0))
        counts, gaps = Counter(map(tuple, drawn.tolist())), x.tolist().count(task.padding)
        assert set(counts) == {row for row in rows if row.count(task.padding) == gaps}
        expected = draws / len(counts)
        assert all(abs(count - expected) < 4.5 * expected**0.5 for count in counts.values())


def test_same_label_partners_are_uniform_over_the_training_inputs_of_a_label():
    task, draws = task_with(None), 3000
    for x, y in zip(task.test_inputs[:4], task.test_labels, strict=False):
        drawn = same_label_partners(task, x.repeat(draws, 1), torch.Generator().manual_seed(0))
        counts = Counter(map(tuple, drawn.tolist()))
        assert set(counts) == as_set(task.train_inputs[task.train_labels == y])
        expected = draws / len(counts)
        assert all(abs(count - expected) < 4.5 * expected**0.5 for count in counts.values())
    assert train(tiny(task=task, method="lihr_max", partners="same_label")).status == "censored"
    unseen = task_with(None, test_labels=task.test_labels + 7)
    assert torch.equal(same_label_partners(unseen, task.test_inputs, None), task.test_inputs)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_on_the_basic_operations_an_orbit_is_a_label_class_unless_the_label_is_zero(name):
    task = lihr.modular_task(name, 13)
    for x, y in zip(task.train_inputs, task.train_labels, strict=True):
        reached = set(orbit(name, 13, int(x[0]), int(x[2]))) & as_set(task.train_inputs[:, [0, 2]])
        assert reached == as_set(task.train_inputs[task.train_labels == y][:, [0, 2]]) or y == 0


def test_x_is_its_own_partner_where_every_draw_is_held_out():
    add = lihr.modular_task("add", 7)
    task = task_with(lambda x, generator: add.test_inputs[:1].expand_as(x))
    assert torch.equal(train_partners(task, task.train_inputs, None), task.train_inputs)


def rows_seen_in_training(config, monkeypatch):
    """Collect all that reaches the transformer, or GrokTransfer's MLP, outside evaluation."""
    seen = set()
    real_logits, real_transfer = answers.fast_logits, grok_transfer.transfer_embedding

    def logits(model: Transformer, tokens, partners=None, alpha=0.0):
        if model.training:
            seen.update(as_set(tokens), as_set(tokens if partners is None else partners))
        else:
            assert not torch.is_grad_enabled()
        return real_logits(model, tokens, partners, alpha)

    def transfer(factor, inputs, *rest):
        seen.update(as_set(inputs))
        return real_transfer(factor, inputs, *rest)

    monkeypatch.setattr(answers, "fast_logits", logits)
    monkeypatch.setattr(trainer, "transfer_embedding", transfer)
    train(config)
    return seen


@pytest.mark.parametrize(
    "changes",
    [{"method": method} for method in METHODS]
    + [{"method": "lihr_max", "task": task, "train_fraction": 0.5} for task in OPERATIONS]
    + [
        {"method": "lihr_rand", "partners": rule}
        for rule in ("random", "same_label", "same_length")
    ],
    ids=str,
)
def test_no_held_out_input_reaches_the_model_in_training(changes, monkeypatch):
    config = tiny(**changes)
    assert rows_seen_in_training(config, monkeypatch) == as_set(config.build_task().train_inputs)


def test_the_same_probe_sees_orbit_partners_leak(monkeypatch):
    config = tiny(method="lihr_rand", partners="orbit")
    held_out = as_set(config.build_task().test_inputs)
    assert len(rows_seen_in_training(config, monkeypatch) & held_out) > len(held_out) / 2


@pytest.mark.parametrize("name", OPERATIONS)
def test_leakage_agrees_with_a_count_over_all_orbits(name):
    task = lihr.modular_task(name, 13, 0.5)
    held_out = as_set(task.test_inputs[:, [0, 2]])
    moved = [g for a, _, b, _ in task.train_inputs.tolist() for g in orbit(name, 13, a, b)]
    report = lihr.leakage(task, "orbit", draws=200)
    assert report.held_out == pytest.approx(
        sum(g in held_out for g in moved) / len(moved), abs=0.02
    )
    assert report.held_out_reached == len(held_out & set(moved)) / len(held_out)
    assert report.same_label == 1
    assert lihr.leakage(task, "train").held_out == lihr.leakage(task, "random").held_out == 0
    assert lihr.leakage(task, "random").same_label < 0.2


def shift_a(inputs, generator):
    inputs[:, 0] = (inputs[:, 0] + 1) % 7
    return inputs


def test_a_changed_label_is_refused_with_a_counterexample_before_training(tmp_path):
    task = task_with(shift_a)
    with pytest.raises(ValueError, match=r"changes a label: \[\d, 7, \d, 8\] has label \d"):
        lihr.check_invariance(task)
    with pytest.raises(ValueError, match="changes a label"):
        train(tiny(task=task, method="lihr_rand"), tmp_path)
    assert not list(tmp_path.iterdir())
    assert torch.equal(task.train_inputs, lihr.modular_task("add", 7).train_inputs)


def test_a_check_that_could_judge_nothing_does_not_pass():
    def to_unknown(inputs, generator):
        return inputs[:, [0, 3, 2, 1]]

    with pytest.raises(ValueError, match="none can be judged"):
        lihr.check_invariance(task_with(to_unknown))
    labelled = task_with(to_unknown, label=lambda x: (x[:, 0] + x[:, 2]) % 7)
    assert lihr.check_invariance(labelled, draws=2) == 2 * len(labelled.train_inputs)
    assert lihr.check_invariance(task_with(swap)) > 0


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (None, "has no transform"),
        (lambda x, g: x[:, :3], "align token by token"),
        (lambda x, g: x + 20, "tokens run from 0"),
        (lambda x, g: x.float(), "tensor of token ids"),
        (lambda x, g: swap(x, None), "randomness from its second argument"),
    ],
)
def test_a_faulty_transform_is_named(transform, message):
    with pytest.raises(ValueError, match=message):
        train(tiny(task=task_with(transform), method="lihr_rand"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_inputs": [], "test_labels": []}, "test_inputs is empty"),
        ({"train_labels": [1, 2]}, "24 rows but train_labels has 2"),
        ({"test_inputs": [[1, 2], [3]]}, "rectangular"),
        ({"test_inputs": [[1, 2]], "test_labels": [0]}, "equally long"),
        ({"test_inputs": [[0.5] * 4], "test_labels": [0]}, "of one kind"),
        ({"test_inputs": [[0] * 4], "test_labels": [0.5]}, "whole numbers"),
        ({"train_inputs": [[a, 7, 0, 8] for a in range(7)], "train_labels": range(7)}, "overlap"),
        ({"vocab_size": 3}, "vocab_size=3"),
    ],
)
def test_faulty_task_data_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        task_with(swap, **changes)


@pytest.mark.parametrize("audit", [lihr.check_invariance, lihr.leakage])
def test_an_audit_needs_a_task_and_not_its_name(audit):
    with pytest.raises(ValueError, match="task='add': must be a Task"):
        audit("add")
