"""This machine as a back end: how many workers, and on which devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import loky
import torch

from lihr_utils.backends.workers import run_here, run_on_workers
from lihr_utils.runs.jobs import Endings, J, Report
from lihr_utils.runs.machine import device_name, memory_bytes, resolve_device
from lihr_utils.runs.store import Store
from lihr_utils.screen import Screen


def visible_gpus(device: str | torch.device) -> list[torch.device]:
    """PyTorch counts what CUDA_VISIBLE_DEVICES leaves, and workers inherit that variable."""
    if device_name(device) not in ("auto", "cuda"):
        raise ValueError(
            f"device={device!r}: backend 'gpus' uses every visible GPU. Leave the device out, and "
            "choose them with CUDA_VISIBLE_DEVICES."
        )
    if not torch.cuda.is_available():
        raise ValueError(f"backend='gpus': PyTorch {torch.__version__} sees no GPU here.")
    return [resolve_device(f"cuda:{index}") for index in range(torch.cuda.device_count())]


@dataclass(frozen=True)
class Local:
    devices: list[torch.device]
    wanted_workers: int | None
    stack: int
    isolated: bool = False
    """Whether even a single worker is a process of its own, whose death can be survived."""

    @property
    def device(self) -> torch.device:
        """The one that stands for all in checks and estimates: that with the least memory."""
        return min(self.devices, key=memory_bytes)

    def workers(self, jobs: int, bytes_each: float) -> int:
        cpus, devices = loky.cpu_count(), len(self.devices)
        wanted = self.wanted_workers or (cpus if self.device.type == "cpu" else devices)
        fit = devices * int(memory_bytes(self.device) // bytes_each)
        return max(1, min(wanted, max(cpus, devices), fit, jobs))

    def largest_stack(self, bytes_each: float) -> int:
        return max(1, min(self.stack, int(memory_bytes(self.device) // bytes_each)))

    def under_way(self, store: Store, ids: Sequence[str]) -> set[str]:
        """No local job outlasts its sweep, and the runs' locks keep two sweeps apart."""
        return set()

    def run(
        self, jobs: Sequence[J], bytes_each: float, report: Report, screen: Screen
    ) -> Endings[J]:
        count = self.workers(len(jobs), bytes_each)
        if count == 1 and not self.isolated:
            return run_here(jobs, self.devices[0], report)
        if self.wanted_workers is None:  # a spare GPU's worker starts only for a retry
            count = max(count, len(self.devices))
        return run_on_workers(jobs, list(islice(cycle(self.devices), count)), report)
