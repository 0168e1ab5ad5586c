"""One epoch of batches, with a cursor."""

import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Self

from fe._core.errors import DataError, GraphError, check_count, warn
from fe._core.modes import Phase
from fe._core.seeds import derive
from fe._data.bulk import can_load_in_bulk, in_bulk
from fe._data.entry import DataEntry
from fe._data.job import LoadJob, Result, Task, Transform, join
from fe._data.manager import WorkerManager
from fe._data.readers import Feed, GroupFeed, IndexFeed, StreamFeed
from fe._plan.pipeline import PipelinePlan
from fe.dataset._composed import Grouped, filters_in
from fe.op.numpyop._block import SampleBlock
from fe.op.numpyop._generators import Salts
from fe.op.numpyop._run import Dropped
from fe.op.numpyop.numpyop import FilteredData

Batches = Generator[dict[str, Any], None, None]
Results = Iterator[tuple[Task, Result]]


@dataclass
class Request:
    """What a loader is asked for.

    Attributes:
        seed: The Pipeline's seed.
        shuffle: Whether to shuffle.
        keys: The keys wanted. None means all.
        steps: The number of batches, reached by going through the data again if need be.
        max_steps: The most batches.
        warmup: Leave no mark.
        max_skipped: The share of samples that may raise and be skipped. None lets the first error through.
        skipped: Where the records of skipped samples go.
        check: Raises a GraphError if the keys do not fit, which explains an error better than its symptom does.
        stacks: Samples may be fetched and transformed all at once.
        salts: What sets apart the generators that ops and data sets hold. Those of new ones are added.
        once: Give each sample exactly once, as a test does, whatever the mode.
    """

    seed: int
    shuffle: bool = False
    keys: Set[str] | None = None
    steps: int | None = None
    max_steps: int | None = None
    warmup: bool = False
    max_skipped: float | None = None
    skipped: list[dict[str, Any]] = field(default_factory=list)
    check: Callable[[], Any] = lambda: None
    stacks: bool = True
    salts: Salts = field(default_factory=dict)
    once: bool = False


