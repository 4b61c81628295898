"""Sharpness, mixed inputs and the compression bound, against closed forms."""

import copy
import itertools
import math

import pytest
import torch
from helpers import approx, mean_square, weights_model
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.curvature.compression import decode, encode
from lihr_utils.profiles import load_profile

U, V = torch.tensor([2.0, -0.5, 0.1, 1.0]).double(), torch.tensor([0.3, 3.0, -2.0, 0.7]).double()
BETA = U * V
WHITE = (
    2 * torch.linalg.qr(torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).double()).Q
)


def diagonal_network():
    def half_mse(model, batch):
        return (batch[0] @ (model.u * model.v) - batch[1]).square().mean() / 2

    return weights_model(u=U, v=V), half_mse, [(WHITE, WHITE @ BETA)]


def linear_network(batches=1):
    """Half the MSE at zero residual: the Hessian is XᵀX/n."""
    x = torch.randn(12, 4, generator=torch.Generator().manual_seed(1)).double()
    data = [(part, part @ U) for part in x.chunk(batches)]
    return weights_model(w=U), lambda m, b: (b[0] @ m.w - b[1]).square().mean() / 2, data


def scaled_hessians(batches):
    return [U.abs()[:, None] * (x.T @ x / len(x)) * U.abs() for x, _ in batches]


def test_the_diagonal_networks_rescaled_hessian_gives_the_norms_of_beta():
    A = lihr.Hessian(*diagonal_network()) @ torch.eye(8)
    c = torch.cat([U / V, V / U]).abs().sqrt()
    assert (c[:, None] * A * c).trace() / 2 == approx(BETA.abs().sum())
    assert lihr.top_eigenvalues(c[:, None] * A * c).values[0] / 2 == approx(BETA.abs().max())
    c = torch.cat([U, V]).abs()
    assert (c[:, None] * A * c).trace() / 2 == approx(BETA.square().sum())


def test_the_diagonal_networks_adaptive_sharpness():
    rho = 1e-3
    average = lihr.average_sharpness(*diagonal_network(), rho, draws=1000)
    assert abs(average.value - rho**2 * BETA.square().sum()) < 4 * average.stderr
    assert average.stderr < 0.05 * average.value
    in_2 = lihr.worst_sharpness(*diagonal_network(), rho, norm=2)
    assert in_2 == approx(rho**2 * BETA.square().max(), rel=0.01)
    in_inf = lihr.worst_sharpness(*diagonal_network(), rho)
    assert in_inf == approx(2 * rho**2 * BETA.square().sum(), rel=0.01)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_linear_networks_m_sharpness(batches):
    network, rho = linear_network(batches), 0.3
    parts = scaled_hessians(network[2])
    average = lihr.average_sharpness(*network, rho, draws=400)
    assert abs(average.value - rho**2 / 2 * sum(parts).trace() / batches) < 4 * average.stderr

    top = sum(torch.linalg.eigvalsh(part)[-1] for part in parts) / batches
    assert lihr.worst_sharpness(*network, rho, norm=2) == approx(rho**2 / 2 * top, rel=1e-3)

    corners = torch.tensor(list(itertools.product([-rho, rho], repeat=4))).double()
    best = sum(((corners @ part) * corners).sum(dim=1).max() / 2 for part in parts) / batches
    assert 0.7 * best <= lihr.worst_sharpness(*network, rho) <= best * (1 + 1e-6)


def test_a_loss_that_is_linear_in_the_weights_rises_by_the_dual_norm():
    network = weights_model(w=U, unused=1.0), lambda m, b: b[0][0] @ m.w, [(V[None],)]
    assert lihr.worst_sharpness(*network, 0.1) == approx(0.1 * BETA.abs().sum())
    assert lihr.worst_sharpness(*network, 0.1, 2) == approx(0.1 * BETA.norm())
    assert lihr.worst_sharpness(*network, 0.1, 2, adaptive=False) == approx(0.1 * V.norm())
    assert lihr.average_sharpness(*network, 0.1).value == approx(0, abs=1e-12)


def test_step_halving_finds_a_maximum_inside_the_ball():
    network = weights_model(w=[1.0, 1.0]), lambda m, _: -(m.w - 1.13).square().sum(), [(U,)]
    for norm in (2, "inf"):
        assert lihr.worst_sharpness(*network, 0.5, norm) == approx(2 * 0.13**2, rel=0.02)


def test_rescaling_moves_plain_sharpness_alone_and_confidence_all_but_the_normalised(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 4)).double().to(device)
    batches = [(torch.randn(16, 3).double().to(device), torch.randint(4, (16,)).to(device))]

    def sharpness(first, last, bias, normalise=False, adaptive=True):
        scaled = copy.deepcopy(model)
        for weight, factor in zip(scaled.parameters(), (first, first, last, bias), strict=True):
            weight.data *= factor

        def loss(model, batch):
            logits = model(batch[0])
            return F.cross_entropy(lihr.normalize_logits(logits) if normalise else logits, batch[1])

        arguments = scaled, loss, batches, 0.05
        worst = [lihr.worst_sharpness(*arguments, n, adaptive=adaptive) for n in (2, "inf")]
        return torch.tensor([lihr.average_sharpness(*arguments, adaptive=adaptive).value, *worst])

    torch.testing.assert_close(sharpness(8, 1 / 8, 1), sharpness(1, 1, 1))
    assert (sharpness(8, 1 / 8, 1, adaptive=False) > 2 * sharpness(1, 1, 1, adaptive=False)).all()
    assert (sharpness(1, 8, 8) > 2 * sharpness(1, 1, 1)).all()
    torch.testing.assert_close(sharpness(1, 8, 8, True), sharpness(1, 1, 1, True))


