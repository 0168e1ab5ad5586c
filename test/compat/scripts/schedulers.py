"""Schedulers of the data, the batch size, the ops, the optimizer and a trace."""

import fastestimator as fe
import torch
from fastestimator.dataset import NumpyDataset
from fastestimator.op.numpyop import LambdaOp
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.schedule import EpochScheduler, RepeatScheduler
from fastestimator.trace.metric import Accuracy
from fixed import points, torch_mlp


def get_estimator(epochs=5):
    pipeline = fe.Pipeline(
        train_data=EpochScheduler({1: NumpyDataset(points(8, seed=1)), 3: NumpyDataset(points(16, seed=3))}),
        eval_data=NumpyDataset(points(32, seed=2)),
        batch_size=EpochScheduler({1: 8, 3: 16}),
        ops=[RepeatScheduler([LambdaOp(fn=lambda x: x * 2, inputs="x", outputs="x", mode="train"), None])],
        num_process=0,
    )
    optimizer = EpochScheduler({1: "adam", 4: lambda params: torch.optim.SGD(params, lr=0.3, momentum=0.9)})
    model = fe.build(model_fn=torch_mlp, optimizer_fn=optimizer, model_name="mlp")
    losses = {
        1: CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
        2: CrossEntropy(inputs=("y_pred", "y"), outputs="ce", class_weights={0: 2.0, 2: 0.5}),
    }
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            EpochScheduler(losses),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    traces = [EpochScheduler({2: Accuracy(true_key="y", pred_key="y_pred"), 5: None})]
    return fe.Estimator(pipeline, network, epochs, train_steps_per_epoch=2, traces=traces, log_steps=1)
