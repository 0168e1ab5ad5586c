"""The ops of one phase, joined by their keys, as a GraphDef."""

import re
from collections.abc import Iterable, Sequence

from tensorboard.compat.proto.graph_pb2 import GraphDef

from fe._plan.node import Node
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.op.tensorop.model import ModelOp


def draw(stages: Iterable[tuple[str, Sequence[Node]]]) -> bytes:
    """The serialized graph of stages such as ("Network", nodes), each of which reads what the earlier ones write."""
    drawing = _Drawing()
    for scope, nodes in stages:
        drawing.add_ops(scope, nodes)
    return drawing.graph.SerializeToString()


def _clean(name: str) -> str:
    """`name` without the characters that mean something in a node's name."""
    return re.sub(r"[^\w.-]", "_", name)


class _Drawing:
    def __init__(self) -> None:
        self.graph = GraphDef()
        self.graph.versions.producer = 22
        self._names: set[str] = set()
        self._sources: dict[str, str] = {}
        """For each key, the node that gives its latest value."""

    def _reserve(self, name: str) -> str:
        free = next(n for i in range(len(self._names) + 1) if (n := f"{name}_{i}" if i else name) not in self._names)
        self._names.add(free)
        return free

    def _add(self, name: str, kind: str, inputs: Iterable[str] = (), **details: str) -> str:
        node = self.graph.node.add(name=self._reserve(name), op=kind, input=list(inputs))
        for label, text in details.items():
            node.attr[label].s = text.encode()
        return node.name

    def _read(self, keys: Iterable[str]) -> list[str]:
        for key in keys:
            if key not in self._sources:
                self._sources[key] = self._add(f"Data/{_clean(key)}", "Placeholder", key=key)
        return [self._sources[key] for key in keys]

    def add_ops(self, scope: str, nodes: Sequence[Node]) -> None:
        for node in nodes:
            op, kind = node.op, type(node.op).__name__
            name = self._reserve(f"{scope}/{_clean(kind)}")
            if node.body:
                self.add_ops(name, node.body)
                continue
            inputs = self._read(op.inputs)
            if isinstance(op, ModelOp):
                inputs += self._add_layers(name, handle_of(op.model))
            made = self._add(f"{name}/forward", kind, inputs, place=node.place)
            for key in op.outputs:
                self._sources[key] = self._add(f"{name}/{_clean(key)}", "Key", [made], key=key)

    def _add_layers(self, scope: str, handle: ModelHandle) -> list[str]:
        """A node for each innermost layer. How layers are wired is the model's own code, so no edges join them."""
        layers = handle.layers()
        shapes: dict[str, list[str]] = {}
        for name, weight in handle.weights().items():
            owner, _, own_name = name.rpartition("/")
            shapes.setdefault(owner, []).append(f"{own_name} {tuple(weight.shape)}")
        paths = {name: name.replace(".", "/") for name in layers}
        parents = {path.rpartition("/")[0] for path in paths.values()}
        return [
            self._add(
                "/".join([scope, *map(_clean, [handle.name, *path.split("/")])]),
                type(layers[name]).__name__,
                weights=", ".join(shapes.get(path, ["none"])),
            )
            for name, path in paths.items()
            if path not in parents or path in shapes
        ]
