"""From gradients to new weights: unscale, guard, accumulate, clip and apply. Written once, for any framework.

Nothing here waits for the device. Conditions stay tensors, and choose between values rather than between branches.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._collective import Group
from fe.backend._dispatch import to_number
from fe.backend._framework import Framework, Slot, Tensor
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math


def read_slot(slot: Slot) -> Any:
    """A copy of a slot's value: a Python number, or a NumPy array."""
    value = to_number(slot.get())
    return value.item() if value.ndim == 0 else np.array(value)


def share_of_batch(framework: Framework, group: Group, samples: Any) -> tuple[Tensor, Tensor]:
    """The fraction of the whole batch that this replica's `samples` are, and the whole batch's size."""
    own = framework.ones((), "float32") * samples
    (total,) = group.sum([own])
    return own / total, total


def over_all_replicas(
    framework: Framework, group: Group, loss: Tensor, variables: Sequence[Tensor], gradients: Sequence[Any]
) -> tuple[Tensor, list[Tensor | None]]:
    """The sums of the replicas' losses and gradients, the latter already weighted by each share of the batch."""
    found = [gradient is not None for gradient in gradients]
    dense = [
        framework.zeros_like(v) if g is None else framework.dense(g) for v, g in zip(variables, gradients, strict=True)
    ]
    # Buckets go by size, of which a graph may have lost track.
    reshape = get_math(framework.name).reshape
    dense = [g if g.shape == v.shape else reshape(g, v.shape) for v, g in zip(variables, dense, strict=True)]
    flags, loss, *sums = group.sum([framework.to_tensor(np.array(found, np.float32)), framework.detach(loss), *dense])
    if not (all(found) or framework.is_traced(flags)):  # Another worker's data may have reached other weights.
        found = list(to_number(flags) > 0)
    return loss, [total if present else None for total, present in zip(sums, found, strict=True)]


