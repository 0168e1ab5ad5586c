"""What evaluations and tests go through, and the splits that keep them apart from training."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import assert_same, epoch_of, flat_labels, labels, numbers

import fe
from fe._core.seeds import derive
from fe.dataset import BatchDataset, ExtendDataset, GeneratorDataset, InterleaveDataset, NumpyDataset, OpDataset
from fe.op.numpyop import Batch, RemoveIf


def ids(start, count, key="y"):
    return NumpyDataset({key: np.arange(start, start + count)})


def counting(length=8, start=0):
    return GeneratorDataset(lambda: ({"y": number} for number in itertools.count(start)), length)


def scored(data, mode, steps=None, **options):
    return epoch_of(fe.Pipeline(**{f"{mode}_data": data}, num_process=0, **options), mode, steps_per_epoch=steps)


@pytest.mark.parametrize("mode", ["eval", "test"])
def test_remove_if_repeats_no_sample(mode):
    odd = RemoveIf(lambda y: y % 2, inputs="y")
    looping = GeneratorDataset(({"y": y} for y in itertools.cycle(range(10))), 10)
    for data, ops in [(ids(0, 10), odd), (OpDataset(ids(0, 10), [odd], mode), None), (looping, odd)]:
        assert labels(scored(data, mode, batch_size=4, ops=ops)) == [[0, 2, 4, 6], [8]]
    assert labels(scored(ids(0, 10), mode, steps=2, batch_size=4, ops=odd)) == [[0, 2, 4, 6], [8]]
    assert flat_labels(scored(BatchDataset(ids(0, 10), 4), mode, steps=5, ops=odd)) == [0, 2, 4, 6, 8]
    late = [Batch(4), RemoveIf(lambda y: 4 in y, inputs="y")]
    assert labels(scored(ids(0, 10), mode, ops=late)) == [[0, 1, 2, 3], [8, 9]]


@pytest.mark.parametrize(
    ("named", "count"), [(None, 10), ("!train", 10), ("!infer", 10), ("test", 8), (("eval", "test"), 8)]
)
def test_drop_last_holds_in_a_test_only_if_the_op_names_that_mode(named, count):
    ops = Batch(4, drop_last=True, mode=named)
    for data in (ids(0, 10), counting(10), InterleaveDataset([ids(0, 10)])):
        assert flat_labels(scored(data, "test", ops=ops)) == list(range(count))
    assert len(flat_labels(scored(ids(0, 10), "eval", ops=Batch(4, drop_last=True)))) == 8


@given(
    lengths=st.lists(st.integers(1, 12), min_size=2, max_size=2),
    shares=st.lists(st.integers(1, 4), min_size=2, max_size=2),
    mode=st.sampled_from(["eval", "test"]),
)
def test_data_sets_that_form_batches_give_each_sample_once(lengths, shares, mode):
    parts = [ids(0, lengths[0]), ids(lengths[0], lengths[1])]
    everything = list(range(sum(lengths)))
    for data in (BatchDataset(parts, shares), BatchDataset(parts, sum(shares), [0.3, 0.7])):
        batches = labels(scored(data, mode))
        assert sorted(itertools.chain(*batches)) == everything
        assert all(len(batch) == sum(shares) for batch in batches[:-1])
    for data in (InterleaveDataset(parts, [0, 1, 0]), InterleaveDataset([BatchDataset(parts[0], 2), parts[1]])):
        assert sorted(flat_labels(scored(data, mode, batch_size=shares[0]))) == everything


def test_shares_turns_and_pairs_hold_while_the_data_lasts():
    parts = [ids(0, 7), ids(10, 2)]
    assert labels(scored(BatchDataset(parts, [2, 1]), "test")) == [[0, 1, 10], [2, 3, 11], [4, 5, 6]]
    assert labels(scored(InterleaveDataset(parts), "test", batch_size=3)) == [[0, 1, 2], [10, 11], [3, 4, 5], [6]]
    pairs = scored(BatchDataset([ids(0, 5), ids(10, 5, "x")], 3), "test")
    assert labels(pairs) == [[0, 1, 2], [3, 4]] and pairs[1]["x"].tolist() == [13, 14]


def test_a_test_is_not_extended():
    with pytest.warns(UserWarning, match="test_data is not extended"):
        assert flat_labels(scored(ExtendDataset(ids(0, 5), 12), "test", batch_size=4)) == list(range(5))
    assert len(flat_labels(scored(ExtendDataset(ids(0, 5), 12), "eval", batch_size=4))) == 12


def test_an_extended_generator_goes_on():
    pipeline = fe.Pipeline(ExtendDataset(counting(), 20), batch_size=5)
    assert [flat_labels(epoch_of(pipeline, epoch=n)) for n in (1, 2)] == [list(range(20)), list(range(20, 40))]


@pytest.mark.filterwarnings("ignore:Resuming a stream")
@pytest.mark.parametrize("num_process", [0, 2])
def test_a_batch_dataset_reads_generators_in_order_and_resumes(num_process):
    def pipeline():
        fe.enable_deterministic(0)
        data = BatchDataset([counting(), ids(-4, 4), ExtendDataset(counting(start=100), 2)], [2, 1, 1])
        return fe.Pipeline(data, num_process=num_process)

    first = pipeline()
    whole = [*epoch_of(first), *epoch_of(first, epoch=2)]
    assert [[*y[:2], y[3]] for y in labels(whole)] == [[2 * n, 2 * n + 1, 100 + n] for n in range(8)]
    broken, resumed = pipeline(), pipeline()
    epoch_of(broken)
    with broken("train", 2) as loader:
        next(loader)
        resumed.load_state_dict(broken.state_dict())
        cursor = loader.state_dict()
    resumed.num_process = 0
    with resumed("train", 2) as loader:
        loader.load_state_dict(cursor)
        assert_same(list(loader), whole[5:])


def test_looking_at_a_batch_uses_up_no_sample_of_a_generator():
    data = BatchDataset(counting(4), 2)
    assert [[sample["y"] for sample in data[n]] for n in (1, 0)] == [[2, 3], [0, 1]]
    assert labels(epoch_of(fe.Pipeline(data))) == [[0, 1], [2, 3]]


def test_a_generator_that_ends_inside_a_batch_dataset_is_an_error():
    with pytest.raises(fe.DataError, match="ended after 3 samples"):
        epoch_of(fe.Pipeline(BatchDataset(GeneratorDataset([{"y": 0}] * 3, 8), 2)))


def held_out(state=None):
    pipeline = fe.Pipeline(numbers(50), batch_size=50, validation_split=0.2)
    if state:
        pipeline.load_state_dict(state(pipeline.state_dict()))
    return flat_labels(epoch_of(pipeline, "eval"))


def test_splits_without_a_seed_are_the_same_in_every_process():
    def splits():
        return (
            ids(0, 50).split(0.2)["y"].tolist(),
            BatchDataset(ids(0, 50), 2).split(0.2).fe_batch_indices(0),
            held_out(),
        )

    assert splits() == splits()
    assert splits()[0] == ids(0, 50).split(0.2, seed=0)["y"].tolist() != ids(0, 50).split(0.2, seed=1)["y"].tolist()
    assert held_out(lambda state: state) == held_out()


def test_a_seeded_run_and_a_stored_one_keep_their_validation_split():
    expected = sorted(np.random.default_rng(derive(7, "validation")).choice(50, 10, replace=False))
    format_1 = {"seed": 7, "skipped": [], "drained": 0, "ops": [], "data": [{}, {}]}
    assert held_out(lambda state: format_1) == expected != held_out()
    fe.enable_deterministic(7)
    assert held_out() == expected
