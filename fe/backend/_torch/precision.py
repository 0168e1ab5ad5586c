"""Under mixed precision, compute in float32 the sigmoid or softmax that a model ends in.

In half precision a sigmoid is exactly 1 from a logit of about 6 or 8 on, and a softmax soon exactly 0 or 1. No gradient
passes there, so a confident mistake would never be mended. Those inside the model stay as autocast has them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fe._core.nest import leaves

HALF = (torch.float16, torch.bfloat16)
_aten = torch.ops.aten  # An exported model calls these.
_IN_PLACE = {torch.sigmoid_, torch.Tensor.sigmoid_, _aten.sigmoid_.default}
_ACTIVATIONS = _IN_PLACE | {
    *(torch.sigmoid, torch.Tensor.sigmoid, torch.special.expit, functional.logsigmoid, functional.softmin),
    *(
        getattr(home, name)
        for home in (torch, torch.Tensor, torch.special, functional)
        for name in ("softmax", "log_softmax")
    ),
    *(_aten.softmax.int, _aten.log_softmax.int, _aten.special_softmax.default, _aten.special_log_softmax.default),
    *(_aten.sigmoid.default, _aten.special_expit.default, _aten.log_sigmoid.default),
}
_MIXING = {"matmul", "bmm", "mm", "baddbmm", "einsum", "linear"}
"""An activation that comes before one of these, or before a layer with a weight matrix, is inside the model."""


def _is_activation(func: Any, args: Any, kwargs: Any) -> bool:
    return func in _ACTIVATIONS and "out" not in kwargs and (args[0] if args else kwargs["input"]).dtype in HALF


@dataclass
class Ending:
    """Which of the `count` half-precision activations of a forward pass lead to its output, by their order."""

    final: frozenset[int]
    count: int | None
    """None once it has varied. All of them are then computed in float32."""


def find_ending(run: Callable[[], Any]) -> Ending:
    """The ending of the forward pass that `run` takes."""
    with torch.no_grad(), _Tracking() as tracking:
        output = run()
    return Ending(tracking.sources(output), tracking.count)


class _Tracking(TorchFunctionMode):
    """Notes for each tensor the activations that it was made from."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self._sources = WeakIdKeyDictionary()

    def sources(self, values: Any) -> frozenset[int]:
        return frozenset().union(*(self._sources.get(leaf, ()) for leaf in leaves(values) if torch.is_tensor(leaf)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0].strip("_")
        is_activation, result = _is_activation(func, args, kwargs), func(*args, **kwargs)
        if is_activation:
            sources, self.count = frozenset([self.count]), self.count + 1
        elif name in _MIXING or any(isinstance(v, torch.nn.Parameter) and v.ndim > 1 for v in leaves((args, kwargs))):
            return result
        else:
            sources = self.sources((args, kwargs))
        if sources:
            for leaf in leaves(result):
                if torch.is_tensor(leaf) and leaf.is_floating_point():
                    self._sources[leaf] = sources
        return result


class Widening(TorchFunctionMode):
    """Computes the activations of an `Ending` in float32. One instance serves one forward pass."""

    def __init__(self, ending: Ending) -> None:
        super().__init__()
        self.count = 0
        self._inner = () if ending.count is None else tuple(at for at in range(ending.count) if at not in ending.final)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_activation(func, args, kwargs):
            return func(*args, **kwargs)
        self.count += 1
        if self.count - 1 in self._inner:
            return func(*args, **kwargs)
        if not args:
            return func(**{**kwargs, "input": kwargs["input"].float()})
        result = func(args[0].float(), *args[1:], **kwargs)
        if func in _IN_PLACE:  # The caller may ignore what it returns.
            args[0].copy_(result)
        return result
