"""A resume is of the same run, or is refused; and state goes back to the part that it came from."""

import json
import os

import numpy as np
import pytest
import tiny
from resumable import StopAt, seed_or_scramble

import fe
from fe.backend import get_lr, load_model, save_model
from fe.dataset import NumpyDataset
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import Freeze, LRScheduler, ReduceLROnPlateau
from fe.trace.io import BestModelSaver, RestoreWizard, Traceability
from fe.trace.metric import ConfusionMatrix


class Scale(TensorOp):
    def __init__(self, factor, weights=(1, 2)):
        super().__init__("x", "x")
        self.by, self.weights, self.calls = factor, weights, 0

    def forward(self, data, state):
        self.calls += state["mode"] == "train"
        return data * self.by


def table(size=20):
    rng = np.random.default_rng(0)
    return {key: rng.normal(size=(size, 3)).astype("f4") for key in "xy"}


def make(
    *traces, epochs=1, seed=3, lr=0.1, momentum=0.5, before=(), data=None, pipeline=(), framework="torch", **model
):
    seed_or_scramble(seed)
    model = tiny.mlp(framework, **{"optimizer": tiny.sgd(framework, lr, momentum), **model})
    options = {"batch_size": 4, "validation_split": 0.2, "num_process": 0, **dict(pipeline)}
    loader = fe.Pipeline(data or table(), test_data=table(8), **options)
    traces = [trace(model) if callable(trace) else trace for trace in traces]
    return fe.Estimator(loader, fe.Network([*before, *tiny.regression(model)]), epochs, traces=traces), model


def fit(*traces, **options):
    estimator, model = make(*traces, **options)
    estimator.fit(verbose=0)
    return model


def scaled(factor):
    return LambdaOp(lambda x: x * factor, "x", "x")


def with_classes(names):
    data = NumpyDataset({**table(), "label": [names[at % 2] for at in range(20)]})
    data.number_classes("label")
    return data


CHANGES = {
    "seed": ({}, {"seed": 4}, r"seed +3 +4"),
    "a first seed": ({"seed": None}, {"seed": 4}, r"seed +None +4"),
    "rate": ({}, {"lr": 0.025}, r"optimizer: lr +0\.1 +0\.025"),
    "momentum": ({}, {"momentum": 0.75}, r"optimizer: momentum +0\.5 +0\.75"),
    "optimizer": ({}, {"optimizer": "adam"}, r"optimizer +SGD +Adam"),
    "dropout": ({"dropout": 0.25}, {"dropout": 0.5}, r"Dropout \(layer 3\)\.p +0\.25 +0\.5"),
    "argument": ({"before": [Scale(1.0)]}, {"before": [Scale(0.5)]}, r"Scale \(network op 1\): factor +1\.0 +0\.5"),
    "long list": ({"before": [Scale(1, [0] * 500)]}, {"before": [Scale(1, [0] * 499 + [1])]}, "weights"),
    "closure": ({"before": [scaled(2)]}, {"before": [scaled(3)]}, r"x \* factor with factor=2 .* with factor=3"),
    "added op": ({}, {"before": [scaled(2)]}, r"network op 1 +absent +LambdaOp"),
    "pipeline op": ({}, {"pipeline": {"ops": Minmax("x", "x")}}, r"pipeline op 1 +absent +Minmax"),
    "order of rows": ({}, {"data": {key: rows[::-1].copy() for key, rows in table().items()}}, "'x' of train data"),
    "split": ({}, {"pipeline": {"validation_split": 0.25}}, "validation_split of eval data +4 rows .* 5 rows"),
    "shuffle": ({}, {"pipeline": {"shuffle": False}}, r"shuffle +True +False"),
    "classes": ({"data": with_classes("ab")}, {"data": with_classes("ac")}, r"class names of train data .*'b'.*'c'"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_run_is_refused_with_saved_beside_current_unless_it_is_accepted(name, tmp_path):
    first, second, row = CHANGES[name]
    fit(RestoreWizard(tmp_path), StopAt(2), **first)
    with pytest.raises(fe.CheckpointError, match=rf"(?s)saved +current.*{row}.*accept_changes=True"):
        fit(RestoreWizard(tmp_path), epochs=2, **second)
    estimator, _ = make(RestoreWizard(tmp_path, accept_changes=True), epochs=2, **second)
    estimator.fit(verbose=0)
    (resume,) = estimator.system.engine.resumes
    assert resume["step"] == 2 and resume["changes"]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": None},
        {"name": "renamed"},
        {"pipeline": {"num_process": None, "worker_timeout": 5}},
        {"pipeline": {"ops": ExpandDims("y", "z", mode="test")}},
    ],
    ids=lambda change: str(change).partition(" object at")[0],
)
def test_what_changes_no_number_is_no_change(change, tmp_path):
    fit(RestoreWizard(tmp_path), StopAt(2))
    assert np.array_equal(tiny.weights(fit(RestoreWizard(tmp_path), epochs=2, **change)), tiny.weights(fit(epochs=2)))


