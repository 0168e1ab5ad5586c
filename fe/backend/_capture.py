"""Code that has been captured as graphs, and the choice of when to capture it.

Graphs and plain execution round differently. So that a resumed run chooses as the first one would have, the choice
depends only on a `Ledger`, which checkpoints hold.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from fe._core.errors import warn

if TYPE_CHECKING:
    from fe.backend._handle import ModelHandle

MOST_KINDS = 8
"""Inputs of this many shapes get graphs."""
_KEPT = 3
"""For each kind, the graphs of this many sets of values are kept, as a flag may be switched back and forth."""
_BRIEF = 16
"""A graph that serves fewer calls than this was not worth capturing."""
_RESTLESS = 6
"""After this many such graphs in a row, there is a pause."""
_PAUSE, _LONGER = 16, 8
"""The calls of the first pause in capturing, and how many times as long each further one is."""


class Uncapturable(BaseException):
    """Why no graph can stand for some code. It passes through that code, whose `except Exception` must not end it."""


class Guarded(Protocol):
    """Graphs that stand for some code, on one kind of input.

    Attributes:
        digest: Stands for all that they compute, in any process.
    """

    digest: str

    def holds(self) -> bool:
        """Whether all that they take for granted is still so."""

    def change(self) -> str:
        """The name of something that is no longer so."""

    def interruptions(self) -> list[str]:
        """What runs between them, or instead of them."""


class Captured(Guarded, Protocol):
    """Those of a step."""

    def __call__(self, tensors: Sequence[Any]) -> Any: ...

    def loop(self, stacked: Sequence[Any], before: Callable[[int], None] | None) -> Iterable[Any] | None:
        """Run them on each row of the `stacked` tensors. None if nothing has run, since a run may end what `holds`.

        Args:
            before: Sets the rates of a row, given its number. It may be called for all rows before the first has run.
        """

    def reads_rates(self, handle: "ModelHandle") -> bool:
        """Whether anything in them but its optimizer uses a model's learning rate."""


@dataclass
class Ledger:
    """The history that decides whether the next call is captured.

    Attributes:
        digests: For each kind of input that has graphs, those of the ones that are kept, the latest first.
        age: The calls since the last capture that a change called for.
        hasty: How many graphs in a row have been brief.
        pause: The calls that are still to run uncaptured.
        pauses: How many pauses there have been.
        reason: That of the latest pause.
    """

    digests: dict[str, list[str]] = field(default_factory=dict)
    age: int = 0
    hasty: int = 0
    pause: int = 0
    pauses: int = 0
    reason: str = ""


class Ledgers(dict[str, Ledger]):
    """Those of a Network, by names that are the same in any process."""

    def __missing__(self, name: str) -> Ledger:
        return self.setdefault(name, Ledger())

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(ledger) for name, ledger in self.items() if ledger != Ledger()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in {*self, *state}:  # In place, since steps hold them.
            vars(self[name]).update(asdict(Ledger(**state.get(name, {}))))


Graphs = TypeVar("Graphs", bound=Guarded)


class Captures(Generic[Graphs]):
    """The graphs of one piece of code, for each kind of input and set of Python values.

    Args:
        subject: What the code is called at the start of a message.
    """

    def __init__(self, ledger: Ledger, subject: str) -> None:
        self.ledger, self._subject = ledger, subject
        self._known: dict[Hashable, list[Graphs]] = {}
        self._reasons: dict[str, None] = {}

    def find(self, kind: Hashable, capture: Callable[[], Graphs]) -> Graphs | None:
        """The graphs for this call, made by `capture` if need be. None if it is to run uncaptured."""
        ledger = self.ledger
        if ledger.pause:
            ledger.pause -= 1
            self.refuse(ledger.reason)
            return None
        ledger.age += 1
        known = self._known.get(kind, ())
        for graphs in known:
            if graphs.holds():
                return graphs
        if (name := repr(kind)) not in ledger.digests and len(ledger.digests) >= MOST_KINDS:
            self.refuse(f"its inputs come in more than {MOST_KINDS} shapes, and the later ones get no graph")
            return None
        try:
            graphs = capture()
        except Uncapturable as reason:
            self._pause(str(reason))
            return None
        kept = ledger.digests.get(name, [])
        # Capturing what an earlier process would still have kept is no change.
        if graphs.digest not in {*kept} - {each.digest for each in known}:
            if kept:
                ledger.hasty, ledger.age = ledger.hasty + 1 if ledger.age <= _BRIEF else 0, 0
            kept = ledger.digests[name] = [graphs.digest, *kept][:_KEPT]
        self._known[kind] = [each for each in (graphs, *known) if each.digest in kept][:_KEPT]
        if ledger.hasty >= _RESTLESS:
            changed = known[0].change() if known else "a value that it reads"
            self._pause(f"{changed} keeps changing. Keep it in a tensor, and change that in place")
        return graphs

    def ready(self, kind: Hashable) -> Graphs | None:
        """What `find` would give without capturing. The caller counts the calls into the ledger's `age`."""
        return None if self.ledger.pause else next((each for each in self._known.get(kind, ()) if each.holds()), None)

    def refuse(self, reason: str) -> None:
        """Take note that a call runs uncaptured. The user is told of the first."""
        if not self._reasons:
            warn(f"{self._subject} is not compiled as one graph: {reason}.")
        self._reasons[reason] = None

    def _pause(self, reason: str) -> None:
        ledger = self.ledger
        ledger.pause, ledger.reason, ledger.hasty = _PAUSE * _LONGER**ledger.pauses, reason, 0
        ledger.pauses += 1
        self.refuse(reason)

    def interruptions(self) -> list[str]:
        """What has run uncaptured, and why."""
        between = [line for known in self._known.values() for graphs in known for line in graphs.interruptions()]
        return [*(f"{self._subject} is not one graph: {reason}" for reason in self._reasons), *between]


class ModelCaptures(Protocol):
    """The graphs of the models in a step that has none of its own. They serve within `with`."""

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...

    def interruptions(self) -> list[str]: ...


class Capturing(Protocol):
    """What a framework needs for `Network(compile=True)`, if its steps are not graphs anyway."""

    def check_compiler(self) -> None:
        """Raise if graphs cannot be compiled on this machine."""

    def split(self, nest: Any) -> tuple[Hashable, list[Any]]:
        """All that a graph takes for granted about `nest`, and its tensors."""

    def capture(self, code: Callable[[Any, Callable[[str], None]], Any], nest: Any, roots: Sequence[Any]) -> Captured:
        """Graphs for `code`, or `Uncapturable`. Nothing is run, and nothing shows afterwards.

        Args:
            code: Is given a stand-in for `nest`, and a function to tell the label of each op as it starts.
            nest: Its inputs.
            roots: The objects through which it reaches all that it reads.
        """

    def for_models(self, ledgers: Ledgers, name: str, models: Sequence[Any]) -> ModelCaptures:
        """New ones for the step of this `name`."""
