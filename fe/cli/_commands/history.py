"""`fe history [ID]`."""

import argparse
import json
import os
import shlex
import sys
import time
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

_STATUSES = ("running", "completed", "stopped", "failed", "interrupted", "killed", "unknown")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("id", nargs="?", type=int, help="show this run in full")
    parser.add_argument("-n", "--limit", type=int, default=20, help="how many runs to list; 0 lists all (default 20)")
    parser.add_argument("--status", choices=_STATUSES, help="list only runs with this status")
    parser.add_argument("--find", metavar="TEXT", help="list only runs whose name or command holds this text")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--database", metavar="PATH", help="read this history (default: FE_HISTORY, else your own)")


def run(args: argparse.Namespace) -> int:
    """List past runs, or show one."""
    from fe._core.errors import check_count
    from fe.summary._history import database_at, default_path, history_path, read_runs

    path = database_at(args.database) if args.database else history_path() or default_path()
    if args.database and not path.exists():
        raise FileNotFoundError(f"There is no run history at {path}.")
    runs = [{key: value for key, value in run.items() if key != "process"} for run in read_runs(path)]
    if args.id is not None:
        found = next((run for run in runs if run["id"] == args.id), None)
        if found is None:
            raise ValueError(f"{path} holds no run {args.id}. `fe history` lists the runs.")
        _print(json.dumps(found, indent=2) if args.json else _details(found))
        return 0

    text = (args.find or "").casefold()
    chosen = [
        run
        for run in runs
        if args.status in (None, run["status"]) and text in f"{run['name'] or ''}\n{_command(run)}".casefold()
    ]
    shown = chosen[: check_count("--limit", args.limit, minimum=0) or None]
    if args.json:
        _print(json.dumps(shown, indent=2))
    elif not shown:
        _print(_text(f"None of the {len(runs)} runs matches." if runs else f"No run is recorded in {path}."))
    else:
        _print(_table([("id", "started", "took", "status", "epoch", "name", "command", "results"), *map(_row, shown)]))
        if len(shown) < len(chosen):
            _print(f"{len(shown)} of {len(chosen)} runs. --limit 0 lists all.")
    return 0


def _row(run: Mapping[str, Any]) -> tuple[str, ...]:
    metrics = run["metrics"].get("eval") or run["metrics"].get("train") or {}
    results = ", ".join(f"{key} {_number(value, 4)}" for key, value in metrics.items() if "|" not in key)
    return (
        str(run["id"] or "-"),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])),
        _duration(run),
        run["status"],
        f"{run['epoch']}/{run['epochs']}",
        _cut(run["name"] or "", 24),
        _cut(shlex.join([os.path.basename(run["script"]), *run["arguments"]]) if run["script"] else "", 40),
        _cut(run["error"].partition("\n")[0] if run["error"] else results, 50),
    )


def _details(run: Mapping[str, Any]) -> str:
    rows = [
        ("run", str(run["id"])),
        ("name", run["name"] or ""),
        ("status", run["status"]),
        ("started", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run["started"]))),
        ("took", _duration(run)),
        ("progress", f"epoch {run['epoch']} of {run['epochs']}, step {run['step']}"),
        ("command", _command(run)),
        ("folder", run["folder"]),
        ("process", f"{run['pid']} on {run['host']}"),
        ("fe", run["version"]),
    ]
    for mode, values in run["metrics"].items():
        rows += [(f"{mode} {key}", _number(value, 6)) for key, value in values.items()]
    trace = ["", *map(_text, run["traceback"].split("\n"))] if run["traceback"] else []
    return "\n".join([_table([row for row in rows if row[1]]), *trace])


def _command(run: Mapping[str, Any]) -> str:
    return shlex.join([run["script"], *run["arguments"]]) if run["script"] else ""


def _duration(run: Mapping[str, Any]) -> str:
    end = time.time() if run["status"] == "running" else run["updated"]
    minutes, seconds = divmod(round(max(end - run["started"], 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" + "+" * (run["status"] in ("killed", "unknown"))


def _number(value: float | str, digits: int) -> str:
    return value if isinstance(value, str) else f"{value:.{digits}g}"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _text(text: str) -> str:
    """`text` with escape sequences, line breaks and direction marks spelled out, so that a terminal only shows it."""
    unsafe = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in unsafe else char for char in text)


def _table(rows: Sequence[Sequence[str]]) -> str:
    from rich.cells import cell_len, set_cell_size

    cells = [[_text(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
