"""Data sets whose samples are the paths of the files in a folder."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count, did_you_mean, warn
from fe._core.files import PathLike, as_path
from fe._core.secrets import mask_text
from fe.dataset._columns import factorize, to_column
from fe.dataset._files import list_files
from fe.dataset._summary import DatasetSummary
from fe.dataset.dataset import FEDataset, InMemoryDataset


class _PathDataset(InMemoryDataset):
    _path_key: str

    def __fe_describe__(self, index: int) -> str:
        return mask_text(str(self._columns[self._path_key].get(self._rows_of(self._path_key, index))))


class DirDataset(_PathDataset):
    """A sample for each file in a folder, in sorted order. Hidden files and the likes of `Thumbs.db` are skipped.

    Args:
        root_dir: The folder, or its URI.
        data_key: The key of the file's absolute path or URI.
        file_extension: Keep only files with this ending, or one of these, in upper or lower case.
        recursive_search: Whether to look in subfolders too.
    """

    def __init__(
        self,
        root_dir: PathLike,
        data_key: str = "x",
        file_extension: str | Iterable[str] | None = None,
        recursive_search: bool = True,
    ) -> None:
        _, folders = list_files(root_dir, file_extension, recursive_search)
        self._path_key = data_key
        self._set_columns({data_key: [path for paths in folders.values() for path in paths]})


class LabeledDirDataset(_PathDataset):
    """A sample for each file, labelled by its folder: `root_dir/cat/1.jpg`, `root_dir/dog/2.jpg`.

    Each folder that holds files is a class, named by its path under `root_dir`, such as `"cat"` or `"bird/owl"`.
    Hidden files and the likes of `Thumbs.db` are skipped.

    Args:
        root_dir: The folder that holds the class folders, or its URI.
        data_key: The key of the file's absolute path or URI.
        label_key: The key of its label.
        label_mapping: The label of each class. A folder that is not listed takes the label of one that holds it.
            By default the classes are numbered from 0 in sorted order.
        file_extension: Keep only files with this ending, or one of these, in upper or lower case.

    Attributes:
        mapping: The label of each class. Pass the training set's as the `label_mapping` of the others.
    """

    def __init__(
        self,
        root_dir: PathLike,
        data_key: str = "x",
        label_key: str = "y",
        label_mapping: Mapping[str, Any] | None = None,
        file_extension: str | Iterable[str] | None = None,
    ) -> None:
        _check_distinct(data_key=data_key, label_key=label_key)
        paths, labels, self.mapping = _read_classes(root_dir, label_mapping, file_extension)
        self._path_key = data_key
        self._numbered_itself = label_mapping is None
        self.__fe_class_labels__, self.__fe_label_key__ = self.mapping, label_key
        self._set_columns({data_key: paths, label_key: labels})

    def summary(self) -> DatasetSummary:
        """The size, the keys, each class's name and count, and the split history."""
        return dataclasses.replace(super().summary(), class_names=dict(self.mapping))


