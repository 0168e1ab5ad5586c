"""What Keras's own `fit` would do for a model or an optimizer is done, or refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny

import fe
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.meta import OneOf, Repeat, Sometimes
from fe.op.tensorop.model import ModelOp, UpdateOp

BOTH = pytest.mark.parametrize("eager", [True, False], ids=["eager", "graph"])
(BATCH,) = tiny.batches(1)


class Adds(keras.layers.Layer):
    def call(self, x):
        self.add_loss(0.05 * x[0] ** 2)
        return x


def regularized():
    start, decay = keras.initializers.RandomNormal(0, 0.5, seed=0), keras.regularizers.L2(0.1)
    dense = keras.layers.Dense(3, kernel_initializer=start, kernel_regularizer=decay, activity_regularizer=decay)
    return keras.Sequential([keras.Input((3,)), dense, Adds()])


def plain_step(model, calls):
    """One step on the model's output after `calls` calls in a row, with the losses of each."""

    def loss():
        value, total = BATCH["x"], 0.1 * tf.reduce_sum(model.weights[0] ** 2)
        for _ in range(calls):
            value = model(value)
            total += 0.1 * tf.reduce_sum(value**2) / len(value) + 0.05 * tf.reduce_sum(value[0] ** 2)
        return [total + tiny.mean((value - BATCH["y"]) ** 2)]

    tiny.plain_step([model], [tiny.plain_optimizer(model)], loss)


def again(model):
    return ModelOp(model, "p", "p")


def update(model):
    return [MeanSquaredError(("p", "y"), "mse"), UpdateOp(model, "mse")]


LATER_CALLS = {
    "a watcher": (lambda model: [ModelOp(model, "y", "q", gradients=False)], [1]),
    "a second op": (lambda model: [again(model)], [2]),
    "a function": (lambda model: [LambdaOp(lambda p: model(model(p)), "p", "p")], [3]),
    "a branch": (lambda model: [OneOf(LambdaOp(lambda p: p, "p", "p"), again(model), probs=[0, 1])], [2]),
    "a branch not taken": (lambda model: [Sometimes(again(model), 0.0)], [1]),
    "a loop": (lambda model: [Repeat(Sometimes(again(model), 1.0), lambda p: True, max_iter=3)], [4]),
    "an earlier update": (lambda model: [again(model), *update(model), ModelOp(model, "x", "p")], [2, 1]),
}


@BOTH
@pytest.mark.parametrize("case", LATER_CALLS)
def test_each_call_adds_its_losses_and_weights_are_regularized_once(case, eager):
    (later, steps), model, twin = LATER_CALLS[case], fe.build(regularized, tiny.sgd("tf")), regularized()
    network = fe.Network([ModelOp(model, "x", "p"), *later(model), *update(model)])
    for _ in range(2):
        network.transform(BATCH, "train", eager=eager)
        for calls in steps:
            plain_step(twin, calls)
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(twin), atol=1e-5)


@pytest.mark.parametrize("method", ["train_step", "compute_loss", "test_step"])
def test_a_model_with_its_own_step_predicts_but_is_not_trained(method):
    kind = type("Own", (keras.Sequential,), {method: lambda self, *args, **kwargs: {}})
    model = fe.build(lambda: kind([keras.Input((3,)), keras.layers.Dense(3)]), "sgd")
    assert fe.Network(ModelOp(model, "x", "p")).transform(BATCH, "infer")["p"].shape == (4, 3)
    with pytest.raises(fe.GraphError, match=f"its own {method}"):
        tiny.estimator(tiny.regression(model)).check()


def test_an_average_that_would_never_be_used_is_refused():
    with pytest.raises(ValueError, match="use_ema=True.*EMA"):
        tiny.mlp("tf", optimizer=lambda: keras.optimizers.SGD(use_ema=True))


@pytest.mark.parametrize(
    "options", [{"loss_scale_factor": 64.0}, {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}]
)
def test_optimizer_options_match_keras_fit(options):
    def optimizer():
        return keras.optimizers.SGD(0.1, **options)

    model, twin = tiny.mlp("tf", optimizer=optimizer, norm=True), tiny.native_mlp("tf", norm=True)
    tiny.estimator(tiny.regression(model), [BATCH] * 2).fit(verbose=0)
    twin.compile(optimizer(), "mse", run_eagerly=True)
    twin.fit(BATCH["x"], BATCH["y"], epochs=2, verbose=0)
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(twin), atol=1e-5)


@BOTH
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("logits", "activation", "tail"), [([20], "sigmoid", 0), ([20], "sigmoid", 1), ([-10, 10], "softmax", 0)]
)
def test_mixed_precision_learns_from_a_confident_mistake(logits, activation, tail, precision, eager):
    def make():
        dense = keras.layers.Dense(len(logits), activation, False, keras.initializers.Constant([logits]))
        return keras.Sequential([keras.Input((1,)), dense, *[keras.layers.Reshape(())] * tail])

    model = fe.build(make, tiny.sgd("tf"), mixed_precision=precision)
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")]
    result = fe.Network(ops).transform({"x": np.ones((1, 1), "f4"), "y": np.zeros(1, "i4")}, "train", eager=eager)
    assert float(result["ce"]) == pytest.approx(20, abs=1e-3)
    assert model.get_weights()[0][0, -1] == pytest.approx(logits[-1] - tiny.LR, abs=1e-3)
