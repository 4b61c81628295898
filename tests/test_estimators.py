"""The estimators on matrices whose answers are known."""

import math

import numpy as np
import pytest
import torch
from helpers import approx, mean_square
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

import lihr_utils as lihr
from lihr_utils.curvature import estimate as estimate_module
from lihr_utils.curvature import traces
from lihr_utils.curvature.control import corrected
from lihr_utils.curvature.estimate import sign_probes
from lihr_utils.curvature.hessian import Dense

ESTIMATORS = [lihr.trace, lihr.hutchinson, lihr.hutchpp]
NEGATIVE = -torch.tensor([[2.0, 1.0], [1.0, 2.0]])


def gaussian(size, seed=0):
    return torch.randn(
        size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )


def wishart(size, spikes=()):
    Z = gaussian(size)
    return Z @ Z.T / size + torch.diag(torch.tensor([*spikes] + [0.0] * (size - len(spikes))))


def rotated(values):
    Q = torch.linalg.qr(gaussian(len(values), seed=1)).Q
    return Q @ torch.diag(torch.as_tensor(values, dtype=torch.float64)) @ Q.T


MATRICES = {
    "wishart": wishart(100),
    "spiked": wishart(100, (5.0, 4.0, 3.0)),
    "spikes off the axes": rotated([100.0, 50, 20] + [1.0] * 97),
}


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_two_standard_errors_cover_the_truth_and_are_not_inflated(estimator, matrix):
    A = MATRICES[matrix]
    estimates = [estimator(A, probes=32, seed=seed) for seed in range(500)]
    errors = torch.tensor([each.value for each in estimates]) - A.trace()
    stderrs = torch.tensor([each.stderr for each in estimates])
    assert (errors.abs() <= 2 * stderrs).double().mean() >= 0.88
    assert stderrs.square().mean().sqrt() == approx(errors.std(), rel=0.15)
    assert abs(errors.mean()) < 4 * errors.std() / 500**0.5


def batched(matrices):
    """A Hessian whose batches have these matrices, at the price of a product with each."""
    H = Dense(sum(matrices) / len(matrices))
    H._batch_count = len(matrices)
    H._map_batches = lambda work, _: [(1.0, work(i, A.mv)) for i, A in enumerate(matrices)]
    return H


def spiked_batches(count):
    shared = rotated([300.0, 200, 100, -50] + [0.0] * 296)
    return [shared + (gaussian(300, 7 + i) + gaussian(300, 7 + i).T) / 30 for i in range(count)]


@pytest.mark.parametrize("probes", [4, 32])
def test_the_sketch_cuts_the_error_without_bias_and_keeps_the_coverage(probes, monkeypatch):
    monkeypatch.setattr(traces, "as_operator", lambda H: H)
    H, seeds = batched(spiked_batches(4)), 500
    estimates = [lihr.trace(H, probes, seed, sketch=6) for seed in range(seeds)]
    errors = torch.tensor([each.value for each in estimates]) - H.matrix.trace()
    stderrs = torch.tensor([each.stderr for each in estimates])
    assert errors.mean().abs() < 3.5 * errors.std() / math.sqrt(seeds)
    assert (errors.abs() <= 2 * stderrs).double().mean() >= 0.88
    assert errors.std() < 0.2 * lihr.trace(H, 256, sketch=0).stderr * math.sqrt(256 / probes)


def test_a_first_batch_unlike_the_others_does_no_harm(monkeypatch):
    monkeypatch.setattr(traces, "as_operator", lambda H: H)
    H = batched([rotated([3000.0] + [0.0] * 299), *[wishart(300)] * 15])
    assert lihr.trace(H, 64).stderr <= 1.05 * lihr.trace(H, 64, sketch=0).stderr


def test_each_probes_correction_is_a_regression_on_the_other_probes():
    rng, weights = np.random.default_rng(0), np.array([2.0, 2.5, 3.0])
    excess = rng.normal(size=(3, 6))
    samples = excess + rng.normal(size=(3, 6)) / 4 + 10 * weights[:, None]
    for probe in range(6):
        s, e = (np.delete(x, probe, axis=1) for x in (samples, excess))
        s, e = ((weights[:, None] * (x - x.mean(1, keepdims=True))).ravel() for x in (s, e))
        expected = samples[:, probe] - (s @ e) / (e @ e) * excess[:, probe]
        assert corrected(weights, samples, excess)[:, probe] == pytest.approx(expected)


def test_hutchpp_wins_where_a_few_eigenvalues_dominate():
    A = MATRICES["spikes off the axes"]
    assert lihr.hutchpp(A).stderr < lihr.hutchinson(A).stderr / 3


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_negative_trace(estimator):
    for seed in range(20):
        estimate = estimator(NEGATIVE, probes=32, seed=seed)
        assert abs(estimate.value + 4) <= 4 * estimate.stderr + 1e-5


def test_running_to_a_relative_error_stops_neither_on_a_negative_mean_nor_on_zero_spread():
    for seed in range(20):
        estimate = lihr.trace(NEGATIVE, probes=2, seed=seed, rtol=0.03)
        assert 0 < estimate.stderr <= 0.03 * abs(estimate.value)
        assert abs(estimate.value + 4) < 4 * estimate.stderr
        assert 200 < estimate.samples < 500  # one probe has a relative spread of 1/2
    exact = lihr.trace(torch.eye(3), rtol=0.1, max_probes=100)
    assert (exact.value, exact.stderr, exact.samples) == (3, 0, 100)
    with pytest.warns(UserWarning, match="After 64 probes.*misses rtol"):
        lihr.trace(torch.tensor([[0.0, 1], [1, 0]]), rtol=0.01, max_probes=64)


