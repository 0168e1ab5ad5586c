"""What a Pipeline does in one phase."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from fe._core.errors import GraphError, did_you_mean
from fe._core.modes import Phase
from fe._core.part import made_at
from fe._plan.keyflow import check_keys
from fe._plan.node import Node, flatten, walk
from fe.schedule.schedule import Scheduled

if TYPE_CHECKING:
    from fe._data.entry import DataEntry
    from fe.op.numpyop.numpyop import Batch, NumpyOp, RemoveIf
    from fe.op.op import Op


@dataclass(frozen=True)
class OpPlan:
    """How samples become a batch.

    Attributes:
        before: The ops on samples.
        batch: The Batch op, if there is one.
        after: The ops on batches.
        batch_size: None where the data comes in batches.
        options: The Batch op, or one with the defaults.
    """

    before: tuple[Node["NumpyOp"], ...]
    batch: Node["Batch"] | None
    after: tuple[Node["NumpyOp"], ...]
    batch_size: int | None
    options: "Batch" = field(compare=False)

    @classmethod
    def of(cls, nodes: tuple[Node["NumpyOp"], ...], phase: Phase, batch_size: int | None, default: "Batch") -> "OpPlan":
        """The plan of the ops `nodes`, which are those of `phase`."""
        found = [index for index, node in enumerate(nodes) if node.spec.batches]
        if not found:
            return cls(nodes, None, (), batch_size, default)
        batch = cast("Node[Batch]", nodes[found[0]])
        if len(found) > 1:
            second = nodes[found[1]]
            raise GraphError(
                f"{batch.label} and {second.label} are both active in {phase}, but samples are batched once. "
                f"Give them different modes or ds_ids, or remove one.\n{made_at(second.op)}"
            )
        return cls(nodes[: found[0]], batch, nodes[found[0] + 1 :], batch.op.batch_size or batch_size, batch.op)

    @property
    def nodes(self) -> tuple[Node["NumpyOp"], ...]:
        """All the ops, in order."""
        return (*self.before, *([self.batch] if self.batch else []), *self.after)

    @property
    def filters(self) -> list["RemoveIf"]:
        """The ops that may remove samples or batches."""
        return [cast("RemoveIf", node.op) for node in flatten(self.nodes) if node.spec.filters]

    def check(self, available: Iterable[str], phase: Phase, ops: Sequence[Scheduled["Op"]]) -> set[str]:
        """Check the keys that the ops read, and return the batch's. What follows a collate_fn cannot be known."""
        options = self.options
        if self.batch and phase.mode != "infer" and options.bucket_by:
            found = check_keys(self.before, available := list(available), phase, walk(ops))
            if options.bucket_by not in found:
                raise GraphError(
                    f"{self.batch.label} has bucket_by={options.bucket_by!r}, but a sample in {phase} has "
                    f"{', '.join(sorted(found))}.{did_you_mean(options.bucket_by, found)}\n{made_at(options)}"
                )
        return check_keys(self.before if self.options.collate_fn else self.nodes, available, phase, walk(ops))


@dataclass(frozen=True)
class PipelinePlan:
    """A data set and its ops. Phases that do the same work have equal plans.

    Attributes:
        source: Where the samples come from. None if there is no data, as in infer mode.
        ops: How they become a batch.
        parts: For an InterleaveDataset, the ds_id and the plan of each data set in it.
    """

    source: "DataEntry | None"
    ops: OpPlan
    parts: tuple[tuple[str, OpPlan], ...] = ()

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch, unless the data set decides."""
        return self.ops.batch_size

    @property
    def nodes(self) -> tuple[Node["NumpyOp"], ...]:
        """All the ops that run, in order."""
        return tuple(dict.fromkeys(node for _, ops in self.parts or [("", self.ops)] for node in ops.nodes))
