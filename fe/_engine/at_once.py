"""Telling fe's own traces of the steps of a call all at once, which costs little more than telling them of one."""

from collections.abc import Sequence

from fe._core.keys import WILDCARD
from fe._core.part import is_ours
from fe._engine.order import hooks
from fe._step.taken import Taken
from fe.summary import System
from fe.trace import Trace


class AtOnce:
    """Stands in for `on_batch_end`, but for a call's last step, as long as every trace of a phase can do without."""

    def __init__(self, system: System, traces: Sequence[Trace]) -> None:
        hooked = hooks(traces, "on_batch_end")
        own = [trace for trace, hook in hooked if is_ours(type(trace)) and getattr(hook, "__self__", None) is trace]
        self._readers = list(filter(None, (trace.__fe_spec__().in_step.at_once for trace in own)))
        self._possible = len(self._readers) == len(hooked) and system.engine.group.replicas == 1
        self._keys = {*system.engine.plan.traces.means.keys, *(key for trace in own for key in trace.inputs)}
        self._keys.discard(WILDCARD)

    def tell(self, taken: Taken) -> bool:
        """Tell the traces of all steps but the last. If that cannot be done, none is told anything."""
        if not self._possible or len(taken.batches) < 2:
            return False
        steps = taken.but_last(self._keys)
        actions = [read(steps) for read in self._readers] if steps else [None]
        self._possible = all(actions)  # The next call would most likely be stacked in vain too.
        for action in filter(None, actions) if self._possible else ():
            action()
        return self._possible
