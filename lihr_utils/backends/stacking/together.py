"""Training several stacks side by side. On a GPU each has a stream, so that small ones overlap."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial

import torch

from lihr_utils.backends.stacking.helpers import Helpers
from lihr_utils.backends.stacking.replay import replayable
from lihr_utils.backends.stacking.stack import Stack
from lihr_utils.runs.trainer import Trainer, timed

MOST_STEPS_UNINTERRUPTED = 250
_FORWARD_EQUIVALENTS = {"gradient_passes": 3, "forward_passes": 1}


class Lane:
    """A stack with its replays. The stack does not hold them: that cycle would keep its memory."""

    def __init__(
        self, members: Sequence[Trainer], helpers: Helpers, stream: torch.cuda.Stream | None
    ) -> None:
        self.members, self.stream = members, stream
        wait_for(members[0].device)
        with torch.cuda.stream(stream):
            self.stack = Stack(members, helpers)
        wait_for(members[0].device)
        self.update = replayable(self.stack.update, stream)
        self.score = replayable(self.stack.score, stream)

    def start_step(self) -> None:
        with torch.cuda.stream(self.stream):
            self.stack.draws.refill()
            self.update()
        for member in self.members:
            member.step += 1
            for kind, passes in self.stack.passes.items():
                member.cost[kind] += passes

    @property
    def work(self) -> int:
        return sum(_FORWARD_EQUIVALENTS[kind] * n for kind, n in self.stack.passes.items())


def new_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def take_steps(lanes: Sequence[Lane], count: int) -> None:
    """Wait for the device only after the last one."""
    with timed({member: lane.work for lane in lanes for member in lane.members}):
        for _ in range(count):
            for lane in lanes:
                lane.start_step()
        wait_for(lanes[0].stack.device)


def evaluate_if_due(lanes: Sequence[Lane]) -> None:
    due = [lane for lane in lanes if any(member.is_due for member in lane.members)]
    for lane in due:
        with torch.cuda.stream(lane.stream):
            lane.score()
    for lane in due:
        with torch.cuda.stream(lane.stream):
            scores = lane.stack.read_scores()
        for member, row in zip(lane.members, scores, strict=True):
            member.evaluate_if_due(row)


def train_together(
    stacks: Sequence[Sequence[Trainer]], after_steps: Callable[[Trainer], None]
) -> Generator[list[Trainer], None, None]:
    """Yield, at each pause, the members that have just ended. Their stacks go on without them."""
    left = [member for stack in stacks for member in stack]
    for member in left:
        member.begin(partial(after_steps, member))
    streams = [new_stream(stack[0].device) for stack in stacks]
    lanes: dict[int, Lane] = {}
    with closing(Helpers(left)) as helpers:
        while True:
            yield [member for member in left if member.step >= member.end]
            if not (left := [member for member in left if member.step < member.end]):
                return
            for index, stack in enumerate(stacks):
                members = [member for member in stack if member in left]
                if index in lanes and lanes[index].members != members:
                    del lanes[index]  # first, as its graphs take the stream's workspace along
                if members and index not in lanes:
                    lanes[index] = Lane(members, helpers, streams[index])
            take_steps(list(lanes.values()), min(map(_steps_to_pause, left)))
            evaluate_if_due(list(lanes.values()))
            for member in left:
                after_steps(member)


def _steps_to_pause(member: Trainer) -> int:
    periods = filter(None, map(member.settings.get, ("eval_every", "checkpoint_every")))
    to_each = (every - member.step % every for every in periods)
    return min(member.end - member.step, MOST_STEPS_UNINTERRUPTED, *to_each)
