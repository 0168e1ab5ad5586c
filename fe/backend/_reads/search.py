"""Find the Python values that a step's ops may read, each of which tracing turns into a constant.

The search starts at the ops. An attribute counts if the code that has been reached mentions its name, and its value is
then searched in turn. The user's code is followed into its globals and closures; that of libraries is not.
"""

import array
import collections
import ctypes
import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fe._core.part import Part
from fe.backend._reads.code import Names, functions_of, is_installed, mentioned_by, names_in, package_of
from fe.backend._reads.snapshot import MISSING, MOST_ITEMS, Snapshot

_FRAMEWORKS = {"fe", "keras", "tensorflow", "torch"}
_LEAVES = (int, float, complex, str, bytes, np.generic, types.NoneType)
_NO_SETTINGS = {
    *("inputs", "outputs", "in_list", "out_list", "mode", "ds_id", "ops"),
    *("built", "name", "call_signature_parameters", "supports_jit"),
    *("optimizer", "train_function", "test_function", "predict_function"),
}
"""Attributes of ops and layers that are the plan's business, or that change no result."""
_NOT_CALLED = {"__init__", "__new__", "__post_init__", "__del__", "__repr__", "__str__", "__getstate__", "__setstate__"}
_BY_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple"}


class Search:
    """Adds the places that it finds to `snapshot`. Each framework has a subclass, which knows its layers.

    Attributes:
        attributes: The names of attributes that the code so far mentions.
        variables: Likewise those of globals and free variables.
        unseeded: The generators that no seed controls.
        iterators: The iterators that were found.
    """

    _layer: type
    _leaves: tuple[type, ...]
    """The framework's values that hold nothing to look at."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.attributes, self.variables = {"forward", "call"}, set[str]()
        self.unseeded: list[str] = []
        self.iterators: list[str] = []
        self._optional: set[str] = set()
        self._packages: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._places: set[tuple[int, str]] = set()
        self._holders: list[Any] = []
        self._waiting: list[tuple[Any, str]] = []
        self._opened_with: dict[int, Any] = {}

    def run(self, roots: Iterable[Any]) -> None:
        """Search from `roots`, and from all that has been found before."""
        self._waiting += [(None, ""), *((root, type(root).__name__) for root in roots)]
        opened_with = self._opened_with
        while self._waiting:
            while self._waiting:
                self._reach(*self._waiting.pop())
            for holder in self._holders:  # Code that was reached later may mention more of an earlier object.
                known = len(self.attributes), len(self._optional), len(self.variables)
                if opened_with.get(id(holder)) != known:
                    opened_with[id(holder)] = known
                    self._open(holder)

    def _is_users(self, item: Any) -> bool:
        return not is_installed(item) or package_of(item) in self._packages

    def _reach(self, value: Any, label: str) -> None:
        if isinstance(value, _LEAVES + self._leaves) or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if not value.dtype.hasobject:
                self.snapshot.add_array(value, label)
        elif isinstance(value, ctypes._SimpleCData | ctypes.Array | ctypes.Structure):  # As `multiprocessing` shares.
            self.snapshot.add_array(np.frombuffer(memoryview(value), np.uint8), label)
        elif isinstance(value, array.array | bytearray):
            self.snapshot.add_container(value, label)
        elif isinstance(value, random.SystemRandom):
            self.unseeded.append(label)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.snapshot.add_generator(value, label)
        elif isinstance(value, types.FunctionType):
            self._follow(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._waiting += [(value.__self__, label), (getattr(value, "__func__", None), label)]
        elif isinstance(value, functools.partial):
            self._waiting += [(part, label) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, type | types.ModuleType):
            if self._is_users(value):
                self._holders.append(value)
        else:
            self._reach_object(value, label)

    def _reach_object(self, value: Any, label: str) -> None:
        if isinstance(value, dict | list | set | collections.deque | tuple | frozenset):
            if not isinstance(value, tuple | frozenset):
                self.snapshot.add_container(value, label)
            if len(value) <= MOST_ITEMS:
                self._waiting += [(item, label) for item in (value.values() if isinstance(value, dict) else value)]
            if not self._is_users(type(value)):
                return
        elif isinstance(value, collections.UserDict | collections.UserList):
            self._waiting.append((value.data, label))
        elif isinstance(value, Iterator):
            self.iterators.append(label)
        if isinstance(value, Part | self._layer) and package_of(type(value)) not in _FRAMEWORKS:
            self._packages.add(package_of(type(value)))
        if not isinstance(value, self._layer) or self._enter_layer(value, label):
            self._holders.append(value)

    def _enter_layer(self, layer: Any, label: str) -> bool:
        """Reach what the framework keeps in `layer`. Returns whether its attributes are to be watched."""
        raise NotImplementedError

    def _names_in(self, code: types.CodeType) -> Names:
        return names_in(code)

    def _follow(self, function: types.FunctionType) -> None:
        names, is_users = self._names_in(function.__code__), self._is_users(function)
        if is_users:
            self.attributes |= names.attributes
            self._optional |= names.optional
            self.variables |= names.variables
            self.unseeded += [f"a generator that {function.__qualname__} makes"] * names.unseeded
            for name in sorted(names.variables - {*function.__code__.co_freevars}):
                if name in function.__globals__:
                    self._entry(function.__globals__, name, name)
            self._waiting += [(sys.modules.get(name), name) for name in sorted(names.modules)]
            self._waiting += [
                (given, function.__qualname__) for given in (function.__defaults__, function.__kwdefaults__)
            ]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in names.variables and name != "__class__" and cell != types.CellType():
                if is_users:
                    self._attribute(cell, "cell_contents", name)
                elif callable(cell.cell_contents):  # A library's decorator holds the user's function.
                    self._waiting.append((cell.cell_contents, name))

    def _open(self, holder: Any) -> None:
        """Add the attributes of `holder` that are mentioned so far."""
        if isinstance(holder, types.ModuleType):
            for name in sorted(self.attributes & vars(holder).keys()):
                self._entry(vars(holder), name, f"{holder.__name__}.{name}")
            return
        kind = holder if isinstance(holder, type) else type(holder)
        own = getattr(holder, "__dict__", None)
        own = own if type(own) is dict else None
        users = [base for base in kind.__mro__ if self._is_users(base)]
        theirs = self._theirs(holder, kind)
        if not theirs:
            self._follow_properties(kind)
        is_plain = not theirs and package_of(kind) in ("types", "argparse")
        wanted = self._mentioned(kind, theirs)
        if users or is_plain:
            wanted |= own.keys() - theirs if own and _BY_ANY_NAME & (self.variables | self.attributes) else set()
        for name in sorted(own or ()):
            if name in wanted or (name in theirs and self._is_setting(name, own[name], kind)):  # type: ignore[index]
                self._entry(own, name, f"{kind.__name__}.{name}")  # type: ignore[arg-type]
        if own is not None:
            later = (self._optional - theirs if users or is_plain else set()) | (theirs & {"current_optimizer"})
            for name in sorted(later - own.keys()):
                self._entry(own, name, f"{kind.__name__}.{name}")
        for base in users:
            self._open_class(base, holder, own, theirs)

    def _theirs(self, holder: Any, kind: type) -> frozenset[str]:
        """The attributes of `holder` that the code of fe or of the framework mentions."""
        return read_by_framework(kind) if isinstance(holder, Part) else frozenset()

    def _mentioned(self, kind: type, theirs: frozenset[str]) -> set[str]:
        """The attributes that the user's code may mean on an object of this `kind`."""
        return set(self.attributes)

    def _is_setting(self, name: str, value: Any, kind: type) -> bool:
        """Whether an attribute that a framework's code mentions is one through which a user can change a result."""
        return callable(value) if name.startswith("_") else name not in _NO_SETTINGS

    def _open_class(self, base: type, holder: Any, own: dict[str, Any] | None, theirs: frozenset[str]) -> None:
        makes = isinstance(holder, type) and not issubclass(holder, Part | self._layer)
        for name, member in list(vars(base).items()):
            special = name.startswith("__") and name.endswith("__")
            functions, label = functions_of(member), f"{base.__name__}.{name}"
            if (makes or name not in _NOT_CALLED) if special else (name in self.attributes or name in theirs):
                self._waiting += [(function, label) for function in functions]
                if special:
                    continue
                if isinstance(member, types.MemberDescriptorType):
                    self._attribute(holder, name, label)
                elif not functions and not hasattr(member, "__get__"):
                    self._attribute(base, name, label)
                if own is not None:  # The instance may come to hide what its class has.
                    self._entry(own, name, label)

    def _follow_properties(self, kind: type) -> None:
        """A library's property, such as `system.epoch_idx`, may stand for attributes with other names."""
        for base in kind.__mro__:
            for name in self.attributes & vars(base).keys():
                if isinstance(member := vars(base)[name], property) and hasattr(member.fget, "__code__"):
                    added = names_in(member.fget.__code__).attributes - self.attributes  # type: ignore[union-attr]
                    self.attributes |= added
                    self._waiting += [(None, name)] * bool(added)  # Another round is due.

    def _entry(self, namespace: dict[str, Any], name: str, label: str) -> None:
        value = namespace.get(name, MISSING)
        if self._is_new(namespace, name, value, label):
            self.snapshot.add_entry(namespace, name, label)

    def _attribute(self, holder: Any, name: str, label: str) -> None:
        if self._is_new(holder, name, getattr(holder, name, MISSING), label):
            self.snapshot.add_attribute(holder, name, label)

    def _is_new(self, holder: Any, name: str, value: Any, label: str) -> bool:
        if (id(holder), name) in self._places:
            return False
        self._places.add((id(holder), name))
        self._waiting.append((value, label))
        return True


@functools.cache
def read_by_framework(kind: type) -> frozenset[str]:
    """What the bases that are part of fe or a framework mention. Keras's `fit` never runs, so its part is left out."""
    bases = [base for base in kind.__mro__ if package_of(base) in _FRAMEWORKS and "trainer" not in base.__module__]
    return frozenset().union(*map(mentioned_by, bases))
