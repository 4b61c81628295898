"""Predictors that understand nothing, to set a model's accuracy against."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from lihr_utils.tasks.graphs import GraphTask
from lihr_utils.tasks.task import Task
from lihr_utils.tasks.text import TextArithmetic


def trivial_predictions(task: Task) -> dict[str, Tensor]:
    """Give each predictor's labels for the training inputs, followed by the held-out ones."""
    rows = torch.cat([task.train_inputs, task.test_inputs])

    def commonest_by(keys: Sequence[Hashable]) -> Tensor:
        counts: dict[Hashable, Counter[int]] = defaultdict(Counter)
        for key, label in zip(keys, task.train_labels.tolist(), strict=False):
            counts[key][label] += 1
        best = {key: each.most_common(1)[0][0] for key, each in counts.items()}
        majority = int(task.train_labels.bincount().argmax())
        return torch.tensor([best.get(key, majority) for key in keys])

    found = {"Majority class": commonest_by([None] * len(rows))}
    if isinstance(task, TextArithmetic):
        pair: Callable[[list[int]], Hashable] = frozenset if task.commutes else tuple
        found["Memoriser"] = commonest_by([pair(operands) for operands in rows[:, ::2].tolist()])
    if isinstance(task, GraphTask):
        graphs, queries = zip(*map(task.read, rows), strict=True)
        sizes = [(len(graph), graph.number_of_edges()) for graph in graphs]
        found["Commonest for the node and edge count"] = commonest_by(sizes)
        if task.name == "max_flow":
            degrees = (map(graph.degree, q) for graph, q in zip(graphs, queries, strict=True))
            found["min(deg s, deg t)"] = torch.tensor(list(map(min, degrees)))
        if task.name == "cycle_check":
            found["Edges ≥ nodes"] = torch.tensor([int(edges >= nodes) for nodes, edges in sizes])
    return found
