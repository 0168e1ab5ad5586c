"""The metrics of a call of several steps count their classes where the scores lie."""

import numpy as np
import pytest
from sklearn import metrics

import fe
from fe.backend._dispatch import get_framework
from fe.backend._math import get_math
from fe.op.tensorop import LambdaOp
from fe.trace.metric import MCC, Accuracy, ConfusionMatrix, F1Score, Sensitivity, Specificity


@pytest.fixture
def fetched(framework, monkeypatch):
    """The sizes of the floats that reach the host. A CPU's tensors pass for those of a device."""
    sizes, kind, math = [], type(get_framework(framework)), get_math(framework)

    def to_numpy(self, tensor, fetch=kind.to_numpy):
        array = fetch(self, tensor)
        sizes.extend([array.size] * (array.dtype.kind == "f"))
        return array

    monkeypatch.setattr(kind, "to_numpy", to_numpy)
    monkeypatch.setattr(type(math), "at_hand", lambda self, x: False)
    return sizes


def score(framework, scores, truth, traces):
    pipeline = fe.Pipeline(test_data={"x": scores, "y": truth}, batch_size=2, num_process=0)
    network = fe.Network(LambdaOp(lambda x: x + 0, "x", "p"), framework=framework)
    found = fe.Estimator(pipeline, network, 1, traces=traces, steps_per_execution=8).test(verbose=0).history["test"]
    return {key: next(iter(steps.values())) for key, steps in found.items()}


def drawn(*rows):
    """Scores of five classes with ties, and a truth of which some is ignored."""
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(0, 3, (32, *rows, 5)).astype("f4"), rng.integers(0, 5, (32, *rows))
    return scores, np.where(rng.random(truth.shape) < 0.2, -100, truth)


@pytest.mark.parametrize("rows", [(), (3,), (3, 4), "one-hot"], ids=["samples", "tokens", "pixels", "one-hot"])
def test_only_counts_leave_the_device(rows, framework, fetched):
    scores, truth = drawn(*() if rows == "one-hot" else rows)
    true, pred = truth[truth >= 0], scores.argmax(-1)[truth >= 0]
    scores[truth < 0] = np.nan
    if rows == "one-hot":
        truth = np.where(truth[:, None] < 0, -100, truth[:, None] == np.arange(5))
    if rows == (3, 4) and framework == "torch":
        scores = np.moveaxis(scores, -1, 1)
    traces = [Accuracy("y", "p"), ConfusionMatrix("y", "p", 5), F1Score("y", "p"), MCC("y", "p")]
    traces += [Sensitivity("y", "p", positive=2), Specificity("y", "p", positive=2)]
    found = score(framework, scores, truth, traces)
    assert max(fetched) == scores[:2].size  # The last step of a call is told to the traces as any single one is.
    assert found["accuracy"] == metrics.accuracy_score(true, pred)
    np.testing.assert_array_equal(found["confusion_matrix"], metrics.confusion_matrix(true, pred))
    np.testing.assert_allclose(found["f1_score"], metrics.f1_score(true, pred, average=None))
    assert found["mcc"] == pytest.approx(metrics.matthews_corrcoef(true, pred))
    assert [found["specificity"], found["sensitivity"]] == [*metrics.recall_score(true == 2, pred == 2, average=None)]
    assert fetched.count(scores[:2].size) <= 3 * len(traces)  # Two calls, and the warm-up.


@pytest.mark.parametrize("rows", [(), (3,)])
def test_a_row_with_a_nan_is_wrong(rows, framework, fetched):
    scores, truth = drawn(*rows)
    truth[5], scores[5, ..., 2] = 2, np.nan
    right = (scores.argmax(-1) == truth) & ~np.isnan(scores).any(-1)
    assert score(framework, scores, truth, [Accuracy("y", "p")])["accuracy"] == right[truth >= 0].mean()


def test_a_wrong_label_is_found_in_its_own_batch(framework, fetched):
    scores, truth = drawn(3)
    truth[9, 1] = 5
    with pytest.raises(fe.DataError, match=r"shape \(2, 3, 5\): the truth holds the class 5"):
        score(framework, scores, truth, [Accuracy("y", "p")])
