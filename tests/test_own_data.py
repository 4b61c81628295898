"""Tasks from tables, and tasks with real-valued inputs."""

import pandas as pd
import pytest
import torch
from helpers import assert_identical, tiny, train
from torch import nn
from torch.nn import functional as F

import lihr_utils as lihr
from lihr_utils.runs.trainer import Trainer

ROWS = [(a, b, (a + b) % 11) for a in range(11) for b in range(11)]
SUMS = "a,b,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in ROWS)


def from_text(folder, text, **arguments):
    (folder / "sums.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return lihr.Task.from_table(folder / "sums.csv", **arguments)


def examples(task):
    parts = (zip(x, y, strict=True) for x, y in task.splits.values())
    return sorted((task.text(x), task.words[y]) for part in parts for x, y in part)


def test_small_whole_numbers_are_their_own_ids_and_the_seed_decides_the_split(tmp_path):
    task = from_text(tmp_path, SUMS, train_fraction=0.7, transform=lambda x, _: x.flip(1))
    assert (task.name, len(task.train_inputs), len(task.test_inputs)) == ("sums", 85, 36)
    assert torch.equal(task.train_inputs.sum(dim=1) % 11, task.train_labels)
    assert examples(task) == sorted((f"{a} {b}", str(label)) for a, b, label in ROWS)
    assert lihr.check_invariance(task) > 0
    other = from_text(tmp_path, SUMS, train_fraction=0.7, seed=1)
    assert not torch.equal(other.train_inputs, task.train_inputs)
    assert train(tiny(task=task, method="lihr_rand")).status == "censored"


@pytest.mark.parametrize(
    "saved",
    [
        SUMS.replace(",", ";"),
        SUMS.replace(",", "\t"),
        SUMS.replace(",", ", "),
        "\ufeff" + SUMS.upper().replace("\n", "\r\n"),
        SUMS.replace("\n", "\n\n,,\n"),
        SUMS.replace("\n", ",,\n"),
        SUMS + SUMS,
        SUMS.replace("10", "1.0E+01"),
        pd.DataFrame(ROWS[::-1], columns=["a", "b", "label"], dtype=float).to_csv(index=False),
    ],
    ids=lambda text: repr(text[:16]),
)
def test_a_file_gives_its_frames_task_however_it_was_saved(saved, tmp_path):
    frame = pd.DataFrame([*ROWS, (None, None, None)], columns=["a", "b", "label"])
    expected = lihr.Task.from_table(frame).data_fingerprint
    assert from_text(tmp_path, saved).data_fingerprint == expected


def test_symbols_stay_text_and_labels_come_first(tmp_path):
    text = 'Y,x,op\nno,NA,+\nyes,007,"a, b"\nno,7,é\nyes,10,+\n'
    task = from_text(tmp_path, text, label="y", real_valued=False)
    assert task.words == ("no", "yes", "007", "7", "10", "+", "NA", "a, b", "é")
    assert task.num_classes == 2
    assert examples(task) == [("007 a, b", "yes"), ("10 +", "yes"), ("7 é", "no"), ("NA +", "no")]


def test_a_stray_text_among_whole_numbers_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Column 'b' has '#DIV/0!' among its numbers"):
        from_text(tmp_path, SUMS + "3,#DIV/0!,4\n")


def test_decimals_make_real_valued_inputs_unless_overruled(tmp_path):
    text = "x,y,label\n0.5,-1,cat\n1e-2,2,dog\n"
    task = from_text(tmp_path, text)
    found = {task.words[y]: x.tolist() for (x,), (y,) in task.splits.values()}
    assert found == {"cat": [0.5, -1], "dog": pytest.approx([0.01, 2])}
    assert "0.5" in from_text(tmp_path, text, real_valued=False).words
    assert from_text(tmp_path, SUMS, real_valued=True).train_inputs.dtype == torch.float32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,label\n1700000000.5,a\n1700000001.5,a\n0.5,b\n", "beyond the seven digits"),
        (SUMS + "3,4,9\n", r"row \['3', '4', '9'\], label='9' differs from an earlier row's"),
        ("x,label\n0.5,a\n.50,b\n", "label='b' differs from an earlier row's"),
        (SUMS + "3,,9\n", "b='' is empty"),
        (SUMS + "3,4\n", "label='' is empty"),
        (SUMS + "3,4,7,1\n", "Expected 3 fields in line 123, saw 4"),
        (SUMS.replace("label", "sum"), r"must name one of the columns \['a', 'b', 'sum'\]"),
        (SUMS.replace("a,b", ",b"), "needs a name of its own"),
        ("My sums\n" + SUMS, "names of the columns in its first line"),
        ("\n" + SUMS, "names of the columns in its first line"),
        (SUMS.encode("utf-16"), "must be UTF-8"),
        ("x;label\n0,5;a\n1,5;b\n", "x='0,5' has a comma"),
        ("x,label\n0.5,a\nn/a,b\n", "x='n/a' is no number"),
        ("a,label\n", "a header and at least two rows"),
        ("", "cannot be read"),
    ],
    ids=range(15),
)
def test_a_fault_in_a_file_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_text(tmp_path, text)


