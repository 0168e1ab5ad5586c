"""Put back what a dry run does to the attributes of objects, whether it rebinds, adds or changes them in place."""

import collections
import functools
import io
import itertools
import queue
import random
import socket
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._core.members import (
    attributes_of,
    items_in,
    methods_from,
    package_of,
    put_attributes,
    put_items,
    same_items,
    set_attribute,
)
from fe._core.part import Part

MOST_BYTES = 1 << 29
"""How much is copied of arrays and tensors, the smallest first. The others must not be written to."""
_MOST_ITEMS = 10_000
"""A longer container is put back, but not the insides of its items."""
_MOST_OBJECTS = 200_000

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LIBRARIES = ("torch", "keras", "tensorflow")
_OUTSIDE = (io.IOBase, threading.Thread, socket.socket, queue.Queue)
"""What acts outside the process or on its own. An installed library's object that holds one cannot be wound back."""
_ON_MODELS = frozenset({"optimizer", "current_optimizer", "fe_input_spec"})
_TOO_BIG = 'A dry run cannot undo a write to so large an array. Write to it only `if not state["warmup"]`.'


@contextmanager
def attributes_kept(objects: Iterable[Any], ignored: Iterable[Any] = ()) -> Iterator[None]:
    """After the block, `objects` and what their attributes lead to are as they were, with the same identities.

    That covers containers, arrays, tensors, variables, random generators, iterators, layers and helper objects. An
    object that makes layers or weights during the block keeps its new attributes, since it has built itself.

    Args:
        objects: Ops, layers or any other objects.
        ignored: What the caller puts back itself, such as a model's weights.
    """
    with ExitStack() as undo:
        walk = _Walk(undo, ignored)
        walk.run(objects)
        undo.callback(walk.find_builders)
        yield


class _Walk:
    """Goes through objects, the nearest first, and adds to `undo` what puts each back."""

    def __init__(self, undo: ExitStack, ignored: Iterable[Any]) -> None:
        self._undo = undo
        self._seen = {id(value): value for value in ignored}
        self._waiting: collections.deque[tuple[Any, Any]] = collections.deque()
        """Each value with its owner: the nearest object of the user's that leads to it."""
        self._holders: list[tuple[Any, Any, Callable[[], Iterable[Any]], list[Any]]] = []
        self._builders: set[int] = set()
        self._arrays: list[Any] = []

    def run(self, objects: Iterable[Any]) -> None:
        self._waiting.extend((value, value) for value in objects)
        for _ in range(_MOST_OBJECTS):
            if not self._waiting:
                break
            value, owner = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, owner)
        room = MOST_BYTES
        large = []
        for array in sorted(self._arrays, key=_size):
            room -= _size(array)
            if room >= 0:
                self._undo.enter_context(_copied(array))
            else:
                large.append(array)
        # Views come first, so that they are released last: NumPy unlocks none whose base is locked.
        for array in sorted(large, key=lambda array: getattr(array, "base", None) is None):
            self._undo.enter_context(_guarded(array))

    def find_builders(self) -> None:
        """Note what has gained a layer or a weight, and its owner."""
        for holder, owner, read, before in self._holders:
            if not same_items(now := list(read()), before) and any(map(self._is_new_layer, now)):
                self._builders.update((id(holder), id(owner)))

    def _is_new_layer(self, value: Any, depth: int = 3) -> bool:
        if type(value) in _ATOMS or id(value) in self._seen:
            return False
        if _is_layer(value) or _is_variable(value) or "torch.Parameter" in _classes(value):
            return True
        if isinstance(value, dict | list | tuple):
            inner = value.values() if isinstance(value, dict) else value
        else:
            inner = _attributes(value).values() if _is_helper(value) else ()
        return depth > 0 and any(self._is_new_layer(item, depth - 1) for item in itertools.islice(inner, _MOST_ITEMS))

    def _visit(self, value: Any, owner: Any) -> None:
        ancestry = _classes(value)
        if isinstance(value, dict | list | set | bytearray | collections.deque):
            self._keep_items(value, owner)
        elif isinstance(value, tuple):
            self._follow(value, owner)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append(value)
        elif "torch.Tensor" in ancestry:
            if _is_dense(value):
                self._arrays.append(value)
        elif _is_variable(value):
            self._arrays.append(value)
        elif restore := _generator_kept(value):
            self._undo.callback(restore)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._follow([value.__self__], owner)
        elif isinstance(value, functools.partial):
            self._follow([value.func, *value.args, *value.keywords.values()], owner)
        elif "tensorflow.Generator" in ancestry:
            self._follow([value.state], owner)
        elif _is_layer(value) or _is_helper(value):
            if "keras.KerasSaveable" in ancestry:
                self._follow(getattr(value, "variables", ()), owner)
            if not _awaits_build(value):
                self._keep_attributes(value, owner if package_of(type(value)) in _LIBRARIES else value)

    def _follow(self, values: Any, owner: Any) -> None:
        if len(values) <= _MOST_ITEMS:
            self._waiting.extend((value, owner) for value in values if type(value) not in _ATOMS)

    def _keep_items(self, container: Any, owner: Any) -> None:
        def restore() -> None:
            if id(container) not in self._builders:
                put_items(container, saved)

        def read() -> Iterable[Any]:
            return container.values() if isinstance(container, dict) else container

        saved = items_in(container)
        items = list(saved.values()) if isinstance(saved, dict) else saved
        self._holders.append((container, owner, read, items))
        self._undo.callback(restore)
        self._follow(items, owner)

    def _keep_attributes(self, value: Any, owner: Any) -> None:
        kind: type = type(value)
        before = _attributes(value)
        iterators = {name: _Replayable(item) for name, item in before.items() if _is_iterator(item)}

        def restore() -> None:
            wanted = _attributes(value) if id(value) in self._builders else dict(before)
            for name, item in iterators.items():
                if id(value) not in self._builders or wanted.get(name) is item:
                    wanted[name] = item.rewound()
            put_attributes(value, wanted, _foreign(kind))

        self._holders.append((value, owner, lambda: _attributes(value).values(), list(before.values())))
        self._undo.callback(restore)
        for name, item in iterators.items():
            set_attribute(value, name, item)
        self._follow(before.values(), owner)


