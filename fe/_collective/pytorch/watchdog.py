"""Ends a job of which one worker has raised or stalled. The workers tell one another through the group's store."""

import atexit
import datetime
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import torch.distributed as dist

from fe._collective.group import WorkerLost
from fe._collective.pytorch import backends
from fe._collective.watch import BEAT_SECONDS, STUCK_SECONDS, Counts, Pulse, Watch, find_stall, waits_for


class Failure(NamedTuple):
    """What ends a call.

    Attributes:
        rank: The worker that raised, if one did.
        entered: Its counts.
    """

    kind: Literal["raised", "stalled", "silent"]
    text: str
    rank: int | None = None
    entered: Counts | None = None


_SILENT = Failure("silent", "Worker 0, or the launcher beside it, has ended or is frozen: its store does not answer.")


class Watchdog:
    """Watches each call that the workers make together.

    Args:
        store: A connection that nothing else uses, with no keys from an earlier start.

    Attributes:
        failed: Whether the latest call raised.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._calls, self.failed = 0, False

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        """If the block fails because of another worker, the error names that one. If it hangs, the process ends."""
        if self.failed:
            self._check_in_step(timeout)
        self._calls += 1
        call = _Call(self._board(), self._rank, self._size, timeout)
        self.failed = True
        try:
            with backends.waiting(timeout):
                yield
        except BaseException as error:
            _linger_at_exit()
            if (cause := call.end(error)) and isinstance(error, Exception):
                raise cause from error
            error.add_note(f"Raised on worker {self._rank} of {self._size}.")
            raise
        if cause := call.end(None):
            raise cause
        self.failed = False

    def _board(self) -> dist.Store:
        return dist.PrefixStore(str(self._calls), self._store)

    def _check_in_step(self, timeout: float) -> None:
        """The script has caught an error. It can go on if all workers raised at the same point, as at a refusal."""
        board, keys = self._board(), [f"left/{rank}" for rank in range(self._size)]
        with suppress(RuntimeError):
            board.wait(keys, datetime.timedelta(seconds=timeout))
            pulses = [Pulse(json.loads(value)) for value in board.multi_get(keys)]
            if not any(waits_for(one, other) for one in pulses for other in pulses):
                return
        raise WorkerLost(
            "The last call did not fail on all workers alike, so their collectives no longer match. Let the error end "
            "the script, and start the job again."
        )


class _Call:
    """A thread that reports for this worker, and reads the others' reports only once it has waited for too long."""

    def __init__(self, board: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._board, self._rank, self._size, self._timeout = board, rank, size, timeout
        self._watch = Watch(threading.current_thread(), backends.entered, timeout)
        self._pulse = Pulse({})
        self._failure: Failure | None = None
        self._raised = ""
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fe-watchdog", daemon=True)
        self._thread.start()

    def end(self, error: BaseException | None) -> Exception | None:
        """Tell the others of `error`. Returns what to raise in its place, if another worker is the cause."""
        self._raised = f"{type(error).__name__}: {error}"[:2000] if error else ""
        self._ended.set()
        self._thread.join(STUCK_SECONDS)
        failure = self._failure or (_SILENT if self._thread.is_alive() else None)
        if not failure:
            return None
        if failure.kind == "stalled":
            return TimeoutError(failure.text)
        if self._waits_in_vain(failure) or (error and is_loss(error) and failure.rank != self._rank):
            return WorkerLost(failure.text)
        return None

    def _run(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self._beat()
            failure = self._failure
            if failure and self._watch.is_overdue(failure.kind == "stalled" or self._waits_in_vain(failure)):
                self._leave()
                with suppress(OSError, ValueError):
                    print(f"FastEstimator-Torchrun: Ending worker {self._rank}. {failure.text}", file=sys.stderr)
                    sys.stderr.flush()
                    sys.stdout.flush()
                os._exit(1)  # No exception can reach a thread that is inside a collective.
        self._beat()
        self._leave()

    def _waits_in_vain(self, failure: Failure) -> bool:
        return waits_for(self._pulse, Pulse(failure.entered or {}))

    def _beat(self) -> None:
        before, self._pulse = self._pulse, self._watch.pulse()
        if self._failure:
            return
        with self._asking():
            if (self._pulse.entered, self._pulse.place) != (before.entered, before.place):
                self._board.set(f"pulse/{self._rank}", json.dumps(self._pulse))
            if self._board.check(["failure"]):
                self._failure = Failure(*json.loads(self._board.get("failure")))
            elif self._pulse.still >= self._timeout and (stall := find_stall(self._pulse, self._all(), self._timeout)):
                self._post(Failure("stalled", stall.text))

    def _leave(self) -> None:
        with self._asking():
            if self._raised and not self._failure:
                text = f"Worker {self._rank} raised {self._raised}"
                self._post(Failure("raised", text, self._rank, self._pulse.entered))
            if self._failure not in (None, _SILENT):
                self._board.set(f"left/{self._rank}", json.dumps(self._pulse.entered))

    def _all(self) -> list[Pulse | None]:
        keys = (f"pulse/{rank}" for rank in range(self._size))
        return [Pulse(*json.loads(self._board.get(key))) if self._board.check([key]) else None for key in keys]

    def _post(self, failure: Failure) -> None:
        """The first that any worker posts stands, since the later ones follow from it."""
        self._failure = Failure(*json.loads(self._board.compare_set("failure", "", json.dumps(failure))))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except dist.DistNetworkError:
            self._failure = self._failure or _SILENT
        except RuntimeError:
            pass  # A store in a file may fail for a moment, which must not end the training.


def is_loss(error: BaseException) -> bool:
    """Whether `error` only tells that another worker is gone. gloo has no class for that."""
    kinds = WorkerLost | dist.DistBackendError | dist.DistNetworkError
    return isinstance(error, kinds) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


@functools.cache
def _linger_at_exit() -> None:
    """The store may be in this process, and the others have yet to read why it ends."""
    atexit.register(time.sleep, 2 * BEAT_SECONDS)
