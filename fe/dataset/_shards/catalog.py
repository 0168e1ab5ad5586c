"""All the shards of a data set, with their indexes, which are learnt once and kept."""

import functools
import hashlib
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

from fe._core.cores import cpu_count
from fe._core.errors import DataError, warn
from fe.dataset._shards.blocks import CODECS
from fe.dataset._shards.cache import DiskCache
from fe.dataset._shards.columns import ColumnType, overhead
from fe.dataset._shards.csv import Csv
from fe.dataset._shards.files import ShardFile
from fe.dataset._shards.format import Damaged, Format, Indexed
from fe.dataset._shards.index import ROWS, ShardIndex
from fe.dataset._shards.jsonl import JsonLines
from fe.dataset._shards.parquet import Parquet
from fe.dataset._shards.tar import Tar

FORMATS: dict[str, type[Format]] = {"parquet": Parquet, "jsonl": JsonLines, "csv": Csv, "tar": Tar}
_SUFFIXES = {
    "parquet": ("parquet", "pq", "parq"),
    "jsonl": ("jsonl", "ndjson", "json"),
    "csv": ("csv", "tsv"),
    "tar": ("tar", "tgz"),
}
_INDEX_VERSION = 1
_INDEX_CACHE_BYTES = 256 << 20
_REMOTE_THREADS = 8


def format_of(files: Sequence[ShardFile]) -> str:
    """The format that the names of `files` tell."""
    found: dict[str, str] = {}
    packed = "|".join(map(re.escape, CODECS))
    for file in files:
        for name, suffixes in _SUFFIXES.items():
            if re.search(rf"\.({'|'.join(suffixes)})({packed}|\.snappy)?(-\d+-of-\d+)?$", file.name.lower()):
                found.setdefault(name, file.shown)
                break
        else:
            raise DataError(
                f"The name of {file.shown} tells no format. Pass format as one of {', '.join(map(repr, FORMATS))}, "
                "or a pattern that matches only the shards, such as 'train-*.parquet'."
            )
    if len(found) > 1:
        shown = " and ".join(found.values())
        raise DataError(f"The shards are of several formats, such as {shown}. Pass a pattern that matches only one.")
    return next(iter(found))


class Contents(NamedTuple):
    """What the shards hold. A group is a run of rows that is read from front to back, as `ShardOrder` lays them out.

    Attributes:
        shards: Those that have rows, or are damaged. A damaged one counts as the rows that its size suggests.
        types: The columns.
        sizes: The rows of each group.
        places: For each group, the number of its shard, its first block, and the block after its last.
        firsts: For each group, how many rows are stored before it.
        row_bytes: About how much memory a row takes, in the shard where that is most.
    """

    shards: list[Indexed]
    types: dict[str, ColumnType]
    sizes: np.ndarray
    places: np.ndarray
    firsts: np.ndarray
    row_bytes: int

    @property
    def rows(self) -> int:
        return int(self.firsts[-1] + self.sizes[-1])

    def locate(self, group: int, row: int) -> tuple[int, str]:
        """The index of a group's row among all that are stored, and where it lies."""
        number = self.places[group, 0]
        index, first = int(self.firsts[group]) + row, self.firsts[np.searchsorted(self.places[:, 0], number)]
        file, facts = self.shards[number]
        return index, file.shown if facts.damage else f"{file.shown}, row {index - first + 1}"


