"""Python values that a traced step reads take effect, and what it does in Python happens at each step."""

import dataclasses
import functools
import itertools
import random
import types
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny

import fe
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.meta import Repeat, Sometimes
from fe.op.tensorop.model import ModelOp

ONES = {"x": np.ones((2, 3), "f4")}
SCALE = 1.0


def value_of(network, mode="infer"):
    return float(tf.reduce_mean(network.transform(ONES, mode)["r"]))


def network_of(*ops):
    return fe.Network(list(ops), framework="tf")


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 1.0

    def get(self):
        return self.weight


class Weigh(TensorOp):
    shared = 1.0

    def __init__(self):
        super().__init__("x", "r")
        self._own, self.unread, self.traced = 1.0, 0, []
        self.helper = types.SimpleNamespace(inner=Slotted())
        self.table, self.array, self.tensor = {"a": [1.0]}, np.ones(1, "f4"), tf.constant(1.0)

    @property
    def own(self):
        return self._own * getattr(self, "extra", 1.0)

    def forward(self, x, state):
        self.traced.append(1)
        factor = self.own * self.shared * self.helper.inner.get() * self.table["a"][0] * SCALE
        return x * factor * self.array * self.tensor


@pytest.mark.parametrize(
    "change",
    [
        lambda op, patch: setattr(op, "_own", 3.0),
        lambda op, patch: setattr(op, "extra", 3.0),
        lambda op, patch: setattr(op, "shared", 3.0),
        lambda op, patch: patch.setattr(Weigh, "shared", 3.0),
        lambda op, patch: setattr(op.helper.inner, "weight", 3.0),
        lambda op, patch: op.table["a"].insert(0, 3.0),
        lambda op, patch: op.table.update(a=[3.0]),
        lambda op, patch: op.array.fill(3.0),
        lambda op, patch: setattr(op, "tensor", tf.constant(3.0)),
        lambda op, patch: patch.setitem(globals(), "SCALE", 3.0),
    ],
)
def test_a_changed_value_takes_effect(change, monkeypatch):
    network = network_of(op := Weigh())
    assert value_of(network) == 1
    change(op, monkeypatch)
    assert [value_of(network), value_of(network)] == [3, 3]
    assert len(op.traced) == 2


def test_an_equal_unread_or_earlier_value_costs_no_trace():
    network = network_of(op := Weigh())
    for step in range(12):
        op._own, op.unread = float(step % 2), step
        assert value_of(network) == step % 2
    assert len(op.traced) == 2


def test_closures_partials_predicates_and_built_in_ops_are_followed():
    bound, settings = 2.0, {"by": 1.0}
    add = LambdaOp(functools.partial(lambda given, r: r + given["by"], settings), "r", "r")
    double = Sometimes(LambdaOp(lambda r: r * 2, "r", "r"), prob=1.0)
    network = network_of(LambdaOp(lambda x: x, "x", "r"), Repeat(add, lambda r: r[0, 0] < bound), double)
    assert value_of(network) == 4
    bound = 5.0
    assert value_of(network) == 10
    settings["by"] = 7.0
    assert value_of(network) == 16
    double.prob = 0.0
    assert value_of(network) == 8


def test_a_changed_dropout_rate_takes_effect():
    model = fe.build(lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dropout(1.0)]), None)
    network = network_of(ModelOp(model, "x", "r"))
    assert value_of(network, "train") == 0
    model.layers[0].rate = 0.0
    assert value_of(network, "train") == 1


