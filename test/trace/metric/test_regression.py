import numpy as np
import pytest
from hypothesis import given
from metric_runs import batch_sizes, check_every_way, native, score, seeds
from sklearn.metrics import mean_absolute_error

from fe._core.errors import DataError
from fe.trace.metric import MeanAbsoluteError


@given(seeds, batch_sizes)
def test_matches_sklearn(seed, batch_size):
    true, pred = np.random.default_rng(seed).normal(size=(2, 30, 3))
    for y, p in ((true, pred), (true[:, 0], pred[:, :1])):
        check_every_way(lambda: MeanAbsoluteError("y", "p"), y, p, batch_size, mean_absolute_error(y, p))


def test_unsigned_values_do_not_wrap(framework):
    true, pred = (native(framework, np.array(x, np.uint8)) for x in ([10, 0], [0, 10]))
    assert score(MeanAbsoluteError("y", "p"), true, pred) == 10


def test_nothing_broadcasts():
    with pytest.raises(DataError, match="same shape"):
        score(MeanAbsoluteError("y", "p"), np.zeros((3, 1)), np.zeros((3, 3)))
