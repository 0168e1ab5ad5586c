"""Turn a CSV file, as people and spreadsheets save it, into named columns of text."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError, check_choice, check_count, warn
from fe.dataset.numpy_dataset import check_names

MAX_FIELD_BYTES = 2**24

_DELIMITERS = (",", "\t", ";", "|")
_SNIFFED_RECORDS = 100
_BOMS = {  # UTF-32's comes first, as it starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or an archive of several files. Save the table as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the table as CSV",
    b"PAR1\x15": "a Parquet file. Read it with ParquetDataset",
}
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")


class Record(NamedTuple):
    """A row of the file, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell.strip()]

    @property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))


class TextTable(NamedTuple):
    """A file's columns before their types are known."""

    columns: dict[str, list[str]]
    lines: np.ndarray
    delimiter: str


@dataclass
class Layout:
    """The arguments of `pandas.read_csv` that say how a file is laid out. What is not given is detected."""

    delimiter: str | None = None
    encoding: str | None = None
    encoding_errors: str = "strict"
    header: Any = "infer"
    names: Any = None
    skiprows: Any = None
    skipfooter: int = 0
    nrows: int | None = None
    comment: str | None = None
    quotechar: str = '"'
    quoting: Any = csv.QUOTE_MINIMAL
    doublequote: bool = True
    escapechar: str | None = None
    skipinitialspace: bool | None = None
    skip_blank_lines: bool = True
    on_bad_lines: str = "error"

    def __post_init__(self) -> None:
        check_choice("on_bad_lines", self.on_bad_lines, ["error", "warn", "skip"])
        check_count("skipfooter", self.skipfooter, 0)
        if self.nrows is not None:
            check_count("nrows", self.nrows)
        if self.header not in ("infer", None):
            check_count("header", self.header, 0)


def read_table(path: str, layout: Layout) -> TextTable:
    """Read `path`, refusing by its line any row that does not fit the header."""
    text = _decode(_read_bytes(path), path, layout).lstrip("\ufeff").removesuffix("\x1a")
    with _field_limit():
        if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # A line by which Excel is told the delimiter.
            text, layout = text[hint.end() :], replace(layout, delimiter=layout.delimiter or hint[1])
        layout = _detect(text[: 2**20], path, layout)
        records = _records(text, path, layout)
        start = list(islice(records, _SNIFFED_RECORDS + (layout.header if isinstance(layout.header, int) else 0)))
        header, rest = _take_header(start, path, layout)
        body = islice(_without_footer(rest, records, layout.skipfooter), layout.nrows)
        columns, lines = _to_columns(header, body, path, layout)
    return TextTable(columns, lines, str(layout.delimiter))


def too_long(path: str, line: int) -> DataError:
    """The error for a field over the limit."""
    return DataError(
        f"{path}, line {line}: a field is longer than the limit of {MAX_FIELD_BYTES:,} bytes. If a quote was left "
        "open there, close it. Keep values this large in files of their own, or use ParquetDataset."
    )


@contextmanager
def _field_limit() -> Iterator[None]:
    """The csv module has one limit for the whole process, of only 128 KiB."""
    before = csv.field_size_limit(MAX_FIELD_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        elif re.match(rb"BZh\d1AY&SY", data):
            data = bz2.decompress(data)
        elif data.startswith(b"\xfd7zXZ\0"):
            data = lzma.decompress(data)
        elif data.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
                data = archive.read(names[0]) if len(names) == 1 else data
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is compressed, but is damaged or cut short ({error}). Copy it again.") from error
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise DataError(f"{path} is not text but {what}.")
    return data


def _decode(data: bytes, path: str, layout: Layout) -> str:
    encoding = layout.encoding or _guess_encoding(data, layout.encoding_errors)
    try:
        text = data.decode(encoding, layout.encoding_errors)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{path}, line {line}: the bytes {data[error.start : error.end]!r} are not {encoding} text. Save the file "
            "as UTF-8, or name its encoding, such as encoding='cp1251' or encoding='shift_jis'."
        ) from None
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise DataError(f"{path}, line {line}: a zero byte. The file is not {encoding} text, or it is damaged.")
    return text


