"""A table's columns in ONNX: the fill of missing cells, and `Columns`."""

import re
from collections.abc import Sequence
from numbers import Real

import numpy as np

from fe._inference.onnx.graph import TEXT, Unconvertible, Value
from fe.dataset._classes import MISSING_WORDS
from fe.op.numpyop import Columns
from fe.op.numpyop._cells import Category, has_numbers

_OTHER_SPACE = r"[\t-\r\x1c-\x1f\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}]"
"""All that `str.strip` removes apart from the space, which is the only one that ONNX Runtime can."""


def filled(cells: Value, key: str, fill: object) -> Value:
    """`cells` with the value that the training data gave to its missing ones."""
    if cells.dtype == TEXT:
        text = "" if fill is None or fill != fill else str(fill)
        return (~cells.op("RegexFullMatch", pattern=" *")).where(cells, text).shaped(cells.shape)
    if cells.dtype.kind != "f" or fill is None:
        return cells
    if not isinstance(fill, Real):
        return cells.unless(cells.op("IsNaN"), f"The column {key!r} has a gap, and its fill is no number")
    return (~cells.op("IsNaN")).where(cells, fill).shaped(cells.shape)


def encode(op: Columns, columns: Sequence[Value]) -> list[Value]:
    """The op's outputs, with the values that it has fitted."""
    fitted, given = op.fitted, dict(zip(op.inputs, columns, strict=True))
    rows = columns[0].along("Reshape", [0, -1]).sizes().take([0], 0)
    nothing = rows.graph.add("ConstantOfShape", [rows.op("Concat", [0], axis=0)], np.float32)
    parts, ids = [nothing], [nothing.astype(np.int64)]
    for key in op.numeric:
        if given[key].dtype == TEXT:
            raise Unconvertible(f"the numeric column {key!r} holds text. Export with an `example` that has numbers")
        about, numbers = fitted["numeric"][key], given[key].astype(np.float64).along("Reshape", [0, -1])
        numbers = numbers.unless(numbers.op("IsInf"), f"The numeric column {key!r} holds an infinite value")
        whole = (~numbers.op("IsNaN")).where(numbers, about["fill"])
        parts.append(((whole - about["mean"]) / about["scale"]).astype(np.float32))
    for key in op.categorical:
        cells, vocabulary = given[key].along("Reshape", [0, 1]), fitted["categorical"][key]
        if any(isinstance(one, str) != (cells.dtype == TEXT) for one in vocabulary if one is not None):
            raise Unconvertible(f"the column {key!r} is text in some samples and a number in others. Make it one")
        ids.append(_ids_of_text(cells, vocabulary, key) if cells.dtype == TEXT else _ids_of_numbers(cells, vocabulary))
        if len(op.outputs) == 1:
            parts.append(ids[-1].op("Equal", np.arange(1, len(vocabulary) + 1)).astype(np.float32))
    vectors = nothing.op("Concat", *parts[1:], axis=1).shaped((None, op.width))
    if len(op.outputs) == 1:
        return [vectors]
    return [vectors, ids[0].op("Concat", *ids[1:], axis=1).shaped((None, len(op.categorical)))]


def _ids_of_text(cells: Value, vocabulary: Sequence[Category], key: str) -> Value:
    graph = cells.graph
    odd = cells.op("RegexFullMatch", pattern=rf"(?s) *{_OTHER_SPACE}.*|.*{_OTHER_SPACE} *")
    cells = cells.unless(odd, f"The column {key!r} has white space other than spaces around a text. Strip it")
    if has_numbers(vocabulary):
        missing = cells.op("RegexFullMatch", pattern=f"(?i) *({'|'.join(map(re.escape, MISSING_WORDS))}) *")
        cells = (~missing).where(cells, "").shaped(cells.shape)
    # One piece at most is the text without its outer spaces. A blank has none, so each batch gets a text that has.
    words = graph.add("StringSplit", [cells.op("Concat", [["x"]], axis=0)], TEXT, results=2, maxsplit=0)
    stripped = words.along("Slice", [0], [-1]).take(0, 2)
    table = {"keys_strings": [one or "" for one in vocabulary], "values_int64s": range(1, len(vocabulary) + 1)}
    return graph.add("ai.onnx.ml.LabelEncoder", [stripped], np.int64, default_int64=0, **table)  # type: ignore[arg-type]


def _ids_of_numbers(cells: Value, vocabulary: Sequence[Category]) -> Value:
    if cells.dtype.kind != "f":
        cells = cells.astype(np.int64)
    known = {one: number for number, one in enumerate(vocabulary, 1) if one is not None and _holds(cells.dtype, one)}
    matches = cells.op("Equal", [*known, 0]).astype(np.int64)
    ids = (matches * [*known.values(), 0]).along("ReduceSum", [1])
    if None in vocabulary and cells.dtype.kind == "f":
        return ids + cells.op("IsNaN").astype(np.int64) * len(vocabulary)
    return ids


def _holds(dtype: np.dtype, number: Category) -> bool:
    """Whether some cell of this type is the category `number`."""
    cell = dtype.type(number)
    return (int(cell) if float(cell).is_integer() else float(str(cell))) == number
