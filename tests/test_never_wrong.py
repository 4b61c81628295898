"""Models and data on which autograd alone gives a wrong Hessian, and says nothing."""

import copy

import pytest
import torch
from helpers import approx, mean_square
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lihr_utils as lihr
from lihr_utils.curvature.vectors import overlaps
from lihr_utils.runs.machine import training_numerics


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def product_by_differences(model, loss_fn, batch, v):
    weights, gradients = nn.utils.parameters_to_vector(model.parameters()).detach(), []
    for step in (1e-6, -1e-6, 0):
        nn.utils.vector_to_parameters(weights + step * v, model.parameters())
        gradient = torch.autograd.grad(loss_fn(model.eval(), batch), list(model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in gradient]))
    return (gradients[0] - gradients[1]) / 2e-6


class First(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


# Each maps (batch, 4, 4) to the same shape.
LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "weight_norm, last": lambda: parametrizations.weight_norm(nn.Conv1d(4, 4, 3, 1, 1), dim=2),
    "weight_norm, whole": lambda: parametrizations.weight_norm(nn.Linear(4, 4), dim=None),
    "weight_norm, old": lambda: nn.utils.weight_norm(nn.Conv1d(4, 4, 1)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "grouped": lambda: nn.Conv1d(4, 4, 3, padding=1, groups=2, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 3, padding=1),
    "layer_norm": lambda: nn.LayerNorm(4),
    "layer_norm, bare": lambda: nn.LayerNorm(4, eps=0.1, elementwise_affine=False),
    "layer_norm, no bias": lambda: nn.LayerNorm(4, bias=False),
    "layer_norm, two axes": lambda: nn.LayerNorm((4, 4)),
    "gelu by tanh": lambda: nn.GELU("tanh"),
    "rms_norm": lambda: nn.RMSNorm(4),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "batch statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 4, activation="gelu", batch_first=True),
    "gru": lambda: First(nn.GRU(4, 4, batch_first=True)),
    "lstm": lambda: First(nn.LSTM(4, 2, batch_first=True, bidirectional=True)),
    "pool": lambda: nn.Sequential(nn.AvgPool1d(2), nn.Upsample(4, mode="linear")),
    "glu": lambda: nn.Sequential(nn.Linear(4, 8), nn.GLU()),
    "softmax": lambda: nn.Softmax(dim=1),
} | {kind.__name__: kind for kind in (nn.PReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Dropout)}


def assert_agrees_with_differences(names, seed, device="cpu"):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 4), *(LAYERS[name]() for name in names), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers).double()
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.LayerNorm)):
        for weight in norm.parameters():  # ones and zeros would hide a missing factor
            nn.init.normal_(weight)
    batch = torch.randn(5, 4, 4).double(), torch.randint(3, (5,))
    v = torch.randn(sum(weight.numel() for weight in model.parameters())).double()
    expected = product_by_differences(model, cross_entropy, batch, v)
    H = lihr.Hessian(model.to(device), cross_entropy, [[part.to(device) for part in batch]])
    assert ((H @ v).cpu() - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@given(st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=5), st.integers(0, 1000))
def test_random_stacks_of_layers_agree_with_finite_differences(names, seed):
    assert_agrees_with_differences(names, seed)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_agrees_with_finite_differences(name):
    assert_agrees_with_differences([name], 0)


def test_the_layers_with_derivatives_of_our_own_are_right_on_any_device(device):
    assert_agrees_with_differences(["weight_norm", "layer_norm", "GELU"], 0, device)


def checkpointed(model, batch):
    return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])


def with_a_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(
        loss := cross_entropy(model, (x, batch[1])), x, create_graph=True
    )
    return loss + 100 * slope.square().sum()


