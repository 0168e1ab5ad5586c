"""Put any value into words that are the same on every run: no addresses, and the source of lambdas."""

import ast
import enum
import functools
import hashlib
import inspect
import itertools
import linecache
import os
import re
import sys
from collections.abc import Mapping, Set
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from fe._core.part import Described, made_with
from fe._core.secrets import MASK, is_secret, mask_source, mask_text
from fe.backend._dispatch import framework_name, get_framework, handle_of, to_number

_ITEMS, _LETTERS, _DEPTH = 100, 2000, 6
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def describe(value: Any, listed: Set[int] = frozenset(), depth: int = 0) -> str:
    """`value` much as one would type it. It never raises. Ops whose ids are `listed` elsewhere are only named."""
    try:
        text = mask_source(_describe(value, listed, depth))
    except Exception as error:
        return f"<{type(value).__name__} that cannot be described: {type(error).__name__}>"
    return text if len(text) <= _LETTERS else f"{text[:_LETTERS]}… {_digest(text.encode(errors='replace'))}"


def arguments_of(part: Described, listed: Set[int] = frozenset(), depth: int = 0) -> dict[str, str]:
    """The arguments that `part` was made with by name, those left at their defaults too."""
    return describe_each(made_with(part), listed, depth)


def describe_each(named: Mapping[Any, Any], listed: Set[int] = frozenset(), depth: int = 0) -> dict[str, str]:
    """Each value described, but for text under a name such as `password`."""
    return {str(name): _entry(name, value, listed, depth) for name, value in named.items()}


def describe_error(error: BaseException) -> str:
    """The error's type, message and notes."""
    try:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())]).strip()
    except Exception:
        message = ""
    return mask_text(type(error).__name__ + (f": {message}" if message else ""), list(map(str, sys.argv[1:])))


def _entry(name: Any, value: Any, listed: Set[int], depth: int) -> str:
    return MASK if is_secret(name) and isinstance(value, str | bytes) else describe(value, listed, depth)


def _describe(value: Any, listed: Set[int], depth: int) -> str:
    name = type(value).__name__
    if isinstance(value, np.generic):
        return repr(value.item()) if value.dtype.kind in "SU" else str(value)
    if isinstance(value, str | bytes | int | float | complex | range | enum.Enum | None):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, type) or inspect.isroutine(value):
        return _callable(value)
    if not isinstance(value, list | tuple | dict) and (owner := framework_name(value)):
        if get_framework(owner).is_model(value):
            return f"<model {handle_of(value).name!r}>"
        if get_framework(owner).is_tensor(value):
            value = to_number(value)
    if isinstance(value, np.ndarray):
        if value.size <= 16 or value.dtype.kind == "O":
            return f"array({describe(value.tolist(), listed, depth + 1)}, {value.dtype.name})"
        return f"<{value.dtype.name} array of shape {value.shape} {_digest(value.tobytes())}>"
    if id(value) in listed or depth >= _DEPTH:
        return f"{name}(…)"
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return _container(value, listed, depth + 1)
    if isinstance(value, Described):
        fields = arguments_of(value, listed, depth + 1)
    elif isinstance(value, functools.partial):
        given = [describe(item, listed, depth + 1) for item in (value.func, *value.args)]
        given += map("=".join, describe_each(value.keywords, listed, depth + 1).items())
        return f"partial({', '.join(given)})"
    elif type(value).__repr__ is object.__repr__ or hasattr(value, "__dataclass_fields__") or name.endswith("space"):
        public = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
        fields = describe_each(public, listed, depth + 2)
    else:
        return _ADDRESS.sub("", repr(value))
    return f"{name}({', '.join(map('='.join, fields.items()))})"


def _container(value: Any, listed: Set[int], depth: int) -> str:
    if isinstance(value, Mapping):
        if is_environment(value):
            return "<environment variables, left out>"
        pairs = itertools.islice(value.items(), _ITEMS)
        items = [f"{describe(key, listed, depth)}: {_entry(key, item, listed, depth)}" for key, item in pairs]
    elif isinstance(value, set | frozenset):
        items = sorted(describe(item, listed, depth) for item in value)[:_ITEMS]
    else:
        items = [describe(item, listed, depth) for item in value[:_ITEMS]]
    if len(value) > _ITEMS:
        items.append(f"… {len(value) - _ITEMS} more")
    ends = "[]" if isinstance(value, list) else "()" if isinstance(value, tuple) else "{}"
    return ends[0] + ", ".join(items) + "," * (ends == "()" and len(items) == 1) + ends[1]


def is_environment(value: Mapping[Any, Any]) -> bool:
    """Whether `value` is the process's environment, or a copy of most of it."""
    shared = sum(
        isinstance(value[name], str) and value[name] == os.environ[name] for name in os.environ if name in value
    )
    return value is os.environ or shared > max(2, len(os.environ) // 2)


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def _callable(value: Any) -> str:
    if not isinstance(value, FunctionType):
        return getattr(value, "__qualname__", type(value).__name__)
    code = value.__code__
    unknown = f"lambda {', '.join(code.co_varnames[: code.co_argcount])}: <source not available>"
    text = (lambda_source(code) or unknown) if code.co_name == "<lambda>" else value.__qualname__
    cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
    outer = {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
    outer |= {name: cell.cell_contents for name, cell in cells.items() if cell != type(cell)()}
    numbers = [f"{name}={item}" for name, item in outer.items() if isinstance(item, int | float | np.number)]
    return f"{text} [with {', '.join(numbers)}]" if numbers else text


@functools.lru_cache(maxsize=8)
def _lambdas(source: str) -> list[ast.Lambda]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]
    except SyntaxError:
        return []


def lambda_source(code: CodeType) -> str | None:
    """Of the lambdas that start on its line, the innermost whose body holds all its instructions."""
    spans: list[Any] = [span for span in code.co_positions() if None not in span and span[2:] != (0, 0)]

    def holds(body: Any) -> bool:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= (span[0], span[2]) and (span[1], span[3]) <= end for span in spans)

    candidates = _lambdas("".join(linecache.getlines(code.co_filename)))
    found = [node for node in candidates if node.lineno == code.co_firstlineno and holds(node.body)]
    if not found or (len(found) > 1 and not spans):
        return None
    return ast.unparse(found[-1])
