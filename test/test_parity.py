"""From equal weights and batches, fe takes the same 20 steps as a hand-written loop, on both frameworks."""

import copy
import functools

import numpy as np
import pytest
from tiny import ENGINES, as_tensors, batches, estimator, mean, mlp, native_mlp, plain_optimizer, plain_step, weights

import fe
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.meta import Fuse, OneOf, Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.util import to_number


def mse(a, b):
    return mean((a - b) ** 2)


def loss_op(prediction="x", name="mse"):
    return MeanSquaredError(inputs=(prediction, "y"), outputs=name)


def is_large(x):
    return mean(x**2) > 0.9


def is_poor(mse):
    return mse > 0.8


def detached(tensor):
    return tensor.detach() if hasattr(tensor, "detach") else tensor


# Each case gives its ops, and the same step by hand. There, `step(losses_fn, *models)` updates those models.


class Plain:
    def ops(self, a, b):
        return [ModelOp(a, "x", "x"), loss_op(), UpdateOp(a, "mse")]

    def by_hand(self, step, a, b, x, y):
        step(lambda: [mse(a(x), y)], a)


class Fused(Plain):
    def ops(self, a, b):
        return [Fuse([ModelOp(a, "x", "x"), Fuse([loss_op(), UpdateOp(a, "mse")])])]


class AlwaysAndNever(Plain):
    def ops(self, a, b):
        never = Sometimes(LambdaOp(lambda x: x * 5, "x", "x"), prob=0)
        chosen = OneOf(LambdaOp(lambda x: -x, "x", "x"), ModelOp(a, "x", "x"), probs=[0, 1])
        return [never, chosen, loss_op(), Sometimes(UpdateOp(a, "mse"), prob=1), Sometimes(UpdateOp(a, "mse"), prob=0)]


class WholeStepInABranch(Plain):
    def ops(self, a, b):
        return [Sometimes(super().ops(a, b), prob=1)]


class Gan:
    def forward(self, g, d):
        return [
            ModelOp(g, "x", "fake"),
            ModelOp(d, "fake", "fake_score"),
            ModelOp(d, "y", "real_score"),
            LambdaOp(lambda fake: mse(fake, 1.0), "fake_score", "g_loss"),
            LambdaOp(lambda real, fake: mse(real, 1.0) + mse(fake, 0.0), ("real_score", "fake_score"), "d_loss"),
        ]

    def ops(self, g, d):
        return [*self.forward(g, d), UpdateOp(d, "d_loss"), UpdateOp(g, "g_loss")]

    def by_hand(self, step, g, d, x, y):
        step(lambda: [mse(d(g(x)), 1.0), mse(d(y), 1.0) + mse(d(g(x)), 0.0)], g, d)


class GanWithAnOpBetweenUpdates(Gan):
    """The generator's gradient passes through a discriminator that has already stepped and run again."""

    def ops(self, g, d):
        return [*self.forward(g, d), UpdateOp(d, "d_loss"), ModelOp(d, "y", "later"), UpdateOp(g, "g_loss")]


class SecondModelSeesNewWeights:
    def ops(self, a, b):
        first = [ModelOp(a, "x", "p"), loss_op("p"), UpdateOp(a, "mse")]
        return [*first, ModelOp(a, "x", "p"), ModelOp(b, "p", "p"), loss_op("p", "mse2"), UpdateOp(b, "mse2")]

    def by_hand(self, step, a, b, x, y):
        step(lambda: [mse(a(x), y)], a)
        step(lambda: [mse(b(a(x)), y)], b)


class Deferred(SecondModelSeesNewWeights):
    def ops(self, a, b):
        ops = super().ops(a, b)
        return [*ops[:2], UpdateOp(a, "mse", defer=True), *ops[3:]]

    def by_hand(self, step, a, b, x, y):
        step(lambda: [mse(a(x), y), mse(b(a(x)), y)], a, b)


class CountedRepeat:
    def ops(self, a, b):
        return [Repeat(ModelOp(a, "x", "x"), 3), loss_op(), UpdateOp(a, "mse")]

    def by_hand(self, step, a, b, x, y):
        step(lambda: [mse(a(a(a(x))), y)], a)


