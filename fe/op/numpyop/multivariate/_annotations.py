"""Boxes and keypoints: their formats, how a matrix moves them, and which of them remain."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np

from fe._core.errors import DataError, check_choice, check_number, did_you_mean
from fe.op.numpyop.multivariate._geometry import Size

_BOX_COLUMNS = {
    "coco": "x_min, y_min, width, height in pixels",
    "pascal_voc": "x_min, y_min, x_max, y_max in pixels",
    "yolo": "x_centre, y_centre, width, height from 0 to 1",
    "albumentations": "x_min, y_min, x_max, y_max from 0 to 1",
}

Format = TypeVar("Format", "BoxFormat", "KeypointFormat")


def parse_format(kind: type[Format], argument: str, params: Any) -> Format:
    """A format from its name, from a dict, or from an object with the same attributes."""
    names: list[str] = [field.name for field in fields(kind)]
    given: dict[str, Any]
    if isinstance(params, str):
        given = {"format": params}
    elif isinstance(params, Mapping):
        given = dict(params)
    else:
        given = {name: getattr(params, name) for name in [*names, "label_fields"] if hasattr(params, name)}
    if given.pop("label_fields", None):
        raise ValueError(f"{argument} cannot have label_fields. Put labels in each row, after the coordinates.")
    given.pop("check_each_transform", None)  # It concerns the steps inside a Compose, and an op is one step.
    for name in given.keys() - names:
        raise ValueError(f"{argument} takes {', '.join(names)}, but got {name!r}.{did_you_mean(name, names)}")
    if "format" not in given:
        raise TypeError(f"{argument} must be a format's name, or a dict or object with a format, but got {params!r}.")
    return kind(**given)


def read_rows(rows: np.ndarray, count: int, key: str) -> np.ndarray:
    """The first `count` columns of one sample's rows, as float64."""
    if not rows.size:
        return np.empty((0, count))
    if rows.ndim != 2 or rows.shape[1] < count:
        hint = " Put a single one in a list." if rows.shape[1:] == () and rows.size >= count else ""
        raise DataError(f"{key!r} must hold rows of at least {count} numbers, but has shape {rows.shape}.{hint}")
    try:
        return rows[:, :count].astype(np.float64)
    except (TypeError, ValueError):
        raise DataError(f"Each row of {key!r} must begin with {count} numbers. Labels go after them.") from None


