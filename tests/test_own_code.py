"""A user's own model, method, optimiser and metrics go through the same sweep."""

import ast
import functools
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import types

import pytest
import torch
from helpers import PROJECT, assert_identical, python_path, sweep, task_with, tiny, train
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.backends import open_backend
from lihr_utils.methods import METHODS
from lihr_utils.methods.optimizers import OPTIMIZERS
from lihr_utils.runs.formats import read_tensors
from lihr_utils.runs.sweep import Plan


def mlp(task, width=8):
    return nn.Sequential(
        nn.Embedding(task.vocab_size, width),
        nn.Flatten(),
        nn.Linear(task.length * width, width),
        nn.BatchNorm1d(width),
        nn.Dropout(0.1),
        nn.Tanh(),
        nn.Linear(width, task.num_classes),
    )


def consistency(model, inputs, labels, step, weight=1.0):
    """It uses partners, PyTorch's generator and both kinds of state."""
    logits = model(inputs)
    step.state["calls"] = step.state.get("calls", 0) + 1
    step.state["mean"] = 0.5 * step.state.get("mean", 0) + logits.detach().mean(dim=0)
    gap = model(step.draw_partners()) - logits + step.state["mean"] * torch.rand(())
    (
        F.cross_entropy(logits, labels) + weight / step.state["calls"] * gap.square().mean()
    ).backward()


def momentum(parameters, lr, weight_decay):
    return torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=weight_decay)


def noisy_margin(model, task):
    logits = model(task.train_inputs.to(next(model.parameters()).device))
    return logits.std() + torch.rand(()).item()


def own(**changes):
    return tiny(**({"model": mlp, "width": 128} | changes))


ALL_OWN = {"method": consistency, "optimizer": momentum, "metrics": {"margin": noisy_margin}}


@pytest.mark.parametrize(
    "changes",
    [{"method": name} for name in METHODS if name not in ("dropout", "grok_transfer")]
    + [{"optimizer": name} for name in OPTIMIZERS],
    ids=str,
)
def test_an_own_model_learns_under_every_method_and_optimiser(changes):
    history = train(own(**changes, lr=0.03, batch_size="full")).history
    assert history.train_loss.iloc[-1] < history.train_loss.iloc[0]


def the_transformer(task):
    return tiny().build_model()


@pytest.mark.parametrize("method", ["lihr_rand", "lihr_max", "mixup", "data_aug", "sam"])
def test_the_transformer_as_an_own_model_gives_the_built_in_curve(method):
    ours, built_in = train(own(model=the_transformer, method=method)), train(tiny(method=method))
    for column in ("train_loss", "test_loss", "gradient_passes", "forward_passes"):
        assert list(ours.history[column]) == pytest.approx(list(built_in.history[column]), 1e-3)


@pytest.mark.parametrize(
    "model", [{}, {"model": mlp, "width": 128}, {"task": "text_add", "model": "llama"}], ids=len
)
def test_an_own_method_and_optimiser_can_repeat_the_built_in_ones_exactly(model):
    def mixing(model, inputs, labels, step):
        step.loss(step.draw_partners(), 0.2).backward()

    def adamw(parameters, rate, decay):
        return torch.optim.AdamW(parameters, rate, (0.9, 0.98), weight_decay=decay, fused=True)

    ours = train(tiny(**model, method=mixing, optimizer=adamw))
    assert_identical(ours, train(tiny(**model, method="lihr_rand", sigma=0)))


def test_the_manuals_sam_gives_the_built_in_curve():
    manual = (PROJECT / "docs" / "reference.md").read_text(encoding="utf-8")
    exec(re.search(r"def my_sam.*?\n\n\n", manual, re.S)[0], names := {"torch": torch})
    assert_identical(train(tiny(method=names["my_sam"])), train(tiny(method="sam")))


def test_an_optimisers_class_gets_the_decay_as_its_decay():
    assert_identical(train(tiny(optimizer=torch.optim.SGD)), train(tiny(optimizer="sgd")))
    heavy = functools.partial(torch.optim.SGD, momentum=0.9)
    assert_identical(train(tiny(optimizer=heavy)), train(tiny(optimizer=momentum)))


