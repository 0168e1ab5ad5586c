"""Which names a function's bytecode uses, and whose code it is."""

import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL")
_NOT_IN_A_STEP = {"__init__", "build", "get_config", "state_dict", "load_state_dict"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class Names:
    """What a function mentions, with the functions inside it.

    Attributes:
        attributes: Those that it reads or writes.
        optional: Those of them that need not exist yet: it writes them, or has their name as a string.
        variables: Its globals, builtins and free variables.
        modules: Those that it imports.
        unseeded: Whether it makes a generator that has no seed.
        stores: Whether it assigns to an attribute, an item, a global or a free variable.
    """

    attributes: set[str] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    unseeded: bool = False
    stores: bool = False


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType, logs: bool = False) -> Names:
    """Without `logs`, a list that is only appended to is left out: no result depends on it."""
    names = Names()
    for inner in nested(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
        for at, (step, following) in enumerate(itertools.pairwise(steps)):
            kind, name = step.opname, step.argval
            names.stores |= kind in _STORES or (kind == "STORE_DEREF" and name in code.co_freevars)
            is_log = following.opname in _ATTRIBUTE_LOADS and following.argval == "append"
            if not isinstance(name, str) or (is_log and not logs):
                continue
            if kind in _ATTRIBUTE_LOADS:
                names.attributes.add(name)
            elif kind in ("STORE_ATTR", "DELETE_ATTR") or (kind == "LOAD_CONST" and name.isidentifier()):
                names.optional.add(name)
            elif name == "getattr" and _has_literal_name(steps[at + 2 :]):
                continue
            elif kind.endswith(("_GLOBAL", "_DEREF")):
                names.variables.add(name)
            elif kind == "IMPORT_NAME":
                names.modules.add(name)
            names.unseeded |= name in _GENERATORS and following.opname.endswith("CALL") and following.arg == 0
    names.attributes |= names.optional
    return names


def _has_literal_name(steps: list[dis.Instruction]) -> bool:
    """Whether the steps after the first of a `getattr`'s object lead straight to a string."""
    return next(step for step in steps if step.opname != "LOAD_ATTR").opname == "LOAD_CONST"


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def functions_of(member: Any) -> list[Any]:
    """The functions behind a member of a class. There are none if it is data."""
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset) if function]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, functools.cached_property | functools.partialmethod):
        return [member.func]
    return [member] if isinstance(member, types.FunctionType) else []


@functools.cache
def mentioned_by(kind: type) -> frozenset[str]:
    """The attributes that the methods of a library's class mention, without those of its bases."""
    functions = [function for member in vars(kind).values() for function in functions_of(member)]
    functions += [function.__wrapped__ for function in functions if hasattr(function, "__wrapped__")]
    codes = [code for function in functions if hasattr(function, "__code__") for code in nested(function.__code__)]
    return frozenset(name for code in codes for name in code.co_names) - _NOT_IN_A_STEP


def package_of(item: Any) -> str:
    """The top-level package that defines a class or a function, or that a module is part of."""
    return _module_name(item).partition(".")[0]


def is_installed(item: Any) -> bool:
    """Whether a class, function or module is part of Python, of fe or of an installed package."""
    name = _module_name(item)
    if package_of(item) == "fe" or name in sys.builtin_module_names:
        return True
    path = str(getattr(sys.modules.get(name), "__file__", None) or "")
    return name != "__main__" and (
        path.startswith(_STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path
    )


def _module_name(item: Any) -> str:
    if isinstance(item, types.FunctionType):  # A decorator may have copied another function's `__module__`.
        return str(item.__globals__.get("__name__"))
    return item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__)
