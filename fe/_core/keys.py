"""Keys name the values in a batch. Arguments take one key or several."""

from collections.abc import Iterable, Mapping
from typing import Any

Keys = str | Iterable[str] | None

WILDCARD = "*"
"""As a trace's input: whatever keys there are."""


def to_list(data: Any) -> list[Any]:
    """None as an empty list; a list, tuple, set or iterator as a list; anything else as a list of one."""
    if data is None:
        return []
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping) and not hasattr(data, "shape"):
        return list(data)
    return [data]


def to_set(data: Any) -> set[Any]:
    """Like `to_list`, but a set."""
    return set(to_list(data))


def parse_keys(keys: Keys, argument: str) -> list[str]:
    """The keys given for `argument`, as a list of strings."""
    parsed = to_list(keys)
    for key in parsed:
        if not isinstance(key, str) or not key:
            raise TypeError(f"{argument} takes a key or a list of keys, such as 'x' or ['x', 'y'], but got {keys!r}.")
    return parsed


def unique(items: Iterable[str]) -> list[str]:
    """`items` in first-use order, once each."""
    return list(dict.fromkeys(items))


def ds_key(key: str, ds_id: str) -> str:
    """The key under which a result for one data set is written, such as `accuracy|mnist`."""
    return f"{key}|{ds_id}" if ds_id else key


def base_key(key: str) -> str:
    """`key` without the data set that `ds_key` added."""
    return key.partition("|")[0]
