import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from steering import STEPS, Checkpoints, Scripted, fit, make
from tiny import batches, dataset, estimator, mlp, regression

import fe
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import UpdateOp
from fe.trace.adapt import EarlyStopping, TerminateOnNaN
from fe.trace.adapt._monitor import higher_is_better_by_name
from fe.trace.metric import Recall
from fe.util import Data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def epochs_run(trace, results, key="accuracy"):
    trace.system = system = SimpleNamespace(stop_training=False)
    trace.on_begin(Data())
    for system.epoch_idx, result in enumerate(results, 1):
        trace.on_epoch_end(Data({key: result}))
        if system.stop_training:
            return system.epoch_idx
    return None


@pytest.mark.parametrize(
    ("options", "results", "last"),
    [
        ({}, [1, 2, 2, 3], 3),
        ({"patience": 1}, [1, 2, 2, 3], 3),
        ({"patience": 2}, [1, 0, 2, 1, 1, 9], 5),
        ({"min_delta": -0.5, "patience": 2}, [1, 1.5, 1.25, 9], 3),
        ({"baseline": 5, "patience": 2}, [1, 2, 9], 2),
        ({"compare": "min"}, [3, 2, 1, 2], 4),
        ({"patience": 2}, [math.nan, 1, math.nan, 2, 3], None),
    ],
)
def test_when_it_stops(options, results, last):
    trace = EarlyStopping("accuracy", **options)
    assert epochs_run(trace, results) == last
    assert epochs_run(trace, results) == last


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 4))
def test_it_stops_patience_epochs_after_a_best(results, patience):
    stops = [n for n in range(1, len(results) + 1) if n - 1 - np.argmax(results[:n]) >= patience]
    assert epochs_run(EarlyStopping("accuracy", patience=patience), results) == min(stops, default=None)


def test_directions_from_names():
    assert all(map(higher_is_better_by_name, ["val_acc", "Dice", "f1_score|a", "mAP", "AP50", "mIoU", "top5Accuracy"]))
    assert {higher_is_better_by_name(key) for key in ["dice_loss", "DiceLoss", "ce", "mape", "loss2"]} == {False}
    assert {higher_is_better_by_name(key) for key in ["mapping", "score", "accel", "x|accuracy"]} == {None}


def test_the_writer_knows_better_than_the_name():
    class Upside(Scripted):
        def __fe_spec__(self):
            return replace(super().__fe_spec__(), higher_is_better={"error": True}.get)

    history = fit(mlp("torch"), [EarlyStopping("error"), Upside([1, 2, 1, 0], "error")], epochs=4)
    assert len(history["eval"]["error"]) == 3


def test_an_unknown_direction_is_refused_before_the_first_step():
    run = make(mlp("torch"), [EarlyStopping("score"), Scripted([2, 1], "score")], epochs=2)
    with pytest.raises(fe.GraphError, match="compare='min' or 'max'"):
        run.fit(verbose=0)
    assert not run.system.global_step


def test_a_metric_with_nothing_to_count_does_not_end_a_run():
    never = LambdaOp(lambda y: y[:, 0] > 99, "y", "label")
    traces = [Recall("label", "label"), TerminateOnNaN("*")]
    history = estimator([*regression(mlp("torch")), never], batches(2), 2, True, traces=traces).fit(verbose=0).history
    assert np.isnan(list(history["eval"]["recall"].values())).tolist() == [True, True]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_loss_means_the_only_loss(framework, mode):
    run = make(mlp(framework), [trace := EarlyStopping(min_delta=100, mode=mode)], epochs=5)
    run.fit(verbose=0)
    assert (trace.inputs, run.system.epoch_idx) == (["mse"], 2)


def test_a_loss_goes_down_whatever_its_name_and_on_one_data_set():
    model = mlp("torch")
    ops = [regression(model)[0], MeanSquaredError(("y_pred", "y"), "dice"), UpdateOp(model, "dice")]
    rows = batches(2)
    pipeline = fe.Pipeline(dataset(rows), {"a": dataset(rows), "b": dataset(batches(2, seed=5))}, batch_size=4)
    run = fe.Estimator(pipeline, fe.Network(ops), 3, traces=(trace := EarlyStopping("loss|a")))
    assert min(run.fit(verbose=0).history["eval"]["dice|a"].values()) == trace.best
    assert run.system.epoch_idx == 3


def test_a_key_of_the_network_is_averaged():
    model = mlp("torch")
    ops = [*regression(model), LambdaOp(lambda y: y.mean(dim=1), "y", "error")]
    estimator(ops, batches(2), with_eval=True, traces=(trace := EarlyStopping("error"))).fit(verbose=0)
    assert trace.best == pytest.approx(np.mean([batch["y"] for batch in batches(2)]), abs=1e-6)


def test_several_losses_need_a_choice():
    model = mlp("torch")
    ops = [*regression(model), MeanSquaredError(("y_pred", "x"), "other"), UpdateOp(model, "other")]
    with pytest.raises(fe.GraphError, match="several: mse, other. Name a key with monitor="):
        estimator(ops, with_eval=True, traces=EarlyStopping()).fit()


def test_mistakes_are_explained():
    with pytest.raises(fe.DataError, match="one number for each epoch"):
        epochs_run(EarlyStopping("accuracy"), [np.ones(3)])
    with pytest.raises(ValueError, match="one mode"):
        EarlyStopping(mode=None)
    with pytest.raises(fe.GraphError, match="Did you mean 'accuracy'"):
        fit(mlp("torch"), [Scripted([1]), EarlyStopping("acuracy", compare="max")])
    with pytest.raises(fe.GraphError, match="no eval_data"):
        fit(mlp("torch"), [EarlyStopping()], with_eval=False)


def test_a_resumed_run_stops_where_an_unbroken_one_does():
    def run(resume=None):
        model = mlp("torch")
        kept = Checkpoints(resume)
        made = make(model, [EarlyStopping("accuracy", patience=3), Scripted([5, 4, 4, 4, 9, 9]), kept], 6)
        made.fit(verbose=0)
        return made.system.global_step, kept

    steps, kept = run()
    assert steps == run(kept.after("train", 3, 1))[0] == run(kept.kept[-1])[0] == 4 * STEPS


def test_a_nan_loss_ends_the_run(framework, capsys):
    rows = batches(4)
    rows[2]["y"][0] = np.nan
    run = estimator(regression(mlp(framework), on_nonfinite="skip"), rows, 2, traces=TerminateOnNaN())
    run.fit()
    assert run.system.global_step == 3
    assert "FastEstimator-TerminateOnNaN: NaN or infinity in 'mse' in train mode, at step 3" in capsys.readouterr().out


@pytest.mark.parametrize(("names", "epochs"), [(None, 3), ("accuracy", 2), ("*", 2), ("y_pred", 3)])
def test_which_keys_are_watched(names, epochs):
    run = make(mlp("torch"), [TerminateOnNaN(names), Scripted([1, [0.5, math.inf], 1])])
    run.fit(verbose=0)
    assert run.system.epoch_idx == epochs
