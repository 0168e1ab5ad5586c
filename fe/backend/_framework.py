"""The protocol for running a step on a framework: tensors in and out, gradients, control flow and compilation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from fe._core.part import Part
from fe._core.seeds import get_seed
from fe.backend._stacks import Stack

if TYPE_CHECKING:
    from fe.backend._capture import Capturing
    from fe.backend._handle import ModelHandle

Tensor = Any
Values = dict[str, Any]


class Slot(Protocol):
    """A number or tensor that steps read and replace, and that lasts between them.

    A tensor is overwritten in place. What `get` gave may then change too, unless it is a scalar.
    """

    def get(self) -> Any: ...

    def set(self, value: Any) -> None: ...

    def add(self, value: Any) -> None: ...


Invoke = Callable[..., Any]
"""`invoke(fn, *args)` calls a function that may hold a user's code."""


def invoke_directly(fn: Callable[..., Any], *args: Any) -> Any:
    """The `Invoke` of a step that needs no translation of Python's control flow."""
    return fn(*args)


@dataclass(frozen=True)
class Tuning:
    """Which shortcuts a Network may take. `Network` explains each. Outside a Network none is taken."""

    compile: bool = False
    fused_optimizers: bool = False
    channels_last: bool = False
    overlap: bool = False


Numbers = TypeVar("Numbers")
"""A nest of Python floats. A graph takes them as inputs, so that other values need no new trace."""
Result = TypeVar("Result")
"""A nest of tensors."""


class StepFunction(Generic[Numbers, Result]):
    """A step as a framework runs it. This one runs eagerly."""

    def __init__(self, step: Callable[[Values, Numbers, Invoke], Result]) -> None:
        self._step = step

    def __call__(self, inputs: Values, numbers: Numbers) -> Result:
        return self._step(inputs, numbers, invoke_directly)

    def prepare(self, inputs: Values, numbers: Numbers) -> None:
        """Do whatever the first call on such arguments would do beforehand, without running the step."""

    def loop(self, stack: Stack, numbers: Numbers, feed: Callable[[Values], Values]) -> Iterable[Result] | None:
        """Take a step for each batch inside one graph, and give the results, as `Stacked` if they stack.

        None means that it has taken no step, and is to be called for each.

        Args:
            stack: The batches, whose `kind` is not None.
            numbers: With a float64 array in place of each float, which has a value for each batch.
            feed: Turns a batch, or `stack.arrays()`, into the tensors that the step needs.
        """
        return None

    def stateful_draws(self) -> set[str]:
        """The ops of the step that draw from a generator whose state cannot be read."""
        return set()

    def interruptions(self) -> list[str]:
        """What has run uncompiled although it was to be compiled, and why."""
        return []


