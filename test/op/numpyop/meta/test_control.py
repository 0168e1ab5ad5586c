import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import Draw, assert_same, epoch_of, flat_labels, numbers

import fe
from fe._core.seeds import set_seed
from fe.op.numpyop import Batch, Delete, LambdaOp, RemoveIf, forward_numpyop
from fe.op.numpyop.meta import Fuse, OneOf, Repeat, Sometimes, While
from fe.op.numpyop.multivariate import HorizontalFlip, Resize, VerticalFlip
from fe.op.numpyop.numpyop import BatchedOp
from fe.op.numpyop.univariate import CoarseDropout, Minmax


def add(amount, **options):
    return LambdaOp(lambda y: y + amount, "y", "y", **options)


def run(ops, count=1000, mode="train"):
    data = {"y": np.zeros(count, int)}
    return fe.Pipeline(data, data, batch_size=count, ops=ops, num_process=0).get_results(mode)


class Jitter(BatchedOp):
    def __init__(self):
        super().__init__("x", "x")
        self.sizes = []

    def _apply(self, columns, rng):
        self.sizes.append(len(rng))
        return [columns[0] + rng.uniform(size=(1, 1, 1)).astype(np.float32)]


LEAVES = st.sampled_from(
    [
        Jitter,
        lambda: HorizontalFlip(image_in="x"),
        lambda: VerticalFlip(image_in="x"),
        lambda: Resize(5, 7, image_in="x"),
        lambda: CoarseDropout("x", "x", max_holes=1, max_height=2, max_width=2),
        lambda: LambdaOp(lambda x: x + np.float32(np.random.rand()), "x", "x"),
        lambda: RemoveIf(lambda y: y > 0 and np.random.rand() < 0.2, False, "y"),
    ]
).map(lambda make: make())
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(Fuse, st.lists(inner, min_size=1, max_size=3)),
        st.builds(Sometimes, inner, st.floats(0, 1)),
        st.builds(OneOf, inner, inner),
        st.builds(Repeat, inner, st.integers(1, 3)),
        st.builds(Repeat, inner, st.just(lambda x: x[0, 0, 0] < 0.8), st.just(3)),
        st.builds(While, inner, st.just(lambda x: x[0, 0, 0] < 0.8), st.just(3)),
    ),
    max_leaves=6,
)


@given(st.lists(TREES, min_size=1, max_size=3))
def test_a_sample_gets_the_same_values_in_a_stacked_batch_as_alone(ops):
    data = {"x": np.random.default_rng(0).random((12, 6, 6, 3), np.float32), "y": np.arange(12)}
    keep = Batch(collate_fn=lambda samples: {f"x{sample['y']}": sample["x"] for sample in samples})
    set_seed(0)
    whole, alone = (epoch_of(fe.Pipeline(data, None, None, size, [*ops, keep], 0)) for size in (12, 1))
    assert_same(whole, [{key: batch[key] for batch in alone for key in batch}])


def test_a_built_in_body_runs_once_on_the_chosen_rows():
    jitter = Jitter()
    batch = fe.Pipeline({"x": np.zeros((200, 1, 1, 1))}, batch_size=200, ops=Sometimes(jitter)).get_results()
    assert jitter.sizes == [np.count_nonzero(batch["x"])]


def test_chances_are_kept_and_ops_draw_independently():
    set_seed(0)
    shares = np.bincount(run([Sometimes(add(1), 0.3), Sometimes(add(2))])["y"]) / 1000
    np.testing.assert_allclose(shares, [0.35, 0.15, 0.35, 0.15], atol=0.05)
    one_of = OneOf(add(0), add(1, mode="train"), add(2), add(3), probs=[0.2, 0.6, 0, 0.2])
    np.testing.assert_allclose(np.bincount(run(one_of)["y"]) / 1000, [0.2, 0.6, 0, 0.2], atol=0.05)
    np.testing.assert_allclose(np.bincount(run(one_of, mode="eval")["y"]) / 1000, [0.5, 0, 0, 0.5], atol=0.05)
    assert set(run(Repeat(Sometimes(add(1)), 3))["y"]) == {0, 1, 2, 3}


