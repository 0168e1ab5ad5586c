"""A directory of checkpoints: each appears whole or not at all, and is written while the training goes on.

A checkpoint is published by its manifest, which is written last. While it is being written or deleted, an empty file
of its name with ".partial" stands beside it, which tells it from one that has lost its manifest.
"""

import errno
import functools
import hashlib
import json
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import CheckpointError, warn
from fe._core.files import Location
from fe._core.formats import check_format
from fe._state.codec import Arrays, decode, encode, from_bytes, to_bytes
from fe._state.journal import Journal, chained, replay
from fe._state.lease import Lease
from fe._state.snapshot import Snapshot
from fe._state.spread import Spread, filled
from fe._state.storage import Storage

FORMAT = 2

_MANIFEST, _STATE, _ARRAYS = "manifest.json", "state.json", "arrays.safetensors"
_HISTORY, _FINAL = "history.safetensors", "final.safetensors"
_PARTS = "parts.json"
_OWN_FILE = re.compile(
    r"(\.tmp-\w+-)?((manifest|state|parts)\.json|(arrays|history|final|(rank|part)-\d+)\.safetensors)|\.tmp\w{6}"
)
_NAME = re.compile(r"fe-checkpoint-(\d+)(\.partial|\.damaged)?")
_SEGMENT = re.compile(r"fe-history-(\d+)-\d+\.safetensors")


class Damaged(Exception):
    """A checkpoint's files are not those that were written."""


@dataclass
class Checkpoint:
    """What a checkpoint holds.

    Attributes:
        about: The run's identity, and the like. In format 1, all of the state.
        before_ending: The number of the checkpoint that a longer run goes on from, if it is not this one.
        parts: The index of the tensors that several workers have written, if those are still to be read.
        final: The models as `fit` left them, where a trace changed them after this checkpoint was taken.
    """

    about: dict[str, Any]
    snapshot: Snapshot
    before_ending: int | None = None
    final: dict[str, Any] | None = None
    format: int = FORMAT
    path: str = ""
    parts: dict[str, Any] | None = None


def name_of(number: int) -> str:
    return f"fe-checkpoint-{number:06}"


class Reader:
    """Finds and reads the checkpoints in a directory, which another process may be writing to.

    Attributes:
        reads_parts: Whether it reads the tensors that several workers have written. If not, each reads its own shards.
    """

    reads_parts = True

    def __init__(self, directory: Location) -> None:
        self.directory, self._files = directory, Storage(directory)

    def numbers(self) -> list[int]:
        """Those of the checkpoints that were published, oldest first."""
        unfinished = self._numbers(".partial")
        return [
            number
            for number in self._numbers("")
            if (names := self._files.names(name_of(number)))
            and (_MANIFEST in names or (number not in unfinished and any(map(_OWN_FILE.fullmatch, names))))
        ]

    def _numbers(self, *suffixes: str) -> list[int]:
        found = filter(None, map(_NAME.fullmatch, self._files.names()))
        return sorted({int(match[1]) for match in found if (match[2] or "") in suffixes})

    def newest(self) -> Checkpoint | None:
        """The newest sound checkpoint, or None if there is no checkpoint."""
        damaged: dict[str, Damaged] = {}
        for number in reversed(self.numbers()):
            try:
                found = self.read(number)
            except Damaged as fault:
                damaged[name_of(number)] = fault
                continue
            for name, why in damaged.items():
                self._pass_over(name, why, name_of(number))
            return found
        if damaged:
            faults = "".join(f"\n  {name}: {why}" for name, why in damaged.items())
            raise CheckpointError(
                f"Every checkpoint in {self.directory} is damaged.{faults}\n"
                "Copy one back from a backup, or move them away to train from the start."
            )
        return None

    def _pass_over(self, name: str, why: Damaged, instead: str) -> None:
        raise CheckpointError(
            f"The checkpoint {self._files.path(name)} is damaged: {why}. Call fit, which goes on from {instead}."
        )

    def _manifest(self, number: int) -> dict[str, Any]:
        return json.loads(self._files.read(f"{name_of(number)}/{_MANIFEST}"))

    def read(self, number: int) -> Checkpoint:
        """One checkpoint. Raises Damaged unless all its files are as they were written."""
        from safetensors.numpy import load_file

        files, folder = self._files, name_of(number)
        try:
            manifest = self._manifest(number)
            version = int(manifest["format_version"])
            check_format(files.path(folder), "checkpoint", version, FORMAT, manifest.get("fe_version"), CheckpointError)
            digests = manifest["sha256"]
            contents = {name: files.read(f"{folder}/{name}") for name in {_STATE, *digests} - {_ARRAYS}}
            changed = [name for name, data in contents.items() if hashlib.sha256(data).hexdigest() != digests[name]]
            with files.reading(f"{folder}/{_ARRAYS}") as (path, digest):
                changed += [_ARRAYS] * (digest != digests[_ARRAYS])
                arrays = {} if changed else load_file(path)
            index = json.loads(contents[_PARTS]) if _PARTS in digests and not changed else {}
            changed += [
                name for name, mark in index.get("sha256", {}).items() if files.digest(f"{folder}/{name}") != mark
            ]
            journal = Journal(**manifest["history"]) if version > 1 else Journal()
            segments = [files.read(journal.file(at + 1)) for at in range(journal.count)]
        except FileNotFoundError as error:
            raise Damaged(f"{Path(error.filename).name} is missing") from error
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{_MANIFEST} cannot be read") from error
        if functools.reduce(chained, segments, "") != journal.sha256:
            changed.append(journal.file(0).replace("-000000.", "-*."))
        if changed:
            raise Damaged(f"{changed[0]} does not match its checksum")
        state = decode(json.loads(contents[_STATE]), arrays)
        if version == 1:
            return Checkpoint(state, Snapshot({}), format=1, path=files.path(folder))
        ranks = [from_bytes(contents[name]) for name in sorted(digests) if name.startswith("rank-")]
        history = replay([*segments, *([contents[_HISTORY]] if _HISTORY in digests else [])])
        final = from_bytes(contents[_FINAL]) if _FINAL in digests else None
        shared, left = state.pop("parts"), None if self.reads_parts else {**index, "folder": folder}
        snapshot = Snapshot(shared if left else filled(shared, index, files, folder, as_shards=False), ranks, history)
        return Checkpoint(state, snapshot, manifest["before_ending"], final, version, files.path(folder), left)


