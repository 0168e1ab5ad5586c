"""Build an ONNX graph with NumPy's notation."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET = 20
_IR_VERSION = 9  # That of the opset.
_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "RegexFullMatch"}

Shape = tuple[int | None, ...]
"""The sizes of a batch, with None for those that are free. The first always is."""

TEXT = np.dtype(object)


class Unconvertible(Exception):
    """Says why an op has no ONNX form, and what to do about it."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. A number or array that meets it in an operator takes its dtype.

    Attributes:
        graph: The graph that computes it.
        name: Its name there.
        dtype: Its type.
        shape: Its shape, which only the values of keys have.
    """

    graph: "Graph"
    name: str
    dtype: np.dtype
    shape: Shape = ()

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        """The operator `kind` on this value and others of its dtype."""
        inputs = [self, *(self.graph.constant(other, self.dtype) for other in others)]
        return self.graph.add(kind, inputs, bool if kind in _TESTS else self.dtype, **attributes)

    def along(self, kind: str, *integers: Any, **attributes: Any) -> "Value":
        """The operator `kind` on this value and some axes, indices or sizes."""
        inputs = [self, *(self.graph.constant(other, np.int64) for other in integers)]
        return self.graph.add(kind, inputs, self.dtype, **attributes)

    def shaped(self, shape: Sequence[int | None]) -> "Value":
        return replace(self, shape=tuple(shape))

    def astype(self, dtype: DTypeLike) -> "Value":
        if np.dtype(dtype) == self.dtype:
            return self
        return self.graph.add("Cast", [self], dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def sizes(self) -> "Value":
        """The shape that it has when the graph runs."""
        return self.graph.add("Shape", [self], np.int64)

    def size(self, axis: int) -> "Value":
        return self.sizes().take(axis, 0)

    def take(self, indices: Any, axis: int) -> "Value":
        return self.along("Gather", indices, axis=axis)

    def clip(self, low: Any, high: Any) -> "Value":
        return self.op("Max", low).op("Min", high)

    def arange(self) -> "Value":
        """The numbers from 0 up to this one."""
        return self.graph.constant(0, self.dtype).op("Range", self, 1)

    def where(self, chosen: "Value", other: Any) -> "Value":
        """`chosen` where this is true, and `other` elsewhere."""
        return self.graph.add("Where", [self, chosen, self.graph.constant(other, chosen.dtype)], chosen.dtype)

    def unless(self, fault: "Value", message: str) -> "Value":
        """This value, in a graph that fails if any of `fault` is true. The runtime's error shows `message`."""
        count = fault.astype(np.int64).along("Reshape", [-1]).along("ReduceSum", keepdims=0)
        # ONNX has no assertion, but an index out of range is an error, which names its node.
        zero = self.graph.add("Gather", [self.graph.constant([0], np.int64), count], np.int64, label=message)
        return self.along("Reshape", self.sizes() + zero).shaped(self.shape)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.graph.constant(other, self.dtype) - self

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        """Whole numbers are rounded toward zero."""
        return self.op("Div", other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.graph.constant(other, self.dtype) / self

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", other)

    def __gt__(self, other: Any) -> "Value":
        return self.op("Greater", other)

    def __ge__(self, other: Any) -> "Value":
        return self.op("GreaterOrEqual", other)

    def __and__(self, other: "Value") -> "Value":
        return self.op("And", other)

    def __or__(self, other: "Value") -> "Value":
        return self.op("Or", other)

    def __invert__(self) -> "Value":
        return self.op("Not")


class Graph:
    """The nodes, constants and inputs so far."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._definitions: list[onnx.FunctionProto] = []
        self._opsets = {"": OPSET}
        self._numbers = itertools.count()

    def input(self, name: str, dtype: np.dtype, shape: Shape) -> Value:
        self._inputs.append(_declared(name, Value(self, name, dtype, shape)))
        return Value(self, name, dtype, shape)

    def constant(self, value: Any, dtype: DTypeLike) -> Value:
        """`value`, if it is a Value already, and otherwise a constant of it."""
        if isinstance(value, Value):
            return value
        name = f"fe/constant{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Value(self, name, np.dtype(dtype))

    def add(
        self, kind: str, inputs: Sequence[Value], dtype: DTypeLike, label: str = "", results: int = 1, **attributes: Any
    ) -> Value:
        """The first of the `results` of a new node. Its `kind` may start with a domain."""
        domain, _, kind = kind.rpartition(".")
        self._opsets.setdefault(domain, 2)
        name = f"fe/{kind}{next(self._numbers)}"
        outputs = [name, *(f"{name}.{number}" for number in range(1, results))]
        sources = [value.name for value in inputs]
        self._nodes.append(
            helper.make_node(kind, sources, outputs, f"{name} {label}".strip(), None, domain, **attributes)
        )
        return Value(self, name, np.dtype(dtype))

    def include(self, model: onnx.ModelProto, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of another graph for `inputs`. Its notes stay behind, since they name files of this machine."""
        graph = onnx.compose.add_prefix_graph(model.graph, "network/")
        for part in (graph, *model.functions):
            _drop_notes(part)
        for value, declared in zip(inputs, graph.input, strict=True):
            self._nodes.append(helper.make_node("Identity", [value.name], [declared.name]))
        self._nodes += graph.node
        self._constants += graph.initializer
        self._definitions += model.functions
        used = {node.domain for part in (graph, *model.functions) for node in _nodes_in(part)}
        self._opsets = {one.domain: one.version for one in model.opset_import if one.domain in used} | self._opsets
        kinds = (helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type) for output in graph.output)
        return [Value(self, output.name, np.dtype(kind)) for output, kind in zip(graph.output, kinds, strict=True)]

    def model(self, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """The graph so far, with these outputs."""
        named = [helper.make_node("Identity", [value.name], [name]) for name, value in outputs.items()]
        declared = [_declared(name, value) for name, value in outputs.items()]
        graph = helper.make_graph([*self._nodes, *named], "fe", self._inputs, declared)
        read = {name for node in _nodes_in(graph) for name in node.input}
        graph.initializer.extend(constant for constant in self._constants if constant.name in read)
        opsets = [helper.make_opsetid(*pair) for pair in self._opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, functions=self._definitions, ir_version=_IR_VERSION)


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    sizes = [f"{name}_{axis}" if size is None else size for axis, size in enumerate(value.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), ["batch", *sizes[1:]])


def _nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes_in(attribute.g)


def _drop_notes(message: Any) -> None:
    """Clear the doc strings and metadata of a protobuf message and of all in it."""
    fields = message.DESCRIPTOR.fields_by_name
    for name, field in fields.items():
        if name in ("doc_string", "metadata_props"):
            message.ClearField(name)
        elif field.message_type:
            held = getattr(message, name)
            for part in held if isinstance(held, Sequence) else [held] * message.HasField(name):
                _drop_notes(part)
