"""A document of plain text, tables and figures, and its two forms: an HTML page and a PDF.

Every string stays text in both. Only the SVG of a `Figure` is markup, so whoever draws one escapes what goes into it.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

Tone = Literal["good", "bad", "warn", "plain"]

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Badge:
    """A status in a coloured pill."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Mono:
    """Text in a fixed-width font, such as a hash, a path or a key."""

    text: str


Cell = str | Badge | Mono


@dataclass(frozen=True)
class Paragraph:
    """Running text. With a tone it is set off as a notice."""

    text: str
    tone: Tone | None = None


@dataclass(frozen=True)
class Facts:
    """Names beside their values."""

    rows: Sequence[tuple[str, Cell]]


@dataclass(frozen=True)
class Table:
    """Rows under a header, which is repeated on every page. `numeric` lists the columns to align on the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    numeric: Sequence[int] = ()


@dataclass(frozen=True)
class Code:
    """Preformatted text, whose long lines wrap."""

    text: str


@dataclass(frozen=True)
class Figure:
    """An SVG with a width, a height and a viewBox. It shrinks to fit; 680 wide fills the page.

    `pieces` is the same drawing cut into strips, between which the PDF may turn the page.
    """

    svg: str
    caption: str = ""
    pieces: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it, other sections included."""

    title: str
    blocks: Sequence["Block"]


Block = Paragraph | Facts | Table | Code | Figure | Section


@dataclass(frozen=True)
class Document:
    """A report. `status` stands beside the title, and `footer` on every page."""

    title: str
    sections: Sequence[Section]
    subtitle: str = ""
    status: Badge | None = None
    footer: str = ""


def to_html(document: Document) -> str:
    """One file that needs no other, runs no script and makes no request."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_template("page.html")).render(document=_plain(document))


def to_pdf(document: Document) -> bytes:
    """A4 pages. Letters that the built-in fonts lack are taken from the fonts of the system."""
    import typst

    data = json.dumps(_plain(document), ensure_ascii=False)
    return typst.compile(_template("page.typ").encode(), format="pdf", sys_inputs={"document": data})


def printable(text: str) -> str:
    """`text` with control characters, direction overrides and lone surrogates written as escapes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _template(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


def _plain(value: Any) -> Any:
    """The document as JSON values, where each block and cell names its kind."""
    if dataclasses.is_dataclass(value):
        plain = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, Table):
            plain["widths"] = _column_widths(value)
        return {"kind": type(value).__name__, **plain}
    if isinstance(value, str):
        return printable(value).expandtabs(4)
    return value if value is None or isinstance(value, int) else [_plain(item) for item in value]


def _column_widths(table: Table) -> list[float]:
    """Each column's share of the width, in percent. Short columns get what they need, and long ones share the rest."""
    if any(len(row) != len(table.header) for row in table.rows):
        raise ValueError(f"Each row of a table needs one cell for each of {list(table.header)}.")

    def length(cell: Cell) -> float:
        if isinstance(cell, str):
            return max(map(len, cell.split("\n"))) + 3
        return 1.1 * length(cell.text) + 2 * isinstance(cell, Badge)

    needs = [max(map(length, column)) for column in zip(table.header, *table.rows, strict=True)]
    widths, left = list(needs), 105.0  # About as many letters fit on a line.
    for done, column in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        widths[column] = min(needs[column], left / (len(needs) - done))
        left -= widths[column]
    return [round(100 * width / sum(widths), 2) for width in widths]
