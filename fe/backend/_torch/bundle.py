"""A torch model in a bundle: the graphs that `torch.export` traces, and their weights."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import safetensors.torch
import torch

from fe._core.errors import DataError
from fe._core.nest import leaves, map_leaves
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.backend._torch.graph import Graph, encode

Call = tuple[Sequence[Any], Mapping[str, Any]]

_GRAPHS, _WEIGHTS = "graphs.json", "weights.safetensors"


@contextmanager
def watching(model: Any) -> Iterator[list[Call]]:
    """Yield a list that receives the arguments of each call of `model`."""
    calls: list[Call] = []

    def note(_: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        calls.append(map_leaves(lambda leaf: leaf.detach().clone() if _is_tensor(leaf) else leaf, (args, kwargs)))

    with model.register_forward_pre_hook(note, with_kwargs=True, prepend=True):
        yield calls


def dump(
    handle: ModelHandle, calls: Sequence[Call], taps: Sequence[Any], refer: Callable[[Any], str]
) -> tuple[dict[str, Any], dict[str, bytes], list[int]]:
    """A description of the model, its files, and where the layers `taps` stand among those of the restored model."""
    if not calls:
        raise ValueError("it was not called on the examples, so it cannot be traced. Call it as model(x)")
    kinds: dict[str, list[Call]] = {}
    for call in calls:
        kinds.setdefault(_kind(call), []).append(call)
    weights: dict[str, Any] = {}
    graphs = {kind: _trace(handle, alike, taps, weights) for kind, alike in kinds.items()}
    parameters = [name for name, weight in weights.items() if isinstance(weight, torch.nn.Parameter)]
    plain = {name: w.detach().cpu().clone(memory_format=torch.contiguous_format) for name, w in weights.items()}
    description = json.dumps({"graphs": graphs, "parameters": parameters, "taps": len(taps)})
    files = {_GRAPHS: description.encode(), _WEIGHTS: safetensors.torch.save(plain)}
    return {"torch_version": torch.__version__}, files, list(range(len(taps)))


def restore(description: Mapping[str, Any], files: Mapping[str, bytes], resolve: Callable[[str], Any]) -> Any:
    """The model that `dump` stored."""
    return ExportedModel(json.loads(files[_GRAPHS]), safetensors.torch.load(files[_WEIGHTS]))


class ExportedModel(torch.nn.Module):
    """Runs the graph that was traced for the kind of arguments that it gets. Its only layers are the tapped ones."""

    def __init__(self, stored: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._names = {name: f"weight{number}" for number, name in enumerate(weights)}
        for name in stored["parameters"]:
            self.register_parameter(self._names[name], torch.nn.Parameter(weights[name], requires_grad=False))
        for name in weights.keys() - set(stored["parameters"]):
            self.register_buffer(self._names[name], weights[name])
        for number in range(stored["taps"]):
            self.add_module(f"tap{number}", torch.nn.Identity())
        self._graphs = {kind: (Graph(one["graph"], self._device), one) for kind, one in stored["graphs"].items()}

    def _device(self) -> Any:
        return handle_of(self).framework.device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind = _kind((args, kwargs))
        if kind not in self._graphs:
            raise DataError(f"The model was exported for {' or '.join(self._graphs)}, but got {kind}.")
        graph, stored = self._graphs[kind]
        tensors = _tensors((args, kwargs))
        for tensor, limits in zip(tensors, stored["sizes"], strict=True):
            if not all(low <= size <= (high or size) for size, (low, high) in zip(tensor.shape, limits, strict=True)):
                shown = [str(low) if low == high else f"{low}..{high or ''}" for low, high in limits]
                raise DataError(
                    f"The model was exported for inputs of shape ({', '.join(shown)}), but got {tuple(tensor.shape)}. "
                    "To leave a size free, export with an `example` whose samples differ in it."
                )
        inputs = [
            tensors[at] if isinstance(at, int) else getattr(self, self._names.get(at, ""), None)
            for at in stored["feeds"]
        ]
        output, tapped = _rebuild(stored["layout"], graph(*inputs))
        for tap, value in zip(self.children(), tapped, strict=True):
            if value is not None:
                tap(value)
        return output


def _trace(handle: ModelHandle, calls: Sequence[Call], taps: Sequence[Any], weights: dict[str, Any]) -> dict[str, Any]:
    """The graph for calls of one kind. Sizes that differ between them are left free. Adds to `weights`."""
    shapes = [[tensor.shape for tensor in _tensors(call)] for call in calls]
    free = [
        {axis: torch.export.Dim.DYNAMIC for axis, sizes in enumerate(zip(*seen, strict=True)) if len(set(sizes)) > 1}
        for seen in zip(*shapes, strict=True)
    ]
    # Tracing takes a size of 1 for fixed.
    call = min(calls, key=lambda call: sum(size == 1 for tensor in _tensors(call) for size in tensor.shape))
    layouts: list[Any] = []

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = handle.model

        def forward(self, *tensors: Any) -> Any:
            given, tapped, outputs = iter(tensors), dict[Any, Any](), list[Any]()
            args, kwargs = map_leaves(lambda leaf: next(given) if _is_tensor(leaf) else leaf, call)

            def tap(layer: Any, _: Any, output: Any) -> Any:
                tapped[layer] = output
                return output.clone() if _is_tensor(output) else output

            with ExitStack() as stack:
                for layer in taps:
                    stack.enter_context(layer.register_forward_hook(tap))
                output = self.model(*args, **kwargs)
            layouts.append(_layout([output, [tapped.get(layer) for layer in taps]], outputs))
            return tuple(outputs)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")  # torch's own RNNs set these.
            program = torch.export.export(
                Flat(),
                tuple(_tensors(call)),
                dynamic_shapes=(tuple(free),),
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"torch.export cannot trace it with a free batch size: {cause}. Its forward must not branch on the values "
            "of tensors (use torch.where or torch.cond), or loop over samples"
        ) from error
    return {
        "layout": layouts[-1],
        **_describe(program, weights),
        "graph": encode(program.graph_module, handle.framework.device),
    }


def _describe(program: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """What feeds each input of the graph, a weight's name or an argument's number, and the arguments' sizes."""
    feeds: list[Any] = []
    sizes: list[Any] = []
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            feeds.append(len(sizes))
            sizes.append(limits_of(program, node))
            continue
        weight = program.state_dict.get(spec.target, program.constants.get(spec.target))
        if not _is_tensor(weight):
            raise ValueError(f"it holds a {type(weight).__name__}, which a bundle cannot store")
        feeds.append(f"{spec.target}.{len(weights)}" if spec.kind.name == "CONSTANT_TENSOR" else spec.target)
        if node.users:
            weights[feeds[-1]] = weight
    return {"feeds": feeds, "sizes": sizes}


