"""Telling how a user's loss reduces its samples, by scoring chosen rows of one forward pass again."""

import itertools
import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from fe._core.nest import leaves, map_leaves
from fe.backend._dispatch import mask_of, set_mask, to_number
from fe.backend._framework import Framework, Tensor, Values
from fe.backend._math import get_math
from fe.op.op import Op
from fe.op.tensorop._replay import Ran

_ROWS = 8
"""How many samples of the batch are looked at."""
_ROUNDING = 1e-5

Score = Callable[[Sequence[int]], float]
"""The loss of a batch of these rows."""


class Reduction(Enum):
    SUM = "a sum"
    SUM_AND_MORE = "made of a sum and of something else"
    UNEVEN_MEAN = "a mean over a number of things, such as tokens, that differs between samples"
    OTHER = "a mean over samples, or anything that cannot be told"


def reduction_of(score: Score, size: int) -> Reduction:
    """What kind of loss `score` gives, for a batch of `size` samples."""
    rows = list(range(min(size, _ROWS)))
    once, twice = score(rows), score(rows * 2)
    if not _same(once, twice):
        if _same(2 * once, twice):
            return Reduction.SUM
        grows = abs(twice - once) > 100 * _ROUNDING * abs(once) and _same(2 * twice - once, score(rows * 3))
        return Reduction.SUM_AND_MORE if grows else Reduction.OTHER
    uneven = any(_weigh_unequally(score, *pair) for pair in itertools.pairwise(rows))
    return Reduction.UNEVEN_MEAN if uneven else Reduction.OTHER


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)


def _weigh_unequally(score: Score, one: int, other: int) -> bool:
    """Whether two samples' loss is their mean with unequal weights, which also foretell it with the first doubled."""
    first, second, both, doubled = map(score, ([one], [other], [one, other], [one, one, other]))
    if math.isnan(first) != math.isnan(second):  # One of them has nothing to count.
        return _same(both, second if math.isnan(first) else first) and _same(both, doubled)
    if not abs(both - (first + second) / 2) > 5 * _ROUNDING * abs(both) or first == second:
        return False
    weight = (both - second) / (first - second)
    is_mean = -0.01 < weight < 1.01 and abs(weight - 0.5) > 0.02
    return is_mean and _same(doubled, second + (first - second) * 2 * weight / (1 + weight))


def scorer(
    framework: Framework, trail: Sequence[Ran], loss: Tensor, size: int, run: Callable[[Op, Values], Values]
) -> Score:
    """Runs only the ops that lie between `loss` and the last values with a row for each sample, so draws are kept."""
    backend = get_math(framework.name)

    def has_rows(value: Any) -> bool:
        return framework.is_tensor(value) and tuple(value.shape[:1]) == (size,)

    needed, chain = {id(loss)}, list[Ran]()
    for ran in reversed(trail):
        if any(id(value) in needed and not any(map(has_rows, leaves(value))) for value in ran.outputs.values()):
            needed.update(map(id, ran.inputs.values()))
            chain.insert(0, ran)

    def score(rows: Sequence[int]) -> float:
        indices = framework.to_tensor(np.array(rows, np.int64))

        def chosen(value: Any) -> Any:
            if not has_rows(value):
                return value
            taken, mask = backend.take(value, indices), mask_of(value)
            return taken if mask is None else set_mask(taken, backend.take(mask, indices))

        new: dict[int, Any] = {}
        try:
            for op, inputs, outputs in chain:
                given = {key: new[id(v)] if id(v) in new else map_leaves(chosen, v) for key, v in inputs.items()}
                results = run(op, given)
                new.update({id(value): results[key] for key, value in outputs.items()})
            return float(to_number(new[id(loss)]).item())
        except Exception:  # An op may take only batches of the size that it was written for.
            return math.nan

    return score
