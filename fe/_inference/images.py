"""Let ops that were written for image files take pixels, and the other way round."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._inference.narrowing import narrowed
from fe._inference.recipe import Recipe
from fe._plan.node import Node, writes
from fe.op.numpyop import LambdaOp, NumpyOp
from fe.op.numpyop.univariate import ReadImage

_FLAGS = {(): "gray", (1,): "gray", (3,): "color", (4,): "unchanged"}


def image_readers(recipe: Recipe) -> dict[str, ReadImage]:
    """The keys of the data whose files a ReadImage opens, with that op."""
    return {
        key: node.op
        for place, node in reversed(list(enumerate(recipe.before)))
        if isinstance(node.op, ReadImage)
        for key in node.op.inputs[: 1 if node.op.reduces() else None]
        if key not in writes(recipe.before[:place])
    }


def taking_pixels(recipe: Recipe, sample: Mapping[str, Any]) -> Recipe:
    """The recipe without the reading of those images that `sample` holds as arrays. One that reduces them stays."""
    pixels = {key for key in image_readers(recipe) if getattr(sample.get(key), "ndim", 0) > 1}
    before: list[Node[NumpyOp]] = []
    for node in recipe.before:
        if not (isinstance(node.op, ReadImage) and pixels.intersection(node.op.inputs)) or node.op.reduces():
            before.append(node)
            continue
        pairs = zip(node.op.inputs, node.op.outputs, strict=True)
        before += filter(None, [narrowed(node, lambda source, _: source not in pixels)])
        before += [Node(LambdaOp(np.atleast_3d, *pair), node.place) for pair in pairs if pair[0] in pixels]
    return replace(recipe, before=tuple(before))


def taking_files(recipe: Recipe, key: str, spec: Mapping[str, Any] | None) -> Recipe:
    """The recipe with a ReadImage in front, if the training data held `key` as pixels, which `spec` describes."""
    if key in image_readers(recipe) or not spec or spec["dtype"] == "str":
        return recipe
    channels = tuple(spec["shape"][2:])
    if spec["dtype"] != "uint8" or len(spec["shape"]) < 2 or channels not in _FLAGS:
        raise DataError(
            f"The ops take {key!r} as {spec['dtype']}{spec['shape']}, so image files cannot stand in for it: they give "
            "uint8 pixels of shape (H, W) or (H, W, C). Load them as the training data was loaded, and pass the array."
        )
    ops = [ReadImage(key, key, color_flag=_FLAGS[channels]), *([] if channels else [LambdaOp(_plane, key, key)])]
    return replace(recipe, before=(*(Node(op, "added to read the files") for op in ops), *recipe.before))


def _plane(image: np.ndarray) -> np.ndarray:
    return image[..., 0]
