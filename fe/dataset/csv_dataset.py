"""A data set from a CSV file."""

import dataclasses
import inspect
import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fe._core.errors import DataError, did_you_mean
from fe._core.files import PathLike, as_path
from fe._core.keys import to_list
from fe._core.origin import user_frame
from fe.dataset._columns import ArrayColumn, Column, ObjectColumn, Reading, to_column
from fe.dataset._files import existing_file, folder_of
from fe.dataset._reading import reading_of
from fe.dataset.dataset import InMemoryDataset

if TYPE_CHECKING:
    from fe.dataset._csv_layout import TextTable

_FOR_PANDAS = (
    *("usecols", "index_col", "dtype", "converters", "true_values", "false_values"),
    *("parse_dates", "date_format", "dayfirst", "low_memory", "engine"),
)


class _Unspecified(str):
    """A default that can be told from the same value when it is passed."""


_DEFAULT_DELIMITER = _Unspecified(",")


class CSVDataset(InMemoryDataset):
    """A sample for each row of a CSV file, with the column names as keys.

    The text is Unicode unless you pass `encoding`. The delimiter and the decimal mark are detected, and titles
    above the header and blank rows are skipped. A row with too many or too few fields is refused, by its line. What
    you pass wins over detection.

    Args:
        file_path: The file or its URI. One whose name ends in .gz, .bz2, .xz or .zip is unpacked.
        delimiter: What stands between fields. If it is not passed, comma, tab, semicolon and bar are tried.
        include_if: Which rows to keep: a dict of the value or values that columns may have, a function whose
            parameters are named after columns, or an expression for `pandas.DataFrame.query`.
        fill_na: The value of missing cells, such as 0 or None, or a dict with one for some columns. The default
            leaves them NaN.
        **kwargs: Arguments of `pandas.read_csv`, such as `encoding`, `header`, `names`, `usecols` and `dtype`.

    Attributes:
        parent_path: The file's folder, to which paths in the file are usually relative.
    """

    def __init__(
        self,
        file_path: PathLike,
        delimiter: str = _DEFAULT_DELIMITER,
        include_if: Mapping[str, Any] | Callable[..., bool] | str | None = None,
        fill_na: Any = "pandas_default",
        **kwargs: Any,
    ) -> None:
        self.__fe_path__ = existing_file(file_path)
        self.parent_path, path = folder_of(self.__fe_path__), str(as_path(self.__fe_path__))
        if not isinstance(delimiter, _Unspecified):
            if "sep" in kwargs:
                raise TypeError("delimiter and sep mean the same. Pass one of them.")
            kwargs["sep"] = delimiter
        columns, self._lines = _read(self.__fe_path__, fill_na, kwargs)
        if include_if is not None:
            rows = np.flatnonzero(_included(include_if, columns, len(self._lines)))
            if not rows.size:
                first = {name: column.get(0) for name, column in columns.items()}
                raise DataError(f"include_if leaves {path} empty. Check values and types; the first row is {first}.")
            columns, self._lines = {name: column.select(rows) for name, column in columns.items()}, self._lines[rows]
        self._set_columns(columns, path)

    def __fe_describe__(self, index: int) -> str:
        return f"{as_path(self.__fe_path__)}, line {self._lines[self._source_rows(index)]}"


def _read(file: str, fill_na: Any, options: dict[str, Any]) -> tuple[dict[str, Column], np.ndarray]:
    from fe.dataset._csv_fields import Layout
    from fe.dataset._csv_layout import read_table
    from fe.dataset._csv_values import Parsed, Values, parse_columns, parse_text

    layout_names, value_names = ([field.name for field in dataclasses.fields(kind)] for kind in (Layout, Values))
    known = ["sep", *layout_names, *value_names, *_FOR_PANDAS]
    for name in sorted(options.keys() - set(known)):
        raise TypeError(f"CSVDataset does not take {name!r}.{did_you_mean(name, known)} It takes {', '.join(known)}.")
    table = read_table(file, Layout(options.pop("sep", None), **_pop(options, layout_names)))
    path = str(as_path(file))
    written = _pop(options, value_names)
    names, converted, texts, conversions = list(table.columns), {}, set(), {}
    if options:
        frame = _through_pandas(table, path, {**written, **options})
        names = list(frame.columns)
        for name in _chosen_by_user(frame, list(table.columns), options):
            if name in _named(options.get("converters"), list(table.columns)) or frame[name].dtype.kind != "O":
                converted[name] = Parsed(_from_series(frame[name]), frame[name].isna().to_numpy())
                conversions[name] = _conversion(name, table, options, frame[name].dtype.kind)
            else:
                texts.add(name)
    values = Values(**written)
    parsed: dict[str, Any] = {name: parse_text(name, table, values) for name in texts} | converted
    parsed |= parse_columns([name for name in names if name not in parsed], table, values, path)
    fills = _fills(fill_na, names)
    marks = {name: value for name, value in written.items() if name not in ("decimal", "thousands")}
    shown = next((one.notation for one in parsed.values() if one.notation), values.notation())
    columns = {}
    for name in names:
        column, missing, _ = parsed[name]
        filled = _filled(column, missing, fills[name]) if name in fills else column
        conversion = conversions.get(name)
        reading = (reading_of(filled) if missing.all() else column.reading or reading_of(column)) or Reading("object")
        columns[name] = filled.read_as(
            reading._replace(
                fill=(fills[name],) if name in fills else (),
                marks=marks,
                conversion={**written, **conversion} if conversion else {},
                notation=tuple(shown or ()),
                delimiter=table.delimiter,
            )
        )
    return columns, table.lines


