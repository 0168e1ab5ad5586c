"""Which labels count in a loss: not those that are ignored or masked. Any other that is no label is refused."""

import numbers
from math import nan, prod
from typing import NamedTuple

from fe.backend._alarm import refuse
from fe.backend._align import fits, pair
from fe.backend._dispatch import mask_of
from fe.backend._math import FLOATS, Math, Tensor

IGNORED = -100
"""The default `ignore_index`."""

ROUNDING = 1e-4
"""How far outside [0, 1] rounding may leave a probability."""

MOST_IN_A_ROW, LEAST_IN_A_ROW = 1.05, 0.5
"""What a row of one-hot, smoothed or mixed labels adds up to. A row of several labels holds more, or nothing."""


class Truth(NamedTuple):
    """How to read a loss's labels: the one to leave out, and what to call them in an error."""

    ignore_index: int | None = IGNORED
    name: str = "y_true"

    def or_ignored(self) -> str:
        return f"To leave a label out, pass it as ignore_index, which is {self.ignore_index}."


class Terms(NamedTuple):
    """Losses before any averaging, or labels. `kept`, of their shape, is True where they count. None keeps all."""

    values: Tensor
    kept: Tensor | None = None


def check_ignore_index(value: int | None) -> int | None:
    """`value` as an int, or None, which ignores no label."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"ignore_index must be one whole number, or None, but got {value!r}.")
    return None if value is None else int(value)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """What two `kept` both keep."""
    return second if first is None else first if second is None else first & second


def zero_unless(math: Math, kept: Tensor | None, values: Tensor) -> Tensor:
    """`values`, with 0 for those not `kept`, even if they are NaN."""
    return values if kept is None else math.where(kept, values, math.zeros_like(values))


def unmasked(math: Math, y_pred: Tensor) -> Tensor | None:
    """Keras's mask on a prediction, spread to its whole shape. None if it has none."""
    mask = mask_of(y_pred)
    if mask is None:
        return None
    mask = math.convert(mask, "bool")
    rank = len(mask.shape)
    if not fits(tuple(mask.shape), tuple(y_pred.shape)[:rank]):
        raise ValueError(
            f"The prediction has shape {tuple(y_pred.shape)}, but carries a Keras mask of shape {tuple(mask.shape)}. "
            "Let the layer that drops the masked axis return None from compute_mask."
        )
    mask = math.reshape(mask, (*math.shape(mask), *[1] * (len(y_pred.shape) - rank)))
    return mask & math.convert(math.ones_like(y_pred), "bool")


def targets(math: Math, y_pred: Tensor, y_true: Tensor, truth: Truth, lowest: int = 0, fix: str = "") -> Terms:
    """A truth of the prediction's shape that runs from `lowest` to 1, with 0 for what does not count."""
    kept, y_true = unmasked(math, y_pred), pair(math, y_pred, y_true)[1]
    low, high = lowest - ROUNDING, 1 + ROUNDING
    if kept is None and plainly_within(math, y_true, low, high, truth.ignore_index):
        return Terms(y_true)
    if truth.ignore_index is not None:
        kept = both(kept, y_true != truth.ignore_index)
    y_true = zero_unless(math, kept, y_true)
    wrong = (y_true < low) | (y_true > high)
    fix = fix or "Scale masks and targets to that range. Class indices need one output for each class."
    rule = f"It must lie in [{lowest}, 1]. {fix} {truth.or_ignored()}"
    refuse(math, wrong, y_true, f"The truth {truth.name!r} holds", rule)
    return Terms(spoil(math, wrong, y_true), kept)


