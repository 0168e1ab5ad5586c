"""A DCGAN (Radford, Metz and Chintala, 2016) learns to draw Fashion-MNIST items.

A GAN's losses say little about its pictures, so each epoch scores them against held-out real ones. See `Coverage`.

The defaults suit one CPU core. On a GPU, use `--width 64 --epochs 50`.
"""

import sys

import numpy as np
from sklearn.metrics import pairwise_distances

import fe
from fe.dataset.data import fashion_mnist
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.univariate import ExpandDims, ToFloat
from fe.op.tensorop import TensorOp
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA
from fe.trace.io import ImageSaver, ModelSaver
from fe.trace.metric import Metric

NOISE = 64


def torch_models(width: int):
    from torch import nn

    generator = nn.Sequential(
        nn.Linear(NOISE, 2 * width * 7 * 7, bias=False),
        nn.Unflatten(1, (2 * width, 7, 7)),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
        nn.Sigmoid(),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 1),
    )
    return generator, discriminator


def tf_models(width: int):
    from keras import Input, Sequential, layers

    generator = Sequential(
        [
            Input((NOISE,)),
            layers.Dense(7 * 7 * 2 * width, use_bias=False),
            layers.Reshape((7, 7, 2 * width)),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2DTranspose(width, 4, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="sigmoid"),
        ]
    )
    discriminator = Sequential(
        [
            Input((28, 28, 1)),
            layers.Conv2D(width, 4, strides=2, padding="same"),
            layers.LeakyReLU(0.2),
            layers.Conv2D(2 * width, 4, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.LeakyReLU(0.2),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    return generator, discriminator


def torch_adam(params):
    import torch

    return torch.optim.Adam(params, 2e-3, betas=(0.5, 0.999))


def tf_adam():
    import keras

    return keras.optimizers.Adam(2e-3, beta_1=0.5)


class Losses(TensorOp):
    """The generator wants its pictures taken for real. The discriminator wants to tell the two apart."""

    def forward(self, data, state):
        def loss(logits, target):
            return fe.backend.binary_crossentropy(logits, target * fe.backend.ones_like(logits), from_logits=True)

        real, fake = data
        return loss(fake, 1), loss(real, 1) + loss(fake, 0)


class Coverage(Metric):
    """The share of real pictures that have a generated one nearer than their 5th real neighbour (Naeem et al., 2020).

    Noise scores 0, a generator that draws few kinds of item scores little, and a perfect one about 0.97. Distances are
    between pixels, so it does not see every flaw that an eye does.
    """

    higher_is_better = True

    def measure(self, data):
        real, fake = (list(fe.util.to_number(data[key]).reshape(-1, 28 * 28).copy()) for key in self.inputs)
        return {"real": real, "fake": fake}

    def result(self, state):
        radius = np.partition(pairwise_distances(state["real"]), 5)[:, 5]
        return np.mean(pairwise_distances(state["real"], state["fake"]).min(1) < radius)


class Sheet(Trace):
    """An epoch's first generated pictures, in rows of 8."""

    def on_batch_end(self, data):
        if self.system.batch_idx == 1:
            self.pictures = np.resize(fe.util.to_number(data["fake"]), (4, 8, 28, 28))

    def on_epoch_end(self, data):
        data.write_without_log("samples", self.pictures.swapaxes(1, 2).reshape(4 * 28, 8 * 28))


def get_estimator(
    backend: str = "torch",
    epochs: int = 2,
    batch_size: int = 64,
    width: int = 16,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/dcgan",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    if backend not in ("torch", "tf"):
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, test_data = fashion_mnist.load_data(root_dir=data_dir)
    pipeline = fe.Pipeline(
        train_data,
        test_data.split(range(2000)),  # Coverage compares every pair.
        batch_size=batch_size,
        ops=[
            ToFloat(inputs="x", outputs="x"),
            ExpandDims(inputs="x", outputs="x", axis=0 if backend == "torch" else -1),
            LambdaOp(lambda: np.random.normal(size=NOISE).astype("float32"), outputs="z"),
        ],
    )

    models, adam = (torch_models, torch_adam) if backend == "torch" else (tf_models, tf_adam)
    generator, discriminator = fe.build(lambda: models(width), [adam, adam], model_name=["generator", "discriminator"])
    network = fe.Network(
        [
            ModelOp(generator, inputs="z", outputs="fake"),
            ModelOp(discriminator, inputs="x", outputs="real_score"),
            ModelOp(discriminator, inputs="fake", outputs="fake_score"),
            Losses(inputs=("real_score", "fake_score"), outputs=("g_loss", "d_loss")),
            UpdateOp(generator, loss_name="g_loss"),
            UpdateOp(discriminator, loss_name="d_loss"),
        ]
    )

    traces = [
        EMA(generator, decay=0.99),  # A generator's weights circle, and their average draws better.
        Coverage(inputs=("x", "fake"), outputs="coverage"),
        Sheet(inputs="fake", outputs="samples", mode="eval"),
        ImageSaver("samples", save_dir),
        ModelSaver(generator, save_dir, max_to_keep=1),
    ]
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=traces,
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
