"""What is trained. Every runner gets the same samples, batch size and number of steps.

All workloads but the transformer use Adam at 1e-3.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

MARGIN = 4
"""The zeros on each side of an image before the random crop."""

CONTEXT, SYMBOLS = 64, 128
"""The characters in a sample of the language model, and how many kinds of them there are."""


@dataclass(frozen=True)
class Workload:
    """A model and its data.

    Attributes:
        steps: The steps in an epoch, which is one timed slice.
        held_out: The number of samples on which the final score is measured.
        images: Whether samples are uint8 images, channels last, that get Minmax in every step. The models for images
            return probabilities, and the others logits.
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
        Workload("transformer", batch_size=16, steps=32, held_out=128),
        Workload("gan", batch_size=64, steps=128, held_out=2000),
        Workload("loop", batch_size=32, steps=256, held_out=297),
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


def score(workload: Workload, predicted: np.ndarray, arrays: Arrays) -> float:
    """The accuracy on the held-out samples. For the GAN, how the mean of its images correlates with that of theirs."""
    if workload.name == "gan":
        return float(np.corrcoef(predicted.mean(0), arrays.test_x.mean(0))[0, 1])
    return float((predicted.argmax(-1) == arrays.test_y).mean())


def save_arrays(workload: Workload, path: Path) -> None:
    """Write the data to a file, so that no runner's time or memory includes reading the source."""
    source = {"mlp": _digits, "loop": _digits, "transformer": _text}.get(workload.name, _fashion)
    x, y, test_x, test_y = source(workload)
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


def _text(workload: Workload) -> Arrays:
    """The help texts that come with Python. The truth is each next character."""
    from pydoc_data.topics import topics

    text = np.frombuffer("".join(topics.values()).encode("ascii", "replace"), np.uint8).astype(np.int64)
    rows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    rows, cut = np.random.default_rng(0).permutation(rows), workload.held_out
    return Arrays(rows[cut:, :-1], rows[cut:, 1:], rows[:cut, :-1], rows[:cut, 1:])


def _fashion(workload: Workload) -> Arrays:
    from fe.dataset.data import fashion_mnist

    train, test = fashion_mnist.load_data()
    x, test_x = np.asarray(train["x"])[..., None], np.asarray(test["x"])[: workload.held_out, ..., None]
    if not workload.images:  # The GAN takes rows of pixels.
        x, test_x = (images.reshape(-1, 784) / np.float32(255) for images in (x[:10_000], test_x))
        return Arrays(x, np.asarray(train["y"]), test_x, np.asarray(test["y"])[: workload.held_out])
    if workload.augment:
        x, test_x = (np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))) for images in (x, test_x))
    return Arrays(x, np.asarray(train["y"]), minmax(test_x), np.asarray(test["y"])[: workload.held_out])
