"""A data set of files that are streamed, and never held whole."""

import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_choice, check_count
from fe._core.files import PathLike, as_path
from fe._core.keys import Keys, parse_keys, to_list
from fe.dataset._lineage import SHARD_INDEXES
from fe.dataset._shards.cache import DiskCache
from fe.dataset._shards.catalog import FORMATS, Catalog, format_of
from fe.dataset._shards.columns import parse_dtype
from fe.dataset._shards.files import list_shards
from fe.dataset._shards.lookup import Lookup
from fe.dataset._shards.order import ShardOrder
from fe.dataset._shards.reader import ShardReader
from fe.dataset.dataset import FEDataset
from fe.dataset.source import Order, Shard

LANES = 8
_UNSHUFFLED_BYTES = 1 << 20
"""What a window holds where its size has no bearing on the order."""


class Streamed(FEDataset):
    """The rows of a catalog of shards: pass by pass as a `Source`, and slowly by index. See `ShardedDataset`."""

    def __init__(self, catalog: Catalog, buffer_bytes: int, in_order: bool) -> None:
        self._catalog, self._buffer_bytes, self._in_order = catalog, buffer_bytes, in_order
        self._lookups: dict[tuple[str, ...], Lookup] = {}

    def __init_subclass__(cls) -> None:
        if cls.__getitem__ is not Streamed.__getitem__:
            raise TypeError(f"A pass over shards would not call {cls.__name__}.__getitem__. Put its work in an op.")

    @property
    def files(self) -> list[str]:
        return [file.shown for file in self._catalog.files]

    @property
    def __fe_path__(self) -> list[str]:
        return self.files

    def __len__(self) -> int:
        """The rows of a pass, damaged ones included."""
        return self._catalog.contents.rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One row, counted as they are stored. Its neighbours are read with it, so in any other order this is slow."""
        found = self._looked_up(np.array([self._position(index)]), self.__fe_keys__())
        if isinstance(found, DataError):
            raise found
        return {key: values[0] for key, values in found.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lookups": {}}

    def __repr__(self) -> str:
        files = self._catalog.files
        return f"{type(self).__name__}({files[0].shown!r}{f' and {len(files) - 1} more' * (len(files) > 1)})"

    def open(self, order: Order, shard: Shard) -> ShardReader:
        """A reader at the start of a pass. See `Source`."""
        contents = self._catalog.contents
        lanes = 1 if self._in_order and not order.shuffle else min(LANES, shard.batch_size)
        key, window = self._shuffle(order, lanes) if order.shuffle else (None, 0)
        window = window or max(1, min(_UNSHUFFLED_BYTES, self._buffer_bytes // lanes) // contents.row_bytes)
        laid_out = ShardOrder(contents.sizes, shard.batch_size, lanes, window, key)
        return ShardReader(self._catalog.format, contents, laid_out, shard)

    def _shuffle(self, order: Order, lanes: int) -> tuple[int, int]:
        """The key of a shuffled pass, and the rows of a window. Of small shards, a lane has few open at a time."""
        contents = self._catalog.contents
        largest = max(facts.rows for _, facts in contents.shards)
        return order.seed, max(1, min(self._buffer_bytes // lanes // contents.row_bytes, 2 * largest))

    def fingerprint(self) -> dict[str, str]:
        """Short facts that change when the rows or their order do, but not when the files move."""
        order = {"shuffled rows": str(self._shuffle(Order(), 1)[1]), "buffer_bytes": str(self._buffer_bytes)}
        return {**self._catalog.fingerprint(), **order, "in_order": str(self._in_order)}

    def state_dict(self) -> dict[str, Any]:
        """The shards' indexes, so that a resume on another machine need not read them all again."""
        return {SHARD_INDEXES: self._catalog.saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved indexes of those shards that are as they were. Any state will do."""
        if SHARD_INDEXES in state:
            self._recall_indexes(state[SHARD_INDEXES])

    def _recall_indexes(self, saved: np.ndarray) -> None:
        self._catalog.recall(saved)

    def __fe_keys__(self) -> list[str]:
        return self._catalog.names()

    def __fe_take__(self, indices: np.ndarray, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
        names = self.__fe_keys__() if keys is None else [name for name in self.__fe_keys__() if name in keys]
        found = self._looked_up(indices, names) if len(indices) else {name: [] for name in names}
        return None if isinstance(found, DataError) else found

    def _looked_up(self, indices: np.ndarray, keys: list[str]) -> dict[str, Any] | DataError:
        contents, size = self._catalog.contents, min(_UNSHUFFLED_BYTES, self._buffer_bytes)
        lookup = self._lookups.pop(tuple(keys), None) or Lookup(
            self._catalog.format, contents, keys, max(1, size // contents.row_bytes), self._buffer_bytes // size
        )
        self._lookups = dict([*self._lookups.items(), (tuple(keys), lookup)][-2:])
        return lookup.take(indices)

    def __fe_describe__(self, index: int) -> str:
        contents = self._catalog.contents
        group = int(np.searchsorted(contents.firsts, index, side="right")) - 1
        return contents.locate(group, index - int(contents.firsts[group]))[1]

    def _narrow(self, positions: np.ndarray) -> None:
        raise TypeError(
            "A ShardedDataset is read shard by shard, so it cannot be split by rows. Split its files, as in "
            "ShardedDataset(ds.files[:-2]) and ShardedDataset(ds.files[-2:])."
        )


class ShardedDataset(Streamed):
    """The rows of Parquet, JSON Lines, CSV or WebDataset tar files of any size, here or in a bucket.

    A pass gives each row once, in an order that the seed and the pass decide, on any number of workers. A resume goes
    on from the very row. A damaged shard or line is named, and follows the Pipeline's `on_error`.

    Args:
        paths: A file, a folder, a pattern such as "s3://bucket/train-*.parquet" or "train-{000..127}.tar", or a list
            of those. Files whose names end in .gz, .bz2, .xz, .zst or .lz4 are unpacked.
        columns: The columns to read, or of a tar file the extensions. By default, all of them.
        format: "parquet", "jsonl", "csv" or "tar", if the files' names do not tell it.
        dtypes: By column, `str` or a type of number such as "float32". By default, a type that holds the column's
            values in all the shards.
        csv_options: Arguments of `CSVDataset`: delimiter, encoding, header, names, skiprows, quotechar, quoting,
            escapechar, decimal, thousands, na_values, keep_default_na and na_filter.
        buffer_bytes: About how much memory the rows take that are shuffled together.
        in_order: Whether a pass that is not shuffled gives the rows as they are stored, for which every rank reads
            them all. With False, it interleaves 8 parts of the data, and a rank reads only its own.
        cache_dir: A local folder in which to keep what is downloaded. By default, no row is written to this machine.
        cache_bytes: The most that `cache_dir` holds. By default, 10 GiB.

    Attributes:
        files: The path or URI of each shard.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        columns: Keys = None,
        *,
        format: str | None = None,
        dtypes: Mapping[str, Any] | None = None,
        csv_options: Mapping[str, Any] | None = None,
        buffer_bytes: int = 32 << 20,
        in_order: bool = True,
        cache_dir: PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        check_count("buffer_bytes", buffer_bytes)
        check_choice("in_order", in_order, (True, False))
        for name, value in (("dtypes", dtypes), ("csv_options", csv_options)):
            if not isinstance(value, Mapping | None):
                raise TypeError(f"{name} must be a dict, but got {value!r}.")
        declared = {name: parse_dtype(name, dtype) for name, dtype in (dtypes or {}).items()}
        cache = _cache(cache_dir, cache_bytes)
        files = list_shards(sorted(paths, key=str) if isinstance(paths, Set) else to_list(paths))
        if not files:
            raise DataError("paths names no shard, so the data set would be empty.")
        name = format_of(files) if format is None else check_choice("format", format, FORMATS)
        if csv_options and name != "csv":
            raise ValueError(f"csv_options has no bearing on shards of the format {name!r}. Leave it out.")
        for file in files:
            file.cache = cache if file.is_remote else None
        kind = FORMATS[name](parse_keys(columns, "columns"), declared, dict(csv_options or {}))
        super().__init__(Catalog(files, kind, cache), buffer_bytes, in_order)


def _cache(folder: PathLike | None, limit: int | None) -> DiskCache | None:
    if folder is None:
        if limit is not None:
            raise ValueError("cache_bytes is the size of cache_dir. Pass that too.")
        return None
    if not isinstance(path := as_path(folder, "cache_dir"), Path):
        raise ValueError(f"cache_dir is a folder on this machine, but got {path}.")
    path.mkdir(0o700, parents=True, exist_ok=True)
    return DiskCache(Path(os.path.abspath(path)), check_count("cache_bytes", 10 << 30 if limit is None else limit))
