"""An op at its place in a plan."""

import functools
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fe._core.modes import Phase
from fe._core.part import is_active, made_at
from fe._plan.spec import ControlFlow, OpSpec
from fe.schedule.schedule import Scheduled, Scheduler, all_values, current_values

if TYPE_CHECKING:
    import typing_extensions

    from fe.op.op import Op

    AnOp = typing_extensions.TypeVar("AnOp", bound=Op, covariant=True, default=Op)
else:  # A default needs Python 3.13.
    AnOp = TypeVar("AnOp", covariant=True)


@dataclass(frozen=True)
class Node(Generic[AnOp]):
    """An op that is active in some phase. Two phases that resolve to equal nodes can share their compiled step.

    Attributes:
        op: The user's op, which is never changed.
        place: Where it stands, such as "network op 2" or, inside a control op, "network op 2.1".
        body: The active ops inside it, if it is a control op.
    """

    op: AnOp
    place: str
    body: tuple["Node[AnOp]", ...] = ()

    def __eq__(self, other: object) -> bool:  # By the op's identity, since a user's op may define equality.
        return isinstance(other, Node) and other.op is self.op and (other.place, other.body) == (self.place, self.body)

    def __hash__(self) -> int:
        return hash((id(self.op), self.place))

    @functools.cached_property
    def spec(self) -> OpSpec:
        """The op's declaration."""
        return self.op.__fe_spec__()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "spec"}

    @property
    def label(self) -> str:
        """The op's class and place, for messages."""
        return f"{type(self.op).__name__} ({self.place})"

    def blame(self, error: BaseException, phase: Phase, detail: str = "") -> None:
        """Add this op, the phase and the op's line to `error`, unless an op inside it already has."""
        if not any(note.startswith("Raised by ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"Raised by {self.label} in {phase}{detail}.\n{made_at(self.op)}")


def resolve(items: Iterable[Scheduled[AnOp]], phase: Phase, prefix: str, first: int = 1) -> tuple[Node[AnOp], ...]:
    """The nodes of the ops and schedulers in `items` that are active in `phase`, numbered after `prefix`."""
    nodes: list[Node[AnOp]] = []
    for number, item in _numbered(items, first):
        if _is_inline(item):
            if body := resolve(inner_parts(item), phase, prefix, number):
                nodes.append(Node(item, _span(item, prefix, number), body))
            continue
        ops = current_values([item], phase.epoch)
        for inner_number, op in enumerate(ops, 1):
            if is_active(op, phase):
                place = f"{prefix}{number}" + (f".{inner_number}" if len(ops) > 1 else "")
                body = resolve(op.__fe_spec__().body, phase, f"{place}.")
                if body or not op.__fe_spec__().body:
                    nodes.append(Node(op, place, body))
    return tuple(nodes)


def _is_inline(item: object) -> bool:
    return hasattr(item, "__fe_spec__") and getattr(item.__fe_spec__(), "inline", False)


def _count(item: object) -> int:
    """How many numbers an item of a list of ops takes."""
    return sum(map(_count, inner_parts(item))) if _is_inline(item) else 1


def _numbered(items: Iterable[Any], number: int) -> Iterator[tuple[int, Any]]:
    for item in items:
        yield number, item
        number += _count(item)


def _span(item: object, prefix: str, number: int) -> str:
    """The place of an inline op, such as "pipeline op 1-3"."""
    return f"{prefix}{number}-{number + _count(item) - 1}"


def walk(items: Sequence[Scheduled[AnOp]]) -> list[AnOp]:
    """Every op in a list of ops and schedulers, those inside control ops too, outermost first and once each."""
    if not items:  # The body of most ops.
        return []
    return all_values(found for op in all_values(items) for found in (op, *walk(op.__fe_spec__().body)))


def inner_parts(item: object) -> Sequence[Any]:
    """The values of a scheduler, or the body of a control op."""
    if isinstance(item, Scheduler):
        return all_values([item])
    spec = item.__fe_spec__() if hasattr(item, "__fe_spec__") else None
    return spec.body if isinstance(spec, OpSpec) else ()


def places(items: Sequence[Any], prefix: str, first: int = 1) -> Iterator[tuple[str, Any]]:
    """Each part and scheduler among `items`, at any depth, with its place in any epoch, such as "network op 2b.1"."""
    for number, item in _numbered(items, first):
        if _is_inline(item):
            yield _span(item, prefix, number), item
            yield from places(inner_parts(item), prefix, number)
        elif item is not None:
            yield from _places(item, f"{prefix}{number}")


def _places(item: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, list | tuple):
        yield from places(item, f"{place}.")
        return
    yield place, item
    if not isinstance(item, Scheduler):
        yield from places(inner_parts(item), f"{place}.")
        return
    for number, value in enumerate(inner_parts(item)):
        yield from _places(value, place + string.ascii_lowercase[number % 26] * (number // 26 + 1))


def flatten(nodes: Sequence[Node[AnOp]]) -> Iterator[Node[AnOp]]:
    """`nodes` and all the nodes inside them, outermost first."""
    for node in nodes:
        yield node
        yield from flatten(node.body)


def opened(nodes: Sequence[Node[AnOp]]) -> list[Node[AnOp]]:
    """`nodes`, with the ops of each plain sequence, such as a Fuse, in its place."""
    found = []
    for node in nodes:
        found += opened(node.body) if node.body and node.spec.flow == ControlFlow() else [node]
    return found


def reads(nodes: Sequence[Node]) -> list[str]:
    """The keys that `nodes` take from outside: those read before they are sure to be written, in first-use order."""
    return list(_trace_keys(nodes, set())[0])


def writes(nodes: Sequence[Node]) -> list[str]:
    """Every key that `nodes` may write, in order."""
    return list(dict.fromkeys(key for node in flatten(nodes) if not node.body for key in node.op.outputs))


def sure_writes(nodes: Sequence[Node]) -> set[str]:
    """The keys that `nodes` write whichever way their control ops go."""
    return _trace_keys(nodes, set())[1]


def _trace_keys(nodes: Sequence[Node], written: set[str]) -> tuple[dict[str, None], set[str]]:
    needed: dict[str, None] = {}
    written = set(written)

    def need(keys: Iterable[str], have: set[str]) -> None:
        needed.update(dict.fromkeys(key for key in keys if key not in have))

    for node in nodes:
        if not node.body:
            need(node.op.inputs, written)
            written = (written | set(node.op.outputs)) - set(node.spec.removes)
            continue
        shape = node.spec.flow
        need(shape.reads_before, written)
        ends = [written] if shape.may_skip else []
        for branch in [[inner] for inner in node.body] if shape.picks_one else [node.body]:
            inner_needs, end = _trace_keys(branch, written)
            need(inner_needs, written)
            need(shape.reads_after, end)
            ends.append(end)
        written = set.intersection(*ends)
    return needed, written