def test_an_accepted_rate_is_used_and_the_momentum_so_far_is_kept(framework, tmp_path):
    fit(RestoreWizard(tmp_path), framework=framework)
    resumed = fit(RestoreWizard(tmp_path, accept_changes=True), epochs=2, lr=0.025, framework=framework)
    schedule = lambda model: LRScheduler(model, lambda epoch: 0.1 if epoch == 1 else 0.025)  # noqa: E731
    expected = fit(schedule, epochs=2, framework=framework)
    np.testing.assert_allclose(tiny.weights(resumed), tiny.weights(expected), atol=1e-6)
    fit(RestoreWizard(tmp_path), epochs=3, lr=0.025, framework=framework)  # It is now this run's rate.


def test_an_accepted_argument_wins_while_the_count_goes_on(tmp_path):
    fit(RestoreWizard(tmp_path), before=[Scale(1.0, [1, 2])])
    op = Scale(0.5, mine := [5, 6])
    fit(RestoreWizard(tmp_path, accept_changes=True), epochs=2, before=[op])
    assert (op.by, op.weights, mine, op.calls) == (0.5, [5, 6], [5, 6], 8)


def test_weights_of_another_shape_cannot_be_accepted(tmp_path):
    fit(RestoreWizard(tmp_path))
    with pytest.raises(fe.CheckpointError, match=r"weight 0/weight +float32 \(4, 3\) +float32 \(5, 3\)") as caught:
        fit(RestoreWizard(tmp_path, accept_changes=True), sizes=(3, 5, 3))
    assert "accept_changes" not in str(caught.value)


def test_the_report_has_each_accepted_change_and_the_adopted_seed(tmp_path):
    fit(RestoreWizard(tmp_path))
    fit(RestoreWizard(tmp_path, accept_changes=True), Traceability(tmp_path), epochs=2, lr=0.025, seed=None)
    record = json.loads((tmp_path / "record.json").read_text())
    assert record["resumes"][0]["changes"] == [{"what": "model 1: optimizer: lr", "saved": "0.1", "current": "0.025"}]
    assert record["seed"] == 3


@pytest.mark.parametrize("stop", [StopAt(7), StopAt(7, lambda: 1 / 0)], ids=["paused", "crashed"])
def test_the_same_objects_can_be_fitted_again_though_the_run_has_changed_them(stop, tmp_path):
    def traces():
        anneal = tiny.Hook(mode="train", on_epoch_begin=lambda system, data: setattr(op, "by", 1 / system.epoch_idx))
        return [anneal, lambda model: LRScheduler(model, lambda step: 0.1 / step)]

    estimator, model = make(*traces(), RestoreWizard(tmp_path), stop, epochs=3, before=[op := Scale(1.0)])
    with pytest.raises(ZeroDivisionError) if stop.action else np.errstate():
        estimator.fit(verbose=0)
    estimator.fit(verbose=0)
    unbroken = fit(*traces(), epochs=3, before=[op := Scale(1.0)])
    assert np.array_equal(tiny.weights(model), tiny.weights(unbroken))


