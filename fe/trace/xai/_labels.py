"""Read and name the class of each sample."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import DataError
from fe._core.keys import Keys, parse_keys
from fe._display._values import read_text
from fe.backend._dispatch import to_number


def one_key(keys: Keys, argument: str) -> str:
    """The only key given for `argument`."""
    parsed = parse_keys(keys, argument)
    if len(parsed) != 1:
        raise ValueError(f"{argument} takes one key, but got {keys!r}.")
    return parsed[0]


def class_names(label_mapping: Mapping[str, Any] | None) -> dict[Any, str]:
    """The name of each class, from a mapping of names to classes."""
    names = {plain(label): name for name, label in (label_mapping or {}).items()}
    if not all(isinstance(name, str) for name in names.values()):
        raise TypeError(f"label_mapping maps names to labels, such as {{'cat': 0}}, but got {label_mapping!r}.")
    if len(names) < len(label_mapping or {}):
        raise ValueError(f"label_mapping gives one label several names: {label_mapping!r}.")
    return names


def per_sample(value: Any, key: str) -> list[Any]:
    """The number or string that each sample of a batch has."""
    array = to_number(value)
    if not array.ndim or array.size != len(array):
        raise DataError(f"{key!r} must hold one number or string for each sample, but has shape {array.shape}.")
    items = array.reshape(-1).tolist()
    return items if array.dtype.kind in "iuU" else [plain(item) for item in items]


def classes_of(value: Any, key: str) -> list[Any]:
    """The class of each sample, from labels, one-hot rows or scores."""
    array = to_number(value)
    return per_sample(array.argmax(-1) if array.ndim == 2 and array.shape[1] > 1 else array, key)


def name_of(label: Any, names: Mapping[Any, str]) -> str:
    """What to call a class. Given names for 0 and 1, a probability is called by the nearer."""
    if isinstance(label, float) and 0 < label < 1 and names.keys() == {0, 1}:
        return f"{names[round(label)]} ({label:.2f})"
    return names.get(label) or read_text(label)


def plain(label: Any) -> Any:
    """A label as a Python number or string, so that equal labels look alike whatever their dtype."""
    label = to_number(label).item() if hasattr(label, "shape") else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label.decode(errors="replace") if isinstance(label, bytes) else label
