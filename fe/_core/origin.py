"""Find the line of the user's code that called into fe."""

import functools
import linecache
import os
import site
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Origin(NamedTuple):
    """A place in a source file, or with line 0 some other place."""

    file: str
    line: int

    def __str__(self) -> str:
        if not self.line:
            return self.file
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {source}" if source else "")


def user_frame() -> tuple[FrameType, int]:
    """The nearest frame outside fe, and its depth, where 1 is the caller of this function."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_origin() -> Origin:
    """The line outside fe that is running now."""
    frame, _ = user_frame()
    return Origin(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def installed_folders() -> tuple[str, ...]:
    """Where Python's own modules and installed packages lie."""
    standard = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return (*standard, site.getusersitepackages(), *site.getsitepackages())
