"""Images as a task whose label survives a small shift: scikit-learn's digits, or a user's file."""

import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lihr_utils.checks import whole_number
from lihr_utils.randomness import keyed_generator
from lihr_utils.tasks.task import Task

SMALLEST_SIDE, _MOST_CHANNELS = 4, 4


def shift(images: Tensor, generator: torch.Generator) -> Tensor:
    """Move each image by up to an eighth of its side, across and down. Black fills the gap."""
    count, _, height, width = images.shape
    reach = max(1, min(height, width) // 8)
    windows = F.pad(images, [reach] * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * reach + 1, (2, count), generator=generator)
    return windows[torch.arange(count), :, down, across]


def images_task(path: str | None, train_size: int) -> Task:
    """Split the images at random, with pixels from 0 to 1. Without a path, they are the digits."""
    images, labels = _digits() if path is None else _read(path)
    images = images[:, None] if images.ndim == 3 else images
    if images.shape[1] > _MOST_CHANNELS >= images.shape[3] or images.shape[3] < SMALLEST_SIDE:
        images = images.transpose(0, 3, 1, 2)
    if min(images.shape[2:]) < SMALLEST_SIDE:
        raise ValueError(f"images={path!r}: each must have at least {SMALLEST_SIDE} pixels a side.")
    # An image that is there twice could land in both splits.
    firsts = {image.tobytes(): index for index, image in reversed(list(enumerate(images)))}
    kept = torch.tensor(sorted(firsts.values()))
    whole_number("image_train", train_size, 1, len(kept) - 1)
    order = kept[torch.randperm(len(kept), generator=keyed_generator(0, "split"))]
    train, test = order.tensor_split([train_size])
    x = torch.from_numpy(images.astype(np.float32))
    x = (x - x.min()) / (x.max() - x.min())
    y = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    return Task(
        name="digits" if path is None else Path(path).name,
        train_inputs=x[train],
        train_labels=y[train],
        test_inputs=x[test],
        test_labels=y[test],
        transform=shift,
    )


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits  # slow to import, and workers never need it

    digits = load_digits()
    return digits.images, digits.target


def _read(path: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(Path(path).expanduser()) as file:
            images, labels = file["images"], file["labels"].squeeze()
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"images={path!r}: must be a file from numpy.savez(path, images=..., labels=...), "
            f"with arrays of numbers or text. Reading it gave: {error}"
        ) from None
    numbers = images.dtype.kind in "buif" and np.isfinite(images).all()
    if not numbers or images.ndim not in (3, 4) or labels.shape != images.shape[:1]:
        raise ValueError(
            f"images={path!r} has {images.dtype} images of shape {images.shape} and labels of "
            f"shape {labels.shape}: must be finite numbers of shape (count, height, width), with "
            "any channels before the height or after the width, and one label for each image."
        )
    if labels.dtype.kind == "f" and len(odd := labels[labels != labels.round()]):
        raise ValueError(f"images={path!r} has the label {odd[0]}: must be a whole number or text.")
    if len(np.unique(labels)) < 2:
        raise ValueError(f"images={path!r}: its labels must name at least two classes.")
    return images, labels