def test_one_probe_claims_no_precision():
    assert lihr.trace(NEGATIVE, probes=1).stderr == math.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1.0, 1e-8, 1e8, 0.0])
def test_lanczos_stops_at_an_invariant_subspace(scale, dtype):
    A = torch.diag(torch.tensor([1.0] * 100 + [50.0] * 100, dtype=dtype)) * scale
    spectrum = lihr.slq(A, steps=20, probes=3)
    expected = [scale] * 3 + [50 * scale] * 3 if scale else [0.0] * 3
    assert spectrum.nodes.tolist() == approx(expected, rel=1e-4, abs=0)
    assert spectrum.weights.tolist() == approx([1 / len(expected)] * len(expected), rel=1e-4)
    top = lihr.top_eigenvalues(A, k=3)
    assert top.values.tolist() == approx([50 * scale] * 3, rel=1e-4, abs=0)


@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 8))
def test_the_quadrature_matches_moments_up_to_twice_its_steps(seed, size, steps):
    A = (gaussian(size, seed) + gaussian(size, seed).T) / (2 * size**0.5)
    spectrum = lihr.slq(A, steps, probes=2, seed=seed)
    V = torch.stack(list(sign_probes(Dense(A), 2, seed)), dim=1)
    for power in range(2 * steps):
        moment = (V * (A.matrix_power(power) @ V)).mean()
        torch.testing.assert_close(spectrum.weights @ spectrum.nodes**power, moment)
    assert spectrum.trace.value == approx(lihr.hutchinson(A, 2, seed).value, abs=1e-10)


def test_the_density_approaches_the_true_one_and_finds_the_spikes():
    A = wishart(300, (5.0, 4.0, 3.0))
    truth, spectrum = torch.linalg.eigvalsh(A), lihr.slq(A, steps=60, probes=16)
    assert wasserstein_distance(spectrum.nodes, truth, spectrum.weights) < 0.05
    for spike in truth[-3:]:
        assert ((spectrum.nodes - spike).abs() < 1e-6).sum() == 16, "once a probe, and no ghost"


def test_little_memory_and_a_basis_on_the_host_change_nothing(monkeypatch, device):
    A = MATRICES["spiked"].to(device)
    expected = lihr.slq(A, 10), lihr.hutchinson(A)
    monkeypatch.setattr(estimate_module, "MEMORY_FOR_VECTORS", 1)
    torch.testing.assert_close(lihr.slq(A, 10, basis_device="cpu").nodes, expected[0].nodes)
    assert lihr.hutchinson(A).value == approx(expected[1].value)


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=12), st.data())
def test_top_eigenvalues_come_by_value_and_with_their_multiplicity(values, data):
    k = data.draw(st.integers(1, len(values)))
    top = lihr.top_eigenvalues(rotated(values), k, rtol=1e-10)
    assert top.values.tolist() == approx(sorted(values, reverse=True)[:k], abs=1e-8)
    torch.testing.assert_close(top.vectors.T @ top.vectors, torch.eye(k).double())


def test_an_unsettled_eigenvalue_is_flagged():
    with pytest.warns(UserWarning, match="Eigenvalue 1 misses"):
        assert lihr.top_eigenvalues(MATRICES["wishart"], max_steps=3).residuals > 0.01


def test_a_coreset_keeps_one_batch_for_each_cluster_of_losses_with_its_weight():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 1e-4)  # tiny losses, as after training
    sizes = [0.99] * 8 + [1.0] + [1.01] * 8 + [4.9, 5.0, 5.1]
    H = lihr.Hessian(model, mean_square, [(torch.full((2, 1), size),) for size in sizes])
    assert lihr.trace(lihr.coreset(H, 0.1)).value == approx(2 * (17 * 1 + 3 * 25) / 20)
    assert lihr.trace(lihr.coreset(H, 1.0)).value == approx(lihr.trace(H).value)
    alike = lihr.Hessian(model, mean_square, [(torch.ones(2, 1),)] * 20)
    assert lihr.trace(lihr.coreset(alike, 0.2)).value == approx(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lihr.trace(torch.ones(2, 3)), "square"),
        (lambda: lihr.slq(torch.tensor([[1.0, 2], [0, 1]])), "symmetric"),
        (lambda: lihr.slq(torch.tensor([[torch.nan]])), "NaN"),
        (lambda: lihr.trace("H"), "must be a Hessian"),
        (lambda: lihr.trace(NEGATIVE, probes=0), "probes=0"),
        (lambda: lihr.trace(NEGATIVE, rtol=0), "rtol=0"),
        (lambda: lihr.hutchpp(NEGATIVE, probes=3), "from 4"),
        (lambda: lihr.slq(NEGATIVE, steps=0), "steps=0"),
        (lambda: lihr.top_eigenvalues(NEGATIVE, k=3), "k=3"),
        (lambda: lihr.coreset(NEGATIVE), "needs a Hessian"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
