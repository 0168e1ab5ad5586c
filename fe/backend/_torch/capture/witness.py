"""Watch the Python that runs while a graph is captured, and stop it before it does what the graph would not repeat."""

import contextvars
import gc
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from fe._core.nest import leaves
from fe.backend._reads.code import is_installed
from fe.backend._torch.capture import private
from fe.backend._torch.capture.purity import impure_name
from fe.backend._torch.capture.reads import Reads

Refuse = Callable[[str], NoReturn]

_LEAVING = {
    *("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "apply_", "map_"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "backward", "retain_grad", "share_memory_"),
}
"""The methods of a tensor that get at its values, or leave gradients behind, without an operator."""
_READING = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "tensor_split", "ctc_loss", "_pack_padded_sequence"}
"""The functions that may do so with some of their arguments."""
_ON_REAL = {"set requires_grad", "get grad", "get _version", "register_hook", "register_post_accumulate_grad_hook"}

_MACHINERY = (
    *("fe.backend.", "fe.op.", "fe._step.", "fe._plan.", "fe._core.", "fe._collective", "fe.trace.adapt."),
    *("torch._", "torch.nn.", "torch.autograd", "torch.overrides", "torch.utils.", "torch.amp", "torch.fx."),
)
"""The modules whose own state is accounted for."""
_BETWEEN_STEPS = {"get_lr", "set_lr", "save_model", "load_model", "take_norm", "read_slot"}


@contextmanager
def unwatched() -> Iterator[None]:
    """During the block, this thread has no profile function."""
    before = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        # cProfile gives its profiler in place of a function.
        before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # type: ignore[union-attr]


class TensorWitness(TorchFunctionMode):
    """Refuses the uses of a tensor that no operator stands for."""

    def __init__(self, refuse: Refuse) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{name[2:5]} {getattr(func.__self__, '__name__', '')}"
        real = bool(args) and isinstance(args[0], torch.Tensor) and not isinstance(args[0], private.FakeTensor)
        if name in _LEAVING or name in ("set data", "set grad") or (real and name in _ON_REAL):
            self._refuse(f"uses a tensor's {name.rpartition(' ')[2]}")
        if real and name == "requires_grad_" and [*args, *(kwargs or {}).values(), True][1] != args[0].requires_grad:
            self._refuse("changes a weight's requires_grad")
        if name in _READING:
            given = [*args, *(kwargs or {}).values()]
            hidden = [item for item in given if isinstance(item, list | tuple)] if "tensor" in name[-6:] else given[1:]
            if any(map(torch.is_tensor, leaves(given if name in ("asarray", "new") else hidden))):
                self._refuse(f"calls {name}, which reads the values of a tensor")
        return (_one_hot if name == "one_hot" else func)(*args, **(kwargs or {}))


def _one_hot(input: Any, num_classes: int = -1) -> Any:
    """Without values, torch's own would give a row of zeros for a label that is no class."""
    if num_classes > 0:
        input = torch.arange(num_classes, device=input.device).index_select(0, input.flatten()).view(input.shape)
    return torch.nn.functional.one_hot(input, num_classes)


class CodeWitness:
    """A profile function. It has `reads` follow each function that runs, and refuses calls with outside effects."""

    def __init__(self, reads: Reads, refuse: Refuse) -> None:
        self._reads, self._refuse = reads, refuse
        self._seen: set[types.CodeType] = set()
        self._importing: types.FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        collects = gc.isenabled()
        gc.disable()  # Or anybody's finalizer might pass for the code's own doing.
        with unwatched():
            sys.setprofile(self)
            try:
                yield
            finally:
                sys.setprofile(None)
                if collects:
                    gc.enable()

    def __call__(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._importing:
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call" and frame.f_code not in self._seen:
            self._on_call(frame)
        elif event == "c_call":
            self._on_builtin(frame, argument)
        elif event == "return" and frame.f_code in self._reads.cached and any(map(torch.is_tensor, leaves(argument))):
            self._refuse(f"keeps a tensor in the cache of {frame.f_code.co_name}")

    def _on_call(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        if module.startswith("importlib."):
            self._importing = frame
        elif module == "os" or (module.startswith("fe.backend.") and code.co_name in _BETWEEN_STEPS):
            if module != "os" or _is_for_user(frame):
                self._refuse(f"calls {'os.' * (module == 'os')}{code.co_qualname}")
        else:
            self._seen.add(code)
            if not (module.startswith(_MACHINERY) or _is_plumbing(module)):
                with private.no_function_modes():
                    if reason := self._reads.follow(code, frame.f_globals):
                        self._refuse(reason)

    def _on_builtin(self, frame: types.FrameType, function: Any) -> None:
        owner, name = function.__self__, function.__name__
        if isinstance(owner, torch.Generator):
            self._refuse("reads or sets the state of a generator, as a checkpointed layer does")
        if isinstance(owner, torch.Tensor) and name in ("numpy", "tolist", "data_ptr"):
            self._refuse(f"uses a tensor's {name}")
        if not _is_for_user(frame):
            return
        if function is id and is_installed(sys.modules.get(_module_of(frame), sys.modules["__main__"])):
            return  # A library tells its layers apart by that, and they are watched.
        if isinstance(owner, contextvars.ContextVar):
            with private.no_function_modes():
                if reason := self._reads.add_variable(owner):
                    self._refuse(reason)
        elif impure := impure_name(function):
            self._refuse(f"calls {impure}")


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_plumbing(module: str) -> bool:
    """Whether it works for whoever calls it. A user's module may have the name of one of Python's."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package == "numpy"
    return str(getattr(sys.modules.get(module), "__file__", os.__file__)).startswith(os.path.dirname(os.__file__))


def _is_for_user(frame: types.FrameType | None) -> bool:
    """Whether the code that runs, or has called Python's library, is neither fe's nor torch's."""
    while frame and _is_plumbing(_module_of(frame)):
        frame = frame.f_back
    return frame is not None and _module_of(frame).partition(".")[0] not in ("fe", "torch")
