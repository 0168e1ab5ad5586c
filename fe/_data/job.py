"""The work that turns chosen samples into a batch. It is the same in the user's process and in a worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, cast

import numpy as np

from fe._collective import Shard
from fe._core.errors import DataError
from fe._core.modes import Phase
from fe._core.nest import get_batch_size, leaves
from fe._core.seeds import SampleRandom, derive
from fe._data.collate import collate, detach, pad_value_of
from fe._plan.keyflow import check_keys
from fe._plan.node import Node, reads, writes
from fe._plan.pipeline import OpPlan
from fe.dataset._samples import to_sample
from fe.op.numpyop._block import Column, SampleBlock, merge, own
from fe.op.numpyop._generators import OwnGenerator, Salts, generators_of, salts_of
from fe.op.numpyop._run import Dropped, OpChain, OpContext, user_code
from fe.op.numpyop.numpyop import FilteredData, NumpyOp

_SLICE_BYTES = 2 << 20
"""Ops that take one sample at a time get few enough samples that their results stay within this, and in the cache."""


class Piece(NamedTuple):
    """Samples from one data set.

    Attributes:
        dataset: The data set's number in the job.
        indices: The samples' indices.
        columns: Their values, if those were fetched.
        error: Why the one sample could not be read.
    """

    dataset: int
    indices: np.ndarray
    columns: dict[str, Column] | None
    error: Exception | None = None


def cut(pieces: Sequence[Piece], rows: range, paired: bool = False) -> list[Piece]:
    """The pieces that hold some `rows` of all the samples in `pieces`."""
    kept, first = [], 0
    for piece in pieces:
        part = slice(max(rows.start - first, 0), max(rows.stop - first, 0))
        if len(indices := piece.indices[part]):
            columns = piece.columns and {key: column[part].copy() for key, column in piece.columns.items()}
            kept.append(piece._replace(indices=indices, columns=columns))
        first += 0 if paired else len(piece.indices)
    return kept


class Task(NamedTuple):
    """A stretch of an epoch, with this rank's samples of it.

    Attributes:
        start: The cursor before it.
        stop: The cursor after it.
        first: The position of its first sample.
        pieces: Its samples.
        state: The state of its reader, which the loader commits once the task's samples are consumed.
        rows: The number of its samples over all ranks.
        paired: The pieces hold different keys of the same samples.
        part: Which of the job's stages it goes through.
    """

    start: int
    stop: int
    first: int
    pieces: Sequence[Piece]
    state: Mapping[str, Any]
    rows: int
    paired: bool = False
    part: int = 0


class Result(NamedTuple):
    """What came of a task: a batch, or a block that is still to be batched, and the samples that left it."""

    output: Any
    dropped: dict[int, Dropped]


class Transform:
    """The ops of one plan, ready to run.

    Args:
        plan: The ops.
        phase: When they run.
        keys: The keys wanted in a batch. None means all.
        warmup: What ops get as `state["warmup"]`.
        as_is: Each sample is handed on as a batch.
        stacks: Samples may be fetched and transformed all at once.
    """

    def __init__(
        self, plan: OpPlan, phase: Phase, keys: Set[str] | None, warmup: bool, as_is: bool = False, stacks: bool = True
    ) -> None:
        self.plan = plan
        self.stacks = stacks
        self.phase = phase
        self.state = {**phase._asdict(), "warmup": warmup}
        self.before = OpChain(plan.before)
        self.required = reads(plan.before)
        self._after = OpChain(plan.after, whole=True)
        self._written_after = writes(plan.after)
        self._options = plan.options
        self._keys = keys
        self.as_is = as_is
        self._batched = None if keys is None or self._options.collate_fn else {*keys, *reads(plan.after)}
        self._kept = self._batched
        if self._batched is not None and self._options.bucket_by:
            self._kept = {*self._batched, self._options.bucket_by}
        self.fetched = None if self._kept is None else {*self._kept, *self.required}

    def transform(self, block: SampleBlock, run: OpContext) -> SampleBlock:
        """Run the ops on samples, and keep the keys that are to be batched."""
        block = self.before(block, run)
        return block if self._kept is None or self._kept == self.fetched else block.only(self._kept)

    def finish(self, block: SampleBlock, run: OpContext) -> dict[str, Any] | FilteredData:
        """Batch the samples, and run the ops on batches."""
        if self._options.collate_fn:
            batch = self._collate_by_user(self._options.collate_fn, block, run)
        elif self.as_is:
            batch = detach(block.samples()[0])
        else:

            def name(row: int) -> str:
                return run.describe(int(block.positions[row])) if run.describe else f"sample {row} of the batch"

            pad_value, wanted = self._options.pad_value, self._batched
            batch = {
                key: collate(column, key, pad_value_of(pad_value, key), name)
                for key, column in block.columns.items()
                if wanted is None or key in wanted
            }
            if not self.plan.after:
                return batch
        if self.plan.after:
            whole = OpContext(self.state, self.phase, run.key, whole=True)
            whole.watch, whole.generators = run.watch, run.generators
            done = self._after(SampleBlock.of_one(batch, int(block.positions[0])), whole)
            if not len(done):
                return FilteredData(next(iter(whole.dropped.values())).replacement)
            batch = {k: detach(v) if k in self._written_after else v for k, v in done.samples()[0].items()}
        return {key: value for key, value in batch.items() if self._keys is None or key in self._keys}

    def counted(self, batch: Any, samples: int) -> Any:
        """`batch`, marked with its number of `samples` if a user's code has moved them off the first axis."""
        if type(batch) is not dict or self.as_is or not (self._options.collate_fn or self.plan.after):
            return batch
        shapes = [shape for value in leaves(batch) if (shape := getattr(value, "shape", ()))]
        has_them = all(samples in shape for shape in shapes) or any(shape[0] == samples for shape in shapes)
        return Shard(batch, samples) if has_them and get_batch_size(batch) != samples else batch

    def _collate_by_user(self, collate_fn: Callable[..., Any], block: SampleBlock, run: OpContext) -> dict[str, Any]:
        node = cast(Node, self.plan.batch)
        if run.watch:
            run.watch(node.label, -1)
        try:
            with run.each(block.positions[:1], [node.place], "collate") as seed:
                seed(0)
                batch = collate_fn(own(block.samples()))
            if not isinstance(batch, Mapping):
                raise TypeError(f"collate_fn must return a dict of keys, but returned a {type(batch).__name__}.")
        except Exception as error:
            node.blame(error, self.phase)
            raise
        check_keys(self.plan.after, batch, self.phase)
        return detach(batch)


