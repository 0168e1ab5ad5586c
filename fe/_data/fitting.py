"""Fit ops such as Columns on a Pipeline's training data."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fe._core.attributes import attributes_kept
from fe._core.errors import GraphError, warn
from fe._core.modes import Phase
from fe._core.nest import leaves
from fe._core.part import is_ours, made_at
from fe._core.seeds import get_seed
from fe._data.entry import DataEntry
from fe._data.loader import Loader
from fe._data.opening import Request
from fe._plan.node import Node, flatten, opened, reads, sure_writes, writes
from fe._plan.pipeline import OpPlan, PipelinePlan
from fe._plan.spec import ControlFlow
from fe._state.snapshot import State
from fe.dataset._composed import Grouped, stream_of
from fe.dataset._fingerprint import fingerprint
from fe.op.numpyop._fit import Fit, Owner
from fe.op.numpyop._signature import Signature
from fe.op.numpyop.numpyop import Batch, NumpyOp

if TYPE_CHECKING:
    from fe._data.runtime import PipelineRuntime

_EPOCHS = 1000
"""Schedulers are asked for their training data up to this epoch."""

_BATCH_SIZE, _STREAM_BATCH_SIZE = 4096, 100
_STREAM_SAMPLES, _AHEAD_BYTES, _VALUE_BYTES = 100_000, 256 << 20, 100
"""The most samples of a stream that may be endless, the most memory for looking ahead, and what a value costs."""


class Fitting:
    """A Pipeline's own copies of its fitted ops, which take the ops' places in its plans."""

    def __init__(self, runtime: "PipelineRuntime") -> None:
        self._runtime = runtime
        self._copies: list[_Copy] = []

    def claim(self) -> None:
        """Have the user's ops answer for this Pipeline."""
        for op in self._runtime.all_ops():
            if op.__fe_spec__().fit:
                self._copy_of(op)

    def own(self, nodes: Sequence[Node[NumpyOp]]) -> tuple[Node[NumpyOp], ...]:
        """`nodes`, with the copies in place of the ops. They may not be fitted yet."""
        owned = []
        for node in nodes:
            if node.spec.fit:
                node = replace(node, op=self._copy_of(node.op).twin)
            elif (body := self.own(node.body)) != node.body:
                if node.spec.flow != ControlFlow():
                    raise GraphError(f"{node.label} cannot hold an op that is fitted. Move it out.\n{made_at(node.op)}")
                node = replace(node, body=body)
            owned.append(node)
        return tuple(owned)

    def settle(self, nodes: Sequence[Node[NumpyOp]], recheck: bool = False) -> None:
        """Fit the copies among `nodes` that are not. `recheck` is as for `Owner.values`."""
        for one in self._copies:
            if any(node.op is one.twin for node in flatten(nodes)):
                one.values(recheck)

    def begin_training(self) -> None:
        """Fit the ops on the data as it is now, unless they are. They then keep their values until the next run."""
        self.claim()
        for one in self._copies:
            one.in_use = False
            if one.passes():
                one.values(recheck=True)
            one.in_use = True

    def _copy_of(self, op: NumpyOp) -> "_Copy":
        found = next((one for one in self._copies if one.op is op), None)
        if found is None:
            self._copies.append(found := _Copy(op, self._runtime))
        _fit_of(op).owner = found
        return found


def _fit_of(op: NumpyOp) -> Fit:
    return op.__fe_spec__().fit  # type: ignore[return-value]


class _Pass(NamedTuple):
    """A training data set, and the ops that lead up to the fitted one, which is the last."""

    source: DataEntry
    phase: Phase
    nodes: tuple[Node[NumpyOp], ...]
    batch_size: int | None


