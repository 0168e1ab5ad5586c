"""A UNet finds the footwear in pictures of 16 Fashion-MNIST items. It trains on crops, and predicts by sliding windows.

The pictures are mosaics, and their masks are derived, not drawn: a pixel counts if its item is a sandal, a sneaker or a
boot, and it is brighter than a threshold. `threshold_dice` is the baseline: the score of that threshold alone.

The defaults suit one CPU core. On a GPU, use `--width 64 --epochs 30`.
"""

import sys

import numpy as np

import fe
from fe.dataset import NumpyDataset
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.multivariate import RandomCrop
from fe.op.numpyop.univariate import Binarize, ExpandDims, ToFloat
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.slicer import MeanUnslicer, SlidingSlicer
from fe.trace.adapt import LRScheduler
from fe.trace.io import BatchDisplay, BestModelSaver, GridDisplay
from fe.trace.metric import Dice

FOOTWEAR, THRESHOLD = (5, 7, 9), 0.1
WINDOW, STRIDE = 48, 32


def mosaics(data: NumpyDataset) -> NumpyDataset:
    """Each 16 items as one picture of 112 by 112, with the mask of its footwear."""
    images, labels = np.asarray(data["x"]), np.asarray(data["y"])
    masks = (images > 255 * THRESHOLD) & np.isin(labels, FOOTWEAR)[:, None, None]
    x, mask = (tiles.reshape(-1, 4, 4, 28, 28).swapaxes(2, 3).reshape(-1, 112, 112) for tiles in (images, masks))
    return NumpyDataset({"x": x, "mask": mask.astype("uint8")})


def make_model(backend: str, width: int):
    if backend == "torch":
        return fe.architecture.pytorch.UNet((1, WINDOW, WINDOW), width=width)
    return fe.architecture.tensorflow.UNet((WINDOW, WINDOW, 1), width=width)


def get_estimator(
    backend: str = "torch",
    epochs: int = 3,
    batch_size: int = 8,
    width: int = 8,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/unet",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    if backend not in ("torch", "tf"):
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, eval_data = map(mosaics, fashion_mnist.load_data(root_dir=data_dir))
    pipeline = fe.Pipeline(
        train_data,
        eval_data,
        batch_size=batch_size,
        ops=[
            RandomCrop(WINDOW, WINDOW, image_in="x", mask_in="mask", mode="train"),
            ToFloat(inputs="x", outputs="x"),
            ExpandDims(inputs=("x", "mask"), outputs=("x", "mask"), axis=0 if backend == "torch" else -1),
            Binarize(THRESHOLD, inputs="x", outputs="bright", mode="eval"),
        ],
    )

    model = fe.build(lambda: make_model(backend, width), "adam", model_name="unet")
    window, strides = ((-1, -1, n, n) if backend == "torch" else (-1, n, n, -1) for n in (WINDOW, STRIDE))
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="pred"),
            CrossEntropy(inputs=("pred", "mask"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ],
        slicers=[
            SlidingSlicer(window, strides, slice=("x", "mask"), unslice="pred", mode="eval"),
            MeanUnslicer("ce", mode="eval"),
        ],
    )

    steps = epochs * -(-len(train_data) // batch_size)
    columns = [
        BatchDisplay(image="x", title="Input"),
        BatchDisplay(image="x", masks="mask", title="Derived mask"),
        BatchDisplay(image="x", masks="pred", mask_threshold=0.5, title="Prediction"),
    ]
    traces = [
        Dice(true_key="mask", pred_key="pred", output_name="dice"),
        Dice(true_key="mask", pred_key="bright", output_name="threshold_dice"),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=2e-3)),
        BestModelSaver(model, save_dir, metric="dice"),
        GridDisplay(columns, batch_limit=2, save_dir=save_dir, title="masks", mode="eval"),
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
