"""The classic example: LeNet, a metric, a saver and a cosine learning rate."""

import tempfile

import fastestimator as fe
from fastestimator.architecture.pytorch import LeNet
from fastestimator.dataset.numpy_dataset import NumpyDataset
from fastestimator.op.numpyop.univariate import ExpandDims, Minmax
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.schedule import cosine_decay
from fastestimator.trace.adapt import LRScheduler
from fastestimator.trace.io import BestModelSaver
from fastestimator.trace.metric import Accuracy
from fixed import images, with_weights


def get_estimator(epochs=2, save_dir=None):
    eval_data = NumpyDataset(images(48, seed=2))
    test_data = eval_data.split(range(24))
    pipeline = fe.Pipeline(
        train_data=NumpyDataset(images(24, seed=1)),
        eval_data=eval_data,
        test_data=test_data,
        batch_size=24,
        ops=[ExpandDims(inputs="x", outputs="x", axis=0), Minmax(inputs="x", outputs="x")],
        num_process=0,
    )
    model = fe.build(
        model_fn=lambda: with_weights(LeNet((1, 18, 18), 3), scale=0.08), optimizer_fn="adam", model_name="lenet"
    )
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    traces = [
        Accuracy(true_key="y", pred_key="y_pred"),
        BestModelSaver(model=model, save_dir=save_dir or tempfile.mkdtemp(), metric="accuracy", save_best_mode="max"),
        LRScheduler(model=model, lr_fn=lambda step: cosine_decay(step, cycle_length=8, init_lr=1e-3)),
    ]
    return fe.Estimator(pipeline, network, epochs=epochs, traces=traces, train_steps_per_epoch=3, log_steps=1)
