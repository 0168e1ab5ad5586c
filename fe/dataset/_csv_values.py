"""Work out whether a CSV column holds whole numbers, floats, booleans or text, and convert it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fe._core.errors import DataError, warn
from fe._core.keys import to_list
from fe.dataset._columns import ArrayColumn, Column, ObjectColumn, to_column
from fe.dataset._csv_layout import MAX_FIELD_BYTES, TextTable, too_long

# Words that stand for a missing number. In a column of text they are text.
_MISSING = r"(?i)^(|[-+]?nan|n/?a|#n/a|#n/a n/a|#na|<na>|null|none|-?1\.#(ind|qnan))$"
_NUMBER_LIKE = r"^[-+(]?[$€£¥]? ?[-+]?(\d+|\d{1,3}([., ]\d{3})+)([.,]\d+)?[\s\x{a0}]?[-%$€£¥)]?$"
_BLIND_GROUPING = "\u00a0\u202f'\u2019"  # Marks between thousands that can be nothing else.
_ASCII_FORMS = {0x2212: "-", **{point: chr(point - 0xFEE0) for point in range(0xFF0B, 0xFF1A)}}


class Notation(NamedTuple):
    """How numbers are written: the decimal mark, and the characters that may stand between thousands."""

    decimal: str
    grouping: str

    def matches(self, texts: pa.Array) -> np.ndarray:
        point, group = _one_of(self.decimal), _one_of(self.grouping)
        whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}" if self.grouping else r"\d+"
        return _matches(texts, rf"(?i)^[-+]?((({whole})({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf(inity)?)$")

    def parse(self, texts: pa.Array) -> np.ndarray | None:
        """The numbers, or None if they are whole and too long for int64, as identifiers are."""
        texts = pc.replace_substring_regex(texts, r"^\+" + (f"|{_one_of(self.grouping)}" if self.grouping else ""), "")
        if not _matches(texts, r"^-?\d+$").all():
            return pc.replace_substring(texts, self.decimal, ".").cast(pa.float64()).to_numpy()
        try:
            return texts.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            return None


_POINT = Notation(".", "," + _BLIND_GROUPING)
_COMMA = Notation(",", ". " + _BLIND_GROUPING)


@dataclass
class Values:
    """The arguments of `pandas.read_csv` that say how values are written."""

    decimal: str | None = None
    thousands: str | None = None
    na_values: Any = None
    keep_default_na: bool | None = None
    na_filter: bool = True

    def notation(self) -> Notation | None:
        """The one that `decimal` or `thousands` gives."""
        if not (self.decimal or self.thousands):
            return None
        return Notation(self.decimal or ("," if self.thousands == "." else "."), self.thousands or "")


class Parsed(NamedTuple):
    """A converted column, and which of its cells held nothing. Those are NaN."""

    column: Column
    missing: np.ndarray
    notation: Notation | None = None
    """That of its numbers, if it was given or they show it."""


class _Cells:
    """One column's text, with the cells that may be numbers picked out."""

    def __init__(self, name: str, texts: list[str], options: Values) -> None:
        self.name = name
        self.raw = pa.array(texts, pa.large_string())
        trimmed = pc.utf8_trim_whitespace(self.raw)
        marks = options.na_values.get(name) if isinstance(options.na_values, Mapping) else options.na_values
        self.no_text = self.no_number = np.zeros(len(texts), bool)
        if options.na_filter and to_list(marks):
            self.no_text = self.no_number = _matches(trimmed, "|".join(map(_spellings, to_list(marks))))
        if options.na_filter and options.keep_default_na is not False:
            self.no_number = self.no_number | _matches(trimmed, _MISSING)
            self.no_text = self.no_number if options.keep_default_na else self.no_text | _matches(trimmed, "^$")
        self.trimmed = trimmed
        self.present = _plain_numerals(trimmed.filter(pa.array(~self.no_number)))

    def notations(self, candidates: list[Notation], is_number: bool) -> list[Notation]:
        """Those in which every cell is a number. A leading zero marks an identifier, such as a postcode."""
        candidates = [notation for notation in candidates if notation.matches(self.present[:100]).all()]
        if not candidates or not len(self.present) or (not is_number and _matches(self.present, r"^[-+]?0\d").any()):
            return []
        return [notation for notation in candidates if notation.matches(self.present).all()]

    def text(self) -> Parsed:
        if not self.no_text.any():
            return Parsed(to_column(self.raw), self.no_text)
        pairs = zip(self.raw.to_pylist(), self.no_text.tolist(), strict=True)
        return Parsed(to_column([np.nan if missing else text for text, missing in pairs]), self.no_text)

    def spread(self, values: np.ndarray) -> Parsed:
        """The values of the cells that are present, with NaN for the others."""
        if not self.no_number.any():
            return Parsed(ArrayColumn(values, plain=True), self.no_number)
        exact = values.dtype.kind == "f" or (values.dtype.kind == "i" and (np.abs(values) <= 2**53).all())
        full = np.full(len(self.raw), np.nan, float if exact else object)
        full[~self.no_number] = values
        return Parsed(ArrayColumn(full, plain=True) if exact else ObjectColumn(full.tolist()), self.no_number)

    def line_of(self, flags: np.ndarray, table: TextTable) -> str:
        """The line and the value of the first flagged cell among those present."""
        first = int(flags.argmax())
        return f"line {table.lines[~self.no_number][first]}: {self.present[first].as_py()[:40]!r}"


