"""Find the line of the user's code that called into fe."""

import linecache
import os
import sys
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
