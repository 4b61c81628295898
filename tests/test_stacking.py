"""A member of a stack against the same run trained alone."""

import multiprocessing
import sys
from contextlib import closing
from itertools import chain

import pytest
import torch
from helpers import assert_identical, swap, sweep, task_with, tiny, train

import lihr_utils as lihr
from lihr_utils.backends import open_backend
from lihr_utils.backends.stacking import draws, helpers, together
from lihr_utils.backends.stacking.replay import EAGER_CALLS
from lihr_utils.backends.stacking.stack import Stack
from lihr_utils.methods import METHODS
from lihr_utils.methods.optimizers import OPTIMIZERS
from lihr_utils.randomness import CPU
from lihr_utils.runs.curve import METRICS, PASSES
from lihr_utils.runs.store import open_store
from lihr_utils.runs.sweep import Plan
from lihr_utils.runs.trainer import Trainer


def unlike_members(method, **shared):
    """Each has its own task and budget; two share a seed; one has α = 0, and one σ = 0."""
    members = [
        {"task": "add", "seed": 0, "max_steps": 9, "alpha": 0.3, "sigma": 0.02},
        {"task": "mul", "seed": 0, "max_steps": 5, "alpha": 0.7, "sigma": 0.0, "lr": 1e-2},
        {"task": "quad", "seed": 1, "max_steps": 8, "alpha": 1.0, "sigma": 0.05},
        {"task": "div", "seed": 2, "max_steps": 9, "alpha": 0.5, "sigma": 0.01},
    ]
    members[2]["partners"] = "random"
    members[3]["alpha"] *= method == "lihr_max"  # without partners it has no candidates
    unused = {"alpha", "sigma", "partners"} - METHODS[method].defaults.keys()
    return [
        tiny(method=method, eval_every=4, **{k: own[k] for k in own.keys() - unused}, **shared)
        for own in members
    ]


def in_float64(config, device):
    trainer = Trainer(config, device)
    trainer.model.double()
    return trainer