class Loader:
    """The batches of one epoch, as dicts of NumPy arrays. Use it in a `with` block.

    Attributes:
        steps: The number of batches to expect, or None for a stream of unknown length. Removing or skipping samples
            can make it fewer.
        ended: Whether the last batch is known to have been handed out.
    """

    def __init__(self, plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None) -> None:
        self._plan, self._phase, self.request, self._manager = plan, phase, request, manager
        source: DataEntry = plan.source  # type: ignore[assignment]
        key = derive(request.seed, phase.mode, phase.ds_id, phase.epoch)
        stages, feed = _open(source, plan, phase, request, derive(key, "order") if request.shuffle else None)
        filters = [op for stage in stages for op in stage.plan.filters] + filters_in(source.dataset)
        drops = bool(filters) or request.max_skipped is not None
        self._feed = feed
        self._stream = feed if isinstance(feed, StreamFeed) else None
        self._job = LoadJob(stages, feed.datasets, key, request.max_skipped is not None, drops and feed.by_sample)
        self._job.settle_salts(request.salts)
        self._drop_last = plan.ops.options.drops_last_in(phase.mode) and not request.once
        self._replaces = phase.mode == "train" and not request.once
        caps = [check_count("steps", cap) for cap in (request.steps, request.max_steps) if cap is not None]
        self._limit = min(caps, default=None)
        self._budget = feed.size if request.steps is None or (filters and not self._replaces) else None
        self._end = self._budget
        if feed.by_sample and self._replaces and any(op.replacement for op in filters):
            self._end = None
        elif not drops and self._limit is not None:
            self._end = min(self._limit * feed.stride, self._end or self._limit * feed.stride)
        if (request.steps is None or self._budget) and (size := feed.expected()) is not None:
            caps.append(size // feed.stride if self._drop_last else -(-size // feed.stride))
        self.steps = min(caps, default=None)
        self._position = self._step = self._spent = self._skips = self._barren = 0
        self._batches: Batches | None = None
        self.ended = self._begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("The length of this stream is not known until it ends.")
        return self.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The batches that are left. After the last, the same epoch starts again."""
        if self.ended:
            self.close()
            self._position = self._step = self._spent = self._skips = 0
            self.ended = False
            self._feed.restart()
        if self._batches is None or self._batches.gi_frame is None:  # type: ignore[attr-defined]
            self._batches = self._run()
        return self._batches

    def __next__(self) -> dict[str, Any]:
        return next(self._batches or iter(self))

    def close(self) -> None:
        """Stop loading. The workers stay, for the next epoch."""
        if self._batches is not None:
            self._batches.close()
            self._batches = None
        if self._begun and self._stream and not self.request.warmup:
            self._stream.stream.end_epoch()
        self._begun = False

    def suspend(self) -> None:
        """Like `close`, but a stream stays where it is, for the loader that is given this one's cursor."""
        self._begun = False
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """The cursor just after the last batch that was handed out."""
        return {
            "position": self._position,
            "step": self._step,
            "spent": self._spent,
            "skipped": self._skips,
            "origin": self._feed.origin,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the cursor that `state_dict` returned."""
        if self._batches is not None:
            raise RuntimeError("Load a loader's state before iterating over it.")
        self._position, self._step = state["position"], state["step"]
        self._spent, self._skips = state["spent"], state["skipped"]
        self._feed.resume(state["origin"], self._position)

    def _run(self) -> Batches:
        self._begun = True
        try:
            if self._step != self._limit and self._spent != self._budget:
                with closing(self._results()) as results:
                    yield from self._refill(results) if self._job.refills else self._direct(results)
        except Exception:
            self.check_keys()
            raise
        self.ended = True
        self._check_length()

    def _results(self) -> Generator[tuple[Task, Result], None, None]:
        run_here = functools.partial(self._job, describe=self._feed.describe)
        if self.request.warmup:
            return ((task, run_here(task)) for task in self._tasks(self._position))

        def run_all_here(tasks: Iterator[Task]) -> Generator[tuple[Task, Result], None, None]:
            for task in tasks:
                yield task, run_here(task)
                if self._end is not None and self._goes_in_bulk():
                    yield from in_bulk(self._feed, self._tasks, run_here, task.stop, self._end)
                    return

        if self._manager is None:
            return run_all_here(self._tasks(self._position))
        return self._manager.results(
            self._plan, self._job, self._feed, self._tasks(self._position), run_here, run_all_here
        )

    def _goes_in_bulk(self) -> bool:
        return isinstance(self._feed, IndexFeed) and can_load_in_bulk(self._job)

    def _tasks(self, start: int) -> Iterator[Task]:
        end, feed = self._end, self._feed
        while end is None or start < end:
            task = self._task(start, start + feed.stride if end is None else min(end, start + feed.stride))
            if task is None or (self._drop_last and not self._job.refills and task.stop - start < feed.stride):
                return
            start = task.stop
            yield task

    def _task(self, start: int, stop: int) -> Task | None:
        return self._feed.task(start, stop)

    def _direct(self, results: Results) -> Batches:
        """Each task makes one batch."""
        for task, (batch, dropped) in results:
            if dropped:
                self._record(dropped, task.stop, sum(len(p.indices) for p in task.pieces[: 1 if task.paired else None]))
            self._advance(task.stop, task.stop)
            if isinstance(batch, FilteredData):
                self._count_barren(1)
                continue
            self._step += 1
            self._barren = 0
            yield batch
            if self._step == self._limit:
                return

    def _refill(self, results: Results) -> Batches:
        """Fill each batch with the samples that are left of several tasks."""
        held: list[SampleBlock] = []
        count, position, spent = 0, self._position, self._spent
        for task, (block, dropped) in results:
            taken = row = 0
            for position in range(task.start + 1, task.stop + 1):
                if (fate := dropped.get(position - 1)) is None:
                    row, count, spent = row + 1, count + 1, spent + 1
                else:
                    spent += not (fate.replacement and self._replaces)
                    self._record({position - 1: fate}, position)
                    self._count_barren(1)
                if count == self._feed.stride or spent == self._budget:
                    held.append(block.select(slice(taken, row)))
                    yield from self._hand_out(held, count, position, spent)
                    held, count, taken, spent = [], 0, row, self._spent
                    if self._step == self._limit or spent == self._budget:
                        return
                elif fate is None and not self._job.stages[0].plan.after:
                    self._barren = 0
            held.append(block.select(slice(taken, row)))
        yield from self._hand_out(held, count, position, spent)

    def _hand_out(self, held: list[SampleBlock], count: int, position: int, spent: int) -> Batches:
        batch: Any = FilteredData(replacement=False)
        if count == self._feed.stride or (count and not self._drop_last):
            describe = self._feed.describe
            batch = self._job.stages[0].finish(join(held, describe), self._job.start(0, describe))
        if isinstance(batch, FilteredData):
            self._advance(position, spent - count * (batch.replacement and self._replaces))
            self._count_barren(count)
            return
        self._advance(position, spent)
        self._step += 1
        self._barren = 0
        yield batch

    def _advance(self, position: int, spent: int) -> None:
        self._position, self._spent = position, spent
        if not self.request.warmup:
            self._feed.consume(position)

    def _record(self, dropped: Mapping[int, Dropped], seen: int, unit: int = 1) -> None:
        """List the samples that were skipped, and stop if they are too many. `seen` counts `unit`s of samples."""
        request = self.request
        for position, fate in sorted(dropped.items()):
            if not fate.error or request.max_skipped is None:
                continue
            index, file = self._feed.locate(position)
            cause = f"{fate.op} raised {fate.error} on {self._feed.describe(position)}"
            if not request.warmup:
                if not self._skips:
                    warn(f"Skipping a sample in {self._phase}: {cause}. The history lists every skipped sample.")
                record = {"index": index, "file": file, "op": fate.op, "error": fate.error}
                request.skipped.append({**self._phase._asdict(), **record})
            self._skips += 1
            total = unit * max(seen, self._feed.expected() or 100 // unit)
            if self._skips > max(1, request.max_skipped * total):
                raise DataError(
                    f"{self._skips} samples failed in {self._phase}, more than max_skipped={request.max_skipped} of "
                    f"{total}. The last: {cause}. Mend the data or the op, or raise max_skipped."
                )

    def _count_barren(self, count: int) -> None:
        self._barren += count
        if self._barren > max(1000, 2 * (self._feed.size or 50_000)):
            raise DataError(f"The last {self._barren} items in {self._phase} were all removed. Check each RemoveIf.")

    def _check_length(self) -> None:
        if not self._step:
            self.check_keys()
            causes = "the data is empty or used up, every sample was removed, or drop_last left out the only batch"
            raise DataError(f"There is no batch in {self._phase}: {causes}.")
        asked = self.request.steps is not None or self._budget is not None
        if self._stream and self._stream.ran_out and asked and self._step < (self.steps or 0):
            warn(f"The data ended after {self._step} of {self.steps} batches in {self._phase}, so the epoch is short.")

    def check_keys(self) -> None:
        """Raise the GraphError that is behind a failure, if there is one."""
        try:
            self.request.check()
        except GraphError as error:
            raise error from None
        except Exception:  # The check met the same fault, which the caller reports.
            return


def _open(
    source: DataEntry, plan: PipelinePlan, phase: Phase, request: Request, order: int | None
) -> tuple[list[Transform], Feed]:
    grouped = isinstance(source.dataset, Grouped)
    splits = source.in_batches and not grouped and bool(plan.ops.before or plan.ops.batch)
    as_is = not grouped and not splits and (source.in_batches or plan.batch_size is None)
    options = plan.ops.options
    if source.in_batches and (options.batch_size or (options.drops_last_in(phase.mode) and not grouped)):
        warn(f"A {type(source.dataset).__name__} forms its own batches: Batch's batch_size and drop_last do not apply.")
    stages = [
        Transform(ops, phase._replace(ds_id=ds_id), request.keys, request.warmup, as_is, request.stacks)
        for ds_id, ops in plan.parts or [(phase.ds_id, plan.ops)]
    ]
    if source.stream:
        return stages, StreamFeed(source, stages, request.seed, splits)
    length = None if request.once else source.length_in(phase.mode)
    if not grouped:
        return stages, IndexFeed(source, stages, order, length)
    # A set number of batches goes round the data, unless that would bring samples back in place of removed ones.
    filters = any(stage.plan.filters for stage in stages) or filters_in(source.dataset)
    scored = request.once or phase.mode == "test" or (phase.mode == "eval" and length is None)
    once = scored and (request.steps is None or bool(filters))
    return stages, GroupFeed(source, stages, request.seed, order, length, once)
