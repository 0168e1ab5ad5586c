import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_runs import feed, logs, seeds
from scipy.special import softmax
from sklearn.metrics import roc_curve
from tiny import mlp, sgd

import fe
from fe._core.errors import DataError, GraphError
from fe._inference.results import Predictions
from fe.op.numpyop.univariate import Calibrate, Threshold
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA, ChooseThreshold
from fe.trace.io import BestModelSaver, RestoreWizard
from fe.trace.metric import Accuracy, Dice, Sensitivity


def table(seed, size=60):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 3)).astype("f4")
    return {"x": x, "y": (x[:, 0] + rng.normal(size=size) > 0.5).astype("i8")}


TRAIN, EVAL, TEST = map(table, range(3))


class PeaksInEpoch1(Trace):
    def __init__(self):
        super().__init__(outputs="score", mode="eval")

    def on_epoch_end(self, data):
        data.write_with_log("score", float(self.system.epoch_idx == 1))


def study(framework, more=lambda model: [], data=(TRAIN, EVAL, TEST), pops=None, **target):
    model = mlp(framework, (3, 2), optimizer=sgd(framework, 0.3), name="net")
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    chooser = ChooseThreshold("y", "p", **(target or {"sensitivity": 0.9}))
    traces = [Sensitivity("y", "p"), Accuracy("y", "p"), chooser, *more(model)]
    pipeline = fe.Pipeline(*data, batch_size=20, num_process=0)
    return fe.Estimator(pipeline, fe.Network(ops, pops), 3, traces=traces), chooser


def last(history, mode, key):
    return list(history.history[mode][key].values())[-1]


def scores_of(estimator, data):
    return softmax(estimator.predict({"x": data["x"]}, "p")["p"].astype("f8"), 1)[:, 1]


def check_is_best_on_eval(estimator, threshold):
    scores = scores_of(estimator, EVAL)
    false, found, _ = roc_curve(EVAL["y"], scores, drop_intermediate=False)
    called = scores >= threshold
    assert called[EVAL["y"] == 1].mean() >= 0.9
    assert called[EVAL["y"] == 0].mean() == false[found >= 0.9].min()
    assert threshold == pytest.approx((scores[called].min() + scores[~called].max()) / 2, abs=1e-6)


@given(seeds, st.sampled_from([0.5, 0.8, 0.9, 1.0]), st.sampled_from(["sensitivity", "specificity"]), st.integers(0, 1))
def test_no_other_threshold_that_reaches_the_target_is_better(seed, share, name, positive):
    rng = np.random.default_rng(seed)
    true = np.r_[0, 1, rng.integers(2, size=28)]
    pred = np.round(rng.normal(size=30) + true, 1).astype("f4")
    found = logs(feed(ChooseThreshold("y", "p", **{name: share}, positive=positive), true, pred, 7))
    called = Threshold(found["threshold"], "p", "d", positive=positive, from_logits=False).of_batch(pred)
    reached = {"sensitivity": (called == true)[true == positive], "specificity": (called == true)[true != positive]}
    assert all(found[f"threshold_{key}"] == right.mean() for key, right in reached.items())
    false, hit, _ = roc_curve(true == positive, pred if positive else -pred, drop_intermediate=False)
    asked, other = (hit, 1 - false) if name == "sensitivity" else (1 - false, hit)
    assert reached.pop(name).mean() >= share
    assert reached.popitem()[1].mean() == pytest.approx(other[asked >= share - 1e-12].max())


def test_each_label_gets_its_own_threshold():
    true = np.array([[1, 0], [1, 1], [0, -100], [0, 0]])
    pred = np.array([[0.9, 0.1], [0.7, 0.3], [0.5, 0.25], [0.1, 0.2]])
    found = logs(feed(ChooseThreshold("y", "p", 1, multi_label=True), true, pred))["threshold"]
    np.testing.assert_allclose(found, [0.6, 0.25])
    assert Threshold(found, "p", "d", multi_label=True).of_batch(np.array([[0.5, 0.5]])).tolist() == [[0, 1]]


def test_the_op_gives_the_best_other_class_below_the_threshold_and_no_class_for_nan():
    scores = np.array([[0.5, 0.2, 0.3], [0.3, 0.1, 0.6], [0.8, 0.1, 0.1], [np.nan, 0.5, 0.5]])
    assert Threshold(0.2, "p", "d").of_batch(scores).tolist() == [1, 2, 0, -1]
    assert Threshold(0.2, "p", "d", class_axis=1).of_batch(scores.T[None]).tolist() == [[1, 2, 0, -1]]


@pytest.mark.parametrize(
    ("logits", "options", "decided"),
    [
        ([[6.0, 1.0], [0.5, 0.0]], {}, [0, 1]),
        ([[-1.0], [-0.5]], {}, [0, 1]),
        ([[-1.0, -0.5], [2.0, -3.0]], {"multi_label": True}, [[0, 1], [1, 0]]),
    ],
)
def test_the_op_never_compares_a_logit_with_a_probability(logits, options, decided):
    assert Threshold(0.3, "p", "d", from_logits=True, **options).of_batch(np.array(logits)).tolist() == decided
    with pytest.raises(fe.DataError, match="no probabilities. Pass from_logits=True"):
        Threshold(0.3, "p", "d", **options).of_batch(np.array(logits))
    assert not Threshold(7, "p", "d", **options).of_batch(np.array(logits)).any()


