"""A Keras mask reaches later ops and traces."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny

import fe
from fe.backend._dispatch import mask_of
from fe.op.numpyop import LambdaOp as NumpyLambda
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.meta import OneOf, Repeat, Sometimes
from fe.op.tensorop.model import ModelOp

X = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 1, 2, 0], [2, 0, 0, 0]], "int32")
BOTH = pytest.mark.parametrize("eager", [True, False], ids=["eager", "graph"])


def tagger(**options):
    def make():
        embedding = keras.layers.Embedding(5, 3, embeddings_initializer="he_normal", mask_zero=True)
        return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, keras.layers.Dense(3, "softmax")])

    fe.enable_deterministic(0)
    return fe.build(make, None, **options)


def attention():
    given = keras.Input((None, 3))
    return keras.Model(given, keras.layers.MultiHeadAttention(1, 2)(given, given))


def copy():
    return LambdaOp(lambda p: p * 1, "p", "p")


BETWEEN = {
    "nothing": list,
    "an op": lambda: [copy()],
    "a model": lambda: [ModelOp(fe.build(attention, None), "p", "q", gradients=False)],
    "a branch": lambda: [OneOf(copy(), copy()), Sometimes(copy())],
    "a loop": lambda: [Repeat(copy(), lambda p: tf.reduce_sum(p) > 0, max_iter=3)],
}


@BOTH
@pytest.mark.parametrize("between", BETWEEN)
def test_a_loss_and_the_result_get_the_mask(between, eager):
    model = tagger()
    ops = [ModelOp(model, "x", "p"), *BETWEEN[between](), CrossEntropy(("p", "y"), "ce")]
    result = fe.Network(ops).transform({"x": X, "y": X % 3}, "eval", eager=eager)
    chances = np.take_along_axis(model(X).numpy(), X[..., None] % 3, -1)[..., 0]
    assert float(result["ce"]) == pytest.approx(-np.log(chances[X > 0]).mean(), rel=1e-5)
    np.testing.assert_array_equal(mask_of(result["p"]), X > 0)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_trace_gets_the_mask_under_mixed_precision_and_after_pops(steps_per_execution):
    seen = []
    look = tiny.Hook("p", on_batch_end=lambda system, data: seen.extend(mask_of(data["p"])))
    model = tagger(mixed_precision="bfloat16")
    network = fe.Network(ModelOp(model, "x", "p", gradients=False), pops=NumpyLambda(lambda p: p * 2, "p", "p"))
    pipeline = fe.Pipeline(test_data={"x": X}, batch_size=2, num_process=0)
    fe.Estimator(pipeline, network, 1, traces=look, steps_per_execution=steps_per_execution).test(verbose=0)
    np.testing.assert_array_equal(seen, X > 0)


@BOTH
def test_a_second_model_pools_by_the_mask_and_gives_none(eager):
    first = tagger()
    second = fe.build(lambda: keras.Sequential([keras.Input((4, 3)), keras.layers.GlobalAveragePooling1D()]), None)
    expected = [row[keep].mean(0) for row, keep in zip(first(X).numpy(), X > 0, strict=True)]
    for ops, batch in ([ModelOp(first, "x", "p")], {"x": X}), ([], {"p": first(X)}):
        result = fe.Network([*ops, ModelOp(second, "p", "q")]).transform(batch, "infer", eager=eager)
        np.testing.assert_allclose(result["q"], expected, rtol=1e-5)
        assert mask_of(result["q"]) is None


def test_a_branch_without_a_mask_counts_every_position():
    start = LambdaOp(lambda x: tf.ones((4, 4, 3)), "x", "p")
    network = fe.Network([start, OneOf(copy(), ModelOp(tagger(), "x", "p"))])
    results = [network.transform({"x": X}, "infer")["p"] for _ in range(12)]
    assert {(bool(np.all(p == 1)), int(np.sum(mask_of(p)))) for p in results} == {(True, 16), (False, 7)}


def test_an_argmax_keeps_the_mask_and_pooling_does_not_for_any_length():
    ops = [LambdaOp(lambda p: tf.argmax(p, -1), "p", "best"), LambdaOp(lambda p: tf.reduce_mean(p, 1), "p", "pooled")]
    network = fe.Network([ModelOp(tagger(), "x", "p"), *ops])
    for length in range(2, 8):
        x = np.tile(X, 2)[:, :length]
        result = network.transform({"x": x}, "infer")
        np.testing.assert_array_equal(mask_of(result["best"]), x > 0)
        assert mask_of(result["pooled"]) is None


@BOTH
def test_a_loss_refuses_one_class_of_each_position_without_its_mask(eager):
    def pick_with_mask(p):
        picked = p[..., 1]
        picked._keras_mask = p._keras_mask
        return picked

    def loss(fn):
        ops = [ModelOp(model, "x", "p"), LambdaOp(fn, "p", "p"), CrossEntropy(("p", "y"), "ce", form="binary")]
        return float(fe.Network(ops).transform({"x": X, "y": np.ones(X.shape)}, "eval", eager=eager)["ce"])

    model = tagger()
    with pytest.raises(fe.GraphError, match="_keras_mask"):
        loss(lambda p: p[..., 1])
    assert loss(pick_with_mask) == pytest.approx(-np.log(model(X).numpy()[X > 0][:, 1]).mean(), rel=1e-5)


def test_the_loss_of_each_position_needs_no_mask():
    ops = [ModelOp(tagger(), "x", "p"), CrossEntropy(("p", "y"), "ce", average_loss=False)]
    losses = fe.Network(ops).transform({"x": X, "y": X % 3}, "eval")["ce"]
    assert mask_of(losses) is None
    np.testing.assert_array_equal(losses > 0, X > 0)


@pytest.mark.parametrize("move", [lambda t: t[:, 1:], lambda t: tf.reshape(t, [-1, *t.shape[2:]])])
def test_a_loss_refuses_positions_that_have_left_their_mask_behind(move):
    def move_with_mask(p):
        moved = move(p)
        moved._keras_mask = move(p._keras_mask)
        return moved

    def loss(fn):
        ops = [ModelOp(model, "x", "p"), LambdaOp(fn, "p", "p"), copy(), CrossEntropy(("p", "y"), "ce")]
        return float(fe.Network(ops).transform({"x": X, "y": move(X * 0)}, "eval")["ce"])

    model = tagger()
    with pytest.raises(fe.GraphError, match="_keras_mask"):
        loss(move)
    assert loss(move_with_mask) == pytest.approx(-np.log(move(model(X))[move(X) > 0][:, 0]).mean(), rel=1e-5)