def _guess_encoding(data: bytes, errors: str) -> str:
    for bom, encoding in _BOMS.items():
        if data.startswith(bom):
            return encoding
    even, odd = data[0:1000:2].count(0), data[1:1000:2].count(0)
    if abs(even - odd) > len(data[:1000]) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    with suppress(UnicodeDecodeError):
        data.decode("utf-8", errors)
        return "utf-8"
    # Western text has lone accents. Runs of them mean another script, or UTF-8 with a damaged byte.
    runs = [run[0] for run in islice(re.finditer(rb"[\x80-\xff]+", data), 10_000)]
    foreign = sum(len(run) for run in runs if len(run) > 2) > sum(map(len, runs)) / 2
    utf8 = sum(run.decode("utf-8", "ignore").encode() == run for run in runs) > len(runs) / 10
    return "utf-8" if foreign or utf8 else "cp1252"


def _records(text: str, path: str, layout: Layout) -> Iterator[Record]:
    lines: Iterable[str] = io.StringIO(text, newline=None)
    if layout.comment:
        lines = _uncommented(lines, layout.comment, layout.quotechar)
    skip = layout.skiprows
    if not callable(skip):
        skip = (range(skip or 0) if np.ndim(skip) == 0 and not isinstance(skip, set) else set(skip)).__contains__
    for number, record in enumerate(_split(lines, path, layout)):
        if skip(number):
            continue
        if isinstance(record, DataError):
            raise record
        if not layout.skip_blank_lines or "".join(record.cells).strip():
            yield record


