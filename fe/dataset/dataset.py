"""The bases of all data sets."""

import copy
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fe._core.errors import DataError, check_count, did_you_mean
from fe._core.seeds import host_rng_kept
from fe.dataset._classes import is_blank, number_classes, number_groups
from fe.dataset._columns import ABSENT, ArrayColumn, Column, ObjectColumn, factorize, to_column
from fe.dataset._split import choose, default_seed, parse_requests
from fe.dataset._summary import DatasetSummary, KeySummary, summarize

_INSPECTED = 100


class FEDataset:
    """Samples by index. A subclass defines `__len__`, and a `__getitem__` that returns a dict, and gains the rest."""

    # Defaults live on the class, so that a subclass need not call super().__init__().
    _kept_rows: np.ndarray | None = None  # The rows of the source that a split left here.
    __fe_splits__: Sequence[dict[str, Any]] = ()

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def split(
        self,
        *fractions: float | int | Iterable[int],
        seed: int | None = None,
        stratify: str | None = None,
        group: str | None = None,
    ) -> Any:
        """Move some samples out of this data set, into new ones of the same kind.

        Args:
            *fractions: For each new data set: a fraction of the present size, which is rounded up, a number of
                samples, or the indices of the samples.
            seed: Decides the choice. Without it, the same data is split in the same way in every process: by seed 0,
                or, after `enable_deterministic`, by a seed that follows from the run's. `summary()` shows it.
            stratify: A key whose classes keep their proportions in every part.
            group: A key such as "patient". Samples that share its value stay together, so sizes are approximate.

        Returns:
            The new data set, or a list of them if there are several `fractions`.
        """
        total = self._split_units()
        requests = parse_requests(fractions, total)
        listed = [isinstance(request, np.ndarray) for request in requests]
        if any(listed) and (stratify is not None or group is not None):
            raise ValueError("stratify and group choose samples, so they take fractions or counts, not indices.")
        if seed is not None:
            seed = check_count("seed", seed, 0)
        elif not all(listed):
            seed = default_seed()
        parts, rest = choose(
            requests, total, seed or 0, self._codes_of(stratify, "stratify"), self._codes_of(group, "group")
        )
        self._check_parts([*parts, rest])
        asked = [
            f"{len(part)} indices" if is_listed else np.asarray(fraction).item()
            for fraction, part, is_listed in zip(fractions, parts, listed, strict=True)
        ]
        record = {"fractions": asked, "seed": seed, "stratify": stratify, "group": group, "parent_size": total}
        children = [copy.copy(self) for _ in parts]
        for dataset, rows, number in zip([*children, self], [*parts, rest], [*range(len(parts)), None], strict=True):
            dataset._narrow(rows)
            dataset.__fe_splits__ = [*dataset.__fe_splits__, {**record, "part": number, "size": len(rows)}]
        return children[0] if len(children) == 1 else children

    def folds(
        self, count: int = 5, *, seed: int | None = None, stratify: str | None = None, group: str | None = None
    ) -> list[tuple[Self, Self]]:
        """`count` pairs of (training, held-out) data sets, which hold out each sample once. This one stays as it is.

        `stratify` and `group` are as for `split`. Without a `seed`, every call in every process gives the same folds.
        """
        from fe.dataset._folds import make_folds  # It knows the data sets that are built on this class.

        return make_folds(self, count, seed, stratify, group)

    def summary(self) -> DatasetSummary:
        """The size, each key's shape, dtype and class counts, and the split history.

        A data set that computes its samples is described from 100 of them, evenly spaced.
        """
        total = len(self)
        indices = np.linspace(0, total - 1, min(total, _INSPECTED)).astype(int).tolist()
        with host_rng_kept():
            samples = [self[index] for index in indices]
        flat = [item for sample in samples for item in (sample if isinstance(sample, list) else [sample])]
        keys = {key: summarize(_whole(column)) for key, column in _to_columns(flat).items()}
        single = [key for key in keys if keys[key].shape in ((), (1,))]
        if single and self.__fe_take__(np.arange(1), single) and (batch := self.__fe_take__(np.arange(total), single)):
            keys |= {key: summarize(values) for key, values in batch.items()}
        inspected = len(indices) if len(indices) < total else None
        return DatasetSummary(total, keys, copy.deepcopy(list(self.__fe_splits__)), num_inspected=inspected)

    def state_dict(self) -> dict[str, Any]:
        """Which rows of its source the data set holds, and how it was split. Empty if it never was."""
        if self._kept_rows is None:
            return {}
        return {"rows": self._kept_rows.copy(), "splits": copy.deepcopy(list(self.__fe_splits__))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Hold the rows that `state_dict` returned, whatever this process's split chose."""
        saved, current = (
            _sizes(state.get("splits", ())),
            _sizes(self.__fe_splits__ if self._kept_rows is not None else ()),
        )
        if saved != current:
            raise DataError(
                f"The {type(self).__name__} was {saved} when it was saved, but is {current}. "
                "Load the same data and split it in the same way."
            )
        if self._kept_rows is not None:
            if not np.array_equal(self._kept_rows, state["rows"]):
                self._reselect(np.array(state["rows"], np.int64))
            self.__fe_splits__ = copy.deepcopy(list(state["splits"]))

    def __fe_take__(self, indices: np.ndarray, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
        """A batch in one step: a new array for each regular key, a list for the others. None if there is no way."""
        return None

    def __fe_keys__(self) -> list[str]:
        """The keys of a sample."""
        with host_rng_kept():
            sample = self[0]
        return list(sample[0] if isinstance(sample, list) else sample)

    def __fe_describe__(self, index: int) -> str:
        """The file that a sample comes from, for an error message. Empty if there is none."""
        return ""

    def _values_of(self, key: str) -> np.ndarray | list[Any]:
        """One key of every sample."""
        if (batch := self.__fe_take__(np.arange(len(self)), [key])) is not None:
            return batch[key]
        with host_rng_kept():
            return _whole(to_column([self[index].get(key) for index in range(len(self))]))

    def _codes_of(self, key: str | None, argument: str) -> np.ndarray | None:
        """For each sample, a number that stands for its value of `key`."""
        if key is None:
            return None
        if not isinstance(key, str):
            raise TypeError(f"{argument} takes the name of a key, such as 'y', but got a {type(key).__name__}.")
        if key not in (keys := self.__fe_keys__()):
            raise ValueError(f"{argument}={key!r} is not among the data set's keys, {keys}.{did_you_mean(key, keys)}")
        distinct, codes = factorize(self._values_of(key))
        if argument == "stratify" and len(distinct) == len(codes):
            raise DataError(f"Every sample has its own value of {key!r}, so it has no classes. Stratify by bins of it.")
        if argument == "group" and (blank := np.isin(codes, np.flatnonzero(list(map(is_blank, distinct))))).any():
            first = int(blank.argmax())
            raise DataError(
                f"{key!r} has no value in {blank.sum()} of {len(codes)} samples, such as "
                f"{self.__fe_describe__(first) or f'sample {first}'}. A split could part them from the groups that "
                "they belong to. Fill in the values, with one such as 'unknown' to keep them together, or leave them "
                "out."
            )
        return number_groups(distinct, {})[codes] if argument == "group" else codes

    def _split_units(self) -> int:
        """How many things `split` chooses among: samples, unless a subclass moves them in larger units."""
        return len(self)

    def _check_parts(self, parts: list[np.ndarray]) -> None:
        """Refuse a split that would leave some part unusable, before anything changes."""

    def _narrow(self, positions: np.ndarray) -> None:
        """Keep only the samples at `positions`."""
        self._kept_rows = self._source_rows(positions)
        if not isinstance(self, _Selection):
            self.__class__ = _selection_of(type(self))  # type: ignore[arg-type]

    def _reselect(self, rows: np.ndarray) -> None:
        """Hold other rows of the source."""
        self._kept_rows = rows

    def _source_rows(self, positions: Any) -> Any:
        return positions if self._kept_rows is None else self._kept_rows[positions]

    def _position(self, index: Any) -> int:
        """`index` counted from the start, once it is known to name a sample."""
        try:
            position, total = operator.index(index), len(self)
        except TypeError:
            raise TypeError(
                f"A sample's index is a whole number, but got {index!r}. To take several samples, use split()."
            ) from None
        if not -total <= position < total:
            raise IndexError(f"Index {position} is out of range for a data set of {total} samples.")
        return position % total


def _sizes(splits: Sequence[Mapping[str, Any]]) -> str:
    """What must agree between two runs for the rows of one to mean the same in the other."""
    if not splits:
        return "not split"
    cuts = [f"{split['fractions']} (part {split['part']})".replace("part None", "the rest") for split in splits]
    return f"{splits[0]['parent_size']} samples split by {', then '.join(cuts)}"


class _Selection(FEDataset):
    """Put in front of a user's class when it is split, to show only some rows of what that class serves."""

    _source_class: type[FEDataset]
    _kept_rows: np.ndarray

    def _unsplit(self) -> FEDataset:
        """This object as the user's class, whose methods expect to see all rows."""
        source = object.__new__(self._source_class)
        source.__dict__ = self.__dict__
        return source

    def __len__(self) -> int:
        return len(self._kept_rows)

    def __getitem__(self, index: Any) -> Any:
        return self._unsplit()[int(self._kept_rows[self._position(index)])]

    def __fe_take__(self, indices: np.ndarray, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
        return self._unsplit().__fe_take__(self._kept_rows[indices], keys)

    def __fe_describe__(self, index: int) -> str:
        return self._unsplit().__fe_describe__(int(self._kept_rows[index]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_new_selection, (self._source_class,), *super().__reduce_ex__(4)[2:])


@functools.cache
def _selection_of(kind: type[FEDataset]) -> type[FEDataset]:
    return type(kind.__name__, (_Selection, kind), {"_source_class": kind, "__module__": kind.__module__})


def _new_selection(kind: type[FEDataset]) -> FEDataset:
    return object.__new__(_selection_of(kind))  # type: ignore[arg-type]


class _Sample(dict[str, Any]):
    """A sample that passes assignments on to its data set. A copy of it is a plain dict."""

    __slots__ = ("_dataset", "_index", "_kept_rows")

    def __init__(self, values: Iterable[tuple[str, Any]], dataset: "InMemoryDataset", index: int) -> None:
        super().__init__(values)
        self._dataset, self._index, self._kept_rows = dataset, index, dataset._kept_rows

    def __setitem__(self, key: str, value: Any) -> None:
        if self._kept_rows is not self._dataset._kept_rows:
            raise DataError("The data set was split after this sample was read. Read it again before changing it.")
        self._dataset._put(self._index, key, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


class InMemoryDataset(FEDataset):
    """Samples held in memory. `ds[3]` is a sample and `ds["y"]` a column.

    `ds[3] = sample`, `ds["y"] = column` and `ds[3]["y"] = value` all change the data set, and may add a key. They never
    write to the arrays that it was made from, and they widen a dtype that cannot hold the value.

    Args:
        data: A dict of keys and values for each sample: in a list, or in a dict by index from 0.
    """

    # Keys that were written to here. Their columns are this data set's own, in its order. Others are the source's.
    _written: frozenset[str] = frozenset()
    __fe_class_labels__: dict[Any, Any] | None = None  # The label of each named class, and the key that holds them.
    __fe_label_key__: str | None = None

    def __init__(self, data: Mapping[int, Mapping[str, Any]] | Sequence[Mapping[str, Any]]) -> None:
        if isinstance(data, Mapping):
            if set(data) != set(range(len(data))):
                raise TypeError(
                    "InMemoryDataset takes samples by index, as in {0: {'x': ...}, 1: {'x': ...}}. "
                    "For a dict of columns, use NumpyDataset."
                )
            data = [data[index] for index in range(len(data))]
        self._set_columns(_to_columns(data))

    def _set_columns(self, data: Mapping[str, Any], source: str = "") -> None:
        self._columns = {_checked_key(key): to_column(values, key) for key, values in data.items()}
        lengths = {key: len(column) for key, column in self._columns.items()}
        source = source or f"The {type(self).__name__}"
        if len(set(lengths.values())) > 1:
            raise DataError(f"{source} has columns of unequal length: {lengths}. Each needs one entry per sample.")
        self._length = max(lengths.values(), default=0)
        if not self._length:
            raise DataError(f"{source} is empty: a data set needs at least one sample.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | str) -> Any:
        if isinstance(index, str):
            values, column = self._column(index), self._columns[index]
            return list(values.tolist()) if isinstance(values, np.ndarray) and _is_plain(column) else values
        position = self._position(index)
        row = int(self._source_rows(position))
        values = [(key, column.get(position if key in self._written else row)) for key, column in self._columns.items()]
        return _Sample((item for item in values if item[1] is not ABSENT), self, position)

    def __setitem__(self, index: int | str, value: Any) -> None:
        if isinstance(index, str):
            column = to_column(value, index)
            if len(column) != len(self):
                raise DataError(f"Column {index!r} was given {len(column)} values for {len(self)} samples.")
            self._adopt(_checked_key(index), column.select(np.arange(len(self))))
            return
        position = self._position(index)
        if not isinstance(value, Mapping):
            raise TypeError(f"A sample is a dict of keys and values, but got a {type(value).__name__}.")
        sample = {_checked_key(key): item for key, item in value.items()}
        for key in {**self._columns, **sample}:
            self._put(position, key, sample.get(key, ABSENT))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        for key in self._written:
            twin._adopt(key, self._columns[key].select(np.arange(len(self))))
        return twin

    def number_classes(self, key: str, label_mapping: Mapping[Any, int] | None = None) -> dict[Any, int]:
        """Replace the class names under `key` by labels from 0, and return the label of each name.

        The data set and its later splits keep the names, for reports, `predict` and `export`.

        Args:
            key: A key whose values name classes, as text or as numbers. White space around text does not count.
            label_mapping: The label of each name, such as the training set's. By default they go in sorted order.
        """
        if key == self.__fe_label_key__:
            raise ValueError(f"The classes of {key!r} are already numbered: {self.__fe_class_labels__}.")
        self[key], mapping = number_classes(
            self._column(key), key, label_mapping, lambda index: self.__fe_describe__(index) or f"sample {index}"
        )
        self.__fe_class_labels__, self.__fe_label_key__, self._numbered_itself = mapping, key, label_mapping is None
        return dict(mapping)

    def summary(self) -> DatasetSummary:
        """The size, each key's shape, dtype and class counts, and the split history."""
        if not self._serves_columns():
            return super().summary()
        keys = {}
        for key, column in self._columns.items():
            if isinstance(column, ArrayColumn) and column.values.size != len(column):
                keys[key] = KeySummary(column.values.shape[1:], column.values.dtype.name)
            else:
                keys[key] = summarize(_whole(column, self._rows_of(key, np.arange(len(self)))))
        return DatasetSummary(
            len(self), keys, copy.deepcopy(list(self.__fe_splits__)), copy.copy(self.__fe_class_labels__)
        )

    def _put(self, position: int, key: str, value: Any) -> None:
        if key in self._written:
            column = self._columns[key]
        elif key in self._columns:
            column = self._columns[key].select(self._source_rows(np.arange(len(self))))
        else:
            column = ObjectColumn([ABSENT] * len(self))
        self._adopt(_checked_key(key), column.put(position, value))

    def _adopt(self, key: str, column: Column) -> None:
        self._columns = {**self._columns, key: column}
        self._written |= {key}

    def _rows_of(self, key: str, positions: Any) -> Any:
        return positions if key in self._written else self._source_rows(positions)

    def _serves_columns(self) -> bool:
        """Whether samples are just what the columns hold, which a subclass may have changed."""
        return type(self).__getitem__ is InMemoryDataset.__getitem__

    def __fe_take__(self, indices: np.ndarray, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
        wanted = self._columns if keys is None else set(keys)
        columns = {key: column for key, column in self._columns.items() if key in wanted}
        if not self._serves_columns() or any(getattr(column, "absent", 0) for column in columns.values()):
            return None
        indices = np.asarray(indices, np.int64)
        return {key: column.take(self._rows_of(key, indices)) for key, column in columns.items()}

    def __fe_keys__(self) -> list[str]:
        return list(self._columns) if self._serves_columns() else super().__fe_keys__()

    def _column(self, key: str) -> np.ndarray | list[Any]:
        if key not in self._columns:
            raise KeyError(f"{key!r} is not among the keys {list(self._columns)}.{did_you_mean(key, self._columns)}")
        values = self._columns[key].take(self._rows_of(key, np.arange(self._length)))
        return values if isinstance(values, np.ndarray) else [None if value is ABSENT else value for value in values]

    def _narrow(self, positions: np.ndarray) -> None:
        if self._kept_rows is None:
            self._written = frozenset()  # What was written before the first split is part of the source.
        self._columns = {**self._columns, **{key: self._columns[key].select(positions) for key in self._written}}
        self._kept_rows, self._length = self._source_rows(positions), len(positions)

    def _reselect(self, rows: np.ndarray) -> None:
        if self._written:
            raise DataError(
                f"The saved split chose other rows than this run's, and {sorted(self._written)} were assigned after "
                "the split, so their values belong to this run's rows. Assign them before splitting, or give split "
                "the seed of the saved run."
            )
        self._kept_rows, self._length = rows, len(rows)


def _checked_key(key: Any) -> str:
    if not isinstance(key, str) or not key:
        raise TypeError(f"A data set's keys are strings such as 'x', but got {key!r}.")
    return key


def _is_plain(column: Column) -> bool:
    return isinstance(column, ArrayColumn) and column.plain


def _whole(column: Column, rows: np.ndarray | None = None) -> np.ndarray | list[Any]:
    """The values that are present in a column, or in some rows of it, for reading only."""
    rows = np.arange(len(column)) if rows is None else rows
    if isinstance(column, ObjectColumn):
        return [value for value in column.select(rows).values if value is not ABSENT]
    return column.take(rows)


def _to_columns(samples: Iterable[Any]) -> dict[str, Column]:
    samples = list(samples)
    for index, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise TypeError(f"A sample is a dict of keys and values, but sample {index} is a {type(sample).__name__}.")
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {key: to_column([sample.get(key, ABSENT) for sample in samples]) for key in keys}
