"""Turn whatever a user hands to `predict` into data sets that can be read by index."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe._core.files import as_path, is_uri, local_copy
from fe._core.integrity import is_valid_file
from fe._data.entry import DataEntry, rows_in_order
from fe._inference.examples import rows_of
from fe._inference.tables import Expected, Written, open_csv, open_dataset, open_parquet, open_table
from fe._inference.volumes import volumes_in
from fe.backend._dispatch import framework_name, to_number
from fe.dataset import GeneratorDataset, InMemoryDataset, NumpyDataset
from fe.dataset._composed import Grouped
from fe.dataset._files import existing_path, folder_of, list_files
from fe.dataset._samples import is_indexed, is_source, to_sample
from fe.dataset.numpy_dataset import is_table
from fe.op.numpyop._block import own
from fe.op.numpyop.univariate._decode import looks_like_image

FILE = "file"
"""The key that names each file of a folder."""

_IMAGES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif"),
    *(".heic", ".heif", ".jxl", ".dcm", ".dicom", ".nii", ".nii.gz", ".exr", ".tga", ".psd"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
)
"""The endings of images. Those that ReadImage cannot read are here too, so that it refuses them by name."""
_TEXT_TABLES = {".csv", ".tsv"}


@dataclass
class Opened:
    """Data that is ready to be read.

    Attributes:
        parts: Data sets, in order: one, or one for each batch of a stream.
        from_files: The key that holds the paths of a folder's files, if that is what the data is.
        as_written: Columns to keep, as the data has them.
    """

    parts: Iterator[Any]
    from_files: str | None = None
    as_written: Written = field(default_factory=dict)


def open_data(data: Any, expected: Expected, keep: Sequence[str], batch_size: int) -> Opened:
    """Open `data`, in any form that `Estimator.predict` takes."""
    if isinstance(data, str | os.PathLike):
        path = existing_path(data)
        place = as_path(path)
        suffixes = Path(place.name.lower()).suffixes[-2:] if place.is_file() else []
        if _TEXT_TABLES.intersection(suffixes) or suffixes[-1:] in ([".parquet"], [".pq"]):
            reader = open_csv if _TEXT_TABLES.intersection(suffixes) else open_parquet
            return _whole(*reader(path, expected, keep))
        if suffixes[-1:] not in ([".npy"], [".npz"]):
            key = expected.only_key("A folder or a file")
            return Opened(iter([_from_files(path, key, expected)]), key)
        data = _load_arrays(path)
    if is_table(data):
        return _whole(*open_table(data, expected, keep))
    if _is_column(data):
        data = {expected.only_key("An array or a list"): data}
    if isinstance(data, Mapping):
        return _whole(*open_dataset(_from_columns(data, expected), expected, keep))
    if isinstance(data, Grouped):
        raise TypeError(f"A {type(data).__name__} mixes data sets, so its rows have no order. Predict each of them.")
    if is_source(data) and not is_indexed(data):
        data = rows_in_order(data, batch_size)
    if not (hasattr(data, "__getitem__") or isinstance(data, Iterable)):
        raise TypeError(f"data takes an array, a dict, a table, a data set or a path, but got a {type(data).__name__}.")
    source = DataEntry(data, "data")
    if not source.stream:
        return _whole(*open_dataset(_as_table(source.dataset, expected), expected, keep))
    items = (data[index] for index in range(len(data))) if isinstance(data, GeneratorDataset) else data
    parts = _in_lists(_samples_of(items, source.in_batches, expected), batch_size)
    return Opened(open_dataset(_as_table(part, expected), expected, ())[0] for part in parts)


def _whole(dataset: Any, as_written: Written) -> Opened:
    return Opened(iter([dataset]), as_written=as_written)


def _as_table(samples: Any, expected: Expected) -> Any:
    """A list of dicts as columns, if the training's columns had names or fills that it must follow."""
    follows = any(reading.parts or reading.fill for reading in expected.readings.values())
    return (
        InMemoryDataset(samples)
        if follows and isinstance(samples, list) and isinstance(samples[0], Mapping)
        else samples
    )


def _is_column(data: Any) -> bool:
    if isinstance(data, list | tuple):
        pairs = bool(data) and isinstance(data[0], tuple) and len(data[0]) == 2 and hasattr(data[0][0], "shape")
        return not (pairs or (data and isinstance(data[0], Mapping)))
    return hasattr(data, "__array__") and hasattr(data, "shape")


def _from_columns(columns: Mapping[str, Any], expected: Expected) -> NumpyDataset:
    for key, column in columns.items():
        shape = tuple(getattr(column, "shape", (1,)))
        known = expected.schema().get(key, {}).get("shape") if key in expected.roots else None
        if isinstance(column, str | int | float) or not shape or (hasattr(column, "shape") and list(shape) == known):
            raise DataError(
                f"{key!r} looks like one sample, but predict takes several, along a first axis. "
                f"Put it in a list: {{{key!r}: [sample]}}."
            )
    if not columns or not all(len(column) for column in columns.values()):
        raise DataError("The data is empty, so there is nothing to predict.")
    return NumpyDataset({key: to_number(c) if framework_name(c) else c for key, c in columns.items()})


def _from_files(path: str, key: str, expected: Expected) -> NumpyDataset:
    root, paths = folder_of(path), [path]
    if key in expected.volumes:
        root, paths = volumes_in(path)
    elif as_path(path).is_dir():
        root, folders = list_files(path, None)
        paths = [file for files in folders.values() for file in files]
        if key in expected.images or expected.schema().get(key, {}).get("dtype", "str") != "str":
            is_image = {file: file.lower().endswith(_IMAGES) or _starts_as_image(file) for file in paths}
            paths, others = ([file for file in paths if is_image[file] is wanted] for wanted in (True, False))
            if not paths:
                raise DataError(f"{as_path(root)} has no images, only files such as {as_path(others[0]).name}.")
            if others:
                warn(f"Files that are not images were left out: {len(others)} in all, such as {as_path(others[0])}.")
    return NumpyDataset({FILE: [_name_under(root, file) for file in paths], key: paths})


def _starts_as_image(path: str) -> bool:
    with local_copy(path) as file:
        return looks_like_image(str(file))


def _name_under(root: str, path: str) -> str:
    if is_uri(path):
        return path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else as_path(path).name
    return Path(path).relative_to(root).as_posix()


def _load_arrays(path: str) -> Any:
    try:
        with local_copy(path) as file:
            if not is_valid_file(file):
                raise ValueError("it is empty or cut short")
            loaded = np.load(file, mmap_mode=None if is_uri(path) else "r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                return loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded)
    except ValueError as error:
        raise DataError(f"{as_path(path)} cannot be read as arrays of numbers or text: {error}.") from None


def _samples_of(items: Iterable[Any], in_batches: bool, expected: Expected) -> Iterator[dict[str, Any]]:
    for item in items:
        if not isinstance(item, Mapping | tuple | list):
            item = {expected.only_key("A stream of arrays"): item}
        sample = own(to_sample(item))  # A generator may fill one array again and again.
        yield from rows_of(sample) if in_batches else [sample]


def _in_lists(samples: Iterator[dict[str, Any]], size: int) -> Iterator[list[dict[str, Any]]]:
    while part := list(itertools.islice(samples, size)):
        yield part
