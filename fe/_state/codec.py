"""Nested Python, NumPy and tensor values as JSON plus named arrays, and back. Decoding runs no stored code."""

import collections
import json
import math
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fe._core.interval import ValWithError
from fe.backend._dispatch import framework_name, get_framework, to_number
from fe.backend._math import get_math

Arrays = dict[str, np.ndarray]

_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": bytes,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "ValWithError": lambda parts: ValWithError(*parts),
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, int, float, set, dict, collections.Counter)}


class NotPlain(TypeError):
    """A value has no stored form."""


def encode(value: Any, arrays: Arrays) -> Any:
    """`value` as JSON. Its arrays are added to `arrays`, where they may still share memory with it."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "text": repr(value)}
    if kind is list:
        return [encode(item, arrays) for item in value]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: encode(item, arrays) for key, item in value.items()}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return {"$": "scalar", "dtype": value.dtype.name, "value": encode(value.item(), arrays)}
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return {**_encode_array(np.asarray(value), arrays), "scalar": isinstance(value, np.generic)}
    if isinstance(value, pathlib.Path):
        return {"$": "path", "text": str(value)}
    if isinstance(value, dict):
        return _encode_mapping(value, arrays)
    if kind is collections.deque:
        return {"$": "deque", "items": encode(list(value), arrays), "maxlen": value.maxlen}
    if kind in (tuple, set, frozenset, bytes, complex, range, ValWithError):
        parts = {complex: ("real", "imag"), range: ("start", "stop", "step")}.get(kind)
        return {"$": kind.__name__, "items": encode([getattr(value, p) for p in parts] if parts else [*value], arrays)}
    name = None if isinstance(value, tuple) else framework_name(value)
    if name and get_framework(name).is_tensor(value) and not getattr(value, "is_sparse", False):
        on_host = "cpu" in str(getattr(value, "device", "cpu")).lower()
        dtype = get_framework(name).describe(value)[1]
        return {"$": "tensor", "of": name, "dtype": dtype, "host": on_host, "values": encode(to_number(value), arrays)}
    raise NotPlain(f"a {kind.__name__} is not plain data")


def _encode_array(array: np.ndarray, arrays: Arrays) -> dict[str, Any]:
    if array.dtype.kind in "OT":
        items = encode(array.ravel().tolist(), arrays)
        return {"$": "objects", "dtype": array.dtype.kind, "shape": list(array.shape), "items": items}
    if array.dtype.kind == "V":
        raise NotPlain(f"an array of {array.dtype} is not plain data")
    name = str(len(arrays))
    if array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8:
        arrays[name] = array
        return {"$": "array", "name": name}
    arrays[name] = np.frombuffer(array.tobytes(), np.uint8)  # safetensors has no such dtype.
    return {"$": "array", "name": name, "dtype": array.dtype.str, "shape": list(array.shape)}


def _encode_mapping(value: dict[Any, Any], arrays: Arrays) -> dict[str, Any]:
    kind, factory = type(value), getattr(value, "default_factory", None)
    if kind is collections.defaultdict:
        made = next((name for name, known in _FACTORIES.items() if known is factory), None)
        head = {"$": "defaultdict", "factory": made}
    elif kind in _MAPPINGS.values():
        head = {"$": kind.__name__}
    else:
        raise NotPlain(f"a {kind.__name__} is not plain data")
    return {**head, "keys": encode(list(value), arrays), "values": encode(list(value.values()), arrays)}


def decode(stored: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The value that `encode` was given."""
    if isinstance(stored, list):
        return [decode(item, arrays) for item in stored]
    if not isinstance(stored, dict):
        return stored
    fields = {key: decode(item, arrays) for key, item in stored.items()}
    tag = fields.get("$")
    if tag is None:
        return fields
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](fields["items"])
    if tag in _MAPPINGS or tag == "defaultdict":
        pairs = dict(zip(fields["keys"], fields["values"], strict=True))
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES.get(fields["factory"]), pairs)
        return _MAPPINGS[tag](pairs)
    if tag in ("array", "objects"):
        array = _decode_array(fields, arrays)
        return array[()] if fields["scalar"] else array
    if tag == "tensor":
        framework = get_framework(fields["of"])
        tensor = (framework.to_host if fields["host"] else framework.to_tensor)(fields["values"])
        same = framework.describe(tensor)[1] == fields["dtype"]
        return tensor if same else get_math(framework.name).convert(tensor, fields["dtype"])
    return _OTHERS[tag](fields)


_OTHERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "float": lambda fields: float(fields["text"]),
    "scalar": lambda fields: np.dtype(fields["dtype"]).type(fields["value"]),
    "path": lambda fields: pathlib.Path(fields["text"]),
    "deque": lambda fields: collections.deque(fields["items"], fields["maxlen"]),
}


def _decode_array(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    if "items" in fields:
        items = fields["items"]
        return np.fromiter(items, object, len(items)).reshape(fields["shape"]).astype(fields["dtype"])
    array = arrays[fields["name"]]
    return array.view(fields["dtype"]).reshape(fields["shape"]) if "dtype" in fields else array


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
