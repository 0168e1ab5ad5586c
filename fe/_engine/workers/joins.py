"""How the workers' values of a key make that of the whole batch: found by comparing a batch with its parts."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fe._core.nest import map_leaves
from fe.backend._dispatch import framework_name, to_number

ROUNDING = 2e-5
"""How far apart, relative to their size, float32 results may be that were summed in another order."""


class Along(NamedTuple):
    """The values of the samples follow one another on this axis."""

    axis: int


Join = Along | Literal["mean", "sum", "max", "min", "first", "items", "rows"] | dict[str, "Join"] | list["Join"]
"""Besides the reductions: "first" for what does not depend on the samples, "items" for a list with one for each, and
"rows" for a value that is local to a worker, which is joined if it has a row for each sample and else averaged."""


class Unjoinable(Exception):
    """The value of the whole batch does not follow from those of its parts."""


def to_arrays(value: Any) -> Any:
    """`value` with its tensors as NumPy arrays."""
    return map_leaves(lambda leaf: to_number(leaf) if framework_name(leaf) else leaf, value)


def axis_of(whole: Sequence[int], first: Sequence[int], second: Sequence[int]) -> int | None:
    """The one axis on which two parts' shapes add up to the whole's. None if there is none, and all are alike.

    Other axes may be shorter in a part, which was padded less. So may this one, if padding was flattened into it.
    """
    if not len(whole) == len(first) == len(second):
        raise Unjoinable
    sizes = list(enumerate(zip(whole, first, second, strict=True)))
    grown = [axis for axis, (both, *parts) in sizes if both != max(parts)]
    if not grown:  # A part may have none of the things that the axis lists.
        grown = [axis for axis, (both, *parts) in sizes if both and not min(parts)]
    if len(grown) > 1 or any(whole[axis] < first[axis] + second[axis] for axis in grown):
        raise Unjoinable
    return next(iter(grown), None)


def close(found: Any, expected: Any, tolerance: float) -> bool:
    """Whether two arrays agree: floats to within `tolerance` of the largest, and anything else exactly."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or expected.dtype.kind == "O":
        return found.shape == expected.shape
    if "f" not in (found.dtype.kind, expected.dtype.kind):
        return bool(np.array_equal(found, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    return bool(np.allclose(found, expected, 0, tolerance * scale + 1e-7, equal_nan=True))


def join_of(whole: Any, parts: Sequence[Any], counts: Sequence[int], compares: bool) -> Join:
    """How two `parts`, of `counts` samples, make `whole`. Without `compares`, values along an axis may differ."""
    if isinstance(whole, Mapping):
        if any(not isinstance(part, Mapping) or part.keys() != whole.keys() for part in parts):
            raise Unjoinable
        return {key: join_of(whole[key], [part[key] for part in parts], counts, compares) for key in whole}
    if isinstance(whole, list | tuple):
        if axis_of(*([len(value)] for value in (whole, *parts))) is not None:
            return "items"
        return [join_of(item, items, counts, compares) for item, *items in zip(whole, *parts, strict=False)]
    if not isinstance(whole, np.ndarray | np.generic | int | float):
        return "first"
    whole, parts = np.asarray(whole), [np.asarray(part) for part in parts]
    if (axis := axis_of(whole.shape, *(part.shape for part in parts))) is not None:
        if compares and isinstance(joined := _along(parts, axis), np.ndarray) and joined.shape == whole.shape:
            # A time-major batch that was flattened comes in another order, which is the same for all its keys.
            alike = close(joined, whole, 50 * ROUNDING)
            if not (alike or close(np.sort(joined, axis), np.sort(whole, axis), 50 * ROUNDING)):
                raise Unjoinable
        return Along(axis)
    if any(part.shape != whole.shape for part in parts):
        raise Unjoinable
    kinds: list[Any] = ["mean", "sum", "max", "min"] if whole.dtype.kind == "f" else ["sum", "first", "max", "min"]
    if whole.dtype.kind not in "fiu":
        kinds = ["first", "max", "min"] if whole.dtype == bool else ["first"]
    for kind in kinds:
        constant = kind != "first" or close(parts[1], whole, 0)
        if constant and close(join(kind, parts, counts), whole, ROUNDING):
            return kind
    raise Unjoinable


def join(how: Join, shards: Sequence[Any], counts: Sequence[int]) -> Any:
    """The whole batch's value, from its `shards` of `counts` samples."""
    first = shards[0]
    if isinstance(first, Mapping):
        inner = how if isinstance(how, dict) else {}
        return {key: join(inner.get(key, "rows"), [shard[key] for shard in shards], counts) for key in first}
    if isinstance(how, list):
        return [join(inner, items, counts) for inner, *items in zip(how, *shards, strict=True)]
    if isinstance(how, Along):
        return _along(shards, how.axis)
    if how == "items":
        return [item for shard in shards for item in shard]
    if how == "rows":
        return _by_rows(shards, counts)
    if how == "first":
        return first
    if how == "mean":
        return np.asarray(np.average(np.array(shards, np.float64), 0, counts), np.asarray(first).dtype)
    return np.asarray(getattr(np, str(how))(shards, 0), np.asarray(first).dtype)


def _along(shards: Sequence[np.ndarray], axis: int) -> Any:
    """One array, or if the shards were padded to different sizes, a list with the value of each sample."""
    if len({(*shard.shape[:axis], *shard.shape[axis + 1 :]) for shard in shards}) == 1:
        return np.concatenate(shards, axis)
    return [row for shard in shards for row in np.moveaxis(shard, axis, 0)]


def _by_rows(shards: Sequence[Any], counts: Sequence[int]) -> Any:
    first, pairs = shards[0], list(zip(shards, counts, strict=True))
    if isinstance(first, list | tuple):
        listed = all(len(shard) == count for shard, count in pairs)
        return join("items" if listed else ["rows"] * len(first), shards, counts)
    if not isinstance(first, np.ndarray | np.generic | float):
        return first
    if all(np.shape(shard)[:1] == (count,) for shard, count in pairs):
        return _along(shards, 0)
    averages = np.asarray(first).dtype.kind == "f" and len(set(map(np.shape, shards))) == 1
    return join("mean" if averages else "first", shards, counts)
