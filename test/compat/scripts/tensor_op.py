"""TensorOps of its own on TensorFlow: one that is built, one that uses the tape, and a loss."""

import fastestimator as fe
import tensorflow as tf
from fastestimator.backend._get_gradient import get_gradient
from fastestimator.backend._reduce_mean import reduce_mean
from fastestimator.dataset import NumpyDataset
from fastestimator.op.tensorop import LambdaOp
from fastestimator.op.tensorop.gradient import Watch
from fastestimator.op.tensorop.loss.loss import LossOp
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.op.tensorop.tensorop import TensorOp
from fixed import keras_mlp, points


class Shift(TensorOp):
    def build(self, framework, device=None):
        self.offset = tf.constant({"tf": 0.25}[framework])

    def forward(self, data, state):
        return data - self.offset


class SquaredError(LossOp):
    def forward(self, data, state):
        y_pred, y = data
        return reduce_mean(tf.square(y_pred - tf.one_hot(y, 3)))


class GradientPenalty(TensorOp):
    def forward(self, data, state):
        x, y_pred = data
        gradient = get_gradient(y_pred, x, higher_order=True, tape=state["tape"])
        return reduce_mean(tf.square(gradient))


def get_estimator(epochs=4):
    pipeline = fe.Pipeline(
        NumpyDataset(points(16, seed=1)), NumpyDataset(points(32, seed=2)), batch_size=16, num_process=0
    )
    model = fe.build(model_fn=lambda: keras_mlp(softmax=False), optimizer_fn="sgd", model_name="mlp")
    network = fe.Network(
        ops=[
            Shift(inputs="x", outputs="x"),
            Watch(inputs="x", mode="train"),
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            SquaredError(inputs=("y_pred", "y"), outputs="loss"),
            GradientPenalty(inputs=("x", "y_pred"), outputs="penalty", mode="train"),
            LambdaOp(
                fn=lambda loss, penalty: loss + 2 * penalty, inputs=("loss", "penalty"), outputs="loss", mode="train"
            ),
            UpdateOp(model=model, loss_name="loss"),
        ]
    )
    return fe.Estimator(pipeline=pipeline, network=network, epochs=epochs, log_steps=1, monitor_names="penalty")
