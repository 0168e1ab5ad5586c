"""Walk values nested in lists, tuples, sets and dicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_CONTAINERS = (list, tuple, set, frozenset)


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """`value` with the same nesting, and `fn` applied to each leaf."""
    if isinstance(value, _CONTAINERS):
        items = [map_leaves(fn, item) for item in value]
        return type(value)(*items) if hasattr(value, "_asdict") else type(value)(items)
    if isinstance(value, Mapping):
        return {key: map_leaves(fn, item) for key, item in value.items()}
    return fn(value)


def leaves(value: Any) -> Iterator[Any]:
    """The leaves of `value`, in the order that `map_leaves` visits them."""
    if isinstance(value, (*_CONTAINERS, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def get_batch_size(data: Mapping[str, Any]) -> int:
    """The number of samples in a batch: the leading size that most of its values share."""
    sizes = []
    for value in data.values():
        if type(value) is np.ndarray:  # The usual case, and asking for an abstract class is slow.
            sizes += value.shape[:1]
        elif isinstance(value, Mapping):
            sizes.append(get_batch_size(value))
        elif isinstance(value, list | tuple):
            sizes.append(len(value))
        elif len(getattr(value, "shape", ())):
            sizes.append(value.shape[0])
    return max(sizes, key=sizes.count, default=1)
