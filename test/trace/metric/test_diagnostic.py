import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_runs import batch_sizes, check_every_way, classified, feed, logs, native, score, seeds
from scipy.stats import binomtest
from sklearn import metrics

from fe._core.errors import DataError
from fe.trace.metric import Accuracy, F1Score, Precision, Recall, Sensitivity, Specificity
from fe.trace.metric._proportion import exact_interval


def labelled(seed):
    rng = np.random.default_rng(seed)
    true = np.vstack([np.zeros((1, 3), int), np.ones((1, 3), int), rng.integers(2, size=(30, 3))])
    return true, np.vstack([true[:2], (rng.random((30, 3)) + true[2:] / 2) / 1.5])


@given(seeds, batch_sizes, st.integers(2, 4), st.integers(0, 1))
def test_the_rates_and_their_counts_are_those_of_scikit_learn(seed, batch_size, classes, positive):
    true, pred = classified(seed, classes, 60)
    tn, fp, fn, tp = metrics.confusion_matrix(true == positive, pred.argmax(1) == positive).ravel()
    for kind, name, counts in (
        (Sensitivity, "sensitivity", {"tp": tp, "fn": fn}),
        (Specificity, "specificity", {"tn": tn, "fp": fp}),
    ):
        right, wrong = counts.values()
        check_every_way(
            lambda kind=kind: kind("y", "p", positive=positive), true, pred, batch_size, right / (right + wrong)
        )
        found = logs(feed(kind("y", "p", positive=positive), true, pred, batch_size))
        assert {key: found[f"{name}_{key}"] for key in counts} == counts


@given(st.integers(1, 200), st.floats(0, 1), st.sampled_from([80, 95, 99]))
def test_the_exact_interval_is_that_of_scipy(trials, share, level):
    hits = round(share * trials)
    expected = binomtest(hits, trials).proportion_ci(level / 100, "exact")
    np.testing.assert_allclose(exact_interval(hits, trials, level), expected, atol=1e-9)


def test_a_rate_logs_its_bounds_and_is_undefined_without_samples(framework):
    true, pred = native(framework, np.array([1, 1, 1, 1])), native(framework, np.array([0.9, 0.8, 0.7, 0.2]))
    found = score(Sensitivity("y", "p", confidence_interval=95), true, pred)
    low, high = binomtest(3, 4).proportion_ci()
    assert (found.y_min, found.y, found.y_max) == pytest.approx((low, 0.75, high))
    assert math.isnan(score(Specificity("y", "p", confidence_interval=95), true, pred))


@given(seeds, batch_sizes, st.sampled_from([None, "micro", "macro", "weighted"]))
def test_multi_label_scores_are_those_of_scikit_learn(seed, batch_size, average):
    true, pred = labelled(seed)
    for kind, oracle in ((Precision, "precision"), (Recall, "recall"), (F1Score, "f1")):
        expected = getattr(metrics, f"{oracle}_score")(true, pred > 0.5, average=average)
        check_every_way(lambda k=kind: k("y", "p", multi_label=True, average=average), true, pred, batch_size, expected)
    for kind, expected in (
        (Accuracy, metrics.accuracy_score(true, pred > 0.5)),
        (Sensitivity, metrics.recall_score(true, pred > 0.5, average=None)),
        (Specificity, metrics.recall_score(1 - true, pred <= 0.5, average=None)),
    ):
        check_every_way(lambda k=kind: k("y", "p", multi_label=True), true, pred, batch_size, expected)
        check_every_way(lambda k=kind: k("y", "p", multi_label=True, from_logits=True), true, pred - 0.5, 9, expected)


def test_an_ignored_label_of_a_sample_is_left_out(framework):
    true, pred = (native(framework, np.array(x)) for x in ([[1, -100], [0, 1]], [[0.9, 0.9], [0.9, 0.9]]))
    assert score(Precision("y", "p", multi_label=True), true, pred).tolist() == [0.5, 1]
    assert score(Accuracy("y", "p", multi_label=True), true, pred) == 0.5


@pytest.mark.parametrize(
    ("options", "true", "pred", "message"),
    [
        ({}, np.arange(3), np.eye(3), "Say which is positive"),
        ({}, np.arange(3), np.arange(3), "Say which is positive"),
        ({"positive": 2}, np.arange(2), np.eye(2), "numbered from 0 to 1"),
        ({}, np.ones((2, 2)), np.eye(2), "multi_label=True"),
        ({"multi_label": True}, np.arange(2), np.eye(2), "multi-hot"),
        ({"multi_label": True}, np.eye(2), np.eye(2) * 3, "from_logits"),
        ({"confidence_interval": 95}, np.ones((2, 4)), np.ones((2, 4, 2)) / 2, "one label for each sample"),
    ],
)
def test_what_is_in_doubt_is_refused(options, true, pred, message):
    with pytest.raises(DataError, match=message):
        feed(Sensitivity("y", "p", **options), true, pred)
