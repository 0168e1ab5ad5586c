"""Decide where tasks run, and hand them to workers in a fixed order."""

import copy
import hashlib
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from fe._core.cores import cpu_count
from fe._core.errors import warn
from fe._core.nest import leaves
from fe._data.job import LoadJob, Result, Task
from fe._data.pickling import dump_job
from fe._data.pool import AHEAD, Failed, Lost, Pool, Worker
from fe._data.readers import EpochReader
from fe._plan.node import flatten
from fe.op.numpyop._block import SampleBlock

Runner = Callable[[Task], Result]
Results = Generator[tuple[Task, Result], None, None]

_PATIENCE = 0.5
"""The seconds spent on loading before workers are considered, which is about what starting them costs."""

_TASK_SECONDS = 3e-4
_BYTE_SECONDS = 5e-10
"""What it costs to have a worker run a task, and for each byte that comes back."""

_MOST_WORKERS = 16
_MOST_BYTES = 2 << 30
"""Ops and data sets that are larger than this are copied for workers only if the user asks for workers."""


class WorkerManager:
    """A Pipeline's workers.

    Attributes:
        size: The number of workers. None measures how many pay.
    """

    def __init__(self, timeout: float | None) -> None:
        self.size: int | None = None
        self._timeout = timeout
        self._pool: Pool | None = None
        self._busy = False
        self._chosen: dict[Hashable, int] = {}
        self._meters: dict[Hashable, _Meter] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerManager, (self._timeout,)

    def release(self) -> None:
        """End the workers."""
        if self._pool is not None:
            self._pool.stop()
        self._pool = None

    def results(
        self,
        plan: Hashable,
        job: LoadJob,
        reader: EpochReader,
        tasks: Iterator[Task],
        run_here: Runner,
        run_all_here: Callable[[Iterator[Task]], Results],
    ) -> Results:
        """Each task with its result, in order. Those that no worker takes go to `run_all_here`."""
        if self.size is None and plan not in self._chosen:
            yield from self._measure(plan, job, reader, tasks, run_here)
        count = self._chosen.get(plan, 0) if self.size is None else self.size
        if count and not self._busy:  # A loader that opens while another has the workers does without.
            first = next(tasks, None)
            if first is None:
                return
            tasks = itertools.chain([first], tasks)
            self._busy = True
            try:
                pool = yield from self._start(plan, job, reader, count, tasks, run_here)
                if pool and (self.size is not None or (yield from self._agrees(pool, plan, tasks, run_here))):
                    yield from self._spread(pool, plan, job, reader, tasks, run_here)
            except (GeneratorExit, Exception):
                raise
            except BaseException:  # An interrupt may have cut a message in two.
                self.release()
                raise
            finally:
                self._busy = False
                if self._pool:
                    for worker in self._pool.workers:
                        worker.cancel()
        yield from run_all_here(tasks)

    def _measure(
        self, plan: Hashable, job: LoadJob, reader: EpochReader, tasks: Iterator[Task], run_here: Runner
    ) -> Results:
        """Run tasks here until it is clear how many workers would pay."""
        meter = self._meters.setdefault(plan, _Meter())
        for task in tasks:
            count = meter.workers()
            before = _fingerprint(job, reader) if count else None
            start = time.perf_counter()
            result = run_here(task)
            done = time.perf_counter()
            if count is not None:
                # Ops or data sets that keep state would give other values in workers, and timing must change none.
                self._chosen[plan] = count if before and before == _fingerprint(job, reader) else 0
                yield task, result
                return
            yield task, result
            meter.add(done - start, time.perf_counter() - done, result)

    def _start(
        self, plan: Hashable, job: LoadJob, reader: EpochReader, count: int, tasks: Iterator[Task], run_here: Runner
    ) -> Generator[tuple[Task, Result], None, Pool | None]:
        """Give the workers the job, and return them. Where they were not asked for, work here while they start."""
        if stateful := _stateful(job):
            warn(
                f"{stateful[0]} keeps state, and each worker changes only its own copy. The results depend on "
                "num_process, and a resumed run may differ. Pass num_process=0."
            )
        if self._pool and len(self._pool.workers) != count and (self.size or len(self._pool.workers) < count):
            self.release()
        try:
            pool = self._pool = self._pool or Pool(count)
            for step in (lambda: pool.load(_portable(job, reader)), pool.confirm):
                while self.size is None and not pool.started and not pool.answered():
                    if (task := next(tasks, None)) is None:
                        return None
                    yield task, run_here(task)
                if self._pool is not pool:
                    return None
                step()
        except (Failed, Lost) as error:
            self.release()
            if self.size is not None:
                raise RuntimeError(
                    "The workers could not be given the Pipeline's ops and data set. Open files, locks and connections "
                    f"inside the method that uses them, or pass num_process=0. The cause:\n{error.args[0]}"
                ) from error.__cause__
            warn(f"Loading goes on without workers, which could not be given the ops and data set:\n{error.args[0]}")
            self._chosen[plan] = 0
        return self._pool

    def _agrees(
        self, pool: Pool, plan: Hashable, tasks: Iterator[Task], run_here: Runner
    ) -> Generator[tuple[Task, Result], None, bool]:
        """Run one task both here and in a worker. Where they differ, the workers miss something that the script set."""
        if (task := next(tasks, None)) is None:
            return False
        pool.workers[0].give(task._replace(state={}))
        result = run_here(task)
        try:
            agrees = _equal(pool.workers[0].take(self._timeout), result)
        except (Failed, Lost):
            agrees = False
        if not agrees:
            self._stay_here(plan)
        yield task, result
        return agrees and self._pool is pool

    def _stay_here(self, plan: Hashable) -> None:
        warn(
            "Loading goes on without workers, as one gave another result than this process. A worker imports modules "
            "anew: what the script changed in one, set inside the op or the data set that needs it."
        )
        self.release()
        self._chosen[plan] = 0

    def _spread(
        self, pool: Pool, plan: Hashable, job: LoadJob, reader: EpochReader, tasks: Iterator[Task], run_here: Runner
    ) -> Results:
        pending: deque[tuple[Task, Worker]] = deque()
        turns = itertools.cycle(pool.workers)
        failure: Exception | None = None

        def top_up() -> None:
            nonlocal failure
            try:
                while not failure and len(pending) < AHEAD * len(pool.workers) and (task := next(tasks, None)):
                    worker = next(turns)
                    worker.give(task._replace(state={}))
                    pending.append((task, worker))
            except Exception as error:  # It is raised when its turn comes, as it would be without workers.
                failure = error

        top_up()
        while pending and self._pool is pool:
            task, worker = pending.popleft()
            result = self._collect(task, worker, plan, job, reader, run_here)
            if self._pool is pool:
                top_up()
            yield task, result
            del result
        for task, _ in pending:  # The workers were released meanwhile.
            yield task, run_here(task)
        if failure:
            raise failure

    def _collect(
        self, task: Task, worker: Worker, plan: Hashable, job: LoadJob, reader: EpochReader, run_here: Runner
    ) -> Any:
        phase = job.stages[task.part].phase
        try:
            return worker.take(self._timeout)
        except Lost as lost:
            self.release()
            what, label, position, remedy = lost.args
            sample = (
                reader.describe(position)
                if position >= 0
                else f"the batch that starts with {reader.describe(task.first)}"
            )
            raise RuntimeError(
                f"A Pipeline worker {what} in {label or 'the loader'}, on {sample}, in {phase}. {remedy}."
            ) from None
        except Failed as failed:
            trace = failed.args[0]
        # A sample is a pure function of its position, so it fails here too, with its own type and a live traceback.
        result = run_here(task)
        if self.size is None:
            self._stay_here(plan)
            return result
        raise RuntimeError(f"A Pipeline worker failed in {phase}, on work that succeeds with num_process=0:\n{trace}")


