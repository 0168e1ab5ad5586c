"""The geometric ops in ONNX. Each takes an (N, H, W, C) batch, the op's arguments, and whether the batch is masks."""

from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np

from fe._inference.onnx.graph import Value
from fe._inference.onnx.resize import resize
from fe.op.numpyop import multivariate
from fe.op.numpyop.multivariate._arguments import parse_border, parse_interpolation
from fe.op.numpyop.multivariate._pixels import NEAREST

Arguments = Mapping[str, Any]
Move = Callable[[Value, Arguments, bool], Value]


def _scaled(images: Value, sides: list[Value], given: Arguments, is_mask: bool) -> Value:
    flag = parse_interpolation(given["interpolation"])
    return resize(images, sides[0], sides[1], cv2.INTER_NEAREST_EXACT if is_mask and flag not in NEAREST else flag)


def _sized(images: Value, like: Value, height: int | None, width: int | None) -> Value:
    return images.shaped((None, height, width, like.shape[3]))


def _resize(images: Value, given: Arguments, is_mask: bool) -> Value:
    size = given["height"], given["width"]
    sides = [images.graph.constant(side, np.int64) for side in size]
    return _sized(_scaled(images, sides, given, is_mask), images, *size)


def _by_side(pick: str) -> Move:
    def move(images: Value, given: Arguments, is_mask: bool) -> Value:
        height, width = (images.size(axis).astype(np.float64) for axis in (1, 2))
        # Twice the factor, since ONNX Runtime would turn `x * (1 / side)` into `x / side`.
        double = 2.0 * np.ravel(given["max_size"])[0].item() / height.op(pick, width)
        sides = [(side * double / 2).op("Round").op("Max", 1).astype(np.int64) for side in (height, width)]
        return _sized(_scaled(images, sides, given, is_mask), images, None, None)

    return move


def _window(images: Value, top: Any, left: Any, height: int, width: int, least: tuple[int, int]) -> Value:
    small = (images.size(1) < least[0]) | (images.size(2) < least[1])
    cut = images.unless(small, f"The crop needs an image at least {least[0]} high and {least[1]} wide")
    for axis, start, length in ((1, top, height), (2, left, width)):
        cut = cut.take(images.graph.constant(length, np.int64).arange() + start, axis)
    return _sized(cut, images, height, width)


def _center_crop(images: Value, given: Arguments, is_mask: bool) -> Value:
    height, width = size = given["height"], given["width"]
    return _window(images, (images.size(1) - height) / 2, (images.size(2) - width) / 2, height, width, size)


def _crop(images: Value, given: Arguments, is_mask: bool) -> Value:
    top, left, bottom, right = (given[name] for name in ("y_min", "x_min", "y_max", "x_max"))
    return _window(images, top, left, bottom - top, right - left, (bottom, right))


def _pad(images: Value, given: Arguments, is_mask: bool) -> Value:
    mode = "reflect" if given["border_mode"] is None else given["border_mode"]
    border = parse_border(border_mode=mode, value=None, mask_value=None).mode
    fill = given["mask_value" if is_mask else "value"]
    padded, sizes = images, []
    for axis, least in ((1, given["min_height"]), (2, given["min_width"])):
        length = images.size(axis)
        total = length.op("Max", least)
        places = total.arange() - (total - length) / 2
        padded = padded.take(_sources(places, length, border), axis)
        if border == cv2.BORDER_CONSTANT:
            inside = ((places >= 0) & (places < length)).along("Unsqueeze", [-1, -2][: 3 - axis])
            work = images.dtype if images.dtype.kind == "f" or images.dtype == np.uint8 else np.dtype(np.int64)
            pixel = np.asarray(0 if fill is None else fill).astype(images.dtype)
            padded = inside.where(padded.astype(work), pixel).astype(images.dtype)
        sizes.append(None if (size := images.shape[axis]) is None else max(size, least))
    return _sized(padded, images, *sizes)


def _sources(places: Value, length: Value, border: int) -> Value:
    """The row of the image that each of `places` shows, which may lie any distance beyond its edge."""
    if border == cv2.BORDER_WRAP:
        return places.op("Mod", length)
    if border in (cv2.BORDER_CONSTANT, cv2.BORDER_REPLICATE):
        return places.clip(0, length - 1)
    repeats_edge = int(border == cv2.BORDER_REFLECT)
    period = ((length - 1 + repeats_edge) * 2).op("Max", 1)
    folded = places.op("Mod", period)
    return folded.op("Min", period - repeats_edge - folded)


def _flip(axis: int) -> Move:
    def move(images: Value, given: Arguments, is_mask: bool) -> Value:
        return images.take(-1 - images.size(axis).arange(), axis).shaped(images.shape)

    return move


def _transpose(images: Value, given: Arguments, is_mask: bool) -> Value:
    return _sized(images.op("Transpose", perm=[0, 2, 1, 3]), images, images.shape[2], images.shape[1])


MOVES: dict[type, Move] = {
    multivariate.Resize: _resize,
    multivariate.LongestMaxSize: _by_side("Max"),
    multivariate.SmallestMaxSize: _by_side("Min"),
    multivariate.CenterCrop: _center_crop,
    multivariate.Crop: _crop,
    multivariate.PadIfNeeded: _pad,
    multivariate.HorizontalFlip: _flip(2),
    multivariate.VerticalFlip: _flip(1),
    multivariate.Transpose: _transpose,
}
