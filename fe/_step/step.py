"""Run a Network's plan on batch after batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from fe._collective import ALONE, Group, samples_in
from fe._core.modes import Phase
from fe._core.nest import map_leaves
from fe._data import run_on_batch
from fe._plan.network import NetworkPlan
from fe._plan.node import reads
from fe._step.faults import FaultLog
from fe._step.values import convert
from fe.backend._alarm import Alarm
from fe.backend._dispatch import backend_module, to_number
from fe.backend._framework import Framework, Invoke, Program, Tuning, Values
from fe.backend._handle import ModelHandle
from fe.op.tensorop._scope import Call, DryRun, run_scope
from fe.op.tensorop._tallies import PieceTallies

SAMPLES = "|samples"
_RATE, _FAULTS, _ALARM = "|rate ", "|faults", "|alarm"
"""Keys of fe's own, which travel in and out of a compiled step beside the user's."""


class CompiledPlan:
    """A plan as the framework runs it. It serves any phase that agrees with it on what its ops have read of `state`."""

    def __init__(
        self,
        plan: NetworkPlan,
        phase: Phase,
        framework: Framework,
        eager: bool,
        tuning: Tuning,
        group: Group = ALONE,
        dry_run: DryRun | None = None,
    ) -> None:
        self.plan, self.phase, self.framework, self.dry_run = plan, phase, framework, dry_run
        self.tuning, self._group, self._eager = tuning, group, eager
        self.consulted: set[str] = set()
        self.watch: Callable[[str], None] | None = None
        updates = [(node, node.spec.update) for node in plan.block.updates if node.spec.update]
        self.counts_samples = group.size > 1 or plan.counts_samples
        self.guards = [] if dry_run else [(node, update) for node, update in updates if update.raises]
        self._run_ops = group.spread(self._run_replica)
        self.alarm = Alarm(framework)
        self.program = self._compile(self._run)
        self._longer: tuple[Any, Program] | None = None

    def serves(self, phase: Phase) -> bool:
        return all(getattr(phase, name) == getattr(self.phase, name) for name in self.consulted)

    def program_with(self, handles: Sequence[ModelHandle], afterwards: Sequence[Callable[[], None]]) -> Program:
        """A step that first sets the rates of `handles` from its inputs, and ends by calling `afterwards`."""
        if not (handles or afterwards):
            return self.program

        def run(inputs: Values, invoke: Invoke) -> Values:
            inputs = dict(inputs)
            for number, handle in enumerate(handles):
                handle.set_lr(inputs.pop(f"{_RATE}{number}"))
            outputs = self._run(inputs, invoke)
            for action in afterwards:
                action()
            return outputs

        mark = ([id(handle.model) for handle in handles], list(afterwards))
        if self._longer is None or self._longer[0] != mark:
            self._longer = mark, self._compile(run)
        return self._longer[1]

    def stateful_draws(self) -> set[str]:
        """The ops of the step that draw from a generator whose state cannot be read."""
        return self.program.stateful_draws() | (self._longer[1].stateful_draws() if self._longer else set())

    def _compile(self, step: Callable[[Values, Invoke], Values]) -> Program:
        """A framework that traces whole steps must also follow the Python values that the ops read."""
        if self._eager or not self.framework.compiles_steps:
            return self.framework.compile(step, self._eager, self.tuning.compile)
        ops = [node.op for node in self.plan.block.nodes()]
        return backend_module(self.framework.name, "watched").WatchedProgram(step, ops, self.tuning.compile)

    def _run(self, inputs: Values, invoke: Invoke) -> Values:
        outputs = self._run_ops(inputs, invoke)
        if self.guards:
            outputs[_FAULTS] = [update.faults() for _, update in self.guards]
        if (code := self.alarm.take()) is not None:
            outputs[_ALARM] = code
        return outputs

    def _run_replica(self, inputs: Values, invoke: Invoke) -> Values:
        plan, data, dry_run = self.plan, dict(inputs), self.dry_run
        warmup, samples = dry_run is not None, data.pop(SAMPLES, 1.0)
        call = Call(self.framework, self.phase, warmup, plan.records, samples, invoke, self.consulted, dry_run)
        call.group, call.watch = self._group, self.watch
        with nullcontext() if warmup else self.alarm:
            outputs = run_scope(plan.block, data, call)
        if self.watch:
            self.watch("")
        return outputs


class Step:
    """Takes a batch through the slicers, the TensorOps and the pops of one phase."""

    def __init__(self, compiled: CompiledPlan, phase: Phase, narrow: bool, faults: FaultLog) -> None:
        self.compiled, self._plan, self._phase = compiled, compiled.plan, phase
        self._framework, self._narrow, self._faults = compiled.framework, narrow, faults
        self._overlap = compiled.tuning.overlap
        self._upload = self._framework.upload if self._overlap else self._framework.to_tensor
        self._pop_keys = {*reads(self._plan.pops)}
        # A batch's value is stale once the Network has written or deleted its key, whether or not that is wanted.
        block = self._plan.block
        self._stale = {key for node in block.nodes() if not node.body for key in node.op.outputs} | block.removes

    def __call__(self, batch: Mapping[str, Any], number: int | None = None) -> Values:
        """The batch with the outputs added, as arrays or as tensors on the device. `number` is the global step."""
        if self._plan.slicers:
            from fe.slicer._run import run_sliced

            pieces = PieceTallies()
            outputs = run_sliced(self._plan.slicers, dict(batch), lambda piece: pieces.add(self._run(piece, number)))
            outputs.update(pieces.outputs())
        else:
            outputs = self._run(batch, number)
        return self._finish(batch, outputs)

    def many(
        self,
        batches: Sequence[Mapping[str, Any]],
        first: int | None,
        rates: Sequence[tuple[ModelHandle, Sequence[float]]] = (),
        afterwards: Sequence[Callable[[], None]] = (),
    ) -> list[Values]:
        """Take a step for each of `batches`, in one call if the framework can.

        Args:
            batches: The batches.
            first: The global step of the first, in training.
            rates: Models, with their learning rate for each step.
            afterwards: What to do at the end of each step, inside it.
        """
        self.compiled.phase = self._phase
        program = self.compiled.program_with([handle for handle, _ in rates], afterwards)
        chosen = [
            {**self._choose(batch), **{f"{_RATE}{number}": values[at] for number, (_, values) in enumerate(rates)}}
            for at, batch in enumerate(batches)
        ]
        results = []
        for at, outputs in enumerate(program.many(chosen, self._feed)):
            self._guard(outputs, first and first + at)
            results.append(self._finish(batches[at], outputs))
        return results

    def prepare(self, batch: Mapping[str, Any]) -> None:
        """Compile for such a batch, without running."""
        if not self._plan.slicers:
            self.compiled.program.prepare(self._feed(self._choose(batch)))

    def _choose(self, batch: Mapping[str, Any]) -> Values:
        inputs = {key: batch[key] for key in self._plan.block.needs if key in batch}
        if self.compiled.counts_samples:
            inputs[SAMPLES] = float(samples_in(batch))
        return inputs

    def _feed(self, inputs: Values) -> Values:
        framework, upload, narrow = self._framework, self._upload, self._narrow
        return {
            key: framework.scalar(value) if key[0] == "|" else convert(value, framework, upload, narrow)
            for key, value in inputs.items()
        }

    def _run(self, batch: Mapping[str, Any], number: int | None) -> Values:
        self.compiled.phase = self._phase
        outputs = self.compiled.program(self._feed(self._choose(batch)))
        self._guard(outputs, number)
        return outputs

    def _guard(self, outputs: Values, number: int | None) -> None:
        if self.compiled.guards or _ALARM in outputs:
            in_run = number is not None or self._phase.mode in ("eval", "test")
            wait = in_run and self._overlap and self._framework.asynchronous
            counts, code = outputs.pop(_FAULTS, []), outputs.pop(_ALARM, None)
            self._faults.add(self._phase, number, self.compiled, counts, code, wait)

    def _finish(self, batch: Mapping[str, Any], outputs: Values) -> Values:
        data = {key: value for key, value in batch.items() if key not in self._stale}
        data.update(outputs)
        if not self._overlap:
            self._framework.wait()
        return self._run_pops(data) if self._plan.pops else data

    def _run_pops(self, data: Values) -> Values:
        def to_array(value: Any) -> Any:  # A copy, since a pop may write in place.
            return np.array(to_number(value)) if hasattr(value, "shape") else value

        masked = {key: data[key] for key in self._pop_keys if getattr(data.get(key), "_keras_mask", None) is not None}
        phase, arrays = self._phase, {key: map_leaves(to_array, data.pop(key)) for key in self._pop_keys if key in data}
        state = {**phase._asdict(), "warmup": self.compiled.dry_run is not None}
        results = run_on_batch(self._plan.pops, arrays, state, phase)
        for key in masked.keys() & results.keys():  # An array cannot hold a Keras mask.
            tensor = convert(results[key], self._framework, self._framework.to_host)
            results.update(self._framework.carry_masks(masked[key], {key: tensor}))
        return {**data, **results}
