"""Turn `--name value` into the arguments of a function, typed by its annotations and defaults."""

import ast
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from fe._core.errors import did_you_mean
from fe.cli._errors import UsageError
from fe.cli._settings import read_settings

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NONE = ("None", "null")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", dict: 'a dict, such as {"a": 1}'}
_EMPTY = inspect.Parameter.empty


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name."""
    return name in _parameters(function)[0]


def read_arguments(
    function: Callable[..., Any], flags: Sequence[str], file: str | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the named arguments for `function`. Flags win over the values in `file`."""
    parameters, open_ended = _parameters(function)
    owner = getattr(function, "__name__", "The script's function")

    def find(name: str, shown: str) -> inspect.Parameter:
        if name not in parameters and not (open_ended and name.isidentifier()):
            valid = "".join(f"\n  {_show(parameter)}" for parameter in parameters.values())
            listed = f"Its flags are:{valid}" if valid else "It has no parameters."
            raise UsageError(f"{owner} does not take {shown}.{did_you_mean(name, parameters)} {listed}")
        return parameters.get(name) or inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)

    in_file = read_settings(file) if file else {}
    values = {name: _from_json(value, find(name, f"{name!r}, which {file} sets")) for name, value in in_file.items()}
    for flag, words in _group(flags):
        parameter = find(flag[2:].replace("-", "_"), flag)
        values[parameter.name] = _from_words(words, parameter)
    if missing := [f"--{name}" for name, one in parameters.items() if one.default is _EMPTY and name not in values]:
        raise UsageError(f"{owner} has no default for {', '.join(missing)}. Give a value.")
    by_position = [one for one in parameters.values() if one.kind is one.POSITIONAL_ONLY]
    return [values.pop(one.name, one.default) for one in by_position], values


def read_bool(flag: str, text: str) -> bool:
    """The truth value that `text` spells."""
    if text.lower() not in _TRUTH:
        raise UsageError(f"{flag} takes true or false, but got {text!r}.")
    return _TRUTH[text.lower()]


