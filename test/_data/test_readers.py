"""Every kind of data gives the same global batches on any workers and ranks, across a resume at any step."""

import functools
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from loading import epoch_of, flat_labels, labels
from sources import Restartable, Resumable, Rows, row

import fe
from fe._collective import ALONE, Group, samples_in
from fe._core.modes import Phase
from fe._state.codec import pack, unpack
from fe.dataset import BatchDataset, ExtendDataset, GeneratorDataset, InterleaveDataset, Samples, ShardedDataset
from fe.op.numpyop import Batch, LambdaOp, RemoveIf

pytestmark = pytest.mark.filterwarnings("ignore:Resuming a stream", "ignore:The data ended", "ignore:Skipping")

COUNT = 23
EPOCHS = 3


class Turns(Group):
    """A rank that is a thread. One runs at a time, as they share the global generators."""

    def __init__(self, rank, posted, barrier, turn):
        self.rank, self.size, self.replicas = rank, len(posted), len(posted)
        self._posted, self._barrier, self.turn = posted, barrier, turn

    def gather(self, value):
        self._posted[self.rank] = value
        self.turn.release()
        try:
            self._barrier.wait()
            values = list(self._posted)
            self._barrier.wait()
        finally:
            self.turn.acquire()
        return values

    def broadcast(self, value):
        return self.gather(value)[0]


def on_ranks(count, work):
    if count == 1:
        return [work(ALONE)]
    shared = [None] * count, threading.Barrier(count, timeout=120), threading.Lock()

    def run(rank):
        with shared[2]:
            try:
                return work(Turns(rank, *shared))
            except BaseException:
                shared[1].abort()
                raise

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(run, rank) for rank in range(count)]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]


def table(start=0, count=COUNT):
    return {key: [row(number)[key] for number in range(start, start + count)] for key in row(0)}


def endless():
    return GeneratorDataset(lambda: map(row, itertools.count()), COUNT)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number, rows in enumerate(np.array_split(np.arange(COUNT), 3)):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(row(int(index))) + "\n" for index in rows))
    return {
        "indexed": table,
        "balanced": table,
        "batch": lambda: BatchDataset([table(0, 9), table(50, 4)], [2, 1]),
        "paired": lambda: BatchDataset([table(0, 9), {"other": list(range(5))}], 3),
        "interleaved": lambda: InterleaveDataset([table(0, 11), table(50, 12)]),
        "batch of a generator": lambda: BatchDataset([endless(), table(500, 4)], [4, 1]),
        "generator": endless,
        "restartable": lambda: Restartable(COUNT),
        "resumable": lambda: Resumable(COUNT),
        "source": lambda: Rows(COUNT),
        "extended shards": lambda: ExtendDataset(ShardedDataset(folder), 30),
        "damaged source": lambda: Rows(COUNT, damaged={3, 4, 17}),
        "sharded": lambda: ShardedDataset(folder),
    }


KINDS = ["indexed", "balanced", "batch", "paired", "interleaved", "batch of a generator", "generator", "restartable"]
KINDS += ["resumable", "source", "extended shards", "damaged source", "sharded"]
GROUPED = KINDS[2:6]


def pipeline_of(kinds, kind, extra, workers):
    fe.enable_deterministic(3)
    ops = [] if extra == "plain" else [LambdaOp(lambda: np.random.rand(), outputs="draw")]
    if extra in ("removed", "replaced"):
        ops.append(RemoveIf(lambda draw, y: draw < 0.5 and y % 2, extra == "replaced", ["draw", "y"]))
    if extra == "bucketed" and kind not in GROUPED:
        ops += [LambdaOp(lambda y: np.ones(1 + y % 5), "y", "ids"), Batch(pad_value={"ids": 0}, bucket_by="ids")]
    if extra == "whole" and kind not in GROUPED:
        ops.append(Batch(drop_last=True))
    options = {"on_error": "skip", "max_skipped": 1} if kind == "damaged source" else {}
    options |= {"balance": "class"} if kind == "balanced" else {}
    size = None if kind.startswith(("batch", "paired")) else 4
    return fe.Pipeline(kinds[kind](), batch_size=size, ops=ops, num_process=workers, **options)


def train(make, length, ranks=1, saved=None, stop=None, every=None):
    """The global batches of some epochs, and the state after `stop` of them. It pauses as `eval_every` does."""

    def work(group):
        pipeline, batches = make(), []
        state, first, cursor = unpack(saved) if saved else (None, 1, None)
        if state:
            pipeline.load_state_dict(state)
        for epoch in range(first, EPOCHS + 1):
            while True:
                with pipeline.runtime.loader(Phase("train", epoch), None, *length, group=group) as loader:
                    if cursor:
                        loader.load_state_dict(cursor)
                    for batch in itertools.islice(loader, every):
                        batches.append({key: value[: samples_in(batch)].tolist() for key, value in batch.items()})
                        if len(batches) == stop:
                            return batches, pack([pipeline.state_dict(), epoch, loader.state_dict()])
                    if loader.ended:
                        cursor = None
                        break
                    cursor = loader.state_dict()
                    loader.suspend()
        return batches, None

    results = on_ranks(ranks, work)
    steps = zip(*(batches for batches, _ in results), strict=True)
    return [{key: [v for part in parts for v in part[key]] for key in parts[0]} for parts in steps], results[0][1]


