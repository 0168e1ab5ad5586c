"""Memory that the user's process shares with its workers, and the messages between them."""

import mmap
import os
import pickle
import struct
import tempfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

Spans = list[tuple[int, int]]

_ALIGNMENT = 64
_LENGTH = struct.Struct("<Q")


class SharedFile:
    """A file without a name, which vanishes when the last process that has it open ends, however it ends.

    Args:
        address: In a worker, the `address` of the parent's file.
    """

    def __init__(self, address: int | str | None = None) -> None:
        self._map: mmap.mmap | None = None
        self._file: IO[bytes]
        if isinstance(address, str):
            self._file = open(os.open(address, os.O_RDWR | getattr(os, "O_TEMPORARY", 0)), "r+b", 0)  # noqa: SIM115
        elif address is not None:
            self._file = open(address, "r+b", 0)  # noqa: SIM115
        elif hasattr(os, "memfd_create"):  # Unlike /dev/shm, this is not capped at 64 MB in a container.
            self._file = open(os.memfd_create("fe"), "r+b", 0)  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.address: int | str = self._file.name if os.name == "nt" else self._file.fileno()

    def view(self, size: int, private: bool = False) -> np.ndarray:
        """The first `size` bytes; the file grows if need be. Writes to a private view stay in this process."""
        size = max(size, 1)
        if self._map is None or len(self._map) < size or private:
            if os.name != "nt" and os.fstat(self._file.fileno()).st_size < size:
                self._file.truncate(size)
            found = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
            if private:
                return np.frombuffer(found, np.uint8)
            self._map = found
        return np.frombuffer(self._map, np.uint8, size)

    def write(self, buffers: Sequence[pickle.PickleBuffer]) -> Spans:
        """Copy `buffers` in, and return where each starts and stops."""
        raws = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        spans, end = [], 0
        for raw in raws:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = start + len(raw)
            spans.append((start, end))
        memory = self.view(end)
        for raw, (start, stop) in zip(raws, spans, strict=True):
            memory[start:stop] = raw
        return spans

    def close(self) -> None:
        """Let go of the file. Arrays that view it stay valid."""
        self._map = None
        self._file.close()


def load(header: bytes, memory: np.ndarray, spans: Spans) -> Any:
    """Unpickle an object whose large arrays lie in `memory`, without copying them."""
    return pickle.loads(header, buffers=[memory[start:stop] for start, stop in spans])


def end_of(spans: Spans) -> int:
    """The bytes that `spans` take."""
    return spans[-1][1] if spans else 0


def send(pipe: IO[bytes], *message: Any) -> None:
    """Write one message."""
    data = pickle.dumps(message, 5)
    pipe.write(_LENGTH.pack(len(data)))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[Any, ...] | None:
    """Read one message. None means that the other side has gone."""
    head = pipe.read(_LENGTH.size)
    if len(head) < _LENGTH.size:
        return None
    (size,) = _LENGTH.unpack(head)
    data = pipe.read(size)
    return pickle.loads(data) if len(data) == size else None


class Status:
    """What a worker is doing, readable by its parent even after it has died or while it hangs."""

    _FORM = struct.Struct("<qq200p")
    _WANTED = 256

    def __init__(self, file: SharedFile) -> None:
        self._memory = memoryview(file.view(512))  # type: ignore[arg-type]
        self._ticks = 0

    def report(self, label: str, position: int) -> None:
        """Say that `label` starts on the sample at `position`."""
        self._ticks += 1
        self._FORM.pack_into(self._memory, 0, self._ticks, position, label.encode())

    def read(self) -> tuple[int, int, str]:
        """The number of reports so far, and the position and label of the last."""
        ticks, position, label = self._FORM.unpack_from(self._memory)
        return ticks, position, label.decode(errors="replace")

    @property
    def cancelled(self) -> bool:
        """Whether the parent has no more use for the tasks that it sent."""
        return bool(self._memory[self._WANTED])

    @cancelled.setter
    def cancelled(self, value: bool) -> None:
        self._memory[self._WANTED] = value