def test_after_batch_the_choice_is_made_once_per_batch():
    batches = epoch_of(fe.Pipeline({"y": [0] * 200}, ops=[Batch(4), Sometimes(add(1))]))
    assert {batch["y"].sum() for batch in batches} == {0, 4}


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (Repeat(add(2), 3), [6, 7, 8, 9, 10]),
        (Repeat(add(2), lambda y: y < 4), [4, 5, 4, 5, 6]),
        (Repeat(add(1), lambda y: True, max_iter=1), [1, 2, 3, 4, 5]),
        (While(add(2), lambda y: y < 3), [4, 3, 4, 3, 4]),
        (While(add(1), lambda y: y < 4, max_iter=2), [2, 3, 4, 4, 4]),
        (Fuse([add(1), add(10, mode="eval"), Repeat([add(1), add(1)], 2)]), [5, 6, 7, 8, 9]),
    ],
)
def test_loops_count_their_passes_for_each_sample(op, expected):
    assert flat_labels(epoch_of(fe.Pipeline(numbers(5), batch_size=5, ops=op, shuffle=False))) == expected
    assert [op.forward([y], {"mode": "train"}) for y in range(5)] == [[y] for y in expected]


def test_a_key_that_only_some_samples_get_is_an_error_only_when_read():
    assert run(Sometimes(Draw(), 1), 4).keys() == {"y"}
    assert run(Fuse([Draw("a"), Draw("b"), Delete("a")]), 4).keys() == {"y", "b"}
    assert run([Draw(), Sometimes(Delete("draw"), 0)], 4).keys() == {"y"}
    with pytest.raises(fe.GraphError, match="only the body of Sometimes"):
        run([Sometimes(Draw()), Minmax("draw", "draw")], 4)


def test_an_error_names_the_inner_op():
    with pytest.raises(ZeroDivisionError, match=r"LambdaOp \(pipeline op 1.2\).*on sample 0"):
        run(Fuse([add(1), LambdaOp(lambda: 1 / 0)]), 2)
    with pytest.raises(ValueError, match=r"(?s)one True or False.*While \(pipeline op 2\)"):
        run([Draw(), While(add(1), lambda draw: draw > 0)], 2)


def test_forward_numpyop_writes_into_the_data():
    data = {"y": 1, "x": np.array([0, 4])}
    assert forward_numpyop([Repeat(add(1), 2), Minmax("x", "z"), Delete("x")], data, {}) is None
    assert data.keys() == {"y", "z"} and data["y"] == 3 and data["z"].tolist() == [0, 1]
    assert forward_numpyop([add(1), RemoveIf(lambda: True, False)], data, {}).replacement is False
    assert data["y"] == 3


def test_forward_numpyop_returns_a_batch_in_the_framework_asked_for(framework):
    data = {"x": np.array([[0, 4], [8, 6]])}
    forward_numpyop([Minmax("x", "x")], data, {}, batched=framework)
    forward_numpyop([LambdaOp(np.sum, "x", "total")], data, {}, batched=framework)
    assert data["x"].numpy().tolist() == [[0, 1], [1, 0]] and data["total"].numpy() == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sometimes(add(1), 50), "between 0 and 1"),
        (lambda: OneOf(add(1), add(2), probs=[0.5, 0.6]), "sum to 1"),
        (lambda: OneOf(), "at least one op"),
        (lambda: Repeat(add(1), 2, max_iter=3), "leave it out"),
        (lambda: Fuse([Batch(2)]), "cannot hold a Batch"),
        (lambda: RemoveIf(bool, "y"), "inputs="),
        (lambda: LambdaOp("x", "x"), "must be a function"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
