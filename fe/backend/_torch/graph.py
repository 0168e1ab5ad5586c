"""The graph that `torch.export` traces, as JSON that can be run.

`torch.export.load` unpickles and evaluates parts of its file. This form names only torch's operators and arithmetic.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from fe.backend._torch import private
from fe.backend._torch.devices import without_cudnn

_ARITHMETIC = (
    *("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "lshift", "rshift"),
)
_SYMBOLIC = ("sym_float", "sym_int", "sym_max", "sym_min", "sym_not", "sym_ite", "sym_sum")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC},
    **{name: getattr(torch, name) for name in _SYMBOLIC},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    "_sym_sqrt": math.sqrt,
    "round": round,
}
_ON_FILES = ("from_file", "save")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)

# A view relies on the layout that the weights had when they were traced, and a reshape does not.
_REPLACED = {"aten.view.default": "aten.reshape.default"}
_SKIPPED = ("aten._assert_tensor_metadata.default",)


def _with_grad(enabled: bool, body: Callable[..., Any], *args: Any) -> Any:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return body(*args)


def _with_autocast(_: str, dtype: Any, enabled: bool, cache: bool, body: Callable[..., Any], *args: Any) -> Any:
    device = next((arg.device.type for arg in args if isinstance(arg, torch.Tensor)), "cpu")
    with torch.autocast(device, dtype, enabled, cache):
        return body(*args)


def _recurrent(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with without_cudnn() if torch.is_grad_enabled() else nullcontext():
        return layer(*args, **kwargs)


def _cond(condition: Any, yes: Callable[..., Any], no: Callable[..., Any], args: Sequence[Any]) -> Any:
    return (yes if condition else no)(*args)


def _while(condition: Callable[..., Any], body: Callable[..., Any], carried: Any, constant: Sequence[Any]) -> Any:
    while condition(*carried, *constant):
        carried = body(*carried, *constant)
    return carried


_CONTROL: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": _with_grad,
    "wrap_with_autocast": _with_autocast,
    "cond": _cond,
    "while_loop": _while,
}


def encode(module: Any, device: Any) -> dict[str, Any]:
    """A GraphModule that was traced on `device`: the names of its inputs, its steps, and its output."""

    def value(item: Any) -> Any:
        if isinstance(item, torch.fx.Node):
            return (
                {"graph": encode(getattr(module, item.target), device)} if item.op == "get_attr" else {"of": item.name}
            )
        if isinstance(item, list | tuple):
            return [value(part) for part in item]
        if isinstance(item, torch.device):
            return {"device": "model" if item.type == device.type else item.type}
        if isinstance(item, _SETTINGS):
            return {"torch": str(item).removeprefix("torch.")}
        if isinstance(item, complex):
            return {"complex": [item.real, item.imag]}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        raise ValueError(f"its graph holds a {type(item).__name__}, which a bundle cannot store")

    nodes, steps = list(module.graph.nodes), []
    for node in nodes:
        if node.op not in ("placeholder", "get_attr", "output") and str(node.target) not in _SKIPPED:
            is_operator = isinstance(node.target, private.Operator)
            name = str(node.target) if is_operator else getattr(node.target, "__name__", str(node.target))
            _function(name)
            kwargs = {keyword: value(item) for keyword, item in node.kwargs.items()}
            steps.append([node.name, _REPLACED.get(name, name), value(node.args), kwargs])
    inputs = [node.name for node in nodes if node.op == "placeholder"]
    return {"inputs": inputs, "steps": steps, "output": value(nodes[-1].args[0])}


class Graph:
    """Runs what `encode` returned, on the device that `device` gives."""

    def __init__(self, encoded: Mapping[str, Any], device: Callable[[], Any]) -> None:
        self._device, self._inputs = device, encoded["inputs"]
        self._last_use: dict[str, int] = {}
        self._steps: list[Any] = []
        for name, function, args, kwargs in encoded["steps"]:
            named = {keyword: self._getter(item) for keyword, item in kwargs.items()}
            self._steps.append((name, _function(function), self._getter(args), named, []))
        self._output = self._getter(encoded["output"])
        for name, step in self._last_use.items():
            if step < len(self._steps):
                self._steps[step][-1].append(name)

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for name, function, args, kwargs, spent in self._steps:
            values[name] = function(*args(values), **{keyword: get(values) for keyword, get in kwargs.items()})
            for old in spent:
                del values[old]
        return self._output(values)

    def _getter(self, item: Any) -> Callable[[Mapping[str, Any]], Any]:
        """The function from the values computed so far to an argument."""
        match item:
            case list():
                parts = [self._getter(part) for part in item]
                return lambda values: [part(values) for part in parts]
            case {"of": name}:
                self._last_use[name] = len(self._steps)
                return operator.itemgetter(name)
            case {"graph": graph}:
                item = Graph(graph, self._device)
            case {"device": "model"}:
                return lambda _: self._device()
            case {"device": name}:
                item = torch.device(name)
            case {"torch": name} if isinstance(vars(torch).get(name), _SETTINGS):
                item = vars(torch)[name]
            case {"complex": parts}:
                item = complex(*parts)
            case dict():
                raise ValueError(f"its graph holds the unknown value {item}")
        return lambda _: item


def _function(name: str) -> Callable[..., Any]:
    if known := _FUNCTIONS.get(name) or _CONTROL.get(name):
        return known
    parts = name.split(".")
    if len(parts) == 3 and parts[1] not in _ON_FILES:
        found = getattr(getattr(getattr(torch.ops, parts[0]), parts[1], None), parts[2], None)
        if isinstance(found, private.Operator):
            return functools.partial(_recurrent, found) if parts[1] in _RECURRENT else found
        raise ValueError(f"torch has no operator {name}. If a library defines it, import that library first")
    raise ValueError(f"its graph calls {name}, which a bundle does not run")
