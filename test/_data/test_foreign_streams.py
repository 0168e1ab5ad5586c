"""Streams of Hugging Face, torchdata and torch: their states, their epochs, their splits, and evaluations on them."""

import itertools
import pickle
import warnings

import datasets
import numpy as np
import pytest
import tiny
from loading import assert_same, epoch_of, flat_labels
from sources import Restartable, Resumable, Rows, row
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import fe
from fe._core.modes import Phase
from fe._state.codec import pack, unpack
from fe.dataset import BatchDataset, CombinedDataset, ExtendDataset, GeneratorDataset, NumpyDataset
from fe.op.numpyop import LambdaOp
from fe.trace import Trace
from fe.trace.io import RestoreWizard

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

ROWS = [row(number) for number in range(22)]


def hugging_face(read):
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=3).map(lambda s: read.append(s["y"]) or s)


class Noted(list):
    def __init__(self, read):
        super().__init__(ROWS)
        self.read = read

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


STREAMS = {
    "datasets": (hugging_face, 4),
    "datasets in a loader": (lambda read: StatefulDataLoader(hugging_face(read), 4), None),
    "shuffling loader": (lambda read: StatefulDataLoader(Noted(read), 4, shuffle=True), None),
    "weighted loader": (
        lambda read: StatefulDataLoader(Noted(read), 4, sampler=WeightedRandomSampler(range(1, 23), 22)),
        None,
    ),
}


def run(make, size, steps, saved=None, stop=None):
    """The batches of three epochs, or the first `stop` and the state after those."""
    fe.enable_deterministic(5)
    pipeline, batches = fe.Pipeline(make(), batch_size=size, num_process=0), []
    state, first, cursor = unpack(saved) if saved else (None, 1, None)
    pipeline.runtime.keys(Phase("train"))
    if state:
        pipeline.load_state_dict(state)
    for epoch in range(first, 4):
        with pipeline.runtime.loader(Phase("train", epoch), steps=steps) as loader:
            if cursor and epoch == first:
                loader.load_state_dict(cursor)
            for batch in loader:
                batches.append(batch)
                if len(batches) == stop:
                    return batches, pack([pipeline.state_dict(), epoch, loader.state_dict()])
    return batches, None


@pytest.mark.parametrize("steps", [None, 4])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_with_a_state_resumes_at_any_step_and_is_not_replayed(name, steps, monkeypatch):
    monkeypatch.setattr("fe.dataset._stream._CHEAP_SECONDS", 60)
    (make, size), read = STREAMS[name], []
    whole, _ = run(lambda: make(read), size, steps)
    total = len(read)
    for stop in range(2, len(whole)):
        before, saved = run(lambda: make([]), size, steps, stop=stop)
        read.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Resuming a stream")
            assert_same(before + run(lambda: make(read), size, steps, saved)[0], whole)
        assert len(read) <= total - len(flat_labels(before)) + 12  # The keys, and up to two batches again.


@pytest.mark.filterwarnings("error:Resuming a stream", "ignore:.*fork", "ignore:This DataLoader will create")
def test_a_stateful_loader_with_processes_of_its_own_resumes():
    def make():
        return StatefulDataLoader(ROWS, 4, shuffle=True, num_workers=2)

    before, saved = run(make, None, 4, stop=7)
    assert_same(before + run(make, None, 4, saved)[0], run(make, None, 4)[0])


@pytest.mark.filterwarnings("ignore:Resuming a stream")
def test_a_shuffle_buffer_loses_no_row_in_a_resume():
    def make():
        return hugging_face([]).shuffle(seed=1, buffer_size=8)

    whole, _ = run(make, 4, None)
    epochs = [flat_labels(whole[start : start + 6]) for start in (0, 6)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(22)) and epochs[0] != epochs[1]
    before, saved = run(make, 4, None, stop=8)
    assert_same(before + run(make, 4, None, saved)[0], whole)


