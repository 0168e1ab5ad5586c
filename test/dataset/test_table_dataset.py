import pickle

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fe import DataError
from fe.dataset import ParquetDataset, PickleDataset

FRAME = pd.DataFrame({"x": [[1.0, 2], [3, 4], [5, 6]], "t": ["a", "NA", "c"], "part": list("uvu")}, index=[9, 2, 5])


def test_parquet(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    FRAME[["t", "part", "x"]].to_parquet(tmp_path / "b.parquet")
    data = ParquetDataset([tmp_path / "a.parquet", tmp_path / "b.parquet"])
    assert (list(data[0]), data.parent_path) == (["x", "t", "part"], str(tmp_path))
    assert (data["x"].tolist(), data["t"]) == (FRAME["x"].tolist() * 2, ["a", "NA", "c"] * 2)


def test_a_partitioned_folder_with_columns_and_filters(tmp_path):
    FRAME.to_parquet(tmp_path / "all", partition_cols=["part"])
    (tmp_path / "all" / "_SUCCESS").touch()
    data = ParquetDataset(tmp_path / "all", columns=["t", "part"], filters=[("part", "=", "u")])
    assert list(data) == [{"t": "a", "part": "u"}, {"t": "c", "part": "u"}]


def test_parquet_refusals(tmp_path):
    FRAME.to_parquet(good := tmp_path / "good.parquet")
    FRAME[["t"]].to_parquet(tmp_path / "narrow.parquet")
    (tmp_path / "cut.parquet").write_bytes(good.read_bytes()[:-20])
    with pytest.raises(DataError, match="cut.parquet cannot be read"):
        ParquetDataset([good, tmp_path / "cut.parquet"])
    with pytest.raises(DataError, match="narrow.parquet has the columns"):
        ParquetDataset([good, tmp_path / "narrow.parquet"])
    with pytest.raises(DataError, match="Did you mean 'part'"):
        ParquetDataset(good, columns="parts")
    with pytest.raises(DataError, match="empty"):
        ParquetDataset(good, filters=[("t", "=", "z")])


def test_pickle(tmp_path):
    FRAME.to_pickle(path := tmp_path / "table.pkl")
    assert PickleDataset(path)["t"] == ["a", "NA", "c"]
    for content, message in [(path.read_bytes()[:-30], "cut short"), (pickle.dumps(5), "does not hold a table")]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            PickleDataset(path)


def test_maps_are_pairs_and_long_numbers_stay_whole_beside_a_null(tmp_path):
    kind, pairs = pa.map_(pa.string(), pa.int32()), [("b", 2), ("c", 3)]
    columns = {"map": pa.array([[], pairs], kind), "maps": pa.array([[], [pairs]], pa.list_(kind))}
    pq.write_table(pa.table({**columns, "id": [None, 2**53 + 1]}), tmp_path / "table.parquet")
    assert ParquetDataset(tmp_path / "table.parquet")[1] == {"map": pairs, "maps": [pairs], "id": 2**53 + 1}
