"""What each of Ray Train's workers does."""

import collections
import importlib
import io
import os
import queue
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, cast

import ray
from ray.actor import ActorHandle

from fe._collective import ALONE, WorkerLost
from fe._collective.processes import Processes
from fe.distribute._payload import Payload, Receiver
from fe.summary import System

POLL_SECONDS = 0.4
"""Asking four times as often takes several percent of the time of workers that have a core each."""
GRACE_SECONDS = 30
"""How long the other workers get to close their traces after one has died or raised."""
_SERVED = threading.Event()
_GROUPS = {"torch": ("pytorch", "LaunchedGroup"), "tf": ("tensorflow", "TensorFlowGroup")}

Message = tuple[str, Any]
"""What a worker sends to the caller: a kind and a content."""


class Assignment(NamedTuple):
    """The work, and the surroundings of the caller.

    Attributes:
        payload: A reference into Ray's object store.
        terminal: Whether the caller's output goes to one.
    """

    size: int
    payload: "ray.ObjectRef[Payload]"
    framework: str
    folder: str
    path: list[str]
    terminal: bool
    timeout: float


class Command(NamedTuple):
    """What the workers are told.

    Attributes:
        signal: The signal that the caller has received, or 0.
        broken: Whether a worker has died or raised.
        meeting: The value of each worker, once all have sent one.
    """

    signal: int = 0
    broken: bool = False
    meeting: list[Any] | None = None


def serve(assignment: Assignment, rank: int, relay: ActorHandle) -> None:
    """The training function: do the part of `rank`, and meanwhile send messages to the Relay and take its commands."""
    try:
        worker, messages = _Worker(assignment, rank), [("begun", ray.util.get_current_placement_group())]
        while command := cast(Command | None, ray.get(relay.answer_worker.remote(rank, assignment.size, messages))):
            if any(kind in ("done", "error", "lost") for kind, _ in messages):
                return
            messages = worker.poll(command)
            time.sleep(POLL_SECONDS)
        raise WorkerLost("The caller has ended the run.")  # Ray Train then ends all the workers.
    finally:
        _SERVED.set()


def wait_until_served() -> None:
    """Wait for the end of `serve` in this process."""
    _SERVED.wait(GRACE_SECONDS)


class _Worker:
    """Does its part of a run in a thread."""

    def __init__(self, assignment: Assignment, rank: int) -> None:
        self._assignment, self._rank = assignment, rank
        self._messages: collections.deque[Message] = collections.deque()
        self._meetings: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._group: Processes | None = None
        self._system: System | None = None
        self._broken = False
        with suppress(OSError):  # Another machine may not have it.
            os.chdir(assignment.folder)
        sys.path += [entry for entry in assignment.path if entry not in sys.path]
        self._thread = threading.Thread(target=self._work, daemon=True)

    def poll(self, command: Command) -> list[Message]:
        """Carry out `command`, and hand over the messages so far. The first call starts the work."""
        if self._thread.ident is None:
            self._thread.start()
        if command.meeting:
            self._meetings.put(command.meeting)
        if command.broken and not self._broken:
            self._broken = True
            self._meetings.put(None)
            if self._group:
                self._group.interrupt()
        system, messages = self._system, [self._messages.popleft() for _ in range(len(self._messages))]
        if system and command.signal:
            system.engine.signal = command.signal
        progress = [("progress", (system.epoch_idx, system.global_step))] if system and not self._rank else []
        return [*progress, *messages]

    def _work(self) -> None:
        assignment, receiver, post = self._assignment, Receiver(), self._messages.append
        sys.stdout, sys.stderr = _Stream(post, 1, assignment.terminal), _Stream(post, 2, False)
        try:
            with ExitStack() as stack:
                if assignment.size > 1:
                    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fe-", ignore_cleanup_errors=True))
                    self._group = self._join(folder)
                    stack.callback(self._group.close)
                warnings.showwarning = self._show_warning  # type: ignore[assignment]
                job = receiver.open(ray.get(assignment.payload))
                self._system = job.estimator.system
                job.run(self._group or ALONE)
                if self._group:
                    self._group.gather(None)  # Nobody leaves while another still reads from it.
            last = ("done", None if self._rank else receiver.outcome())
        except BaseException as error:
            lost = isinstance(error, WorkerLost) or (self._group and self._group.is_loss(error))
            last = ("lost" if lost else "error", receiver.error(error, self._rank))  # type: ignore[assignment]
        sys.stdout.flush()
        sys.stderr.flush()
        post(last)

    def _join(self, folder: str) -> Processes:
        import psutil  # Ray brings it.

        host = ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():  # gloo would take whatever the host name resolves to.
            if any(item.address == host and item.family in (socket.AF_INET, socket.AF_INET6) for item in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        package, name = _GROUPS[self._assignment.framework]
        kind = getattr(importlib.import_module(f"fe._collective.{package}"), name)
        size, timeout = self._assignment.size, self._assignment.timeout
        return kind.meeting(self._rank, size, host, os.path.join(folder, "group"), self._meet, timeout)

    def _meet(self, value: Any) -> list[Any]:
        self._messages.append(("meet", value))
        if (values := self._meetings.get()) is None:
            raise WorkerLost("Another worker died or raised before the group was formed.")
        return values

    def _show_warning(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        builtin = next(kind for kind in category.__mro__ if kind.__module__ == "builtins" and issubclass(kind, Warning))
        place = None if filename == threading.__file__ else (filename, lineno)  # fe's own point at what called fe.
        self._messages.append(("warning", (str(message), builtin, place)))


class _Stream(io.TextIOBase):
    """Stands in for `sys.stdout` or `sys.stderr`, and passes on whole lines, so that those of workers do not mix."""

    encoding = "utf-8"

    def __init__(self, post: Callable[[Message], None], descriptor: int, terminal: bool) -> None:
        self._post, self._descriptor, self._terminal, self._held = post, descriptor, terminal, ""

    def write(self, text: str) -> int:
        self._held += text
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        held, self._held = self._held, ""
        if held:
            self._post(("stdout" if self._descriptor == 1 else "stderr", held))

    def isatty(self) -> bool:
        return self._terminal

    def fileno(self) -> int:
        return self._descriptor
