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

from lihr_utils.curvature.control import amounts
from lihr_utils.curvature.estimate import probe_generator, signs
from lihr_utils.curvature.guards import uses_in_graph
from lihr_utils.curvature.hessian import Hessian, differentiated, finite
from lihr_utils.curvature.sites import Site, Watching, draw

COUPLING_TOLERANCE, MOST_DOUBLINGS = 1e-5, 24
FEWEST_PROBES_TO_CORRECT = 4
Parts = Sequence[Tensor]
Multiply = Callable[[Parts], Parts]


class ExampleProbes:
    """Probes batch after batch, until one does not allow it. The later ones are then not tried.

    Parameters in different `layers` never share a probe, so that each layer has its own share.
    The probes test for free what the Hessian's own check would, which runs only in case of `doubt`.
    """

    def __init__(self, H: Hessian, seed: int, layers: Mapping[Tensor, str] | None = None) -> None:
        self.H, self.seed, self.layers = H, seed, layers or {}
        self.allowed, self.doubt, self.must_repeat = True, False, H._unchecked

    def forms(self, batch: Any, probes: int, stream: str) -> np.ndarray | None:
        """Return vᵀHv by probe and parameter, with a bias's share counted to its weight."""
        forms = self._forms(batch, probes, stream) if self.allowed else None
        self.allowed = forms is not None
        if self.doubt:
            self.H._check_once()
        return forms

    def _forms(self, batch: Any, probes: int, stream: str) -> np.ndarray | None:
        objective, generator = self.H._objective, probe_generator(self.H, self.seed, stream)
        loss, sites = self._watch(batch)
        covered = {weight for site in sites for weight in site.parameters}
        # Where most weights are left over, the sketch does more for them.
        if 2 * sum(weight.numel() for weight in covered) < self.H.shape[0]:
            return None
        # The others get one probe for the whole batch, in the same pass.
        rest = [weight for weight in objective.parameters if weight not in covered]
        self.doubt |= bool(rest)
        inputs = [*(site.output for site in sites), *rest]
        gradient = objective.gradient(loss, True, inputs)
        multiply = differentiated(gradient, inputs)
        correcting = probes >= FEWEST_PROBES_TO_CORRECT
        slopes = [
            torch.zeros_like(site.output) if slope is None else slope.detach()
            for site, slope in zip(sites, gradient, strict=False)
        ]

        def sample(probe: Parts, product: Parts, scale: Any = 1.0) -> tuple[Any, ...]:
            along = _dots(sites, probe, slopes) / scale if correcting else None
            shared = zip(probe[len(sites) :], product[len(sites) :], strict=True)
            own = _dots(sites, probe, product) / scale**2
            return own, along, [(v * p).sum().item() for v, p in shared]

        if (first := self._test_coupling(sites, multiply, generator)) is None:
            return None
        samples = [] if rest else [sample(*each) for each in first[:probes]]
        del first
        while len(samples) < probes:
            probe = draw(sites, generator)
            probe += [signs(weight.shape, weight, generator) for weight in rest]
            samples.append(sample(probe, multiply(probe)))
        own, along, shared = map(np.array, zip(*samples, strict=True))
        if correcting:
            own -= _noise_along_gradients(sites, multiply, slopes, finite(own), along)
        index = {weight: i for i, weight in enumerate(objective.parameters)}
        forms = np.zeros((probes, len(index)))
        owners = [*(site.parameters[0] for site in sites), *rest]
        forms[:, [index[weight] for weight in owners]] = np.hstack([own.sum(axis=2), shared])
        return finite(forms)

    def _watch(self, batch: Any) -> tuple[Tensor, list[Site]]:
        """Return the loss and its usable sites. The first loss is taken twice, and must repeat."""
        objective = self.H._objective
        before = objective.loss(batch).item() if self.must_repeat else None
        with Watching(objective.parameters) as watching:
            loss = objective.loss(batch)
        self.doubt |= self.must_repeat and before != loss.item()
        self.must_repeat = False
        sites = _sole_paths(loss, watching.sites)
        return loss, [s for s in sites if len(set(map(self.layers.get, s.parameters))) == 1]

    def _test_coupling(
        self, sites: list[Site], multiply: Multiply, generator: torch.Generator
    ) -> list[tuple[Parts, Parts, Any]] | None:
        """Return the test's probes, products and scales, unless the loss couples examples.

        If it does not, and the Hessian is symmetric, uᵀ(Hv) = vᵀ(Hu) holds for each example alone.
        The examples' shares of v differ vastly in size, so that a weak coupling swamps the small
        ones. Rounding can fail that test too, and then an exact one decides, for one more product.
        """
        count, device = sites[0].output.shape[sites[0].axis], generator.device
        rank = torch.randperm(count, generator=generator, device=device)
        # With signs and powers of two alone, the two sides could be equal by chance.
        scale = 1 + torch.rand(count, generator=generator, device=device)
        scale *= 2 ** (rank * MOST_DOUBLINGS // max(count - 1, 1))
        u = draw(sites, generator)
        v = [site.scaled(x, scale) for site, x in zip(sites, draw(sites, generator), strict=True)]
        Hu, Hv = multiply(u), multiply(v)
        sizes = scale.cpu().double().numpy()
        forth, back = (_dots(sites, *pair).sum(axis=0) / sizes for pair in [(u, Hv), (v, Hu)])
        if not np.isfinite(forth + back).all():  # half precision has no room for such sizes
            self.doubt = True
            return [(u, Hu, 1.0)] if _independent(sites, multiply, u, Hu, generator) else None
        if not np.linalg.norm(forth - back) < COUPLING_TOLERANCE * np.linalg.norm(forth):
            self.doubt = True
            if not _independent(sites, multiply, u, Hu, generator):
                return None
        return [(u, Hu, 1.0), (v, Hv, sizes)]


def _dots(sites: list[Site], ones: Parts, others: Parts) -> np.ndarray:
    """Return inner products by site and example."""
    parts = [dots.to(sites[0].output.device) for dots in map(Site.dots, sites, ones, others)]
    return torch.stack(parts).cpu().double().numpy()


def _noise_along_gradients(
    sites: list[Site], multiply: Multiply, slopes: Parts, own: np.ndarray, along: np.ndarray
) -> np.ndarray:
    """Return a control variate for `own`, the forms by probe, site and example.

    Where a classifier is sure of an example, its Hessian is close to a·ggᵀ, with g its gradient.
    One product finds every example's a. And a·((gᵀv)² − ‖g‖²) has mean zero, whatever a is.
    """
    steps = list(map(Site.step, sites, slopes))
    squares, bend = _dots(sites, steps, slopes), _dots(sites, steps, multiply(steps)).sum(axis=0)
    if not np.isfinite(bend).all():  # it grows as the cube of the loss's scale
        return np.zeros_like(own)
    fourth_power = squares.sum(axis=0) ** 2
    a = np.divide(bend, fourth_power, out=0 * bend, where=fourth_power > np.finfo(float).tiny)
    excess = a * (along * along.sum(axis=1, keepdims=True) - squares)
    return amounts([1.0] * len(a), own.sum(axis=1).T, excess.sum(axis=1).T)[:, None, None] * excess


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
    multiply: Multiply,
    probe: Parts,
    product: Parts,
    generator: torch.Generator,
) -> bool:
    """Scaling each example's probe must scale its product alike, and no other example's.

    Powers of two do so without rounding. This also catches an axis that is not the examples'.
    """
    count = probe[0].shape[sites[0].axis]
    order = torch.randperm(count, generator=generator, device=generator.device)
    scale = torch.ldexp(1.0 - 2 * (order % 2), order // 2 % 64)
    scaled = multiply([site.scaled(v, scale) for site, v in zip(sites, probe, strict=True)])
    gaps = (a - s.scaled(b, 1 / scale) for s, a, b in zip(sites, product, scaled, strict=True))
    gap, size = (np.linalg.norm([x.norm().item() for x in parts]) for parts in (gaps, product))
    return bool(gap <= COUPLING_TOLERANCE * size)