@pytest.mark.parametrize(
    ("name", "loss_fn"),
    [("GELU", checkpointed), ("layer_norm", checkpointed), ("GELU", with_a_gradient_penalty)],
)
def test_those_layers_under_checkpointing_and_a_third_derivative(name, loss_fn):
    batch = data()[0].double(), data()[1]
    model = nn.Sequential(nn.Linear(4, 4), LAYERS[name](), nn.Linear(4, 3)).double()
    H = lihr.Hessian(model, loss_fn, [batch])
    expected = product_by_differences(model, loss_fn, batch, v := torch.randn_like(H.weights()))
    assert (H @ v - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("block", ["*", "0.bias"])
def test_torchs_wrong_third_derivative_of_layer_norm_is_refused(block):
    batch, model = data(), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    with pytest.raises(ValueError, match="not symmetric"):
        lihr.trace(lihr.Hessian(model, with_a_gradient_penalty, [batch], parameters=block))


def data(count=20):
    torch.manual_seed(0)
    return torch.randn(count, 4), torch.randint(3, (count,))


@pytest.mark.parametrize("tool", [lihr.trace, lihr.top_eigenvalues, lambda H: H @ H.weights()])
def test_data_or_a_loss_that_changes_between_passes_is_refused(tool):
    def noisy(model, batch):
        return cross_entropy(model, (F.dropout(batch[0], 0.1), batch[1]))

    loader = DataLoader(TensorDataset(*data()), 8, shuffle=True, drop_last=True)
    for problem in ((cross_entropy, loader), (noisy, [data()])):
        with pytest.raises(ValueError, match=r"Two products of one vector differ.*drop_last"):
            tool(lihr.Hessian(nn.Linear(4, 3), *problem))
    tool(lihr.Hessian(nn.Linear(4, 3), cross_entropy, list(loader)))


class WrongSquare(torch.autograd.Function):
    """Its backward is differentiable, but mixes up the columns."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(context, slope):
        return 2 * slope * context.saved_tensors[0].roll(1, dims=1)


def test_an_asymmetric_operator_is_refused_unless_the_check_is_waived():
    problem = nn.Linear(4, 3), lambda m, b: WrongSquare.apply(m(b[0])).mean(), [data()]
    for tool in (lihr.slq, lihr.trace, lihr.layer_traces):
        with pytest.raises(ValueError, match="not symmetric"):
            tool(lihr.Hessian(*problem))
    with pytest.raises(ValueError, match="not symmetric"):
        lihr.invariant_trace(*problem, mix=lambda batch, _: batch)
    matrix = lihr.Hessian(*problem, check=False) @ torch.eye(15)
    assert not torch.allclose(matrix, matrix.T)


@pytest.mark.parametrize("margin", [8, 12, 15, 17, 30])
def test_the_rounding_of_a_saturated_softmax_is_no_error_and_warns_once_it_matters(margin, recwarn):
    for seed in range(5):
        torch.manual_seed(seed)
        model, labels = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), torch.arange(4)
        model[1].weight.data += margin / 2.3 * torch.eye(4)
        H = lihr.Hessian(model, cross_entropy, [(torch.eye(4), labels)])
        exact = lihr.Hessian(
            copy.deepcopy(model).double(), cross_entropy, [(torch.eye(4).double(), labels)]
        )
        assert (H @ H.weights() - exact @ H.weights()).norm() < 1e-2
    warned = any("model.double()" in str(each.message) for each in recwarn)
    assert warned == (margin > 15) or margin == 15


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_complex_weights_are_refused_by_the_hessian_and_taken_by_weight_noise(dtype):
    model = nn.Linear(3, 1, dtype=dtype)
    with pytest.raises(ValueError, match="weight is complex"):
        lihr.Hessian(model, mean_square, [data()])
    clean = model.weight.detach().clone()
    with lihr.weight_noise(model.parameters()):
        assert torch.view_as_real(model.weight - clean).all()
    assert torch.equal(model.weight, clean)


@pytest.mark.parametrize("name", ["ctc_loss", "cdist", "embedding_bag"])
def test_an_operation_without_a_second_derivative_is_named(name):
    x, ids = torch.randn(5, 2, 4), torch.ones(2, 2).long()
    loss_fn = {
        "ctc_loss": lambda m, _: F.ctc_loss(m(x).log_softmax(-1), ids, [5, 5], [2, 2]),
        "cdist": lambda m, _: torch.cdist(m(x), m(x + 1)).mean(),
        "embedding_bag": lambda m, _: F.embedding_bag(ids, m.weight).square().mean(),
    }[name]
    with pytest.raises(ValueError, match=f"no second derivative for {name}\\."):
        lihr.trace(lihr.Hessian(nn.Linear(4, 3), loss_fn, [(x,)]))


def test_products_and_runs_have_full_precision_and_the_callers_setting_comes_back():
    def settings():
        kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        return [torch.get_float32_matmul_precision(), *(each.fp32_precision for each in kernels)]

    def loss_fn(model, batch):
        assert settings() == ["highest", "ieee", "ieee"]
        return cross_entropy(model, batch)

    torch.set_float32_matmul_precision("high")
    try:
        lihr.trace(lihr.Hessian(nn.Linear(4, 3), loss_fn, [data()]))
        with training_numerics(1):
            assert settings() == ["highest", "ieee", "ieee"]
        assert settings() == ["high", "tf32", "tf32"]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_long_float32_sum_keeps_its_digits():
    unit = torch.full((10**7,), 10**-3.5)
    assert overlaps(unit[None], unit).item() == approx(1, rel=1e-4)


def test_an_estimate_takes_a_format_and_a_count_may_be_a_float():
    assert f"{lihr.trace(torch.eye(3), probes=1e2):.2f}" == "3.00 ± 0.00"
    assert lihr.slq(torch.eye(3), 1e1, 2e0).trace.samples == 2


@pytest.mark.parametrize(
    ("tool", "setting", "limit"),
    [
        (lihr.slq, {"steps": 10**9}, "10,000"),
        (lihr.hutchpp, {"probes": 10**6}, "100,000"),
        (lihr.trace, {"probes": 10**9}, "100,000"),
        (lihr.trace, {"probes": 2.5}, "100,000"),
    ],
)
def test_endless_work_is_refused_with_its_limit(tool, setting, limit):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}=.* to {limit}"):
        tool(torch.eye(3), **setting)
