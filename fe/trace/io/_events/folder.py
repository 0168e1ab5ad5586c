"""A run's folder of event files, which can be wound back to an earlier moment."""

import contextlib
import itertools
import os
import re
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fe._core.modes import MODES

ROOT = ""
"""In place of a mode: the run's folder itself."""

_PARTS = (ROOT, *MODES)


class RunFolder:
    """`<log_dir>/<time>/<mode>/`, with one event file in each. No file stays open, and nothing waits in a buffer."""

    def __init__(self, path: Path, file_name: str) -> None:
        self.path = path
        self._file_name = file_name

    @classmethod
    def create(cls, log_dir: Path) -> Self:
        """A folder that no other run has, even one that started in the same second."""
        log_dir.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for number in itertools.count(1):
            path = log_dir / (stamp if number == 1 else f"{stamp}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path, f"events.out.tfevents.{int(time.time())}.fe")

    def write_values(self, mode: str, step: int, values: Iterable[Summary.Value]) -> None:
        if values := list(values):
            self.write(mode, step=step, summary=Summary(value=values))

    def write(self, mode: str, **fields: Any) -> None:
        """Append an Event that has `fields`."""
        (self.path / mode).mkdir(parents=True, exist_ok=True)
        with open(self._file(mode), "ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _file(self, mode: str) -> Path:
        return self.path / mode / self._file_name

    def state_dict(self) -> dict[str, Any]:
        sizes = [self._file(mode).stat().st_size if self._file(mode).exists() else 0 for mode in _PARTS]
        return {"folder": self.path.name, "file": self._file_name, "sizes": sizes}

    @classmethod
    def rewind(cls, log_dir: Path, state: Mapping[str, Any]) -> Self:
        """The folder that gave `state`, without the events that it has been given since."""
        if not (re.fullmatch(r"[\d-]+", state["folder"]) and re.fullmatch(r"events[\w.]+", state["file"])):
            raise ValueError(f"{state['folder']}/{state['file']} is not the name of an event file that fe wrote.")
        folder = cls(log_dir / state["folder"], state["file"])
        for mode, size in zip(_PARTS, state["sizes"], strict=True):
            path = folder._file(mode)
            if not size:
                path.unlink(missing_ok=True)
            elif path.exists():
                os.truncate(path, size if path.stat().st_size >= size else _whole_records(path))
        return folder


def _whole_records(path: Path) -> int:
    """The size of a file that lost its end, as after a power cut, up to the last record that is complete."""
    size, end = path.stat().st_size, 0
    with open(path, "rb") as file:
        while len(header := file.read(8)) == 8:
            following = end + 8 + 4 + struct.unpack("<Q", header)[0] + 4  # Length, checksum, payload, checksum.
            if following > size:
                break
            end = file.seek(following)
    return end
