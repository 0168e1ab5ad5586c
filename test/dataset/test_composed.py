import itertools
import json

import numpy as np
import pytest
from loading import assert_same, epoch_of, flat_labels, labels, numbers

import fe
from fe._core.modes import Phase
from fe._core.seeds import set_seed
from fe.dataset import BatchDataset, ExtendDataset, GeneratorDataset, InterleaveDataset, NumpyDataset, OpDataset
from fe.op.numpyop import Batch, LambdaOp, RemoveIf


def span(start, stop, key="y"):
    return NumpyDataset({key: np.arange(start, stop)})


def test_a_batch_dataset_takes_set_shares_and_repeats_the_smaller_set():
    data = BatchDataset([span(0, 12), span(100, 102)], [3, 1])
    assert len(data) == 4 and data.fe_batch_indices(2) == [[6, 7, 8], [0]]
    assert [sample["y"] for sample in data[1]] == [3, 4, 5, 101]
    assert sorted(flat_labels(batches := epoch_of(fe.Pipeline(data)))) == [*range(12), 100, 100, 101, 101]
    assert [(batch["y"] >= 100).sum() for batch in batches] == [1] * 4
    assert list(map(len, labels(epoch_of(fe.Pipeline(data), steps_per_epoch=9)))) == [4] * 9
    data.fe_reset_ds(seed=1)
    shuffled = [index for number in range(4) for index in data.fe_batch_indices(number)[0]]
    assert sorted(shuffled) == list(range(12)) != shuffled
    with pytest.warns(UserWarning, match="batch_size has no effect"):
        fe.Pipeline(data, batch_size=8)


def test_a_batch_dataset_draws_by_probability_without_early_repeats():
    set_seed(0)
    batches = epoch_of(fe.Pipeline(BatchDataset([span(0, 1600), span(-100, 0)], 10, [0.8, 0.2])))
    found = np.array(labels(batches))
    assert found.shape == (200, 10) and abs((found >= 0).mean() - 0.8) < 0.03
    assert len(set(found[found >= 0][:1500])) == 1500 and len(set((found >= 0).sum(1))) > 2


def test_a_batch_dataset_pairs_data_sets_with_different_keys():
    data = BatchDataset([span(0, 6, "a"), [{"b": 10}, {"b": 11}]], 2)
    assert data[1] == [{"a": 2, "b": 10}, {"a": 3, "b": 11}]
    pipeline = fe.Pipeline(data, ops=LambdaOp(lambda a, b: a + b, ["a", "b"], "y"), shuffle=False)
    assert labels(epoch_of(pipeline)) == [[10, 12], [12, 14], [14, 16]]


def test_splitting_splits_each_data_set_or_none():
    data = BatchDataset([span(0, 20), span(100, 110)], 2)
    part = data.split(0.2, seed=1)
    assert [list(map(len, side.datasets)) for side in (data, part)] == [[16, 8], [4, 2]]
    assert not set(flat_labels(epoch_of(fe.Pipeline(data)))) & set(flat_labels(epoch_of(fe.Pipeline(part))))
    assert "y" in str(part.summary())
    uneven = BatchDataset([span(0, 20), span(0, 1)], 2)
    with pytest.raises(ValueError):
        uneven.split(0.5)
    assert len(uneven.datasets[0]) == 20


def test_an_interleave_dataset_takes_turns_with_each_sets_own_ops():
    data = InterleaveDataset({"a": span(0, 9), "b": span(0, 7, "z")}, ["a", "a", "b"])
    ops = [LambdaOp(lambda z: z + 100, "z", "y", ds_id="b"), Batch(3, ds_id="b")]
    pipeline = fe.Pipeline(data, batch_size=2, ops=ops, shuffle=False)
    assert pipeline.runtime.keys(Phase("train")) == {"y"}
    assert labels(epoch_of(pipeline)) == [[0, 1], [2, 3], [100, 101, 102], [4, 5], [6, 7], [103, 104, 105]]
    data.set_batch_sizes([4, 1])
    assert len(data) == 3 and data[2] == [{"z": 0}]
    nested = InterleaveDataset([BatchDataset([span(0, 2), span(5, 7)], 1), span(10, 16)])
    found = labels(epoch_of(fe.Pipeline(nested, batch_size=3, shuffle=False)))
    assert found == [[0, 5], [10, 11, 12], [1, 6], [13, 14, 15]]


