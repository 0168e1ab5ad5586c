"""Ignored labels and Keras's masks, in every metric: the score is that of the rest."""

import numpy as np
import pytest
import tensorflow as tf
from metric_runs import classified, feed, logs, native
from scipy.special import softmax
from sklearn import metrics

import fe
from fe._core.data import Data
from fe._core.errors import DataError
from fe.op.tensorop import Argmax
from fe.op.tensorop.loss import CrossEntropy
from fe.trace.io._testing.ledger import Ledger
from fe.trace.metric import (
    AUC,
    MCC,
    Accuracy,
    BleuScore,
    CalibrationError,
    ConfusionMatrix,
    Dice,
    F1Score,
    MeanAbsoluteError,
    MeanAveragePrecision,
    Precision,
    Recall,
)

TRUE, PRED = classified(0, 3, samples=60)
KEPT = np.arange(5) < np.random.default_rng(0).integers(6, size=(12, 1))
KINDS = [Accuracy, Precision, Recall, F1Score, MCC, AUC, CalibrationError, ConfusionMatrix]


def make(kind, **options):
    return kind("y", "p", *[3] * (kind is ConfusionMatrix), **options)


def score(trace, true, pred):
    """The score of one batch, which is not sliced, as that would drop its mask."""
    trace.on_batch_end(Data({"y": true, "p": pred}))
    return logs(trace)[trace.outputs[0]]


def masked(values, mask):
    tensor = tf.constant(values)
    tensor._keras_mask = tf.constant(mask)
    return tensor


