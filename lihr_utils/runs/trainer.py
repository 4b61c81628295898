"""The one training loop. It knows nothing of stores, workers or any particular method."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lihr_utils.methods import METHODS
from lihr_utils.methods.grok_transfer import transfer_embedding
from lihr_utils.methods.optimizers import OPTIMIZERS, Weights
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
from lihr_utils.randomness import keyed_default_generator, keyed_generator
from lihr_utils.runs.building import initial_model
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.curve import PASSES, TIMES, Row, diverged, last_step
from lihr_utils.tasks.batches import draw_batch
from lihr_utils.tasks.partners import PARTNER_RULES

EVALUATION_TOKENS, LANGUAGE_MODEL_ROWS = 8192, 256


class Trainer:
    """A run in progress: the model, the optimiser, the curve so far and what it has cost."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self.settings, self.seed, self.device = config.settings, config.seed, device
        self.task = config.build_task()
        self.model = initial_model(config).to(device)
        if isinstance(self.model, LanguageModel) and config.gradient_checkpointing:
            self.model.checkpoint_gradients()
        self.parameters: list[Tensor] = [w for w in self.model.parameters() if w.requires_grad]
        weights = Weights(self.parameters, hidden_weights(self.model))
        stages = OPTIMIZERS[config.optimizer](weights, config.lr, config.weight_decay)
        self.stages = {f"optimizer{index or ''}": stage for index, stage in enumerate(stages)}
        self.rule = partial(METHODS[config.method].rule, **rule_settings(config))
        self.step, self.end = 0, config.max_steps
        self.curve: list[Row] = []
        self.cost: dict[str, float] = dict.fromkeys(PASSES + TIMES, 0)
        self.pretraining: dict[str, float] | None = None
        self._correct: dict[str, Tensor] = {}

    def run(self, after_step: Callable[[], None] = lambda: None, until: float = math.inf) -> None:
        """Train to the end, or to step `until`. `after_step` is also called at step 0."""
        self.begin(after_step)
        while self.step < min(self.end, until):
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
        with keyed_default_generator(self.seed, "dropout", self.step, self.device):
            self.rule(self.next_step())
        for stage in self.stages.values():
            stage.step()
        self.step += 1

    def next_step(self) -> SoloStep:
        return self.draw_step(self.step, self.device, self.device)

    def draw_step(self, step: int, device: torch.device, noise_device: torch.device) -> SoloStep:
        """Draw a step's batch and randomness, for a gradient rule."""
        generator = partial(keyed_generator, self.seed, step=step)
        batch = draw_batch(self.task, self.settings["batch_size"], self.seed, step)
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

    def _autocast(self) -> torch.autocast:
        wanted = self.settings["precision"] == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=wanted)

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

    @torch.no_grad()
    def score(self, inputs: Tensor, labels: Tensor) -> tuple[float, Tensor]:
        """Return the mean loss of the clean weights on clean inputs, and which they get right."""
        rows = EVALUATION_TOKENS // self.task.length
        if isinstance(self.model, LanguageModel):
            rows = min(rows, LANGUAGE_MODEL_ROWS)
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
        tensors = {f"model/{name}": value for name, value in stored_weights(self.model).items()}
        for prefix, stage in self.stages.items():
            for index, moments in stage.state_dict()["state"].items():
                tensors |= {f"{prefix}/{index}/{name}": value for name, value in moments.items()}
        names = ("step", "curve", "cost", "pretraining")
        return tensors, {name: getattr(self, name) for name in names}

    def restore(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        weights: dict[str, Tensor] = {}
        moments: dict[str, dict[int, dict[str, Tensor]]] = {prefix: {} for prefix in self.stages}
        for key, value in tensors.items():
            match key.split("/"):
                case ["model", name]:
                    weights[name] = value
                case [prefix, index, name]:
                    moments[prefix].setdefault(int(index), {})[name] = value.clone()
        load_stored_weights(self.model, weights)
        for prefix, stage in self.stages.items():
            stage.load_state_dict(stage.state_dict() | {"state": moments[prefix]})
        self.step, self.cost, self.pretraining = notes["step"], notes["cost"], notes["pretraining"]
        # A smaller budget may have ended on an evaluation that this run would not have made.
        every, budget = self.settings["eval_every"], self.settings["max_steps"]
        self.curve = [r for r in notes["curve"] if r["step"] % every == 0 or r["step"] == budget]
        if self.step == budget != self.curve[-1]["step"]:
            self._evaluate()


def rule_settings(config: RunConfig) -> dict[str, Any]:
    wanted = inspect.signature(METHODS[config.method].rule).parameters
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
