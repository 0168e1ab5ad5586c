"""The gradients of several batches, summed until they make one large batch."""

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fe.backend._dispatch import is_distributed, to_number, to_state
from fe.backend._framework import Framework, Slot, Tensor
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math

_HALF = ("float16", "bfloat16")


def read_slot(slot: Slot) -> Any:
    """A copy of a slot's value: a Python number, or a NumPy array."""
    value = to_number(slot.get())
    return value.item() if value.ndim == 0 else np.array(value)


class Term(NamedTuple):
    """Some weights, and their gradients of a mean over `count` things."""

    variables: Sequence[Tensor]
    gradients: Sequence[Tensor]
    count: Any


@dataclass(slots=True)
class Contribution:
    """What one whole batch, over all replicas, brings to an update.

    Attributes:
        loss: The loss, as one number.
        variables: The weights that it reaches.
        gradients: Their gradients.
        samples: The size of the batch.
        count: What the loss is a mean over, if that is not the samples.
        rest_count: The count of what is left of the loss without its `terms`.
        summed: Whether the loss is a sum.
        terms: For a merged loss of differently counted parts, what each but the first adds to `gradients`.
        penalties: The weights and gradients of the model's own losses, if those are not in `gradients`.
        scale: The factor by which a LossScaler has multiplied all gradients.
        unit: Stands for what is counted. Counts compare only while it stays the same. It fits into a float32.
    """

    loss: Tensor
    variables: Sequence[Tensor]
    gradients: Sequence[Tensor]
    samples: Any = 1.0
    count: Any = None
    rest_count: Any = None
    summed: bool = False
    terms: Sequence[Term] = ()
    penalties: tuple[Sequence[Tensor], Sequence[Tensor]] = ((), ())
    scale: Any = None
    unit: int = 0


