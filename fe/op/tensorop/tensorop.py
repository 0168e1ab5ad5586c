"""The base class of ops on framework tensors, and its two simplest kinds."""

from collections.abc import Callable, Mapping
from typing import Any

from fe._core.errors import check_choice
from fe._core.keys import Keys
from fe._plan.spec import OpSpec
from fe.op.op import Op


class TensorOp(Op):
    """An op on a batch of tensors, inside a Network's step. Subclass it and define `forward`.

    Attributes:
        needs_gradients: Set it to True if `forward` takes gradients. A step records them only if some op needs them.
        local: Set it to True if `forward` looks across samples, as a contrastive loss does, and each of several
            workers may do so within its own shard of the batch. Otherwise such an op is refused on several workers.
    """

    needs_gradients = False
    local = False

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        """Transform the inputs into the outputs.

        `state` has `mode`, `epoch`, `ds_id`, `warmup` and `tape`, which is a GradientTape on TensorFlow while
        gradients are recorded, and otherwise None.
        """
        return data

    def build(self, framework: str, device: Any = None) -> None:
        """Make whatever depends on the framework, "torch" or "tf". A Network calls this once, before the first step."""

    def get_fe_models(self) -> set[Any]:
        """The models that this op uses."""
        return set()

    def get_fe_loss_keys(self) -> set[str]:
        """The keys that this op minimizes."""
        return set()


class LambdaOp(TensorOp):
    """Calls `fn` with one argument per input. See `TensorOp` for `local`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Keys = None,
        outputs: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        *,
        local: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"LambdaOp takes a function first, but got {fn!r}.")
        super().__init__(inputs, outputs, mode, ds_id)
        self.fn, self.local = fn, check_choice("local", local, (True, False))
        self.in_list = True

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        return self.fn(*data)

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(calls_user_code=True)


class Delete(TensorOp):
    """Removes `keys`, so that later ops and traces do not see them and their memory can be freed."""

    def __init__(self, keys: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(keys, None, mode, ds_id)

    def forward(self, data: Any, state: Mapping[str, Any]) -> None:
        return None

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(removes=self.inputs)
