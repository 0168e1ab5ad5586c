"""Functions that rearrange a tensor or pick from it. Axes may be negative."""

from collections.abc import Sequence
from typing import Any

from fe._core.keys import to_list
from fe.backend._align import fits
from fe.backend._arguments import parse_axes
from fe.backend._math import Math, Tensor, math_of


def get_shape(tensor: Tensor) -> tuple[Any, ...]:
    """The size of each axis. Under `tf.function`, a size that is not known yet is a scalar tensor."""
    math = math_of(tensor)
    return math.shape(math.convert(tensor))


def reshape(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """The same elements in another `shape`. One size may be -1, for whatever is left."""
    math = math_of(tensor)
    return math.reshape(math.convert(tensor), [shape] if isinstance(shape, int) else list(shape))


def permute(tensor: Tensor, permutation: Sequence[int]) -> Tensor:
    """`tensor` with its axes in the order `permutation`. (0, 3, 1, 2) brings a batch's channels to the front."""
    math = math_of(tensor)
    x = math.convert(tensor)
    if len(permutation) != len(x.shape):
        raise ValueError(f"permutation {permutation} must list each axis of a tensor of shape {tuple(x.shape)} once.")
    return math.permute(x, parse_axes(permutation, len(x.shape), "permutation"))


def transpose(tensor: Tensor) -> Tensor:
    """A matrix with its rows as columns."""
    rank = len(get_shape(tensor))
    if rank != 2:
        raise ValueError(f"transpose takes a matrix, but got a tensor of rank {rank}. Use permute to reorder its axes.")
    return permute(tensor, (1, 0))


def expand_dims(tensor: Tensor, axis: int = 1) -> Tensor:
    """`tensor` with a new axis of size 1, at position `axis` of the result."""
    math = math_of(tensor)
    x = math.convert(tensor)
    return math.expand_dims(x, *parse_axes(axis, len(x.shape) + 1))


def squeeze(tensor: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """`tensor` without `axis`, which must have size 1. None removes every axis that is known to have size 1."""
    math = math_of(tensor)
    x = math.convert(tensor)
    if axis is None:
        axis = [index for index, size in enumerate(x.shape) if size == 1]
    axes = parse_axes(axis, len(x.shape))
    if any(x.shape[index] not in (1, None) for index in axes):
        raise ValueError(f"Only axes of size 1 can be squeezed, but axis is {axis} and the shape is {tuple(x.shape)}.")
    return math.squeeze(x, axes)


def flip(tensor: Tensor, axis: int | Sequence[int]) -> Tensor:
    """`tensor` reversed along each `axis`."""
    math = math_of(tensor)
    x = math.convert(tensor)
    return math.flip(x, parse_axes(axis, len(x.shape)))


def roll(tensor: Tensor, shift: int | Sequence[int], axis: int | Sequence[int]) -> Tensor:
    """`tensor` moved by `shift` places along each `axis`. What falls off the end comes back at the start."""
    math = math_of(tensor)
    x = math.convert(tensor)
    axes, shifts = parse_axes(axis, len(x.shape)), to_list(shift)
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"roll takes one shift, or one for each axis, but got shift={shift} and axis={axis}.")
    return math.roll(x, shifts * (len(axes) // len(shifts)), axes)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`tensors` joined along `axis`, in one dtype."""
    if not len(tensors):
        raise ValueError("concat needs at least one tensor, but the list is empty.")
    math = math_of(*tensors)
    parts = math.common(*tensors)
    return math.concat(parts, *parse_axes(axis, len(parts[0].shape)))


def gather(tensor: Tensor, indices: Tensor) -> Tensor:
    """The rows `tensor[indices]`. Negative indices count from the end, and a column of indices is read as a list."""
    math = math_of(tensor, indices)
    x = math.convert(tensor, like=indices)
    return math.take(x, _indices(math, indices, x, 0))


def gather_from_batch(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[i][indices[i]]` for each sample i, such as each sample's score for its own class.

    Negative indices count from the end, and indices of shape (N, 1) are read as (N,).
    """
    math = math_of(tensor, indices)
    x = math.convert(tensor, like=indices)
    if len(x.shape) < 2:
        raise ValueError(f"gather_from_batch picks along axis 1, which a tensor of shape {tuple(x.shape)} lacks.")
    places = _indices(math, indices, x, 1)
    if not fits(places.shape[:1], x.shape[:1]):
        raise ValueError(
            f"gather_from_batch takes indices for each sample, but the tensor has shape {tuple(x.shape)} and the "
            f"indices have shape {tuple(places.shape)}."
        )
    return math.take_from_rows(x, places)


def _indices(math: Math, indices: Tensor, x: Tensor, axis: int) -> Tensor:
    places = math.convert(indices, like=x)
    if math.dtype(places) == "bool":
        raise TypeError("Indices must be whole numbers, but these are booleans. To apply a mask, use where.")
    places = math.convert(places, "int64")
    if len(places.shape) == 2 and places.shape[1] == 1:
        places = places[:, 0]
    size = math.constant(math.shape(x)[axis], places)
    # An index below -size becomes one above the end, so that every library refuses it.
    return math.where(places < 0, math.where(places < -size, -places, places + size), places)
