"""One epoch of batches, with a cursor."""

import functools
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple, Self

from fe._collective import ALONE, Group
from fe._core.errors import DataError, GraphError, check_count, warn
from fe._core.modes import Phase
from fe._core.seeds import derive
from fe._data.buckets import WINDOW, into_buckets
from fe._data.bulk import can_load_in_bulk, in_bulk
from fe._data.entry import DataEntry
from fe._data.job import LoadJob, Result, Task, join
from fe._data.manager import WorkerManager
from fe._data.opening import Request, open_reader
from fe._data.readers import State
from fe._plan.pipeline import PipelinePlan
from fe.dataset._composed import filters_in
from fe.op.numpyop._block import SampleBlock
from fe.op.numpyop._run import Dropped
from fe.op.numpyop.numpyop import FilteredData

Batches = Generator[dict[str, Any], None, None]
Results = Iterator[tuple[Task, Result]]


class _Window(NamedTuple):
    """How far the batches of the samples that were sorted into buckets have been handed out.

    Attributes:
        room: The samples that were asked for.
        done: The batches that were made.
        returned: The samples of removed batches, which others are to replace.
    """

    room: int
    done: int = 0
    returned: int = 0


class Loader:
    """The batches of one epoch, as dicts of NumPy arrays. Use it in a `with` block.

    Attributes:
        steps: The number of batches to expect, or None for a stream of unknown length. Removing or skipping samples
            can make it fewer.
        ended: Whether the last batch is known to have been handed out.
    """

    def __init__(
        self, plan: PipelinePlan, phase: Phase, request: Request, manager: WorkerManager | None, group: Group = ALONE
    ) -> None:
        self._plan, self._phase, self.request, self._manager, self._group = plan, phase, request, manager, group
        entry: DataEntry = plan.source  # type: ignore[assignment]
        caps = [
            check_count("steps", cap) for cap in (request.steps, request.max_steps, request.first) if cap is not None
        ]
        stages, reader = open_reader(entry, plan, phase, request, group.rank, group.size)
        filters = [op for stage in stages for op in stage.plan.filters] + filters_in(entry.dataset)
        drops = bool(filters) or request.max_skipped is not None
        self._reader, self._bucket_by = reader, plan.ops.options.bucket_by
        self._refills = reader.by_sample and (drops or bool(self._bucket_by))
        key = derive(request.seed, phase.mode, phase.ds_id, phase.epoch)
        self._job = LoadJob(stages, reader.datasets, key, request.max_skipped is not None, self._refills)
        self._job.settle_salts(request.salts)
        self._drop_last = plan.ops.options.drops_last_in(phase.mode) and not request.once
        self._replaces = phase.mode == "train" and not request.once
        self._limit = min(caps, default=None)
        self._budget = reader.size if request.steps is None or (filters and not self._replaces) else None
        self._end = self._budget
        if reader.by_sample and self._replaces and any(op.replacement for op in filters):
            self._end = None
        elif not (drops or reader.has_seams or self._bucket_by) and self._limit is not None:
            self._end = min(self._limit * reader.stride, self._end or self._limit * reader.stride)
        if (request.steps is None or self._budget) and (size := reader.expected()) is not None:
            caps.append(size // reader.stride if self._drop_last else -(-size // reader.stride))
        self.steps = min(caps, default=None)
        self._position = self._step = self._spent = self._skips = self._barren = 0
        self._state: State = reader.state_dict()
        self._commits = bool(entry.streams or entry.is_source) and not request.warmup
        self._window: _Window | None = None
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
            self._reader.restart()
            self._state, self._window = self._reader.state_dict(), None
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
        goes_on = self.request.carries_on(self._phase) and (not self.ended or self._step == self._limit)
        if self._begun and not (goes_on or self.request.warmup):
            self._reader.end_epoch()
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
            "reader": self._reader.state_at(self._state, self._position),
            "window": self._window and list(self._window),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the cursor that `state_dict` returned."""
        if self._batches is not None:
            raise RuntimeError("Load a loader's state before iterating over it.")
        self._position, self._step = state["position"], state["step"]
        self._spent, self._skips = state["spent"], state["skipped"]
        self._state = state.get("reader") or self._reader.migrate(self._position, state["origin"])
        self._window = _Window(*state["window"]) if state.get("window") else None
        self._reader.load_state_dict(self._state)

    def _run(self) -> Batches:
        self._begun = True
        try:
            if self._step != self._limit and self._spent != self._budget:
                self._reader.load_state_dict(self._reader.state_at(self._state, self._position))
                with closing(self._reader), closing(self._results()) as results:
                    yield from self._refill(results) if self._refills else self._direct(results)
        except Exception:
            self.check_keys()
            raise
        self.ended = True
        self._check_length()

    def _results(self) -> Generator[tuple[Task, Result], None, None]:
        run_here = functools.partial(self._job, describe=self._reader.describe)
        if self.request.warmup:
            return ((task, run_here(task)) for task in self._tasks())

        def run_all_here(tasks: Iterator[Task]) -> Generator[tuple[Task, Result], None, None]:
            for task in tasks:
                yield task, run_here(task)
                if self._group.size == 1 and self._reader.in_bulk and can_load_in_bulk(self._job):
                    yield from in_bulk(self._reader, run_here, self._end, self._drop_last)
                    yield from ((task, run_here(task)) for task in tasks)
                    return

        if self._manager is None:
            return run_all_here(self._tasks())
        return self._manager.results(self._plan, self._job, self._reader, self._tasks(), run_here, run_all_here)

    def _tasks(self) -> Iterator[Task]:
        end, reader, left_out = self._end, self._reader, 0
        while (end is None or reader.position < end) and left_out < 3:  # After three, no pass fills a batch.
            task = reader.read(reader.stride if end is None else min(reader.stride, end - reader.position))
            if task is None:
                return
            if self._drop_last and not self._refills and task.stop - task.start < reader.stride:
                left_out += 1
                continue
            left_out = 0
            yield task

    def _direct(self, results: Results) -> Batches:
        """Each task makes one batch."""
        for task, (batch, dropped) in results:
            if dropped:
                self._record(dropped, task.stop, task.rows)
            self._advance(task.state, task.stop, task.stop)
            if isinstance(batch, FilteredData):
                self._count_barren(1)
                continue
            self._step += 1
            self._barren = 0
            yield self._job.stages[task.part].counted(batch, task.rows - len(dropped))
            if self._step == self._limit:
                return

    def _refill(self, results: Results) -> Batches:
        """Fill each batch, or each window of batches, with the samples that are left of several tasks."""
        hand_out = self._hand_out_buckets if self._bucket_by else self._hand_out
        held: list[SampleBlock] = []
        count, room, state, position, spent = 0, self._room(), self._state, self._position, self._spent
        for task, (block, dropped) in results:
            taken = row = 0
            for position in range(task.start + 1, task.stop + 1):
                if (fate := dropped.get(position - 1)) is None:
                    row, count, spent = row + 1, count + 1, spent + 1
                else:
                    spent += not (fate.replacement and self._replaces)
                    if not self._window:  # A window that is filled again has had its samples recorded.
                        self._record({position - 1: fate}, position)
                    self._count_barren(1)
                if count == room or spent == self._budget:
                    held.append(block.select(slice(taken, row)))
                    yield from hand_out(held, count, task.state, position, spent)
                    held, count, room, taken, spent = [], 0, self._room(), row, self._spent
                    if self._step == self._limit or spent == self._budget:
                        return
                elif fate is None and not self._job.stages[0].plan.after:
                    self._barren = 0
            held.append(block.select(slice(taken, row)))
            state = task.state
        yield from hand_out(held, count, state, position, spent)

    def _room(self) -> int:
        """How many samples are gathered before they are batched. An epoch gathers none that it will not use."""
        if self._window:
            return self._window.room
        if not self._bucket_by:
            return self._reader.stride
        length = self.request.epoch_length
        return self._reader.stride * (WINDOW if length is None else min(WINDOW, length - self._step))

    def _hand_out(self, held: list[SampleBlock], count: int, state: State, position: int, spent: int) -> Batches:
        batch: Any = FilteredData(replacement=False)
        if count == self._reader.stride or (count and not self._drop_last):
            batch = self._finish(join(held, self._reader.describe))
        if isinstance(batch, FilteredData):
            self._advance(state, position, spent - count * (batch.replacement and self._replaces))
            self._count_barren(count)
            return
        self._advance(state, position, spent)
        self._step += 1
        self._barren = 0
        yield batch

    def _hand_out_buckets(
        self, held: list[SampleBlock], count: int, state: State, position: int, spent: int
    ) -> Batches:
        """The cursor stays before a window until its last batch, so a resume sorts the same samples again."""
        size, describe, window = self._reader.stride, self._reader.describe, self._window or _Window(self._room())
        seed = derive(self._job.key, "buckets", position) if self.request.shuffle else None
        blocks = []
        if kept := count - count % size * self._drop_last:
            blocks = into_buckets(join(held, describe).select(slice(kept)), self._bucket_by or "", size, seed, describe)
        else:
            self._advance(state, position, spent)
        for block in blocks[window.done :]:
            batch = self._finish(block)
            replaced = isinstance(batch, FilteredData) and batch.replacement and self._replaces
            self._window = window = _Window(window.room, window.done + 1, window.returned + len(block) * replaced)
            if window.done == len(blocks):
                self._window = None
                self._advance(state, position, spent - window.returned)
            if isinstance(batch, FilteredData):
                self._count_barren(len(block))
                continue
            self._step += 1
            self._barren = 0
            yield batch
            if self._step == self._limit:
                return

    def _finish(self, block: SampleBlock, part: int = 0) -> dict[str, Any] | FilteredData:
        stage = self._job.stages[part]
        return stage.counted(stage.finish(block, self._job.start(part, self._reader.describe)), len(block))

    def _advance(self, state: State, position: int, spent: int) -> None:
        """Commit the reader's state, as the samples before `position` are consumed."""
        self._state, self._position, self._spent = state, position, spent
        if self._commits:
            self._reader.commit(state, position)

    def _record(self, dropped: Mapping[int, Dropped], seen: int, unit: int = 1) -> None:
        """List the samples that were skipped, and stop if they are too many. `seen` counts `unit`s of samples."""
        request = self.request
        for position, fate in sorted(dropped.items()):
            if not fate.error or request.max_skipped is None:
                continue
            index, file = self._reader.locate(position)
            cause = f"{fate.op} raised {fate.error} on {self._reader.describe(position)}"
            if not request.warmup:
                if not self._skips:
                    warn(f"Skipping a sample in {self._phase}: {cause}. The history lists every skipped sample.")
                record = {"index": index, "file": file, "op": fate.op, "error": fate.error}
                request.skipped.append({**self._phase._asdict(), **record})
            self._skips += 1
            total = unit * max(seen, self._reader.expected() or 100 // unit)
            if self._skips > max(1, request.max_skipped * total):
                raise DataError(
                    f"{self._skips} samples failed in {self._phase}, more than max_skipped={request.max_skipped} of "
                    f"{total}. The last: {cause}. Mend the data or the op, or raise max_skipped."
                )

    def _count_barren(self, count: int) -> None:
        self._barren += count
        if self._barren > max(1000, 2 * (self._reader.size or 50_000)):
            raise DataError(f"The last {self._barren} items in {self._phase} were all removed. Check each RemoveIf.")

    def _check_length(self) -> None:
        if not self._step:
            self.check_keys()
            causes = "the data is empty or used up, every sample was removed, or drop_last left out the only batch"
            raise DataError(f"There is no batch in {self._phase}: {causes}.")
        asked = self.request.steps is not None or self._budget is not None
        if self._reader.ran_out and asked and self._step < (self.steps or 0):
            warn(f"The data ended after {self._step} of {self.steps} batches in {self._phase}, so the epoch is short.")

    def check_keys(self) -> None:
        """Raise the GraphError that is behind a failure, if there is one."""
        try:
            self.request.check()
        except GraphError as error:
            raise error from None
        except Exception:  # The check met the same fault, which the caller reports.
            return
