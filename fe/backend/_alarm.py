"""Refuse wrong values in any batch, without making the host wait for the device at each step."""

from contextvars import ContextVar

from fe._core.errors import DataError
from fe.backend._dispatch import to_number
from fe.backend._framework import Framework
from fe.backend._math import Math, Tensor


class Alarm:
    """A number on the device that tells which rule a step's values broke, or 0. It hears of those within `with`."""

    def __init__(self, framework: Framework) -> None:
        self._framework, self._slot = framework, framework.slot(0)
        self._codes: dict[str, int] = {}

    def __enter__(self) -> None:
        _LISTENING.set((*_LISTENING.get(), self))

    def __exit__(self, *error: object) -> None:
        _LISTENING.set(_LISTENING.get()[:-1])

    def ring_unless(self, fine: Tensor, message: str) -> None:
        code = self._codes.setdefault(message, len(self._codes) + 1)
        self._slot.set(self._framework.where(fine, self._slot.get(), code))

    def take(self) -> Tensor | None:
        """The number, which goes back to 0. None if nothing can have set it."""
        if not self._codes:
            return None
        code = self._slot.get()
        self._slot.set(0)
        return code

    def error(self, code: int, where: str) -> DataError:
        """What a number from `take` stands for. `where` names the step."""
        return DataError(f"{list(self._codes)[code - 1]} (Found {where}.)")


_LISTENING: ContextVar[tuple[Alarm, ...]] = ContextVar("alarms", default=())


def refuse(math: Math, wrong: Tensor, values: Tensor, subject: str, rule: str) -> None:
    """Raise if any of `values` is `wrong`: at once if they are at hand, and else when the step's results are read.

    So the caller must also make the loss NaN there, which keeps it from the weights.
    """
    fine, listening = math.reduce("all", ~wrong), _LISTENING.get()
    message = f"{subject} a wrong value. {rule}"
    if listening and not math.at_hand(fine):
        listening[-1].ring_unless(fine, message)
    elif math.symbolic(fine):
        math.assert_in_graph(fine, message)
    elif not fine:
        raise DataError(f"{subject} {to_number(values)[to_number(wrong)][0]:g}. {rule}")
