"""Worker processes, as their parent sees them."""

import builtins
import os
import queue
import signal
import subprocess
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from fe._core.origin import user_frame
from fe._data.job import Task
from fe._data.pickling import dump, dump_job
from fe._data.settings import Setting, settings
from fe._data.shm import SharedFile, Spans, Status, end_of, load, receive, send

AHEAD = 2
"""The tasks that each worker is given ahead of need."""

_LENT = 2
"""How many of a worker's results the consumer may hold in shared memory. Further ones are copied out."""

_START_SECONDS = 600.0
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_BOOT = (
    "import sys, ast; path, *arguments = ast.literal_eval(sys.argv[1]); sys.path[:] = path; "
    "from fe._data.worker import main; main(*arguments)"
)


class Failed(Exception):
    """Code raised in a worker. The argument is its traceback."""


class Lost(Exception):
    """A worker died or stalled. The arguments are what happened, in which op, at which position, and the remedy."""


class Worker:
    """One process, and the tasks that it owes, which it answers in order."""

    def __init__(self, job_file: SharedFile) -> None:
        self._files = [SharedFile() for _ in range(1 + AHEAD + _LENT)]
        self._slots = self._files[1:]
        self._free = list(range(len(self._slots)))
        self._status = Status(self._files[0])
        self._owed: deque[int | None] = deque()
        self._replies: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        addresses = [file.address for file in (self._files[0], job_file, *self._slots)]
        tied = threading.current_thread() is threading.main_thread()
        # The modules of an old script's ops import `fastestimator` in a worker too.
        boot = _BOOT.replace("from fe.", "import fe.compat; from fe.") if "fe.compat" in sys.modules else _BOOT
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", boot, repr([_search_path(), os.getpid(), tied, addresses])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD},
            pass_fds=[address for address in addresses if isinstance(address, int)],
            start_new_session=True,
        )
        threading.Thread(target=_collect, args=(self.process.stdout, self._replies), daemon=True).start()

    def give_job(self, header: bytes, spans: Spans, found: list[Setting]) -> None:
        """Start to load a job from the job file."""
        self._status.cancelled = False
        self._send(None, "job", header, spans, os.getcwd(), _search_path(), {**os.environ, **_ONE_THREAD}, found)

    def give(self, task: Task) -> None:
        """Add a task. Its arrays travel in the slot that will hold its result."""
        header, buffers = dump(task)
        slot = self._free.pop()
        self._send(slot, "task", header, self._slots[slot].write(buffers), slot)

    def take(self, timeout: float | None) -> Any:
        """Wait for the oldest answer that is owed."""
        status, answer, warned = self._wait(timeout)
        slot = self._owed.popleft()
        lent = False
        try:
            for message, category in warned:
                warnings.warn(message, getattr(builtins, category, UserWarning), stacklevel=user_frame()[1])
            if status == "error":
                raise Failed(answer)
            if slot is None or answer is None:
                return None
            header, spans = answer
            memory = self._slots[slot].view(end_of(spans))
            if spans and len(self._free) + len(self._owed) >= AHEAD:
                weakref.finalize(memory, self._free.append, slot).atexit = False
                lent = True
            return load(header, memory if lent else memory.copy(), spans)
        finally:
            if slot is not None and not lent:
                self._free.append(slot)

    def answered(self) -> bool:
        """Whether taking all that is owed needs no wait."""
        return self._replies.qsize() >= len(self._owed) or self.process.poll() is not None

    def cancel(self) -> None:
        """Let the worker pass over the tasks that it has not begun."""
        self._status.cancelled = True

    def settle(self, timeout: float) -> None:
        """Discard what is owed."""
        while self._owed:
            self._wait(timeout)
            if (slot := self._owed.popleft()) is not None:
                self._free.append(slot)

    def stop(self) -> None:
        """End the process now."""
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()  # type: ignore[union-attr]
        for file in self._files:
            file.close()

    def _send(self, slot: int | None, *message: Any) -> None:
        self._owed.append(slot)
        pipe: Any = self.process.stdin
        with suppress(OSError):  # A death is reported by whoever waits for the answer.
            send(pipe, *message)

    def _wait(self, timeout: float | None) -> tuple[Any, ...]:
        ticks, waited = None, 0.0
        while True:
            with suppress(queue.Empty):
                if reply := self._replies.get(timeout=0.1):
                    return reply
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(1)
            now, position, label = self._status.read()
            if (code := self.process.poll()) is not None:
                cause = f"was ended by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
                remedy = "The usual causes are too little memory and a crash in a library. Try num_process=0"
                raise Lost(cause, label, position, remedy)
            # Waits are counted, not timed, so that a machine that slept or a job that was suspended has not stalled.
            ticks, waited = now, waited + 0.1 if now == ticks else 0.0
            if timeout is not None and waited > timeout:
                remedy = "If that is as it should be, raise Pipeline(worker_timeout=...)"
                raise Lost(f"made no progress for {timeout:g} seconds", label, position, remedy)


class Pool:
    """Workers that outlast epochs, and end when this object or its process does.

    Attributes:
        started: The workers have loaded a job, and so have done their imports.
    """

    def __init__(self, size: int) -> None:
        self._job_file = SharedFile()
        self.started = False
        self.workers: list[Worker] = []
        self.stop: Callable[[], Any] = weakref.finalize(self, _stop, self.workers, self._job_file, os.getpid())
        try:
            for _ in range(size):
                self.workers.append(Worker(self._job_file))
        except OSError as error:
            self.stop()
            raise Failed(f"A process could not be started: {error}") from error

    def load(self, job: object) -> None:
        """Let all workers start to load a job. Raises `Failed` if it cannot be sent."""
        try:
            header, buffers = dump_job(job)
        except Exception as error:
            raise Failed(f"{type(error).__name__}: {error}") from error
        for number, worker in enumerate(self.workers):
            try:
                worker.settle(2.0)
                usable = worker.process.poll() is None
            except Lost:
                usable = False
            if not usable:
                worker.stop()
                self.workers[number] = Worker(self._job_file)
        spans, found = self._job_file.write(buffers), settings()
        for worker in self.workers:
            worker.give_job(header, spans, found)

    def answered(self) -> bool:
        """Whether no worker is still at work."""
        return all(worker.answered() for worker in self.workers)

    def confirm(self) -> None:
        """Wait until the job is loaded. Raises `Failed` or `Lost` if it could not be."""
        for worker in self.workers:
            worker.take(_START_SECONDS)
        self.started = True


def _stop(workers: list[Worker], job_file: SharedFile, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the user's process leaves them alone.
        for worker in workers:
            worker.stop()
        job_file.close()


def _collect(pipe: IO[bytes], replies: queue.SimpleQueue[tuple[Any, ...] | None]) -> None:
    with pipe:
        while reply := receive(pipe):
            replies.put(reply)
    replies.put(None)


def _search_path() -> list[str]:
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [*(os.path.abspath(entry) for entry in sys.path), home]


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
