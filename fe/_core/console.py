"""Time a block of code, or silence it."""

import os
import sys
import tempfile
import time
from contextlib import ContextDecorator, ExitStack, redirect_stderr, redirect_stdout
from typing import IO, Any, Self


class Timer(ContextDecorator):
    """Prints how long a `with` block, or each call of a decorated function, took.

    Args:
        name: What to call it in the message.

    Attributes:
        interval: The seconds that the last block took.
    """

    def __init__(self, name: str = "Task") -> None:
        self.name = name
        self.interval = 0.0
        self._starts: list[float] = []

    def __enter__(self) -> Self:
        self._starts.append(time.perf_counter())
        return self

    def __exit__(self, *error: object) -> None:
        self.interval = time.perf_counter() - self._starts.pop()
        print(f"{self.name} took {self.interval:.4g} seconds")


class Suppressor:
    """Silences standard output and standard error during a `with` block, for all threads and for native code too.

    Args:
        allow_pyprint: Let through what Python itself writes to `sys.stdout`, as `print` does.
        show_if_exception: If the block raises, write what it printed to standard error.
    """

    def __init__(self, allow_pyprint: bool = False, show_if_exception: bool = False) -> None:
        self._allow_pyprint = allow_pyprint
        self._show_if_exception = show_if_exception
        self._blocks: list[tuple[ExitStack, IO[bytes]]] = []

    def __enter__(self) -> Self:
        _flush_streams()
        shown: Any = sys.stdout
        sink = tempfile.TemporaryFile(buffering=0) if self._show_if_exception else open(os.devnull, "r+b", 0)
        with ExitStack() as stack:
            for descriptor in (1, 2):
                saved = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                if descriptor == 1 and self._allow_pyprint and sys.stdout is sys.__stdout__:
                    shown = stack.enter_context(open(saved, "w", 1, shown.encoding, shown.errors, closefd=False))
                os.dup2(sink.fileno(), descriptor)
            stack.callback(_flush_streams)
            # Left open, since a logging handler made in the block keeps writing to it: to the real stream, afterwards.
            out, err = (open(descriptor, "w", 1, "utf-8", "replace", closefd=False) for descriptor in (1, 2))  # noqa: SIM115
            stack.enter_context(redirect_stdout(shown if self._allow_pyprint else out))
            stack.enter_context(redirect_stderr(err))
            stack.callback(_flush_streams)
            self._blocks.append((stack.pop_all(), sink))
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *error: object) -> None:
        if not self._blocks:
            return
        stack, sink = self._blocks.pop()
        with sink:
            stack.close()
            if kind and self._show_if_exception:
                sink.seek(0)
                sys.stderr.write(sink.read().decode(errors="replace"))

    def write(self, dummy: str) -> int:
        """Discard text, so that a Suppressor can stand in for a file: `print(..., file=Suppressor())`."""
        return len(dummy)

    def flush(self) -> None:
        """Do nothing, as `write` keeps nothing."""

    def teardown(self) -> None:
        """Give the streams back before the block ends."""
        while self._blocks:
            self.__exit__()


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()
