"""Check that every key an op reads is there when it runs, and explain why if it is not."""

from collections.abc import Iterable, Sequence

from fe._core.errors import GraphError, did_you_mean
from fe._core.modes import Phase
from fe._core.part import Part, made_at
from fe._plan.node import Node


def check_keys(nodes: Sequence[Node], available: Iterable[str], phase: Phase, listed: Sequence[Part] = ()) -> set[str]:
    """Follow the keys through `nodes`, and return the ones that are there at the end.

    Args:
        nodes: The ops that run, in order.
        available: The keys that are there before the first.
        phase: When they run.
        listed: All the ops that the user listed, to explain a key that is written only in other phases.
    """
    flow = KeyFlow(available, phase, listed)
    flow.follow(nodes)
    return flow.keys


class KeyFlow:
    """The keys that are there at one point of a plan, and what became of those that are not."""

    def __init__(self, available: Iterable[str], phase: Phase, listed: Sequence[Part] = ()) -> None:
        self.keys = set(available)
        self._phase = phase
        self._listed = listed
        self._lost: dict[str, str] = {}

    def follow(self, nodes: Sequence[Node], after: Sequence[Node] = ()) -> None:
        """Move past `nodes`, checking what each reads. `after` are the nodes that come later."""
        for index, node in enumerate(nodes):
            later = [*nodes[index + 1 :], *after]
            if node.body:
                self._follow_body(node, later)
            else:
                self.need(node.op.inputs, node.op, node.label, later)
                self.keys.update(node.op.outputs)
            for key in node.spec.removes:
                self.keys.discard(key)
                self._lost[key] = f"{node.label} has deleted it. Delete it later, or not at all"

    def _follow_body(self, node: Node, later: Sequence[Node]) -> None:
        shape = node.spec.flow
        self.need(shape.reads_before, node.op, node.label, [*node.body, *later])
        before = set(self.keys)
        ends = []
        for branch in [[inner] for inner in node.body] if shape.picks_one else [node.body]:
            self.keys = set(before)
            self.follow(branch, later)
            self.need(shape.reads_after, node.op, node.label, later)
            if shape.loops:  # The next pass starts from what this one left.
                self.need(shape.reads_before, node.op, node.label, later)
                self.follow(branch, later)
            ends.append(self.keys)
        self.keys = set.intersection(*ends, *([before] if shape.may_skip else []))
        for key in set.union(*ends) - self.keys:
            self._lost[key] = (
                f"only the body of {node.label} writes it, and that may not run. "
                f"Give {key!r} a starting value before the {type(node.op).__name__}"
            )

    def need(self, keys: Iterable[str], reader: Part, label: str, later: Sequence[Node] = ()) -> None:
        """Raise unless all of `keys` are there for `reader`."""
        for key in keys:
            if key not in self.keys:
                reason = self._lost.get(key) or self._written_elsewhere(key, later)
                hint = "" if reason else did_you_mean(key, self.keys)
                raise GraphError(
                    f"{label} reads {key!r} in {self._phase}, but {reason or 'nothing writes it'}.\n"
                    f"Keys at that point: {', '.join(sorted(self.keys)) or 'none'}.{hint}\n{made_at(reader)}"
                )

    def _written_elsewhere(self, key: str, later: Sequence[Node]) -> str | None:
        for node in later:
            if key in node.op.outputs and key not in node.op.inputs:
                return f"it is written only later, by {node.label}. The ops are in the wrong order: move that one first"
        for part in self._listed:
            if key in part.outputs and key not in part.inputs:
                return (
                    f"nothing writes it then. {type(part).__name__} would, but its mode, ds_id or schedule leaves "
                    "it out. Run both at the same times"
                )
        return None
