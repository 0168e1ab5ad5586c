"""Whether a process that left a mark in a file is still there."""

import os
import socket
from pathlib import Path


def process_mark(pid: int) -> str | None:
    """On Linux, "boot/namespace/start time": what tells a live process from another with its number. Else None."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.stat("/proc/self/ns/pid").st_ino
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else f"{boot}/{namespace}/{int(fields[18])}"


def is_alive(host: str, pid: int, mark: str | None) -> bool | None:
    """Whether the process with that `process_mark` lives. None if that cannot be told from here."""
    here, mine = host == socket.gethostname(), process_mark(os.getpid())
    if here and mine and mark and mine.rpartition("/")[0] == mark.rpartition("/")[0]:
        return process_mark(pid) == mark
    if here and os.name == "posix" and not mark:
        try:
            os.kill(pid, 0)
        except (ProcessLookupError, PermissionError):
            return False
    return None
