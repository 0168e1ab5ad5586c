"""The way that counts leave a step: as tallies, from which the means of an epoch are made.

A step that is asked for the key `TALLIES` gives `{key: {name: float}}` under it, for the keys that have a count. The
numbers add up over the pieces that slicers cut. Replicas give theirs per sample, since what they give is averaged by
their samples.
"""

from collections.abc import Mapping
from typing import Any

from fe._plan.spec import SUM, TALLIES
from fe.backend._dispatch import to_number
from fe.backend._framework import Framework, Values
from fe.op.tensorop._counts import Mixed, counted_mean, has_sum

Tally = dict[str, Any]
"""`total` and `count` of a mean; `sum` of a sum; or for each part of a `Mixed`, `value 0`, `total 0` and `count 0`."""


def tally(framework: Framework, value: Any, count: Any, per: Any = None) -> Tally:
    """The tally of a key that has `value` and `count`. On several replicas, `per` is this one's number of samples."""
    value, count = counted_mean(framework, framework.detach(value), count)
    if per is not None:
        per = framework.where(per > 0, per, 1.0)

    def of_mean(mean: Any, whole: Any, suffix: str = "") -> Tally:
        if per is not None:  # A replica with nothing to count must not spoil the others' mean with 0 / 0.
            mean, whole = framework.where(whole != 0, mean, 0.0), whole / per
        (total,) = framework.scaled([mean], whole)
        return {f"total{suffix}": total, f"count{suffix}": whole}

    if count is SUM:
        return {} if per is None else {"sum": framework.scaled([value], 1 / per)[0], "pieces": value * 0 + 1}
    if not isinstance(count, Mixed):
        return of_mean(value, count)
    if has_sum(count):
        return {}
    entries = {"pieces": framework.ones((), "float32")}
    for place, part in enumerate(part for part in count.parts if part.value is not None):
        entries[f"value {place}"] = mean = framework.mean(framework.detach(part.value))
        entries.update({} if part.count is None else of_mean(mean, part.count, f" {place}"))
    return entries if len(entries) > 1 else of_mean(value, count.parts[0].count)


def read_tally(given: Mapping[str, Any], scale: float = 1.0) -> dict[str, float]:
    """A tally as numbers. `scale` is the whole batch's size if it came from replicas. A count of 0 has no total."""
    numbers = {name: float(to_number(value)) for name, value in given.items()}
    for name in numbers:
        if name.startswith(("total", "count", "sum")):
            numbers[name] *= scale
        if name.startswith("total") and not numbers[name.replace("total", "count")]:
            numbers[name] = 0.0
    return numbers


class PieceTallies:
    """Adds up the tallies of the pieces that slicers cut."""

    def __init__(self) -> None:
        self._sums: dict[str, Tally] = {}

    def add(self, outputs: Values) -> Values:
        """Take the tallies out of one piece's `outputs`, and return the rest."""
        for key, given in outputs.pop(TALLIES, {}).items():
            sums = self._sums.setdefault(key, {})
            sums.update({name: sums.get(name, 0.0) + number for name, number in read_tally(given).items()})
        return outputs

    def outputs(self) -> Values:
        """What to add to the outputs of the whole batch."""
        return {TALLIES: self._sums} if self._sums else {}
