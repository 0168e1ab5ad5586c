"""Every exported TensorOp, in a Network, on torch, on eager TensorFlow and under tf.function."""

import importlib
import pkgutil
from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from libraries import array, close, native_layout, normal
from scipy.special import expit, lambertw, log_softmax, softmax

import fe
from fe import backend as B
from fe._plan.node import walk
from fe.layers._hadamard import hadamard_codes
from fe.op import tensorop as T
from fe.op.op import name_outputs, read_inputs
from fe.op.tensorop import loss as losses
from fe.op.tensorop.augmentation import CutMixBatch, MixUpBatch
from fe.op.tensorop.gradient import FGSM, GradientOp, Watch
from fe.op.tensorop.meta import Fuse, OneOf, Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp

W, RATE = normal(3, 2, seed=5), 0.1
PAIR = ("x", "t")


def make_batch(framework, size):
    """Samples of one-hot `id` i have images that are i throughout, so a mix shows where its parts came from."""
    ids = np.arange(size, dtype="f")
    return {
        "x": normal(size, 3, seed=size),
        "t": normal(size, 3, seed=size + 50),
        "y": np.arange(size) % 3,
        "bits": (normal(size, 3, seed=size + 90) > 0).astype("f"),
        "id": np.eye(8, dtype="f")[:size],
        "images": native_layout(framework, ids[:, None, None, None] * np.ones((size, 8, 6, 2), "f")),
        "volumes": native_layout(framework, normal(size, 2, 4, 2, 1)),
        "codes": 2 * normal(size, 4),
    }


def linear_model(framework):
    """`x @ W`, trained by SGD."""

    def on_torch():
        model = torch.nn.Linear(3, 2, bias=False)
        model.weight.data = torch.tensor(W.T.copy())
        return model

    def on_keras():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])
        model.set_weights([W])
        return model

    if framework == "torch":
        return fe.build(on_torch, lambda weights: torch.optim.SGD(weights, RATE))
    return fe.build(on_keras, lambda: keras.optimizers.SGD(RATE))


def weights_of(model):
    return array(model.weight).T.copy() if isinstance(model, torch.nn.Module) else model.get_weights()[0]


@dataclass
class Case:
    ops: object
    """A list of ops, from a model."""
    expected: object
    """What the key "out" must hold, from the batch, the weights before the step, and all the results."""


def half_square(model):
    """A loss whose gradients are `x.T @ x @ w` for the weights and `x @ w @ w.T` for the input."""
    return [ModelOp(model, "x", "h"), T.LambdaOp(lambda h: B.reduce_sum(h**2) / 2, "h", "loss")]


def add(number):
    return T.LambdaOp(lambda x: x + number, "x", "x")


def copy(key):
    return T.LambdaOp(lambda value: value, key, "out")


def cross_entropies(b):
    return -log_softmax(b["x"], 1)[np.arange(len(b["y"])), b["y"]]


def super_loss(b, w, out):
    excess = cross_entropies(b) - 0.2
    log_confidence = -lambertw(excess / 2).real
    return np.mean(excess * np.exp(log_confidence) + log_confidence**2)


def focal(b, w, out):
    right = np.where(b["bits"], expit(b["x"]), expit(-b["x"]))
    terms = -np.where(b["bits"], 0.25, 0.75) * (1 - right) ** 2 * np.log(right)
    return np.mean(terms.sum(1) / np.maximum(b["bits"].sum(1), 1))


def decoded(b, w, out):
    """Weights of 1 / (L1 distance + offset), with the offset at which a perfect code, the best case, gets 0.95."""
    codes = hadamard_codes(2, 4)
    offset = np.abs(codes[0] - codes[1]).sum() / 18
    return softmax(-np.log(np.abs(b["codes"][:, None] - codes).sum(-1) + offset), 1)


def mixed(b, w, out):
    """The mean of each image is the mean of the ids that its label names, and labels stay distributions."""
    close(out["mixed_id"].sum(1), np.ones(len(b["id"])))
    return out["mixed_id"] @ np.arange(8)


def mixing(kind):
    return lambda m: [
        kind(("images", "id"), ("mixed", "mixed_id")),
        T.LambdaOp(lambda images: B.reduce_mean(images, (1, 2, 3)), "mixed", "out"),
    ]


def added(*options):
    def expected(b, w, out):
        (number,) = {round(float(value)) for value in (out["out"] - b["x"]).flat}
        assert number in options
        return b["x"] + number

    return expected


