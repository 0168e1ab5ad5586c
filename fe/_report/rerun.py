"""Train a recorded run again in another process, with its traces writing elsewhere, and compare the weights."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fe._core.files import Location, as_path, as_text
from fe._core.previous import copy_file
from fe._core.remote import RemotePath
from fe._core.secrets import among
from fe._report.chain import links_of, place_of
from fe._report.hidden import ask_for_hidden
from fe._report.record import FILES, RECORD, Record, hash_file, read_record

if TYPE_CHECKING:
    from fe.trace.trace import Trace

_VARIABLE = "FE_RERUN_FOLDER"
_OUTPUTS = ("save_dir", "save_path", "log_dir")
_OWN_OUTPUTS = (*_OUTPUTS, "filename", "directory", "_folder")


def scratch_folder() -> Path | None:
    """Where traces are to write, if this process is a rerun."""
    return Path(folder) if (folder := os.environ.get(_VARIABLE)) else None


def redirect(traces: Iterable["Trace"], scratch: Path) -> None:
    """Point the files and folders of traces into `scratch`, so that they neither replace the run's nor resume it."""
    for trace in traces:
        is_own = any(kind.__module__.startswith("fe.trace.io.") for kind in type(trace).__mro__)
        for name, value in list(vars(trace).items()):
            if name in (_OWN_OUTPUTS if is_own else _OUTPUTS) and isinstance(value, str | Path | RemotePath):
                moved = _moved(value, scratch, is_file=name == "filename")
                setattr(trace, name, str(moved) if isinstance(value, str) else moved)


def output_file(path: Location) -> Location:
    """Where to write the file `path`: elsewhere if this process is a rerun, which must not replace the run's."""
    scratch = scratch_folder()
    return _moved(path, scratch, is_file=True) if scratch else path


def _moved(given: str | Location, scratch: Path, is_file: bool) -> Path:
    path = as_path(given).absolute()
    if isinstance(path, Path) and path.is_relative_to(scratch):
        return path
    moved = scratch / hashlib.sha256(os.fsencode(as_text(path))).hexdigest()[:12] / path.name
    (moved.parent if is_file else moved).mkdir(parents=True, exist_ok=True)
    return moved


def obstacle(record: Record) -> str | None:
    """Why this run cannot be repeated, if it cannot."""
    command = record["code"] and record["code"]["command"]
    if not record["fit"] or record["fit"]["status"] not in ("completed", "stopped"):
        return "the report is not of a training that finished"
    if record["seed"] is None:
        return "the run had no seed. Call fe.enable_deterministic(seed) first in the script, or pass --seed"
    if not command:
        return "the run was not started from a script"
    if not any(model["final_weights"] for model in record["models"]):
        return "the report holds no final weights"
    if not os.path.isdir(record["code"]["directory"]):
        return f"it was started in {record['code']['directory']}, which is not there"
    return None


def rerun(record: Record, folder: Location) -> list[str]:
    """Run the recorded command, with its output on standard error. Returns what came out differently."""
    command = ask_for_hidden(record["code"])
    with tempfile.TemporaryDirectory(prefix="fe-rerun-") as name:
        scratch = Path(name, "traces")
        links = links_of(record)
        made = [place_of(link, folder) for link in (*links["test report"], *links["export"])]
        with _restored([*(folder / file for file in FILES), *map(as_path, record["saved"]), *made], Path(name)):
            code = subprocess.run(
                [sys.executable, *command],
                cwd=record["code"]["directory"],
                env={**os.environ, _VARIABLE: str(scratch), "FE_HISTORY": "0"},
                stdin=subprocess.DEVNULL,
                stdout=2,
                check=False,
            ).returncode
        again = [found for path in sorted(scratch.rglob(RECORD)) if (found := read_record(path))["fit"]]
    finished = [one for one in again if one["fit"]["status"] in ("completed", "stopped")]
    if not finished:
        return [f"the script ended with code {code}, and finished no training with a Traceability trace"]
    return min((_differences(record, one) for one in finished), key=len)  # A script may train several times.


def _differences(record: Record, again: Record) -> list[str]:
    if again["resumes"]:
        return ["the script resumed from a checkpoint, so it did not train from the start"]
    if not among(record["code"]["files"].values(), again["code"]["files"].values() if again["code"] else ()):
        return ["the command ran other code than the report names"]
    if record["fit"]["step"] != again["fit"]["step"]:
        return [f"it took {again['fit']['step']} steps, not {record['fit']['step']}"]
    found = []
    for part, name, field, what in (
        ("data", "label", "fingerprint", "the content of the data"),
        ("models", "name", "initial_weights", "the initial weights of"),
        ("models", "name", "final_weights", "the final weights of"),
    ):
        ours, theirs = ({item[name]: item[field] for item in one[part]} for one in (record, again))
        found += [f"{what} {key!r} came out differently" for key in ours | theirs if ours.get(key) != theirs.get(key)]
    ours, theirs = record["packages"], again["packages"]
    changed = [f"{key} {ours[key]} is now {theirs[key]}" for key in ours if theirs.get(key, ours[key]) != ours[key]]
    steps = [f"{resume['step']:,}" for resume in record["resumes"] if resume.get("changes")]
    if found and steps:
        found[-1] += f". The run was resumed with changes after step {', '.join(steps)}, which one start cannot repeat"
    return [*found, f"packages have changed: {', '.join(changed)}"] if found and changed else found


@contextmanager
def _restored(paths: list[Location], store: Path) -> Iterator[None]:
    """Put back those of the files that the block changes, as a script that clears its output folder would."""
    copies = {path: store / str(number) for number, path in enumerate(paths) if path.is_file()}
    for path, copy in copies.items():
        copy_file(path, copy)
    try:
        yield
    finally:
        for path, copy in copies.items():
            if hash_file(path) != hash_file(copy):
                copy_file(copy, path)
