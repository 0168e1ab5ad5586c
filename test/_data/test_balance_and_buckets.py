"""Drawing the classes equally often, and batching samples of like length."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import epoch_of, flat_labels, labels

import fe
from fe.dataset import BatchDataset
from fe.op.numpyop import Batch, LambdaOp, RemoveIf


def classes(*sizes):
    names = np.repeat(["a", "b", "c"][: len(sizes)], sizes)
    return {"y": np.arange(len(names)), "label": names}


@given(sizes=st.lists(st.integers(2, 30), min_size=2, max_size=3), shuffle=st.booleans(), as_list=st.booleans())
def test_classes_come_equally_often_and_none_repeats_a_sample_early(sizes, shuffle, as_list):
    fe.enable_deterministic(0)
    columns = classes(*sizes)
    data = [{"y": y, "label": label} for y, label in zip(*columns.values(), strict=True)] if as_list else columns
    pipeline = fe.Pipeline(data, data, batch_size=len(sizes), balance="label", shuffle=shuffle, num_process=0)
    batches = epoch_of(pipeline)
    assert len(flat_labels(batches)) == sum(sizes)
    assert all(len(set(batch["label"])) == len(batch["label"]) for batch in batches)
    seen = Counter(flat_labels(batches))
    for name in set(columns["label"]):
        counts = [seen[y] for y in columns["y"][columns["label"] == name]]
        assert max(counts) - min(counts) <= 1
    assert flat_labels(epoch_of(pipeline, "eval")) == list(range(sum(sizes)))


@pytest.mark.parametrize("shuffle", [True, False])
def test_balance_reaches_all_of_a_large_class_and_no_held_out_sample(shuffle):
    fe.enable_deterministic(0)
    pipeline = fe.Pipeline(classes(40, 10), batch_size=8, balance="label", validation_split=0.2, shuffle=shuffle)
    trained = {y for epoch in range(1, 13) for y in flat_labels(epoch_of(pipeline, epoch=epoch))}
    assert trained == set(range(50)) - set(flat_labels(epoch_of(pipeline, "eval")))


@pytest.mark.parametrize(
    ("data", "key", "message"),
    [
        (classes(3, 3), "lable", "Did you mean 'label'"),
        (classes(3, 3), "y", "no classes"),
        ({"label": [1.0, np.nan, 1.0]}, "label", "1 of 3 have none"),
        (iter([{"label": 1}]), "label", "by index"),
        (BatchDataset(classes(3, 3), 2), "label", "by index"),
        (classes(3, 3), True, "name of a key"),
        (None, "label", "Pass train_data"),
    ],
)
def test_what_cannot_be_balanced_is_refused(data, key, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fe.Pipeline(data, balance=key).get_results()


def texts(count, *ops, **options):
    lengths = np.random.default_rng(0).integers(1, 60, count)
    data = {"y": np.arange(count), "length": lengths}
    tokens = LambdaOp(lambda n: (np.full(n, 7), np.full(n, 3)), "length", ("ids", "labels"))
    batch = Batch(4, pad_value={"ids": 0, "labels": -100}, bucket_by="ids", **options)
    fe.enable_deterministic(0)
    return fe.Pipeline(data, data, ops=[tokens, batch, *ops], num_process=0)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_buckets_pad_little_and_give_each_sample_once(mode):
    batches = epoch_of(texts(302), mode)
    assert sorted(flat_labels(batches)) == list(range(302))
    assert [len(batch["y"]) for batch in batches] == [4] * 75 + [2]
    for batch in batches:
        filled = np.arange(batch["length"].max()) < batch["length"][:, None]
        assert (batch["ids"] == np.where(filled, 7, 0)).all() and (batch["labels"] == np.where(filled, 3, -100)).all()
    assert sum(batch["ids"].size for batch in batches) < 1.08 * sum(batch["length"].sum() for batch in batches)
    widths = [batch["ids"].shape[1] for batch in batches[:32]]
    assert (widths == sorted(widths)) == (mode == "eval")


def test_buckets_follow_the_epochs_length_and_drop_last_drops_by_position():
    assert sorted(flat_labels(epoch_of(texts(302), "eval", steps_per_epoch=40))) == list(range(160))
    assert sorted(flat_labels(epoch_of(texts(30, drop_last=True), "eval"))) == list(range(28))
    pipeline = texts(302)
    assert labels([pipeline.get_results()]) == labels(epoch_of(pipeline, shuffle=False))[:1]
    assert list(epoch_of(pipeline, output_keys="y")[0]) == ["y"]


def test_a_cursor_resumes_inside_a_window_from_which_batches_are_removed():
    pipeline = texts(150, RemoveIf(lambda y: y[0] % 3 == 0, inputs="y"))
    with pipeline("train") as loader:
        steps = [(batch["y"].tolist(), loader.state_dict()) for batch in loader]
    assert sum(len(rows) for rows, _ in steps) == 150
    for done in range(0, len(steps), 5):
        with pipeline("train") as loader:
            loader.load_state_dict(steps[done][1])
            assert labels(loader) == [rows for rows, _ in steps[done + 1 :]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"ids": [[1], [1, 2]]}, {"bucket_by": "id", "pad_value": 0}, "Did you mean 'ids'"),
        ({"ids": [1, 2]}, {"bucket_by": "ids"}, "has a length"),
        ({"ids": [[1], [1, 2]], "mask": [[1], [1, 1]]}, {"pad_value": {"ids": 0}}, "'mask' cannot be batched"),
        ({"ids": [1, 2]}, {"pad_value": {"ids": [0]}}, "dict of them by key"),
        ({"ids": [1, 2]}, {"bucket_by": ["ids"]}, "name of one key"),
    ],
)
def test_what_cannot_be_bucketed_or_padded_is_refused(data, options, message):
    with pytest.raises((TypeError, ValueError, fe.GraphError), match=message):
        fe.Pipeline(data, ops=Batch(2, **options)).get_results()


def test_data_that_forms_its_own_batches_cannot_be_bucketed():
    with pytest.raises(fe.DataError, match="forms its own"):
        fe.Pipeline(BatchDataset({"ids": [[1], [2]]}, 2), ops=Batch(bucket_by="ids")).get_results()
