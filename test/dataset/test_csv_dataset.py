import bz2
import contextlib
import csv
import gzip
import io
import lzma
import re
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fe import DataError
from fe.dataset import CSVDataset
from fe.dataset._csv_fields import MAX_FIELD_BYTES

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "id,name,score\n1,café,1.5\n2,beta,-0.25\n"
COLUMNS = {"id": [1, 2], "name": ["café", "beta"], "score": [1.5, -0.25]}
NAN = float("nan")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csv")

    def load(content, ending="", **options):
        path = folder / f"table.csv{ending}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CSVDataset(path, **options)

    return load


def shown(dataset):
    """The columns as text, in which types and NaN can be compared."""
    return repr({key: dataset[key] for key in dataset[0]})


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return buffer.getvalue()


SAME = {
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "end-of-file mark": CLEAN + "\x1a",
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title with a comma": "Scores, March\n" + CLEAN,
    "several titles": "Scores\nExported,2024\n\n" + CLEAN,
    "comment with commas": "# a, b, c\n" + CLEAN,
    "empty last column": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "commas after rows only": "id,name,score\n1,café,1.5,\n2,beta,-0.25,\n",
    "commas after the header only": CLEAN.replace("score", "score,,"),
    "joined files": "id,name,score\n1,café,1.5\n\ufeffid,name,score\n2,beta,-0.25\n",
    "typeset numbers": CLEAN.replace("-", "\u2212").replace("1.5", " +1.5\u00a0"),
    "full-width digits": CLEAN.replace("1.5", "１．５"),
    "negatives in brackets": CLEAN.replace("-0.25", "(0.25)"),
    "minus after the number": CLEAN.replace("-0.25", "0.25-"),
}


