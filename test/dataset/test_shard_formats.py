"""What a ShardedDataset makes of the files that it is given: their values, their types and their damage."""

import gzip
import io
import json
import os
import tracemalloc

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shard_files import PACKERS, content_of, ids_of, parquet_of, tar_of, write_shards

import fe
from fe._core.errors import DataError
from fe.dataset import CSVDataset, Order, Shard, ShardedDataset
from fe.dataset._shards import blocks
from fe.op.numpyop.univariate import ReadImage

pytestmark = pytest.mark.filterwarnings("ignore:.*(A pass stops there|has no bytes)")
in_blocks = pytest.mark.usefixtures("block_bytes")


@pytest.fixture(params=[200, 1 << 20])
def block_bytes(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def dataset(folder, suffix, *contents, **options):
    for number, content in enumerate(contents):
        (folder / f"{number}.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
    return ShardedDataset(str(folder / f"*.{suffix}"), **options)


def read(data):
    """The columns of a whole pass, and the errors by their places."""
    samples = data.open(Order(), Shard()).read(len(data))
    return samples.columns, {place: str(error) for place, error in samples.failed.items()}


def plain(data):
    columns, failed = read(data)
    assert not failed
    return {key: [getattr(value, "tolist", lambda v=value: v)() for value in values] for key, values in columns.items()}


@pytest.mark.parametrize(
    "suffix", ["parquet", "jsonl", "csv", "tar", "csv.gz", "tar.gz", *map("jsonl.".__add__, PACKERS)]
)
@in_blocks
def test_every_format_gives_its_rows_in_a_pass_and_by_index(tmp_path, suffix):
    data = ShardedDataset(write_shards(tmp_path, suffix, [9, 0, 231, 1]))
    columns, failed = read(data)
    assert (len(data), ids_of(columns), failed) == (241, list(range(241)), {})
    assert columns["txt"] == [f'"{n}",\né' for n in range(241)]
    assert [data[n]["txt"][:4] for n in (-1, 8, 100)] == ['"240', '"8",', '"100']
    assert data.__fe_describe__(10).endswith(f"part-02.{suffix}, row 2")


def test_folders_patterns_ranges_and_lists_name_shards(tmp_path):
    write_shards(tmp_path, "csv", [1, 1, 1])
    for name in ("_SUCCESS", ".part-00.csv.crc", "README.md"):
        (tmp_path / name).write_text("x")
    files = sorted(tmp_path.glob("part*"))
    for paths, ids in [
        (tmp_path, [0, 1, 2]),
        (tmp_path.as_uri() + "/*", [0, 1, 2]),
        (tmp_path / "part-{01..02}.csv", [1, 2]),
        (files[::-1], [2, 1, 0]),
    ]:
        assert plain(ShardedDataset(paths))["id"] == ids
    with pytest.raises(FileNotFoundError, match="part-03.csv does not exist"):
        ShardedDataset(tmp_path / "part-{01..03}.csv")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        ShardedDataset(tmp_path / "*.tar")
    with pytest.raises(fe.DataError, match="named twice"):
        ShardedDataset([tmp_path, files[0]])
    (tmp_path / "part-03.jsonl").touch()
    with pytest.raises(fe.DataError, match="several formats"):
        ShardedDataset(tmp_path)


def test_links_count_as_their_files_and_partitions_as_columns(tmp_path):
    for day, folder in [("1", tmp_path / "t/day=1"), ("x y", tmp_path / "t/day=x%20y")]:
        folder.mkdir(parents=True)
        (tmp_path / day).write_bytes(parquet_of({"id": [len(day)]}))
        (folder / "0.parquet").symlink_to(tmp_path / day)
    for paths in (tmp_path / "t", tmp_path / "t/*/*.parquet", tmp_path / "t/**"):
        assert plain(ShardedDataset(paths)) == {"id": [1, 3], "day": ["1", "x y"]}
    assert plain(ShardedDataset(tmp_path / "t/day=1")) == {"id": [1]}


@pytest.mark.parametrize(
    ("suffix", "one", "other"),
    [
        ("jsonl", '{"a": 1, "b": 1, "c": 1, "d": [1]}', '{"a": 0.5, "b": null, "d": [null, 2]}'),
        ("csv", "a,b,c\n1,1,1\n", "c,b,a\n,NA,0.5\n"),
        (
            "parquet",
            parquet_of({"a": [1], "b": [1], "c": [True]}),
            parquet_of({"a": [0.5], "b": pa.nulls(1, pa.int64()), "c": [None]}),
        ),
    ],
    ids=str,
)
def test_a_column_has_one_type_whichever_shard_comes_first(tmp_path, suffix, one, other):
    for contents in [(one, other), (other, one)]:
        data = dataset(tmp_path, suffix, *contents)
        rows = [data[0], data[1]][:: 1 if contents[0] is one else -1]
        assert {value.dtype.name for row in rows for value in row.values()} == {"float64"}
        np.testing.assert_equal([[row[key] for key in "abc"] for row in rows], [[1, 1, 1], [0.5, np.nan, np.nan]])


@in_blocks
def test_json_values_stay_as_they_are_written(tmp_path):
    rows = [
        {"when": "2020-01-01", "big": 2**62 + 1, "box": [[1, 2]], "meta": {"at": "2020-01-01 10:00:00"}, "tags": ["a"]},
        {"when": "2020-01-02", "big": None, "box": [], "meta": {"at": None}, "tags": None},
    ]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    assert plain(dataset(tmp_path, "jsonl", text)) == {key: [row[key] for row in rows] for key in rows[0]}


def test_whole_numbers_beyond_int64_are_never_rounded(tmp_path):
    text = f'{{"id": 1}}\n{{"id": {2**64 - 1}}}\n'
    with pytest.raises(fe.DataError, match="line 2: 'id' .* too large for int64"):
        len(dataset(tmp_path, "jsonl", text))
    assert plain(dataset(tmp_path, "jsonl", text, dtypes={"id": "uint64"})) == {"id": [1, 2**64 - 1]}
    assert plain(dataset(tmp_path, "jsonl", text, dtypes={"id": str})) == {"id": ["1", str(2**64 - 1)]}


@pytest.mark.parametrize(
    ("suffix", "contents"),
    [
        ("jsonl", ['{"x": 1}\n{"x": 2}\n{"x": "oops"}\n']),
        ("jsonl", ['{"x": 1}\n{"x": 2}\n', '{"x": "oops"}\n']),
        ("csv", ["x,y\n1,a\n2,a\noops,a\n"]),
        ("csv", ["x,y\n1,a\n2,a\n", "x,y\noops,a\n"]),
    ],
)
def test_text_among_numbers_is_refused_until_the_type_is_named(tmp_path, suffix, contents):
    with pytest.raises(fe.DataError, match=r"'x' .* dtypes=\{'x': 'float64'\}"):
        len(dataset(tmp_path, suffix, *contents))
    columns, failed = read(dataset(tmp_path, suffix, *contents, dtypes={"x": "float32"}))
    assert (columns["x"].tolist(), columns["x"].dtype, list(failed)) == ([1, 2], np.float32, [2])
    assert plain(dataset(tmp_path, suffix, *contents, dtypes={"x": str}))["x"] == ["1", "2", "oops"]


def test_large_ids_are_never_rounded_to_suit_another_shard(tmp_path):
    large = parquet_of({"id": pa.array([2**64 - 1, None], pa.uint64())})
    assert plain(dataset(tmp_path, "parquet", large)) == {"id": [2**64 - 1, None]}
    for other in (-1, 0.5):
        with pytest.raises(fe.DataError, match="The column 'id' holds"):
            len(dataset(tmp_path, "parquet", large, parquet_of({"id": [other]})))


def test_objects_may_have_other_keys_in_each_shard(tmp_path):
    data = dataset(tmp_path, "jsonl", '{"m": {"a": 1, "b": "x"}}', '{"m": {"c": [], "b": "y", "a": 2}}', "{}")
    assert plain(data) == {"m": [{"a": 1, "b": "x", "c": None}, {"a": 2, "b": "y", "c": []}, None]}


def test_a_column_that_is_left_out_may_hold_anything(tmp_path):
    text = '{"x": 1, "any": [1, "a"]}\n{"x": 2, "any": {}}\n'
    assert plain(dataset(tmp_path, "jsonl", text, columns="x")) == {"x": [1, 2]}
    with pytest.raises(fe.DataError, match="columns names 'y'"):
        len(dataset(tmp_path, "jsonl", text, columns=["x", "y"]))


@pytest.mark.parametrize(
    ("suffix", "bad"),
    [
        *(
            ("jsonl", bad)
            for bad in [b'{"id": 3', b"null", b'{"id": 3}{"id": 3}', b'{"id": 3, "id": 4}', b'{"t": "\xff"}']
        ),
        *(("csv", bad) for bad in [b"3", b"3,a,b", b'3,"a', b'3,"a"b', b"3,\xff", b"3,\0"]),
    ],
)
@in_blocks
def test_a_damaged_line_is_named_and_takes_no_other_with_it(tmp_path, suffix, bad):
    lines = [b'{"id": %d, "t": "a"}' % n if suffix == "jsonl" else b'%d,"a"' % n for n in range(300)]
    lines[3] = lines[250] = bad
    data = dataset(tmp_path, suffix, b"\n".join([b"" if suffix == "jsonl" else b"id,t", *lines]))
    with pytest.warns(UserWarning, match=rf"0\.{suffix}, line 5\b"):
        columns, failed = read(data)
    assert ids_of(columns) == [n for n in range(300) if n not in (3, 250)]
    assert list(failed) == [3, 250] and f"0.{suffix}, line 252" in failed[250]
    with pytest.raises(fe.DataError, match="line 5"):
        data[3]
    assert data[4]["id"] == 4


@pytest.mark.parametrize("suffix", ["parquet", "tar", "jsonl.gz", "csv.xz", "tar.bz2", "jsonl.zst"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.5])
def test_a_shard_that_is_cut_short_fails_as_the_rows_that_its_size_suggests(tmp_path, suffix, kept):
    whole = [content_of(suffix, range(start, start + 40)) for start in (100, 200, 300)]
    data = dataset(tmp_path, suffix, whole[0], whole[1][: int(kept * len(whole[1]))], whole[2])
    columns, failed = read(data)
    assert ids_of(columns) == [*range(100, 140), *range(300, 340)]
    assert len(failed) == pytest.approx(40 * kept, abs=2) and f"1.{suffix} " in failed[40]


def test_a_damaged_row_group_fails_alone(tmp_path):
    content = bytearray(parquet_of({"id": range(30)}, row_group_size=10, write_page_checksum=True))
    column = pq.read_metadata(io.BytesIO(content)).row_group(1).column(0)
    content[column.data_page_offset - 3] ^= 1
    columns, failed = read(dataset(tmp_path, "parquet", bytes(content)))
    assert ids_of(columns) == [*range(10), *range(20, 30)] and list(failed) == list(range(10, 20))
    assert "0.parquet, row group 1, is damaged" in failed[10]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv.gz", "tar"])
def test_a_shard_that_changes_is_never_read_by_its_old_index(tmp_path, suffix):
    data = dataset(tmp_path, suffix, content_of(suffix, [1, 2]))
    before, path = data.fingerprint(), tmp_path / f"0.{suffix}"
    status = path.stat()
    path.write_bytes(content_of(suffix, [2, 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**6))
    with pytest.raises(fe.DataError, match="changed while it was in use"):
        read(data)
    again = ShardedDataset(path)
    again.load_state_dict(data.state_dict())
    assert ids_of(read(again)[0]) == [2, 1] and again.fingerprint()["content"] != before["content"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa;b\r\n1;x\r\n\r\n2;y\r\n",
        'Sales\n\na,b,c\n1,"x\n\ny",true\n2,5" disk,FALSE\na,b,c\n3,z,true',
        'a, b\r1, "x, y"\r2, z\r',
        "a\tb\t\n007\t1e3\t\n12\t-2.5\t\n",
    ],
)
def test_a_csv_shard_reads_as_a_csv_dataset_does(tmp_path, text):
    found, table = plain(dataset(tmp_path, "csv", text)), CSVDataset(tmp_path / "0.csv")
    assert found == {key: list(table[key]) for key in table[0]}


@given(st.lists(st.tuples(st.integers(), st.text('ab,;"\n\r ').filter(str.strip)), min_size=1, max_size=20))
def test_any_text_survives_a_csv_shard(tmp_path_factory, rows):
    lines = [f'{n % 999},"{text.replace(chr(34), 2 * chr(34))}"\n' for n, text in [(0, "a")] * 200 + rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 23)
        found = plain(dataset(tmp_path_factory.mktemp("csv"), "csv", "n,text\n" + "".join(lines)))
    assert list(zip(*found.values(), strict=True))[200:] == [(n % 999, text) for n, text in rows]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1,5;x\n", {"decimal": ","}, 1.5),
        ("a;b\n1.234;x\n", {"decimal": ",", "thousands": "."}, 1234),
        ('a,b\n"1,234",x\n', {"thousands": ","}, 1234),
    ],
)
def test_another_way_to_write_numbers_must_be_named(tmp_path, text, options, expected):
    with pytest.raises(fe.DataError, match="decimal"):
        len(dataset(tmp_path, "csv", text))
    assert plain(dataset(tmp_path, "csv", text, csv_options=options))["a"] == [expected]


