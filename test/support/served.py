"""Estimators to predict with and to export, and code that a bundle has to import.

To store the bundles of a new format: python test/support/served.py test/stored/bundles
"""

import collections
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from tiny import mlp

import fe
from fe._inference.archive import FORMAT
from fe.dataset import LabeledDirDataset
from fe.op.numpyop import NumpyOp
from fe.op.numpyop.multivariate import HorizontalFlip, Resize
from fe.op.numpyop.univariate import ChannelTranspose, Normalize, Onehot, ReadImage
from fe.op.tensorop import Argmax, TensorOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp

CLASSES = ["blue", "green", "red"]
X = np.random.default_rng(0).normal(size=(10, 3)).astype("f4")


class Shift(NumpyOp):
    def __init__(self, by, inputs, outputs, mode=None):
        super().__init__(inputs, outputs, mode)
        self.by = by

    def forward(self, data, state):
        return data + np.float32(self.by)


class SlottedShift(Shift):
    __slots__ = ("by",)


class Through(TensorOp):
    """Calls a model itself."""

    def __init__(self, model, inputs, outputs):
        super().__init__(inputs, outputs)
        self.model = model

    def get_fe_models(self):
        return {self.model}

    def forward(self, data, state):
        return fe.backend.feed_forward(self.model, data, training=False) * 2


class Decide(TensorOp):
    """Has a setting of its own, one of its class, and a tensor that `build` makes."""

    gain = 1.0

    def __init__(self, inputs, outputs, threshold=0.0):
        super().__init__(inputs, outputs)
        self.threshold = threshold

    def build(self, framework, device=None):
        self.offsets = fe.backend.to_tensor(np.zeros(3, "f4"), framework)

    def forward(self, data, state):
        return self.gain * fe.backend.cast(data + self.offsets >= self.threshold, "float32")


class Weigh(TensorOp):
    """Holds a torch layer or a Keras variable."""

    def build(self, framework, device=None):
        if framework == "torch":
            import torch

            self.layer = torch.nn.Linear(3, 3, bias=False)
        else:
            import keras

            self.factors = keras.Variable(np.ones(3, "f4"))

    def set(self, factors):
        if hasattr(self, "layer"):
            self.layer.weight.data = fe.backend.to_tensor(np.diag(factors), "torch")
        else:
            self.factors.assign(factors)

    def forward(self, data, state):
        return self.layer(data) if hasattr(self, "layer") else data * self.factors


class Scale(NumpyOp):
    """Holds a scaler to fit, a table that grows, a pattern that it makes when needed, and the last sample."""

    def __init__(self, inputs, outputs):
        from sklearn.preprocessing import StandardScaler

        super().__init__(inputs, outputs)
        self.scaler, self.extra, self.pattern, self.last = StandardScaler(), collections.defaultdict(float), None, None

    def forward(self, data, state):
        self.pattern, self.last = self.pattern or re.compile("a"), data
        return (self.scaler.transform(data[None])[0] + self.extra["shift"]).astype("f4")


class Drift(NumpyOp):
    total = 0

    def forward(self, data, state):
        self.total = self.total + data
        return self.total


def cents(text):
    return float(text.removeprefix("$")) * 100


def row_of(*values):
    return np.float32(values)


def code_of(text):
    return {"A7": 1, "12": 2, "007": 3, "?": 4}.get(text, 0)


def doubled(x):
    return x * 2


def softmax(x):
    return x.softmax(1)


def pictures(folder, count, seed=0):
    """PNGs of several sizes, in a folder for each main colour."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 100, (10 + number % 4, 12, 3), np.uint8)
        pixels[..., 2 - number % 3] += 150
        (folder / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / CLASSES[number % 3] / f"{number}.png")
    return folder


def convnet(framework):
    if framework == "torch":
        from torch import nn

        return nn.Sequential(
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Flatten(),
            nn.Linear(144, 3),
            nn.Softmax(1),
        )
    import keras
    from keras import layers

    stem = [keras.Input((8, 8, 3)), layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([*stem, layers.Dropout(0.1), layers.Flatten(), layers.Dense(3, "softmax")])


def classifier(framework, folder):
    """An Estimator that has learnt the colours of `pictures`."""
    fe.enable_deterministic(0)
    ops = [
        ReadImage("x", "x"),
        Resize(8, 8, image_in="x"),
        HorizontalFlip(image_in="x", mode="train"),
        Normalize("x", "x"),
        *([ChannelTranspose("x", "x")] if framework == "torch" else []),
        Onehot("y", "y", 3),
    ]
    pipeline = fe.Pipeline(LabeledDirDataset(pictures(folder, 24)), batch_size=8, ops=ops, num_process=0)
    model = fe.build(lambda: convnet(framework), "adam", model_name="colours")
    network = fe.Network(
        [
            ModelOp(model, "x", "y_pred"),
            Argmax("y_pred", "label", axis=1),
            CrossEntropy(("y_pred", "y"), "ce"),
            UpdateOp(model, "ce"),
        ]
    )
    estimator = fe.Estimator(pipeline, network, epochs=40)
    estimator.fit(verbose=0)
    return estimator


def untrained(framework="torch", ops=(), network=None, data=None, **options):
    """An Estimator on vectors. `network` makes the TensorOps from the model."""
    model = mlp(framework)
    pipeline = fe.Pipeline(data or {"x": X, "y": np.arange(10) % 3}, batch_size=4, ops=ops, num_process=0)
    network_ops = network(model) if network else [ModelOp(model, "x", "y_pred")]
    return fe.Estimator(pipeline, fe.Network(network_ops, **options), epochs=1)


def by_hand(x, hidden=False):
    """What `mlp` computes, in NumPy."""
    rng = np.random.default_rng(0)
    (w1, b1), (w2, b2) = [(rng.normal(0, 0.5, shape), rng.normal(0, 0.1, shape[1])) for shape in ((3, 4), (4, 3))]
    return x @ w1 + b1 if hidden else np.tanh(x @ w1 + b1) @ w2 + b2


if __name__ == "__main__":
    import tempfile

    for name in ("torch", "tf"):
        with tempfile.TemporaryDirectory() as scratch:
            trained = classifier(name, Path(scratch, "train"))
            stem = Path(sys.argv[1], f"{name}_format_{FORMAT}")
            trained.export(stem.with_suffix(".fe"))
            trained.predict(pictures(Path(scratch, "new"), 4, seed=1)).to_csv(stem.with_suffix(".csv"))
