"""One rank's shard of each batch, when several take each step together."""

import dataclasses
from collections.abc import Mapping, Sized
from contextlib import closing
from typing import Any

import numpy as np

from fe._collective import Group, Shard, rows_to_load, shard_of
from fe._core.errors import DataError
from fe._core.modes import Phase
from fe._core.seeds import derive
from fe._data.divide import DividingLoader, Divisible, Results, pad_alike
from fe._data.entry import DataEntry
from fe._data.job import Result, join
from fe._data.loader import Batches, Loader
from fe._data.manager import WorkerManager
from fe._data.opening import Request
from fe._data.readers import BATCH_STRIDE
from fe._plan.pipeline import PipelinePlan
from fe.dataset._composed import Grouped, filters_in
from fe.op.numpyop._block import SampleBlock, rows_of
from fe.op.numpyop.numpyop import FilteredData


def sharded_loader(
    plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
) -> Loader:
    """The loader whose batches, over all of `group`, are those of one rank alone. All must read it in step."""
    entry: DataEntry = plan.source  # type: ignore[assignment]
    if entry.presharded:
        return _Presharded(plan, phase, request, manager, group)
    if entry.streams or (plan.batch_size is None and not isinstance(entry.dataset, Grouped)):
        return _Relayed(plan, phase, request, manager, group)
    parts = [ops for _, ops in plan.parts] or [plan.ops]
    drops = filters_in(entry.dataset) or request.max_skipped is not None
    if drops or any(ops.filters or ops.after or ops.options.bucket_by for ops in parts):
        return _Regrouped(plan, phase, request, manager, group)
    return _Split(plan, phase, request, manager, group)


class _Split(Loader):
    """Each rank loads and collates its own samples."""

    def _results(self) -> Results:
        group, full = self._group, self._plan.batch_size or 0
        with closing(super()._results()) as results:
            for task, (batch, dropped) in results:
                if (pad_value := self._job.stages[task.part].plan.options.pad_value) is not None:
                    pad_alike(batch, pad_value, group)
                yield task, Result(Shard(batch, len(shard_of(task.rows, group.rank, group.size, full))), dropped)


class _Regrouped(DividingLoader):
    """Each rank loads its own samples, but removing or sorting some may move others into another rank's shard.

    So batches are formed from outlines, which all ranks have, and a sample is sent only to a rank that lacks it. Ops
    that follow the Batch op need the whole batch.
    """

    def _blocks(self) -> Results:
        group, key = self._group, self._bucket_by
        self._held: list[SampleBlock] = []
        with closing(super()._blocks()) as results:
            for task, (block, dropped) in results:
                if not shard_of(task.rows, group.rank, group.size, self._plan.batch_size or 0):
                    block, dropped = block.select(slice(0)), {}
                self._held += [block] if len(block) else []
                if key or group.total([len(dropped)])[0]:
                    sized: Any = {key: list(map(_outline, rows_of(block.columns[key])))} if key and len(block) else {}
                    outlines, fates = zip(*group.gather((SampleBlock(sized, block.positions), dropped)), strict=True)
                    yield task, Result(join(outlines, None), {at: fate for own in fates for at, fate in own.items()})
                elif self._reader.by_sample:
                    yield task, Result(SampleBlock({}, np.arange(task.start, task.stop)), {})
                else:
                    yield task, Result(SampleBlock({}, task.start * BATCH_STRIDE + np.arange(task.rows)), {})

    def _finish(self, block: SampleBlock, part: int = 0) -> Any:
        group, ops, full = self._group, self._job.stages[part].plan, self._plan.batch_size or 0
        samples = self._fetch(block.positions, whole=bool(ops.after))
        if ops.after:
            found = super()._finish(samples, part)
            return found if isinstance(found, FilteredData) else found.shard(group.rank, group.size)
        batch = self._collate(samples, part)
        if ops.options.pad_value is not None:
            pad_alike(batch, ops.options.pad_value, group)
        return Shard(batch, len(shard_of(len(block), group.rank, group.size, full)))

    def _fetch(self, positions: np.ndarray, whole: bool) -> SampleBlock:
        """This rank's samples of the batch at `positions`, or all of them."""
        group = self._group

        def wanted_by(rank: int) -> np.ndarray:
            rows = rows_to_load(len(positions), rank, group.size, self._plan.batch_size or 0)
            return positions if whole else positions[rows.start : rows.stop]

        def held_of(wanted: np.ndarray) -> list[SampleBlock]:
            return list(filter(len, (block.select(np.isin(block.positions, wanted)) for block in self._held)))

        found = held_of(own := wanted_by(group.rank))
        if group.total([len(own) - sum(map(len, found))])[0]:
            others = (rank for rank in range(group.size) if rank != group.rank)
            sent = {rank: blocks for rank in others if (blocks := held_of(wanted_by(rank)))}
            found += [block for blocks in group.exchange(sent).values() for block in blocks]
        self._held = list(filter(len, (block.select(~np.isin(block.positions, positions)) for block in self._held)))
        return join(found, self._reader.describe)


def _outline(value: Any) -> Any:
    """Something small that has the length of `value`."""
    return range(len(value)) if isinstance(value, Sized) and getattr(value, "shape", None) != () else value


class _Relayed(DividingLoader):
    """Rank 0 reads data that cannot give a rank its rows alone, and sends each its shard."""

    def __init__(
        self, plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
    ) -> None:
        super().__init__(plan, phase, request, manager)
        self._receivers = group

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._receivers.rank:
            super().load_state_dict(state)

    def _run(self) -> Batches:
        group = self._receivers
        with closing(super()._run()) as own:
            while True:
                batch: Any = None if group.rank else next(own, None)
                shards = {rank: batch.shard(rank, group.size) for rank in range(group.size)} if batch else {}
                if not (received := group.exchange(shards)):
                    break
                yield received[0]
        self.ended = True


class _Presharded(DividingLoader):
    """Each rank reads a stream that gives it only its own part. One that has run out waits for the others to."""

    def __init__(
        self, plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
    ) -> None:
        if plan.batch_size and not plan.source.in_batches:  # type: ignore[union-attr]
            if plan.batch_size < group.size:
                raise DataError(
                    f"Each of the {group.size} workers has a stream of its own in {phase}, but a batch has only "
                    f"{plan.batch_size} samples. Raise batch_size, which is that of all workers together."
                )
            share = len(shard_of(plan.batch_size, group.rank, group.size))
            plan = dataclasses.replace(plan, ops=dataclasses.replace(plan.ops, batch_size=share))
        super().__init__(plan, phase, request, manager)
        self._job.key, self._peers = derive(self._job.key, group.rank), group

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self._peers.gather(super().state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state["ranks"][self._peers.rank])

    def _run(self) -> Batches:
        group, batch = self._peers, None
        with closing(super()._run()) as own:
            while True:
                found: Divisible | None = next(own, None)  # type: ignore[assignment]
                batch, self.ended = found.take(range(found.count)) if found else batch, False
                reading, lacking = group.total([found is not None, batch is None])
                if not reading:
                    break
                if lacking:
                    batches = group.gather(batch)
                    batch = batch or next(filter(None, batches))
                shard = Shard(batch, found.count if found else 0)  # type: ignore[arg-type]
                if (pad_value := self._plan.ops.options.pad_value) is not None:
                    pad_alike(shard, pad_value, group)
                yield shard
        self.ended = True


class TrialLoader(DividingLoader):
    """Rank 0's data, for trying a step on parts of a batch."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state["ranks"][0] if "ranks" in state else state)
