"""Turn whatever a TorchEstimator is given as data into a data set for a Pipeline."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from fe._core.errors import DataError
from fe._core.files import PathLike
from fe.dataset._adapt import as_dataset
from fe.dataset._samples import is_indexed, keys_of
from fe.dataset.numpy_dataset import NumpyDataset, is_table
from fe.distribute._tables import handover
from fe.distribute._tables.columns import Layout
from fe.distribute._tables.shards import TableShards
from fe.distribute._tables.values import Convert, to_array


class Table(NamedTuple):
    """A data set, its columns, and the ops that convert them if that is still to be done."""

    dataset: Any
    layout: Layout
    ops: Sequence[Convert] = ()


@dataclass
class Opener:
    """Opens the data of one call.

    Attributes:
        stack: Removes the temporary files when the call ends.
        start_ray: Makes sure that a Ray is running.
        directory: Where those files go. None for this machine's temporary folder.
        compression: The codec of the files that Spark writes.
        readers_are_local: Tells whether all who will read the files are on this machine.
    """

    stack: ExitStack
    start_ray: Callable[[], None]
    directory: PathLike | None
    compression: str
    readers_are_local: Callable[[], bool]

    def open(self, data: Any, source: str, mode: str, choose: Callable[[list[str]], Layout], in_order: bool) -> Table:
        """`data` as a Table. `choose` picks from its column names, and `ShardedDataset` explains `in_order`."""
        if is_table(data):
            return _in_memory(data, source, choose)
        if (frame := handover.spark_frame(data)) is not None:
            layout = choose(list(frame.columns))
            folder = self._folder(handover.spark_is_local(frame), "fs_directory or storage_path")
            handover.write_spark(frame, layout, source, folder, self.compression)
            rows = TableShards([folder], lambda names: layout, source, in_order)
        elif handover.is_from(data, "ray.data", "Dataset"):
            self.start_ray()
            if not (names := data.columns()):
                raise DataError(f"{source} is empty: a data set needs at least one sample.")
            layout, folder = choose(list(names)), self._folder(handover.ray_is_local(), "storage_path")
            handover.write_ray(data, layout, folder)
            rows = TableShards([folder], lambda names: layout, source, in_order)
        elif paths := _paths(data):
            rows = TableShards(paths, choose, source, in_order)
        else:
            return _by_sample(data, source, mode, choose)
        return Table(rows, rows.layout)

    def _folder(self, writers_are_local: bool, argument: str) -> str:
        if self.directory is None and not (writers_are_local and self.readers_are_local()):
            raise ValueError(
                "Other machines take part, so the rows cannot be handed over in this one's temporary folder. "
                f"Pass {argument}: a place that all of them can reach."
            )
        return self.stack.enter_context(handover.scratch_folder(self.directory))


def _paths(data: Any) -> list[PathLike]:
    paths = list(data) if isinstance(data, list | tuple) else [data]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def _in_memory(table: Any, source: str, choose: Callable[[list[str]], Layout]) -> Table:
    is_arrow = hasattr(type(table), "column_names")
    names = list(map(str, table.column_names if is_arrow else table.columns))
    layout = choose(names)
    if not len(table):
        raise DataError(f"{source} is empty: a data set needs at least one sample.")
    arrays = {}
    for column in layout.columns:
        at = names.index(column.name)
        arrays[column.key] = to_array(table.column(at) if is_arrow else _of_series(table.iloc[:, at]), column, source)
    return Table(NumpyDataset(arrays), layout.with_shapes({key: array.shape[1:] for key, array in arrays.items()}))


def _of_series(series: Any) -> Any:
    """A pandas column as an Arrow array if that is what it is stored in, and else as a NumPy array."""
    return series.array.__arrow_array__() if hasattr(series.dtype, "pyarrow_dtype") else series.to_numpy()


def _by_sample(data: Any, source: str, mode: str, choose: Callable[[list[str]], Layout]) -> Table:
    dataset = as_dataset(data)
    if not is_indexed(dataset) or isinstance(dataset, Mapping) or hasattr(dataset, "shape"):
        raise TypeError(
            f"{source} takes a Ray Dataset, a Spark or pandas DataFrame, an Arrow table, paths of Parquet files, a "
            f"dict of columns or an fe data set, but got a {type(data).__name__}."
        )
    if not len(dataset):
        raise DataError(f"{source} is empty: a data set needs at least one sample.")
    layout = choose(keys_of(dataset))
    return Table(dataset, layout, [Convert([column for column in layout.columns if column.dtype], source, mode)])