def test_set_epoch_is_called_for_each_pass_of_the_training_alone():
    def loader():
        return DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0))

    pipeline, sampler = fe.Pipeline(loader(), loader()), DistributedSampler(ROWS, 1, 0)
    first = list(sampler)
    for epoch in (1, 2, 3):
        sampler.set_epoch(epoch - 1)
        assert flat_labels(epoch_of(pipeline, epoch=epoch)) == list(sampler)
        assert flat_labels(epoch_of(pipeline, "eval", epoch=epoch)) == first


class Notes(Trace):
    def __init__(self, stop=None):
        super().__init__(inputs="id")
        self.stop, self.seen = stop, {"train": [], "eval": []}

    def on_batch_end(self, data):
        self.seen[self.system.mode] += data["id"].tolist()
        if self.system.mode == "train" and self.system.global_step == self.stop:
            raise InterruptedError


def fit(train, held_out=None, traces=(), size=4, **options):
    fe.enable_deterministic(5)
    sample = {key: value[0] for key, value in tiny.batches(1)[0].items()}
    ops = [LambdaOp(lambda y: (y, sample["x"], sample["y"]), "y", ("id", "x", "y"))]
    pipeline = fe.Pipeline(train, held_out, batch_size=size, ops=ops, num_process=0)
    network = fe.Network(tiny.regression(tiny.mlp("torch")))
    fe.Estimator(pipeline, network, traces=list(traces), log_steps=None, **options).fit()


