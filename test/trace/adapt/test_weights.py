import numpy as np
import pytest
from steering import STEPS, Checkpoints, Scripted, fit, make
from tiny import Hook, batches, estimator, is_torch, mlp, regression, weights

import fe
from fe.backend._dispatch import handle_of
from fe.backend.training import load_model
from fe.op.tensorop import LambdaOp
from fe.schedule import EpochScheduler
from fe.trace.adapt import EMA, Freeze
from fe.trace.io import BestModelSaver, ModelSaver
from fe.util import to_number

FIRST, NORM, LAST = 0, 2, 3


def held_by(model, index):
    layer = handle_of(model).find_layer(index)
    values = layer.state_dict().values() if is_torch(model) else layer.get_weights()
    return np.concatenate([to_number(value).ravel() for value in values])


class Moves(Hook):
    """Notes, for each layer, the epochs in which it changes."""

    def __init__(self, model):
        super().__init__(mode="train", on_batch_begin=self.note, on_batch_end=self.compare)
        self.model, self.epochs = model, {index: set() for index in (FIRST, NORM, LAST)}

    def note(self, system, data):
        self.before = {index: held_by(self.model, index) for index in self.epochs}

    def compare(self, system, data):
        for index, epochs in self.epochs.items():
            if not np.array_equal(self.before[index], held_by(self.model, index)):
                epochs.add(system.epoch_idx)


@pytest.mark.parametrize("merge_grad", [1, 2])
def test_frozen_layers_and_their_statistics_wait(framework, merge_grad):
    model = mlp(framework, norm=True)
    name, norm = ("0", model[NORM]) if is_torch(model) else (model.layers[FIRST].name, model.layers[NORM])
    fit(model, [Freeze(model, [name, norm], until_epoch=2), moves := Moves(model)], merge_grad=merge_grad)
    assert moves.epochs == {FIRST: {3}, NORM: {3}, LAST: {1, 2, 3}}


def test_overlapping_and_scheduled_freezes(framework):
    model = mlp(framework, norm=True)
    scheduled = EpochScheduler({1: Freeze(model, [FIRST, NORM]), 2: None})
    fit(model, [scheduled, Freeze(model, FIRST, until_epoch=2), moves := Moves(model)])
    assert moves.epochs == {FIRST: {3}, NORM: {2, 3}, LAST: {1, 2, 3}}
    assert len(handle_of(model).trainable()) == 6


def test_a_freeze_that_lasts_does_not_trace_again_each_epoch():
    model, traced = mlp("tf"), []
    spy = LambdaOp(lambda x: traced.append(1) or x, "x", "x")
    counts = []
    traces = [Freeze(model, FIRST), Hook(on_epoch_end=lambda *_: counts.append(len(traced)))]
    estimator([spy, *regression(model)], batches(1), 3, traces=traces).fit(verbose=0)
    assert counts[0] == counts[2]


def test_freezing_counts_from_initial_epoch_and_ends_with_the_run():
    model = mlp("torch", norm=True)
    traces = [Freeze(model, FIRST, until_epoch=1), Freeze(model, -1), moves := Moves(model)]
    make(model, traces).fit(initial_epoch=1, verbose=0)
    assert moves.epochs == {FIRST: {2, 3}, NORM: {2, 3}, LAST: set()}
    with pytest.raises(ZeroDivisionError):
        fit(model, [Freeze(model, FIRST), Hook(on_batch_end=lambda *_: 1 / 0)])
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_wrong_layer_is_refused_at_once():
    with pytest.raises(ValueError, match="has no layer 'head'"):
        Freeze(mlp("torch"), "head")


def raw_path(framework, epochs, rows=None, **update):
    """The weights before training, and after each batch of a run without EMA."""
    model = mlp(framework, norm=update.pop("norm", False))
    path = [weights(model)]
    note = Hook(mode="train", on_batch_end=lambda *_: path.append(weights(model)))
    estimator(regression(model, **update), rows or batches(STEPS), epochs, traces=note).fit(verbose=0)
    return path


def average(path, decay=0.75):
    """The closed form of the moving average."""
    steps = len(path) - 1
    return decay**steps * path[0] + sum((1 - decay) * decay ** (steps - n) * path[n] for n in range(1, steps + 1))


def test_the_average_is_evaluated_saved_and_kept_while_training_goes_on_raw(framework, tmp_path):
    path, model, trained, evaluated = raw_path(framework, 2), mlp(framework, name="m"), [], []
    traces = [
        ModelSaver(model, tmp_path),
        BestModelSaver(model, tmp_path, "accuracy"),
        Scripted([2, 1]),
        Hook(mode="train", on_batch_end=lambda *_: trained.append(weights(model))),
        Hook(mode="eval", on_epoch_begin=lambda *_: evaluated.append(weights(model))),
        EMA(model, 0.75),
    ]
    fit(model, traces, epochs=2)
    np.testing.assert_array_equal(trained, path[1:])
    np.testing.assert_allclose(evaluated, [average(path[: STEPS + 1]), average(path)], atol=1e-6)
    np.testing.assert_array_equal(weights(model), evaluated[1])
    for name, expected in {"m_epoch_1": 0, "m_epoch_2": 1, "m_best_accuracy": 0}.items():
        load_model(model, tmp_path / f"{name}{handle_of(model).suffix}")
        np.testing.assert_array_equal(weights(model), evaluated[expected])


