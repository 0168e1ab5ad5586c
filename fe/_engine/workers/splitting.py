"""Find out, before the first step of a phase, how workers' results make those of a whole batch. Refuse if none do."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fe._core.errors import GraphError
from fe._core.keys import WILDCARD
from fe._core.part import is_ours, made_at
from fe._data.divide import Divisible
from fe._engine.order import hooks
from fe._engine.trials import trial_batches
from fe._engine.workers.joins import ROUNDING, Along, Join, Unjoinable, join_of, to_arrays
from fe._engine.workers.probe import FollowingProbe, KeepingProbe, Probe, Ran, Scalar, is_local, nudged_weights
from fe._plan.node import Node
from fe._plan.run import PhasePlan
from fe._plan.spec import SAMPLES, SUM
from fe._state.progress import Cursor
from fe._step.step import Batch
from fe.summary import System

_BATCHES, _MOST_SAMPLES = 3, 32
"""A user's loss is tried on this many batches, since the parts of one may happen to count alike."""


@dataclass
class Splitting:
    """How the batches of one phase are put together.

    Attributes:
        before: The joins of the batch's keys.
        after: Those of the keys after the step. A key in neither is given to no trace that did not name it.
        reductions: By the place of an op and its output, whether that is a sum or a mean over samples.
        is_sure: Another batch could not show more.
    """

    before: dict[str, Join] = field(default_factory=dict)
    after: dict[str, Join] = field(default_factory=dict)
    reductions: dict[tuple[str, str], str] = field(default_factory=dict)
    is_sure: bool = True


class _Split(NamedTuple):
    """A batch and two parts of it, with the numbers of their samples."""

    batches: Sequence[Batch]
    counts: Sequence[int]


def splitting_of(system: System, plan: PhasePlan, cursor: Cursor | None = None) -> Splitting:
    """That of `plan`. All workers ask together, and the first time they try it on the data after `cursor`."""
    cache, group = system.network.runtime.cache, system.engine.group
    key = (plan.step, plan.data, *map(id, plan.traces))
    if key not in cache.splittings:
        found = None
        for split in group.from_first(lambda: _splits(system, plan, cursor)):
            with nudged_weights(system.network.runtime):
                tried = _Trial(system, plan).of(split)
            found = _agreed(found, group.broadcast(tried))
            if found.is_sure:
                break
        if found is None:  # No batch is left.
            return Splitting()
        cache.splittings[key] = found
        nodes, marks = {node.place: node for node in plan.step.sequence.nodes()}, cache.reductions_of(plan.step)
        for (place, output), kind in found.reductions.items():
            marks.setdefault(id(nodes[place].op), {})[output] = SUM if kind == SUM else None
    return cache.splittings[key]


