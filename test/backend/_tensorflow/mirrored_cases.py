"""Run by test_mirror.py in a process of its own, as logical devices must be set before TensorFlow starts."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny
from resumable import StopAt
from spread import counting

import fe
from fe.backend._dispatch import mask_of
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import RestoreWizard
from fe.trace.metric import MeanAbsoluteError

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
MIRRORED = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def fit(strategy, make_model=None, make_ops=None, extra=(), eager=False, **options):
    """Batches of 5, 5 and 1, so that shares are uneven, and once empty."""
    fe.enable_deterministic(0)
    model = make_model() if make_model else tiny.mlp("tf", optimizer=tiny.sgd("tf", momentum=0.9))
    ops = make_ops(model) if make_ops else tiny.regression(model, clip_norm=0.5, merge_grad=2)
    data, rows = tiny.dataset(tiny.batches(11, 1)), []
    look = tiny.Hook("y_pred", mode="eval", on_batch_end=lambda system, data: rows.extend(data["y_pred"].numpy()))
    traces = [LRScheduler(model, lambda step: 0.1 / step), EMA(model, 0.5), MeanAbsoluteError("y", "y_pred"), look]
    pipeline = fe.Pipeline(data, data, batch_size=options.pop("batch_size", 5), num_process=0)
    estimator = fe.Estimator(pipeline, fe.Network(ops), 2, traces=[*traces, *extra], strategy=strategy, **options)
    history = estimator.fit(verbose=0, eager=eager).history["eval"]
    assert type(model.weights[0].value).__name__ == "ResourceVariable"
    return np.concatenate(
        [tiny.weights(model), np.ravel(rows[-11:]), *(list(history[key].values()) for key in history)]
    )


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3, "log_steps": 0}, {"eager": True}])
def test_two_replicas_match_one(options):
    devices = tiny.Hook(on_begin=lambda system, data: counts.append(system.num_devices))
    counts = []
    np.testing.assert_allclose(fit(MIRRORED, extra=[devices], **options), fit(None, extra=[devices]), atol=1e-6)
    assert counts == [2, 1]


def test_losses_that_count_and_sum_match_one_replica():
    def ops(model):
        return counting(model, *(tiny.mlp("tf", seed=seed) for seed in range(1, 4)))

    np.testing.assert_allclose(fit(MIRRORED, make_ops=ops), fit(None, make_ops=ops), atol=1e-5)


def test_a_users_sum_stays_a_sum():
    def ops(model):
        summed = LambdaOp(lambda p, y: tf.reduce_sum((p - y) ** 2) / 10, ("y_pred", "y"), "mse")
        return [ModelOp(model, "x", "y_pred"), summed, UpdateOp(model, "mse")]

    np.testing.assert_allclose(fit(MIRRORED, make_ops=ops), fit(None, make_ops=ops), atol=1e-5)


def test_flush_matches_one_replica():
    def flushed(strategy):
        model = tiny.mlp("tf", optimizer="adam")
        ops = tiny.regression(model, merge_grad=9)

        def flush(system, data):
            if system.batch_idx == 2:
                ops[-1].flush(system.engine.group)

        return fit(strategy, lambda: model, lambda _: ops, extra=[tiny.Hook(mode="train", on_batch_end=flush)])

    np.testing.assert_allclose(flushed(MIRRORED), flushed(None), atol=1e-5)
    assert not np.allclose(flushed(None)[:31], tiny.weights(tiny.mlp("tf")))


def test_each_replica_gets_its_own_rows():
    def ops(model):
        def replica(x):
            context = tf.distribute.get_replica_context()
            return tf.fill(tf.shape(x)[:1], context.replica_id_in_sync_group)

        return [LambdaOp(replica, "x", "replica"), *tiny.regression(model)]

    seen = []
    look = tiny.Hook("replica", mode="eval", on_batch_end=lambda system, data: seen.append(list(data["replica"])))
    fit(MIRRORED, make_ops=ops, extra=[look])
    assert seen[:3] == [[0, 0, 0, 1, 1], [0, 0, 0, 1, 1], [0]]


def test_synchronized_batch_norm_loops_and_taps_match_one_replica():
    def model():
        layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(synchronized=True), keras.layers.Dense(3)]
        return fe.build(lambda: keras.Sequential(layers), "sgd")

    def ops(model):
        body = [
            ModelOp(model, "x", ["y_pred", "inner"], intermediate_layers=0),
            LambdaOp(lambda a, b: a + b, ["y_pred", "inner"], "y_pred"),
            MeanSquaredError(("y_pred", "y"), "mse"),
            UpdateOp(model, "mse"),
        ]
        return [While(LambdaOp(lambda x: x * 0.5, "x", "x"), lambda: True, 2), Repeat(body, 2)]

    two, one = (fit(strategy, model, ops, batch_size=6) for strategy in (MIRRORED, None))
    np.testing.assert_allclose(two, one, atol=1e-5)


@pytest.mark.parametrize("options", [{"steps_per_execution": 2, "log_steps": 0}, {"eager": True}])
def test_no_two_replicas_calls_or_steps_drop_the_same_units(options):
    def ops(model):
        wide = keras.Sequential([keras.Input([64]), keras.layers.Dropout(0.5)])
        dropping, ones = fe.build(lambda: wide, None), LambdaOp(lambda x: tf.ones([tf.shape(x)[0], 64]), "x", "ones")
        return [ones, ModelOp(dropping, "ones", "a"), ModelOp(dropping, "ones", "b"), *tiny.regression(model)]

    masks = []
    look = tiny.Hook(["a", "b"], mode="train", on_batch_end=lambda _, data: masks.extend([*data["a"], *data["b"]]))
    fit(MIRRORED, make_ops=ops, extra=[look], batch_size=4, **options)
    assert len(masks) == len(np.unique(masks, axis=0)) == 44


def test_resume_is_exact_with_dropout_and_batch_norm(tmp_path):
    def model():
        return tiny.mlp("tf", optimizer="adam", norm=True, dropout=0.3)

    fit(MIRRORED, model, extra=[RestoreWizard(tmp_path), StopAt(7)])
    assert np.array_equal(fit(MIRRORED, model, extra=[RestoreWizard(tmp_path)]), fit(MIRRORED, model))


@pytest.mark.parametrize("wrap", [lambda ops: Repeat(ops, lambda mse: mse > 1), lambda ops: Sometimes(ops[-1])])
def test_an_update_that_is_decided_during_the_step_is_refused(wrap):
    with pytest.raises(fe.GraphError, match=r"holds an UpdateOp, but a tf\.distribute strategy cannot"):
        fit(MIRRORED, make_ops=lambda model: [*tiny.regression(model)[:2], wrap(tiny.regression(model))])


def test_wrong_strategies_are_explained():
    with pytest.raises(TypeError, match="runs Keras models"):
        fit(MIRRORED, lambda: tiny.mlp("torch"))
    with pytest.raises(TypeError, match=r"strategy takes fe\.distribute\.Ray"):
        fit("mirrored")


def test_masks_and_counted_draws_on_replicas():
    def masked():
        return keras.Sequential([keras.Input((3,)), keras.layers.Reshape((3, 1)), keras.layers.Masking(0.0)])

    x, masks, draws = np.tril(np.ones((5, 3), "f4")), [], []
    ops = [ModelOp(fe.build(masked, None), "x", "p"), LambdaOp(lambda x: tf.random.normal(tf.shape(x)), "x", "r")]
    look = tiny.Hook(["p", "r"], on_batch_end=lambda _, d: (masks.extend(mask_of(d["p"])), draws.extend(d["r"])))
    fe.enable_deterministic(0)
    pipeline = fe.Pipeline(test_data={"x": x}, batch_size=4, num_process=0)
    fe.Estimator(pipeline, fe.Network(ops), 1, traces=look, strategy=MIRRORED).test(verbose=0)
    np.testing.assert_array_equal(masks, x > 0)
    assert len(np.unique(draws)) == 15
