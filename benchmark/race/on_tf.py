"""The Keras models, Keras `fit`, and two hand-written TensorFlow loops."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fe.architecture.tensorflow import LeNet
from race.session import Session
from race.workloads import Workload, minmax


def make_model(workload: Workload) -> keras.Model:
    keras.utils.set_random_seed(0)
    if workload.name == "lenet":
        return LeNet()
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input((30,)), dense(64, "relu"), dense(64, "relu"), dense(10)])


def predict(model: keras.Model, x: np.ndarray) -> np.ndarray:
    return model(x, training=False).numpy()


class Turns(keras.callbacks.Callback):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._session.step_ended()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._session.epoch_ended()


def fit(session: Session, steps_per_execution: int = 1, compile: bool = False) -> int:
    """Keras takes tens of milliseconds to open an iterator, which would weigh on a short epoch, so one serves all."""
    model, batches, steps = session.make_model(), _batches(session), session.workload.steps
    model.compile(
        keras.optimizers.Adam(), _loss(session.workload), steps_per_execution=steps_per_execution, jit_compile=compile
    )
    if steps % steps_per_execution:  # On endless data, Keras would round the epoch up.
        batches, steps = batches.take(steps).apply(tf.data.experimental.assert_cardinality(steps)), None
    callbacks = [Turns(session)]
    model.fit(batches, epochs=session.epochs, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
    return int(model.optimizer.iterations)


def tape(session: Session) -> int:
    """The loop of TensorFlow's guides: a `tf.function` for the step, over a `tf.data.Dataset`."""
    model, batches = session.make_model(), iter(_batches(session))
    optimizer, loss_fn = keras.optimizers.Adam(), _loss(session.workload)
    optimizer.build(model.trainable_weights)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as recording:
            loss = loss_fn(y, model(x, training=True))
        optimizer.apply(recording.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for _ in range(session.epochs):
        for _ in range(session.workload.steps):
            step(*next(batches))
            session.step_ended()
        session.epoch_ended()
    return int(optimizer.iterations)


def xla_loop(session: Session, steps_per_execution: int) -> int:
    """One XLA program takes several steps, on batches that are indexed at once."""
    workload, arrays, rng = session.workload, session.arrays, np.random.default_rng(0)
    model, optimizer, loss_fn = session.make_model(), keras.optimizers.Adam(), _loss(workload)
    optimizer.build(model.trainable_weights)

    @tf.function(jit_compile=True)
    def steps(x: tf.Tensor, y: tf.Tensor) -> None:
        for at in tf.range(len(y)):
            with tf.GradientTape() as recording:
                loss = loss_fn(y[at], model(x[at], training=True))
            optimizer.apply(recording.gradient(loss, model.trainable_weights), model.trainable_weights)

    for _ in range(session.epochs):
        order = rng.permutation(len(arrays.y)).reshape(-1, workload.batch_size)
        for rows in np.split(order, range(steps_per_execution, len(order), steps_per_execution)):
            steps(minmax(arrays.x[rows]) if workload.images else arrays.x[rows], arrays.y[rows])
            session.step_ended()
        session.epoch_ended()
    return int(optimizer.iterations)


def _loss(workload: Workload) -> keras.losses.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=not workload.images)


def _batches(session: Session) -> tf.data.Dataset:
    """Endless epochs. Each batch is gathered whole from shuffled indices, as Keras does when it is given arrays."""
    workload, x, y = session.workload, tf.constant(session.arrays.x), tf.constant(session.arrays.y)
    shape = (workload.steps, workload.batch_size)
    orders = tf.data.Dataset.range(1).repeat().map(lambda _: tf.reshape(tf.random.shuffle(tf.range(len(y))), shape))
    data = orders.unbatch().map(lambda rows: (tf.gather(x, rows), tf.gather(y, rows)))
    return (data.map(_minmax) if workload.images else data).prefetch(tf.data.AUTOTUNE)


def _minmax(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    images = tf.cast(images, tf.float32)
    images -= tf.reduce_min(images, (1, 2, 3), keepdims=True)
    return images / tf.maximum(tf.reduce_max(images, (1, 2, 3), keepdims=True), 1e-7), labels
