"""Hash a column of data at a bounded cost, in the same way in every process and wherever its files lie."""

import hashlib
import math
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fe._core.digests import hash_array
from fe._core.files import is_uri
from fe._state.identity import VARIES
from fe.backend._dispatch import to_number
from fe.dataset._columns import ArrayColumn, ObjectColumn, TextColumn, to_column
from fe.dataset._sizes import local_size, sizes_of

_BYTES, _ROWS, _SPACED = 2**25, 2**21, 1024
_VALUE_COST = 2**10  # The bytes that could be hashed in the time that Python spends on one value.
_PATH = re.compile(r"(/|[A-Za-z]:[\\/]|\\\\).{1,1000}|.{1,1000}\.[A-Za-z]\w{0,7}")


def spaced(total: int, count: int) -> list[int]:
    """Up to `count` evenly spaced rows of `total`, with the first and the last."""
    return np.linspace(0, total - 1, min(total, count)).astype(np.int64).tolist()


def is_array(value: Any) -> bool:
    """Whether `value` is an array or a tensor, of any library."""
    return hasattr(type(value), "shape") and hasattr(type(value), "__array__")


def is_path(value: Any) -> bool:
    """Whether `value` reads as a path: an absolute one, or a name with an extension."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_PATH.fullmatch(value)))


def digest(*values: Any) -> str:
    """12 hex digits that stand for the values. An absolute path counts by its file's name and size."""
    hashed = _Hash(_BYTES)
    hashed.add(values)
    return hashed.text()


def column_facts(name: str, values: Any, folders: Sequence[str] = ()) -> dict[str, str]:
    """A digest of the entries of `values` in their order, and for paths another of their files' sizes.

    Args:
        name: The name of the fact.
        values: A Column, an array, a tensor, a list, a pandas Series, an Arrow array or a sparse matrix.
        folders: Where relative paths may start, besides the working directory.
    """
    if isinstance(values, ArrayColumn | ObjectColumn):
        values = values.values
    elif type(values).__module__.startswith("pyarrow"):
        if values.type.num_fields or values.nbytes > 8 * _BYTES:
            return {name: _of_objects(len(values), lambda row: values[row].as_py())}
        return column_facts(name, to_column(values), folders)
    elif hasattr(values, "iloc"):
        values = values.to_numpy()
    elif hasattr(values, "tocsr"):
        rows = values.tocsr()
        return {name: digest(rows.shape, *map(_of_array, (rows.data, rows.indices, rows.indptr)))}
    if isinstance(values, TextColumn):
        return _of_texts(name, values, folders)
    if is_array(values) and getattr(values.dtype, "kind", "f") not in "OUT":
        return {name: _of_array(values)}
    if len(values) > _ROWS:
        values = values[:: math.ceil(len(values) / 2**16)]
    return _of_list(name, np.asarray(values).tolist() if is_array(values) else values, folders)


def _of_list(name: str, values: Sequence[Any], folders: Sequence[str], fields: bool = True) -> dict[str, str]:
    kinds = set(map(type, values))
    if all(issubclass(kind, int | float | np.number) for kind in kinds):
        if (array := np.array(values)).dtype.kind != "O":
            return {name: _of_array(array)}
    elif all(issubclass(kind, str) for kind in kinds):
        return _of_texts(name, values, folders)
    elif all(issubclass(kind, str | os.PathLike) for kind in kinds):
        return _of_texts(name, [os.fsdecode(values[row]) for row in spaced(len(values), 2**16)], folders)
    elif fields and (keys := _fields_of(values, kinds)):
        columns = ((f"{name}[{key!r}]", list(map(operator.itemgetter(key), values))) for key in keys)
        return {fact: text for column in columns for fact, text in _of_list(*column, folders, False).items()}
    return {name: _of_objects(len(values), values.__getitem__)}


def _fields_of(values: Sequence[Any], kinds: set[type]) -> list[Any]:
    """The fields of rows that all have the same few, such as `(path, label)`. Empty for any other rows."""
    records = kinds == {dict}
    if not records and not all(issubclass(kind, list | tuple) for kind in kinds):
        return []
    first = values[0]
    if len(first) > 16 or len(first) * len(values) > 2 * _ROWS or len(set(map(len, values))) > 1:
        return []
    if records:
        return list(first) if len(set().union(*values)) == len(first) else []
    return list(range(len(first)))