class LoadJob:
    """Runs the tasks of one epoch.

    Args:
        stages: The ops for each part of the data.
        datasets: The data sets that the pieces of tasks refer to.
        key: Names the epoch's random streams.
        skip: Drop the samples that raise.
        refills: Return blocks, since the loader fills batches from several tasks.
    """

    def __init__(
        self, stages: Sequence[Transform], datasets: Sequence[Any], key: int, skip: bool, refills: bool
    ) -> None:
        self.stages = stages
        self.datasets = datasets
        self.key = key
        self.skip = skip
        self.refills = refills
        self.watch: Callable[[str, int], None] | None = None
        self._slice = 1
        self._salts: dict[str, Salts] = {}
        self._generators: dict[str, list[OwnGenerator]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy looks for its generators again, since those of a class or a module do not travel with it."""
        return {**vars(self), "_generators": None}

    def settle_salts(self, known: Salts) -> None:
        """Find the generators of the ops and data sets. See `salts_of`."""
        self._salts = salts_of(self._holders(), known)

    def _holders(self) -> dict[str, Any]:
        holders = {self._name_of(number): dataset for number, dataset in enumerate(self.datasets)}
        return holders | user_code([node for stage in self.stages for node in stage.plan.nodes])

    def _name_of(self, number: int) -> str:
        phase = self.stages[0].phase
        return f"{phase.mode} data {phase.ds_id} {number}"

    def start(self, part: int, describe: Callable[[int], str] | None) -> OpContext:
        """What the ops of one task share."""
        stage = self.stages[part]
        run = OpContext(stage.state, stage.phase, self.key)
        run.skip, run.watch, run.describe, run.stacks = self.skip, self.watch, describe, stage.stacks
        if self._generators is None:
            holders = self._holders() if self._salts else {}
            self._generators = {
                name: list(generators_of(holders[name], salts).values()) for name, salts in self._salts.items()
            }
        run.generators = self._generators
        return run

    def __call__(self, task: Task, describe: Callable[[int], str] | None = None) -> Result:
        stage, run = self.stages[task.part], self.start(task.part, describe)
        if len(task.pieces) == 1 and (piece := task.pieces[0]).columns is not None and not stage.before.per_sample:
            positions = np.arange(task.first, task.first + len(piece.indices))
            block = stage.transform(SampleBlock(dict(piece.columns), positions), run)
        else:
            block = join(list(self._slices(task, stage, run)) or [SampleBlock({}, np.arange(0))], describe)
        if self.refills:
            return Result(block, run.dropped)
        return Result(stage.finish(block, run) if len(block.positions) else FilteredData(), run.dropped)

    def _slices(self, task: Task, stage: Transform, run: OpContext) -> Iterator[SampleBlock]:
        first = task.first
        for pieces in [task.pieces] if task.paired else [[piece] for piece in task.pieces]:
            count, done = len(pieces[0].indices), 0
            if pieces[0].error is not None:
                run.fail(pieces[0].error, first)
                done = count
            sliced = stage.before.per_sample or any(piece.columns is None for piece in pieces)
            while done < count:
                rows = slice(done, min(count, done + self._slice) if sliced else count)
                run.largest = 0
                block = stage.transform(self._fetch(pieces, rows, first, stage, run), run)
                if len(block):  # Grow slowly, in case the first samples were the small ones.
                    self._slice = max(1, min(self._slice * 8, _SLICE_BYTES // max(run.largest, 512)))
                yield block
                done = rows.stop
            first += count

    def _fetch(self, pieces: Sequence[Piece], rows: slice, first: int, stage: Transform, run: OpContext) -> SampleBlock:
        block = SampleBlock({}, np.arange(first + rows.start, first + rows.stop))
        for piece in pieces:
            if piece.columns is not None:
                block.columns.update({key: column[rows] for key, column in piece.columns.items()})
        slow = [
            (self.datasets[piece.dataset], piece.indices[rows].tolist()) for piece in pieces if piece.columns is None
        ]
        if not slow:
            return block
        required = [key for key in stage.required if key not in block.columns]
        samples, kept = [], np.zeros(len(block), bool)
        with run.each(block.positions, [self._name_of(piece.dataset) for piece in pieces], "data") as seed:
            for row, position in enumerate(block.positions.tolist()):
                if run.watch:
                    run.watch("the data set", position)
                seed(row)
                try:
                    items = [dataset[indices[row]] for dataset, indices in slow]
                    if removed := [item for item in items if isinstance(item, FilteredData)]:
                        run.dropped[position] = Dropped(removed[0].replacement)
                        continue
                    sample = {
                        key: own(value) for item in items for key, value in to_sample(item, stage.fetched).items()
                    }
                    if missing := [key for key in required if key not in sample]:
                        raise DataError(f"The sample has no key {missing[0]!r}, which an op reads.")
                except Exception as error:
                    run.fail(error, position)
                    continue
                run.largest = max(run.largest, sum(getattr(value, "nbytes", 0) for value in sample.values()))
                samples.append(sample)
                kept[row] = True
        block = block.select(kept)
        block.columns.update(to_columns(samples, block.positions, run.describe))
        return block


def to_columns(
    samples: Sequence[Mapping[str, Any]], positions: Any, describe: Callable[[int], str] | None
) -> dict[str, Column]:
    """The columns of samples, which must have the same keys."""
    _check_same_keys([sample.keys() for sample in samples], positions, describe)
    if not samples:
        return {}
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def join(blocks: Sequence[SampleBlock], describe: Callable[[int], str] | None) -> SampleBlock:
    """One block of several, which must have the same keys."""
    filled = [block for block in blocks if len(block)]
    _check_same_keys([block.columns.keys() for block in filled], [block.positions[0] for block in filled], describe)
    return merge(blocks)


def _check_same_keys(keys: Sequence[Set[str]], positions: Any, describe: Callable[[int], str] | None) -> None:
    for row, found in enumerate(keys):
        if found != keys[0]:
            names = [describe(int(positions[place])) if describe else "a sample" for place in (0, row)]
            raise DataError(
                f"Samples of one batch need the same keys, but only one of {names[0]} and {names[1]} has "
                f"{sorted(set(found) ^ set(keys[0]))}. Give every sample each key, or drop those with Delete."
            )


def run_on_batch(
    nodes: Sequence[Node[NumpyOp]],
    batch: Mapping[str, Any],
    state: Mapping[str, Any],
    phase: Phase,
    rng: SampleRandom | None = None,
) -> dict[str, Any]:
    """`batch` with the outputs of the NumpyOps `nodes`. Without `rng`, they draw from the global generators."""
    key = None if rng is None else derive(*rng.keys[:1].tolist())
    block = OpChain(nodes, whole=True)(SampleBlock.of_one(batch), OpContext(state, phase, key, whole=True))
    if not len(block):
        raise ValueError("RemoveIf cannot remove a batch that has been through the Network. Put it in the Pipeline.")
    return block.samples()[0]
