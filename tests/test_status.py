import re

from lihr_utils import cli
from lihr_utils.profiles import load_profile
from lihr_utils.runs.trainer import Trainer
from lihr_utils.study.folders import result_folders


def test_status_follows_a_profile_through_failure_and_training(tmp_path, capsys, monkeypatch):
    options = ["--profile", "smoke", "--only", "01,04", "--results", str(tmp_path)]
    options += ["-p", "methods", "weight_decay,sam", "-p", "seeds", "[0,1]"]
    train = ["train", *options, "--workers", "1", "--device", "cpu"]

    def status():
        """Return done, running, queued, failed and remaining, for runs and for measurements."""
        capsys.readouterr()
        assert cli.main(["status", *options]) == 0
        text = capsys.readouterr().out
        rows = re.findall(r"^(?:All runs, each once|Measurements) +([\d ]+)$", text, re.M)
        return [list(map(int, row.split())) for row in rows], text

    assert status()[0] == [[0, 0, 0, 0, 4], [0, 0, 0, 0, 0]]
    assert not list(tmp_path.iterdir())

    real = Trainer.run

    def run(trainer, *arguments):
        if trainer.settings["method"] == "sam":
            raise MemoryError("too large")
        real(trainer, *arguments)

    monkeypatch.setattr(Trainer, "run", run)
    assert cli.main(train) == 1
    assert "2 failure(s)" in capsys.readouterr().err
    (runs, measurements), text = status()
    assert runs == [2, 0, 0, 2, 0]
    assert measurements[0] == sum(measurements) > 0
    assert text.count("MemoryError: too large") == 2

    store = result_folders("smoke", tmp_path).store()
    with store.lock(load_profile("smoke").config("add", "sam", 0)):
        assert status()[0][0] == [2, 1, 0, 1, 0]

    def read_only(path, **_):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("lihr_utils.backends.whereabouts.FileLock", read_only)
    with store.lock(load_profile("smoke").config("add", "sam", 0)):
        assert status()[0][0] == [2, 1, 0, 1, 0]

    monkeypatch.undo()
    assert cli.main([*train, "--backend", "{name: local, stack: 2}"]) == 0
    counts, text = status()
    assert counts == [[4, 0, 0, 0, 0], [measurements[0] + 2, 0, 0, 0, 0]]
    assert "Failed" not in text