def check_sizes(table: TextTable, path: str) -> None:
    """Refuse a field whose characters are within the limit while its bytes are not."""
    for texts in table.columns.values():
        if max(map(len, texts)) > MAX_FIELD_BYTES // 4:
            for line, text in zip(table.lines, texts, strict=True):
                if len(text.encode()) > MAX_FIELD_BYTES:
                    raise too_long(path, line)


def parse_text(name: str, table: TextTable, options: Values) -> Parsed:
    """A column that is known to be text."""
    return _Cells(name, table.columns[name], options).text()


def parse_columns(
    names: list[str],
    table: TextTable,
    options: Values,
    path: str,
    numbers: Collection[str] = (),
    notation: Notation | None = None,
) -> dict[str, Parsed]:
    """Convert the columns `names`. The file's clear numbers decide how its unclear ones, such as 1,234, are read.

    The columns `numbers` are known to hold no text, and a `notation` is known to be the file's.
    """
    notation = notation or options.notation()
    candidates = [notation] if notation else [_POINT, _COMMA]
    columns = [_Cells(name, table.columns[name], options) for name in names]
    fitting = [cells.notations(candidates, cells.name in numbers) for cells in columns]
    proven = {notations[0] for notations in fitting if len(notations) == 1}
    if len(candidates) > 1 and table.delimiter != ";":  # Elsewhere, 8,20 is as likely to be a list of labels.
        proven.discard(_COMMA)
    shown = notation or (next(iter(proven)) if len(proven) == 1 else None)
    parsed = {}
    for cells, notations in zip(columns, fitting, strict=True):
        chosen = notation if notations and notation else _choose(cells, notations, proven, table, path)
        values = chosen.parse(cells.present) if chosen else _booleans(cells.present)
        if values is None and cells.name in numbers:
            values = _no_numbers(cells, candidates[0], table, path)
        if values is None and not chosen:
            _warn_if_numeric(cells, candidates, table, path)
            _warn_if_padded(cells, table, path)
        parsed[cells.name] = cells.text() if values is None else cells.spread(values)._replace(notation=shown)
    return parsed


