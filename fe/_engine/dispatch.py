"""Calling the traces' hooks."""

from collections.abc import Callable, Sequence
from typing import Any

from fe._core.data import Data
from fe._engine.order import Hooks, fire, hooks
from fe._engine.profile import LoadTimer
from fe._plan.run import PhasePlan
from fe._state.progress import Cursor
from fe._step.values import HostView
from fe.summary import System
from fe.trace.trace import Trace

Event = Callable[..., None]
"""Calls one hook of several traces. For a batch's hook, it takes the batch's values."""


class Dispatcher:
    """Makes the events of a run on one worker."""

    def __init__(self, system: System, clock: LoadTimer) -> None:
        self._system, self._traces, self._clock = system, system.engine.plan.traces, clock

    def begin(self, plan: PhasePlan, cursor: Cursor) -> None:
        """The batches of `plan` are about to be read, from `cursor` on."""

    def settle(self) -> None:
        """Tell the traces of any step that they have not heard of, as their state is about to be saved."""

    def event(self, traces: Sequence[Trace], name: str) -> Event:
        system, framework, bound = self._system, self._system.network.runtime.framework(), self._hooks(traces, name)

        def event(values: Any = None) -> None:
            if bound:
                fire(bound, Data(values and HostView(values, framework)), system)

        return event

    def _hooks(self, traces: Sequence[Trace], name: str) -> Hooks:
        return self._clock.timed_hooks(hooks(traces, name))
