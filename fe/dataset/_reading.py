"""How the columns of the training data were read, and other data brought into that form."""

import copy
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, did_you_mean
from fe.dataset._columns import ABSENT, ArrayColumn, Column, ObjectColumn, Reading, TextColumn, to_column
from fe.dataset._composed import Composed, OpDataset
from fe.dataset.combined_dataset import CombinedDataset
from fe.dataset.dataset import InMemoryDataset

Readings = Mapping[str, Reading]


def readings_of(datasets: Iterable[Any], wanted: Callable[[str], bool]) -> dict[str, Reading]:
    """The reading of each `wanted` key that is a column of a table, or a vector of such. The first data set wins."""
    found: dict[str, Reading] = {}
    for table in _tables(datasets):
        for key, column in table._columns.items():
            if key not in found and wanted(key) and (reading := column.reading or reading_of(column)):
                found[key] = reading
    return found


def reading_of(column: Column) -> Reading | None:
    """What its values say of a column. None unless they are text or single numbers."""
    if isinstance(column, ArrayColumn):
        single = column.values.ndim == 1 and column.values.dtype.kind in "biuf"
        return Reading(column.values.dtype.name, column.plain) if single else None
    if isinstance(column, ObjectColumn):
        if not all(isinstance(cell, str) or _is_missing(cell) for cell in column.values):
            return None
        column = TextColumn.of(cell for cell in column.values if isinstance(cell, str))
    if not isinstance(column, TextColumn) or not len(column):
        return None
    starts = column.offsets[:-1][np.diff(column.offsets) > 1]
    return Reading("str", padded=bool(np.isin(column.data[starts], list(b"0+ ")).any()))


def check_column_order(datasets: Iterable[Any]) -> None:
    """Refuse data sets that make one key of the same columns in different orders."""
    seen: dict[str, tuple[str, ...]] = {}
    for table in _tables(datasets):
        for key, column in table._columns.items():
            names = column.reading.parts if column.reading else ()
            if names and (first := seen.setdefault(key, names)) != names and set(first) == set(names):
                raise DataError(
                    f"{key!r} has the columns {list(first)} in one data set, but {list(names)} in another. "
                    f"Give them one order, as in table[{list(first)}]."
                )


def conformed(dataset: Any, readings: Readings) -> Any:
    """`dataset`, or a copy whose columns have the order, the types and the fills of `readings`."""
    if not _is_table(dataset):
        return dataset
    changed = {}
    for key, reading in readings.items():
        given = dataset._columns.get(key)
        if reading.parts:
            names = given.reading.parts if given is not None and given.reading else ()
            if given is None and set(reading.parts) & set(dataset._columns):
                changed[key] = vector_of(dataset, key, reading)
            elif names and names != reading.parts:
                _check_parts(key, reading.parts, names)
                matrix = np.asarray(dataset[key])[:, [names.index(name) for name in reading.parts]]
                changed[key] = ArrayColumn(matrix).read_as(reading)
        elif given is not None and not (isinstance(given, ArrayColumn) and given.values.ndim > 1):
            own = _own(dataset, key)
            if (column := _conform(own, reading, key)) is not own:
                changed[key] = column
    twin = copy.copy(dataset) if changed else dataset
    for key, column in changed.items():
        twin._adopt(key, column)
    return twin


def vector_of(table: InMemoryDataset, key: str, reading: Reading) -> Column:
    """The columns `reading.parts` of `table`, side by side."""
    _check_parts(key, reading.parts, list(table._columns))
    columns = []
    for name in reading.parts:
        column = _own(table, name)
        if isinstance(column, ObjectColumn) and all(
            isinstance(cell, numbers.Number) or _is_missing(cell) for cell in column.values
        ):
            column = ArrayColumn(np.array([np.nan if _is_missing(cell) else cell for cell in column.values], float))
        if not isinstance(column, ArrayColumn) or column.values.dtype.kind not in "biuf" or column.values.ndim != 1:
            raise DataError(f"The column {name!r} is to be part of the input {key!r}, but does not hold numbers.")
        columns.append(column.values)
    matrix = np.stack(columns, 1)
    return ArrayColumn(_cast(matrix, reading.dtype)).read_as(reading)


def _is_table(dataset: Any) -> bool:
    return isinstance(dataset, InMemoryDataset) and dataset._serves_columns()


def _tables(datasets: Iterable[Any]) -> Iterator[InMemoryDataset]:
    for dataset in datasets:
        if isinstance(dataset, CombinedDataset):
            yield from _tables(dataset._datasets)
        elif isinstance(dataset, Composed) and not isinstance(dataset, OpDataset):
            yield from _tables(dataset.datasets)
        elif _is_table(dataset):
            yield dataset


def _own(table: InMemoryDataset, key: str) -> Column:
    """A column with just the rows that `table` holds."""
    whole = table._kept_rows is None or key in table._written
    return table._columns[key] if whole else table._columns[key].select(table._source_rows(np.arange(len(table))))


def _check_parts(key: str, wanted: Sequence[str], names: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in names]:
        raise DataError(
            f"The input {key!r} is made of the columns {list(wanted)}, but the table lacks {missing}."
            f"{did_you_mean(missing[0], names)} It has {list(names)}. Rename its columns, or pass an array."
        )


def _is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float | np.floating) and cell != cell
    return is_nan or cell is None or type(cell).__name__ in ("NAType", "NaTType")


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` as `dtype`, unless that is one of whole numbers and would change some."""
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    return cast if cast.dtype.kind == "f" or np.array_equal(cast, values) else values


def _conform(column: Column, reading: Reading, key: str) -> Column:
    """Each cell as the training would have read it, whatever type the other rows have forced on it."""
    is_number = reading.dtype not in ("str", "object")
    if isinstance(column, TextColumn) and not is_number:
        return column
    if isinstance(column, ArrayColumn) and is_number:
        if column.values.dtype.kind not in "biuf":
            return column
        values = _cast(column.values, reading.dtype)
        if values.dtype == reading.dtype and not (reading.fill and np.isnan(values).any()):
            return ArrayColumn(values, reading.plain)
    cells = [_cell(column.get(row), reading, key) for row in range(len(column))]
    return to_column(cells) if len(set(map(type, cells))) == 1 else ObjectColumn(cells)


def _cell(cell: Any, reading: Reading, key: str) -> Any:
    if _is_missing(cell):
        cell = reading.fill[0] if reading.fill else np.nan if reading.dtype not in ("str", "object") else cell
    if cell is ABSENT or reading.dtype == "object" or not isinstance(cell, str | numbers.Real | np.bool_):
        return cell
    is_fill = bool(reading.fill) and isinstance(reading.fill[0], str | numbers.Number) and cell == reading.fill[0]
    if reading.dtype == "str":
        if isinstance(cell, str) or is_fill or _is_missing(cell):
            return cell
        if reading.padded or isinstance(cell, bool | np.bool_) or not float(cell).is_integer():
            raise DataError(
                f"{key!r} was text in training, but holds {cell!r} here, which does not say how it was written. "
                f"Read it as text, as with dtype={{{key!r}: str}}, or pass the path of the file."
            )
        return str(int(cell))  # type: ignore[call-overload]
    if not isinstance(cell, str):
        number = _cast(np.asarray(cell), reading.dtype)[()]
        return number.item() if reading.plain else number
    if not is_fill:
        raise DataError(f"{key!r} held numbers in training, but holds the text {cell[:40]!r} here. Convert it first.")
    return cell
