"""Ways to call the univariate ops, and pictures to call them on."""

import cv2
import numpy as np

from fe._core.seeds import SampleRandom


def seeded(*positions):
    return {"_rng": SampleRandom.at(7, positions)}


def apply(kind, value, /, position=0, **arguments):
    """`value` after an op of class `kind`, with the random numbers of the sample at `position`."""
    return kind(inputs="x", outputs="x", **arguments).forward([value], seeded(position))[0]


def picture(height=32, width=40, seed=0):
    """An RGB image with broad patches of color and some grain, which reaches neither black nor white."""
    random = np.random.default_rng(seed)
    patches = cv2.resize(random.integers(25, 220, (4, 4, 3), np.uint8), (width, height))
    return patches + random.integers(0, 20, patches.shape, np.uint8)


def assert_near(actual, expected, levels=0):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=levels, rtol=0)
