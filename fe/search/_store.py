"""The file of a search: its trials as JSON, from which plain values come back with their types."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.files import atomic_path
from fe._core.formats import check_format
from fe._state.describe import describe
from fe.summary.summary import ValWithError

FORMAT = 1
_KIND = "fe search"


class Description(str):
    """What a file holds in place of a function or another object."""


class Codec:
    """Turns values into JSON. An object keeps the description that it had at first, which no other object shares."""

    def __init__(self) -> None:
        self._objects: list[tuple[Any, str]] = []

    def key(self, value: Any) -> str:
        """Text that is the same for equal values, in any process."""
        return json.dumps(self.encode(value), sort_keys=True)

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if isinstance(value, Description):
            return {"$object": str(value)}
        if isinstance(value, os.PathLike):
            return {"$path": os.fsdecode(value)}
        if type(value) is float and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item) for item in value]
            tag = "$bounded" if isinstance(value, ValWithError) else "$tuple"
            return items if isinstance(value, list) else {tag: items}
        if isinstance(value, Mapping):
            if all(type(key) is str and not key.startswith("$") for key in value):
                return {key: self.encode(item) for key, item in value.items()}
            return {"$dict": [self.encode(list(pair)) for pair in value.items()]}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
            return {"$array": [self.encode(value.tolist()), value.dtype.str]}
        return {"$object": self._name(value)}

    def _name(self, value: Any) -> str:
        for known, name in self._objects:
            if known is value:
                return name
        name = text = describe(value)
        taken, number = {name for _, name in self._objects}, 1
        while name in taken:
            name = f"{text} #{(number := number + 1)}"
        self._objects.append((value, name))
        return name


_DECODERS: dict[str, Any] = {
    "$object": Description,
    "$path": Path,
    "$float": float,
    "$tuple": tuple,
    "$bounded": lambda parts: ValWithError(*parts),
    "$dict": dict,
    "$array": lambda parts: np.array(*parts),
}


def _decode(fields: dict[str, Any]) -> Any:
    tag = next(iter(fields), "")
    return _DECODERS[tag](fields[tag]) if len(fields) == 1 and tag in _DECODERS else fields


def write_search(path: Path, content: Mapping[str, Any]) -> None:
    """Replace the file with `content`, which is already encoded."""
    with atomic_path(path) as temporary:
        text = json.dumps({"kind": _KIND, "format": FORMAT, **content}, indent=1, allow_nan=False)
        temporary.write_text(text + "\n", encoding="ascii")


def read_search(path: Path) -> dict[str, Any]:
    """What `write_search` wrote, decoded."""
    advice = "It is left as it is: move it away, or give the search another name or folder."
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode)
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON, or is damaged: {error}. {advice}") from None
    if not (isinstance(content, dict) and content.get("kind") == _KIND and isinstance(content.get("format"), int)):
        raise DataError(f"{path} is not the file of a search. {advice}")
    check_format(path, "search", content["format"], FORMAT)
    if not (isinstance(content.get("trials"), list) and all(map(_is_trial, content["trials"]))):
        raise DataError(f"{path} is damaged: each of its trials needs a param and a result. {advice}")
    return content


def _is_trial(trial: Any) -> bool:
    whole = isinstance(trial, dict) and all(isinstance(trial.get(part), dict) for part in ("param", "result"))
    return whole and isinstance(trial["param"].get("search_idx"), int)
