"""Batch samples of like length together, so that little is padded."""

from collections.abc import Callable

import numpy as np

from fe._core.errors import DataError
from fe.op.numpyop._block import SampleBlock, rows_of

WINDOW = 32
"""How many batches' samples are sorted together."""


def into_buckets(
    block: SampleBlock, key: str, size: int, seed: int | None, describe: Callable[[int], str]
) -> list[SampleBlock]:
    """Batches of `size` rows with like lengths of `key`. `seed` shuffles the full ones, and a short one comes last."""
    if not len(block):
        return []
    lengths = []
    for position, value in zip(block.positions.tolist(), rows_of(block.columns[key]), strict=True):
        try:
            lengths.append(len(value))
        except TypeError:
            raise DataError(
                f"bucket_by={key!r} needs a key that has a length, but it is {value!r} in {describe(position)}. "
                "Name the sequence itself."
            ) from None
    numbers = np.empty(len(block), np.int64)
    numbers[np.argsort(lengths, kind="stable")] = np.arange(len(block)) // size
    full, left = divmod(len(block), size)
    order = range(full) if seed is None else np.random.default_rng(seed).permutation(full).tolist()
    return [block.select(numbers == number) for number in [*order, *[full] * bool(left)]]
