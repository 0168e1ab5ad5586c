"""A variational autoencoder (Kingma and Welling, 2014) on Fashion-MNIST, thresholded to black and white.

`neg_elbo` bounds the negative log-likelihood of a picture from above, in nats: lower is better. The baseline,
`independent_nll`, is that of a model which knows only how often each pixel is white.

The defaults suit one CPU core. For a tighter bound, use `--width 1024 --epochs 100`.
"""

import sys

import numpy as np

import fe
from fe.backend import binary_crossentropy, exp, random_normal_like, reduce_mean, reduce_sum
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.univariate import Binarize
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler
from fe.trace.io import BatchDisplay, GridDisplay, ModelSaver
from fe.trace.metric import Metric

LATENT, PIXELS, THRESHOLD = 16, 28 * 28, 64


def torch_models(width: int):
    from torch import nn

    def hidden(inputs):
        return nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()

    encoder = nn.Sequential(nn.Flatten(), *hidden(PIXELS), nn.Linear(width, 2 * LATENT))
    decoder = nn.Sequential(*hidden(LATENT), nn.Linear(width, PIXELS), nn.Sigmoid(), nn.Unflatten(1, (28, 28)))
    return encoder, decoder


def tf_models(width: int):
    from keras import Input, Sequential, layers

    def hidden():
        return layers.Dense(width, "relu"), layers.Dense(width, "relu")

    encoder = Sequential([Input((28, 28)), layers.Flatten(), *hidden(), layers.Dense(2 * LATENT)])
    decoder = Sequential([Input((LATENT,)), *hidden(), layers.Dense(PIXELS, "sigmoid"), layers.Reshape((28, 28))])
    return encoder, decoder


class Sample(TensorOp):
    """A code from the encoder's Gaussian, and that Gaussian's KL divergence from the prior."""

    def forward(self, data, state):
        mean, log_var = data[:, :LATENT], data[:, LATENT:]
        z = mean + exp(log_var / 2) * random_normal_like(mean)
        return z, reduce_mean(reduce_sum(mean**2 + exp(log_var) - log_var - 1, axis=1)) / 2


class NegativeELBO(TensorOp):
    def forward(self, data, state):
        reconstruction, x, kl = data
        return PIXELS * binary_crossentropy(reconstruction, x) + kl


class IndependentNLL(Metric):
    def __init__(self, train_images: np.ndarray):
        super().__init__(inputs="x", outputs="independent_nll")
        self.white = ((train_images >= THRESHOLD).sum(0) + 1) / (len(train_images) + 2)

    def measure(self, data):
        x = fe.util.to_number(data["x"])
        return {"nats": -np.log(np.where(x, self.white, 1 - self.white)).sum(), "total": len(x)}

    def result(self, state):
        return state["nats"] / state["total"]


def get_estimator(
    backend: str = "torch",
    epochs: int = 15,
    batch_size: int = 100,
    width: int = 256,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/vae",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    if backend not in ("torch", "tf"):
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, eval_data = fashion_mnist.load_data(root_dir=data_dir)
    pipeline = fe.Pipeline(train_data, eval_data, batch_size=batch_size, ops=Binarize(THRESHOLD, "x", "x"))

    models = torch_models if backend == "torch" else tf_models
    encoder, decoder = fe.build(lambda: models(width), ["adam", "adam"], model_name=["encoder", "decoder"])
    network = fe.Network(
        [
            ModelOp(encoder, inputs="x", outputs="gaussian"),
            Sample(inputs="gaussian", outputs=("z", "kl")),
            ModelOp(decoder, inputs="z", outputs="reconstruction"),
            NegativeELBO(inputs=("reconstruction", "x", "kl"), outputs="neg_elbo"),
            UpdateOp(encoder, loss_name="neg_elbo"),
            UpdateOp(decoder, loss_name="neg_elbo"),
            LambdaOp(random_normal_like, inputs="z", outputs="prior", mode="eval"),
            ModelOp(decoder, inputs="prior", outputs="sample", mode="eval"),
        ]
    )

    steps = epochs * -(-len(train_data) // batch_size)
    titles = {"x": "Input", "reconstruction": "Reconstruction", "sample": "Drawn from the prior"}
    columns = [BatchDisplay(image=key, title=title) for key, title in titles.items()]
    traces = [
        IndependentNLL(np.asarray(train_data["x"])),
        GridDisplay(columns, batch_limit=4, frequency=f"{epochs}e", save_dir=save_dir, title="samples", mode="eval"),
    ]
    for model in (encoder, decoder):
        traces.append(LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=2e-3)))
        traces.append(ModelSaver(model, save_dir, max_to_keep=1))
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
