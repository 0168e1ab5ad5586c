import json

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from loading import Draw, Reads, assert_same, epoch_of, flat_labels, labels, numbers
from PIL import Image

import fe
from fe._core.modes import Phase
from fe._core.seeds import SampleRandom
from fe._data import run_on_batch
from fe._plan.node import resolve
from fe.dataset import DirDataset
from fe.op.numpyop import Batch, Delete, LambdaOp, RemoveIf
from fe.op.numpyop.univariate import GaussianNoise, Minmax, Onehot, ReadImage

TRAIN = Phase("train")


@given(
    count=st.integers(6, 16),
    size=st.integers(1, 6),
    steps=st.none() | st.integers(1, 12),
    replacement=st.none() | st.booleans(),
    drop_last=st.booleans(),
)
def test_a_cursor_resumes_at_any_batch(count, size, steps, replacement, drop_last):
    ops = [Draw(), Batch(size, drop_last), Draw("late")]
    if replacement is not None:
        ops.insert(1, RemoveIf(lambda y, draw: y > 5 and draw[0] < 0.5, replacement, ["y", "draw"]))
    pipeline = fe.Pipeline(Reads(count), ops=ops, num_process=0)
    with pipeline.runtime.loader(TRAIN, steps=steps) as loader:
        cursors, batches = [loader.state_dict()], []
        for batch in loader:
            batches.append(batch)
            cursors.append(json.loads(json.dumps(loader.state_dict())))
    for done, cursor in enumerate(cursors):
        with pipeline.runtime.loader(TRAIN, steps=steps) as loader:
            loader.load_state_dict(cursor)
            assert_same(list(loader), batches[done:])


def test_resuming_reads_no_consumed_sample():
    data = Reads(20)
    pipeline = fe.Pipeline(data, batch_size=4, ops=RemoveIf(lambda y: y % 4 == 0, False, "y"), shuffle=False)
    with pipeline.runtime.loader(TRAIN) as loader:
        assert next(loader)["y"].tolist() == [1, 2, 3, 5]
        cursor = loader.state_dict()
    data.seen.clear()
    with pipeline.runtime.loader(TRAIN) as loader:
        loader.load_state_dict(cursor)
        list(loader)
    assert data.seen == list(range(6, 20))


