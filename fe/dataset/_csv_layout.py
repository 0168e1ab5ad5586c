"""Find the table in a CSV file as people and spreadsheets save it: its delimiter, its header and its rows."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fe._core.errors import DataError, warn
from fe._core.files import Location, PathLike, as_path
from fe.dataset._columns import TextColumn, to_column
from fe.dataset._csv_fields import Fields, Layout, Record, records, simplified, split
from fe.dataset._text_file import read_utf8
from fe.dataset.numpy_dataset import check_names

_DELIMITERS = (",", "\t", ";", "|")
_SNIFFED_RECORDS = 100
_TOTAL = re.compile(r"\s*((grand )?totals?|totale|totaal|sum|summe|gesamt):?\s*", re.IGNORECASE)
NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")


class TextTable(NamedTuple):
    """A file's columns of `large_string`, before their types are known, and the line on which each row starts."""

    columns: dict[str, pa.Array]
    lines: np.ndarray
    delimiter: str


class Head(NamedTuple):
    """What the start of a file tells."""

    layout: Layout
    """With what was detected."""
    dialect: Layout
    """That of the `simplified` text."""
    header: list[str]
    first: Record | None
    """The first row below the header."""


def find_head(text: bytes, path: Location, layout: Layout) -> tuple[bytes, Head]:
    """The `simplified` text, and its head, for which its first rows are enough."""
    if hint := re.match(
        r'"?sep=(.)"?(?=[\r\n])', text[:16].decode(errors="ignore")
    ):  # A line by which Excel is told the delimiter.
        text, layout = text.removeprefix(hint[0].encode()), replace(layout, delimiter=layout.delimiter or hint[1])
    layout = _detect(text[: 2**20].decode(errors="ignore").encode(), path, layout)
    text, dialect = simplified(text, layout)
    count = _SNIFFED_RECORDS + (layout.header if isinstance(layout.header, int) else 0)
    header, rest = _take_header(list(islice(records(text, path, dialect), count)), path, layout)
    check_names([name for name in header if name], str(path))
    return text, Head(layout, dialect, header, rest[0] if rest else None)


def read_table(path: PathLike | Location, layout: Layout) -> TextTable:
    """Read `path`, refusing by its line any row that does not fit the header."""
    path = as_path(path)
    text, (layout, dialect, header, first) = find_head(
        read_utf8(path, layout.encoding, layout.encoding_errors), path, layout
    )
    rows = np.empty(0, int)
    if first:
        fields = split(text, path, dialect, first.line, _width(header, first.cells))
        rows = _samples(fields, header, first, path, layout)
    if not len(rows):
        raise DataError(f"{path} has no rows below its header, {header}: a data set cannot be empty.")
    columns = fields.columns if len(rows) == len(fields.lines) else [column.take(rows) for column in fields.columns]
    if layout.skipfooter is None and _ends_in_total(columns):
        warn(
            f"{path}, line {fields.lines[rows[-1]]}, adds up the rows above it, so it was left out. To say that this "
            "is right, pass skipfooter=1. To keep it as a sample, pass skipfooter=0."
        )
        columns, rows = [column[:-1] for column in columns], rows[:-1]
    kept = [
        (name or f"Unnamed: {place}", column)
        for place, (name, column) in enumerate(zip(header, columns, strict=False))
        if name or not _spell([column], [""]).all()
    ]
    check_names([name for name, _ in kept], str(path))
    return TextTable(dict(kept), fields.lines[rows], str(layout.delimiter))


def _detect(text: bytes, path: Location, layout: Layout) -> Layout:
    """Choose the delimiter that gives the most rows the header's width, and see whether spaces follow it."""
    best, best_score = replace(layout, delimiter=layout.delimiter or ","), (0, 0)
    for delimiter in [layout.delimiter] if layout.delimiter else _DELIMITERS:
        trial = replace(layout, delimiter=delimiter)
        simple, dialect = simplified(text, trial)
        start: list[Record] = []
        with suppress(DataError):  # The real reading reports it.
            start.extend(islice(records(simple, path, dialect), _SNIFFED_RECORDS))
        if not start:
            continue
        header = start[_header_place(start, layout)].cells
        score = (sum(len(record.cells) >= len(header) for record in start), len(header))
        if len(header) > 1 and score > best_score:
            best, best_score = trial, score
            if layout.skipinitialspace is None:
                best.skipinitialspace = all(name.startswith(" ") for name in header[1:])
    return best


def _header_place(start: list[Record], layout: Layout) -> int:
    """How many records stand above the header: titles and notes, which fill fewer columns than the table does."""
    if isinstance(layout.header, int):
        return min(layout.header, len(start) - 1)
    if layout.header is None or layout.names is not None or layout.skiprows is not None:
        return 0
    width = Counter(len(record.cells) for record in reversed(start)).most_common(1)[0][0]
    used = {place for record in start if len(record.cells) == width for place in _filled(record)}
    for place, record in enumerate(start[:-1]):
        if len(used) < 2 or len(_filled(record)) < 2 <= len(used) - 1 or record.cells[0].startswith("# "):
            continue
        if not used <= {min(used), *_filled(record)}:  # The first column may be an index without a name.
            continue
        if not place:
            return 0
        titles = start[:place]
        lone = all(len(_filled(title)) <= 1 or title.cells[0].startswith("#") for title in titles)
        set_apart = record.line > titles[-1].line + 1
        if _has_number(record):
            return place if lone and set_apart and len(used) > 2 else 0
        return place if lone or set_apart or _has_number(start[place + 1]) else 0
    return 0