def test_a_bad_argument_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"train_fraction=1: must leave .* of the 121"):
        from_text(tmp_path, SUMS, train_fraction=1)
    with pytest.raises(ValueError, match=r"absent\.csv cannot be read"):
        lihr.Task.from_table(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="must be a DataFrame, or the path"):
        lihr.Task.from_table(ROWS)


IMAGES = torch.rand(40, 1, 4, 4, generator=torch.Generator().manual_seed(0))


def is_bright(images):
    return (images.mean(dim=(1, 2, 3)) > 0.5).long()


def mirror(images, generator):
    flipped = torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5
    return torch.where(flipped, images.flip(-1), images)


def pictures(images=IMAGES, **changes):
    """The held-out images are the mirror images of the first ten."""
    data = {"train_inputs": images, "train_labels": is_bright(IMAGES), "transform": mirror}
    data |= {"test_inputs": images[:10].flip(-1), "test_labels": is_bright(IMAGES[:10])}
    return lihr.Task(name="pictures", **(data | changes))


def cnn(task):
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))


def test_a_task_made_in_inference_mode_still_serves_gradients():
    with torch.inference_mode():
        task = pictures()
    assert not any(part.is_inference() for split in task.splits.values() for part in split)


def test_images_are_mixed_as_they_are():
    task = pictures(transform=lambda images, _: images.flip(-2))
    config = tiny(task=task, model=cnn, width=128, method="lihr_rand", sigma=0, batch_size="full")
    trainer, model = Trainer(config, torch.device("cpu")), config.build_model()
    trainer.take_step()
    F.cross_entropy(model(0.8 * IMAGES + 0.2 * IMAGES.flip(-2)), task.train_labels).backward()
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (trainer.model, model)))


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "lihr_max", "micro_batch_size": 5, "validation_fraction": 0.2},
        {"method": "lihr_rand", "partners": "same_label"},
        {"method": "mixup"},
    ],
    ids=str,
)
def test_images_train_and_resume(changes, tmp_path, device):
    config = tiny(task=pictures(), model=cnn, width=128, lr=0.03, **changes)
    train(config.replace(max_steps=10), tmp_path, device)
    run = train(config, tmp_path, device)
    assert run.history.train_loss.iloc[-1] < run.history.train_loss.iloc[0]
    assert_identical(run, train(config, device=device))


def test_images_are_audited_and_identified_by_their_values():
    task = pictures(label=is_bright)
    assert lihr.check_invariance(task) == 8 * 40
    assert lihr.leakage(task, "train").held_out == 0
    assert lihr.leakage(task, "orbit").held_out == pytest.approx(10 / 40 / 2, abs=0.03)
    with pytest.raises(ValueError, match="changes a label"):
        lihr.check_invariance(pictures(label=is_bright, transform=lambda images, _: 1 - images))
    assert pictures(IMAGES.double()).data_fingerprint == task.data_fingerprint
    assert pictures(IMAGES * 0.999).data_fingerprint != task.data_fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": (255 * IMAGES).byte()}, "turn them into floats first"),
        ({"images": IMAGES / 0}, "NaN or infinity"),
        ({"test_inputs": IMAGES[:10, 0]}, "1 × 4 × 4 real numbers and rows of test_inputs 4 × 4"),
        ({"test_inputs": IMAGES[:10]}, "10 training inputs are also in test_inputs"),
        ({"padding": 0}, "real-valued inputs have none"),
        ({}, "reads token ids.*Pass model=make_model"),
    ],
)
def test_a_fault_in_real_valued_data_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        tiny(task=pictures(**changes))
