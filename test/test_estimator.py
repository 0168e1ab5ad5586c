import io
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from tiny import ENGINES, Hook, batches, dataset, estimator, mlp, on_device, regression, sgd, weights

import fe
from fe.dataset import NumpyDataset
from fe.op import numpyop
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler, RepeatScheduler
from fe.trace.adapt import LRScheduler
from fe.trace.io import BestModelSaver
from fe.trace.metric import Accuracy
from fe.util import to_number

HOOKS = ["on_begin", "on_epoch_begin", "on_batch_begin", "on_batch_end", "on_epoch_end", "on_end"]


def recorder(events, **options):
    def note(name):
        return lambda s, _: events.append((name, s.mode, s.epoch_idx, s.ds_id, s.batch_idx, s.global_step))

    return Hook(**options, **{name: note(name) for name in HOOKS})


def losses_only(values, batch_size, **options):
    """An Estimator whose loss for each sample is given."""
    data = {name: NumpyDataset({"p": np.sqrt(v, dtype="f8"), "y": np.zeros(len(v))}) for name, v in values.items()}
    pipeline = fe.Pipeline(eval_data=data.get("", data), batch_size=batch_size, num_process=0)
    network = fe.Network(MeanSquaredError(inputs=("p", "y"), outputs="mse"), framework="torch")
    return fe.Estimator(pipeline, network, 1, **options)


def test_hooks_come_in_order_with_counters_from_one():
    events = []
    estimator(regression(mlp("torch")), batches(2), 2, True, traces=recorder(events)).fit(verbose=0)
    batch_hooks = ["on_batch_begin", "on_batch_end"]
    assert [event[0] for event in events] == [
        "on_begin",
        *["on_epoch_begin", *batch_hooks * 2, "on_epoch_end"] * 4,
        "on_end",
    ]
    assert [event[1:] for event in events if event[0] == "on_batch_begin"] == [
        ("train", 1, "", 1, 1), ("train", 1, "", 2, 2), ("eval", 1, "", 1, 2), ("eval", 1, "", 2, 2),
        ("train", 2, "", 1, 3), ("train", 2, "", 2, 4), ("eval", 2, "", 1, 4), ("eval", 2, "", 2, 4),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"train_steps_per_epoch": 2}, 2),
        ({"train_steps_per_epoch": 7}, 7),
        ({"max_train_steps_per_epoch": 2}, 2),
        ({"max_train_steps_per_epoch": 7}, 3),
        ({"train_steps_per_epoch": 7, "max_train_steps_per_epoch": 5}, 5),
    ],
)
def test_epoch_lengths(options, steps):
    events = []
    options |= {name.replace("train", "eval"): value for name, value in options.items()}
    estimator(regression(mlp("torch")), batches(3), 1, True, traces=recorder(events), **options).fit(verbose=0)
    assert [event[1] for event in events if event[0] == "on_batch_end"] == ["train"] * steps + ["eval"] * steps


def test_epoch_means_weigh_each_sample_once():
    history = losses_only({"": [10, 10, 9]}, 2).evaluate(verbose=0).history
    assert history["eval"]["mse"][0] == pytest.approx(29 / 3)


def test_each_data_set_gets_its_own_mean():
    history = losses_only({"a": [1, 2, 3], "b": [10]}, 2, monitor_names="p").evaluate(verbose=0).history["eval"]
    assert {key: history[key][0] for key in ("mse|a", "mse|b", "mse")} == pytest.approx(
        {"mse|a": 2, "mse|b": 10, "mse": 4}
    )
    assert history["p"][0] == pytest.approx(np.sqrt([1, 2, 3, 10]).mean())


def test_the_history_is_plain_and_traces_get_native_tensors(framework):
    seen = []
    log = Hook(
        inputs=("y", "y_pred"), on_batch_end=lambda s, d: (seen.append(d), d.write_with_log("row", d["y_pred"][0]))
    )
    summary = estimator(regression(mlp(framework)), epochs=2, with_eval=True, traces=log, log_steps=15).fit(
        "run", verbose=0
    )
    assert summary.name == "run"
    assert list(summary.history["train"]["mse"]) == [1, 15, 30]
    assert summary.history["eval"]["epoch"] == {20: 1, 40: 2}
    values = [value for keys in summary.history.values() for steps in keys.values() for value in steps.values()]
    assert {type(value).__module__ for value in values} == {"builtins", "numpy"}
    first = seen[0]
    assert summary.history["train"]["mse"][1] == pytest.approx(
        np.mean((first["y_pred"].numpy() - first["y"].numpy()) ** 2)
    )


