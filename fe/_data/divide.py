"""Divide the samples of a batch among ranks, without guessing where its batch axis is."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe._collective import Group, Shard, rows_to_load, shard_of
from fe._core.attributes import attributes_kept
from fe._core.errors import DataError, GraphError
from fe._core.nest import get_batch_size
from fe._core.part import made_at
from fe._data.collate import pad_value_of
from fe._data.job import Result, Task
from fe._data.loader import Loader
from fe._plan.node import flatten
from fe.op.numpyop._block import SampleBlock
from fe.op.numpyop.numpyop import FilteredData

Batch = dict[str, Any]
Results = Generator[tuple[Task, Result], None, None]

_MOST_AXES = 8


@dataclass
class Divisible:
    """The samples of one batch.

    Attributes:
        count: Their number.
        full: That of a full batch, or 0 if it is not known.
        take: Makes a batch of some of them.
    """

    count: int
    full: int
    take: Callable[[range], Batch]

    @classmethod
    def of_rows(cls, batch: Batch, full: int) -> "Divisible":
        """For a batch that is collated already. It can be divided only if each value has a row for each sample."""
        count = get_batch_size(batch)

        def take(rows: range) -> Batch:
            if len(rows) == count:
                return batch
            if odd := [(key, len(value)) for key, value in _columns(batch) if len(value) != count]:
                raise DataError(
                    f"Workers cannot share a batch whose values differ in length: {odd[0][0]!r} has {odd[0][1]} rows, "
                    f"and others have {count}. Give the Pipeline single samples and Batch(collate_fn=...), so that "
                    "they are divided before they are collated."
                )
            return _cut(batch, rows)

        return cls(count, full, take)

    def shard(self, rank: int, size: int) -> Shard:
        place = self.count, rank, size, self.full
        return Shard(self.take(rows_to_load(*place)), len(shard_of(*place)))


class DividingLoader(Loader):
    """Hands out each batch as a `Divisible`."""

    _by_rows: dict[int, bool] | None = None
    """For each part of the data, whether the ops after its Batch leave a row for each sample in every value."""

    def _results(self) -> Results:
        self._job.refills = True
        with closing(self._blocks()) as results:
            for task, (block, dropped) in results:
                if not self._refills:
                    block = self._finish(block, task.part) if len(block) else FilteredData()
                yield task, Result(block, dropped)

    def _blocks(self) -> Results:
        return super()._results()

    def _collate(self, block: SampleBlock, part: int) -> Any:
        return super()._finish(block, part)

    def _finish(self, block: SampleBlock, part: int = 0) -> Any:
        stage, full = self._job.stages[part], self._plan.batch_size or 0
        if stage.as_is:
            whole, full = self._collate(block, part), getattr(self._plan.source.dataset, "batch_size", 0)  # type: ignore[union-attr]
            return whole if isinstance(whole, FilteredData) else Divisible.of_rows(whole, full or 0)
        if stage.plan.options.collate_fn or not self._keeps_rows(block, part):
            for node in flatten(stage.plan.after):
                if node.spec.filters:
                    raise GraphError(
                        f"{node.label} decides on whole batches, but each worker collates its own samples here. Put "
                        f"it before the Batch op.\n{made_at(node.op)}"
                    )
            return Divisible(len(block), full, lambda rows: self._collate(block.select(_slice(rows)), part))
        whole = self._collate(block, part)
        return whole if isinstance(whole, FilteredData) else Divisible.of_rows(whole, full)

    def _keeps_rows(self, block: SampleBlock, part: int) -> bool:
        after, known = self._job.stages[part].plan.after, self._by_rows or {}
        if not after or len(block) == 1:
            return True
        if part not in known:
            with attributes_kept(node.op for node in flatten(after)):
                trials = {size: self._collate(block.select(slice(size)), part) for size in (len(block) - 1, len(block))}
            batches = ((size, batch) for size, batch in trials.items() if not isinstance(batch, FilteredData))
            known[part] = all(len(value) == size for size, batch in batches for _, value in _columns(batch))
            self._by_rows = known
        return known[part]


def pad_alike(batch: Batch, pad_value: Any, group: Group) -> None:
    """Pad this rank's `batch` to the sizes that the whole batch would have. The ranks exchange only those sizes."""
    padded = [
        (holder, name, filler)
        for key in sorted(batch)
        if (filler := pad_value_of(pad_value, key)) is not None
        for holder, name in _places(batch, key)
    ]
    own = np.zeros((len(padded), 2 + _MOST_AXES))
    for row, (holder, name, _) in zip(own, padded, strict=True):
        if (array := holder[name]).dtype.kind != "O":
            row[: array.ndim + 1] = ord(array.dtype.char) * bool(array.size), array.ndim, *array.shape[1:]
    for row, (holder, name, filler) in zip(group.most(own.ravel()).reshape(own.shape), padded, strict=True):
        array, (kind, ndim, *sizes) = holder[name], map(int, row)
        shape = (len(array), *sizes[: ndim - 1])
        if array.dtype.kind == "O" or array.shape == shape:
            continue
        dtype = array.dtype if array.size or not kind else np.dtype(chr(kind))
        if dtype.kind == "U":
            filler = str(filler)
            dtype = np.result_type(dtype, np.array(filler))
        holder[name] = np.full(shape, filler, dtype)
        if array.size:
            holder[name][tuple(map(slice, array.shape))] = array


def _places(holder: Batch, name: str) -> Iterator[tuple[Batch, str]]:
    """Where the arrays under one key are."""
    if not isinstance(holder[name], dict):
        yield holder, name
        return
    for inner in sorted(holder[name]):
        yield from _places(holder[name], inner)


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0


def _columns(batch: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in batch.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", column) for inner, column in _columns(value))
        elif _has_rows(value):
            yield key, value


def _slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)


def _cut(value: Any, rows: range) -> Any:
    if isinstance(value, Mapping):
        return {key: _cut(item, rows) for key, item in value.items()}
    return value[_slice(rows)] if _has_rows(value) else value