def test_the_op_asks_for_the_class_axis_of_a_mask():
    masks = np.random.default_rng(0).random((2, 1, 4, 5))
    with pytest.raises(fe.DataError, match="Pass class_axis"):
        Threshold(0.3, "p", "d").of_batch(masks)
    np.testing.assert_array_equal(Threshold(0.3, "p", "d", class_axis=1).of_batch(masks), masks[:, 0] >= 0.3)


@pytest.mark.parametrize("final", ["best", "average"])
def test_the_threshold_of_the_final_weights_serves_everywhere(framework, final, tmp_path):
    def more(model):
        saver = BestModelSaver(model, tmp_path / "best", "score", "max", load_best_final=True)
        return [RestoreWizard(tmp_path / "run"), *([PeaksInEpoch1(), saver] if final == "best" else [EMA(model, 0.9)])]

    estimator, chooser = study(framework, more)
    chosen = list(estimator.fit(verbose=0).history["eval"]["threshold"].values())
    history, threshold = estimator.test(verbose=0), chosen[0 if final == "best" else -1]
    assert len(set(chosen)) == 3 and chooser.threshold == last(history, "test", "threshold") == threshold
    check_is_best_on_eval(estimator, threshold)
    called = scores_of(estimator, TEST) >= threshold
    assert (called != (scores_of(estimator, TEST) > 0.5)).any()
    assert last(history, "test", "sensitivity") == called[TEST["y"] == 1].mean()
    assert last(history, "test", "accuracy") == (called == TEST["y"]).mean()
    without_data, _ = study(framework, more, data=())
    users = [estimator, without_data, *([fe.load(estimator.export(tmp_path / "m.fe"))] if final == "best" else [])]
    for user in users:
        np.testing.assert_array_equal(user.predict({"x": TEST["x"]})["p_decision"], called)


def test_weights_that_were_never_evaluated_get_a_threshold_of_their_own(framework):
    estimator, chooser = study(framework)
    stale = last(estimator.fit(verbose=0), "eval", "threshold")
    estimator.network.transform(table(5), "train")
    history = estimator.test(verbose=0)
    assert chooser.threshold == last(history, "test", "threshold") != stale == last(history, "eval", "threshold")
    check_is_best_on_eval(estimator, chooser.threshold)


def test_the_threshold_follows_the_eval_ops_and_dice_follows_it(framework):
    scores = np.float32([0.1, 0.2, 0.4, 0.9]).reshape(1, 2, 2)
    masks = {"x": scores, "y": (scores > 0.3).astype("i8")}
    chooser, scale = ChooseThreshold("y", "p", 1, class_axis=-1), LambdaOp(lambda x: x[..., None], "x", "p")
    pipeline = fe.Pipeline(None, masks, dict(masks), batch_size=1, num_process=0)
    traces = [chooser, Dice("y", "p", channel_axis=-1)]
    estimator = fe.Estimator(pipeline, fe.Network(scale, framework=framework), 1, traces=traces)
    assert (last(estimator.test(verbose=0), "test", "Dice"), chooser.threshold) == pytest.approx((1, 0.3))
    estimator.network.ops[0] = LambdaOp(lambda x: x[..., None] / 2, "x", "p")
    assert (last(estimator.test(verbose=0), "test", "Dice"), chooser.threshold) == pytest.approx((1, 0.15))
    with pytest.raises(AttributeError, match="Threshold op"):
        chooser.threshold = 0.5
    estimator.network.ops.insert(0, LambdaOp(lambda x: x / 2, "x", "x", mode="test"))
    with pytest.raises(GraphError, match="in test mode"):
        estimator.test(verbose=0)


def test_a_table_of_predictions_names_the_decided_classes():
    scores = np.array([[0.7, 0.3], [0.9, 0.1]])
    for decided, names in (([1, 0], ["ill", "well"]), ([[1, 1], [0, 0]], ["well|ill", ""])):
        frame = Predictions({"p": scores, "p_decision": np.array(decided)}, ["well", "ill"]).to_pandas()
        assert frame["p"].tolist() == names


def test_what_would_give_a_wrong_threshold_is_refused():
    with pytest.raises(DataError, match="no eval data"):
        study("torch", data=(TRAIN, None, TEST))[0].fit(verbose=0)
    with pytest.raises(DataError, match="no eval data"):
        study("torch", data=(TRAIN, None, TEST))[0].test(verbose=0)
    shared = fe.dataset.NumpyDataset(EVAL)
    with pytest.raises(DataError, match="also the test data"):
        study("torch", data=(TRAIN, shared, shared))[0].fit(verbose=0)
    with pytest.raises(GraphError, match="Calibrate.* in test mode"):
        study("torch", pops=Calibrate("p", "p", np.abs))[0].fit(verbose=0)
    with pytest.raises(GraphError, match="only in a test"):
        study("torch", lambda model: [Accuracy("y", "p_decision", output_name="other")])[0].fit(verbose=0)
    with pytest.raises(DataError, match="has 0 and 3"):
        logs(feed(ChooseThreshold("y", "p", 0.9), np.zeros(3), np.ones(3) / 2))
    with pytest.raises(DataError, match="Say which is positive"):
        feed(ChooseThreshold("y", "p", 0.9), np.arange(3), np.eye(3))
    for target in ({}, {"sensitivity": 0.9, "specificity": 0.9}, {"sensitivity": 90}):
        with pytest.raises(ValueError, match="sensitivity"):
            ChooseThreshold("y", "p", **target)
