"""Which columns of a table are read, and as what."""

import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fe._core.errors import DataError, did_you_mean
from fe._core.keys import WILDCARD, to_list

Shape = tuple[int, ...]

LOSS, PREDICTION = "loss", "y_pred"
"""The keys that the Network writes."""

_MOST_SHOWN = 30


@dataclass(frozen=True)
class Column:
    """One column, as the model or a trace gets it.

    Attributes:
        name: Its name in the table. Before it is looked up, this may be its position.
        dtype: The name of its type. None for a column that only traces read, which is passed on as it is.
        shape: The shape of one row's value. None keeps that of an array, and makes a number (1,).
        key: Its key in a batch.
    """

    name: Any
    dtype: str | None = None
    shape: Shape | None = None
    key: str = ""


@dataclass(frozen=True)
class Layout:
    """The columns of one table that are read."""

    features: Sequence[Column]
    label: Column | None
    extras: Sequence[Column] = ()

    @property
    def columns(self) -> list[Column]:
        return [*self.features, *filter(None, [self.label]), *self.extras]

    @property
    def names(self) -> list[str]:
        """The names in the table, once each."""
        return list(dict.fromkeys(column.name for column in self.columns))

    def with_shapes(self, shapes: dict[str, Shape]) -> "Layout":
        """This layout, where each column that has no shape gets the one that `shapes` has for its key."""

        def settled(column: Column) -> Column:
            return replace(column, shape=shapes.get(column.key)) if column.shape is None else column

        return Layout([*map(settled, self.features)], self.label and settled(self.label), self.extras)


class Selection:
    """The column arguments of a TorchEstimator, which `layout` looks up in a table."""

    def __init__(
        self, features: Any, feature_shapes: Any, feature_types: Any, label: Any, label_shape: Any, label_type: Any
    ) -> None:
        self._features = None if features is None else [_name("feature_columns", name) for name in _items(features)]
        if self._features == []:
            raise ValueError("feature_columns is empty. Name some columns, or pass None for all but the label.")
        self._shapes = _each("feature_shapes", feature_shapes, _shape, (list,))
        self._types = _each("feature_types", feature_types, _dtype, (list, tuple))
        shape, dtype = _shape("label_shape", label_shape), _dtype("label_type", label_type)
        self.label = None if label is None else Column(_name("label_column", label), dtype, shape)
        if self._features:
            self._described(self._features)

    def layout(
        self, names: Sequence[str], source: str, labelled: bool, wanted: Iterable[str] = (), like: Layout | None = None
    ) -> Layout:
        """The columns to read from a table.

        Args:
            names: The table's columns.
            source: What to call the table in an error.
            labelled: Whether the label is needed.
            wanted: Keys that traces read. Those that are further columns of the table are read too.
            like: The layout of the training data, whose keys and shapes then hold.
        """
        label = None
        if labelled and self.label:
            label = replace(self.label, name=_find(self.label.name, names, source, "label_column"))
        chosen = self._features or (like and [column.name for column in like.features])
        if not chosen:
            target = self.label and self.label.name
            target = _find(target, names, source, "label_column") if isinstance(target, int) else target
            chosen = [name for name in names if name != target and not name.startswith("__index_level_")]
        if not chosen:
            raise DataError(f"{source} has no column besides the label, so the model would get no input.")
        features = self._described([_find(name, names, source, "feature_columns") for name in chosen])

        taken = {LOSS, PREDICTION, WILDCARD}

        def keyed(column: Column, known: Column | None) -> Column:
            key = known.key if known else column.name.replace("|", "_") or "_"
            while not known and (key in taken or re.fullmatch(rf"{PREDICTION}_\d+", key)):
                key += "_"
            taken.add(key)
            return replace(column, key=key, shape=known.shape if known and column.shape is None else column.shape)

        label = label and keyed(label, like.label if like else None)
        features = [keyed(column, like.features[at] if like else None) for at, column in enumerate(features)]
        return Layout(features, label, [Column(key, key=key) for key in sorted(set(wanted) & set(names) - taken)])

    def describes(self, layout: Layout) -> bool:
        """Whether these arguments could have given `layout`."""
        asked: list[Any] = [self.label and self.label.name, *(self._features or range(len(layout.features)))]
        found = [layout.label and layout.label.name, *(column.name for column in layout.features)]
        pairs = zip(asked, found, strict=False)
        return len(asked) == len(found) and all(name == other for name, other in pairs if isinstance(name, str))

    def _described(self, names: Sequence[Any]) -> list[Column]:
        settings = []
        for argument, given in (("feature_types", self._types), ("feature_shapes", self._shapes)):
            if isinstance(given, list) and len(given) != len(names):
                raise ValueError(
                    f"{argument} has {len(given)} entries, but the feature columns are {len(names)}: {_listed(names)}. "
                    "Give a list with one entry for each, or a single value for all. A shape is a number or a tuple."
                )
            settings.append(given if isinstance(given, list) else [given] * len(names))
        return [Column(*fields) for fields in zip(names, *settings, strict=True)]


def _items(value: Any) -> list[Any]:
    """Like `to_list`, but a pandas Index or an array is a list too."""
    return list(value) if getattr(value, "ndim", 0) == 1 else to_list(value)


def _find(name: str | int, names: Sequence[str], source: str, argument: str) -> str:
    if isinstance(name, int):
        if not -len(names) <= name < len(names):
            raise DataError(
                f"{argument} asks for column {name}, but {source} has {len(names)}, counted from 0: {_listed(names)}."
            )
        name = names[name]
    if name not in names:
        raise DataError(f"{source} has no column {name!r}, only {_listed(names)}.{did_you_mean(name, names)}")
    if names.count(name) > 1:
        raise DataError(f"{source} has several columns named {name!r}. Give each column its own name.")
    return name


def _listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(map(repr, names[:_MOST_SHOWN])) + more


def _each(argument: str, value: Any, parse: Any, several: tuple[type, ...]) -> Any:
    return [parse(argument, item) for item in value] if type(value) in several else parse(argument, value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _name(argument: str, value: Any) -> str | int:
    if not (isinstance(value, str) or _is_whole(value)):
        raise TypeError(f"{argument} takes a column's name or its position, but got {value!r}.")
    return str(value) if isinstance(value, str) else int(value)


def _shape(argument: str, value: Any) -> Shape | None:
    if value is None:
        return None
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if sizes == [0]:
        return (1,)
    if not all(_is_whole(size) and (size > 0 or size == -1) for size in sizes) or sizes.count(-1) > 1:
        raise ValueError(
            f"{argument} takes the shape of one row's value, such as 4 or (1, 28, 28), or 0 for a number, but got "
            f"{value!r}."
        )
    return tuple(map(int, sizes))


def _dtype(argument: str, value: Any) -> str:
    if value is None:
        return "float32"
    name = str(value).removeprefix("torch.")
    if name == "bfloat16":
        return name
    try:
        dtype = np.dtype(value if isinstance(value, type) else name)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{argument} takes a type of number, such as torch.float32 or torch.long, but got {value!r}.")
    return dtype.name
