"""A trace with a probe for each example, against dense Hessians, where it applies and where not."""

import math

import pandas as pd
import pytest
import torch
from helpers import approx
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import lihr_utils as lihr
from lihr_utils.curvature import hessian, per_example
from lihr_utils.curvature.per_example import ExampleProbes
from lihr_utils.models.transformer import Transformer


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def mlp(first=None, middle=None):
    return nn.Sequential(first or nn.Linear(3, 3), middle or nn.Tanh(), nn.Linear(3, 6))


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), *mlp()[1:])
    model[2].weight = model[0].weight
    return model.append(nn.Tanh()).append(nn.Linear(6, 3))


def doubled_by_a_hook():
    model = mlp()
    model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(1), batch[1])


def penalised(model, batch):
    return cross_entropy(model, batch) + model[0].weight.square().sum()


def with_a_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad((z := model(x))[:, 0].sum(), x, create_graph=True)
    return F.cross_entropy(z.flatten(1), batch[1]) + (slope - 1).square().mean()


def contrastive(model, batch):
    return F.cross_entropy((z := model(batch[0])) @ z.T.roll(1, 1), torch.arange(len(z)))


def one_pair(model, batch):
    return F.cross_entropy(z := model(batch[0]), batch[1]) + (z[1] - z[4]).square().sum()


def in_place(m, x):
    before = (y := m.a(x)) + 1
    return m.b(before + y.tanh_())


def two(forward, **more):
    return lambda: Net(forward, a=nn.Linear(3, 3), b=nn.Linear(3, 6), **more)


def own(*shape):
    return nn.Parameter(torch.linspace(-1, 2, math.prod(shape)).view(shape))


ROWS, SEQUENCES, IDS, IMAGES = (6, 3), (6, 2, 3), "ids", (6, 2, 5, 4)
# Each case: its model, its inputs, the parameters that sites leave over (None: all), and its loss.
CASES = {
    "mlp": (mlp, ROWS, []),
    "one example": (mlp, (1, 3), []),
    "long sequences": (mlp, (6, 5, 3), []),
    "in place": (two(in_place), SEQUENCES, []),
    "a hook": (doubled_by_a_hook, ROWS, []),
    "layer norm": (lambda: mlp(middle=nn.LayerNorm((2, 3))), SEQUENCES, []),
    "positions first": (lambda: Transformer(4, 3, 4, width=3, layers=1, heads=1), IDS, []),
    "padding": (lambda: mlp(nn.Embedding(4, 3, padding_idx=1)), IDS, []),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 2, 2, 1, 1), nn.Tanh(), nn.Conv2d(2, 3, (3, 2), 2, 0, 2)
        ),
        IMAGES,
        [],
    ),
    "scale and shift": (
        two(lambda m, x: m.b((m.c * m.a(x) + m.d).tanh()), c=own(3), d=own(2, 3)),
        SEQUENCES,
        [],
    ),
    "custom": (two(lambda m, x: m.b(m.a(x).tanh() @ m.c), c=own(3, 3)), ROWS, ["c"]),
    "tied": (tied, ROWS, ["0.weight", "0.bias", "2.bias"]),
    "reused": (two(lambda m, x: m.b(m.a(m.a(x).tanh()))), ROWS, ["a.weight", "a.bias"]),
    "called, but used past": (
        two(lambda m, x: m.b((m.a(x), x @ m.a.weight)[1].tanh())),
        ROWS,
        ["a.weight", "a.bias"],
    ),
    "flattened": (
        two(lambda m, x: m.a(m.b(x).tanh().view(-1, 3)).view(len(x), -1)),
        ROWS,
        ["a.weight", "a.bias"],
    ),
    "penalised": (mlp, ROWS, ["0.weight", "0.bias"], penalised),
    "contrastive": (mlp, ROWS, None, contrastive),
    "one coupled pair": (mlp, ROWS, None, one_pair),
    "a function of the mean": (mlp, ROWS, None, lambda m, b: cross_entropy(m, b).square()),
    "batch statistics": (
        lambda: mlp(middle=nn.BatchNorm1d(3, track_running_stats=False)),
        ROWS,
        None,
    ),
    "as many positions as examples": (
        two(lambda m, x: m.b(m.a(x).transpose(0, 1).tanh()).sum(0)),
        (6, 6, 3),
        None,
    ),
    "mostly not understood": (
        lambda: nn.Sequential(nn.Linear(3, 3), parametrizations.weight_norm(nn.Linear(3, 9))),
        ROWS,
        None,
    ),
}


def problem(name, device="cpu", **options):
    torch.manual_seed(0)
    make, shape, _, *loss = CASES[name]
    # Inputs that are alike make the terms between examples large, which a wrong probe would lose.
    x = torch.randint(4, (6, 4)) if shape == IDS else 1 + torch.randn(shape).double() / 2
    batch = x.to(device), torch.randint(3, (len(x),)).to(device)
    return lihr.Hessian(make().double().to(device), *loss or [cross_entropy], [batch], **options)


