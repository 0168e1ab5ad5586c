"""Which axis of a batch of masks holds the channels. A row of pixels must never be taken for one."""

import numbers
from collections.abc import Sequence
from typing import Literal

ChannelAxis = int | Literal["auto"] | None
"""An axis, None for masks that have no channel axis, or "auto" for the framework's own."""


def check_channel_axis(value: ChannelAxis) -> ChannelAxis:
    """`value`, if it can name a channel axis."""
    if value not in ("auto", None) and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"channel_axis is an axis, None or 'auto', but got {value!r}.")
    return value


def find_channel_axis(shape: Sequence[int | None], given: ChannelAxis, usual: int) -> int | None:
    """The channel axis of masks of `shape`, counted from the front. `usual` is the framework's own: 1 or -1."""
    rank, axis = len(shape), check_channel_axis(given)
    if rank < (2 if axis is None else 3):
        raise ValueError(
            f"Dice takes masks with a batch axis, a channel axis and pixels, but the shape is {tuple(shape)}. "
            "If they have no channel axis, pass channel_axis=None."
        )
    if axis is None:
        return None
    if axis == "auto":
        if may_hold_pixels(shape, usual):
            raise ValueError(
                f"Axis {usual} of masks of shape {tuple(shape)} may hold pixels rather than channels. Pass "
                "channel_axis=None if they have no channel axis, and otherwise channel_axis=1 or channel_axis=-1."
            )
        return usual % rank
    if not (axis and -rank < axis < rank):
        raise ValueError(f"channel_axis is {axis}, but must be an axis of {tuple(shape)} other than the batch axis.")
    return axis % rank


def may_hold_pixels(shape: Sequence[int | None], axis: int) -> bool:
    """Whether `axis`, 1 or -1, looks like one of pixels: the masks lack channels, or have them at the other end."""
    own, *middle, other = shape[1:] if axis == 1 else shape[:0:-1]
    if own == 1:
        return False
    if not middle:
        return True
    if own is None or other is None:
        return own is None and other is not None
    smallest = all(size is None or size > other for size in (own, *middle))
    return smallest and (other == 1 or (own >= 4 and (own == middle[0] or (other <= 4 and own >= 2 * other))))
