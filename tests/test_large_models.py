"""What matters at the size of a real model: bounded memory, progress, and a picture."""

import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import approx, mean_square
from matplotlib.figure import Figure
from scipy.stats import wasserstein_distance
from test_estimators import rotated, wishart
from torch import nn

import lihr_utils as lihr
from lihr_utils import screen
from lihr_utils.curvature import lanczos, progress


@pytest.fixture
def no_room_for_a_basis(monkeypatch):
    monkeypatch.setattr(lanczos, "MEMORY_FOR_BASIS", 0)


@pytest.mark.usefixtures("no_room_for_a_basis")
def test_the_basis_is_a_few_vectors_unless_its_device_is_named():
    start = torch.ones(100)
    assert len(lanczos.Lanczos(start, 64).basis) == 2
    assert len(lanczos.Lanczos(start, 64, avoid=torch.empty(0, 100)).basis) == 4
    assert len(lanczos.Lanczos(start, 64, "cpu").basis) == 64


@pytest.mark.usefixtures("no_room_for_a_basis")
def test_restarts_find_repeated_eigenvalues_beside_a_larger_negative_one(device):
    A = rotated([9.0, 9.0, 5.0, -20.0, *np.linspace(-1, 1, 60)]).float()
    top = lihr.top_eigenvalues(A.to(device), k=3)
    vectors = top.vectors.cpu()
    assert top.values.tolist() == approx([9, 9, 5], rel=1e-5)
    assert (A @ vectors - top.values * vectors).norm(dim=0).max() <= 1e-4 * 20


@pytest.mark.usefixtures("no_room_for_a_basis")
def test_a_quadrature_without_its_basis_is_as_accurate():
    A = wishart(300, (500.0, 40.0, -30.0)).float()
    lean, whole = lihr.slq(A), lihr.slq(A, basis_device="cpu")
    assert (lean.nodes > 400).sum() > (whole.nodes > 400).sum() == 4, "the spike comes again"
    assert lean.weights[lean.nodes > 400].sum() == approx(whole.weights[-4:].sum(), rel=1e-4)
    assert wasserstein_distance(lean.nodes, whole.nodes, lean.weights, whole.weights) < 0.05
    values, vectors = torch.linalg.eigh(A.double())
    truth = values.clamp(min=0) @ vectors.sum(dim=0) ** 2
    assert lihr.positive_form(A, torch.ones(300)).value == approx(truth, rel=1e-3)


def test_a_residual_that_rounding_keeps_above_rtol_is_flagged():
    with pytest.warns(UserWarning, match=r"misses rtol=1e-09.*double"):
        lihr.top_eigenvalues(wishart(100, (50.0,)).float(), rtol=1e-9)


@pytest.mark.parametrize(
    ("call", "setting"),
    [
        (lambda H: lihr.slq(H, 500, basis_device="cpu"), "fewer steps"),
        (lambda H: lihr.top_eigenvalues(H, k=500), "k="),
        (lambda H: lihr.hutchpp(H, 500), "probes="),
        (lambda H: lihr.trace(H, sketch=500), "sketch="),
        (lambda H: lihr.trace(lihr.Hessian(nn.Linear(1, 10**5), *PROBLEM[1:])), "parameters="),
    ],
)
def test_what_cannot_fit_is_refused_with_the_setting_to_change(call, setting, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    with pytest.raises(ValueError, match=f"This needs .* GB .*{setting}"):
        call(lihr.Hessian(nn.Linear(1, 500), *PROBLEM[1:]))


PROBLEM = nn.Linear(1, 3), mean_square, [(torch.tensor([[0.1], [0.2]]),)] * 2
ON_A_HESSIAN = ["trace", "layer_traces", "hutchinson", "hutchpp", "slq", "top_eigenvalues"]
ARGUMENTS = {name: [lihr.Hessian(*PROBLEM)] for name in ON_A_HESSIAN} | {
    "positive_form": [lihr.Hessian(*PROBLEM), torch.ones(6)],
    "invariant_trace": [*PROBLEM, lambda batch, _: batch],
    "perturbed_loss": PROBLEM,
    "average_sharpness": [*PROBLEM, 0.1],
    "worst_sharpness": [*PROBLEM, 0.1],
    "compression_bound": [PROBLEM[0], lambda model, batch: torch.tensor(0.0), PROBLEM[2]],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_long_estimate_shows_progress_unless_told_not_to(name, monkeypatch, capsys):
    monkeypatch.setattr(screen, "LOG_EVERY_SECONDS", 0)
    for quiet_seconds, wanted, shown in [(1e6, True, False), (0, False, False), (0, True, True)]:
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
        getattr(lihr, name)(*ARGUMENTS[name], progress=wanted)
        assert (f"% {name}: " in capsys.readouterr().err) == shown


def test_the_worst_sharpness_is_a_float_with_a_value():
    found = lihr.worst_sharpness(*PROBLEM, 0.1)
    assert found.value == found == json.loads(json.dumps(found)) > 0


def test_a_plot_holds_all_the_weight_and_shows_the_outliers_of_each_spectrum():
    def spectrum(outlier, share):
        return lihr.Spectrum(
            torch.tensor([0, outlier]), torch.tensor([1 - share, share]), None, None
        )

    ax = Figure().subplots()
    spectrum(1000.0, 1e-8).plot(ax, label="sharp")
    assert spectrum(2.0, 1e-3).plot(ax, label="flat") is ax
    assert [text.get_text() for text in ax.get_legend().texts] == ["sharp", "flat"]
    assert ax.get_yscale() == "log"
    low, high = ax.get_ylim()
    for line, outlier in zip(ax.lines, (1000, 2), strict=True):
        x, density = line.get_data()
        assert np.trapezoid(density, x) == approx(1, rel=1e-4)
        assert low < np.interp(outlier, x, density) < density.max() < high
    assert lihr.slq(torch.zeros(2, 2)).plot(Figure().subplots()).lines
