"""Repeating one piece of work as a CUDA graph, which spares the host thousands of launches."""

import warnings
from collections.abc import Callable

import torch

EAGER_CALLS = 2
"""These create the optimisers' state and cuBLAS's workspace, which a capture must not."""


def replayable(work: Callable[[], None], stream: torch.cuda.Stream | None) -> Callable[[], None]:
    """`work` must read and write the same tensors at each call, and change nothing in Python.

    Call the result under `stream`, which is None on a CPU.
    """
    if stream is None:
        return work
    calls, repeat = 0, work

    def call() -> None:
        nonlocal calls, repeat
        if calls == EAGER_CALLS:
            repeat = _captured(work, stream)
        calls += 1
        repeat()

    return call


def _captured(work: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[stream.device.index]
    # A capture that fails leaves the generator's state marked as being captured.
    spare_state = generator.clone_state()
    try:
        # Nor does it restore the stream. Calls of CUDA from other threads must not spoil it.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capture:
            work()  # noted down, and not yet done
    except RuntimeError as error:
        generator.graphsafe_set_state(spare_state)
        cause = str(error.__context__ or error).splitlines()[0]
        warnings.warn(f"A stack goes on more slowly, without a CUDA graph: {cause}", stacklevel=2)
        return work
    return graph.replay
