"""A directory of checkpoints: each appears whole or not at all, and is written while the training goes on."""

import contextlib
import errno
import hashlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import CheckpointError, warn
from fe._core.files import sync
from fe._state.codec import Arrays, decode, encode

FORMAT = 1

_MANIFEST, _STATE, _ARRAYS = _FILES = ("manifest.json", "state.json", "arrays.safetensors")
_NAME = re.compile(r"fe-checkpoint-(\d+)(\.partial|\.damaged)?")


class _Damaged(Exception):
    """A checkpoint's files are not those that were written."""


class Store:
    """Holds a directory's lock from its construction until `close`.

    Args:
        directory: The directory, which is made if need be.
        keep: How many checkpoints to keep.
    """

    def __init__(self, directory: Path, keep: int) -> None:
        import filelock

        self._directory, self._keep = directory, keep
        self._writer: threading.Thread | None = None
        self._error: BaseException | None = None
        self._buffers: Arrays = {}
        self._lock = filelock.FileLock(directory / "fe-checkpoint.lock", thread_local=False)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise CheckpointError(
                f"Another run is using {directory} for its checkpoints. Stop it, or give this RestoreWizard a "
                "directory of its own."
            ) from None
        except OSError as error:
            raise CheckpointError(f"RestoreWizard needs a directory that it can write to: {error}") from error

    def load(self) -> tuple[Any, Path] | None:
        """The newest sound checkpoint and its path, or None if there is no checkpoint."""
        damaged: dict[Path, _Damaged] = {}
        for path in reversed(listed(self._directory, "")):
            try:
                state = _read(path)
            except _Damaged as fault:
                damaged[path] = fault
                continue
            for bad, why in damaged.items():
                bad.rename(bad.with_suffix(".damaged"))
                warn(f"The checkpoint {bad} is damaged: {why}. It is set aside, and the run goes on from {path.name}.")
            return state, path
        if damaged:
            faults = "".join(f"\n  {path.name}: {why}" for path, why in damaged.items())
            raise CheckpointError(
                f"Every checkpoint in {self._directory} is damaged.{faults}\n"
                "Copy one back from a backup, or move them away to train from the start."
            )
        return None

    def save(self, state: Any) -> None:
        """Take a snapshot of `state`, and start to write it."""
        self.wait()
        arrays: Arrays = {}
        stored = encode(state, arrays)
        for name, array in arrays.items():  # Memory that was used before is several times quicker to fill.
            buffer = self._buffers.get(name)
            if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
                buffer = np.empty(array.shape, array.dtype)
            np.copyto(buffer, array)
            arrays[name] = buffer
        self._buffers = arrays
        self._in_background(lambda: self._write(stored, arrays))

    def wait(self) -> None:
        """Wait until the latest checkpoint is on the disk."""
        if self._writer:
            self._writer.join()
        self.check()

    def check(self) -> None:
        """Raise if a checkpoint could not be written."""
        error, self._error = self._error, None
        if error is not None:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            kept = listed(self._directory, "")
            raise CheckpointError(
                f"A checkpoint could not be written to {self._directory}: {'the disk is full' if full else error}. "
                + (f"The last one, {kept[-1].name}, is intact. " if kept else "")
                + f"{'Free some space' if full else 'Mend that'}, and run the script again."
            ) from error

    def close(self, wait: bool = True) -> None:
        """Give up the directory once the latest checkpoint is written, which without `wait` may be later."""
        self._buffers = {}
        if wait or not (self._writer and self._writer.is_alive()):
            try:
                self.wait()
            finally:
                self._lock.release()
        else:
            threading.Thread(target=self._release_after, args=(self._writer,), daemon=True).start()

    def _release_after(self, writer: threading.Thread) -> None:
        writer.join()
        self._lock.release()

    def _in_background(self, work: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self._writer = threading.Thread(target=run, name="fe-checkpoint", daemon=True)
        self._writer.start()

    def _write(self, stored: Any, arrays: Arrays) -> None:
        from safetensors.numpy import save_file

        for leftover in listed(self._directory, ".partial"):
            _remove(leftover)
        taken = listed(self._directory, "", ".partial", ".damaged")
        number = int(taken[-1].stem.rpartition("-")[2]) + 1 if taken else 1
        partial = self._directory / f"fe-checkpoint-{number:06}.partial"
        try:
            partial.mkdir()
            save_file(arrays, partial / _ARRAYS)
            (partial / _STATE).write_text(json.dumps(stored, allow_nan=False))
            digests = {name: _digest(partial / name) for name in (_STATE, _ARRAYS)}
            manifest = {"format_version": FORMAT, "fe_version": sys.modules["fe"].__version__, "sha256": digests}
            (partial / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            for path in (*(partial / name for name in _FILES), partial):
                sync(path)
            partial.rename(partial.with_suffix(""))
            sync(self._directory)
        except BaseException:
            _remove(partial)
            raise
        for old in listed(self._directory, "")[: -self._keep]:
            _remove(old.rename(old.with_suffix(".partial")))


def listed(directory: Path, *suffixes: str) -> list[Path]:
    """The checkpoints whose names end in one of `suffixes`, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in directory.iterdir() if path.is_dir())
    found = [(int(match[1]), path) for match, path in matches if match and (match[2] or "") in suffixes]
    return [path for _, path in sorted(found)]


def _remove(folder: Path) -> None:
    """Delete what fe wrote in a checkpoint's folder, and the folder if that was all."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.name in _FILES or re.fullmatch(r"\.tmp\w{6}", path.name):  # The latter is safetensors' own.
                path.unlink()
        os.rmdir(folder)


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(folder: Path) -> Any:
    from safetensors.numpy import load_file

    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT:
            raise CheckpointError(
                f"{folder} has checkpoint format {manifest['format_version']}, from fe {manifest.get('fe_version')}, "
                f"but this fe reads formats up to {FORMAT}. Upgrade fe."
            )
        changed = [name for name in (_STATE, _ARRAYS) if _digest(folder / name) != manifest["sha256"][name]]
    except FileNotFoundError as error:
        raise _Damaged(f"{Path(error.filename).name} is missing") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _Damaged(f"{_MANIFEST} cannot be read") from error
    if changed:
        raise _Damaged(f"{changed[0]} does not match its checksum")
    return decode(json.loads((folder / _STATE).read_bytes()), load_file(folder / _ARRAYS))
