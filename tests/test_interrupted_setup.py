import signal
import weakref

import pytest
from helpers import tiny

import lihr_utils as lihr
from lihr_utils.runs import recording


@pytest.mark.parametrize("backend", ["local", "stack"])
def test_ctrl_c_is_not_lost_in_a_callback_while_a_run_is_set_up(tmp_path, monkeypatch, backend):
    """Python ignores an exception in a weak reference's callback, and every import has one."""
    build = recording.Trainer

    def interrupted(*arguments):
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        return build(*arguments)

    monkeypatch.setattr(recording, "Trainer", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lihr.sweep([tiny(), tiny(seed=1)], store=tmp_path, workers=1, device="cpu", backend=backend)
    assert not list(tmp_path.rglob("record.json"))
