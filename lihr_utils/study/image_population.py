"""The sharpness poster's controlled study: models over learning rate × augmentation × mixup."""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lihr_utils.curvature.sharpness import normalize_logits
from lihr_utils.profiles import Profile
from lihr_utils.randomness import keyed_generator
from lihr_utils.runs.fingerprint import BySource
from lihr_utils.runs.own_code import OwnStep
from lihr_utils.runs.subject import Batch, Subject
from lihr_utils.study.arms import Arm
from lihr_utils.study.checkpoints import sharpness_study
from lihr_utils.tasks.images import images_task, shift
from lihr_utils.tasks.task import Task


def shifted_mixup(model: nn.Module, inputs: Tensor, labels: Tensor, step: OwnStep) -> None:
    """The method "mixup", on shifted images. Stored runs know this function by its name alone."""
    images, share, order = step.draw_partners(), float(torch.rand(())), torch.randperm(len(labels))
    logits = model(images.lerp(images[order], share))
    F.cross_entropy(logits, labels).lerp(F.cross_entropy(logits, labels[order]), share).backward()


RECIPES: dict[str, Any] = {
    "Plain": "weight_decay",
    "Shifts": "data_aug",
    "Mixup": "mixup",
    "Shifts and mixup": shifted_mixup,
}


def image_task(profile: Profile) -> Task:
    """Return scikit-learn's digits, or the file that the setting `images` names."""
    sizes = profile.curvature
    return images_task(None if sizes.images is None else str(sizes.images), sizes.image_train)


def image_arms(profile: Profile, models: Iterable[Any]) -> list[Arm]:
    """An arm for each model, recipe and rate. A model is a function of the task, as usual.

    Its runs go by its source text, so that every version of Python finds the committed ones.
    """
    sizes, steps = profile.curvature, profile.curvature.image_steps
    same: dict[str, Any] = {"max_steps": steps, "eval_every": steps, "fixed_budget": True}
    same |= {"schedule": "cosine", "warmup_steps": steps // 10, "batch_size": sizes.image_batch}
    same |= {"weight_decay": 0.0, "grad_clip": 1.0}
    known = [model if isinstance(model, BySource) else BySource.of(model) for model in models]
    return [
        Arm(RECIPES[recipe], recipe, model=model, lr=lr, **same)
        for model, recipe, lr in product(known, RECIPES, sizes.image_lrs)
    ]


def image_sharpness(
    subject: Subject, examples: int, m: int, noise: float, **settings: Any
) -> dict[str, float]:
    """Put a model through `sharpness_study`, with its error on clean, shifted and noisy images."""
    clean, generator = subject.config.build_task().test_inputs, keyed_generator(0, "corruptions")
    noisy = (clean + noise * torch.randn(clean.shape, generator=generator)).clamp(0, 1)
    tests = {"error": clean, "shifted_error": shift(clean, generator), "noisy_error": noisy}
    found = sharpness_study(
        [subject.model],
        _loss,
        subject.batches(m, examples),
        {name: partial(_error, subject, images) for name, images in tests.items()},
        normalised_loss_fn=partial(_loss, normalised=True),
        transform=shift,
        progress=False,
        **settings,
    )
    return found.measures.drop(columns=["model", "status"]).to_dict("records")[0]


def _loss(model: nn.Module, batch: Batch, normalised: bool = False) -> Tensor:
    logits = model(batch[0]).double()  # a fitted model's loss is near the rounding of 32 bits
    return F.cross_entropy(normalize_logits(logits) if normalised else logits, batch[1])


def _error(subject: Subject, images: Tensor, model: nn.Module) -> float:
    answers = [model(part.to(subject.device)).argmax(dim=1).cpu() for part in images.split(256)]
    return float((torch.cat(answers) != subject.config.build_task().test_labels).double().mean())