@pytest.mark.parametrize("name", SAME)
def test_reads_like_the_clean_file(load, name):
    assert shown(load(SAME[name])) == repr(COLUMNS)


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        (".gz", gzip.compress(CLEAN.encode())),
        (".GZ", gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode())),
        (".bz2", bz2.compress(CLEAN.encode("utf-16"))),
        (".xz", lzma.compress(CLEAN.encode())),
        (".zip", zipped("a.csv", "__MACOSX/._a.csv")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_compressed_file_is_known_by_its_ending(load, ending, content):
    assert shown(load(content, ending)) == repr(COLUMNS)


@pytest.mark.parametrize("ending", [".gz", ".zip"])
def test_a_file_over_the_memory_allowed_for_a_first_look_is_read_whole(load, monkeypatch, ending):
    monkeypatch.setattr("fe.dataset._text_file._HELD", 8)
    assert shown(load(gzip.compress(CLEAN.encode()) if ending == ".gz" else zipped("a.csv"), ending)) == repr(COLUMNS)


CAPPED = """
import resource, sys
import fsspec.compression
import fe.dataset._csv_values
from fe.dataset import CSVDataset
with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        CSVDataset(path)
    except fe.DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It caps the memory as Linux does.")
def test_a_file_that_unpacks_past_the_limit_is_refused_in_little_memory(tmp_path):
    rows = b"0,0\n" * 2**20
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(rows) * 300)
    (tmp_path / "a.csv.xz").write_bytes(lzma.compress(rows, preset=0) * 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a.csv", "w") as file:
        file.writelines([rows] * 65)
    run = subprocess.run([sys.executable, "-c", CAPPED, *tmp_path.iterdir()], capture_output=True, text=True)
    assert run.stdout.count("unpacks past its limit of 268,435,456 bytes") == 3, run.stdout + run.stderr


@given(
    texts=st.lists(st.text('a,"\r\n #', max_size=5), min_size=1, max_size=8),
    gaps=st.lists(st.sampled_from(["", "\r\n", " \r\n", ",\r\n", ",,,\r\n", '"odd\r\nrow"\r\n']), min_size=8),
    options=st.sampled_from([{}, {"comment": "#"}, {"skipinitialspace": True}, {"escapechar": "!"}]),
    delimiter=st.sampled_from(",§"),
)
def test_each_row_knows_its_line(load, texts, gaps, options, delimiter):
    content, lines = f"n{delimiter}t\r\n", []
    for number, (text, gap) in enumerate(zip(texts, gaps, strict=False)):
        lines.append(len(content.splitlines()) + 1)
        content += (
            f'{number}{delimiter}"' + f"{number}{text}.".replace('"', '""') + '"\r\n' + gap.replace(",", delimiter)
        )
    table = load(content, delimiter=delimiter, header=0, on_bad_lines="skip", dtype={"t": str}, **options)
    assert table["t"] == [f"{number}{text}." for number, text in enumerate(texts)]
    assert [int(table.__fe_describe__(row).rpartition(" ")[2]) for row in range(len(table))] == lines


@given(st.text("019+-.eEx", min_size=1, max_size=5))
def test_a_late_cell_is_a_number_only_if_python_reads_it_as_one(load, cell):
    expected = cell
    for kind in (float, int):
        with contextlib.suppress(ValueError):
            expected = cell if re.match(r"[-+]?0\d", cell) else kind(cell)
    assume(not re.fullmatch(r"[\d.]*\.\d+-", cell))  # A negative of accounts.
    with warnings.catch_warnings(action="ignore"):
        assert repr(load("a,b\n" + "1,x\n" * 101 + f"{cell},x\n")[101]["a"]) == repr(expected)


@pytest.mark.parametrize("size", range(1, 30, 4))
def test_a_file_is_cut_only_between_rows(load, monkeypatch, size):
    monkeypatch.setattr("fe.dataset._csv_fields._PIECE", size)
    content = "n,t\n" + '1,"a\r\nb"\n\nodd\n' * 4 + '2,5" nail\n3,"c\n"\n\n'
    table = load(content, on_bad_lines="skip")
    assert table["t"] == [*["a\r\nb"] * 4, '5" nail', "c\n"]
    assert table._lines.tolist() == [2, 6, 10, 14, 18, 19]


@given(
    rows=st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.text('ab ,;|\t"\né'), st.floats(allow_nan=False)),
        min_size=1,
        max_size=6,
    ),
    delimiter=st.sampled_from(",\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_comes_back(load, rows, delimiter, encoding):
    rows = [(number, f"t{text}", value) for number, text, value in rows]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("n", "t", "v"), *rows])
    assert [tuple(sample.values()) for sample in load(buffer.getvalue().encode(encoding))] == rows


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a,b,c\n1,x,TRUE\nNA,,false\n", {}, {"a": [1.0, NAN], "b": ["x", NAN], "c": [True, False]}),
        ("a,b\n1,x\nnull,\n", {"fill_na": 0}, {"a": [1.0, 0.0], "b": ["x", 0]}),
        ("a,b\n1,x\n,NA\n", {"fill_na": None}, {"a": [1.0, None], "b": ["x", "NA"]}),
        ("a,b\n1,x\n2,NA\n", {"keep_default_na": True}, {"a": [1, 2], "b": ["x", NAN]}),
        ("a,b\n1,x\n2,\n", {"na_filter": False}, {"a": [1, 2], "b": ["x", ""]}),
        ("a,b\n1,01\n?,02\n", {"na_values": "?"}, {"a": [1.0, NAN], "b": ["01", "02"]}),
        ("a,b\n-9,-9\n-9.0,2\n", {"na_values": {"a": [-9]}}, {"a": [NAN, NAN], "b": [-9, 2]}),
        (
            "a,b\n12345678901234567890123,9007199254740993\n1,\n",
            {},
            {"a": ["12345678901234567890123", "1"], "b": [9007199254740993, NAN]},
        ),
        ('a,b\n"1,234.5","2,000"\n', {}, {"a": [1234.5], "b": [2000]}),
        ("a;b\n1.234,5;2.000\n", {}, {"a": [1234.5], "b": [2000]}),
        ("a;b\n1.5;2.000\n", {}, {"a": [1.5], "b": [2.0]}),
        ("a;b\n1,234;x\n", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ("a;b\n1,234;x\n", {"thousands": ","}, {"a": [1234], "b": ["x"]}),
        ("a\tb\n1,5\tx\n", {"decimal": ","}, {"a": [1.5], "b": ["x"]}),
        ("a;b\nx;y\n", {"delimiter": ","}, {"a;b": ["x;y"]}),
        ("text\nx;y\nz\nw\n", {}, {"text": ["x;y", "z", "w"]}),
        ("a,b\nx,1\ny,2\nTotal,3\n", {"skipfooter": 0}, {"a": ["x", "y", "Total"], "b": [1, 2, 3]}),
        ("a,b\nx,1\ny,2\ntotal,4\n", {}, {"a": ["x", "y", "total"], "b": [1, 2, 4]}),
        ("a::b\n1::x\n", {"sep": "::"}, {"a": [1], "b": ["x"]}),
        (' a  b\n1\t"x y"\n', {"sep": r"\s+"}, {"a": [1], "b": ["x y"]}),
        (",y\n0,cat\n", {}, {"Unnamed: 0": [0], "y": ["cat"]}),
        (",y\n0,cat\n", {"index_col": 0}, {"y": ["cat"]}),
        ("a,,c\n1,2,3\n", {}, {"a": [1], "Unnamed: 1": [2], "c": [3]}),
        ("a,,c\nx,y,z\nu,v,w\n", {}, {"a": ["x", "u"], "Unnamed: 1": ["y", "v"], "c": ["z", "w"]}),
        ("x.png,3\n", {"header": None}, {"0": ["x.png"], "1": [3]}),
        ("x.png,3\n", {"names": ["p", "y"]}, {"p": ["x.png"], "y": [3]}),
        ("a,b\nx.png,3\n", {"names": ["p", "y"], "header": 0}, {"p": ["x.png"], "y": [3]}),
        ('"u" and,v\na,b\n1,2\n3,4\n', {"skiprows": 1, "nrows": 1}, {"a": [1], "b": [2]}),
        ("a,b\nkg,m\n1,2\nTotal\n", {"skiprows": [1], "skipfooter": 1}, {"a": [1], "b": [2]}),
        ('a,b\n#no\n1,"x#y"#note\n', {"comment": "#"}, {"a": [1], "b": ["x#y"]}),
        ('a\tb\n"x\t1\n', {"quoting": 3}, {"a": ['"x'], "b": [1]}),
        ("a,b\n1,2\n3\n", {"on_bad_lines": "skip"}, {"a": [1], "b": [2]}),
        ("a,b,c\n007,1,NA\n", {"dtype": {"a": int, "b": str}}, {"a": [7], "b": ["1"], "c": ["NA"]}),
        ("a,b\n1,NA\n", {"dtype": str}, {"a": ["1"], "b": ["NA"]}),
        (
            "a,b,c\n007,5%,x\n",
            {"usecols": ["a", "b"], "converters": {"b": lambda text: int(text[:-1])}},
            {"a": ["007"], "b": [5]},
        ),
        ("a\nyes\nno\n", {"true_values": ["yes"], "false_values": ["no"]}, {"a": [True, False]}),
        ("a\nпривет\n".encode("cp1251"), {"encoding": "cp1251"}, {"a": ["привет"]}),
    ],
)
def test_values_and_arguments(load, content, options, expected):
    assert shown(load(content, **options)) == repr(expected)


def test_dtypes_and_dates_that_are_asked_for(load):
    data = load("a,d\n1.5,02/01/2024\n", dtype={"a": "float32"}, parse_dates=["d"], dayfirst=True)
    assert (data["a"].dtype, data[0]["d"]) == (np.float32, np.datetime64("2024-01-02"))


@pytest.mark.parametrize(
    ("content", "message", "column"),
    [
        ("a,b\n1,x\n?,y\n3,z\n", r"line 3: '\?'", ["1", "?", "3"]),
        ("a\tb\n27\tx\n8,20\ty\n", "line 3: '8,20'", ["27", "8,20"]),
        ('a,b\n"1,234",x\n', "line 2: '1,234'", ["1,234"]),
        ("a,b\n5%,x\n", "line 2: '5%'", ["5%"]),
        ("a,b\nx,1.5\ny,2\nTotal,3.5\n", "line 4, adds up", ["x", "y"]),
        ("a,b\ncat,1\ncat ,2\n", "line 3: 'cat ' differs", ["cat", "cat "]),
    ],
)
def test_doubts_are_voiced(load, content, message, column):
    with pytest.warns(UserWarning, match=message):
        assert load(content)["a"] == column


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,b\n", {}, "no rows"),
        ('a,b\n1,"x\ny"\n\n2\n', {}, "line 5: the row has 1 fields"),
        ("a,b\n1,x\n2,y,\n", {}, "line 3"),
        ("a,b\n1,x,\n2,y\n3,z\n", {}, "line 2"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2"),
        ('a,b\n1,"x\n2,y\n', {}, "line 2: a quote is not closed"),
        ("a;b\n1,234;x\n", {}, "line 2: '1,234' in column 'a' could be"),
        ("a,b\n1,привет\n".encode("cp1251"), {}, "line 2.*name its encoding"),
        ("a\ncafé\n".encode() + b"x\xe9\n", {}, "line 3.*not utf-8"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "line 2.*not utf-8"),
        (CLEAN + "\0\0\0\0", {}, "line 4: .*x00.* not utf-8 text"),
        (CLEAN.encode("cp1252"), {}, "line 2.*encoding='cp1252'"),
        (zipped("a.xml", "b.xml"), {}, "Save a workbook as CSV"),
        (zipped("a.csv", "b.csv"), {"ending": ".zip"}, "holds 2 files"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "must end in .gz"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {"ending": ".gz"}, "cut short"),
        (CLEAN, {"ending": ".xz"}, "wrongly named"),
        ("a,b\n" + "1,x\n" * 200 + '2,"y\n3,z\n', {}, "line 202: a quote is not closed"),
        ("a,b\n" + "1,x\n" * 200 + '2,"y\n3,"z"\n', {}, "line 202: a quote is not closed"),
        ("a,b\n1,x,\n2,y,z\n", {}, "line 3: the row has 3 fields"),
        (CLEAN, {"dtype": {"name": float}}, "café"),
        (CLEAN, {"include_if": {"id": "1"}}, "leaves .* empty"),
    ],
)
def test_refusals_name_the_file_and_the_cause(load, content, options, message):
    with pytest.raises(DataError, match=message) as error:
        load(content, **options)
    assert "table.csv" in str(error.value)


def test_mistaken_arguments(load, tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'encoding'"):
        load(CLEAN, encodng="utf-8")
    with pytest.raises(ValueError, match="Did you mean 'score'"):
        load(CLEAN, include_if=lambda scor: True)
    (tmp_path / "train.csv").touch()
    with pytest.raises(FileNotFoundError, match="Did you mean 'train.csv'"):
        CSVDataset(tmp_path / "trian.csv")


def test_the_field_limit(load):
    before = csv.field_size_limit()
    assert len(load("a,b\n1," + "x" * 2**20)[0]["b"]) == 2**20
    for field in ("x" * (MAX_FIELD_BYTES + 1), "猫" * (MAX_FIELD_BYTES // 3 + 1)):
        with pytest.raises(DataError, match="line 3: a field is longer than the limit of 16,777,216 bytes"):
            load(f"a,b\n1,x\n2,{field}\n")
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    "keep", [{"id": 2}, {"id": [2, 5], "name": "beta"}, lambda score, id: score < id - 1, "score < 0"]
)
def test_include_if(load, keep):
    data = load(CLEAN, include_if=keep)
    assert data["name"] == ["beta"]
    assert data.__fe_describe__(0).endswith("table.csv, line 3")


@pytest.mark.parametrize("content", ["a,3\nb,4\n", "1,2,3\n4,5,6\n", "0.5,1\n0.2,0\n"])
def test_a_first_row_that_looks_like_data_is_not_lost(load, content):
    with pytest.raises(DataError, match="looks like data.*header=0"):
        load(content)
    assert len(load(content, header=0)) == 1
    assert len(load(content, header=None)) == 2


def test_years_in_even_steps_are_a_header(load):
    assert load("id,2019,2020,2021\na,5,3,9\n")["2020"] == [3]


@pytest.mark.parametrize("inside", ["\r\n", "\n", "\r", "\r\n\r\n"])
@pytest.mark.parametrize("options", [{}, {"dtype": str}, {"comment": "#"}, {"converters": {"text": str}}])
def test_a_line_break_inside_quotes_is_kept(load, inside, options):
    assert load(f'id,text\r\n1,"a{inside}b"\r\n2,c\r\n'.encode(), **options)["text"] == [f"a{inside}b", "c"]


def test_fill_na_by_column(load):
    content = "age,city,size\n,,\t1\n30,Oslo,\n"
    table = load(content, fill_na={"age": 40, "city": "?"})
    np.testing.assert_equal([table[key] for key in ("age", "city", "size")], [[40, 30], ["?", "Oslo"], [1, NAN]])
    with pytest.raises(ValueError, match="fill_na names 'aeg'"):
        load(content, fill_na={"aeg": 40})


@pytest.mark.parametrize("last", ["tRUE", "1", "0", "yes"])
def test_a_column_is_boolean_only_if_its_last_cell_is_too(tmp_path, last):
    (path := tmp_path / "t.csv").write_text("flag\n" + "true\nFalse\n" * 600 + last)
    data = CSVDataset(path)
    assert [data[row]["flag"] for row in (1, -1)] == ([False, True] if last == "tRUE" else ["False", last])