def test_stop_training_ends_after_the_step_and_a_test_still_runs():
    events = []
    stop = Hook(on_batch_end=lambda s, _: setattr(s, "stop_training", s.mode == "train" and s.global_step == 23))
    run = estimator(regression(mlp("torch")), epochs=5, with_eval=True, traces=[stop, recorder(events)])
    run.fit(verbose=0)
    assert [(event[0], event[-1]) for event in events[-2:]] == [("on_batch_end", 23), ("on_end", 23)]
    history = run.test(verbose=0).history
    assert history["test"]["epoch"] == {23: 2}
    assert list(history["eval"]["mse"]) == [20]


def test_initial_epoch_goes_on_where_an_unbroken_run_would_be(framework):
    def fit(model, epochs, **options):
        pipeline = fe.Pipeline(dataset(batches(5)), batch_size=4, num_process=0)
        rate = LRScheduler(model, lambda step: 0.1 / step)
        return fe.Estimator(pipeline, fe.Network(regression(model)), epochs, traces=rate).fit(verbose=0, **options)

    fe.enable_deterministic(3)
    unbroken, split = mlp(framework), mlp(framework)
    fit(unbroken, 3)
    fit(split, 2)
    assert fit(split, 3, initial_epoch=2).history["train"]["epoch"] == {15: 3}
    np.testing.assert_array_equal(weights(split), weights(unbroken))
    with pytest.raises(ValueError, match="already done"):
        fit(split, 1, initial_epoch=2)


def test_evaluate_trains_nothing_and_leaves_the_best_model_alone(tmp_path):
    model = mlp("torch")
    run = estimator(regression(model), with_eval=True, traces=BestModelSaver(model, tmp_path))
    before = weights(model)
    rows = batches()

    expected = np.mean([(to_number(model(on_device(row["x"]))) - row["y"]) ** 2 for row in rows])
    assert run.evaluate(verbose=0).history["eval"]["mse"][0] == pytest.approx(expected)
    np.testing.assert_array_equal(weights(model), before)
    assert not list(tmp_path.iterdir())


def test_missing_data_is_named():
    with pytest.raises(fe.DataError, match="no test data.*test_data"):
        estimator(regression(mlp("torch"))).test()
    pipeline = fe.Pipeline(EpochScheduler({2: dataset(batches())}), batch_size=4)
    with pytest.raises(fe.DataError, match="no train or eval data in epoch 1"):
        fe.Estimator(pipeline, fe.Network(regression(mlp("torch"))), 2).fit()


def test_schedulers_vary_data_batch_size_ops_optimizers_and_traces(framework):
    seen, odd = {}, []
    model = mlp(framework, optimizer=EpochScheduler({1: sgd(framework, 0.1), 3: sgd(framework, 0.0)}))

    def note(system, data):
        seen[system.epoch_idx] = (
            system.batch_idx,
            len(data["y"]),
            float(data["a"][0]),
            float(data["b"]),
            weights(model),
        )

    pipeline = fe.Pipeline(
        EpochScheduler({1: dataset(batches(2)), 3: dataset(batches(3))}),
        batch_size=RepeatScheduler([4, 2]),
        ops=RepeatScheduler([numpyop.LambdaOp(lambda n=n: n, outputs="a") for n in (1, 2)]),
        num_process=0,
    )
    constant = EpochScheduler({epoch: LambdaOp(lambda n=epoch: float(n), outputs="b") for epoch in (1, 2)})
    traces = [
        Hook(inputs=("y", "a", "b"), on_batch_end=note),
        RepeatScheduler([Hook(on_epoch_end=lambda s, _: odd.append(s.epoch_idx)), None]),
    ]
    fe.Estimator(pipeline, fe.Network([constant, *regression(model)]), 3, traces=traces).fit(verbose=0)
    assert {epoch: row[:4] for epoch, row in seen.items()} == {1: (2, 4, 1, 1), 2: (4, 2, 2, 2), 3: (3, 4, 1, 2)}
    assert odd == [1, 3]
    assert not np.array_equal(seen[1][-1], seen[2][-1])
    np.testing.assert_array_equal(seen[2][-1], seen[3][-1])


