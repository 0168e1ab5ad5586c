"""Keep a record beside a model, for exactly as long as the model lives."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Record = TypeVar("Record")

_ANCHORS = {"torch": "_state_dict_pre_hooks", "tf": "_tracker"}
"""An attribute of every model that is never replaced, and whose value takes attributes of its own."""

records: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""The models that exist, oldest first, each with a weak proxy of its record."""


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
