"""The file of a search: its trials as JSON, from which plain values come back with their types."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.codec import NOT_FINITE, PAIRS, Codec, Fields, Kind, items_of, of_type, paths
from fe._core.errors import DataError
from fe._core.files import Location, atomic_path
from fe._core.formats import check_format
from fe._state.describe import describe
from fe.summary.summary import ValWithError

FORMAT = 1
_KIND = "fe search"


class Description(str):
    """What a file holds in place of a function or another object."""


_KINDS = (
    NOT_FINITE,
    PAIRS,
    paths(os.PathLike),
    Kind("object", of_type(Description), lambda value: {"text": str(value)}, Description),
    items_of(ValWithError, ValWithError)._replace(tag="bounded"),
    items_of(tuple)._replace(holds=lambda value: isinstance(value, tuple)),
    Kind(
        "array",
        lambda value: isinstance(value, np.ndarray) and value.dtype.kind in "biufU",
        lambda array: {"parts": [array.tolist(), array.dtype.str]},
        lambda parts: np.array(*parts),
    ),
)


class TrialCodec(Codec):
    """The values of a search. A kind has one field, which is stored under its tag, as in `{"$tuple": [1, 2]}`.

    An object keeps the description that it had at first, which no other object shares.
    """

    def __init__(self) -> None:
        super().__init__(_KINDS)
        self._objects: list[tuple[Any, str]] = []

    def key(self, value: Any) -> str:
        """Text that is the same for equal values, in any process."""
        return json.dumps(self.encode(value), sort_keys=True)

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        elif isinstance(value, list | Mapping):
            value = list(value) if isinstance(value, list) else dict(value)
        return super().encode(value)

    def is_object(self, value: Mapping[Any, Any]) -> bool:
        return all(type(key) is str and not key.startswith("$") for key in value)

    def encode_other(self, value: Any) -> Any:
        return self.encode(Description(self._name(value)))

    def tagged(self, tag: str, fields: Fields) -> Any:
        (field,) = fields.values()
        return {f"${tag}": field}

    def untagged(self, fields: Fields) -> Any:
        key = next(iter(fields), "")
        is_tagged = len(fields) == 1 and key.startswith("$") and key[1:] in self.joins
        return self.joins[key[1:]](fields[key]) if is_tagged else fields

    def __getstate__(self) -> dict[str, Any]:
        return {"_objects": self._objects}  # The kinds hold lambdas.

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__init__(_KINDS)
        self._objects = state["_objects"]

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


def write_search(path: Location, content: Mapping[str, Any]) -> None:
    """Replace the file with `content`, which is already encoded."""
    with atomic_path(path) as temporary:
        text = json.dumps({"kind": _KIND, "format": FORMAT, **content}, indent=1, allow_nan=False)
        temporary.write_text(text + "\n", encoding="ascii")


def read_search(path: Location) -> dict[str, Any]:
    """What `write_search` wrote, decoded."""
    advice = "It is left as it is: move it away, or give the search another name or folder."
    try:
        content = TrialCodec().decode(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON, or is damaged: {error}. {advice}") from None
    if not (isinstance(content, dict) and content.get("kind") == _KIND and isinstance(content.get("format"), int)):
        raise DataError(f"{path} is not the file of a search. {advice}")
    check_format(str(path), "search", content["format"], FORMAT)
    if not (isinstance(content.get("trials"), list) and all(map(_is_trial, content["trials"]))):
        raise DataError(f"{path} is damaged: each of its trials needs a param and a result. {advice}")
    return content


def _is_trial(trial: Any) -> bool:
    whole = isinstance(trial, dict) and all(isinstance(trial.get(part), dict) for part in ("param", "result"))
    return whole and isinstance(trial["param"].get("search_idx"), int)
