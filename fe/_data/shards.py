"""One rank's shard of each batch, when several take each step together."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from fe._collective import Group, Shard, shard_of, take_shard
from fe._core.modes import Phase
from fe._data.entry import DataEntry
from fe._data.job import Result, Task, join
from fe._data.loader import Batches, Loader
from fe._data.manager import WorkerManager
from fe._data.opening import Request
from fe._plan.pipeline import PipelinePlan
from fe.dataset._composed import Grouped, filters_in
from fe.op.numpyop.numpyop import FilteredData

Results = Generator[tuple[Task, Result], None, None]


def sharded_loader(
    plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group
) -> Loader:
    """The loader whose batches, over all of `group`, are those of one rank alone. All must read it in step."""
    entry: DataEntry = plan.source  # type: ignore[assignment]
    grouped, options = isinstance(entry.dataset, Grouped), plan.ops.options
    if entry.streams or (plan.batch_size is None and not grouped):
        return _Relayed(plan, phase, request, manager, group)
    drops = plan.ops.filters or filters_in(entry.dataset) or request.max_skipped is not None
    if grouped or drops or plan.ops.after or options.collate_fn or options.bucket_by or options.pad_value is not None:
        return _Pooled(plan, phase, request, manager, group)
    return _Split(plan, phase, request, manager, group)


class _Split(Loader):
    """Each rank loads its own samples, and needs to know nothing of the others'."""

    def _own_rows(self, task: Task) -> int:
        return len(shard_of(task.rows, self._group.rank, self._group.size))

    def _results(self) -> Results:
        with closing(super()._results()) as results:
            for task, (batch, dropped) in results:
                yield task, Result(Shard(batch, self._own_rows(task)), dropped)


class _Pooled(_Split):
    """Each rank loads its own samples. They are then pooled, as removing or padding one bears on the whole batch."""

    def _results(self) -> Results:
        self._job.refills = True
        with closing(Loader._results(self)) as results:
            for task, result in results:
                parts = [part for part in self._group.gather(result if self._own_rows(task) else None) if part]
                dropped = {position: fate for part in parts for position, fate in part.dropped.items()}
                output: Any = join([part.output for part in parts], self._reader.describe)
                if not self._refills:
                    output = self._finish(output, task.part) if len(output) else FilteredData()
                yield task, Result(output, dropped)

    def _run(self) -> Batches:
        with closing(super()._run()) as batches:
            for batch in batches:
                yield take_shard(batch, self._group.rank, self._group.size)


class _Relayed(Loader):
    """Rank 0 reads data that cannot give a rank its rows alone, and passes it on."""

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
            batches: Iterator[dict[str, Any]] = iter(()) if group.rank else own
            while (batch := group.broadcast(next(batches, None))) is not None:
                yield take_shard(batch, group.rank, group.size)
        self.ended = True
