"""The tour's text against its committed runs and measurements."""

import json

import nbformat
import numpy as np
import pytest
from helpers import PROJECT, published, says

import lihr_utils as lihr

PLAIN, LIHR = "Weight decay", "LIHR-RAND"


def test_the_race():
    runs = published("runs_00").set_index("arm")
    fit, grok = runs["steps_to_fit"], runs["steps_to_99"]
    says("00", f"its half at step {fit[PLAIN]:.0f} and the other half at step {grok[PLAIN]:.0f}")
    says("00", f"it knows both at step {max(fit[LIHR], grok[LIHR]):.0f}")
    says("00", f"some {round(grok[PLAIN] - fit[PLAIN], -2):.0f} steps later")
    assert fit[PLAIN] < fit[LIHR] < grok[LIHR] < grok[PLAIN]
    paper = lihr.RunConfig()
    says("00", f"{runs['lr'][PLAIN] / paper.lr:.0f} times its learning rate")
    assert 2 * runs["width"][PLAIN] == paper.width


def test_the_look_inside():
    moments = published("tour_moments").set_index(["arm", "step"])
    mirrored, top = moments["mirrored"], moments["largest_eigenvalue"]
    says("00", f"{mirrored[PLAIN, 600]:.0%} of them are mirror images")
    says("00", f"ends at {top[PLAIN, 1500]:.0f} under weight decay, and at {top[LIHR, 1500]:.0f}")
    assert top[PLAIN, 0] < top[PLAIN, 200] < top[PLAIN, 600] < top[PLAIN, 1500]
    assert moments["test_acc"][PLAIN, 200] < 0.1 < 0.98 < moments["test_acc"][LIHR, 600]
    for arm in (PLAIN, LIHR):
        share = moments["top_five"][arm]
        assert max(share[0], share[200]) < 0.3 < 0.8 < share[1500]


def test_the_tables_of_right_answers_agree_with_the_recorded_curves():
    task = lihr.modular_task("add", p=47, seed=0)
    moments = published("measurements_00")
    assert len(moments) == 32
    for moment in moments.itertuples():
        table = np.array(json.loads(moment.table))
        for mark, x, accuracy in [
            (1, task.train_inputs, moment.train_acc),
            (2, task.test_inputs, moment.test_acc),
        ]:
            assert (table[x[:, 2], x[:, 0]] == mark).mean() == pytest.approx(accuracy, abs=1e-3)


def test_unrun_it_has_still_pictures_and_no_dead_controls():
    cells = nbformat.read(PROJECT / "notebooks" / "00_tour.ipynb", as_version=4).cells
    shown = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) == 7
    assert sum("The controls appear here" in data.get("text/plain", "") for data in shown) == 2
    assert not any("widget" in kind for data in shown for kind in data)
