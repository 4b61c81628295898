"""Repeating one piece of work as a CUDA graph, which spares the host thousands of launches."""

from collections.abc import Callable

import torch

EAGER_CALLS = 2
"""These create the optimisers' state and cuBLAS's workspace, which a capture must not."""


def replayable(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`work` must read and write the same tensors at each call, and change nothing in Python."""
    return _Graph(work, device) if device.type == "cuda" else work


class _Graph:
    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self.work, self.device, self.calls = work, device, 0
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls <= EAGER_CALLS:
            main = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(main)
            with torch.cuda.stream(self.stream):
                self.work()
            main.wait_stream(self.stream)
            return
        if self.calls == EAGER_CALLS + 1:
            # The thread that pins the next draws calls CUDA too, which must not spoil the capture.
            capture = torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            )
            # A capture that fails does not restore the stream by itself.
            with torch.cuda.stream(self.stream), capture:
                self.work()  # noted down, and not yet done
        self.graph.replay()
