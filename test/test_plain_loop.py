"""Whatever is drawn of optimizers, groups, frozen parts, merging, ignored labels and schedules, a plain loop agrees."""

import dataclasses

import numpy as np
import pytest
import tiny

import fe
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler
from fe.trace.adapt import Freeze, LRScheduler

EPOCHS, TOKENS, CLASSES = 3, 4, 5
SCHEDULES = (None, lambda step: 0.05 / step**0.5, lambda step: 0.02 * ((step - 1) % 3))


@dataclasses.dataclass
class Draw:
    """`optimizers` go by first epoch. The first layer has `ratio` times the rate, and is frozen for `frozen` epochs."""

    optimizers: dict
    ratio: float
    frozen: int
    merge: int
    clip: float | None
    schedule: object
    rows: list

    @classmethod
    def of(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        merge, size = pick(1, 2, 3, 4), pick(2, 3)
        count = pick(3, 4, 5)
        x = rng.normal(size=(count * size - pick(0, 1), TOKENS, 3)).astype("f4")
        y = np.where(rng.random(x.shape[:2]) < pick(0, 0.4, 0.85), -100, rng.integers(CLASSES, size=x.shape[:2]))
        rows = [{"x": x[at : at + size], "y": y[at : at + size]} for at in range(0, len(x), size)]
        optimizers = {epoch: pick("sgd", "momentum", "adam", "adamw", "rmsprop") for epoch in pick([1], [1, 3])}
        return cls(optimizers, pick(1, 0.1), pick(0, 1, EPOCHS), merge, pick(None, 0.3), pick(*SCHEDULES), rows)


class OnTorch:
    def __init__(self):
        import torch

        self.torch, self.model = torch, tiny.native_mlp("torch", (3, 4, CLASSES)).cpu()
        self.weights = list(self.model.parameters())

    def optimizer_fn(self, name, ratio):
        optim = self.torch.optim
        kind, settings = {
            "sgd": (optim.SGD, {"weight_decay": 0.1}),
            "momentum": (optim.SGD, {"momentum": 0.9}),
            "adam": (optim.Adam, {"eps": 1e-3}),
            "adamw": (optim.AdamW, {"eps": 1e-3, "weight_decay": 0.1}),
            "rmsprop": (optim.RMSprop, {"eps": 1e-2}),
        }[name]
        return lambda p: kind([{"params": p[:2], "lr": 0.03 * ratio}, {"params": p[2:]}], lr=0.03, **settings)

    def optimizer(self, name, ratio):
        return self.optimizer_fn(name, ratio)(self.weights)

    def summed_gradients(self, row):
        logits, labels = self.model(self.torch.tensor(row["x"])), self.torch.tensor(row["y"])
        loss = self.torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return [gradient.numpy() for gradient in self.torch.autograd.grad(loss, self.weights)]

    def step(self, optimizer, gradients, rate, ratio):
        for group, share in zip(optimizer.param_groups, (ratio, 1), strict=True):
            group["lr"] = rate * share
        for at, weight in enumerate(self.weights):
            weight.grad = self.torch.tensor(gradients[at], dtype=weight.dtype) if at in gradients else None
        optimizer.step()


class OnKeras:
    """Keras has no parameter groups."""

    def __init__(self):
        import keras

        self.keras = keras
        self.model = keras.Sequential([keras.Input((TOKENS, 3)), keras.layers.Dense(4, "tanh")])
        self.model.add(keras.layers.Dense(CLASSES))
        self.model.set_weights(tiny.native_mlp("tf", (3, 4, CLASSES)).get_weights())
        self.weights = self.model.weights

    def optimizer_fn(self, name, ratio):
        optimizers = self.keras.optimizers
        kind, settings = {
            "sgd": (optimizers.SGD, {"weight_decay": 0.1}),
            "momentum": (optimizers.SGD, {"momentum": 0.9}),
            "adam": (optimizers.Adam, {"epsilon": 1e-3}),
            "adamw": (optimizers.AdamW, {"epsilon": 1e-3, "weight_decay": 0.1}),
            "rmsprop": (optimizers.RMSprop, {"epsilon": 1e-3}),
        }[name]
        return lambda: kind(0.03, **settings)

    def optimizer(self, name, ratio):
        optimizer = self.optimizer_fn(name, ratio)()
        optimizer.build(self.weights)
        return optimizer

    def summed_gradients(self, row):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(row["y"].clip(0), self.model(row["x"]))
            loss = tf.reduce_sum(losses * (row["y"] >= 0).astype("f4"))
        return [gradient.numpy() for gradient in tape.gradient(loss, self.weights)]

    def step(self, optimizer, gradients, rate, ratio):
        optimizer.learning_rate = rate
        tensors = [self.keras.ops.convert_to_tensor(gradient, "float32") for gradient in gradients.values()]
        optimizer.apply(tensors, [self.weights[at] for at in gradients])


def plain_loop(side, draw):
    optimizer, sums, tokens, step = None, {}, 0, 0
    for epoch in range(1, EPOCHS + 1):
        if epoch in draw.optimizers:
            optimizer = side.optimizer(draw.optimizers[epoch], draw.ratio)
        for row in draw.rows:
            step += 1
            if counted := (row["y"] >= 0).sum():
                tokens += counted
                for at, gradient in list(enumerate(side.summed_gradients(row)))[2 * (epoch <= draw.frozen) :]:
                    sums[at] = sums.get(at, 0) + gradient
            if tokens and (step % draw.merge == 0 or step == EPOCHS * len(draw.rows)):
                norm = np.sqrt(sum((total**2).sum() for total in sums.values())) / tokens
                factor = min(1, (draw.clip or np.inf) / norm) / tokens
                rate = draw.schedule(step) if draw.schedule else 0.03
                side.step(optimizer, {at: total * factor for at, total in sums.items()}, rate, draw.ratio)
                sums, tokens = {}, 0
    return tiny.weights(side.model)


def with_fe(side, draw):
    optimizers = {epoch: side.optimizer_fn(name, draw.ratio) for epoch, name in draw.optimizers.items()}
    model = fe.build(lambda: side.model, EpochScheduler(optimizers))
    ops = [
        ModelOp(model, "x", "p"),
        CrossEntropy(("p", "y"), "ce", from_logits=True, class_axis=-1),
        UpdateOp(model, "ce", merge_grad=draw.merge, clip_norm=draw.clip),
    ]
    traces = [LRScheduler(model, draw.schedule)] if draw.schedule else []
    traces += [Freeze(model, 0, until_epoch=draw.frozen)] if draw.frozen else []
    tiny.estimator(ops, draw.rows, EPOCHS, traces=traces).fit(verbose=0)
    return tiny.weights(model)


@pytest.mark.parametrize(
    ("side", "seed"), [*((OnTorch, seed) for seed in range(60)), *((OnKeras, seed) for seed in range(12))]
)
def test_a_drawn_run_matches_a_plain_loop(side, seed):
    draw = Draw.of(seed)
    np.testing.assert_allclose(with_fe(side(), draw), plain_loop(side(), draw), rtol=0, atol=2e-5, err_msg=str(draw))