def _conversion(name: str, table: "TextTable", options: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """The arguments by which pandas made values of this `kind` of a column, if it took more than a type."""
    from pandas.tseries.api import guess_datetime_format

    converters = options.get("converters") or {}
    by_name = dict(zip(_named(converters, list(table.columns)), converters.values(), strict=True))
    if name in by_name:
        return {"converters": {name: by_name[name]}}
    if kind == "M":  # pandas takes the format from the first row, so another file would get its own.
        first = next(filter(str.strip, table.columns[name].to_pylist()), "")
        written = options.get("date_format") or guess_datetime_format(first, bool(options.get("dayfirst")))
        return {"parse_dates": [name], "date_format": written, "dayfirst": options.get("dayfirst")}
    return {key: options[key] for key in ("true_values", "false_values") if key in options and kind == "b"}


def converted_column(name: str, table: "TextTable", path: str, options: dict[str, Any]) -> Column:
    """A column as pandas reads it with `options`."""
    series = _through_pandas(table._replace(columns={name: table.columns[name]}), path, options)[name]
    if "parse_dates" in options and series.dtype.kind != "M" and series.notna().any():
        raise DataError(f"{path}: column {name!r} does not hold dates of the format {options['date_format']}.")
    return _from_series(series)


def _pop(options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _through_pandas(table: "TextTable", path: str, options: dict[str, Any]) -> Any:
    """The table as pandas reads it once it is clean."""
    import pandas as pd
    import pyarrow.csv

    clean = io.BytesIO()
    pyarrow.csv.write_csv(pyarrow.table(table.columns), clean)
    clean.seek(0)
    for argument in ("dtype", "converters"):
        if isinstance(options.get(argument), Mapping):
            _check_columns(_named(options[argument], list(table.columns)), table.columns, argument)
    try:
        given = {name: value for name, value in options.items() if value is not None}
        return pd.read_csv(clean, skip_blank_lines=False, **given)
    except ValueError as error:
        raise DataError(f"{path} cannot be read with {options}: {error}") from error


def _named(columns: Any, names: list[str]) -> list[str]:
    """The columns that a list or a dict gives by name or by position."""
    if not isinstance(columns, Mapping | list | tuple):
        return []
    return [names[column] if isinstance(column, int) and column < len(names) else column for column in columns]


def _chosen_by_user(frame: Any, names: list[str], options: Mapping[str, Any]) -> list[str]:
    """The columns whose type the arguments decide."""
    if options.get("dtype") is not None and not isinstance(options["dtype"], Mapping):
        return list(frame.columns)
    named = {name for key in ("dtype", "converters", "parse_dates") for name in _named(options.get(key), names)}
    return [name for name in frame.columns if name in named or frame[name].dtype.kind == "b"]


def _from_series(series: Any) -> Column:
    column = to_column(series)
    if isinstance(column, ArrayColumn) and column.values.dtype in (np.int64, np.float64, np.bool_):
        return ArrayColumn(column.values, plain=True)
    return column


def _fills(fill_na: Any, names: list[str]) -> dict[str, Any]:
    """The value of missing cells, for each column that has one."""
    if hasattr(fill_na, "items"):  # A dict, or a Series such as `frame.mean()`.
        fills = dict(fill_na.items())
        _check_columns(list(fills), dict.fromkeys(names), "fill_na")
        return fills
    return {} if isinstance(fill_na, str) and fill_na == "pandas_default" else dict.fromkeys(names, fill_na)


def _filled(column: Column, missing: np.ndarray, fill: Any) -> Column:
    if not missing.any():
        return column
    if isinstance(column, ArrayColumn) and column.plain and type(fill) in (int, float) and not missing.all():
        return ArrayColumn(np.where(missing, fill, column.values), plain=True)
    cells = column.values if isinstance(column, ObjectColumn) else map(column.get, range(len(column)))
    return to_column([fill if empty else cell for cell, empty in zip(cells, missing.tolist(), strict=True)])


def _check_columns(names: list[str], columns: Mapping[str, Any], argument: str) -> None:
    for name in names:
        if name not in columns:
            raise ValueError(
                f"{argument} names {name!r}, but the columns are {list(columns)}.{did_you_mean(name, columns)}"
            )


def _included(include_if: Any, columns: Mapping[str, Column], total: int) -> np.ndarray:
    """For each row, whether it is kept."""

    def values(name: str) -> list[Any]:
        return [columns[name].get(row) for row in range(total)]

    if isinstance(include_if, Mapping):
        _check_columns(list(include_if), columns, "include_if")
        keep = np.ones(total, bool)
        for name, wanted in include_if.items():
            allowed = set(wanted.tolist() if np.ndim(wanted) and hasattr(wanted, "tolist") else to_list(wanted))
            allowed = {None} if wanted is None else allowed
            keep &= [value in allowed for value in values(name)]
        return keep
    if callable(include_if):
        names = list(inspect.signature(include_if).parameters)
        _check_columns(names, columns, "include_if")
        return np.array([bool(include_if(**{name: columns[name].get(row) for name in names})) for row in range(total)])
    if isinstance(include_if, str):
        import pandas as pd

        caller = user_frame()[0]
        frame = pd.DataFrame({name: values(name) for name in columns})
        kept = frame.query(include_if, local_dict=caller.f_locals, global_dict=caller.f_globals)
        return frame.index.isin(kept.index)
    raise TypeError(f"include_if takes a dict, a function or a query string, but got {include_if!r}.")