class PredicateRepeat:
    def ops(self, a, b):
        return [Repeat(ModelOp(a, "x", "x"), lambda x: mean(x**2) > 0.05, max_iter=3), loss_op(), UpdateOp(a, "mse")]

    def by_hand(self, step, a, b, x, y):
        def losses():
            value, passes = a(x), 1
            while passes < 3 and mean(value**2) > 0.05:
                value, passes = a(value), passes + 1
            return [mse(value, y)]

        step(losses, a)


class WhileLoop:
    def ops(self, a, b):
        return [While(ModelOp(a, "x", "x"), is_large, max_iter=4), loss_op(), UpdateOp(a, "mse")]

    def refine(self, body, x):
        for _ in range(4):
            x = body(x) if is_large(x) else x
        return x

    def by_hand(self, step, a, b, x, y):
        step(lambda: [mse(self.refine(a, x), y)], a)


class Nested(WhileLoop):
    def ops(self, a, b):
        inner = While([LambdaOp(lambda x: x * 0.9, "x", "x"), Repeat(ModelOp(b, "x", "x"), 2)], is_large, max_iter=4)
        body = Fuse([inner, ModelOp(a, "x", "x"), LambdaOp(lambda x, n: (x * 2, n + 1), ("x", "n"), ("x", "n"))])
        loop = While(body, lambda n: n < 2)
        return [LambdaOp(lambda: 0, outputs="n"), loop, loss_op(), UpdateOp(a, "mse"), UpdateOp(b, "mse")]

    def by_hand(self, step, a, b, x, y):
        def losses():
            value = x
            for _ in range(2):
                value = a(self.refine(lambda v: b(b(v * 0.9)), value)) * 2
            return [mse(value, y)] * 2

        step(losses, a, b)


class UpdateInCountedRepeat:
    def ops(self, a, b):
        return [Repeat(Plain().ops(a, b), 3)]

    def one_pass(self, step, a, x, y):
        output = detached(a(x))
        (loss,) = step(lambda: [mse(a(x), y)], a)
        return output, loss

    def by_hand(self, step, a, b, x, y):
        for _ in range(3):
            x, _ = self.one_pass(step, a, x, y)


class UpdateInPredicateRepeat(UpdateInCountedRepeat):
    def ops(self, a, b):
        return [Repeat(Plain().ops(a, b), is_poor, max_iter=3)]

    def by_hand(self, step, a, b, x, y):
        for _ in range(3):
            x, loss = self.one_pass(step, a, x, y)
            if not is_poor(loss):
                break


class UpdateInWhileWithinAnOuterGradient(UpdateInCountedRepeat):
    """What the loop may write is a constant to the outer loss. The rest keeps its gradient, at the old weights."""

    def ops(self, a, b):
        return [
            ModelOp(b, "x", "x"),
            ModelOp(a, "x", "side"),
            loss_op(),
            While(Plain().ops(a, b), is_poor, max_iter=2),
            LambdaOp(lambda x, side: mse(x, side), ("x", "side"), "outer"),
            UpdateOp(b, "outer"),
        ]

    def by_hand(self, step, a, b, x, y):
        old = native_mlp("torch" if hasattr(x, "detach") else "tf")
        old.load_state_dict(a.state_dict()) if hasattr(x, "detach") else old.set_weights(a.get_weights())
        value, passes = detached(b(x)), 0
        loss = mse(value, y)
        while passes < 2 and is_poor(loss):
            (value, loss), passes = self.one_pass(step, a, value, y), passes + 1
        step(lambda: [mse(value, old(b(x)))], b)


CASES = [
    Plain,
    Fused,
    AlwaysAndNever,
    WholeStepInABranch,
    Gan,
    GanWithAnOpBetweenUpdates,
    SecondModelSeesNewWeights,
    Deferred,
    CountedRepeat,
    PredicateRepeat,
    WhileLoop,
    Nested,
    UpdateInCountedRepeat,
    UpdateInPredicateRepeat,
    UpdateInWhileWithinAnOuterGradient,
]


