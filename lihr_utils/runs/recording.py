"""Training one run into a store: resume where possible, save on the way, record at the end."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from lihr_utils.files import write_atomically
from lihr_utils.methods.optimizers import TO_ZERO
from lihr_utils.models.answers import stored_weights
from lihr_utils.models.language import LanguageModel
from lihr_utils.runs.building import architecture
from lihr_utils.runs.config import NUMERICS_VERSION, RunConfig
from lihr_utils.runs.curve import outcome, own_stop
from lihr_utils.runs.formats import (
    RECORD,
    STATE,
    DamagedError,
    checkpoint_name,
    pack_bits,
    write_record,
    write_tensors,
)
from lihr_utils.runs.interrupts import saving_at_interrupt
from lihr_utils.runs.jobs import Report
from lihr_utils.runs.machine import describe_machine, training_numerics
from lihr_utils.runs.store import Store, budgets, set_aside, sound_record, sound_tensors
from lihr_utils.runs.trainer import Trainer

SAVE_EVERY_SECONDS = 10.0
WEIGHTS_A_SAVE = 1e7
"""A larger model saves less often: one with a billion trainable weights, every 17 minutes."""
RUNS_A_SAVE = 4
"""So does a larger stack, since the GPU stands still while each member is saved."""
REPORT_EVERY_SECONDS = 0.5
LOCK_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class TrainingJob:
    store: Store
    config: RunConfig
    threads: int = 1

    @property
    def ids(self) -> list[str]:
        return [self.config.run_id]

    @property
    def lock_file(self) -> Path:
        return self.store.lock_file(self.config)

    def lacking(self) -> list[str]:
        return self.ids if self.store.find(self.config) is None else []

    def do(self, device: torch.device, report: Report) -> bool:
        try:
            lock = self.store.lock(self.config).acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            return False
        with lock, training_numerics(self.threads, device):
            if self.lacking():
                training = StoredTraining(self.store, self.config, device, report)
                with saving_at_interrupt(training.save_state) as stop_if_asked:

                    def after_step() -> None:
                        training.after_step()
                        stop_if_asked()

                    training.trainer.run(after_step)
                    training.finish()
        return True


class StoredTraining:
    """A trainer at the furthest saved state. Its caller holds the run's lock."""

    def __init__(
        self, store: Store, config: RunConfig, device: torch.device, report: Report, stack: int = 0
    ) -> None:
        self.store, self.config, self.run_id, self.report = store, config, config.run_id, report
        self.home = self.folder = store.folder(config)
        # PyTorch imports more of itself here, and Python may drop a Ctrl-C in an import.
        with saving_at_interrupt(lambda: None):
            self.trainer = Trainer(config, device)
        self.machine = describe_machine(device, isinstance(self.trainer.model, LanguageModel))
        if stack:
            self.machine["stacked"] = True  # it rounds differently, and its seconds are a share
        self.earlier_machines: list[dict[str, Any]] = []
        self.started = time.time()
        weights = max(1, stack) * sum(weight.numel() for weight in self.trainer.parameters)
        self.save_every = SAVE_EVERY_SECONDS * max(1, weights / WEIGHTS_A_SAVE, stack / RUNS_A_SAVE)
        self.saved_at = self.reported_at = time.monotonic()
        self.reported_rows = 0
        self._choose_folder()
        self._resume()

    def _choose_folder(self) -> None:
        """A sound record that is to be replaced stays where it is until the new run has ended."""
        if (self.home / RECORD).exists():
            try:
                sound_record(self.home)
                self.folder = self.home.with_name(f"{self.home.name}.fresh")
            except DamagedError:
                set_aside(self.home, "damaged")
        if self.folder.exists() and self.folder.stat().st_mtime < self.store.fresh_since:
            set_aside(self.folder, "replaced")
        for leftover in self.folder.glob(".*.partial"):
            leftover.unlink()

    def _resume(self) -> None:
        """Take up the furthest saved state within the budget, whichever budget saved it."""
        usable = [
            (folder, *state)
            for folder in dict.fromkeys([self.folder, *budgets(self.folder.parent)])
            if (state := sound_tensors(folder / STATE))
            and state[1]["step"] <= self.config.max_steps
            and state[1]["started"] >= self.store.fresh_since
        ]
        if not usable:
            return
        folder, tensors, notes = max(usable, key=lambda state: state[2]["step"])
        self.trainer.restore(tensors, notes)
        self.started = notes["started"]
        self.earlier_machines = [each for each in notes["machines"] if each != self.machine]
        if folder != self.folder:
            self._copy_checkpoints(folder)

    def _copy_checkpoints(self, folder: Path) -> None:
        for path in folder.glob(checkpoint_name("*")):
            write_atomically(self.folder / path.name, path.read_bytes())

    def after_step(self) -> None:
        trainer, now = self.trainer, time.monotonic()
        if (every := self.config.checkpoint_every) and trainer.step % every == 0:
            self._save_checkpoint()
        if now - self.saved_at >= self.save_every:
            self.save_state()
            self.saved_at = time.monotonic()
        rows, self.reported_rows = trainer.curve[self.reported_rows :], len(trainer.curve)
        if rows or now - self.reported_at >= REPORT_EVERY_SECONDS:
            for row in rows or trainer.curve[-1:]:
                self.report(self.run_id, trainer.step, trainer.end, row)
            self.reported_at = now

    def _save_checkpoint(self) -> None:
        step, weights = self.trainer.step, stored_weights(self.trainer.model)
        write_tensors(self.folder / checkpoint_name(step), weights, {"step": step})

    def save_state(self) -> None:
        tensors, notes = self.trainer.state()
        notes |= {"started": self.started, "machines": [*self.earlier_machines, self.machine]}
        write_tensors(self.folder / STATE, tensors, notes)

    def finish(self) -> None:
        trainer = self.trainer
        keep = self.config.keep_weights
        could_go_on = keep and self.config.schedule not in TO_ZERO
        could_go_on &= trainer.step < own_stop(trainer.curve, trainer.settings)
        fields = {
            "id": self.config.run_id,
            "numerics_version": NUMERICS_VERSION,
            "config": trainer.settings,
            "architecture": architecture(self.config),
            "outcome": outcome(trainer.curve),
            "pretraining": trainer.pretraining,
            "machine": self.machine,
            "earlier_machines": self.earlier_machines,
        }
        if trainer.task.words is not None:
            answers = trainer.correct_answers()
            fields["correct"] = {split: pack_bits(bits) for split, bits in answers.items()}
        try:
            if keep:
                self._save_checkpoint()
            if could_go_on:
                self.save_state()
        finally:
            # The small record may still fit on a disk that refused the weights.
            write_record(self.folder, fields | {"finished": time.time()}, trainer.curve)
            if self.folder != self.home:
                set_aside(self.home, "replaced")
                self.folder.rename(self.home)
        if not could_go_on:
            (self.home / STATE).unlink(missing_ok=True)
