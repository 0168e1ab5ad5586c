"""The database of past runs."""

import json
import os
import sqlite3
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import platformdirs

from fe._core.errors import DataError
from fe._core.files import PathLike, as_path, atomic_path
from fe._core.formats import check_format
from fe._core.processes import is_alive

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"feRH")
_COLUMNS = {
    "uid": "TEXT NOT NULL UNIQUE",
    "name": "TEXT",
    "status": "TEXT NOT NULL",
    "started": "REAL NOT NULL",
    "updated": "REAL NOT NULL",
    "script": "TEXT",
    "arguments": "TEXT",
    "folder": "TEXT",
    "host": "TEXT",
    "pid": "INTEGER",
    "process": "TEXT",
    "version": "TEXT",
    "epoch": "INTEGER",
    "epochs": "INTEGER",
    "step": "INTEGER",
    "metrics": "TEXT",
    "error": "TEXT",
    "traceback": "TEXT",
}
_JSON_COLUMNS = ("arguments", "metrics")
_UPSERT = (
    f"INSERT INTO runs ({', '.join(_COLUMNS)}) VALUES ({', '.join(f':{name}' for name in _COLUMNS)}) "
    f"ON CONFLICT (uid) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _COLUMNS)}"
)
_SILENCE_SECONDS = 3600
"""A run whose process cannot be looked up is no longer taken to be running after this long without a write."""


def record_history(path: bool | PathLike) -> None:
    """Choose where each `fit` is recorded for `fe history`, in this process and in those that it starts.

    It sets the environment variable FE_HISTORY, which takes "0", "off" or a path.

    Args:
        path: False records nothing. True uses the default database, in the user's data folder. Anything else names
            a database file, or an existing folder for it.
    """
    if path is True:
        os.environ.pop("FE_HISTORY", None)
    elif path is False:
        os.environ["FE_HISTORY"] = "0"
    elif isinstance(path, str | os.PathLike) and os.fspath(path).strip():
        os.environ["FE_HISTORY"] = str(_parse_setting(os.fspath(path)) or "0")
    else:
        raise TypeError(f"record_history takes True, False or the path of a database, but got {path!r}.")


def history_path() -> Path | None:
    """The database that runs are recorded in, or None if recording is off."""
    return _parse_setting(os.environ.get("FE_HISTORY", ""))


def default_path() -> Path:
    """Where the database is unless FE_HISTORY names another."""
    if folder := os.environ.get("XDG_DATA_HOME"):
        return Path(folder, "fe", "history.db").expanduser().absolute()
    return platformdirs.user_data_path("fe", appauthor=False) / "history.db"


def database_at(path: PathLike) -> Path:
    """The database that `path` names: itself, or the one in that folder."""
    found = as_path(path).absolute()
    if not isinstance(found, Path):
        raise ValueError(f"The history is an SQLite database, which must be a local file, but got {found}.")
    return found / "history.db" if found.is_dir() else found


def _parse_setting(setting: str) -> Path | None:
    word = setting.strip().lower()
    if word in ("0", "off", "false", "no"):
        return None
    return default_path() if word in ("", "1", "on", "true", "yes") else database_at(setting)


def write_run(path: Path, run: Mapping[str, Any], wait: float, keep: bool = False) -> None:
    """Add a run, or replace the one with its `uid`, waiting `wait` seconds at most for other writers.

    If the database stays locked nothing is written; with `keep`, the run is left beside it for the next writer.
    """
    row = {name: _storable(json.dumps(run[name]) if name in _JSON_COLUMNS else run[name]) for name in _COLUMNS}
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
    try:
        with closing(sqlite3.connect(path, timeout=wait, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            if _is_new(database, path):
                columns = ", ".join(f"{name} {kind}" for name, kind in _COLUMNS.items())
                database.execute(f"CREATE TABLE runs (id INTEGER PRIMARY KEY, {columns})")
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT}")
            _keep_private(path)
            waiting = _waiting(path)
            database.executemany(_UPSERT, [*waiting.values(), row])
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise
        if keep:
            with atomic_path(path.with_name(f"{path.name}-waiting") / f"{row['uid']}.json") as temporary:
                temporary.touch(0o600)
                _keep_private(temporary)
                temporary.write_text(json.dumps({"format": FORMAT, "run": row}), encoding="ascii")
        return
    for file in waiting:
        file.unlink(missing_ok=True)


def read_runs(path: Path) -> list[dict[str, Any]]:
    """Every run, the newest first. One that is still waiting to enter the database has no `id`."""
    if not path.exists():
        return []
    waiting = _waiting(path)
    try:
        # Opened for writing where that is allowed, since a writer that was killed leaves a journal to roll back.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=5)) as database:
            database.row_factory = sqlite3.Row
            database.execute("BEGIN")
            rows = [] if _is_new(database, path) else database.execute("SELECT * FROM runs").fetchall()
    except sqlite3.Error as error:
        raise DataError(
            f"Cannot read the run history in {path}: {error}. If it is locked, close the program that has it open; "
            "if it is damaged, move it away."
        ) from None
    runs = {row["uid"]: dict(row) for row in rows}
    for row in waiting.values():
        runs.setdefault(row["uid"], {"id": None}).update(row)
    for run in runs.values():
        run.update({name: json.loads(run[name]) for name in _JSON_COLUMNS})
        if run["status"] == "running":
            run["status"] = _present_status(run)
    return sorted(runs.values(), key=lambda run: run["started"], reverse=True)


def _keep_private(path: Path) -> None:
    """Take from a database that was made or copied by other means the access of all but its owner."""
    if (mode := path.stat().st_mode) & 0o077:
        path.chmod(mode & 0o700)


def _present_status(run: Mapping[str, Any]) -> str:
    """The status of a run that has not recorded its end."""
    if (alive := is_alive(run["host"], run["pid"], run["process"])) is not None:
        return "running" if alive else "killed"
    return "running" if time.time() - run["updated"] < _SILENCE_SECONDS else "unknown"


def _is_new(database: sqlite3.Connection, path: Path) -> bool:
    """Whether the database is empty. Raises unless it is that, or a history that this version understands."""
    owner, version = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
    if owner != _APPLICATION_ID:
        if database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            raise DataError(f"{path} is another program's database, not a run history. Name another file.")
        return True
    check_format(path, "history", version, FORMAT)
    return False


def _waiting(path: Path) -> dict[Path, dict[str, Any]]:
    """The runs that ended while the database was locked, by their file."""
    rows = {}
    for file in path.with_name(f"{path.name}-waiting").glob("[!.]*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):  # Another writer may have taken it.
            content = json.loads(file.read_bytes())
            if content["format"] == FORMAT:
                rows[file] = {name: content["run"][name] for name in _COLUMNS}
    return rows


def _storable(value: Any) -> Any:
    """SQLite refuses the lone surrogates that stand for undecodable bytes in a path."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