def indices(
    math: Math, y_true: Tensor, classes: Tensor, truth: Truth, kept: Tensor | None
) -> tuple[Terms, Tensor | None]:
    """Class indices as int64, with 0 for those that do not count, and where they are no class, if they may be."""
    floats = math.dtype(y_true) in FLOATS
    y_true = math.precise(y_true) if floats else math.convert(y_true, "int64")
    known = isinstance(classes, int)
    if kept is None and known and not floats and plainly_within(math, y_true, 0, classes - 1, truth.ignore_index):
        return Terms(y_true), None
    if truth.ignore_index is not None:
        kept = both(kept, y_true != truth.ignore_index)
    y_true = zero_unless(math, kept, y_true)
    whole = math.convert(zero_unless(math, math.isfinite(y_true), y_true), "int64") if floats else y_true
    some_class = whole % (classes if known else math.constant(classes, whole))
    wrong = (math.constant(some_class, y_true) if floats else some_class) != y_true
    span = f"has {classes} classes, so class indices are whole numbers from 0 to {classes - 1}" if known else ""
    rule = f"The prediction {span or 'has no such class'}. Give the model one output for each. {truth.or_ignored()}"
    refuse(math, wrong, y_true, f"The truth {truth.name!r} holds", rule)
    return Terms(some_class, kept), wrong


def distributions(math: Math, y_pred: Tensor, y_true: Tensor, axis: int, truth: Truth, stated: bool) -> Terms:
    """One-hot or soft rows along `axis`. `kept` lacks that axis.

    A row of zeros is padding if the categorical form was `stated`, and otherwise a sign of multi-hot targets.
    """
    ignored, width = truth.ignore_index, y_pred.shape[axis]
    names_class = ignored is not None and 0 <= ignored < (width or 2)
    rows, kept = targets(math, y_pred, y_true, truth._replace(ignore_index=None) if names_class else truth)
    sums = math.reduce("sum", math.stop_gradient(rows), (axis,))
    if kept is None and not names_class and plainly_within(math, sums, LEAST_IN_A_ROW, MOST_IN_A_ROW, None):
        return Terms(rows)
    kept = None if kept is None else ~math.reduce("all", ~kept, (axis,))
    wrong = sums > MOST_IN_A_ROW
    if stated:
        kept = both(kept, sums != 0)
    else:
        wrong = wrong | both(kept, sums < LEAST_IN_A_ROW)
    rule = (
        "The categorical loss needs one class, or shares that add up to 1. Multi-hot targets need the binary loss: "
        "pass form='binary'." + ("" if stated else " If rows of zeros are padding, pass form='categorical'.")
    )
    refuse(math, wrong, sums, f"A row of the truth {truth.name!r} adds up to", rule)
    if names_class:
        kept = both(kept, (math.argmax(rows, axis) != ignored) | wrong)
    return Terms(spoil(math, math.expand_dims(wrong, axis), rows), kept)


def spoil(math: Math, wrong: Tensor | None, values: Tensor) -> Tensor:
    """`values`, with NaN where they are `wrong`."""
    return values if wrong is None else math.where(wrong, math.constant(nan, values), values)


def plainly_within(math: Math, values: Tensor, low: float, high: float, ignored: int | None) -> bool:
    """Whether one quick look, which waits for no device, shows that all `values` are in range and none is ignored."""
    if not math.at_hand(values) or 0 in tuple(values.shape):
        return False
    least, most = math.bounds(values)
    return low <= least and most <= high and (ignored is None or not least <= ignored <= most)


def count(math: Math, terms: Terms, axes: tuple[int, ...] | None = None) -> Tensor:
    """How many of `terms` count along `axes`, as float32. None is every axis."""
    values, kept = terms
    if kept is not None:
        return math.reduce("sum", math.convert(kept, "float32"), axes)
    if axes is None and None not in tuple(values.shape):
        return math.convert(float(prod(values.shape)), "float32", values)
    return math.reduce("sum", math.convert(math.ones_like(values), "float32"), axes)


def mean(math: Math, terms: Terms, axes: tuple[int, ...] | None = None) -> Tensor:
    """The mean along `axes` of the `terms` that count. Where none does it is 0, and has no gradient."""
    values, kept = terms
    if kept is None:
        return math.reduce("mean", values, axes)
    return share(math, math.reduce("sum", zero_unless(math, kept, values), axes), count(math, terms, axes))


def share(math: Math, total: Tensor, whole: Tensor) -> Tensor:
    """`total` over the count `whole`, where a count of 0 stands for 1."""
    return total / math.constant(math.maximum(whole, math.ones_like(whole)), total)
