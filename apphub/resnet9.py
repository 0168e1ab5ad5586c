"""ResNet9 on Fashion-MNIST, with random crops, flips, cutout and MixUp.

The defaults suit one CPU core: a quarter of the usual width, and few epochs. On a GPU, use `--width 64 --epochs 24`.
"""

import sys

import fe
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.meta import Sometimes
from fe.op.numpyop.multivariate import HorizontalFlip, PadIfNeeded, RandomCrop
from fe.op.numpyop.univariate import CoarseDropout, ExpandDims, Onehot, ToFloat
from fe.op.tensorop.augmentation import MixUpBatch
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler
from fe.trace.io import ModelSaver
from fe.trace.metric import Accuracy


def make_model(backend: str, width: int):
    if backend == "torch":
        return fe.architecture.pytorch.ResNet9((1, 28, 28), width=width)
    return fe.architecture.tensorflow.ResNet9((28, 28, 1), width=width)


def get_estimator(
    backend: str = "torch",
    epochs: int = 2,
    batch_size: int = 64,
    width: int = 16,
    mixup_alpha: float = 0.2,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/resnet9",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    if backend not in ("torch", "tf"):
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, eval_data = fashion_mnist.load_data(root_dir=data_dir)
    pipeline = fe.Pipeline(
        train_data,
        eval_data,
        batch_size=batch_size,
        ops=[
            PadIfNeeded(30, 30, border_mode="constant", value=0, image_in="x", mode="train"),
            RandomCrop(28, 28, image_in="x", mode="train"),
            Sometimes(HorizontalFlip(image_in="x", mode="train")),
            Sometimes(CoarseDropout(inputs="x", outputs="x", max_holes=1, mode="train")),
            ToFloat(inputs="x", outputs="x"),
            ExpandDims(inputs="x", outputs="x", axis=0 if backend == "torch" else -1),
            Onehot(inputs="y", outputs="y", num_classes=10, mode="train"),  # MixUp blends the labels too.
        ],
    )

    model = fe.build(lambda: make_model(backend, width), "adam", model_name="resnet9")
    network = fe.Network(
        [
            MixUpBatch(inputs=("x", "y"), outputs=("x", "y"), alpha=mixup_alpha),
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )

    steps = epochs * -(-len(train_data) // batch_size)
    traces = [
        Accuracy(true_key="y", pred_key="y_pred"),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=3e-3)),
        ModelSaver(model, save_dir, max_to_keep=1),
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
