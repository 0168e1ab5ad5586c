"""Find the random generators that users' ops and data sets hold, and seed them for each sample."""

import functools
import hashlib
import inspect
import itertools
import random
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from fe._core.origin import installed_folders
from fe._core.seeds import derive

_DEPTH = 32
_HEAD = 100
"""A list or dict whose first items, this many, hold no generator is taken for data, and the rest is not searched."""

_ATOMS = (type(None), int, float, complex, str, bytes, range, np.ndarray, np.generic, set, frozenset)
_CLOSED = ("fe.", "keras.", "tensorflow.", "logging.", "threading.", "pathlib.", "unittest.")
_OPEN = ("fe.op.", "fe.dataset.")
_SELF_SEEDING = ("fe.op.numpyop._albumentations.", "fe.dataset._stream.")
"""Objects from the closed modules are not searched, but for fe's ops and data sets that do not seed what they hold."""

Salts = dict[str, int]
"""For each generator of one holder, by the path that leads to it, a number that sets its draws apart from others'."""


class OwnGenerator:
    """A generator of NumPy, `random` or torch, with the salt that goes into each of its seeds."""

    def __init__(self, generator: Any, salt: int = 0) -> None:
        self.generator = generator
        self.salt = salt

    def seed(self, key: int) -> None:
        """Seed it for the sample named by `key`."""
        generator, key = self.generator, key ^ self.salt
        if type(generator) is np.random.PCG64:  # NumPy's default, for which this is ten times as quick.
            state: Any = {"state": key * 0xDA942042E4DD58B5_9E3779B97F4A7C15 % 2**128, "inc": key << 1 | 1}
            generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(key).state
        elif isinstance(generator, np.random.RandomState):
            if isinstance(bits := generator._bit_generator, np.random.MT19937):
                generator.seed(divmod(key, 2**32))
            else:
                generator.set_state({**type(bits)(key).state, "has_gauss": 0, "gauss": 0.0})
        elif isinstance(generator, random.Random):
            generator.seed(key)
        else:
            generator.manual_seed(key)

    def get_state(self) -> Any:
        """What `set_state` takes."""
        generator = self.generator
        if isinstance(generator, np.random.BitGenerator):
            return generator.state
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()

    def set_state(self, state: Any) -> None:
        """Go back to what `get_state` returned."""
        generator = self.generator
        if isinstance(generator, np.random.BitGenerator):
            generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)

    def digest(self) -> int:
        """A number that is the same for generators in the same state."""
        return int.from_bytes(hashlib.blake2b(_to_bytes(self.get_state()), digest_size=8).digest(), "little")

    def is_unseeded(self) -> bool:
        """Whether it is known to have started from the system's 128 bits of entropy, which differ in each process."""
        sequence = getattr(getattr(self.generator, "_bit_generator", self.generator), "seed_seq", None)
        return isinstance(entropy := getattr(sequence, "entropy", None), int) and entropy >= 2**64


def _to_bytes(state: Any) -> bytes:
    if isinstance(state, dict):
        return b"".join(map(_to_bytes, state.values()))
    return np.asarray(state).tobytes() if hasattr(state, "shape") else repr(state).encode()


def salts_of(holders: Mapping[str, Any], known: Salts) -> dict[str, Salts]:
    """The salts of each named holder that has generators.

    A salt comes from the generator's state, so that equal seeds give equal draws, and other seeds other draws. In a
    holder with an unseeded generator, which may have seeded the rest, it comes from the generator's place instead.

    Args:
        holders: Ops and data sets, by name.
        known: The salts that were settled before, to which new ones are added. So a later draw changes none.
    """
    found = {name: own for name, holder in holders.items() if (own := generators_of(holder))}
    twins: dict[int, list[tuple[str, bool]]] = {}
    for name, own in found.items():
        unseeded = any(item.is_unseeded() for item in own.values())
        for path, item in own.items():
            twins.setdefault(item.digest(), []).append((name + path, unseeded))
    for digest, members in twins.items():
        places = [place for place, _ in members]
        fresh = derive(places[0]) if any(unseeded for _, unseeded in members) else digest
        salt = next((known[place] for place in places if place in known), fresh >> 1)
        for place in places:
            known.setdefault(place, salt)
    uses: Counter[int] = Counter()
    salts: dict[str, Salts] = {name: {} for name in found}
    for name, own in found.items():
        for path, item in own.items():  # Holders that share one generator must not repeat each other's draws.
            salts[name][path] = derive(known[name + path], uses[id(item.generator)])
            uses[id(item.generator)] += 1
    return salts


def generators_of(holder: Any, salts: Salts | None = None) -> dict[str, OwnGenerator]:
    """The generators that `holder` can draw from, but for the global ones, each by the first path that leads to it."""
    search = _Search()
    search.visit(holder, "", 0)
    return {path: OwnGenerator(item, (salts or {}).get(path, derive(path))) for path, item in search.found.values()}


