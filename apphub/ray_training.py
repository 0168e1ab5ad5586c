"""Train on Ray's workers: one argument, `strategy`, is all that changes. It needs the `ray` extra.

The batch size is that of all workers together, so the result is the same with any number of them. `--workers 0` trains
in this process, and `--address auto` on a running cluster. The data are the digits inside scikit-learn. A model this
small gains no speed from workers.
"""

import sys

import fe
from fe.dataset.data import skl_digits
from fe.distribute import Ray
from fe.op.numpyop.univariate import Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import BestModelSaver
from fe.trace.metric import Accuracy


def torch_model():
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def keras_model():
    from keras import Input, Sequential, layers

    return Sequential([Input((8, 8)), layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(10)])


def get_estimator(
    backend: str = "torch",
    workers: int = 2,
    address: str | None = None,
    epochs: int = 15,
    batch_size: int = 64,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/ray_training",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    models = {"torch": torch_model, "tf": keras_model}
    if backend not in models:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data = skl_digits.load_data()
    eval_data = train_data.split(0.2, seed=seed, stratify="y")
    pipeline = fe.Pipeline(train_data, eval_data, batch_size=batch_size, ops=Minmax(inputs="x", outputs="x"))

    model = fe.build(models[backend], "adam", model_name="mlp")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="logits"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=[Accuracy(true_key="y", pred_key="logits"), BestModelSaver(model, save_dir, metric="accuracy")],
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
        strategy=Ray(workers, address=address) if workers or address else None,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
