"""Putting the workers' shares of a batch together again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.nest import map_leaves
from fe.backend._dispatch import framework_name, to_number


def to_arrays(value: Any) -> Any:
    """`value` with its tensors as NumPy arrays."""
    return map_leaves(lambda leaf: to_number(leaf) if framework_name(leaf) else leaf, value)


def join_shares(shares: Sequence[Any], counts: Sequence[int]) -> Any:
    """What has a row for each sample is joined in order, other floats are averaged, and else rank 0's value stands."""
    first = shares[0]
    if isinstance(first, Mapping):
        return {key: join_shares([share[key] for share in shares], counts) for key in first}
    pairs = list(zip(shares, counts, strict=True))
    if isinstance(first, list | tuple):
        if all(len(share) == count for share, count in pairs):
            return [item for share in shares for item in share]
        return [join_shares(parts, counts) for parts in zip(*shares, strict=True)]
    if not isinstance(first, np.ndarray | np.generic | float):
        return first
    if all(np.shape(share)[:1] == (count,) for share, count in pairs):
        alike = len({np.shape(share)[1:] for share in shares}) == 1
        return np.concatenate(shares) if alike else [row for share in shares for row in share]
    if np.asarray(first).dtype.kind != "f" or len(set(map(np.shape, shares))) > 1:
        return first
    return np.asarray(np.average(np.array(shares, np.float64), 0, counts), np.asarray(first).dtype)