class _Meter:
    """The time that tasks take in this process, and the time that their consumer takes."""

    def __init__(self) -> None:
        self._loading: list[float] = []
        self._using: list[float] = []
        self._spent = 0.0
        self._bytes = 0

    def add(self, loading: float, using: float, result: Result) -> None:
        self._loading.append(loading)
        self._using.append(using)
        if len(self._loading) > 1:  # The first task pays for imports.
            self._spent += loading
        if len(self._loading) <= 2:
            output = result.output.columns if isinstance(result.output, SampleBlock) else result.output
            self._bytes = max(self._bytes, sum(getattr(leaf, "nbytes", 8) for leaf in leaves(output)))

    def workers(self) -> int | None:
        """How many workers pay. None while it is too early to say."""
        count = len(self._loading)
        if count < 2 or (self._spent < _PATIENCE and count != 50):
            return None
        loading, using = (sorted(times)[(count - 1) // 2] for times in (self._loading, self._using))
        cores = cpu_count()
        if cores < 2 or loading < 4 * (_TASK_SECONDS + self._bytes * _BYTE_SECONDS) or loading < 0.1 * using:
            return 0
        if self._spent < _PATIENCE:
            return None
        return min(cores, _MOST_WORKERS, math.ceil(1.5 * loading / max(using, 1e-6)))


def _equal(first: Any, second: Any) -> bool:
    """Whether two results hold the same data. Objects that are not data count as equal if their classes' names are."""
    if isinstance(first, SampleBlock) and isinstance(second, SampleBlock):
        return _equal([first.columns, first.positions], [second.columns, second.positions])
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, np.ndarray | np.generic) and isinstance(second, np.ndarray | np.generic):
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        return (
            _equal(first.tolist(), second.tolist()) if first.dtype.kind in "OT" else first.tobytes() == second.tobytes()
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, int | float | str | bytes):
        return repr(first) == repr(second)
    return type(first).__name__ == type(second).__name__


def _portable(job: LoadJob, reader: EpochReader) -> LoadJob:
    twin = copy.copy(job)
    twin.datasets, twin.watch = reader.sent_datasets(), None
    return twin


def _stateful(job: LoadJob) -> list[str]:
    return [
        node.label
        for stage in job.stages
        for node in flatten(stage.plan.nodes)
        if not node.spec.fit and node.op.state_dict()
    ]


def _fingerprint(job: LoadJob, reader: EpochReader) -> bytes | None:
    """A digest of the ops and data sets that workers would get. None if they cannot or should not be sent."""
    if _stateful(job):
        return None
    try:
        header, buffers = dump_job(([stage.plan for stage in job.stages], reader.sent_datasets()))
    except Exception as error:
        warn(f"Workers would speed up the Pipeline, but its ops or data set cannot be sent to them: {error}")
        return None
    if len(header) + sum(buffer.raw().nbytes for buffer in buffers) > _MOST_BYTES:
        return None
    digest = hashlib.blake2b(header)
    for buffer in buffers:
        digest.update(buffer.raw()[: 1 << 20])
    return digest.digest()
