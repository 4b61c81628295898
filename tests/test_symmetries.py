"""Found groups are held to the full table, to closed forms, and to SymPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy.combinatorics import Permutation, PermutationGroup
from sympy.combinatorics.named_groups import AbelianGroup, DihedralGroup, SymmetricGroup

import lihr_utils as lihr
from lihr_utils.runs.progress import describe
from lihr_utils.symmetries.group import Group

SEEDS = st.integers(0, 2**31)


def task_of(table, fraction=0.7, seed=0):
    inputs = torch.cartesian_prod(*map(torch.arange, table.shape))
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(seed))
    train, test = inputs[order].tensor_split([int(fraction * len(inputs))])
    labels = torch.as_tensor(table)
    return lihr.Task(
        name="table",
        train_inputs=train,
        train_labels=labels[*train.T],
        test_inputs=test,
        test_labels=labels[*test.T],
    )


def keeps_every_label(found, table):
    inputs, labels = torch.cartesian_prod(*map(torch.arange, table.shape)), torch.as_tensor(table)
    moved = [each(inputs) for each in found.generators]
    moved.append(found.transform(inputs, torch.Generator().manual_seed(0)))
    return all(torch.equal(labels[*each.T], labels.flatten()) for each in moved)


def products(group):
    members = {member: index for index, member in enumerate(sorted(group.elements, key=tuple))}
    return np.array([[members[a * b] for b in members] for a in members])


GROUPS = {
    "S4": (products(SymmetricGroup(4)), 24),
    "D15": (products(DihedralGroup(15)), 30),
    "Z4 × Z6": (products(AbelianGroup(4, 6)), 48),  # its operands may swap too
}


@pytest.mark.parametrize(
    ("name", "order"),
    [("add", 23 * 23 * 22), ("mul", 2 * 22), ("div", 22), ("quad", 2 * 24), ("quad_asym", 2 * 24)],
)
def test_the_order_is_the_one_that_algebra_gives(name, order):
    task = lihr.modular_task(name, p=23, train_fraction=0.6)
    found = lihr.find_symmetries(task)
    assert (found.status, found.order) == ("found", order)
    inputs = torch.cat([task.train_inputs, task.test_inputs])
    for generator in found.generators:
        assert torch.equal(task.label(generator(inputs)), task.label(inputs))
        assert generator.confirmed > 5
    lihr.check_invariance(found.task)


@settings(max_examples=8)
@given(st.sampled_from(list(GROUPS)), SEEDS)
def test_a_groups_products_are_found_under_any_names(name, seed):
    (table, order), rng = GROUPS[name], np.random.default_rng(seed)
    rows, columns, labels = (rng.permutation(len(table)) for _ in range(3))
    table = labels[table[np.ix_(rows, columns)]]
    found = lihr.find_symmetries(task_of(table, 0.75, seed))
    assert found.order == order
    assert keeps_every_label(found, table)


@settings(max_examples=15)
@given(st.sampled_from([11, 12, 13]), st.floats(0.3, 0.95), st.integers(4, 17), SEEDS)
def test_no_found_map_changes_a_label_of_the_full_table(p, fraction, classes, seed):
    rng, (a, b) = np.random.default_rng(seed), np.mgrid[:p, :p]
    terms = [a, b, a * a, a * b, b * b, a**3, a * b * b]
    factors = rng.integers(p, size=7) * (rng.random(7) < 0.5)
    table = rng.integers(classes, size=p)[(a + np.tensordot(factors, terms, 1) + b * b) % p]
    assert keeps_every_label(lihr.find_symmetries(task_of(table, fraction, seed)), table)


@settings(max_examples=4)
@given(st.sampled_from([(19, 19), (20, 26)]), SEEDS)
def test_a_random_table_has_the_identity_alone(shape, seed):
    task = task_of(np.random.default_rng(seed).integers(19, size=shape), 0.9, seed)
    found = lihr.find_symmetries(task)
    assert (found.status, found.order, found.generators) == ("none found", 1, [])
    assert torch.equal(found.transform(task.test_inputs, torch.Generator()), task.test_inputs)


def test_too_few_examples_give_no_guess():
    found = lihr.find_symmetries(lihr.modular_task("quad", p=13, train_fraction=0.15))
    assert (found.status, found.order) == ("not enough evidence", 1)
    assert "not enough evidence" in repr(found)


def test_symbols_that_the_examples_cannot_tell_apart_are_not_exchanged():
    table = np.maximum(*np.mgrid[:24, :24])  # neighbouring rows differ in a few cells
    for seed in range(3):
        assert keeps_every_label(lihr.find_symmetries(task_of(table, 0.6, seed)), table)


@pytest.mark.parametrize("seed", [0, 1])
def test_no_orbit_holds_two_training_labels_even_if_one_is_mistyped(seed):
    task = task_of(np.add(*np.mgrid[:13, :13]) % 13, 0.7, seed)
    labels = task.train_labels.clone()
    labels[0] = (labels[0] + 1) % 13
    found = lihr.find_symmetries(replace(task, train_labels=labels))
    orbits = found.transform.orbit_of(task.train_inputs)
    assert len(torch.stack([orbits, labels]).unique(dim=1).T) == len(orbits.unique())


def test_held_out_labels_change_nothing():
    task = task_of(GROUPS["S4"][0])
    one, other = map(lihr.find_symmetries, [task, replace(task, test_labels=task.test_labels * 0)])
    assert one.order == 24
    assert repr(one) == repr(other)
    assert one.task.transform_fingerprint == other.task.transform_fingerprint


def test_a_users_candidates_are_confirmed_or_rejected():
    a, b = np.mgrid[:24, :24]
    table = np.random.default_rng(0).integers(24, size=(24, 24))[(a + b) % 24, b % 12]
    candidates = {
        "half a turn": lambda x: (x + 12) % 24,
        "a shear": lambda x: torch.stack([x[:, 0], (x[:, 0] + x[:, 1]) % 24], dim=1),
    }
    found = lihr.find_symmetries(task_of(table), candidates)
    assert [each.name for each in found.generators] == ["half a turn"]
    assert list(found.rejected) == ["a shear"]
    assert "different labels" in found.rejected["a shear"]


def test_bad_input_is_refused_with_its_cause():
    task = task_of(GROUPS["S4"][0])
    for arguments, cause in [
        (["add"], "must be a Task"),
        ([task, None, 1.5], "seed=1.5: must be a whole number"),
        ([task, [torch.neg]], "must be a dict"),
        ([task, {"mine": lambda x: x[0]}], "'mine' must return a tensor"),
        ([task, {"mine": lambda x: x // 2}], "'mine' must rearrange"),
        ([task_of(np.zeros((300, 4), dtype=int), 0.99)], "the limit is 256"),
        ([task_of(np.zeros((4, 4, 4), dtype=int))], "They vary in 3"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lihr.find_symmetries(*arguments)


@given(st.lists(st.permutations(range(9)), min_size=1, max_size=3), st.permutations(range(9)))
def test_the_group_agrees_with_sympys(generators, other):
    ours, theirs = Group(9), PermutationGroup([Permutation(each) for each in generators])
    for each in generators:
        ours.add(np.array(each))
    assert ours.order == theirs.order()
    assert ours.holds(np.array(other)) == theirs.contains(Permutation(other))


def test_too_loose_a_group_is_refused():
    group = Group(60)
    with pytest.raises(ValueError, match="too loose"):
        list(map(group.add, [np.roll(np.arange(60), 1), np.array([1, 0, *range(2, 60)])]))


def test_the_transform_is_uniform_over_an_orbit():
    found = lihr.find_symmetries(task_of(GROUPS["S4"][0]))
    drawn = found.transform(torch.tensor([[3, 5]] * 24_000), torch.Generator().manual_seed(0))
    counts = drawn.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24
    assert (counts - 1000).abs().max() < 4 * 1000**0.5


def test_found_orbits_are_no_leak_unless_they_come_from_another_split(tmp_path):
    found = lihr.find_symmetries(task_of(GROUPS["S4"][0]))
    borrowed = replace(task_of(GROUPS["S4"][0], seed=1), transform=found.transform)
    configs = [
        tiny(task=task, p=None, method="data_aug", partners="orbit", max_steps=1)
        for task in (found.task, borrowed)
    ]
    leaks = lihr.to_frame(lihr.sweep(configs, tmp_path, workers=1)).leak
    assert leaks[0] == 0
    assert leaks[1] == pytest.approx(0.3, abs=0.05)
    assert ["leaks" in describe(config) for config in configs] == [False, True]
