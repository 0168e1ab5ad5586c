"""Parquet shards. The footer is the index, and a row group is a block."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fe._core.errors import DataError
from fe._core.files import PathLike, as_path
from fe.dataset._shards.columns import EXACT, Arrays, to_arrays, with_leaves
from fe.dataset._shards.files import Ranges, ShardFile, list_shards
from fe.dataset._shards.format import (
    MAX_ROW_BYTES,
    Chunk,
    Damaged,
    Format,
    Indexed,
    Types,
    check_unpacked,
    finding_damage,
    too_large,
)
from fe.dataset._shards.index import ROWS, ShardIndex
from fe.dataset.numpy_dataset import check_names

CHUNK_BYTES = 512 << 10
"""How much is decoded at a time."""

_TAIL_BYTES = 256 << 10
"""How much of a file's end its digest covers, besides the footer."""

_REQUEST_BYTES = 8 << 20
_FOOTERS = 16
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Parquet(Format):
    def __post_init__(self) -> None:
        self._footers: dict[str, pq.FileMetaData] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footers": {}}

    def scan(self, file: ShardFile) -> ShardIndex:
        with finding_damage(" cannot be read as a Parquet table"):
            footer, digest = _footer(file)
            schema = footer.schema.to_arrow_schema()
        check_names(schema.names, file.shown)
        fields = [(field.name, with_leaves(field.type, lambda kind: kind)) for field in schema]
        index = ShardIndex(np.zeros((footer.num_row_groups, 5), np.int64), pa.schema(fields), digest=digest)
        leaves, nullable, huge, unpacked = _leaves(footer, schema, self.columns or schema.names), set(), set(), 0
        repeated: dict[int, str] = {}
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            index.blocks[number, ROWS] = group.num_rows
            for leaf, name in leaves.items():
                column = group.column(leaf)
                stats, width = column.statistics, _WIDTHS.get(column.physical_type, 4)
                if stats is not None and stats.null_count and column.path_in_schema == name:
                    nullable.add(name)
                bounds = (stats.min_raw, stats.max_raw) if stats is not None and stats.has_min_max else None
                if bounds and column.physical_type == "INT64" and max(map(abs, _whole_bounds(stats))) > EXACT:
                    huge.add(name)
                if bounds and isinstance(bounds[0], bytes):
                    width += max(map(len, bounds))
                elif column.physical_type not in _WIDTHS and column.has_dictionary_page:
                    repeated[leaf] = name
                size = max(column.total_uncompressed_size, column.num_values * width)
                if size > MAX_ROW_BYTES * group.num_rows > 0:
                    raise too_large(file.shown)
                index.nbytes += size
                unpacked += column.total_uncompressed_size
        check_unpacked(file, unpacked, file.size)
        if repeated and index.rows:
            index.nbytes = max(index.nbytes, index.rows * _first_row_bytes(file, footer, set(repeated.values())))
        index.nullable, index.huge = sorted(nullable), sorted(huge)
        return index

    def names(self, shards: Sequence[Indexed]) -> list[str]:
        found = dict.fromkeys(name for shard in shards for name in self.schema(shard).names)
        shown = [name for name in found if not name.startswith("__index_level_")]  # pandas' unnamed index.
        return super().names(shards) if self.columns else Format.names(dataclasses.replace(self, columns=shown), shards)

    def schema(self, shard: Indexed) -> pa.Schema:
        schema = shard.facts.schema
        for name, value in shard.file.partitions.items():
            if name not in schema.names:
                schema = schema.append(pa.field(name, partition_value(value).type))
        return schema

    def common(self, name: str, found: Sequence[tuple[pa.DataType, Indexed]]) -> pa.DataType:
        if any(kind == pa.string() and name not in shard.facts.schema.names for kind, shard in found):
            return pa.string()  # Some folder's name is no number.
        return super().common(name, found)

    def read(self, shard: Indexed, blocks: range, types: Types) -> Generator[Chunk, None, None]:
        for block in blocks:
            left = int(shard.facts.blocks[block, ROWS])
            try:
                with finding_damage(), closing(self._batches(shard, block, list(types))) as batches:
                    for batch in batches:
                        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                        for name in (types.keys() & shard.file.partitions.keys()) - columns.keys():
                            value = partition_value(shard.file.partitions[name], types[name].arrow)
                            columns[name] = pa.repeat(value, len(batch))
                        yield Chunk(len(batch), self.convert(columns, types, len(batch), shard.file.shown))
                        left -= len(batch)
                fault = " ends early"
            except Damaged as damage:
                fault = str(damage)
            if left:
                self._check_unchanged(shard)
            for done in range(0, left, 4096):
                count = min(4096, left - done)
                yield Chunk(count, {}, dict.fromkeys(range(count), f", row group {block},{fault}"))

    def convert(self, columns: dict[str, pa.Array], types: Types, count: int, source: str) -> Arrays:
        """The arrays of some rows of the shard `source`."""
        return to_arrays(columns, types, count, source)

    def _batches(self, shard: Indexed, block: int, names: Sequence[str]) -> Any:
        file, index = shard
        self._check_unchanged(shard)
        if (footer := self._footers.get(file.shown)) is None:
            footer, digest = _footer(file)
            if digest != index.digest:
                raise file.changed()
            self._footers = dict([*self._footers.items(), (file.shown, footer)][-_FOOTERS:])
        stored = [name for name in names if name in index.schema.names]
        with _opened(file, footer, block, stored) as reader:
            rows = max(1, CHUNK_BYTES * index.rows // max(index.nbytes, 1))
            for batch in reader.iter_batches(min(rows, 1 << 16), [block], stored, use_threads=False):
                batch.validate(full=True)
                yield batch

    def _check_unchanged(self, shard: Indexed) -> None:
        if shard.file.is_untouched():
            return
        try:
            with finding_damage():
                digest = _footer(dataclasses.replace(shard.file, cache=None))[1]
        except Damaged:
            digest = ""
        if digest != shard.facts.digest:
            raise shard.file.changed()


def read_whole(path: PathLike, choose: Callable[[list[str]], list[str]], filters: Any) -> pa.Table:
    """The shards at `path` as one table: the columns that `choose` picks, and the rows that pass `filters`."""
    import pyarrow.dataset as ds
    from pyarrow import fs

    shards, kind = [], Parquet()
    for file in list_shards([path]):
        try:
            shards.append(Indexed(file, kind.scan(file)))
        except Damaged as damage:
            raise DataError(f"{file.shown}{damage}.") from damage
    if not shards:
        raise DataError(f"{as_path(path)} is empty: it has no Parquet file, and so no row.")
    found: dict[str, list[tuple[pa.DataType, Indexed]]] = {}
    for shard in shards:
        for field in kind.schema(shard):
            found.setdefault(field.name, []).append((field.type, shard))
    schema = pa.schema({name: kind.common(name, kinds) for name, kinds in found.items()})
    partitions = [pc.scalar(True)] * len(shards)
    for number, (file, facts) in enumerate(shards):
        for name in file.partitions.keys() - set(facts.schema.names):
            value = partition_value(file.partitions[name], schema.field(name).type)
            partitions[number] &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
    first, options = shards[0].file, ds.ParquetFragmentScanOptions(page_checksum_verification=True)
    system = fs.PyFileSystem(fs.FSSpecHandler(first.system)) if first.is_remote else fs.LocalFileSystem()
    reader = ds.ParquetFileFormat(default_fragment_scan_options=options)
    table = ds.FileSystemDataset.from_paths([file.path for file, _ in shards], schema, reader, system, partitions)
    try:
        return table.to_table(choose(schema.names), None if filters is None else pq.filters_to_expression(filters))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{as_path(path)} cannot be read as a Parquet table: {error}") from error


def partition_value(text: str, kind: pa.DataType | None = None) -> pa.Scalar:
    """What a folder named `key=text` stands for: a whole number if it reads as one, unless `kind` is text."""
    if text == _NO_PARTITION:
        return pa.scalar(None)
    if kind != pa.string() and re.fullmatch(r"-?\d{1,9}", text):
        return pa.scalar(int(text), pa.int32())
    return pa.scalar(text)


def _footer(file: ShardFile) -> tuple[pq.FileMetaData, str]:
    """A file's footer, and the digest of its end."""
    tail = file.read(max(0, file.size - _TAIL_BYTES), file.size)
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.shown} is an encrypted Parquet file. Write it again without encryption.")
    if not tail.endswith(b"PAR1") or (length := int.from_bytes(tail[-8:-4], "little") + 8) > file.size:
        raise Damaged(" cannot be read as a Parquet table: it is cut short, or of another format")
    if length > len(tail):
        tail = file.read(file.size - length, file.size)
    return pq.read_metadata(pa.BufferReader(b"PAR1" + tail[-length:])), hashlib.sha256(tail).hexdigest()[:32]


