"""The pretend GPU catches what a real one would, and the host's share of a stack stays small."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny, train
from torch.utils._python_dispatch import TorchDispatchMode

import lihr_utils as lihr
from lihr_utils.backends.stacking import together
from lihr_utils.backends.stacking.helpers import Helpers
from lihr_utils.methods.step import SoloStep
from lihr_utils.models import pretrained
from lihr_utils.runs.trainer import Trainer

CUDA = torch.device("cuda", 0)


@pytest.mark.gpu
def test_a_planted_device_mismatch_is_caught(monkeypatch):
    def noise_on_the_host(self, sigma):
        return [sigma * torch.randn(weight.shape) for weight in self.parameters]

    monkeypatch.setattr(SoloStep, "noise", noise_on_the_host)
    train(tiny(method="nso", max_steps=1))
    with pytest.raises(RuntimeError, match="same device"):
        train(tiny(method="nso", max_steps=1), device=CUDA)


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["weight_decay", "lihr_max", "dropout"])
def test_more_members_add_no_operation_to_a_step_and_no_wait_to_an_evaluation(method, pretend_gpu):
    counts = []
    for tasks in (["add"], ["add", "sub", "mul", "quad"]):
        configs = [tiny(method=method, task=t, seed=seed) for t in tasks for seed in (0, 1)]
        members = [Trainer(config, CUDA) for config in configs]
        with closing(Helpers(members)) as helpers:
            lane = together.Lane(members, helpers, together.new_stream(CUDA))
            waits = pretend_gpu.waits if pretend_gpu else None
            together.evaluate_if_due([lane])
            assert all(len(member.curve) == 1 for member in members)
            assert not pretend_gpu or pretend_gpu.waits == waits + 1
            lane.start_step()
            with Kernels() as kernels:
                lane.start_step()
            together.wait_for(CUDA)
        counts.append(kernels.count)
    assert counts[0] == counts[1] > 100


def test_a_pretrained_model_is_loaded_without_kernels_from_the_hub(monkeypatch):
    from transformers import AutoModelForCausalLM

    def from_pretrained(name, **options):
        return SimpleNamespace(**options), {"missing_keys": []}

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)
    assert pretrained.load_weights("owner/model", "main", None, None).use_kernels is False


@pytest.mark.gpu
def test_a_users_model_with_kernels_from_the_hub_is_warned_of():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1)).to(CUDA)
    model[0].use_kernels = True
    with pytest.warns(UserWarning, match="use_kernels=False"):
        lihr.Hessian(model, lambda m, x: m(x).square().mean(), [torch.ones(1, 2, device=CUDA)])
