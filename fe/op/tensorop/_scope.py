"""Running sequences of TensorOps: one gradient scope at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fe._collective import ALONE, Group
from fe._core.modes import Phase
from fe._core.nest import map_leaves
from fe._plan.node import Node
from fe._plan.sequence import OpSequence
from fe._plan.spec import SAMPLES, SUM
from fe.backend._dispatch import handle_of
from fe.backend._framework import Framework, Invoke, Values, invoke_directly
from fe.backend._handle import ModelHandle
from fe.op.op import Op, name_outputs, read_inputs
from fe.op.tensorop._counts import Carrier, named_count, pass_counts_on
from fe.op.tensorop._replay import Ran
from fe.op.tensorop._tallies import Tallies, tally
from fe.op.tensorop.tensorop import TensorOp


class ProbeHooks(Protocol):
    """What compares a step on a batch with the same step on its parts.

    Attributes:
        evaluates: Models are called as in eval mode, where they neither draw nor look across samples.
        differentiates: Gradients are needed through models.
    """

    evaluates: bool
    differentiates: bool

    def see(self, scope: "Scope", node: Node[TensorOp], inputs: Values, outputs: Values) -> None:
        """Is shown each op that is not a control op, and may replace its outputs."""

    def answer(self, own: Any) -> bool:
        """Whether a loop goes on, given the answer of its predicate."""


@dataclass(frozen=True)
class DryRun:
    """Marks a step as a warm-up, which changes no weights.

    Attributes:
        protect: Takes note of a model's state, so that it can be put back.
        observe: Is shown each op that is not a control op, with its inputs and its outputs by key.
        summed: Gains the ids of the UpdateOps that merge a user's loss which turns out to be a sum.
        probe: With it, UpdateOps do nothing.
    """

    protect: Callable[[ModelHandle], None]
    observe: Callable[[Node, Values, Values], None] | None = None
    summed: set[int] = field(default_factory=set)
    probe: ProbeHooks | None = None


@dataclass(slots=True)
class Call:
    """What all the scopes of one step share.

    Attributes:
        warmup: Whether the step is a dry run, which changes no weights.
        records: Whether gradients are recorded.
        samples: The size of the batch.
        consulted: Gains "epoch" or "ds_id" when an op reads it from `state`, since a compiled step then depends on it.
        group: The workers and replicas that take the step together.
        watch: Is told each op's label as it starts, for a profile.
        passed_over: The ids of models inside a body that did not run. Their gradient is zero rather than missing.
        counts: What each loss was averaged over, by key. See `note_count`.
        counters: The classes of the ops that have noted a count.
        summed: What a dry run has put into its `summed`.
        reductions: By the id of an op, the count that each of its outputs has turned out to have: `SUM` or None.
        trials: In a dry run, the optimizer steps to try once all ops have run, by the id of their op.
    """

    framework: Framework
    phase: Phase
    warmup: bool = False
    records: bool = True
    samples: Any = 1.0
    invoke: Invoke = invoke_directly
    consulted: set[str] = field(default_factory=set)
    dry_run: DryRun | None = None
    group: Group = ALONE
    watch: Callable[[str], None] | None = None
    passed_over: set[int] = field(default_factory=set)
    counts: dict[str, Any] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)
    summed: Set[int] = frozenset()
    reductions: Mapping[int, Mapping[str, Any]] | None = None
    trials: dict[int, Callable[[], None]] = field(default_factory=dict)


class State(MutableMapping[str, Any]):
    """The `state` of a TensorOp's `forward`."""

    def __init__(self, values: dict[str, Any], consulted: set[str]) -> None:
        self._values, self._consulted = values, consulted

    def __getitem__(self, key: str) -> Any:
        if key in ("epoch", "ds_id"):
            self._consulted.add(key)
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        if key in ("epoch", "ds_id"):
            self._consulted.add(key)
        return self._values.get(key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr({key: value for key, value in self.items() if not key.startswith("_")})


class Scope:
    """One gradient scope: a whole step, or one pass of a loop that holds an UpdateOp.

    Attributes:
        retain: Whether the op that is running must leave the graph intact.
        waiting: The updates to apply once the present run of UpdateOps has taken its gradients.
        deferred: The updates to apply when the scope ends, by model name.
        statistics: Batch-norm statistics from before the forward pass, by the id of their model.
        models: The models that its ops use.
        noted: The counts that the op that is running has noted.
        applied: How many updates have been applied.
        trail: The ops that have run, if an UpdateOp will want them run again.
        undo: What to call when it ends.
    """

    def __init__(self, call: Call, tape: Any, models: Sequence[Any] = ()) -> None:
        self.call, self.tape, self.models = call, tape, models
        self.retain, self.applied = True, 0
        self.noted: dict[str, Any] = {}
        self.trail: list[Ran] | None = None
        self.waiting: list[Callable[[], None]] = []
        self.undo: list[Callable[[], None]] = []
        self.deferred: dict[str, list[Callable[[], None]]] = {}
        self.statistics: dict[int, list[Any]] = {}
        mode, epoch, ds_id = call.phase
        values = {"mode": mode, "epoch": epoch, "ds_id": ds_id, "warmup": call.warmup, "tape": tape}
        values["deferred"], values["_scope"] = self.deferred, self
        self.state = State(values, call.consulted)

    def run(self, sequence: OpSequence, data: Values) -> None:
        """Run `sequence` in this scope, changing `data`."""
        state, invoke, dry_run, reductions = self.state, self.call.invoke, self.call.dry_run, self.call.reductions
        watch, framework, counts, noted = self.call.watch, self.call.framework, self.call.counts, self.noted
        for instruction in sequence.instructions:
            node = instruction.node
            op = node.op
            if watch:
                watch(node.label)
            try:
                if instruction.bodies:
                    node.spec.control(instruction, data, self)  # type: ignore[misc]
                else:
                    self.retain = instruction.retain
                    given = read_inputs(op, data)
                    result = invoke(op.forward, given, state) if instruction.user_code else op.forward(given, state)
                    outputs = name_outputs(op, given, result)
                    if not (instruction.uses_models or noted):  # A model decides on masks, and a loss has used them.
                        outputs = framework.carry_masks(given, outputs)
                    if outputs and (counts or noted):
                        pass_counts_on(framework, counts, noted, op, data, outputs)
                    if noted:
                        self.call.counters.add(type(op).__name__)
                        noted.clear()
                    if reductions and id(op) in reductions:
                        _set_counts(counts, reductions[id(op)])
                    if self.trail is not None:
                        self.trail.append(Ran(op, {key: data[key] for key in op.inputs}, outputs))
                    if dry_run and dry_run.observe:
                        dry_run.observe(node, {key: data[key] for key in op.inputs}, outputs)
                    if dry_run and dry_run.probe:
                        dry_run.probe.see(self, node, {key: data[key] for key in op.inputs}, outputs)
                    data.update(outputs)
                    for key in node.spec.removes:
                        del data[key]
                if self.waiting and instruction.applies:
                    self._apply(self.waiting)
            except Exception as error:
                node.blame(error, self.call.phase)
                raise
            for key in instruction.drops:
                data.pop(key, None)

    def run_pass(self, sequence: OpSequence, data: Mapping[str, Any]) -> Values:
        """What one pass of a loop gives. If it changes weights, it is a scope of its own, with detached values."""
        if not sequence.updates:
            return self.run_branch(sequence, data)
        with self.call.framework.paused(self.tape):
            inputs = {key: map_leaves(self.call.framework.detach, data[key]) for key in sequence.needs if key in data}
            return _run_detached(sequence, inputs, self.call)

    def run_branch(self, sequence: OpSequence, data: Mapping[str, Any]) -> Values:
        """What a body that shares this scope gives. No update is left waiting, since none can leave a branch."""
        values = dict(data)
        outside = dict(self.deferred)
        self.deferred.clear()
        self.run(sequence, values)
        self.apply_deferred()
        self.deferred.update(outside)
        return {key: values[key] for key in sequence.gives if key in values}

    def pass_over(self, sequence: OpSequence, data: Mapping[str, Any], loops: bool) -> None:
        """Take note of a body that did not run. A dry run runs it all the same, to check it, and drops the result."""
        self.call.passed_over.update(id(model) for node in sequence.nodes() for model in node.op.get_fe_models())
        if self.call.warmup:
            counts = dict(self.call.counts)
            (self.run_pass if loops else self.run_branch)(sequence, data)
            self.call.counts.clear()
            self.call.counts.update(counts)

    def carrier(self, sequences: Iterable[OpSequence]) -> Carrier | None:
        """What takes counts through a loop or a choice of `sequences`. None unless a graph is being traced."""
        call, framework = self.call, self.call.framework
        if not (framework.compiles_steps and framework.is_traced(framework.ones((), "float32"))):
            return None
        keys = {key for sequence in sequences for key in sequence.counted(call.counts)}
        return Carrier(framework, call.counts, sorted(keys), call.samples)

    @contextmanager
    def running_again(self) -> Iterator[Callable[[Op, Values], Values]]:
        """Yields what runs an op of the `trail` on other values. Until it ends, `state` serves as it did then."""

        def run(op: Op, data: Values) -> Values:
            given = read_inputs(op, data)
            return name_outputs(op, given, op.forward(given, self.state))  # type: ignore[attr-defined]

        ended = "_scope" not in self.state
        self.state["_scope"] = self
        try:
            yield run
        finally:
            self.noted.clear()
            if ended:
                del self.state["_scope"]

    def apply_deferred(self) -> None:
        for updates in self.deferred.values():
            self._apply(updates)
        self.deferred.clear()

    def _apply(self, updates: list[Callable[[], None]]) -> None:
        with self.call.framework.paused(self.tape):
            for update in updates:
                update()
                self.applied += 1
        updates.clear()


def _set_counts(counts: dict[str, Any], found: Mapping[str, Any]) -> None:
    for key, count in found.items():
        counts.pop(key, None)
        counts.update({} if count is None else {key: count})


def run_scope(sequence: OpSequence, data: Values, call: Call) -> tuple[Values, Tallies]:
    """Run `sequence` on `data` as a whole step. Returns what it gives, detached, and the tallies that it owes."""
    outputs = _run_detached(sequence, data, call)
    tallies = _tallies(sequence, data, outputs, call)
    while call.trials:  # Last, since a step changes weights that the graph still refers to.
        with call.framework.paused(None):
            call.trials.pop(next(iter(call.trials)))()
    call.counts.clear()
    return outputs, tallies


def _tallies(sequence: OpSequence, data: Values, outputs: Values, call: Call) -> Tallies:
    framework, found = call.framework, {}
    sharded, per_sample = call.group.replicas > 1, call.phase.mode == "test"
    for key, name in sequence.tallied:
        count = call.counts.get(key)
        if name is not None and (name in data or name in (SUM, SAMPLES)) and framework.is_tensor(data.get(key)):
            count = named_count(framework, name, key, data, call.counts)
        if count is not None and key in data:
            value = outputs[key] if key in outputs else framework.detach(data[key])
            if entries := tally(framework, value, count, sharded, per_sample):
                found[key] = entries
    return found


def _run_detached(sequence: OpSequence, data: Values, call: Call) -> Values:
    """Run `sequence` on `data` as a gradient scope of its own, and return what it gives, detached."""
    framework = call.framework
    overwrites = () if call.warmup else sequence.overwrites
    overwritten = [handle_of(m) for node in overwrites for m in node.op.get_fe_models()] if overwrites else ()
    with framework.recording(call.records, overwritten) as tape:
        scope = Scope(call, tape, sequence.models)
        for node in sequence.updates:
            if node.spec.begin_scope:
                node.spec.begin_scope(scope)
        try:
            scope.run(sequence, data)
            if scope.deferred:
                scope.apply_deferred()
        finally:
            for undo in scope.undo:
                undo()
    del scope.state["_scope"]  # Or a cycle would keep the step's tensors until a collection.
    return {key: _detached(data[key], framework) for key in sequence.gives if key in data}


def _detached(value: Any, framework: Framework) -> Any:
    return framework.detach(value) if framework.is_tensor(value) else map_leaves(framework.detach, value)
