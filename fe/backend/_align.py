"""Line up predictions, truths and weights without broadcasting one sample against another."""

from collections.abc import Sequence

from fe.backend._math import Math, Tensor

Shape = Sequence[int | None]


def fits(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be equal. None is a size that is not known yet."""
    return len(first) == len(second) and all(
        a == b or a is None or b is None for a, b in zip(first, second, strict=True)
    )


def without(shape: Shape, axis: int) -> tuple[int | None, ...]:
    """`shape` without `axis`."""
    axis %= len(shape)
    return (*shape[:axis], *shape[axis + 1 :])


def same_but_for_ones(first: Shape, second: Shape) -> bool:
    """Whether two shapes differ only by axes of size 1 after the batch axis."""
    first, second = tuple(first) or (1,), tuple(second) or (1,)
    if fits(first, second) and None in first + second:
        return True
    return fits(*([shape[0], *(size for size in shape[1:] if size != 1)] for shape in (first, second)))


def pair(math: Math, y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
    """The prediction as float32 or float64, and the truth with the same dtype and shape."""
    y_pred = math.precise(math.convert(y_pred, like=y_true))
    y_true = math.constant(y_true, y_pred)
    predicted, true = tuple(y_pred.shape), tuple(y_true.shape)
    if predicted == true and None not in true[1:]:
        return y_pred, y_true
    if not same_but_for_ones(predicted, true):
        raise ValueError(
            f"The prediction has shape {predicted}, but the truth has shape {true}. A loss does not broadcast: "
            "give both one shape. Only axes of size 1 are matched up, as in (N, 1) against (N,)."
        )
    return y_pred, math.reshape(y_true, math.shape(y_pred))


def sample_axes(x: Tensor) -> tuple[int, ...]:
    """Every axis but the first."""
    return tuple(range(1, len(x.shape)))


def along(math: Math, values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped so that it lies along `axis` of a tensor of `rank` axes."""
    return math.reshape(values, [-1 if index == axis % rank else 1 for index in range(rank)])


def weigh(math: Math, losses: Tensor, weights: Tensor) -> Tensor:
    """`losses` times a weight for each sample, for each pixel or token, or for each element."""
    weights = math.constant(weights, losses)
    full, given = tuple(losses.shape), tuple(weights.shape)
    if full and given:
        if same_but_for_ones(given, full):
            return losses * math.reshape(weights, math.shape(losses))
        if same_but_for_ones(given, full[:1]):
            return losses * along(math, weights, 0, len(full))
        for axis in (math.channel_axis, -1):
            if len(full) > 2 and same_but_for_ones(given, without(full, axis)):
                sizes = list(math.shape(losses))
                sizes[axis] = 1
                return losses * math.reshape(weights, sizes)
    raise ValueError(
        f"sample_weight has shape {given}, but the losses to weigh have shape {full}. "
        "Give one weight for each sample, for each pixel or token, or for each element."
    )