def test_without_a_group_an_own_method_gets_partners_of_the_same_label():
    config = tiny(task=task_with(None), method=consistency)
    assert train(config).settings["partners"] == "same_label"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_an_interrupted_run_resumes_bit_for_bit(schedule, tmp_path, device):
    config = own(**ALL_OWN, schedule=schedule, warmup_steps=12)

    def press_control_c(config, row):
        if row["step"] == 10:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        lihr.train(config, tmp_path, device=device, progress=False, on_eval=press_control_c)
    assert read_tensors(*tmp_path.rglob("state.safetensors"))[1]["step"] == 10
    assert_identical(train(config, tmp_path, device), train(config, device=device))


def test_workers_give_the_same_runs_and_pass_on_every_row():
    from_a_cell = config_from(SOURCE).replace(seed=1, eval_every=1)
    configs, rows = [own(**ALL_OWN, eval_every=1), from_a_cell], {0: [], 1: []}
    arguments = {"device": "cpu", "progress": False, "on_eval": lambda c, r: rows[c.seed].append(r)}
    for run in lihr.sweep(configs, None, 2, **arguments):
        assert_identical(run, train(run.config))
        seen = [{name: row[name] for name in run.history} for row in rows[run.config.seed]]
        assert seen == run.history.to_dict("records")


def test_metrics_are_columns_that_move_no_other_and_never_get_a_record_without_them(tmp_path):
    def held_out_loss(model, task):
        return F.cross_entropy(model(task.test_inputs), task.test_labels)

    plain = train(own(), tmp_path)
    metrics = {"my, loss": held_out_loss, "margin": noisy_margin}
    (run,) = lihr.sweep([own()], tmp_path, device="cpu", progress=False, metrics=metrics)
    assert run.history.drop(columns=list(metrics)).equals(plain.history)
    assert list(run.history["my, loss"]) == pytest.approx(list(plain.history.test_loss))
    curves = lihr.curves([run, plain]).query("split == 'test'")
    assert list(curves.margin[:5]) == list(run.history.margin)
    assert curves.margin[5:].isna().all()


def test_records_open_without_the_code_and_only_the_model_needs_it(tmp_path):
    trained = train(own(**ALL_OWN), tmp_path / "model")
    (loaded,) = lihr.load_runs(tmp_path / "model")
    assert loaded.history.equals(trained.history)
    assert (loaded.config, loaded.settings) == (None, trained.settings)
    names = lihr.to_frame([loaded]).loc[0, ["model", "method", "optimizer", "metrics"]]
    assert list(names) == ["mlp", "consistency", "momentum", "margin"]
    with pytest.raises(ValueError, match="has your model mlp, and a record holds no code"):
        loaded.model()
    trained = train(tiny(**ALL_OWN), tmp_path / "method")
    assert_identical(*lihr.load_runs(tmp_path / "method"), trained)


SOURCE = """
import torch
from torch import nn

SIZES, SCALE = {"hidden": [8], "kinds": {"a", "b", "c"}}, torch.tensor([1.5])

def double(x, by=2):
    return by * x

class Net(nn.Module):
    shift = 0.25

    def __init__(self, task):
        super().__init__()
        self.embed = nn.Embedding(task.vocab_size, SIZES["hidden"][0])
        self.head = nn.LazyLinear(task.num_classes)

    def forward(self, tokens):
        return self.head(torch.relu(double(self.embed(tokens))).flatten(1)) * SCALE + self.shift

def make_method(factor):
    def method(model, inputs, labels, step):
        sum(factor * step.loss() for _ in range(1)).backward()
    return method

method = make_method(0.5)
"""


def config_from(source):
    exec(source, names := {"__name__": "__main__"})
    return own(model=names["Net"], method=names["method"])


