"""The built-in NumpyOps in ONNX, with the arithmetic of each in its own order and precision."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._core.part import made_at
from fe._inference.onnx import columns, scores
from fe._inference.onnx.geometry import MOVES, Arguments
from fe._inference.onnx.graph import TEXT, Unconvertible, Value
from fe._plan.node import Node
from fe.op.numpyop import Columns, univariate
from fe.op.op import Op


def refusal(node: Node, cause: object) -> GraphError:
    return GraphError(f"Cannot export {node.label} to ONNX: {cause}.\n{made_at(node.op)}")


def check_convertible(nodes: Sequence[Node]) -> None:
    """Raise for the first of these NumpyOps that has no ONNX form. A subclass has none, since it may do anything."""
    for node in nodes:
        if isinstance(node.op, univariate.ReadImage) and node.op.reduces():
            raise refusal(
                node,
                "its min_side reduces each image by a factor of its own. Give it mode='!infer', and add a ReadImage "
                "without min_side for mode='infer', or export a bundle, as to model.fe",
            )
        if type(node.op) not in (univariate.ReadImage, *_WHOLE, *MOVES, *_TRANSFORMS):
            names = ", ".join(sorted(kind.__name__ for kind in (*_WHOLE, *MOVES, *_TRANSFORMS)))
            raise refusal(
                node,
                f"of the NumpyOps, only {names} convert. Use those, write it as a TensorOp (fe.op.tensorop has "
                "Softmax, Sigmoid, Argmax and a LambdaOp), leave its output out of `keys`, or export a bundle, as to "
                "model.fe",
            )


def convert_ops(nodes: Sequence[Node], given: Mapping[str, Value]) -> dict[str, Value]:
    """The values of all keys after `nodes`. A ReadImage gets the pixels that it would read."""
    values = dict(given)
    for node in nodes:
        try:
            if nested := [key for key in node.op.inputs if key not in values]:
                raise Unconvertible(f"{nested[0]!r} is not one tensor. Give each of its parts a key")
            values.update(zip(node.op.outputs, _convert(node.op, [values[key] for key in node.op.inputs]), strict=True))
        except Unconvertible as cause:
            raise refusal(node, cause) from None
    return values


def _convert(op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
    if isinstance(op, univariate.ReadImage):
        return inputs
    if type(op) in _WHOLE:
        return _WHOLE[type(op)](op, inputs)
    if any(value.dtype == TEXT for value in inputs):
        raise Unconvertible("it takes text, which only Columns can. Export with an `example` that has numbers")
    given = arguments_of(op)
    if type(op) in _TRANSFORMS:
        return [_TRANSFORMS[type(op)](value, given) for value in inputs]
    if given["bbox_in"] or given["keypoints_in"] or isinstance(given["masks_in"], str):
        raise Unconvertible("it moves boxes, keypoints or a stack of masks. Only images and single masks convert")
    moved = []
    for place, value in enumerate(inputs):
        flat, is_mask = len(value.shape) == 3, place > 0 or not given["image_in"]
        result = MOVES[type(op)](_expand_dims(value, {"axis": -1}) if flat else value, given, is_mask)
        moved.append(result.along("Squeeze", [3]).shaped(result.shape[:3]) if flat else result)
    return moved


def arguments_of(op: Op) -> dict[str, Any]:
    """The op's arguments and defaults by name. One that the op keeps as an attribute has the value that it has now."""
    args, kwargs = op.__fe_arguments__
    bound = inspect.signature(type(op).__init__).bind(op, *args, **kwargs)
    bound.apply_defaults()
    kept = vars(type(op)(*args, **kwargs))  # The op does not read an attribute that was only added to it.
    return {name: getattr(op, name) if name in kept else value for name, value in bound.arguments.items()}


def _exact(value: Value) -> Value:
    return value.astype(np.promote_types(value.dtype, np.float32))


def _white(dtype: np.dtype) -> float:
    return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0


def _minmax(value: Value, given: Arguments) -> Value:
    rows = _exact(value).along("Reshape", [0, -1])
    low, high = (rows.along(kind, [1]) for kind in ("ReduceMin", "ReduceMax"))
    # ONNX Runtime may pass over a NaN, which in NumPy spoils the whole sample.
    high = high + (rows - rows).along("ReduceSum", [1])
    scaled = (rows - low) / (high - low).op("Max", given["epsilon"])
    scaled = scaled * (given["new_max"] - given["new_min"]) + given["new_min"]
    return scaled.astype(np.float32).along("Reshape", value.sizes()).shaped(value.shape)


def _normalize(value: Value, given: Arguments) -> Value:
    white = given["max_pixel_value"] or 255.0
    mean, std = (np.squeeze(np.ravel(given[name]).astype(np.float64)) * white for name in ("mean", "std"))
    return ((_exact(value) - mean) * (1 / std)).astype(np.float32).shaped(value.shape)


def _to_float(value: Value, given: Arguments) -> Value:
    return (value.astype(np.float32) / (given["max_value"] or _white(value.dtype))).shaped(value.shape)


