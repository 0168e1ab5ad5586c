"""The steps that one call has taken on batches of one kind, to be read one by one or all at once."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from fe._core.nest import get_batch_size
from fe._plan.spec import Steps
from fe._step.protocol import StepResult
from fe._step.values import ArrayView
from fe.backend._dispatch import framework_name, has_mask
from fe.backend._math import get_math
from fe.backend._stacks import Stacked, stacked

Batch = Mapping[str, Any]


class _Uneven(Exception):
    """The values of a key do not stack."""


class Taken:
    """Steps whose `results` hold the rest of their batches too."""

    def __init__(self, batches: Sequence[Batch], results: Sequence[StepResult]) -> None:
        self.batches, self._results = batches, results

    def result(self, step: int) -> StepResult:
        return self._results[step]

    def but_last(self, keys: Set[str]) -> Steps | None:
        """All but the last step, with those of `keys` that they have. None if these, or their sizes, differ."""
        try:
            values, tallies = self._columns(keys)
            fetched = {key: ArrayView(tally) for key, tally in tallies.items()}
            return Steps(len(self.batches) - 1, self._samples(), ArrayView(values), fetched, values)
        except _Uneven:
            return None

    def _samples(self) -> int:
        first, *others = {*map(get_batch_size, self.batches[:-1])}
        if others:
            raise _Uneven
        return first

    def _columns(self, keys: Set[str]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        results = self._results[:-1]
        tallies = _by_key([result.tallies for result in results], keys, lambda rows: _by_key(rows, None, _numbers))
        return _by_key([result.outputs for result in results], keys, _column), tallies


class TakenInLoop(Taken):
    """Steps without a fault, whose results have left a graph stacked. Only the rows that are read are taken apart.

    Args:
        finish: Adds a batch to its step's result.
        stale: The keys of a batch that the step has written or deleted.
        fed: The keys that went into the step, which are of one shape in all batches.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        results: Stacked[StepResult],
        finish: Callable[[Batch, StepResult], StepResult],
        stale: Set[str],
        fed: Set[str],
    ) -> None:
        super().__init__(batches, ())
        self._stacked, self._finish, self._stale, self._fed = results, finish, stale, fed

    def result(self, step: int) -> StepResult:
        return self._finish(self.batches[step], self._stacked[step])

    def _samples(self) -> int:
        all_fed = {*map(len, self.batches)} == {len(self._fed)}
        return get_batch_size(self.batches[0]) if all_fed else super()._samples()

    def _columns(self, keys: Set[str]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        outputs, _, tallies = self._stacked.whole()
        passed = keys - outputs.keys() - self._stale
        values = _by_key(self.batches[:-1], passed, _column) if passed else {}
        values.update({key: _rows(value) for key, value in outputs.items() if key in keys})
        return values, {key: {name: _rows(v) for name, v in tallies[key].items()} for key in keys & tallies.keys()}


def _by_key(rows: Sequence[Mapping[str, Any]], keys: Set[str] | None, join: Callable[[list[Any]], Any]) -> Any:
    """What `join` makes of the values of each key, or of each of `keys`. Every row must have the same ones."""
    present = {key for row in rows for key in row}
    try:
        return {key: join([row[key] for row in rows]) for key in (present if keys is None else present & keys)}
    except KeyError:
        raise _Uneven from None


def _rows(value: Any) -> Any:
    if not hasattr(value, "shape"):
        raise _Uneven
    return value[:-1]


def _numbers(values: Sequence[Any]) -> Any:
    """One entry of a tally. A count that the host knows is a Python number, in some steps or in all."""
    if any(isinstance(value, int | float) for value in values):
        return np.array([*map(float, values)])
    return _column(values)


def _column(values: Sequence[Any]) -> Any:
    """Arrays as one array, or tensors as one tensor."""
    first = values[0]
    kinds = {(type(value), getattr(value, "dtype", None), tuple(getattr(value, "shape", ()))) for value in values}
    if len(kinds) > 1 or not hasattr(first, "dtype") or any(map(has_mask, values)):
        raise _Uneven
    if name := framework_name(first):
        math = get_math(name)
        if math.dtype(first).startswith(("string", "complex")):
            raise _Uneven
        return math.concat([math.expand_dims(value, 0) for value in values], 0)
    if (array := stacked(values)).dtype.kind not in "biuf":
        raise _Uneven
    return array
