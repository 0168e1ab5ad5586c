"""The base class of slicers, and the two simple ones."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fe._core.errors import DataError
from fe._core.keys import Keys, parse_keys, unique
from fe._core.part import Part, made_at
from fe.backend._dispatch import to_number
from fe.backend._math import Tensor, math_of

__all__ = ["AxisSlicer", "MeanUnslicer", "Slicer"]


class Joiner(Protocol):
    """Joins the pieces of one key, which arrive in order."""

    def add(self, piece: Tensor) -> None: ...

    def result(self) -> Tensor: ...


class Slicer(Part):
    """Cuts keys of a batch into pieces. The Network runs once on each, and the slicer joins the results.

    A subclass defines `_slice_batch(batch)`, which returns the pieces of one value as a list, and
    `_unslice_batch(slices, key)`, which joins a tuple of pieces. It needs only the one that it uses.

    Args:
        slice: The keys to cut. The Network gets all other keys whole, with every piece.
        unslice: The keys to join. By default those in `slice`; None joins nothing.
        mode: The modes to run in. None means all.
        ds_id: The data sets to run on. None means all.

    Attributes:
        slice_inputs: The keys that it cuts.
        unslice_inputs: The keys that it joins.
    """

    def __init__(self, slice: Keys = None, unslice: Keys = (), mode: Keys = None, ds_id: Keys = None) -> None:
        self.slice_inputs = unique(parse_keys(slice, "slice"))
        self.unslice_inputs = unique(self.slice_inputs if unslice == () else parse_keys(unslice, "unslice"))
        super().__init__(self.slice_inputs, self.unslice_inputs, mode, ds_id)
        name, kind = type(self).__name__, type(self)
        if not (self.slice_inputs or self.unslice_inputs):
            raise ValueError(f"{name} has no keys to slice or unslice, so it would do nothing. Give it at least one.")
        if self.slice_inputs and kind._slice_batch is Slicer._slice_batch:
            raise TypeError(f"To slice {self.slice_inputs}, {name} must define _slice_batch(self, batch).")
        if (
            self.unslice_inputs
            and kind._unslice_batch is Slicer._unslice_batch
            and kind.__fe_joiner__ is Slicer.__fe_joiner__
        ):
            raise TypeError(
                f"To unslice {self.unslice_inputs}, {name} must define _unslice_batch(self, slices, key). "
                "If it only slices, pass unslice=None."
            )

    def slice_batches(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Cut one value for each key in `slice_inputs`. Returns a tuple for each piece, in the order of those keys."""
        if len(batches) != len(self.slice_inputs):
            raise ValueError(f"slice_batches takes one value for each of {self.slice_inputs}, but got {len(batches)}.")
        pieces = {}
        for key, batch in zip(self.slice_inputs, batches, strict=True):
            try:
                pieces[key] = list(self._slice_batch(batch))
            except Exception as error:
                error.add_note(f"While slicing {key!r}. {made_at(self)}")
                raise
        check_counts({key: len(found) for key, found in pieces.items()}, [self])
        return list(zip(*pieces.values(), strict=True))

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        """The pieces of one key's value."""
        raise NotImplementedError

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        """The value of `key` for the whole batch, from its value for each piece."""
        raise NotImplementedError

    def __fe_joiner__(self, key: str, original: Mapping[str, Any]) -> Joiner:
        """What joins the pieces of `key`, given the batch before it was cut."""
        return _Collected(lambda pieces: self._unslice_batch(pieces, key))


