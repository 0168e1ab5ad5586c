"""The state of a run as plain data. It serves checkpoints, the start of workers, and what they send back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

State = dict[str, Any]


class Stateful(Protocol):
    """A part of a run whose state can be taken and put back."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class Snapshot:
    """The state of parts by their names. It may share memory with them.

    Attributes:
        shared: Of the parts that are alike on all workers, or exist on the first alone.
        ranks: For each worker, of those that differ: its generators and its tallies of metrics.
        history: What the run has logged, as one entry for each value. Entries seldom change once they are made.
    """

    shared: dict[str, State]
    ranks: list[dict[str, State]] = field(default_factory=list)
    history: dict[tuple[Any, ...], Any] = field(default_factory=dict)


def capture(parts: Mapping[str, Stateful]) -> dict[str, State]:
    """The state of those of `parts` that have any."""
    return {name: state for name, part in parts.items() if (state := part.state_dict())}


def restore(parts: Mapping[str, Stateful], states: Mapping[str, State]) -> None:
    """Give each of `parts`, in order, the state of its name. One that has none stays as it is."""
    for name, part in parts.items():
        if name in states:
            part.load_state_dict(states[name])
