"""Runs by steps and by time, and what happens at the end of a run."""

import datetime
import tempfile

import numpy as np
import pytest
import resumable
import tiny
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from resumable import StopAt

import fe
from fe.dataset import NumpyDataset
from fe.op.tensorop import LambdaOp
from fe.schedule import EpochScheduler
from fe.trace.adapt import EMA, EarlyStopping, Freeze, LRScheduler, ReduceLROnPlateau
from fe.trace.io import RestoreWizard
from fe.trace.metric import MeanAbsoluteError

ROWS = tiny.batches(5)


def plain(framework, groups, rate=lambda update: tiny.LR):
    """The weights after a plain loop has taken one step for each group of batches, and its loss after each."""
    model = tiny.native_mlp(framework)
    optimizer, losses = tiny.plain_optimizer(model), []
    for update, group in enumerate(groups, 1):
        x, y = tiny.as_tensors(framework, {key: np.concatenate([batch[key] for batch in group]) for key in "xy"})
        if framework == "torch":
            optimizer.param_groups[0]["lr"] = rate(update)
        else:
            optimizer.learning_rate = rate(update)
        tiny.plain_step([model], [optimizer], lambda x=x, y=y: [tiny.mean((model(x) - y) ** 2)])
        every_x, every_y = tiny.as_tensors(framework, {key: tiny.dataset(ROWS)[key] for key in "xy"})
        losses.append(float(fe.util.to_number(tiny.mean((model(every_x) - every_y) ** 2))))
    return tiny.weights(model), losses


def fitted(framework="torch", traces=lambda model: [], merge_grad=1, epochs=None, **options):
    model = tiny.mlp(framework, name="net")
    ops = tiny.regression(model, merge_grad=merge_grad)
    estimator = tiny.estimator(ops, ROWS, epochs, with_eval=True, traces=traces(model), **options)
    estimator.fit(verbose=0)
    return estimator, model


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_a_run_by_steps_matches_a_plain_loop(framework, steps_per_execution):
    def rate(update):
        return 0.1 / update

    options = {"steps": 13, "eval_every": 4, "steps_per_execution": steps_per_execution}
    estimator, model = fitted(framework, lambda model: [LRScheduler(model, rate)], **options)
    weights, losses = plain(framework, [[ROWS[at % 5]] for at in range(13)], rate)
    history = estimator.system.summary.history["eval"]
    np.testing.assert_allclose(tiny.weights(model), weights, atol=1e-5)
    assert history["epoch"] == {4: 1, 8: 2, 12: 3, 13: 4}
    assert history["mse"] == pytest.approx({step: losses[step - 1] for step in (4, 8, 12, 13)}, rel=1e-4)
    assert (estimator.system.total_epochs, estimator.system.pass_idx) == (4, 3)


@pytest.mark.parametrize(
    ("options", "evaluated"),
    [
        ({"steps": 12}, [5, 10, 12]),
        ({"steps": 10}, [5, 10]),
        ({"steps": 12, "epochs": 2}, [5, 10]),
        ({"steps": 7, "epochs": 2}, [5, 7]),
        ({"epochs": 2, "eval_every": 4}, [4, 8, 10]),
        ({"epochs": 2, "eval_every": 5}, [5, 10]),
        ({"epochs": 1, "eval_every": 50}, [5]),
        ({"steps": 8, "eval_every": 4, "train_steps_per_epoch": 3}, [4, 8]),
        ({"steps": 6, "eval_every": 1}, [1, 2, 3, 4, 5, 6]),
    ],
    ids=str,
)
def test_the_first_limit_ends_the_run_and_each_epoch_is_begun_and_ended_once(options, evaluated):
    begun = []
    hook = tiny.Hook(mode="train", on_epoch_begin=lambda system, data: begun.append(system.epoch_idx))
    system = fitted(traces=lambda model: [hook], **options)[0].system
    assert list(system.summary.history["eval"]["mse"]) == evaluated
    assert begun == list(range(1, len(evaluated) + 1))
    assert (system.global_step, system.total_epochs) == (evaluated[-1], len(evaluated))


