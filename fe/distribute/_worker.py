"""What each of Ray Train's workers does."""

import collections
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
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import ray
from ray.actor import ActorHandle

from fe._collective import ALONE, WorkerLost
from fe._collective.watch import BEAT_SECONDS, GRACE_SECONDS, Counts, Pulse, Watch
from fe.distribute import _no_dashboard
from fe.distribute._payload import Payload, Receiver
from fe.summary import System

if TYPE_CHECKING:
    from fe._collective.pytorch import LaunchedGroup
    from fe._collective.tensorflow import TensorFlowGroup

_SERVED = threading.Event()

Message = tuple[str, Any]
"""What a worker sends to the caller: a kind and a content."""


class Assignment(NamedTuple):
    """The work, and the surroundings of the caller.

    Attributes:
        payload: A reference into Ray's object store.
        terminal: Whether the caller's output goes to one.
        timeout: The seconds for which a worker may keep the others waiting.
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
        broken: Whether a worker has died, raised or stalled.
        stuck: Whether this one has stalled, or waits for another.
        meeting: The value of each worker, once all have sent one.
    """

    signal: int = 0
    broken: bool = False
    stuck: bool = False
    meeting: list[Any] | None = None


def serve(assignment: Assignment, rank: int, relay: ActorHandle) -> None:
    """The training function: do the part of `rank`, and meanwhile send messages to the Relay and take its commands."""
    try:
        worker, messages = _Worker(assignment, rank), [("begun", ray.util.get_current_placement_group())]
        while command := cast(Command | None, ray.get(relay.answer_worker.remote(rank, worker.pulse(), messages))):
            if any(kind in ("done", "error", "lost") for kind, _ in messages):
                return
            messages = worker.poll(command)
            time.sleep(BEAT_SECONDS)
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
        self._group: LaunchedGroup | TensorFlowGroup | None = None
        self._system: System | None = None
        self._broken, self._met = False, 0
        with suppress(OSError):  # Another machine may not have it.
            os.chdir(assignment.folder)
        sys.path += [entry for entry in assignment.path if entry not in sys.path]
        if os.environ.get(_no_dashboard.VARIABLE) == _no_dashboard.ADDRESS:  # It is meant for Ray Train alone.
            del os.environ[_no_dashboard.VARIABLE]
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._watch = Watch(self._thread, self._entered, assignment.timeout)
        _choose_gpu(assignment.framework)

    def pulse(self) -> Pulse:
        return self._watch.pulse()

    def _entered(self) -> Counts:
        return {"meetings": self._met, **(self._group.entered() if self._group else {})}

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
        if self._broken and self._watch.is_overdue(command.stuck):
            self._messages.append(("lost", f"Worker {self._rank} did not end by itself."))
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
                    group = self._group = self._join(folder)
                    stack.push(lambda _, error, __: group.leave(failed=error is not None))
                warnings.showwarning = self._show_warning  # type: ignore[assignment]
                job = receiver.open(ray.get(assignment.payload))
                self._system = job.estimator.system
                job.run(self._group or ALONE)
                if self._group:
                    self._group.gather(None)  # Nobody leaves while another still reads from it.
            last: Message = ("done", None if self._rank else receiver.outcome())
        except BaseException as error:
            failure = receiver.error(error, self._rank)
            lost = isinstance(error, WorkerLost) or (self._group and self._group.is_loss(error))
            last = ("lost", failure.traceback) if lost else ("error", failure)
        sys.stdout.flush()
        sys.stderr.flush()
        post(last)

    def _join(self, folder: str) -> "LaunchedGroup | TensorFlowGroup":
        import psutil  # Ray brings it.

        host = ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():  # gloo would take whatever the host name resolves to.
            if any(item.address == host and item.family in (socket.AF_INET, socket.AF_INET6) for item in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        rank, size, timeout = self._rank, self._assignment.size, self._assignment.timeout
        if self._assignment.framework == "tf":
            from fe._collective.tensorflow import TensorFlowGroup

            return TensorFlowGroup.meeting(rank, size, host, self._meet)
        from fe._collective.pytorch import LaunchedGroup

        return LaunchedGroup.meeting(rank, size, host, os.path.join(folder, "group"), self._meet, timeout)

    def _meet(self, value: Any) -> list[Any]:
        self._met += 1
        self._messages.append(("meet", value))
        if (values := self._meetings.get()) is None:
            raise WorkerLost("Another worker died or raised before the group was formed.")
        return values

    def _show_warning(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        builtin = next(kind for kind in category.__mro__ if kind.__module__ == "builtins" and issubclass(kind, Warning))
        place = None if filename == threading.__file__ else (filename, lineno)  # fe's own point at what called fe.
        self._messages.append(("warning", (str(message), builtin, place)))


def _choose_gpu(framework: str) -> None:
    """Ray Train shows a worker the GPUs of all workers on its machine, so that NCCL can link them directly."""
    own, visible = list(map(str, ray.get_gpu_ids())), os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if own and framework == "tf":  # It would claim memory on each.
        os.environ["CUDA_VISIBLE_DEVICES"], visible = ",".join(own), own
    os.environ["LOCAL_RANK"] = str(next((at for at, name in enumerate(visible) if name in own), 0))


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