def _splits(system: System, plan: PhasePlan, cursor: Cursor | None) -> list[_Split]:
    group, found = system.engine.group, []
    with trial_batches(system, plan, cursor) as batches:
        for batch in batches:
            if group.replicas > group.size:  # The replicas cut the collated batch.
                batch = Divisible.of_rows(batch.take(range(batch.count)), batch.full)
            size = min(batch.count, max(3, min(2 * math.ceil(batch.count / group.replicas), _MOST_SAMPLES)))
            first = max(size // 3, 1 + (size > 4))
            rows = [range(size), range(first), range(first, size)]
            try:
                found.append(_Split(list(map(batch.take, rows if size > 1 else rows[:1])), (first, size - first)))
            except Exception:
                if not plan.data.source.presharded:  # type: ignore[union-attr]
                    raise
                found.append(_Split([batch.take(range(batch.count))], ()))
            if len(found) == _BATCHES:
                break
    return [split for split in found if len(split.batches) > 1] or found[:1]


def _agreed(earlier: Splitting | None, later: Splitting) -> Splitting:
    """A value of 0 passes for a mean, so a later batch may show that it is a sum."""
    if earlier is not None:
        later.reductions = {**earlier.reductions, **later.reductions}
        later.after |= {key: how for key, how in earlier.after.items() if later.after.get(key) == "mean"}
    return later


class _Trial:
    """Compares a step on some samples with the same step on two parts of them."""

    def __init__(self, system: System, plan: PhasePlan) -> None:
        self._plan, self._network, self._group = plan, system.network.runtime, system.engine.group
        traces, sequence = system.engine.plan.traces, plan.step.sequence
        updates = [node.spec.update for node in sequence.updates if node.spec.update]
        self._named = {key for key, name in sequence.tallied if name} | {u.loss for u in updates if u.counted_by}
        self._losses = {update.loss for update in updates} | (system.network.get_loss_keys() & plan.step.wanted)
        central = [trace for trace in plan.traces if trace not in traces.merged]
        self._read_before = _inputs(hooks(central, "on_batch_begin"))
        self._read_after = _inputs(hooks(central, "on_batch_end")) | set(traces.means.keys)

    def of(self, split: _Split) -> Splitting:
        if len(split.batches) == 1:
            return self._untried(split, None)
        try:
            runs = self._runs(split, evaluates=True)
        except Exception:  # A model may give what the loss needs only in train mode.
            try:
                runs = self._runs(split, evaluates=False)
            except Exception as error:
                return self._untried(split, error)
        if len({tuple(ran.node for ran in run.calls) for run in runs}) > 1:
            return self._untried(split, None)
        try:
            return self._judge(split, runs, final=False)
        except GraphError:
            whole = KeepingProbe(self._plan.step, self._losses, runs[0].evaluates)
            followers = [FollowingProbe(self._plan.step, whole, runs[1:], place) for place in (0, 1)]
            pairs = zip((whole, *followers), split.batches, strict=True)
            return self._judge(split, [run.run(self._network, self._plan, batch) for run, batch in pairs], final=True)

    def _runs(self, split: _Split, evaluates: bool) -> list[Probe]:
        runs: list[Probe] = []
        for batch in split.batches:
            probe = Probe(self._plan.step, self._losses, evaluates, next(iter(runs), None))
            runs.append(probe.run(self._network, self._plan, batch))
        return runs

    def _untried(self, split: _Split, error: Exception | None) -> Splitting:
        """For a step that could not be compared with its parts. Only what is declared can be relied on."""
        nodes = list(self._plan.step.sequence.nodes())
        makers = {key: node for node in nodes for key in node.op.outputs if not node.body}
        excused = self._named | _downstream(nodes, list(map(is_local, nodes)))
        is_shared = split.counts != (1, 0) or self._plan.data.source.presharded  # type: ignore[union-attr]
        for key in sorted(self._losses & makers.keys() - excused):
            if is_shared and not (makers[key].spec.is_loss and is_ours(type(makers[key].op))):
                cause = "its step could not be tried on parts of a batch" + (f" ({error!r})" if error else "")
                raise self._refusal(key, makers[key], cause) from error
        keys = dict.fromkeys([*split.batches[0], *self._plan.step.wanted], "rows")
        return Splitting(dict(keys), dict(keys))  # type: ignore[arg-type]

    def _judge(self, split: _Split, runs: Sequence[Probe], final: bool) -> Splitting:
        found, calls = Splitting(), list(zip(*(run.calls for run in runs), strict=True))
        nodes = [whole.node for whole, *_ in calls]
        local = _downstream(nodes, [final and is_local(node) for node in nodes])
        blurred = _downstream(nodes, [not all(ran.is_exact for ran in rans) for rans in calls])
        for key, rans in _writes_of_losses(calls, self._losses, found, split.counts):
            is_counted = rans[0].scalars[key].count is not None
            is_built_in = rans[0].node.spec.is_loss and is_ours(type(rans[0].node.op))
            found.is_sure &= is_built_in or key in self._named
            excused = key in self._named or key in local or (is_counted and key in blurred)
            if not (excused or _reduction([ran.scalars[key] for ran in rans], split.counts)):
                cause = "it is neither a mean over samples nor a sum" + ", or is drawn at random" * (key in blurred)
                raise self._refusal(key, rans[0].node, cause)
        makers = {key: whole.node for whole, *_ in calls for key in whole.shapes}
        for key, value in runs[0].outputs.items():
            try:
                found.after[key] = self._join(key, [run.outputs.get(key) for run in runs], split, key not in blurred)
            except Unjoinable:
                if key in local or key in self._losses:
                    found.after[key] = "rows"
                elif key in self._read_after or (key in makers and _is_float(value)):
                    raise self._refusal(key, makers.get(key), "it does not follow from theirs") from None
        for key in split.batches[0]:
            try:
                found.before[key] = self._join("", [to_arrays(batch[key]) for batch in split.batches], split, True)
            except Unjoinable:
                if key in self._read_before:
                    raise self._refusal(key, None, "it does not follow from theirs") from None
        return found

    def _join(self, key: str, values: Sequence[Any], split: _Split, compares: bool) -> Join:
        if key in self._losses and not getattr(values[0], "ndim", 0):
            return "mean"  # Its tally has the last word.
        how = join_of(values[0], values[1:], split.counts, compares)
        if key and self._group.replicas > self._group.size and not _replicas_can(how):
            raise Unjoinable
        return how

    def _refusal(self, key: str, maker: Node | None, cause: str) -> GraphError:
        workers = f"{self._group.replicas} workers cannot give the whole batch's {key!r} in {self._plan.phase}"
        if maker is None:
            fix = "Each collates its own samples. Have the traces read another key, or a Metric, which sees one shard."
            return GraphError(f"{workers}: {cause}. {fix}")
        count = (
            "If it is a mean over tokens or pixels, give UpdateOp count= the key of their number or of a mask; "
            "count='samples' and count='sum' vouch for those kinds. "
        )
        return GraphError(
            f"{workers}: {cause}. {count * (key in self._losses)}If this op, or one before it, looks across samples, "
            "as a contrastive loss does, or heeds padding, give that op local=True to accept each worker's own result."
            f"\n{made_at(maker.op)}"
        )


def _writes_of_losses(
    calls: Sequence[Sequence[Ran]], losses: Set[str], found: Splitting, counts: Sequence[int]
) -> Iterator[tuple[str, Sequence[Ran]]]:
    """The calls whose loss is used, by an UpdateOp or after the step. Each one's reduction is added to `found`."""
    latest: dict[str, Sequence[Ran]] = {}
    for rans in calls:
        node = rans[0].node
        if node.spec.update and node.spec.update.loss in latest:
            yield node.spec.update.loss, latest[node.spec.update.loss]
        for key in set(losses).intersection(*(ran.scalars for ran in rans)):
            if key in latest and key not in node.op.inputs:  # That of another branch, perhaps.
                yield key, latest[key]
            latest[key], scalars = rans, [ran.scalars[key] for ran in rans]
            kind = _reduction(scalars, counts)
            if kind in (SUM, SAMPLES) and scalars[0].value and not any(rans[0].shapes[key]):
                found.reductions[node.place, key] = kind
    yield from latest.items()


def _reduction(scalars: Sequence[Scalar], counts: Sequence[int]) -> str | None:
    """Which way of adding up the parts gives the whole: `SUM`, `SAMPLES`, "counted" as declared, or None."""
    whole, *parts = scalars
    if whole.pieces is None or not math.isfinite(whole.value):  # A value that is not finite is the step's to report.
        return "counted"
    candidates = {SAMPLES: _weighted([part.value for part in parts], counts), SUM: sum(part.value for part in parts)}
    if whole.pieces or whole.count not in (None, SUM):
        first = counts if whole.count in (None, SUM) else [part.count for part in parts]
        counted = _weighted([part.value for part in parts], first)
        for pieces in zip(*(part.pieces or () for part in parts), strict=False):
            values, own = zip(*pieces, strict=True)
            counted += _weighted(values, own) - _weighted(values, first)
        candidates = {"counted": counted, **candidates}
    scale = max(abs(scalar.value) for scalar in scalars if math.isfinite(scalar.value))
    gaps = {kind: abs(value - whole.value) for kind, value in candidates.items()}
    fitting = [kind for kind, gap in gaps.items() if gap <= ROUNDING * scale + 1e-7]
    return "counted" if "counted" in fitting else min(fitting, key=gaps.__getitem__, default=None)


def _weighted(values: Sequence[float], counts: Sequence[float]) -> float:
    return sum(value * count for value, count in zip(values, counts, strict=True) if count) / (sum(counts) or 1)


def _downstream(nodes: Sequence[Node], marked: Sequence[bool]) -> set[str]:
    """The keys that the `marked` ones of `nodes` write, and those that are made from them."""
    keys: set[str] = set()
    for node, mark in zip(nodes, marked, strict=True):
        if mark or keys.intersection(node.op.inputs):
            keys.update(node.op.outputs)
    return keys


def _inputs(bound: Sequence[tuple[Any, Any]]) -> set[str]:
    return {key for trace, _ in bound for key in trace.inputs} - {WILDCARD}


def _is_float(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) == "f"


def _replicas_can(how: Join) -> bool:
    """Whether the replicas of a `tf.distribute` strategy join in this way, inside their step."""
    if isinstance(how, dict | list):
        return all(map(_replicas_can, how.values() if isinstance(how, dict) else how))
    return how in (Along(0), "mean", "first", "items")
