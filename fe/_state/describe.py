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
from collections.abc import Mapping, Set
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from fe._core.hiding import Visible, hide_error, hide_repr, hide_source, showing, shown_now
from fe._core.part import Described, made_with
from fe._core.secrets import MASK, is_secret, mask_source, tag
from fe.backend._dispatch import framework_name, get_framework, handle_of, to_number

_ITEMS, _LETTERS, _DEPTH = 100, 2000, 6
_WHOLE = Visible(paths=False, everything=True)
"""Under this one, not even credentials are hidden: the text is only hashed."""
SCALARS = (bool, int, float, str, type(None), np.generic)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def describe(value: Any, listed: Set[int] = frozenset(), depth: int = 0) -> str:
    """`value` much as one would type it. It never raises. Ops whose ids are `listed` elsewhere are only named.

    Within `showing`, other text becomes stars, and a tag follows that changes with it.
    """
    return _entry(None, value, listed, depth)


def _entry(name: Any, value: Any, listed: Set[int], depth: int) -> str:
    text = _shown(name, value, listed, depth)
    if depth or not shown_now() or (MASK not in text and "…" not in text):
        return text
    with showing(_WHOLE):
        whole = _shown(name, value, listed, depth)
    return text if whole == text else f"{text} {tag(whole)}"


def _shown(name: Any, value: Any, listed: Set[int], depth: int) -> str:
    try:
        text = _describe(value, listed, depth)
        if shown_now() is not _WHOLE:
            text = MASK if is_secret(name) and isinstance(value, str | bytes) else mask_source(text)
    except Exception as error:
        return f"<{type(value).__name__} that cannot be described: {type(error).__name__}>"
    return text if len(text) <= _LETTERS else f"{text[:_LETTERS]}… {_digest(text.encode(errors='replace'))}"


def arguments_of(part: Described, listed: Set[int] = frozenset(), depth: int = 0) -> dict[str, str]:
    """The arguments of `part` by name, those left at their defaults too, with the numbers that it has now."""
    given = live_arguments(part)
    for name, value in given.items():
        live: Any = vars(part).get(name)
        if _are_numbers(value) and _are_numbers(live) and np.shape(live) == np.shape(value):
            given[name] = value if np.allclose(live, value, rtol=1e-6, atol=0) else live  # It may be kept as float32.
    return describe_each(given, listed, depth)


def live_arguments(part: Described) -> dict[str, Any]:
    """The arguments that `part` was made with, but for a number or a text that a script has set anew since."""
    given = made_with(part)
    live = {name: value for name, value in vars(part).items() if isinstance(value, SCALARS)}
    return given | {name: live[name] for name, value in given.items() if name in live and isinstance(value, SCALARS)}


def _are_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf"
    return isinstance(value, list | tuple) and all(isinstance(item, int | float | np.number) for item in value)


def describe_each(named: Mapping[Any, Any], listed: Set[int] = frozenset(), depth: int = 0) -> dict[str, str]:
    """Each value described, but for text under a name such as `password`."""
    return {str(name): _entry(name, value, listed, depth) for name, value in named.items()}


def describe_error(error: BaseException) -> str:
    """The error's type, and what may be shown of its message and notes."""
    return hide_error(error)


def _text(value: str | bytes, is_key: bool = False) -> str:
    visible = shown_now()
    if visible is None or visible.everything:
        return repr(value)
    return repr(value) if isinstance(value, str) and (visible.shows_key if is_key else visible.shows)(value) else MASK


def _describe(value: Any, listed: Set[int], depth: int) -> str:
    name = type(value).__name__
    if isinstance(value, np.generic):
        return _text(value.item()) if value.dtype.kind in "SU" else str(value)
    if isinstance(value, enum.Enum):
        return f"{name}.{value.name}" if shown_now() else repr(value)
    if isinstance(value, str | bytes):
        return _text(value)
    if isinstance(value, int | float | complex | range | None):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    # From Python 3.14 on, a partial passes for a routine.
    if isinstance(value, type) or (inspect.isroutine(value) and not isinstance(value, functools.partial)):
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
        text = _ADDRESS.sub("", repr(value))
        return hide_repr(text) if shown_now() else text
    return f"{name}({', '.join(map('='.join, fields.items()))})"


def _container(value: Any, listed: Set[int], depth: int) -> str:
    if isinstance(value, Mapping):
        if is_environment(value):
            return "<environment variables, left out>"
        pairs = itertools.islice(value.items(), _ITEMS)
        items = [
            f"{_text(key, True) if type(key) is str else describe(key, listed, depth)}: "
            + _entry(key, item, listed, depth)
            for key, item in pairs
        ]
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
    if shown_now() not in (None, _WHOLE) and text != unknown and code.co_name == "<lambda>":
        text = hide_source(text)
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
