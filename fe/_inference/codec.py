"""Ops and their arguments as JSON, and back."""

import enum
import functools
import importlib
import inspect
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fe._core.codec import CONTAINERS, PAIRS, Codec, Fields, Kind, paths
from fe._core.errors import GraphError
from fe._core.files import as_path
from fe._core.members import attributes_of
from fe._core.modes import Phase
from fe._core.origin import Origin
from fe._core.part import Part, is_ours, made_at
from fe._inference.attributes import ABSENT, changes, class_settings, is_plain, is_tensor, put
from fe._inference.migration import arguments_of_format_1
from fe._inference.narrowing import arguments_with
from fe._plan.node import Node, resolve
from fe.backend._dispatch import framework_name, get_framework, handle_of, to_number
from fe.op._calibration import load_calibrator
from fe.op.numpyop import NumpyOp
from fe.op.numpyop._draws import seeding
from fe.op.numpyop.univariate import Calibrate
from fe.op.numpyop.univariate.label import calibrator_file
from fe.op.op import Op
from fe.op.tensorop import TensorOp
from fe.op.tensorop.meta.control import build_one
from fe.op.tensorop.model import ModelOp
from fe.schedule.schedule import Scheduler, current_value
from fe.slicer import Slicer

_PARSED = ("inputs", "outputs", "mode", "ds_id", "in_list", "out_list")
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}


class Tagged(dict[str, Any]):
    """A value that is encoded already. Its "$" says of what kind it is."""


def _is_dtype(value: Any) -> bool:
    return isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))


_KINDS = (
    *CONTAINERS,
    PAIRS,
    paths(PurePath),
    Kind(
        "objects",
        lambda value: isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "biuf",
        lambda value: {"items": np.asarray(value).tolist(), "text": value.dtype.kind != "O"},
        lambda items, text: np.array(items, None if text else object)[()],
    ),
    Kind(
        "bytes",
        lambda value: isinstance(value, bytes),
        lambda value: {"hex": value.hex()},
        lambda hex: bytes.fromhex(hex),
    ),
    Kind("ellipsis", lambda value: value is ABSENT, lambda _: {}, lambda: ABSENT),
    Kind(
        "tensor",
        is_tensor,
        lambda value: {"framework": framework_name(value), "array": to_number(value)},
        lambda framework, array: get_framework(framework).to_tensor(array),
    ),
    Kind(
        "type",
        lambda value: any(value is kind for kind in _TYPES.values()),
        lambda value: {"name": value.__name__},
        lambda name: _TYPES[name],
    ),
    Kind(
        "dtype",
        _is_dtype,
        lambda value: {"name": np.dtype(value).name, "scalar": isinstance(value, type)},
        lambda name, scalar: np.dtype(name).type if scalar else np.dtype(name),
    ),
    Kind(
        "partial",
        lambda value: isinstance(value, functools.partial),
        lambda value: {"parts": [value.func, list(value.args), value.keywords]},
        lambda parts: functools.partial(parts[0], *parts[1], **parts[2]),
    ),
)
"""The values that stand alone. The others refer to the bundle's arrays, models and files, or to code."""


