"""Raising for the steps that met a wrong value."""

from fe._core.modes import Phase
from fe._step.forms import EagerStep
from fe._step.protocol import Faults


class FaultLog:
    """The faults of steps that nobody has looked at yet. On a GPU, looking at every step would stall it."""

    _LIMIT = 100

    def __init__(self) -> None:
        self._unread: list[tuple[Phase, int | None, EagerStep, Faults]] = []

    def add(self, phase: Phase, number: int | None, step: EagerStep, faults: Faults, wait: bool) -> None:
        """Take note of what `step` gave at the global step `number`. Unless it may `wait`, look at it now."""
        if not (wait or self._unread or faults.alarm or any(faults.nonfinite)):
            return
        self._unread.append((phase, number, step, faults))
        if not wait or len(self._unread) >= self._LIMIT:
            self.settle()

    def settle(self) -> None:
        """Raise for the first step that had a wrong value, or a loss or gradient that was not finite, if any."""
        unread, self._unread = self._unread, []
        for phase, number, step, (counts, code) in unread:
            failed = [guard for guard, count in zip(step.guards, counts, strict=True) if int(count)]
            rang = code is not None and int(code)
            if not (failed or rang):
                continue
            where = f"at step {number}" if number else "for this batch"
            errors = [(node, update.error(where)) for node, update in failed]
            if rang:  # The cause, if the loss is NaN too.
                raise step.alarm.error(rang, where)
            node, error = errors[0]
            node.blame(error, phase)
            raise error
