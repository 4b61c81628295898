"""Which runs stack, and training a stack of them into a store."""

import json
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import torch
from filelock import Timeout

from lihr_utils.backends.stacking.stack import OWN_SETTINGS
from lihr_utils.backends.stacking.together import train_together
from lihr_utils.runs.building import architecture
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.interrupts import saving_at_interrupt
from lihr_utils.runs.jobs import Report, attempt, cause_of, raise_if_fatal
from lihr_utils.runs.machine import training_numerics
from lihr_utils.runs.recording import LOCK_WAIT_SECONDS, StoredTraining, TrainingJob
from lihr_utils.runs.store import Store
from lihr_utils.runs.trainer import Trainer, rule_settings

_ONLY_USUAL = ("model", "precision", "betas", "grad_clip", "warmup_steps", "schedule")
"""A stack knows these settings at their defaults alone, and runs no code of a user's."""


def can_stack(config: RunConfig) -> bool:
    """On inputs of one token some weights get no gradient, which a stack's rows cannot express."""
    defaults = RunConfig.model_fields
    plain = not config._code and all(getattr(config, n) == defaults[n].default for n in _ONLY_USUAL)
    return plain and config.build_task().length > 1


def _kind(config: RunConfig) -> str:
    """Runs of one kind can share a stack. One that cannot be stacked is a kind of its own."""
    if not can_stack(config):
        return config.run_id
    rule = {k: v for k, v in rule_settings(config).items() if k not in OWN_SETTINGS}
    sizes = architecture(config), config._batch_rows, config.micro_batch_size, config.eval_every
    return json.dumps([config.method, rule, *sizes], sort_keys=True)


def stacks(configs: Sequence[RunConfig], most: Callable[[RunConfig], int]) -> list[list[RunConfig]]:
    """Group runs into stacks of even size, with at most `most(config)` members."""
    kinds: dict[str, list[RunConfig]] = {}
    for config in configs:
        kinds.setdefault(_kind(config), []).append(config)
    groups = []
    for alike in kinds.values():
        count = math.ceil(len(alike) / most(alike[0]))
        groups += [alike[start::count] for start in range(count)]
    return groups


@dataclass(frozen=True)
class StackJob:
    """A stack for each kind of run among `configs`, all trained side by side."""

    store: Store
    configs: list[RunConfig]

    @property
    def ids(self) -> list[str]:
        return [config.run_id for config in self.configs]

    def lacking(self) -> list[str]:
        return [config.run_id for config in self._unfinished()]

    def _unfinished(self) -> list[RunConfig]:
        return [config for config in self.configs if self.store.find(config) is None]

    def do(self, device: torch.device, report: Report) -> bool:
        try:
            self._train_those_not_locked(device, report)
        except Exception as error:
            raise_if_fatal(error, self.store)
            cause = cause_of(error)
        else:
            return not self._unfinished()
        # One member's fault, or too little memory for all, must not cost the others.
        warnings.warn(f"A stack failed, so its runs go on one by one. {cause}", stacklevel=2)
        alone = [attempt(TrainingJob(self.store, c), device, report) for c in self._unfinished()]
        if errors := dict.fromkeys(each.error for each in alone if each.error):
            raise RuntimeError("; ".join(errors))
        return not self._unfinished()

    def _train_those_not_locked(self, device: torch.device, report: Report) -> None:
        with ExitStack() as locks, training_numerics(1, device, repeatable=False):
            free = []
            for config in self._unfinished():
                with suppress(Timeout):
                    locks.enter_context(self.store.lock(config).acquire(timeout=0))
                    free += [config] * (self.store.find(config) is None)
            if free:
                self._train(free, device, report)
            else:
                time.sleep(LOCK_WAIT_SECONDS)

    def _train(self, configs: list[RunConfig], device: torch.device, report: Report) -> None:
        trainings: dict[Trainer, StoredTraining] = {}
        kinds: dict[str, list[Trainer]] = {}
        for config in configs:
            training = StoredTraining(self.store, config, device, report, len(configs))
            trainings[training.trainer] = training
            kinds.setdefault(_kind(config), []).append(training.trainer)

        def save_all() -> None:
            for training in trainings.values():
                training.save_state()

        pauses = train_together(list(kinds.values()), lambda member: trainings[member].after_step())
        with saving_at_interrupt(save_all) as stop_if_asked, closing(pauses):
            for ended in pauses:
                for member in ended:
                    trainings.pop(member).finish()
                    # Its views would keep the whole of an old stack on the GPU.
                    member.model.zero_grad()
                    member.model.cpu()
                    member.stages.clear()
                stop_if_asked()
