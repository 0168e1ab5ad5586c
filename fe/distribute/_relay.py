"""The actor that runs Ray Train, and carries messages between its workers and the caller.

Ray Train's own channel, `report`, goes one way and makes the workers wait, so what they print, and the signals that the
caller receives, go through here. As an actor, this can give Ray Train its settings without changing the caller's.
"""

import collections
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray

from fe._collective.watch import Pulse, find_stall, waits_for
from fe.distribute import _no_dashboard
from fe.distribute._worker import Assignment, Command, Message

_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_V2_ENABLED": "1",
}


def start_relay(assignment: Assignment, environment: Mapping[str, str]) -> Any:
    """A Relay beside the caller. Ray Train's processes and the workers inherit `environment` from it."""
    context = ray.get_runtime_context()
    settings = {**_SETTINGS, "RAY_ADDRESS": context.gcs_address, **environment}  # Or it asks any Ray that it finds.
    if len(ray.nodes()) == 1 and _no_dashboard.VARIABLE not in os.environ:
        settings[_no_dashboard.VARIABLE] = _no_dashboard.ADDRESS
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True)
    options = {"num_cpus": 0, "max_concurrency": 2, "scheduling_strategy": here, "runtime_env": {"env_vars": settings}}
    return ray.remote(Relay).options(**options).remote(assignment)


class Relay:
    """One thread waits in `train`, and the other answers the workers and the caller."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._pulses: list[Pulse | None] = [None] * assignment.size
        self._stalled: list[int] = []
        self._messages: collections.deque[Message] = collections.deque()
        self._signal, self._broken = 0, False
        self._arrived: dict[int, object] = {}
        self._meetings: dict[int, list[object]] = {}
        self._abandoned = False
        self._lock = threading.Lock()

    def train(self, resources: Mapping[str, float]) -> str:
        """Run the workers once the cluster has room. Returns how one died, or "" if none did."""
        from fe.distribute._trainer import NoRoom, run_workers  # The caller is spared this slow import.

        while not self._abandoned:
            with suppress(NoRoom):
                return run_workers(self._assignment, resources, ray.get_runtime_context().current_actor)
        return ""

    def answer_worker(self, rank: int, pulse: Pulse, messages: list[Message]) -> Command | None:
        """Take a worker's pulse and messages. Returns its command, or None if it is to end at once."""
        size = self._assignment.size
        with self._lock:
            self._pulses[rank] = pulse
            if not self._broken and (stall := find_stall(pulse, self._pulses, self._assignment.timeout)):
                self._broken, self._stalled = True, stall.ranks
                self._messages.append(("stall", stall.text))
            for kind, content in messages:
                if kind == "meet":
                    self._arrived[rank] = content
                else:
                    self._messages.append((kind, content))
                    self._broken |= kind in ("error", "lost")
            if len(self._arrived) == size:
                values = [self._arrived.pop(sender) for sender in range(size)]
                self._meetings = dict(enumerate([values] * size))
            stuck = self._broken and (rank in self._stalled or any(waits_for(pulse, other) for other in self._pulses))
            command = Command(self._signal, self._broken, stuck, self._meetings.pop(rank, None))
            return None if self._abandoned else command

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
