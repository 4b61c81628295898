"""The one training loop. It knows nothing of stores, workers or any particular method."""

import copy
import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from lihr_utils.methods.grok_transfer import transfer_embedding
from lihr_utils.methods.optimizers import OPTIMIZERS, Weights, rate_factor
from lihr_utils.methods.step import SoloStep
from lihr_utils.models.answers import (
    answer_logits,
    answer_tokens,
    exact_matches,
    hidden_weights,
    load_stored_weights,
    losses_under,
    stored_weights,
    transferred_factor,
)
from lihr_utils.models.language import LanguageModel
from lihr_utils.randomness import CPU, keyed_default_generator, keyed_generator
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.curve import PASSES, TIMES, Row, diverged, last_step
from lihr_utils.runs.own_code import OwnStep, own_metrics, own_optimizer
from lihr_utils.tasks.batches import draw_batch
from lihr_utils.tasks.partners import PARTNER_RULES

EVALUATION_TOKENS, LANGUAGE_MODEL_ROWS, REAL_VALUED_ROWS = 8192, 256, 256


class Trainer:
    """A run in progress: the model, the optimiser, the curve so far and what it has cost."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self.settings, self.seed = config.settings, config.seed
        self.task = config.build_task()
        self.model = initial_model(config).to(device)
        if isinstance(self.model, LanguageModel) and config.gradient_checkpointing:
            self.model.checkpoint_gradients()
        self.parameters: list[Tensor] = [w for w in self.model.parameters() if w.requires_grad]
        self.stages = {f"optimizer{i or ''}": stage for i, stage in enumerate(self._stages())}
        self._full_rates = [group.get("lr") for group in self._groups()]
        self._batch_rows = config._batch_rows
        rule = self._own_rule if callable(config.method) else config._preset.rule
        self.rule = partial(rule, **rule_settings(config))
        self.method_state: dict[str, Any] = {}
        self.step, self.end = 0, config.max_steps
        self.curve: list[Row] = []
        self.cost: dict[str, float] = dict.fromkeys(PASSES + TIMES, 0)
        self.pretraining: dict[str, float] | None = None
        self._correct: dict[str, Tensor] = {}

    def _stages(self) -> list[Optimizer]:
        build, rates = self.config.optimizer, (self.config.lr, self.config.weight_decay)
        if callable(build):
            return [own_optimizer(build, self.parameters, *rates)]
        betas = [self.settings["betas"]] if "betas" in self.settings else []
        weights = Weights(self.parameters, hidden_weights(self.model))
        return list(OPTIMIZERS[build](weights, *rates, *betas))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for stage in self.stages.values() for group in stage.param_groups]

    def _own_rule(self, step: SoloStep) -> None:
        # A cached cast would outlive a change that the method makes to the weights.
        with self._autocast(cache_enabled=False):
            OwnStep(self.model, step, self.step, self.method_state)._take(self.config._preset.rule)

    def run(self, after_step: Callable[[], None] = lambda: None, until: int | None = None) -> None:
        """Train to the end, or else to step `until`, even past the run's own stop.

        `after_step` is also called at step 0.
        """
        self.begin(after_step)
        while self.step < (self.end if until is None else until):
            with timed({self: 1}):
                self.take_step()
            self.evaluate_if_due()
            after_step()

    def begin(self, after_step: Callable[[], None]) -> None:
        if not self.curve:
            self.pretrain(self.settings.get("transfer_steps", 0))
            self._evaluate()
            after_step()
        self.end = last_step(self.curve, self.settings)

    @property
    def is_due(self) -> bool:
        return self.step % self.settings["eval_every"] == 0 or self.step == self.end

    def evaluate_if_due(self, metrics: Row | None = None) -> None:
        """A stack gives the `metrics`, which it takes of all its members at once."""
        if self.is_due:
            self._evaluate(metrics)
            self.end = last_step(self.curve, self.settings)

    def take_step(self) -> None:
        for weight in self.parameters:
            weight.grad = None
        with self._keyed("dropout"):
            self.rule(self.next_step())
            if self.config.grad_clip is not None:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.config.grad_clip)
            if self.config.warmup_steps or self.config.schedule != "constant":
                self._set_rates()
            for stage in self.stages.values():
                stage.step()
        self.step += 1

    @contextmanager
    def _keyed(self, stream: str) -> Iterator[None]:
        """Key PyTorch's own generator. On a GPU, a user's code may draw from the CPU's too."""
        with ExitStack() as keys:
            for device in {self.device, CPU}:
                keys.enter_context(keyed_default_generator(self.seed, stream, self.step, device))
            yield

    def _set_rates(self) -> None:
        factor = rate_factor(self.step, self.settings)
        for group, full in zip(self._groups(), self._full_rates, strict=True):
            if full is None:
                raise ValueError("A warm-up or schedule needs an optimiser with an 'lr'.")
            group["lr"] = full * factor

    def next_step(self) -> SoloStep:
        return self.draw_step(self.step, self.device, self.device)

    def draw_step(self, step: int, device: torch.device, noise_device: torch.device) -> SoloStep:
        """Draw a step's batch and randomness, for a gradient rule."""
        generator = partial(keyed_generator, self.seed, step=step)
        batch = draw_batch(self.task, self._batch_rows, self.seed, step)
        inputs, partner_generator = self.task.train_inputs[batch], generator("partners")

        def draw_partners() -> Tensor:
            rule = PARTNER_RULES.get(self.settings.get("partners", ""))  # none at α = 0
            return (rule(self.task, inputs, partner_generator) if rule else inputs).to(device)

        return SoloStep(
            parameters=self.parameters,
            inputs=inputs.to(device),
            labels=self.task.train_labels[batch].to(device),
            forward=self._losses,
            draw_partners=draw_partners,
            partner_generator=partner_generator,
            noise_generator=generator("noise", device=noise_device),
            rows_at_once=self.settings.get("micro_batch_size", len(batch)),
            count_pass=self._count_pass,
        )

    def _losses(self, x: Tensor, labels: Tensor, partners: Tensor | None, alpha: float) -> Tensor:
        with self._autocast():
            return losses_under(self.model, x, labels, partners, alpha)

    def _autocast(self, cache_enabled: bool | None = None) -> torch.autocast:
        wanted = self.settings["precision"] == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, wanted, cache_enabled)

    def _count_pass(self) -> None:
        self.cost[kind_of_pass()] += 1

    def pretrain(self, max_steps: int) -> None:
        if "embedding_rank" in self.settings:
            with timed({self: 1}):
                self.pretraining = transfer_embedding(
                    transferred_factor(self.model),
                    self.task.train_inputs,
                    self.task.train_labels,
                    self.seed,
                    max_steps,
                )

    @torch.no_grad()
    def _metrics(self) -> Row:
        row: Row = {}
        for name in ("train", "test"):
            row[f"{name}_loss"], correct = self.score(*self.task.splits[name])
            row[f"{name}_acc"], self._correct[name] = int(correct.sum()) / len(correct), correct
        return row | {"weight_norm": float(torch.nn.utils.get_total_norm(self.parameters))}

    def _evaluate(self, metrics: Row | None = None) -> None:
        """Add a row to the curve."""
        self._correct = {}
        row = {"step": self.step} | (metrics or self._metrics())
        self.curve.append(row | {name: round(value, 3) for name, value in self.cost.items()})
        if diverged(self.curve):
            # The argmax of NaNs is class 0, which would pass for an accuracy.
            self.curve[-1] |= {"train_acc": math.nan, "test_acc": math.nan}
            self.curve[-1] |= dict.fromkeys(self.config.metrics or {}, math.nan)
        elif self.config.metrics:
            with self._keyed("metrics"):
                self.curve[-1] |= own_metrics(self.config.metrics, self.model, self.task)

    @torch.no_grad()
    def score(self, inputs: Tensor, labels: Tensor) -> tuple[float, Tensor]:
        """Return the mean loss of the clean weights on clean inputs, and which they get right."""
        rows = EVALUATION_TOKENS // self.task.length
        if isinstance(self.model, LanguageModel):
            rows = min(rows, LANGUAGE_MODEL_ROWS)
        elif inputs.is_floating_point():
            rows = REAL_VALUED_ROWS
        loss, correct = 0.0, torch.empty(len(inputs), dtype=torch.bool)
        self.model.eval()
        for part in self.task.by_length(inputs).split(rows):
            x, y = inputs[part].to(self.device), labels[part].to(self.device)
            with self._autocast():
                logits, tokens = answer_logits(self.model, x, y), answer_tokens(self.model, y)
            loss += float(F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="sum"))
            correct[part] = exact_matches(logits, tokens).cpu()
        self.model.train()
        return loss / len(inputs), correct

    def correct_answers(self) -> dict[str, Tensor]:
        """Say which inputs of each split the weights of the latest evaluation get right."""
        known = self._correct
        return {
            name: known[name] if name in known else self.score(*split)[1]
            for name, split in self.task.splits.items()
        }

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return all that `restore` needs: tensors, and notes that fit in JSON."""
        values = {f"model/{name}": value for name, value in stored_weights(self.model).items()}
        values |= {f"method/{name}": value for name, value in self.method_state.items()}
        for prefix, stage in self.stages.items():
            for index, moments in stage.state_dict()["state"].items():
                values |= {f"{prefix}/{index}/{name}": value for name, value in moments.items()}
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        notes = {name: getattr(self, name) for name in ("step", "curve", "cost", "pretraining")}
        if self.config._code:  # a user's code may keep plain numbers too, also in param_groups
            notes["plain"] = {key: value for key, value in values.items() if key not in tensors}
        if callable(self.config.optimizer):
            notes["param_groups"] = self.stages["optimizer"].state_dict()["param_groups"]
        return tensors, notes

    def restore(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        weights: dict[str, Tensor] = {}
        moments: dict[str, dict[int, dict[str, Tensor]]] = {prefix: {} for prefix in self.stages}
        for key, value in (tensors | notes.get("plain", {})).items():
            prefix, name = key.split("/", 1)
            if prefix == "model":
                weights[name] = value
            elif prefix == "method":
                self.method_state[name] = value.to(self.device) if key in tensors else value
            else:
                index, name = name.split("/", 1)
                moments[prefix].setdefault(int(index), {})[name] = copy.deepcopy(value)
        load_stored_weights(self.model, weights)
        for prefix, stage in self.stages.items():
            groups = notes.get("param_groups") or stage.state_dict()["param_groups"]
            stage.load_state_dict({"state": moments[prefix], "param_groups": groups})
        self.step, self.cost, self.pretraining = notes["step"], notes["cost"], notes["pretraining"]
        # A smaller budget may have ended on an evaluation that this run would not have made.
        every, budget = self.settings["eval_every"], self.settings["max_steps"]
        self.curve = [r for r in notes["curve"] if r["step"] % every == 0 or r["step"] == budget]
        if self.step == budget != self.curve[-1]["step"]:
            self._evaluate()


def rule_settings(config: RunConfig) -> dict[str, Any]:
    wanted = () if callable(config.method) else inspect.signature(config._preset.rule).parameters
    return {name: value for name, value in config.settings.items() if name in wanted}


def kind_of_pass() -> str:
    return "gradient_passes" if torch.is_grad_enabled() else "forward_passes"


@contextmanager
def timed(work: Mapping[Trainer, float]) -> Iterator[None]:
    """Charge a block's time to these runs, in proportion to their work."""
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    total = sum(work.values())
    for trainer, own in work.items():
        trainer.cost["cpu_seconds"] += cpu * own / total
        trainer.cost["wall_seconds"] += wall * own / total
