"""The values of a batch, on their way into a step and out to the traces."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fe._core.nest import leaves
from fe.backend._dispatch import framework_name, to_number
from fe.backend._framework import Framework, Values


def convert(value: Any, framework: Framework, to_tensor: Callable[[Any], Any], narrow: bool = False) -> Any:
    """One value of a batch as tensors. A list of numbers or of text is one tensor. `narrow` makes float64 float32."""
    if not isinstance(value, np.ndarray):
        if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not _is_regular(value)):
            items = value.values() if isinstance(value, Mapping) else value
            parts = [convert(item, framework, to_tensor, narrow) for item in items]
            return dict(zip(value, parts, strict=True)) if isinstance(value, Mapping) else parts
        if framework.is_tensor(value) and not (narrow and framework.describe(value)[1] == "float64"):
            return to_tensor(value)
        if not (framework_name(value) or isinstance(value, list | tuple | int | float | np.generic)):
            return value
        value = to_number(value)
    return to_tensor(value.astype(np.float32) if narrow and value.dtype == np.float64 else value)


def _is_regular(items: Any) -> bool:
    if not all(isinstance(leaf, int | float | str | bytes | np.generic) for leaf in leaves(items)):
        return False
    return np.array(items, dtype=object).size == sum(1 for _ in leaves(items))


class _View(Mapping[str, Any]):
    """Values that are converted only if they are read."""

    _values: Values

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class HostView(_View):
    """Values as tensors that have `.numpy()`. Each is converted, or fetched from the device, only if it is read."""

    def __init__(self, values: Values, framework: Framework) -> None:
        self._values, self._framework = values, framework

    def __getitem__(self, key: str) -> Any:
        return convert(self._values[key], self._framework, self._framework.to_host)


class ArrayView(_View):
    """Tensors or arrays, as arrays. Each is fetched at most once."""

    def __init__(self, values: Values) -> None:
        self._values = dict(values)

    def __getitem__(self, key: str) -> np.ndarray:
        array = self._values[key] = to_number(self._values[key])
        return array
