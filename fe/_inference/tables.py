"""Match a table with the one that the model was trained on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.files import locate
from fe._inference.examples import Schema
from fe._inference.results import stacked
from fe.dataset import NumpyDataset, ParquetDataset
from fe.dataset._columns import Reading, are_names
from fe.dataset._reading import Readings, conformed, vector_of
from fe.dataset._samples import keys_of
from fe.dataset.numpy_dataset import columns_of
from fe.dataset.table_dataset import read_parquet
from fe.op.numpyop._block import objects
from fe.op.numpyop.volume.read import find_volume

Written = dict[str, np.ndarray]
"""Columns as the data has them, before any was converted, filled or completed."""


@dataclass
class Expected:
    """What the ops expect of the data.

    Attributes:
        roots: The keys that they need from it.
        images: The keys whose files a ReadImage opens.
        schema: Gives the shapes and dtypes of the training data's keys, as far as those are known.
        readings: How the training data's columns were read, for the keys that bear on the predictions.
        takes: Whether a key bears on the predictions.
        volumes: The keys whose files or folders a ReadVolume opens.
    """

    roots: Sequence[str]
    images: Sequence[str]
    schema: Callable[[], Schema]
    readings: Readings
    takes: Callable[[str], bool]
    volumes: Sequence[str] = ()

    def only_key(self, what: str) -> str:
        """The key of data that comes without one."""
        if len(self.roots) != 1:
            example = ", ".join(f"{key!r}: ..." for key in self.roots or ["x"])
            raise DataError(f"{what} fills one key, but the ops read {list(self.roots)}. Pass a dict: {{{example}}}.")
        return self.roots[0]


def open_csv(path: str, expected: Expected, keep: Sequence[str]) -> tuple[Any, Written]:
    """A CSV file as a data set, and its columns `keep`."""
    from fe.dataset._csv_like import CSVLike

    def inferred(names: Sequence[str]) -> list[str]:
        in_order = _key_by_position(names, expected) is not None
        return [name for name in names if expected.takes(name) or (in_order and name not in keep)]

    single = {key: spec for key, spec in expected.schema().items() if not spec["shape"] and key in expected.roots}
    readings = {key: Reading("str") for key, spec in single.items() if spec["dtype"] == "str"}
    table = CSVLike(path, {**readings, **expected.readings}, inferred)
    written = {key: table.as_written(key) for key in keep if key in keys_of(table)}
    _complete_paths(table, expected)
    return _matched(table, expected, keep), written


def open_parquet(path: str, expected: Expected, keep: Sequence[str]) -> tuple[Any, Written]:
    """A Parquet file as a data set, and its columns `keep`."""
    table = ParquetDataset(path)
    kept = [key for key in keep if key in keys_of(table)]
    written = _as_written(table, read_parquet(path, kept), keep) if kept else {}
    _complete_paths(table, expected)
    return _matched(table, expected, keep), written


def open_table(data: Any, expected: Expected, keep: Sequence[str]) -> tuple[Any, Written]:
    """A DataFrame or an Arrow table as a data set, and its columns `keep`."""
    table = NumpyDataset(data)
    return _matched(table, expected, keep), _as_written(table, data, keep)


def open_dataset(dataset: Any, expected: Expected, keep: Sequence[str]) -> tuple[Any, Written]:
    """A data set in the form of the training's, and those of its columns `keep` that this may have changed."""
    matched = conformed(dataset, expected.readings)
    changed = (
        [] if matched is dataset else [key for key in keep if key in expected.readings and key in keys_of(dataset)]
    )
    return matched, {key: stacked(dataset[key]) for key in changed}


def _as_written(table: NumpyDataset | ParquetDataset, data: Any, keep: Sequence[str]) -> Written:
    """Whole numbers stay whole beside blanks, which are None."""
    written = {}
    for key, column in columns_of(data).items():
        if key not in keep:
            continue
        if getattr(column, "null_count", 0):
            written[key] = objects(column.to_pylist())
        elif getattr(column, "hasnans", False) and column.dtype.kind != "f":
            written[key] = objects([None if blank else cell for cell, blank in zip(column, column.isna(), strict=True)])
        else:
            written[key] = stacked(table[key])
    return written


def _key_by_position(names: Sequence[str], expected: Expected) -> str | None:
    """The only input, if it is a vector that a table with these columns must make up from left to right."""
    if len(expected.roots) != 1 or (key := expected.roots[0]) in names:
        return None
    if key in expected.readings and expected.readings[key].parts and are_names(names):
        return None
    spec = expected.schema().get(key)
    return key if spec and len(spec["shape"]) == 1 and spec["shape"][0] and spec["dtype"] != "str" else None


def _matched(table: Any, expected: Expected, keep: Sequence[str]) -> Any:
    """The table, with each vector that the ops need made of its columns: by name if those are known."""
    names = keys_of(table)
    if key := _key_by_position(names, expected):
        features, spec = tuple(name for name in names if name not in keep), expected.schema()[key]
        if len(features) != spec["shape"][0]:
            raise DataError(
                f"The table has no column {key!r}, so its columns are to make up that input, which has "
                f"{spec['shape'][0]} entries. But it has {len(features)}: {list(features)}. Name those that are no "
                "input, such as an id or the label, in `keep`."
            )
        reading = Reading(spec["dtype"], parts=features)
        table[key] = vector_of(table, key, reading).read_as(reading if are_names(features) else None)
        return table
    for key, reading in expected.readings.items():
        if reading.parts and key in expected.roots and key not in names:
            table[key] = vector_of(table, key, reading)
    return conformed(table, expected.readings)


def _complete_paths(table: Any, expected: Expected) -> None:
    """Start the table's image paths from its own folder, if the images are there."""
    for key in {*expected.images, *expected.volumes}.intersection(keys_of(table)):
        names, folder = table[key], table.parent_path
        found = [
            find_volume(str(name), folder) if key in expected.volumes else locate(str(name), [folder]) for name in names
        ]
        if any(found):
            table[key] = [path or os.path.join(folder, str(name)) for path, name in zip(found, names, strict=True)]
