"""Contrastive pre-training (SimCLR; Chen et al., 2020) on Fashion-MNIST without its labels, then fine-tuning on a few.

`python contrastive.py` or `fe run contrastive.py` pre-trains an encoder, fine-tunes it with Freeze and EMA, and for a
baseline trains the same model on the same labels from scratch. `fe train contrastive.py --encoder_path FILE` does only
the fine-tuning. Each accuracy is that of the last epoch, on all 10,000 test images.

The defaults suit one CPU core. On a GPU, use `--width 64 --pretrain_epochs 100`.
"""

import sys

import numpy as np

import fe
from fe.backend import concat, matmul, reduce_sum, sparse_categorical_crossentropy, tensor_sqrt, transpose, where
from fe.dataset.data import fashion_mnist
from fe.op.numpyop import Batch
from fe.op.numpyop.meta import Sometimes
from fe.op.numpyop.multivariate import HorizontalFlip, RandomResizedCrop
from fe.op.numpyop.univariate import ExpandDims, RandomBrightnessContrast, RandomGamma, ToFloat
from fe.op.tensorop import TensorOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import EMA, Freeze, LRScheduler
from fe.trace.io import ModelSaver
from fe.trace.metric import Accuracy

FEATURES = 128


def torch_models(width: int):
    """The encoder, a projection head for pre-training, and a classifier that holds the encoder."""
    from torch import nn

    def block(before, after):
        return nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()

    encoder = nn.Sequential(
        *block(1, width),
        *block(width, 2 * width),
        *block(2 * width, 4 * width),
        nn.Flatten(),
        nn.Linear(4 * width * 4 * 4, FEATURES, bias=False),
        nn.BatchNorm1d(FEATURES),
        nn.ReLU(),
    )
    projector = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.ReLU(), nn.Linear(FEATURES, 64))
    return encoder, projector, nn.Sequential(encoder, nn.Linear(FEATURES, 10))


def tf_models(width: int):
    """As `torch_models`."""
    from keras import Input, Sequential, layers

    def block(layer):
        return layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()

    encoder = Sequential(
        [
            Input((28, 28, 1)),
            *block(layers.Conv2D(width, 3, strides=2, padding="same", use_bias=False)),
            *block(layers.Conv2D(2 * width, 3, strides=2, padding="same", use_bias=False)),
            *block(layers.Conv2D(4 * width, 3, strides=2, padding="same", use_bias=False)),
            layers.Flatten(),
            *block(layers.Dense(FEATURES, use_bias=False)),
        ]
    )
    projector = Sequential([Input((FEATURES,)), layers.Dense(FEATURES, "relu"), layers.Dense(64)])
    return encoder, projector, Sequential([encoder, layers.Dense(10)])


def make_models(backend: str, width: int):
    if backend not in ("torch", "tf"):
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")
    return (torch_models if backend == "torch" else tf_models)(width)


def view(key: str, backend: str) -> list:
    """Ops that write `x` to `key`, randomly altered in train mode."""
    return [
        ToFloat(inputs="x", outputs=key),
        RandomResizedCrop(28, 28, scale=(0.6, 1.0), image_in=key, mode="train"),
        Sometimes(HorizontalFlip(image_in=key, mode="train")),
        RandomGamma(inputs=key, outputs=key, gamma_limit=(40, 250), mode="train"),
        RandomBrightnessContrast(inputs=key, outputs=key, brightness_limit=0.1, contrast_limit=0.5, mode="train"),
        ExpandDims(inputs=key, outputs=key, axis=0 if backend == "torch" else -1),
    ]


class ContrastiveLoss(TensorOp):
    """NT-Xent: each view must pick the other view of its image out of all the views in the batch."""

    def __init__(self, inputs, outputs, batch_size: int, temperature: float = 0.5):
        super().__init__(inputs, outputs)
        self.temperature = temperature
        self.partner = np.roll(np.arange(2 * batch_size), batch_size)
        self.itself = np.eye(2 * batch_size, dtype=bool)

    def forward(self, data, state):
        z = concat(data)
        z = z / tensor_sqrt(reduce_sum(z * z, axis=1, keepdims=True))
        logits = where(self.itself, -1e9, matmul(z, transpose(z)) / self.temperature)
        return sparse_categorical_crossentropy(logits, self.partner, from_logits=True)


