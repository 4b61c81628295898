"""A run as users see it: its outcome, its history and its weights."""

import copy
import warnings
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lihr_utils.checks import whole_number
from lihr_utils.models.answers import Model, load_stored_weights
from lihr_utils.models.pretrained import is_folder
from lihr_utils.runs import curve
from lihr_utils.runs.building import build_model
from lihr_utils.runs.config import NUMERICS_VERSION, RunConfig
from lihr_utils.runs.formats import Record, checkpoint_name, write_tensors
from lihr_utils.runs.preflight import seconds_per_step
from lihr_utils.runs.progress import duration
from lihr_utils.runs.retraining import departure, retrain, training_device
from lihr_utils.runs.store import Store, StoreLike, open_store, sound_tensors

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """The result of one config. `train`, `sweep` and `load_runs` make these.

    `status` is "grokked", "censored" (the budget ran out first), "diverged", "failed" (see
    `error`) or "not run". `config` is None for a loaded run with a task or function of your
    own, with a model from a folder, or with settings that this copy does not know.
    """

    def __init__(
        self,
        config: RunConfig | None,
        store: Store,
        record: Record | None,
        error: str | None = None,
    ) -> None:
        self.config, self.error = config, error
        self.record: dict[str, Any] = record.fields if record else {}
        self.id: str = self.record["id"] if record or not config else config.run_id
        self.settings: dict[str, Any] = config.settings if config else dict(self.record["config"])
        if "betas" in self.settings:
            self.settings["betas"] = tuple(self.settings["betas"])  # JSON has only lists
        unfinished = "failed" if error else "not run"
        self.status: str = self.record["outcome"]["status"] if record else unfinished
        self._curve = record.curve if record else []
        self._store = store
        self._place = Path(*(record.folder.parts[-2:] if record else self.id.rsplit("-", 1)))

    def __repr__(self) -> str:
        return f"Run({self.id}: {self.summary()})"

    def summary(self) -> str:
        if self.status == "grokked":
            return f"grokked at step {self.steps_to_grok:,}"
        if self.status == "failed":
            return f"failed: {self.error}"
        if not self._curve:
            return self.status
        last = self._curve[-1]
        if self.status == "diverged":
            return f"diverged by step {last['step']:,}"
        return f"censored at step {last['step']:,}, with {last['test_acc']:.1%} held-out accuracy"

    @property
    def superseded(self) -> bool:
        """Whether the run was trained with other numerics than this release's."""
        return self.record.get("numerics_version", NUMERICS_VERSION) != NUMERICS_VERSION

    @property
    def replicates(self) -> list["Run"]:
        """Other records of this id, which `lihr merge` has brought from elsewhere."""
        versions = self._store.versions(*self.id.rsplit("-", 1)) if self.record else []
        others = {r.fields["finished"]: r for r in versions if r.fields != self.record}
        return [Run(self.config, self._store, record) for record in others.values()]

    @property
    def steps_to_grok(self) -> int | None:
        """The step of the first evaluation at 99% held-out accuracy, or None."""
        return self.steps_to(curve.GROKKED)

    def steps_to(self, accuracy: float, split: str = "test") -> int | None:
        """Return the step of the first evaluation at `accuracy` on "test" or "train", or None."""
        if not 0 <= accuracy <= 1 or split not in ("train", "test"):
            raise ValueError(
                f"accuracy={accuracy!r}, split={split!r}: must be in [0, 1], and train or test."
            )
        return curve.steps_to(self._curve, accuracy, f"{split}_acc")

    @property
    def cost_to_grok(self) -> dict[str, float] | None:
        """Passes and seconds of training up to `steps_to_grok`, evaluation aside."""
        row = curve.first_reaching(self._curve, curve.GROKKED)
        return None if row is None else {name: row[name] for name in curve.PASSES + curve.TIMES}

    @property
    def _cost(self) -> dict[str, float]:
        """Passes and seconds of training up to the last step."""
        return {name: self._curve[-1][name] for name in curve.PASSES + curve.TIMES}

    @cached_property
    def history(self) -> "pd.DataFrame":
        """One row for each evaluation, from step 0. It holds no timings, so it is repeatable."""
        import pandas as pd  # workers never need it

        columns = ["step", *curve.METRICS, *curve.PASSES, *curve.own_columns(self._curve)]
        return pd.DataFrame(self._curve, columns=columns)

    def model(self, step: int | None = None) -> Model:
        """Return the model at `step` (default: the last), on the CPU and in eval mode.

        Where no checkpoint is stored, this trains up to that step again, and warns that it does.
        """
        if not self._curve:
            raise ValueError(f"Run {self.id} has no model: {self.summary()}.")
        if self.config is None and "model_code" in self.settings:
            raise ValueError(
                f"Run {self.id} has your model {self.settings['model']}, and a record holds no "
                "code. Pass its config and this store to train(), and ask the run that it returns."
            )
        last = int(self._curve[-1]["step"])
        step = last if step is None else whole_number("step", step, 0, last)
        if not self._weights_file(step).exists():
            config = self._check_retrainable(step)
            seconds = step * seconds_per_step(config, training_device(self.record))
            missing = f"Run {self.id} has no checkpoint at step {step:,}"
            warnings.warn(f"{missing}: retraining takes about {duration(seconds)}.", stacklevel=2)
        model, notes = self._checkpoint(step, progress=True)
        if notes.get("replicate"):
            warnings.warn(departure(self.record, notes), stacklevel=2)
        return model

    @property
    def _folder(self) -> Path:
        return self._store.root / self._place

    def _weights_file(self, step: int) -> Path:
        own = self._folder / checkpoint_name(step)
        return own if own.exists() else self._store.retrained / self._place / own.name

    def _checkpoint(self, step: int, progress: bool = False) -> tuple[Model, dict[str, Any]]:
        """Return the model at `step` and its notes, which say if it is a replicate."""
        weights, notes = sound_tensors(self._weights_file(step)) or self._retrain(step, progress)
        described = copy.deepcopy(self.record["architecture"])
        if "revision" in self.settings:  # a folder may have moved since the record was made
            described["LanguageModel"]["source"][0] = self.settings["model"]
        own = self.config if "factory" in described else None
        model = own.build_model() if own else build_model(described, seed=0)
        load_stored_weights(model, weights)
        return model.eval(), notes

    def _check_retrainable(self, step: int) -> RunConfig:
        missing = f"Run {self.id} has no checkpoint at step {step:,}"
        if self.superseded:
            raise ValueError(f"{missing}, and its numerics are superseded: it cannot be retrained.")
        if self.config is None:
            raise ValueError(
                f"{missing}. Pass its config, with its Task or folder, to train() and ask again."
            )
        return self.config

    def _retrain(self, step: int, progress: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
        def keep(weights: dict[str, Tensor], notes: dict[str, Any]) -> None:
            try:
                if not (path := self._weights_file(notes["step"])).exists():
                    write_tensors(path, weights, notes)
            except OSError as error:
                self._store.warn_once(f"Retrained weights are not stored: {error.strerror}.")

        config = self._check_retrainable(step)
        return retrain(config, self.record, self._curve, step, keep, progress)


def load_runs(store: StoreLike) -> list[Run]:
    """Open every finished run in a store, superseded ones too. A warning names any left out."""
    opened = open_store(store)
    if not any(layer.is_dir() for layer in opened.layers):
        raise ValueError(f"store={str(store)!r}: there is no such folder.")
    return [Run(_config_of(record, opened), opened, record) for record in opened.records()]


def _config_of(record: Record, store: Store) -> RunConfig | None:
    settings = record.fields["config"]
    if "revision" in settings and is_folder(settings["model"]):
        return None  # the folder may be gone, or hold another model by now
    # A task or function from a cell, or a setting from a later release, cannot be rebuilt.
    if not settings.keys() <= RunConfig.model_fields.keys():
        return None
    try:
        return RunConfig(**settings)
    except ValueError as error:
        store.warn_once(f"Run {record.fields['id']} opens without its config: {error}")
        return None