class _Sums:
    """A weighted sum for each weight, by position, in float32 or wider.

    A sum holds only while its stamp is the number of the present merge. So nothing is cleared, and a compiled step
    cannot leave stale the sum of a weight that it does not know.
    """

    def __init__(self, framework: Framework, merge: Slot) -> None:
        self._framework, self._merge = framework, merge
        self.slots: dict[int, tuple[Slot, Slot]] = {}

    def make(self, position: int, like: Tensor) -> tuple[Slot, Slot]:
        if position not in self.slots:
            framework = self._framework
            if framework.compiles_steps or framework.is_traced(like):  # A graph's tensors cannot start a slot.
                dtype = framework.describe(like)[1]
                total = framework.zeros_slot(like.shape, "float32" if dtype in _HALF else dtype)
            else:
                total = framework.slot(self._wide(framework.zeros_like(like)))
            self.slots[position] = total, framework.slot(-1)
        return self.slots[position]

    def _wide(self, tensor: Tensor) -> Tensor:
        is_half = self._framework.describe(tensor)[1] in _HALF
        return get_math(self._framework.name).precise(tensor) if is_half else tensor

    def holds(self, position: int) -> Any:
        return position in self.slots and self.slots[position][1].get() == self._merge.get()

    def get(self, position: int) -> Any:
        if position not in self.slots:
            return 0.0
        return self._framework.where(self.holds(position), self.slots[position][0].get(), 0.0)

    def add(self, weights: Mapping[int, Tensor], gradients: Sequence[Tensor], factor: Any, usable: Any) -> None:
        framework = self._framework
        if usable is False or not gradients:
            return
        weighted = framework.scaled([self._wide(framework.dense(gradient)) for gradient in gradients], factor)
        for (position, weight), gradient in zip(weights.items(), weighted, strict=True):
            self.make(position, weight)
            before = self.get(position)
            self.put(position, before + gradient, before, usable)

    def put(self, position: int, new: Tensor, before: Any, condition: Any) -> None:
        """Replace a sum that has been made, and is now `before`, if `condition` holds."""
        framework, (total, stamp) = self._framework, self.slots[position]
        total.set(framework.where(condition, new, before))
        # Outside a graph a stamp stays a Python number, so that it can be read without waiting for the device.
        in_graph = framework.compiles_steps or framework.is_traced(new)
        stamp.set(framework.where(condition if in_graph else True, self._merge.get(), stamp.get()))

    def state_dict(self) -> dict[str, Any]:
        return {str(at): to_state(total.get()) for at, (total, _) in self.slots.items() if self.holds(at)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for position, values in state.items():
            tensor = self._wide(self._framework.to_tensor(values if is_distributed(values) else np.asarray(values)))
            total, stamp = self.make(int(position), tensor)
            total.set(tensor)
            stamp.set(self._merge.get())


class _Means(_Sums):
    """Sums that also know how much they have counted."""

    _COUNT = -1
    """The position of that number."""

    def count(self, more: Any, usable: Any) -> None:
        one = self._framework.ones((), "float32")
        self.add({self._COUNT: one}, [one], more, usable)

    def factor(self, whole: Any) -> Any:
        """What turns these sums into those of `whole` things with the same mean."""
        count = self._framework.number(self.get(self._COUNT))
        return whole / self._framework.where(count > 0, count, 1.0)


class Accumulator:
    """Sums the gradients of losses by their counts, and those of a model's own penalties by samples.

    Of a loss with differently counted parts it keeps each part's mean, and makes the loss's sums anew from those.
    """

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.batches, self._merge = framework.slot(0), framework.slot(0)
        self._totals = {name: framework.slot(0.0) for name in ("samples", "count", "unit", "rate")}
        """Once a merge has met a second unit, the rest of it goes by samples, each of which counts `rate`."""
        self._losses, self._penalties = _Sums(framework, self._merge), _Sums(framework, self._merge)
        self._parts: dict[int, _Means] = collections.defaultdict(functools.partial(_Means, framework, self._merge))
        self._positions: dict[int, int] = {}
        self._trainable: dict[int, Tensor] = {}
        self._compiled = framework.compiles_steps

    def prepare(self, handle: ModelHandle) -> None:
        """Find the weights. A compiled step must also know the sums to which other compiled steps add."""
        self._positions = {id(weight): position for position, weight in enumerate(handle.weights().values())}
        self._trainable = self._placed(handle.trainable())
        self._compiled = self._compiled or handle.record.tuning.compile
        self._make_all(self._losses)
        weights = list(handle.weights().values())
        for sums in () if self._framework.compiles_steps else (self._losses, self._penalties, *self._parts.values()):
            for at, (total, _) in sums.slots.items():  # They may have been summed with the model sharded otherwise.
                if (
                    at >= 0
                    and sums.holds(at)
                    and (laid := handle.laid_out_as(weights[at], total.get())) is not total.get()
                ):
                    total.set(laid)

    def _make_all(self, sums: _Sums) -> None:
        if self._compiled:
            for position, weight in self._trainable.items():
                sums.make(position, weight)

    def _placed(self, weights: Sequence[Tensor]) -> dict[int, Tensor]:
        return {self._positions[id(weight)]: weight for weight in weights}

    def _rate(self, batch: Contribution) -> Any:
        """What each sample of `batch` counts, or 0 if the batch's own count holds."""
        samples, count, unit, rate = (self._totals[name].get() for name in ("samples", "count", "unit", "rate"))
        where = self._framework.where
        return where(rate > 0, rate, where(unit != float(batch.unit), count / where(samples > 0, samples, 1.0), 0.0))

    def add(self, batch: Contribution, usable: Any) -> None:
        """Count the batch, and add it if it is `usable`."""
        where, rate = self._framework.where, self._rate(batch)
        old = {name: slot.get() for name, slot in self._totals.items()}
        own = 1.0 if batch.summed else batch.samples if batch.count is None else batch.count
        factor = where(rate > 0, rate * batch.samples, own)
        new = {"samples": old["samples"] + batch.samples, "count": old["count"] + factor}
        new.update(unit=float(batch.unit), rate=rate)
        if batch.summed:
            new["count"] = where(rate > 0, new["count"], 1.0)
        self._losses.add(self._placed(batch.variables), batch.gradients, factor, usable)
        if batch.terms:
            self._add_parts(batch, new["count"], self._framework.settled(usable & (rate == 0)))
        self._penalties.add(self._placed(batch.penalties[0]), batch.penalties[1], batch.samples, usable)
        for name, value in new.items():
            self._totals[name].set(where(usable, value, old[name]))
        self.batches.add(1)

    def _add_parts(self, batch: Contribution, whole: Any, usable: Any) -> None:
        """Add to each part's mean, and have the sums of the loss, which counts `whole`, stand for all those means."""
        if usable is False:
            return
        framework, parts = self._framework, [self._parts[place] for place in range(1 + len(batch.terms))]
        rest = Term(batch.variables, batch.gradients, batch.rest_count)
        for means, (variables, gradients, count) in zip(parts, (rest, *batch.terms), strict=True):
            self._make_all(means)
            means.count(count, usable)
            means.add(self._placed(variables), gradients, count, usable)
        for variables, gradients, _ in batch.terms:
            parts[0].add(self._placed(variables), gradients, -rest.count, usable)
        factors = [means.factor(whole) for means in parts]
        for at in sorted(self._losses.slots):
            if (reached := framework.settled(parts[0].holds(at))) is not False:
                found = [(means.get(at), factor) for means, factor in zip(parts, factors, strict=True)]
                first, *others = (framework.scaled([s], factor)[0] for s, factor in found if framework.is_tensor(s))
                self._losses.put(at, sum(others, first), self._losses.get(at), usable & reached)

    def take(self, weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Any], Any]:
        """Start again, and return the large batch's gradients.

        Returns:
            Those of `weights` that may have been reached, their gradients, for each the condition that it was, and
            the condition that any batch was usable.
        """
        framework, placed = self._framework, self._placed(weights)
        reached = {at: framework.settled(self._losses.holds(at) | self._penalties.holds(at)) for at in placed}
        reached = {at: flag for at, flag in reached.items() if flag is not False}
        samples, count = self._totals["samples"].get(), self._totals["count"].get()
        means: dict[int, Tensor] = {}
        for sums, whole in ((self._losses, count), (self._penalties, samples)):
            found = {at: total for at in reached if framework.is_tensor(total := sums.get(at))}
            scaled = framework.scaled(list(found.values()), 1 / framework.where(whole > 0, whole, 1.0)) if found else ()
            for at, mean in zip(found, scaled, strict=True):
                means[at] = means[at] + mean if at in means else mean
        self._start_again()
        usable = framework.settled(count > 0)
        return [placed[at] for at in reached], [means[at] for at in reached], list(reached.values()), usable

    def _start_again(self) -> None:
        for total in self._totals.values():
            total.set(0.0)
        self.batches.set(0)
        self._merge.add(1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": read_slot(self.batches),
            **{name: read_slot(total) for name, total in self._totals.items()},
            "sums": self._losses.state_dict(),
            "penalties": self._penalties.state_dict(),
            "parts": {str(place): means.state_dict() for place, means in self._parts.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "count" not in state:  # Stored with a sum for every weight, reached or not, each weighted by samples.
            sums = {position: values for position, values in state["sums"].items() if np.any(values)}
            added = {"count": state["samples"], "unit": -1.0, "rate": 0.0}
            state = {**state, **added, "sums": sums, "penalties": {}}
        self._start_again()
        self.batches.set(state["batches"])
        for name, total in self._totals.items():
            total.set(float(state[name]))
        self._losses.load_state_dict(state["sums"])
        self._penalties.load_state_dict(state["penalties"])
        for place, sums in state.get("parts", {}).items():
            self._parts[int(place)].load_state_dict(sums)