def _take_header(start: list[Record], path: Location, layout: Layout) -> tuple[list[str], list[Record]]:
    if not start:
        raise DataError(f"{path} is empty: a data set needs a header and at least one row.")
    names = None if layout.names is None else [str(name) for name in layout.names]
    if layout.header is None or (names is not None and layout.header == "infer"):
        return names or [str(place) for place in range(len(start[0].cells))], start
    place = _header_place(start, layout)
    header, rest = start[place], start[place + 1 :]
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
        if place and len(header.cells) == 2 and not _has_number(rest[0]) and header.line == place + 1:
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


def _filled(record: Record) -> list[int]:
    return [place for place, cell in enumerate(record.cells) if cell.strip()]


def _has_number(record: Record) -> bool:
    return any(map(NUMBER.fullmatch, record.cells))


def _width(header: list[str], first: list[str]) -> int:
    """How many fields a row has: the header's number, unless the first row differs only by empty ones at the end."""
    shared = min(len(header), len(first))
    return len(first) if first and not "".join(header[shared:] + first[shared:]).strip() else max(len(header), 1)


def _samples(fields: Fields, header: list[str], first: Record, path: Location, layout: Layout) -> np.ndarray:
    """The places of the rows that are samples: not skipped, blank, a footer, of the wrong length, or the header."""
    columns, odd, lines = fields
    blank, is_header = _spell(columns, [""] * len(columns), header)
    blank[list(odd)] = [not "".join(cells).strip() for cells in odd.values()]
    wanted = ~blank if layout.skip_blank_lines else np.ones(len(lines), bool)
    if layout.skiprows is not None and not isinstance(layout.skiprows, int):
        wanted &= ~np.fromiter(map(layout.skips(), range(first.number, first.number + len(lines))), bool)
    rows = np.flatnonzero(wanted)
    rows = rows[: max(len(rows) - (layout.skipfooter or 0), 0)][: layout.nrows]
    if sum(map(bool, header)) > 1 and is_header.any():  # The header comes again where files were joined.
        rows = rows[~is_header[rows]]
    ragged = np.zeros(len(lines), bool)
    ragged[list(odd)] = True
    if padding := columns[len(header) :]:
        ragged |= ~_spell(padding, [""] * len(padding))[0]
    ragged &= ~blank
    if not ragged.any():
        return rows
    for row in rows[ragged[rows]].tolist():
        cells, line = odd.get(row) or [column[row].as_py() for column in columns], lines[row]
        if [name for name in header if name] == [name for cell in cells if (name := cell.strip("\ufeff "))]:
            continue
        if len(cells) == len(header):  # Then the first row is the odd one: a delimiter moved its fields along.
            raise DataError(_ragged(path, first.line, len(columns), header))
        fault = _ragged(path, line, len(cells), header)
        if layout.on_bad_lines == "error":
            raise DataError(
                f"{fault} The row starts {repr(cells)[:80]}. Mend it, or leave it out with on_bad_lines='skip', "
                "skiprows or skipfooter."
            )
        if layout.on_bad_lines == "warn":
            warn(f"{fault} The row was skipped.")
    return rows[~ragged[rows]]


def _ragged(path: Location, line: int, count: int, header: list[str]) -> str:
    advice = " A value that holds the delimiter needs quotes." if count > len(header) else ""
    return f"{path}, line {line}: the row has {count} fields, but the header has {len(header)}.{advice}"


def _spell(columns: Sequence[pa.Array], *rows: Sequence[str]) -> np.ndarray:
    """For each of `rows`, which rows of the columns hold its cells, give or take spaces."""
    same = np.ones((len(rows), len(columns[0])), bool)
    for column, *cells in zip(columns, *rows, strict=False):
        if not (alike := np.asarray(same.any(0))).any():
            break
        same &= (alike := alike & _may_start_as(column, cells))
        texts, left = pc.utf8_trim(column.filter(alike), " \t\r\n\xa0\u3000\ufeff"), np.flatnonzero(alike)
        for flags, cell in zip(same, cells, strict=True):
            flags[left] &= pc.equal(texts, cell).to_numpy(zero_copy_only=False)
    return same


def _may_start_as(texts: pa.Array, words: Sequence[str]) -> np.ndarray:
    """Which cells are empty, or start with a byte that can belong to a space or starts one of `words`."""
    column, possible = cast(TextColumn, to_column(texts)), np.ones(256, bool)
    possible[[code for code in range(33, 128) if not any(word.startswith(chr(code)) for word in words)]] = False
    empty = column.offsets[1:] == column.offsets[:-1]
    return empty if empty.all() else empty | possible.take(column.data.take(column.offsets[:-1], mode="clip"))


def _ends_in_total(columns: list[pa.Array]) -> bool:
    """Whether the last row is called a total, and holds the sum of some column."""
    if not any(_TOTAL.fullmatch(texts[-1].as_py()) and texts[:-1].index(texts[-1]).as_py() < 0 for texts in columns):
        return False
    for texts in columns:
        with suppress(ValueError):
            *values, total = (float(text.replace(",", ".") or 0) for text in texts.to_pylist())
            if total and len(values) > 1 and math.isclose(math.fsum(values), total, rel_tol=1e-6):
                return True
    return False
