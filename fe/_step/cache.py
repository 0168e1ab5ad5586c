"""The steps that have been compiled."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from fe._core.modes import Phase
from fe._plan.network import NetworkPlan
from fe._plan.spec import StepRates
from fe._step.captured import CapturedFunction
from fe._step.forms import EagerStep, SteeredStep
from fe._step.protocol import Controls, StepResult, Traceable
from fe.backend._capture import Ledgers
from fe.backend._framework import StepFunction, Tuning

_MOST = 16
"""How many forms of one plan are kept."""


class CompiledPlan:
    """A step as the framework runs it. It serves any phase that agrees with it on what its ops have read of `state`.

    Args:
        ledgers: The Network's, if the step is to be captured.
    """

    def __init__(self, eager: EagerStep, tuning: Tuning, traced: bool, ledgers: Ledgers | None = None) -> None:
        self.eager, self.tuning, self._traced, self._ledgers = eager, tuning, traced, ledgers
        self.function = self._compile((), ())
        self._steered: tuple[object, StepFunction[Controls, StepResult]] = (([], []), self.function)

    def serves(self, phase: Phase) -> bool:
        return all(getattr(phase, name) == getattr(self.eager.phase, name) for name in self.eager.consulted)

    def steered(
        self, rates: Sequence[StepRates], afterwards: Sequence[Callable[[], None]]
    ) -> StepFunction[Controls, StepResult]:
        """The function of a `SteeredStep`. The latest is kept."""
        if not (rates or afterwards):
            return self.function
        if self._steered[0] != (mark := ([each.setter for each in rates], list(afterwards))):
            self._steered = mark, self._compile(rates, list(afterwards))
        return self._steered[1]

    def stateful_draws(self) -> set[str]:
        return self.function.stateful_draws() | self._steered[1].stateful_draws()

    def interruptions(self) -> list[str]:
        """What has run uncompiled under `compile=True`, and why."""
        if self.tuning.compile and self._traced and self._ledgers is None and not self.eager.framework.compiles_steps:
            where = "On several workers" if self.eager.group.replicas > 1 else "On this device"
            return [f"{where} each model is compiled by itself, and all other ops run between them"]
        return [*dict.fromkeys([*self.function.interruptions(), *self._steered[1].interruptions()])]

    def _compile(
        self, rates: Sequence[StepRates], afterwards: Sequence[Callable[[], None]]
    ) -> StepFunction[Controls, StepResult]:
        if self._ledgers is not None:
            return CapturedFunction(self.eager, self.eager.framework.capturing(), self._ledgers, rates, afterwards)
        setters = [each.setter for each in rates]
        step: Traceable = SteeredStep(self.eager, setters, afterwards) if setters or afterwards else self.eager
        ops = [node.op for node in self.eager.plan.sequence.nodes()]
        return self.eager.framework.compile(step, self.tuning.compile, ops) if self._traced else StepFunction(step)


class StepCache:
    """A plan is compiled again only if something that it relies on has changed.

    Attributes:
        summed: For each plan, what `find_sums` gave.
        splittings: For each phase on several workers, how their results are put together.
        tried: The plans that have had a dry run before being captured.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[NetworkPlan, bool], list[tuple[object, CompiledPlan]]] = {}
        self.summed: dict[NetworkPlan, frozenset[int]] = {}
        self.tried: set[NetworkPlan] = set()
        self.splittings: dict[Hashable, Any] = {}
        self._reductions: dict[NetworkPlan, dict[int, dict[str, Any]]] = {}

    def reductions_of(self, plan: NetworkPlan) -> dict[int, dict[str, Any]]:
        """What comparing a batch with its parts has shown of the plan's losses, as `Call.reductions`."""
        return self._reductions.setdefault(plan, {})

    def __iter__(self) -> Iterator[CompiledPlan]:
        return (compiled for known in self._known.values() for _, compiled in known)

    def get(
        self, plan: NetworkPlan, phase: Phase, eager: bool, fingerprint: object, make: Callable[[], CompiledPlan]
    ) -> CompiledPlan:
        """The form of `plan` that serves `phase`, for models with this `fingerprint`. If there is none, `make` it."""
        known = self._known.setdefault((plan, eager), [])
        # What was compiled for one epoch alone will not be needed again.
        known[:] = [
            (mark, old)
            for mark, old in known
            if "epoch" not in old.eager.consulted or old.eager.phase.epoch == phase.epoch
        ]
        compiled = next((old for mark, old in known if mark == fingerprint and old.serves(phase)), None)
        if compiled is None:
            compiled = make()
            known[:] = [*known[1 - _MOST :], (fingerprint, compiled)]
        compiled.eager.phase = phase
        return compiled

    def stateful_draws(self) -> set[str]:
        """The ops of these steps that draw from a generator whose state cannot be read."""
        return {name for compiled in self for name in compiled.stateful_draws()}