class _Copy:
    """One Pipeline's copy of a fitted op.

    Attributes:
        op: The user's op.
        twin: The copy.
        in_use: A model may have been trained on its values, so only a new training may replace them.
    """

    def __init__(self, op: NumpyOp, runtime: "PipelineRuntime") -> None:
        self.op, self.twin, self._runtime = op, copy.deepcopy(op), runtime
        given, self._fit = _fit_of(op), _fit_of(self.twin)
        self.in_use, given.loaded, self._fit.loaded = given.loaded, False, False
        self._fitted_on: object = None
        self._lender: Owner | None = None
        if not runtime.names("train"):
            self._lender = given.owner
        elif not self.in_use:
            self._fit.own = {}

    def __getstate__(self) -> dict[str, Any]:
        self._fit.own = self.held()
        return {**vars(self), "_lender": None}

    def held(self) -> State:
        return self._lender.held() if self._lender else self._fit.own

    def load(self, values: State) -> None:
        self._fit.own, self._lender, self.in_use = values, None, True
        self._fitted_on = _facts(self.passes())

    def values(self, recheck: bool) -> State:
        fit = self._fit
        if self._lender:
            fit.own = self._lender.values(recheck)
        if fit.own and (self.in_use or not recheck or self._lender):
            return fit.own
        passes = self.passes()
        for one in passes:
            self._runtime.fitting.settle(one.nodes[:-1], recheck)
        facts = _facts(passes)
        if not (passes or fit.own):
            raise GraphError(
                f"{type(self.op).__name__} is fitted on the training data, but runs on none in this Pipeline. Pass "
                f"train_data and let the op run in train mode, or give it a saved state_dict.\n{made_at(self.op)}"
            )
        if passes and (not fit.own or self._fitted_on not in (None, facts)):
            fit.own = fit.learn(lambda probe: (batch for one in passes for batch in self._batches(one, probe)))
        self._fitted_on = facts
        return fit.own

    def passes(self) -> list[_Pass]:
        """Each training data set that the op runs on, with the ops of the first epoch in which it does."""
        runtime, found = self._runtime, dict[int, _Pass]()
        left = {id(source) for mode, _, source in runtime.all_sources() if mode == "train"}
        for epoch in itertools.takewhile(lambda _: left, range(1, _EPOCHS + 1)):
            for ds_id, source in runtime.sources("train", epoch).items():
                if id(source) not in left:
                    continue
                plan = runtime.plan(Phase("train", epoch, ds_id))
                for number, (name, ops) in enumerate(plan.parts or [(ds_id, plan.ops)]):
                    if nodes := _leading_to(self.twin, opened(ops.nodes)):
                        part = DataEntry(source.dataset.datasets[number], source.name) if plan.parts else source
                        found.setdefault(
                            id(part.dataset), _Pass(part, Phase("train", epoch, name), nodes, ops.batch_size)
                        )
                        left.discard(id(source))
        return list(found.values())

    def _batches(self, one: _Pass, probe: NumpyOp) -> Iterator[Mapping[str, Any]]:
        """The probe's outputs for each sample of a data set, once. The data and the ops are left as they were."""
        runtime, source = self._runtime, one.source
        probe.__fe_origin__ = self.op.__fe_origin__
        nodes = (*one.nodes[:-1], Node(probe, one.nodes[-1].place))
        streams = source.stream is not None
        ahead = _is_read_once(source)
        if streams and not ahead:
            source = DataEntry(source.given, source.name)  # Its reader has a place of its own.
        limit = self._fit.max_samples
        if limit is None and (ahead or (streams and not _has_length(source.given))):
            limit = _STREAM_SAMPLES
            if source.stream and ahead:
                first = leaves(source.stream.peek(source.stream.consumed, 1, runtime.seed))
                cost = sum(_VALUE_BYTES + getattr(value, "nbytes", 0) for value in first)
                limit = min(limit, _AHEAD_BYTES // max(cost, 1) + 1)
        batched = any(node.spec.batches for node in nodes)
        size = one.batch_size if batched else _STREAM_BATCH_SIZE if streams else _BATCH_SIZE
        ops = OpPlan.of(nodes, one.phase, size, Batch())
        request = Request(
            runtime.seed,
            shuffle=limit is not None and not streams,
            keys=frozenset(probe.outputs),
            warmup=ahead,
            max_skipped=runtime.max_skipped,
            check=lambda: runtime.check_keys(one.phase),
            once=True,
        )
        before = [node.op for node in flatten(nodes[:-1]) if not node.spec.fit]
        with ExitStack() as stack:
            stack.enter_context(attributes_kept(before))
            for op in before:
                stack.callback(op.load_state_dict, op.state_dict())
            if one.source.stream and not ahead:
                stack.enter_context(one.source.stream.lent())
            count = 0
            for batch in stack.enter_context(closing(Loader(PipelinePlan(source, ops), one.phase, request, None))):
                rows = len(batch[probe.outputs[0]])
                if limit is None or count < limit:
                    yield batch if limit is None else {key: value[: limit - count] for key, value in batch.items()}
                if limit is not None and (count := count + rows) > limit:
                    if self._fit.max_samples is None:
                        warn(
                            f"{type(self.op).__name__} is fitted on the first {limit:,} samples of {source.name}, a "
                            "stream that may be endless or can be read only once. Set max_samples to choose how many."
                        )
                    return


def _is_read_once(source: DataEntry) -> bool:
    """Whether reading would use samples up, so that they must be looked at and kept."""
    if isinstance(source.dataset, Grouped):
        return any(_is_read_once(DataEntry(inner, source.name)) for inner in source.dataset.datasets)
    return bool(stream_of(source.dataset) or (source.stream and not source.stream.restarts))


def _has_length(data: Any) -> bool:
    try:
        return len(data) > 0
    except TypeError:  # That is how a stream says that it does not know.
        return False


def _facts(passes: Sequence[_Pass]) -> object:
    """What changes when the fitted values would."""
    return get_seed(), [
        (fingerprint(one.source.given), Signature().add(one.source.rows(), "rows").add_nodes(one.nodes[:-1]).text())
        for one in passes
    ]


def _leading_to(op: NumpyOp, nodes: Sequence[Node[NumpyOp]]) -> tuple[Node[NumpyOp], ...]:
    """The nodes up to that of `op`, but for built-in ones that bear neither on it nor on which samples get there."""
    last = next((number for number, node in enumerate(nodes) if node.op is op), None)
    if last is None:
        return ()
    kept, needed, all_needed = [nodes[last]], set(op.inputs), False
    for node in reversed(nodes[:last]):
        inner = list(flatten([node]))
        decides = any(one.spec.filters or one.spec.batches or not is_ours(type(one.op)) for one in inner)
        if decides or all_needed or needed.intersection(writes([node])):
            needed = (needed - sure_writes([node])) | set(reads([node]))
            all_needed |= isinstance(node.op, Batch) and node.op.collate_fn is not None
            kept.insert(0, node)
    return tuple(kept)