def test_any_change_to_the_code_or_its_values_gives_another_id():
    changes = {"[8]": "[9]", "1.5": "1.6", "by=2": "by=3", "by * x": "by + x", "0.25": "0.5"}
    changes |= {"relu": "tanh", "(0.5)": "(0.7)", "range(1)": "range(2)", '"c"': '"d"'}
    changes |= {"factor * step": "factor + step", "nn.Module": "nn.Sequential"}
    sources = [SOURCE, *(SOURCE.replace(old, new) for old, new in changes.items())]
    assert len({config_from(source).run_id for source in sources}) == len(sources)
    relaid = "\n\nunrelated = 1" + SOURCE.replace("return by * x", "return (  # twice\nby * x)")
    assert config_from(relaid).run_id == config_from(SOURCE).run_id


def test_a_wrapper_that_takes_a_functions_name_still_enters_by_its_own_values():
    def sized(task, widths):
        return mlp(task, *widths)

    class Sized:
        def __init__(self, function, widths):
            self.function, self.widths = function, widths

        def __call__(self, task):
            return self.function(task, self.widths)

    for wrap in (functools.partial, Sized):
        models = [functools.wraps(mlp)(wrap(sized, widths=[width])) for width in (4, 8, 4)]
        first, other, again = (own(model=model).run_id for model in models)
        assert first == again != other


def test_a_module_of_settings_that_is_passed_on_enters_by_the_values_that_are_read():
    settings = types.ModuleType("settings")
    vars(settings).update(__file__="settings.py", WIDTH=4, UNUSED=1)

    def build(task, chosen):
        return mlp(task, chosen.WIDTH)

    def ids():
        models = lambda task: build(task, settings), functools.partial(build, chosen=settings)
        return {own(model=model).run_id for model in models}

    before, settings.UNUSED = ids(), 2
    assert ids() == before
    settings.WIDTH = 8
    assert ids().isdisjoint(before)


@pytest.mark.parametrize("name", ["id", "arm", "seed"])
def test_a_metric_cannot_take_the_column_that_tells_runs_apart(name):
    with pytest.raises(ValueError, match=f"metrics has '{name}'"):
        own(metrics={name: lambda model, task: 0.0})


