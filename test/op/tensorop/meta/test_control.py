import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import ENGINES, batches, estimator, mlp, regression

import fe
from fe.backend import concat, reduce_sum, to_tensor
from fe.op.tensorop import Delete, LambdaOp
from fe.op.tensorop.meta import Fuse, OneOf, Repeat, Sometimes, While
from fe.schedule import EpochScheduler
from fe.util import to_number


def add(amount=1.0, key="x", **options):
    return LambdaOp(lambda value: value + amount, key, key, **options)


def run(ops, framework, eager, mode="train", epoch=1, **batch):
    batch = {key: np.float32(value) for key, value in batch.items()}
    outputs = fe.Network(ops, framework=framework).transform(batch, mode, epoch, eager=eager)
    return {key: to_number(value).tolist() for key, value in outputs.items()}


# AutoGraph cannot find the source of a lambda that stands in a decorator.
LOOPS = [
    (lambda: Repeat(add(), 3), 3),
    (lambda: Repeat([add(), add(10)], 2), 22),
    (lambda: Repeat(add(), lambda x: x < 5), 5),
    (lambda: Repeat(add(), lambda x: x < -5), 1),
    (lambda: Repeat(add(), lambda x: x < 5, max_iter=1), 1),
    (lambda: Repeat(add(), lambda x: x < 5, max_iter=2), 2),
    (lambda: Repeat(add(), lambda: True, max_iter=4), 4),
    (lambda: While(add(), lambda x, limit: x < limit), 7),
    (lambda: While(add(), lambda x, limit=2: x < limit), 2),
    (lambda: While(add(), lambda x: x < 0), 0),
    (lambda: While(add(), lambda x: x < 5, max_iter=2), 2),
    (lambda: While(add(), lambda x, limit: x < limit and x != 4), 4),
    (lambda: While(LambdaOp(lambda v: v + 1 if v < 2 else v * 3, "x", "x"), lambda x: x < 10), 18),
    (lambda: Repeat(While(Repeat(add(), 2), lambda x: x % 5 != 1), lambda x: x < 0), 6),
    (lambda: Fuse([add(), add(10, mode="eval"), Repeat([add(100, mode="train"), add(7, ds_id="other")], 2)]), 201),
    (lambda: While(add(mode="eval"), lambda x: True), 0),
    (lambda: Repeat([add(), EpochScheduler({2: add(10)})], 2), 2),
    (lambda: OneOf(add(1, mode="eval"), add(2), probs=[0.99, 0.01]), 2),
]


@ENGINES
@pytest.mark.parametrize(("make", "expected"), LOOPS)
def test_passes(make, expected, framework, eager):
    assert run(make(), framework, eager, x=0, limit=7)["x"] == expected


@given(start=st.integers(-5, 5), limit=st.integers(-5, 5), cap=st.integers(1, 6))
def test_repeat_is_one_pass_and_then_while(start, limit, cap):
    repeated = run(Repeat(add(), lambda x: x < limit, cap), "torch", True, x=start)
    assert repeated == run([add(), While(add(), lambda x: x < limit, cap - 1)], "torch", True, x=start)
    assert repeated["x"] == min(max(limit, start + 1), start + cap)


@ENGINES
def test_a_loop_may_change_a_shape(framework, eager):
    grow = LambdaOp(lambda x: concat([x, x * 2]), "x", "x")
    assert run(While(grow, lambda x: reduce_sum(x) < 8), framework, eager, x=[1])["x"] == [1, 2, 2, 4]


@ENGINES
def test_keys_inside_a_loop(framework, eager):
    body = [LambdaOp(lambda x: x + 1, "x", "next"), LambdaOp(lambda n: n * 2, "next", "x")]
    assert run(While(body, lambda x: x < 5), framework, eager, x=0) == {"x": 6}
    assert run(Repeat(body, lambda next: next < 3), framework, eager, x=0) == {"x": 6, "next": 3}
    assert run(Repeat([*body, Delete("next")], lambda x: x < 5), framework, eager, x=0) == {"x": 6}


def test_a_key_that_the_next_pass_would_miss():
    with pytest.raises(fe.GraphError, match="reads 'y'.*has deleted it"):
        run(Repeat([LambdaOp(abs, "y", "x"), Delete("y")], 2), "torch", True, y=1)


@ENGINES
def test_a_predicate_must_give_one_answer(framework, eager):
    with pytest.raises(fe.GraphError, match=r"one True or False.*shape \(2,\)"):
        run(While(add(), lambda x: x < 3), framework, eager, x=[0, 1])


def test_a_dtype_that_changes_in_a_graph_is_explained():
    ops = [LambdaOp(lambda: 0, outputs="n"), While(LambdaOp(lambda x: x + 1, "x", "n"), lambda n: n < 1)]
    with pytest.raises(fe.GraphError, match="'n' enters a pass of the loop as int32 and leaves it as float32"):
        run(ops, "tf", False, x=1)


def test_warm_up_ends_a_loop_that_only_training_would_end(framework):
    loop = Repeat(regression(mlp(framework)), lambda mse: mse > 0.3)
    history = estimator([loop], batches(1, size=2)).fit(verbose=0).history
    assert 0.1 < history["train"]["mse"][1] <= 0.3


@ENGINES
def test_random_choices_follow_their_chances_and_their_saved_state(framework, eager):
    fe.enable_deterministic(0)
    choices = [Sometimes(add(key="a"), 0.25), OneOf(add(key="b"), add(key="c"), probs=[0.8, 0.2])]
    network = fe.Network(Repeat(choices, lambda: True, max_iter=200), framework=framework)
    zeros = dict.fromkeys("abc", np.float32(0))

    def counts():
        return {key: float(value) for key, value in network.transform(zeros, "train", eager=eager).items()}

    saved = network.state_dict()
    first = counts()
    assert first == pytest.approx({"a": 50, "b": 160, "c": 40}, abs=20)
    assert first["b"] + first["c"] == 200
    assert counts() != first
    network.load_state_dict(saved)
    assert counts() == first


def test_inputs_and_outputs():
    fused = Fuse([LambdaOp(max, ("b", "a"), "c", mode="eval"), LambdaOp(max, ("c", "d", "a"), ("a", "e"), mode="eval")])
    assert (fused.inputs, fused.outputs, fused.mode) == (["b", "a", "d"], ["c", "a", "e"], {"eval"})
    assert Repeat(LambdaOp(abs, "a", "b"), lambda b, c: True).inputs == ["a", "c"]
    assert While(LambdaOp(abs, "a", "b"), lambda b, c: True).inputs == ["b", "c", "a"]


def test_forward_can_be_called_directly(framework):
    x = to_tensor(np.float32(0), framework)
    assert [float(value) for value in Repeat(add(), lambda x: x < 3).forward([x], {})] == [3]
    assert [float(value) for value in Fuse([add(), add(5, mode="eval")]).forward([x], {"mode": "train"})] == [1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fuse([]), "at least one op"),
        (lambda: Repeat(add(), 0), "at least 1"),
        (lambda: Repeat(add(), 2, max_iter=3), "leave it out"),
        (lambda: While(add(), True), "function of keys"),
        (lambda: While(add(), lambda *keys: True), "name each key"),
        (lambda: Sometimes(add(), 2), "between 0 and 1"),
        (lambda: OneOf(add(), add(), probs=[1]), "2 chances"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
