"""The plan of a Network in one phase."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fe._core.modes import Phase
from fe._core.part import Part, is_ours
from fe._plan.keyflow import KeyFlow
from fe._plan.node import Node, flatten, reads, walk, writes
from fe._plan.sequence import OpSequence, compile_sequence, takes_gradients
from fe._plan.slicing import check_slicers
from fe._plan.spec import SAMPLES, SUM
from fe.schedule.schedule import Scheduled

if TYPE_CHECKING:
    from fe.op.numpyop import NumpyOp
    from fe.op.op import Op
    from fe.op.tensorop import TensorOp
    from fe.slicer import Slicer


@dataclass(frozen=True)
class NetworkPlan:
    """What one step runs, and what it keeps. Phases with equal plans share a compiled step.

    Attributes:
        mode: The mode.
        nodes: The active TensorOps.
        pops: The active NumpyOps that follow them.
        slicers: The active slicers.
        wanted: The keys that are read after the step.
        sequence: `nodes`, ready to run.
        records: Whether the step records gradients.
    """

    mode: str
    nodes: tuple[Node["TensorOp"], ...]
    pops: tuple[Node["NumpyOp"], ...]
    slicers: tuple["Slicer", ...]
    wanted: frozenset[str]
    sequence: OpSequence = field(compare=False)
    records: bool = field(compare=False)

    @classmethod
    def of(
        cls,
        mode: str,
        nodes: tuple[Node["TensorOp"], ...],
        pops: tuple[Node["NumpyOp"], ...],
        slicers: Sequence["Slicer"],
        wanted: Set[str] | None,
        listed: Sequence[Scheduled["Op"]] = (),
        tallies: bool = False,
    ) -> "NetworkPlan":
        """The plan that keeps `wanted`, or every key for None. With `tallies`, the step tallies their counts.

        `listed` are the ops of all phases.
        """
        unsliced = [key for slicer in slicers for key in slicer.unslice_inputs]
        if wanted is None:
            wanted = {*(unsliced if slicers else writes(nodes)), *writes(pops)}
        tallied = _tallied(nodes, listed, wanted - {*writes(pops)}) if tallies else {}
        kept = {key for key, name in tallied.items() if name for key in (key, name)} - {SUM, SAMPLES}
        sequence = compile_sequence(nodes, {*wanted, *reads(pops), *unsliced}, kept=kept)
        sequence = replace(sequence, tallied=tuple(tallied.items()))
        return cls(
            mode, nodes, pops, tuple(slicers), frozenset(wanted), sequence, mode == "train" or takes_gradients(nodes)
        )

    @property
    def counts_samples(self) -> bool:
        """Whether the step of a lone worker must be told the size of its batch."""
        controls = (inner for step in self.sequence.instructions for inner in flatten(step.node.body))
        merges = any(node.spec.update and node.spec.update.merges for node in self.sequence.updates)
        return merges or any(node.spec.is_loss for node in controls)

    @property
    def merges_users_loss(self) -> bool:
        """Whether `merge_grad` may be given a loss of the user's own, and is not told its count."""
        updates = filter(None, (node.spec.update for node in self.sequence.updates))
        theirs = (node.spec.calls_user_code or not is_ours(type(node.op)) for node in self.sequence.nodes())
        models_give = {key for node in self.sequence.nodes() if node.op.get_fe_models() for key in node.op.outputs}
        losses = {update.loss for update in updates if update.merges and not update.counted_by}
        return bool(losses) and (any(theirs) or not losses.isdisjoint(models_give))

    def batch_keys(self) -> set[str]:
        """The keys that the Pipeline should supply, if it has them."""
        sliced = (key for slicer in self.slicers for key in (*slicer.slice_inputs, *slicer.unslice_inputs))
        return {*self.sequence.needs, *sliced} | ({*self.wanted, *reads(self.pops)} - self.sequence.surely_gives)

    def check(
        self, available: Iterable[str], phase: Phase, listed: Sequence[Part], needed: Set[str] = frozenset()
    ) -> KeyFlow:
        """Follow the keys of a batch through the plan. Those in `needed` must come out, if it writes them."""
        flow = KeyFlow(available, phase, listed)
        before = set(flow.keys)
        flow.follow(self.nodes, after=self.pops)
        if self.slicers:
            check_slicers(self.slicers, before, set(writes(self.nodes)), {*needed, *reads(self.pops)}, phase)
        flow.follow(self.pops)
        return flow


def _tallied(nodes: Sequence[Node], listed: Sequence[Scheduled["Op"]], wanted: Set[str]) -> dict[str, str | None]:
    """The wanted keys that `nodes` write, each with its UpdateOp's `count`. An active UpdateOp has the last word."""
    updates = [op.__fe_spec__().update for op in (*walk(listed), *(node.op for node in flatten(nodes)))]
    names = {update.loss: update.counted_by for update in updates if update and update.counted_by}
    return {key: names.get(key) for key in writes(nodes) if key in wanted}
