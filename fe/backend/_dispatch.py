"""Choose the backend from the model or tensor at hand, without importing a framework that is not in use."""

import functools
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from fe._core.errors import GraphError
from fe._core.imports import require
from fe._core.nest import leaves

if TYPE_CHECKING:
    from fe.backend._framework import Framework
    from fe.backend._handle import ModelHandle

MODULES = {"torch": "torch", "tf": "tensorflow"}
"""Each framework's name in fe, and the name of its module, of its extra and of its folder here."""

MASK = "_keras_mask"
"""The attribute of a tensor that holds its Keras mask. Users' ops read and set it too."""

_OWNERS = {"torch": "torch", "tensorflow": "tf", "keras": "tf"}


@functools.lru_cache(maxsize=512)
def _owner(kind: type) -> str | None:
    for base in kind.__mro__:
        if owner := _OWNERS.get(str(base.__module__).partition(".")[0]):
            return owner
    return None


def framework_name(*values: Any) -> str | None:
    """Which framework, "torch" or "tf", the first tensor or model among `values` belongs to. None if there is none."""
    for value in values:
        if owner := _owner(type(value)):  # type: ignore[arg-type]
            return owner
    return next(filter(None, (_owner(type(leaf)) for leaf in leaves(values))), None)  # type: ignore[arg-type]


def backend_module(name: str, module: str) -> Any:
    """Import `module` from the folder of the framework `name`."""
    require(MODULES[name], MODULES[name], "This")
    return importlib.import_module(f"fe.backend._{MODULES[name]}.{module}")


@functools.cache
def get_framework(name: str) -> "Framework":
    """The framework called "torch" or "tf"."""
    return backend_module(name, "framework").FRAMEWORK


def loaded_frameworks() -> list["Framework"]:
    """The frameworks that this process has imported."""
    return [get_framework(name) for name, module in MODULES.items() if sys.modules.get(module)]


def handle_of(model: Any) -> "ModelHandle":
    """The framework-neutral view of a torch Module or a Keras Model."""
    name = framework_name(model)
    if name is None or not get_framework(name).is_model(model):
        raise TypeError(f"Expected a torch.nn.Module or a keras.Model, as fe.build returns, but got {model!r}.")
    return get_framework(name).handle(model)


def to_number(data: Any) -> np.ndarray:
    """A tensor of either framework, or anything that NumPy reads, as a NumPy array. bfloat16 becomes float32."""
    if isinstance(data, np.ndarray):
        return data
    if name := _owner(type(data)):  # type: ignore[arg-type]
        return get_framework(name).to_numpy(data)
    if isinstance(data, list | tuple) and framework_name(data):
        return np.array([to_number(item) for item in data])
    return np.asarray(data)


def is_distributed(value: Any) -> bool:
    """Whether `value` is a torch DTensor, of which each worker holds a part."""
    return type(value).__name__ == "DTensor"


def local_part(value: Any) -> Any:
    """This worker's part of a DTensor. Anything else as it is."""
    return value.detach().to_local() if is_distributed(value) else value


def to_state(tensor: Any) -> Any:
    """A copy of `tensor` for a `state_dict`: a NumPy array, unless it is a DTensor."""
    return tensor.detach().clone() if is_distributed(tensor) else np.array(to_number(tensor))


def mask_of(value: Any) -> Any:
    """The mask that Keras has attached to a model's output, True where a position counts. None if there is none."""
    if getattr(value, "_lost_mask", None) is not None:
        raise GraphError(
            "An op has cut or flattened a model's output that has a Keras mask, so its padding would be scored. In "
            "that op, do the same to the input's `_keras_mask` and set the result as the output's `_keras_mask`, or "
            "set that to None if every position counts."
        )
    return getattr(value, MASK, None)


def has_mask(value: Any) -> bool:
    return getattr(value, MASK, None) is not None


def set_mask(tensor: Any, mask: Any) -> Any:
    """`tensor`, with `mask` attached as Keras does it."""
    setattr(tensor, MASK, mask)
    return tensor


def default_framework(*values: Any) -> "Framework":
    """The framework of `values`. Failing that, one that is imported, or else installed; torch before TensorFlow."""
    if name := framework_name(*values):
        return get_framework(name)
    imported = (name for name, module in MODULES.items() if sys.modules.get(module))
    installed = (name for name, module in MODULES.items() if importlib.util.find_spec(module))
    return get_framework(next(imported, None) or next(installed, "torch"))
