"""Number the classes that a column names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, did_you_mean, warn
from fe.dataset._columns import factorize

_NAN_WORDS = ("nan", "-nan", "+nan", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan")
MISSING_WORDS = ("", "null", "none", "na", "n/a", "#na", "#n/a", "#n/a n/a", "<na>", *_NAN_WORDS)
"""The words that stand for a missing number, in any case. In a column of text they are text."""


def is_blank(value: Any) -> bool:
    """Whether a value is what an empty cell becomes."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def group_name(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", as two tables may type a column differently. A missing value is empty."""
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def number_groups(distinct: Sequence[Any], numbers: dict[str, int]) -> np.ndarray:
    """The number of each value's group. `numbers` holds those of the groups so far, and gains the new ones."""
    return np.array([numbers.setdefault(group_name(value), len(numbers)) for value in distinct], np.int64)


def number_classes(
    values: np.ndarray | Sequence[Any], key: str, label_mapping: Mapping[Any, int] | None, where: Callable[[int], str]
) -> tuple[np.ndarray, dict[Any, int]]:
    """The label of each value, and of each class. `where` describes a sample, for errors."""
    distinct, codes = factorize(values)
    names = [value.strip() if isinstance(value, str) else value for value in distinct]

    def first(number: int) -> str:
        return where(int(np.argmax(codes == number)))

    for number, name in enumerate(names):
        if is_blank(name):
            raise DataError(f"{key!r} has no value in {first(number)}. Give that sample a class, or leave it out.")
        if isinstance(name, tuple):
            raise DataError(f"{key!r} holds several values in {first(number)}, but a class is one name or number.")
    if label_mapping is None:
        ordered = sorted(set(names), key=lambda name: (isinstance(name, str), name))
        mapping = {name: label for label, name in enumerate(ordered)}
        spellings: dict[str, Any] = {}
        for name in ordered:
            if (other := spellings.setdefault(str(name).casefold(), name)) != name:
                warn(f"{key!r} has the classes {other!r} and {name!r}. If they are one, say so in label_mapping.")
    elif isinstance(label_mapping, Mapping) and all(isinstance(n, int | np.integer) for n in label_mapping.values()):
        mapping = dict(label_mapping)
    else:
        raise TypeError(f"label_mapping is a dict such as {{'cat': 0, 'dog': 1}}, but got {label_mapping!r}.")
    for number, name in enumerate(names):
        if name not in mapping:
            hint = did_you_mean(str(name), map(str, mapping))
            raise DataError(f"label_mapping has no label for {name!r}, the {key!r} of {first(number)}.{hint}")
    return np.array([mapping[name] for name in names], np.int64)[codes], mapping
