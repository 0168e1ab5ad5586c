"""A picture of one sample, a column of samples, and a grid of columns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count
from fe._core.files import PathLike
from fe._core.keys import to_list
from fe._display import _draw, _output
from fe._display._values import read_image, read_masks, read_rows, read_text

ColorMap = str | Sequence[str]

_DPI = 100
_CELL = 280
_MAX_SIDE = 8000
"""Cells shrink so that a large batch stays within this many pixels."""


class Display(ABC):
    """A picture that can be shown or saved. As the last value of a notebook's cell, it shows itself."""

    title: str | None = None

    @abstractmethod
    def prepare(self) -> Any:
        """Draw the picture, and return the matplotlib Figure."""

    def show(
        self, save_path: PathLike | None = None, verbose: bool = True, scale: float = 1, interactive: bool = True
    ) -> None:
        """Show the picture in the notebook or in a window, or save it.

        Args:
            save_path: The file to write instead: .png, .jpg, .pdf, .svg, .tif, .webp or .html.
            verbose: Whether to print where it was saved.
            scale: What to multiply the number of pixels along each side by.
            interactive: Whether to wait until a window is closed.
        """
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be above 0, but got {scale}.")
        if save_path is None:
            _output.view(self.prepare(), self.title or "fe", scale, interactive)
            return
        path = _output.save(self.prepare(), save_path, scale)
        if verbose:
            print(f"Saved to {path}")

    def _repr_png_(self) -> bytes:
        return _output.to_png(self.prepare())


class ImageDisplay(Display):
    """A picture of one sample. Each part may be a NumPy array or a tensor of either framework, and is copied.

    Args:
        image: (H, W), or with 1, 3 or 4 channels first or last. Values from 0 to 1 and 8-bit colour are shown as they
            are; anything else is stretched from its lowest value to its highest.
        text: Words or numbers, shown on their own or as the image's caption.
        masks: What to lay over the image: one (H, W) mask, a stack of them, a pair `(mask, "label")`, or a list of
            those. A single mask of class indices gets a colour for each but 0, and one of fractions is a heat map.
        bboxes: Rows of `(x, y, width, height)` in pixels, which may end in a label.
        keypoints: Rows of `(x, y)` in pixels, which may end in a label.
        title: The heading.
        mask_threshold: Show just where the masks reach this value.
        color_map: matplotlib's name of the colours for a gray image, or a pair: for that, and for a heat map.
    """

    def __init__(
        self,
        image: Any = None,
        text: Any = None,
        masks: Any = None,
        bboxes: Any = None,
        keypoints: Any = None,
        title: str | None = None,
        mask_threshold: float | None = None,
        color_map: ColorMap = ("gray", "turbo"),
    ) -> None:
        check_parts(image, text, masks, bboxes, keypoints)
        self.title = None if title is None else read_text(title)
        self._image = None if image is None else read_image(image)
        self._text = "" if text is None else read_text(text)
        size = None if self._image is None else self._image.shape[:2]
        self._masks = [] if masks is None else read_masks(masks, size)
        self._size = size or (self._masks[0].values.shape if self._masks else None)
        self._boxes = read_rows([] if bboxes is None else bboxes, 4, "A box is (x, y, width, height[, label])")
        self._points = read_rows([] if keypoints is None else keypoints, 2, "A keypoint is (x, y[, label])")
        self._threshold = mask_threshold
        self._color_maps = color_maps(color_map)
        self._heat: np.ndarray | None = None

    def prepare(self, fig: Any = None, axis: Any = None, col_width: int = 280) -> Any:
        """Draw the picture, and return the matplotlib Figure.

        Args:
            fig: A Figure to draw on. By default a new one.
            axis: The Axes to draw on, or its `(row, column)`, from 1, among the subplots of `fig`.
            col_width: The width of a new Figure, in pixels.
        """
        if fig is None and axis is None:
            return _grid([[self]], [self.title], col_width)
        if not hasattr(axis, "imshow"):
            axis = fig.gca() if axis is None else _subplot(fig, *axis)
        self._draw(axis)
        _set_title(axis, self.title)
        return axis.figure

    def _draw(self, axes: Any) -> None:
        pixels = axes.bbox.width
        axes.set_axis_off()
        if self._size is None:
            _draw.draw_text(axes, self._text, pixels)
            return
        image_colors, heat_colors = self._color_maps
        _draw.draw_image(axes, np.zeros((*self._size, 3)) if self._image is None else self._image, image_colors)
        if self._heat is not None:
            _draw.draw_heat(axes, self._heat, self._size, heat_colors)
        _draw.draw_masks(axes, self._masks, self._size, self._threshold, heat_colors)
        if self._boxes:
            _draw.draw_boxes(axes, self._boxes)
        if self._points:
            _draw.draw_points(axes, self._points)
        _draw.frame(axes, self._size)
        if self._text:
            caption = _draw.wrapped(self._text, int(pixels / 8), 2)
            axes.text(0.5, -0.02, caption, ha="center", va="top", size=9, transform=axes.transAxes, **_draw.LITERAL)