def _of_array(values: Any) -> str:
    total, *shape = values.shape
    itemsize = to_number(values[:0]).itemsize
    size = total * math.prod(shape) * itemsize
    if size <= _BYTES:
        return digest(_hashed(values[:]))
    centre = _centre(shape, 2**13 // itemsize)
    parts = [np.stack([to_number(values[(row, *centre)]) for row in spaced(total, _SPACED)])]
    if size <= 2**30 and total <= _ROWS:
        parts.append(values[(slice(None), *_centre(shape, 2**23 // (total * itemsize)))])
    return digest(total, shape, *map(_hashed, parts))


def _centre(shape: Sequence[int], count: int) -> tuple[slice, ...]:
    """The index of a block of at most `count` neighbouring elements, and at least one, in the middle of an array."""
    index = []
    for length in reversed(shape):
        taken = min(length, max(count, 1))
        index.append(slice((length - taken) // 2, (length + taken) // 2))
        count //= length
    return tuple(reversed(index))


def _hashed(values: Any) -> bytes:
    """A hash of the whole of an array of numbers, whatever its layout in memory."""
    array = np.asarray(to_number(values))
    if array.dtype.names:  # The padding between fields holds anything.
        return hashlib.sha256(b"".join(_hashed(array[field]) for field in array.dtype.names)).digest()
    return hash_array(array)


def _of_texts(name: str, values: TextColumn | Sequence[str], folders: Sequence[str]) -> dict[str, str]:
    total = len(values)
    get = values.get if isinstance(values, TextColumn) else values.__getitem__
    some = [get(row) for row in spaced(total, _SPACED)]
    paths = [text for text in some if is_path(text)]
    if 2 * len(paths) <= sum(map(bool, some)):
        paths = []
    folder = _folder_of(os.path.commonprefix(paths))  # noqa: RUF071  # commonpath rewrites slashes, as in s3://.
    if total <= _ROWS and total * sum(len(text.removeprefix(folder)) for text in some) <= 2 * _BYTES * len(some):
        content = digest(total, hashlib.sha256(_relative(_joined(values), folder)).digest())
    else:
        relative = [text.removeprefix(folder)[: 2**13] for text in some]
        content = digest(total, _joined(relative), b"" if paths or total > _ROWS else _hashed(_lengths(values)))
    if not paths:
        return {name: content}
    return {name: content, f"file sizes of {name}": _of_sizes(paths, folders, total)}


def _of_sizes(paths: list[str], folders: Sequence[str], total: int) -> str:
    """A digest of the sizes of some of `total` files, which lie under the first folder that has any of them."""
    with suppress(Exception):  # Each store fails in its own way, and the paths may be text that no op reads.
        for start in (*folders, ""):
            whole = [path if is_uri(path) else os.path.join(start, path) for path in paths]
            if max(sizes_of(whole[:16], total)) >= 0:
                return digest(sizes_of(whole, total))
    return VARIES


def _folder_of(text: str) -> str:
    """`text` up to and with its last slash."""
    return text[: max(text.rfind("/"), text.rfind("\\")) + 1]


def _joined(values: TextColumn | Sequence[str]) -> bytes:
    """The texts in UTF-8, each after a zero byte."""
    if isinstance(values, TextColumn):
        if not values.edits:
            first, last = values.offsets[[0, -1]]
            return np.insert(values.data[first:last], values.offsets[:-1] - first, 0).tobytes()
        values = values.take(np.arange(len(values)))
    return ("\0" + "\0".join(values)).encode("utf-8", "surrogatepass")


def _lengths(values: TextColumn | Sequence[str]) -> np.ndarray:
    return np.diff(values.offsets) if isinstance(values, TextColumn) else np.fromiter(map(len, values), np.int64)


def _relative(joined: bytes, folder: str) -> bytes:
    """Joined paths without their common folder: `folder`, which holds a sample of them, or one above it."""
    if not folder:
        return joined
    under_top = joined.count(_joined([folder[0]]))
    while folder and joined.count(_joined([folder])) < under_top:
        folder = _folder_of(folder[:-1])
    return joined.replace(_joined([folder]), b"\0")


def _of_objects(total: int, get: Callable[[int], Any]) -> str:
    """Hash rows until the budget is spent. A stride in the golden ratio spreads them evenly, wherever it stops."""
    hashed = _Hash(_BYTES)
    hashed.add(total)
    stride = next(step for step in range(int(total * 0.618), total + 1) if math.gcd(step, total) == 1)
    for number in range(total):
        if hashed.budget <= 0:
            break
        hashed.add(get(number * stride % total))
    return hashed.text()


class _Hash:
    """A running hash of nested values, which takes in no more once `budget` bytes' worth of work is done."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._sha = hashlib.sha256()

    def text(self) -> str:
        return self._sha.hexdigest()[:12]

    def add(self, value: Any, depth: int = 0) -> None:
        if self.budget <= 0 or depth > 8:
            return
        if isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            if os.path.isabs(text) and is_path(text):
                self.budget -= 4 * _VALUE_COST
                text = f"{os.path.basename(text)} {local_size(text)}"
            self._write(b"text", text.encode("utf-8", "surrogatepass"))
        elif isinstance(value, bytes | bytearray):
            self._write(b"bytes", value)
        elif value is None or isinstance(value, int | float | complex):
            self._write(b"number", str(value).encode())
        elif is_array(value) or hasattr(type(value), "__array_interface__"):
            self._add_array(to_number(value), depth)
        elif isinstance(value, list | tuple):
            self._write(b"list", str(len(value)).encode())
            if len(value) > 8 and set(map(type, value)) <= {int, float}:
                self.budget -= 64 * len(value)
                self._write(b"numbers", repr(list(value)).encode())
                return
            for item in value:
                self.add(item, depth + 1)
        elif isinstance(value, Mapping):
            self._write(b"dict", str(len(value)).encode())
            for key in sorted(value, key=str):
                self.add(key, depth + 1)
                self.add(value[key], depth + 1)
        elif isinstance(value, set | frozenset):
            self.add(sorted(value, key=str), depth)
        elif type(value).__module__.partition(".")[0] in ("datetime", "decimal", "fractions", "uuid", "pandas"):
            self._write(b"value", str(value).encode())
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
            public = {name: getattr(value, name, None) for name in names if name[0] != "_" or name == "_name_"}
            self.add(type(value).__name__ if callable(value) or not public else public, depth + 1)

    def _add_array(self, array: np.ndarray, depth: int) -> None:
        self._write(b"array", str(array.shape).encode())
        if array.nbytes > 2**20:
            array = array[_centre(array.shape, 2**20 // array.itemsize)]
        if array.dtype.kind in "OUT":
            self.add(array.tolist(), depth + 1)
        else:
            self.budget -= array.nbytes
            self._write(b"content", _hashed(array))

    def _write(self, kind: bytes, data: bytes | bytearray) -> None:
        self.budget -= _VALUE_COST + len(data)
        self._sha.update(kind + b" %d " % len(data) + data)
