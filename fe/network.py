"""The Network: TensorOps that take a batch through models, losses and updates."""

from collections.abc import Iterable, Mapping
from typing import Any

from fe._build import build
from fe._collective import ALONE
from fe._core.errors import check_choice, check_count
from fe._core.keys import to_list
from fe._core.modes import MODES, Phase, selects
from fe._plan.node import walk
from fe._step.runtime import NetworkRuntime
from fe._step.values import convert
from fe.backend._dispatch import MODULES
from fe.backend._framework import Tuning
from fe.op.numpyop import NumpyOp
from fe.op.tensorop import TensorOp
from fe.pipeline import Pipeline
from fe.schedule.schedule import OneOrMany, Scheduler, current_values
from fe.slicer import Slicer

__all__ = ["BaseNetwork", "Network", "build"]


class Network:
    """What happens to a batch in one step.

    Args:
        ops: TensorOps, or schedulers of them, in the order in which they run. Their models decide the framework.
        pops: NumpyOps that run on the batch afterwards, on the host.
        slicers: Slicers that cut a batch into pieces for `ops`, and join the results, as for sliding windows.
        framework: "torch" or "tf", for a Network that has no model. By default, that of its first batch if this
            holds tensors, and otherwise whichever is imported.
        compile: Compile the whole step: with XLA, or on torch with Inductor.
        fused_optimizers: Run Adam, and on torch AdamW, with a fused kernel where that computes the same.
        channels_last: On torch, feed convolutional models channels-last images if a trial shows that they take them.
        overlap: Let the host run ahead of a GPU: batches are pinned and copied beside the previous step, and results
            are fetched only when they are read. If False, each step waits for the device.
        device: On torch, where to run, such as "cpu", "cuda:1" or "mps". The models move there with their optimizers.
            By default, where an earlier Network has put them, or else on the current CUDA device if there is one.

    Attributes:
        runtime: The engine's side of this Network. It may change in any release.
    """

    def __init__(
        self,
        ops: OneOrMany[TensorOp],
        pops: OneOrMany[NumpyOp] = None,
        slicers: OneOrMany[Slicer] = None,
        *,
        framework: str | None = None,
        compile: bool = False,
        fused_optimizers: bool = True,
        channels_last: bool = True,
        overlap: bool = True,
        device: Any = None,
    ) -> None:
        self.ops, self.pops, self.slicers = to_list(ops), to_list(pops), to_list(slicers)
        tuning = Tuning(compile, fused_optimizers, channels_last, overlap)
        for name, value in vars(tuning).items():
            check_choice(name, value, (True, False))
        self.runtime = NetworkRuntime(self, check_choice("framework", framework, (None, *MODULES)), tuning, device)

    @property
    def models(self) -> set[Any]:
        """The models that the ops use, in any epoch."""
        return set(self.runtime.models())

    @property
    def device(self) -> Any:
        """Where it runs: a `torch.device`, or on TensorFlow a name such as "/GPU:0"."""
        return self.runtime.framework().device

    def get_loss_keys(self) -> set[str]:
        """The keys that UpdateOps minimize. If there is no UpdateOp, the outputs of the losses."""
        ops = walk(self.ops)
        minimized = {key for op in ops for key in op.get_fe_loss_keys()}
        return minimized or {key for op in ops if op.__fe_spec__().is_loss for key in op.outputs}

    def get_all_output_keys(self, mode: str, epoch: int) -> set[str]:
        """The keys that the ops and pops write in `mode` and `epoch`, on any data set."""
        ops = walk(current_values([*self.ops, *self.pops], epoch))
        return {key for op in ops if selects(op.mode, mode) and not op.__fe_spec__().body for key in op.outputs}

    def get_scheduled_items(self, mode: str) -> list[Any]:
        """The ops, pops and optimizers that bear on `mode`, schedulers included."""
        items = [item for item in (*self.ops, *self.pops) if isinstance(item, Scheduler) or selects(item.mode, mode)]
        return items + [getattr(model, "optimizer", None) for model in self.runtime.models() if mode == "train"]

    def transform(self, data: Any, mode: str, epoch: int = 1, ds_id: str = "", *, eager: bool = False) -> Any:
        """Run one step and return every key, as detached tensors. In train mode, this updates the weights.

        Args:
            data: A batch, as a dict of arrays or tensors. For several batches or a Pipeline, the result is a list.
            mode: "train", "eval", "test" or "infer".
            epoch: The epoch, for schedulers.
            ds_id: The data set's name.
            eager: Run without `tf.function` and without compiling.
        """
        phase = Phase(check_choice("mode", mode, MODES), check_count("epoch", epoch), ds_id or "")
        if isinstance(data, Pipeline):
            with data(mode, epoch, ds_id) as loader:
                return self.transform(loader, mode, epoch, ds_id, eager=eager)
        if not isinstance(data, Mapping):
            if not isinstance(data, Iterable) or hasattr(data, "shape"):
                raise TypeError(f"A batch is a dict such as {{'x': images}}, but got a {type(data).__name__}.")
            return [self.transform(batch, mode, epoch, ds_id, eager=eager) for batch in data]
        framework = self.runtime.framework(data)
        group = ALONE if self.runtime.group.size > 1 else self.runtime.group  # Only one worker may be calling.
        with self.runtime.using_models(), self.runtime.as_member(group):
            self.runtime.select_optimizers(epoch)
            self.runtime.begin_mode(mode)
            outputs = self.runtime.step(self.runtime.plan(phase), phase, data, eager)(data)
            self.runtime.faults.settle()
        return {key: framework.detach(convert(value, framework, framework.to_host)) for key, value in outputs.items()}

    def state_dict(self) -> dict[str, Any]:
        """The state of the ops and pops. Weights and optimizers belong to the models."""
        return {"ops": [op.state_dict() for op in self.runtime.all_ops()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        for op, saved in zip(self.runtime.all_ops(), state["ops"], strict=True):
            op.load_state_dict(saved)


BaseNetwork = Network
