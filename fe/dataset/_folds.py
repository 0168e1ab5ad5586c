"""Cut a data set into the folds of a cross-validation, and keep groups whole across the data sets inside one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fe._core.errors import DataError, check_count
from fe.dataset._classes import number_groups
from fe.dataset._columns import factorize
from fe.dataset._composed import ExtendDataset, Grouped
from fe.dataset._split import choose, deal, parse_requests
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

    def side(number: int, held_out: bool) -> Kind:
        record = {"fractions": [f"fold {number + 1} of {count}"], "folds": count, "fold": number, "seed": seed}
        record |= {"stratify": stratify, "group": group, "part": 0 if held_out else None}
        return _part(dataset, lambda member: (folds[id(member)] == number) == held_out, record, {})

    return [(side(number, False), side(number, True)) for number in range(count)]


def split_jointly(
    dataset: Grouped, fractions: Sequence[float], seed: int, stratify: str | None, group: str
) -> list[Grouped]:
    """The parts of `Grouped.split`, if some group has samples in several of its data sets. Else nothing."""
    members = _members(dataset)
    groups: Any = _groups(members, group)
    edges = np.cumsum([len(member) for member in members])[:-1]
    if sum(len(np.unique(own)) for own in np.split(groups, edges)) == len(np.unique(groups)):
        return []
    parts, _ = choose(parse_requests(fractions, len(groups)), len(groups), seed, _classes(members, stratify), groups)
    chosen = np.full(len(groups), len(parts))
    for number, rows in enumerate(parts):
        chosen[rows] = number
    sides = dict(zip(map(id, members), np.split(chosen, edges), strict=True))
    if any(len(np.unique(own)) <= len(parts) for own in sides.values()):
        raise DataError(
            f"With each value of {group!r} on one side, a part would get nothing of one of the data sets. "
            "Group by a finer key, or ask for other fractions or another seed."
        )
    record = {"fractions": list(fractions), "seed": seed, "stratify": stratify, "group": group}
    children = [
        _part(dataset, lambda member, number=number: sides[id(member)] == number, {**record, "part": number}, {})
        for number in range(len(parts))
    ]
    for member in members:
        _keep(member, sides[id(member)] == len(parts), {**record, "part": None})
    return children


def _part(whole: Kind, mask_of: Callable[..., np.ndarray], record: dict[str, Any], made: dict[int, Any]) -> Kind:
    """A data set like `whole`, with the rows of each member that its mask picks. `made` has those so far, by id."""
    if id(whole) not in made:
        part: Any = made.setdefault(id(whole), copy.copy(whole))
        if isinstance(whole, Grouped):
            part.datasets = [_part(inner, mask_of, record, made) for inner in whole.datasets]
        else:
            _keep(part, mask_of(whole), record)
    return made[id(whole)]


def _keep(member: FEDataset, mask: np.ndarray, record: dict[str, Any]) -> None:
    member._narrow(np.flatnonzero(mask))
    member.__fe_splits__ = [*member.__fe_splits__, {**record, "parent_size": len(mask), "size": int(mask.sum())}]


def _members(dataset: object) -> list[FEDataset]:
    """The data sets whose samples are dealt out: those inside one that forms its own batches, or else itself."""
    if isinstance(dataset, Grouped):
        return list({id(member): member for inner in dataset.datasets for member in _members(inner)}.values())
    if isinstance(dataset, ExtendDataset):
        raise TypeError("An ExtendDataset repeats its samples, so it cannot be split. Split first, then extend.")
    if isinstance(dataset, GeneratorDataset) or not isinstance(dataset, FEDataset):
        raise TypeError(f"Only an FEDataset whose samples have indices can be split, not a {type(dataset).__name__}.")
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
    numbers: dict[str, int] = {}
    found = [factorize(member._values_of(key)) for member in members]
    return np.concatenate([number_groups(values, numbers)[rows] for values, rows in found])
