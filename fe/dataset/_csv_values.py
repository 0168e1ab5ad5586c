"""Work out whether a CSV column holds whole numbers, floats, booleans or text, and convert it."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fe._core.errors import DataError, warn
from fe._core.keys import to_list
from fe.dataset._classes import MISSING_WORDS
from fe.dataset._columns import ArrayColumn, Column, ObjectColumn, TextColumn, to_column
from fe.dataset._csv_fields import bytes_of
from fe.dataset._csv_layout import TextTable
from fe.dataset._reading import reading_of

_MISSING = [
    "".join(letters)
    for word in MISSING_WORDS
    for letters in itertools.product(*({letter, letter.upper()} for letter in word))
]
_NUMBER_LIKE = r"^[-+(]?[$€£¥]? ?[-+]?(\d+|\d{1,3}([., ]\d{3})+)([.,]\d+)?[\s\x{a0}]?[-%$€£¥)]?$"
_BLIND_GROUPING = "\u00a0\u202f'\u2019"  # Marks between thousands that can be nothing else.
_ASCII_FORMS = {0x2212: "-", **{point: chr(point - 0xFEE0) for point in range(0xFF0B, 0xFF1A)}}


class Notation(NamedTuple):
    """How numbers are written: the decimal mark, and the characters that may stand between thousands."""

    decimal: str
    grouping: str

    def matches(self, texts: pa.Array) -> np.ndarray:
        point, group = f"[{_literal(self.decimal)}]", f"[{_literal(self.grouping)}]"
        whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}" if self.grouping else r"\d+"
        return _matches(texts, rf"(?i)^[-+]?((({whole})({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf(inity)?)$")

    def parse(self, texts: pa.Array) -> np.ndarray | None:
        """The numbers that it `matches`, or None if they are whole and too long for int64, as identifiers are."""
        for mark in self.grouping:
            texts = _replaced(texts, mark, "")
        return _cast(_replaced(_replaced(texts, "+", ""), self.decimal, "."))


POINT = Notation(".", "," + _BLIND_GROUPING)
COMMA = Notation(",", ". " + _BLIND_GROUPING)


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


class Cells:
    """One column's text, with the cells that may be numbers picked out."""

    def __init__(self, name: str, texts: pa.Array, options: Values) -> None:
        self.name, self.raw, self._options = name, texts, options
        self._is_bare = _is_bare(texts)
        self.trimmed = texts if self._is_bare or not _may_be_padded(texts) else pc.utf8_trim_whitespace(texts)
        self.bare: np.ndarray | None = None
        """The numbers, if pyarrow reads them as they stand."""

    @functools.cached_property
    def no_text(self) -> np.ndarray:
        """Which cells are missing if the column is text."""
        return self._missing(self.trimmed, words=bool(self._options.keep_default_na))

    @functools.cached_property
    def no_number(self) -> np.ndarray:
        """Which cells are missing if it is not."""
        return self._missing(self.trimmed, words=not self._is_bare and self._all_booleans is None)

    @functools.cached_property
    def _all_booleans(self) -> np.ndarray | None:
        return booleans(self.trimmed)

    def booleans(self) -> np.ndarray | None:
        """The cells that are `present` as booleans, if each is one."""
        if booleans(self.start) is None:
            return None
        return booleans(self.present) if self.no_number.any() else self._all_booleans

    @functools.cached_property
    def present(self) -> pa.Array:
        return self.trimmed.filter(~self.no_number) if self.no_number.any() else self.trimmed

    @functools.cached_property
    def start(self) -> pa.Array:
        """The first of the cells that are `present`, which tell most text from numbers."""
        first = self.trimmed[:1000].filter(~self._missing(self.trimmed[:1000], words=True))
        return _plain_numerals(first if len(first) > 100 else self.present[:1000])

    def _missing(self, texts: pa.Array, words: bool) -> np.ndarray:
        options, missing = self._options, np.zeros(len(texts), bool)
        marks = options.na_values.get(self.name) if isinstance(options.na_values, Mapping) else options.na_values
        if options.na_filter and to_list(marks):
            missing = _matches(texts, "|".join(map(_spellings, to_list(marks))))
        if options.na_filter and options.keep_default_na is not False:
            if words:
                return missing | _flags(pc.is_in(texts, pa.array(_MISSING, texts.type)))
            return missing | (pc.binary_length(texts).to_numpy() == 0)
        return missing

    def notations(self, candidates: list[Notation], is_number: bool) -> list[Notation]:
        """Those in which every cell is a number. A leading zero marks an identifier, such as a postcode."""
        candidates = [notation for notation in candidates if notation.matches(self.start).all()]
        if not candidates or not len(self.start):
            return []
        self.bare = _cast(self.present) if self._is_bare or _is_bare(self.present) else None
        if self.bare is None:
            self.present = _plain_numerals(self.present)
        if not is_number and _has_leading_zero(self.present):
            return []
        return [one for one in candidates if self._is_bare_in(one) or one.matches(self.present).all()]

    def numbers(self, notation: Notation) -> np.ndarray | None:
        return self.bare if self._is_bare_in(notation) else notation.parse(self.present)

    def _is_bare_in(self, notation: Notation) -> bool:
        return self.bare is not None and (notation.decimal == "." or self.bare.dtype.kind == "i")

    def text(self) -> Parsed:
        if not self.no_text.any():
            return Parsed(to_column(self.raw), self.no_text)
        coded = pc.dictionary_encode(self.raw)  # Equal cells share one string.
        words, codes = coded.dictionary.to_numpy(zero_copy_only=False), coded.indices.to_numpy()
        absent = np.bincount(codes[self.no_text], minlength=len(words)) > 0
        cells, reading = np.where(absent, np.nan, words)[codes], reading_of(to_column(coded.dictionary.filter(~absent)))
        column = ObjectColumn(cells.tolist(), is_complete=True).read_as(reading) if reading else to_column(cells)
        return Parsed(column, self.no_text)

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


