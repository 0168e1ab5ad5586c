"""The random generators that a step draws from. Each worker has its own."""

from collections.abc import Mapping
from typing import Any

from fe._core.part import is_ours
from fe._core.seeds import derive, host_rng_state, set_host_rng_state, set_host_seed
from fe._state.attributes import load_attributes, save_generators
from fe._state.snapshot import State
from fe._step.runtime import NetworkRuntime
from fe.backend._dispatch import handle_of


class Generators:
    """Those of Python, NumPy, the framework and the models' layers."""

    def __init__(self, network: NetworkRuntime) -> None:
        self._network = network
        self._aside: State | None = None

    def set_aside(self) -> None:
        """Remember where they stand, and where the ops' own generators do, for `take_up`."""
        ops = [
            op.state_dict() if op.__fe_spec__().has_generator and is_ours(type(op)) else save_generators(op)
            for op in self._network.all_ops()
        ]
        self._aside = {**self._read(), "ops": ops}

    def take_up(self) -> None:
        """Go back to where they were set aside, if they were."""
        aside, self._aside = self._aside, None
        if aside:
            self._write(aside)
            for op, state in zip(self._network.all_ops(), aside["ops"], strict=False):
                if op.__fe_spec__().has_generator and is_ours(type(op)):
                    op.load_state_dict(state)
                else:
                    load_attributes(op, state)

    def reseed(self, seed: int) -> None:
        """Give this worker random numbers of its own, for dropout and the like."""
        set_host_seed(seed)
        self._network.framework().reseed(seed)
        for number, handle in enumerate(map(handle_of, self._network.models())):
            generators = handle.generators()
            handle.assign(generators, [[derive(seed, number, at) % 2**31, 0] for at in range(len(generators))])

    def state_dict(self) -> State:
        return {**self._read(), "aside": self._aside}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._write(state)
        self._aside = state["aside"]

    def _read(self) -> State:
        handles = {f"model {n}": handle_of(model) for n, model in enumerate(self._network.models(), 1)}
        layers = {name: handle.read(handle.generators()) for name, handle in handles.items()}
        return {"host": host_rng_state(), "framework": self._network.framework().rng_state(), "layers": layers}

    def _write(self, state: Mapping[str, Any]) -> None:
        set_host_rng_state(state["host"])
        self._network.framework().set_rng_state(state["framework"])
        for number, handle in enumerate(map(handle_of, self._network.models()), 1):
            if values := state["layers"].get(f"model {number}"):
                handle.assign(handle.generators(), values)
