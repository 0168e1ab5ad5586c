"""Hash all that decides what some ops compute: their code, and the values that it can reach."""

import dis
import functools
import hashlib
import importlib.util
import logging
import os
import random
import sys
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fe._core.files import as_text
from fe._core.part import is_ours
from fe._core.remote import RemotePath
from fe._plan.node import Node
from fe.backend._dispatch import framework_name, get_framework, to_number
from fe.op.numpyop._generators import _is_installed

_ATOMS = (type(None), bool, int, float, complex, bytes, range, slice, np.dtype)
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_NO_SETTING = (
    *(logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(random.Random, np.random.Generator, np.random.RandomState),
)
_BOOKKEEPING = ("__fe_origin__", "__fe_arguments__")
_LARGE_BYTES, _LARGE_ITEMS, _LONGEST_PATH = 1 << 16, 256, 1024
_PROCESS = uuid.uuid4().hex


class Hashed(NamedTuple):
    """A value's hash, the texts in it that may be paths, and the names that the user's code in it uses."""

    text: str
    texts: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()


Memo = dict[tuple[int, int], tuple[object, Hashed]]
"""The hashes of large values and of libraries' objects, by id and length."""


def sha(*parts: object) -> str:
    """A hash of plain values."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


class Signature:
    """A walk through attributes, code, closures, and the globals that the user's own functions name.

    Args:
        memo: What earlier walks found. A large value that has changed in place since then is not noticed.

    Attributes:
        leaves: A hash for each value, by the path that leads to it.
        texts: The short texts and the paths among the values.
        names: The globals and attributes that the user's code names.
    """

    def __init__(self, memo: Memo | None = None) -> None:
        self.leaves: dict[str, str] = {}
        self.texts: set[str] = set()
        self.names: set[str] = set()
        self._memo: Memo = {} if memo is None else memo
        self._seen: dict[int, tuple[object, str]] = {}

    def add_nodes(self, nodes: Sequence[Node], path: str = "") -> "Signature":
        """Add ops, of a control op only those inside it that are active."""
        for number, node in enumerate(nodes):
            place = f"{path}/{number}"
            self.add(type(node.op), place)
            for name, value in vars(node.op).items():
                if name not in _BOOKKEEPING and not (node.body and name == "ops"):
                    is_fit = value is not None and value is node.spec.fit
                    self.add(value.held() if is_fit else value, f"{place}.{name}")
            self.add_nodes(node.body, place)
        return self

    def add(self, value: Any, path: str = "") -> "Signature":
        """Add any value."""
        if isinstance(value, str | PurePath | RemotePath):
            text = value if isinstance(value, str) else as_text(value)
            self.leaves[path] = sha(type(value).__name__, text)
            if 0 < len(text) <= _LONGEST_PATH:
                self.texts.add(str.__str__(text))
        elif type(value) in _ATOMS or isinstance(value, np.dtype):
            self.leaves[path] = sha(value)
        elif id(value) in self._seen:
            self.leaves[path] = f"as {self._seen[id(value)][1]}"
        elif isinstance(value, np.ndarray | np.generic):
            self._add_whole(value, path, value.nbytes > _LARGE_BYTES)
        elif isinstance(value, _CONTAINERS):
            self._add_whole(value, path, len(value) > _LARGE_ITEMS)
        elif isinstance(value, _NO_SETTING):
            self.leaves[path] = type(value).__name__
        elif (members := self._members(value)) is None:
            self._add_whole(value, path, True)
        else:
            self._seen[id(value)] = value, path
            self.leaves[path] = _name(value)
            for name, member in members:
                self.add(member, f"{path}.{name}")
        return self

    def text(self) -> str:
        """One hash of all that was added."""
        return sha(sorted(self.leaves.items()))

    def _add_whole(self, value: Any, path: str, large: bool) -> None:
        """Add a value as one leaf."""
        key = id(value), len(value) if isinstance(value, _CONTAINERS) else 0
        if large and key in self._memo:
            found = self._memo[key][1]
        else:
            inner = Signature(self._memo)
            inner._seen = {**self._seen, id(value): (value, "its holder")}
            for number, part in enumerate(_parts(value)):
                inner.add(part, str(number))
            found = Hashed(sha(_name(value), inner.text()), frozenset(inner.texts), frozenset(inner.names))
            if large:
                self._memo[key] = value, found
        self.leaves[path] = found.text
        self.texts |= found.texts
        self.names |= found.names

    def _members(self, value: Any) -> Iterable[tuple[str, Any]] | None:
        """What code, or an object of the user's, holds by name. None for an object of a library."""
        if isinstance(value, ModuleType):
            return ()
        if isinstance(value, type):
            own = [base for base in value.__mro__ if not _is_library(base)]
            return [
                (f"{number}.{name}", member)
                for number, base in enumerate(own)
                for name, member in sorted(vars(base).items())
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            ]
        if isinstance(value, FunctionType):
            return list(self._reached_by(value))
        if isinstance(value, MethodType | BuiltinFunctionType | staticmethod | classmethod | property):
            return [(name, getattr(value, name, None)) for name in ("__self__", "__func__", "fget")]
        if isinstance(value, functools.partial | functools.cached_property):
            return [(name, getattr(value, name, None)) for name in ("func", "args", "keywords")]
        if "__wrapped__" in getattr(value, "__dict__", ()):
            return [("wrapped", value.__wrapped__)]
        if all(is_ours(base) or base is object or not _is_library(base) for base in type(value).__mro__):
            state: Any = object.__getstate__(value)
            held = {
                name: item
                for part in (state if type(state) is tuple else [state])
                for name, item in (part or {}).items()
            }
            return [("class", type(value)), *((name, held[name]) for name in sorted(held) if name not in _BOOKKEEPING)]
        return None

    def _reached_by(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield name, cell.cell_contents
        if _is_installed(sys.modules.get(function.__globals__.get("__name__", ""))):
            return
        hashed, imported = _read_code(code)
        self.texts |= hashed.texts
        self.names |= hashed.names
        yield from (("code", bytes.fromhex(hashed.text)), ("defaults", function.__defaults__))
        yield from (("keywords", function.__kwdefaults__), *vars(function).items())
        yield from ((f"import {name}", _source_of(name)) for name in imported)
        if hashed.names & {"environ", "getenv"}:
            yield "environment", [os.environ.get(text, "").encode() for text in sorted(hashed.texts)]
        waiting, modules = [("global", function.__globals__)], set()
        for prefix, space in waiting:
            for name in sorted(hashed.names & space.keys()):
                yield f"{prefix} {name}", (value := space[name])
                if isinstance(value, ModuleType) and not _is_installed(value) and value not in modules:
                    modules.add(value)
                    waiting.append((f"{prefix} {name}", vars(value)))


def _parts(value: Any) -> Iterable[Any]:
    """What an array, a container or an object of a library consists of."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        mask = np.ma.getmaskarray(value) if isinstance(value, np.ma.MaskedArray) else None
        if array.dtype.kind in "OUT":
            return array.dtype, array.shape, array.tolist()
        return array.dtype, repr(array.shape).encode(), mask, hashlib.sha256(array.ravel().view(np.uint8).data).digest()
    if isinstance(value, _CONTAINERS):
        items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else list(value)
        extra = [] if type(value) in _CONTAINERS else [type(value), getattr(value, "__dict__", None)]
        return [*(sorted(items, key=repr) if isinstance(value, set | frozenset) else items), *extra]
    if value is os.environ or value is sys.stdout or value is sys.stderr:
        return ()
    if (owner := framework_name(value)) and get_framework(owner).is_tensor(value):
        return str(value.dtype).encode(), to_number(value)
    if owner == "tf" and hasattr(value, "get_weights"):  # Pickling it would write the time into it.
        return type(value), value.get_config(), value.get_weights()
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A handle of a library, which cannot be looked into, is equal only to itself.
        return f"{_PROCESS} {id(value)}".encode(), getattr(value, "filename", None), getattr(value, "name", None)
    if isinstance(reduced, str):
        return [reduced.encode()]
    return type(value), *reduced[1:3], *(list(rest or ()) for rest in reduced[3:5])


def _is_library(kind: type) -> bool:
    return _is_installed(sys.modules.get(kind.__module__))


def _name(value: Any) -> str:
    """What a value or its class is called, and for a library's, its version and a hash of its file."""
    if isinstance(value, ModuleType):
        module, name = value.__name__, ""
    else:
        named = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
        module, name = named.__module__ or "", named.__qualname__
    package = sys.modules.get(module.partition(".")[0])
    if package is None or not _is_installed(package):
        return name
    return f"{module} {name} {vars(package).get('__version__')} {_source_of(module).hex()}"


@functools.lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> tuple[Hashed, tuple[str, ...]]:
    """The hash of a function's code, wherever it stands in its file, and the modules that it imports as it runs."""
    inner = [_read_code(item) for item in code.co_consts if isinstance(item, CodeType)]
    constants = Signature().add([item for item in code.co_consts if not isinstance(item, CodeType)])
    text = sha(code.co_code, code.co_names, code.co_varnames, constants.text(), [one.text for one, _ in inner])
    imported = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    texts = frozenset(constants.texts).union(*(one.texts for one, _ in inner))
    names = frozenset(code.co_names).union(*(one.names for one, _ in inner))
    return Hashed(text, texts, names), (*imported, *(name for _, some in inner for name in some))


@functools.cache
def _source_of(module: str) -> bytes:
    """A hash of the file of a module, which may not have been imported yet."""
    with suppress(ImportError, ValueError, OSError, AttributeError):
        if (spec := importlib.util.find_spec(module)) and spec.origin and spec.origin.endswith(".py"):
            return hashlib.sha256(Path(spec.origin).read_bytes()).digest()
    return b""
