"""NumpyOps of its own, with one key and with several, beside built-in ones."""

import fastestimator as fe
import numpy as np
from fastestimator.dataset import NumpyDataset
from fastestimator.op.numpyop import Delete, LambdaOp, NumpyOp
from fastestimator.op.numpyop.univariate.onehot import Onehot
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fixed import points, torch_mlp


class Scale(NumpyOp):
    def __init__(self, factor, inputs, outputs, mode=None):
        super().__init__(inputs=inputs, outputs=outputs, mode=mode)
        self.factor = factor

    def forward(self, data, state):
        return data * np.float32(self.factor if state["mode"] == "train" else 1)


class Halves(NumpyOp):
    def forward(self, data, state):
        (x,) = data
        return [x[:2], x[2:]]


def get_estimator(epochs=4):
    pipeline = fe.Pipeline(
        train_data=NumpyDataset(points(16, seed=1)),
        eval_data=NumpyDataset(points(32, seed=2)),
        batch_size=16,
        ops=[
            Scale(1.5, inputs="x", outputs="x"),
            Halves(inputs=["x"], outputs=["left", "right"]),
            LambdaOp(fn=lambda a, b: np.concatenate([a, b, a * b]), inputs=("left", "right"), outputs="x"),
            Onehot(inputs="y", outputs="y", num_classes=3, label_smoothing=0.2, mode="train"),
            Delete(keys=["left", "right"]),
        ],
        num_process=0,
    )
    model = fe.build(model_fn=lambda: torch_mlp(inputs=6), optimizer_fn="rmsprop", model_name="mlp")
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    return fe.Estimator(pipeline=pipeline, network=network, epochs=epochs, log_steps=1)