def test_a_script_in_a_new_process_finds_the_run_of_a_cell_and_sees_its_own_modules(tmp_path):
    from IPython.core.compilerop import CachingCompiler

    names = {"__name__": "__main__"}
    for statement in ast.parse(SOURCE).body:  # as Jupyter runs a cell
        exec(CachingCompiler()(ast.Module([statement], []), "<cell>", "exec"), names)
    run = train(own(model=names["Net"], method=names["method"]), tmp_path / "runs")
    ending = """
        import importlib, pathlib, mine
        from helpers import tiny, train
        run = train(tiny(model=Net, method=method, width=128), "runs")
        print(run.record["finished"], run.model().head.weight.sum().item())
        ids = set()
        for value in (1, 10, 1):
            pathlib.Path("mine.py").write_text(f"def factor(): return {value}")
            importlib.reload(mine)
            ids.add(tiny(method=lambda m, x, y, step: mine.factor() * step.loss()).run_id)
        print(len(ids))
    """
    (tmp_path / "mine.py").touch()
    (tmp_path / "script.py").write_text(SOURCE + textwrap.dedent(ending))
    environment = os.environ | {"PYTHONPATH": python_path(PROJECT / "tests")}
    command = [sys.executable, "-B", "script.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    stored = run.record["finished"], run.model().head.weight.sum().item(), 2
    assert printed == list(map(str, stored))


def test_a_value_changed_after_the_config_was_made_never_gets_the_old_result(tmp_path):
    scale = [1.0]
    config = tiny(method=lambda model, x, y, step: (scale[0] * step.loss()).backward())
    before = train(config, tmp_path)
    scale[0] = -1.0
    with pytest.warns(UserWarning, match="method=lambda has changed since its config was made"):
        after = train(config, tmp_path)
    assert after.history.train_loss.iloc[-1] > before.history.train_loss.iloc[-1]
    assert lihr.to_frame([before, after]).arm.nunique() == 2


def test_own_code_is_named_in_frames_and_stays_out_of_stacks(tmp_path):
    def sam(model, inputs, labels, step):
        step.loss().backward()

    study = lihr.Study("smoke", device="cpu", workers=1, results=tmp_path, backend="stack")
    arms = ["sam", sam, functools.partial(consistency, weight=0.1), lihr.Arm("nso", model=mlp)]
    runs = study.runs("add", arms)
    labels = ["SAM", "own_sam", "consistency(weight=0.1)", "NSO, model=mlp"]
    assert list(runs.arm.unique()) == labels
    assert ["stacked" in run.record["machine"] for run in runs.run] == [True] * 2 + [False] * 6
    for name, function in ALL_OWN.items():
        configs = [tiny(**{name: function}, seed=seed) for seed in (0, 1)]
        assert len(Plan(configs, None, open_backend("stack", "cpu")).stacks) == 2


class Sliced(nn.Module):
    def __init__(self, task):
        super().__init__()
        self.embed = nn.Embedding(task.vocab_size, task.num_classes)

    def forward(self, tokens):
        return self.embed(tokens[:, 0])


NESTED = functools.reduce(lambda inner, _: [inner], range(2000), [])


def keeps_an_object(model, inputs, labels, step):
    step.state["last"] = [step.loss().backward(), inputs]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda: None}, r"model=lambda: must be a function of \(task\)"),
        ({"model": nn.Linear(1, 1)}, "model is a built network"),
        ({"model": lambda task: None}, "returned a NoneType: must be a torch.nn.Module"),
        ({"model": lambda task: nn.Embedding(9, 7)}, r"into \(3, 4, 7\).*here \(3, 7\)"),
        ({"model": lambda task: nn.Linear(4, 7)}, r"model=lambda fails on .*int64.*\(3, 4\)"),
        ({"model": lambda task: mlp(task).requires_grad_(False)}, "no trainable parameter"),
        ({"model": "mlp"}, "not built in.*pass a function"),
        ({"model": Sliced, "method": "lihr_rand"}, "whole input through an nn.Embedding"),
        ({"method": "dropout"}, "changes a built-in model"),
        ({"method": lambda model, x, y: None}, r"\(model, inputs, labels, step\), but too many"),
        ({"method": lambda model, labels, inputs, step: None}, "in that order"),
        ({"method": lambda model, x, y, step: step.loss()}, "left no gradient"),
        ({"method": lambda model, x, y, step: 1 / 0}, "nothing is trained. ZeroDivisionError"),
        ({"method": keeps_an_object}, "may hold only numbers, text and tensors"),
        ({"method": lambda model, x, y, step: NESTED}, "nested too deeply to identify"),
        ({"optimizer": lambda parameters: None}, r"function of \(parameters, lr, weight_decay\)"),
        ({"optimizer": lambda *_: "adam"}, "returned a str: must be a torch.optim.Optimizer"),
        ({"metrics": [noisy_margin]}, "must map names to functions"),
        ({"metrics": {"step": noisy_margin}}, "metrics has 'step'"),
        ({"metrics": {"a": lambda model: 0}}, r"function of \(model, task\)"),
        ({"metrics": {"a": lambda model, task: task.test_labels}}, "must be one number"),
    ],
)
def test_a_fault_is_named_before_anything_is_trained(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sweep([tiny(), own(**changes)], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_callback_of_the_wrong_signature_is_named_before_anything_is_trained(tmp_path):
    with pytest.raises(ValueError, match=r"on_eval=lambda: must be a function of \(config, row\)"):
        lihr.sweep([tiny()], tmp_path, device="cpu", on_eval=lambda row: None)
    assert not list(tmp_path.iterdir())


def test_randomness_that_no_seed_controls_gets_a_warning():
    config = tiny(method=lambda m, x, y, step: (random.random() * step.loss()).backward())
    with pytest.warns(UserWarning, match="a resumed run would differ"):
        train(config)