@pytest.mark.parametrize("make", [lambda: hugging_face([]), lambda: Resumable(22), lambda: Rows(22)])
def test_a_run_on_a_stream_goes_on_across_epochs_and_resumes_without_a_warning(make, tmp_path, capsys):
    whole, broken, resumed = Notes(), Notes(stop=10), Notes()
    options = {"epochs": 4, "train_steps_per_epoch": 4, "eval_steps_per_epoch": 2, "eval_every": 3}
    fit(make(), make(), [whole], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(Resuming a stream|may differ)")
        with pytest.raises(InterruptedError):
            fit(make(), make(), [broken, RestoreWizard(tmp_path)], **options)
        fit(make(), make(), [resumed, RestoreWizard(tmp_path)], **options)
    trained = whole.seen["train"]
    assert sorted(trained[:44]) == sorted([*range(22)] * 2)
    assert resumed.seen == whole.seen and "Resuming after step 9" in capsys.readouterr().out
    assert whole.seen["eval"] == whole.seen["eval"][:8] * 6


def test_predict_reads_a_source_in_order():
    ops = [LambdaOp(lambda y: np.full(4, y, "float32"), "y", "x")]
    network = fe.Network(
        [fe.op.tensorop.LambdaOp(lambda x: x[:, 0], "x", "number"), *tiny.regression(tiny.mlp("torch"))]
    )
    estimator = fe.Estimator(fe.Pipeline(Rows(22), batch_size=4, ops=ops), network, epochs=1)
    assert estimator.predict(Rows(10), keys="number")["number"].tolist() == list(range(10))


def test_a_generator_inside_a_batch_dataset_is_said_to_be_replayed(tmp_path):
    data = BatchDataset([GeneratorDataset(map(row, itertools.count()), 4), ROWS[:4]], 2)
    with pytest.warns(UserWarning, match="train data is a BatchDataset, which can only be read again"):
        fit(data, traces=[RestoreWizard(tmp_path)], size=None, epochs=1)


def noisy():
    return (row(number) | {"noise": np.random.rand()} for number in itertools.count())


@pytest.mark.parametrize(
    ("make", "size", "steps"),
    [
        (noisy, 4, 2),
        (lambda: itertools.islice(noisy(), 6), 4, None),
        (lambda: GeneratorDataset(noisy, 6), 4, None),
        (lambda: BatchDataset([GeneratorDataset(noisy, 6)], 2), None, None),
        (lambda: Restartable(22), 4, 2),
        (lambda: Resumable(22), 4, 2),
        (lambda: DataLoader(ROWS, 4, shuffle=True), None, 2),
    ],
)
def test_each_evaluation_scores_the_same_rows_also_after_a_resume(make, size, steps):
    fe.enable_deterministic(0)
    pipeline, resumed = (fe.Pipeline(eval_data=make(), batch_size=size) for _ in range(2))
    first = epoch_of(pipeline, "eval", steps_per_epoch=steps)
    assert_same(epoch_of(pipeline, "eval", epoch=2, steps_per_epoch=steps), first)
    resumed.load_state_dict(unpack(pack(pipeline.state_dict())))
    assert flat_labels(epoch_of(resumed, "eval", epoch=3, steps_per_epoch=steps)) == flat_labels(first)


def counting():
    return map(row, itertools.count())


def test_a_copy_of_a_pipeline_keeps_the_rows_of_its_evaluation():
    pipeline = fe.Pipeline(eval_data=GeneratorDataset(counting, 6), batch_size=4)
    with pipeline("eval") as loader:
        next(loader)
    assert flat_labels(epoch_of(pickle.loads(pickle.dumps(pipeline)), "eval")) == list(range(6))


def test_an_evaluation_on_part_of_a_stream_that_never_repeats_is_refused_before_step_1():
    class Drifting:
        numbers = itertools.count()

        def __iter__(self):
            return map(row, self.numbers)

    notes = Notes()
    with pytest.raises(fe.DataError, match="eval_data is a stream that starts with other items"):
        fit(ROWS, Drifting(), [notes], epochs=1, eval_steps_per_epoch=2)
    assert not notes.seen["train"]


def test_the_training_and_the_evaluation_cannot_share_a_generator():
    for shared in (counting(), GeneratorDataset(counting, 4)):
        with pytest.raises(fe.DataError, match="read one generator"):
            fe.Pipeline(shared, shared, batch_size=2)


def test_the_splits_of_a_data_set_are_never_used_in_one_mode():
    part = datasets.Dataset.from_list(ROWS)
    streams = datasets.IterableDatasetDict(train=part.to_iterable_dataset(), holdout=part.to_iterable_dataset())
    for splits in (
        part.train_test_split(0.5, seed=0),
        streams,
        datasets.DatasetDict(test=part),
        {"train": ROWS, "val": ROWS},
    ):
        with pytest.raises(fe.DataError, match="Pass each split by itself"):
            fe.Pipeline(splits, batch_size=4)
    assert len(epoch_of(fe.Pipeline(datasets.DatasetDict(train=part), batch_size=11))) == 2
    assert fe.Pipeline(ROWS, {"train": ROWS, "val": ROWS}, batch_size=4).get_ds_ids(1, "eval") == ["train", "val"]


def test_test_data_that_would_repeat_or_lose_samples_is_refused():
    short, long = NumpyDataset({"x": [1, 2, 3]}), NumpyDataset({"y": list(range(7))})
    for data, message in [
        (BatchDataset([short, long], 2), r"lengths \[3, 7\]"),
        (CombinedDataset([ExtendDataset(short, 4), short]), "makes 4 samples of 3"),
        (DataLoader(ROWS, 4, drop_last=True), "drop_last=True"),
    ]:
        with pytest.raises(fe.DataError, match=message):
            fe.Pipeline(test_data=data)
        fe.Pipeline(data)
    assert flat_labels(epoch_of(fe.Pipeline(test_data=BatchDataset([ExtendDataset(short, 7), long], 2)), "test")) == [
        *range(7)
    ]
    assert len(epoch_of(fe.Pipeline(test_data=DataLoader(ROWS, 11, drop_last=True)), "test")) == 2


def test_a_loader_with_workers_is_said_to_lose_their_draws(tmp_path):
    with pytest.warns(UserWarning, match="StatefulDataLoader with workers, whose state leaves out their random draws"):
        fit(StatefulDataLoader(ROWS, 11, num_workers=1), traces=[RestoreWizard(tmp_path)], size=None, epochs=1)
