"""Nested Python, NumPy and tensor values as JSON plus named arrays, and back. Decoding runs no stored code."""

import collections
import json
import pathlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fe._core.codec import CONTAINERS, NOT_FINITE, Codec, Fields, Kind, NotPlain, items_of, of_type, paths
from fe._core.interval import ValWithError
from fe.backend._dispatch import framework_name, get_framework, is_distributed, to_number
from fe.backend._math import get_math

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Stored:
    """In place of a tensor that the workers have written together: its name in their files."""

    name: str


_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, int, float, set, dict, collections.Counter)}


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)


def _split_objects(value: np.ndarray) -> Fields:
    return {"dtype": value.dtype.kind, "shape": list(value.shape), "items": value.ravel().tolist(), "scalar": False}


def _join_objects(dtype: str, shape: list[int], items: list[Any], scalar: bool) -> Any:
    array = np.fromiter(items, object, len(items)).reshape(shape).astype(dtype)
    return array[()] if scalar else array


def _split_mapping(value: Mapping[Any, Any]) -> Fields:
    return {"keys": list(value), "values": list(value.values())}


def _mapping(exact: type) -> Kind:
    return Kind(
        exact.__name__, of_type(exact), _split_mapping, lambda keys, values: exact(dict(zip(keys, values, strict=True)))
    )


def _split_defaultdict(value: collections.defaultdict[Any, Any]) -> Fields:
    factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
    return {"factory": factory, **_split_mapping(value)}


def _join_defaultdict(factory: str, keys: list[Any], values: list[Any]) -> Any:
    return collections.defaultdict(_FACTORIES.get(factory), zip(keys, values, strict=True))


def _is_dense_tensor(value: Any) -> bool:
    name = None if isinstance(value, tuple | dict) else framework_name(value)
    is_tensor = bool(name and get_framework(name).is_tensor(value))
    return is_tensor and not (getattr(value, "is_sparse", False) or is_distributed(value))


def _split_tensor(value: Any) -> Fields:
    name = str(framework_name(value))
    on_host = "cpu" in str(getattr(value, "device", "cpu")).lower()
    return {"of": name, "dtype": get_framework(name).describe(value)[1], "host": on_host, "values": to_number(value)}


def _join_tensor(of: str, dtype: str, host: bool, values: np.ndarray) -> Any:
    framework = get_framework(of)
    tensor = (framework.to_host if host else framework.to_tensor)(values)
    return tensor if framework.describe(tensor)[1] == dtype else get_math(of).convert(tensor, dtype)


_KINDS = (
    Kind(
        "scalar",
        lambda value: isinstance(value, np.generic) and _is_number(value.dtype),
        lambda value: {"dtype": value.dtype.name, "value": value.item()},
        lambda dtype, value: np.dtype(dtype).type(value),
    ),
    Kind("objects", lambda value: _is_array(value) and value.dtype.kind in "OT", _split_objects, _join_objects),
    NOT_FINITE,
    *CONTAINERS,
    *map(_mapping, (dict, collections.OrderedDict, collections.Counter)),
    Kind("defaultdict", of_type(collections.defaultdict), _split_defaultdict, _join_defaultdict),
    Kind(
        "deque",
        of_type(collections.deque),
        lambda value: {"items": list(value), "maxlen": value.maxlen},
        lambda items, maxlen: collections.deque(items, maxlen),
    ),
    items_of(bytes),
    items_of(ValWithError, ValWithError),
    items_of(complex, complex)._replace(split=lambda value: {"items": [value.real, value.imag]}),
    items_of(range, range)._replace(split=lambda value: {"items": [value.start, value.stop, value.step]}),
    paths(pathlib.Path),
    Kind("stored", of_type(Stored), lambda value: {"name": value.name}, Stored),
)
_TENSORS = Kind("tensor", _is_dense_tensor, _split_tensor, _join_tensor)


def _split_array(arrays: Arrays, value: Any) -> Fields:
    array, name, scalar = np.asarray(value), str(len(arrays)), isinstance(value, np.generic)
    if array.dtype.kind == "V":
        raise NotPlain(f"an array of {array.dtype} is not plain data")
    if _is_number(array.dtype) and array.dtype.isnative:
        arrays[name] = array
        return {"name": name, "scalar": scalar}
    arrays[name] = np.frombuffer(array.tobytes(), np.uint8)  # safetensors has no such dtype.
    return {"name": name, "dtype": array.dtype.str, "shape": list(array.shape), "scalar": scalar}


def _join_array(arrays: Arrays, name: str, scalar: bool, dtype: str | None = None, shape: Any = None) -> Any:
    array = arrays[name].view(dtype).reshape(shape) if dtype else arrays[name]
    return array[()] if scalar else array


def _codec(arrays: Arrays) -> Codec:
    """The values of checkpoints. The JSON refers to each array by its name in `arrays`."""
    named = Kind("array", _is_array, partial(_split_array, arrays), partial(_join_array, arrays))
    return Codec((*_KINDS, named, _TENSORS))


def encode(value: Any, arrays: Arrays) -> Any:
    """`value` as JSON. Its arrays are added to `arrays`, where they may still share memory with it."""
    return _codec(arrays).encode(value)


def decode(stored: Any, arrays: Arrays) -> Any:
    """The value that `encode` was given."""
    return _codec(arrays).decode(stored)


def is_plain(value: Any) -> bool:
    """Whether `encode` takes `value`."""
    try:
        encode(value, {})
    except (NotPlain, RecursionError):
        return False
    return True


Packed = tuple[Any, Arrays]


def pack(value: Any) -> Packed:
    """A copy of `value` that is nothing but JSON and arrays, so that any process can take it."""
    arrays: Arrays = {}
    return encode(value, arrays), {name: np.array(array, order="C") for name, array in arrays.items()}


def unpack(packed: Packed) -> Any:
    """The value that `pack` was given."""
    return decode(packed[0], {name: np.require(array, requirements="W") for name, array in packed[1].items()})


def to_bytes(value: Any) -> bytes:
    """`value` as one safetensors file, whose array "json" refers to the others."""
    from safetensors.numpy import save

    stored, arrays = pack(value)
    return save({**arrays, "json": np.frombuffer(json.dumps(stored, allow_nan=False).encode(), np.uint8)})


def from_bytes(content: bytes) -> Any:
    """The value that `to_bytes` was given."""
    from safetensors.numpy import load

    arrays = load(content)
    return unpack((json.loads(arrays.pop("json").tobytes()), arrays))
