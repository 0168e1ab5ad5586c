"""Runs whose reports the tests look at: a GAN, and a network of 40 ops with one While inside another."""

import json

import numpy as np
import tiny

import fe
from fe.op.numpyop import LambdaOp as NumpyLambda
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Fuse, OneOf, Repeat, Sometimes, While
from fe.op.tensorop.model import ModelOp, UpdateOp

HOSTILE = [
    "<script>alert(1)</script>",
    '#panic("x")',
    "$a_b$",
    'it\'s "q" \\n\\',
    "Ωμέγα кот",
    "</text></svg><img src=x>",
]


def record(folder):
    return json.loads((folder / "record.json").read_text(encoding="utf-8"))


def rows(count=16, seed=0, **more):
    rng = np.random.default_rng(seed)
    return {**{key: rng.normal(size=(count, 3)).astype("f4") for key in "xy"}, **more}


def run(traces, train=None, held_out=None, test=None, framework="torch", ops=None, epochs=1, **pipeline):
    """An Estimator for a small regression."""
    data = fe.Pipeline(rows() if train is None else train, held_out, test, 4, num_process=0, **pipeline)
    network = fe.Network(ops or tiny.regression(tiny.mlp(framework, name="net")))
    return fe.Estimator(data, network, epochs, traces=traces, log_steps=2)


def gan(framework, traces):
    generator, critic = tiny.mlp(framework, (2, 8, 3), name="generator"), tiny.mlp(framework, (3, 8, 1), name="critic")
    ops = [
        ModelOp(generator, "z", "x_fake"),
        ModelOp(critic, "x_fake", "fake_score"),
        LambdaOp(lambda fake: (fake - 1) ** 2, "fake_score", "g_loss"),
        UpdateOp(generator, "g_loss"),
        ModelOp(critic, "x", "true_score"),
        LambdaOp(lambda true, fake: (true - 1) ** 2 + fake**2, ("true_score", "fake_score"), "d_loss"),
        UpdateOp(critic, "d_loss"),
    ]
    noise = NumpyLambda(lambda: np.random.normal(size=2).astype("f4"), outputs="z")
    pipeline = fe.Pipeline({"x": rows(64)["x"]}, batch_size=8, ops=[noise], num_process=0)
    return fe.Estimator(pipeline, fe.Network(ops), 4, traces=traces, log_steps=2)


def nested_loops(framework, traces):
    model = tiny.mlp(framework, name="refiner")

    def shrink(source, target):
        return LambdaOp(lambda value: value * 0.9, source, target)

    def count(key):
        return LambdaOp(lambda value: value + 1, key, key)

    def zero(key):
        return LambdaOp(lambda x: tiny.mean(x) * 0, "x", key)

    inner = While(
        [ModelOp(model, "h", "delta"), LambdaOp(lambda h, d: h + d / 9, ("h", "delta"), "h"), count("j")],
        lambda j: j < 2,
    )
    ops = [
        *(shrink(f"f{n - 1}" if n else "x", f"f{n}") for n in range(12)),
        LambdaOp(lambda a, b, c: a + b + c, ("f3", "f7", "f11"), "h"),
        zero("i"),
        While([zero("j"), inner, Sometimes(shrink("h", "h")), count("i")], lambda i: i < 2, max_iter=5),
        OneOf(shrink("h", "h"), Repeat(shrink("h", "h"), 2)),
        Fuse([shrink(f"g{n - 1}" if n else "h", f"g{n}") for n in range(9)]),
        LambdaOp(lambda g, f: g + f, ("g8", "f0"), "y_pred"),
        MeanSquaredError(("y_pred", "y"), "mse"),
        UpdateOp(model, "mse"),
    ]
    return run(traces, framework=framework, ops=ops, epochs=2)