@in_blocks
def test_the_files_of_a_tar_sample_are_decoded_by_their_extensions(tmp_path):
    np.save(array := io.BytesIO(), np.eye(2, dtype=np.float32))
    sample = {"JPG": b"\xff", "cls": b"3\n", "json": b'{"a": 1}', "depth.npy": array.getvalue(), "score": b"0.5"}
    members = [(f"./d/{key}.{name}", content) for key in "abc" for name, content in sample.items()]
    members[6] = ("./d/b.cls", b"cat")
    data = dataset(tmp_path, "tar", tar_of([("./d/._a.jpg", b"x"), *members[:-1]]), dtypes={"score": "float32"})
    columns, failed = read(data)
    np.testing.assert_equal(
        columns,
        {
            "__key__": ["./d/a"],
            "jpg": [b"\xff"],
            "cls": [3],
            "json": [{"a": 1}],
            "depth.npy": [np.eye(2)],
            "score": [0.5],
        },
    )
    assert "0.tar, file ./d/b.cls, cannot be read" in failed[1] and "has no file ./d/c.score" in failed[2]


def test_a_tar_file_with_a_damaged_header_does_not_just_end_there(tmp_path):
    content = bytearray(content_of("tar", range(9)))
    content[4096 + 3] ^= 1
    with pytest.raises(fe.DataError, match="0.tar is damaged at byte 4,096"):
        len(dataset(tmp_path, "tar", bytes(content)))


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_read_image_decodes_the_bytes_in_a_shard(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    png = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
    content = tar_of([("a.png", png)]) if suffix == "tar" else parquet_of({"png": [{"bytes": png, "path": "a.png"}]})
    pipeline = fe.Pipeline(dataset(tmp_path, suffix, content), batch_size=1, ops=ReadImage("png", "x"))
    np.testing.assert_array_equal(pipeline.get_results()["x"], [pixels])
    with pytest.raises(fe.DataError, match="image in the sample: it is cut short"):
        ReadImage("png", "x").forward([png[:60]], {})


@pytest.mark.parametrize(
    ("suffix", "unit", "mebibytes", "limit"),
    [("jsonl", b"\n", 9000, "268,435,456"), ("tar", b"\0", 9000, "268,435,456"), ("csv", b"a", 80, "67,108,864")],
)
def test_a_file_that_unpacks_past_a_limit_is_refused_in_bounded_memory(tmp_path, suffix, unit, mebibytes, limit):
    data = dataset(tmp_path, f"{suffix}.gz", gzip.compress(unit * 2**20) * mebibytes)
    tracemalloc.start()
    try:
        with pytest.raises(fe.DataError, match=f"limit of {limit} bytes"):
            len(data)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_what_cannot_work_is_refused(tmp_path):
    pattern = write_shards(tmp_path, "jsonl", [4])
    with pytest.raises(TypeError, match="Split its files"):
        ShardedDataset(pattern).split(0.5)
    with pytest.raises(TypeError, match="Put its work in an op"):
        type("Mine", (ShardedDataset,), {"__getitem__": lambda self, index: {}})
    for options, message in [({"csv_options": {"header": 0}}, "no bearing"), ({"cache_bytes": 1}, "Pass that too")]:
        with pytest.raises(ValueError, match=message):
            ShardedDataset(pattern, **options)


@pytest.mark.parametrize(
    "lines",
    ['{"a": N}\n{"a": 0.5}', '{"a": [0.5, N]}', '{"a": {"b": 0.5}}\n{"a": {"b": -N}}'],
)
def test_a_whole_number_among_fractions_in_json_is_never_rounded(tmp_path, lines):
    with pytest.raises(DataError, match="'a' (holds|does not fit)"):
        plain(dataset(tmp_path, "jsonl", lines.replace("N", str(2**53 + 1))))
    assert "e+17" in str(plain(dataset(tmp_path, "jsonl", lines.replace("N", "1e17"))))
