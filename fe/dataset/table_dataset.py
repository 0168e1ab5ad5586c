"""Data sets from tables saved as Parquet or as a pickle."""

import os
import pickle
from collections.abc import Iterable
from typing import Any

from fe._core.errors import DataError, did_you_mean
from fe._core.files import PathLike
from fe._core.keys import Keys, parse_keys, to_list
from fe.dataset._files import existing_file, existing_path
from fe.dataset.dataset import InMemoryDataset
from fe.dataset.numpy_dataset import columns_of


class ParquetDataset(InMemoryDataset):
    """A sample for each row of a Parquet table, which is read into memory. Lists of numbers become arrays.

    Args:
        file_path: A file, a list of files, or a folder of them, which may be partitioned as `key=value`.
        columns: The columns to read. By default, all of them.
        filters: Which rows to read, as for `pyarrow.parquet.read_table`: `[("split", "=", "train")]`.

    Attributes:
        parent_path: The folder of the file, to which paths in the table are usually relative.
    """

    def __init__(self, file_path: PathLike | Iterable[PathLike], columns: Keys = None, filters: Any = None) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._path = paths = [existing_path(path) for path in to_list(file_path)]
        if not paths:
            raise DataError("file_path lists no files, so the data set would be empty.")
        source = ", ".join(paths)
        self.parent_path = paths[0] if os.path.isdir(paths[0]) else os.path.dirname(paths[0])
        try:
            tables = []
            for path in paths:
                source = path
                files = pq.ParquetDataset(path, filters=filters, partitioning="hive" if os.path.isdir(path) else None)
                tables.append(files.read(_chosen(files.schema.names, columns, path)))
                if tables[-1].column_names != tables[0].column_names:
                    tables[-1] = tables[-1].select(_same_columns(tables[0].column_names, tables[-1].column_names, path))
            table = pa.concat_tables(tables, promote_options="permissive")
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{source} cannot be read as a Parquet table: {error}") from error
        self._set_columns(columns_of(table, source), source)


def _chosen(names: list[str], columns: Keys, path: str) -> list[str]:
    wanted = parse_keys(columns, "columns")
    for name in wanted:
        if name not in names:
            raise DataError(f"{path} has no column {name!r}, only {names}.{did_you_mean(name, names)}")
    return wanted or [name for name in names if not name.startswith("__index_level_")]  # pandas' unnamed index.


def _same_columns(first: list[str], names: list[str], path: str) -> list[str]:
    if set(first) != set(names):
        raise DataError(f"{path} has the columns {names}, but the first file has {first}. Choose some with `columns`.")
    return first


class PickleDataset(InMemoryDataset):
    """A sample for each row of a pickled pandas DataFrame, or of a pickled dict of columns.

    Loading a pickle runs whatever code its author put in it. Use this only on files that you trust.

    Args:
        file_path: The file, as `DataFrame.to_pickle` or `pickle.dump` wrote it.

    Attributes:
        parent_path: The file's folder, to which paths in the table are usually relative.
    """

    def __init__(self, file_path: PathLike) -> None:
        import pandas as pd

        self._path = path = existing_file(file_path)
        self.parent_path = os.path.dirname(path)
        try:
            data = pd.read_pickle(path)
        except (pickle.UnpicklingError, EOFError) as error:
            raise DataError(f"{path} is not a pickle, or is cut short ({error}). Save it again.") from error
        try:
            self._set_columns(columns_of(data, path), path)
        except TypeError as error:
            raise DataError(f"{path} does not hold a table. {error}") from None