class SiameseDirDataset(FEDataset):
    """Pairs of files from class folders, labelled 1 if they are of one class and 0 if not.

    Sample `i` has the `i`th file on the left, and on the right another one, drawn with `np.random` at each access.
    `split` moves whole classes, so its fractions, counts and indices refer to classes.

    Args:
        root_dir: The folder that holds the class folders, as for `LabeledDirDataset`.
        data_key_left: The key of the first path.
        data_key_right: The key of the second path.
        label_key: The key that says whether they match.
        percent_matching_data: The share of pairs that match, from 0 to 1. A file that is alone in its class is
            matched with itself.
        label_mapping: The label of each class. Folders with equal labels count as one class.
        file_extension: Keep only files with this ending, or one of these, in upper or lower case.

    Attributes:
        mapping: The label of each class.
    """

    def __init__(
        self,
        root_dir: PathLike,
        data_key_left: str = "x_a",
        data_key_right: str = "x_b",
        label_key: str = "y",
        percent_matching_data: float = 0.5,
        label_mapping: Mapping[str, Any] | None = None,
        file_extension: str | Iterable[str] | None = None,
    ) -> None:
        _check_distinct(data_key_left=data_key_left, data_key_right=data_key_right, label_key=label_key)
        if not 0 <= percent_matching_data <= 1:
            raise ValueError(f"percent_matching_data is a share from 0 to 1, but got {percent_matching_data}.")
        paths, labels, self.mapping = _read_classes(root_dir, label_mapping, file_extension)
        classes = factorize(labels)[1]
        self._pair_keys = [data_key_left, data_key_right, label_key]
        self._matching = percent_matching_data
        self._paths = to_column([paths[row] for row in np.argsort(classes, kind="stable")])
        self._class_sizes = np.bincount(classes)
        self._class_starts = np.cumsum(self._class_sizes) - self._class_sizes
        self._reselect(None)
        self._check_classes(len(self._class_sizes))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        position = self._position(index)
        start, end = self._span(int(np.searchsorted(self._ends, position, "right")))
        if match := np.random.random() < self._matching:
            partner = self._classmate(position, start, end)
        else:
            partner = np.random.randint(len(self) - (end - start))
            partner += (end - start) * (partner >= start)
        return dict(
            zip(
                self._pair_keys,
                [self.__fe_describe__(position), self.__fe_describe__(partner), int(match)],
                strict=True,
            )
        )

    def one_shot_trial(self, n: int) -> tuple[list[str], list[str]]:
        """Draw an n-way test: one file `n` times over, and `n` files of distinct classes, of which the first matches.

        Args:
            n: The number of classes to choose among.
        """
        if check_count("n", n, 2) > len(self._ends):
            raise ValueError(f"A trial of {n} classes was asked for, but the data set has {len(self._ends)}.")
        spans = [self._span(number) for number in np.random.choice(len(self._ends), n, replace=False)]
        query, *others = [np.random.randint(start, end) for start, end in spans]
        return [self.__fe_describe__(query)] * n, list(
            map(self.__fe_describe__, [self._classmate(query, *spans[0]), *others])
        )

    def summary(self) -> DatasetSummary:
        """The size, the keys, the classes' names and the split history."""
        return dataclasses.replace(super().summary(), class_names=dict(self.mapping))

    def _span(self, number: int) -> tuple[int, int]:
        """Where the samples of a class begin and end."""
        return int(self._ends[number - 1]) if number else 0, int(self._ends[number])

    @staticmethod
    def _classmate(position: int, start: int, end: int) -> int:
        return start + (position - start + np.random.randint(1, max(end - start, 2))) % (end - start)

    def __fe_describe__(self, index: int) -> str:
        number = int(np.searchsorted(self._ends, index, "right"))
        return self._paths.get(self._class_starts[self._source_rows(number)] + index - self._span(number)[0])

    def _split_units(self) -> int:
        return len(self._ends)

    def _codes_of(self, key: str | None, argument: str) -> None:
        if key is not None:
            raise ValueError(f"A SiameseDirDataset is split by whole classes, so {argument} does not apply.")

    def _check_classes(self, count: int) -> None:
        if count < 2 and self._matching < 1:
            raise DataError("Pairs that do not match need two classes, but a SiameseDirDataset would have only one.")

    def _check_parts(self, parts: list[np.ndarray]) -> None:
        self._check_classes(min(map(len, parts)))

    def _narrow(self, positions: np.ndarray) -> None:
        self._reselect(self._source_rows(positions))

    def _reselect(self, rows: np.ndarray | None) -> None:
        self._kept_rows = rows
        self._ends = np.cumsum(self._class_sizes if rows is None else self._class_sizes[rows])


def _check_distinct(**keys: str) -> None:
    if len(set(keys.values())) < len(keys):
        raise ValueError(f"Each key needs its own name, but got {keys}.")


def _class_name(folder: str) -> str:
    """One spelling for a folder on every system: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", folder).replace("\\", "/").strip("/")


def _read_classes(
    root_dir: PathLike, label_mapping: Mapping[str, Any] | None, file_extension: str | Iterable[str] | None
) -> tuple[list[str], list[Any], dict[str, Any]]:
    """The paths, the label of each, and the label of each class."""
    root, folders = as_path(root_dir).absolute(), list_files(root_dir, file_extension)[1]
    if loose := folders.pop("", None):
        if not folders:
            raise DataError(
                f"{root} holds files but no class folders. Put each class in a folder of its own, or use DirDataset "
                "for files without labels."
            )
        warn(f"Files that are in no class folder were left out: {len(loose)} in all, such as {as_path(loose[0])}.")
    if label_mapping is None:
        mapping = {name: label for label, name in enumerate(sorted(set(map(_class_name, folders))))}
    elif isinstance(label_mapping, Mapping):
        mapping = {_class_name(str(name)): label for name, label in label_mapping.items()}
    else:
        raise TypeError(f"label_mapping is a dict such as {{'cat': 0, 'dog': 1}}, but got {label_mapping!r}.")
    paths: list[str] = []
    labels: list[Any] = []
    for folder, files in folders.items():
        name = _class_name(folder)
        while name and name not in mapping:
            name = name.rpartition("/")[0]
        if not name:
            raise DataError(
                f"label_mapping has no label for the folder {folder!r} in {root}.{did_you_mean(folder, mapping)} "
                "Give it one, or move the folder away."
            )
        paths += files
        labels += [mapping[name]] * len(files)
    return paths, labels, mapping