def limits_of(program: Any, node: Any) -> list[list[int | None]]:
    """The least and the greatest size, if any, that a traced program takes on each axis of its input `node`."""

    def limits(size: Any) -> list[int | None]:
        if isinstance(size, int):
            return [size, size]
        bounds = program.range_constraints.get(size.node.expr)
        low, high = (float(bounds.lower), float(bounds.upper)) if bounds is not None else (0, float("inf"))
        return [int(low) if low > 2 else 1, int(high) if high < 2**31 else None]

    return [limits(size) for size in node.meta["val"].shape]


def _layout(value: Any, tensors: list[Any]) -> Any:
    """The nesting of a model's output. Its tensors are added to `tensors`."""
    if _is_tensor(value):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, Mapping):
        return {"dict": {str(name): _layout(item, tensors) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_layout(item, tensors) for item in value]
    return value if isinstance(value, bool | int | float | str) else None


def _rebuild(layout: Any, tensors: Sequence[Any]) -> Any:
    match layout:
        case {"tensor": number}:
            return tensors[number]
        case {"dict": items}:
            return {name: _rebuild(item, tensors) for name, item in items.items()}
        case list():
            return [_rebuild(item, tensors) for item in layout]
    return layout


def _kind(call: Call) -> str:
    """What a graph takes for granted about its arguments, apart from their sizes."""

    def describe(leaf: Any) -> str:
        return f"{str(leaf.dtype).removeprefix('torch.')} with {leaf.ndim} axes" if _is_tensor(leaf) else repr(leaf)

    return ", ".join(map(describe, leaves(call))) + "".join(f" [{name}]" for name in call[1])


def _tensors(call: Call) -> list[Any]:
    return [leaf for leaf in leaves(call) if _is_tensor(leaf)]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)
