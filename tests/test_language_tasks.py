"""Text and graph tasks, judged from their prompts by plain arithmetic and by networkx."""

import re
from collections import Counter

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lihr_utils as lihr
from lihr_utils.tasks.batches import draw_batch
from lihr_utils.tasks.graphs import QUESTIONS, graph_task
from lihr_utils.tasks.partners import train_partners
from lihr_utils.tasks.text import GROUPS, TEXT_OPERATIONS, text_task
from lihr_utils.tasks.trivial import trivial_predictions

SEEDS = st.integers(0, 2**32)
FORMULAS = {
    "text_add": lambda a, b, p: a + b,
    "text_sub": lambda a, b, p: a - b,
    "text_mul": lambda a, b, p: a * b,
    "text_div": lambda a, b, p: a * pow(b, -1, p),
    "text_quad": lambda a, b, p: a * a + a * b + b * b,
    "text_quad_asym": lambda a, b, p: a * a + a * b + b * b + a,
}
NETWORKX = {
    "node_degree": lambda graph, node: graph.degree(node),
    "shortest_distance": lambda graph, s, t: (
        nx.shortest_path_length(graph, s, t) if nx.has_path(graph, s, t) else "unreachable"
    ),
    "triangle_count": lambda graph: sum(len(c) == 3 for c in nx.enumerate_all_cliques(graph)),
    "max_flow": nx.maximum_flow_value,
    "cycle_check": lambda graph: "yes" if nx.cycle_basis(graph) else "no",
}


def parse(prompt):
    size, edges, question = re.fullmatch(r"(\d+) nodes, edges:((?: \d-\d)*) (.+):", prompt).groups()
    graph = nx.empty_graph(int(size))
    graph.add_edges_from(((int(e[0]), int(e[2])) for e in edges.split()), capacity=1)
    assert len(graph) == int(size)
    return graph, [int(node) for node in re.findall(r"\d", question)]


def generator(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", QUESTIONS)
@given(seed=SEEDS)
def test_a_graphs_label_is_that_of_networkx_before_and_after_relabelling(name, seed):
    task = graph_task(name, 3, 1, seed)
    rows, labels = task.train_inputs[:5], task.train_labels[:5]
    moved = task.transformed(rows, generator(seed))
    assert torch.equal(task.label(moved), labels)
    for x, gx, label in zip(rows, moved, labels, strict=True):
        (graph, query), (image, moved_query) = parse(task.text(x)), parse(task.text(gx))
        assert str(NETWORKX[name](graph, *query)) == task.words[label]
        assert str(NETWORKX[name](image, *moved_query)) == task.words[label]
        assert nx.is_isomorphic(graph, image)


def test_relabelling_is_uniform_over_the_permutations_of_the_nodes():
    task = graph_task("node_degree", 40, 1, 0)
    rigid = next(
        row
        for row in task.train_inputs
        if len(graph := parse(task.text(row))[0]) == 5 and graph.number_of_edges() > 6
    )
    # Edges keep their places, so each of the 5! permutations writes this graph differently.
    _, counts = task.transformed(rigid.repeat(12_000, 1), generator(0)).unique(
        dim=0, return_counts=True
    )
    assert len(counts) == 120
    assert 60 < counts.min() <= counts.max() < 145


def test_graphs_are_split_whole_and_asked_about_every_pair():
    task = graph_task("max_flow", 30, 20, 0)
    seen = []
    for (rows, _), count in zip(task.splits.values(), (30, 20), strict=True):
        graphs = (parse(task.text(row))[0] for row in rows)
        asked = Counter((len(g), frozenset(map(frozenset, g.edges))) for g in graphs)
        assert len(asked) == count
        assert all(times == n * (n - 1) // 2 for (n, _), times in asked.items())
        seen.append(set(asked))
    assert not seen[0] & seen[1]


def test_twins_are_the_graphs_that_are_isomorphic_to_a_training_graph():
    task = graph_task("cycle_check", 60, 60, 0)
    train, test = ([parse(task.text(row))[0] for row in rows] for rows, _ in task.splits.values())
    expected = [not any(nx.is_isomorphic(g, h) for h in train) for g in test]
    assert task.without_twin.tolist() == expected
    assert 0 < sum(expected) < len(expected)


@pytest.mark.parametrize("name", TEXT_OPERATIONS)
@given(seed=SEEDS, p=st.sampled_from([5, 7, 11]), group=st.sampled_from(GROUPS))
def test_an_arithmetic_label_is_what_the_prompt_says(name, seed, p, group):
    task = text_task(name, p, 0.5, seed, group)
    moved = task.transformed(task.train_inputs, generator(seed))
    for rows, labels in [*task.splits.values(), (moved, task.train_labels)]:
        for row, label in zip(rows, labels, strict=True):
            a, _, b, *_, modulus, _ = task.text(row).split()
            assert len(a) == len(b)
            assert FORMULAS[name](int(a), int(b), p) % int(modulus) == int(task.words[label])


def test_out_of_domain_is_every_pair_with_a_large_operand():
    pairs = text_task("text_add", 7, 0.5, 0, "literal").splits["ood"][0][:, [0, 2]].tolist()
    assert sorted(pairs) == [[a, b] for a in range(14) for b in range(14) if max(a, b) >= 7]


def test_only_the_lifted_group_leaves_the_domain_and_it_shows_no_lift_of_a_held_out_pair():
    for group, largest in (("literal", 10), ("lifted", 21)):
        task = text_task("text_add", 11, 0.5, 0, group)
        pairs = train_partners(task, task.train_inputs.repeat(20, 1), generator(0))[:, [0, 2]]
        assert pairs.max() == largest
        training = set(map(tuple, task.train_inputs[:, [0, 2]].tolist()))
        assert set(map(tuple, (pairs % 11).tolist())) <= training
        assert lihr.leakage(task, "orbit").held_out == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("name", "on_all_pairs"), [("text_add", 0.75), ("text_sub", 0.51)])
def test_a_memoriser_scores_what_the_papers_baselines_do(name, on_all_pairs):
    task = text_task(name, 97, 0.5, 0, "literal")
    right = trivial_predictions(task)["Memoriser"] == torch.cat(
        [task.train_labels, task.test_labels]
    )
    held_out = right[len(task.train_labels) :].double()
    assert right.double().mean() == pytest.approx(on_all_pairs, abs=0.01)
    assert held_out[task.without_twin].mean() < 0.02
    assert held_out[~task.without_twin].all()


def test_the_shortcuts_on_graphs_are_what_their_names_say():
    for name, predictor, rule in (
        ("max_flow", "min(deg s, deg t)", lambda g, s, t: min(g.degree(s), g.degree(t))),
        ("cycle_check", "Edges ≥ nodes", lambda g: int(g.number_of_edges() >= len(g))),
    ):
        task = graph_task(name, 10, 10, 0)
        read = [parse(task.text(row)) for row in torch.cat([task.train_inputs, task.test_inputs])]
        found = trivial_predictions(task)
        assert found[predictor].tolist() == [rule(graph, *query) for graph, query in read]
        counts = Counter(task.train_labels.tolist())
        assert counts[int(found["Majority class"].unique())] == max(counts.values())


def test_a_batch_of_graphs_runs_from_short_to_long():
    task = graph_task("node_degree", 20, 1, 0)
    batch = draw_batch(task, 32, 0, 0)
    lengths = [len(task.text(row).split()) for row in task.train_inputs[batch]]
    assert len(batch.unique()) == 32
    assert lengths == sorted(lengths) != lengths[::-1]
