"""Draw one phase of a record.

Steps stand in one column, in the order in which they run. A value that only the next step reads goes straight down.
Any other runs along a lane on the right, and has a row of its own at each step that it touches, so no two labels meet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fe._report.document import Figure
from fe._report.graph import STAGES, spec_text
from fe._report.svg import COLORS, GREY, WIDTH, Drawing, wrap

_LEFT, _RIGHT, _LANES = 34, 320, 540
_ROW, _GAP, _STRIP = 13, 10, 110
_TITLE, _PAGE = 66, 800
"""The height of a stage's title, and that up to which a diagram stays on one page."""
_UNREAD_SHOWN = 6
_LOOKS = {
    "data": ("Data", "#f3f5f8", "#566173"),
    "pipeline": ("Pipeline", "#eef7f0", "#2f7d49"),
    "network": ("Network", "#edf3fb", "#1f5fa8"),
    "pops": ("Pops", "#f4effa", "#6b3fa0"),
    "traces": ("Traces", "#fdf6e9", "#9a6700"),
}


@dataclass(eq=False)
class _Wire:
    """One value of a key. A write that may not happen, or that a loop feeds back, joins the wire before it."""

    key: str
    color: str
    writers: list["_Box"] = field(default_factory=list)
    readers: list["_Box"] = field(default_factory=list)
    ports: list[tuple[float, float]] = field(default_factory=list)
    straight: bool = False


@dataclass(eq=False)
class _Box:
    step: Mapping[str, Any]
    inputs: list[_Wire] = field(default_factory=list)
    outputs: list[_Wire] = field(default_factory=list)
    body: list["_Box"] = field(default_factory=list)


def draw_phase(phase: Mapping[str, Any]) -> Figure:
    """The data, the Pipeline, the Network and the traces of `phase`."""
    return _Diagram(phase).figure