def _parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that have a name, and whether there is a `**kwargs`."""
    try:
        every = inspect.signature(function, eval_str=True).parameters
    except (NameError, AttributeError, SyntaxError, TypeError):  # Annotations meant only for a type checker.
        every = inspect.signature(function).parameters
    named = {name: one for name, one in every.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
    return named, any(one.kind is one.VAR_KEYWORD for one in every.values())


def _show(parameter: inspect.Parameter) -> str:
    return f"--{parameter.name} " + ("(required)" if parameter.default is _EMPTY else f"({parameter.default!r})")


def _group(flags: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words that follow it."""
    groups: list[tuple[str, list[str]]] = []
    for word in flags:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            groups.append((flag, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise UsageError(f"{word!r} belongs to no flag. Give the script's values as --name VALUE.")
    return groups


def _kinds(parameter: inspect.Parameter) -> list[Any]:
    """The types that a parameter takes, by its annotation or else its default. Empty if that says nothing."""
    if parameter.annotation not in (_EMPTY, Any) and not isinstance(parameter.annotation, str):
        return _members(parameter.annotation)
    default = parameter.default
    if type(default) is int:
        return [int, float]
    if (
        isinstance(default, list | tuple)
        and len(held := set(map(type, default))) == 1
        and held < {str, int, float, bool}
    ):
        item: Any = int | float if held == {int} else held.pop()
        return [tuple[item, ...] if isinstance(default, tuple) else list[item]]
    plain = isinstance(default, bool | float | str | list | tuple | dict | PurePath | enum.Enum)
    return [type(default)] if plain else []


def _members(annotation: Any) -> list[Any]:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        members = [kind for member in inner for kind in _members(member)]
        return sorted(members, key=lambda kind: kind is str)  # Anything reads as a string, so that comes last.
    return _members(inner[0]) if origin is typing.Annotated else [annotation]


def _from_words(words: list[str], parameter: inspect.Parameter) -> Any:
    flag, kinds = f"--{parameter.name}", _kinds(parameter)
    if not words:
        if kinds and bool not in kinds:
            raise UsageError(f"{flag} needs a value.")
        return True
    if len(words) > 1:
        kinds = [kind for kind in kinds if _is_sequence(kind)] if kinds else [list]
        if not kinds:
            raise UsageError(f"{flag} takes one value, but got {words}. Put quotes around a value with spaces.")
    elif words[0] in _NONE and (parameter.annotation is _EMPTY or parameter.default is None or type(None) in kinds):
        return None
    try:
        return _convert(words[0], kinds) if len(words) == 1 else _sequence(words, kinds[0])
    except ValueError:
        raise UsageError(f"{flag} takes {_wanted(kinds)}, but got {' '.join(words)!r}.") from None


def _from_json(value: Any, parameter: inspect.Parameter) -> Any:
    kinds = _kinds(parameter)
    if isinstance(value, str):
        return _from_words([value], parameter) if kinds and str not in kinds else value
    if value is None and (parameter.annotation is _EMPTY or parameter.default is None):
        return None
    try:
        return _typed(value, kinds)
    except ValueError:
        if parameter.annotation is _EMPTY and isinstance(value, list | dict):  # A default is only an example.
            return tuple(value) if isinstance(parameter.default, tuple) and isinstance(value, list) else value
        raise UsageError(f"{parameter.name!r} takes {_wanted(kinds)}, but got {json.dumps(value)}.") from None


def _typed(value: Any, kinds: Sequence[Any]) -> Any:
    """A value from JSON as one of `kinds`. Raises a ValueError if it is none of them."""
    if not kinds or (type(value) in kinds and not isinstance(value, float)):
        return value
    if isinstance(value, str):
        return _convert(value, kinds)
    if isinstance(value, float) and float in kinds and not (value.is_integer() and kinds[0] is int):
        return value
    for kind in kinds:
        base, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
        with suppress(ValueError, KeyError):
            if base is not typing.Literal and (not isinstance(base, type) or base in (object, Any)):
                return value
            if isinstance(value, list | tuple) and _is_sequence(kind):
                return _sequence(value, kind, _typed)
            if isinstance(value, dict) and isinstance(base, type) and issubclass(base, Mapping):
                keys, items = map(_members, inner) if len(inner) == 2 else ([], [])
                return {_typed(key, keys): _typed(item, items) for key, item in value.items()}
            if not isinstance(value, list | tuple | dict):
                whole = isinstance(value, float) and value.is_integer() and base is not str
                return _as_kind(str(int(value) if whole else value), kind)
            if not (_is_sequence(kind) or base in _WANTED or base in (str, type(None), typing.Literal)):
                return value  # A class of the script's own, which may take anything.
    raise ValueError(value)


def _wanted(kinds: Sequence[Any]) -> str:
    return " or ".join(dict.fromkeys(map(_describe, kinds))).replace("a whole number or a number", "a number")


def _convert(text: str, kinds: Sequence[Any]) -> Any:
    if not kinds:
        return _literal(text)
    for kind in kinds:
        try:
            return _as_kind(text, kind)
        except (ValueError, KeyError):
            continue
    raise ValueError(text)


def _as_kind(text: str, kind: Any) -> Any:
    base = typing.get_origin(kind) or kind
    if base is typing.Literal:
        return {str(option): option for option in typing.get_args(kind)}[text]
    if not isinstance(base, type) or base in (object, Any):
        return _literal(text)
    if issubclass(base, enum.Enum):
        return {word: member for member in base for word in (member.name, str(member.value))}[text]
    if base is bool:
        return _TRUTH[text.lower()]
    if base is int and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", text) and float(text).is_integer():
        return int(float(text))
    if issubclass(base, int | float | str | PurePath):
        return base(text)
    if _is_sequence(kind):
        whole = _literal(text) if text.startswith(("[", "(")) else None
        if isinstance(whole, list | tuple):
            return _sequence(whole, kind, _typed)
        return _sequence([word.strip() for word in text.strip("[]()").split(",") if word.strip()], kind)
    value = _literal(text)
    if (base is type(None) or issubclass(base, Mapping)) and not isinstance(value, base):
        raise ValueError(text)
    return _typed(value, [kind]) if isinstance(value, dict) else value


def _is_sequence(kind: Any) -> bool:
    return (typing.get_origin(kind) or kind) in (list, tuple, set, frozenset, Sequence)


def _sequence(items: Sequence[Any], kind: Any, convert: Callable[[Any, Sequence[Any]], Any] = _convert) -> Any:
    base, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if base is tuple and len(inner) == len(items) and Ellipsis not in inner:
        kinds = list(map(_members, inner))
    else:
        members = [member for one in inner if one is not Ellipsis for member in _members(one)]
        kinds = [sorted(members, key=lambda one: one is str)] * len(items)
    return (list if base is Sequence else base)(map(convert, items, kinds))


def _literal(text: str) -> Any:
    """The Python or JSON value that `text` spells, or else the text itself."""
    if re.fullmatch(r"[\d_]*_[\d_]*|0\d+", text):  # A date or an id, which a number would not give back.
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def _describe(kind: Any) -> str:
    base = typing.get_origin(kind) or kind
    if base is typing.Literal or isinstance(base, enum.EnumType):
        options = typing.get_args(kind) or list(getattr(base, "__members__", ()))
        return f"one of {', '.join(map(str, options))}"
    if _is_sequence(kind):
        inner = typing.get_args(kind)
        return "a list" + (f" in which each item is {_wanted(_members(inner[0]))}" if inner else "")
    return "None" if base is type(None) else _WANTED.get(base, f"a {getattr(base, '__name__', base)}")
