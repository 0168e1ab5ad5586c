"""The plain values in the globals of the user's packages, which a worker that imports those anew would miss."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fe._core.origin import installed_folders

Setting = tuple[str, tuple[str, ...], Any]
"""A module's name, the attributes that lead from it to a value, and the value."""

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_MOST_ITEMS = 1000


def settings() -> list[Setting]:
    """Each plain global of the packages that are not installed, and each plain attribute of their global objects."""
    files = {
        name: vars(module).get("__file__") for name, module in dict(sys.modules).items() if type(module) is ModuleType
    }
    own = {
        name
        for name, file in files.items()
        if isinstance(file, str)
        and (file.endswith("__init__.py") or "." in name)
        and name.partition(".")[0] != "fe"
        and not file.startswith(installed_folders())
    }
    return [(name, path, value) for name in sorted(own) for path, value in _values(sys.modules[name], own, ())]


def apply(found: list[Setting]) -> None:
    """Give the modules that this process has imported the values that `settings` found in another."""
    for module, (*path, name), value in found:
        holder: Any = sys.modules.get(module)
        for step in path:
            holder = getattr(holder, step, None)
        if not hasattr(holder, "__dict__"):
            continue
        old = vars(holder).get(name)
        if type(old) is type(value) is dict:  # In place, as a default argument or a closure may hold it.
            old.clear()
            old.update(value)
        elif type(old) is type(value) is list:
            old[:] = value
        elif isinstance(holder, type):
            setattr(holder, name, value)
        else:
            vars(holder)[name] = value


def _values(holder: Any, own: set[str], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in list(vars(holder).items()):
        if name.startswith("_") and name.endswith("_"):
            continue
        if _is_plain(value, 0):
            yield (*path, name), value
        elif len(path) < 2 and _holds_settings(value, own):
            yield from _values(value, own, (*path, name))


def _holds_settings(value: Any, own: set[str]) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return type(value) in (SimpleNamespace, argparse.Namespace) or (
        kind.__module__ in own and hasattr(value, "__dict__")
    )


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) in _SCALARS or isinstance(value, np.generic | PurePath):
        return True
    if type(value) is np.ndarray:
        return value.dtype.kind != "O" and value.size <= _MOST_ITEMS
    if type(value) not in (list, tuple, set, frozenset, dict) or len(value) > _MOST_ITEMS or depth > 3:
        return False
    return all(_is_plain(item, depth + 1) for item in (value.items() if type(value) is dict else value))
