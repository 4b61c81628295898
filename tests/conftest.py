import re
import signal

import pytest
import torch
from hypothesis import settings
from pretend_gpu import PretendGpu

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, as would its children, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

_ON_A_DEVICE = re.compile(r"mark\.gpu|def test_\w+\([^)]*(\b|real_)device\b")


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, collect only CUDA tests that need no Jupyter, which a machine may lack."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py":
        text = collection_path.read_text(encoding="utf-8")
        return "import jupytext" in text or not _ON_A_DEVICE.search(text) or None


@pytest.fixture(autouse=True)
def pretend_gpu(request):
    """Stand in for a missing GPU, in a test that is marked to need one."""
    mark = request.node.get_closest_marker("gpu")
    if mark is None or torch.cuda.is_available():
        yield None
    elif any(each.kwargs.get("real") for each in request.node.iter_markers("gpu")):
        pytest.skip("it needs a real GPU")
    else:
        with PretendGpu().installed() as gpu:
            yield gpu


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu(real=True))])
def real_device(request):
    """For a test in another process, or one too long for the pretend GPU."""
    return torch.device(request.param)