class _Replayable:
    """Stands in for an iterator, and remembers the items that it gave."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._taken: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._taken.append(next(self._iterator))
        return self._taken[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)

    def rewound(self) -> Iterator[Any]:
        return itertools.chain(self._taken, self._iterator) if self._taken else self._iterator


# What a value is. Classes are told by name, so that no framework is imported.


@functools.lru_cache(maxsize=1024)
def _ancestry(kind: type) -> frozenset[str]:
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in kind.__mro__)


def _classes(value: Any) -> frozenset[str]:
    """The names of the classes of `value`, each after its library, as in "torch.Tensor"."""
    kind: type = type(value)
    return _ancestry(kind)


def _is_layer(value: Any) -> bool:
    return not _classes(value).isdisjoint(("torch.Module", "keras.Layer", "keras.Metric", "tensorflow.Module"))


def _is_variable(value: Any) -> bool:
    return not _classes(value).isdisjoint(("keras.Variable", "tensorflow.Variable"))


def _is_dense(tensor: Any) -> bool:
    plain = type(tensor).__name__ in ("Tensor", "Parameter") and str(tensor.layout) == "torch.strided"
    return plain and tensor.is_leaf and not (tensor.is_meta or tensor.is_nested or tensor.is_inference())


def _is_iterator(value: Any) -> bool:
    return type(value) is _Replayable or (
        isinstance(value, Iterator) and package_of(type(value)) in ("builtins", "itertools")
    )


def _is_helper(value: Any) -> bool:
    """Whether `value` is an object whose state lies in its attributes."""
    home = package_of(type(value))
    if isinstance(value, Part | types.SimpleNamespace) or "keras.SeedGenerator" in _classes(value):
        return True
    if isinstance(value, (type, types.ModuleType, *_OUTSIDE)) or home in ("fe", "numpy", *_LIBRARIES):
        return False
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    if home in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix)):
        return home in ("collections", "argparse")
    return "-packages" not in file or not any(isinstance(item, _OUTSIDE) for item in _attributes(value).values())


def _awaits_build(layer: Any) -> bool:
    """Whether the framework will still have `layer` make its weights, and the attributes that go with them."""
    ancestry = _classes(layer)
    if "keras.Layer" in ancestry:
        return not layer.built and not getattr(type(layer).build, "_is_default", False)
    # One that took its weights from a file still changes its class, and drops its hooks, when it is first called.
    return "torch.LazyModuleMixin" in ancestry and bool(layer.cls_to_become or layer.has_uninitialized_params())


# Attributes


@functools.lru_cache(maxsize=1024)
def _foreign(kind: type) -> frozenset[str]:
    """The attributes that fe, Keras and TensorFlow keep on an object for themselves."""
    functions = methods_from(kind, ("fe", "keras", "tensorflow"))
    names = {name for function in functions for name in function.__code__.co_names if name[0] == "_"}
    if "keras.Layer" in _ancestry(kind):
        return frozenset({*names, *_ON_MODELS, "built"})
    return frozenset(names) | _ON_MODELS if "torch.Module" in _ancestry(kind) else frozenset(names)


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    return attributes_of(value, _foreign(kind))


def _generator_kept(value: Any) -> Callable[[], Any] | None:
    """If `value` is a random generator, the function that puts it back as it is now."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if "torch.Generator" in _classes(value):
        return functools.partial(value.set_state, value.get_state())
    return None


# Arrays, tensors and variables


def _size(array: Any) -> int:
    """The bytes that a copy takes. TensorFlow copies a variable only when it is written to."""
    return 0 if _is_variable(array) else int(array.nbytes)


@contextmanager
def _copied(array: Any) -> Iterator[None]:
    with ExitStack() as undo:
        if _is_variable(array):
            variable = array.value if "keras.Variable" in _classes(array) else array
            undo.callback(variable.assign, variable.read_value())
        elif isinstance(array, np.ndarray):
            undo.callback(_refill_array, array, array.copy())
        else:
            undo.callback(_refill_tensor, array, array.detach().clone())
        yield


def _refill_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.flags.writeable and array.shape == saved.shape:
        array[...] = saved


def _refill_tensor(tensor: Any, saved: Any) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
        tensor.data = saved
    elif 0 not in tensor.stride() and not tensor.equal(saved):  # An expanded tensor cannot be written to.
        tensor.data.copy_(saved)


@contextmanager
def _guarded(array: Any) -> Iterator[None]:
    """Refuse a write to an array that is too large to copy."""
    if not isinstance(array, np.ndarray):
        version = array._version
        yield
        if array._version != version:
            raise GraphError(f"An op or a model wrote to a tensor of shape {tuple(array.shape)}. {_TOO_BIG}")
        return
    if not isinstance(array.base, np.ndarray | None):  # Memory that NumPy does not own may not be unlocked again.
        yield
        return
    array.flags.writeable = False
    try:
        yield
    except ValueError as error:
        if "read-only" in str(error):
            error.add_note(_TOO_BIG)
        raise
    finally:
        array.flags.writeable = True
