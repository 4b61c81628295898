"""The settings of a run, and the id that they hash to."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from lihr_utils.checks import known_name
from lihr_utils.methods import METHODS, Method
from lihr_utils.methods.optimizers import ADAM_BETAS, OPTIMIZERS, SCHEDULES, TO_ZERO, WITH_BETAS
from lihr_utils.models.catalogue import BUILT_IN, SIZED_BY_SETTINGS, is_pretrained, read_model
from lihr_utils.models.pretrained import is_folder, resolve_revision
from lihr_utils.runs.curve import GROKKED
from lihr_utils.runs.fingerprint import fingerprint
from lihr_utils.runs.own_code import checked, checked_metrics, name_of
from lihr_utils.settings import Settings, above_zero, at_least_zero, share, whole
from lihr_utils.tasks.catalogue import (
    TASK_SETTINGS,
    TASKS,
    least_training_size,
    named_task,
    task_defaults,
)
from lihr_utils.tasks.graphs import QUESTIONS
from lihr_utils.tasks.modular import OPERATIONS
from lihr_utils.tasks.partners import PARTNER_RULES
from lihr_utils.tasks.task import Task
from lihr_utils.tasks.text import GROUPS
from lihr_utils.tasks.validation import validation_size, validation_task

if TYPE_CHECKING:
    from lihr_utils.models.answers import Model

NUMERICS_VERSION = 1
"""Raise this when a change moves what any config trains to; the golden runs tell you when."""

METHOD_SETTINGS = sorted({name for m in METHODS.values() for name in (*m.defaults, *m.fixed)})
_NAMES: dict[str, Iterable[str]] = {
    "task": TASKS,
    "group": GROUPS,
    "method": METHODS,
    "partners": PARTNER_RULES,
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
    "precision": ["float32", "bfloat16"],
}
_OWN_CODE = {"model": BUILT_IN, "method": list(METHODS), "optimizer": list(OPTIMIZERS)}
"""The settings that may be a user's function, and their built-in names."""
_SIZES = ["width", "layers", "heads"]
_HALVING = ["halve_from", "halve_every"]
_LANGUAGE_SETTINGS = ["lora_rank", "lora_alpha", "gradient_checkpointing"]
MODEL_SETTINGS = [*_SIZES, *_LANGUAGE_SETTINGS, "init_std", "revision"]
_NOT_IN_THE_ID = ["max_steps", "checkpoint_every", "keep_weights"]
_NOT_IN_THE_ID += ["micro_batch_size", "gradient_checkpointing"]  # these fit a run to a machine
_Beta = Annotated[float, Field(ge=0, lt=1)]


def method_preset(method: str | Callable[..., Any], has_group: bool = True) -> Method:
    """A user's method takes partners, by default from the task's group if it has one."""
    if isinstance(method, str):
        return METHODS[method]
    return Method(method, {"partners": "train" if has_group else "same_label", "dropout": 0.0})


def model_settings(model: str | dict[str, Any] | Callable[..., Any]) -> list[str]:
    """List those of `MODEL_SETTINGS` that a model takes."""
    if callable(model):
        return []
    sizes = _SIZES if model in SIZED_BY_SETTINGS else []
    if model == "transformer":
        return [*sizes, "init_std"]
    return [*sizes, *_LANGUAGE_SETTINGS, "revision" if is_pretrained(model) else "init_std"]