def penalty(b, w, out):
    """The gradient of |x @ w @ w.T|^2 with respect to w."""
    gram, outer = b["x"].T @ b["x"], w @ w.T
    return w - RATE * 1e-3 * 2 * (gram @ outer + outer @ gram) @ w


CASES = {
    "Argmax": Case(lambda m: [T.Argmax("x", "out", axis=1)], lambda b, w, out: b["x"].argmax(1)),
    "Softmax": Case(lambda m: [T.Softmax("x", "out")], lambda b, w, out: softmax(b["x"], 1)),
    "Sigmoid": Case(lambda m: [T.Sigmoid("x", "out")], lambda b, w, out: expit(b["x"])),
    "Average": Case(lambda m: [T.Average(PAIR, "out")], lambda b, w, out: (b["x"] + b["t"]) / 2),
    "Gather": Case(
        lambda m: [T.Gather(PAIR, ("other", "out"), indices="y")],
        lambda b, w, out: np.take_along_axis(b["t"], b["y"][:, None], 1)[:, 0],
    ),
    "Gather the largest": Case(lambda m: [T.Gather("x", "out")], lambda b, w, out: b["x"].max(1)),
    "Normalize": Case(
        lambda m: [T.Normalize("x", "out", (1, 2, 3), 2, 0.5)], lambda b, w, out: b["x"] - np.float32([0.5, 1, 1.5])
    ),
    "Permute": Case(lambda m: [T.Permute("images", "out")], lambda b, w, out: b["images"].transpose(0, 3, 1, 2)),
    "Reshape": Case(lambda m: [T.Reshape("x", "out", (-1, 1, 3))], lambda b, w, out: b["x"][:, None]),
    "Resize3D": Case(
        lambda m: [T.Resize3D("volumes", "small", (1, 1, 1), "area"), T.Reshape("small", "out", -1)],
        lambda b, w, out: b["volumes"].mean((1, 2, 3, 4)),
    ),
    "UnHadamard": Case(lambda m: [T.UnHadamard("codes", "out", 2, 4)], decoded),
    "TensorOp": Case(lambda m: [T.TensorOp("x", "out")], lambda b, w, out: b["x"]),
    "LambdaOp": Case(lambda m: [T.LambdaOp(lambda a, b: a - b, PAIR, "out")], lambda b, w, out: b["x"] - b["t"]),
    "Delete": Case(lambda m: [copy("x"), T.Delete("x")], lambda b, w, out: None if "x" in out else b["x"]),
    "LossOp": Case(lambda m: [losses.LossOp("x", "out")], lambda b, w, out: b["x"]),
    "CrossEntropy": Case(
        lambda m: [losses.CrossEntropy(("x", "y"), "out", from_logits=True, class_weights={1: 3}, sample_weight="y")],
        lambda b, w, out: np.mean(cross_entropies(b) * np.array([0, 3, 2])[b["y"]]),
    ),
    "DiceLoss": Case(
        lambda m: [T.LambdaOp(lambda x: B.ones_like(x) / 2, "images", "p"), losses.DiceLoss(("p", "p"), "out")],
        lambda b, w, out: 0.5,
    ),
    "FocalLoss": Case(lambda m: [losses.FocalLoss(("x", "bits"), "out", from_logits=True)], focal),
    "Hinge": Case(
        lambda m: [losses.Hinge(("x", "bits"), "out")],
        lambda b, w, out: np.maximum(1 - b["x"] * (2 * b["bits"] - 1), 0).mean(),
    ),
    "L1_Loss": Case(lambda m: [losses.L1_Loss(PAIR, "out")], lambda b, w, out: np.abs(b["x"] - b["t"]).mean()),
    "MeanSquaredError": Case(
        lambda m: [losses.MeanSquaredError(PAIR, "out")], lambda b, w, out: np.square(b["x"] - b["t"]).mean()
    ),
    "L2Regularization": Case(
        lambda m: [*half_square(m), losses.L2Regularizaton("loss", "total", m, beta=0.5), UpdateOp(m, "total")],
        lambda b, w, out: w - RATE * (b["x"].T @ b["x"] @ w + 0.5 * w),
    ),
    "SuperLoss": Case(
        lambda m: [losses.SuperLoss(losses.CrossEntropy(("x", "y"), "out", from_logits=True), threshold=0.2)],
        super_loss,
    ),
    "MixUpBatch": Case(mixing(MixUpBatch), mixed),
    "CutMixBatch": Case(mixing(CutMixBatch), mixed),
    "GradientOp": Case(
        lambda m: [Watch("x"), *half_square(m), GradientOp("loss", "out", "x")], lambda b, w, out: b["x"] @ w @ w.T
    ),
    "GradientOp through Gather": Case(
        lambda m: [Watch("x"), T.Gather("x", "picked", "y"), GradientOp("picked", "out", "x")],
        lambda b, w, out: np.eye(3)[b["y"]],
    ),
    "GradientOp of a model": Case(
        lambda m: [*half_square(m), GradientOp("loss", "g", model=m), UpdateOp(m, "loss", gradients="g")],
        lambda b, w, out: w - RATE * b["x"].T @ b["x"] @ w,
    ),
    "a gradient penalty": Case(
        lambda m: [
            Watch("x"),
            *half_square(m),
            GradientOp("loss", "slope", "x"),
            T.LambdaOp(lambda slope: 1e-3 * B.reduce_sum(slope**2), "slope", "penalty"),
            UpdateOp(m, "penalty"),
        ],
        penalty,
    ),
    "FGSM": Case(
        lambda m: [Watch("x"), *half_square(m), FGSM("x", "loss", "out", 0.3, clip_low=0)],
        lambda b, w, out: np.clip(b["x"] + 0.3 * np.sign(b["x"] @ w @ w.T), 0, b["x"].max()),
    ),
    "ModelOp": Case(lambda m: [ModelOp(m, "x", "out")], lambda b, w, out: b["x"] @ w),
    "UpdateOp": Case(
        lambda m: [*half_square(m), UpdateOp(m, "loss")], lambda b, w, out: w - RATE * b["x"].T @ b["x"] @ w
    ),
    "Fuse": Case(lambda m: [Fuse([add(1), add(2), copy("x")])], added(3)),
    "Repeat": Case(lambda m: [Repeat(add(1), 3), copy("x")], added(3)),
    "While": Case(
        lambda m: [While(add(1), lambda x: B.reduce_min(x) < 5), copy("x")],
        lambda b, w, out: b["x"] + np.ceil(5 - b["x"].min()),
    ),
    "OneOf": Case(lambda m: [OneOf(add(1), add(2)), copy("x")], added(1, 2)),
    "Sometimes": Case(lambda m: [Sometimes(add(1)), copy("x")], added(0, 1)),
}


