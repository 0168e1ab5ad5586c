"""Split CSV text, in UTF-8, into fields: its first records with the csv module, and the whole of it with pyarrow."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fe._core.errors import DataError, check_choice, check_count
from fe._core.files import Location

MAX_FIELD_BYTES = 2**24

_PIECE = 2**19  # The bytes that are split at a time, few enough to stay in the processor's cache.
_SEPARATOR = "\x1f"  # What stands in for a delimiter that is not one ASCII character.
_LINE = re.compile(rb"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_BREAK = r"\r\n?|\n"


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

    def skips(self) -> Callable[[int], bool]:
        """Whether `skiprows` names a record, by its number."""
        skip = self.skiprows
        if callable(skip):
            return skip
        return (range(skip or 0) if np.ndim(skip) == 0 and not isinstance(skip, set) else set(skip)).__contains__


class Record(NamedTuple):
    """A row of the file, with its number among all rows, from 0, and the line on which it starts, from 1."""

    number: int
    line: int
    cells: list[str]


class Fields(NamedTuple):
    """The rows of a text, by column. A row of another length is empty there, and is in `odd` by its place."""

    columns: list[pa.Array]
    odd: dict[int, list[str]]
    lines: np.ndarray


def simplified(data: bytes, layout: Layout) -> tuple[bytes, Layout]:
    """The same rows on the same lines, without what pyarrow lacks: comments, padding and long delimiters."""
    delimiter, quote = str(layout.delimiter), re.escape(layout.quotechar or '"')
    is_simple = len(delimiter) == 1 and delimiter.isascii()
    if is_simple and not (layout.skipinitialspace or layout.comment):
        return data, layout
    text = data.decode()
    is_pattern = len(delimiter) > 1 and delimiter != r"\s+"
    layout = replace(layout, quoting=csv.QUOTE_NONE) if is_pattern else layout
    ends = r"\r\n" + (r" \t" if len(delimiter) > 1 else re.escape(delimiter))
    escaped = re.escape(layout.escapechar or quote)
    inside = f"[^{quote}{escaped}]++|{quote}{quote}" + (rf"|{escaped}[\s\S]" if layout.escapechar else "")
    quoted = "(?!)" if layout.quoting == csv.QUOTE_NONE else f"{quote}(?:{inside})*{quote}"

    def outside_quotes(pattern: str, by: str) -> str:
        return re.sub(f"((?<![^{ends}]){quoted})|{pattern}", lambda found: found[1] or by, text)

    if layout.skipinitialspace:
        text = re.sub(f"(?<![^{ends}]) *({quoted})?", r"\1", text)
    if layout.comment:
        text = outside_quotes(rf"{re.escape(layout.comment)}[^\r\n]*", "")
    if is_pattern:
        text = "\n".join(re.sub(delimiter, _SEPARATOR, line.strip(" ")) for line in re.split(_BREAK, text))
    elif len(delimiter) > 1:
        text = outside_quotes(r"(?<![^\r\n])[ \t]+|[ \t]+(?![^\r\n])", "")
        text = outside_quotes(r"[ \t]+", _SEPARATOR)
    elif not delimiter.isascii():
        text = outside_quotes(re.escape(delimiter), _SEPARATOR)
    return text.encode(), layout if is_simple else replace(layout, delimiter=_SEPARATOR)


def records(text: bytes, path: Location, layout: Layout, first_line: int = 1) -> Iterator[Record]:
    """The rows of a `simplified` text, one by one, but for those that are skipped. An open quote is refused."""
    reader, skips = _reader((line[0].decode() for line in _LINE.finditer(text)), layout, strict=True), layout.skips()
    for number in range(len(text)):
        line = reader.line_num + first_line
        try:
            with _field_limit():
                cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(path, line) from None
            if not skips(number):
                raise DataError(
                    f"{path}, line {line}: a quote is not closed where its field ends ({error}). Double the quotes "
                    "inside a quoted field, or pass escapechar. If quotes are plain text in this file, pass quoting=3."
                ) from None
        if not skips(number) and (not layout.skip_blank_lines or "".join(cells).strip()):
            yield Record(number, line, cells)


def split(text: bytes, path: Location, layout: Layout, first_line: int, width: int) -> Fields:
    """All the rows of a `simplified` text from `first_line` on, blank ones too, in `width` columns."""
    start = next(line.start() for number, line in enumerate(_LINE.finditer(text), 1) if number == first_line)
    has_quotes = layout.quoting != csv.QUOTE_NONE and text.find(layout.quotechar.encode(), start) >= 0
    quote = layout.quotechar if has_quotes else None
    names, odd, tables, done = [str(place) for place in range(width)], {}, [], 0

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd[done + row.number - 1] = row.text
        return "skip"

    parsing = pyarrow.csv.ParseOptions(
        delimiter=layout.delimiter,
        quote_char=quote or False,
        double_quote=layout.doublequote,
        escape_char=layout.escapechar or False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
    for piece, is_sound in _pieces(text, start, quote, layout):
        if not is_sound:  # pyarrow would take the rest of the file into an open quote.
            rows = records(text[start:], path, replace(layout, skiprows=None), first_line)
            deque(islice(rows, layout.nrows if layout.skiprows is None else None), 0)
        reading = pyarrow.csv.ReadOptions(
            column_names=names, block_size=min(len(piece) + 1, 2**31 - 1), use_threads=False
        )
        before = len(odd)
        tables.append(pyarrow.csv.read_csv(pa.BufferReader(piece), reading, parsing, as_text))
        done += len(tables[-1]) + len(odd) - before
    chunked = deque(pa.concat_tables(tables).columns)
    tables.clear()
    columns = [chunked.popleft().cast(pa.large_string()).combine_chunks() for _ in names]  # So that memory is reused.
    if odd:
        gaps = np.zeros(done, bool)
        gaps[list(odd)] = True
        columns = [column.take(pa.array(np.cumsum(~gaps) - 1, mask=gaps)).fill_null("") for column in columns]
    heights = np.ones(len(columns[0]), np.int64)
    heights[list(odd)] = [len(re.split(_BREAK, row)) for row in odd.values()]
    for column in columns:
        if (quote or layout.escapechar) and _has_breaks(column):
            heights += pc.count_substring_regex(column, _BREAK).to_numpy()
    lines = first_line + np.cumsum(heights) - heights
    for column in filter(lambda column: column.nbytes > MAX_FIELD_BYTES, columns):
        if (is_long := pc.binary_length(column).to_numpy() > MAX_FIELD_BYTES).any():
            raise _too_long(path, lines[is_long.argmax()])
    with _field_limit(len(text)):
        return Fields(columns, {place: next(_reader([row], layout)) for place, row in odd.items()}, lines)


def bytes_of(texts: pa.Array) -> bytes:
    """The cells of a column of `large_string`, end to end."""
    _, offsets, data = texts.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
    return data[start:end].to_pybytes() if end > start else b""


def _has_breaks(texts: pa.Array) -> bool:
    codes = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    return codes.min(initial=255) <= ord("\r") and any(map(bytes_of(texts).__contains__, (b"\n", b"\r")))


def _pieces(text: bytes, start: int, quote: str | None, layout: Layout) -> Iterator[tuple[bytes, bool]]:
    """The text, cut between rows, and whether the quotes of each piece are known to close."""
    size = len(text) if layout.escapechar else _PIECE
    while start < len(text):
        end = text.find(b"\n", start + size) + 1 or len(text)
        piece = text[start:end]
        is_sound = not quote or (not layout.escapechar and _quotes_close(piece, quote, str(layout.delimiter)))
        if is_sound or end == len(text):
            yield piece, is_sound
            start, size = end, _PIECE
        else:
            size *= 2


def _quotes_close(data: bytes, quote: str, delimiter: str) -> bool:
    """Whether quotes come in pairs around whole fields."""
    if ord(quote) not in data:
        return True
    codes, edges = np.frombuffer(data, np.uint8), np.zeros(256, bool)
    edges[list(f"{quote}{delimiter}\r\n".encode())] = True
    places = np.flatnonzero(codes == ord(quote))
    beside = codes.take(places[::2] - 1, mode="clip"), codes.take(places[1::2] + 1, mode="clip")
    return len(places) % 2 == 0 and all(edges[side].all() for side in beside)


def _reader(lines: Any, layout: Layout, strict: bool = False) -> Any:
    return csv.reader(
        lines,
        delimiter=str(layout.delimiter),
        quotechar=layout.quotechar,
        quoting=csv.QUOTE_NONE if layout.quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL,
        doublequote=layout.doublequote,
        escapechar=layout.escapechar,
        strict=strict,
    )


@contextmanager
def _field_limit(size: int = MAX_FIELD_BYTES) -> Iterator[None]:
    """The csv module has one limit for the whole process, of only 128 KiB."""
    before = csv.field_size_limit(min(size, 2**31 - 1))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _too_long(path: Location, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: a field is longer than the limit of {MAX_FIELD_BYTES:,} bytes. If a quote was left "
        "open there, close it. Keep values this large in files of their own, or use ParquetDataset."
    )
