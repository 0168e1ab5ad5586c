"""One worker's share of each batch, when several take each step together."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from fe._collective import Group, Shard, shard_of, take_shard
from fe._core.modes import Phase
from fe._data.job import Result, Task, join
from fe._data.loader import Batches, Loader, Request
from fe._data.manager import WorkerManager
from fe._data.readers import IndexFeed
from fe._plan.pipeline import PipelinePlan


def sharded_loader(
    plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
) -> Loader:
    """The loader whose batches, over all of `group`, are those of one worker alone. All must read it in step."""
    loader = _Split(plan, phase, request, manager, group)
    if not isinstance(loader._feed, IndexFeed) or plan.batch_size is None:
        return _Relayed(plan, phase, request, manager, group)
    options = plan.ops.options
    if loader._job.refills or plan.ops.after or options.collate_fn or options.pad_value is not None:
        return _Pooled(plan, phase, request, manager, group)
    return loader


class _Shared(Loader):
    def __init__(
        self, plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
    ) -> None:
        super().__init__(plan, phase, request, manager)
        self._group = group

    def _rows(self, start: int, stop: int) -> range:
        return shard_of(stop - start, self._group.rank, self._group.size)


class _Split(_Shared):
    """Each worker loads its own samples, and needs to know nothing of the others'."""

    def _task(self, start: int, stop: int) -> Task | None:
        rows = self._rows(start, stop) or range(stop - start)
        task = self._feed.task(start + rows.start, start + rows.stop)
        return task and task._replace(start=start, stop=stop)

    def _goes_in_bulk(self) -> bool:
        return False

    def _run(self) -> Batches:
        start = self._position
        with closing(super()._run()) as batches:
            for batch in batches:
                count, start = len(self._rows(start, self._position)), self._position
                yield Shard(batch, count)


class _Pooled(_Split):
    """Each worker loads its own samples. They are then pooled, as removing or padding one bears on the whole batch."""

    def __init__(
        self, plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
    ) -> None:
        super().__init__(plan, phase, request, manager, group)
        self._job.refills = True

    def _results(self) -> Generator[tuple[Task, Result], None, None]:
        with closing(super()._results()) as results:
            for task, result in results:
                parts = [part for part in self._group.gather(result if self._rows(*task[:2]) else None) if part]
                dropped = {position: fate for part in parts for position, fate in part.dropped.items()}
                yield task, Result(join([part.output for part in parts], self._feed.describe), dropped)

    def _run(self) -> Batches:
        with closing(Loader._run(self)) as batches:
            for batch in batches:
                yield take_shard(batch, self._group.rank, self._group.size)


class _Relayed(_Shared):
    """Rank 0 reads data that cannot be picked by index, and passes it on."""

    def load_state_dict(self, state: Any) -> None:
        if not self._group.rank:
            super().load_state_dict(state)

    def _run(self) -> Batches:
        group = self._group
        with closing(super()._run()) as own:
            batches: Iterator[dict[str, Any]] = iter(()) if group.rank else own
            while (batch := group.broadcast(next(batches, None))) is not None:
                yield take_shard(batch, group.rank, group.size)
        self.ended = True
