"""The text that a run's own parts use, which may therefore be written down."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fe._core.part import Described, Part, is_ours, made_with
from fe._core.secrets import is_secret

_DEPTH, _ITEMS = 8, 1000


def texts_of(parts: Iterable[Any]) -> frozenset[str]:
    """The keys, modes and ds_ids of `parts` and of those inside them, and the text that fe's own were given."""
    return frozenset(text for part in parts for text in _texts(part, 0))


def _texts(value: Any, depth: int) -> Iterator[str]:
    inner: list[Any] = []
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):  # Its text may be options for another program.
        inner = [item for item in value.values() if isinstance(item, Described)]
    elif isinstance(value, list | tuple | set | frozenset):
        inner = list(value) if len(value) <= _ITEMS else []
    elif is_ours(type(value)) and (isinstance(value, Described) or hasattr(value, "__dataclass_fields__")):
        given = made_with(value) if isinstance(value, Described) else getattr(value, "__dict__", {})
        inner = [item for name, item in given.items() if name != "extra_objects" and not is_secret(name)]
    if isinstance(value, Part):
        inner += [getattr(value, name, None) for name in ("inputs", "outputs", "mode", "ds_id")]
    for item in inner if depth < _DEPTH else ():
        yield from _texts(item, depth + 1)
