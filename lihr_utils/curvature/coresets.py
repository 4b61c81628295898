"""A Hessian over a few representative batches (the paper's Appendix A.4)."""

import numpy as np
import torch

from lihr_utils.checks import is_finite_number, whole_number
from lihr_utils.curvature.hessian import Hessian


def coreset(H: Hessian, fraction: float = 0.1, seed: int = 0) -> Hessian:
    """Cluster the batches by their loss with k-means, and keep the one nearest to each centre.

    A kept batch weighs as much as its whole cluster. The result is biased wherever batches of equal
    loss differ in curvature, and no standard error of an estimate from it includes that bias.
    """
    from scipy.cluster.vq import kmeans, vq

    if not isinstance(H, Hessian):
        raise ValueError(f"H is a {type(H).__name__}: a coreset needs a Hessian over batches.")
    if not is_finite_number(fraction) or not 0 < fraction <= 1:
        raise ValueError(f"fraction={fraction!r}: must be a number in (0, 1].")
    objective = H._objective
    # One pass, with the batches kept: a loader might deal them differently a second time.
    weights, batches = zip(*objective.weighted_batches(), strict=True)
    with objective.evaluating(), torch.no_grad():
        losses = np.array([float(objective.loss(batch)) for batch in batches])
    points = ((losses - losses.mean()) / (losses.std() or 1))[:, None]

    count = max(1, round(fraction * len(batches)))
    if count == len(batches):
        kept = list(zip(weights, batches, strict=True))
    else:
        centres, _ = kmeans(points, count, rng=np.random.default_rng(whole_number("seed", seed, 0)))
        clusters, distances = vq(points, centres)
        members = [np.flatnonzero(clusters == cluster) for cluster in np.unique(clusters)]
        kept = [(sum(weights[i] for i in m), batches[m[distances[m].argmin()]]) for m in members]
    return Hessian(
        objective.model,
        lambda model, pair: objective.loss_fn(model, pair[1]),
        kept,
        weight=lambda pair: pair[0],
        parameters=objective.parameters,
        check=H._unchecked,
    )
