"""Find the `FastEstimator-<Mode>: step: ...;` lines amid a program's other output, and read their values."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe._core.files import Location
from fe.dataset._text_file import read_text
from fe.summary.summary import Summary, ValWithError

_HEAD = re.compile(r"FastEstimator-(Start|Train|Eval|Test|Finish):\s+step:\s+(\d+);")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x00|\ufeff")
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|nan|inf)|True|False")
_SETTINGS = ("logging_interval", "num_device")


def read_runs(path: Location, name: str) -> list[Summary]:
    """A Summary for each run in the file. A run that was resumed counts as one, whose later values win."""
    runs, last, shortened = [Summary(name)], 0, set()
    for event, step, fields in _records(_lines(path)):
        restarts = step == 1 and (event == "Start" or (event == "Train" and last > 1))
        if restarts and runs[-1].history:
            runs.append(Summary(name))
        elif event == "Train" and step < last:
            _forget_after(runs[-1], step)
        last = step if event == "Train" or restarts else last
        mode = event.lower() if event in ("Eval", "Test") else "train"
        for key, text in fields:
            if text.startswith("[") and ",...," in text.replace(" ", ""):
                shortened.add(key)
            elif not (event == "Start" and key in _SETTINGS):
                runs[-1].history[mode][key][step - (event == "Start")] = _value(text)
    if shortened:
        warn(f"{path}: {sorted(shortened)} were left out, as the log holds only the corners of these large arrays.")
    if not (runs := [run for run in runs if run.history]):
        raise DataError(
            f"{path} holds no line such as 'FastEstimator-Train: step: 1; ce: 2.3;'. A run prints those with "
            "verbose=1 when its output goes to a file or a pipe: python train.py > run.txt"
        )
    return runs


def _lines(path: Location) -> list[str]:
    try:
        text = read_text(path, None, "strict")
    except DataError:  # Other programs' output, or a crash, can leave any bytes between the lines that matter.
        text = path.read_bytes().decode(errors="replace")
        if not _HEAD.search(text):
            raise
    text = _TERMINAL_CODES.sub("", text).replace("\xa0", " ")
    return [line for line in re.split(r"[\r\n]+", text) if line.strip()]


def _records(lines: list[str]) -> Iterator[tuple[str, int, list[tuple[str, str]]]]:
    """The event, the step, and the keys with their text, of each log line."""
    for index, line in enumerate(lines):
        heads = list(_HEAD.finditer(line))
        for head, after in zip(heads, [*heads[1:], None], strict=False):
            fields = _fields(line[head.end() : after.start() if after else None])
            if after is None:
                fields += _array_fields(lines, index + 1, line[: head.start()])
            yield head[1], int(head[2]), fields


def _fields(text: str) -> list[tuple[str, str]]:
    """What follows the last semicolon is another program's output, or a value that was cut short."""
    fields: list[tuple[str, str]] = []
    for piece in re.split(r";(?=\s)", text.rpartition(";")[0]):
        if named := re.match(r"\s*(.+?):\s(.*)", piece):
            fields.append((named[1].strip(), named[2].strip()))
        elif fields and isinstance(_value(fields[-1][1]), str):
            fields[-1] = (fields[-1][0], f"{fields[-1][1]};{piece}")
    return fields


def _array_fields(lines: list[str], index: int, prefix: str) -> list[tuple[str, str]]:
    """The arrays that start at `lines[index]`, each a line of `key:` and then its rows, and the fields after them."""
    # A time stamp or a rank, which a scheduler puts before every line.
    stamp = re.compile(re.sub(r"[0-9]+", "[0-9]+", re.escape(prefix.strip())))

    def line(at: int) -> str:
        text = lines[at].strip() if at < len(lines) else ""
        return text[found.end() :].strip() if (found := stamp.match(text)) else text

    fields: list[tuple[str, str]] = []
    while line(index).endswith(":") and line(index + 1).startswith("["):
        key, rows = line(index)[:-1], []
        index += 1
        while (row := line(index)).endswith(",") and "];" not in row:
            rows.append(row)
            index += 1
        last, ended, rest = row.partition("];")
        if not ended or _HEAD.search(row):
            break
        fields += [(key, "".join([*rows, last, "]"])), *_fields(rest)]
        index += 1
    return fields


def _value(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return _number(text)
    if text[:1] + text[-1:] in ("[]", "()"):
        bare = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text[1:-1])
        try:
            array = np.array(json.loads("[" + _NUMBER.sub(lambda found: json.dumps(_number(found[0])), bare) + "]"))
        except (ValueError, RecursionError):
            return text
        if array.dtype.kind in "biuf":
            return ValWithError(*array.tolist()) if text[0] == "(" and array.shape == (3,) else array
    return None if text == "None" else text


def _number(text: str) -> bool | int | float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("+-").isdigit() and len(text) < 20 else float(text)


def _forget_after(run: Summary, step: int) -> None:
    for keys in run.history.values():
        for key, steps in keys.items():
            keys[key] = {at: value for at, value in steps.items() if at <= step}
