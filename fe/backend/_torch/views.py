"""The two faces of a sharded model: FSDP's, and that of the ordinary Module which it was, or would be, without."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from fe._core.errors import GraphError
from fe.backend._dispatch import is_distributed
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._torch import private

_ABOUT = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_sparse", "is_meta", "is_cpu", "is_cuda")
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _ABOUT),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "requires_grad_")),
    torch.Tensor.requires_grad.__set__,
    torch.Tensor.__hash__,
}


class Absent(torch.nn.Parameter):
    """A weight whose values are spread over the workers. Reading them calls its `fetch`, which makes it whole."""

    fetch: Callable[[], None]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.fetch()
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fetch()
        return self.__reduce_ex__(protocol)  # It is an ordinary weight by now.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            return torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})
        waiting = [*args, *(kwargs or {}).values()]
        while waiting:
            if isinstance(value := waiting.pop(), Absent):
                value.fetch()
            waiting += value if isinstance(value, list | tuple) else ()
        return function(*args, **kwargs or {})


class _AbsentState(collections.UserDict[Any, Any]):
    """An optimizer's state, which is gathered when it is first read."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    @functools.cached_property
    def data(self) -> Any:  # type: ignore[override]
        return self._fetch()

    def __missing__(self, weight: Tensor) -> Any:
        return self.data[weight]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return collections.defaultdict, (dict,), None, None, iter(self.data.items())


class Views:
    """Exchanges a model's classes, hooks and weights, and its optimizers' weights, between the two faces.

    Args:
        handle: The model, to which FSDP has been applied.
        originals: By module and name, the weights that it had before. Any other gets a new stand-in.

    Attributes:
        pairs: Each sharded weight, after the weight that stands in its place in the ordinary Module.
    """

    def __init__(self, handle: ModelHandle, originals: dict[tuple[Any, str], Tensor]) -> None:
        self._handle, self._modules, self._name = handle, list(handle.model.modules()), handle.name
        self._places: list[tuple[Any, str, Tensor, Tensor]] = []
        pairs: dict[int, tuple[Tensor, Tensor]] = {}
        for module in self._modules:
            for name, weight in private.parameters(module).items():
                if weight is not None and is_distributed(weight):
                    own = originals.get((module, name))
                    if own is None:
                        own = torch.nn.Parameter(torch.empty(0, dtype=weight.dtype, device=weight.device), False)
                    self._places.append((module, name, *pairs.setdefault(id(weight), (own, weight))))
        self.pairs = list(pairs.values())
        self._hidden: list[Callable[[], None]] = []
        self.empty(self._refuse)

    def empty(self, fetch: Callable[[], None] | None = None) -> None:
        """Free the ordinary weights. Reading one then calls `fetch`."""
        for own, weight in self.pairs:
            if not isinstance(own, Absent):
                own.data = torch.full((), torch.nan, device=weight.device).to(weight.dtype).expand(weight.shape)
                own.__class__ = Absent
            own.fetch = fetch or self._refuse

    def fill(self, own: Tensor, values: Tensor) -> None:
        """Give one of the ordinary weights its values."""
        del own.fetch
        own.__class__ = torch.nn.Parameter
        own.data = values

    def _refuse(self) -> None:
        raise GraphError(
            f"This is a weight of model {self._name!r} from before it was sharded, and holds no values. Look it up in "
            "the model each time, rather than keeping a reference to it."
        )

    def show_ordinary(self, state_of: Callable[[Any], Any]) -> None:
        """`state_of` gives an optimizer's state by the ordinary weights, and is called if that is read."""
        for module in self._modules:
            self._hidden.append(private.hide_fsdp(module))
            if isinstance(module, FSDPModule):
                self._hidden.append(functools.partial(setattr, module, "__class__", type(module)))
                module.__class__ = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
        for optimizer in self._handle.optimizers():
            sharded = optimizer.state
            optimizer.state = absent = _AbsentState(functools.partial(state_of, optimizer))
            self._hidden.append(functools.partial(self._put_back, optimizer, absent, sharded))
        self._put(self.pairs, 0)

    def show_sharded(self) -> None:
        self._put([pair[::-1] for pair in self.pairs], 1)
        while self._hidden:
            self._hidden.pop()()

    def forget_sharded(self) -> None:
        """Leave the ordinary face for good."""
        for module in self._modules:
            private.forget_fsdp(module)
        self._hidden.clear()

    def _put_back(self, optimizer: Any, absent: Any, sharded: Any) -> None:
        replaced, optimizer.state = optimizer.state is not absent, sharded
        if replaced:
            raise GraphError(
                f"A trace has loaded a state into the optimizer of model {self._name!r}, which is sharded. Do so "
                "before fit, or use RestoreWizard."
            )

    def _put(self, pairs: Sequence[tuple[Tensor, Tensor]], side: int) -> None:
        """Put the first of each pair in the place of the second."""
        for new, old in pairs:
            new.requires_grad_(old.requires_grad)
        for module, name, *weights in self._places:
            private.parameters(module)[name] = weights[side]
        replace_weights(self._handle, {id(old): new for new, old in pairs})


def replace_weights(handle: ModelHandle, new: dict[int, Tensor]) -> None:
    """Have the optimizers' groups hold the `new` weights, which are given by the ids of the old."""
    for optimizer in handle.optimizers():
        for group in optimizer.param_groups:
            group["params"][:] = [new.get(id(weight), weight) for weight in group["params"]]
    handle.record.views += 1
