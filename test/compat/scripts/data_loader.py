"""Small batches in a fixed order from a torch DataLoader, with merged gradients and weight decay."""

import fastestimator as fe
from fastestimator.op.tensorop.loss import L2Regularizaton, MeanSquaredError
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace.adapt import LRScheduler
from fixed import points, torch_mlp
from torch.utils.data import DataLoader


def loader(seed):
    return DataLoader([{"x": x, "y": x[:2] * x[2:]} for x in points(32, seed)["x"]], batch_size=8)


def get_estimator(epochs=3):
    model = fe.build(model_fn=lambda: torch_mlp(outputs=2, softmax=False), optimizer_fn="sgd", model_name="mlp")
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            MeanSquaredError(inputs=("y_pred", "y"), outputs="mse"),
            L2Regularizaton(inputs="mse", outputs="total", model=model, beta=0.05),
            UpdateOp(model=model, loss_name="total", merge_grad=2),
        ]
    )
    traces = LRScheduler(model=model, lr_fn=lambda epoch: 0.2 / epoch)
    return fe.Estimator(fe.Pipeline(loader(1), loader(2)), network, epochs, 4, 4, traces, log_steps=1)