class BatchDisplay(Display):
    """A column with a picture of each sample of a batch. It takes ImageDisplay's parts, with one item per sample.

    Args:
        image: A batch of images, or a list of them.
        text: Words or numbers for each sample.
        masks: The masks of each sample.
        bboxes: The boxes of each sample. Rows with no area are taken for padding.
        keypoints: The keypoints of each sample.
        title: The heading.
        mask_threshold: Show just where the masks reach this value.
        color_map: matplotlib's name of the colours for a gray image, or a pair: for that, and for a heat map.
    """

    def __init__(
        self,
        image: Any = None,
        text: Any = None,
        masks: Any = None,
        bboxes: Any = None,
        keypoints: Any = None,
        title: str | None = None,
        mask_threshold: float | None = None,
        color_map: ColorMap = ("gray", "turbo"),
    ) -> None:
        check_parts(image, text, masks, bboxes, keypoints)
        given = {"image": image, "text": text, "masks": masks, "bboxes": bboxes, "keypoints": keypoints}
        parts = {name: samples_of(value, name) for name, value in given.items() if value is not None}
        sizes = {name: len(samples) for name, samples in parts.items()}
        if 0 in sizes.values() or len(set(sizes.values())) > 1:
            raise DataError(f"The parts of a BatchDisplay need the same number of samples, at least one: got {sizes}.")
        self.title = None if title is None else read_text(title)
        self._cells = [
            ImageDisplay(**dict(zip(parts, row, strict=True)), mask_threshold=mask_threshold, color_map=color_map)
            for row in zip(*parts.values(), strict=True)
        ]

    def prepare(self, fig: Any = None, col: int | None = None, col_width: int = 400) -> Any:
        """Draw the picture, and return the matplotlib Figure.

        Args:
            fig: A Figure to draw on, with a row of subplots for each sample. By default a new one.
            col: Which column of those subplots to use, from 1. By default the first.
            col_width: The width of a new Figure, in pixels.
        """
        if fig is None and col is None:
            return _grid([self._cells], [self.title], col_width)
        column = [_subplot(fig, row + 1, 1 if col is None else col) for row in range(len(self._cells))]
        for cell, axes in zip(self._cells, column, strict=True):
            cell._draw(axes)
        _set_title(column[0], self.title)
        return fig


class GridDisplay(Display):
    """Columns side by side, so that each row shows one sample in several ways.

    Args:
        columns: BatchDisplays, or ImageDisplays.
        title: A heading for the whole grid.
    """

    def __init__(self, columns: Sequence[BatchDisplay | ImageDisplay], title: str | None = None) -> None:
        self._columns = to_list(columns)
        if not self._columns or not all(isinstance(c, BatchDisplay | ImageDisplay) for c in self._columns):
            raise TypeError(f"columns takes a list of fe.util's BatchDisplays or ImageDisplays, but got {columns!r}.")
        self.title = None if title is None else read_text(title)

    def prepare(self) -> Any:
        """Draw the picture, and return the matplotlib Figure."""
        cells = [column._cells if isinstance(column, BatchDisplay) else [column] for column in self._columns]
        return _grid(cells, [column.title for column in self._columns], _CELL, self.title)


