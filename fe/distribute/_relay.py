"""The actor that runs Ray Train, and carries messages between its workers and the caller.

Ray Train's own channel, `report`, goes one way and makes the workers wait, so what they print, and the signals that the
caller receives, go through here. As an actor, this can give Ray Train its settings without changing the caller's.
"""

import collections
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray

from fe.distribute._worker import Assignment, Command, Message

_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_V2_ENABLED": "1",
}


def start_relay(environment: Mapping[str, str]) -> Any:
    """A Relay beside the caller. Ray Train's processes and the workers inherit `environment` from it."""
    settings, node = {**_SETTINGS, **environment}, ray.get_runtime_context().get_node_id()
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)
    options = {"num_cpus": 0, "max_concurrency": 2, "scheduling_strategy": here, "runtime_env": {"env_vars": settings}}
    return ray.remote(Relay).options(**options).remote()


class Relay:
    """One thread waits in `train`, and the other answers the workers and the caller."""

    def __init__(self) -> None:
        self._messages: collections.deque[Message] = collections.deque()
        self._signal, self._broken = 0, False
        self._arrived: dict[int, object] = {}
        self._meetings: dict[int, list[object]] = {}
        self._abandoned = False
        self._lock = threading.Lock()

    def train(self, assignment: Assignment, resources: Mapping[str, float]) -> str:
        """Run the workers once the cluster has room. Returns how one died, or "" if none did."""
        from fe.distribute._trainer import NoRoom, run_workers  # The caller is spared this slow import.

        while not self._abandoned:
            with suppress(NoRoom):
                return run_workers(assignment, resources, ray.get_runtime_context().current_actor)
        return ""

    def answer_worker(self, rank: int, size: int, messages: list[Message]) -> Command | None:
        """Take a worker's messages. Returns its command, or None if it is to end at once."""
        with self._lock:
            for kind, content in messages:
                if kind == "meet":
                    self._arrived[rank] = content
                else:
                    self._messages.append((kind, content))
                    self._broken |= kind in ("error", "lost")
            if len(self._arrived) == size:
                values = [self._arrived.pop(sender) for sender in range(size)]
                self._meetings = dict(enumerate([values] * size))
            return None if self._abandoned else Command(self._signal, self._broken, self._meetings.pop(rank, None))

    def answer_caller(self, signal: int) -> list[Message]:
        """Take the signal that the caller has received, or 0. Returns the workers' messages so far."""
        self._signal = signal
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def break_off(self) -> None:
        """Tell the workers that one of them is gone."""
        with self._lock:
            self._broken = True

    def abandon(self) -> None:
        """End the workers, or start none."""
        self._abandoned = True