def pretrain(backend: str, width: int, epochs: int, data_dir: str | None, save_dir: str, max_steps: int | None) -> str:
    """Train the encoder without labels, and return the file of its weights."""
    train_data, _ = fashion_mnist.load_data(root_dir=data_dir)
    batch_size = 128
    ops = [*view("a", backend), *view("b", backend), Batch(batch_size, drop_last=True)]
    encoder, projector = fe.build(
        lambda: make_models(backend, width)[:2], ["adam", "adam"], model_name=["encoder", "projector"]
    )
    network = fe.Network(
        [
            ModelOp(encoder, inputs="a", outputs="features_a"),
            ModelOp(encoder, inputs="b", outputs="features_b"),
            ModelOp(projector, inputs="features_a", outputs="z_a"),
            ModelOp(projector, inputs="features_b", outputs="z_b"),
            ContrastiveLoss(inputs=("z_a", "z_b"), outputs="nt_xent", batch_size=batch_size),
            UpdateOp(encoder, loss_name="nt_xent"),
            UpdateOp(projector, loss_name="nt_xent"),
        ]
    )
    steps = epochs * (len(train_data) // batch_size)
    traces = [LRScheduler(model, lambda step: cosine_decay(step, steps, 3e-3)) for model in (encoder, projector)]
    pipeline = fe.Pipeline(train_data, ops=ops)
    fe.Estimator(pipeline, network, epochs, traces=traces, max_train_steps_per_epoch=max_steps).fit("pre-training")
    return fe.backend.save_model(encoder, save_dir)


def get_estimator(
    backend: str = "torch",
    encoder_path: str | None = None,
    labels: int = 50,
    epochs: int = 2,
    width: int = 16,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/contrastive",
    seed: int = 0,
) -> fe.Estimator:
    """Train a classifier on `labels` labelled images: from a pre-trained encoder, or without one from scratch."""
    fe.enable_deterministic(seed)
    train_data, eval_data = fashion_mnist.load_data(root_dir=data_dir)
    labelled = train_data.split(labels, seed=seed, stratify="y")
    pipeline = fe.Pipeline(labelled, eval_data, batch_size=50, ops=view("image", backend))

    def make_classifier():
        encoder, _, classifier = make_models(backend, width)
        if encoder_path:
            fe.backend.load_model(encoder, encoder_path)
        return classifier

    model = fe.build(make_classifier, "adam", model_name="fine_tuned" if encoder_path else "from_scratch")
    network = fe.Network(
        [
            ModelOp(model, inputs="image", outputs="logits"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
            UpdateOp(model, loss_name="ce"),
        ]
    )

    traces = [Accuracy(true_key="y", pred_key="logits"), EMA(model, decay=0.98), ModelSaver(model, save_dir)]
    if encoder_path:  # The new head learns first, so that its early gradients do not spoil the encoder.
        traces.append(Freeze(model, layers=0, until_epoch=1))
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        train_steps_per_epoch=250,
        traces=traces,
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


def fastestimator_run(
    backend: str = "torch",
    labels: int = 50,
    pretrain_epochs: int = 3,
    epochs: int = 2,
    width: int = 16,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/contrastive",
    seed: int = 0,
) -> dict[str, fe.summary.Summary]:
    """Pre-train, then compare fine-tuning with training from scratch."""
    fe.enable_deterministic(seed)
    encoder_path = pretrain(backend, width, pretrain_epochs, data_dir, save_dir, max_train_steps_per_epoch)
    limits = max_train_steps_per_epoch, max_eval_steps_per_epoch
    runs = {
        name: get_estimator(backend, path, labels, epochs, width, *limits, data_dir, save_dir, seed).fit(name)
        for name, path in (("from scratch", None), ("pre-trained", encoder_path))
    }
    for name, run in runs.items():
        print(f"{name}: accuracy {[*run.history['eval']['accuracy'].values()][-1]:.1%} with {labels} labels")
    return runs


if __name__ == "__main__":
    sys.exit(fe.cli.main(["run", __file__, *sys.argv[1:]]))