def dense_traces(H):
    diagonal = (H @ torch.eye(H.shape[0])).diagonal().split(H._sizes)
    sums = pd.Series([part.sum().item() for part in diagonal], list(H._objective.named_parameters))
    return sums.groupby(lambda name: name.rpartition(".")[0] or name, sort=False).sum()


@pytest.mark.parametrize("name", CASES)
def test_each_layers_trace_agrees_with_the_dense_hessian(name):
    H = problem(name)
    found, truth = lihr.layer_traces(H, probes=200).set_index("name"), dense_traces(H)
    assert list(found.index) == list(truth.index)
    assert ((found["value"] - truth).abs() <= 4 * found["stderr"] + 1e-9).all()
    assert lihr.layer_traces(H, 4)["value"].sum() == approx(lihr.trace(H, 4).value)


@pytest.mark.parametrize("name", CASES)
def test_examples_get_their_own_probes_just_where_that_is_valid(name, monkeypatch):
    H, shared, signs = problem(name), [], per_example.signs
    names = {weight: name for name, weight in H._objective.named_parameters.items()}
    monkeypatch.setattr(per_example, "signs", lambda *a: shared.append(names[a[1]]) or signs(*a))
    if (expected := CASES[name][2]) is None:
        assert lihr.trace(H, 3) == lihr.trace(H, 3, per_example=False)
        monkeypatch.setattr(per_example, "COUPLING_TOLERANCE", math.inf)
        is_coupled = lihr.trace(H, 3) != lihr.trace(H, 3, per_example=False)
        assert is_coupled == (name != "mostly not understood")
    else:
        assert lihr.trace(H, 1) != lihr.trace(H, 1, per_example=False)
        assert shared == expected


@pytest.mark.parametrize("block", ["*.bias", "*.weight", "2.*"])
@pytest.mark.parametrize("name", ["layer norm", "long sequences"])
def test_a_block_of_the_parameters(name, block):
    H = problem(name, parameters=block)
    estimate = lihr.trace(H, 300)
    assert abs(estimate.value - dense_traces(H).sum()) < 4 * estimate.stderr


@pytest.mark.parametrize("name", ["padding", "convolutions", "scale and shift", "custom"])
def test_it_runs_on_any_device(name, device):
    estimate = lihr.trace(problem(name, device), 12)
    assert abs(estimate.value - dense_traces(problem(name)).sum()) < 5 * estimate.stderr


def test_a_later_batch_that_couples_its_examples_is_noticed():
    def loss_fn(model, batch):
        return F.cross_entropy(z := model(batch[0]), batch[1]) + batch[2] * z.mean().square()

    H = problem("mlp")
    (batch,) = H._objective.batches
    H = lihr.Hessian(H._objective.model, loss_fn, [(*batch, 0.0), (*batch, 1.0)])
    probes = ExampleProbes(H, 0)
    assert [probes.forms(each, 1, "") is None for each in H._objective.batches] == [False, True]
    estimate = lihr.trace(H, 200)
    assert abs(estimate.value - dense_traces(H).sum()) < 4 * estimate.stderr


