"""An integer in `intermediate_layers` means in each file what the library that it imports from says."""

import importlib
import sys

import pytest

import fe
from fe.op.tensorop.model import ModelOp


@pytest.fixture
def compat(monkeypatch):
    """fe.compat, for this test only."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = set(sys.modules)
    importlib.import_module("fe.compat")
    yield
    for name in set(sys.modules) - before:
        if name == "fe.compat" or name.startswith("fastestimator"):
            del sys.modules[name]


def nested(framework):
    """A model whose first layer holds two others, and its layers in FastEstimator's order."""
    if framework == "torch":
        from torch import nn

        first, second, last = (nn.Linear(3, 3) for _ in range(3))
        model = nn.Sequential(block := nn.Sequential(first, second), last)
        return model, [model, block, first, second, last]
    import keras

    first, second, last = (keras.layers.Dense(3) for _ in range(3))

    class Pair(keras.Model):
        def __init__(self, a, b):
            super().__init__()
            self.a, self.b = a, b

        def call(self, x):
            return self.b(self.a(x))

    return Pair(block := Pair(first, second), last), [block, first, second, last]


def test_an_old_script_counts_nested_layers_and_a_new_one_does_not(framework, compat):
    model, layers = nested(framework)
    script = {"model": fe.build(lambda: model, None), "count": len(layers)}
    exec(
        "from fastestimator.op.tensorop.model import ModelOp\n"
        "op = ModelOp(model, 'x', ['y', *map(str, range(count))], intermediate_layers=list(range(count)))",
        script,
    )
    assert script["op"].intermediate_layers == layers
    assert ModelOp(model, "x", ["y", "h"], intermediate_layers=1).intermediate_layers == layers[-1:]
