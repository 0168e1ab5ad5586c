"""Tell the errors and warnings that need only their message from those that need a place in the code."""

import dis
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from fe._core.origin import PACKAGE, Origin

_CLI = os.path.dirname(__file__) + os.sep


class UsageError(ValueError):
    """The command line is wrong. It is printed without a traceback, and the exit code is 2."""


def is_refusal(error: Exception) -> bool:
    """Whether fe turned its input down, or could not open a path, with none of the user's code running."""
    if isinstance(error, UsageError):
        return True
    steps = _steps(error)
    if isinstance(error, OSError) and error.filename:
        return not any(map(_is_script, steps))
    if not all(step.tb_frame.f_code.co_filename.startswith(PACKAGE) or _is_glue(step) for step in steps):
        return False
    last = steps[-1]
    return last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def message_of(error: BaseException) -> str:
    """What the error says, with its notes."""
    named_path = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}."
    return "\n".join([named_path or str(error), *getattr(error, "__notes__", ())])


def users_traceback(error: Exception) -> TracebackType | None:
    """The traceback without the command line's own frames at its start."""
    outside = (step for step in _steps(error) if not step.tb_frame.f_code.co_filename.startswith(_CLI))
    return next(outside, error.__traceback__)


@contextmanager
def plain_warnings(command: str, launcher: Origin) -> Iterator[None]:
    """Print only the message of a warning that would point at the line which started the command."""
    usual = warnings.showwarning

    def show(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        if (filename, lineno) == launcher:
            print(f"{command}: warning: {message}", file=sys.stderr)
        else:
            usual(message, category, filename, lineno, file, line)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


def _steps(error: Exception) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps


def _is_glue(step: TracebackType) -> bool:
    return step.tb_frame.f_globals.get("__name__", "").partition(".")[0] in ("contextlib", "functools", "importlib")


def _is_script(step: TracebackType) -> bool:
    return bool(step.tb_frame.f_globals.get("__fe_script__"))
