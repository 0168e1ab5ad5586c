"""Choose the reader for a kind of data."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any

from fe._core.errors import DataError, warn
from fe._core.modes import Phase
from fe._core.seeds import derive
from fe._data.entry import DataEntry
from fe._data.job import Transform
from fe._data.readers import EpochReader, GroupedReader, IndexedReader
from fe._data.sequential import SourceReader, StreamReader
from fe._plan.pipeline import PipelinePlan
from fe.dataset._composed import Grouped, filters_in
from fe.dataset.source import Order, Shard
from fe.op.numpyop._generators import Salts


@dataclass
class Request:
    """What a loader is asked for.

    Attributes:
        seed: The Pipeline's seed.
        shuffle: Whether to shuffle.
        keys: The keys wanted. None means all.
        steps: The batches in an epoch, reached by going through the data again if need be.
        max_steps: The most batches in an epoch.
        warmup: Leave no mark.
        max_skipped: The share of samples that may raise and be skipped. None lets the first error through.
        skipped: Where the records of skipped samples go.
        check: Raises a GraphError if the keys do not fit, which explains an error better than its symptom does.
        stacks: Samples may be fetched and transformed all at once.
        salts: What sets apart the generators that ops and data sets hold. Those of new ones are added.
        once: Give each sample exactly once, as a test does, whatever the mode.
        first: Look at only this many of the epoch's batches.
        balance: A key whose classes are to come equally often in training.
    """

    seed: int
    shuffle: bool = False
    keys: Set[str] | None = None
    steps: int | None = None
    max_steps: int | None = None
    warmup: bool = False
    max_skipped: float | None = None
    skipped: list[dict[str, Any]] = field(default_factory=list)
    check: Callable[[], Any] = lambda: None
    stacks: bool = True
    salts: Salts = field(default_factory=dict)
    once: bool = False
    first: int | None = None
    balance: str | None = None

    @property
    def epoch_length(self) -> int | None:
        """The most batches that an epoch may have."""
        return min((cap for cap in (self.steps, self.max_steps) if cap is not None), default=None)

    def carries_on(self, phase: Phase) -> bool:
        """Whether data that is read in order goes on in the next epoch from where this one stops."""
        return phase.mode == "train" and self.epoch_length is not None


def open_reader(
    entry: DataEntry, plan: PipelinePlan, phase: Phase, request: Request, rank: int, ranks: int
) -> tuple[list[Transform], EpochReader]:
    """The ops for each part of the data, and the reader of one rank's samples."""
    grouped = isinstance(entry.dataset, Grouped)
    splits = entry.in_batches and not grouped and bool(plan.ops.before or plan.ops.batch)
    as_is = not grouped and not splits and (entry.in_batches or plan.batch_size is None)
    options, kind = plan.ops.options, type(entry.dataset).__name__
    if entry.in_batches and (options.batch_size or (options.drops_last_in(phase.mode) and not grouped)):
        warn(f"A {kind} forms its own batches: Batch's batch_size and drop_last do not apply.")
    stages = [
        Transform(ops, phase._replace(ds_id=ds_id), request.keys, request.warmup, as_is, request.stacks)
        for ds_id, ops in plan.parts or [(phase.ds_id, plan.ops)]
    ]
    if (grouped or entry.in_batches or as_is) and any(stage.plan.options.bucket_by for stage in stages):
        cause = f"a {kind} forms its own" if grouped or entry.in_batches else "the Pipeline has no batch size"
        raise DataError(f"bucket_by chooses the samples of each batch, but {cause}. Pass samples and a batch size.")

    def order_in(epoch: int) -> Order:
        return Order(derive(derive(request.seed, phase.mode, phase.ds_id, epoch), "order"), epoch, request.shuffle)

    shard = Shard(rank, ranks, plan.batch_size or 1, stages[0].fetched)
    if entry.stream:
        reader = StreamReader(entry, entry.stream, stages, shard, request.seed, splits)
        if request.epoch_length is not None:
            entry.check_repeats(request.seed, request.epoch_length * reader.stride)
        return stages, reader
    # A set number of batches goes round the data, unless that would bring samples back in place of removed ones.
    length = None if request.once else entry.length_in(phase.mode)
    filters = any(stage.plan.filters for stage in stages) or bool(filters_in(entry.dataset))
    if grouped:
        scored = request.once or phase.mode == "test" or (phase.mode == "eval" and length is None)
        once = scored and (request.steps is None or filters)
        return stages, GroupedReader(entry, stages, order_in(phase.epoch), shard, request.seed, length, once)
    balance = request.balance if phase.mode == "train" else None
    if entry.is_source and not balance:
        goes_round = request.steps is not None and (phase.mode == "train" or not filters)
        carries_on = request.carries_on(phase) and length is None
        return stages, SourceReader(entry, stages, order_in, shard, length, goes_round, carries_on)
    return stages, IndexedReader(entry, stages, order_in(phase.epoch), shard, length, balance)
