import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_runs import batch_sizes, check_every_way, classified, feed, logs, native, score, seeds
from sklearn import metrics

from fe._core.errors import DataError
from fe.trace.metric import MCC, Accuracy, ConfusionMatrix, F1Score, Precision, Recall

SCORES = [(F1Score, metrics.f1_score), (Precision, metrics.precision_score), (Recall, metrics.recall_score)]
classes = st.integers(2, 6)


@given(seeds, classes, batch_sizes, st.booleans())
def test_accuracy_and_mcc_match_sklearn(seed, k, batch_size, one_hot):
    true, pred = classified(seed, k)
    truth = np.eye(k)[true] if one_hot else true
    for kind, oracle in ((Accuracy, metrics.accuracy_score), (MCC, metrics.matthews_corrcoef)):
        check_every_way(lambda kind=kind: kind("y", "p"), truth, pred, batch_size, oracle(true, pred.argmax(1)))


@pytest.mark.parametrize(("kind", "oracle"), SCORES)
@given(
    seeds,
    batch_sizes,
    st.sampled_from(["micro", "macro", "weighted", None]),
    st.sampled_from([None, [3, 0], [1, 9], [9]]),
    st.sampled_from([0, 1, math.nan]),
)
def test_averages_match_sklearn(kind, oracle, seed, batch_size, average, labels, zero_division):
    true, pred = classified(seed, 6, samples=8)  # So few that some classes are absent.
    options = {"average": average, "labels": labels, "zero_division": zero_division}
    every_class = {"labels": range(6)} if average is None and labels is None else {}
    expected = oracle(true, pred.argmax(1), **options | every_class)
    check_every_way(lambda: kind("y", "p", **options), true, pred, batch_size, expected)


@pytest.mark.parametrize(("kind", "oracle"), SCORES)
def test_two_classes_give_the_binary_score_and_more_a_vector(kind, oracle):
    true, pred = classified(0, 2)
    for prediction in (pred, pred[:, 1], pred[:, 1:]):
        check_every_way(lambda: kind("y", "p"), true, prediction, 1, oracle(true, pred.argmax(1)))
    assert score(kind("y", "p", pos_label=0), true, pred) == pytest.approx(oracle(true, pred.argmax(1), pos_label=0))
    true, pred = classified(0, 4)
    check_every_way(lambda: kind("y", "p"), true, pred.argmax(1), 1, oracle(true, pred.argmax(1), average=None))


@given(seeds, batch_sizes, st.sampled_from([None, "true", "pred", "all"]), st.sampled_from([None, [2, 0, 1]]))
def test_confusion_matrix_matches_sklearn(seed, batch_size, normalize, labels):
    true, pred = classified(seed, 4)
    expected = metrics.confusion_matrix(true, pred.argmax(1), labels=labels or range(5), normalize=normalize)
    if normalize in ("true", "pred"):
        expected = np.where(expected.any(int(normalize == "true"), keepdims=True), expected, np.nan)
    check_every_way(
        lambda: ConfusionMatrix("y", "p", 5, normalize=normalize, labels=labels), true, pred, batch_size, expected
    )


def test_mcc_of_billions_of_pixels_does_not_overflow():
    trace = feed(MCC("y", "p"), *classified(0, 3))
    expected, state = logs(trace), trace.state_dict()
    state["states"][""]["counts"] *= 10**10
    trace.load_state_dict(state)
    assert logs(trace) == pytest.approx(expected)


@pytest.mark.parametrize("true_shape", [(4,), (4, 1)])
@pytest.mark.parametrize("pred_shape", [(4,), (4, 1)])
def test_binary_columns_do_not_broadcast(framework, true_shape, pred_shape):
    true = native(framework, np.reshape([0, 1, 1, 0], true_shape))
    pred = native(framework, np.reshape([0.5, 0.6, 0.4, 0.1], pred_shape))
    assert score(Accuracy("y", "p"), true, pred) == 0.75
    assert score(Accuracy("y", "p", from_logits=True), true, pred - 0.5) == 0.75


def test_pixels_and_tokens(framework):
    true, pred = classified(0, 3, samples=40)
    expected = metrics.accuracy_score(true, pred.argmax(1))
    for shape in ((2, 4, 5), (2, 20)):
        indices, scores = true.reshape(shape), pred.reshape(*shape, 3)
        for axis in (1, -1) if framework == "torch" else (-1,):
            one_hot, moved = (np.moveaxis(x, -1, axis) for x in (np.eye(3)[indices], scores))
            for truth in (indices, np.expand_dims(indices, axis), one_hot):
                assert score(Accuracy("y", "p"), native(framework, truth), native(framework, moved)) == expected


