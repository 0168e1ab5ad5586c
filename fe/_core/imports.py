"""Load modules when they are first used, and explain the ones that are not installed."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import lazy_loader


def lazy_names(package: str, exports: Mapping[str, Sequence[str]] | None = None) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports its submodules, and the names in `exports`, on first use."""
    modules = [module.name for module in pkgutil.iter_modules(sys.modules[package].__path__) if module.name[0] != "_"]
    return lazy_loader.attach(package, modules, exports)[0]


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs {error.name}, which is not installed. "
            f'In your clone of fe, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