def _whole_bounds(stats: pq.Statistics) -> tuple[int, int]:
    """The least and the greatest of a 64-bit column. The raw ones of an unsigned type wrap round."""
    return (stats.min, stats.max) if stats.logical_type.type == "INT" else (stats.min_raw, stats.max_raw)


def _leaves(footer: pq.FileMetaData, schema: pa.Schema, names: Sequence[str]) -> dict[int, str]:
    """By number, the stored columns that make up the columns `names`."""

    def count(kind: pa.DataType) -> int:
        kind = getattr(kind, "storage_type", kind)
        return sum(count(kind.field(at).type) for at in range(kind.num_fields)) or 1

    owners, wanted = [field.name for field in schema for _ in range(count(field.type))], set(names)
    return {leaf: name for leaf, name in enumerate(owners[: footer.num_columns]) if name in wanted}


@contextmanager
def _opened(file: ShardFile, footer: pq.FileMetaData, block: int, names: Sequence[str]) -> Iterator[pq.ParquetFile]:
    """The file, ready to read some columns of a row group."""
    source: Any = file.path
    buffer = 1 << 16  # With a buffer, a column is read page by page. Without, all of it in the row group at once.
    if file.is_remote:
        source, group = Ranges(file), footer.row_group(block)
        columns = [group.column(leaf) for leaf in _leaves(footer, footer.schema.to_arrow_schema(), names)]
        starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
        stops = [start + column.total_compressed_size for start, column in zip(starts, columns, strict=True)]
        if columns and max(stops) - min(starts) <= _REQUEST_BYTES:
            source.hold(min(starts), max(stops))
        else:
            buffer = max(buffer, _REQUEST_BYTES // max(len(columns), 4))
    options = {"buffer_size": buffer, "pre_buffer": False, "page_checksum_verification": True}
    with pq.ParquetFile(source, metadata=footer, **options) as reader:
        yield reader


def _first_row_bytes(file: ShardFile, footer: pq.FileMetaData, names: set[str]) -> int:
    """The size of long values that are stored once and referred to, of which a footer tells nothing."""
    block = next(number for number in range(footer.num_row_groups) if footer.row_group(number).num_rows)
    with finding_damage(), _opened(file, footer, block, sorted(names)) as reader:
        size = next(reader.iter_batches(1, [block], sorted(names), use_threads=False)).nbytes
    if size > MAX_ROW_BYTES:
        raise too_large(file.shown)
    return size
