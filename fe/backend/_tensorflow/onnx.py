"""A function of TensorFlow tensors as an ONNX model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from fe._core.imports import require
from fe.backend._dispatch import get_framework
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle

_OPSET = 18
"""The last that tf2onnx writes. Up to opset 20, no operator that it uses changes its meaning."""


@contextmanager
def full_precision(handles: Sequence[ModelHandle]) -> Iterator[None]:
    """During the block, the models compute without mixed precision or TF32."""
    require("tf2onnx", "onnx", "Export of a Keras model to ONNX")
    with ExitStack() as undo:
        undo.enter_context(get_framework("tf").without_tf32())
        for handle in handles:
            undo.callback(setattr, handle.record, "precision", handle.record.precision)
            handle.record.precision = None
            for layer in (handle.model, *handle.layers().values()):
                if layer.dtype_policy.name.startswith("mixed_"):
                    undo.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                    layer.dtype_policy = "float32"
        yield


def to_onnx(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    shapes: Sequence[Sequence[int | None]],
    handles: Sequence[ModelHandle],
    opset: int,
) -> tuple[Any, list[list[list[int | None]]]]:
    """The model for inputs of these `shapes`, and the least and greatest size that it takes on each of their axes."""
    import onnx
    import tf2onnx

    pairs = enumerate(zip(shapes, examples, strict=True))
    specs = [tf.TensorSpec(shape, example.dtype, f"input{number}") for number, (shape, example) in pairs]
    traced = tf.function(function, autograph=False)
    handlers: dict[str, Any] = {"Erfc": (_erfc, [])}
    model, _ = tf2onnx.convert.from_function(traced, specs, opset=min(opset, _OPSET), custom_op_handlers=handlers)
    # A tensor that an op or a layer holds has become an input.
    held = {inner.name: outer for outer, inner in traced.get_concrete_function(*specs).graph.captures}
    for declared in [declared for declared in model.graph.input if declared.name in held]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(held[declared.name]), declared.name))
        model.graph.input.remove(declared)
    return model, [[[size or 1, size] for size in shape] for shape in shapes]


def _erfc(graph: Any, node: Any, name: str, args: Any) -> Any:
    """`1 - erf(x)`, which tf2onnx lacks and GELU needs."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
    return node