@pytest.mark.parametrize("names", ["ab", [None, None]], ids=["named", "unnamed"])
def test_reordered_model_ops_swap_no_weights(names, tmp_path):
    def run(order, epochs, *traces):
        fe.enable_deterministic(0)
        a, b = (tiny.mlp("torch", seed=seed, name=name) for seed, name in enumerate(names))
        calls = [ModelOp(a, "x", "p"), ModelOp(b, "x", "q")][::order]
        losses = [LambdaOp(lambda p, y: ((p - y) ** 2).mean(), ("p", "y"), "la"), LambdaOp(tiny.mean, "q", "lb")]
        tiny.estimator([*calls, *losses, UpdateOp(a, "la"), UpdateOp(b, "lb")], epochs=epochs, traces=traces).fit(
            verbose=0
        )
        return np.concatenate([tiny.weights(a), tiny.weights(b)])

    run(1, 1, RestoreWizard(tmp_path))
    assert np.array_equal(run(-1, 2, RestoreWizard(tmp_path, accept_changes=True)), run(1, 2))


class Count(Trace):
    def __init__(self, label, by=1):
        super().__init__(mode="train")
        self.by, self.total = by, 0

    def on_batch_end(self, data):
        self.total += self.by


@pytest.mark.parametrize(
    ("first", "second", "totals"),
    [
        ([("a", 1), ("b", 10)], [("b", 10), ("a", 1)], [80, 8]),
        ([("a", 1), ("b", 10)], [("b", 10)], [80]),
        ([("a", 1)], [("b", 10), ("a", 1)], [40, 8]),
        ([("a", 1), ("b", 10)], [("c", 100), ("b", 10)], [400, 80]),
        ([("a", 1)], [("a", 10)], [44]),
    ],
    ids=["reordered", "removed", "added", "replaced", "changed"],
)
def test_a_trace_gets_its_own_state_and_no_others(first, second, totals, tmp_path):
    fit(RestoreWizard(tmp_path), *(Count(*arguments) for arguments in first))
    traces = [Count(*arguments) for arguments in second]
    fit(*traces, RestoreWizard(tmp_path), epochs=2)
    assert [trace.total for trace in traces] == totals


def test_a_plateau_keeps_its_patience_when_the_model_gets_another_automatic_name(tmp_path):
    def plateau(model):
        return ReduceLROnPlateau(model, "mse", patience=2, factor=0.5, best_mode="max")

    fit(plateau, RestoreWizard(tmp_path), epochs=2, lr=0.01)
    assert get_lr(fit(plateau, RestoreWizard(tmp_path), epochs=3, lr=0.01)) == pytest.approx(0.005)


def test_a_removed_freeze_freezes_nothing(framework, tmp_path):
    first = fit(RestoreWizard(tmp_path), lambda model: Freeze(model, 0), StopAt(1), framework=framework)
    second = fit(RestoreWizard(tmp_path), framework=framework)
    assert np.array_equal(tiny.weights(first)[:16], tiny.weights(tiny.native_mlp(framework))[:16])
    assert (tiny.weights(first)[:16] != tiny.weights(second)[:16]).all()


def test_a_models_plain_attributes_are_resumed(framework, tmp_path):
    if framework == "torch":
        from torch.nn import Module as Base
    else:
        from keras import Model as Base

    class Ramp(Base):
        def __init__(self):
            super().__init__()
            self.body, self._steps, self.level = tiny.native_mlp(framework), 0, np.zeros(1, "f4")

        def forward(self, x, training=None):
            if training or getattr(self, "training", False):
                self._steps += 1
                self.level += 0.05
            return self.body(x) * min(1, self._steps / 10) + float(self.level[0])

        call = forward

    def run(epochs, *traces):
        model = fe.build(Ramp, tiny.sgd(framework))
        tiny.estimator(tiny.regression(model), tiny.batches(3), epochs, traces=traces).fit(verbose=0, eager=True)
        return tiny.weights(model)

    run(1, RestoreWizard(tmp_path))
    assert np.array_equal(run(3, RestoreWizard(tmp_path)), run(3))


# Without a fit


