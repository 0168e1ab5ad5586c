"""What a user's function reads from outside itself, such as `FACTOR`, `config.factor` or `config["factor"]`."""

import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from fe._core.origin import installed_folders
from fe._core.part import is_ours
from fe.backend._dispatch import framework_name

_CHANGING = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "remove", "clear"}
"""The methods by which a function makes a list, set or dict its own notes."""
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def outer_values(function: FunctionType) -> dict[str, Any]:
    """By the expression that reads it, each default, enclosed value and global, but those that `function` changes."""
    code = function.__code__
    steps = list(_steps(code))
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            cells[name] = cell.cell_contents
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (function.__kwdefaults__ or {})
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_DEREF": cells | defaults, "LOAD_FAST": defaults}
    changed = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    changed |= {step.argval for step in steps if step.opname == "STORE_DEREF"} & cells.keys()

    found = {name: value for name, value in defaults.items() if not isinstance(value, list | dict | set)}
    for at, step in enumerate(steps):
        scope = scopes.get(step.opname.removesuffix("_BORROW"), {})
        if isinstance(step.argval, str) and step.argval in scope:
            text, value, rest = _follow(step.argval, scope[step.argval], steps[at + 1 :])
            found[text] = value
            if isinstance(value, list | dict | set) and _is_changed_by(rest):
                changed.add(text)
    return {text: value for text, value in found.items() if text not in changed}


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code`, and of the comprehensions and functions inside it."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)


def _follow(text: str, value: Any, steps: Sequence[dis.Instruction]) -> tuple[str, Any, Sequence[dis.Instruction]]:
    """Go into `value` by the attributes and constant keys that `steps` begin with. The other steps come back too."""
    while len(steps) > 2 and _is_open(value):
        first, second = steps[:2]
        if isinstance(value, Mapping) and first.opname == "LOAD_CONST" and _is_lookup(second) and first.argval in value:
            text, value, steps = f"{text}[{first.argval!r}]", value[first.argval], steps[2:]
        elif first.opname not in _ATTRIBUTE:
            break
        elif isinstance(value, Mapping) and first.argval == "get" and second.opname == "LOAD_CONST":
            text, value, steps = f"{text}[{second.argval!r}]", value.get(second.argval), steps[2:]
        elif _is_field(value, first.argval):
            text, value, steps = f"{text}.{first.argval}", getattr(value, first.argval), steps[1:]
        else:
            break
    return text, value, steps


def _is_open(value: Any) -> bool:
    """Whether `value` may hold settings. A model, a library or a part of the run holds state."""
    if inspect.ismodule(value):
        file = getattr(value, "__file__", None)
        return bool(file) and not str(file).startswith(installed_folders()) and value.__name__.split(".")[0] != "fe"
    return isinstance(value, dict) or not (is_ours(type(value)) or framework_name(value))


def _is_field(value: Any, name: str) -> bool:
    """Whether `name` is something that `value` stores, not a method or a property."""
    found = inspect.getattr_static(value, name, None)
    is_stored = inspect.ismemberdescriptor(found) or not hasattr(found, "__get__") or inspect.ismodule(value)
    return is_stored and hasattr(value, name)


def _is_lookup(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _is_changed_by(steps: Sequence[dis.Instruction]) -> bool:
    """Whether `steps` write into the container that has just been loaded, or into one of its items."""
    above = 0  # How many values lie on it on the stack.
    for step in steps:
        if above == 0 and step.opname in _ATTRIBUTE:
            return step.argval in _CHANGING
        if above == 1 and step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY"):  # The last begins a `+=`.
            return True
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above < 0 or (above == 0 and not _is_lookup(step)):  # It has been used up.
            break
    return False
