"""One encoder and two heads, trained on two data sets: Fashion-MNIST, and the digits inside scikit-learn.

Each data set has a ds_id, which picks its ops and its head, and names its results, as in `accuracy|digits`. An epoch
takes the data sets one after the other, so epochs are kept short, or the encoder would forget the first task.
"""

import sys

import fe
from fe.dataset.data import fashion_mnist, skl_digits
from fe.op.numpyop.multivariate import Resize
from fe.op.numpyop.univariate import Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import ModelSaver
from fe.trace.metric import Accuracy


def torch_models():
    from torch import nn

    convolutions = [nn.Conv2d(1, 16, 4, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()]
    encoder = nn.Sequential(nn.Unflatten(1, (1, 28)), *convolutions, nn.Flatten(), nn.Linear(1152, 128), nn.ReLU())
    return [encoder, nn.Linear(128, 10), nn.Linear(128, 10)]


def keras_models():
    from keras import Input, Sequential, layers

    convolutions = [layers.Conv2D(16, 4, 2, activation="relu"), layers.Conv2D(32, 3, 2, activation="relu")]
    dense = [layers.Flatten(), layers.Dense(128, "relu")]
    encoder = Sequential([Input((28, 28)), layers.Reshape((28, 28, 1)), *convolutions, *dense])
    return [encoder, *(Sequential([Input((128,)), layers.Dense(10)]) for _ in range(2))]


def get_estimator(
    backend: str = "torch",
    epochs: int = 10,
    batch_size: int = 32,
    max_train_steps_per_epoch: int | None = 300,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/multi_task",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    models = {"torch": torch_models, "tf": keras_models}
    if backend not in models:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    fashion_train, fashion_eval = fashion_mnist.load_data(root_dir=data_dir)
    digits_train = skl_digits.load_data()
    digits_eval = digits_train.split(0.2, seed=seed, stratify="y")
    pipeline = fe.Pipeline(
        train_data={"digits": digits_train, "fashion": fashion_train},
        eval_data={"digits": digits_eval, "fashion": fashion_eval},
        batch_size=batch_size,
        ops=[Minmax(inputs="x", outputs="x"), Resize(28, 28, image_in="x", ds_id="digits")],
    )

    names = ["encoder", "digits_head", "fashion_head"]
    encoder, digits_head, fashion_head = fe.build(models[backend], ["adam"] * 3, model_name=names)
    network = fe.Network(
        [
            ModelOp(encoder, inputs="x", outputs="features"),
            ModelOp(digits_head, inputs="features", outputs="logits", ds_id="digits"),
            ModelOp(fashion_head, inputs="features", outputs="logits", ds_id="fashion"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
            UpdateOp(encoder, loss_name="ce"),
            UpdateOp(digits_head, loss_name="ce", ds_id="digits"),
            UpdateOp(fashion_head, loss_name="ce", ds_id="fashion"),
        ]
    )

    savers = [ModelSaver(model, save_dir, max_to_keep=1) for model in (encoder, digits_head, fashion_head)]
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=[Accuracy(true_key="y", pred_key="logits"), *savers],
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
