"""Several data sets, end to end."""

import bisect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe.dataset._adapt import as_dataset, check_compatible
from fe.dataset._samples import is_indexed, keys_of, to_sample
from fe.dataset.dataset import FEDataset


class CombinedDataset(FEDataset):
    """The samples of several data sets, one data set after another. Splitting it leaves them as they are.

    Args:
        datasets: Data sets whose samples have the same keys: anything with `__len__` and `__getitem__`, or tables.
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        if isinstance(datasets, FEDataset | Mapping):
            raise TypeError("CombinedDataset takes a list of data sets, as in CombinedDataset([first, second]).")
        self._datasets = [as_dataset(dataset) for dataset in datasets]
        if not self._datasets:
            raise DataError("CombinedDataset was given no data sets, so it would be empty.")
        keys = [_keys_of(dataset, number) for number, dataset in enumerate(self._datasets)]
        for number, dataset in enumerate(self._datasets):
            if set(keys[number]) != set(keys[0]):
                raise DataError(
                    f"Combined data sets need the same keys, but the first has {keys[0]} and data set {number} has "
                    f"{keys[number]}."
                )
            for earlier in self._datasets[:number]:
                check_compatible(earlier, dataset, f"data set {number}")

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __getitem__(self, index: int) -> Any:
        dataset, position = self._locate(index)
        return dataset[position] if isinstance(dataset, FEDataset) else to_sample(dataset[position])

    def state_dict(self) -> dict[str, Any]:
        """The rows that splits left here and in each of the data sets."""
        parts = [dataset.state_dict() if isinstance(dataset, FEDataset) else {} for dataset in self._datasets]
        return {**super().state_dict(), "datasets": parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        if len(parts := state.get("datasets", ())) != len(self._datasets):
            raise DataError(f"The saved data set combined {len(parts)} data sets, but this has {len(self._datasets)}.")
        for dataset, part in zip(self._datasets, parts, strict=True):
            if isinstance(dataset, FEDataset):
                dataset.load_state_dict(part)
        super().load_state_dict(state)

    @property
    def __fe_class_labels__(self) -> dict[str, Any]:
        mappings = [getattr(dataset, "__fe_class_labels__", None) or {} for dataset in self._datasets]
        return {name: label for mapping in mappings for name, label in mapping.items()}

    @property
    def _numbered_itself(self) -> bool:
        return any(getattr(dataset, "_numbered_itself", False) for dataset in self._datasets)

    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self._datasets))]

    def _locate(self, index: int) -> tuple[Any, int]:
        position, starts = self._position(index), self._starts()
        number = bisect.bisect_right(starts, position) - 1
        return self._datasets[number], position - starts[number]

    def __fe_describe__(self, index: int) -> str:
        dataset, position = self._locate(index)
        return dataset.__fe_describe__(position) if isinstance(dataset, FEDataset) else ""

    def __fe_take__(self, indices: np.ndarray, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
        if type(self).__getitem__ is not CombinedDataset.__getitem__ or not len(indices):
            return None
        keys, starts = None if keys is None else list(keys), self._starts()
        owners = np.searchsorted(starts, indices, "right") - 1
        batches = []
        for number in np.unique(owners):
            dataset, rows = self._datasets[number], indices[owners == number] - starts[number]
            if not isinstance(dataset, FEDataset) or (batch := dataset.__fe_take__(rows, keys)) is None:
                return None
            batches.append(batch)
        order = np.argsort(np.argsort(owners, kind="stable"))
        return {key: _joined([batch[key] for batch in batches], order) for key in batches[0]}


def _joined(pieces: list[Any], order: np.ndarray) -> np.ndarray | list[Any]:
    forms = {(piece.shape[1:], piece.dtype) if isinstance(piece, np.ndarray) else None for piece in pieces}
    if len(forms) == 1 and None not in forms:
        return np.concatenate(pieces)[order]
    values = [value for piece in pieces for value in piece]
    return [values[place] for place in order]


def _keys_of(dataset: Any, number: int) -> list[str]:
    if not is_indexed(dataset):
        raise TypeError(f"Data set {number} is a {type(dataset).__name__}, which lacks __len__ or __getitem__.")
    if not len(dataset):
        raise DataError(f"Data set {number} is empty.")
    return keys_of(dataset)
