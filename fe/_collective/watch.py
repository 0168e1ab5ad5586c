"""Tell which worker keeps the others waiting, from how many collectives each has entered.

The frameworks count those anyway, whoever issues them, so a step pays nothing for being watched.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

BEAT_SECONDS = 0.4
"""How often a worker reports. Four times as often takes several percent of the time of workers with a core each."""
GRACE_SECONDS = 30
"""After a failure, how long a worker gets to notice it and to close its traces."""
STUCK_SECONDS = 5
"""Likewise for one that has stalled or waits in vain. Nothing may ever wake it, since NCCL notices no departure."""

Counts = Mapping[str, int]
"""How many collectives a worker has entered, on each of the channels that it is a member of."""


class Pulse(NamedTuple):
    """What a worker reports.

    Attributes:
        still: The seconds since it last entered a collective.
        place: The innermost calls that it is in, once it has been still for a while.
    """

    entered: Counts
    still: float = 0.0
    place: str = ""


class Stall(NamedTuple):
    """The workers that have kept the others waiting, and the message that says so."""

    ranks: list[int]
    text: str


def waits_for(own: Pulse, other: Pulse | None) -> bool:
    """Whether a worker has entered a collective that the other has not. None stands for one that has not reported."""
    return other is None or any(count > other.entered.get(name, count) for name, count in own.entered.items())


def find_stall(own: Pulse, pulses: Sequence[Pulse | None], timeout: float) -> Stall | None:
    """Those to blame, if the worker with the pulse `own` has waited for `timeout`. `pulses` are everyone's, by rank."""
    if own.still < timeout or not any(waits_for(own, other) for other in pulses):
        return None
    known = [pulse for pulse in pulses if pulse]
    behind = {rank: pulse for rank, pulse in enumerate(pulses) if any(waits_for(other, pulse) for other in known)}
    late = [rank for rank, pulse in behind.items() if not (pulse and any(waits_for(pulse, other) for other in pulses))]
    text = kept_waiting(late, timeout)
    if not late:
        late, text = list(behind), f"{named(list(behind))} have waited in different collectives for {timeout:g} s."
    if (first := behind[late[0]]) and first.place:
        text += f"\nWorker {late[0]} is here:\n{first.place}"
    return Stall(late, text)


def kept_waiting(ranks: Sequence[int], timeout: float) -> str:
    """The message of a stall."""
    return f"{named(ranks)} kept the others waiting for {timeout:g} s. If that is to be expected, raise `timeout`."


def named(ranks: Sequence[int]) -> str:
    """The start of a sentence about these workers."""
    return f"Worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Watch:
    """Looks at the thread that does a worker's part, from another.

    Args:
        entered: Gives the counts as they are now. A channel that has been closed keeps its last.
    """

    def __init__(self, thread: threading.Thread, entered: Callable[[], Counts], timeout: float) -> None:
        self._thread, self._read, self._timeout = thread, entered, timeout
        self._entered: Counts = {}
        self._moved = time.monotonic()
        self._failed: float | None = None

    def pulse(self) -> Pulse:
        if (entered := {**self._entered, **self._read()}) != self._entered:
            self._entered, self._moved = entered, time.monotonic()
        still = time.monotonic() - self._moved
        frame = sys._current_frames().get(self._thread.ident or 0) if still > self._timeout / 2 else None
        return Pulse(entered, still, "".join(traceback.format_stack(frame, 6)).rstrip() if frame else "")

    def is_overdue(self, stuck: bool) -> bool:
        """Whether the worker has had its time to end. That runs from the first call, which a failure prompts."""
        self._failed = self._failed or time.monotonic()
        handled = sys._current_exceptions().get(self._thread.ident or 0)  # Python 3.11 gives a triple.
        is_closing = handled not in (None, (None, None, None))
        return time.monotonic() - self._failed > (STUCK_SECONDS if stuck and not is_closing else GRACE_SECONDS)