def test_ops_and_traces_follow_their_ds_id(framework):
    events = []
    labels = np.array([0, 1, 2, 2])
    data = {name: NumpyDataset({"p": np.eye(3)[labels], "y": labels}) for name in ("right", "wrong")}
    spoil = LambdaOp(lambda p: -p, "p", "p", ds_id="!right")
    traces = [Accuracy("y", "p"), recorder(events, ds_id="wrong")]
    run = fe.Estimator(
        fe.Pipeline(eval_data=data, batch_size=3), fe.Network(spoil, framework=framework), 1, traces=traces
    )
    history = run.evaluate(verbose=0).history["eval"]
    assert [history[key][0] for key in ("accuracy|right", "accuracy|wrong", "accuracy")] == [1, 0, 0.5]
    assert [event[3:5] for event in events if event[0] == "on_batch_end"] == [("wrong", 1), ("wrong", 2)]


def test_traces_run_in_the_order_of_their_keys():
    order = []

    def link(name, inputs, outputs=None):
        return Hook(inputs, outputs, on_epoch_end=lambda s, d: (order.append(name), d.write_with_log(name, len(d))))

    traces = [link("all", "*"), link("c", "b", "c"), link("b", "a", "b"), link("free", None), link("a", "mse", "a")]
    estimator(regression(mlp("torch")), traces=traces).fit(verbose=0)
    assert order == ["a", "b", "c", "free", "all"]


def test_an_exception_in_a_trace_keeps_its_type_and_gains_its_place():
    trace = Hook(on_batch_end=lambda s, d: 1 / (s.global_step - 3))
    with pytest.raises(
        ZeroDivisionError, match=r"Raised by Hook.* in train mode, epoch 1, step 3\.\n.*test_estimator.py"
    ):
        estimator(regression(mlp("torch")), traces=trace).fit(verbose=0)


@ENGINES
def test_equal_seeds_give_equal_runs_with_or_without_warm_up(framework, eager):
    def run(seed, warmup):
        fe.enable_deterministic(seed)
        model = mlp(framework, optimizer="adam", norm=True, dropout=0.3)
        noise = numpyop.LambdaOp(lambda x: x + np.random.rand(), "x", "x")
        pipeline = fe.Pipeline(dataset(batches(4)), batch_size=4, ops=noise, validation_split=0.25, num_process=0)
        fe.Estimator(pipeline, fe.Network(regression(model, merge_grad=2)), 2).fit(None, warmup, eager, verbose=0)
        return weights(model), np.random.rand()

    first = run(1, True)
    np.testing.assert_equal(run(1, False), first)
    assert not np.allclose(run(2, True)[0], first[0])


class CountsTraces(TensorOp):
    def __init__(self, key=None):
        super().__init__("x", "seen")
        self.key, self.traced = key, []

    def forward(self, data, state):
        if not state["warmup"]:
            self.traced.append((state["mode"], data.shape[0]))
        return state[self.key] if self.key else 0


def test_tensorflow_retraces_neither_per_epoch_nor_per_rate():
    model, counter = mlp("tf"), CountsTraces()
    rows = dataset(batches(3))
    pipeline = fe.Pipeline(rows, {"a": rows, "b": rows}, batch_size=5, num_process=0)
    rate = LRScheduler(model, lambda step: 0.1 / step)
    fe.Estimator(pipeline, fe.Network([counter, *regression(model)]), 4, traces=rate).fit(verbose=0)
    assert sorted(counter.traced) == [("eval", 2), ("eval", 5), ("train", 2), ("train", 5)]


def test_eager_runs_python_at_every_step():
    counter = CountsTraces()
    estimator([counter, *regression(mlp("tf"))], batches(3), epochs=2).fit(eager=True, verbose=0)
    assert len(counter.traced) == 6


