"""Which functions written in C may be called once, in place of at each step."""

import types
from typing import Any

_PURE_MODULES = {
    *("builtins", "math", "cmath", "itertools", "collections", "re", "sys", "torch", "numpy"),
    *("_operator", "_functools", "_collections", "_abc", "_bisect", "_heapq", "_sre", "_struct", "_warnings"),
    "_weakref",
}
"""Their C functions change and read nothing but their arguments."""
_IMPURE = {"print", "open", "input", "breakpoint", "exec", "eval", "globals", "id", "fromfile", "tofile"}

_C_MEMBERS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)


def impure_name(function: Any) -> str | None:
    """Its name, unless it is known to depend on its arguments alone and to change nothing else."""
    home, name = _home_of(function), function.__name__
    if name not in _IMPURE and home.partition(".")[0] in _PURE_MODULES:
        return None
    return f"{home.lstrip('_')}.{name}".removeprefix("builtins.")


def _home_of(function: Any) -> str:
    """The module that defines a C function or method."""
    owner = function.__self__
    if owner is None or isinstance(owner, types.ModuleType):
        return str(function.__module__ or getattr(owner, "__name__", "builtins"))
    bases = (*getattr(owner, "__mro__", ()), *type(owner).__mro__) if isinstance(owner, type) else type(owner).__mro__
    written_in_c = (base for base in bases if type(vars(base).get(function.__name__)) in _C_MEMBERS)
    # A function of a C++ extension belongs to a capsule, and has the extension's name.
    return str(next(written_in_c, function).__module__)