class RunConfig(Settings):
    """Everything that decides a run. The defaults are the paper's setting for a + b.

    A method's own settings default to its preset; see docs/reference.md. `model`, `method` and
    `optimizer` may be functions of your own, as that page shows.

    >>> RunConfig(task="add", p=47, method="lihr_rand", sigma=0.02).settings["alpha"]
    0.2
    """

    # A default is left out of the run id, so changing one would mislabel stored runs.
    task: str | Task = Field("add", description="a task's name or a Task")
    p: int | None = Field(None, description="a whole number")
    train_fraction: float | None = Field(None, description="a number between 0 and 1")
    group: str | None = None
    train_graphs: int | None = whole(None, 1, 20_000)
    test_graphs: int | None = whole(None, 1, 20_000)
    split_seed: int | None = whole(None, 0, 2**63 - 1)
    validation_fraction: float | None = Field(None, gt=0, lt=1, description="a number in (0, 1)")

    model: str | dict[str, Any] | Callable[..., Any] = "transformer"
    width: int = whole(128, 1, 16_384)
    layers: int = whole(2, 1, 128)
    heads: int = whole(4, 1, 128)
    init_std: float | None = above_zero(None)
    revision: str | None = Field(None, min_length=1, description="a branch, tag or commit")
    lora_rank: int | None = whole(None, 1, 4096)
    lora_alpha: float | None = above_zero(None)

    method: str | Callable[..., Any] = "weight_decay"
    alpha: float | None = Field(None, ge=0, le=1, description="a number in [0, 1]")
    sigma: float | None = at_least_zero(None)
    partners: str | None = None
    candidates: int | None = whole(None, 1, 64)
    rho: float | None = above_zero(None)
    penalty: float | None = at_least_zero(None)
    samples: int | None = whole(None, 2, 64)
    dropout: float | None = Field(None, ge=0, lt=1, description="a number in [0, 1)")
    embedding_rank: int | None = whole(None, 1, 2048)
    transfer_steps: int | None = whole(None, 1, 10_000_000)

    optimizer: str | Callable[..., Any] = "adamw"
    lr: float = above_zero(1e-4)
    weight_decay: float = at_least_zero(1.0)
    betas: tuple[_Beta, _Beta] = Field(ADAM_BETAS, description="two numbers in [0, 1)")
    grad_clip: float | None = above_zero(None)
    warmup_steps: int = whole(0, 0, 10_000_000)
    schedule: str = "constant"
    halve_from: int = whole(0, 0, 10_000_000)
    halve_every: int = whole(50, 1, 10_000_000)
    batch_size: Annotated[int, Field(ge=1, le=65_536)] | Literal["full"] = Field(
        512, description="a whole number from 1 to 65,536, or 'full'"
    )
    max_steps: int = whole(30_000, 1, 10_000_000)
    eval_every: int = whole(100, 1, 10_000_000)
    fixed_budget: bool = Field(False, description="true or false")
    target_accuracy: float = share(GROKKED)
    metrics: dict[str, Callable[..., Any]] | None = None
    checkpoint_every: int | None = whole(None, 1, 10_000_000)
    keep_weights: bool = Field(True, description="true or false")
    seed: int = whole(0, 0, 2**63 - 1)

    precision: str = "float32"
    micro_batch_size: int | None = whole(None, 1, 65_536)
    gradient_checkpointing: bool = Field(False, description="true or false")

    _code: dict[str, str] = PrivateAttr(default_factory=dict)
    """The digests of the user's functions, as they were when this config was made."""
    _made_in: int | None = PrivateAttr(None)

    _read_metrics = field_validator("metrics", mode="before")(checked_metrics)

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, value: Any) -> Any:
        return checked("model", value) if callable(value) else read_model(value)

    @field_validator(*_NAMES, mode="before")
    @classmethod
    def _spell_name(cls, value: Any, info: ValidationInfo) -> Any:
        field = str(info.field_name)
        if value is None or isinstance(value, Task):
            return value
        if callable(value) and field in _OWN_CODE:
            return checked(field, value)
        if field == "method" and isinstance(value, str) and value.lower() in OPTIMIZERS:
            raise ValueError(
                f"method={value!r}: that is an optimiser, which goes with any method. "
                f"Use optimizer={value!r}; alone, it is method='weight_decay'."
            )
        return known_name(field, value, _NAMES[field])

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        size = self._check_task()
        if self.validation_fraction is not None:
            if self.task in QUESTIONS:
                raise ValueError(
                    f"validation_fraction={self.validation_fraction}: it would share graphs with "
                    "the training inputs. Tune under another split_seed."
                )
            if self.group == "lifted":
                raise ValueError(
                    f"validation_fraction={self.validation_fraction}: the lifted group would show "
                    "lifts of validation pairs. Tune under another split_seed."
                )
            size -= validation_size(size, self.validation_fraction)
        if self.method == "grok_transfer" and size < 2:
            raise ValueError("grok_transfer needs two training inputs, to cut a validation split.")
        if self.schedule in TO_ZERO and self.warmup_steps >= self.max_steps:
            raise ValueError(
                f"warmup_steps={self.warmup_steps}: must be below max_steps={self.max_steps}, at "
                f"which a {self.schedule} schedule ends."
            )
        self._check_model()
        self._warn_of_unused_settings()
        if code := self._digests():
            self._code, self._made_in = code, os.getpid()
        return self

    def _digests(self) -> dict[str, str]:
        own = {name: value for name in _OWN_CODE if callable(value := getattr(self, name))}
        own |= {"metrics": tuple(self.metrics.items())} if self.metrics else {}
        return {name: fingerprint(value) for name, value in own.items()}

    def _changed_code(self) -> str:
        """Name the user's functions that are no longer what the id says."""
        changed = [name for name, digest in self._digests().items() if digest != self._code[name]]
        return " and ".join(f"{name}={self._named(name)}" for name in changed)

    def _check_code(self) -> None:
        if not (changed := self._changed_code()):
            return
        if self._made_in != os.getpid():
            raise ValueError(
                f"{changed} is not the same in a worker. If you have edited its module, restart "
                "Python. If it changes a value outside itself, such as a list, use workers=1."
            )
        warnings.warn(
            f"{changed}, or a value that it uses, has changed since the run got its id, which does "
            "not show that. A method can keep what it changes in step.state.",
            stacklevel=2,
        )

    def _named(self, field: str) -> Any:
        """Return a setting as a record holds it: a function by its name."""
        value = getattr(self, field)
        if field == "metrics":
            return ", ".join(value)
        return name_of(value, _OWN_CODE[field]) if callable(value) else value

    @property
    def _preset(self) -> Method:
        has_group = isinstance(self.task, str) or self.task.transform is not None
        return method_preset(self.method, has_group)

    @property
    def _batch_rows(self) -> int:
        rows = len(self.build_task().train_inputs)
        return rows if self.batch_size == "full" else min(self.batch_size, rows)

    def _check_task(self) -> int:
        own = isinstance(self.task, Task)
        takes = [] if own else [*self._task_settings, "split_seed"]
        for name in (*TASK_SETTINGS, "split_seed"):
            if (value := getattr(self, name)) is not None and name not in takes:
                why = "a Task has its split" if own else f"{self.task} takes {', '.join(takes)}"
                raise ValueError(f"{name}={value}: leave it out, since {why}.")
        if isinstance(self.task, Task):
            return len(self.task.train_inputs)
        return least_training_size(self.task, self._task_settings)

    def _check_model(self) -> None:
        if callable(self.model):
            if self.method in ("dropout", "grok_transfer") or self.dropout:
                wish = f"dropout={self.dropout}" if self.dropout else f"method={self.method!r}"
                raise ValueError(f"{wish} changes a built-in model. Write it into your own.")
        elif isinstance(self.task, Task) and self.task.train_inputs.is_floating_point():
            raise ValueError(
                f"model={self.model!r} reads token ids, and the inputs of {self.task.name!r} are "
                "real numbers. Pass model=make_model, a function from the task to your network."
            )
        if self.model in SIZED_BY_SETTINGS:
            rotary = self.model != "transformer"  # rotary positions pair up a head's dimensions
            if self.width % (self.heads * (1 + rotary)):
                twice = "twice " * rotary
                raise ValueError(
                    f"width={self.width}: must be a multiple of {twice}heads={self.heads}."
                )
        if self.lora_alpha is not None and self.lora_rank is None:
            raise ValueError(f"lora_alpha={self.lora_alpha}: give lora_rank too.")
        if is_pretrained(self.model) or self.lora_rank:
            for name in ("grok_transfer", "norm_clip"):
                if name in (self.method, self.optimizer):
                    raise ValueError(
                        f"{name} needs a model that trains from scratch, without LoRA."
                    )
        wordless = (
            self.task.words is None if isinstance(self.task, Task) else self.task in OPERATIONS
        )
        if wordless and is_pretrained(self.model):
            raise ValueError(
                f"model={self.model!r} is not built in ({', '.join(BUILT_IN)}). For a network of "
                "your own, pass a function from the task to it. A pretrained model reads text. Use "
                "a text task, such as text_add, or a Task with words."
            )

    def _warn_of_unused_settings(self) -> None:
        method, fields = self._preset, type(self).model_fields
        unused = {
            f"method={self._named('method')!r}": {
                name: method.fixed.get(name)
                for name in METHOD_SETTINGS
                if name not in method.defaults
            },
            f"model={self._named('model')!r}": {
                name: fields[name].default
                for name in MODEL_SETTINGS
                if name not in model_settings(self.model)
            },
        }
        if self.optimizer == "norm_clip" and "weight_decay" in self.model_fields_set:
            unused["optimizer='norm_clip'"] = {"weight_decay": 0.0}
        if self.optimizer not in WITH_BETAS:
            unused.setdefault(f"optimizer={self._named('optimizer')!r}", {})["betas"] = ADAM_BETAS
        if callable(self.method):
            unused[f"method={self._named('method')!r}"]["micro_batch_size"] = None
        if self.schedule != "halving":
            unused[f"schedule={self.schedule!r}"] = {n: fields[n].default for n in _HALVING}
        if self.fixed_budget:
            unused["fixed_budget=True"] = {"target_accuracy": GROKKED}
        for owner, harmless in unused.items():
            given = {name: getattr(self, name) for name in harmless}
            if ignored := [f"{k}={v!r}" for k, v in given.items() if v not in (None, harmless[k])]:
                warnings.warn(f"{owner} ignores {', '.join(ignored)}.", stacklevel=5)

    @property
    def _task_settings(self) -> dict[str, Any]:
        assert isinstance(self.task, str)
        given = {name: value for name, value in self if value is not None}
        return {name: given.get(name, value) for name, value in task_defaults(self.task).items()}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that this run really uses, with every default filled in.

        For a pretrained model, this finds its revision, which may take the Hugging Face Hub.
        """
        method = self._preset
        given = {name: value for name, value in self if value is not None}
        unused = {*METHOD_SETTINGS, *MODEL_SETTINGS} - {*model_settings(self.model)}
        unused |= set() if self.schedule == "halving" else {*_HALVING}
        used = {name: value for name, value in given.items() if name not in unused}
        used |= {name: given.get(name, default) for name, default in method.defaults.items()}
        used |= method.fixed
        for name, digest in self._code.items():
            used |= {name: self._named(name), f"{name}_code": digest}
        if self.optimizer not in WITH_BETAS:
            del used["betas"]
        if self.fixed_budget:
            del used["target_accuracy"]
        if used.get("alpha") == 0:
            used.pop("partners")
            used.pop("candidates", None)
        if self.optimizer == "norm_clip":
            used["weight_decay"] = 0.0
        if self.model == "transformer" and self.init_std == 1:
            del used["init_std"]
        if "lora_rank" in used:
            used.setdefault("lora_alpha", float(used["lora_rank"]))
        if is_pretrained(self.model):
            used["revision"] = resolve_revision(used["model"], self.revision)
        if isinstance(self.task, Task):
            used |= {"task": self.task.name, "task_data": self.task.data_fingerprint}
            if uses_group(used):
                used["task_transform"] = self.task.transform_fingerprint
            return used
        used = self._task_settings | {"split_seed": self.seed} | used
        if not uses_group(used):
            used.pop("group", None)
        return used

    @property
    def trajectory_id(self) -> str:
        """Names the sequence of weights. All budgets share it, unless the rate ends at 0."""
        method = self._preset
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        defaults |= {**method.defaults, **method.fixed, "task": None, "method": None}
        identity = {k: v for k, v in self.settings.items() if v != defaults.get(k)}
        for name in _NOT_IN_THE_ID:
            identity.pop(name, None)
        if self.schedule in TO_ZERO:
            identity["max_steps"] = self.max_steps
        if is_pretrained(self.model) and is_folder(identity["model"]):
            identity["model"] = "folder"  # its revision says what is in it, wherever it lies
        text = json.dumps(identity | {"numerics": NUMERICS_VERSION}, sort_keys=True)
        names = (re.sub(r"[^a-z0-9]+", "_", identity[k].lower())[:24] for k in ("task", "method"))
        return "-".join([*names, hashlib.sha256(text.encode()).hexdigest()[:12]])

    @property
    def run_id(self) -> str:
        return f"{self.trajectory_id}-{self.max_steps}"

    def build_task(self) -> Task:
        task, fraction = self.task, self.validation_fraction
        if not isinstance(task, Task):
            seed = self.seed if self.split_seed is None else self.split_seed
            task = named_task(task, seed, **self._task_settings)
        return task if fraction is None else validation_task(task, fraction)

    def build_model(self) -> "Model":
        """Return the untrained model. GrokTransfer's still lacks its transferred embedding."""
        from lihr_utils.runs.building import initial_model  # which imports this module

        return initial_model(self)


def uses_group(settings: dict[str, Any]) -> bool:
    return settings.get("partners") in ("train", "orbit")