def parse_text(name: str, table: TextTable, options: Values) -> Parsed:
    """A column that is known to be text."""
    return Cells(name, table.columns[name], options).text()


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
    candidates = [notation] if notation else [POINT, COMMA]
    columns = [Cells(name, table.columns[name], options) for name in names]
    fitting = [cells.notations(candidates, cells.name in numbers) for cells in columns]
    proven = {notations[0] for notations in fitting if len(notations) == 1}
    if len(candidates) > 1 and table.delimiter != ";":  # Elsewhere, 8,20 is as likely to be a list of labels.
        proven.discard(COMMA)
    shown = notation or (next(iter(proven)) if len(proven) == 1 else None)
    parsed = {}
    for cells, notations in zip(columns, fitting, strict=True):
        chosen = notation if notations and notation else _choose(cells, notations, proven, table, path)
        values = cells.numbers(chosen) if chosen else cells.booleans()
        if values is None and cells.name in numbers:
            values = _no_numbers(cells, candidates[0], table, path)
        if values is None and not chosen:
            _warn_if_numeric(cells, candidates, table, path)
            _warn_if_padded(cells, table, path)
        parsed[cells.name] = cells.text() if values is None else cells.spread(values)._replace(notation=shown)
    return parsed


def _no_numbers(cells: Cells, notation: Notation, table: TextTable, path: str) -> np.ndarray:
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
    cells: Cells, notations: list[Notation], proven: set[Notation], table: TextTable, path: str
) -> Notation | None:
    if len(notations) < 2:
        return next((notation for notation in notations if notation in proven), None)
    content = bytes_of(cells.present)
    if b"." not in content and b"," not in content:
        return POINT
    if len(proven) == 1:
        return next(iter(proven))
    if table.delimiter == ";":
        marked = _matches(cells.present, "[.,]")
        raise DataError(
            f"{path}, {cells.line_of(marked, table)} in column {cells.name!r} could be a fraction or a number of "
            "thousands. Pass decimal='.' or decimal=',', and thousands if the file marks them."
        )
    return None if b"," in content else POINT


def _is_bare(texts: pa.Array) -> bool:
    """Whether the cells hold nothing but digits, signs, points and exponents."""
    return not any(bytes_of(part).translate(None, b"0123456789+-.eE") for part in (texts[:100], texts))


def _may_be_padded(texts: pa.Array) -> bool:
    """Whether some cell starts or ends with a byte that can belong to a space."""
    column = cast(TextColumn, to_column(texts))
    ends = (column.data.view(np.int8).take(at, mode="clip") for at in (column.offsets[:-1], column.offsets[1:] - 1))
    return any(codes.min() <= ord(" ") for codes in ends)