def test_only_real_steps_move_the_average(framework):
    rows = batches(6)
    rows[2]["y"][:] = rows[3]["y"][:] = np.nan
    update = {"merge_grad": 2, "on_nonfinite": "skip"}
    path, model = raw_path(framework, 1, rows, **update), mlp(framework)
    estimator(regression(model, **update), rows, traces=EMA(model, 0.75)).fit(verbose=0)
    np.testing.assert_allclose(weights(model), average([path[0], path[2], path[6]]), atol=1e-6)


def test_batch_norm_statistics_are_averaged(framework):
    path, model = raw_path(framework, 1, norm=True), mlp(framework, norm=True)
    fit(model, [EMA(model, 0.75)], epochs=1)
    floats = path[-1] != STEPS  # All but torch's count of batches.
    np.testing.assert_allclose(weights(model)[floats], average(path)[floats], atol=1e-6)


def stop_at(step):
    return Hook(on_batch_end=lambda system, data: setattr(system, "stop_training", system.global_step == step))


def test_a_stopped_run_ends_with_the_average_and_resumes_raw():
    path, model, other = raw_path("torch", 2), mlp("torch"), mlp("torch")
    fit(model, [stop_at(4), EMA(model, 0.75), kept := Checkpoints()], epochs=2)
    np.testing.assert_allclose(weights(model), average(path[:5]), atol=1e-6)
    fit(other, [stop_at(None), EMA(other, 0.75), Checkpoints(kept.kept[-1])], epochs=2)
    np.testing.assert_allclose(weights(other), average(path), atol=1e-6)


def test_a_later_fit_goes_on_unless_the_weights_were_replaced(framework):
    path, model = raw_path(framework, 2), mlp(framework)
    reset = handle_of(model).snapshot()
    run = make(model, [EMA(model, 0.75)], epochs=1)
    run.fit(verbose=0)
    run.test(verbose=0)
    run.fit(verbose=0)
    np.testing.assert_allclose(weights(model), average(path), atol=1e-6)
    reset()
    run.fit(verbose=0)
    np.testing.assert_allclose(weights(model), average(path[: STEPS + 1]), atol=1e-6)


@pytest.mark.parametrize("again", [True, False])
def test_an_epoch_that_would_train_the_average_is_refused_before_step_1(again):
    model = mlp("torch")
    ema, before = EMA(model, 0.5), weights(model)
    with pytest.raises(fe.GraphError, match="epoch 2, while it holds the average"):
        fit(model, [EpochScheduler({1: ema, 2: None, 3: ema if again else None})])
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("warmup", [True, False])
def test_a_model_that_makes_its_weights_in_its_first_call(warmup):
    import keras

    model, path = fe.build(lambda: keras.Sequential([keras.layers.Dense(3)]), "sgd"), []
    note = {"on_epoch_begin": lambda *_: warmup and path.append(weights(model))}
    note["on_batch_end"] = lambda *_: path.append(weights(model))
    make(model, [EMA(model, 0.75), Hook(mode="train", **note)], 1).fit(warmup=warmup, verbose=0)
    np.testing.assert_allclose(weights(model), average(path), atol=1e-6)


def test_half_precision_weights_are_averaged_in_float32():
    model = fe.build(lambda: mlp("torch").bfloat16(), "sgd")
    fit(model, [ema := EMA(model, 0.999)], epochs=1)
    means = np.concatenate([values.ravel() for values in ema.state_dict()["average"]])
    assert (means.view(np.uint32) & 0xFFFF).any()


def test_freeze_and_average_resume_exactly_from_anywhere(framework):
    def run(epochs, resume=None):
        model = mlp(framework, norm=True)
        kept = Checkpoints(resume)
        traces = [Freeze(model, [FIRST, NORM], until_epoch=1), EMA(model, 0.75), kept]
        make(model, traces, epochs, merge_grad=2).fit(verbose=0, warmup=False, eager=True)
        return weights(model), kept

    expected, kept = run(2)
    states = kept.kept if framework == "torch" else [kept.after("train", 1, 1), kept.after("eval", 1, 2)]
    for state in [*states, run(1)[1].kept[-1]]:
        np.testing.assert_array_equal(run(2, state)[0], expected)


def test_wrong_averages_are_refused():
    model = mlp("torch")
    with pytest.raises(ValueError, match="below 1"):
        EMA(model, 1)
    with pytest.raises(fe.GraphError, match="several EMA"):
        fit(model, [EMA(model, 0.9), EMA(model, 0.99)])