class Store(Reader):
    """Also writes checkpoints. It holds the directory's lease from its construction until `close`.

    Args:
        directory: The directory, which is made if need be.
        keep: How many checkpoints to keep.
    """

    def __init__(self, directory: Location, keep: int) -> None:
        super().__init__(directory)
        self._keep = keep
        self._writer: threading.Thread | None = None
        self._error: BaseException | None = None
        self._copies: Arrays = {}
        self._journals = [Journal(), Journal()]
        """Checkpoints take turns with them, so that no damaged file can spoil both of the newest."""
        try:
            self._lease = Lease(self._files)
        except OSError as error:
            raise CheckpointError(f"RestoreWizard needs a directory that it can write to: {error}") from error

    def _pass_over(self, name: str, why: Damaged, instead: str) -> None:
        self._files.move(name, f"{name}.damaged")
        path = self._files.path(name)
        warn(f"The checkpoint {path} is damaged: {why}. It is set aside, and the run goes on from {instead}.")

    def save(self, checkpoint: Checkpoint, spread: Spread | None = None) -> int:
        """Copy `checkpoint`, start to write it, and return its number. The other workers must then write `spread`."""
        self.wait()
        number = max(self._numbers("", ".partial", ".damaged"), default=0) + 1
        arrays: Arrays = {}
        stored = encode({**checkpoint.about, "parts": checkpoint.snapshot.shared}, arrays)
        for name, array in arrays.items():  # Memory that was used before is several times quicker to fill.
            buffer = self._copies.get(name)
            if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
                buffer = np.empty(array.shape, array.dtype)
            np.copyto(buffer, array)
            arrays[name] = buffer
        self._copies = arrays
        files = {f"rank-{rank:05}.safetensors": to_bytes(own) for rank, own in enumerate(checkpoint.snapshot.ranks)}
        history, before_ending = checkpoint.snapshot.history, checkpoint.before_ending
        self._in_background(lambda: self._write(number, stored, arrays, files, history, before_ending, spread))
        return number

    def add_final(self, models: Mapping[str, Any]) -> None:
        """Add the models as `fit` leaves them to the newest checkpoint."""
        self.wait()
        self._lease.confirm()
        number = self.numbers()[-1]
        manifest = self._manifest(number)
        if manifest["format_version"] == FORMAT and _FINAL not in manifest["sha256"]:
            manifest["sha256"][_FINAL] = self._files.write(f"{name_of(number)}/{_FINAL}", to_bytes(dict(models)))
            self._publish(number, manifest)

    def wait(self) -> None:
        """Wait until the latest checkpoint is on the disk."""
        if self._writer:
            self._writer.join()
        self.check()

    def check(self) -> None:
        """Raise if a checkpoint could not be written, or another run has taken over."""
        error, self._error = self._error, None
        if self._lease.lost:
            self._lease.confirm()
        if error is not None:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            kept = []
            with suppress(Exception):  # The store may still be out of reach.
                kept = self.numbers()
            raise CheckpointError(
                f"A checkpoint could not be written to {self.directory}: {'the disk is full' if full else error}. "
                + (f"The last one, {name_of(kept[-1])}, is intact. " if kept else "")
                + f"{'Free some space' if full else 'Mend that'}, and run the script again."
            ) from error

    def close(self, wait: bool = True) -> None:
        """Give up the directory once the latest checkpoint is written, which without `wait` may be later."""
        self._copies = {}
        if wait or not (self._writer and self._writer.is_alive()):
            try:
                self.wait()
            finally:
                self._lease.release()
        else:
            threading.Thread(target=self._release_after, args=(self._writer,), daemon=True).start()

    def _release_after(self, writer: threading.Thread) -> None:
        writer.join()
        self._lease.release()

    def _in_background(self, work: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self._writer = threading.Thread(target=run, name="fe-checkpoint", daemon=True)
        self._writer.start()

    def _write(
        self,
        number: int,
        stored: Any,
        arrays: Arrays,
        contents: dict[str, bytes],
        history: dict[Any, Any],
        before_ending: int | None,
        spread: Spread | None,
    ) -> None:
        from safetensors.numpy import save_file

        files, folder, journal = self._files, name_of(number), self._journals[number % 2]
        self._lease.confirm()
        for leftover in set(self._numbers(".partial")) - set(self.numbers()):
            self._remove(leftover)
        try:
            files.write(f"{folder}.partial", b"")
            if spread:
                contents[_PARTS] = json.dumps(spread.write(files, folder)).encode()
            journal.series = journal.series or number
            news, is_segment = journal.news(history)
            if is_segment:
                files.write(journal.file(journal.count), news)
            else:
                contents[_HISTORY] = news
            contents[_STATE] = json.dumps(stored, allow_nan=False).encode()
            digests = {_ARRAYS: files.write_with(f"{folder}/{_ARRAYS}", lambda path: save_file(arrays, path))}
            digests |= {name: files.write(f"{folder}/{name}", content) for name, content in contents.items()}
            self._lease.confirm()
            versions = {"format_version": FORMAT, "fe_version": sys.modules["fe"].__version__}
            self._publish(
                number, {**versions, "sha256": digests, "history": journal.marks(), "before_ending": before_ending}
            )
        except BaseException:
            with suppress(Exception):  # The next run removes what is left.
                self._lease.confirm()
                self._remove(number)
            raise
        files.remove(f"{folder}.partial")
        self._prune()

    def _publish(self, number: int, manifest: Mapping[str, Any]) -> None:
        self._files.write(f"{name_of(number)}/{_MANIFEST}", (json.dumps(manifest, indent=2) + "\n").encode())

    def _prune(self) -> None:
        """Delete all but the newest checkpoints, those that they refer to, and the history of either."""
        numbers, manifests = self.numbers(), {}
        for number in numbers:
            with suppress(FileNotFoundError, ValueError):
                manifests[number] = self._manifest(number)
        kept = set(numbers[-self._keep :])
        kept |= {manifests.get(number, {}).get("before_ending") or number for number in kept}
        for number in set(numbers) - kept:
            self._files.write(f"{name_of(number)}.partial", b"")
            self._remove(number)
        series = {manifests.get(number, {}).get("history", {}).get("series") for number in kept}
        series |= {journal.series for journal in self._journals}
        for match in filter(None, map(_SEGMENT.fullmatch, self._files.names())):
            if int(match[1]) not in series:
                self._files.remove(match[0])

    def _remove(self, number: int) -> None:
        """Delete what fe wrote of a checkpoint, and its folder if that was all. Format 1 wrote into ".partial"."""
        for folder in (name_of(number), f"{name_of(number)}.partial"):
            for name in sorted(filter(_OWN_FILE.fullmatch, self._files.names(folder)), key=_MANIFEST.__ne__):
                self._files.remove(f"{folder}/{name}")
            self._files.remove(folder)
