"""CSV shards. The header, the fields and the numbers are found as for `CSVDataset`, a block at a time."""

import codecs
import csv
import dataclasses
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fe._core.errors import DataError, check_count, did_you_mean
from fe.dataset._csv_fields import MAX_FIELD_BYTES, Layout, Record, bytes_of, simplified, split
from fe.dataset._csv_layout import _ends_in_total, _ragged, _samples, _width, find_head
from fe.dataset._csv_values import _NUMBER_LIKE, COMMA, POINT, Cells, Notation, Values, booleans
from fe.dataset._shards.blocks import BlockFormat, Scan, line_ends
from fe.dataset._shards.columns import CAST_ERRORS, EXACT, ColumnType, cast, common_type, is_whole, to_arrays
from fe.dataset._shards.files import ShardFile
from fe.dataset._shards.format import Chunk, Damaged, Indexed, Types
from fe.dataset._shards.index import ShardIndex

_OF_LAYOUT = ("delimiter", "encoding", "header", "names", "skiprows", "quotechar", "quoting", "escapechar")
_OF_VALUES = tuple(field.name for field in dataclasses.fields(Values))
_PLAIN = Notation(".", POINT.grouping.replace(",", ""))
"""Numbers as programs write them. Any other way must be named, as no block can tell it for the others."""

_SPLITTING = threading.Lock()
"""Splitting changes the csv module's limit, which all threads share."""


class _Rows(NamedTuple):
    """The text of a block's good rows, and their lines. The faults of the others are by their lines."""

    columns: dict[str, pa.Array]
    lines: np.ndarray
    faults: dict[int, str]