class LossScaler:
    """Multiplies a loss so that its float16 gradients do not underflow, by the largest factor that stays finite."""

    START = 2.0**15
    PATIENCE = 2000
    """The factor doubles after this many steps without an overflow, and halves at each overflow."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.factor = framework.slot(self.START)
        self._streak = framework.slot(0)

    def adjust(self, overflowed: Any) -> None:
        where, factor = self._framework.where, self.factor.get()
        streak = where(overflowed, 0, self._streak.get() + 1)
        grow = streak >= self.PATIENCE
        self.factor.set(where(overflowed, factor / 2, where(grow, factor * 2, factor)))
        self._streak.set(where(grow, 0, streak))

    def state_dict(self) -> dict[str, Any]:
        return {"factor": read_slot(self.factor), "streak": read_slot(self._streak)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.factor.set(state["factor"])
        self._streak.set(state["streak"])


class Accumulator:
    """Sums the gradients of several batches, each weighted by its number of samples."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.batches = framework.slot(0)
        self._samples = framework.slot(0.0)
        self._sums: dict[int, Slot] = {}
        self._positions: dict[int, int] = {}

    def prepare(self, handle: ModelHandle) -> None:
        """Make a sum for each trainable weight that has none, as after a layer was unfrozen."""
        self._positions = {id(weight): position for position, weight in enumerate(handle.weights().values())}
        for weight in handle.trainable():
            self._sum_of(weight)

    def _sum_of(self, weight: Tensor) -> Slot:
        position = self._positions[id(weight)]
        if position not in self._sums:
            self._sums[position] = self._framework.slot(self._framework.zeros_like(weight))
        return self._sums[position]

    def add(self, variables: Sequence[Tensor], gradients: Sequence[Tensor], samples: Any, usable: Any) -> None:
        framework = self._framework
        weighted = framework.scaled([framework.dense(gradient) for gradient in gradients], samples)
        for variable, gradient in zip(variables, weighted, strict=True):
            total = self._sum_of(variable)
            total.set(framework.where(usable, total.get() + gradient, total.get()))
        self._samples.set(self._samples.get() + framework.where(usable, samples, 0.0))
        self.batches.set(self.batches.get() + 1)

    def take(self, variables: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        """Start again, and return the mean gradients with the condition that any batch was usable."""
        framework, samples = self._framework, self._samples.get()
        sums = [self._sum_of(variable).get() for variable in variables]
        means = framework.scaled(sums, 1 / framework.where(samples > 0, samples, 1.0))
        for total in self._sums.values():
            total.set(framework.zeros_like(total.get()))
        self._samples.set(0.0)
        self.batches.set(0)
        return means, samples > 0

    def state_dict(self) -> dict[str, Any]:
        batches = read_slot(self.batches)
        sums = {str(at): np.array(to_number(total.get())) for at, total in self._sums.items()} if batches else {}
        return {"batches": batches, "samples": read_slot(self._samples), "sums": sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        framework = self._framework
        self.batches.set(state["batches"])
        self._samples.set(state["samples"])
        for total in self._sums.values():
            total.set(framework.zeros_like(total.get()))
        for position, values in state["sums"].items():
            tensor = framework.to_tensor(values)
            self._sums.setdefault(int(position), framework.slot(tensor)).set(tensor)


class Updater:
    """Turns the gradients that one UpdateOp takes into optimizer steps."""

    def __init__(self, framework: Framework, merge: int, clip_norm: float | None, clip_value: float | None) -> None:
        self._framework = framework
        self._merge, self._clip_norm, self._clip_value = merge, clip_norm, clip_value
        self._accumulator = Accumulator(framework) if merge > 1 else None
        self.merges = merge > 1
        self.faults = framework.slot(0)
        """How many batches were left out because their loss or gradient was not finite."""

    def prepare(self, handle: ModelHandle) -> None:
        """Create state outside the step, where a compiled one can then find it."""
        handle.prepare_optimizer()
        if self._accumulator and handle.built:
            self._accumulator.prepare(handle)

    def submit(
        self,
        handle: ModelHandle,
        loss: Tensor,
        variables: Sequence[Tensor],
        gradients: Sequence[Tensor],
        samples: Any,
        scaler: LossScaler | None,
    ) -> Any:
        """Use one batch's gradients, which `scaler` has multiplied, if given. Returns whether it was sound."""
        framework = self._framework
        if scaler is None:
            sound = usable = framework.all_finite([loss, *gradients])
        else:
            gradients = framework.scaled(gradients, 1 / scaler.factor.get())
            loss_ok, gradients_ok = framework.all_finite([loss]), framework.all_finite(gradients)
            usable = loss_ok & gradients_ok
            # An overflow is the scaler's business until it has nothing left to give up.
            sound = loss_ok & (gradients_ok | (scaler.factor.get() > 1))
            scaler.adjust(sound ^ usable)
        self.faults.set(self.faults.get() + framework.where(sound, 0, 1))

        accumulator = self._accumulator
        if accumulator is None:
            self._step(handle, variables, gradients, usable)
        else:
            accumulator.add(variables, gradients, samples, usable)
            everything = handle.trainable()
            framework.when(
                accumulator.batches.get() >= self._merge,
                lambda: self._step(handle, everything, *accumulator.take(everything)),
            )
        return sound

    def _step(self, handle: ModelHandle, variables: Sequence[Tensor], gradients: Sequence[Tensor], usable: Any) -> None:
        framework = self._framework
        if self._clip_value is not None:
            gradients = framework.clamped([framework.dense(gradient) for gradient in gradients], self._clip_value)
        if self._clip_norm is not None:
            norm = framework.global_norm(gradients)
            gradients = framework.scaled(
                gradients, framework.where(norm > self._clip_norm, self._clip_norm / norm, 1.0)
            )
        handle.apply(variables, gradients, usable)
        updates = handle.record.updates
        updates.set(updates.get() + framework.where(usable, 1, 0))

    def state_dict(self) -> dict[str, Any]:
        return {"faults": read_slot(self.faults), "merged": self._accumulator and self._accumulator.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.faults.set(state["faults"])
        if self._accumulator and state["merged"]:
            self._accumulator.load_state_dict(state["merged"])
