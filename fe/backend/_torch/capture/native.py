"""The steps of a call on the CPU, in the compiled loop of `loop.cpp`."""

import ctypes
import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fe.backend._framework import Tensor
from fe.backend._torch.capture import private, ranges
from fe.backend._torch.capture.cache import cached
from fe.backend._torch.capture.segments import Segment

_SOURCE = Path(__file__).with_name("loop.cpp")


class NativeLoop:
    """Goes through a tree of compiled segments, and takes its decisions, without Python.

    Args:
        segments: The first is the root. Each has a library, or nothing to run.
        inputs: How many inputs a step has.
        size: The length of a run's list of tensors.
    """

    def __init__(self, segments: Sequence[Segment], inputs: int, size: int) -> None:
        code = self._code = _load()
        self._loop = ctypes.c_void_p(code.create())
        weakref.finalize(self, code.destroy, self._loop).atexit = False
        first_table = 0
        for segment in segments:
            loads = [*range(inputs if segment is segments[0] else 0), *segment.feeds]
            numbers = loads, segment.takes, segment.gives, segment.results
            lists = [[number % size for number in each] for each in numbers]
            lists.append(list(map(segments.index, segment.following)))
            path = segment.graph.library and os.fsencode(segment.graph.library)
            _check(code.add_segment(self._loop, path, ctypes.c_int64(first_table), *map(_listed, lists)))
            first_table += len(loads)

    def __call__(self, count: int, start: Sequence[Any], tables: Sequence[Tensor], columns: Sequence[Tensor]) -> None:
        """Take `count` steps.

        Args:
            start: The tensors of a new run.
            tables: A row for each step: of the inputs, and then of each segment's feeds.
            columns: Are given a row for each step: of each result. They are contiguous.
        """
        lists = ([0 if t is None else private.address_of(t) for t in each] for each in (start, tables, columns))
        _check(self._code.take_steps(self._loop, ctypes.c_int64(count), *map(_listed, lists)))


@functools.cache
def _load() -> ctypes.CDLL:
    def build(folder: Path) -> None:
        private.compile_source(_SOURCE, folder).rename(folder / "loop.so")

    code = ctypes.CDLL(str(cached(_SOURCE.read_bytes(), build) / "loop.so"))
    code.create.restype, code.destroy.restype = ctypes.c_void_p, None
    code.add_segment.restype = code.take_steps.restype = ctypes.c_char_p
    return code


def _listed(numbers: Iterable[int]) -> Any:
    items = list(numbers)
    return (ctypes.c_int64 * (len(items) + 1))(len(items), *items)


def _check(error: bytes | None) -> None:
    if error is not None:
        raise ranges.explained(RuntimeError(error.decode(errors="replace")))