def _from_float(value: Value, given: Arguments) -> Value:
    dtype: np.dtype = np.dtype(given["dtype"])
    scaled = value.astype(np.float64) * (given["max_value"] or _white(dtype))
    if dtype.kind in "ui":
        bounds = np.iinfo(dtype)
        scaled = scaled.op("Round").clip(bounds.min, np.nextafter(bounds.max + 1.0, 0) // 1)
    return scaled.astype(dtype).shaped(value.shape)


def _binarize(value: Value, given: Arguments) -> Value:
    threshold = float(given["threshold"])
    if value.dtype.kind == "f":  # NumPy compares in the type of the array.
        threshold = float(value.dtype.type(threshold))
    return (value.astype(np.float64) >= threshold).astype(np.float32).shaped(value.shape)


def _expand_dims(value: Value, given: Arguments) -> Value:
    place = given["axis"] % len(value.shape) + 1
    return value.along("Unsqueeze", [place]).shaped((*value.shape[:place], 1, *value.shape[place:]))


def _channel_transpose(value: Value, given: Arguments) -> Value:
    order = [0, *(int(axis) % len(given["axes"]) + 1 for axis in given["axes"])]
    return value.op("Transpose", perm=order).shaped([value.shape[axis] for axis in order])


def _reshape(value: Value, given: Arguments) -> Value:
    shape = np.atleast_1d(given["shape"]).tolist()
    rest = math.prod(size or 0 for size in value.shape[1:]) // abs(math.prod(shape)) or None
    return value.along("Reshape", [0, *shape]).shaped([None, *(rest if size == -1 else size for size in shape)])


def _to_array(value: Value, given: Arguments) -> Value:
    dtype = value.dtype if given["dtype"] is None else np.dtype(given["dtype"])
    if dtype.kind not in "biuf":
        raise Unconvertible(f"it gives {dtype}. Only numbers convert")
    return value.astype(dtype).shaped(value.shape)


def _onehot(value: Value, given: Arguments) -> Value:
    count, smoothing = given["num_classes"], given["label_smoothing"]
    shape = (None,) if value.shape[1:] == (1,) else value.shape
    labels = value.astype(np.float64).along("Reshape", [0] * len(shape) + [1] if len(shape) > 1 else [0, 1])
    wrong = ~((labels >= 0) & (labels < count) & labels.op("Equal", labels.op("Floor")))
    hot = labels.unless(wrong, f"Onehot takes whole numbers from 0 to {count - 1}").op("Equal", np.arange(count))
    on = value.graph.constant(1 - smoothing + smoothing / count, np.float32)
    return hot.where(on, smoothing / count).shaped((*shape, count))


def _pad_sequence(value: Value, given: Arguments) -> Value:
    length, fill = given["max_len"], np.asarray(given["value"])
    with np.errstate(invalid="ignore"):
        fits = value.dtype.kind == "f" or fill.astype(value.dtype) == fill
    kept = value.along("Slice", [0], [length], [1]).astype(
        value.dtype if fits else np.promote_types(value.dtype, fill.dtype)
    )
    axis = value.graph.constant(np.arange(len(value.shape)) == 1, np.int64)
    padding = kept.graph.constant(fill, kept.dtype).along("Expand", kept.sizes() + axis * (length - kept.size(1) * 2))
    first, last = (kept, padding) if given["append"] else (padding, kept)
    return first.op("Concat", last, axis=1).shaped((None, length, *value.shape[2:]))


def _to_gray(value: Value, given: Arguments) -> Value:
    if value.shape[3:] != (3,):
        return value
    if value.dtype == np.uint8:  # OpenCV's weights, in 15 bits.
        gray = ((value.astype(np.int32) * [9798, 19235, 3735]).along("ReduceSum", [3]) + 16384) / 32768
    elif value.dtype.kind == "f":
        gray = (value.astype(np.float32) * [0.299, 0.587, 0.114]).along("ReduceSum", [3])
    else:
        raise Unconvertible(f"OpenCV's rounding of {value.dtype} cannot be matched. Put ToFloat before it")
    return gray.astype(value.dtype).take([0, 0, 0], 3).shaped(value.shape)


def _invert(value: Value, given: Arguments) -> Value:
    numbers = _exact(value)
    if value.dtype.kind == "f":
        numbers = numbers.unless(~((numbers >= -0.5) & ~(numbers > 1.5)), "InvertImg takes floats from 0 to 1")
    return (_white(value.dtype) - numbers).astype(value.dtype).shaped(value.shape)


_WHOLE: dict[type, Callable[[Any, Sequence[Value]], list[Value]]] = {
    Columns: columns.encode,
    univariate.Calibrate: scores.calibrate,
    univariate.Threshold: scores.decide,
}
_TRANSFORMS: dict[type, Callable[[Value, Arguments], Value]] = {
    univariate.Minmax: _minmax,
    univariate.Normalize: _normalize,
    univariate.ToFloat: _to_float,
    univariate.FromFloat: _from_float,
    univariate.Binarize: _binarize,
    univariate.ExpandDims: _expand_dims,
    univariate.ChannelTranspose: _channel_transpose,
    univariate.Reshape: _reshape,
    univariate.ToArray: _to_array,
    univariate.Onehot: _onehot,
    univariate.PadSequence: _pad_sequence,
    univariate.ToGray: _to_gray,
    univariate.InvertImg: _invert,
}
