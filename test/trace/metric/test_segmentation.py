import numpy as np
import pytest
from hypothesis import given, settings
from metric_runs import batch_sizes, check_every_way, feed, logs, native, score, seeds
from sklearn.metrics import f1_score

from fe._core.data import Data
from fe._core.errors import DataError
from fe.trace.metric import Dice


def masks(seed):
    rng = np.random.default_rng(seed)
    true, pred = rng.integers(2, size=(6, 4, 5, 3)), rng.random((6, 4, 5, 3))
    true[0, ..., 1] = pred[0, ..., 1] = 0
    return true, pred


def f1_scores(true, pred):
    """Dice is the F1 score of a mask's pixels. Two empty masks give NaN."""
    true, pred = (np.moveaxis(x, -1, 0).reshape(x.shape[-1] * len(x), -1).T for x in (true, pred))
    return f1_score(true, pred, average=None, zero_division=np.nan).reshape(3, -1).T


@settings(max_examples=10)
@given(seeds, batch_sizes)
def test_matches_sklearn(seed, batch_size):
    true, pred = masks(seed)
    scores = f1_scores(true, pred > 0.5)
    expected = {"Dice": np.nanmean(scores[:, 1:], 0).mean(), "Dice_std": np.nanstd(scores[:, 1:])}
    expected |= {"Dice_liver": np.nanmean(scores[:, 1]), "Dice_liver_std": np.nanstd(scores[:, 1])}
    options = {"channel_mapping": {0: "air", 1: "liver"}, "exclude_channels": "air", "include_std": True}
    check_every_way(lambda: Dice("y", "p", **options), true, pred, batch_size, expected, atol=1e-8)
    trace = Dice("y", "p", **options)
    assert set(trace.outputs) == set(logs(feed(trace, true, pred))) == set(expected)


def test_the_channel_axis_follows_the_framework(framework):
    true, pred = masks(0)
    indices = true.argmax(-1)
    expected = np.nanmean(
        f1_scores(np.eye(3, dtype=int)[indices], (pred == pred.max(-1, keepdims=True)) & (pred > 0.5)), 0
    )
    one_hot, pred = (np.moveaxis(x, -1, 1 if framework == "torch" else -1) for x in (np.eye(3)[indices], pred))
    for truth in (one_hot, indices):
        found = score(Dice("y", "p", mask_overlap=False), native(framework, truth), native(framework, pred))
        assert found == pytest.approx(expected.mean())


def test_thresholds_and_scores_of_single_samples():
    true, pred = np.array([[1, 1, 0, 0], [0, 0, 0, 0]]), np.array([[0.75, 0.5, 0.25, 0], [0, 0, 0, 0]])
    assert score(Dice("y", "p", threshold=None), true, pred) == pytest.approx(2 * 1.25 / 3.5)
    data = Data({"y": true, "p": pred})
    Dice("y", "p").on_batch_end(data)
    np.testing.assert_allclose(data.read_per_instance_logs()["Dice"], [2 / 3, np.nan])


def test_bad_masks_are_explained():
    true, pred = masks(0)
    for trace, y, p, message in (
        (Dice("y", "p"), true * 255, pred, "Divide 8-bit masks"),
        (Dice("y", "p"), true, pred - 1, "sigmoid"),
        (Dice("y", "p"), true[:, 1:], pred, "prediction's shape"),
        (Dice("y", "p", exclude_channels=3), true, pred, "names channel 3"),
        (Dice("y", "p", exclude_channels=range(3)), true, pred, "no channel"),
    ):
        with pytest.raises(DataError, match=message):
            score(trace, y, p)
