"""A list of TensorOps, with all that can be decided before a step decided: what to keep, retain and defer."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fe._core.part import is_ours
from fe._plan.node import Node, flatten, reads, sure_writes, writes
from fe._plan.spec import ControlFlow

if TYPE_CHECKING:
    from fe.op.tensorop import TensorOp


@dataclass(frozen=True)
class Instruction:
    """One op of a sequence.

    Attributes:
        node: The op and its place.
        bodies: A control op's sub-plans: one, or one for each alternative.
        retain: Whether gradients may be taken through the same graph after this op.
        applies: Whether waiting updates are applied after this op. They wait while UpdateOps follow one another.
        drops: The keys that nothing reads after this op.
        user_code: Whether it runs code that fe did not write.
        uses_models: Whether the op holds a model.
    """

    node: Node["TensorOp"]
    bodies: tuple["OpSequence", ...]
    retain: bool
    applies: bool
    drops: tuple[str, ...]
    user_code: bool
    uses_models: bool


@dataclass(frozen=True)
class OpSequence:
    """Instructions that run in order.

    Attributes:
        instructions: The ops, with each Fuse replaced by its contents.
        needs: The keys that it takes from outside, where they exist.
        gives: The keys that it may write and that are read later.
        surely_gives: Those of them that it writes whichever way its control ops go.
        removes: The keys that it deletes for good.
        updates: The ops in it, at any depth, that change weights.
        overwrites: Those of them after which a gradient may still be taken.
        models: The models that its ops use.
        tallied: For a whole step, the keys to give tallies of, each with the `count` that an UpdateOp names for it.
    """

    instructions: tuple[Instruction, ...]
    needs: tuple[str, ...]
    gives: tuple[str, ...]
    surely_gives: frozenset[str]
    removes: frozenset[str]
    updates: tuple[Node["TensorOp"], ...]
    overwrites: tuple[Node["TensorOp"], ...]
    models: tuple[Any, ...]
    tallied: tuple[tuple[str, str | None], ...] = ()

    def nodes(self) -> Iterator[Node["TensorOp"]]:
        """Every node, at any depth."""
        return flatten([instruction.node for instruction in self.instructions])

    def counted(self, before: Iterable[str]) -> set[str]:
        """The keys that it gives and that may have a count, if the keys `before` have one when it starts."""
        keys, ops = set(before), [node.op for node in self.nodes() if not node.body]
        for op in ops * 2:  # A loop's next pass reads what this one wrote.
            if op.__fe_spec__().is_loss or keys.intersection(op.inputs):
                keys.update(op.outputs)
        return keys.intersection(self.gives)


def compile_sequence(
    nodes: Sequence[Node["TensorOp"]], wanted: Set[str], ends_scope: bool = True, kept: Iterable[str] = ()
) -> OpSequence:
    """The sequence that runs `nodes` and gives `wanted`. `ends_scope` says that no gradient is taken after it.

    The keys `kept` stay in its data to the end, wherever they come from.
    """
    nodes = list(_unfused(nodes))
    removes = {key for node in flatten(nodes) for key in node.spec.removes} - sure_writes(nodes)
    gives = [key for key in writes(nodes) if key in wanted and key not in removes]
    live = {*gives, *kept}
    instructions: list[Instruction] = []
    for index in reversed(range(len(nodes))):
        node, later = nodes[index], nodes[index + 1 :]
        touched = dict.fromkeys([*reads([node]), *writes([node])])
        instruction = Instruction(
            node,
            _compile_bodies(node, live),
            retain=bool(later) or not ends_scope,
            applies=not (later and not later[0].body and changes_weights(later[0])),
            drops=tuple(key for key in touched if key not in live),
            user_code=node.spec.calls_user_code or not is_ours(type(node.op).forward),
            uses_models=bool(node.op.get_fe_models()),
        )
        instructions.insert(0, instruction)
        live = (live - sure_writes([node])) | set(reads([node]))
    return OpSequence(
        tuple(instructions),
        tuple(sorted(live)),
        tuple(gives),
        frozenset(sure_writes(nodes).intersection(gives)),
        frozenset(removes),
        _updates(nodes),
        _overwrites(instructions),
        tuple({id(model): model for node in nodes for model in node.op.get_fe_models()}.values()),
    )


def _compile_bodies(node: Node["TensorOp"], live: Set[str]) -> tuple[OpSequence, ...]:
    if not node.body:
        return ()
    shape = node.spec.flow
    if shape.picks_one:
        return tuple(compile_sequence([inner], live, ends_scope=False) for inner in node.body)
    if shape.loops:
        live = {*live, *reads(node.body), *shape.reads_before, *shape.reads_after}
    return (compile_sequence(node.body, live, ends_scope=shape.loops and bool(_updates(node.body))),)


def _unfused(nodes: Sequence[Node["TensorOp"]]) -> Iterator[Node["TensorOp"]]:
    for node in nodes:
        if node.body and node.spec.flow == ControlFlow():
            yield from _unfused(node.body)
        else:
            yield node


def changes_weights(node: Node["TensorOp"]) -> bool:
    return bool(node.spec.update) or bool(node.op.get_fe_loss_keys())


def _updates(nodes: Sequence[Node["TensorOp"]]) -> tuple[Node["TensorOp"], ...]:
    return tuple(node for node in flatten(nodes) if not node.body and changes_weights(node))


def takes_gradients(nodes: Sequence[Node["TensorOp"]]) -> bool:
    """Whether any op among `nodes` takes gradients."""
    return bool(_updates(nodes)) or any(node.op.needs_gradients for node in flatten(nodes))


def _overwrites(instructions: Sequence[Instruction]) -> tuple[Node["TensorOp"], ...]:
    found: list[Node[TensorOp]] = []
    for index, instruction in enumerate(instructions):
        applied_at = next(
            at for at in range(index, len(instructions)) if instructions[at].applies or instruction.bodies
        )
        if takes_gradients([later.node for later in instructions[applied_at + 1 :]]):
            found += _updates([instruction.node])
        else:
            found += [node for body in instruction.bodies for node in body.overwrites]
    return tuple(found)
