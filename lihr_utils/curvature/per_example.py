"""Trace probes at the layers' outputs, where each example can have its own.

If the loss couples no two examples, the trace is a sum over them. Their errors then cancel, and no
gradient in the weights is computed.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lihr_utils.curvature.estimate import probe_generator, signs
from lihr_utils.curvature.guards import uses_in_graph
from lihr_utils.curvature.hessian import Hessian, differentiated, finite
from lihr_utils.curvature.sites import Site, Watching

COUPLING_TOLERANCE = 1e-5


class ExampleProbes:
    """Probes batch after batch, until one does not allow it. The later ones are then not tried.

    Parameters in different `layers` never share a probe, so that each layer has its own share.
    """

    def __init__(self, H: Hessian, seed: int, layers: Mapping[Tensor, str] | None = None) -> None:
        self.H, self.seed, self.layers, self.allowed = H, seed, layers or {}, True

    def forms(self, batch: Any, probes: int, stream: str) -> np.ndarray | None:
        """Return vᵀHv by probe and parameter, with a bias's share counted to its weight."""
        forms = self._forms(batch, probes, stream) if self.allowed else None
        self.allowed = forms is not None
        return forms

    def _forms(self, batch: Any, probes: int, stream: str) -> np.ndarray | None:
        objective, generator = self.H._objective, probe_generator(self.H, self.seed, stream)
        with Watching(objective.parameters) as watching:
            loss = objective.loss(batch)
        sites = _sole_paths(loss, watching.sites)
        sites = [site for site in sites if len(set(map(self.layers.get, site.parameters))) == 1]
        covered = {weight for site in sites for weight in site.parameters}
        # Where most weights are left over, the sketch does more for them.
        if 2 * sum(weight.numel() for weight in covered) < self.H.shape[0]:
            return None
        # The others get one probe for the whole batch, in the same pass.
        rest = [weight for weight in objective.parameters if weight not in covered]
        inputs = [*(site.output for site in sites), *rest]
        multiply = differentiated(objective.gradient(loss, True, inputs), inputs)

        def shares(probe: Sequence[Tensor], product: Sequence[Tensor]) -> Tensor:
            return torch.stack(
                [(v * p).sum().to(self.H.device) for v, p in zip(probe, product, strict=True)]
            )

        product = multiply(probe := [site.draw(generator) for site in sites])
        if not _independent(sites, multiply, probe, product, generator):
            return None
        drawn = [] if rest else [shares(probe, product)]
        while len(drawn) < probes:
            probe = [site.draw(generator) for site in sites]
            probe += [signs(weight.shape, weight, generator) for weight in rest]
            drawn.append(shares(probe, multiply(probe)))
        index = {weight: i for i, weight in enumerate(objective.parameters)}
        forms = np.zeros((probes, len(index)))
        owners = [*(site.parameters[0] for site in sites), *rest]
        forms[:, [index[weight] for weight in owners]] = torch.stack(drawn).tolist()
        return finite(forms)


def _sole_paths(loss: Tensor, sites: list[Site]) -> list[Site]:
    """Drop the sites of a parameter that is tied, reused or penalised: it has other paths."""
    uses = uses_in_graph([loss])
    sites = [site for site in sites if uses[site.output.grad_fn]]
    calls = Counter(weight for site in sites for weight in site.parameters)
    # A gradient inside the loss reuses the transpose that Linear took, and not the weight itself.
    outputs = {site.output.grad_fn for site in sites}
    reused = {_source(node, outputs) for node, count in uses.items() if count > 1}
    leaves = {weight: get_gradient_edge(weight).node for weight in calls}
    once = {w for w, leaf in leaves.items() if calls[w] == uses[leaf] == 1 and leaf not in reused}
    return [site for site in sites if once.issuperset(site.parameters)]


def _source(node: Any, outputs: set[Any]) -> Any:
    """Follow a node of the graph back while it has one input, but not past a site's output."""
    while node not in outputs:
        if len(inputs := [each for each, _ in node.next_functions if each is not None]) != 1:
            break
        (node,) = inputs
    return node


def _independent(
    sites: list[Site],
    multiply: Callable[[list[Tensor]], Sequence[Tensor]],
    probe: list[Tensor],
    product: Sequence[Tensor],
    generator: torch.Generator,
) -> bool:
    """Scaling each example's probe must scale its product alike, and no other example's.

    Powers of two do so without rounding. This also catches an axis that is not the examples'.
    """
    count = probe[0].shape[sites[0].axis]
    order = torch.randperm(count, generator=generator, device=generator.device)
    scale = torch.ldexp(1.0 - 2 * (order % 2), order // 2 % 64)
    scales = [scale.to(s.output).view(-1, *[1] * (s.output.ndim - s.axis - 1)) for s in sites]
    scaled = multiply([v * s for v, s in zip(probe, scales, strict=True)])
    gaps = (
        torch.addcdiv(a, b, s, value=-1) for a, b, s in zip(product, scaled, scales, strict=True)
    )
    gap, size = (np.linalg.norm([x.norm().item() for x in parts]) for parts in (gaps, product))
    return bool(gap <= COUPLING_TOLERANCE * size)
