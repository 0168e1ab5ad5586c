"""The batches on which an ONNX file is traced and checked, and what fe makes of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._inference.examples import Sample
from fe._inference.images import image_readers, taking_pixels
from fe._inference.onnx.geometry import MOVES
from fe._inference.onnx.graph import TEXT, Shape
from fe._inference.onnx.ops import arguments_of
from fe._inference.predictor import Predictor
from fe._inference.rows import Arrays, Rows
from fe._plan.node import reads, writes
from fe.op.numpyop import Columns
from fe.op.numpyop._cells import to_categories, to_numbers
from fe.op.numpyop.univariate._base import convert

_PREDICTED = 8
"""How many of the made-up sizes go through the models too."""


@dataclass
class Case:
    """One batch.

    Attributes:
        inputs: What the ONNX file is given.
        batch: What the Pipeline gives the Network.
        outputs: What `predict` gives. Empty if only the Pipeline is checked on it.
    """

    inputs: Arrays
    batch: Mapping[str, Any]
    outputs: Arrays


def cases_for(predictor: Predictor, examples: Sequence[Sample]) -> list[Case]:
    """Batches of the examples, of which the first has 3 samples, and of images of other sizes if the ops take them."""
    readers = image_readers(predictor.recipe)
    samples = [{key: _pixels(readers.get(key), value) for key, value in one.items()} for one in examples]
    recipe = taking_pixels(predictor.recipe, samples[0])
    columns = _columns(predictor, samples)
    rows = Rows(predictor.stepper(recipe), strict=False)

    def case(group: Sequence[Sample], predicted: bool = True) -> Case:
        batch = predictor.batch(recipe, group)
        inputs = {key: np.stack([columns[key](sample[key]) for sample in group]) for key in recipe.inputs}
        return Case(inputs, batch, rows.of(batch, len(group)) if predicted else {})

    alike: dict[Any, list[Sample]] = {}
    for sample in samples:
        alike.setdefault(tuple(np.shape(sample[key]) for key in recipe.inputs), []).append(sample)
    groups = list(alike.values())
    cases = [case(group) for group in ((groups[0] * 3)[:3], *groups, samples[:1])]
    for number, sample in enumerate(_other_sizes(predictor, samples[0])):
        with suppress(Exception):  # `predict` does not take that size.
            cases.append(case([sample], number < _PREDICTED))
    return cases


def shape_of(arrays: Sequence[Any]) -> Shape:
    """The shape that some batches share."""
    sizes = zip(*(np.shape(array)[1:] for array in arrays), strict=True)
    return (None, *(axis[0] if len(set(axis)) == 1 else None for axis in sizes))


def difference(expected: Mapping[str, Any], found: Arrays, tolerance: float, tipped: float) -> str | None:
    """The first way in which `found` is not `expected`, if any.

    Args:
        expected: The right arrays.
        found: The arrays to check.
        tolerance: How far a float may be off, as a share of the largest of its array.
        tipped: The share of an array of whole numbers, such as a mask, that may differ.
    """
    for key, value in found.items():
        wanted = np.asarray(expected[key])
        if value.shape != wanted.shape:
            return f"{key!r} should have the shape {wanted.shape}, but has {value.shape}"
        if wanted.dtype.kind == "f":
            scale = max(float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)), 0.01)
            wrong = np.flatnonzero(~np.isclose(value, wanted, 0, tolerance * scale, equal_nan=True))
        else:
            wrong = np.flatnonzero(value != wanted)
        is_whole = wanted.dtype.kind != "f" or np.array_equal(wanted, np.round(wanted))
        if len(wrong) > is_whole * tipped * wanted.size:
            return f"{key!r} should hold {wanted.flat[wrong[0]]}, but holds {value.flat[wrong[0]]}"
    return None


def _pixels(reader: Any, value: Any) -> Any:
    if reader is None:
        return value
    return np.atleast_3d(value) if np.ndim(value) > 1 else convert(reader, value)


def _columns(predictor: Predictor, samples: Sequence[Sample]) -> dict[str, Any]:
    """For each input, the function from a sample's value to the array that the file takes, of one type for all."""
    nodes, vocabularies = predictor.recipe.all_nodes(), dict[str, Any]()
    for place, node in enumerate(nodes):
        if isinstance(node.op, Columns):
            known = dict.fromkeys(node.op.numeric, ()) | node.op.fitted["categorical"]
            vocabularies |= {key: known[key] for key in known.keys() - set(writes(nodes[:place]))}
    others = reads([node for node in nodes if not isinstance(node.op, Columns)])

    def reader(key: str) -> Any:
        arrays = [np.asarray(sample[key]) for sample in samples]
        if any(isinstance(category, str) for category in vocabularies.get(key, ())):
            return lambda cell: np.full(np.shape(cell), _text(cell, key), TEXT)
        if all(array.dtype.kind in "biuf" for array in arrays):
            dtype = np.result_type(*arrays).newbyteorder("=")
            # A column of whole numbers may have a gap or a fraction later, which its own type could not hold.
            if key in vocabularies and key not in others and dtype.kind != "f" and _fit_floats(vocabularies[key]):
                dtype = np.dtype(np.float64)
            return lambda value: np.asarray(value, dtype)
        if key in vocabularies:
            return lambda cell: to_numbers([cell], key).reshape(np.shape(cell))
        raise GraphError(
            f"Cannot export to ONNX: the input {key!r} holds {arrays[0].dtype} values, but only numbers convert, and "
            "text that goes straight to Columns. Export with an `example` that has numbers, or a bundle."
        )

    return {key: reader(key) for key in predictor.recipe.inputs}


def _fit_floats(categories: Sequence[Any]) -> bool:
    return all(abs(category or 0) < 2**53 for category in categories)


def _text(cell: Any, key: str) -> str:
    category = to_categories([cell], key)[0][0]
    return "" if category is None else str(category)


def _other_sizes(predictor: Predictor, sample: Sample) -> Iterator[Sample]:
    """`sample` with its images in other sizes, each a mosaic of random pixels of the image itself."""
    moved: set[str] = set()
    targets = []
    for node in reversed((*predictor.recipe.before, *predictor.recipe.after)):
        if type(node.op) in MOVES or moved.intersection(node.op.outputs):
            moved.update(node.op.inputs)
        if type(node.op) in MOVES and "height" in (given := arguments_of(node.op)):
            targets += [(given["height"] * times, given["width"] * times) for times in (1, 2, 3)]
    images = {key: np.asarray(sample[key]) for key in sample if key in moved and np.ndim(sample[key]) in (2, 3)}
    if not images:
        return
    rng = np.random.default_rng(0)
    height, width = next(iter(images.values())).shape[:2]
    near = [(height + 1, width + 3), (height // 2 + 1, width // 3 + 1), (height + 32, width + 64)]
    for size in [*near, (331, 517), (410, 263), (11, 13), *targets, *rng.integers(9, 300, (16, 2))]:
        pixels = {key: image.reshape(-1, *image.shape[2:]) for key, image in images.items()}
        yield {**sample, **{key: rng.choice(flat, tuple(size)) for key, flat in pixels.items()}}