@pytest.mark.parametrize(("framework", "eager"), [("torch", True), ("tf", True), ("tf", False)])
@pytest.mark.parametrize("name", CASES)
def test_in_a_network(name, framework, eager):
    """A case without the key "out" is about the weights after the step. The second batch has another size."""
    case, model = CASES[name], linear_model(framework)
    network = fe.Network(case.ops(model), framework=framework)
    for size in (5, 3):
        batch, before = make_batch(framework, size), weights_of(model)
        results = network.transform({key: value.copy() for key, value in batch.items()}, "train", eager=eager)
        results = {key: array(value) for key, value in results.items() if not isinstance(value, list)}
        close(results.get("out", weights_of(model)), case.expected(batch, before, results))


def test_every_exported_op_has_a_case():
    packages = [T] + [
        importlib.import_module(found.name)
        for found in pkgutil.iter_modules(T.__path__, f"{T.__name__}.")
        if found.ispkg
    ]
    exported = {getattr(package, name) for package in packages for name in package.__all__}
    model = linear_model("torch")
    covered = {type(op) for case in CASES.values() for op in walk(case.ops(model))}
    assert exported - covered == {T.model.CausalLM}  # It is for torch alone, and has test_language.py.


@pytest.mark.parametrize("name", [name for name in CASES if name.isidentifier()])
def test_forward_can_be_called_without_a_network(name, framework):
    """Gradients on TensorFlow need a tape in `state`, and everything else takes an empty one."""
    model, batch = linear_model(framework), make_batch(framework, 5)
    ops, data = CASES[name].ops(model), B.to_tensor({key: value.copy() for key, value in batch.items()}, framework)
    differentiates = framework == "tf" and any(op.needs_gradients or isinstance(op, UpdateOp) for op in ops)
    with tf.GradientTape(persistent=True) as tape:
        for op in ops:
            given = read_inputs(op, data)
            data.update(name_outputs(op, given, op.forward(given, {"tape": tape} if differentiates else {})))
            data = {key: value for key, value in data.items() if key not in op.__fe_spec__().removes}
    results = {key: array(value) for key, value in data.items()}
    close(results.get("out", weights_of(model)), CASES[name].expected(batch, W, results))
