"""Several data sets in each mode, with ops for some of them and metrics for each."""

import fastestimator as fe
from fastestimator.dataset import NumpyDataset
from fastestimator.op.numpyop import LambdaOp
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace.metric import Accuracy
from fixed import keras_mlp, points


def get_estimator(epochs=3):
    pipeline = fe.Pipeline(
        train_data={"near": NumpyDataset(points(16, seed=1)), "far": NumpyDataset(points(16, seed=2))},
        eval_data={"near": NumpyDataset(points(32, seed=3)), "far": NumpyDataset(points(32, seed=4))},
        test_data={"other": NumpyDataset(points(16, seed=5))},
        batch_size=16,
        ops=[
            LambdaOp(fn=lambda x: x + 2, inputs="x", outputs="x", ds_id="far"),
            LambdaOp(fn=lambda x: x / 2, inputs="x", outputs="x", ds_id="!near"),
        ],
        num_process=0,
    )
    model = fe.build(model_fn=keras_mlp, optimizer_fn="adam", model_name="mlp")
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs, traces=Accuracy(true_key="y", pred_key="y_pred"), log_steps=1)