def score(estimator):
    return list(estimator.test(verbose=0).history["test"]["mse"].values())[-1]


def test_a_new_estimator_uses_the_weights_that_fit_left(framework, tmp_path):
    def traces():
        saver = lambda model: BestModelSaver(model, tmp_path, "mse", "max", load_best_final=True)  # noqa: E731
        return [RestoreWizard(tmp_path), saver]

    options = {"epochs": 3, "framework": framework, "name": "net"}
    first, _ = make(*traces(), **options)
    history = first.fit(verbose=0).history["eval"]["mse"]
    assert max(history, key=history.get) != 12, "the weights of the last checkpoint would do"
    assert score(make(*traces(), **options)[0]) == score(first)
    assert make(*traces(), seed=None, **options)[0].evaluate(verbose=0).history["eval"]["mse"][12] == max(
        history.values()
    )
    expected = first.predict(table(4)["x"])["y_pred"]
    assert np.array_equal(make(*traces(), **options)[0].predict(table(4)["x"])["y_pred"], expected)
    bundle = fe.load(make(*traces(), **options)[0].export(tmp_path / "net.fe"))
    np.testing.assert_allclose(bundle.predict(table(4)["x"])["y_pred"], expected, atol=1e-6)


def test_weights_from_a_file_are_kept_unless_the_run_began_with_them(tmp_path):
    def loaded(path, folder=tmp_path / "run"):
        estimator, model = make(RestoreWizard(folder))
        load_model(model, path)
        return estimator

    start, other = (save_model(tiny.mlp("torch", seed=seed), tmp_path, f"w{seed}") for seed in (1, 2))
    (first := loaded(start)).fit(verbose=0)
    assert score(loaded(start)) == score(first)
    assert score(loaded(other)) == score(loaded(other, tmp_path / "empty")) != score(first)


def test_untrained_weights_are_never_used_quietly(tmp_path):
    estimator, model = make(RestoreWizard(tmp_path))
    for action in (
        estimator.test,
        lambda: estimator.predict(table(4)["x"]),
        lambda: estimator.export(tmp_path / "a.fe"),
    ):
        with pytest.raises(fe.CheckpointError, match="has not been trained.*Call fit first"):
            action()
    with pytest.warns(UserWarning, match="has not been trained"):
        estimator.evaluate(verbose=0)
    fit(RestoreWizard(tmp_path))
    with pytest.raises(fe.CheckpointError, match="pipeline op 1 +absent +Minmax"):
        score(make(RestoreWizard(tmp_path), pipeline={"ops": Minmax("x", "x")})[0])
    model[0].weight.data.normal_()
    with pytest.raises(fe.CheckpointError, match="not clear which test should use"):
        estimator.test()


# The history


def test_the_history_is_written_once_and_no_damaged_file_spoils_both_checkpoints(tmp_path):
    def run(folder, epochs):
        fe.enable_deterministic(0)
        model = tiny.mlp("torch", (3, 100))
        rows = {"x": table(8)["x"], "y": np.arange(8)}
        loss = fe.op.tensorop.loss.CrossEntropy(("p", "y"), "ce", from_logits=True)
        network = fe.Network([ModelOp(model, "x", "p"), loss, UpdateOp(model, "ce")])
        traces = [ConfusionMatrix("y", "p", 100), RestoreWizard(tmp_path / folder)]
        history = fe.Estimator(fe.Pipeline(rows, rows, batch_size=8), network, epochs, traces=traces).fit(verbose=0)
        return {step: matrix.tolist() for step, matrix in history.history["eval"]["confusion_matrix"].items()}

    run("run", 8)
    newest = max((tmp_path / "run").glob("fe-checkpoint-0*"))
    assert sum(map(os.path.getsize, newest.iterdir())) < 2 * 100 * 100 * 8
    max((tmp_path / "run").glob("fe-history-000002-*")).write_bytes(b"junk")
    with pytest.warns(UserWarning, match="fe-checkpoint-000008 is damaged: fe-history"):
        assert run("run", 12) == run("whole", 12)
    assert not list((tmp_path / "run").glob("fe-history-00000[12]-*"))
