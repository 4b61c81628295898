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

COUPLING_TOLERANCE = 1e-5
FEWEST_EXAMPLES_FOR_SIGNS = 32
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

        def sample(probe: Parts, product: Parts) -> tuple[Any, ...]:
            along = _dots(sites, probe, slopes) if correcting else None
            shared = zip(probe[len(sites) :], product[len(sites) :], strict=True)
            return _dots(sites, probe, product), along, [(v * p).sum().item() for v, p in shared]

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
    ) -> list[tuple[Parts, Parts]] | None:
        """Return the test's probes that can serve again, with their products; None if it fails.

        If the loss couples no examples, and the Hessian is symmetric, uᵀ(Hv) = vᵀ(Hu) holds for
        each example alone. Their shares of v are scaled far apart, so that a weak coupling swamps
        the small ones. Rounding can fail that test too, and then an exact one decides.
        """
        count = sites[0].output.shape[sites[0].axis]
        # Signs can all miss the direction that couples a few examples. Normal numbers cannot.
        few = 1 < count < FEWEST_EXAMPLES_FOR_SIGNS
        u, v = draw(sites, generator, normal=few), draw(sites, generator, normal=few)
        # With powers of two alone, the two sides could be equal by chance.
        scale = 1 + torch.rand(count, generator=generator, device=generator.device)
        scale *= _powers_of_two(count, 24, generator)
        Hu, Hv = multiply(u), _under_scale(sites, multiply, v, scale)
        with np.errstate(all="ignore"):  # half precision has no room for such scales
            forth, back = _dots(sites, u, Hv).sum(axis=0), _dots(sites, v, Hu).sum(axis=0)
            agree = np.linalg.norm(forth - back) < COUPLING_TOLERANCE * np.linalg.norm(forth)
        if not agree:
            self.doubt = True
            if not _independent(sites, multiply, u, Hu, generator):
                return None
        return [] if few else [(u, Hu), (v, Hv)] if agree else [(u, Hu)]


def _powers_of_two(count: int, largest: int, generator: torch.Generator) -> Tensor:
    """Spread from 1 to 2^largest in a random order, with alternating signs."""
    rank = torch.randperm(count, generator=generator, device=generator.device)
    return (1 - 2 * (rank % 2)) * 2.0 ** (rank * largest // max(count - 1, 1))


def _under_scale(sites: list[Site], multiply: Multiply, probe: Parts, scale: Tensor) -> Parts:
    """Scale each example's share of the probe, multiply, and undo the scale."""
    product = multiply([site.scaled(v, scale) for site, v in zip(sites, probe, strict=True)])
    inverse = 1 / scale.double()
    return [site.scaled(x, inverse) for site, x in zip(sites, product, strict=True)]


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
    narrow = any(part.dtype == torch.float16 for part in probe)
    scale = _powers_of_two(probe[0].shape[sites[0].axis], 8 if narrow else 40, generator)
    again = _under_scale(sites, multiply, probe, scale)
    sizes = (
        (a.double().norm(), (a - b).double().norm()) for a, b in zip(product, again, strict=True)
    )
    return all(gap <= COUPLING_TOLERANCE * size < np.inf for size, gap in sizes)