def test_an_extend_dataset_sets_the_epoch_and_draws_from_all_the_data():
    longer = flat_labels(epoch_of(fe.Pipeline(ExtendDataset(span(0, 4), 10), batch_size=3)))
    assert len(longer) == 10 and sorted(longer[:4]) == sorted(longer[4:8]) == [0, 1, 2, 3]
    shorter = flat_labels(epoch_of(fe.Pipeline(ExtendDataset(span(0, 1000), 10), batch_size=3)))
    assert len(set(shorter)) == 10 and max(shorter) >= 10
    assert len(epoch_of(fe.Pipeline(ExtendDataset(BatchDataset(span(0, 4), 2), 5)))) == 5
    assert ExtendDataset(span(0, 4), 10)[9] == {"y": 1}


def test_an_op_dataset_runs_its_ops_on_each_read():
    ops = [RemoveIf(lambda y: y == 1, False, "y"), LambdaOp(lambda y: 2 * y, "y", "y")]
    source = NumpyDataset(numbers(5))
    data = OpDataset(source, ops, "train", output_keys="y")
    assert data[2] == {"y": 4} and data[1].replacement is False and source[2]["y"] == 2
    assert labels(epoch_of(fe.Pipeline(data, batch_size=2, shuffle=False))) == [[0, 4], [6, 8]]
    OpDataset(source, ops, "train")[2]["x"][...] = -1
    assert (source[2]["x"] == 2).all()
    with pytest.warns(UserWarning, match="'x'"):
        OpDataset.handle_warning({"x"})


def counting():
    buffer = np.zeros(1)
    for index in itertools.count():
        buffer[0] = np.random.rand()
        yield {"y": index, "noise": buffer}


def test_a_generator_goes_on_across_epochs_and_looking_uses_nothing_up():
    data = GeneratorDataset(counting(), 5)
    pipeline = fe.Pipeline(data, batch_size=2)
    assert "noise" in str(data.summary()) and pipeline.runtime.keys(Phase("train")) == {"y", "noise"}
    with pipeline.runtime.loader(Phase("train"), warmup=True) as loader:
        assert len(list(loader)) == 3
    batches = epoch_of(pipeline) + epoch_of(pipeline, epoch=2)
    assert labels(batches) == [[0, 1], [2, 3], [4], [5, 6], [7, 8], [9]]
    assert len({value for batch in batches for value in batch["noise"].flat}) == 10
    assert data[0]["y"] == 10


def test_a_generator_resumes_in_the_middle_of_an_epoch():
    pipeline, resumed = (fe.Pipeline(GeneratorDataset(counting, 6), batch_size=2) for _ in range(2))
    epoch_of(pipeline)
    with pipeline("train", 2) as loader:
        next(loader)
        saved, cursor = json.loads(json.dumps([pipeline.state_dict(), loader.state_dict()]))
        rest = list(loader)
    resumed.load_state_dict(saved)
    with pytest.warns(UserWarning, match="first 8 items"), resumed("train", 2) as loader:
        loader.load_state_dict(cursor)
        assert_same(list(loader), rest)


def test_a_generator_that_ends_warns_and_then_raises():
    pipeline = fe.Pipeline(GeneratorDataset(itertools.islice(counting(), 3), 10), batch_size=2)
    with pytest.warns(UserWarning, match="ended after 2 of 5 batches"):
        assert labels(epoch_of(pipeline)) == [[0, 1], [2]]
    with pytest.raises(fe.DataError, match="used up"):
        epoch_of(pipeline, epoch=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchDataset([span(0, 4), numbers(4)], 2), "all keys or none"),
        (lambda: BatchDataset([span(0, 4), span(0, 4, "z")], [1, 2]), "paired"),
        (lambda: BatchDataset([span(0, 4)] * 2, [1, 2, 3]), "3 entries for 2"),
        (lambda: BatchDataset([span(0, 4)] * 2, 4, [0.5, 0.6]), "add up to 1"),
        (lambda: OpDataset(ExtendDataset(GeneratorDataset(counting, 4), 8), [], "train"), "by index"),
        (lambda: InterleaveDataset([span(0, 4)] * 2, [0]), "never uses"),
        (lambda: InterleaveDataset({"cats": span(0, 4)}, ["cat"]), "Did you mean 'cats'"),
        (lambda: ExtendDataset(span(0, 4), 8).split(0.5), "Split first"),
        (lambda: GeneratorDataset(counting, 4).split(0.5), "cannot be split"),
        (lambda: fe.Pipeline(GeneratorDataset(counting, 4), validation_split=0.5), "pass eval_data"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
