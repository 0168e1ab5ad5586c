"""The losses and monitored keys of each worker's shards, added up over the workers for many steps at a time."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fe._collective import Group
from fe._engine.workers.joins import Join
from fe._state.engine import LatestStep
from fe.backend._dispatch import to_number
from fe.op.tensorop._tallies import EACH, is_added

Name = tuple[int, str, str]
"""The number of a step, a key, and an entry of its tally or "" for its value."""


class _Held(NamedTuple):
    ds_id: str
    step: LatestStep
    joins: Mapping[str, Join]


class Pool:
    """Keeps steps until a trace is due. Their numbers then travel in one all-reduce, of one size for any group."""

    def __init__(self, group: Group) -> None:
        self._group, self._held = group, list[_Held]()

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, ds_id: str, step: LatestStep, joins: Mapping[str, Join]) -> None:
        """Keep this worker's `step`. Each of its values is a sum if `joins` says so, and else a mean."""
        self._held.append(_Held(ds_id, step, joins))

    def drain(self) -> list[tuple[str, LatestStep]]:
        """The steps that were kept, each as that of the whole batch, with its ds_id. All workers ask together."""
        held, self._held = self._held, []
        if not held:
            return []
        sums = self._total(dict(pair for number, one in enumerate(held) for pair in _terms(number, one)))
        steps = [LatestStep(samples=int(sums.pop((number, "", "")))) for number in range(len(held))]
        for (number, key, entry), total in sums.items():
            step, own = steps[number], held[number]
            is_sum = is_added(entry) if entry else own.joins.get(key) == "sum"
            total = total if is_sum else total / step.samples
            if entry:
                step.tallies.setdefault(key, {})[entry] = total
            else:
                step.values[key] = np.asarray(total, to_number(own.step.values[key]).dtype)
        return [(one.ds_id, step) for one, step in zip(held, steps, strict=True)]

    def _total(self, terms: dict[Name, np.ndarray]) -> dict[Name, np.ndarray]:
        mark = zlib.crc32(repr([(name, term.shape) for name, term in terms.items()]).encode())
        highest, lowest = self._group.most([mark, -mark])
        if highest != -lowest:  # The workers took different branches, whose tallies do not add up.
            everyone = self._group.gather(terms)
            tallies = [{name for name in own if name[2]} for own in everyone]
            odd = {name[:2] for name in set.union(*tallies) - set.intersection(*tallies)}
            kept = [name for name in terms if not (name[2] and name[:2] in odd)]
            return {name: np.sum([own[name] for own in everyone], 0) for name in kept}
        flat = self._group.total(np.concatenate([term.ravel() for term in terms.values()]))
        parts = np.split(flat, np.cumsum([term.size for term in terms.values()]))
        return {name: part.reshape(term.shape) for (name, term), part in zip(terms.items(), parts, strict=False)}


def _terms(number: int, held: _Held) -> Iterator[tuple[Name, np.ndarray]]:
    samples = held.step.samples

    def term(value: Any, is_sum: bool) -> np.ndarray:
        array = np.asarray(to_number(value), np.float64)
        return array * (1 if is_sum else samples) if samples else np.zeros_like(array)

    yield (number, "", ""), np.array(samples, np.float64)
    for key, value in held.step.values.items():
        how = held.joins.get(key)
        yield (number, key, ""), term(value if how in ("mean", "sum") else to_number(value).mean(), how == "sum")
        for entry, given in held.step.tallies.get(key, {}).items():
            if entry != EACH:
                yield (number, key, entry), term(given, is_added(entry))
