import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_runs import batch_sizes, check_every_way, classified, native, score, seeds
from sklearn.metrics import roc_auc_score

from fe._core.errors import DataError
from fe.trace.metric import AUC, CalibrationError

averages = st.sampled_from(["macro", "weighted", "micro", None])


@given(seeds, batch_sizes, averages)
def test_auc_matches_sklearn(seed, batch_size, average):
    true, pred = classified(seed, 3, samples=60)
    several = np.random.default_rng(seed).integers(2, size=pred.shape)
    for truth, scores in ((true, pred), (several, pred.round(1))):
        expected = roc_auc_score(truth, scores, multi_class="ovr", average=average)
        check_every_way(lambda: AUC("y", "p", average=average), truth, scores, batch_size, expected)


def test_binary_auc_takes_probabilities_or_logits(framework):
    true, pred = classified(0, 2)
    logits = np.log(pred) + np.arange(len(true))[:, None]
    for scores in (pred, pred[:, 1], pred[:, 1:], logits):
        found = score(AUC("y", "p"), native(framework, true), native(framework, scores))
        assert found == pytest.approx(roc_auc_score(true, pred[:, 1]))


def test_auc_leaves_out_absent_classes():
    true, pred = classified(0, 3)
    assert score(AUC("y", "p"), true, np.pad(pred, ((0, 0), (0, 1)))) == pytest.approx(
        roc_auc_score(true, pred, multi_class="ovr")
    )
    assert np.isnan(score(AUC("y", "p"), np.ones(3), np.ones(3)))


def squared_error(hit, claimed):
    """The debiased estimator, by its definition."""
    return sum(
        len(rows) / len(hit) * ((claimed[rows].mean() - hit[rows].mean()) ** 2 - hit[rows].var(ddof=1) / len(rows))
        for rows in np.array_split(np.argsort(claimed), 15)
    )


@given(seeds, batch_sizes)
def test_calibration_error_follows_its_definition(seed, batch_size):
    true, pred = classified(seed, 3, samples=100)
    pred = np.roll(pred, 1, axis=1)
    expected = {
        "marginal": np.mean([squared_error(true == k, pred[:, k]) for k in range(3)]),
        "top-label": squared_error(true == pred.argmax(1), pred.max(1)),
    }
    for method, squared in expected.items():
        check_every_way(lambda m=method: CalibrationError("y", "p", method=m), true, pred, batch_size, squared**0.5)


def test_calibration_error_finds_a_known_gap():
    rng = np.random.default_rng(0)
    claimed = rng.uniform(0.2, 0.8, 50_000)
    for gap in (0, 0.15):
        true = rng.random(len(claimed)) < claimed + gap
        assert score(CalibrationError("y", "p"), true, claimed) == pytest.approx(gap, abs=0.01)


def test_the_interval_holds_the_estimate_in_any_order():
    true, pred = classified(0, 3, samples=300)
    pred = np.roll(pred, 1, axis=1)
    narrow, wide, reverse = (
        score(CalibrationError("y", "p", confidence_interval=percent), true[::step], pred[::step]).as_tuple()
        for percent, step in ((50, 1), (95, 1), (95, -1))
    )
    assert wide[0] < narrow[0] < narrow[1] == score(CalibrationError("y", "p"), true, pred) < narrow[2] < wide[2]
    assert reverse == pytest.approx(wide)


def test_calibration_error_refuses_logits():
    with pytest.raises(DataError, match="softmax"):
        score(CalibrationError("y", "p"), np.array([0]), np.array([[2.0, -1.0]]))
