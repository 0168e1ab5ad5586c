"""From gradients to new weights: unscale, guard, accumulate, clip and apply. Written once, for any framework.

Nothing here waits for the device. Conditions stay tensors, and choose between values rather than between branches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fe.backend._accumulator import Accumulator, Contribution, read_slot
from fe.backend._framework import Framework, Tensor
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math
from fe.backend._placement import Placement
from fe.backend._stepping import Evaluation, make_stepping

_NO_NORM = -1.0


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


class Updater:
    """Turns the gradients that one UpdateOp takes into optimizer steps."""

    def __init__(
        self,
        framework: Framework,
        merge: int,
        clip_norm: float | None,
        clip_value: float | None,
        keeps_norm: bool = False,
    ) -> None:
        self._framework = framework
        self._merge, self._clip_norm, self._clip_value = merge, clip_norm, clip_value
        self._accumulator = Accumulator(framework) if merge > 1 else None
        self.merges = merge > 1
        self.stepping = make_stepping(framework.name)
        self.faults = framework.slot(0)
        """How many batches were left out because their loss or gradient was not finite."""
        self._norm = framework.slot(_NO_NORM) if keeps_norm else None

    def take_norm(self) -> float | None:
        """The L2 norm of the latest update's gradients before clipping. None if there was none since the last call."""
        if self._norm is None or (norm := read_slot(self._norm)) == _NO_NORM:
            return None
        self._norm.set(_NO_NORM)
        return norm

    def _keep_norm(self, placement: Placement, gradients: Sequence[Tensor]) -> None:
        if self._norm is not None:
            self._norm.set(get_math(self._framework.name).convert(placement.norm(gradients), "float32"))

    @property
    def pending(self) -> int:
        """How many batches are summed but not applied."""
        return read_slot(self._accumulator.batches) if self._accumulator else 0

    def prepare(self, handle: ModelHandle) -> None:
        """Create state outside the step, where a compiled one can then find it."""
        handle.prepare_optimizer()
        if self._accumulator and handle.built:
            self._accumulator.prepare(handle)

    def lay_out(self, handle: ModelHandle) -> None:
        """Have what is summed follow the weights, which have been sharded or made whole."""
        if self._accumulator and handle.built:
            self._accumulator.prepare(handle)

    def submit(
        self,
        handle: ModelHandle,
        placement: Placement,
        batch: Contribution,
        again: Callable[[], Contribution] | None = None,
        fresh: bool = True,
    ) -> Any:
        """Use one batch's gradients. Returns whether it was sound.

        For an optimizer that needs a closure, `again` takes them anew; `fresh` says that no weight has changed since.
        """
        framework, accumulator = self._framework, self._accumulator
        norm = None if again else self._early_norm(placement, batch)
        sound, usable = self._judge(handle, batch, norm)
        if accumulator is None:
            self._keep_norm(placement, batch.gradients)
        if accumulator is not None:
            accumulator.add(batch, usable)
            reached = [*batch.variables, *batch.penalties[0]]
            framework.when(
                accumulator.batches.get() >= self._merge, lambda: self.apply_sums(handle, placement, reached)
            )
        elif again is None:
            handle.apply(batch.variables, self._clipped(placement, batch.gradients, norm), usable)
            self._count_update(handle, usable)
        elif usable:
            sound = self._step_with_closure(handle, placement, batch, again, fresh)
            self._count_update(handle, sound)
        if sound is not True:
            self.faults.add(framework.where(sound, 0, 1))
        return sound

    def try_step(
        self, handle: ModelHandle, placement: Placement, batch: Contribution, again: Callable[[], Contribution] | None
    ) -> None:
        """Try the optimizer's step, and put the optimizer back. The caller puts back the weights."""

        def step() -> None:
            if again:
                self._step_with_closure(handle, placement, batch, again, fresh=True)
            else:
                gradients = list(map(self._framework.dense, batch.gradients)) if self.merges else batch.gradients
                handle.apply(batch.variables, self._clipped(placement, gradients))

        if self._framework.all_finite([batch.loss, *batch.gradients]):
            self.stepping.try_step(handle, step)

    def apply_sums(self, handle: ModelHandle, placement: Placement, latest: Sequence[Tensor] = ()) -> None:
        """Step with what is summed. A graph takes it for granted that the weights of its `latest` batch have a sum."""
        if self._accumulator is None:
            return
        framework, sure = self._framework, set(map(id, latest))
        variables, gradients, reached, usable = self._accumulator.take(handle.trainable())
        if variables:
            reached = [id(variable) in sure or flag for variable, flag in zip(variables, reached, strict=True)]
            self._keep_norm(placement, gradients)
            convert = get_math(framework.name).convert
            pairs = zip(variables, self._clipped(placement, gradients), strict=True)
            gradients = [g if g.dtype == v.dtype else convert(g, framework.describe(v)[1]) for v, g in pairs]
            self.stepping.apply(handle, variables, gradients, usable, reached)
            self._count_update(handle, usable)

    def _early_norm(self, placement: Placement, batch: Contribution) -> Tensor | None:
        """The norm to clip by, if it is that of the gradients as they are, and can be read without a wait."""
        as_they_are = not self.merges and batch.scale is None and self._clip_value is None
        if self._clip_norm is None or not (as_they_are and get_math(self._framework.name).at_hand(batch.loss)):
            return None
        return placement.norm(batch.gradients)

    def _judge(self, handle: ModelHandle, batch: Contribution, norm: Tensor | None) -> tuple[Any, Any]:
        """Unscale the batch. Returns the conditions that it is no fault, and that its gradients are to be used."""
        framework = self._framework
        # With nothing counted, a loss may well be 0 / 0.
        checked = [batch.loss, batch.count] if self.merges and framework.is_tensor(batch.count) else [batch.loss]
        empty, counted = False, True
        if batch.count is not None:
            batch.count = framework.number(batch.count)
            empty, counted = framework.settled(batch.count == 0), framework.settled(batch.count != 0)
        if batch.scale is not None:
            self._unscale(batch)
        gradients = [*batch.gradients, *batch.penalties[1]]
        for term in batch.terms:
            gradients += term.gradients
        if norm is not None and framework.all_finite([norm]):  # Then so are the gradients.
            gradients = []
        if batch.scale is None:
            sound = usable = framework.all_finite(checked + gradients)
        else:
            loss_ok, gradients_ok = framework.all_finite(checked), framework.all_finite(gradients)
            usable = loss_ok & gradients_ok
            # An overflow is the scaler's business until it has nothing left to give up.
            sound = loss_ok & (gradients_ok | (batch.scale > 1))
            handle.record.scaler.adjust((sound ^ usable) & counted)
        return (sound, usable) if empty is False else (sound | empty, usable & counted)

    def _unscale(self, batch: Contribution) -> None:
        def unscaled(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
            return gradients and self._framework.scaled(gradients, 1 / batch.scale)

        batch.gradients, batch.penalties = unscaled(batch.gradients), (batch.penalties[0], unscaled(batch.penalties[1]))
        batch.terms = [term._replace(gradients=unscaled(term.gradients)) for term in batch.terms]

    def _step_with_closure(
        self,
        handle: ModelHandle,
        placement: Placement,
        batch: Contribution,
        again: Callable[[], Contribution],
        fresh: bool,
    ) -> bool:
        def evaluation(of: Contribution) -> Evaluation:
            return of.loss, of.variables, self._clipped(placement, of.gradients)

        def evaluate() -> Evaluation | None:
            anew = again()
            return evaluation(anew) if self._framework.all_finite([anew.loss, *anew.gradients]) else None

        return self.stepping.step_with_closure(handle, evaluation(batch), fresh, evaluate)

    def _clipped(self, placement: Placement, gradients: Sequence[Tensor], norm: Tensor = None) -> Sequence[Tensor]:
        framework = self._framework
        if self._clip_value is not None:
            gradients = framework.clamped([framework.dense(gradient) for gradient in gradients], self._clip_value)
        if self._clip_norm is not None:
            norm = placement.norm(gradients) if norm is None else norm
            if (over := framework.settled(norm > self._clip_norm)) is not False:
                gradients = framework.scaled(gradients, framework.where(over, self._clip_norm / norm, 1.0))
        return gradients

    def _count_update(self, handle: ModelHandle, taken: Any) -> None:
        handle.record.updates.add(self._framework.where(taken, 1, 0))

    def state_dict(self) -> dict[str, Any]:
        state = {"faults": read_slot(self.faults), "merged": self._accumulator and self._accumulator.state_dict()}
        return state if self._norm is None else {**state, "norm": read_slot(self._norm)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.faults.set(state["faults"])
        if self._norm is not None:
            self._norm.set(state.get("norm", _NO_NORM))
        if self._accumulator and state["merged"]:
            self._accumulator.load_state_dict(state["merged"])
