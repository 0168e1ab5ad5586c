"""Sliding-window inference."""

import functools
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fe._core.errors import DataError, check_choice, check_count, check_number
from fe._core.keys import Keys, to_list
from fe._core.padding import as_filler
from fe.backend._math import DTYPES, FLOATS, Tensor, math_of
from fe.slicer.slicer import Joiner, Slicer, as_array, as_numbers, same_kind

_WHOLE = -1
_SIGMA, _LEAST_WEIGHT = 0.125, 1e-3
_PADDING: dict[str, Literal["edge", "reflect"]] = {"nearest": "edge", "mirror": "reflect"}

_cuts: "weakref.WeakKeyDictionary[SlidingSlicer, tuple[set[tuple[int, ...]], bool]]" = weakref.WeakKeyDictionary()
"""The shapes that each slicer last cut, for a join without the original data, and whether it has joined since."""


class SlidingSlicer(Slicer):
    """Moves a window over a value, and lays the results out where their windows were.

    Along an axis that the window takes whole, such as the channels, a result may have a size of its own. Along the
    others it must be as large as its window.

    Args:
        window_size: A size for every axis, the batch axis too, where -1 takes the whole axis: `(-1, -1, 64, 64)` on
            torch images, and `(-1, 64, 64, -1)` on TensorFlow's.
        strides: How far the window moves along every axis. By default, and for -1 or 0, by its own size.
        pad_mode: What to do with a last window that reaches past the edge: "shift" it back inside, "drop" it, pass it
            on "partial", or fill it with a "constant", with the "nearest" value, or with a "mirror" image that does not
            repeat the edge. With "shift", a value that is smaller than the window is filled with the constant.
        pad_val: The constant. It also fills the parts of a result that no window covered.
        slice: The keys to cut.
        unslice: The keys to join. By default those in `slice`; None joins nothing.
        unslice_mode: Where windows overlap, take their "avg", their "sum", or a "gaussian" average, in which a window
            counts most at its middle, which hides the seams. Averages of integers are rounded.
        unslice_shape: The shape to lay the results out in, with -1 for an axis that is taken whole. By default that
            of the first key in `slice`.
        squeeze_window: Remove the axes whose `window_size` is 1 from each piece, and put them back in the result.
        mode: The modes to run in. None means all.
        ds_id: The data sets to run on. None means all.
        sigma: For "gaussian", the standard deviation of the weights, as a part of the window. By default an eighth.
    """

    def __init__(
        self,
        window_size: Sequence[int],
        strides: Sequence[int] = (),
        pad_mode: str = "shift",
        pad_val: float = 0.0,
        slice: Keys = None,
        unslice: Keys = (),
        unslice_mode: str = "avg",
        unslice_shape: Sequence[int] | None = None,
        squeeze_window: bool = False,
        mode: Keys = None,
        ds_id: Keys = None,
        *,
        sigma: float | None = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._window = _sizes("window_size", window_size)
        rank = len(self._window)
        steps = _sizes(
            "strides", strides if np.size(strides) and strides is not None else self._window, rank, minimum=0
        )
        self._strides = tuple(step if step > 0 else size for step, size in zip(steps, self._window, strict=True))
        self._pad_mode = check_choice("pad_mode", pad_mode, ("shift", "drop", "partial", "constant", *_PADDING))
        self._pad_val = float(pad_val)
        self._average = check_choice("unslice_mode", unslice_mode, ("avg", "sum", "gaussian")) != "sum"
        if unslice_mode == "gaussian":
            sigma = _SIGMA if sigma is None else check_number("sigma", sigma, above=0)
        elif sigma is not None:
            raise ValueError(f"sigma shapes the weights of unslice_mode='gaussian', but that is {unslice_mode!r}.")
        self._sigma = sigma
        self._shape = None if unslice_shape is None else _sizes("unslice_shape", unslice_shape, rank)
        self._squeezed = tuple(axis for axis, size in enumerate(self._window) if squeeze_window and size == 1)
        if not self.slice_inputs and any(
            size == _WHOLE != window for size, window in zip(self._shape or [_WHOLE] * rank, self._window, strict=True)
        ):
            raise ValueError(
                "A SlidingSlicer that slices nothing cannot tell how large its result is. Give it an unslice_shape, "
                "with a size for every axis that the window moves along."
            )

    def _starts(self, shape: Sequence[int]) -> list[range]:
        """Where the windows start, along each axis, before any is shifted."""
        if len(shape) != len(self._window):
            raise DataError(
                f"window_size {self._window} has {len(self._window)} axes, but the value has shape {tuple(shape)}. "
                "Give a size for every axis, the batch axis too, with -1 for a whole one. Keys that differ in their "
                "number of axes need a SlidingSlicer each."
            )
        starts = []
        for axis, (size, window, stride) in enumerate(zip(shape, self._window, self._strides, strict=True)):
            if window == _WHOLE:
                starts.append(range(1))
            elif self._pad_mode != "drop":
                starts.append(range(0, min(size, max(size - window, 0) + stride), stride))
            elif window <= size:
                starts.append(range(0, size - window + 1, stride))
            else:
                raise DataError(
                    f"window_size {self._window} does not fit into shape {tuple(shape)} along axis {axis}, so "
                    "pad_mode='drop' would drop everything. Use a smaller window or another pad_mode."
                )
        return starts

    def _shifted(self, shape: Sequence[int]) -> Sequence[Sequence[int]]:
        """Where the windows start, along each axis."""
        if self._pad_mode != "shift":
            return self._starts(shape)
        axes = zip(self._starts(shape), shape, self._window, strict=True)
        return [[min(at, max(size - window, 0)) if at else 0 for at in found] for found, size, window in axes]

    def slice_batches(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        pieces = super().slice_batches(batches)
        shapes, joined = _cuts.get(self, (set(), True))
        _cuts[self] = {*(() if joined else shapes), self._extent(batches[0])}, False
        return pieces

    def _extent(self, value: Tensor) -> tuple[int, ...]:
        """The size of `value` along the axes that the window moves on."""
        shape = tuple(as_array(value).shape)
        self._starts(shape)
        return tuple(_WHOLE if window == _WHOLE else size for size, window in zip(shape, self._window, strict=True))

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        batch = as_array(batch)
        starts = self._shifted(batch.shape)
        missing = [
            (0, max(found[-1] + window - size, 0) if found else 0)
            for found, window, size in zip(starts, self._window, batch.shape, strict=True)
        ]
        if self._pad_mode != "partial" and np.any(missing):
            batch = same_kind(self._padded(as_numbers(batch), missing), batch)
        cuts: list[Sequence[Any]] = [
            found if axis in self._squeezed else [slice(at, None if size == _WHOLE else at + size) for at in found]
            for axis, (found, size) in enumerate(zip(starts, self._window, strict=True))
        ]
        return [batch[(*cut, ...)] for cut in itertools.product(*cuts)]

    def _padded(self, values: np.ndarray, missing: list[tuple[int, int]]) -> np.ndarray:
        if self._pad_mode not in _PADDING:
            return np.pad(values, missing, constant_values=as_filler(self._pad_val, values.dtype, "pad_val"))
        return np.pad(values, missing, _PADDING[self._pad_mode])

    def __fe_joiner__(self, key: str, original: Mapping[str, Any]) -> Joiner:
        shape = self._shape or (_WHOLE,) * len(self._window)
        shapes, _ = _cuts.get(self, (set(), True))
        _cuts[self] = shapes, True
        if not any(size == _WHOLE != window for size, window in zip(shape, self._window, strict=True)):
            return _Canvas(self, shape)
        if self.slice_inputs[0] in original:
            shapes = {self._extent(original[self.slice_inputs[0]])}
        if len(shapes) != 1:
            raise DataError(
                "SlidingSlicer cannot tell how large its result is, unless it has just cut values of one size. Give "
                "reverse_slicers the original data, or the slicer an unslice_shape."
            )
        return _Canvas(
            self, tuple(known if size == _WHOLE else size for size, known in zip(shape, *shapes, strict=True))
        )


class _Canvas:
    """Adds each piece to the result as it arrives, on its device, so that only the result is held in memory."""

    def __init__(self, slicer: SlidingSlicer, shape: tuple[int, ...]) -> None:
        self._slicer = slicer
        self._shape = shape
        self._starts = slicer._shifted(shape)
        self._corners = zip(itertools.product(*self._starts), itertools.product(*slicer._starts(shape)), strict=True)
        self._added = 0

    def add(self, piece: Tensor) -> None:
        values = self._unsqueezed(as_array(piece))
        if not self._added:
            self._begin(values)
        self._added += 1
        if (corners := next(self._corners, None)) is None:
            return  # `result` reports the count.
        corner, unshifted = corners
        stops = [min(at + size, end) for at, size, end in zip(corner, self._window, self._total.shape, strict=True)]
        sizes = tuple(max(stop - at, 0) for at, stop in zip(corner, stops, strict=True))
        expected = sizes if self._slicer._pad_mode == "partial" else self._window
        if tuple(values.shape) != expected:
            raise DataError(
                f"SlidingSlicer got a result of shape {tuple(values.shape)} for a window of shape {expected}. A result "
                "must keep the window's size along the axes that it moves on. Pad the model's convolutions, or resize "
                "its output; join anything else with MeanUnslicer or AxisSlicer."
            )
        # What a window covers only because it was shifted is not added up twice.
        starts = corner if self._slicer._average else unshifted
        region = tuple(map(slice, starts, stops))
        inside = tuple(slice(start - at, size) for at, start, size in zip(corner, starts, sizes, strict=True))
        values = self._math.convert(self._math.stop_gradient(values)[inside], self._wide)
        if self._weights is not None:
            weights = self._weights[self._where_moved(inside)]
            self._math.add_into(self._weight_total, self._where_moved(region), weights)
            values = values * weights
        self._math.add_into(self._total, region, values)

    def _where_moved(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        """`region` in the weights, which have a size of 1 along the axes that are taken whole."""
        return tuple(part if moves else slice(None) for part, moves in zip(region, self._moves, strict=True))

    def _unsqueezed(self, values: Tensor) -> Tensor:
        squeezed, rank = self._slicer._squeezed, len(self._shape)
        if (dtype := math_of(values).dtype(values)) not in DTYPES or "complex" in dtype:
            raise DataError(f"Only numbers can be padded, averaged or added up, but got {dtype} values.")
        if len(values.shape) + len(squeezed) != rank:
            raise DataError(
                f"SlidingSlicer got a result of shape {tuple(values.shape)}, but its windows have "
                f"{rank - len(squeezed)} axes. Average a loss or a class score with MeanUnslicer; give any other key "
                "its own SlidingSlicer."
            )
        return functools.reduce(math_of(values).expand_dims, squeezed, values)

    def _begin(self, values: Tensor) -> None:
        self._math = math_of(values)
        self._dtype, sigma = self._math.dtype(values), self._slicer._sigma
        shape, window = list(self._shape), list(self._slicer._window)
        for axis, found in enumerate(values.shape):
            if shape[axis] == _WHOLE or (shape[axis] == window[axis] and self._slicer._shape is None):
                shape[axis] = window[axis] = found
            elif window[axis] == _WHOLE:
                window[axis] = shape[axis]
        self._window = tuple(window)
        if self._dtype in FLOATS:
            self._wide = "float64" if self._dtype == "float64" else "float32"
        else:
            self._wide = "float64" if sigma else "int64"
        self._total, self._weights = self._math.canvas(shape, self._wide, values), None
        if sigma:
            self._moves = [size != _WHOLE for size in self._slicer._window]
            bell = _gaussian(np.where(self._moves, self._slicer._window, 1), sigma)
            self._weights = self._math.convert(bell, self._wide, values)[tuple(map(slice, window))]
            self._weight_total = self._math.canvas(np.where(self._moves, shape, 1).tolist(), self._wide, values)

    def result(self) -> Tensor:
        on, slicer = self._math, self._slicer
        total = on.convert(self._total)
        if self._added != (windows := math.prod(map(len, self._starts))):
            raise DataError(
                f"SlidingSlicer got {self._added} pieces, but shape {tuple(total.shape)} has room for {windows} "
                "windows. Its window_size, strides, pad_mode and unslice_shape must describe how the batch was cut."
            )
        counts = self._coverage()
        is_float = self._dtype in FLOATS
        dtype = self._dtype if slicer._average or is_float else self._wide
        if self._weights is not None:
            weights = on.convert(self._weight_total)
            total = total / on.where(weights > 0, weights, on.ones_like(weights))
            total = total if is_float else on.floor(total + 0.5)
        elif slicer._average:
            divisor = on.constant(np.maximum(counts, 1), total)
            total = total / divisor if is_float else (total + divisor // 2) // divisor
        if not counts.all():
            filler = as_filler(slicer._pad_val, np.dtype(self._wide if is_float else dtype), "pad_val")
            total = on.where(on.convert(counts > 0, "bool", total), total, on.constant(filler, total))
        return on.convert(total, dtype)

    def _coverage(self) -> np.ndarray:
        """How many windows covered each element, in a shape that broadcasts against the result."""
        counts = np.ones((), np.int32)
        added = self._starts if self._slicer._average else self._slicer._starts(self._shape)
        for size, window, starts in zip(self._total.shape, self._window, added, strict=True):
            along = np.zeros(size, np.int32)
            for at in starts:
                along[at : at + window] += 1
            counts = counts[..., None] * (along[:1] if (along == along[:1]).all() else along)
        return counts


def _gaussian(window: np.ndarray, sigma: float) -> np.ndarray:
    """A weight for each element of a window. None is so small that float32 would lose what it weighs."""
    offsets = ((np.arange(size) - (size - 1) / 2) / (sigma * size) for size in window)
    return np.maximum(functools.reduce(np.multiply.outer, (np.exp(-(x**2) / 2) for x in offsets)), _LEAST_WEIGHT)


def _sizes(name: str, sizes: Any, rank: int | None = None, minimum: int = 1) -> tuple[int, ...]:
    given = sizes.tolist() if isinstance(sizes, np.ndarray) else to_list(sizes)
    if not given or len(given) != (rank or len(given)):
        axes = f"each of the {rank} axes of window_size" if rank else "every axis, such as (-1, -1, 64, 64)"
        raise ValueError(f"{name} needs a size for {axes}, but got {sizes!r}.")
    return tuple(
        _WHOLE if size == _WHOLE else check_count(f"A size in {name} other than -1", size, minimum) for size in given
    )