class Catalog:
    """Indexes `files` when it is first asked what they hold: from a checkpoint, from the cache, or by reading them."""

    def __init__(self, files: Sequence[ShardFile], kind: Format, cache: DiskCache | None = None) -> None:
        self.files, self.format = files, kind
        self._cache = cache
        self._contents: Contents | None = None
        self._known: dict[str, ShardIndex] = {}
        settings = [_INDEX_VERSION, type(kind).__name__, kind.columns, *map(_in_order, (kind.dtypes, kind.options))]
        self._settings = _digest(repr(settings))

    @property
    def contents(self) -> Contents:
        self._contents = self._contents or self._laid_out()
        return self._contents

    def _laid_out(self) -> Contents:
        everything = [Indexed(*pair) for pair in zip(self.files, self._indexes(), strict=True)]
        shards = [shard for shard in everything if shard.facts.damage or shard.facts.rows]
        whole = [shard for shard in shards if not shard.facts.damage]
        faults = [file.shown + (facts.damage or facts.fault) for file, facts in shards if facts.damage or facts.fault]
        if not any(shard.facts.schema for shard in whole):
            if self.format.columns and whole and not faults:
                raise DataError(f"{whole[0].file.shown} has none of the columns {list(self.format.columns)}.")
            raise DataError(
                f"{faults[0]}." if faults else f"The data is empty: {self.files[0].shown} has no row, or no column."
            )
        types = self.format.types([shard for shard in whole if shard.facts.schema or not shard.facts.fault])
        if faults:
            others = f" {len(faults) - 1} more of the shards are damaged." * (len(faults) > 1)
            warn(f"{faults[0]}.{others} A pass stops there, unless the Pipeline has on_error='skip'.")
        for file in [file for file, facts in everything if not (file.size or facts.damage)][:1]:
            warn(f"{file.shown} has no bytes, and so no rows. If it should have, copy it again.")
        density = sum(facts.rows for _, facts in whole) / sum(file.size for file, _ in whole)
        groups = [self._groups(number, shard, density) for number, shard in enumerate(shards)]
        sizes, places = np.split(np.concatenate(groups), [1], axis=1)
        row_bytes = max(facts.nbytes // facts.rows for _, facts in whole) + overhead([t.arrow for t in types.values()])
        return Contents(shards, types, sizes[:, 0], places, np.cumsum(sizes) - sizes[:, 0], max(row_bytes, 1))

    def names(self) -> list[str]:
        """The columns. Where they were chosen, or one shard tells them, not all the shards are read for them."""
        if self._contents is None:
            if self.format.columns:
                return list(self.format.columns)
            if (
                not isinstance(self.format, JsonLines)
                and (first := Indexed(self.files[0], self._index(self.files[0]))).facts.rows
            ):
                return self.format.names([first])
        return list(self.contents.types)

    def whole(self, file: ShardFile) -> Indexed:
        """One of the files, which must not be damaged."""
        if damage := self._index(file).damage:
            raise DataError(f"{file.shown}{damage}.")
        return Indexed(file, self._index(file))

    def all_whole(self) -> list[Indexed]:
        self._indexes()
        return [self.whole(file) for file in self.files]

    def fingerprint(self) -> dict[str, str]:
        """The rows, the columns and the content, which the files' names and places have no part in."""
        contents, named = self.contents, self.format.options
        digests = [f"{facts.digest} {file.partitions}" for file, facts in contents.shards]
        return {
            "rows": str(contents.rows),
            "shards": str(len(contents.shards)),
            "columns": _digest(repr(sorted((name, str(kind.arrow)) for name, kind in contents.types.items()))),
            "content": _digest(" ".join(digests)),
            **({"csv_options": _digest(repr(_in_order(named)))} if named else {}),
        }

    @functools.cached_property
    def saved(self) -> np.ndarray:
        """All the indexes, as bytes for a checkpoint."""
        texts = {self._key(file): index.to_text() for file, index in zip(self.files, self._indexes(), strict=True)}
        return np.frombuffer(zlib.compress(json.dumps(texts).encode(), 1), np.uint8)

    def recall(self, saved: np.ndarray) -> None:
        """Take the indexes of those files that have not been touched since they were `saved`."""
        if missing := [file for file in self.files if file.stamp and file.shown not in self._known]:
            texts = json.loads(zlib.decompress(saved.tobytes()))
            for file in missing:
                if text := texts.get(self._key(file)):
                    self._known[file.shown] = ShardIndex.from_text(text)

    def _key(self, file: ShardFile) -> str:
        return _digest(f"{file.shown} {file.size} {file.stamp} {self._settings}")

    def _indexes(self) -> list[ShardIndex]:
        if missing := [file for file in self.files if file.shown not in self._known]:
            pool = ThreadPoolExecutor(_REMOTE_THREADS if missing[0].is_remote else min(cpu_count(), 4))
            try:
                list(pool.map(self._index, missing))
            finally:
                pool.shutdown(cancel_futures=True)
        return [self._known[file.shown] for file in self.files]

    def _index(self, file: ShardFile) -> ShardIndex:
        if file.shown in self._known:
            return self._known[file.shown]
        root, key = os.environ.get("FE_DATA_DIR") or platformdirs.user_cache_dir("fe"), self._key(file)
        cache = self._cache or _index_cache(Path(root, "shard-indexes").expanduser().absolute())
        if file.stamp and (text := cache.get(key)):
            index = ShardIndex.from_text(text)
        else:
            try:
                index = self.format.scan(file)
            except Damaged as damage:
                if not file.is_untouched():
                    raise file.changed() from damage
                index = ShardIndex(damage=str(damage), digest=f"damaged {file.size}")
            if file.stamp and not index.damage:
                cache.put(key, index.to_text().encode())
        self._known[file.shown] = index
        return index

    def _groups(self, number: int, shard: Indexed, density: float) -> np.ndarray:
        """For each group of a shard: its rows, and its entry of `Contents.places`."""
        file, facts = shard
        if facts.damage or not self.format.seeks(file):
            rows = max(1, round(density * file.size)) if facts.damage else facts.rows
            return np.array([[rows, number, 0, len(facts.blocks)]], np.int64)
        sizes = enumerate(facts.blocks[:, ROWS].tolist())
        return np.array([(rows, number, block, block + 1) for block, rows in sizes if rows], np.int64)


@functools.cache
def _index_cache(folder: Path) -> DiskCache:
    return DiskCache(folder, _INDEX_CACHE_BYTES)


def _in_order(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    return sorted((name, str(sorted(v, key=str) if isinstance(v, set) else v)) for name, v in settings.items())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