@pytest.mark.filterwarnings("ignore:A trace changes")
@pytest.mark.parametrize(("steps_per_execution", "merge_grad"), [(1, 1), (1, 2), (2, 1)])
def test_optimizer_settings_and_flags_that_change_within_an_epoch_match_a_plain_loop(steps_per_execution, merge_grad):
    def change(model, optimizer, step):
        step -= steps_per_execution - 1  # Calls end at steps 1 and 3, and a change inside one is refused.
        if step == 2:
            model.layers[0].trainable = True
        if step == 4:
            optimizer.momentum, model.layers[-1].weights[0].trainable = 0.1, False

    model, twin = tiny.mlp("tf", optimizer=tiny.sgd("tf", momentum=0.9)), tiny.native_mlp("tf")
    optimizer, rows = tiny.plain_optimizer(twin, momentum=0.9), tiny.batches(6)
    optimizer.build(twin.weights)
    model.layers[0].trainable = twin.layers[0].trainable = False
    hook = tiny.Hook(on_batch_end=lambda system, _: change(model, model.current_optimizer, system.global_step))
    options = {"traces": hook, "steps_per_execution": steps_per_execution, "log_steps": 0}
    tiny.estimator(tiny.regression(model, merge_grad=merge_grad), rows, **options).fit(verbose=0)
    for at in range(0, 6, merge_grad):
        x, y = (np.concatenate([row[key] for row in rows[at : at + merge_grad]]) for key in "xy")
        tiny.plain_step([twin], [optimizer], lambda x=x, y=y: [tiny.mean((twin(x) - y) ** 2)])
        change(twin, optimizer, at + merge_grad)
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(twin), atol=1e-5)


def test_a_value_that_changes_at_every_step_runs_eagerly_until_it_rests():
    network, seen = network_of(op := Weigh()), []
    with pytest.warns(UserWarning, match=r"Weigh\._own changes at every step.*keras\.Variable"):
        for step in range(8):
            op._own = float(step)
            seen.append(value_of(network))
    assert seen == list(range(8))
    assert {value_of(network) for _ in range(55)} == {7}
    op.traced.clear()
    assert value_of(network) == 7
    assert not op.traced


class Counts(TensorOp):
    def __init__(self):
        super().__init__("x", "r")
        self.calls = 0

    def forward(self, x, state):
        self.calls += 1
        return x * self.calls


class Sums(keras.layers.Layer):
    total = 0.0

    def call(self, x):
        self.total = self.total + x
        return self.total


def counting_ops():
    numbers, tally, sums = itertools.count(1), np.zeros(1, "f4"), Sums()
    sums.build((None, 3))

    def add(x):
        tally[0] += 1
        return x * tally

    return [Counts(), *(LambdaOp(fn, "x", "r") for fn in (lambda x: x * next(numbers), add, sums))]


@pytest.mark.parametrize("which", range(4))
def test_an_op_that_changes_its_own_state_gives_the_eager_result(which):
    network = network_of(counting_ops()[which])
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert [value_of(network) for _ in range(5)] == [1, 2, 3, 4, 5]


def test_a_cache_and_a_tensor_kept_within_a_step_leave_the_step_a_graph():
    class Keeps(keras.layers.Layer):
        def call(self, x):
            self.scores = x * 2
            return x

    class Caches(TensorOp):
        table = None

        def forward(self, x, state):
            if self.table is None:
                self.table = tf.ones(3)
            layer(x)
            return layer.scores * self.table * float(not tf.executing_eagerly())

    layer = Keeps()
    layer(ONES["x"])
    network = network_of(Caches("x", "r"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert [value_of(network) for _ in range(5)] == [0, 2, 2, 2, 2]


@pytest.mark.parametrize("source", ["np.random", "random", "generator", "legacy"])
def test_draws_of_the_host_are_those_of_a_plain_loop(source):
    def seeded():
        fe.enable_deterministic(0)
        own = {"generator": np.random.default_rng(0), "legacy": np.random.RandomState(0)}
        return {"np.random": np.random, "random": random, **own}[source].random

    draw = seeded()
    expected = [draw() for _ in range(5)]
    draw = seeded()
    network = network_of(LambdaOp(lambda x: x * draw(), "x", "r"))
    with pytest.warns(UserWarning, match=r"draws from .*keras\.random"):
        assert [value_of(network) for _ in range(5)] == pytest.approx(expected)


def test_a_generator_that_is_made_in_the_step_makes_it_eager():
    network = network_of(LambdaOp(lambda x: (np.random.default_rng(), x * float(tf.executing_eagerly()))[1], "x", "r"))
    assert value_of(network) == 1
