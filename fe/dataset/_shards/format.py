"""What every format of shards offers."""

import lzma
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from fe._core.errors import DataError, did_you_mean
from fe.dataset._shards.columns import Arrays, ColumnType, common_type, leaf_of, mixed_types, settle
from fe.dataset._shards.files import ShardFile
from fe.dataset._shards.index import ShardIndex
from fe.dataset._text_file import unpack_limit

MAX_ROW_BYTES = 64 << 20

Types = Mapping[str, ColumnType]


class Damaged(Exception):
    """What is wrong with a shard's content, as the rest of a sentence that begins with its name."""


class Indexed(NamedTuple):
    """A shard's file with its index."""

    file: ShardFile
    facts: ShardIndex


class Chunk(NamedTuple):
    """Consecutive rows of a shard.

    Attributes:
        size: How many, with the damaged ones.
        arrays: The columns of the others.
        faults: By its place in the chunk, what is wrong with each damaged row, worded as for `Damaged`.
    """

    size: int
    arrays: Arrays
    faults: Mapping[int, str] = {}


@dataclass
class Format:
    """Reads shards of one kind. Its fields are all that an index depends on, besides the file.

    Attributes:
        columns: The columns to read. Empty for all.
        dtypes: The types that the user named.
        options: Further arguments of the format.
    """

    columns: Sequence[str] = ()
    dtypes: Mapping[str, pa.DataType] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    same_columns: ClassVar[bool] = True
    """Every shard must have every column."""

    def scan(self, file: ShardFile) -> ShardIndex:
        """Learn a shard's index. Raises `Damaged`."""
        raise NotImplementedError

    def read(self, shard: Indexed, blocks: range, types: Types) -> Generator[Chunk, None, None]:
        """All the rows of some blocks, in the columns `types`."""
        raise NotImplementedError

    def wanted(self, types: Types, keys: Set[str] | None) -> Types:
        """The columns to read for `keys`."""
        return {name: kind for name, kind in types.items() if keys is None or name in keys}

    def seeks(self, file: ShardFile) -> bool:
        """Whether a block of `file` can be read without those before it."""
        return True

    def names(self, shards: Sequence[Indexed]) -> list[str]:
        """The columns to read from `shards`, which have rows."""
        found = dict.fromkeys(name for shard in shards for name in self.schema(shard).names)
        names = list(self.columns or found)
        for argument, named, known in (("columns", self.columns, found), ("dtypes", self.dtypes, names)):
            for name in (name for name in named if name not in known):
                raise DataError(f"{argument} names {name!r}, but there are only {[*known]}.{did_you_mean(name, known)}")
        if self.same_columns:
            for shard in shards:
                for name in sorted(set(names).difference(self.schema(shard).names)):
                    raise DataError(
                        f"{shard.file.shown} has no column {name!r}, which others have. Mend it, or choose "
                        "the columns that all of them have with `columns`."
                    )
        return names

    def schema(self, shard: Indexed) -> pa.Schema:
        return shard.facts.schema

    def types(self, shards: Sequence[Indexed]) -> dict[str, ColumnType]:
        """The type of each column, from all of `shards`, whatever their order."""
        distinct: dict[Any, Indexed] = {}
        for shard in shards:
            distinct.setdefault(self.schema(shard).serialize().to_pybytes(), shard)
        schemas = [(self.schema(shard), shard) for shard in distinct.values()]
        nullable = {name for shard in shards for name in shard.facts.nullable}
        huge = {name for shard in shards for name in shard.facts.huge}
        types = {}
        for name in self.names(list(distinct.values())):
            found = [(schema.field(name).type, shard) for schema, shard in schemas if name in schema.names]
            kind = self.common(name, found)
            if name in huge and name not in self.dtypes and pa.types.is_floating(leaf_of(kind)):
                where = next(file.shown for file, facts in shards if name in facts.huge)
                raise mixed_types(name, f"whole numbers that a float would round in {where}", "floats elsewhere")
            gaps = name in nullable or len(found) < len(schemas) or any(pa.types.is_null(one) for one, _ in found)
            types[name] = settle(kind, gaps, name in huge, self.dtypes.get(name))
        return types

    def common(self, name: str, found: Sequence[tuple[pa.DataType, Indexed]]) -> pa.DataType:
        """The type that holds the column's values in all of the shards `found`."""
        kind, first = pa.null(), found[0][1]
        for other, shard in found:
            first = shard if pa.types.is_null(kind) else first
            if (both := common_type(kind, other)) is None and name not in self.dtypes:
                raise mixed_types(name, f"{kind} in {first.file.shown}", f"{other} in {shard.file.shown}")
            kind = kind if both is None else both
        return kind


def check_unpacked(file: ShardFile, unpacked: int, packed: int) -> None:
    """Refuse a file whose first `packed` bytes have unpacked to too many."""
    if unpacked > (limit := unpack_limit(packed)):
        raise DataError(
            f"{file.shown} unpacks past its limit of {limit:,} bytes. If you trust it, store it without compression."
        )


def too_large(where: str) -> DataError:
    """The error for a row over the limit."""
    return DataError(
        f"{where} has a row of more than the limit of {MAX_ROW_BYTES:,} bytes. Keep values this large in files of "
        "their own, and their paths in the shards."
    )


@contextmanager
def finding_damage(words: str = " is damaged or cut short") -> Iterator[None]:
    """Raise `Damaged` for what a decoder finds. A failure of the disk or the network stays what it is."""
    try:
        yield
    except (ConnectionError, FileNotFoundError, MemoryError):
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if getattr(error, "errno", None) is not None:
            raise
        raise Damaged(f"{words} ({str(error).strip()})") from error