def _no_numbers(cells: _Cells, notation: Notation, table: TextTable, path: str) -> np.ndarray:
    """The values of a column that should hold numbers but gave none. It must be blank."""
    if not len(cells.present):
        return np.empty(0)
    odd = ~notation.matches(cells.present)
    odd = odd if odd.any() else _matches(cells.present, r",|\d{19}")
    raise DataError(
        f"{path}, {cells.line_of(odd, table)} in column {cells.name!r} is no number as the training data wrote them. "
        "Mend it, or read the file with CSVDataset and its decimal, thousands or na_values, and pass that."
    )


def _choose(
    cells: _Cells, notations: list[Notation], proven: set[Notation], table: TextTable, path: str
) -> Notation | None:
    if len(notations) < 2:
        return next((notation for notation in notations if notation in proven), None)
    marked = _matches(cells.present, "[.,]")
    if not marked.any():
        return _POINT
    if len(proven) == 1:
        return next(iter(proven))
    if table.delimiter == ";":
        raise DataError(
            f"{path}, {cells.line_of(marked, table)} in column {cells.name!r} could be a fraction or a number of "
            "thousands. Pass decimal='.' or decimal=',', and thousands if the file marks them."
        )
    return None if _matches(cells.present, ",").any() else _POINT


def _plain_numerals(texts: pa.Array) -> pa.Array:
    """Respell typeset minus signs, full-width digits, and the negatives of accounts: (1.50) and 1.50-."""
    if not _matches(texts[:100], r"\p{Nd}").any():
        return texts
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pa.array([text.translate(_ASCII_FORMS) for text in texts.to_pylist()], pa.large_string())
    if _matches(texts, r"[-)]$").any():
        for pattern in (r"^\(([\d.,]*[.,]\d+)\)$", r"^([\d.,]*[.,]\d+)-$"):
            texts = pc.replace_substring_regex(texts, pattern, r"-\1")
    return texts


def _booleans(texts: pa.Array) -> np.ndarray | None:
    if not len(texts) or not _matches(texts, "(?i)^(true|false)$").all():
        return None
    return _matches(texts, "(?i)^true$")


def _warn_if_numeric(cells: _Cells, candidates: list[Notation], table: TextTable, path: str) -> None:
    """Say why a column that is mostly numbers became text, unless it is one of identifiers."""
    if _matches(cells.present[:1000], _NUMBER_LIKE).sum() <= len(cells.present[:1000]) / 2:
        return
    odd = ~candidates[0].matches(cells.present)
    odd = odd if odd.any() else _matches(cells.present, ",")
    if odd.any():
        warn(
            f"{path}: column {cells.name!r} is read as text because of {cells.line_of(odd, table)}. To read numbers, "
            f"pass decimal, thousands, na_values or converters, or skiprows for a row of units. If it is text, pass "
            f"dtype={{{cells.name!r}: str}}."
        )


def _warn_if_padded(cells: _Cells, table: TextTable, path: str) -> None:
    """Text is kept as it is typed, so "cat " would quietly be another class than "cat"."""
    padded = pc.not_equal(cells.raw, cells.trimmed)
    if not pc.any(padded).as_py():
        return
    twins = pc.and_(padded, pc.is_in(cells.trimmed, cells.raw)).to_numpy(zero_copy_only=False) & ~cells.no_text
    if twins.any():
        row = int(twins.argmax())
        warn(
            f"{path}, line {table.lines[row]}: {cells.raw[row].as_py()[:40]!r} differs from other values of column "
            f"{cells.name!r} only by spaces. To remove them, pass converters={{{cells.name!r}: str.strip}}. To keep "
            f"them, pass dtype={{{cells.name!r}: str}}."
        )


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _spellings(mark: Any) -> str:
    """A pattern for one of `na_values`. -9 also stands for -9.0, and the reverse."""
    if whole := re.fullmatch(r"(-?\d+)(\.0*)?", str(mark)):
        return rf"^{whole[1]}([.,]0*)?$"
    return "^" + "".join(map(_one_of, str(mark))) + "$"


def _one_of(characters: str) -> str:
    return "[" + "".join(rf"\x{{{ord(character):x}}}" for character in characters) + "]"
