"""Load modules when they are first used, and explain the ones that are not installed."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any


def lazy_names(package: str, exports: Mapping[str, Sequence[str]] | None = None) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports its submodules, and the names in `exports`, on first use."""
    homes = {name: module for module, names in (exports or {}).items() for name in names}

    def __getattr__(name: str) -> Any:
        if name in homes:
            return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__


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
