"""Read the cells of a table as numbers or as categories."""

import math
import numbers
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe.dataset._classes import MISSING_WORDS
from fe.op.numpyop._block import Column, objects

Category = int | float | str | None
"""A cell's value in a vocabulary. None stands for a missing one."""


def _is_missing(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def to_numbers(column: Column, key: str) -> np.ndarray:
    """A row of float64 for each cell, with NaN for what is missing."""
    try:
        array = np.asarray(column)
        if array.dtype.kind in "mMc":
            raise TypeError(f"it holds {array.dtype} values")
        if array.dtype.kind not in "biuf":
            cells = [math.nan if _is_missing(cell) else float(cell) for cell in array.ravel().tolist()]
            array = np.reshape(cells, array.shape)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The numeric column {key!r} needs as many numbers in each sample, but {error}. List it under "
            "`categorical`, or convert it with an earlier op."
        ) from None
    array = array.astype(np.float64).reshape(len(array), -1)
    if np.isinf(array).any():
        raise DataError(
            f"The numeric column {key!r} holds an infinite value. Make it NaN, to have it filled, or clip it."
        )
    return array


def to_categories(column: Column, key: str) -> tuple[list[Category], np.ndarray]:
    """The categories of the distinct cells, and each cell's place among those."""
    if isinstance(column, np.ndarray) and column.size == len(column) and column.dtype.kind in "biufU":
        distinct, codes = np.unique(column.ravel(), return_inverse=True)
    elif set(map(type, column)) <= {str, int, type(None)}:
        places = {cell: place for place, cell in enumerate(dict.fromkeys(column))}
        distinct, codes = objects(list(places)), np.fromiter(map(places.__getitem__, column), np.int64, len(column))
    else:
        distinct, codes = objects(list(column)), np.arange(len(column))
    return [_category(cell, key) for cell in distinct], codes


def _category(cell: Any, key: str) -> Category:
    if type(cell) is str:
        return cell.strip() or None
    if isinstance(cell, np.ndarray | list | tuple):
        if np.size(cell) != 1:
            raise DataError(
                f"The categorical column {key!r} needs one value in each sample, but one has {np.size(cell)}."
            )
        return _category(np.ravel(cell)[0], key)
    if _is_missing(cell):
        return None
    if isinstance(cell, numbers.Integral | np.bool_):
        return int(cell)
    if isinstance(cell, float | np.floating | Decimal):  # By its digits, so that a float32's 0.1 is a float64's.
        return int(cell) if float(cell).is_integer() else float(str(cell))
    return (cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)).strip()


def _as_number(text: str) -> int | float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": 1, "false": 0}.get(text.lower())


def _is_word_for_missing(category: Category) -> bool:
    return isinstance(category, str) and category.lower() in MISSING_WORDS


def has_numbers(categories: Iterable[Category]) -> bool:
    """Whether some are numbers or spell one. Then "NA" is missing, as it is in a file that has only those."""
    present = (one for one in categories if one is not None and not _is_word_for_missing(one))
    return any(not isinstance(one, str) or _as_number(one) is not None for one in present)


def to_vocabulary(categories: Iterable[Category]) -> list[Category]:
    """Numbers in order, then texts in order, then None. Where one table has 7 and another "7", they are one."""
    found = set(categories)
    if has_numbers(found):
        found = {None if _is_word_for_missing(category) else category for category in found}
    counted = sorted(category for category in found if isinstance(category, int | float))
    texts = {category for category in found if isinstance(category, str)} - set(map(str, counted))
    return [*counted, *sorted(texts), *[None] * (None in found)]


class Lookup:
    """Gives each category of a vocabulary its id, from 1, and any other 0.

    A number stands for the one text that spells it, and a text for the number that it spells, since two files may
    type a column differently. Two texts, such as "1.1" and "1.10", are never the same.
    """

    def __init__(self, vocabulary: Sequence[Category]) -> None:
        self._ids = {category: number for number, category in enumerate(vocabulary, 1)}
        self._id_of_words = self._ids.get(None, 0) if has_numbers(vocabulary) else 0
        self._spelt: dict[Category, list[str]] = {}
        for text in vocabulary:
            if isinstance(text, str) and (number := _as_number(text)) is not None:
                self._spelt.setdefault(number, []).append(text)

    def ids(self, column: Column, key: str) -> np.ndarray:
        categories, codes = to_categories(column, key)
        return np.array([self._ids.get(one) or self._respelt(one, key) for one in categories], np.int64)[codes]

    def _respelt(self, category: Category, key: str) -> int:
        if _is_word_for_missing(category):
            return self._id_of_words
        if isinstance(category, str):
            number = _as_number(category)
            return 0 if number is None else self._ids.get(number, 0)
        texts = self._spelt.get(category, [])
        if len(texts) > 1:
            raise DataError(
                f"{key!r} has the number {category}, which may be any of the categories {texts}. Give text."
            )
        if texts and re.fullmatch(r"0\d+", texts[0]):
            raise DataError(
                f"{key!r} has the number {category}, which may be the category {texts[0]!r} without its zeros, or "
                "another one. Give text: put the zeros back, or read the column with dtype=str."
            )
        return self._ids[texts[0]] if texts else 0
