"""The text that the script gave to a user's op, trace or layer. It may be a credential, so no checkpoint holds it.

The script gives it again on a resume. Text that a constructor makes up, such as a random id, is state like any other.
"""

import copy
import itertools
import os
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from fe._core.errors import warn
from fe._core.members import package_of
from fe._core.nest import leaves
from fe._core.secrets import tag

_MOST_LEAVES = 1000
_CONSTANTS = (str, bytes, int, float, bool, type(None))
_LIBRARIES = ("fe", "torch", "keras", "tensorflow", "builtins")
_DRAWS = {"random", "choice", "choices", "sample", "shuffle", "permutation", "randint", "randrange", "integers", "rand"}

_GIVEN: dict[int, dict[str, Any]] = {}
"""By the id of a live object, copies of its attributes that held given text before its first run."""


def note_given(owner: object, is_layer: bool = False) -> None:
    """Remember which attributes of `owner` hold given text, unless an earlier run has.

    A layer's arguments are not known, but its public strings are in the run's identity, so the script must repeat them.
    """
    if id(owner) in _GIVEN or package_of(type(owner)) in _LIBRARIES:
        return
    texts = {name: value for name, value in vars(owner).items() if _holds_text(value)}
    known = {leaf for leaf in _sources(owner) if type(leaf) in _CONSTANTS} if texts else set()
    _GIVEN[id(owner)] = {
        name: copy.deepcopy(value)
        for name, value in texts.items()
        if (is_layer and type(value) is str and name[0] != "_") or all(_is_given(one, known) for one in leaves(value))
    }
    weakref.finalize(owner, _GIVEN.pop, id(owner), None)


def without_given(owner: object, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The attributes `values` without those that still hold what was given, and by name a tag of each of those."""
    given = _GIVEN.get(id(owner), {})
    tags = {name: tag(repr(value)) for name, value in values.items() if name in given and _is_same(value, given[name])}
    return {name: value for name, value in values.items() if name not in tags}, tags


def given_again(owner: object, tags: Mapping[str, str]) -> dict[str, Any]:
    """What this script gave for those of the attributes in `tags` that have changed since, as in `on_begin`."""
    given = _GIVEN.get(id(owner), {})
    for name in (name for name in tags if tag(repr(given.get(name, getattr(owner, name, None)))) != tags[name]):
        warn(
            f"{type(owner).__name__}.{name} holds other text than in the saved run, and keeps it. That is right for a "
            "renewed credential. If it is state that a resume should restore, define state_dict and load_state_dict."
        )
    changed = (name for name in tags if name in given and not _is_same(getattr(owner, name, None), given[name]))
    return {name: copy.deepcopy(given[name]) for name in changed}


def _holds_text(value: Any) -> bool:
    found = list(itertools.islice(leaves(value), _MOST_LEAVES + 1))
    return (
        type(value) in (str, bytes, list, tuple, dict)
        and len(found) <= _MOST_LEAVES
        and all(type(leaf) in _CONSTANTS for leaf in found)
        and any(isinstance(leaf, str | bytes) and leaf for leaf in found)
    )


def _is_same(value: Any, given: Any) -> bool:
    return _holds_text(value) and repr(value) == repr(given)


def _sources(owner: object) -> Iterator[Any]:
    """The arguments and their fields, the environment, and the literals and globals of the constructors.

    If a constructor draws at random, the literals and the lists may be what it picks from. Its pick is state.
    """
    inits = [vars(kind).get("__init__") for kind in type(owner).__mro__ if package_of(kind) not in _LIBRARIES]
    functions = [init for init in inits if isinstance(init, types.FunctionType)]
    draws = any(_DRAWS & set(init.__code__.co_names) for init in functions)
    args, kwargs = getattr(owner, "__fe_arguments__", ((), {}))
    found = [*args, *kwargs.values()]
    for init in functions:
        found += [*(init.__defaults__ or ()), *(init.__kwdefaults__ or {}).values()]
        found += [*map(init.__globals__.get, init.__code__.co_names), () if draws else init.__code__.co_consts]
    found = [value for value in found if not (draws and isinstance(value, list | tuple))]
    for value in found:
        for leaf in itertools.islice(leaves(value), _MOST_LEAVES):
            fields = {} if isinstance(leaf, types.ModuleType) else getattr(leaf, "__dict__", {})
            yield from (leaf, *itertools.islice(leaves(dict(fields)), _MOST_LEAVES))
    yield from (text for text in os.environ.values() if len(text) > 1)


def _is_given(leaf: Any, known: set[Any]) -> bool:
    """Whether a constant is `known`, or is text that consists of known texts, as `"Bearer " + token` does."""
    if leaf is None or leaf in known:
        return True
    if not isinstance(leaf, str):
        return False
    for piece in sorted(
        (one for one in known if isinstance(one, str) and one in leaf), key=lambda one: (-len(one), one)
    ):
        leaf = leaf.replace(piece, "")
    return not leaf
