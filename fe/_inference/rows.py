"""Get one row of each output for each sample, whichever samples share its batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._core.nest import leaves
from fe.op.numpyop._block import objects

Arrays = dict[str, np.ndarray]
Batch = Mapping[str, Any]


class Rows:
    """Runs batches through a step. A single number for a whole batch, such as a mean loss, is no row.

    Args:
        step: The function from a batch to its outputs.
        strict: Refuse such a number too, since it was asked for.
    """

    def __init__(self, step: Callable[[Batch], Arrays], strict: bool) -> None:
        self._step, self._strict = step, strict
        self._whole: set[str] = set()
        self._keys: list[str] | None = None

    def of(self, batch: Batch, count: int) -> Arrays:
        """The outputs for a batch of `count` samples."""
        outputs, ran = self._step(batch), count
        if count == 1 and any(value.shape[:1] != (1,) for key, value in outputs.items() if key not in self._whole):
            # A squeeze() takes the batch axis of a lone sample too. Beside a copy of itself, the sample keeps it.
            outputs, ran = self._step(_joined([batch, batch])), 2
        rows = {key: value[:count] for key, value in outputs.items() if value.shape[:1] == (ran,)}
        for key in outputs.keys() - rows.keys():
            if self._strict or outputs[key].ndim or not rows or key in (self._keys or ()):
                raise GraphError(
                    f"{key!r} has the shape {outputs[key].shape} for a batch of {ran}, so it has no row for each "
                    "sample. Name the others in `keys`, or have its op keep the batch axis first, as a loss does with "
                    "average_loss=False."
                )
            self._whole.add(key)
        self._keys = self._keys or list(rows)
        if odd := rows.keys() ^ set(self._keys):
            raise GraphError(f"Only some batches give {min(odd)!r}. Have all give it, or name the others in `keys`.")
        return rows

    def unpadded(self, singles: Sequence[Batch], apart: bool = False) -> Arrays:
        """The outputs for batches of one sample each. Those of one shape run together, unless kept `apart`."""
        groups: dict[Any, list[int]] = {}
        for place, single in enumerate(singles):
            shapes = tuple(np.shape(leaf) for leaf in leaves(dict(single)))
            groups.setdefault(place if apart else shapes, []).append(place)
        parts = [self.of(_joined([singles[place] for place in places]), len(places)) for places in groups.values()]
        order = np.argsort(np.concatenate(list(groups.values())))
        return {key: concatenated([part[key] for part in parts])[order] for key in parts[0]}


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of `arrays` as one array, which holds arrays if their shapes differ."""
    alike = len({(array.shape[1:], array.dtype.kind in "UT") for array in arrays}) == 1
    return np.concatenate(arrays) if alike else objects([row for array in arrays for row in array])


def _joined(batches: Sequence[Any]) -> Any:
    """Several batches, or values of batches, as one."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: _joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, list | tuple) and len(first) == 1:
        return [item for batch in batches for item in batch]
    if isinstance(first, list | tuple):
        return type(first)(map(_joined, zip(*batches, strict=True)))
    return np.concatenate([np.asarray(batch) for batch in batches]) if np.ndim(first) else first