def _split(lines: Iterable[str], path: str, layout: Layout) -> Iterator[Record | DataError]:
    """Each record, or what is wrong with it, which matters only if it is not to be skipped."""
    delimiter = str(layout.delimiter)
    if len(delimiter) > 1 and delimiter != r"\s+":  # A regular expression, as in pandas.
        yield from (Record(number, re.split(delimiter, line.strip(" \n"))) for number, line in enumerate(lines, 1))
        return
    if spaces := len(delimiter) > 1:
        lines, delimiter = (line.replace("\t", " ").strip() + "\n" for line in lines), " "
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=layout.quotechar,
        quoting=csv.QUOTE_NONE if layout.quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL,
        doublequote=layout.doublequote,
        escapechar=layout.escapechar,
        skipinitialspace=bool(layout.skipinitialspace or spaces),
        strict=True,
    )
    while True:
        line = reader.line_num + 1
        try:
            yield Record(line, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(path, line) from None
            yield DataError(
                f"{path}, line {line}: a quote is not closed where its field ends ({error}). Double the quotes inside "
                "a quoted field, or pass escapechar. If quotes are plain text in this file, pass quoting=3."
            )


def _uncommented(lines: Iterable[str], mark: str, quote: str) -> Iterator[str]:
    quoted = False
    tokens = re.compile(f"{re.escape(mark)}|{re.escape(quote)}")
    for line in lines:
        for token in tokens.finditer(line):
            if token[0] == quote:
                quoted = not quoted
            elif not quoted:
                line = line[: token.start()] + "\n"
                break
        yield line


def _detect(text: str, path: str, layout: Layout) -> Layout:
    """Choose the delimiter that gives the most rows the header's width, and see whether spaces follow it."""
    best, best_score = replace(layout, delimiter=layout.delimiter or ","), (0, 0)
    for delimiter in [layout.delimiter] if layout.delimiter else _DELIMITERS:
        trial = replace(layout, delimiter=delimiter)
        records: list[Record] = []
        with suppress(DataError):  # The real reading reports it.
            records.extend(islice(_records(text, path, trial), _SNIFFED_RECORDS))
        if not records:
            continue
        header = records[_header_place(records, layout)].cells
        score = (sum(len(record.cells) >= len(header) for record in records), len(header))
        if len(header) > 1 and score > best_score:
            best, best_score = trial, score
            if layout.skipinitialspace is None:
                best.skipinitialspace = all(name.startswith(" ") for name in header[1:])
    return best


def _header_place(records: list[Record], layout: Layout) -> int:
    """How many records stand above the header: titles and notes, which fill fewer columns than the table does."""
    if isinstance(layout.header, int):
        return min(layout.header, len(records) - 1)
    if layout.header is None or layout.names is not None or layout.skiprows is not None:
        return 0
    width = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    used = {place for record in records if len(record.cells) == width for place in record.filled}
    for place, record in enumerate(records[:-1]):
        if len(used) < 2 or len(record.filled) < 2 <= len(used) - 1 or record.cells[0].startswith("# "):
            continue
        if not used <= {min(used), *record.filled}:  # The first column may be an index without a name.
            continue
        if not place:
            return 0
        titles = records[:place]
        lone = all(len(title.filled) <= 1 or title.cells[0].startswith("#") for title in titles)
        set_apart = record.line > titles[-1].line + 1
        if record.has_number:
            return place if lone and set_apart and len(used) > 2 else 0
        return place if lone or set_apart or records[place + 1].has_number else 0
    return 0


def _take_header(records: list[Record], path: str, layout: Layout) -> tuple[list[str], list[Record]]:
    if not records:
        raise DataError(f"{path} is empty: a data set needs a header and at least one row.")
    names = None if layout.names is None else [str(name) for name in layout.names]
    if layout.header is None or (names is not None and layout.header == "infer"):
        return names or [str(place) for place in range(len(records[0].cells))], records
    place = _header_place(records, layout)
    header, rest = records[place], records[place + 1 :]
    if layout.header == "infer" and rest:
        numeric = [bool(_NUMBER.fullmatch(cell)) for cell in header.cells]
        if any(numeric) and numeric == [bool(_NUMBER.fullmatch(cell)) for cell in rest[0].cells]:
            warn(
                f"{path}, line {header.line}, was taken as the header but looks like data: {header.cells[:5]}. "
                "If the file has no header, pass names=[...]. If this is right, pass header=0."
            )
        elif place and len(header.cells) == 2 and not rest[0].has_number and header.line == place + 1:
            warn(
                f"{path}: line {header.line} was taken as the header, and what is above it as a title. If this is "
                f"right, pass skiprows={place}. If the file has one column, pass a delimiter that it does not hold."
            )
    return names or [cell.strip().strip("\u200b") for cell in header.cells], rest


def _without_footer(start: list[Record], rest: Iterator[Record], count: int) -> Iterator[Record]:
    held: deque[Record] = deque()
    for source in (start, rest):
        for record in source:
            held.append(record)
            if len(held) > count:
                yield held.popleft()


def _to_columns(
    header: list[str], body: Iterable[Record], path: str, layout: Layout
) -> tuple[dict[str, list[str]], np.ndarray]:
    check_names([name for name in header if name], path)
    named = max((place + 1 for place, name in enumerate(header) if name), default=1)
    width, padded_to = len(header), 0
    cells: list[str] = []
    lines: list[int] = []
    for line, row in body:
        if len(row) != width:
            # Empty cells at the end are padding only if every row has as many: else a comma moved the others along.
            padded = len(row) > width and not "".join(row[width:]).strip() and (not lines or len(row) == padded_to)
            padded_to = len(row) if padded else padded_to
            if not (padded or named <= len(row) < width or not "".join(row).strip()):
                _bad_row(path, Record(line, row), header, layout)
                continue
            row = (row + [""] * width)[:width]
        elif padded_to:
            raise DataError(_ragged(path, lines[0], padded_to, header))
        if named > 1 and row[0].strip("\ufeff ") == header[0] and [cell.strip() for cell in row[1:]] == header[1:]:
            continue  # The header again, where files were joined.
        cells += row
        lines.append(line)
    if not lines:
        raise DataError(f"{path} has no rows below its header, {header}: a data set cannot be empty.")
    columns = [(name, place, cells[place::width]) for place, name in enumerate(header)]
    kept = [(name or f"Unnamed: {place}", texts) for name, place, texts in columns if name or "".join(texts).strip()]
    check_names([name for name, _ in kept], path)
    return dict(kept), np.array(lines)


def _bad_row(path: str, record: Record, header: list[str], layout: Layout) -> None:
    fault = _ragged(path, record.line, len(record.cells), header)
    if layout.on_bad_lines == "error":
        raise DataError(
            f"{fault} The row starts {str(layout.delimiter).join(record.cells)[:80]!r}. Mend it, or leave it out with "
            "on_bad_lines='skip', skiprows or skipfooter."
        )
    if layout.on_bad_lines == "warn":
        warn(f"{fault} The row was skipped.")


def _ragged(path: str, line: int, count: int, header: list[str]) -> str:
    advice = " A value that holds the delimiter needs quotes." if count > len(header) else ""
    return f"{path}, line {line}: the row has {count} fields, but the header has {len(header)}.{advice}"
