"""Profiles: YAML files of sizes, seeds and budgets, from which the notebooks make their configs."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from lihr_utils.checks import brief, known_name, unknown_name
from lihr_utils.methods import METHODS
from lihr_utils.methods.optimizers import WITH_BETAS
from lihr_utils.models.catalogue import is_pretrained, read_model
from lihr_utils.profiles.curvature import CurvatureSizes
from lihr_utils.profiles.leaderboard import LeaderboardSizes
from lihr_utils.reading import parse_yaml
from lihr_utils.runs.config import METHOD_SETTINGS, MODEL_SETTINGS, RunConfig, model_settings
from lihr_utils.runs.own_code import Function
from lihr_utils.settings import Settings
from lihr_utils.tasks.catalogue import LANGUAGE_TASKS, TASK_SETTINGS, TASKS, task_defaults
from lihr_utils.tasks.graphs import QUESTIONS
from lihr_utils.tasks.modular import OPERATIONS, is_prime
from lihr_utils.tasks.task import Task
from lihr_utils.tasks.text import TEXT_OPERATIONS

FOLDER = Path(__file__).parent
BUILT_IN = ["smoke", "quick", "small", "paper"]

_SET_BY_NOTEBOOKS = ("task", "method", "partners", "group", "seed", "validation_fraction")
RUN_SETTINGS = [name for name in RunConfig.model_fields if name not in _SET_BY_NOTEBOOKS]

# Every method could take dropout, and Frob-SAM's ρ has another scale than SAM's.
_ONE_METHOD_ONLY = {"dropout": "dropout", "rho": "sam"}

_SAMS_BUDGET = "sam_max_steps"
"""In `per_task`, this gives SAM a budget of its own, until `max_steps` is changed."""

_TASK_GROUPS = {"text": list(TEXT_OPERATIONS), "graphs": list(QUESTIONS)}
_OTHER_RUNS = ["small_llama", "permutations", "permutations_lora", "confirmation"]
"""What else `per_task` can name: the runs whose curvature is measured, and those of 09 and 10."""
_CHOICE_OF_MODEL = {"model", "revision", "lora_rank", "lora_alpha"}
"""These go together, and those of the whole profile do not reach `_OTHER_RUNS`."""
_NAMES_IN: dict[str, tuple[str, Iterable[str]]] = {
    **dict.fromkeys(["tasks", "alpha_tasks"], ("task", OPERATIONS)),
    **dict.fromkeys(["methods", "text_methods"], ("method", METHODS)),
    "text_tasks": ("task", LANGUAGE_TASKS),
    "ood_tasks": ("task", TEXT_OPERATIONS),
}

Seed = Annotated[int, Field(ge=0, lt=2**63)]
_SEEDS = "a list of whole numbers from 0 up"


class Profile(Settings):
    """Which cells of the notebooks' grids are run, and under which settings."""

    name: str
    run: dict[str, Any]
    curvature: CurvatureSizes
    leaderboard: LeaderboardSizes
    meaningless: bool = Field(False, description="true or false")
    seeds: list[Seed] = Field(min_length=1, description=_SEEDS)
    tasks: list[str] = Field(min_length=1, description="a list of at least one task")
    methods: list[str] = Field(min_length=1, description="a list of at least one method")
    alphas: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        description="a list of numbers in (0, 1]"
    )
    curve_task: str | None = Field(None, description="a task's name")
    alpha_tasks: list[str] | None = Field(None, description="a list of tasks")
    ablation_seeds: list[Seed] | None = Field(None, min_length=1, description=_SEEDS)
    picture_p: int = Field(13, ge=3, le=97, description="a prime from 3 to 97")
    text_tasks: list[str] = Field(min_length=1, description="a list of at least one task")
    text_methods: list[str] = Field(min_length=1, description="a list of at least one method")
    ood_tasks: list[str] = Field(min_length=1, description="a list of at least one task")
    permuted: int = Field(5, ge=3, le=6, description="a whole number from 3 to 6")
    per_task: dict[str, dict[str, Any]] = Field({}, description="a mapping of tasks to settings")

    @field_validator(*_NAMES_IN)
    @classmethod
    def _spell_names(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        kind, known = _NAMES_IN[str(info.field_name)]
        return names and [known_name(kind, name, known) for name in names]

    @field_validator("curve_task")
    @classmethod
    def _spell_task(cls, name: str | None) -> str | None:
        return None if name is None else known_name("task", name, OPERATIONS)

    @field_validator("picture_p")
    @classmethod
    def _prime_for_pictures(cls, p: int) -> int:
        if not is_prime(p):
            raise ValueError(f"picture_p={p}: must be a prime from 3 to 97.")
        return p

    @model_validator(mode="after")
    def _check_every_config(self) -> Self:
        self.sample_configs()
        self.language_configs()
        self.config(self.ood_tasks[0], "lihr_rand", 0, **self.small_llama)
        for task in self.leaderboard.confirmation_tasks:
            self.config(task, "lihr_rand", 0, **self.confirmation)
        for fraction in self.leaderboard.vary_train_fraction:
            self.config(self.tasks[0], "lihr_rand", 0, train_fraction=fraction)
        # Notebook 10 makes its tasks and names its pretrained model; these stand in for them.
        data: dict[str, Any] = {"train_inputs": [[0]], "train_labels": [0], "words": ["0", "1"]}
        data |= {"test_inputs": [[1]], "test_labels": [0]}
        self.config(Task(name="permutations", **data), "lihr_rand", 0)
        self.config(Task(name="permutations_lora", **data), "lihr_rand", 0, model="owner/model")
        return self

    def sample_configs(self) -> list[RunConfig]:
        """Make a config for each method on each of the small transformer's tasks."""
        tasks = [*self.tasks, *(self.alpha_tasks or []), self.curve_task or self.tasks[0]]
        return [self.config(task, method, 0) for task in dict.fromkeys(tasks) for method in METHODS]

    def language_configs(self) -> list[RunConfig]:
        """The same for the language models."""
        tasks = dict.fromkeys([*self.text_tasks, *self.ood_tasks])
        return [self.config(task, m, 0) for task in tasks for m in self.methods_on(task)]

    def trains(self, config: RunConfig) -> bool:
        own = self.text_methods if config.model != "transformer" else []
        return callable(config.method) or config.method in (*self.methods, *own)

    def methods_on(self, task: str) -> list[str]:
        """List `text_methods`, less GrokTransfer where it has no numbers' rows to replace."""
        settings = self._settings_for(task)
        fresh = not is_pretrained(settings["model"]) and not settings.get("lora_rank")
        transfers = fresh and task in TEXT_OPERATIONS
        return [method for method in self.text_methods if transfers or method != "grok_transfer"]

    @property
    def small_llama(self) -> dict[str, Any]:
        """The changes that make a text run small enough for its curvature to be measured."""
        fresh = dict.fromkeys(sorted(_CHOICE_OF_MODEL)) | {"model": "llama"}
        return fresh | self.per_task.get("small_llama", {})

    @property
    def confirmation(self) -> dict[str, Any]:
        """The changes under which notebook 09 tries its winner again."""
        return self.per_task.get("confirmation", {})

    def _settings_for(self, task: str, **changes: Any) -> dict[str, Any]:
        shared = _without(self.run, {*_CHOICE_OF_MODEL, "optimizer"} if task in _OTHER_RUNS else ())
        settings = (
            {"model": "transformer"} | _changed(shared, self.per_task.get(task, {})) | changes
        )
        if not callable(model := settings["model"]):
            model = "transformer" if task in OPERATIONS else read_model(model)
        return settings | {"model": model}

    def config(
        self, task: str | Task, method: str | Function, seed: int, **changes: Any
    ) -> RunConfig:
        """Make a config. A setting goes to the methods, models and tasks that take it."""
        name = task if isinstance(task, str) else task.name
        settings = self._settings_for(name, **changes)
        if (own := settings.pop(_SAMS_BUDGET, None)) is not None and method == "sam":
            settings["max_steps"] = own
        takes = [] if callable(method) else [*METHODS[method].defaults]
        takes += model_settings(settings["model"])
        takes += [*task_defaults(task), "split_seed"] if isinstance(task, str) else []
        unused = {*METHOD_SETTINGS, *MODEL_SETTINGS, *TASK_SETTINGS, "split_seed"} - {*takes}
        if (optimizer := str(settings.get("optimizer", "adamw")).lower()) not in WITH_BETAS:
            unused |= {"betas", "weight_decay"} if optimizer == "norm_clip" else {"betas"}
        unused |= {key for key, owner in _ONE_METHOD_ONLY.items() if method != owner}
        settings = {key: value for key, value in settings.items() if key not in unused}
        # Notebook 03 measures along these runs.
        if (task, method) == (self.tasks[0], "sam"):
            settings.setdefault("checkpoint_every", self.curvature.trace_every)
        if (task, method) == (self.ood_tasks[0], "sam") and settings.get("keep_weights", True):
            settings.setdefault("checkpoint_every", self.curvature.llama_trace_every)
        return RunConfig(task=task, method=method, seed=seed, **(settings | changes))


_SIZES: dict[str, type[Settings]] = {"curvature": CurvatureSizes, "leaderboard": LeaderboardSizes}
GRID_SETTINGS = [name for name in Profile.model_fields if name not in ("name", "run", *_SIZES)]
SETTINGS = [*GRID_SETTINGS, *RUN_SETTINGS, *(n for s in _SIZES.values() for n in s.model_fields)]


def load_profile(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Profile:
    """Load a built-in profile by name, or a YAML file, which is named after its stem."""
    name, values = _read(str(source))
    with _blaming(str(source), bool(overrides)):
        return _profile(name, values, dict(overrides or {}))


@contextmanager
def _blaming(source: str, changed: bool = False) -> Iterator[None]:
    """Name a user's file in an error about its settings."""
    try:
        yield
    except ValueError as error:
        if source.strip().lower() in BUILT_IN:
            raise
        raise ValueError(f"{source}{', with your changes' * changed}: {error}") from None


def _profile(name: str, values: dict[str, Any], overrides: dict[str, Any]) -> Profile:
    for key in [*values, *overrides]:
        if key not in SETTINGS:
            raise unknown_name("setting", key, SETTINGS)
    values = _laid_over(values, overrides)
    run = {key: values.pop(key) for key in RUN_SETTINGS if key in values}
    for part, sizes in _SIZES.items():
        values[part] = sizes(
            **{key: values.pop(key) for key in sizes.model_fields if key in values}
        )
    return Profile(name=name, run=run, **values)


def _laid_over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge settings, those for single tasks too. One changed for all tasks replaces the base's."""
    replaced = {*changes, *_outdated_by(changes)}
    per_task = {
        task: _without(settings, replaced - _CHOICE_OF_MODEL if task in _OTHER_RUNS else replaced)
        for task, settings in _per_task(base).items()
    }
    for task, settings in _per_task(changes).items():
        per_task[task] = _changed(per_task.get(task, {}), settings)
    return _changed(base, changes) | {"per_task": per_task}


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return _without(settings, _outdated_by(changes)) | changes


def _outdated_by(changes: dict[str, Any]) -> set[str]:
    """Another model takes over neither the earlier one's revision nor its adapters."""
    tied = {"model": _CHOICE_OF_MODEL, "max_steps": {_SAMS_BUDGET}}
    return {name for changed in changes.keys() & tied.keys() for name in tied[changed]}


def _without(settings: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _per_task(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    given = values.get("per_task", {})
    if not isinstance(given, dict) or not all(isinstance(each, dict) for each in given.values()):
        raise ValueError(f"per_task={brief(given)}: must be a mapping of tasks to settings.")
    for name in {name for each in given.values() for name in each} - {*RUN_SETTINGS, _SAMS_BUDGET}:
        raise unknown_name("setting in per_task", name, RUN_SETTINGS)
    known = [*TASKS, *_TASK_GROUPS, *_OTHER_RUNS]
    given = {known_name("task", task, known): each for task, each in given.items()}
    if fixed := [task for task, each in given.items() if task in OPERATIONS and "model" in each]:
        raise ValueError(f"per_task: {fixed[0]} is the small transformer's. Use text_{fixed[0]}.")
    for group, tasks in _TASK_GROUPS.items():
        if shared := given.pop(group, None):
            given |= {task: _changed(shared, given.get(task, {})) for task in tasks}
    return given


def _read(source: str) -> tuple[str, dict[str, Any]]:
    if (name := source.strip().lower()) in BUILT_IN:
        values = _read_file(FOLDER / f"{name}.yaml")
        default_base = None
    elif (path := Path(source).expanduser()).is_file():
        name, values, default_base = path.stem, _read_file(path), "quick"
        if name.lower() in BUILT_IN and path.resolve().parent != FOLDER.resolve():
            raise ValueError(
                f"{path}: a profile is named after its file, and {name!r} is taken by a built-in "
                "one whose results it would overwrite. Rename the file."
            )
        if name.lower() in BUILT_IN:
            return _read(name)
    elif path.suffix or len(path.parts) > 1:
        raise ValueError(f"profile={source!r}: there is no such file.")
    else:
        raise unknown_name("profile", source, BUILT_IN)
    if (base := values.pop("base", default_base)) is not None:
        with _blaming(source):
            values = _laid_over(_read(known_name("base", base, BUILT_IN))[1], values)
    return name, values


def _read_file(path: Path) -> dict[str, Any]:
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path}: a profile must be lines of `name: value`.")
    return values
