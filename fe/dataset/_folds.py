"""Cut a data set into the folds of a cross-validation."""

import copy
from typing import Any, TypeVar

import numpy as np

from fe._core.errors import DataError, check_count
from fe.dataset._columns import factorize
from fe.dataset._composed import ExtendDataset, Grouped
from fe.dataset._split import deal
from fe.dataset._stream import GeneratorDataset
from fe.dataset.dataset import FEDataset

Kind = TypeVar("Kind", bound=FEDataset)


def make_folds(
    dataset: Kind, count: int, seed: int | None, stratify: str | None, group: str | None
) -> list[tuple[Kind, Kind]]:
    """See `FEDataset.folds`."""
    count, seed = check_count("count", count, 2), 0 if seed is None else check_count("seed", seed, 0)
    members = _members(dataset)
    sizes = [member._split_units() for member in members]
    if min(sizes) < count:
        raise DataError(f"{count} folds need at least {count} samples, but there are {min(sizes)}. Ask for fewer.")
    dealt = deal(count, seed, _classes(members, stratify), _groups(members, group))
    folds = dict(zip(map(id, members), np.split(dealt, np.cumsum(sizes)[:-1]), strict=True))
    for member in members:
        parts = [np.flatnonzero(folds[id(member)] == number) for number in range(count)]
        if not all(map(len, parts)):
            raise DataError(
                f"The key {group!r} has too few distinct values to give each of the {count} folds one. "
                "Group by a finer key, or ask for fewer folds."
            )
        member._check_parts(parts)

    def side(whole: Any, number: int, held_out: bool, made: dict[int, Any]) -> Any:
        if id(whole) in made:
            return made[id(whole)]
        part = made[id(whole)] = copy.copy(whole)
        if isinstance(whole, Grouped):
            part.datasets = [side(inner, number, held_out, made) for inner in whole.datasets]
            return part
        rows = np.flatnonzero((folds[id(whole)] == number) == held_out)
        part._narrow(rows)
        record = {"fractions": [f"fold {number + 1} of {count}"], "folds": count, "fold": number, "seed": seed}
        record |= {"stratify": stratify, "group": group, "parent_size": len(folds[id(whole)]), "size": len(rows)}
        part._splits = [*whole._splits, {**record, "part": 0 if held_out else None}]
        return part

    return [(side(dataset, number, False, {}), side(dataset, number, True, {})) for number in range(count)]


def _members(dataset: object) -> list[FEDataset]:
    """The data sets whose samples are dealt out: those inside one that forms its own batches, or else itself."""
    if isinstance(dataset, Grouped):
        return list({id(member): member for inner in dataset.datasets for member in _members(inner)}.values())
    if isinstance(dataset, ExtendDataset):
        raise TypeError("An ExtendDataset repeats its samples, so it has no folds. Make the folds first, then extend.")
    if isinstance(dataset, GeneratorDataset) or not isinstance(dataset, FEDataset):
        raise TypeError(f"Folds need an FEDataset whose samples have indices, not a {type(dataset).__name__}.")
    return [dataset]


def _classes(members: list[FEDataset], key: str | None) -> np.ndarray:
    """A number for each sample's class. No two members share one, so that each has its part in every fold."""
    classes, first = [], 0
    for member in members:
        codes = member._codes_of(key, "stratify")
        classes.append(first + (np.zeros(member._split_units(), np.int64) if codes is None else codes))
        first = classes[-1].max() + 1
    return np.concatenate(classes)


def _groups(members: list[FEDataset], key: str | None) -> np.ndarray | None:
    """A number for each sample's group, which may span several members."""
    codes = [member._codes_of(key, "group") for member in members]
    if key is None or len(members) == 1:
        return codes[0]
    numbers: dict[Any, int] = {}
    found = [factorize(member._values_of(key)) for member in members]
    return np.concatenate(
        [np.array([numbers.setdefault(value, len(numbers)) for value in values])[rows] for values, rows in found]
    )
