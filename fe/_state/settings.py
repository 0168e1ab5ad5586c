"""A setting as text that is the same in every process for the same value, and differs for another."""

import argparse
import ast
import enum
import functools
import hashlib
import inspect
import os
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from fe._core.files import is_uri
from fe._core.hiding import Visible, hide_strings, showing, shown_now
from fe._core.origin import installed_folders
from fe._core.part import Described, is_ours, made_with
from fe._core.secrets import MASK, is_secret, mask_source, tag
from fe._state.describe import SCALARS, describe, lambda_source
from fe._state.reads import outer_values
from fe.backend._dispatch import framework_name, get_framework, to_number

PATH = "<a path>"

_LETTERS, _DEPTH, _HASHED = 160, 6, 1 << 22
_PATH_NAME = re.compile(r"(^|_)(path|dir|directory|folder|file|filename)s?$")
_FREE = re.compile(r"((n|num|max)_)?(epochs|workers)|(max|log)_steps|eval_every|max_time|num_process")
"""The fields of a configuration that a resume may change."""


def setting_text(name: str, value: Any, names: Mapping[int, str], known: frozenset[str] | None = None) -> str:
    """The text of the setting `name`. A long one ends in a hash. `names` has the text of some objects, by their id.

    With `known`, all other strings in it are hidden, and it ends in a tag that changes with them.
    """
    if isinstance(value, str | bytes) and is_secret(name) and "key" not in name:
        return MASK
    if isinstance(value, str) and _PATH_NAME.search(name):
        return PATH
    with showing(None if known is None else Visible(known, paths=False)):
        try:
            text = _text(value, names, 0)
        except Exception:
            return f"<{type(value).__name__}>"
        shown = text if known is None else hide_strings(text)
    if shown != text:
        whole = mask_source(text) if len(text) <= 2000 else text  # A password may change between two starts.
        return f"{mask_source(shown[:2000])[:_LETTERS]}{'…' * (len(shown) > _LETTERS)} {tag(whole)}"
    return mask_source(text) if len(text) <= _LETTERS else f"{mask_source(text[:2000])[:_LETTERS]}… {digest(text)}"


def digest(content: str | bytes) -> str:
    """A short hash."""
    return (
        "#" + hashlib.sha256(content.encode(errors="replace") if isinstance(content, str) else content).hexdigest()[:12]
    )


def _text(value: Any, names: Mapping[int, str], depth: int) -> str:
    if (
        is_uri(value)
        or isinstance(value, os.PathLike)
        or (isinstance(value, str) and len(value) > 1 and os.path.isabs(value))
    ):
        return PATH
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, SCALARS):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if id(value) in names or depth >= _DEPTH:
        return names.get(id(value), type(value).__name__)

    def inner(item: Any) -> str:
        return _text(item, names, depth + 1)

    def member(item: Any) -> str:
        return _text(item, names, depth)

    def call(fields: Mapping[str, Any]) -> str:
        shown = (f"{key}={PATH if _is_place(key, item) else inner(item)}" for key, item in fields.items())
        return f"{type(value).__name__}({', '.join(shown)})"

    if isinstance(value, list | tuple):
        return f"[{', '.join(map(member, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(member, value)))}}}"
    if isinstance(value, dict):
        items = (f"{member(key)}: {member(item)}" for key, item in value.items() if not _FREE.fullmatch(str(key)))
        return f"{{{', '.join(items)}}}"
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        columns = value.items() if value.ndim == 2 else [(None, value)]
        arrays = [(name, np.asarray(column)) for name, column in columns]
        return f"{type(value).__name__}({inner(arrays)}, index={inner(np.asarray(getattr(value, 'index', ())))})"
    owner = framework_name(value)
    if isinstance(value, np.ndarray) or (owner and get_framework(owner).is_tensor(value)):
        array = to_number(value)
        if array.size <= 16 or array.dtype.kind in "OT":
            return inner(array.tolist())
        return f"{array.dtype.name}{list(array.shape)} {digest(array.flat[:: array.size // _HASHED + 1].tobytes())}"
    if isinstance(value, FunctionType):
        outer = {key: inner(item) for key, item in _constants_of(value).items()}
        return _code(value) + (f" with {', '.join(map('='.join, outer.items()))}" if outer else "")
    if inspect.ismethod(value):
        return f"{inner(value.__self__)}.{value.__name__}"
    if isinstance(value, functools.partial):
        return call({"func": value.func, "args": value.args, **value.keywords})
    if isinstance(value, Described):
        return call(made_with(value))
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[0] != "_"]
    if isinstance(value, type) or inspect.ismodule(value) or not (slots or hasattr(value, "__dict__")):
        return describe(value)
    held = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    fields = {key: item for key, item in held.items() if key[0] != "_" and key not in ("name", "training")}
    is_record = hasattr(value, "__dataclass_fields__") or isinstance(value, argparse.Namespace | SimpleNamespace)
    if owner and hasattr(value, "named_buffers"):  # A loss, a layer or a transform of torch.
        fields = {key: item for key, item in fields.items() if isinstance(item, (*SCALARS, list, tuple, enum.Enum))}
        fields |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
    elif owner:
        fields = {key: item for key, item in fields.items() if isinstance(item, SCALARS) and key != "built"}
    elif is_record:
        fields = {key: item for key, item in fields.items() if not _FREE.fullmatch(key)}
    elif not callable(value):  # It may be a client, a log or a cache.
        fields = {key: item for key, item in fields.items() if isinstance(item, (*SCALARS, tuple, np.ndarray))}
    return call(fields)


def _is_library(function: FunctionType) -> bool:
    return is_ours(function) or function.__code__.co_filename.startswith(installed_folders())


def _code(function: FunctionType) -> str:
    """A lambda's source, or a function's name. That of a user's function comes with a hash of its body."""
    code = function.__code__
    if code.co_name == "<lambda>":
        return lambda_source(code) or f"lambda {_hash(_instructions(code))}"
    if _is_library(function):
        return function.__name__
    with suppress(OSError, SyntaxError):
        return f"{function.__name__} {_hash(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))))}"
    return f"{function.__name__} {_hash(_instructions(code))}"


def _hash(code: str) -> str:
    return tag(code) if shown_now() and hide_strings(code) != code else digest(code)


def _instructions(code: CodeType) -> str:
    constants = [_instructions(item) if isinstance(item, CodeType) else _text(item, {}, 0) for item in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _constants_of(function: FunctionType) -> dict[str, Any]:
    """The plain data and the functions that a user's function reads from outside."""
    if _is_library(function):
        return {}

    def is_constant(value: Any) -> bool:
        if isinstance(value, FunctionType):
            return value is not function and not _is_library(value)
        if isinstance(value, list | dict | set):
            return all(map(is_constant, value.values() if isinstance(value, dict) else value))
        if isinstance(value, (*SCALARS, tuple, frozenset, np.ndarray, enum.Enum)):
            return True
        return bool((owner := framework_name(value)) and get_framework(owner).is_tensor(value))

    kept = {}
    for text, value in outer_values(function).items():
        name = re.sub(r".*[.'](?=\w)|'\]$", "", text)  # The last attribute or key.
        if is_constant(value) and not _is_place(name, value):
            kept[text] = MASK if isinstance(value, str) and is_secret(name) else value
    return kept


def _is_place(name: str, value: Any) -> bool:
    """Whether the setting `name` is a path or a device."""
    return not isinstance(value, int | float) and bool(_PATH_NAME.search(name.lower()) or name.lower() == "device")
