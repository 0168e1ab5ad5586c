"""What is trained. Every runner gets the same samples, batch size and number of steps, and uses Adam at 1e-3."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

MARGIN = 4
"""The zeros on each side of an image before the random crop."""


@dataclass(frozen=True)
class Workload:
    """A model and its data.

    Attributes:
        steps: The steps in an epoch, which is one timed slice.
        held_out: The number of samples on which the final accuracy is measured.
        images: Whether samples are uint8 images, channels last, that get Minmax in every step. The models for images
            return probabilities, and the other one logits.
        augment: Whether each step also pads, crops and flips them.
    """

    name: str
    batch_size: int
    steps: int
    held_out: int
    images: bool = False
    augment: bool = False


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", batch_size=32, steps=1024, held_out=297),
        Workload("lenet", batch_size=32, steps=64, held_out=2000, images=True),
        Workload("resnet9", batch_size=128, steps=1, held_out=128, images=True, augment=True),
    )
}


class Arrays(NamedTuple):
    """An epoch of training samples, and those that are held out."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray


def minmax(images: np.ndarray) -> np.ndarray:
    """An image, or each of a batch, scaled to [0, 1]."""
    images, axes = images.astype(np.float32), (-3, -2, -1)
    images -= images.min(axes, keepdims=True)
    images /= np.maximum(images.max(axes, keepdims=True), 1e-7)
    return images


def save_arrays(workload: Workload, path: Path) -> None:
    """Write the data to a file, so that no runner's time or memory includes reading the source."""
    x, y, test_x, test_y = _fashion(workload) if workload.images else _digits(workload)
    rows = np.arange(workload.steps * workload.batch_size) % len(x)
    np.savez(path, x=x[rows], y=y[rows].astype(np.int64), test_x=test_x, test_y=test_y)


def load_arrays(path: Path) -> Arrays:
    with np.load(path) as stored:
        return Arrays(**stored)


def _digits(workload: Workload) -> Arrays:
    """The 30 pixels of scikit-learn's digits that vary most."""
    from fe.dataset.data import skl_digits

    digits, cut = skl_digits.load_data(), -workload.held_out
    x, y = np.asarray(digits["x"], np.float32).reshape(len(digits), -1) / 16, np.asarray(digits["y"])
    x = np.ascontiguousarray(x[:, np.argsort(x[:cut].var(0))[-30:]])
    return Arrays(x[:cut], y[:cut], x[cut:], y[cut:])


def _fashion(workload: Workload) -> Arrays:
    from fe.dataset.data import fashion_mnist

    train, test = fashion_mnist.load_data()
    x, test_x = np.asarray(train["x"])[..., None], np.asarray(test["x"])[: workload.held_out, ..., None]
    if workload.augment:
        x, test_x = (np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))) for images in (x, test_x))
    return Arrays(x, np.asarray(train["y"]), minmax(test_x), np.asarray(test["y"])[: workload.held_out])
