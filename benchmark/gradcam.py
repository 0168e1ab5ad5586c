"""Measure how much of GradCAM's heat lies on the garment, for Fashion-MNIST images pasted on a larger canvas.

It explains two models: one that pools its last convolution, as Grad-CAM assumes, and LeNet, which flattens it.

Usage: python benchmark/gradcam.py [PICTURE.png]
"""

import sys

import cv2
import numpy as np
from torch import nn

import fe
from fe.architecture.pytorch import LeNet
from fe.dataset import NumpyDataset
from fe.dataset.data import fashion_mnist
from fe.op.tensorop import Gather
from fe.op.tensorop.gradient import GradientOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.metric import Accuracy
from fe.trace.xai import GradCAM
from fe.util import BatchDisplay, GridDisplay

SIDE, CANVAS = 28, 56


def pasted(dataset, count, seed):
    """The first samples, each at a random place on a black canvas, and a mask of the square that each fills."""
    images, boxes = np.zeros((2, count, CANVAS, CANVAS), np.float32)
    for index, (top, left) in enumerate(np.random.default_rng(seed).integers(0, CANVAS - SIDE + 1, (count, 2))):
        square = index, slice(top, top + SIDE), slice(left, left + SIDE)
        images[square], boxes[square] = dataset[index]["x"] / 255, 1
    labels = np.array([dataset[index]["y"] for index in range(count)], np.int64)
    return NumpyDataset({"x": images[:, None], "y": labels}), boxes


class Report(Trace):
    def __init__(self, boxes):
        super().__init__(inputs=["pooling model", "LeNet", "LeNet, elementwise"], mode="test")
        self.boxes = boxes

    def on_epoch_end(self, data):
        columns = [data[key]._columns[-1] for key in self.inputs]
        for key, column in zip(self.inputs, columns, strict=True):
            column.title = key
            heat = np.array([cv2.resize(cell._heat, (CANVAS, CANVAS)) for cell in column._cells])
            totals = np.maximum(heat.sum((1, 2)), 1e-12)
            inside, chance = (((heat * b).sum((1, 2)) / totals).mean() for b in (self.boxes, np.roll(self.boxes, 1, 0)))
            peaks = np.mean([h.any() and box.flat[h.argmax()] for h, box in zip(heat, self.boxes, strict=True)])
            print(f"{column.title}: heat in the square {inside:.0%}, in another's {chance:.0%}, peak in it {peaks:.0%}")
            column._cells = column._cells[:5]
        if sys.argv[1:]:
            images = BatchDisplay(image=[cell._image for cell in columns[0]._cells], title="Image")
            GridDisplay([images, *columns]).show(sys.argv[1], scale=0.55)


def pooling_model():
    """Padded convolutions, whose map lines up with the image, and a mean over their positions."""
    blocks = [
        nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU(), nn.MaxPool2d(pool))
        for given, made, pool in [(1, 16, 2), (16, 32, 2), (32, 64, 1), (64, 64, 1)]
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def explained(name, model_fn, layer, from_logits):
    """The ops that train a model, and that find the gradient of its top score for `layer` in a test."""
    model = fe.build(model_fn, "adam")
    return [
        ModelOp(model=model, inputs="x", outputs=[name, f"{name}_conv"], intermediate_layers=layer),
        CrossEntropy(inputs=(name, "y"), outputs=f"{name}_ce", from_logits=from_logits),
        UpdateOp(model=model, loss_name=f"{name}_ce"),
        Gather(inputs=name, outputs=f"{name}_score", mode="test"),
        GradientOp(finals=f"{name}_score", inputs=f"{name}_conv", outputs=f"{name}_grads", mode="test"),
    ]


def main():
    fe.enable_deterministic(0)
    train, test = fashion_mnist.load_data()
    (train, _), (test, boxes) = pasted(train, 10_000, seed=0), pasted(test, 500, seed=1)
    network = fe.Network(
        explained("pooling", pooling_model, "3", from_logits=True)
        + explained("lenet", lambda: LeNet((1, CANVAS, CANVAS)), "conv3", from_logits=False)
    )
    every = {"n_components": 0, "n_samples": None}
    traces = [
        Accuracy("y", "pooling", output_name="pooling_accuracy"),
        Accuracy("y", "lenet", output_name="lenet_accuracy"),
        GradCAM("x", "pooling_grads", outputs="pooling model", **every),
        GradCAM("x", "lenet_grads", outputs="LeNet", **every),
        GradCAM("x", "lenet_grads", outputs="LeNet, elementwise", elementwise=True, **every),
        Report(boxes),
    ]
    estimator = fe.Estimator(fe.Pipeline(train, test_data=test, batch_size=50), network, epochs=3, traces=traces)
    estimator.fit(verbose=2)
    estimator.test(verbose=2)


if __name__ == "__main__":
    main()
