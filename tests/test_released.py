"""What has been released stays: each name, argument, flag and setting of data/released.json."""

import inspect
import json
import re

import pytest
from helpers import PROJECT

import lihr_utils as lihr
from lihr_utils import cli
from lihr_utils.profiles import SETTINGS

RELEASED = json.loads((PROJECT / "tests" / "data" / "released.json").read_text(encoding="utf-8"))


def test_every_name_is_there_with_its_arguments_in_their_order():
    for path, arguments in RELEASED["names"].items():
        name, _, member = path.partition(".")
        assert name in lihr.__all__
        found = getattr(lihr, name)
        if member and member not in getattr(found, "__annotations__", {}):
            found = getattr(found, member)
        if arguments:
            now = inspect.signature(found).parameters
            assert [each for each in now if each in arguments] == arguments, path


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_there(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_every_setting_is_there():
    assert set(RELEASED["settings"]["run"]) <= set(lihr.RunConfig.model_fields)
    assert set(RELEASED["settings"]["profile"]) <= set(SETTINGS)
