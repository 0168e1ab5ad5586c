"""Run a Network's plan on batch after batch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fe._core.modes import Phase
from fe._core.nest import get_batch_size, leaves, map_leaves
from fe._loader import run_on_batch
from fe._plan.network import NetworkPlan
from fe.backend._dispatch import framework_name, to_number
from fe.backend._framework import Framework, Invoke, Values
from fe.op._node import Node, reads
from fe.op.tensorop._scope import Call, Rehearsal, run_scope
from fe.op.tensorop.model import UpdateOp

_SAMPLES, _FAULTS = "|samples", "|faults"
"""Keys of fe's own, which travel in and out of a compiled step beside the user's."""


def convert(value: Any, framework: Framework, to_tensor: Callable[[Any], Any], narrow: bool = False) -> Any:
    """One value of a batch as tensors. A list of numbers or of text is one tensor. `narrow` makes float64 float32."""
    if not isinstance(value, np.ndarray):
        if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not _is_regular(value)):
            items = value.values() if isinstance(value, Mapping) else value
            parts = [convert(item, framework, to_tensor, narrow) for item in items]
            return dict(zip(value, parts, strict=True)) if isinstance(value, Mapping) else parts
        if framework.is_tensor(value) and not (narrow and framework.describe(value)[1] == "float64"):
            return to_tensor(value)
        if not (framework_name(value) or isinstance(value, list | tuple | int | float | np.generic)):
            return value
        value = to_number(value)
    return to_tensor(value.astype(np.float32) if narrow and value.dtype == np.float64 else value)


def _is_regular(items: Any) -> bool:
    if not all(isinstance(leaf, int | float | str | bytes | np.generic) for leaf in leaves(items)):
        return False
    return np.array(items, dtype=object).size == sum(1 for _ in leaves(items))


class HostView(Mapping[str, Any]):
    """Values as tensors that have `.numpy()`. Each is converted, or fetched from the device, only if it is read."""

    def __init__(self, values: Values, framework: Framework) -> None:
        self._values, self._framework = values, framework

    def __getitem__(self, key: str) -> Any:
        return convert(self._values[key], self._framework, self._framework.to_host)

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class CompiledPlan:
    """A plan as the framework runs it. It serves any phase that agrees with it on what its ops have read of `state`."""

    def __init__(
        self,
        plan: NetworkPlan,
        phase: Phase,
        framework: Framework,
        eager: bool,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        self.plan, self.phase, self._framework, self.rehearsal = plan, phase, framework, rehearsal
        self.consulted: set[str] = set()
        updates = [node for node in plan.block.updates if isinstance(node.op, UpdateOp)]
        self.counts_samples = any(node.op._updater.merges for node in updates)
        self.guards = [] if rehearsal else [node for node in updates if node.op.on_nonfinite == "raise"]
        self.program = framework.compile(self._run, eager)

    def serves(self, phase: Phase) -> bool:
        return all(getattr(phase, name) == getattr(self.phase, name) for name in self.consulted)

    def _run(self, inputs: Values, invoke: Invoke) -> Values:
        plan, data = self.plan, dict(inputs)
        samples = data.pop(_SAMPLES, 1.0)
        warmup = self.rehearsal is not None
        call = Call(self._framework, self.phase, warmup, plan.records, samples, invoke, self.consulted, self.rehearsal)
        outputs = run_scope(plan.block, data, call)
        if self.guards:
            outputs[_FAULTS] = [node.op._updater.faults.get() for node in self.guards]
        return outputs


class FaultLog:
    """The fault counts of steps that nobody has looked at yet. On a GPU, looking at every step would stall it."""

    _LIMIT = 100

    def __init__(self) -> None:
        self._unread: list[tuple[Phase, int | None, list[Node], list[Any]]] = []

    def add(self, phase: Phase, step: int | None, guards: list[Node], counts: list[Any], wait: bool) -> None:
        self._unread.append((phase, step, guards, counts))
        if not wait or len(self._unread) >= self._LIMIT:
            self.settle()

    def settle(self) -> None:
        """Raise for the first step whose loss or gradient was not finite, if any."""
        unread, self._unread = self._unread, []
        for phase, step, guards, counts in unread:
            where = f"at step {step}" if step else "for this batch"
            errors = [(node, node.op._fault(where)) for node, count in zip(guards, counts, strict=True) if int(count)]
            for node, error in errors:
                node.blame(error, phase)
                raise error


class Step:
    """Takes a batch through the slicers, the TensorOps and the pops of one phase."""

    def __init__(
        self, compiled: CompiledPlan, phase: Phase, framework: Framework, narrow: bool, faults: FaultLog
    ) -> None:
        self._compiled, self._plan, self._phase = compiled, compiled.plan, phase
        self._framework, self._narrow, self._faults = framework, narrow, faults
        self._pop_keys = {*reads(self._plan.pops)}
        # A batch's value is stale once the Network has written or deleted its key, whether or not that is wanted.
        block = self._plan.block
        self._stale = {key for node in block.nodes() if not node.body for key in node.op.outputs} | block.removes

    def __call__(self, batch: Mapping[str, Any], number: int | None = None) -> Values:
        """The batch with the outputs added, as arrays or as tensors on the device. `number` is the global step."""
        if self._plan.slicers:
            from fe.slicer._run import run_sliced

            outputs = run_sliced(self._plan.slicers, dict(batch), lambda piece: self._run(piece, number))
        else:
            outputs = self._run(batch, number)
        data = {key: value for key, value in batch.items() if key not in self._stale}
        data.update(outputs)
        return self._run_pops(data) if self._plan.pops else data

    def prepare(self, batch: Mapping[str, Any]) -> None:
        """Compile for such a batch, without running."""
        if not self._plan.slicers:
            self._compiled.program.prepare(self._feed(batch))

    def _feed(self, batch: Mapping[str, Any]) -> Values:
        framework = self._framework
        inputs = {
            key: convert(batch[key], framework, framework.to_tensor, self._narrow)
            for key in self._plan.block.needs
            if key in batch
        }
        if self._compiled.counts_samples:
            inputs[_SAMPLES] = framework.scalar(float(get_batch_size(batch)))
        return inputs

    def _run(self, batch: Mapping[str, Any], number: int | None) -> Values:
        compiled = self._compiled
        compiled.phase = self._phase
        outputs = compiled.program(self._feed(batch))
        if compiled.guards:
            wait = number is not None and self._framework.asynchronous
            self._faults.add(self._phase, number, compiled.guards, outputs.pop(_FAULTS), wait)
        return outputs

    def _run_pops(self, data: Values) -> Values:
        def to_array(value: Any) -> Any:  # A copy, since a pop may write in place.
            return np.array(to_number(value)) if hasattr(value, "shape") else value

        phase, arrays = self._phase, {key: map_leaves(to_array, data.pop(key)) for key in self._pop_keys if key in data}
        state = {**phase._asdict(), "warmup": self._compiled.rehearsal is not None}
        return {**data, **run_on_batch(self._plan.pops, arrays, state, phase)}