def test_binary_masks(framework):
    true, pred = classified(0, 2, samples=40)
    shape = (2, 1, 4, 5) if framework == "torch" else (2, 4, 5, 1)
    masks = (native(framework, x.reshape(shape)) for x in (true, pred[:, 1]))
    assert score(Accuracy("y", "p"), *masks) == metrics.accuracy_score(true, pred.argmax(1))


@pytest.mark.parametrize("shapes", [((4, 2), (4, 3)), ((4,), (4, 5, 3)), ((4, 5, 6), (4, 3, 6, 5)), ((4,), (3, 2))])
def test_other_shapes_are_refused(shapes):
    with pytest.raises(DataError, match="line up") as error:
        score(Accuracy("y", "p"), *(native("torch", np.zeros(shape)) for shape in shapes))
    assert f"'y' of shape {shapes[0]} and the prediction 'p' of shape {shapes[1]}" in str(error.value)


@pytest.mark.parametrize("logits", [[-2.0, 3.0], [-0.3, 0.3], [0.2, 2.3]])
def test_logits_are_not_rounded(logits):
    with pytest.raises(DataError, match="from_logits=True"):
        score(Accuracy("y", "p"), np.array([0, 1]), np.array(logits))


def test_an_estimate_of_a_class_number_is_rounded():
    assert score(Accuracy("y", "p"), np.array([0, 1, 3, 3]), np.array([0.2, 1.4, 2.7, 2.1])) == 0.75


@pytest.mark.parametrize("row", [[1, 1, 0], [0, 0, 0], [0.9, 0.4, 0]])
def test_rows_without_exactly_one_class_are_refused(row):
    with pytest.raises(DataError, match="several classes or none"):
        score(Accuracy("y", "p"), np.array([[1, 0, 0], row]), np.ones((2, 3)))


@pytest.mark.parametrize("axis", [1, -1])
def test_the_class_axis_is_never_a_guess(axis):
    true, pred = classified(0, 3, samples=18)
    expected = metrics.accuracy_score(true, pred.argmax(1))
    true, pred = true.reshape(6, 3), np.moveaxis(pred.reshape(6, 3, 3), -1, axis)
    logits = native("torch", np.log(pred))
    with pytest.raises(DataError, match="class_axis"):
        score(Accuracy("y", "p"), true, logits)
    assert score(Accuracy("y", "p", class_axis=axis), true, logits) == expected
    assert score(Accuracy("y", "p"), true, native("torch", pred)) == expected
    shorter = feed(Accuracy("y", "p"), true[:, :2], logits[:, :2] if axis == -1 else logits[..., :2])
    shorter.on_epoch_begin(None)
    assert score(shorter, true, logits) == expected


def test_a_score_with_nothing_to_count_is_nan_and_left_out_of_averages():
    zeros = np.zeros(4, int)
    for kind in (Precision, Recall, F1Score, MCC):
        assert math.isnan(score(kind("y", "p"), zeros, zeros))
    true, pred = np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1])
    np.testing.assert_allclose(score(Precision("y", "p"), true, pred), [1, 1 / 3, math.nan])
    assert score(Precision("y", "p", average="macro"), true, pred) == pytest.approx(2 / 3)
    assert score(MCC("y", "p"), true, zeros) == 0


def test_nan_is_never_a_right_answer():
    true, pred = np.array([0, 0]), np.array([[np.nan, np.nan], [0.9, 0.1]])
    assert score(Accuracy("y", "p"), true, pred) == 0.5
    with pytest.raises(DataError, match="prediction holds the class nan"):
        score(MCC("y", "p"), true, pred)


def test_bad_labels_and_options_are_named():
    with pytest.raises(DataError, match="class 3, but classes are numbered from 0 to 2"):
        score(ConfusionMatrix("y", "p", 3), np.array([3]), np.array([1]))
    with pytest.raises(DataError, match="must hold numbers"):
        score(Accuracy("y", "p"), np.array(["cat"]), np.array([1]))
    with pytest.raises(TypeError, match="sample_weight"):
        F1Score("y", "p", sample_weight=[1])
    with pytest.raises(ValueError, match="pos_label"):
        F1Score("y", "p", average="macro", pos_label=0)
    with pytest.raises(ValueError, match="hold 3 classes"):
        score(F1Score("y", "p", average="binary"), *classified(0, 3))