def _cast(texts: pa.Array) -> np.ndarray | None:
    """The cells as int64 if all are whole, else as float64. None if pyarrow cannot make that of them."""
    is_whole = not any(bytes_of(part).translate(None, b"0123456789+-") for part in (texts[:100], texts))
    try:
        return texts.cast(pa.int64() if is_whole else pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def _replaced(texts: pa.Array, mark: str, by: str) -> pa.Array:
    return pc.replace_substring(texts, mark, by) if mark != by and mark.encode() in bytes_of(texts) else texts


def _has_leading_zero(texts: pa.Array) -> bool:
    """Whether some cell starts as 007 or -01 does."""
    column = cast(TextColumn, to_column(texts))
    first = column.data[column.offsets[:-1]]
    starts = column.offsets[:-1] + ((first == ord("-")) | (first == ord("+")))
    second = column.data[1:].take(starts, mode="clip") if len(column.data) > 1 else first
    rows = np.flatnonzero((column.data.take(starts, mode="clip") == ord("0")) & (second - ord("0") < 10))
    return bool((column.offsets[rows + 1] - starts[rows] > 1).any())


def _plain_numerals(texts: pa.Array) -> pa.Array:
    """Respell typeset minus signs, full-width digits, and the negatives of accounts: (1.50) and 1.50-."""
    if not bytes_of(texts).isascii():
        texts = pa.array([text.translate(_ASCII_FORMS) for text in texts.to_pylist()], pa.large_string())
    for end, pattern in ((")", r"^\(([\d.,]*[.,]\d+)\)$"), ("-", r"^([\d.,]*[.,]\d+)-$")):
        if pc.any(pc.ends_with(texts, end)).as_py():
            texts = pc.replace_substring_regex(texts, pattern, r"-\1")
    return texts


def booleans(texts: pa.Array) -> np.ndarray | None:
    """The cells as booleans, if each is true or false, in any case."""
    try:
        texts[:100].cast(pa.bool_())  # The cast goes through all of a column before it fails.
        values = _flags(texts.cast(pa.bool_()))
    except pa.ArrowInvalid:
        return None
    return values if len(texts) and len(bytes_of(texts)) == 5 * len(texts) - values.sum() else None  # It takes 0 and 1.


def _warn_if_numeric(cells: Cells, candidates: list[Notation], table: TextTable, path: str) -> None:
    """Say why a column that is mostly numbers became text, unless it is one of identifiers."""
    if _matches(cells.start, _NUMBER_LIKE).sum() <= len(cells.start) / 2 or bytes_of(cells.present).isdigit():
        return
    odd = ~candidates[0].matches(cells.present)
    odd = odd if odd.any() else _matches(cells.present, ",")
    if odd.any():
        warn(
            f"{path}: column {cells.name!r} is read as text because of {cells.line_of(odd, table)}. To read numbers, "
            f"pass decimal, thousands, na_values or converters, or skiprows for a row of units. If it is text, pass "
            f"dtype={{{cells.name!r}: str}}."
        )


def _warn_if_padded(cells: Cells, table: TextTable, path: str) -> None:
    """Text is kept as it is typed, so "cat " would quietly be another class than "cat"."""
    if cells.raw.equals(cells.trimmed):
        return
    twins = _flags(pc.not_equal(cells.raw, cells.trimmed)) & _flags(pc.is_in(cells.trimmed, cells.raw)) & ~cells.no_text
    if twins.any():
        row = int(twins.argmax())
        warn(
            f"{path}, line {table.lines[row]}: {cells.raw[row].as_py()[:40]!r} differs from other values of column "
            f"{cells.name!r} only by spaces. To remove them, pass converters={{{cells.name!r}: str.strip}}. To keep "
            f"them, pass dtype={{{cells.name!r}: str}}."
        )


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return _flags(pc.match_substring_regex(texts, pattern))


def _flags(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def _spellings(mark: Any) -> str:
    """A pattern for one of `na_values`. -9 also stands for -9.0, and the reverse."""
    if whole := re.fullmatch(r"(-?\d+)(\.0*)?", str(mark)):
        return rf"^{whole[1]}([.,]0*)?$"
    return f"^{_literal(str(mark))}$"


def _literal(characters: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)
