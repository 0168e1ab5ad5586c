"""Parquet files as a data set that is streamed, and never held whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet as pq

from fe._core.errors import DataError
from fe._core.files import PathLike
from fe._core.modes import Phase
from fe._core.seeds import derive
from fe._data.job import Piece, Task
from fe._data.loader import Loader
from fe._data.readers import Feed, IndexFeed
from fe._data.runtime import PipelineRuntime
from fe.dataset._files import existing_path
from fe.dataset.dataset import FEDataset
from fe.distribute._tables.columns import Column, Layout
from fe.distribute._tables.lanes import Lanes, Stretch
from fe.distribute._tables.values import to_array
from fe.pipeline import Pipeline

Arrays = dict[str, np.ndarray]

LANES = 8
HELD_BYTES = 32 << 20
"""What the windows of all lanes hold together."""

_CHUNK_BYTES = 512 << 10
"""How much is decoded at a time."""


class ParquetFiles:
    """The files at some paths or URIs, each a file or a folder, which may be partitioned as `key=value`.

    Attributes:
        names: The columns.
        files: The file system, the path and the partition's values of each file.
    """

    def __init__(self, paths: Iterable[PathLike], source: str) -> None:
        self.names: list[str] = []
        self.files: list[tuple[Any, str, dict[str, Any]]] = []
        for given in paths:
            path = given if isinstance(given, str) and "://" in given else existing_path(given)
            with _reading(path):
                filesystem, inner = (
                    pa.fs.FileSystem.from_uri(path) if "://" in path else (pa.fs.LocalFileSystem(), path)
                )
                # The folders above a file that was named are not its partitions.
                partitioning = None if filesystem.get_file_info(inner).is_file else "hive"
                found = pa.dataset.dataset(inner, format="parquet", filesystem=filesystem, partitioning=partitioning)
                for fragment in sorted(found.get_fragments(), key=lambda fragment: fragment.path):
                    values = pa.dataset.get_partition_keys(fragment.partition_expression)
                    self.files.append((filesystem, fragment.path, values))
            self.names = self.names or found.schema.names
        if not self.files:
            raise DataError(f"{source} is empty: it has no Parquet file, and so no row.")


class ParquetRows(FEDataset):
    """The rows of Parquet files. Making it reads each file's footer and the first row. Only a TablePipeline loads it.

    Args:
        files: The files.
        layout: The columns to read.
        source: What an error calls the table.
        in_order: Whether batches that are not shuffled must be runs of rows, for which each worker reads all.

    Attributes:
        layout: The columns, with the shapes that the first row has.
    """

    def __init__(self, files: ParquetFiles, layout: Layout, source: str, in_order: bool) -> None:
        self.layout, self.source, self.in_order = layout, source, in_order
        self._files, self._groups, self.sizes = files.files, list[tuple[int, int]](), list[int]()
        for number, (_, path, values) in enumerate(self._files):
            with _reading(path), self._open(number) as file:
                if missing := [name for name in layout.names if name not in {*file.schema_arrow.names, *values}]:
                    raise DataError(f"{source} has no column {missing[0]!r} in its file {path}.")
                for group in range(file.num_row_groups):
                    if (facts := file.metadata.row_group(group)).num_rows:
                        self._refuse_nulls(facts)
                        self._groups.append((number, group))
                        self.sizes.append(facts.num_rows)
        self._length = sum(self.sizes)
        if not self._length:
            raise DataError(f"{source} is empty: a data set needs at least one sample.")
        self._first = self.convert(next(self.chunks(0, 1)))
        self.layout = layout.with_shapes({key: values.shape[1:] for key, values in self._first.items()})
        self.row_bytes = sum(values.nbytes for values in self._first.values())

    def __len__(self) -> int:
        return self._length

    def _keys(self) -> list[str]:
        return list(self._first)

    def chunks(self, group: int, rows: int) -> Iterator[Any]:
        """A row group as Arrow batches of up to `rows` rows."""
        number, index = self._groups[group]
        _, path, values = self._files[number]
        with _reading(path), self._open(number) as file:
            stored = [name for name in self.layout.names if name in file.schema_arrow.names]
            for chunk in file.iter_batches(rows, [index], stored, use_threads=False):
                for name in set(self.layout.names).difference(stored):
                    chunk = chunk.append_column(name, pa.repeat(values[name], len(chunk)))
                yield chunk

    def convert(self, chunk: Any) -> Arrays:
        """The arrays of an Arrow batch, by key."""
        return {column.key: to_array(chunk.column(column.name), column, self.source) for column in self.layout.columns}

    def _open(self, number: int) -> Any:
        filesystem, path, _ = self._files[number]
        # With a buffer, a column is read page by page. Without, all of it in the row group is read at once.
        return pq.ParquetFile(path, filesystem=filesystem, buffer_size=1 << 16, pre_buffer=False)

    def _refuse_nulls(self, group: Any) -> None:
        """Raise now for the nulls that a footer tells of, rather than hours into an epoch."""
        checked: dict[str, Column] = {column.name: column for column in self.layout.columns if column.dtype}
        for facts in map(group.column, range(group.num_columns)):
            if facts.path_in_schema in checked and facts.is_stats_set and facts.statistics.null_count:
                to_array(pa.nulls(1), checked[facts.path_in_schema], self.source)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{path} does not exist here. On a cluster, the data must be where every machine can read it."
        ) from error
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as a Parquet table: {error}") from error


class _Reader:
    """Reads the windows of one lane. It goes on inside a row group from where the last window ended."""

    def __init__(self, rows: ParquetRows, lanes: Lanes, lane: int) -> None:
        self._rows, self._lanes, self._lane = rows, lanes, lane
        self._window, self._arrays = -1, Arrays()
        self._group, self._place = -1, 0
        self._chunks: Iterator[Any] = iter(())
        self._chunk: Any = ()

    def window(self, number: int) -> Arrays:
        if number != self._window:
            self._window, self._arrays = -1, {}
            places, done = np.argsort(self._lanes.order(self._lane, number)), 0
            for stretch in self._lanes.stretches(self._lane, number):
                for chunk in self._read(stretch):
                    for key, values in self._rows.convert(chunk).items():
                        self._put(key, values, places[done : done + len(chunk)], len(places))
                    done += len(chunk)
            self._window = number
        return self._arrays

    def _put(self, key: str, values: np.ndarray, places: np.ndarray, size: int) -> None:
        held = self._arrays.get(key)
        held = np.empty((size, *values.shape[1:]), values.dtype) if held is None else held
        if held.shape[1:] != values.shape[1:]:
            raise DataError(
                f"The column {key!r} of {self._rows.source} holds arrays of different shapes, such as "
                f"{held.shape[1:]} and {values.shape[1:]}. Pad or cut them to one shape."
            )
        if held.dtype != values.dtype:  # A column for traces, whose whole numbers have a null among them.
            held = held.astype(np.result_type(held, values))
        held[places] = values
        self._arrays[key] = held

    def _read(self, stretch: Stretch) -> Iterator[Any]:
        group, start, stop = stretch
        if group != self._group or start < self._place:
            self._chunks = self._rows.chunks(group, max(1, _CHUNK_BYTES // self._rows.row_bytes))
            self._group, self._place, self._chunk = group, 0, ()
        while start < stop:
            while self._place + len(self._chunk) <= start:
                self._place += len(self._chunk)
                self._chunk = next(self._chunks, None)
                if self._chunk is None:
                    raise DataError(f"The files of {self._rows.source} changed while they were being read.")
            part = self._chunk.slice(start - self._place, stop - start)
            yield part
            start += len(part)


class ParquetFeed(Feed):
    """One epoch of ParquetRows. A row depends only on the key and its position, so a cursor is all a resume needs."""

    by_sample = True

    def __init__(self, rows: ParquetRows, like: IndexFeed, key: int | None) -> None:
        super().__init__(like._stages)
        self.size, self.stride, self.datasets = len(rows), like.stride, [None]
        count = 1 if key is None and rows.in_order else min(LANES, self.stride)
        held = HELD_BYTES // (LANES if key is None else count)
        self._lanes = Lanes(rows.sizes, self.stride, count, max(1, held // rows.row_bytes), key)
        self._readers = [_Reader(rows, self._lanes, lane) for lane in range(count)]

    def task(self, start: int, stop: int) -> Task:
        parts: dict[str, list[np.ndarray]] = {}
        for lane, window, rows in self._lanes.pieces(start, stop):
            for key, values in self._readers[lane].window(window).items():
                parts.setdefault(key, []).append(values[rows].copy())  # A view would keep a spent window alive.
        columns: dict[str, Any] = {key: np.concatenate(arrays) for key, arrays in parts.items()}
        return Task(start, stop, start, (Piece(0, np.arange(start, stop), columns),))

    def locate(self, position: int) -> tuple[int, str]:
        return position, "counted in this epoch's order"

    def sent_datasets(self) -> list[Any]:
        return list(self.datasets)


class TablePipeline(Pipeline):
    """A Pipeline that streams its ParquetRows."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.runtime.__class__ = _TableRuntime


class _TableRuntime(PipelineRuntime):
    def loader(self, phase: Phase, *args: Any, **kwargs: Any) -> Loader:
        loader = super().loader(phase, *args, **kwargs)
        feed, request = loader._feed, loader.request
        datasets: Sequence[Any] = feed.datasets
        if isinstance(feed, IndexFeed) and isinstance(datasets[0], ParquetRows):
            if request.steps is not None and request.steps * feed.stride > len(datasets[0]):
                raise ValueError(f"{datasets[0].source} is streamed, so an epoch cannot be longer than its rows.")
            key = derive(request.seed, phase.mode, phase.epoch) if request.shuffle else None
            loader._feed = ParquetFeed(datasets[0], feed, key)
        return loader