class _Search:
    """A walk through attributes, containers, closures, and the globals that the user's own functions name."""

    def __init__(self) -> None:
        self.found: dict[int, tuple[str, Any]] = {}
        self._seen: dict[int, Any] = {}
        self._members: dict[type, dict[str, Any]] = {}
        torch = sys.modules.get("torch")
        self._kinds: tuple[type, ...] = (np.random.BitGenerator, np.random.RandomState, random.Random)
        self._kinds += (torch.Generator,) if torch else ()
        self._atoms: tuple[type, ...] = (*_ATOMS, random.SystemRandom, *([torch.Tensor] if torch else []))
        if fsspec := sys.modules.get("fsspec"):  # Its connections lead to an event loop, and draw nothing for a run.
            self._atoms += (fsspec.AbstractFileSystem,)
        for shared in (random._inst, np.random.mtrand._rand, getattr(torch, "default_generator", None)):  # type: ignore[attr-defined]
            self._seen[id(shared)] = shared

    def visit(self, value: Any, path: str, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, self._atoms) or id(value) in self._seen or depth > _DEPTH:
            return
        self._seen[id(value)] = value
        if issubclass(kind, np.random.Generator):
            self.visit(value.bit_generator, path, depth)
        elif issubclass(kind, self._kinds):
            self.found[id(value)] = path, value
        else:
            if issubclass(kind, dict | list | tuple | deque):
                self._visit_items(value, path, depth)
            for name, inner in self._attributes(value):
                self.visit(inner, f"{path}.{name}", depth + 1)

    def _visit_items(self, container: Any, path: str, depth: int) -> None:
        before = len(self.found)
        items = dict.values(container) if isinstance(container, dict) else container
        for number, item in enumerate(list(itertools.islice(items, _HEAD))):
            if not issubclass(type(item), self._atoms):
                self.visit(item, f"{path}[{number}]", depth + 1)
        if len(self.found) > before:
            for number, item in enumerate(list(itertools.islice(items, _HEAD, None)), _HEAD):
                self.visit(item, f"{path}[{number}]", depth + 1)

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if kind is FunctionType:
            yield from _named_by(value)
        elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property):
            yield from ((name, getattr(value, name, None)) for name in ("__self__", "__func__", "fget"))
        elif issubclass(kind, functools.partial):
            yield from ((name, getattr(value, name)) for name in ("func", "args", "keywords"))
        elif issubclass(kind, type):
            if not _is_installed(sys.modules.get(value.__module__)):
                yield from self._members_of(value).items()
        elif kind.__module__ != "builtins" and _is_searched(kind):
            try:
                own = object.__getattribute__(value, "__dict__")
            except AttributeError:
                own = {}
            yield from (
                (name, own[name]) for name in sorted(own, key=str) if name not in ("__fe_origin__", "__fe_arguments__")
            )
            for name, member in self._members_of(kind).items():
                if isinstance(member, MemberDescriptorType):
                    try:
                        yield name, member.__get__(value)
                    except AttributeError:  # The slot is empty.
                        continue
                elif name not in own:
                    yield name, member

    def _members_of(self, kind: type) -> dict[str, Any]:
        """The slots and generators of a class and its bases, and all else that the user's own classes define."""
        if kind not in self._members:
            members: dict[str, Any] = {}
            for number, base in enumerate(kind.__mro__[:-1]):
                users = not _is_installed(sys.modules.get(base.__module__))
                for name, member in sorted(vars(base).items()):
                    if isinstance(member, FunctionType):
                        if users and name != "__init__":
                            members[f"{name}@{number}"] = member
                    elif name[:2] != "__" and (
                        users or issubclass(type(member), (MemberDescriptorType, np.random.Generator, *self._kinds))
                    ):
                        members.setdefault(name, member)
            self._members[kind] = members
        return self._members[kind]


def _named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function holds: its closure, defaults and attributes, and, unless it is a library's, its globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The cell is empty.
            continue
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__), *vars(function).items())
    if _is_installed(sys.modules.get(function.__globals__.get("__name__", ""))):
        return
    names = sorted(_names_in(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        if not inspect.ismodule(value):
            yield name, value
        elif not _is_installed(value):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_searched(kind: type) -> bool:
    module = f"{kind.__module__}."
    if issubclass(kind, ModuleType) or module.startswith(_SELF_SEEDING):
        return False
    return module.startswith(_OPEN) or not module.startswith(_CLOSED)


def _is_installed(module: ModuleType | None) -> bool:
    """Whether a module is fe's, Python's or a library's, and not the user's own."""
    if module is None or module.__name__ == "__main__":
        return False
    package = module.__name__.partition(".")[0]
    if package == "fe" or package in sys.builtin_module_names:
        return True
    return str(vars(module).get("__file__")).startswith(installed_folders())
