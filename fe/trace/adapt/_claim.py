"""How a trace that is resumed tells its own files from those of another run, and gets back those of an ending."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fe._core.files import Location, is_uri, move_file, names_in, sha256_of, size_of, write_file
from fe._core.previous import copy_file, last_number, set_aside_since
from fe.trace.adapt._run import engine_of, traces_beside
from fe.trace.trace import Trace


def claim(folder: Location, name: str) -> dict[str, Any]:
    """What to keep in a trace's state, once the files in `folder` that are named after `name` are its own."""
    return {"folder": str(folder.resolve()), "name": name, "previous": last_number(folder)}


def holds(saved: Mapping[str, Any] | None, folder: Location, name: str, files: Sequence[str]) -> bool:
    """Whether those of `files` that `folder` has are the ones of the claim `saved`. Format 1 has no claims.

    They are not if a new run has set them aside, or if the trace now writes elsewhere. A folder that was moved or
    copied is still the same.
    """
    if saved is None:
        return True
    present = sorted(set(files) & set(names_in(folder)))
    if saved["name"] != name or any(set_aside_since(folder / file, saved["previous"]) for file in files):
        return False
    if saved["folder"] == str(folder.resolve()):
        return True
    if is_uri(saved["folder"]) or not present:
        return False
    old = Path(saved["folder"], present[-1])
    return not old.is_file() or sha256_of(old) == sha256_of(folder / present[-1])


def is_resumable(trace: Trace) -> bool:
    return any(other.__fe_spec__().checkpoints for other in traces_beside(trace))


def keep_from_ending(trace: Trace, paths: Sequence[Location]) -> None:
    """Before `trace` replaces files in an evaluation that a longer run would not make: keep them for that run."""
    engine = engine_of(trace)
    policy = engine and engine.progress.ending and engine.plan.traces.checkpoint_policy()
    if policy and not policy.quiet:  # Those that only a retry reads are deleted at the end.
        for path in paths:
            if (backup := _backup(path)).is_file():
                continue
            if path.is_file():
                copy_file(path, backup)
            else:
                write_file(backup, b"")


def undo_ending(paths: Sequence[Location]) -> None:
    """Put back what `keep_from_ending` has kept."""
    for path in paths:
        if (backup := _backup(path)).is_file() and size_of(backup):
            move_file(backup, path)
        elif backup.is_file():
            path.unlink(missing_ok=True)
            backup.unlink()


def forget_ending(paths: Sequence[Location]) -> None:
    for path in paths:
        _backup(path).unlink(missing_ok=True)


def _backup(path: Location) -> Location:
    """It is empty where there was no file."""
    return path.with_name(f".{path.name}.before-ending")
