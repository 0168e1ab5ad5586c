"""Helpers for the tests of the Pipeline and its loader."""

import random

import numpy as np

from fe.op.numpyop import NumpyOp


def numbers(count):
    """Columns in which a sample's `y` is its index, and its `x` is filled with that."""
    return {"x": np.arange(count, dtype=np.float32).repeat(6).reshape(count, 2, 3), "y": np.arange(count)}


def epoch_of(pipeline, mode="train", **options):
    with pipeline(mode, **options) as loader:
        return list(loader)


def labels(batches):
    return [batch["y"].tolist() for batch in batches]


def flat_labels(batches):
    return [label for batch in labels(batches) for label in batch]


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for key in ours:
            np.testing.assert_array_equal(ours[key], theirs[key], strict=True)


class Draw(NumpyOp):
    """A user's op that draws from both global generators."""

    def __init__(self, output="draw"):
        super().__init__(outputs=output)

    def forward(self, data, state):
        return np.array([np.random.rand(), random.random()])


class Reads:
    """A user's data set, which notes each index that is read."""

    def __init__(self, count):
        self.count, self.seen = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.seen.append(index)
        return {"y": index, "noise": np.random.rand()}