@functools.cache
def by_hand(case, framework):
    models = [native_mlp(framework, seed=seed) for seed in (0, 1)]
    optimizers = {id(model): plain_optimizer(model) for model in models}

    def step(losses_fn, *updated):
        return plain_step(updated, [optimizers[id(model)] for model in updated], losses_fn)

    for batch in batches():
        case().by_hand(step, *models, *as_tensors(framework, batch))
    return np.concatenate([weights(model) for model in models])


@ENGINES
@pytest.mark.parametrize("case", CASES)
def test_twenty_steps_match_a_plain_loop(case, framework, eager):
    models = [mlp(framework, seed=seed) for seed in (0, 1)]
    start = np.concatenate([weights(model) for model in models])
    estimator(case().ops(*models)).fit(eager=eager, verbose=0)
    trained = np.concatenate([weights(model) for model in models])
    assert np.abs(trained - start).max() > 0.05
    np.testing.assert_allclose(trained, by_hand(case, framework), rtol=0, atol=1e-6)
    np.testing.assert_allclose(trained, by_hand(case, "torch"), rtol=0, atol=1e-4)


def test_the_loops_above_run_a_varying_number_of_passes():
    assert {bool(is_large(batch["x"])) for batch in batches()} == {True, False}
    assert {bool(is_poor(mse(batch["x"] * 0, batch["y"]))) for batch in batches()} == {True, False}


@pytest.fixture(scope="module")
def digit_batches():
    import cv2
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = np.stack([cv2.resize(image.reshape(8, 8) / 16, (28, 28)) for image in images[:160]]).astype("f4")
    return [{"x": images[at : at + 8, ..., None], "y": labels[at : at + 8]} for at in range(0, 160, 8)]


def test_lenet_on_real_images_matches_plain_loops_and_the_other_framework(digit_batches):
    import keras
    import tensorflow as tf
    import torch

    from fe.architecture import pytorch, tensorflow

    def keras_weights(module):
        values = [to_number(parameter) for parameter in module.parameters()]
        values[6] = values[6].reshape(64, 64, 3, 3).transpose(0, 2, 3, 1).reshape(64, -1)
        return [value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T for value in values]

    def train(model, rows, **settings):
        ops = [ModelOp(model, "x", "p"), CrossEntropy(inputs=("p", "y"), outputs="ce"), UpdateOp(model, "ce")]
        run = estimator(ops, rows)
        run.network = fe.Network(ops, **settings)
        run.fit(verbose=0)

    fe.enable_deterministic(0)
    on_torch, on_keras = fe.build(pytorch.LeNet, "sgd"), fe.build(tensorflow.LeNet, "sgd")
    plain_torch, plain_keras = pytorch.LeNet(), tensorflow.LeNet()
    plain_torch.load_state_dict(on_torch.state_dict())
    for model in (on_keras, plain_keras):
        model.set_weights(keras_weights(on_torch))
    start = weights(on_keras)
    channels_first = [{**batch, "x": batch["x"].transpose(0, 3, 1, 2)} for batch in digit_batches]
    by_default = fe.build(lambda: copy.deepcopy(plain_torch), "sgd")
    train(by_default, channels_first)
    train(on_torch, channels_first, channels_last=False)  # The plain loop's layout, which decides the order of sums.
    train(on_keras, digit_batches)

    optimizer = torch.optim.SGD(plain_torch.parameters(), lr=0.01)
    for batch in channels_first:
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(plain_torch(torch.tensor(batch["x"])).log(), torch.tensor(batch["y"])).backward()
        optimizer.step()
    optimizer = keras.optimizers.SGD(0.01)
    for batch in digit_batches:
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(batch["y"], plain_keras(batch["x"], training=True))
        optimizer.apply(tape.gradient(loss, plain_keras.trainable_weights), plain_keras.trainable_weights)

    assert np.abs(weights(on_keras) - start).max() > 1e-3
    np.testing.assert_allclose(weights(on_torch), weights(plain_torch), rtol=0, atol=1e-6)
    np.testing.assert_allclose(weights(on_keras), weights(plain_keras), rtol=0, atol=1e-6)
    np.testing.assert_allclose(weights(by_default), weights(plain_torch), rtol=0, atol=1e-5)
    crossed = np.concatenate([value.ravel() for value in keras_weights(on_torch)])
    np.testing.assert_allclose(crossed, weights(on_keras), rtol=0, atol=1e-4)
