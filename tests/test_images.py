"""The poster's controlled study: its images, its recipes, and the ids of its runs."""

import copy
import hashlib
import inspect
import re

import numpy as np
import pytest
import torch
from helpers import PROJECT, says
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.claims.evidence import Evidence
from lihr_utils.claims.ledger import judge
from lihr_utils.claims.sharpness import IMAGE_MODELS, claims
from lihr_utils.cli.sources import code_cells
from lihr_utils.runs.fingerprint import BySource, fingerprint
from lihr_utils.study.image_population import shifted_mixup
from lihr_utils.tasks.images import images_task, shift

(NOTEBOOK,) = (PROJECT / "notebooks").glob("08_*.py")
RANDOM = np.random.default_rng(0)
COLOURED = RANDOM.integers(256, size=(20, 16, 12, 3), dtype=np.uint8)
NAMES = np.array(["cat", "dog"] * 10)
WIDTH = 3


def saved(folder, **arrays):
    np.savez(folder / "pets.npz", **{"images": COLOURED, "labels": NAMES} | arrays)
    return str(folder / "pets.npz")


@pytest.mark.parametrize(("side", "reach"), [(8, 1), (32, 4)])
def test_a_shift_moves_each_image_whole_by_up_to_an_eighth(side, reach):
    images = torch.zeros(1000, 2, side, side)
    images[:, 0, 4, 4], images[:, 1, 4, 4] = 1, 2
    moved = shift(images, torch.Generator().manual_seed(0))
    assert torch.equal(2 * moved[:, 0], moved[:, 1])
    assert moved[:, 0].sum() == 1000
    offsets = {tuple(each) for each in (moved[:, 0].nonzero()[:, 1:] - 4).tolist()}
    assert offsets == {(a, b) for a in range(-reach, reach + 1) for b in range(-reach, reach + 1)}


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels last", "first"])
def test_a_file_keeps_each_distinct_image_once_with_its_label(tmp_path, order):
    twice = {"images": np.concatenate([COLOURED] * 2).transpose(order), "labels": [*NAMES] * 2}
    task = images_task(saved(tmp_path, **twice), 15)
    assert (task.train_inputs.shape, len(task.test_inputs)) == ((15, 3, 16, 12), 5)
    truth = {image.tobytes(): index % 2 for index, image in enumerate(COLOURED)}
    for images, labels in task.splits.values():
        pixels = (255 * images).round().byte().permute(0, 2, 3, 1).numpy()
        assert [truth[image.tobytes()] for image in pixels] == labels.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": NAMES[:5]}, "one label for each image"),
        ({"images": COLOURED.reshape(20, -1)}, r"shape \(20, 576\)"),
        ({"images": COLOURED * np.nan}, "must be finite numbers"),
        ({"images": COLOURED[:, :2, :2]}, "at least 4 pixels a side"),
        ({"labels": np.zeros(20)}, "at least two classes"),
        ({"labels": np.array([0, 1, 1, np.nan] * 5)}, "has the label nan"),
        ({"labels": np.arange(20) / 2}, "has the label 0.5"),
        ({"labels": np.array([{}] * 20)}, "arrays of numbers or text"),
        ({"images": COLOURED[:8], "labels": NAMES[:8]}, "image_train=8: must be .* from 1 to 7"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        images_task(saved(tmp_path, **arrays), 8)


def test_a_file_of_another_kind_is_refused(tmp_path):
    np.save(tmp_path / "one.npy", COLOURED)
    np.savez(tmp_path / "other names.npz", x=COLOURED, y=NAMES)
    (tmp_path / "empty.npz").touch()
    (tmp_path / "cut.npz").write_bytes((tmp_path / "other names.npz").read_bytes()[:100])
    for path in [*tmp_path.iterdir(), tmp_path / "missing.npz", tmp_path]:
        with pytest.raises(ValueError, match=r"must be a file from numpy\.savez"):
            images_task(str(path), 8)


def test_mixup_on_shifted_images_is_the_built_in_mixup_of_the_partners():
    torch.manual_seed(0)
    model, partners, labels = nn.Linear(4, 3), torch.randn(6, 4), torch.tensor([0, 1, 2] * 2)
    step = type("Step", (), {"draw_partners": lambda: partners})
    with torch.random.fork_rng():
        share, order = torch.rand(()), torch.randperm(6)
    shifted_mixup(model, torch.zeros(6, 4), labels, step)
    x, y = ((1 - share) * v + share * v[order] for v in (partners, torch.eye(3)[labels]))
    torch.testing.assert_close(model.weight.grad, (model(x).softmax(1) - y).T @ x / 6)


def test_a_model_goes_by_its_source_alone_so_it_may_read_nothing_else():
    def whole(task):
        return nn.LazyLinear(3)

    def partial(task):
        return nn.LazyLinear(WIDTH)

    text = inspect.getsource(whole).strip()
    assert fingerprint(BySource.of(whole)) == hashlib.sha256(text.encode()).hexdigest()[:16]
    with pytest.raises(ValueError, match="partial uses WIDTH from outside itself"):
        BySource.of(partial)
    with pytest.raises(ValueError, match="uses whole from outside itself"):
        BySource.of(lambda task: whole(task))


def test_the_ledger_judges_the_models_that_the_notebook_defines():
    for model in IMAGE_MODELS.values():
        source = re.search(rf"(?ms)^def {model.name}\(.*?(?=\n\n\n)", NOTEBOOK.read_text("utf-8"))
        assert hashlib.sha256(source[0].encode()).hexdigest()[:16] == model.digest


def test_the_notebook_and_the_ledger_run_on_a_users_own_images(tmp_path):
    overrides = {"images": saved(tmp_path), "image_train": 12, "image_seeds": [0]}
    names = {"__name__": "__main__", "profile": "smoke", "overrides": overrides, "train": True}
    names |= {"device": "cpu", "workers": 1, "results": tmp_path, "fresh_since": 0.0}
    names |= {"backend": "local"}
    for tags, code in code_cells(NOTEBOOK):
        if "parameters" not in tags and "scored" not in names:
            exec(compile(code, str(NOTEBOOK), "exec"), names)
    scored = names["scored"]
    assert set(scored["task"]) == {"pets.npz"}
    assert scored.groupby(["model", "arm"]).size().tolist() == [1] * 8
    assert scored[["worst_inf_normalised", "invariant_trace", "noisy_error"]].notna().all(axis=None)
    assert list(scored["error"]) == pytest.approx(list(1 - scored["test_acc"]))
    assert judge(claims()[0], Evidence(names["study"]))["count"] == 4


def test_why_the_posters_measure_rises_with_the_rate_among_cnns_with_mixup(tmp_path):
    """Train the two ends of that group again, and hold the notebook's explanation to them."""
    names = {"__name__": "__main__", "lihr": lihr, "nn": nn}
    (code,) = (code for _, code in code_cells(NOTEBOOK) if "def cnn(" in code)
    exec(code, names)
    study = lihr.Study("small", train=True, device="cpu", workers=1, results=tmp_path)
    task = lihr.experiments.image_task(study.profile)
    arms = lihr.experiments.image_arms(study.profile, [BySource("cnn", "0" * 16, names["cnn"])])
    slowest, *_, fastest = (arm for arm in arms if arm.label == "Mixup")
    batch = images, labels = task.splits["train"]

    def loss(model, batch):
        return F.cross_entropy(lihr.normalize_logits(model(batch[0])), batch[1])

    def slope(model):
        weights = list(model.parameters())
        pairs = zip(weights, torch.autograd.grad(loss(model, batch), weights), strict=True)
        return sum((w * g).abs().sum().item() for w, g in pairs)

    ends = []
    for arm in (slowest, fastest):
        model = study.runs(task, arm, [0])["run"].item().model()
        rise = lihr.worst_sharpness(model, loss, [batch], 0.002, progress=False)
        assert 0.8 * rise < 0.002 * slope(model) < rise
        wrong = model(images)[F.one_hot(labels) == 0].view(len(labels), -1)
        scatter, by_batch = wrong.std(dim=1).mean().item(), slope(copy.deepcopy(model).train())
        ends.append([rise, slope(model), by_batch, loss(model, batch).item(), scatter])
    assert np.less(*ends).all()
    says("08", "over four fifths of the measure")


def test_the_one_method_that_is_a_function_has_an_id_without_compiled_code():
    names = repr([repr(shifted_mixup.__module__), repr("shifted_mixup")])
    assert fingerprint(shifted_mixup) == hashlib.sha256(names.encode()).hexdigest()[:16]
