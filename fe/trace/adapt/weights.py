"""Traces that hold or average a model's weights."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe._collective import Group
from fe._core.data import Data
from fe._core.errors import GraphError, check_count
from fe._core.modes import Phase
from fe._core.part import made_at
from fe._plan.node import flatten
from fe._plan.run import RunPlan
from fe._plan.spec import InStep, Priority, Steps, TraceSpec, nothing_due
from fe._step.runtime import NetworkRuntime
from fe.backend._dispatch import handle_of, local_part, to_number, to_state
from fe.backend._framework import Invoke, StepFunction, Tensor, Values
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math
from fe.backend._update import read_slot
from fe.trace.adapt._run import network_of, traces_beside
from fe.trace.trace import Trace

_SLOWEST = 0.001
"""One minus the decay that EMA's default rises to."""


class Freeze(Trace):
    """Keeps layers from training: neither their weights nor their batch-norm statistics move.

    The layers are let go between epochs and when the run ends.

    Args:
        model: A model from `fe.build`.
        layers: A layer or a list of them, each by name, by index among the top-level layers, or as the object.
        until_epoch: The last epoch in which they are frozen. None means the whole run.
    """

    every_worker = True

    def __init__(self, model: Any, layers: Any, until_epoch: int | None = None) -> None:
        super().__init__()
        self._handle = handle_of(model)
        # Not `to_list`: a layer that holds others may be iterable itself.
        listed = list(layers) if isinstance(layers, list | tuple | set | range) else [layers]
        if not listed:
            raise ValueError("Freeze needs at least one layer, by name, by index or as the object.")
        self.model = model
        self.layers = [self._handle.find_layer(int(x) if isinstance(x, np.integer) else x) for x in listed]
        self.until_epoch = None if until_epoch is None else check_count("until_epoch", until_epoch, 0)
        self._frozen = False
        self._release: Callable[[], None] | None = None

    def on_epoch_begin(self, data: Data) -> None:
        self._on_pass()

    def _on_pass(self) -> None:
        self._frozen = self.until_epoch is None or self.system.pass_idx <= self.until_epoch
        self._hold(self._frozen)

    def on_epoch_end(self, data: Data) -> None:
        self._frozen = False  # A scheduler may leave this trace out of the next epoch.
        self._hold(False)

    def on_end(self, data: Data) -> None:
        self._hold(False)

    def on_close(self, error: BaseException | None) -> None:
        self._frozen = False
        self._hold(False)

    def _hold(self, wanted: bool) -> None:
        if wanted == (self._release is not None):
            return
        # Freezes of one model may share layers, and each undoes only its own change. So they unwind and start again.
        peers = [trace for trace in traces_beside(self) if isinstance(trace, Freeze) and trace.model is self.model]
        holding = [peer for peer in peers if (wanted if peer is self else peer._release)]
        for peer in reversed(peers):
            if peer._release:
                peer._release()
                peer._release = None
        before = self._handle.trainable_flags()
        for peer in holding:
            peer._release = peer._handle.freeze(peer.layers)
        after = self._handle.trainable_flags()
        self._handle.record.held_flags = {at for at, flag in enumerate(before) if flag and not after[at]}

    def state_dict(self) -> dict[str, Any]:
        return {"frozen": self._frozen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._frozen = state["frozen"]
        self._hold(self._frozen)

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), fit_only=True, on_pass=self._on_pass)