class _Diagram:
    def __init__(self, phase: Mapping[str, Any]) -> None:
        self._drawing, self._y = Drawing(), 0.0
        self._wires: list[_Wire] = []
        self._latest: dict[str, _Wire] = {}
        self._colors: dict[str, str] = {}
        self._cuts = [0.0]
        stages = {stage: self._connect(phase[stage], False) for stage in STAGES if phase[stage]}
        self._straighten([box for boxes in stages.values() for box in boxes])
        for stage, boxes in stages.items():
            (title, paper, ink), top = _LOOKS[stage], self._y
            self._y += _GAP
            self._place(boxes, _LEFT, _RIGHT, ink, least=top + _TITLE - _GAP)
            self._cuts = [cut for cut in self._cuts if not top < cut < top + _TITLE]
            self._drawing.box(0, top, WIDTH, self._y - top, layer=0, fill=paper)
            self._drawing.box(0, top, 20, self._y - top, layer=0, fill=ink)
            turn = f"rotate(-90 14 {top + 7})"
            self._drawing.text(14, top + 7, title, 10, "#ffffff", "end", transform=turn, font_weight="bold")
        self._route()
        slicers = f"The Network runs on pieces cut by {', '.join(phase['slicers'])}." if phase["slicers"] else ""
        self.figure = self._drawing.figure(self._y, self._cuts if self._y > _PAGE else (), slicers)

    def _connect(self, steps: Sequence[Mapping[str, Any]], joins: bool) -> list[_Box]:
        boxes = []
        for step in steps:
            boxes.append(box := _Box(step))
            box.inputs = [self._wire(key, fresh=False) for key in step["inputs"] if key != "*"]
            branches = any(step.get(flag) for flag in ("loops", "may_skip", "picks_one"))
            box.body = self._connect(step.get("body", ()), joins or branches)
            box.outputs = [self._wire(key, fresh=not joins) for key in step["outputs"]]
            for wire in box.inputs:
                wire.readers.append(box)
            for wire in box.outputs:
                wire.writers.append(box)
        return boxes

    def _wire(self, key: str, fresh: bool) -> _Wire:
        if fresh or key not in self._latest:
            self._latest[key] = _Wire(key, self._colors.setdefault(key, COLORS[len(self._colors) % len(COLORS)]))
            self._wires.append(self._latest[key])
        return self._latest[key]

    def _straighten(self, boxes: Sequence[_Box]) -> None:
        for box, following in zip(boxes, [*boxes[1:], None], strict=True):
            if box.body:
                self._straighten(box.body)
            if following and not following.body:
                for wire in box.outputs:
                    wire.straight = wire.writers == [box] and wire.readers == [following]

    def _place(self, boxes: Sequence[_Box], left: float, right: float, ink: str, least: float = 0) -> None:
        """Draw `boxes` from the present height down, and to `least` so that a stage has room for its title."""
        drawing = self._drawing
        for box in boxes:
            if self._y - self._cuts[-1] > _STRIP:
                self._cuts.append(self._y - 1)
            top = self._y
            self._y = max(self._label(box, left + 8, right - left - 16, ink), self._ports(box, right)) + 7
            self._y = max(self._y, least) if len(boxes) == 1 else self._y
            if box.body:
                inset = min(9, (right - left - 120) / 6)
                self._y += 2
                self._place(box.body, left + inset, right - inset, ink)
                style: dict[str, Any] = {"fill": ink, "fill_opacity": "0.05", "stroke_dasharray": "5 3"}
            else:
                style = {"fill": "#ffffff"}
            drawing.box(left, top, right - left, self._y - top, 2 if box.body else 5, rx=4, stroke=ink, **style)
            self._go_straight(box, left + 18, _GAP * (box is boxes[-1]))

    def _label(self, box: _Box, x: float, width: float, ink: str) -> float:
        """Write the step's number, name and note, and return the height of the last line."""
        y, number = self._y + 2, box.step.get("place", "").rpartition(" ")[2]
        for line in wrap(f"{number} {box.step['name']}".strip(), width, 10.5):
            self._drawing.text(x, y := y + _ROW, line, 10.5, ink, font_weight="bold")
        for line in wrap(box.step["note"], width, 9):
            self._drawing.text(x, y := y + _ROW - 1, line, 9, GREY)
        return y

    def _ports(self, box: _Box, right: float) -> float:
        """Give each edge at the side of the step a labelled row, and return the height of the last."""
        drawing, y, x = self._drawing, self._y - 1, _RIGHT + 14
        unread = [wire for wire in box.outputs if not wire.readers]
        hidden = unread[_UNREAD_SHOWN:] if len(unread) > _UNREAD_SHOWN + 1 else []
        for side, wires in (("inputs", box.inputs), ("outputs", box.outputs)):
            for wire in (wire for wire in wires if not wire.straight and wire not in hidden):
                spec = spec_text(box.step[side][wire.key]) if side == "outputs" else ""
                for line in wrap(f"{wire.key} {spec}".strip(), _LANES - x - 8):
                    drawing.text(x, (y := y + _ROW - 1) - 2, line, fill=wire.color)
                y += 2
                if side == "inputs":
                    drawing.line([(right + 7, y - 3), (right + 1, y), (right + 7, y + 3)], "none", fill=wire.color)
                if len(wire.readers) + len(wire.writers) > 1 and wire.readers:
                    wire.ports.append((right, y))
                else:
                    drawing.line([(right, y), (_LANES - 10, y)], wire.color)
                    drawing.dot(_LANES - 8, y, wire.color, "#ffffff")
        if hidden:
            drawing.text(x, (y := y + _ROW), f"and {len(hidden)} more that nothing reads", fill=GREY)
        return y

    def _go_straight(self, box: _Box, x: float, margin: float) -> None:
        """Draw and label the arrow to the next step, which has a `margin` above it if it starts a stage."""
        top, wires = self._y, [wire for wire in box.outputs if wire.straight]
        for wire in wires:
            for line in wrap(f"{wire.key} {spec_text(box.step['outputs'][wire.key])}", _RIGHT - x - 60):
                self._y += _ROW - 1
                self._drawing.text(x + 9, self._y + 2, line, fill=wire.color)
        self._y += _GAP
        if wires:
            end = self._y + margin
            self._drawing.line([(x, top), (x, end - 2)], GREY)
            self._drawing.line([(x - 3, end - 7), (x, end - 1), (x + 3, end - 7)], "none", fill=GREY)

    def _route(self) -> None:
        """Join the rows of each wire along a lane. Short wires get the inner lanes, so that fewer cross."""
        lanes: list[list[tuple[float, float]]] = []
        chosen = {}
        for wire in sorted((w for w in self._wires if w.ports), key=lambda w: w.ports[-1][1] - w.ports[0][1]):
            top, bottom = wire.ports[0][1], wire.ports[-1][1]
            free = (n for n, spans in enumerate(lanes) if all(end < top or start > bottom for start, end in spans))
            if (number := next(free, len(lanes))) == len(lanes):
                lanes.append([])
            lanes[number].append((top, bottom))
            chosen[wire] = number
        for wire, number in chosen.items():
            x = _LANES + 4 + number * min(14, (WIDTH - _LANES - 10) / len(lanes))
            self._drawing.line([(x, wire.ports[0][1]), (x, wire.ports[-1][1])], wire.color)
            for start, y in wire.ports:
                self._drawing.line([(start, y), (x, y)], wire.color)
                self._drawing.dot(x, y, wire.color)