def assert_members_equal_solo_runs(*kinds, device=CPU):
    configs = list(chain(*kinds))
    assert Plan(configs, None, open_backend("stack", device)).stacks == list(kinds)
    stacks = [[in_float64(config, device) for config in kind] for kind in kinds]
    members = list(chain(*stacks))
    members[-1].run(until=2)  # as if it were resumed
    ended = list(chain(*together.train_together(stacks, lambda _: None)))
    assert sorted(map(id, ended)) == sorted(map(id, members))
    for config, member in zip(configs, members, strict=True):
        alone = in_float64(config, device)
        alone.run()
        # The keys' bias has no effect, so its gradient is rounding alone, which Adam magnifies.
        ours, theirs = (
            {k: w for k, w in each.model.named_parameters() if not k.endswith("key.bias")}
            for each in (member, alone)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
        names = ["step", *METRICS[:-1], *PASSES]
        for row, expected in zip(member.curve, alone.curve, strict=True):
            assert [row[n] for n in names] == pytest.approx([expected[n] for n in names], abs=1e-9)
            assert row["weight_norm"] == pytest.approx(expected["weight_norm"], rel=1e-4)


@pytest.mark.filterwarnings("error:A stack")
@pytest.mark.parametrize("method", METHODS)
def test_each_member_equals_its_run_alone(method, device):
    assert_members_equal_solo_runs(unlike_members(method), device=device)


@pytest.mark.filterwarnings("error:A stack")
@pytest.mark.parametrize(
    "shared",
    [{"optimizer": name} for name in OPTIMIZERS if name != "adamw"]
    + [{"micro_batch_size": 6, "dropout": 0.2}, {"layers": 1}, {"layers": 3, "dropout": 0.1}],
    ids=str,
)
def test_that_holds_under_other_optimisers_and_shapes(shared, device):
    assert_members_equal_solo_runs(unlike_members("lihr_rand", **shared), device=device)


@pytest.mark.skipif(sys.platform != "linux", reason="helpers are forked")
@pytest.mark.parametrize("method", ["lihr_max", "mixup"])
def test_helper_processes_draw_the_same_and_end_with_their_stack(method, monkeypatch):
    earlier, seen, real = set(multiprocessing.active_children()), [], draws.Draws.refill

    def refill(self):
        real(self)
        seen.append(len(set(multiprocessing.active_children()) - earlier))

    monkeypatch.setattr(helpers, "count_helpers", lambda _: 2)
    monkeypatch.setattr(draws.Draws, "refill", refill)
    assert_members_equal_solo_runs(unlike_members(method, dropout=0.1))
    assert set(seen) == {2}
    assert set(multiprocessing.active_children()) <= earlier


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_cuda_sees_no_synchronisation_between_evaluations(method):
    device = torch.device("cuda:0")
    members = [Trainer(config, device) for config in unlike_members(method)]
    with closing(helpers.Helpers(members)) as pool:
        lane = together.Lane(members, pool, together.new_stream(device))
        together.take_steps([lane], EAGER_CALLS + 1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(8):  # past the end of a block of draws
                lane.start_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert members[0].step == EAGER_CALLS + 9


def test_stacks_of_several_methods_train_side_by_side(device):
    methods = "sam", "lihr_max", "dropout"
    assert_members_equal_solo_runs(*map(unlike_members, methods), device=device)


@pytest.mark.gpu
def test_a_planted_wait_in_a_capture_leaves_an_eager_stack_and_a_usable_generator(monkeypatch):
    def update_and_wait(self, update=Stack.update):
        self.weights.flat.sum().item()
        update(self)

    monkeypatch.setattr(Stack, "update", update_and_wait)
    with pytest.warns(UserWarning, match="without a CUDA graph: .*captur"):
        assert_members_equal_solo_runs(unlike_members("dropout"), device=torch.device("cuda:0"))
    assert torch.rand(9, device="cuda:0").std() > 0


def stacked(configs, store, device="cpu", backend="stack"):
    return lihr.sweep(configs, store, 1, device=device, backend=backend, progress=False)


def test_a_stacked_sweep_stores_ordinary_records_and_each_member_stops_by_itself(tmp_path, device):
    rows = torch.cartesian_prod(
        torch.arange(7), torch.tensor([7]), torch.arange(7), torch.tensor([8])
    )
    data = {"train_inputs": rows[::2], "test_inputs": rows[1::2], "num_classes": 7}
    easy = lihr.Task(name="easy", train_labels=[0] * 25, test_labels=[0] * 24, **data)
    shared = {"eval_every": 1, "max_steps": 24}
    configs = [
        tiny(task=easy, lr=3e-2, **shared),
        tiny(checkpoint_every=7, **shared),
        tiny(lr=1e12, **shared),
    ]
    runs = stacked(configs, tmp_path, device)
    assert [run.status for run in runs] == ["grokked", "censored", "diverged"]
    assert len({run.record["outcome"]["steps"] for run in runs}) == 3
    for run, config in zip(runs[:2], configs[:2], strict=True):
        alone = train(config, device=device)
        assert run.record.keys() == alone.record.keys()
        assert run.record["machine"] == alone.record["machine"] | {"stacked": True}
        assert run.record["outcome"] == alone.record["outcome"]
        assert run.history.to_numpy() == pytest.approx(alone.history.to_numpy(), abs=1e-3)
    assert {path.name for path in runs[1]._folder.glob("step-*")} == {
        f"step-{step}.safetensors" for step in (0, 7, 14, 21, 24)
    }


def test_a_run_moves_between_stack_and_solo_when_its_budget_is_raised(tmp_path):
    def configs(steps):
        return [tiny(method="lihr_rand", seed=seed, max_steps=steps) for seed in (0, 1)]

    stacked(configs(5), tmp_path)
    sweep(configs(10)[:1], tmp_path)
    moved, _ = stacked(configs(20), tmp_path)
    assert [machine.get("stacked") for machine in moved.record["earlier_machines"]] == [None]
    alone = train(configs(20)[0])
    assert moved.history.to_numpy() == pytest.approx(alone.history.to_numpy(), abs=1e-4)


def test_only_runs_of_one_shape_and_rule_share_a_stack():
    alike = [tiny(method="sam", seed=seed) for seed in range(5)]
    others = [{"rho": 0.1}, {"width": 8}, {"p": 11}, {"batch_size": 8}, {"precision": "bfloat16"}]
    others += [{"precision": "bfloat16", "seed": 1}, {"method": "nso"}, {"eval_every": 2}]
    configs = alike + [alike[0].replace(**changes) for changes in others]
    plan = Plan(configs, None, open_backend({"name": "stack", "stack": 4}, "cpu"))
    assert [len(each) for each in plan.stacks] == [3, 2] + [1] * len(others)
    assert "5 go into 2 stack(s)" in plan.summary()


def test_two_budgets_of_one_run_do_not_wait_for_each_others_lock(tmp_path):
    runs = stacked([tiny(max_steps=10), tiny(max_steps=20), tiny(seed=1)], tmp_path)
    assert [run.record["outcome"]["steps"] for run in runs] == [10, 20, 20]
    with open_store(tmp_path).lock(tiny()).acquire(timeout=0):
        assert runs[1].history.iloc[:3].equals(runs[0].history)


def test_one_members_error_does_not_cost_the_others(tmp_path):
    def broken(inputs, generator):
        if len(inputs) == 4 * 16:  # a step's draws, and not the checks before training
            raise KeyError("broken")
        return swap(inputs, generator)

    configs = [tiny(task=task_with(t, t.__name__), method="lihr_rand") for t in (broken, swap)]
    with pytest.warns(UserWarning, match="A stack failed.*KeyError"):
        failed, finished = stacked(configs, tmp_path)
    assert "KeyError: 'broken'" in failed.error
    assert finished.error is None
    assert_identical(finished, train(configs[1]))
