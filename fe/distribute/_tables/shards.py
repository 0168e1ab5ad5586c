"""Parquet shards whose columns come out as a TorchEstimator's model takes them."""

from collections.abc import Callable, Sequence, Set
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from fe._core.errors import DataError
from fe._core.files import PathLike
from fe._core.seeds import derive
from fe._data.runtime import PipelineRuntime
from fe.dataset._shards.catalog import Catalog
from fe.dataset._shards.columns import Arrays, to_arrays
from fe.dataset._shards.files import list_shards
from fe.dataset._shards.format import Indexed, Types
from fe.dataset._shards.parquet import Parquet
from fe.dataset.sharded_dataset import Streamed
from fe.dataset.source import Order
from fe.distribute._tables.columns import Column, Layout
from fe.distribute._tables.values import to_array

HELD_BYTES = 32 << 20
"""What the windows of all lanes hold together."""


@dataclass
class _Converting(Parquet):
    chosen: Sequence[Column] = ()
    source: str = ""

    def names(self, shards: Sequence[Indexed]) -> list[str]:
        for shard in shards:
            for name in sorted(set(self.columns).difference(self.schema(shard).names)):
                raise DataError(f"{self.source} has no column {name!r} in its file {shard.file.shown}.")
        return list(self.columns)

    def wanted(self, types: Types, keys: Set[str] | None) -> Types:
        return types

    def convert(self, columns: dict[str, pa.Array], types: Types, count: int, source: str) -> Arrays:
        extras = {column.name: types[column.name] for column in self.chosen if not column.dtype}
        typed = {c.key: to_array(columns[c.name], c, self.source) for c in self.chosen if c.dtype}
        return typed | to_arrays(columns, extras, count, source)


class TableShards(Streamed):
    """The rows of Parquet files. Making it reads each file's footer and the first row.

    Args:
        paths: Files, folders or patterns.
        choose: Picks from the names of the columns.
        source: What an error calls the table.
        in_order: As for `ShardedDataset`.

    Attributes:
        layout: The columns, with the shapes that the first row has.
        runtime: That of the Pipeline which reads it, whose seed decides the order.
    """

    runtime: PipelineRuntime

    def __init__(
        self, paths: Sequence[PathLike], choose: Callable[[list[str]], Layout], source: str, in_order: bool
    ) -> None:
        if not (files := list_shards(paths)):
            raise DataError(f"{source} is empty: it has no Parquet file, and so no row.")
        layout = choose(Parquet().names([Catalog(files, Parquet()).whole(files[0])]))
        typed = {column.name: column for column in layout.columns if column.dtype}
        catalog = Catalog(
            files, _Converting(layout.names, dict.fromkeys(typed, pa.float64()), {}, layout.columns, source)
        )
        shards = catalog.all_whole()
        if not any(facts.rows for _, facts in shards):
            raise DataError(f"{source} is empty: a data set needs at least one sample.")
        for name in sorted({name for _, facts in shards for name in facts.nullable} & typed.keys()):
            to_array(pa.nulls(1), typed[name], source)  # It raises now, rather than hours into an epoch.
        super().__init__(catalog, HELD_BYTES, in_order)
        shard, block = catalog.contents.shards[0], int(catalog.contents.places[0, 1])
        with closing(catalog.format.read(shard, range(block, block + 1), catalog.contents.types)) as chunks:
            first = next(chunks)
        for fault in first.faults.values():
            raise DataError(f"{shard.file.shown}{fault}.")
        self._row_bytes = sum(values[:1].nbytes for values in first.arrays.values())
        self.layout = layout.with_shapes({key: values.shape[1:] for key, values in first.arrays.items()})

    def __fe_keys__(self) -> list[str]:
        return [column.key for column in self.layout.columns]

    def _shuffle(self, order: Order, lanes: int) -> tuple[int, int]:
        return derive(self.runtime.seed, "train", order.epoch), max(1, self._buffer_bytes // lanes // self._row_bytes)

    def fingerprint(self) -> dict[str, str]:
        """Spark and Ray write other files for the same rows each time, so the groups stand in for their bytes."""
        return {"rows": str(len(self)), "row groups": str(derive(*self._catalog.contents.sizes.tolist()))}
