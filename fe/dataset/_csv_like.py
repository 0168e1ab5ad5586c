"""A CSV file that is read as the training data was."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.files import as_path
from fe.dataset._columns import Column, Reading
from fe.dataset._csv_fields import Layout
from fe.dataset._csv_layout import NUMBER, TextTable, read_table
from fe.dataset._csv_values import Notation, Values, parse_columns, parse_text
from fe.dataset._files import folder_of
from fe.dataset._reading import Readings
from fe.dataset.csv_dataset import CSVDataset, converted_column


class CSVLike(CSVDataset):
    """A CSV file whose columns take their types from `readings`, and not from their rows.

    Args:
        path: The file.
        readings: How to read the columns that are known.
        inferred: Given the file's columns, those whose types are to be worked out if unknown. The others are text.
        layout: How the file is laid out, as far as that is known.
    """

    def __init__(
        self,
        path: str,
        readings: Readings,
        inferred: Callable[[Sequence[str]], Collection[str]],
        layout: Layout | None = None,
    ) -> None:
        self.__fe_path__, self.parent_path = path, folder_of(path)
        known = {name: Reading(whole.dtype) for whole in readings.values() for name in whole.parts}
        known |= {name: reading for name, reading in readings.items() if not reading.parts}
        layout = layout or Layout()
        if layout.header == "infer" and layout.names is None and any(map(NUMBER.fullmatch, known)):
            layout = replace(layout, header=0)
        table, path = read_table(path, layout), str(as_path(path))
        self._lines, self._texts = table.lines, table.columns
        columns = {name: _read(name, known[name], table, path) for name in table.columns if name in known}
        unsettled = [name for name, column in columns.items() if column is None]
        unknown = [name for name in inferred(list(table.columns)) if name not in columns]
        options = [_values(known[name]) for name in unsettled] + [Values()]
        parsed = parse_columns([*unsettled, *unknown], table, options[0], path, numbers=unsettled)
        columns |= {name: column.column for name, column in parsed.items()}
        others = {name: parse_text(name, table, Values()).column for name in table.columns if name not in columns}
        self._set_columns({name: (columns | others)[name] for name in table.columns}, path)

    def as_written(self, name: str) -> np.ndarray:
        """A column as text, or as numbers if each of those is spelt as Python spells it."""
        texts = self._texts[name].to_pylist()
        for kind in (int, float):
            with suppress(ValueError, OverflowError):
                values = np.array(list(map(kind, texts)), kind)
                if list(map(str, values.tolist())) == texts and np.isfinite(values).all():
                    return values
        return np.array(texts, str if max(map(len, texts)) <= 256 else object)  # `str` gives each the greatest width.


def _values(reading: Reading) -> Values:
    return Values(**reading.marks)


def _read(name: str, reading: Reading, table: TextTable, path: str) -> Column | None:
    """The column, or None if it holds numbers whose decimal mark only this file can tell."""
    if reading.conversion:
        return converted_column(name, table, path, {**reading.marks, **reading.conversion})
    if reading.dtype in ("str", "object"):
        return parse_text(name, table, _values(reading)).column
    if not reading.notation or reading.delimiter != table.delimiter:
        return None
    notation: Any = Notation(*reading.notation)
    return parse_columns([name], table, _values(reading), path, numbers=[name], notation=notation)[name].column