def import_path(value: Any) -> str:
    """The `module:name` under which another process finds a class or function. Raises a ValueError if it cannot."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", getattr(value, "__name__", ""))
    module = "numpy" if isinstance(value, np.ufunc) and not module else module
    move = "Define it at the top level of a module that can be imported where the bundle is used"
    if name.endswith("<lambda>"):
        raise ValueError(f"a lambda cannot be stored. Write it with `def`. {move}")
    if "<locals>" in name:
        raise ValueError(f"{value.__name__} is defined inside a function, so it cannot be imported. {move}")
    if module == "__main__" or str(module).startswith("_fe_script_"):
        raise ValueError(f"{name} is defined in the running script or notebook, so it cannot be imported. {move}")
    if is_ours(value):  # By its package, so that a bundle outlives a move between fe's files.
        package = str(module).rpartition(".")[0]
        module = package if getattr(sys.modules.get(package), name, None) is value else module
    for candidate in (name, name.rpartition(".")[2]):
        if candidate and _lookup(sys.modules.get(str(module)), candidate) is value:
            return f"{module}:{candidate}"
    what = f"{name} cannot be imported by name" if name else f"a {type(value).__name__} cannot be stored"
    raise ValueError(
        f"{what}. Pass numbers, text, arrays or functions that can be imported, and make anything else inside the op"
    )


def _lookup(module: Any, name: str) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


class Encoder(Codec):
    """Turns ops into JSON.

    Args:
        phase: The phase whose ops are stored.
        models: The models that they use.
        framework: That of the Network. Without it, ops are stored as they were constructed.
        scratch: The id of an op and the name of an attribute, for each that is not to be stored.

    Attributes:
        arrays: The arrays that the JSON refers to.
        files: The files that it refers to.
        code: The import path of everything in it that fe does not define.
        layers: For each tapped layer, by id, the number of its model and its position in the stored model.
        parts: The ops and slicers, in the order in which a Decoder makes them.
        unstored: The attributes that could not be stored, each as its op's place in `parts`, its name and the cause.
    """

    def __init__(
        self,
        phase: Phase,
        models: Sequence[Any],
        framework: str | None = None,
        scratch: Collection[tuple[int, str]] = (),
    ) -> None:
        super().__init__(_KINDS)
        self._framework, self._scratch, self.models = framework, scratch, models
        self.parts: list[Part] = []
        self.unstored: list[tuple[int, str, str]] = []
        self._phase, self._models = phase, {id(model): number for number, model in enumerate(models)}
        self.arrays: dict[str, np.ndarray] = {}
        self.files: dict[str, bytes] = {}
        self.code: set[str] = set()
        self.layers: dict[int, tuple[int, int]] = {}

    def node(self, node: Node) -> dict[str, Any]:
        """An op with its place, on which its random draws depend."""
        return {"place": node.place, "op": self.part(node.op, node.label)}

    def part(self, part: Part, label: str) -> Any:
        """An op or a slicer. One that another process could not make again is refused by its `label`."""
        try:
            return self.encode(part)
        except ValueError as error:
            raise GraphError(f"Cannot export {label}: {error}.\n{made_at(part)}") from None

    def reference(self, value: Any) -> str:
        """The import path of a class or a function, which loading will have to trust."""
        self.code.add(path := import_path(value))
        return path

    def encode(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return self.tagged("import", {"path": f"{self.reference(type(value))}.{value.name}"})
        if isinstance(value, bool | int | float | str | Tagged) and not isinstance(value, np.generic):
            return value
        if isinstance(value, os.PathLike) and not isinstance(value, PurePath):
            return os.fspath(value)
        return super().encode(list(value) if isinstance(value, list | range) else value)

    def is_object(self, value: Mapping[Any, Any]) -> bool:
        return False

    def tagged(self, tag: str, fields: Fields) -> Tagged:
        return Tagged(super().tagged(tag, fields))

    def encode_other(self, value: Any) -> Tagged:
        if isinstance(value, np.ndarray | np.generic):
            self.arrays[name := str(len(self.arrays))] = np.array(value, order="C")
            return self.tagged("array", {"name": name, "scalar": isinstance(value, np.generic)})
        if id(value) in self._models:
            return self.tagged("model", {"number": self._models[id(value)]})
        if isinstance(value, Op | Slicer):
            return self._part(value)
        return self.tagged("import", {"path": self.reference(value)})

    def _part(self, part: Op | Slicer) -> Tagged:
        kind = type(part)
        changes = _swapped(part)
        made_with = arguments_with(part, **changes)
        path = import_path(kind) if is_ours(kind) else self.reference(kind)
        if isinstance(part, ModelOp) and part.intermediate_layers and _takes(kind, "intermediate_layers"):
            places = [self.layers.get(id(layer)) for layer in part.intermediate_layers]
            changes["intermediate_layers"] = [Tagged({"$": "layer", "place": place}) for place in places]
        if type(part) is Calibrate and (file := calibrator_file(part)):
            self.files[name := f"files/{len(self.files)}"] = as_path(file).read_bytes()
            changes["calibration_fn"] = Tagged({"$": "calibrator", "name": name})
        args, kwargs = arguments_with(part, **changes)
        if isinstance(part, Op) and part.__fe_spec__().body:
            args, kwargs = self._active(args, part), {name: self._active(v, part) for name, v in kwargs.items()}
        encoded = Tagged({"$": "part", "class": path, "args": self.encode(list(args))})
        encoded["kwargs"] = {name: self.encode(value) for name, value in kwargs.items()}
        encoded["state"] = self.encode(part.state_dict())
        encoded["attributes"] = list(self._attributes(part, *made_with)) if self._framework else []
        self.parts.append(part)
        return encoded

    def _attributes(self, part: Part, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[list[Any]]:
        """Pairs of a path and a value, which bring a new op to where `part` is."""
        with seeding():
            twin = type(part)(*args, **kwargs)
            if isinstance(twin, TensorOp) and self._framework:
                build_one(twin, self._framework, get_framework(self._framework).device)
            twin.load_state_dict(part.state_dict())
        ours, made = is_ours(type(part)), attributes_of(twin)
        now, given = {**class_settings(part), **attributes_of(part)}, {id(value) for value in (*args, *kwargs.values())}
        for name in {**made, **now}:
            value, old = now.get(name, ABSENT), made.get(name, ABSENT)
            is_cache = ours and name[0] == "_" and (old is None or old is ABSENT or not is_plain(value))
            if is_cache or (id(part), name) in self._scratch:
                continue
            if not ours and is_plain(value) and id(value) not in given and name not in _PARSED:
                old = ABSENT  # Its constructor may have taken it from a file or a global, which can change.
            try:
                found = list(changes(value, old, [["attribute", name]], self.encode, self.models))
                if ours and any(len(path) > 1 for path, _ in found):
                    raise ValueError("it cannot be stored apart from the arguments that made it")
                yield from [[self.encode(path), encoded] for path, encoded in found]
            except ValueError as error:
                self.unstored.append((len(self.parts), name, str(error)))

    def _active(self, value: Any, holder: Op) -> Any:
        """An argument of a control op, with an idle op in the place of each that does not run in this phase."""
        if type(value) in (list, tuple):
            return [self._active(item, holder) for item in value]
        if not isinstance(value, Scheduler | Op):
            return value
        op = current_value(value, self._phase.epoch)
        if isinstance(op, list | tuple):
            return self._active(op, holder)
        idle = TensorOp(mode="train") if isinstance(holder, TensorOp) else NumpyOp(mode="train")
        return op if resolve([op], self._phase, "") else idle


def _swapped(part: Part) -> dict[str, Any]:
    """The functions and models that have taken the place of a built-in op's arguments of the same name."""
    names = inspect.signature(type(part)).parameters if is_ours(type(part)) else ()
    return {name: vars(part)[name] for name in ("fn", "model") if name in names and callable(vars(part).get(name))}


