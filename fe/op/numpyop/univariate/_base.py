"""What the univariate ops share."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import GraphError, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.numpyop import BatchedOp, NumpyOp
from fe.op.op import Op

Limits = float | Sequence[float]
"""A `(low, high)` pair, or one number that stands for such a pair."""


def check_limits(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf, *, start: float | None = None
) -> tuple[Any, Any]:
    """The argument `name` as `(low, high)`. One number is the range from `start` to it, or else that number alone."""
    if isinstance(value, numbers.Real):
        value = (value, value) if start is None else sorted((start, float(value)))
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != 2:
        raise TypeError(f"{name} must be a number or a (low, high) pair, but got {value!r}.")
    for end in value:
        check_number(name, end, at_least=least, at_most=most)
    low, high = (end.item() if isinstance(end, np.generic) else end for end in value)  # Whole numbers stay whole.
    if low > high:
        raise ValueError(f"{name} must run from low to high, but got {low} and then {high}.")
    return low, high


def check_spread(name: str, value: Any) -> tuple[Any, Any]:
    """Like `check_limits`, but one number reaches that far to either side of zero."""
    return check_limits(name, value, start=-float(value) if isinstance(value, numbers.Real) else None)


def check_paired(op: Op) -> None:
    """Refuse an op that applies to each of its keys, unless every input has one output."""
    if not op.inputs or len(op.inputs) != len(op.outputs):
        raise GraphError(
            f"{type(op).__name__} needs at least one input, and one output for each, but got inputs={op.inputs} and "
            f"outputs={op.outputs}."
        )


class ColumnOp(BatchedOp):
    """Transforms the stacked batch of each key. Every key is handed the same random numbers."""

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        check_paired(self)

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        copies = [rng[:] for _ in columns[1:]]
        return [self._transform(column, stream) for column, stream in zip(columns, [rng, *copies], strict=True)]

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        raise NotImplementedError


class SampleOp(NumpyOp):
    """Transforms each key's value in one sample, for values that do not stack, such as paths and text."""

    _draws_from_host = False

    def __init_subclass__(cls) -> None:
        # A user's own `forward` may draw from `random` or `np.random`.
        if cls.forward is not SampleOp.forward or cls.forward_batch is not SampleOp.forward_batch:
            cls._draws_from_host = True

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.in_list = self.out_list = True
        check_paired(self)

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        if isinstance(data, str | bytes):
            raise TypeError(f"{type(self).__name__}.forward takes a list with one value per input: [{data!r}].")
        return self._run(data, state)

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> Any:
        if type(self).forward is not SampleOp.forward:
            return super().forward_batch(data, state)
        count, rng = len(data[0]), state.get("_rng")
        if rng is None or len(rng) != count:  # After a Batch op, there is one stream for the whole batch.
            rng = SampleRandom.at(SampleRandom.of(state, 1).bits().item(), np.arange(count))
        rows = enumerate(zip(*data, strict=True))
        results = [self._run(row, {**state, "_rng": rng[index : index + 1]}) for index, row in rows]
        return [np.stack(column) for column in zip(*results, strict=True)]

    def _run(self, values: Sequence[Any], state: Mapping[str, Any]) -> list[Any]:
        return [self._convert(value) for value in values]

    def _convert(self, value: Any) -> Any:
        raise NotImplementedError


def convert(op: SampleOp, value: Any) -> Any:
    """What `op` makes of one value of one key, apart from any `forward` of a subclass."""
    return op._convert(value)
