"""The way that counts leave a step: as tallies, from which the means of an epoch are made."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from fe._plan.spec import SUM
from fe.backend._dispatch import framework_name
from fe.backend._framework import Framework, Tensor
from fe.backend._math import get_math
from fe.op.tensorop._counts import Mixed, counted_mean, has_sum

Tally = dict[str, Tensor]
"""`total` and `count` of a mean; `sum` of a sum; or for each part of a `Mixed`, `value 0`, `total 0` and `count 0`.

Where nothing is added up on the device, the step gives `mean` in place of `total`, which saves it a product.
A sum and a value are to be divided by `pieces`. In test mode, `each` is each sample's count, of a loss per sample.
"""

Tallies = dict[str, Tally]
"""By key, for the keys that have a count."""

EACH = "each"


def tally(framework: Framework, value: Tensor, count: Any, sharded: bool, per_sample: bool) -> Tally:
    """The tally of a key that has the detached `value` and `count`, on a batch that may be `sharded` among replicas."""
    if not (sharded or count is SUM or isinstance(count, Mixed) or len(value.shape)):  # The usual case.
        return {"mean": value, "count": count}
    each = {EACH: count} if per_sample and len(getattr(count, "shape", ())) else {}
    value, count = counted_mean(framework, value, count)

    def of_mean(mean: Tensor, whole: Tensor, suffix: str = "") -> Tally:
        if not sharded:
            return {f"mean{suffix}": mean, f"count{suffix}": whole}
        mean = framework.where(whole != 0, mean, 0.0)  # Or a replica's 0 / 0 would spoil the others' mean.
        return {f"total{suffix}": mean * get_math(framework.name).constant(whole, mean), f"count{suffix}": whole}

    if count is SUM:
        return {"sum": value, "pieces": framework.ones((), "float32")} if sharded else {}
    if not isinstance(count, Mixed):
        return {**of_mean(value, count), **each}
    if has_sum(count):
        return {}
    entries = {"pieces": framework.ones((), "float32")}
    for place, part in enumerate(part for part in count.parts if part.value is not None):
        entries[f"value {place}"] = mean = framework.mean(framework.detach(part.value))
        entries.update({} if part.count is None else of_mean(mean, part.count, f" {place}"))
    return entries if len(entries) > 1 else {}


def is_added(name: str) -> bool:
    """Whether an entry of a tally adds up over shards. Any other is a mean over their samples."""
    return name.startswith(("total", "count", "sum"))


def read_tally(given: Mapping[str, Tensor]) -> dict[str, float]:
    """The tally of a whole batch as numbers. A count of 0 has no total."""
    numbers = {name: float(value) for name, value in given.items() if name != EACH}
    for count, mean, total in _means_among(*given):
        if mean in numbers:
            numbers[total] = numbers.pop(mean) * numbers[count]
        if not numbers[count]:
            numbers[total] = 0.0
    return numbers


@functools.cache
def _means_among(*names: str) -> list[tuple[str, str, str]]:
    """The names of the count, the mean and the total of each mean in a tally that has these `names`."""
    return [(name, f"mean{name[5:]}", f"total{name[5:]}") for name in names if name.startswith("count")]


def add_pieces(pieces: Sequence[Tallies]) -> Tallies:
    """The tallies of a batch, from those of the pieces that slicers have cut."""
    sums: Tallies = {}
    for key, given in (pair for tallies in pieces for pair in tallies.items()):
        before = sums.setdefault(key, {})
        before.update({name: before.get(name, 0.0) + number for name, number in read_tally(given).items()})
    return sums


def add_shards(shards: Sequence[Tallies], sizes: Sequence[int]) -> Tallies:
    """The tallies of a batch, from those of its shards. A key whose shards took different branches gets none."""

    def added(name: str, values: Sequence[Tensor]) -> Tensor:
        if name == EACH:
            return get_math(framework_name(values)).concat(list(values), 0)
        if is_added(name):
            return sum(values)
        return sum(value * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))

    return {
        key: {name: added(name, [shard[key][name] for shard in shards]) for name in first}
        for key, first in shards[0].items()
        if all(shard.get(key, {}).keys() == first.keys() for shard in shards)
    }