class _Average:
    """The moving average of a model's weights and statistics. Moving it does not wait for the device."""

    def __init__(self, model: Any, decay: float | None) -> None:
        self._handle: ModelHandle = handle_of(model)
        handle, framework = self._handle, self._handle.framework
        self._variables = list({id(v): v for v in (*handle.weights().values(), *handle.statistics())}.values())
        self._precise = get_math(framework.name).precise  # Steps this small would vanish in half precision.
        self._slots = [framework.slot(self._precise(value)) for value in self.read_model()]
        self._seen = framework.slot(read_slot(handle.record.updates))
        self._decay = decay
        self.moves = framework.slot(0.0)
        self._movers: dict[Group, StepFunction[None, None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_movers": {}}

    def move(self, group: Group) -> None:
        """`move_inside_step`, compiled. A group may hold the model in variables of its own."""

        def step(inputs: Values, numbers: None, invoke: Invoke) -> None:
            self.move_inside_step()

        if group not in self._movers:
            self._movers = {group: self._handle.framework.compile(step)}
        self._movers[group]({}, None)

    def move_inside_step(self) -> None:
        """Move towards the model, if an optimizer has stepped since the last call."""
        framework, updates = self._handle.framework, self._handle.record.updates.get()
        stepped = updates != self._seen.get()
        self._seen.set(updates)
        if stepped is not False:
            old, rate = self.values(), self._next_rate(stepped)
            gaps = [self._precise(value) - mean for value, mean in zip(self.read_model(), old, strict=True)]
            for slot, mean, change in zip(self._slots, old, framework.scaled(gaps, rate), strict=True):
                slot.set(framework.where(stepped, mean + change, mean))

    def _next_rate(self, stepped: Any) -> Any:
        """One minus the decay of this move, which is counted if `stepped`."""
        if self._decay is not None:
            return 1.0 - self._decay
        where = self._handle.framework.where
        # From the new count: on a GPU that is a tensor, and rounds alike, also where a resume has left a Python float.
        self.moves.set(moves := self.moves.get() + where(stepped, 1.0, 0.0))
        rate = 9 / (9 + moves)
        return where(rate > _SLOWEST, rate, _SLOWEST)

    def share_statistics(self, group: Group) -> None:
        """Take the first worker's average of the running statistics, which follow each worker's own samples."""
        ids = set(map(id, self._handle.statistics()))
        slots = [slot for slot, variable in zip(self._slots, self._variables, strict=True) if id(variable) in ids]
        if slots and group.size > 1:
            for slot, array in zip(slots, group.broadcast([to_number(slot.get()) for slot in slots]), strict=True):
                slot.set(self._precise(self._handle.framework.to_tensor(array)))

    def missed_steps(self) -> bool:
        """Whether an optimizer has stepped since the last `move`."""
        return bool(read_slot(self._handle.record.updates) != read_slot(self._seen))

    def values(self) -> list[Tensor]:
        return [slot.get() for slot in self._slots]

    def load(self, arrays: Sequence[np.ndarray]) -> None:
        for slot, tensor in zip(self._slots, self.to_tensors(arrays), strict=True):
            slot.set(tensor)

    def to_tensors(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        if [tuple(array.shape) for array in arrays] != [tuple(variable.shape) for variable in self._variables]:
            raise ValueError(f"The saved moving average does not have the shapes of model {self._handle.name!r}.")
        tensors = (self._handle.framework.to_tensor(to_state(array)) for array in arrays)
        return list(map(self._handle.laid_out_as, self._variables, tensors))

    def read_model(self) -> list[Tensor]:
        return self._handle.read(self._variables)

    def write_model(self, values: Sequence[Tensor]) -> None:
        self._handle.assign(self._variables, self._as_in_model(values))

    def is_in_model(self) -> bool:
        pairs = zip(self.read_model(), self._as_in_model(self.values()), strict=True)
        arrays = ((to_number(local_part(held)), to_number(local_part(mean))) for held, mean in pairs)
        return all(np.array_equal(held, mean, equal_nan=True) for held, mean in arrays)

    def _as_in_model(self, values: Sequence[Tensor]) -> list[Tensor]:
        math = get_math(self._handle.framework.name)
        pairs = zip(values, self._variables, strict=True)
        return [math.convert(value, math.dtype(math.convert(variable))) for value, variable in pairs]


class EMA(Trace):
    """Keeps an exponential moving average of a model's weights and batch-norm statistics, to evaluate and save.

    The average starts at the initial weights. After each batch in which an optimizer really stepped, it becomes
    `decay * average + (1 - decay) * weights`. The model holds the average from the end of each train epoch to the start
    of the next, and after `fit`. Training always goes on from the raw weights, in a later `fit` too, unless you have
    put other weights into the model meanwhile.

    Args:
        model: A model from `fe.build`.
        decay: At least 0 and below 1. The average remembers about `1 / (1 - decay)` steps. With None it is
            `min(0.999, (1 + n) / (10 + n))` after `n` moves, so that the average follows a run of any length.
    """

    every_worker = True

    def __init__(self, model: Any, decay: float | None = None) -> None:
        super().__init__(mode="train")
        if decay is not None and not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, such as 0.999, but got {decay}.")
        self._name = handle_of(model).name
        self.model, self.decay = model, None if decay is None else float(decay)
        self._average: _Average | None = None
        self._raw: list[Tensor] | None = None
        """The weights that training goes on from, for as long as the model holds the average."""
        self._training = False
        self._moved = False
        """Whether the steps that are being replayed have moved the average themselves."""

    def _bind(self) -> None:
        if sum(isinstance(trace, EMA) and trace.model is self.model for trace in traces_beside(self)) > 1:
            raise GraphError(f"Model {self._name!r} has several EMA traces, but holds one average.\n{made_at(self)}")
        if (network := network_of(self)) and self.system.engine.traces and self.system.engine.plan.fits:
            self._check_always_active(self.system.engine.plan, network.runtime)

    def _check_always_active(self, plan: RunPlan, network: NetworkRuntime) -> None:
        """Refuse a run that would train the model while it holds the average."""
        present = [(n, any(trace is self for trace in plan.traces.scheduled(n))) for n in plan.passes]
        for number, active in itertools.dropwhile(lambda pair: not pair[1], present):
            modes = ("eval",) if active else plan.modes
            for phase in (
                Phase(mode, number, ds_id) for mode in modes for ds_id in plan.pipeline.sources(mode, number)
            ):
                ops = (node.op for node in flatten(network.nodes(phase)) if not node.body)
                if any(op.get_fe_loss_keys() and self.model in op.get_fe_models() for op in ops):
                    raise self._trained_without(f"would be trained in {phase}")

    def _trained_without(self, how: str) -> GraphError:
        return GraphError(
            f"Model {self._name!r} {how}, while it holds the average and EMA is not active. Keep EMA in every epoch "
            f"from its first, and update the model only in train mode.\n{made_at(self)}"
        )

    def on_begin(self, data: Data) -> None:
        self._training = self._moved = False
        if not (self._average and self._raw is not None and self._average.is_in_model()):
            self._average = self._raw = None

    def on_epoch_begin(self, data: Data) -> None:
        self._training = True
        if self._average and self._raw is not None and self._average.missed_steps() and not self._average.is_in_model():
            raise self._trained_without("has been trained between two epochs")
        self._use_raw()
        self._start()

    def on_batch_end(self, data: Data) -> None:
        replaying = self._moved and bool(self.system.engine.latest.ahead)
        if not self._average:
            self._start()
        elif not self._moved or (not replaying and self._average.missed_steps()):  # An update may follow a call.
            self._average.move(self.system.engine.group)
        self._moved = replaying

    def _at_once(self, steps: Steps) -> Callable[[], None] | None:
        return nothing_due(steps) if self._moved else None

    def _inside_step(self) -> Callable[[], None] | None:
        self._start()
        self._moved = self._average is not None
        return self._average.move_inside_step if self._average else None

    def on_epoch_end(self, data: Data) -> None:
        self._training = False
        if self._average and self._raw is None and self._average.missed_steps():  # What merge_grad had left over.
            self._average.move(self.system.engine.group)
        self._use_average()

    def on_end(self, data: Data) -> None:
        self._use_average()

    def _follow_placement(self) -> None:
        if self._average:
            training = self._training
            self.load_state_dict({**self.state_dict(), "training": False})
            self._training = training

    def _start(self) -> None:
        if self._average is None and handle_of(self.model).built:  # Some models make their weights in the first step.
            self._average = _Average(self.model, self.decay)

    def _use_average(self) -> None:
        if self._average and self._raw is None:
            self._average.share_statistics(self.system.engine.group)
            self._raw = self._average.read_model()
            self._average.write_model(self._average.values())

    def _is_in(self, model: object) -> bool:
        return bool(model is self.model and self._average and self._raw is not None and self._average.is_in_model())

    def _use_raw(self) -> None:
        if self._average and self._raw is not None:
            self._average.write_model(self._raw)
            self._raw = None

    def state_dict(self) -> dict[str, Any]:
        def copies(tensors: list[Tensor] | None) -> list[np.ndarray] | None:
            return None if tensors is None else list(map(to_state, tensors))

        average = self._average.values() if self._average else None
        moves = read_slot(self._average.moves) if self._average else 0.0
        return {"average": copies(average), "raw": copies(self._raw), "training": self._training, "moves": moves}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned. Restore the model first."""
        self._average = self._raw = None
        self._training = state["training"]
        if state["average"] is None:
            return
        self._average = _Average(self.model, self.decay)
        self._average.load(state["average"])
        # Format 1 did not count the moves. There is one for each update, as a rule.
        self._average.moves.set(float(state.get("moves", read_slot(handle_of(self.model).record.updates))))
        if state["raw"] is not None:
            self._raw = self._average.to_tensors(state["raw"])
            if self._training:  # The run was stopped within a train epoch, and goes on there.
                self._use_raw()

    def __fe_spec__(self) -> TraceSpec:
        # Every other trace must find the weights already exchanged.
        priority, in_step = Priority.MEASURE, InStep(after=self._inside_step, at_once=self._at_once)
        spec = replace(super().__fe_spec__(), priority=priority, fit_only=True, in_step=in_step, bind=self._bind)
        return replace(spec, averages=self._is_in, on_placed=self._follow_placement)
