"""The sizes that an architecture is built for, checked in one way for both frameworks."""

from collections.abc import Iterable
from typing import Any

from fe._core.errors import check_count


def image_shape(
    argument: str, shape: Any, *, channels_first: bool, minimum: int, multiple: int = 1, any_size: bool = False
) -> tuple[Any, ...]:
    """`shape` as a tuple, once its sides are known to fit. With `any_size`, a side may be None."""
    layout = "(channels, height, width) on torch" if channels_first else "(height, width, channels) on TensorFlow"
    sizes = tuple(shape) if isinstance(shape, Iterable) else ()
    if len(sizes) != 3:
        raise ValueError(f"{argument} is {layout}, without the batch size, but got {shape!r}.")
    channels, *sides = sizes if channels_first else reversed(sizes)
    check_count(f"The number of channels in {argument}", channels)
    for side in sides:
        if side is None and any_size:
            continue
        if check_count(f"Each side in {argument}", side) < minimum or side % multiple:
            rule = f"multiples of {multiple}" if multiple > 1 else f"at least {minimum}"
            raise ValueError(f"{argument} is {layout}, and the height and width must be {rule}, but got {shape!r}.")
    return tuple(None if size is None else int(size) for size in sizes)


def unet_widths(channels: int, classes: int, width: int, levels: int) -> list[int]:
    """The channels of each level of a UNet3D."""
    check_count("channels", channels)
    check_count("classes", classes)
    return [check_count("width", width) << level for level in range(check_count("levels", levels, minimum=2))]


def wide_blocks(depth: int, widen_factor: int, dropout: float) -> list[tuple[int, int, int]]:
    """The input width, output width and stride of each block of a wide residual network."""
    if (check_count("depth", depth, minimum=10) - 4) % 6:
        raise ValueError(f"depth must be 6n + 4, such as 16, 22, 28 or 40, but got {depth}.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, but got {dropout}.")
    factor = check_count("widen_factor", widen_factor)
    blocks, before = [], 16
    for width, stride in ((16 * factor, 1), (32 * factor, 2), (64 * factor, 2)):
        blocks += [(before, width, stride)] + [(width, width, 1)] * ((depth - 4) // 6 - 1)
        before = width
    return blocks
