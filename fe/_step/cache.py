"""The steps that have been compiled."""

from collections.abc import Callable, Iterator

from fe._core.modes import Phase
from fe._plan.network import NetworkPlan
from fe._step.step import CompiledPlan

_MOST = 16
"""How many forms of one plan are kept."""


class StepCache:
    """A plan is compiled again only if something that it relies on has changed."""

    def __init__(self) -> None:
        self._known: dict[tuple[NetworkPlan, bool], list[tuple[object, CompiledPlan]]] = {}

    def __iter__(self) -> Iterator[CompiledPlan]:
        return (compiled for known in self._known.values() for _, compiled in known)

    def get(
        self, plan: NetworkPlan, phase: Phase, eager: bool, fingerprint: object, make: Callable[[], CompiledPlan]
    ) -> CompiledPlan:
        """The form of `plan` that serves `phase`, for models with this `fingerprint`. If there is none, `make` it."""
        known = self._known.setdefault((plan, eager), [])
        # What was compiled for one epoch alone will not be needed again.
        known[:] = [
            (mark, old) for mark, old in known if "epoch" not in old.consulted or old.phase.epoch == phase.epoch
        ]
        compiled = next((old for mark, old in known if mark == fingerprint and old.serves(phase)), None)
        if compiled is None:
            compiled = make()
            known[:] = [*known[1 - _MOST :], (fingerprint, compiled)]
        compiled.phase = phase
        return compiled

    def stateful_draws(self) -> set[str]:
        """The ops of these steps that draw from a generator whose state cannot be read."""
        return {name for compiled in self for name in compiled.stateful_draws()}
