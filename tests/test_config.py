import numpy as np
import pytest
import torch
from helpers import swap, task_with, tiny

import lihr_utils as lihr
from lihr_utils import RunConfig
from lihr_utils.runs import config as config_module


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "mul", "p": 91}, "p=91: must be prime"),
        ({"p": 1}, "p=1: must be a whole number from 2 to 1,000"),
        ({"p": 10**12}, "from 2 to 1,000"),
        ({"p": 7.5}, "p=7.5: must be a whole number"),
        ({"method": "lihr_rand", "alpha": 1.5}, r"alpha=1.5: must be a number in \[0, 1\]"),
        ({"method": "lihr_rand", "alpha": -0.1}, "alpha=-0.1"),
        ({"method": "nso", "sigma": float("nan")}, "sigma=nan"),
        ({"train_fraction": 1.0}, "held-out split empty"),
        ({"train_fraction": 1e-6}, "training split empty"),
        ({"train_fraction": 50}, "between 0 and 1"),
        ({"task": "addd"}, "unknown task 'addd'. Did you mean 'add'"),
        ({"task": None}, "task=None"),
        ({"method": "lihr"}, "unknown method 'lihr'.*Allowed: weight_decay"),
        ({"partners": "test"}, "unknown partners 'test'"),
        ({"optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"method": "Muon"}, "an optimiser.*Use optimizer='Muon'"),
        ({"optimizer": "norm_clip", "model": "llama", "lora_rank": 2}, "norm_clip needs a model"),
        ({"p": 3, "validation_fraction": 0.1}, "at least one of the 4 training inputs"),
        ({"task": "max_flow", "validation_fraction": 0.1}, "would share graphs"),
        ({"task": "text_add", "group": "lifted", "validation_fraction": 0.1}, "lifts of valid"),
        ({"model": "lama"}, "unknown model 'lama'. Did you mean 'llama'"),
        ({"model": 3}, "model is 3: must be transformer"),
        ({"model": {"hidden_size": 8}}, "must name its model_type"),
        ({"model": "llama", "width": 12}, "multiple of twice heads=4"),
        ({"model": "gpt2"}, "Use a text task"),
        ({"model": "llama", "lora_alpha": 2}, "give lora_rank too"),
        ({"task": "node_degree", "p": 7}, "node_degree takes train_graphs"),
        ({"group": "lifted"}, "add takes p"),
        ({"precision": "float16"}, "unknown precision"),
        ({"sigmma": 0.1}, "unknown setting 'sigmma'. Did you mean 'sigma'"),
        ({"width": 10**6}, "from 1 to 16,384"),
        ({"width": 30}, "multiple of heads=4"),
        ({"max_steps": 0}, "max_steps=0"),
        ({"batch_size": True}, "batch_size=True"),
        ({"lr": 0}, "lr=0: must be a finite number above 0"),
        ({"seed": -1}, "seed=-1"),
        ({"task": task_with(swap), "p": 7}, "a Task has its split"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        RunConfig(**settings)


def test_replace_checks_too():
    assert tiny().replace(seed=3) == tiny(seed=3)
    with pytest.raises(ValueError, match="must be prime"):
        tiny(p=8).replace(task="div")


def test_work_that_cannot_fit_is_refused_at_the_start(monkeypatch, tmp_path):
    monkeypatch.setattr("lihr_utils.runs.preflight.memory_bytes", lambda device: 8e9)
    with pytest.raises(ValueError, match=r"needs about \d+ GB.*has 8 GB"):
        lihr.sweep([tiny(), RunConfig(width=2048, layers=24)], tmp_path)
    assert not list(tmp_path.iterdir())


def test_cuda_without_cuda_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="CUDA is not available"):
        lihr.train(tiny(), device="cuda")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"p": 97, "train_fraction": 0.5, "split_seed": 0, "lr": "1e-4", "weight_decay": 1}),
        ({"seed": 2}, {"seed": np.int64(2), "split_seed": 2}),
        ({"method": "lihr_rand"}, {"method": " LIHR-Rand", "alpha": 0.2, "partners": "Train"}),
        (
            {"method": "lihr_rand", "alpha": 0},
            {"method": "lihr_rand", "alpha": 0, "partners": "orbit"},
        ),
        ({}, {"checkpoint_every": 10, "micro_batch_size": 4, "keep_weights": False}),
        ({"task": "text_add"}, {"task": "text_add", "group": "lifted"}),
    ],
)
def test_the_same_run_has_the_same_id(one, other):
    assert RunConfig(**one).run_id == RunConfig(**other).run_id


def test_a_setting_that_the_method_ignores_warns_and_changes_no_id():
    with pytest.warns(UserWarning, match="'weight_decay' ignores sigma=0.5"):
        assert RunConfig(sigma=0.5).run_id == RunConfig().run_id


def test_every_setting_that_is_used_changes_the_id():
    base = RunConfig(method="lihr_max")
    changes = {"task": "sub", "p": 89, "train_fraction": 0.4, "split_seed": 1, "width": 64}
    changes |= {"layers": 1, "heads": 2, "method": "lihr_rand", "alpha": 0.3, "sigma": 0.0}
    changes |= {"partners": "orbit", "candidates": 2, "dropout": 0.1, "lr": 1e-3, "seed": 1}
    changes |= {"weight_decay": 0, "batch_size": 8, "max_steps": 9, "eval_every": 3}
    changes |= {"fixed_budget": True, "optimizer": "muon", "init_std": 0.1}
    ids = {base.run_id, *(base.replace(**{k: v}).run_id for k, v in changes.items())}
    assert len(ids) == len(changes) + 1


def test_a_setting_added_later_changes_no_id_and_new_numerics_change_all(monkeypatch):
    class Later(RunConfig):
        warm_up: int = 0

    before = RunConfig().run_id
    assert Later().run_id == before != Later(warm_up=5).run_id
    monkeypatch.setattr(config_module, "NUMERICS_VERSION", 2)
    assert RunConfig().run_id != before


def test_a_task_from_a_cell_enters_the_id_by_its_data_and_its_transform():
    def run_id(transform, method="lihr_rand", **changes):
        return tiny(task=task_with(transform, **changes), method=method).run_id

    assert run_id(swap) == run_id(lambda x, g: swap(x, g)) != run_id(lambda x, g: x)
    assert run_id(swap) != run_id(swap, train_labels=torch.zeros(24, dtype=torch.int64))
    assert run_id(swap, "sam") == run_id(None, "sam")
    assert run_id(swap, name="../a b").startswith("_a_b-lihr_rand-")
