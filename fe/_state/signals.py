"""Hold SIGTERM and Ctrl-C back until the run can be saved."""

import signal
import threading
from typing import Any, NoReturn


class HeldSignals:
    """Takes over the handlers until `restore`. Off the main thread, where Python allows none, it does nothing.

    Attributes:
        pending: The signal that has arrived, or 0.
        hurried: Whether a second Ctrl-C has come.
    """

    def __init__(self) -> None:
        self.pending, self.hurried = 0, False
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # None was set outside Python, for good.
                    self._before[number] = signal.signal(number, self._arrive)

    def _arrive(self, number: int, frame: object) -> None:
        if self.pending and number == signal.SIGINT:
            self.hurried = True
            raise KeyboardInterrupt
        self.pending = number

    def restore(self) -> None:
        """Put the earlier handlers back."""
        while self._before:
            signal.signal(*self._before.popitem())


def leave(number: int) -> NoReturn:
    """End the run as the signal `number` would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
