"""Adversarial training, which takes gradients in eval mode too."""

import fastestimator as fe
from fastestimator.dataset import NumpyDataset
from fastestimator.op.tensorop import Average
from fastestimator.op.tensorop.gradient import FGSM, Watch
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace.metric import Accuracy
from fixed import points, torch_mlp


def get_estimator(epochs=4, epsilon=0.2):
    pipeline = fe.Pipeline(
        NumpyDataset(points(16, seed=1)), NumpyDataset(points(32, seed=2)), batch_size=16, num_process=0
    )
    model = fe.build(model_fn=torch_mlp, optimizer_fn="adamax", model_name="mlp")
    network = fe.Network(
        ops=[
            Watch(inputs="x"),
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="base_ce"),
            FGSM(data="x", loss="base_ce", outputs="x_adverse", epsilon=epsilon),
            ModelOp(model=model, inputs="x_adverse", outputs="y_pred_adv"),
            CrossEntropy(inputs=("y_pred_adv", "y"), outputs="adv_ce"),
            Average(inputs=("base_ce", "adv_ce"), outputs="avg_ce"),
            UpdateOp(model=model, loss_name="avg_ce"),
        ]
    )
    traces = [Accuracy(true_key="y", pred_key="y_pred_adv", output_name="adversarial_accuracy")]
    return fe.Estimator(pipeline, network, epochs, traces=traces, log_steps=1, monitor_names=["base_ce", "adv_ce"])