def _takes(kind: type, name: str) -> bool:
    return name in inspect.signature(kind).parameters


class UntrustedCode(Exception):
    """A bundle refers to code outside fe, by this import path."""


class Decoder(Codec):
    """Makes ops from what an Encoder wrote.

    Attributes:
        models: The loaded models, which must be set before any op that uses one is decoded.
        parts: The ops and slicers that it has made.
    """

    def __init__(
        self, phase: Phase, arrays: Mapping[str, np.ndarray], files: Mapping[str, bytes], trust: bool, version: int
    ) -> None:
        super().__init__(_KINDS)
        self._format = version
        self.parts: list[Part] = []
        self._attributes: list[tuple[Part, Any, Any]] = []
        self._phase, self._arrays, self._files, self._trust = phase, arrays, files, trust
        self.models: list[Any] = []

    def node(self, encoded: Mapping[str, Any]) -> Node[Any]:
        """An op at its place, of whichever class the bundle names."""
        op, place = self.decode(encoded["op"]), encoded["place"]
        return Node(op, place, resolve(op.__fe_spec__().body, self._phase, f"{place}."))

    def restore_attributes(self) -> None:
        """Give each op the attributes that it had. TensorOps must have been built, which may make some of them."""
        for part, path, value in self._attributes:
            put(part, path, value)

    def reference(self, path: str) -> Any:
        """The class or function at an import path."""
        if not self._trust:
            raise UntrustedCode(path)
        return _import(path)

    def decode(self, stored: Any) -> Any:
        match stored:
            case {"$": "array", "name": name, "scalar": scalar}:
                array = np.array(self._arrays[name])
                return array[()] if scalar else array
            case {"$": "model", "number": number}:
                return self.models[number]
            case {"$": "layer", "place": [number, position]}:
                return list(handle_of(self.models[number]).layers().values())[position]
            case {"$": "calibrator", "name": name}:
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "calibrator").write_bytes(self._files[name])
                    return load_calibrator(Path(folder, "calibrator"))
            case {"$": "import", "path": path}:
                return self.reference(path)
            case {"$": "part"}:
                return self._part(stored)
        return super().decode(stored)

    def _part(self, value: Mapping[str, Any]) -> Op | Slicer:
        path = value["class"]
        kind = _import(path) if path.startswith(("fe.op.", "fe.slicer.", "fe.slicer:")) else self.reference(path)
        if not (isinstance(kind, type) and issubclass(kind, Op | Slicer)):
            raise ValueError(f"{path} is not an op")
        args, kwargs = self.decode(value["args"]), {name: self.decode(item) for name, item in value["kwargs"].items()}
        part = kind(*args, **(arguments_of_format_1(kind, args, kwargs) if self._format == 1 else kwargs))
        part.load_state_dict(self.decode(value["state"]))
        for steps, item in self.decode(value.get("attributes", [])):
            if len(steps) > 1 and is_ours(kind):
                raise ValueError(f"it reaches into the attribute {steps[0][1]!r} of {path}")
            self._attributes.append((part, steps, item))
            if len(steps) == 1 and not is_tensor(item):  # Keys and modes count before the op is built.
                put(part, steps, item)
        self.parts.append(part)
        part.__fe_origin__ = Origin("the export of the bundle", 0)
        return part


def _import(path: str) -> Any:
    module, _, name = path.partition(":")
    found = _lookup(importlib.import_module(module), name)
    if found is None:
        raise ImportError(f"the module {module} has no {name}", name=module)
    return found
