"""One start of the workers, as the caller follows it.

The workers are plain actors in a placement group. Ray Train would start several more processes for each call, one of
which looks for other clusters, and fe has its own loop, checkpoints and retries.
"""

import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fe._checkpoint.signals import HeldSignals, leave
from fe._core.origin import user_origin
from fe.distribute._worker import Assignment, Letter, Orders, Worker

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 30
"""How long the other workers get to close their traces after one has died or raised."""


class Attempt:
    """Starts the workers, shows what they print, and waits for their end.

    Args:
        on_progress: Is told the epoch and the step, now and then.
        warned: The warnings that have been shown.
        signals: Those to pass on to the workers' RestoreWizard. Without it, a signal ends the workers at once.

    Attributes:
        outcome: What rank 0 sent when the run had finished.
        error: What the first worker that raised sent.
        loss: Why the run broke off, if it was neither of those.
    """

    def __init__(self, on_progress: Callable[[int, int], None], warned: set[Any], signals: HeldSignals | None) -> None:
        self.outcome: bytes | None = None
        self.error: Any = None
        self.loss = ""
        self._on_progress, self._warned, self._signals = on_progress, warned, signals
        self._running: dict[int, Any] = {}
        self._meeting: dict[int, Any] = {}
        self._deadline = math.inf

    def run(self, assignment: Assignment, resources: Mapping[str, float], environment: Mapping[str, str]) -> None:
        """Run a worker with `resources` for each rank. Whatever happens, none is left afterwards."""
        bundle = {name: amount for name, amount in resources.items() if amount}
        with ExitStack() as stack:
            places = ray.util.placement_group([bundle] * assignment.size, "PACK")
            stack.callback(ray.util.remove_placement_group, places)
            while not places.wait(1):
                if self._signal:
                    leave(self._signal)
            actor: Any = ray.remote(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                memory=bundle.get("memory", 0),
                resources={name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")},
                runtime_env={"env_vars": dict(environment)},
            )(Worker)
            for rank in range(assignment.size):
                where = PlacementGroupSchedulingStrategy(places, placement_group_bundle_index=rank)
                self._running[rank] = actor.options(scheduling_strategy=where).remote(assignment, rank)
                stack.callback(ray.kill, self._running[rank])
            while self._running and time.monotonic() < self._deadline:
                self._poll(assignment.size)
                time.sleep(_POLL_SECONDS)

    @property
    def _signal(self) -> int:
        return self._signals.pending if self._signals else 0

    def _poll(self, size: int) -> None:
        meeting = [self._meeting.pop(rank) for rank in range(size)] if len(self._meeting) == size else None
        orders = Orders(self._signal, self._deadline < math.inf, meeting)
        for rank, answer in [(rank, worker.exchange.remote(orders)) for rank, worker in self._running.items()]:
            try:
                letters = ray.get(answer)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as death:
                if getattr(death, "actor_init_failed", False):
                    death.add_note("Every node needs the same fe and the same framework as the caller.")
                    raise
                self.loss = f"Worker {rank}: {death}"
                self._end(rank, early=True)
                continue
            for letter in letters:
                self._read(rank, letter)

    def _read(self, rank: int, letter: Letter) -> None:
        kind, content = letter
        if kind in ("stdout", "stderr"):
            print(content, end="", file=getattr(sys, kind), flush=True)
        elif kind == "warning" and content not in self._warned:
            self._warned.add(content)
            message, category, place = content
            warnings.warn_explicit(message, category, *(place or user_origin()))
        elif kind == "progress":
            self._on_progress(*content)
        elif kind == "meet":
            self._meeting[rank] = content
        elif kind == "done":
            self.outcome = self.outcome or content
        elif kind == "error":
            self.error = self.error or content
        elif kind == "lost":
            self.loss = self.loss or content.traceback
        if kind in ("done", "error", "lost"):
            self._end(rank, early=kind != "done")

    def _end(self, rank: int, early: bool) -> None:
        del self._running[rank]
        if early:
            self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