def test_a_loader_can_be_iterated_again():
    with fe.Pipeline(numbers(5), batch_size=2)("train") as loader:
        first = list(loader)
        assert len(loader) == len(first) == 3
        assert_same(list(loader), first)


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"{number:02d}.png")
    (tmp_path / "05.png").write_bytes(b"not an image")
    return DirDataset(tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_names_the_op_the_sample_and_its_file(folder, workers):
    class Unlucky(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    def check(path):
        if path.endswith("07.png"):
            raise Unlucky("no ", "good")

    pipeline = fe.Pipeline(folder, batch_size=3, ops=LambdaOp(check, "x"), num_process=workers)
    with pytest.raises(Unlucky, match=r"LambdaOp \(pipeline op 1\) in train mode, epoch 1, on sample 7 .*07.png") as e:
        epoch_of(pipeline)
    assert e.traceback[-1].name == "check"


def test_the_sample_at_fault_is_found_in_a_stacked_batch():
    pipeline = fe.Pipeline({"y": [0, 1, 7, 2]}, batch_size=4, ops=Onehot("y", "y", 3))
    with pytest.raises(ValueError, match="Onehot .* on sample 2"):
        epoch_of(pipeline)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_listed_once_and_batches_stay_full(folder, workers):
    pipeline = fe.Pipeline(folder, None, None, 4, ReadImage("x", "x"), workers, on_error="skip", shuffle=False)
    list(pipeline.runtime.loader(TRAIN, warmup=True))
    assert pipeline.runtime.drain_skipped() == []
    with pytest.warns(UserWarning, match="Skipping.*05.png"):
        batches = epoch_of(pipeline)
    assert [batch["x"][:, 0, 0, 0].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 6, 7, 8], [9, 10, 11]]
    saved = json.loads(json.dumps(pipeline.state_dict()))
    (record,) = pipeline.runtime.drain_skipped()
    assert (record["index"], record["op"], record["mode"]) == (5, "ReadImage (pipeline op 1)", "train")
    assert record["file"].endswith("05.png") and pipeline.runtime.drain_skipped() == []
    pipeline.load_state_dict(saved)
    assert pipeline.runtime.drain_skipped() == [record]


def test_a_runs_history_lists_the_skipped_samples():
    rows = tiny.dataset(tiny.batches(3))
    rows["id"] = np.arange(12)
    ops = LambdaOp(lambda number: 1 // int(number != 5), "id", "id")
    pipeline = fe.Pipeline(rows, batch_size=4, ops=ops, on_error="skip")
    with pytest.warns(UserWarning, match="Skipping"):
        history = (
            fe.Estimator(pipeline, fe.Network(tiny.regression(tiny.mlp("torch"))), epochs=2).fit(summary="run").history
        )
    records = [record for records in history["train"]["skipped_samples"].values() for record in records]
    assert [(record["epoch"], record["index"]) for record in records] == [(1, 5), (2, 5)]


@pytest.mark.filterwarnings("ignore:Skipping")
def test_skipping_stops_past_its_share_and_never_hides_a_wrong_graph():
    class Flaky(Reads):
        def __getitem__(self, index):
            return {"y": index // (index % 5 and 1)}

    assert len(flat_labels(epoch_of(fe.Pipeline(Flaky(20), batch_size=4, on_error="skip", max_skipped=0.2)))) == 16
    assert fe.Pipeline(Flaky(20), batch_size=4, on_error="skip", shuffle=False).runtime.keys(TRAIN) == {"y"}
    with pytest.raises(fe.DataError, match="3 samples failed.*max_skipped=0.1 of 20.*ZeroDivisionError"):
        epoch_of(fe.Pipeline(Flaky(20), batch_size=4, on_error="skip"))
    with pytest.raises(ZeroDivisionError, match="data set in train mode, epoch 1, on sample 0"):
        fe.Pipeline(Flaky(20), batch_size=4).get_results()
    with pytest.raises(fe.GraphError, match="2 outputs"):
        epoch_of(fe.Pipeline(numbers(4), batch_size=4, ops=LambdaOp(abs, "y", ["a", "b"]), on_error="skip"))


def test_a_torch_data_set_gets_x_and_y_and_repeatable_torch_draws():
    import torch

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.rand(2), index

    pipeline = fe.Pipeline(Noisy(), batch_size=6)
    before = torch.get_rng_state()
    batch = pipeline.get_results()
    assert torch.equal(before, torch.get_rng_state())
    assert batch["y"].tolist() == list(range(6)) and len(np.unique(batch["x"])) == 12
    torch.rand(1)
    assert_same([pipeline.get_results()], [batch])
    with pytest.raises(fe.DataError, match="tuple of 3 values"):
        fe.Pipeline(torch.utils.data.TensorDataset(*torch.ones(3, 4)), batch_size=2).get_results()


def native_batches(framework, count):
    if framework == "tf":
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices(numbers(count)).batch(4)
    import torch

    return torch.utils.data.DataLoader(torch.utils.data.StackDataset(**numbers(count)), batch_size=4)


def test_a_frameworks_own_loader_gives_its_batches_with_or_without_ops(framework):
    data = native_batches(framework, 10)
    plain = fe.Pipeline(data)
    assert plain.runtime.keys(TRAIN) == {"x", "y"} and plain.runtime.loader(TRAIN).steps == 3
    for epoch in (1, 2):
        assert labels(epoch_of(plain, epoch=epoch)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [flat_labels(epoch_of(plain, steps_per_epoch=1)) for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    with pytest.warns(UserWarning, match="ended after 3 of 5 batches"):
        assert len(epoch_of(plain, steps_per_epoch=5)) == 3
    summed = fe.Pipeline(data, ops=LambdaOp(lambda x: x.sum(), "x", "y"))
    assert flat_labels(epoch_of(summed)) == [6 * index for index in range(10)]
    with pytest.raises(fe.DataError, match="forms its own batches"):
        fe.Pipeline(data, batch_size=4)


def test_a_shuffling_data_loader_resumes_in_a_later_epoch():
    import torch

    def make():
        return fe.Pipeline(torch.utils.data.DataLoader(Reads(12), batch_size=2, shuffle=True))

    pipeline, resumed = make(), make()
    first = epoch_of(pipeline)
    with pipeline("train", 2) as loader:
        second = [next(loader), next(loader)]
        saved, cursor = pipeline.state_dict(), loader.state_dict()
        second += loader
    assert labels(first) != labels(second)
    resumed.load_state_dict(saved)
    with pytest.warns(UserWarning, match="Resuming a stream"):
        list(resumed.runtime.loader(TRAIN, first=1, warmup=True))
    with resumed("train", 2) as loader:
        loader.load_state_dict(cursor)
        assert_same(list(loader), second[2:])


def test_an_iterable_of_samples_is_batched_and_has_no_known_length():
    import torch

    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"y": index} for index in range(5))

    with fe.Pipeline(Counting(), batch_size=2)("train") as loader:
        assert loader.steps is None
        assert labels(loader) == [[0, 1], [2, 3], [4]]


def test_run_on_batch_gives_ops_the_stacked_batch():
    ops = [Minmax("x", "x"), LambdaOp(np.mean, "y", "mean"), GaussianNoise("image", "image"), Delete("y")]
    nodes = resolve(ops, TRAIN, "pop ")
    batch = {"x": np.array([[0, 2], [10, 5]]), "y": np.array([1, 2]), "image": np.full((2, 4, 4, 3), 99, np.uint8)}
    one, two = (run_on_batch(nodes, batch, {}, TRAIN, SampleRandom.at(1, [0, 1])) for _ in range(2))
    assert one["x"].tolist() == [[0, 1], [1, 0]] and one["mean"] == 1.5 and "y" not in one and "y" in batch
    assert (one["image"] == two["image"]).all() and (one["image"][0] != one["image"][1]).any()


@given(rows=st.integers(1, 200), size=st.integers(1, 9), steps=st.none() | st.integers(1, 90), last=st.booleans())
def test_loading_in_bulk_gives_the_batches_and_cursors_of_loading_singly(rows, size, steps, last):
    from fe.op.numpyop import Batch
    from fe.op.numpyop.meta import Sometimes
    from fe.op.numpyop.multivariate import HorizontalFlip

    def load(whole):
        fe.enable_deterministic(0)
        data = {"x": np.arange(rows * 4, dtype="f4").reshape(rows, 2, 2, 1)}
        ops = [Sometimes(HorizontalFlip(image_in="x")), Batch(size, drop_last=last and rows >= size)]
        with fe.Pipeline(data, ops=ops, num_process=0, whole_batches=whole)("train", steps_per_epoch=steps) as loader:
            return [(batch["x"].tolist(), loader.state_dict()) for batch in loader]

    assert load(True) == load(False)
