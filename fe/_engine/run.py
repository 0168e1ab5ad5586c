"""What one call of `fit`, `evaluate` or `test` asks for."""

from dataclasses import dataclass

from fe._core.errors import check_choice
from fe.trace import Trace


@dataclass(frozen=True)
class Run:
    """The arguments of the call, in a form that can be sent to workers.

    Attributes:
        recorded: Whether the run goes into the database of `fe history`.
        traces: Traces that a strategy adds.
    """

    modes: tuple[str, ...]
    epochs: range
    eager: bool
    verbose: int
    warmup: bool = False
    profile: bool = False
    recorded: bool = False
    traces: tuple[Trace, ...] = ()

    def __post_init__(self) -> None:
        check_choice("verbose", self.verbose, (0, 1, 2))