def test_an_op_that_reads_the_epoch_sees_each_one(framework):
    seen = []
    note = Hook(inputs="seen", on_batch_end=lambda s, d: seen.append(int(d["seen"])))
    estimator([CountsTraces("epoch"), *regression(mlp(framework))], batches(2), epochs=3, traces=note).fit(verbose=0)
    assert seen == [1, 1, 2, 2, 3, 3]


def fit_and_read(capsys, **options):
    extra = Hook(mode="eval", on_epoch_end=lambda s, d: [d.write_with_log(*item) for item in LOGS.items()])
    model = mlp("torch", name="net")
    summary = estimator(regression(model), batches(3), 2, True, traces=extra, log_steps=3).fit(**options)
    return summary.history, capsys.readouterr().out


LOGS = {"c10": np.float32(0.1), "c2": 7, "matrix": np.eye(2, dtype=int)}


def test_a_pipe_gets_log_lines(capsys):
    history, out = fit_and_read(capsys)
    train, held_out = history["train"]["mse"], history["eval"]["mse"]
    lines = re.sub(r"(sec\)?): [\d.]+", r"\1: T", out).splitlines()
    assert lines[:11] == [
        f"FastEstimator-Start: step: 1; logging_interval: 3; num_device: {fe.util.get_num_gpus()};",
        f"FastEstimator-Train: step: 1; mse: {train[1]!s};",
        f"FastEstimator-Train: step: 3; mse: {train[3]!s}; steps/sec: T;",
        "FastEstimator-Train: step: 3; epoch: 1; epoch_time(sec): T;",
        "Eval Progress: 1/3;",
        "Eval Progress: 2/3; steps/sec: T;",
        "Eval Progress: 3/3; steps/sec: T;",
        "FastEstimator-Eval: step: 3; epoch: 1; c2: 7; c10: 0.1;",
        "matrix:",
        "[[1,0],",
        f" [0,1]]; mse: {held_out[3]};",
    ]
    assert lines[-1] == "FastEstimator-Finish: step: 6; net_lr: 0.1; total_time(sec): T;"


def test_verbose_0_is_silent_and_2_prints_a_line_per_epoch(capsys):
    assert fit_and_read(capsys, verbose=0)[1] == ""
    history, out = fit_and_read(capsys, verbose=2)
    assert len(out.splitlines()) == 2
    last = rf"Epoch 2/2 \| train mse: [\d.]+ \| eval c2: 7, c10: 0.1, mse: {history['eval']['mse'][6]:.4g} \| [\d.]+ s"
    assert re.fullmatch(last, out.splitlines()[1])


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    code = "from tiny import *; estimator(regression(mlp('torch')), epochs=2).fit()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen([sys.executable, "-c", code], stdout=theirs, env=environment)
    os.close(theirs)
    shown = io.BytesIO()
    with open(ours, "rb", buffering=0) as terminal, pytest.raises((OSError, EOFError)):
        while True:
            if not shown.write(terminal.read(4096)):
                raise EOFError
    assert process.wait() == 0
    text = shown.getvalue().decode()
    assert re.search(r"Epoch 1/2 train .*━.* 1/20  mse: [\d.]+  [\d.]+ steps/s  \d+:\d\d left", text)
    assert "Epoch 2/2 | train mse: " in text
    assert "FastEstimator-Train" not in text


def test_two_models_with_their_own_optimizers(framework):
    from tiny import native_mlp

    still, moving = fe.build(
        lambda: [native_mlp(framework), native_mlp(framework, seed=1)],
        [sgd(framework, 0.0), "adam"],
        model_name=["a", "b"],
    )
    before = weights(still), weights(moving)
    ops = [ModelOp(still, "x", "x"), *regression(moving), UpdateOp(still, "mse")]
    estimator(ops).fit(verbose=0)
    np.testing.assert_array_equal(weights(still), before[0])
    assert not np.allclose(weights(moving), before[1])


@pytest.mark.parametrize("method", ["fit", "evaluate", "test"])
@pytest.mark.parametrize("first", [10, np.ones((4, 3))])
def test_epochs_or_data_are_not_taken_for_the_experiments_name(method, first):
    with pytest.raises(TypeError, match="experiment's name.*data goes to the Pipeline"):
        getattr(estimator(regression(mlp("torch")), with_eval=True), method)(first)
