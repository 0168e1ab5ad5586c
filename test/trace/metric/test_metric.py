import numpy as np
import pytest
from metric_runs import classified, feed, logs

from fe._core.data import Data
from fe._core.errors import DataError
from fe._core.nest import leaves
from fe.trace import metric
from fe.trace.metric import AUC, Accuracy, Dice, F1Score, MeanAbsoluteError, Metric


def two_data_sets(trace):
    feed(trace, np.array([1, 1, 1]), np.array([1, 1, 1]), ds_id="a")
    return feed(trace, np.array([1]), np.array([0]), ds_id="b")


def test_named_data_sets_are_scored_apart_and_together():
    trace = two_data_sets(Accuracy("y", "p"))
    assert logs(trace) == logs(trace) == {"accuracy": 0.75, "accuracy|a": 1.0, "accuracy|b": 0.0}
    assert trace.get_outputs({"b", "a"}) == ["accuracy", "accuracy|a", "accuracy|b"]


def test_per_ds_can_be_turned_off():
    trace = two_data_sets(Accuracy("y", "p", per_ds=False))
    assert logs(trace) == {"accuracy": 0.75}
    assert trace.get_outputs(["a", "b"]) == ["accuracy"]


def test_outputs_leave_out_unnamed_and_unseen_data_sets():
    assert Accuracy("y", "p", ds_id="!a").get_outputs(["", "a", "b"]) == ["accuracy", "accuracy|b"]


def test_an_epoch_starts_afresh_and_an_empty_one_logs_nothing():
    trace = two_data_sets(Accuracy("y", "p"))
    trace.on_epoch_begin(Data())
    assert logs(trace) == {}


def test_a_saved_state_does_not_follow_the_run():
    true, pred = classified(0, 3)
    trace = feed(AUC("y", "p"), true[:20], pred[:20], 5)
    saved, expected = trace.state_dict(), logs(trace)
    feed(trace, true[20:], pred[20:], 5)
    pred[:] = 0
    trace.load_state_dict(saved)
    assert logs(trace) == expected
    assert all(isinstance(leaf, int | float | np.ndarray) for leaf in leaves(saved))


def test_counts_do_not_grow_and_rows_stay_in_few_arrays():
    true, pred = classified(0, 3, samples=500)
    assert sum(map(np.size, leaves(feed(F1Score("y", "p"), true, pred, 1).state_dict()))) == 9
    assert len(list(leaves(feed(AUC("y", "p"), true, pred, 1).state_dict()))) < 20


def test_batches_with_other_classes_are_refused():
    with pytest.raises(DataError, match="number of classes"):
        feed(feed(AUC("y", "p"), *classified(0, 3)), *classified(0, 4))
    with pytest.raises(DataError, match="number of classes or channels"):
        feed(feed(Dice("y", "p"), *np.ones((2, 1, 4, 4, 1))), *np.ones((2, 1, 4, 4, 3)))


def test_directions():
    for name in ("Accuracy", "AUC", "BleuScore", "Dice", "F1Score", "MCC", "Precision", "Recall"):
        assert getattr(metric, name)("y", "p", output_name="m").__fe_spec__().higher_is_better("m|a") is True
    assert metric.MeanAveragePrecision(2).__fe_spec__().higher_is_better("AP50") is True
    assert MeanAbsoluteError("y", "p").__fe_spec__().higher_is_better("mae") is False
    assert metric.CalibrationError("y", "p").__fe_spec__().higher_is_better("calibration_error") is False
    assert metric.ConfusionMatrix("y", "p", 2).__fe_spec__().higher_is_better("confusion_matrix") is None
    assert Dice("y", "p", include_std=True).__fe_spec__().higher_is_better("Dice_std") is None


def test_a_users_metric_may_merge_in_its_own_way():
    class WorstError(Metric):
        def measure(self, data):
            return {"worst": np.abs(data["y"] - data["p"]).max()}

        def merge(self, total, part):
            return {"worst": max(total["worst"], part["worst"])}

        def result(self, state):
            return state["worst"]

    assert logs(two_data_sets(WorstError(("y", "p"), "worst"))) == {"worst": 1, "worst|a": 0, "worst|b": 1}