class AxisSlicer(Slicer):
    """Takes one index of an axis at a time, without that axis, and stacks the results along it again.

    With `axis=1`, a volume of shape (N, D, H, W) reaches the Network as D images of shape (N, H, W).

    Args:
        axis: The axis to cut along, where 0 is the batch axis.
        slice: The keys to cut.
        unslice: The keys to stack. By default those in `slice`; None stacks nothing.
        mode: The modes to run in. None means all.
        ds_id: The data sets to run on. None means all.
    """

    def __init__(
        self, axis: int, slice: Keys = None, unslice: Keys = (), mode: Keys = None, ds_id: Keys = None
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(f"axis must be a whole number, but got {axis!r}.")
        self.axis: int = int(axis)

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        batch = as_array(batch)
        rank = len(batch.shape)
        if not -rank <= self.axis < rank:
            raise DataError(f"AxisSlicer cannot cut along axis {self.axis} of a value of shape {tuple(batch.shape)}.")
        before = (slice(None),) * (self.axis % rank)
        return [batch[(*before, index, ...)] for index in range(batch.shape[self.axis])]

    def _unslice_batch(self, slices: tuple[Tensor, ...], key: str) -> Tensor:
        pieces = [as_array(piece) for piece in slices]
        shape, *others = dict.fromkeys(tuple(piece.shape) for piece in pieces)
        if others:
            raise DataError(f"AxisSlicer cannot stack pieces of different shapes, such as {shape} and {others[0]}.")
        if not -len(shape) - 1 <= self.axis <= len(shape):
            raise DataError(
                f"AxisSlicer cannot stack pieces of shape {shape} along axis {self.axis}. Join {key!r} with an "
                "AxisSlicer of its own, or average it with MeanUnslicer."
            )
        math = math_of(pieces[0])
        return math.concat([math.expand_dims(piece, self.axis) for piece in pieces], self.axis)


class MeanUnslicer(Slicer):
    """Averages a key, such as a loss, over the pieces that another slicer cut. Every piece counts the same.

    Args:
        unslice: The keys to average.
        mode: The modes to run in. None means all.
        ds_id: The data sets to run on. None means all.
    """

    def __init__(self, unslice: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(None, unslice, mode, ds_id)

    def __fe_joiner__(self, key: str, original: Mapping[str, Any]) -> Joiner:
        return _Mean()


class _Collected:
    def __init__(self, join: Callable[[tuple[Tensor, ...]], Tensor]) -> None:
        self._join = join
        self._pieces: list[Tensor] = []

    def add(self, piece: Tensor) -> None:
        self._pieces.append(piece)

    def result(self) -> Tensor:
        return self._join(tuple(self._pieces))


class _Mean:
    def __init__(self) -> None:
        self._count = 0

    def add(self, piece: Tensor) -> None:
        values = as_numbers(piece)
        if not self._count:
            self._like, self._total = as_array(piece), np.zeros(values.shape)
        elif values.shape != self._total.shape:
            raise DataError(
                f"MeanUnslicer cannot average pieces of different shapes: {self._total.shape} and {values.shape}."
            )
        self._total += values
        self._count += 1

    def result(self) -> Tensor:
        dtype = math_of(self._like).dtype(self._like)
        return same_kind(np.asarray(self._total / self._count), self._like, dtype if "float" in dtype else "float32")


def check_counts(counts: Mapping[str, int], slicers: Sequence[Slicer]) -> None:
    """Refuse keys that were cut into no pieces, or into different numbers of them."""
    if 0 in counts.values() or len(set(counts.values())) > 1:
        found = ", ".join(f"{key!r} into {count}" for key, count in counts.items())
        raise DataError(
            f"Every sliced key must be cut into the same number of pieces, at least one, but the slicers cut {found}.\n"
            + "\n".join(made_at(slicer) for slicer in slicers if slicer.slice_inputs)
        )


def as_array(value: Any) -> Tensor:
    """A tensor or an array as it is, and a list or a number as an array."""
    return value if hasattr(value, "shape") else to_number(value)


def as_numbers(value: Any) -> np.ndarray:
    """`value` as a NumPy array that can be added up."""
    values = to_number(value)
    if values.dtype.kind not in "biuf":
        raise DataError(f"Only numbers can be padded, averaged or added up, but got {values.dtype} values.")
    return values


def same_kind(values: np.ndarray, like: Tensor, dtype: str | None = None) -> Tensor:
    """`values` in the framework and on the device of `like`, and with its dtype unless another is given."""
    math = math_of(like)
    return math.convert(values, dtype or math.dtype(like), like)
