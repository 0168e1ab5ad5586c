"""Read samples from any data set as dicts of NumPy data."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe.backend._dispatch import framework_name, to_number
from fe.dataset.dataset import FEDataset
from fe.op.numpyop._draws import seeding

_PLAIN = (np.ndarray, np.generic, str, bytes, int, float, type(None))


def to_sample(item: Any, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """What a data set returned, as a dict of all its keys or of those among `keys`. A pair becomes `x` and `y`."""
    if not isinstance(item, Mapping):
        if isinstance(item, list | tuple) and len(item) <= 2 and not all(isinstance(v, Mapping) for v in item):
            item = dict(zip("xy", item, strict=False))
        else:
            size = f" of {len(item)} values" if isinstance(item, list | tuple) else ""
            raise DataError(
                f"The data set gave a {type(item).__name__}{size}. A sample is a dict such as "
                "{'x': image, 'y': label}, or a pair, whose values get the keys 'x' and 'y'."
            )
    return {key: to_plain(value) for key, value in item.items() if keys is None or key in keys}


def to_plain(value: Any) -> Any:
    """`value` with its tensors and PIL images as NumPy arrays."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    return to_number(value) if hasattr(value, "__array_interface__") or framework_name(value) else value


def keys_of(dataset: Any, known: Iterable[str] = ()) -> list[str]:
    """The keys of a data set's samples. Where finding them means reading one, those that are `known` will do."""
    if isinstance(dataset, FEDataset) and type(dataset).__fe_keys__ is not FEDataset.__fe_keys__:
        return dataset.__fe_keys__()
    if known:
        return list(known)
    with seeding() as seed:
        seed(0)
        return list(to_sample(dataset[0]))


def is_indexed(data: Any) -> bool:
    """Whether `data` gives samples by index. A torch IterableDataset has a `__getitem__`, but it only raises."""
    kind = type(data)
    if any(base.__name__ == "IterableDataset" for base in kind.__mro__) or issubclass(kind, str | bytes):
        return False
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def is_source(data: Any) -> bool:
    """Whether `data` is a `Source`. An indexed or iterable data set may have an `open` of its own, as for a file."""
    if not inspect.isfunction(method := getattr(type(data), "open", None)):
        return False
    named = list(inspect.signature(method).parameters)[1:3] == ["order", "shard"]
    return named or not (is_indexed(data) or isinstance(data, Iterable))
