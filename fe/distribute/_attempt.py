"""One start of the workers, as the caller follows it."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import ray

from fe._collective.watch import BEAT_SECONDS, GRACE_SECONDS
from fe._core.origin import user_origin
from fe._state.signals import HeldSignals, leave
from fe.distribute._payload import Failure
from fe.distribute._relay import start_relay
from fe.distribute._worker import Assignment, Message


class Attempt:
    """Starts the workers, shows what they print, and waits for their end.

    Args:
        on_progress: Is told the epoch and the step, now and then.
        warned: The warnings that have been shown.
        signals: Those to pass on to the workers' RestoreWizard. Without it, a signal ends the workers at once.

    Attributes:
        outcome: What rank 0 sent when the run had finished.
        error: What the first worker that raised sent.
        stall: Which worker kept the others waiting for too long, if one did.
        loss: Why the run broke off, if it was none of those.
    """

    def __init__(self, on_progress: Callable[[int, int], None], warned: set[Any], signals: HeldSignals | None) -> None:
        self.outcome: bytes | None = None
        self.error: Failure | None = None
        self.stall = self.loss = ""
        self._on_progress, self._warned, self._signals = on_progress, warned, signals
        self._places: Any = None
        self._deadline = math.inf

    def run(self, assignment: Assignment, resources: Mapping[str, float], environment: Mapping[str, str]) -> None:
        """Run a worker with `resources` for each rank. Whatever happens, none goes on afterwards."""
        relay = start_relay(assignment, environment)
        training = relay.train.remote(resources)
        try:
            while time.monotonic() < self._deadline:
                ended, _ = ray.wait([training], timeout=BEAT_SECONDS)
                signal = self._signals.pending if self._signals else 0
                for message in ray.get(relay.answer_caller.remote(signal)):
                    self._read(message)
                if ended:
                    self.loss = ray.get(training) or self.loss
                    return
                if signal and not self._places:
                    leave(signal)
        except ray.exceptions.RayError as error:
            unfit = isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False)
            if unfit and not self._places:
                error.add_note(
                    "Ray Train could not start the workers. The cluster must be able to offer resources_per_worker, "
                    "and every node needs the caller's fe, with the extra `ray`."
                )
                raise
            self.loss = str(error)
        finally:
            relay.abandon.remote()  # Killing it would keep Ray Train from giving back what it has asked for.
            if self._places:
                ray.wait([training], timeout=GRACE_SECONDS)
                ray.util.remove_placement_group(self._places)  # In case Ray Train's controller has died.

    def _read(self, message: Message) -> None:
        kind, content = message
        if kind in ("stdout", "stderr"):
            print(content, end="", file=getattr(sys, kind), flush=True)
        elif kind == "warning" and content not in self._warned:
            self._warned.add(content)
            message, category, place = content
            warnings.warn_explicit(message, category, *(place or user_origin()))
        elif kind == "begun":
            self._places = content
        elif kind == "progress":
            self._on_progress(*content)
        elif kind == "done":
            self.outcome = self.outcome or content
        elif kind == "error":
            self.error = self.error or content
        elif kind == "lost":
            self.loss = self.loss or content
        elif kind == "stall":
            self.stall = content
        if kind in ("error", "lost", "stall"):
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
