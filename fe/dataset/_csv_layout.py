"""Turn a CSV file, as people and spreadsheets save it, into named columns of text."""

import csv
import io
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError, check_choice, check_count, warn
from fe.dataset._text_file import read_text
from fe.dataset.numpy_dataset import check_names

MAX_FIELD_BYTES = 2**24

_DELIMITERS = (",", "\t", ";", "|")
_SNIFFED_RECORDS = 100
_TOTAL = re.compile(r"\s*((grand )?totals?|totale|totaal|sum|summe|gesamt):?\s*", re.IGNORECASE)
NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")


class Record(NamedTuple):
    """A row of the file, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell.strip()]

    @property
    def has_number(self) -> bool:
        return any(map(NUMBER.fullmatch, self.cells))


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
    skipfooter: int | None = None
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
        check_count("skipfooter", self.skipfooter or 0, 0)
        if self.nrows is not None:
            check_count("nrows", self.nrows)
        if self.header not in ("infer", None):
            check_count("header", self.header, 0)


def read_table(path: str, layout: Layout) -> TextTable:
    """Read `path`, refusing by its line any row that does not fit the header."""
    text = read_text(path, layout.encoding, layout.encoding_errors)
    with _field_limit():
        if hint := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # A line by which Excel is told the delimiter.
            text, layout = text[hint.end() :], replace(layout, delimiter=layout.delimiter or hint[1])
        layout = _detect(text[: 2**20], path, layout)
        records = _records(text, path, layout)
        start = list(islice(records, _SNIFFED_RECORDS + (layout.header if isinstance(layout.header, int) else 0)))
        header, rest = _take_header(start, path, layout)
        body = islice(_without_footer(rest, records, layout.skipfooter or 0), layout.nrows)
        columns, lines = _to_columns(header, body, path, layout)
    if layout.skipfooter is None and _ends_in_total(columns):
        warn(
            f"{path}, line {lines[-1]}, adds up the rows above it, so it was left out. To say that this is right, pass "
            "skipfooter=1. To keep it as a sample, pass skipfooter=0."
        )
        columns, lines = {name: texts[:-1] for name, texts in columns.items()}, lines[:-1]
    return TextTable(columns, lines, str(layout.delimiter))


def _ends_in_total(columns: dict[str, list[str]]) -> bool:
    """Whether the last row is called a total, and holds the sum of some column."""
    if not any(_TOTAL.fullmatch(texts[-1]) and texts.count(texts[-1]) == 1 for texts in columns.values()):
        return False
    for texts in columns.values():
        with suppress(ValueError):
            *values, total = (float(text.replace(",", ".") or 0) for text in texts)
            if total and len(values) > 1 and math.isclose(math.fsum(values), total, rel_tol=1e-6):
                return True
    return False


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


def _records(text: str, path: str, layout: Layout) -> Iterator[Record]:
    lines: Iterable[str] = io.StringIO(text, newline="")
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
        yield from (Record(number, re.split(delimiter, line.strip(" \r\n"))) for number, line in enumerate(lines, 1))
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
        numeric = [bool(NUMBER.fullmatch(cell)) for cell in header.cells]
        if (
            any(numeric)
            and numeric == [bool(NUMBER.fullmatch(cell)) for cell in rest[0].cells]
            and not _counts_up(header, rest[0])
        ):
            raise DataError(
                f"{path}, line {header.line}, should be the header but looks like data: {header.cells[:5]}. "
                "If the file has no header, pass names=[...]. If this is its header, pass header=0."
            )
        if place and len(header.cells) == 2 and not rest[0].has_number and header.line == place + 1:
            raise DataError(
                f"{path}: line {header.line} looks like the header, and what is above it like a title. If this is "
                f"right, pass skiprows={place}. If the file has one column, pass a delimiter that it does not hold."
            )
    return names or [cell.strip().strip("\u200b") for cell in header.cells], rest


def _counts_up(header: Record, below: Record) -> bool:
    """Whether the numbers in a header rise in even steps, as years or positions do, and those below it do not."""

    def is_even(record: Record) -> bool:
        cells = [cell.strip() for cell in record.cells if NUMBER.fullmatch(cell)]
        steps = set(np.diff([int(cell) for cell in cells])) if all(map(str.isdecimal, cells)) else set()
        return len(cells) > 2 and len(steps) == 1 and min(steps) > 0

    return is_even(header) and not is_even(below)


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