def noisy_run(framework, **options):
    """Everything that counts passes or draws, in evaluation too."""
    fe.enable_deterministic(5)
    rng = np.random.default_rng(0)
    data = {name: NumpyDataset({key: rng.normal(size=(10, 3)).astype("f4") for key in "xy"}) for name in "ab"}
    ops = [resumable.Jitter("x", "x")]
    pipeline = fe.Pipeline(data, data["a"], batch_size=EpochScheduler({1: 4, 3: 5}), ops=ops, num_process=0)
    model = tiny.mlp(framework, optimizer=EpochScheduler({1: "adam", 2: "sgd"}), norm=True, dropout=0.3)
    if framework == "torch":
        import torch

        noise = LambdaOp(lambda x: x + 0.1 * torch.randn_like(x), "x", "x")
    else:
        import tensorflow as tf

        noise = LambdaOp(lambda x: x + 0.1 * tf.random.normal(tf.shape(x)), "x", "x")
    flip = fe.op.tensorop.meta.Sometimes(LambdaOp(lambda x: -x, "x", "x"))
    network = fe.Network([noise, flip, *tiny.regression(model, merge_grad=4)])
    traces = [LRScheduler(model, lambda epoch: 0.1 / epoch), Freeze(model, 0, until_epoch=2), EMA(model, 0.5)]
    fe.Estimator(pipeline, network, traces=traces, **options).fit(verbose=0)
    return tiny.weights(model).tobytes()


@pytest.mark.parametrize("limit", [{"steps": 15}, {"epochs": 3, "steps": 99}], ids=str)
def test_eval_every_changes_no_weight(limit):
    assert len({noisy_run("torch", eval_every=every, **limit) for every in (None, 1, 3, 4, 16)}) == 1


def test_eval_every_changes_no_weight_on_tensorflow():
    assert noisy_run("tf", steps=9, eval_every=2) == noisy_run("tf", steps=9, eval_every=7)


def test_a_stream_of_unknown_length_is_evaluated_after_its_last_step_once():
    class Rows:
        def __iter__(self):
            return ({key: batch[key][row] for key in "xy"} for batch in ROWS for row in range(4))

    model = tiny.mlp("torch")
    pipeline = fe.Pipeline(Rows(), tiny.dataset(ROWS), batch_size=4, num_process=0)
    estimator = fe.Estimator(pipeline, fe.Network(tiny.regression(model, merge_grad=3)), 2, eval_every=2)
    history = estimator.fit(verbose=0).history["eval"]
    batches = ROWS * 2
    weights, losses = plain("torch", [batches[at : at + 3] for at in range(0, 10, 3)])
    np.testing.assert_allclose(tiny.weights(model), weights, atol=1e-6)
    assert history["epoch"] == {2: 1, 4: 2, 6: 3, 8: 4, 10: 5}
    assert history["mse"][10] == pytest.approx(losses[-1], rel=1e-5)
    assert estimator.system.total_epochs is None


def test_what_merge_grad_has_left_over_is_applied_before_the_last_evaluation(framework):
    estimator, model = fitted(framework, merge_grad=3, epochs=1)
    weights, losses = plain(framework, [ROWS[:3], ROWS[3:]])
    np.testing.assert_allclose(tiny.weights(model), weights, atol=1e-6)
    assert estimator.system.summary.history["eval"]["mse"] == {5: pytest.approx(losses[-1], rel=1e-4)}


def test_the_average_of_ema_takes_in_what_was_left_over():
    first, second = (plain("torch", [ROWS[:3], ROWS[3:]][:count])[0] for count in (1, 2))
    expected = 0.25 * tiny.weights(tiny.native_mlp("torch")) + 0.25 * first + 0.5 * second
    model = fitted(traces=lambda model: [EMA(model, 0.5)], merge_grad=3, epochs=1)[1]
    np.testing.assert_allclose(tiny.weights(model), expected, atol=1e-6)


def test_an_update_that_a_scheduler_retires_applies_what_it_holds():
    model = tiny.mlp("torch")
    *forward, merging = tiny.regression(model, merge_grad=3)
    update = EpochScheduler({1: merging, 2: tiny.regression(model)[-1]})
    tiny.estimator([*forward, update], ROWS, 2).fit(verbose=0)
    expected = plain("torch", [ROWS[:3], ROWS[3:], *([batch] for batch in ROWS)])[0]
    np.testing.assert_allclose(tiny.weights(model), expected, atol=1e-6)


def by_steps(framework, traces=(), steps=17, **options):
    def with_plateau(model):
        return [ReduceLROnPlateau(model, "mae", patience=1, factor=0.5, best_mode="max"), *traces]

    estimator, model = resumable.build(framework, with_plateau, epochs=None, steps=steps, eval_every=4, **options)
    estimator.traces = estimator.traces[1:]  # Without the LRScheduler, the plateau decides the rate.
    estimator.fit(verbose=0)
    return resumable.outcome(estimator, model)


