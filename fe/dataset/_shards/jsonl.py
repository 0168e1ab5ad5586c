"""JSON Lines shards: an object on each line, in UTF-8."""

import codecs
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fe._core.errors import DataError
from fe.dataset._shards.blocks import BlockFormat, Scan, line_ends
from fe.dataset._shards.columns import (
    CAST_ERRORS,
    EXACT,
    cast,
    common_type,
    is_whole,
    lacks_whole_numbers,
    leaves_of,
    mixed_types,
    to_arrays,
    with_leaves,
)
from fe.dataset._shards.files import ShardFile
from fe.dataset._shards.format import Chunk, Damaged, Indexed, Types
from fe.dataset._shards.index import ShardIndex

_NOT_FOR_ARROW = re.compile(rb"\[\s*null")
"""Arrow's reader loses the nulls at the start of a list whose type it does not know yet."""


class _Parsed(NamedTuple):
    """The columns of a block's good rows, the lines of those, and the faults of the others by their places."""

    columns: dict[str, Any]
    lines: Sequence[int]
    faults: dict[int, str]


@dataclass
class JsonLines(BlockFormat):
    same_columns: ClassVar[bool] = False

    def walk(self, scan: Scan, file: ShardFile) -> ShardIndex:
        index, line, good = ShardIndex(), 1, 0
        kinds: dict[str, tuple[pa.DataType, int]] = {}
        nullable, huge = set(), set()
        for content, _ in scan.lines():
            if line == 1 and re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", content):
                raise Damaged(" is a JSON array, not JSON Lines. Write each object on a line of its own")
            columns, lines, faults = self._parsed(content, line, file)
            if lines:
                nullable |= kinds.keys() ^ columns.keys() if good else set()
            for name, values in columns.items():
                leaves = leaves_of(values)
                if leaves.null_count:
                    nullable.add(name)
                if pa.types.is_integer(leaves.type) and _largest(leaves) > EXACT:
                    huge.add(name)
                at = lines[max(pc.index(values.is_valid(), True).as_py(), 0)]
                kind, first = kinds.get(name, (pa.null(), at))
                if (both := common_type(kind, values.type)) is None:
                    raise mixed_types(name, f"{kind} in {file.shown}, line {first}", f"{values.type} in line {at}")
                kinds[name] = both, at if pa.types.is_null(kind) else first
                index.nbytes += values.nbytes
            index.fault = index.fault or (faults[min(faults)] if faults else "")
            scan.cut(len(content), len(lines) + len(faults), line)
            line, good = line + line_ends(content), good + len(lines)
        index.schema = pa.schema([(name, kind) for name, (kind, _) in kinds.items()])
        index.nullable, index.huge = sorted(nullable), sorted(huge)
        return index

    def parse(self, content: bytes, line: int, shard: Indexed, types: Types) -> Chunk:
        columns, lines, faults = self._parsed(content, line, shard.file)
        return Chunk(len(lines) + len(faults), to_arrays(columns, types, len(lines), shard.file.shown), faults)

    def _parsed(self, content: bytes, line: int, file: ShardFile) -> _Parsed:
        texts = [text.removeprefix(codecs.BOM_UTF8).strip(b" \t\x1a") for text in content.splitlines()]
        lines = [number for number, text in enumerate(texts, line) if text]
        texts = list(filter(None, texts))
        try:
            return _Parsed(self._by_arrow(texts), lines, {})
        except (*CAST_ERRORS, UnicodeDecodeError):
            return self._by_line(texts, lines, file)

    def _by_arrow(self, texts: list[bytes]) -> dict[str, Any]:
        """The columns of lines that are all as they should be. Any doubt raises."""
        content = b"\n".join(texts)
        if not all(text[0] == 123 and text[-1] == 125 for text in texts) or _NOT_FOR_ARROW.search(content):
            raise pa.ArrowInvalid

        def read(schema: pa.Schema | None) -> pa.Table:
            options = pa.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
            return pa.json.read_json(pa.BufferReader(content), options, pa.json.ParseOptions(schema))

        table = read(None)
        as_text = pa.schema([(field.name, with_leaves(field.type, _no_time, deep=True)) for field in table.schema])
        table = table if as_text == table.schema else read(as_text)
        table.validate(full=True)
        lacking = [kind for name, kind in self.dtypes.items() if name not in table.column_names]
        if len(table) != len(texts) or any(map(is_whole, lacking)) or any(map(_has_rounded, table.columns)):
            raise pa.ArrowInvalid
        columns = zip(table.column_names, table.columns, strict=True)
        return {name: self._typed(name, values) for name, values in columns if name in self.columns or not self.columns}

    def _by_line(self, texts: list[bytes], lines: list[int], file: ShardFile) -> _Parsed:
        rows: dict[int, dict[str, Any]] = {}
        faults = {}
        for place, text in enumerate(texts):
            try:
                rows[place] = _object_in(text)
            except (ValueError, RecursionError) as error:
                faults[place] = f", line {lines[place]}, is no JSON object in UTF-8 ({_cause(error)})"
        found = dict.fromkeys(name for row in rows.values() for name in row)
        names = [name for name in found if name in self.columns or not self.columns]
        for name in filter(self.dtypes.__contains__, self.columns or self.dtypes):
            for place, row in list(rows.items()):
                try:
                    row[name] = self._typed(name, _one(row.get(name)))[0].as_py()
                except CAST_ERRORS:
                    faults[place] = f", line {lines[place]}, has no {self.dtypes[name]} as its {name!r}"
                    del rows[place]
        kept = [lines[place] for place in rows]
        columns = {name: self._column(name, [row.get(name) for row in rows.values()], kept, file) for name in names}
        return _Parsed(columns if rows else {}, kept, faults)

    def _typed(self, name: str, values: Any) -> Any:
        if name not in self.dtypes:
            return values
        values = cast(values, with_leaves(values.type, lambda _: self.dtypes[name]))
        if lacks_whole_numbers(values):
            raise pa.ArrowInvalid
        return values

    def _column(self, name: str, values: list[Any], lines: list[int], file: ShardFile) -> Any:
        kind, first = pa.null(), 0
        for value, line in zip(values, lines, strict=True):
            try:
                other = pa.infer_type([value])
                other = with_leaves(other, lambda _: self.dtypes[name]) if name in self.dtypes else other
                if not isinstance(value, str | float | None):
                    pa.array([value], other)
            except CAST_ERRORS:
                raise DataError(
                    f"{file.shown}, line {line}: {name!r} holds a list of mixed types, or a whole number too large for "
                    f"int64. Leave it out with `columns`, or name its type, as in dtypes={{{name!r}: 'uint64'}}."
                ) from None
            if (both := common_type(kind, other)) is None:
                raise mixed_types(name, f"{kind} in {file.shown}, line {first}", f"{other} in line {line}")
            kind, first = both, line if pa.types.is_null(kind) else first
        try:
            return pa.array(values, kind)
        except CAST_ERRORS as error:
            raise mixed_types(name, f"{kind} in {file.shown}", f"another type from line {first} on") from error


def _object_in(text: bytes) -> dict[str, Any]:
    value = json.loads(text.decode(), object_pairs_hook=_distinct)
    if not isinstance(value, dict):
        raise ValueError(f"it is a {type(value).__name__}")
    if b"\\ud" in text.lower():
        json.dumps(value, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
    return value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return found


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}: column {error.colno}"
    return getattr(error, "reason", str(error))


def _one(value: Any) -> pa.Array:
    """An array of one value. A whole number beyond int64 goes as its digits, which can be cast without loss."""
    return pa.array([str(value) if type(value) is int and not -(2**63) <= value < 2**63 else value])


def _no_time(kind: pa.DataType) -> pa.DataType:
    """Arrow takes text that looks like a time for one."""
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _largest(numbers: Any) -> float:
    return max(abs(bound or 0) for bound in pc.min_max(numbers).as_py().values())


def _has_rounded(values: Any) -> bool:
    """Whether Arrow may have rounded whole numbers: those too large for int64, or large ones among fractions."""
    leaves = leaves_of(values)
    if pa.types.is_struct(leaves.type):
        return any(map(_has_rounded, leaves.flatten()))
    return pa.types.is_floating(leaves.type) and _largest(leaves.filter(pc.is_finite(leaves))) >= EXACT
