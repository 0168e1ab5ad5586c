"""Seeded draws in a TensorFlow step are new at each step, the same in each run, and resume exactly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny
from resumable import StopAt

import fe
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.meta import Repeat
from fe.trace.io import RestoreWizard


class Noise(TensorOp):
    def forward(self, x, state):
        return tf.stack([tf.random.normal(()), tf.random.uniform((), seed=3), keras.random.normal(())]) * min(
            state["epoch"], 1
        )


def draws(traces=(), eager=False):
    """Three epochs, each traced anew, of a full batch and a short one."""
    fe.enable_deterministic(0)
    seen = []
    look = tiny.Hook("r", on_batch_end=lambda system, data: seen.append(data["r"].numpy()))
    ops, rows = [Noise("x", "r"), *tiny.regression(tiny.mlp("tf"))], [*tiny.batches(1), *tiny.batches(1, 2)]
    tiny.estimator(ops, rows, 3, traces=[look, *traces]).fit(verbose=0, eager=eager)
    return np.array(seen)


def test_draws_never_repeat_after_a_new_trace_and_resume_exactly(tmp_path):
    unbroken = draws()
    assert len(np.unique(unbroken)) == 18
    first = draws([RestoreWizard(tmp_path), StopAt(3)])
    np.testing.assert_array_equal([*first, *draws([RestoreWizard(tmp_path)])], unbroken)


def test_eager_draws_resume_exactly(tmp_path):
    first = draws([RestoreWizard(tmp_path), StopAt(3)], eager=True)
    both = np.array([*first, *draws([RestoreWizard(tmp_path)], eager=True)])
    np.testing.assert_array_equal(both[:, 0], draws(eager=True)[:, 0])


def twice(*ops, **options):
    fe.enable_deterministic(0)
    network = fe.Network(list(ops), framework="tf", **options)
    return [network.transform({"x": np.zeros(4000, "f4")}, "infer")["x"].numpy() for _ in range(2)]


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda n: tf.random.uniform(n, 2, 4), 3, 1 / 3**0.5),
        (lambda n: tf.random.uniform(n, 1, 3, tf.int64), 1.5, 0.5),
        (lambda n: tf.random.truncated_normal(n), 0, 0.88),
        (lambda n: tf.random.gamma(n, [4.0, 9.0], 2.0)[:, 0], 2, 1),
        (lambda n: tf.random.poisson(n, [4.0, 9.0])[:, 0], 4, 2),
        (lambda n: tf.random.categorical(tf.math.log([[0.2, 0.8]]), n[0])[0], 0.8, 0.4),
        (lambda n: tf.random.shuffle(tf.range(n[0]) % 2), 0.5, 0.5),
        (lambda n: tf.nn.dropout(tf.ones(n), 0.5), 1, 1),
    ],
)
def test_draws_keep_their_distribution(draw, mean, deviation):
    first, second = twice(LambdaOp(lambda x: draw(tf.shape(x)), "x", "x"))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.1)
    assert not np.array_equal(first, second)


def test_a_drawn_box_varies():
    def corner(x):
        return tf.image.sample_distorted_bounding_box([999, 999, 3], [[[0.0, 0, 1, 1]]])[0]

    assert not np.array_equal(*twice(LambdaOp(corner, "x", "x")))


@pytest.mark.parametrize("compile", [False, True])
def test_equal_seeds_draw_alike_and_each_pass_of_a_loop_draws_anew(compile):
    def add(x):
        return (
            x + tf.random.normal([4000]) + 9 * (tf.random.normal([4000], seed=77) - tf.random.normal([4000], seed=77))
        )

    first, _ = twice(Repeat(LambdaOp(add, "x", "x"), lambda x: True, max_iter=9), compile=compile)
    assert first.std() == pytest.approx(3, abs=0.2)