def resumes_exactly(framework, stops):
    """Each stop is a pause after so many batches, a limit of so many steps, or a time limit."""
    with tempfile.TemporaryDirectory() as folder:
        for index, (kind, number) in enumerate(stops):
            traces = [RestoreWizard(folder), *([StopAt(number)] if kind == "pause" else [])]
            limit = {"pause": {}, "steps": {"steps": number}, "time": {"max_time": 1e-9}}[kind]
            by_steps(framework, traces, seed=None if index else 7, **limit)
        resumed = by_steps(framework, [RestoreWizard(folder)], seed=None)
    assert resumed == by_steps(framework)


STOPS = st.tuples(st.sampled_from(["pause", "steps", "time"]), st.integers(1, 17))


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(stops=st.lists(STOPS, min_size=1, max_size=3))
@example(stops=[("pause", 1)] * 27)
@example(stops=[("steps", number) for number in range(1, 18)])
@example(stops=[("time", 1)] * 18)
def test_a_torch_run_by_steps_resumes_bit_for_bit_however_it_ended(stops):
    resumes_exactly("torch", stops)


def test_a_tensorflow_run_by_steps_resumes_bit_for_bit_however_it_ended():
    resumes_exactly("tf", [("pause", 5), ("steps", 7), ("time", 1)])


def test_a_run_that_was_extended_equals_an_unbroken_one(tmp_path):
    """An epoch has 5 steps, and merge_grad leaves some of 4 over."""

    def run(epochs, *traces):
        return fitted(traces=lambda model: [EMA(model, 0.5), *traces], merge_grad=4, epochs=epochs)

    short = tiny.weights(run(1, RestoreWizard(tmp_path, keep=1))[1])
    assert np.array_equal(short, tiny.weights(run(1)[1]))
    assert np.array_equal(short, tiny.weights(run(1, RestoreWizard(tmp_path, keep=1))[1]))
    (longer, model), (unbroken, other) = run(3, RestoreWizard(tmp_path, keep=1)), run(3)
    assert np.array_equal(tiny.weights(model), tiny.weights(other))
    assert longer.system.summary.history == unbroken.system.summary.history


def test_early_stopping_counts_evaluations():
    def traces(model):
        return [MeanAbsoluteError("y", "y_pred"), EarlyStopping("mae", patience=2, compare="max")]

    assert fitted(traces=traces, steps=100, eval_every=2)[0].system.global_step == 6


def test_a_time_limit_ends_the_run_with_an_evaluation():
    system = fitted(max_time=datetime.timedelta(microseconds=1))[0].system
    assert (system.global_step, list(system.summary.history["eval"]["mse"])) == (1, [1])


@pytest.mark.parametrize(
    ("text", "seconds"), [("2h", 7200), ("1h 30min", 5400), ("1.5d", 129_600), ("45s", 45), (3, 3)]
)
def test_max_time_is_read_as_people_write_it(text, seconds):
    assert tiny.estimator(tiny.regression(tiny.mlp("torch")), max_time=text).system.engine.duration.seconds == seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "give it epochs, steps or max_time"),
        ({"epochs": None, "eval_every": 5}, "give it epochs, steps or max_time"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"eval_every": 0.5}, "eval_every must be a whole number"),
        ({"max_time": "90"}, "such as '2h'"),
        ({"max_time": "0s"}, "above 0"),
        ({"eval_every": 2, "traces": EpochScheduler({2: tiny.Hook()})}, "Take the trace out of it"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny.estimator(tiny.regression(tiny.mlp("torch")), **options).fit(verbose=0)


def test_on_close_is_told_the_error_and_runs_when_on_end_does_not():
    calls = []

    class Mine(fe.trace.Trace):
        _stage = _resume = _bind = _monitors = _rates = _failures = _close = _origin = _arguments = "mine"

        def on_end(self, data):
            calls.append("end")

        def on_close(self, error):
            calls.append(error)

    fitted(traces=lambda model: [Mine()], epochs=1)
    with pytest.raises(ZeroDivisionError) as caught:
        fitted(traces=lambda model: [Mine(), StopAt(2, lambda: 1 / 0)], epochs=1)
    assert calls == ["end", None, caught.value]