@pytest.mark.parametrize("kind", KINDS)
def test_ignored_and_masked_tokens_count_for_nothing(kind):
    expected = score(make(kind), TRUE[KEPT.ravel()], PRED[KEPT.ravel()])
    true, pred = TRUE.reshape(12, 5), PRED.reshape(12, 5, 3)
    for truth, options in (
        (np.where(KEPT, true, -100), {}),
        (np.where(KEPT, true, 255).astype("uint8"), {"ignore_index": 255}),
        (np.where(KEPT[..., None], np.eye(3)[true], -100), {}),
    ):
        for batch_size in (1, 12):
            trace = feed(make(kind, **options), truth, native("torch", pred), batch_size)
            np.testing.assert_allclose(logs(trace)[trace.outputs[0]], expected)
    np.testing.assert_allclose(score(make(kind), np.where(KEPT, true, 9), masked(pred, KEPT)), expected)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_nothing_left_scores_nan(kind):
    assert np.isnan(score(make(kind), np.full(60, -100), PRED)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("label", [-1, 3, 255, 1.5, np.nan])
def test_any_other_label_that_is_no_class_is_refused(kind, label):
    for pred in (PRED, PRED[:, 0]):
        with pytest.raises(DataError, match="ignore_index"):
            score(make(kind), np.append(TRUE[1:] % 2, label), pred)


@pytest.mark.parametrize("one_hot", [False, True])
def test_an_ignored_class_is_left_out_of_averages(one_hot):
    rest = TRUE != 0
    expected = metrics.f1_score(TRUE[rest], PRED[rest].argmax(1), labels=[1, 2], average="macro")
    found = score(make(F1Score, ignore_index=0, average="macro"), np.eye(3)[TRUE] if one_hot else TRUE, PRED)
    assert found == pytest.approx(expected)


def test_auc_leaves_out_single_labels_of_a_sample_that_has_several():
    rng = np.random.default_rng(0)
    true, known, logits = rng.integers(2, size=(60, 3)), rng.random((60, 3)) < 0.7, rng.normal(size=(60, 3))
    expected = [metrics.roc_auc_score(true[known[:, k], k], logits[known[:, k], k]) for k in range(3)]
    found = logs(feed(make(AUC, average=None), np.where(known, true, -100), logits, 1))["auc"]
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("one_hot", [False, True])
def test_the_auc_of_logits_is_that_of_their_softmax_at_any_batch_size(classes, one_hot):
    rng = np.random.default_rng(0)
    true, logits = rng.integers(classes, size=60), rng.normal(size=(60, classes)) + 5 * rng.normal(size=(60, 1))
    logits[:20] = rng.random((20, classes))  # On their own, these pass for probabilities.
    expected = metrics.roc_auc_score(np.eye(classes)[true], softmax(logits, 1))
    for batch_size in (1, 60):
        trace = feed(make(AUC), np.eye(classes)[true] if one_hot else true, logits, batch_size)
        assert logs(trace)["auc"] == pytest.approx(expected)


def test_calibration_error_reads_a_row_without_labels_alike_in_any_batch():
    true = np.random.default_rng(0).integers(2, size=(60, 3))
    whole, single = (logs(feed(make(CalibrationError), true, PRED, size)) for size in (60, 1))
    assert single == pytest.approx(whole)


def test_dice_leaves_out_ignored_and_masked_pixels():
    true, pred = TRUE.reshape(1, 12, 5), PRED.reshape(1, 12, 5, 3)
    expected = metrics.f1_score(np.eye(3)[TRUE][KEPT.ravel()], PRED[KEPT.ravel()] > 0.5, average=None)
    for truth, prediction, options in (
        (np.where(KEPT, true, 255), pred, {"ignore_index": 255}),
        (np.where(KEPT[..., None], np.eye(3)[true], -100), pred, {}),
        (true, masked(pred, KEPT[None]), {}),
    ):
        assert score(Dice("y", "p", **options), truth, prediction) == pytest.approx(expected.mean())
    rest = TRUE != 0
    others = metrics.f1_score(np.eye(3)[TRUE][rest], PRED[rest] > 0.5, average=None, zero_division=0)[1:]
    assert score(Dice("y", "p", ignore_index=0), true, pred) == pytest.approx(others.mean())
    with pytest.raises(DataError, match="ignore_index"):
        score(Dice("y", "p"), np.where(KEPT, true, 255), pred)


@pytest.mark.parametrize(("shape", "axis"), [((2, 6, 5), None), ((2, 6, 5, 1), -1), ((2, 1, 6, 5), 1)])
def test_dice_never_takes_rows_for_channels(framework, shape, axis):
    true, pred = (TRUE > 0).reshape(2, 30), PRED[:, 1].reshape(2, 30)
    expected = np.mean([metrics.f1_score(t, p > 0.5) for t, p in zip(true, pred, strict=True)])
    masks = [native(framework, x.reshape(shape)) for x in (true, pred)]
    assert score(Dice("y", "p", channel_axis=axis), *masks) == pytest.approx(expected)
    if axis != (1 if framework == "torch" else -1):
        with pytest.raises(DataError, match="channel_axis"):
            score(Dice("y", "p"), *masks)


def test_a_report_keeps_each_samples_mask():
    ledger = Ledger(make(Accuracy))
    ledger.add(Data({"y": TRUE.reshape(12, 5), "p": masked(PRED.reshape(12, 5, 3), KEPT)}), 0, 12, {})
    found, _ = ledger.score(np.arange(12), np.arange(12), 0, np.random.default_rng(0))
    assert found["accuracy"] == pytest.approx((PRED.argmax(1) == TRUE)[KEPT.ravel()].mean())


def test_errors_sentences_and_boxes_honour_a_mask():
    values = PRED.reshape(12, 5, 3)
    assert score(MeanAbsoluteError("y", "p"), 0 * values, masked(values, KEPT)) == pytest.approx(values[KEPT].mean())
    tokens = TRUE.reshape(12, 5) + 1
    assert score(BleuScore("y", "p"), tokens, masked(np.where(KEPT, tokens, 9), KEPT)) == 1
    assert score(BleuScore("y", "p"), np.where(KEPT, tokens, -100), np.where(KEPT, tokens, 0)) == 1
    boxes = masked([[[9.0, 9, 2, 2, 0, 0.9], [0, 0, 2, 2, 0, 0.5]]], [[False, True]])
    assert score(MeanAveragePrecision(1, "y", "p"), np.array([[[0, 0, 2, 2, 0]]]), boxes) == 1


@pytest.mark.parametrize("metric", [Accuracy, MCC])
def test_a_label_that_the_loss_ignores_is_not_scored_against_class_numbers(framework, metric):
    def made(**options):
        data = {"p": np.eye(3, dtype="f")[[0, 1, 2, 0]] * 2, "y": np.array([0, 1, 2, 255])}
        ops = [CrossEntropy(("p", "y"), "ce", from_logits=True, ignore_index=255), Argmax("p", "best", axis=1)]
        pipeline, network = fe.Pipeline(test_data=data, batch_size=4), fe.Network(ops, framework=framework)
        return fe.Estimator(pipeline, network, 1, traces=metric("y", "best", output_name="score", **options))

    with pytest.raises(DataError, match="holds 255, which CrossEntropy leaves out. Pass ignore_index=255"):
        made().check()
    assert made(ignore_index=255).test(verbose=0).history["test"]["score"][0] == 1
    assert made(ignore_index=None).test(verbose=0).history["test"]["score"][0] < 1
