"""Iterative refinement with Repeat, While and Fuse: fill in a square that is cut out of Fashion-MNIST's images.

The model sees only 3 pixels in each direction, so one pass cannot reach the middle of the hole. Training takes a fixed
number of passes, with gradients through all of them, and a penalty on the last one's change teaches the model to
settle. Evaluation goes on until the picture stops changing.
"""

import sys

import numpy as np

import fe
from fe.backend import abs, reduce_mean, zeros_like
from fe.dataset.data import fashion_mnist
from fe.op.numpyop import NumpyOp
from fe.op.numpyop.univariate import ToFloat
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Fuse, Repeat, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler
from fe.trace.io import BatchDisplay, BestModelSaver, GridDisplay

WIDTH = 16


def torch_model():
    import torch
    from torch import nn

    class Refiner(nn.Sequential):
        def forward(self, guess, hole):
            return super().forward(torch.stack([guess, hole], 1))[:, 0]

    first, second, last = (nn.Conv2d(*sizes, 3, padding="same") for sizes in [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)])
    return Refiner(first, nn.ReLU(), second, nn.ReLU(), last, nn.Sigmoid())


def keras_model():
    import keras

    inputs = [keras.Input((28, 28)), keras.Input((28, 28))]
    x = keras.ops.stack(inputs, -1)
    for width, activation in [(WIDTH, "relu"), (WIDTH, "relu"), (1, "sigmoid")]:
        x = keras.layers.Conv2D(width, 3, padding="same", activation=activation)(x)
    return keras.Model(inputs, x[..., 0])


class CutHole(NumpyOp):
    """Gives the image without a square of 14 pixels, and the square's mask."""

    def forward(self, data, state):
        top, left = np.random.randint(2, 13, size=2)
        hole = np.zeros_like(data)
        hole[top : top + 14, left : left + 14] = 1
        return data * (1 - hole), hole


class Paste(TensorOp):
    """Pastes the model's proposal into the hole, measures the change, and counts the pass."""

    def forward(self, data, state):
        guess, proposal, hole, passes = data
        change = (proposal - guess) * hole
        return guess + change, reduce_mean(abs(change)), passes + 1


def get_estimator(
    backend: str = "torch",
    epochs: int = 1,
    batch_size: int = 16,
    passes: int = 5,
    penalty: float = 0.2,
    tolerance: float = 0.004,
    max_train_steps_per_epoch: int | None = 600,
    max_eval_steps_per_epoch: int | None = 125,
    data_dir: str | None = None,
    save_dir: str = "runs/refinement",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    models = {"torch": torch_model, "tf": keras_model}
    if backend not in models:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, eval_data = fashion_mnist.load_data(root_dir=data_dir)
    ops = [ToFloat(inputs="x", outputs="x"), CutHole(inputs="x", outputs=("cut", "hole"))]
    pipeline = fe.Pipeline(train_data, eval_data, batch_size=batch_size, ops=ops)

    model = fe.build(models[backend], "adam", model_name="refiner")

    def refine(mode):
        propose = ModelOp(model, inputs=("guess", "hole"), outputs="proposal", mode=mode)
        paste = Paste(("guess", "proposal", "hole", "passes"), ("guess", "change", "passes"), mode=mode)
        return Fuse([propose, paste])

    network = fe.Network(
        [
            LambdaOp(lambda cut: (cut, zeros_like(reduce_mean(cut))), inputs="cut", outputs=("guess", "passes")),
            Repeat(refine("train"), passes),
            refine("!train"),
            While(refine("!train"), lambda change: change > tolerance, max_iter=2 * passes),
            MeanSquaredError(inputs=("guess", "x"), outputs="mse"),
            LambdaOp(lambda mse, change: mse + penalty * change, inputs=("mse", "change"), outputs="loss"),
            UpdateOp(model, loss_name="loss"),
        ]
    )

    steps = epochs * (max_train_steps_per_epoch or -(-len(train_data) // batch_size))
    titles = {"cut": "input", "guess": "filled in", "x": "original"}
    columns = [BatchDisplay(image=key, title=title) for key, title in titles.items()]
    traces = [
        GridDisplay(columns, batch_limit=3, save_dir=save_dir, title="filled", mode="eval"),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=1e-2)),
        BestModelSaver(model, save_dir, metric="mse"),
    ]
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=traces,
        monitor_names=("mse", "passes"),
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
