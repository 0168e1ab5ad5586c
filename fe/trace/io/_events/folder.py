"""A run's folder of event files, which can be wound back to an earlier moment."""

import contextlib
import itertools
import os
import re
import secrets
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fe._core.files import Location, size_of
from fe._core.modes import MODES
from fe._core.spool import Spool

ROOT = ""
"""In place of a mode: the run's folder itself."""

_PARTS = (ROOT, *MODES)


class RunFolder:
    """`<log_dir>/<time>/<mode>/`, with one event file in each. No file stays open, and nothing waits in a buffer."""

    def __init__(self, path: Location, file_name: str) -> None:
        self.path, self.spool = path, Spool(path)
        self._file_name = file_name

    @classmethod
    def create(cls, log_dir: Location) -> Self:
        """A folder that no other run has, even one that started in the same second."""
        stamp, file_name = time.strftime("%Y%m%d-%H%M%S"), f"events.out.tfevents.{int(time.time())}.fe"
        if not isinstance(log_dir, Path):  # An object store has no empty folder to take a name with.
            return cls(log_dir / f"{stamp}-{secrets.randbelow(10**6):06}", file_name)
        log_dir.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = log_dir / (stamp if number == 1 else f"{stamp}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path, file_name)

    def write_values(self, mode: str, step: int, values: Iterable[Summary.Value]) -> None:
        if values := list(values):
            self.write(mode, step=step, summary=Summary(value=values))

    def write(self, mode: str, **fields: Any) -> None:
        """Append an Event that has `fields`."""
        (self.spool.local / mode).mkdir(parents=True, exist_ok=True)
        with open(self._file(mode), "ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.spool.flush(now=False)

    def close(self, flush: bool) -> None:
        """Send what is left to send, and remove the folder if it is empty. It can be written to again."""
        self.spool.close(flush)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _file(self, mode: str) -> Path:
        return self.spool.local / mode / self._file_name

    def state_dict(self) -> dict[str, Any]:
        self.spool.flush()
        files = [self.path / mode / self._file_name for mode in _PARTS]
        sizes = [size_of(file) if file.exists() else 0 for file in files]
        return {"folder": self.path.name, "file": self._file_name, "sizes": sizes}

    @classmethod
    def of(cls, log_dir: Location, state: Mapping[str, Any]) -> Self:
        """The folder that gave `state`."""
        if not (re.fullmatch(r"[\d-]+", state["folder"]) and re.fullmatch(r"events[\w.]+", state["file"])):
            raise ValueError(f"{state['folder']}/{state['file']} is not the name of an event file that fe wrote.")
        return cls(log_dir / state["folder"], state["file"])

    def rewind(self, state: Mapping[str, Any]) -> None:
        """Remove the events that the training has written since `state`. Those of tests stay."""
        for mode, size in zip(_PARTS, state["sizes"], strict=True):
            path = self._file(mode)
            if mode == "test" or not path.exists():
                continue
            if size:
                os.truncate(path, size if path.stat().st_size >= size else _whole_records(path))
            else:
                path.unlink()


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
