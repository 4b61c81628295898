"""Repeating one piece of work as a CUDA graph, which spares the host thousands of launches."""

from collections.abc import Callable, Sequence
from itertools import cycle

import torch

EAGER_CALLS = 2
"""These create the optimisers' state and cuBLAS's workspace, which a capture must not."""
LANES = 8


def replayable(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`work` must read and write the same tensors at each call, and change nothing in Python."""
    return _Graph(work, device) if device.type == "cuda" else work


def side_by_side(works: Sequence[Callable[[], None]], device: torch.device) -> Callable[[], None]:
    """Join independent pieces of work, each too small to fill a GPU, so that they overlap there."""

    def in_turn() -> None:
        for work in works:
            work()

    if device.type != "cuda":
        return in_turn
    lanes = [torch.cuda.Stream(device) for _ in works[:LANES]]

    def in_lanes() -> None:
        main = torch.cuda.current_stream(device)
        for lane in lanes:
            lane.wait_stream(main)
        for work, lane in zip(works, cycle(lanes)):
            with torch.cuda.stream(lane):
                work()
        for lane in lanes:
            main.wait_stream(lane)

    return in_lanes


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