def write_rows(rows: np.ndarray, values: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """The rows at `keep`, with their first columns replaced by `values`."""
    dtype = np.result_type(rows.dtype, np.float32) if rows.dtype.kind in "biuf" else np.dtype(object)
    if not rows.size:
        return np.empty((0, max(values.shape[1], rows.shape[-1])), dtype)
    result = rows[keep].astype(dtype)
    result[:, : values.shape[1]] = values
    return result


@dataclass
class BoxFormat:
    """How boxes are written, and which to keep. The fields are those of albumentations' `BboxParams`."""

    format: str
    min_area: float = 0.0
    min_visibility: float = 0.0
    min_width: float = 0.0
    min_height: float = 0.0
    max_accept_ratio: float | None = None
    clip: bool = False
    filter_invalid_bboxes: bool = False

    def __post_init__(self) -> None:
        check_choice("The format in bbox_params", self.format, _BOX_COLUMNS)
        check_number("min_visibility", self.min_visibility, at_least=0, at_most=1)
        for name in ("min_area", "min_width", "min_height"):
            check_number(name, getattr(self, name), at_least=0)
        if self.max_accept_ratio is not None:
            check_number("max_accept_ratio", self.max_accept_ratio, at_least=1)

    def _unit(self, size: Size) -> Any:
        return size[::-1] if self.format in ("yolo", "albumentations") else 1

    def corners(self, rows: np.ndarray, size: Size, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The (x, y) of each box's top left and bottom right corners, in pixels."""
        values = read_rows(rows, 4, key)
        low, high = values[:, :2], values[:, 2:]
        if self.format == "yolo":
            low = low - high / 2
        if self.format in ("coco", "yolo"):
            high = low + high
        unit = self._unit(size)
        invalid = ~(high >= low).all(axis=1) | ~np.isfinite(values).all(axis=1)
        if unit != 1:
            invalid |= (values > 2).any(axis=1)
        if invalid.any():
            if not self.filter_invalid_bboxes:
                raise DataError(
                    f"{key!r} holds {values[invalid][0].tolist()}, which is no box in the format {self.format!r} "
                    f"({_BOX_COLUMNS[self.format]}). Check bbox_params, or set its filter_invalid_bboxes to drop it."
                )
            low[invalid] = high[invalid] = 0
        low, high = low * unit, high * unit
        return (low.clip(0, size[::-1]), high.clip(0, size[::-1])) if self.clip else (low, high)

    def move(
        self, rows: np.ndarray, key: str, matrix: np.ndarray, before: Size, after: Size, ellipse: bool = False
    ) -> np.ndarray:
        """The upright boxes around the moved boxes, or around the ellipses in them, cut to the new image."""
        low, high = self.corners(rows, before, key)
        keep = (high > low).all(axis=1)
        linear = matrix[:2, :2].T
        centre, half = (low + high) / 2 @ linear + matrix[:2, 2], (high - low) / 2
        half = np.sqrt(half**2 @ linear**2) if ellipse else half @ np.abs(linear)
        low, high = (centre - half).clip(0, after[::-1]), (centre + half).clip(0, after[::-1])

        slack = 1e-4  # In pixels: rounding neither keeps a sliver nor drops a box that is right at a limit.
        extent = high - low
        keep &= (extent > slack).all(axis=1) & (extent + slack >= (self.min_width, self.min_height)).all(axis=1)
        keep &= (extent + slack).prod(axis=1) >= np.maximum(self.min_area, self.min_visibility * 4 * half.prod(axis=1))
        if self.max_accept_ratio is not None:
            keep &= extent.max(axis=1) <= self.max_accept_ratio * (extent.min(axis=1) + slack)

        unit = self._unit(after)
        low, high = low[keep] / unit, high[keep] / unit
        first = (low + high) / 2 if self.format == "yolo" else low
        second = high - low if self.format in ("coco", "yolo") else high
        return write_rows(rows, np.hstack([first, second]), keep)


@dataclass
class KeypointFormat:
    """How keypoints are written, and which to keep. The fields are those of albumentations' `KeypointParams`."""

    format: str
    remove_invisible: bool = True
    angle_in_degrees: bool = True

    def __post_init__(self) -> None:
        check_choice("The format in keypoint_params", self.format, ["xy", "yx", "xya", "xys", "xyas", "xysa", "xyz"])

    def move(self, rows: np.ndarray, key: str, matrix: np.ndarray, before: Size, after: Size) -> np.ndarray:
        """The moved keypoints. Whole coordinates are pixel centres, and angles run counter-clockwise on screen."""
        values = read_rows(rows, len(self.format), key)
        linear, offset = matrix[:2, :2].T, matrix[:2, 2]
        xy = [self.format.index("x"), self.format.index("y")]
        points = values[:, xy] + 0.5
        values[:, xy] = points @ linear + offset - 0.5
        if (at := self.format.find("a")) > 0:
            turn = 360 if self.angle_in_degrees else 2 * np.pi
            angle = values[:, at] * (2 * np.pi / turn)
            x, y = (np.column_stack([np.cos(angle), -np.sin(angle)]) @ linear).T
            values[:, at] = np.round(np.arctan2(-y, x) * (turn / (2 * np.pi)), 12) % turn
        if (at := self.format.find("s")) > 0:
            values[:, at] *= np.hypot(*linear.T).max()

        keep = np.ones(len(values), bool)
        if self.remove_invisible:
            # Tools that count from pixel edges put points up to half a pixel beyond ours. Those start in view too.
            edge = np.array(before[::-1])
            seen = np.where((points >= edge) & (points < edge + 0.5), edge - 0.5, points) @ linear + offset
            keep = ((seen >= 0) & (seen <= after[::-1])).all(axis=1)
        return write_rows(rows, values[keep], keep)
