"""fe's own traces are told of the steps of a call all at once, and must find what they would step by step."""

import re

import numpy as np
import pytest
import tiny
from sklearn.metrics import accuracy_score, confusion_matrix

import fe
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA, LRScheduler, TerminateOnNaN
from fe.trace.io import RestoreWizard
from fe.trace.metric import Accuracy, ConfusionMatrix, F1Score, Sensitivity


def samples(count=45):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, count)
    labels[[3, 10, 11, 20]] = -100  # The sixth batch counts nothing.
    return {"x": rng.normal(size=(count, 3)).astype("f4"), "y": labels, "other": rng.integers(0, 3, count)}


def estimator(framework, n, extra=(), data=None, compile=False, epochs=2, **update):
    model, data, every = tiny.mlp(framework, name="net"), data or samples(), ("train", "eval")
    ops = [
        ModelOp(model, "x", "y_pred"),
        CrossEntropy(("y_pred", "y"), "ce", from_logits=True),
        CrossEntropy(("y_pred", "y"), "each", from_logits=True, average_loss=False),
        LambdaOp(tiny.mean, "x", "level"),
        UpdateOp(model, "ce", **update),
    ]
    traces = [
        Accuracy("y", "y_pred", every),
        F1Score("y", "y_pred", every),
        Sensitivity("y", "y_pred", every, positive=2),
        ConfusionMatrix("other", "y_pred", 3, every),
        LRScheduler(model, lambda step: 0.2 / step),
        EMA(model, 0.6),
        TerminateOnNaN("level"),
    ]
    return fe.Estimator(
        fe.Pipeline(data, data, batch_size=2, num_process=0, shuffle=False),
        fe.Network(ops, compile=compile),
        epochs,
        traces=[*traces, *extra],
        log_steps=10,
        monitor_names=["each", "level", "y_pred"],
        steps_per_execution=n,
    )


def outcome(run, capsys):
    history = run.fit(verbose=1).history
    lines = re.sub(r"(sec\)?): [\d.]+", "", capsys.readouterr().out)
    weights = tiny.weights(run.network.runtime.models()[0])
    return {mode: dict(keys) for mode, keys in history.items()}, weights, lines


@pytest.fixture
def measured(monkeypatch):
    """The number of samples in each batch that an Accuracy measures."""
    sizes, measure = [], Accuracy.measure
    monkeypatch.setattr(Accuracy, "measure", lambda self, data: sizes.append(len(data["y"])) or measure(self, data))
    return sizes


def test_the_history_the_log_and_the_weights_are_those_of_single_steps(measured, capsys):
    means = []
    look = [tiny.Hook("ce", on_epoch_end=lambda system, data: means.append(data["ce"]))]
    at_once = outcome(estimator("torch", 7, look), capsys)
    assert [size for size in measured if size > 2][:2] == [12, 12]
    np.testing.assert_equal(at_once, outcome(estimator("torch", 1, look), capsys))
    assert means[:4] == means[4:]
    assert "Eval Progress: 15/23" in at_once[2]


@pytest.mark.parametrize("compile", [False, True])
def test_a_graph_gives_the_same_to_traces_that_are_told_at_once_and_in_turn(compile, measured, capsys):
    at_once = outcome(estimator("tf", 7, compile=compile), capsys)
    assert max(measured) == 12
    measured.clear()
    rows = []
    look = tiny.Hook(["y_pred", "y", "other"], mode="eval", on_batch_end=lambda system, data: rows.append(dict(data)))
    in_turn = outcome(estimator("tf", 7, [look, tiny.Hook(on_batch_end=lambda *_: None)], compile=compile), capsys)
    assert max(measured) == 2
    if compile:  # Its calls end at other steps, since the first of each mode is taken alone.
        np.testing.assert_equal(at_once, in_turn)
    y_pred, y, other = (np.concatenate([row[key] for row in rows[-23:]]) for key in ("y_pred", "y", "other"))
    scores = {key: steps[46] for key, steps in at_once[0]["eval"].items()}
    assert scores["accuracy"] == accuracy_score(y[y >= 0], y_pred.argmax(1)[y >= 0])
    assert (scores["confusion_matrix"] == confusion_matrix(other, y_pred.argmax(1))).all()
    losses = np.log(np.exp(y_pred).sum(1)) - y_pred[np.arange(45), y.clip(0)]
    assert scores["ce"] == pytest.approx(losses[y >= 0].mean(), rel=1e-5)
    np.testing.assert_allclose(at_once[1], in_turn[1], atol=1e-6)


def test_a_skipped_batch_stays_out_of_the_mean():
    data, means = samples(), []
    data["x"][8] = np.nan
    for n in (1, 7):
        look = tiny.Hook("ce", mode="train", on_epoch_end=lambda system, data: means.append(data["ce"]))
        model = tiny.mlp("torch")
        ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True)]
        network = fe.Network([*ops, UpdateOp(model, "ce", on_nonfinite="skip")])
        pipeline = fe.Pipeline(data, batch_size=2, shuffle=False)
        fe.Estimator(pipeline, network, 1, traces=look, monitor_names="ce", steps_per_execution=n).fit(verbose=0)
    assert np.isfinite(means[0])
    assert means[0] == means[1]


def test_a_wrong_label_for_a_metric_is_found_at_its_own_step(framework):
    data = samples()
    data["other"][8] = 7
    with pytest.raises(fe.DataError, match=r"shape \(2, 3\): the truth holds the class 7") as caught:
        estimator(framework, 7, data=data).fit(verbose=0)
    assert "step 5" in caught.value.__notes__[0]


def test_a_wrong_label_for_a_loss_is_found_at_its_own_step_in_a_compiled_loop():
    data = samples()
    data["y"][8] = 7
    with pytest.raises(fe.DataError, match="at step 5"):
        estimator("tf", 7, data=data, compile=True).fit(verbose=0)


def test_a_subclass_of_a_metric_measures_each_batch():
    sizes = []

    class Own(Accuracy):
        def measure(self, data):
            sizes.append(len(data["y"]))
            return super().measure(data)

    estimator("torch", 7, [Own("y", "y_pred", output_name="own")], epochs=1).fit(verbose=0)
    assert sizes == [2] * 22 + [1]


def test_a_run_that_is_resumed_within_an_epoch_ends_the_same(tmp_path, monkeypatch):
    def run(folder):
        job = estimator("torch", 7, [RestoreWizard(tmp_path / folder, every_steps=16)], epochs=1)
        return dict(job.fit(verbose=0).history["train"]), tiny.weights(job.network.runtime.models()[0])

    def interrupted(self, data):
        if self.system.global_step > 17:
            raise KeyboardInterrupt
        return measure(self, data)

    measure = Accuracy.measure
    with monkeypatch.context() as patch:
        patch.setattr(Accuracy, "measure", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run("cut")
    np.testing.assert_equal(run("cut"), run("whole"))
