"""The main loop of a worker process."""

import ctypes
import os
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
from typing import IO, Any

from fe._data.job import LoadJob
from fe._data.pickling import dump
from fe._data.settings import Setting, apply
from fe._data.shm import SharedFile, Spans, Status, end_of, load, receive, send

_PR_SET_PDEATHSIG = 1


def main(parent: int, tied: bool, addresses: list[int | str]) -> None:
    """Run the jobs and tasks that come in on stdin, until it closes or `parent` ends.

    Args:
        parent: The id of the user's process.
        tied: Ask the kernel to end this process with the thread that started it.
        addresses: The shared files: the status, the job, and then the slots for results.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if tied:  # This works even while an op holds the interpreter's lock.
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if hasattr(libc, "mallopt"):  # Keep freed memory for the next batch: M_TRIM_THRESHOLD, M_MMAP_THRESHOLD.
            libc.mallopt(-1, 256 << 20)
            libc.mallopt(-3, 32 << 20)
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What ops print must not mix with the replies.
    inbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    worker = _Worker([SharedFile(address) for address in addresses])
    reply: tuple[str, Any]
    while True:
        kind, *arguments = inbox.get()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            try:
                reply = ("ok", (worker.take_job if kind == "job" else worker.run_task)(*arguments))
            except Exception:
                reply = ("error", traceback.format_exc())
        sys.stdout.flush()
        send(replies, *reply, [(str(item.message), item.category.__name__) for item in caught])


class _Worker:
    def __init__(self, files: list[SharedFile]) -> None:
        self._status = Status(files[0])
        self._job_file = files[1]
        self._slots = files[2:]
        self._job: LoadJob

    def take_job(
        self,
        header: bytes,
        spans: Spans,
        folder: str,
        path: list[str],
        environment: dict[str, str],
        found: list[Setting],
    ) -> None:
        self._status.report("loading the ops and the data set", -2)
        os.chdir(folder)
        os.environ.update(environment)
        sys.path[:] = path
        self._job = load(header, self._job_file.view(end_of(spans), private=True), spans)
        apply(found)
        self._job.watch = self._status.report

    def run_task(self, header: bytes, spans: Spans, slot: int) -> tuple[bytes, Spans] | None:
        if self._status.cancelled:
            return None
        self._status.report("", -1)
        task = load(header, self._slots[slot].view(end_of(spans)).copy(), spans)
        header, buffers = dump(self._job(task))
        return header, self._slots[slot].write(buffers)


def _listen(requests: IO[bytes], inbox: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    while message := receive(requests):
        inbox.put(message)
    os._exit(0)


def _watch(parent: int) -> None:
    """End with the parent, even if a process that it forked still holds the pipe open."""
    while os.name == "nt" or os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
