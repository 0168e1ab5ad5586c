"""Putting the workers' shards of a batch together again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.nest import map_leaves
from fe.backend._dispatch import framework_name, to_number


def to_arrays(value: Any) -> Any:
    """`value` with its tensors as NumPy arrays."""
    return map_leaves(lambda leaf: to_number(leaf) if framework_name(leaf) else leaf, value)


def join_shards(shards: Sequence[Any], counts: Sequence[int]) -> Any:
    """What has a row for each sample is joined in order, other floats are averaged, and else rank 0's value stands."""
    first = shards[0]
    if isinstance(first, Mapping):
        return {key: join_shards([shard[key] for shard in shards], counts) for key in first}
    pairs = list(zip(shards, counts, strict=True))
    if isinstance(first, list | tuple):
        if all(len(shard) == count for shard, count in pairs):
            return [item for shard in shards for item in shard]
        return [join_shards(parts, counts) for parts in zip(*shards, strict=True)]
    if not isinstance(first, np.ndarray | np.generic | float):
        return first
    if all(np.shape(shard)[:1] == (count,) for shard, count in pairs):
        alike = len({np.shape(shard)[1:] for shard in shards}) == 1
        return np.concatenate(shards) if alike else [row for shard in shards for row in shard]
    if np.asarray(first).dtype.kind != "f" or len(set(map(np.shape, shards))) > 1:
        return first
    return np.asarray(np.average(np.array(shards, np.float64), 0, counts), np.asarray(first).dtype)
