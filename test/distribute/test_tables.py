"""Streaming Parquet: which rows each worker gets, and which it reads."""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shard_files import batches_of, loader_of

import fe
from fe.dataset._shards.parquet import Parquet
from fe.distribute._tables import shards
from fe.distribute._tables.columns import Column, Selection
from fe.distribute._tables.handover import scratch_folder
from fe.distribute._tables.values import to_array


def stream(path, batch_size, shuffle=True, in_order=True, columns=None, seed=1):
    selection = Selection(columns, None, "int64", None, None, None)
    rows = shards.TableShards([path], lambda names: selection.layout(names, "data", labelled=False), "data", in_order)
    pipeline = fe.Pipeline(rows, batch_size=batch_size, shuffle=shuffle, num_process=0)
    rows.runtime, pipeline.runtime.own_seed = pipeline.runtime, seed
    return pipeline


def write(folder, sizes, group_size):
    edges = np.cumsum([0, *sizes])
    for number in range(len(sizes)):
        table = pa.table({"id": np.arange(edges[number], edges[number + 1])})
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=group_size)
    return folder


def test_the_shuffle_is_a_function_of_seed_and_epoch_and_mixes_a_sorted_table(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "HELD_BYTES", 8 * 400)
    write(tmp_path, [4000], 4000)
    runs = [
        batches_of(loader_of(stream(tmp_path, 32, seed=seed), epoch=epoch))
        for seed, epoch in [(1, 1), (1, 1), (1, 2), (2, 1)]
    ]
    assert runs[0] == runs[1] and runs[2] != runs[0] != runs[3]
    assert all(8 <= sum(row < 2000 for row in batch) <= 24 for batch in runs[0])


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_worker_decodes_little_more_than_its_own_part(tmp_path, monkeypatch, shuffle):
    pipeline, decoded = stream(write(tmp_path, [4000] * 2, 50), 64, shuffle, in_order=False), []
    read = Parquet.read
    monkeypatch.setattr(shards, "HELD_BYTES", 8 * 800)
    monkeypatch.setattr(Parquet, "read", lambda *given: (decoded.append(c.size) or c for c in read(*given)))
    assert sum(map(len, batches_of(loader_of(pipeline, rank=1, size=4)))) == 2000
    assert 2000 <= sum(decoded) <= 2000 + 2 * 50


def test_partitions_are_columns_and_markers_are_passed_over(tmp_path):
    folder = tmp_path / "run=7" / "a b%20c"
    pq.write_to_dataset(pa.table({"id": range(6), "day": [1, 1, 2, 2, 3, 3]}), folder, partition_cols=["day"])
    (folder / "_SUCCESS").touch()
    (folder / ".part.crc").write_text("x")
    for path in (folder, folder.as_uri()):
        batch = stream(path, 6, shuffle=False).get_results()
        assert {key: values[:, 0].tolist() for key, values in batch.items()} == {
            "id": [0, 1, 2, 3, 4, 5],
            "day": [1, 1, 2, 2, 3, 3],
        }
    file = next(folder.glob("day=1/*.parquet"))
    assert [list(stream(path, 6).get_results()) for path in (file, file.as_uri())] == [["id"], ["id"]]


@pytest.mark.parametrize(
    ("later", "message"),
    [({"other": [1]}, "no column 'id' in its file .*b.parquet"), ({"id": [None, 1]}, "'id' of data holds a null")],
)
def test_a_fault_that_a_later_footer_shows_is_found_at_once(tmp_path, later, message):
    pq.write_table(pa.table({"id": [0]}), tmp_path / "a.parquet")
    pq.write_table(pa.table(later), tmp_path / "b.parquet")
    with pytest.raises(fe.DataError, match=message):
        stream(tmp_path, 1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([decimal.Decimal("1.25")]), [[1.25]]),
        (pa.array([3, 4, 3]).dictionary_encode(), [[3], [4], [3]]),
        (pa.array([[[9, 9]], [[1, 2]], [[3, 4]]])[1:], [[[1, 2]], [[3, 4]]]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(1, 2, 2)), [[[0, 1], [2, 3]]]),
        (pa.chunked_array([[True], [False]]), [[1], [0]]),
    ],
)
def test_arrow_types(values, expected):
    assert to_array(values, Column("x", "float32"), "data").tolist() == expected


@pytest.mark.parametrize("form", [str, lambda path: f"file://{path}"])
def test_a_scratch_folder_goes_and_its_neighbours_stay(tmp_path, form):
    (tmp_path / "mine").touch()
    with pytest.raises(KeyError), scratch_folder(form(tmp_path)) as folder:
        pq.write_to_dataset(pa.table({"id": [0]}), folder)
        assert len(list(tmp_path.iterdir())) == 2
        raise KeyError
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_order_and_the_cursor_are_those_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "HELD_BYTES", 72)
    pipeline = stream(write(tmp_path, [9, 11], 4), 3)
    recorded = [[8, 11, 19], [3, 10, 17], [4, 12, 18], [6, 14, 2], [5, 15, 0], [7, 13, 1], [9, 16]]
    assert batches_of(loader_of(pipeline, epoch=2)) == recorded
    resumed = loader_of(pipeline, epoch=2)
    resumed.load_state_dict({"position": 6, "step": 2, "spent": 6, "skipped": 0, "origin": 0})
    assert batches_of(resumed) == recorded[2:]