LENGTHS = st.sampled_from([(None, None), (4, None), (None, 4), (6, None), (9, None)])


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    extra=st.sampled_from(["plain", "drawn", "removed", "replaced", "bucketed", "whole"]),
    length=LENGTHS,
    ranks=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stop=st.integers(0, 100),
    every=st.none() | st.integers(1, 5),
)
@example(extra="plain", length=(4, None), ranks=(1, 2), stop=6, every=None)
@example(extra="removed", length=(4, None), ranks=(2, 1), stop=3, every=3)
@example(extra="bucketed", length=(None, None), ranks=(2, 2), stop=7, every=2)
def test_ranks_pauses_and_a_resume_change_no_batch(kinds, kind, extra, length, ranks, stop, every):
    make = functools.partial(pipeline_of, kinds, kind, extra, 0)
    whole, _ = train(make, length)
    before, saved = train(make, length, ranks[0], stop=1 + stop % len(whole), every=every)
    assert before + train(make, length, ranks[1], saved, every=every)[0] == whole


@pytest.fixture(scope="module")
def managers():
    """Workers for each number and rank. The cases share them, as starting one takes far longer than a case."""
    found = {}
    yield found
    for manager in found.values():
        manager.release()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2)
@given(extra=st.sampled_from(["drawn", "removed", "bucketed"]), length=LENGTHS, stop=st.integers(0, 100))
def test_loading_workers_change_no_batch(kinds, managers, kind, extra, length, stop):
    def run(workers, ranks, **options):
        numbers = itertools.count()

        def make():
            pipeline = pipeline_of(kinds, kind, extra, workers)
            pipeline.runtime.manager = managers.setdefault((workers, next(numbers)), pipeline.runtime.manager)
            return pipeline

        return train(make, length, ranks, **options)

    whole, _ = run(0, 1)
    for first, second in [((4, 1), (2, 2)), ((2, 2), (0, 1))]:
        before, saved = run(*first, stop=1 + stop % len(whole), every=5)
        assert before + run(*second, saved=saved)[0] == whole


@pytest.mark.parametrize("length", [(4, None), (None, 4)])
@pytest.mark.parametrize("kind", ["restartable", "resumable", "source", "sharded"])
def test_a_longer_stream_goes_on_across_epochs(kinds, kind, length):
    batches, _ = train(functools.partial(pipeline_of, kinds, kind, "plain", 0), length)
    seen = [number for batch in batches for number in batch["y"]]
    assert len(batches) == 12
    assert sorted(seen[:COUNT]) == sorted(seen[COUNT : 2 * COUNT]) == list(range(COUNT))
    assert seen[:COUNT] != seen[COUNT : 2 * COUNT]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pause_reads_no_item_of_a_stream_again(ranks):
    streams = [Restartable(COUNT) for _ in range(ranks)]
    left = iter(streams)
    train(lambda: fe.Pipeline(next(left), batch_size=4, num_process=0), (None, None), ranks, every=2)
    assert sum(len(stream.read) for stream in streams) == EPOCHS * COUNT


def test_each_rank_reads_only_its_rows_of_a_source():
    fe.enable_deterministic(0)
    sources = [Rows(24), Rows(24)]
    left = iter(sources)
    train(lambda: fe.Pipeline(next(left), batch_size=4, num_process=0), (None, None), 2, stop=6)
    assert sorted(sources[0].read + sources[1].read) == list(range(24)) and len(sources[0].read) == 12
    assert not sources[0].open_readers


def test_a_row_that_a_source_cannot_read_follows_on_error():
    with fe.Pipeline(Rows(20, damaged={9}), batch_size=4, shuffle=False)("train") as loader:
        assert labels([next(loader), next(loader)]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with pytest.raises(fe.DataError, match=r"(?s)is damaged.*sample 9 \(rows.bin\)"):
            next(loader)
    pipeline = fe.Pipeline(Rows(20, damaged={9}), batch_size=4, shuffle=False, on_error="skip")
    assert flat_labels(epoch_of(pipeline)) == [*range(9), *range(10, 20)]
    assert [(record["index"], record["file"]) for record in pipeline.runtime.drain_skipped()] == [(9, "rows.bin")]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": [1]}, "Return Samples"),
        (Samples({"y": [1, 2], "x": [1]}), "unequal length"),
        (Samples({"y": [1, 2, 3]}), "asked for 2 rows, and gave 3"),
        (Samples({"y": [1]}, count=2), "gave 1 as its part of 2"),
    ],
)
def test_a_reader_that_breaks_the_interface_is_named(given, message):
    class Wrong:
        def open(self, order, shard):
            return self

        def read(self, count):
            return given

        def state_dict(self):
            return {}

    with pytest.raises((TypeError, fe.DataError), match=message):
        fe.Pipeline(Wrong(), batch_size=2).get_results()


def test_a_data_set_with_an_open_of_its_own_is_read_by_index():
    class InAFile(list):
        def open(self, path, mode):
            raise AssertionError("It is no source.")

    assert flat_labels(epoch_of(fe.Pipeline(InAFile(map(row, range(3))), batch_size=2, shuffle=False))) == [0, 1, 2]