@dataclass
class Csv(BlockFormat):
    def __post_init__(self) -> None:
        known = [*_OF_LAYOUT, *_OF_VALUES]
        for name in sorted(self.options.keys() - known):
            raise TypeError(f"csv_options has no {name!r}.{did_you_mean(name, known)} It takes {', '.join(known)}.")
        self._layout = Layout(**{name: self.options[name] for name in _OF_LAYOUT if name in self.options})
        self._values = Values(**{name: self.options[name] for name in _OF_VALUES if name in self.options})
        self._notation, self._encoding = self._values.notation() or _PLAIN, self._layout.encoding or "utf-8"
        check_count("skiprows", self._layout.skiprows or 0, 0)
        if not re.fullmatch(r"[\x01-\x7f]", self._layout.delimiter or ","):
            raise ValueError(f"The delimiter of CSV shards is one ASCII character, not {self._layout.delimiter!r}.")
        if not "\r\n".encode(self._encoding).endswith(b"\r\n"):
            raise ValueError(f"CSV shards cannot be in {self._encoding}. Save them as UTF-8.")
        self._encoding = codecs.lookup(self._encoding).name.removesuffix("-sig")

    def walk(self, scan: Scan, file: ShardFile) -> ShardIndex:
        index, line, kinds = ShardIndex(), 1, dict[str, pa.DataType]()
        for content, last in scan.lines():
            if not index.details:
                if not last and len(content) < MAX_FIELD_BYTES and line_ends(content) < 200:
                    continue
                if (body := self._take_head(content, file, index)) is None:
                    continue
                scan.cut(body, 0)
                content, line = content[body:], 1 + line_ends(content[:body])
                kinds = dict.fromkeys(filter(None, index.details["header"]), pa.null())
            content = content[: max((stop for _, stop, _ in self._runs(content, index, last)), default=0)]
            rows = self._rows(content, line, file, index)
            for name, texts in rows.columns.items():
                kind = self._tally(Cells(name, texts, self._values), rows.lines, index)
                kinds[name] = common_type(kinds.get(name, kind), kind) or pa.string()
                index.nbytes += texts.nbytes
            index.fault = index.fault or (rows.faults[min(rows.faults)] if rows.faults else "")
            scan.cut(len(content), len(rows.lines) + len(rows.faults), line)
            line += line_ends(content)
        index.schema = pa.schema(kinds)
        return index

    def parse(self, content: bytes, line: int, shard: Indexed, types: Types) -> Chunk:
        texts, lines, faults = self._rows(content, line, *shard)
        columns = {name: self._converted(name, texts[name], kind) for name, (kind, _) in types.items() if name in texts}
        places = np.searchsorted(lines, sorted(faults)) + np.arange(len(faults))
        by_place = dict(zip(places.tolist(), map(faults.__getitem__, sorted(faults)), strict=True))
        return Chunk(len(lines) + len(faults), to_arrays(columns, types, len(lines), shard.file.shown), by_place)

    def common(self, name: str, found: Sequence[tuple[pa.DataType, Indexed]]) -> pa.DataType:
        kind = pa.null()
        for other, _ in found:
            kind = common_type(kind, other) or pa.string()
        return pa.float64() if pa.types.is_null(kind) else kind

    def types(self, shards: Sequence[Indexed]) -> dict[str, ColumnType]:
        types = super().types(shards)
        for name in [name for name in types if name not in self.dtypes and types[name].arrow == pa.string()]:
            numeric, cells, lines = np.array([facts.details["tallies"].get(name, [0, 0, 0]) for _, facts in shards]).T
            if 2 * numeric.sum() > cells.sum():
                for shown, line in ((shards[at].file.shown, lines[at]) for at in np.flatnonzero(lines).tolist()):
                    raise DataError(
                        f"{shown}, line {line}: the column {name!r} holds mostly numbers, but not here. If numbers are "
                        "written in another way, pass decimal, thousands or na_values in csv_options. If the line is "
                        f"damaged, pass dtypes={{{name!r}: 'float64'}}. If it is text, dtypes={{{name!r}: str}}."
                    )
        if not any(shard.facts.details.get("has_points") for shard in shards):
            for file, facts in (shard for shard in shards if "unclear" in shard.facts.details):
                raise DataError(
                    f"{file.shown}: the numbers of column {facts.details['unclear']!r} could be fractions or "
                    "thousands. Pass decimal='.' in csv_options, or decimal=',' and thousands='.'."
                )
        return types

    def _take_head(self, content: bytes, file: ShardFile, index: ShardIndex) -> int | None:
        """Note the header and the dialect in `index`, and return where the rows begin. None if there are none."""
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or content[:64].count(0) > 4:
            raise Damaged(f" is not {self._encoding} text. Save it as UTF-8, or end its name as its compression asks")
        lines = content.splitlines(keepends=True)
        text = content.decode(self._encoding, "replace").lstrip("\ufeff").removesuffix("\x1a")
        if not text.strip():
            return None
        layout, head = self._layout, None
        while head is None:
            try:
                with _SPLITTING:
                    head = find_head(text.encode(), file.shown, layout)[1]  # type: ignore[arg-type]
            except DataError as error:  # A damaged line below the first row is dealt with where it is read.
                found = re.search(r", line (\d+): a quote is not closed", str(error))
                if not found or int(found[1]) == 1:
                    raise
                kept = re.split(r"(?<=\n)|(?<=\r)(?!\n)", text)
                if layout.quotechar not in kept[at := int(found[1]) - 1]:
                    raise
                kept[at] = kept[at].replace(layout.quotechar, "?")
                text = "".join(kept)
        if any("\ufffd" in name for name in head.header):
            raise Damaged(f" has a header that is not {self._encoding} text. Pass its encoding in csv_options")
        if head.first is None:
            return None
        index.details = {
            "header": head.header,
            "width": _width(head.header, head.first.cells),
            "first": head.first.line,
            "delimiter": head.layout.delimiter,
            "spaces": bool(head.layout.skipinitialspace),
            "tallies": {},
        }
        return sum(map(len, lines[: head.first.line - 1]))

    def _runs(self, content: bytes, index: ShardIndex, last: bool) -> Iterator[tuple[int, int, bool]]:
        """The start and end of each run of whole rows, with True, and of each line with an open quote, with False."""
        layout = self._layout
        if layout.quoting == csv.QUOTE_NONE or layout.quotechar.encode() not in content:
            yield 0, len(content), True
            return
        quote, mark = re.escape(layout.quotechar), re.escape(index.details["delimiter"])
        escape = re.escape(layout.escapechar or "")
        escaped = rf"|{escape}[\s\S]" if escape else ""
        opening = f"{' *+' * index.details['spaces']}{quote}"
        inside = f"(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+"
        field = rf"(?:{opening}{inside}{quote}|(?!{opening})(?:[^{mark}{escape}\r\n]++{escaped})*+)"
        whole = re.compile(rf"(?:(?:\xef\xbb\xbf)?+{field}(?:{mark}{field})*+(?:\r\n?|\n|\x1a?\Z))*+".encode())
        unfinished = re.compile(rf"(?:{field}{mark})*+{opening}{inside}\Z".encode())
        start = 0
        while start < len(content):
            stop = whole.match(content, start).end()  # type: ignore[union-attr]
            yield start, stop, True
            if stop == len(content):
                return
            if not last and len(content) - stop <= MAX_FIELD_BYTES and unfinished.match(content, stop):
                return
            start = re.compile(rb"[^\r\n]*").match(content, stop).end()  # type: ignore[union-attr]
            yield stop, start, False

    def _text(self, content: bytes, line: int, index: ShardIndex) -> tuple[str, dict[int, str]]:
        """A block as text that can be split, and what was wrong with the lines that had to be changed for that."""
        parts, flaws, at = [], {}, line
        for start, stop, is_whole_run in self._runs(content, index, True):
            if not is_whole_run:
                flaws[at] = "a quote is not closed where its field ends. If quotes are escaped, pass escapechar"
            parts.append(content[start:stop] if is_whole_run else b"?")
            at += line_ends(parts[-1])
        content = b"".join(parts)
        text = content.decode(self._encoding, "replace")
        if "\ufffd" in text or "\0" in text:
            for at, written in enumerate(content.splitlines(), line):
                if 0 in written or written.decode(self._encoding, "replace") != written.decode(
                    self._encoding, "ignore"
                ):
                    flaws[at] = f"it is not {self._encoding} text. If no line is, pass the encoding in csv_options"
        return text.lstrip("\ufeff").removesuffix("\x1a"), flaws

    def _rows(self, content: bytes, line: int, file: ShardFile, index: ShardIndex) -> _Rows:
        details, (text, flaws) = index.details, self._text(content, line, index)
        if not text.strip():
            return _Rows({}, np.zeros(0, np.int64), {})
        given = {"delimiter": details["delimiter"], "skipinitialspace": details["spaces"]}
        header, layout = details["header"], replace(self._layout, **given, skiprows=None, on_bad_lines="skip")
        path: Any = file.shown
        simple, dialect = simplified(text.encode(), layout)
        with _SPLITTING:
            fields = split(simple, path, dialect, 1, details["width"])
        lines, good = fields.lines + line - 1, np.zeros(len(fields.lines), bool)
        good[_samples(fields, header, Record(0, details["first"], []), path, layout)] = True
        faults = {int(lines[np.searchsorted(lines, at, "right") - 1]): flaw for at, flaw in flaws.items()}
        for row in np.flatnonzero(~good).tolist():
            cells = fields.odd.get(row) or [column[row].as_py() for column in fields.columns]
            if (filled := [bare for cell in cells if (bare := cell.strip().strip("\ufeff"))]) and filled != [
                name for name in header if name
            ]:
                faults.setdefault(int(lines[row]), _ragged(path, 0, len(cells), header).rpartition(": ")[2][:-1])
        if good.sum() > 2 and _ends_in_total([column.filter(good) for column in fields.columns]):
            faults[int(lines[good][-1])] = "it adds up the rows above it, and is no sample"
        good &= ~np.isin(lines, list(faults))
        named = {name or f"Unnamed: {at}": fields.columns[at] for at, name in enumerate(header[: details["width"]])}
        texts = {name: column for name, column in named.items() if name in (self.columns or header)}
        for name in sorted(texts.keys() & self.dtypes.keys()):
            for row in self._misfits(name, texts[name], np.flatnonzero(good)):
                good[row], faults[int(lines[row])] = False, f"its {name!r} is no {self.dtypes[name]}"
        texts = texts if good.all() else {name: column.filter(good) for name, column in texts.items()}
        return _Rows(texts, lines[good], {at: f", line {at}: {fault}" for at, fault in faults.items()})

    def _misfits(self, name: str, texts: pa.Array, rows: np.ndarray) -> list[int]:
        """Those of `rows` whose cells are not of the type that the user named."""
        try:
            values = self._converted(name, texts.take(rows), self.dtypes[name])
            if not (values.null_count and is_whole(values.type)):
                return []
        except CAST_ERRORS:
            pass
        halves = np.array_split(rows, 2) if len(rows) > 1 else None
        return rows.tolist() if halves is None else [row for half in halves for row in self._misfits(name, texts, half)]

    def _converted(self, name: str, texts: pa.Array, kind: pa.DataType) -> pa.Array:
        cells = Cells(name, texts, self._values)
        if kind == pa.string():
            return pc.if_else(cells.no_text, None, texts).cast(kind)
        if not len(cells.present):
            return pa.nulls(len(texts), kind)
        if (values := booleans(cells.present)) is None:
            if not cells.notations([self._notation], is_number=True):
                raise pa.ArrowInvalid("Some cell is no number")
            values = cells.numbers(self._notation)
        found = cast(cells.present if values is None else pa.array(values), kind)
        missing = cells.no_number
        return found.take(pa.array(np.cumsum(~missing) - 1, mask=missing)) if missing.any() else found

    def _tally(self, cells: Cells, lines: np.ndarray, index: ShardIndex) -> pa.DataType:
        """The type of a block's column. What bears on the whole column's is noted in `index`."""
        name, details = cells.name, index.details
        if cells.no_number.any() and name not in index.nullable:
            index.nullable.append(name)
        if name in self.dtypes or not len(cells.present):
            return self.dtypes.get(name, pa.null())
        tally = details["tallies"].setdefault(name, [0, 0, 0])  # Like numbers, all cells, the first line with another.
        tally[1] += len(cells.present)
        if not cells.notations([self._notation], is_number=False) or (values := cells.numbers(self._notation)) is None:
            if booleans(cells.present) is not None:
                return pa.bool_()
            tally[0] += pc.match_substring_regex(cells.present, _NUMBER_LIKE).true_count
            if not tally[2] and (odd := ~self._notation.matches(cells.present)).any():
                tally[2] = int(lines[~cells.no_number][odd.argmax()])
            return pa.string()
        tally[0] += len(values)
        if values.dtype.kind == "i" and max(-int(values.min()), int(values.max())) > EXACT and name not in index.huge:
            index.huge.append(name)
        if details["delimiter"] == ";" and not self._values.notation() and b"." in bytes_of(cells.present):
            details["unclear" if COMMA.matches(cells.present).all() else "has_points"] = name
        return pa.from_numpy_dtype(values.dtype)
