"""Streams that shard themselves by rank: each rank then reads its own, where otherwise rank 0 would read for all."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np

from fe._collective import Group
from fe._data.entry import DataEntry
from fe.dataset._digest import digest
from fe.dataset._fingerprint import fingerprint
from fe.dataset._foreign import distributed_sampler, is_data_loader, sampler_of
from fe.dataset._samples import is_indexed

_COMPARED = 8
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")

ValuesBehind = Callable[[Sequence[tuple[str, Any]]], Sequence[tuple[str, object]]]
"""Finds the plain values that some named objects and functions lead to."""


@contextmanager
def find_presharded(entry: DataEntry, seed: int, group: Group, values_behind: ValuesBehind) -> Iterator[None]:
    """During the block, `entry` knows whether it is such a stream. All ranks enter it together."""
    with ExitStack() as stack:
        if entry.stream and (sampler := distributed_sampler(entry.dataset)) is not None:
            stack.enter_context(_unpadded(sampler))
            entry.differs_by_rank = True
        if entry.stream and entry.differs_by_rank is None:
            entry.differs_by_rank = _differs(entry, seed, group, values_behind)
        entry.presharded = (group.rank, group.size) if entry.differs_by_rank else None
        stack.callback(setattr, entry, "presharded", None)
        if entry.stream:
            entry.stream.read_afresh()
        yield


def shared_facts(entry: DataEntry, facts: dict[str, str], group: Group) -> dict[str, str]:
    """Those of `facts` about `entry` that must be the same on all ranks, which ask together."""
    if not entry.presharded:
        return facts
    if not (is_data_loader(entry.dataset) and is_indexed(entry.dataset.dataset)):
        return {}
    sampler = sampler_of(entry.dataset)
    listed = getattr(sampler, "indices", sampler if isinstance(sampler, Sequence | np.ndarray) else ())
    rows = np.concatenate(group.gather(np.unique(np.asarray(listed, np.int64))))
    apart = len(np.unique(rows)) == len(rows)  # Otherwise each rank has drawn a split of its own.
    return {name: text for name, text in facts.items() if not (apart and name.startswith("sampler's"))}


def _differs(entry: DataEntry, seed: int, group: Group, values_behind: ValuesBehind) -> bool:
    """Whether the ranks' first items differ. If they also do at each read, whether the stream knows its rank."""

    def first() -> str:
        entry.stream.read_afresh()  # type: ignore[union-attr]
        items = entry.first_items(1 if entry.in_batches else _COMPARED, seed)
        return digest([{key: digest(value) for key, value in item.items()} for item in items])

    own = first()
    if len(set(group.gather(own))) == 1:
        return False
    repeats, facts = zip(*group.gather((first() == own, fingerprint(entry.given))), strict=True)
    if all(repeats) or any(other != facts[0] for other in facts):
        return True
    read = entry.dataset
    if is_data_loader(read):  # Its own processes could not be watched.
        read = read.dataset if not is_indexed(read.dataset) else sampler_of(read)
    values = values_behind([("stream", read), ("__iter__", getattr(type(read), "__iter__", None))])
    ranks = {(at, name) for at, (name, value) in enumerate(values) if type(value) is int and value == group.rank}
    with entry.stream.lent():  # type: ignore[union-attr]
        asks, places = zip(*group.gather((_asks_for_rank(read), ranks)), strict=True)
    return any(asks) or bool(set.intersection(*places))


def _asks_for_rank(items: Any) -> bool:
    """Whether making the first of `items` calls `get_rank`, or looks the rank up in the environment."""
    asks, before = False, sys.gettrace()

    def note(frame: FrameType, *_: Any) -> None:
        nonlocal asks
        name = frame.f_code.co_qualname
        asks |= name == "get_rank" or (name == "_Environ.__getitem__" and frame.f_locals["key"] in _RANK_VARIABLES)

    sys.settrace(note)
    try:
        next(iter(items), None)
    finally:
        sys.settrace(before)
    return asks


@contextmanager
def _unpadded(sampler: Any) -> Iterator[None]:
    """Keep it from repeating or dropping samples to give all ranks equally many."""
    before, total = dict(vars(sampler)), len(sampler.dataset)
    sampler.total_size, sampler.num_samples = total, len(range(sampler.rank, total, sampler.num_replicas))
    try:
        yield
    finally:
        sampler.total_size, sampler.num_samples = before["total_size"], before["num_samples"]
