"""The tensors of a state that several workers hold, and that each writes a part of."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fe._core.files import local_copy
from fe._core.nest import leaves
from fe._state.codec import Stored
from fe._state.storage import Storage
from fe.backend._dispatch import backend_module, is_distributed
from fe.backend._framework import Tensor


def replaced(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """`value` with `change` applied to each leaf and its path. Containers keep their classes."""
    if isinstance(value, dict):
        twin = copy.copy(value)
        dict.update(twin, {key: replaced(item, change, f"{path}/{key}") for key, item in value.items()})
        return twin
    if type(value) in (list, tuple):
        return type(value)(replaced(item, change, f"{path}/{at}") for at, item in enumerate(value))
    return change(path, value)


def holds_shards(state: Any) -> bool:
    """Whether any tensor in `state` is sharded over the workers."""
    return any(map(is_distributed, leaves(state)))


@dataclass
class Spread:
    """Tensors that have been taken out of a state, and that the workers write together.

    Attributes:
        channel: A group of the same workers that no other thread uses.
    """

    tensors: dict[str, Tensor]
    channel: Any

    def take(self, name: str, state: Any, is_replicated: Callable[[str, Any], bool]) -> Any:
        """The `state` of the part `name`, with a `Stored` for each tensor that is sharded or `is_replicated`."""
        parts = backend_module("torch", "parts")

        def take(path: str, leaf: Any) -> Any:
            if not (is_distributed(leaf) or is_replicated(path, leaf)):
                return leaf
            self.tensors[path] = parts.staged(leaf)
            return Stored(path)

        return replaced(state, take, name)

    def write(self, files: Storage, folder: str) -> dict[str, Any]:
        """Write this worker's file. Rank 0 gets the index of all."""
        parts = backend_module("torch", "parts")
        return parts.save(self.tensors, lambda name, fill: files.write_with(f"{folder}/{name}", fill), self.channel)


def filled(state: Any, index: Mapping[str, Any], files: Storage, folder: str, as_shards: bool) -> Any:
    """`state` with the tensor of each `Stored`: whole, or `as_shards` only this worker's part."""
    names = {leaf.name for leaf in leaves(state) if isinstance(leaf, Stored)}
    if not names:
        return state
    load = functools.partial(backend_module("torch", "parts").load, index, names if as_shards else set(), names)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        tensors = load(lambda name: local_copy(files.root / folder / name))
    return replaced(state, lambda _, leaf: tensors[leaf.name] if isinstance(leaf, Stored) else leaf)
