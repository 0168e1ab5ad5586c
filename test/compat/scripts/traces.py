"""Traces of its own, listed out of order, of which one reads the other and stops the run."""

import fastestimator as fe
import numpy as np
from fastestimator.dataset import NumpyDataset
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace.metric import MCC
from fastestimator.trace.trace import Trace
from fastestimator.util.data import Data
from fastestimator.util.util import to_number
from fixed import points, torch_mlp


class Confidence(Trace):
    def __init__(self):
        super().__init__(inputs=("y_pred", "y"), outputs="confidence", mode=("eval", "test"))

    def on_epoch_begin(self, data: Data):
        self.values = []

    def on_batch_end(self, data: Data):
        y_pred, y = data["y_pred"].numpy(), to_number(data["y"])
        self.values.extend(y_pred[np.arange(len(y)), y])

    def on_epoch_end(self, data: Data):
        data.write_with_log("confidence", float(np.mean(self.values)))


class Doubt(Trace):
    def on_epoch_end(self, data: Data):
        data.write_with_log(self.outputs[0], (1 - data["confidence"]) * self.system.global_step)
        if self.system.epoch_idx == 3:
            self.system.stop_training = True


def get_estimator(epochs=10):
    pipeline = fe.Pipeline(
        NumpyDataset(points(16, seed=1)), NumpyDataset(points(32, seed=2)), batch_size=16, num_process=0
    )
    model = fe.build(model_fn=torch_mlp, optimizer_fn="adagrad", model_name="mlp")
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    traces = [
        Doubt(inputs="confidence", outputs="doubt", mode="eval"),
        Confidence(),
        MCC(true_key="y", pred_key="y_pred"),
    ]
    return fe.Estimator(pipeline, network, epochs, train_steps_per_epoch=2, traces=traces, log_steps=1)
