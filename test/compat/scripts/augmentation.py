"""Random augmentation, shuffled batches and a random split. Its losses differ from run to run."""

import fastestimator as fe
from fastestimator.architecture.pytorch.lenet import LeNet
from fastestimator.dataset import NumpyDataset
from fastestimator.op.numpyop.meta import OneOf, Sometimes
from fastestimator.op.numpyop.multivariate import HorizontalFlip, PadIfNeeded, RandomCrop
from fastestimator.op.numpyop.univariate import Blur, ChannelTranspose, CoarseDropout, Normalize
from fastestimator.op.tensorop.loss import CrossEntropy
from fastestimator.op.tensorop.model import ModelOp, UpdateOp
from fastestimator.trace.metric import Accuracy
from fixed import images


def get_estimator(epochs=2):
    train_data = NumpyDataset(images(64, seed=1, shape=(18, 18, 3)))
    eval_data = train_data.split(0.25)
    pipeline = fe.Pipeline(
        train_data=train_data,
        eval_data=eval_data,
        batch_size=16,
        ops=[
            PadIfNeeded(min_height=20, min_width=20, image_in="x", image_out="x", mode="train"),
            RandomCrop(18, 18, image_in="x", image_out="x", mode="train"),
            Sometimes(HorizontalFlip(image_in="x", image_out="x", mode="train")),
            OneOf(
                Blur(inputs="x", outputs="x", mode="train"),
                CoarseDropout(inputs="x", outputs="x", mode="train", max_holes=1),
            ),
            Normalize(inputs="x", outputs="x", mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25)),
            ChannelTranspose(inputs="x", outputs="x"),
        ],
        num_process=0,
    )
    model = fe.build(
        model_fn=lambda: LeNet(input_shape=(3, 18, 18), classes=3), optimizer_fn="adam", model_name="lenet"
    )
    network = fe.Network(
        ops=[
            ModelOp(model=model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model=model, loss_name="ce"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs, traces=Accuracy(true_key="y", pred_key="y_pred"), log_steps=1)
