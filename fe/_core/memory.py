"""Keep freed memory in the process, so that each step does not fetch its activations from the kernel again."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MOST_KEPT = 1 << 30
_LARGEST_KEPT = 32 << 20
"""glibc serves nothing larger from its heap."""

_in_use = threading.Lock()


def _glibc() -> Any:
    """The C library, if it is glibc and the user has not tuned its allocator."""
    tuned = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if sys.platform != "linux" or tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    library = ctypes.CDLL(None)
    return library if hasattr(library, "gnu_get_libc_version") else None


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """During the block, glibc keeps up to 1 GiB of freed memory. Afterwards that goes back to the kernel."""
    library = _glibc()
    if library is None or not _in_use.acquire(blocking=False):
        yield
        return
    library.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
    library.mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        # glibc cannot be told to adapt its thresholds again, so they are left where that would have taken them.
        library.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
        library.malloc_trim(0)
        _in_use.release()
