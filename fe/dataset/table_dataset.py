"""Data sets from tables saved as Parquet or as a pickle."""

import pickle
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fe._core.errors import DataError, did_you_mean
from fe._core.files import PathLike, as_path, local_copy
from fe._core.keys import Keys, parse_keys, to_list
from fe.dataset._files import existing_file, existing_path, folder_of
from fe.dataset.dataset import InMemoryDataset
from fe.dataset.numpy_dataset import columns_of

if TYPE_CHECKING:
    import pyarrow as pa


class ParquetDataset(InMemoryDataset):
    """A sample for each row of a Parquet table, which is read into memory. Lists of numbers become arrays.

    Args:
        file_path: A file, a list of files, or a folder of them, which may be partitioned as `key=value`. Each may be
            a URI.
        columns: The columns to read. By default, all of them.
        filters: Which rows to read, as for `pyarrow.parquet.read_table`: `[("split", "=", "train")]`.

    Attributes:
        parent_path: The folder of the file, to which paths in the table are usually relative.
    """

    def __init__(self, file_path: PathLike | Iterable[PathLike], columns: Keys = None, filters: Any = None) -> None:
        import pyarrow as pa

        self.__fe_path__ = paths = [existing_path(path) for path in to_list(file_path)]
        if not paths:
            raise DataError("file_path lists no files, so the data set would be empty.")
        self.parent_path = paths[0] if as_path(paths[0]).is_dir() else folder_of(paths[0])
        tables = [read_parquet(path, columns, filters) for path in paths]
        shown = [str(as_path(path)) for path in paths]
        for place, table in enumerate(tables):
            if table.column_names != tables[0].column_names:
                tables[place] = table.select(_same_columns(tables[0].column_names, table.column_names, shown[place]))
        source = ", ".join(shown)
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"{source} cannot be read as a Parquet table: {error}") from error
        self._set_columns(columns_of(table, source), source)


def read_parquet(path: PathLike, columns: Keys = None, filters: Any = None) -> "pa.Table":
    """A Parquet file or a folder of them, here or at a URI. The arguments are those of `ParquetDataset`."""
    from fe.dataset._shards.parquet import read_whole

    return read_whole(path, lambda names: _chosen(names, columns, str(as_path(path))), filters)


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
        file_path: The file or its URI, as `DataFrame.to_pickle` or `pickle.dump` wrote it.

    Attributes:
        parent_path: The file's folder, to which paths in the table are usually relative.
    """

    def __init__(self, file_path: PathLike) -> None:
        import pandas as pd

        self.__fe_path__ = existing_file(file_path)
        self.parent_path, path = folder_of(self.__fe_path__), str(as_path(self.__fe_path__))
        try:
            with local_copy(self.__fe_path__) as file:
                data = pd.read_pickle(file)
        except (pickle.UnpicklingError, EOFError) as error:
            raise DataError(f"{path} is not a pickle, or is cut short ({error}). Save it again.") from error
        try:
            self._set_columns(columns_of(data, path), path)
        except TypeError as error:
            raise DataError(f"{path} does not hold a table. {error}") from None
