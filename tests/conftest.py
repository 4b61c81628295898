import re
import signal

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, as would its children, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

_ON_A_DEVICE = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bdevice\b")


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, collect only CUDA tests that need no Jupyter: a rented machine may lack it."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py":
        text = collection_path.read_text(encoding="utf-8")
        return "import jupytext" in text or not _ON_A_DEVICE.search(text) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