def test_normalised_logits_have_unit_deviation_and_survive_a_constant_row():
    logits = torch.tensor([[1.0, 2.0, 6.0], [3.0, 3.0, 3.0]], requires_grad=True)
    normalised = lihr.normalize_logits(logits)
    torch.testing.assert_close(normalised[0], logits[0] / math.sqrt(14 / 3))
    assert torch.autograd.grad(normalised.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("measure", [lihr.average_sharpness, lihr.worst_sharpness])
def test_fresh_lora_adapters_get_a_warning(measure):
    model = weights_model(lora_A=torch.ones(1, 4), lora_B=torch.zeros(4, 1))
    with pytest.warns(UserWarning, match="lora_B, are all zero.*LoRA"):
        value = measure(
            model, lambda m, b: (b[0] @ m.lora_B @ m.lora_A - 1).square().mean(), [(WHITE,)], 0.1
        )
    assert float(value) == 0


def test_trace_and_loss_at_mixed_inputs_of_a_linear_model():
    """The partner of x is x or its mirror image, with equal chances."""
    model, alpha, sigma = nn.Linear(4, 1, bias=False).double(), 0.4, 0.3
    model.weight.data = U[None].clone()
    x = linear_network()[2][0][0]

    def mix(batch, generator):
        mirrored = torch.rand(len(batch[0]), 1, generator=generator) < 0.5
        return (batch[0].lerp(torch.where(mirrored, batch[0].flip(1), batch[0]), alpha),)

    mixed = torch.cat([x, x.lerp(x.flip(1), alpha)])
    trace, batches = 2 * mixed.square().sum(dim=1).mean(), [(x[:8],), (x[8:],)]
    estimate = lihr.invariant_trace(model, mean_square, batches, mix, directions=1000)
    assert abs(estimate.value - trace) < 4 * estimate.stderr
    assert abs(estimate.value - 2 * x.square().sum(dim=1).mean()) > 8 * estimate.stderr

    for noise in (0.0, sigma):
        loss = lihr.perturbed_loss(model, mean_square, batches, mix, noise, draws=2000)
        expected = (mixed @ U).square().mean() + noise**2 / 2 * trace
        assert abs(loss.value - expected) < 4 * loss.stderr < sigma**2 / 2 * trace


def test_the_code_is_complete_and_decodes_to_the_nearest_grid_point():
    torch.manual_seed(0)
    weights = [torch.randn(30, 7), torch.zeros(3), torch.tensor(2.0)]
    message = encode(weights, levels=7)
    assert int.from_bytes(message[:8], "little") == len(message) - 8, "so it is prefix-free"
    decoded = list(decode(message, [torch.empty_like(weight) for weight in weights]))
    for weight, rounded in zip(weights, decoded, strict=True):
        assert (weight - rounded).abs().max() <= weight.abs().max() / 14 + 1e-6
        assert len(rounded.unique()) <= 15


@pytest.mark.parametrize(("examples", "vacuous"), [(50, True), (20_000, False)])
def test_the_compression_bound_is_occams_and_can_be_informative(examples, vacuous):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1, bias=False), torch.randn(examples, 4)
    model.weight.data = U[None].float()

    def error(model, batch):
        return ((model(batch[0])[:, 0] > 0) != batch[1]).float().mean()

    bound = lihr.compression_bound(model, error, [(x, x @ U.float() > 0)], delta=0.01)
    margin = math.sqrt(math.log(2**bound.bits * 100) / (2 * examples))
    assert bound.value == approx(bound.train_error + margin)
    assert bound.bits == 8 * len(encode([model.weight], bound.levels))
    assert (bound.vacuous, bound.examples) == (vacuous, examples)
    assert bound.levels > 1
    assert bound.train_error <= 0.01
    with pytest.raises(ValueError, match=r"errors in \[0, 1\]"):
        lihr.compression_bound(model, mean_square, [(x,)])


@pytest.mark.parametrize("measure", [lihr.average_sharpness, lihr.worst_sharpness])
def test_sharpness_ignores_a_surrounding_autocast_and_warns_of_16_bit_weights(measure):
    model, x = nn.Linear(3, 2), torch.ones(4, 3)
    with torch.autocast("cpu"):
        inside = measure(model, mean_square, [(x,)], 0.002)
    assert inside == measure(model, mean_square, [(x,)], 0.002)
    with pytest.warns(UserWarning, match="bfloat16 weights"):
        measure(model.bfloat16(), mean_square, [(x.bfloat16(),)], 0.002)


def test_the_clean_and_the_perturbed_loss_take_the_same_path_through_a_padded_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    batch = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])

    def loss_fn(model, batch):
        return model(batch[0], src_key_padding_mask=batch[1]).square().mean()

    assert lihr.worst_sharpness(model, loss_fn, [batch], rho=1e-8, steps=2) < 1e-5
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_diagonal_networks_fit_and_their_hessian_is_autograds():
    toy = lihr.experiments.diagonal_networks(load_profile("smoke").curvature)
    assert len(toy.u) > 0
    assert ((toy.u * toy.v) @ toy.X.T - toy.y).abs().max() < 0.05
    u, v = toy.u[0] + 0.1, toy.v[0]  # off the minimum, where the residual counts too
    expected = torch.autograd.functional.hessian(
        lambda w: (toy.X @ w.view(2, -1).prod(dim=0) - toy.y).square().mean() / 2, torch.cat([u, v])
    )
    torch.testing.assert_close(toy.hessian(u, v), expected)