def confident(count=24, dtype=torch.float64):
    """A classifier that is sure of most of its examples, and has seen them all."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)).to(dtype)
    x, optimizer = torch.randn(count, 3, dtype=dtype), torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(20):
        optimizer.zero_grad()
        cross_entropy(model, (x, x.argmax(1))).backward()
        optimizer.step()
    return lihr.Hessian(model, cross_entropy, [(x, x.argmax(1))])


def test_the_noise_along_each_examples_gradient_is_taken_out(monkeypatch):
    corrected = lihr.trace(H := confident(), 64)
    assert abs(corrected.value - dense_traces(H).sum()) < 3 * corrected.stderr
    monkeypatch.setattr(per_example, "FEWEST_PROBES_TO_CORRECT", math.inf)
    assert corrected.stderr < lihr.trace(H, 64).stderr / 2


def test_a_loss_too_large_for_that_correction_goes_without_it():
    H = confident(dtype=torch.float32)
    model, batches = H._objective.model, H._objective.batches
    estimate = lihr.trace(lihr.Hessian(model, lambda *a: 1e20 * cross_entropy(*a), batches))
    assert abs(estimate.value - 1e20 * dense_traces(H).sum()) < 4 * estimate.stderr


def test_the_fewest_probes_that_are_corrected_have_no_bias():
    H = confident(8)
    errors = torch.tensor([lihr.trace(H, 4, seed).value for seed in range(200)])
    errors -= dense_traces(H).sum()
    assert abs(errors.mean()) < 3 * errors.std() / len(errors) ** 0.5


@pytest.mark.parametrize(("examples", "probes", "products"), [(32, 3, 3), (32, 8, 9), (24, 3, 5)])
def test_only_a_small_batch_pays_for_its_checks(examples, probes, products, monkeypatch):
    done = []
    monkeypatch.setattr(hessian, "count_one", lambda: done.append(1))
    lihr.trace(confident(examples, torch.float32), probes)
    assert len(done) == products


def test_a_coupling_is_noticed_where_signs_alone_would_often_hide_it():
    model, x = nn.Linear(1, 1, bias=False), torch.ones(2, 1)
    H = lihr.Hessian(model, lambda m, b: m(*b).sum().square(), [(x,)])
    assert [lihr.trace(H, 2, seed).value for seed in range(20)] == [8] * 20


@pytest.mark.parametrize("make", [lambda: problem("custom"), confident])
def test_two_standard_errors_cover_the_truth_and_are_not_inflated(make):
    H, seeds = make(), 150
    estimates = [lihr.trace(H, 32, seed) for seed in range(seeds)]
    errors = torch.tensor([each.value for each in estimates]) - dense_traces(H).sum()
    stderrs = torch.tensor([each.stderr for each in estimates])
    assert (errors.abs() <= 2 * stderrs).double().mean() >= 0.88
    assert stderrs.square().mean().sqrt() == approx(errors.std(), rel=0.2)
    assert abs(errors.mean()) < 4 * errors.std() / seeds**0.5


def test_the_error_is_smaller_and_a_named_sketch_keeps_the_probes_shared():
    torch.manual_seed(0)
    H = lihr.Hessian(mlp(), cross_entropy, [(torch.randn(256, 3), torch.randint(3, (256,)))])
    shared = lihr.trace(H, sketch=0)
    assert shared.value == approx(lihr.hutchinson(H).value)
    assert lihr.trace(H).stderr < shared.stderr / 4


@pytest.mark.parametrize(
    ("make", "shape", "loss"),
    [
        (mlp, ROWS, with_a_gradient_penalty),
        (mlp, SEQUENCES, with_a_gradient_penalty),
        (lambda: nn.Linear(3, 3), ROWS, cross_entropy),
    ],
    ids=["a gradient in the loss", "the same on sequences", "a bias with a row of its own"],
)
def test_no_share_of_the_trace_is_lost(make, shape, loss):
    torch.manual_seed(0)
    batch = torch.randn(shape).double(), torch.randint(3, shape[:1])
    H = lihr.Hessian(make().double(), loss, [batch])
    found, truth = lihr.layer_traces(H, probes=200).set_index("name"), dense_traces(H)
    assert ((found["value"] - truth).abs() <= 4 * found["stderr"] + 1e-9).all()
    whole = lihr.trace(H, 200)
    assert abs(whole.value - truth.sum()) <= 4 * whole.stderr


@pytest.mark.parametrize("weight", [1e-3, 1e-7])
@pytest.mark.parametrize("examples", [2, 4, 16, 64])
@pytest.mark.parametrize("activation", [nn.Identity, nn.PReLU])
def test_a_weak_coupling_in_a_small_head_is_noticed(weight, examples, activation):
    torch.manual_seed(0)
    main = nn.Sequential(nn.Linear(8, 8), activation())
    model = nn.ModuleDict({"main": main, "small": nn.Linear(8, 2)}).double()
    x = torch.randn(examples, 8).double() + 2

    def loss(model, x):
        return model.main(x).square().mean() + weight * model.small(x).mean(0).square().mean()

    found = lihr.layer_traces(lihr.Hessian(model, loss, [x]), 200).iloc[-1]
    exact = 2 * weight * (x.mean(0).square().sum().item() + 1)
    assert abs(found.value - exact) < 4 * found.stderr < exact / 2


@pytest.mark.parametrize("scale", [1e-25, 1, 1e24])
def test_a_coupling_of_three_examples_is_noticed_under_every_seed(scale):
    torch.manual_seed(0)
    model, x = nn.Linear(8, 2), torch.randn(3, 8) + 2

    def loss(model, x):
        shares = model(x).softmax(dim=1).mean(dim=0)
        return scale * (shares * shares.log()).sum()

    H = lihr.Hessian(model, loss, [x])
    for seed in range(30):
        assert lihr.trace(H, 4, seed).value == lihr.trace(H, 4, seed, per_example=False).value


def test_an_example_whose_gradient_all_but_vanishes_does_no_harm():
    model = nn.Linear(1, 2, bias=False).double()
    model.weight.data = torch.tensor([[1.0], [0.0]]).double()
    x = torch.tensor([[0.5], [1.0], [-1.0], [200.0]]).double()
    found = lihr.trace(lihr.Hessian(model, cross_entropy, [(x, torch.zeros(4, dtype=int))]))
    exact = (2 * x**2 * x.sigmoid() * (-x).sigmoid()).mean().item()
    assert abs(found.value - exact) < 4 * found.stderr + 1e-6


def test_a_matrix_has_no_layers():
    with pytest.raises(ValueError, match="only a Hessian has layers"):
        lihr.layer_traces(torch.eye(2))