class Framework(ABC):
    """What a Network needs of PyTorch or TensorFlow. A condition is a Python bool or a boolean scalar tensor."""

    name: str
    device: Any
    """Where tensors and models go. For the framework that `get_framework` gives, that is the current device."""
    in_use = True
    """False while it is merely imported, and to read its generators would start its devices."""
    stays = False
    """For what `own` gives, whether it has stopped following the current device."""
    num_gpus: int
    asynchronous = False
    """Whether reading a tensor waits for a device that would otherwise run ahead."""

    compiles_steps = False
    """Whether a step is traced into a graph even without `Network(compile=True)`."""

    _seeded_with: int | None = None

    def __reduce__(self) -> Any:
        from fe.backend._dispatch import get_framework

        return get_framework, (self.name,)

    @abstractmethod
    def threads(self) -> int:
        """How many threads one kernel may use, on which the order of a sum depends."""

    def half_precision(self) -> str:
        """What `mixed_precision=True` means on the device."""
        return "float16" if self.num_gpus else "bfloat16"

    # Devices, here for a framework that cannot move what it has made

    def own(self) -> "Framework":
        """The framework for one model or Network, which can `go_to` another device."""
        return self

    @abstractmethod
    def find_device(self, device: Any) -> Any:
        """What a user's `device` means. It raises for one that cannot be used."""

    def go_to(self, device: Any) -> None:
        """Work on `device` from now on, and move the slots there."""
        return None

    def stay(self) -> None:
        """Set `stays`."""
        return None

    def using(self, device: Any) -> AbstractContextManager[None]:
        """During the block, `device` is the current one in this thread."""
        return nullcontext()

    @abstractmethod
    def without_tf32(self) -> AbstractContextManager[None]:
        """During the block, a GPU computes float32 with all its bits."""

    def ordered_sums(self) -> AbstractContextManager[None]:
        """During the block, the order in which a CPU adds numbers up does not depend on the timing of its threads."""
        return nullcontext()

    # Seeds

    def follow_seed(self, again: bool = False) -> bool:
        """Apply the run's seed, unless that was done before. Returns whether it did anything."""
        seed = get_seed()
        if seed is None or (seed == self._seeded_with and not again):
            return False
        self._seeded_with = seed
        self.reseed(seed)
        if self.num_gpus:
            self._ask_for_determinism()
        return True

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Seed the framework's global generators."""

    @abstractmethod
    def _ask_for_determinism(self) -> None:
        """Have a GPU use deterministic kernels."""

    @abstractmethod
    def rng_state(self) -> dict[str, np.ndarray]:
        """The state of the framework's global generators."""

    @abstractmethod
    def set_rng_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Go back to what `rng_state` returned."""

    # Models and tensors

    @abstractmethod
    def is_model(self, value: Any) -> bool: ...

    @abstractmethod
    def handle(self, model: Any) -> "ModelHandle": ...

    def building(self, precision: str | None) -> AbstractContextManager[Any]:
        """The context in which to construct a model that computes in `precision`."""
        return nullcontext()

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def to_tensor(self, array: Any) -> Tensor:
        """A NumPy array or one of this framework's tensors, on the device. Text stays as it is if it must."""

    def upload(self, array: Any) -> Tensor:
        """Like `to_tensor`, but the copy may overlap the work that the device still has to do."""
        return self.to_tensor(array)

    @abstractmethod
    def wait(self) -> None:
        """Wait until the device has done all that it was given."""

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether `tensor` is part of a graph that is being built, and so has no value yet."""
        return False

    @abstractmethod
    def overwrite(self, tensor: Tensor, value: Any) -> bool:
        """Give `tensor` the elements of `value` in place, if it can take them. Returns whether it did."""

    @abstractmethod
    def to_host(self, value: Any) -> Tensor:
        """Like `to_tensor`, but somewhere that `.numpy()` works."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> np.ndarray: ...

    @abstractmethod
    def describe(self, tensor: Tensor) -> tuple[tuple[int | None, ...], str]:
        """The shape and the name of the dtype."""

    @abstractmethod
    def ones(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    # Gradients

    @abstractmethod
    def recording(self, enabled: bool, overwritten: Sequence["ModelHandle"] = ()) -> AbstractContextManager[Any]:
        """A gradient scope, which yields its tape, if any.

        Gradients taken in it are those at the weights of the forward pass, even after the `overwritten` models change.
        """

    @abstractmethod
    def paused(self, tape: Any) -> AbstractContextManager[Any]:
        """Record nothing during a part of a gradient scope."""

    @abstractmethod
    def detach(self, value: Any) -> Any:
        """A tensor cut off from its gradient. Anything else is returned as it is."""

    def carry_masks(self, given: Any, outputs: Values) -> Values:
        """The outputs of an op, with the Keras mask of its inputs `given` on those that keep their positions."""
        return outputs

    @abstractmethod
    def watch(self, tensor: Tensor, tape: Any) -> Tensor:
        """`tensor`, such that gradients can be taken with respect to it."""

    @abstractmethod
    def gradients(
        self, target: Tensor, sources: Sequence[Tensor], tape: Any, retain: bool, higher_order: bool = False
    ) -> list[Tensor | None]:
        """The gradient of the sum of `target` for each source. None where it does not depend on that source."""

    # Control flow, here as eager execution needs it

    def while_loop(
        self, condition: Callable[[Values], Any], body: Callable[[Values], Values], values: Values, limit: int | None
    ) -> Values:
        """Replace `values` with `body(values)` while `condition(values)` holds, `limit` times at most."""
        passes = 0
        while (limit is None or passes < limit) and condition(values):
            values = body(values)
            passes += 1
        return values

    def switch(self, index: Any, branches: Sequence[Callable[[], Values]]) -> Values:
        """Run the branch at `index`. All branches give the same keys."""
        return branches[int(index)]()

    def when(self, condition: Any, action: Callable[[], None]) -> None:
        """Run `action` if `condition` holds."""
        if condition:
            action()

    def compile(
        self, step: Callable[[Values, Numbers, Invoke], Result], jit: bool = False, ops: Sequence[Part] | None = None
    ) -> StepFunction[Numbers, Result]:
        """`step`, made ready to be called many times.

        A framework that traces it follows the Python values that `ops` read, and with `jit` uses XLA.
        """
        return StepFunction(step)

    @property
    def captures_steps(self) -> bool:
        """Whether `capturing` serves on its device."""
        return False

    def capturing(self) -> "Capturing":
        """What serves `Network(compile=True)` on a framework that otherwise runs a step op by op."""
        raise NotImplementedError

    # The arithmetic of an update. Lists of gradients hold no None.

    @abstractmethod
    def slot(self, value: Any) -> Slot:
        """A slot that starts at a Python int or float, or at a tensor."""

    def zeros_slot(self, shape: Sequence[int], dtype: str) -> Slot:
        """A slot that starts at zeros. It may be made while a step is being traced."""
        return self.slot(np.zeros(tuple(shape), dtype))

    @abstractmethod
    def where(self, condition: Any, yes: Any, no: Any) -> Any:
        """One of two values, chosen without waiting for the device."""

    def settled(self, condition: Any) -> Any:
        """`condition` as a Python bool, if that needs no wait for the device."""
        if isinstance(condition, bool) or self.asynchronous or self.is_traced(condition):
            return condition
        return bool(condition)

    def number(self, scalar: Any) -> Any:
        """`scalar` as a Python float, which is quicker and as precise as float64, if no graph or device holds it."""
        return scalar if self.compiles_steps or self.asynchronous or self.is_traced(scalar) else float(scalar)

    @abstractmethod
    def mean(self, tensor: Tensor) -> Tensor:
        """The mean of all elements, in float32 or wider."""

    @abstractmethod
    def all_finite(self, tensors: Sequence[Tensor]) -> Any:
        """The condition that no element is NaN or infinite."""

    @abstractmethod
    def zeros_like(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def dense(self, gradient: Tensor) -> Tensor:
        """A gradient that may be sparse, as an ordinary tensor."""

    @abstractmethod
    def scaled(self, tensors: Sequence[Tensor], factor: Any) -> list[Tensor]:
        """Each tensor times one scalar."""

    @abstractmethod
    def global_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The L2 norm of all the tensors' elements together."""

    @abstractmethod
    def clamped(self, tensors: Sequence[Tensor], bound: float) -> list[Tensor]:
        """Each tensor with its elements held within plus and minus `bound`."""
