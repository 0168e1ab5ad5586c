import random

import numpy as np
import pytest
import torch
from chance import fix_chance
from loading import epoch_of, flat_labels, numbers

import fe
from fe._core.seeds import get_seed


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        np.random.rand,
        lambda: np.random.default_rng().random(),
        lambda: torch.rand(()).item(),
        lambda: flat_labels(epoch_of(fe.Pipeline(numbers(20), batch_size=20))),
    ],
)
def test_unseeded_draws_differ_within_a_test_and_repeat_between_its_runs(draw):
    fix_chance("a test")
    first, second = draw(), draw()
    fix_chance("a test")
    assert first == draw() != second and get_seed() is None
