"""A drawing whose text stays text, and which can be cut into strips for a PDF's pages."""

import html
import itertools
import unicodedata
from collections.abc import Iterable, Sequence

from fe._report.document import Figure, printable

WIDTH = 680
INK, GREY, RULE = "#1c2430", "#566173", "#d5dbe4"
COLORS = ("#1f5fa8", "#c2410c", "#15803d", "#7e22ce", "#0e7490", "#be185d", "#8a6a00", "#475569")

_ADVANCE = 0.61
"""The width of a letter of a fixed-width font, in font sizes."""


class Drawing:
    """Shapes, each known by the heights between which it lies. Those of a lower `layer` are drawn first."""

    def __init__(self) -> None:
        self._shapes: list[tuple[int, float, float, str]] = []

    def text(
        self, x: float, y: float, text: str, size: float = 9.5, fill: str = INK, anchor: str = "start", **more: str
    ) -> None:
        """One line, whose baseline is at `y`."""
        attributes = _attributes(x=x, y=y, font_size=size, fill=fill, text_anchor=anchor, **more)
        self._shapes.append((9, y - size, y + 2, f"<text{attributes}>{html.escape(one_line(text))}</text>"))

    def box(self, x: float, y: float, width: float, height: float, layer: int = 5, **style: str | float) -> None:
        """A rectangle."""
        attributes = _attributes(x=x, y=y, width=width, height=height, **style)
        self._shapes.append((layer, y, y + height, f"<rect{attributes}/>"))

    def line(self, points: Sequence[tuple[float, float]], stroke: str, layer: int = 6, **style: str | float) -> None:
        """Straight lines through `points`."""
        heights, listed = [y for _, y in points], " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        attributes = _attributes(points=listed, stroke=stroke, **{"fill": "none", **style})
        self._shapes.append((layer, min(heights), max(heights), f"<polyline{attributes}/>"))

    def dot(self, x: float, y: float, color: str, fill: str | None = None) -> None:
        """A small circle."""
        attributes = _attributes(cx=x, cy=y, r=2, stroke=color, fill=fill or color)
        self._shapes.append((7, y - 3, y + 3, f"<circle{attributes}/>"))

    def figure(self, height: float, cuts: Iterable[float], caption: str = "") -> Figure:
        """The whole drawing, and its strips between the heights `cuts`."""
        edges = [0, *(cut for cut in cuts if 0 < cut < height), height]
        return Figure(self._svg(0, height), caption, [self._svg(*span) for span in itertools.pairwise(edges)])

    def _svg(self, top: float, bottom: float) -> str:
        shapes = sorted((shape for shape in self._shapes if shape[1] < bottom and shape[2] > top), key=lambda s: s[0])
        attributes = _attributes(
            xmlns="http://www.w3.org/2000/svg",
            width=WIDTH,
            height=bottom - top,
            viewBox=f"0 {top:.1f} {WIDTH} {bottom - top:.1f}",
            font_family="'DejaVu Sans Mono', Menlo, Consolas, monospace",
        )
        return f"<svg{attributes}>{''.join(shape[3] for shape in shapes)}</svg>"


def one_line(text: str) -> str:
    """`text` with no control character and no line break."""
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def wrap(text: str, width: float, size: float = 9.5) -> list[str]:
    """Lines that fit `width`, broken at a space where there is one. East Asian letters count double."""
    lines, rest, room = [], one_line(text), max(int(width / (size * _ADVANCE)), 2)
    while rest:
        widths = itertools.accumulate(1 + (unicodedata.east_asian_width(c) in "WF") for c in rest[: room + 1])
        end = sum(total <= room for total in widths)
        if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > 0:
            end = space
        lines.append(rest[:end])
        rest = rest[end:].lstrip(" ")
    return lines


def _attributes(**values: str | float) -> str:
    texts = {name: value if isinstance(value, str) else str(round(value, 1)) for name, value in values.items()}
    return "".join(f' {name.replace("_", "-")}="{html.escape(text)}"' for name, text in texts.items())
