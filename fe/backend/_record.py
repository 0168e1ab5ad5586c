"""The record that fe keeps beside a model, for exactly as long as the model lives."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from fe.backend._framework import Framework, Slot, Tuning

if TYPE_CHECKING:
    from fe.backend._placement import Placement

Record = TypeVar("Record")

_ANCHORS = {"torch": "_state_dict_pre_hooks", "tf": "_tracker"}
"""An attribute of every model that is never replaced, and whose value takes attributes of its own."""

records: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""The models that exist, oldest first, each with a weak proxy of its record."""


@dataclass
class ModelRecord:
    """What fe knows of a model that is not one of the model's attributes."""

    updates: Slot
    """How many times an optimizer has changed the weights."""
    framework: Framework
    model_fn: Callable[[], Any] | None = None
    optimizer_fn: Any = None
    position: int = 0
    """Which of the models that `model_fn` returns this one is."""
    precision: str | None = None
    """Under mixed precision, "float16" or "bfloat16"."""
    scaler: Any = None
    """The LossScaler, under float16."""
    placement: "Placement | None" = None
    """During a run, what its strategy has given the model."""
    shards: Any = None
    """While fe has sharded the model, what makes it an ordinary one again."""
    views: int = 0
    """Goes up each time that sharding exchanges the objects which are its weights."""
    is_offloaded: bool = False
    """Whether sharding has left the state of its optimizers on the host."""
    held: list[Any] = field(default_factory=list)
    """Weak references to the layers whose batch-norm statistics must not move."""
    held_flags: set[int] = field(default_factory=set)
    """The places in `trainable_flags` that are off only because a Freeze holds them."""
    named: bool = False
    """Whether the user chose its name."""
    built_mark: str | None = None
    """The `mark` of its weights as `model_fn` made them."""
    loaded_mark: str | None = None
    """That of the weights which were last loaded from a file."""
    loaded_from: str | None = None
    """That file."""
    trained_mark: str | None = None
    """The `mark` of the weights that the latest `fit` left, or that were taken from its checkpoint."""
    base: Any = None
    """Of a model with peft's adapters, the `frozen.Base` that `model_fn` made."""
    called: bool = False
    users: int = 0
    """How many runs and steps are using the model. A trace may start one within another."""
    offered: tuple[str, ...] = ()
    """On torch, the names of the weights that `optimizer_fn` was given."""
    revision: int = 0
    """Goes up with each change that a compiled step would miss."""
    tuning: Tuning = field(default_factory=Tuning)
    """That of the Network which runs the model."""
    compiled_alone: bool = False
    """Whether `torch.compile` runs it, as under `compile=True` on several workers."""
    channels_last: bool | None = None
    """On torch, whether the model takes channels-last images. None until it has been tried."""
    endings: dict[bool, Any] = field(default_factory=dict)
    """On torch under mixed precision, the activations that the model ends in, by whether it is training."""
    training: bool | None = None
    """Whether `begin` last put the model into train mode. None if a call has changed the mode since."""
    optimizer_mode: tuple[int, bool] | None = None
    """The place in `optimizers` of the last whose own `train` or `eval` was called, and whether it was `train`."""
    kept_in_eval: dict[str, list[str]] = field(default_factory=dict)
    """On torch, the frozen modules that the user has put into eval mode, each with those of its modules that are so."""


class _Owned(dict[int, Any]):
    """Records by the id of their model, since shallow copies share an anchor. A deep copy or a pickle has none."""

    def __reduce__(self) -> Any:
        return tuple, ()


def record_of(model: Any, framework: str, make: Callable[[], Record]) -> Record:
    """The record of `model`, which `make` gives the first time.

    The model itself owns it. A record may lead back to its model, as through `model_fn=lambda: net`, so in a global
    table it would keep that model for ever.
    """
    anchor = vars(getattr(model, _ANCHORS[framework]))
    if model not in records:
        if not isinstance(anchor.get("fe_records"), _Owned):
            anchor["fe_records"] = _Owned()
        record = anchor["fe_records"][id(model)] = make()
        records[model] = weakref.proxy(record)
    return anchor["fe_records"][id(model)]