def heat_column(images: Sequence[np.ndarray], maps: Sequence[np.ndarray | None], title: str) -> BatchDisplay:
    """A column of images in gray, each under a heat map of values from 0 to 1 and of any resolution."""
    column = BatchDisplay(image=[image[..., :3].mean(-1) for image in images], title=title)
    for cell, heat in zip(column._cells, maps, strict=True):
        cell._heat = heat
    return column


def check_parts(image: Any, text: Any, masks: Any, bboxes: Any, keypoints: Any) -> None:
    """Refuse parts that make no picture."""
    if image is None and masks is None:
        if bboxes is not None or keypoints is not None:
            raise ValueError("bboxes and keypoints need an image to be drawn on. Pass `image` too.")
        if text is None:
            raise ValueError("There is nothing to display. Pass an image, masks or text.")


def color_maps(color_map: ColorMap) -> tuple[Any, Any]:
    """The colours for a gray image and for a heat map."""
    names = to_list(color_map)
    if len(names) not in (1, 2):
        raise ValueError(f"color_map takes a name, or a pair such as ('gray', 'turbo'), but got {color_map!r}.")
    return _draw.find_color_map(names[0]), _draw.find_color_map([*names, "turbo"][1])


def samples_of(batch: Any, name: str, limit: int | None = None) -> list[Any]:
    """The first samples of a batch's value. Tensors stay tensors, as their framework tells where the channels are."""
    if not isinstance(batch, list | tuple) and not len(getattr(batch, "shape", ())):
        raise DataError(f"{name} needs a value for each sample of the batch, but got {batch!r}.")
    return list(batch[:limit])


def _grid(
    columns: Sequence[Sequence[ImageDisplay]], titles: Sequence[str | None], width: int, heading: str | None = None
) -> Any:
    from matplotlib.figure import Figure

    cells, rows = [cell for column in columns for cell in column], max(map(len, columns))
    aspect = min(max([cell._size[0] / cell._size[1] if cell._size else 0.5 for cell in cells] + [0.25]), 3)
    wide = min(check_count("col_width", width), _MAX_SIDE / max(len(columns), rows * aspect))
    margin = wide / 40
    caption = 32 * any(cell._size and cell._text for cell in cells)
    header = 40 * any(titles) + 30 * bool(heading)
    tall = wide * aspect + caption
    total = np.array([round(wide * len(columns)), round(tall * rows + header)])
    figure = Figure(figsize=(total + 0.01) / _DPI, dpi=_DPI, facecolor="white", layout="none")
    for across, (column, title) in enumerate(zip(columns, titles, strict=True)):
        for down, cell in enumerate(column):
            corner = np.array([across * wide, (rows - 1 - down) * tall + caption]) + margin
            size = np.array([wide, tall - caption]) - 2 * margin
            cell._draw(figure.add_axes((*corner / total, *size / total)))
        if title:
            at = np.array([(across + 0.5) * wide, tall * rows]) / total
            figure.text(
                *at, _draw.wrapped(title, int(wide / 10), 2), ha="center", va="bottom", size=11, **_draw.LITERAL
            )
    if heading:
        text = _draw.wrapped(heading, total[0] // 11, 1)
        figure.text(0.5, 1 - 8 / total[1], text, ha="center", va="top", size=13, **_draw.LITERAL)
    return figure


def _subplot(figure: Any, row: int, column: int) -> Any:
    for axes in getattr(figure, "axes", ()):
        place = axes.get_subplotspec()
        if place and row - 1 in place.rowspan and column - 1 in place.colspan:
            return axes
    raise ValueError(f"fig has no subplot in row {row}, column {column}, counted from 1. Make them with fig.subplots.")


def _set_title(axes: Any, title: str | None) -> None:
    if title:
        axes.set_title(title, **_draw.LITERAL)
