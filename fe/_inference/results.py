"""What `predict` returns."""

import csv
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, did_you_mean
from fe._core.files import Location, PathLike, as_path, atomic_path
from fe._core.keys import Keys, parse_keys
from fe._core.spreadsheet import inert
from fe._inference.rows import concatenated
from fe._inference.volumes import Case, write_volumes
from fe.op.numpyop._block import objects


class Predictions(Mapping[str, np.ndarray]):
    """An array for each key, with a row for each sample, in the order of the data.

    Where the shape of a key differs between samples, its array holds one array for each.

    Attributes:
        class_names: The name of each class, or None if they are not known.
    """

    def __init__(
        self,
        values: Mapping[str, np.ndarray],
        class_names: Sequence[str] | None = None,
        kept: Sequence[str] = (),
        cases: Sequence[Case] = (),
    ) -> None:
        self._values, self._kept, self._cases = dict(values), kept, cases
        self.class_names = None if class_names is None else list(class_names)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._values:
            raise KeyError(f"The predictions have {list(self)}, but not {key!r}.{did_you_mean(key, self)}")
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Predictions({', '.join(f'{key}: {v.dtype}{list(v.shape)}' for key, v in self._values.items())})"

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each sample.

        A vector gets a column for each entry: `y_pred_0`, `y_pred_1`. If it has one for each of `class_names`, they
        are called `y_pred_cat`, `y_pred_dog`, and `y_pred` names the class of the largest, or the classes that
        `y_pred_decision` holds, as in "cat|dog". Larger values stay arrays.
        """
        import pandas as pd

        return pd.DataFrame(self._columns())

    def to_csv(self, path: PathLike) -> Location:
        """Write the columns of `to_pandas` as UTF-8, and return the path.

        Text that a spreadsheet would take for a formula is put behind an apostrophe.
        """
        return write_csv([self], path)

    def to_volumes(self, folder: PathLike, keys: Keys = None) -> list[Location]:
        """Write a file for each case and key, on the grid of the file that ReadVolume read, and return the paths.

        `liver/a.nii` gives `liver/a_<key>.nii.gz`, as a DICOM series does, and NRRD gives NRRD. Floats are
        interpolated, and whole numbers are taken from the nearest voxel. A file that exists is never replaced.

        Args:
            folder: The folder or URI.
            keys: By default, all that have a value for each voxel.
        """
        if not self._cases:
            raise DataError(
                "These predictions were not made from files that ReadVolume read, so they have no geometry."
            )
        wanted = parse_keys(keys, "keys")
        columns = {key: self[key] for key in wanted or self if wanted or key not in self._kept}
        rows = ((case, {key: column[row] for key, column in columns.items()}) for row, case in enumerate(self._cases))
        return list(write_volumes(rows, as_path(folder), strict=bool(wanted)))

    def _columns(self) -> dict[str, np.ndarray]:
        pairs = [pair for key, value in self._values.items() for pair in self._columns_of(key, value)]
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DataError(f"Two keys would both make the column {twice!r}. Rename one, or leave it out of `keys`.")
        return dict(pairs)

    def _columns_of(self, key: str, value: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        if value.dtype.kind in "OS" and value.size and isinstance(value.flat[0], bytes):  # TensorFlow's text.
            value = np.char.decode(value.astype("S"), "utf-8", "replace")
        sizes = [size for size in value.shape[1:] if size != 1]
        if not sizes:
            yield key, value.reshape(len(value))
        elif len(sizes) > 1:
            yield key, objects(list(value))
        else:
            value = value.reshape(len(value), sizes[0])
            names: Sequence[Any] = range(sizes[0])
            if len(self.class_names or ()) == sizes[0] and value.dtype.kind == "f" and key not in self._kept:
                names = self.class_names or ()
                classes = self._values.get(f"{key}_decision", value.argmax(1)).reshape(len(value), -1)
                if classes.shape == value.shape:
                    yield key, np.array(["|".join(np.array(names)[row == 1]) for row in classes])
                else:
                    yield key, np.where(np.isnan(value).any(1), "", np.array(names)[classes[:, 0].astype(int)])
            yield from ((f"{key}_{name}", value[:, place]) for place, name in enumerate(names))


def stacked(column: Any) -> np.ndarray:
    """The values of some samples as one array, which holds arrays if their shapes differ."""
    if isinstance(column, np.ndarray):
        return column
    try:
        array = np.array(column)
    except ValueError:
        return objects(list(column))
    kind = {"U": str, "f": float | np.floating}.get(array.dtype.kind)
    mixed = kind and array.ndim == 1 and not all(isinstance(item, kind) for item in column)  # type: ignore[arg-type]
    return objects(list(column)) if mixed else array


def join(parts: Sequence[Predictions]) -> Predictions:
    """The predictions of several batches as one."""
    values = {key: concatenated([part[key] for part in parts]) for key in parts[0]}
    return Predictions(values, parts[0].class_names, parts[0]._kept, [case for part in parts for case in part._cases])


def write_csv(parts: Iterable[Predictions], path: PathLike | Location) -> Location:
    """Write predictions batch by batch. The file appears only once it is whole."""
    path = as_path(path)
    header = None
    with atomic_path(path) as temporary, open(temporary, "w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        for part in parts:
            columns = part._columns()
            for name, column in columns.items():
                if column.dtype.kind == "O" and any(np.size(cell) != 1 for cell in column):
                    raise DataError(
                        f"{name!r} holds an array for each sample, which does not fit in a table. Choose others with "
                        "`keys`, or save it as an array, as `fe predict --out FILE.npz` does."
                    )
            if header is None:
                header = list(columns)
                writer.writerow(map(inert, header))
            if list(columns) != header:
                raise DataError("The shapes of the predictions vary between batches, so they do not fit in a table.")
            cells = ([inert(_text(cell, name in part._kept)) for cell in column] for name, column in columns.items())
            writer.writerows(zip(*cells, strict=True))
    return path


def _text(cell: Any, is_kept: bool = False) -> str:
    """A cell as text. What was blank in the data is blank again."""
    return "" if cell is None or (is_kept and isinstance(cell, float | np.floating) and np.isnan(cell)) else str(cell)


def write(parts: Iterable[Predictions], path: Location) -> None:
    """Write predictions as CSV, Parquet or `.npz`, by the ending of `path`."""
    if path.suffix.lower() == ".csv":
        write_csv(parts, path)
        return
    whole = join(list(parts))
    with atomic_path(path) as temporary:
        if path.suffix.lower() == ".parquet":
            frame = whole.to_pandas()
            for name in frame.columns[frame.dtypes == "O"]:  # Arrow takes nested lists, but no array of several axes.
                frame[name] = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in frame[name]]
            frame.to_parquet(temporary, index=False)
            return
        with zipfile.ZipFile(temporary, "w") as archive:  # np.savez takes no array that is called "file".
            for name, array in (pair for key, value in whole.items() for pair in _plain_arrays(key, value)):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _plain_arrays(key: str, value: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Arrays that need no pickle. Where the samples differ in shape, each has its own, such as `mask/0`."""
    if value.dtype.kind not in "OT":
        yield key, value
    elif any(isinstance(row, np.ndarray) for row in value.flat):
        for number, row in enumerate(value):
            yield from _plain_arrays(f"{key}/{number}", np.asarray(row))
    else:
        yield key, np.array([_text(cell) for cell in value.flat], str).reshape(value.shape)
