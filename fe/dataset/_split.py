"""Choose the rows that each part of a split gets."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count
from fe._core.seeds import fresh_seed, get_seed
from fe.backend._dispatch import to_number

_GROUP_DRAWS = 16


def default_seed() -> int:
    """The seed of a split that was given none. Were it to vary, one process would test what another trained on."""
    return 0 if get_seed() is None else fresh_seed()


def parse_requests(fractions: Sequence[Any], total: int) -> list[int | np.ndarray]:
    """Each argument of `split` as a number of rows to draw, or as the indices that it lists."""
    if not fractions:
        raise TypeError("split needs at least one fraction, count or list of indices, as in split(0.2).")
    requests = [_parse_request(fraction, total) for fraction in fractions]
    listed = [request for request in requests if isinstance(request, np.ndarray)]
    if listed and (repeated := np.flatnonzero(np.bincount(np.concatenate(listed)) > 1)).size:
        raise ValueError(f"split was given index {repeated[0]} more than once. A sample can go to one part only.")
    asked = sum(len(request) if isinstance(request, np.ndarray) else request for request in requests)
    if asked >= total:
        raise ValueError(
            f"split asks for {asked} of {total} samples, which would leave this data set empty. "
            "It keeps whatever the parts do not take, so ask for less or leave out the last part."
        )
    return requests


def _parse_request(fraction: Any, total: int) -> int | np.ndarray:
    if isinstance(fraction, numbers.Integral):
        return check_count("A count given to split", fraction)
    if isinstance(fraction, numbers.Real):
        if not 0 < float(fraction) < 1:
            raise ValueError(f"A fraction given to split must lie between 0 and 1, but got {fraction}.")
        return math.ceil(float(fraction) * total * (1 - 1e-12))  # 0.07 * 100 is a little over 7.
    if not isinstance(fraction, Iterable) or isinstance(fraction, str):
        raise TypeError(f"split takes fractions, counts and lists of indices, but got {fraction!r}.")
    indices = to_number(fraction if hasattr(fraction, "shape") else list(fraction))
    if not indices.size:
        raise ValueError("split was given an empty list of indices.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError(
            f"Indices given to split must be whole numbers, but got {indices.dtype} values. Pass several fractions "
            "as split(0.1, 0.2), and a mask as np.flatnonzero(mask)."
        )
    if (outside := indices[(indices >= total) | (indices < -total)]).size:
        raise IndexError(f"split was given index {outside[0]}, but the data set has {total} samples.")
    return indices.astype(np.int64) % total


def choose(
    requests: Sequence[int | np.ndarray], total: int, seed: int, classes: np.ndarray | None, groups: np.ndarray | None
) -> tuple[list[np.ndarray], np.ndarray]:
    """The rows of each part, and the rows that are left. `classes` and `groups` number each row's, from 0."""
    rng = np.random.default_rng(seed)
    free = np.ones(total, bool)
    for request in requests:
        if isinstance(request, np.ndarray):
            free[request] = False
    if classes is None:
        classes = np.zeros(total, np.int64)
    parts = []
    for number, request in enumerate(requests):
        if not isinstance(request, np.ndarray):
            pool = np.flatnonzero(free)
            if groups is None:
                request = pool[_draw_rows(request, classes[pool], rng)]
            else:
                request = pool[_draw_groups(request, classes[pool], groups[pool], len(requests) - number, rng)]
            free[request] = False
        parts.append(request)
    return parts, np.flatnonzero(free)


def _draw_rows(count: int, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`count` positions. Each class gets its share, and the largest remainders get the rows that rounding leaves."""
    sizes = np.bincount(classes)
    quotas, remainders = np.divmod(sizes * count, len(classes))
    quotas[np.lexsort((rng.random(len(sizes)), -remainders))[: count - quotas.sum()]] += 1
    order = _shuffled_by(classes, rng)
    rank = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.sort(order[rank < np.repeat(quotas, sizes)])


def _shuffled_by(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positions in order of class, and in random order within a class."""
    order = rng.permutation(len(classes))
    return order[np.argsort(classes[order], kind="stable")]


def _draw_groups(
    count: int, classes: np.ndarray, groups: np.ndarray, spare: int, rng: np.random.Generator
) -> np.ndarray:
    """The positions of whole groups with about `count` rows in all, leaving at least `spare` groups.

    A group counts as a member of its rarest class. Each class's groups are spread along [0, 1] in random order, and
    the part is a prefix of that line. Of several such draws, the one nearest to the classes' shares wins.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    sizes, class_sizes = np.bincount(groups), np.bincount(classes)
    if len(sizes) <= spare:
        raise DataError(
            f"The key given as group has too few distinct values ({len(sizes)}) to give each of the {spare + 1} "
            "parts one. Group by a finer key, or split into fewer parts."
        )
    rarest = np.full(len(sizes), len(class_sizes))
    np.minimum.at(rarest, groups, np.argsort(np.argsort(class_sizes, kind="stable"))[classes])
    stratum_sizes = np.bincount(rarest, sizes)
    target = class_sizes * (count / len(classes))

    def draw() -> np.ndarray:
        order = _shuffled_by(rarest, rng)
        strata = rarest[order]
        ends = np.cumsum(sizes[order]) - (np.cumsum(stratum_sizes) - stratum_sizes)[strata]
        places = (ends - sizes[order] * rng.random(len(order))) / stratum_sizes[strata]
        order = order[np.argsort(places)][:-spare]
        chosen = np.zeros(len(sizes), bool)
        chosen[order[: np.abs(np.cumsum(sizes[order]) - count).argmin() + 1]] = True
        return np.flatnonzero(chosen[groups])

    def misfit(rows: np.ndarray) -> float:
        return float(((np.bincount(classes[rows], minlength=len(target)) - target) ** 2 / (target + 1e-9)).sum())

    return min((draw() for _ in range(_GROUP_DRAWS)), key=misfit)


def deal(count: int, seed: int, classes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each row, the one of `count` folds that holds it out. `classes` and `groups` number each row's, from 0.

    Groups are dealt roughly from large to small, each to the fold that has the least of its classes so far.
    """
    rng = np.random.default_rng(seed)
    if groups is None:
        folds = np.empty(len(classes), np.int64)
        folds[_shuffled_by(classes, rng)] = np.arange(len(classes)) % count
        return folds
    sizes, class_sizes = np.bincount(groups), np.bincount(classes)
    pairs, counts = np.unique(groups.astype(np.int64) * len(class_sizes) + classes, return_counts=True)
    owners, kinds = np.divmod(pairs, len(class_sizes))
    edges = np.searchsorted(owners, np.arange(len(sizes) + 1)).tolist()
    shares = counts / class_sizes[kinds]
    loads, totals, folds = np.zeros((len(class_sizes), count)), np.zeros(count), np.empty(len(sizes), np.int64)
    for group in np.argsort(-sizes * rng.uniform(1, 2, len(sizes)), kind="stable").tolist():
        own = slice(edges[group], edges[group + 1])
        # Rounding keeps the last bits of a sum, which differ between machines, from deciding a tie.
        costs = (shares[own, None] * loads[kinds[own]]).sum(0).round(9)
        fold = folds[group] = np.lexsort((totals, costs))[0]
        loads[kinds[own], fold] += counts[own]
        totals[fold] += sizes[group]
    return folds[groups]
