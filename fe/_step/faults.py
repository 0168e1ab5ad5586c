"""Raising for the steps that met a wrong value."""

from typing import TYPE_CHECKING, Any

from fe._core.modes import Phase

if TYPE_CHECKING:
    from fe._step.step import CompiledPlan


class FaultLog:
    """The fault counts of steps that nobody has looked at yet. On a GPU, looking at every step would stall it."""

    _LIMIT = 100

    def __init__(self) -> None:
        self._unread: list[tuple[Phase, int | None, CompiledPlan, list[Any], Any]] = []

    def add(
        self, phase: Phase, step: int | None, compiled: "CompiledPlan", counts: list[Any], code: Any, wait: bool
    ) -> None:
        """Take note of a step's count for each guard, and of its alarm's code, if it has one."""
        self._unread.append((phase, step, compiled, counts, code))
        if not wait or len(self._unread) >= self._LIMIT:
            self.settle()

    def settle(self) -> None:
        """Raise for the first step that had a wrong value, or a loss or gradient that was not finite, if any."""
        unread, self._unread = self._unread, []
        for phase, step, compiled, counts, code in unread:
            where, guards = f"at step {step}" if step else "for this batch", compiled.guards
            errors = [(node, update.error(where)) for (node, update), n in zip(guards, counts, strict=True) if int(n)]
            if code is not None and int(code):  # The cause, if the loss is NaN too.
                raise compiled.alarm.error(int(code), where)
            for node, error in errors:
                node.blame(error, phase)
                raise error
