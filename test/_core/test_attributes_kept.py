"""Dry runs leave no mark on attributes."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from tiny import batches, dataset, estimator, mlp, regression
from torch import nn

import fe
from fe._core import attributes
from fe._core.attributes import attributes_kept
from fe.op.numpyop import Batch, NumpyOp
from fe.op.tensorop import TensorOp


@dataclasses.dataclass(slots=True)
class Helper:
    total: int = 0
    inner: list = dataclasses.field(default_factory=lambda: [{"a": []}])


class Memory:
    def fill(self):
        self.count, self.helper, self.set, self.queue = 0, Helper(), {0}, collections.deque([1, 2], 2)
        self.tally, self.array, self.tensor = collections.Counter("a"), np.zeros(2), torch.zeros(2)
        self.generators = np.random.default_rng(0), random.Random(0), np.random.RandomState(0)
        self.torch, self.numbers, self.doomed = torch.Generator().manual_seed(0), itertools.count(), 1
        return self

    def change(self):
        self.count += 1
        self.helper.total += 1
        self.helper.inner[0]["a"].append(1)
        self.set.add(len(self.set))
        self.queue.append(self.count + 5)
        self.tally["a"] += 1
        self.array += 1
        self.tensor.add_(1)
        self.added = vars(self).pop("doomed", None)
        self.draw()

    def draw(self):
        return [*(g.random() for g in self.generators), torch.rand(1, generator=self.torch).item(), next(self.numbers)]

    def facts(self):
        plain = self.count, self.helper, self.set, self.queue, self.tally, self.array.tolist(), self.tensor.tolist()
        return plain, hasattr(self, "added"), hasattr(self, "doomed"), self.draw()


def test_everything_is_put_back_in_place_even_after_an_error():
    memory = Memory().fill()
    held = memory.array, memory.helper.inner
    with pytest.raises(KeyError), attributes_kept([memory]):
        memory.change()
        raise KeyError
    assert memory.facts() == Memory().fill().facts()
    assert held[0] is memory.array and held[1] is memory.helper.inner


def test_check_leaves_no_mark_on_models_ops_or_pops():
    def passing(base):
        class Passing(base, Memory):
            def forward(self, data, state=None):
                self.change()
                return data

        return Passing

    parts = [passing(nn.Module)(), passing(TensorOp)("x", "x"), *(passing(NumpyOp)("y", "y") for _ in "ab")]
    layer, op, numpy_op, pop = (part.fill() for part in parts)
    model = fe.build(lambda: nn.Sequential(layer, nn.LazyLinear(3)), "sgd")
    data = dataset(batches(2))
    pipeline = fe.Pipeline(data, data, data, 3, numpy_op, num_process=0)
    fe.Estimator(pipeline, fe.Network([op, *regression(model)], pop), 1).check()
    assert [part.facts() for part in parts] == [Memory().fill().facts()] * 4
    assert model[1].weight.shape == (3, 3) and model[1].in_features == 3


def test_keras_layers_and_variables_are_put_back_and_what_was_built_stays():
    import keras
    import tensorflow as tf

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.calls, self.sizes = keras.layers.Dense(3), 0, []

        def call(self, x):
            self.calls += 1
            self.sizes.append(1)
            return self.dense(x)

    class Lazy(TensorOp):
        def __init__(self):
            super().__init__("x", "x")
            self.total, self.layer, self.ready = tf.Variable(0.0, trainable=False), None, False

        def forward(self, x, state):
            if not self.ready:
                self.layer, self.ready = keras.layers.Dense(3), True
            self.total.assign_add(1.0)
            return self.layer(x)

    model, op = fe.build(Net, "sgd"), Lazy()
    run = estimator([op, *regression(model)], batches(2), with_eval=True)
    run.check()
    assert (model.calls, list(model.sizes), float(op.total), op.ready, model.built) == (0, [], 0, True, True)
    layer = op.layer
    run.fit(verbose=0)
    assert op.layer is layer and float(op.total) == 4


def test_an_array_too_large_to_copy_may_be_read_but_not_written(monkeypatch):
    monkeypatch.setattr(attributes, "MOST_BYTES", 4)
    memory = Memory().fill()
    with pytest.raises(ValueError, match="warmup"), attributes_kept([memory]):
        memory.array += 1
    with pytest.raises(fe.GraphError, match="warmup"), attributes_kept([memory]):
        memory.tensor += memory.array.sum()
    memory.array += 1
    assert memory.array.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("ops", "options", "refused"),
    [
        ([], {}, True),
        ([], {"max_train_steps_per_epoch": 4}, True),
        ([], {"max_train_steps_per_epoch": 3}, False),
        ([], {"train_steps_per_epoch": 4}, False),
        ([Batch(drop_last=True)], {}, False),
    ],
)
def test_check_tries_the_short_last_batch_where_the_run_meets_it(ops, options, refused):
    pipeline = fe.Pipeline(dataset(batches(4)), batch_size=5, ops=ops, num_process=0)
    run = fe.Estimator(pipeline, fe.Network(regression(mlp("torch", norm=True))), 1, **options)
    if refused:
        with pytest.raises(fe.GraphError, match=r"(?s)more than 1 value.*only 1 sample.*drop_last=True"):
            run.check()
    else:
        run.fit(verbose=0)
