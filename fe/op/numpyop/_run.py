"""Run NumpyOps on a block of samples: stacked where an op allows it, one sample at a time where not."""

import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fe._core.errors import GraphError
from fe._core.keys import to_list
from fe._core.modes import Phase
from fe._core.part import check_part
from fe._core.seeds import SampleRandom, derive
from fe._plan.node import Node, flatten, reads, sure_writes, writes
from fe.backend._dispatch import get_framework, to_number
from fe.op._control import ControlOp, Predicate
from fe.op._ranges import Normalizing, follow_ranges
from fe.op.numpyop._block import SampleBlock, merge, own, stack
from fe.op.numpyop._draws import LazyRandom, seeding
from fe.op.numpyop._generators import OwnGenerator
from fe.op.numpyop.numpyop import Batch, BatchedOp, Delete, FilteredData, NumpyOp, runs_on_batches, truth
from fe.op.op import Op, name_outputs, read_inputs
from fe.schedule.schedule import OneOrMany

_Kept = TypeVar("_Kept")

Passes = tuple[int, ...]
"""Which pass each enclosing loop is in. Every pass draws its own random numbers."""

_Body = tuple[Node[NumpyOp], ...]


class Dropped(NamedTuple):
    """Why a sample left its block: a RemoveIf, or an error, given with the op that raised it."""

    replacement: bool = False
    op: str = ""
    error: str = ""


class OpContext:
    """What the ops of one pass over a block share.

    Attributes:
        state: What ops get as `state`.
        key: Names the random streams. With None, ops draw from the global generators as they stand.
        whole: Each row of the block is a batch, for `forward_batch`.
        stacks: Let built-in ops take all the samples at once.
        skip: Drop a sample whose op raises.
        describe: Names the sample at a position, for errors.
        watch: Told which op is about to run, or none, and on which position. -1 stands for the whole block.
        generators: The generators that users' ops and data sets hold, by the op's place or the data set's name.
        dropped: The samples that have left the block, by position.
        largest: The bytes of the largest array that an op made of one sample.
    """

    def __init__(self, state: Mapping[str, Any], phase: Phase, key: int | None, whole: bool = False) -> None:
        self.state = state
        self.phase = phase
        self.key = key
        self.whole = whole
        self.stacks = True
        self.skip = False
        self.describe: Callable[[int], str] | None = None
        self.watch: Callable[[str, int], None] | None = None
        self.generators: Mapping[str, Sequence[OwnGenerator]] = {}
        self.dropped: dict[int, Dropped] = {}
        self.largest = 0

    def draw(self, positions: Any, *tag: int | str) -> SampleRandom:
        """The streams called `tag` of the samples at `positions`."""
        key = self.key
        if key is None:
            return LazyRandom(lambda: SampleRandom.of({}, len(positions)), len(positions))
        return LazyRandom(lambda: SampleRandom.at(derive(key, *tag), positions), len(positions))

    def each(
        self, positions: np.ndarray, holders: Iterable[str], *tag: int | str, passes: Passes = ()
    ) -> AbstractContextManager[Callable[[int], None]]:
        """A context for the code of `holders`. It gives a function that seeds, for a row, all that they draw from."""
        if self.key is None:
            return nullcontext(lambda row: None)
        own: dict[int, OwnGenerator] = {}
        for item in (item for holder in holders for item in self.generators.get(holder, ())):
            own.setdefault(id(item.generator), item)
        # Their own generators get no tag, so that two with one seed, as for an image and its mask, stay in step.
        return _RowSeeder(self.draw(positions, *tag, *passes), list(own.values()), self.draw(positions, "own", *passes))

    def fail(self, error: Exception, position: int, node: Node[NumpyOp] | None = None) -> None:
        """Drop the sample on which an op, or else the data set, raised `error`; or raise it with both named."""
        if self.skip and not isinstance(error, GraphError | MemoryError):
            culprit = node.label if node else "the data set"
            self.dropped[position] = Dropped(False, culprit, f"{type(error).__name__}: {error}")
            return
        sample = f", on {self.describe(position)}" if self.describe else ""
        if node:
            node.blame(error, self.phase, sample)
        else:
            error.add_note(f"Raised by the data set in {self.phase}{sample}.")
        raise error


class _RowSeeder(AbstractContextManager[Callable[[int], None]]):
    def __init__(self, rng: SampleRandom, own: Sequence[OwnGenerator], own_rng: SampleRandom) -> None:
        self._keys = rng.keys.tolist()
        self._own_keys = own_rng.keys.tolist() if own else self._keys
        self._seeding = seeding(own)

    def __enter__(self) -> Callable[[int], None]:
        seed = self._seeding.__enter__()
        return lambda row: seed(self._keys[row], self._own_keys[row])

    def __exit__(self, *error: Any) -> None:
        self._seeding.__exit__(None, None, None)


class MetaOp(ControlOp, NumpyOp):
    """A NumpyOp that decides which samples go through the ops that it holds."""

    def __init__(self, ops: OneOrMany[NumpyOp]) -> None:
        super().__init__(ops, NumpyOp)
        if any(isinstance(node.op, Batch) for node in flatten(self._direct_body({}))):
            raise ValueError(f"{type(self).__name__} cannot hold a Batch op. Put it in the Pipeline's own list of ops.")

    def _route(self, block: SampleBlock, body: "Body") -> Iterator[SampleBlock]:
        """Send the rows of `block` through `body`, or past it, and yield each row once."""
        raise NotImplementedError

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        return self._call(data, state, whole=False)

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> Any:
        return self._call(data, state, whole=True)

    def _call(self, data: Any, state: Mapping[str, Any], whole: bool) -> Any:
        sample = dict(zip(self.inputs, to_list(data), strict=True))
        run = _direct_run(state, whole)
        if body := self._direct_body(state):
            control = _Control(Node(self, "op 1", cast(_Body, body)), whole)
            block = merge(list(self._route(SampleBlock.of_one(sample), Body(control, run, ()))))
            if not len(block):
                return FilteredData(run.dropped[0].replacement)
            sample = block.samples()[0]
        return [sample.get(key) for key in self.outputs]


class OpChain:
    """Nodes, grouped once into the steps that run them.

    Args:
        nodes: The ops, in order.
        whole: The ops get batches, through `forward_batch`.
    """

    def __init__(self, nodes: Sequence[Node[NumpyOp]], whole: bool = False) -> None:
        self._steps: list[Callable[[SampleBlock, OpContext, Passes], SampleBlock]] = []
        for kind, group in itertools.groupby(nodes, _kind):
            if kind is _Each:
                each = tuple(group)
                self._steps.append(_Each(each, _first_of_run(nodes[: nodes.index(each[0])])))
            elif kind is _Remove:
                self._steps += map(_Remove, group)
            else:
                self._steps += [kind(node, whole) for node in group]
        self.per_sample = any(_kind(node) is _Each for node in flatten(nodes))

    def __call__(self, block: SampleBlock, run: OpContext, passes: Passes = ()) -> SampleBlock:
        """Run the ops. The block's dict of columns is changed; its arrays are not."""
        for step in self._steps:
            if not len(block.positions):
                break
            block = step(block, run, passes)
        if run.watch:
            run.watch("", -1)
        return block


def _kind(node: Node[NumpyOp]) -> Any:
    if type(node.op).forward is MetaOp.forward:
        return _Control
    if type(node.op).forward is Delete.forward:
        return _Remove
    return _Stacked if runs_on_batches(node.op) and node.op.inputs else _Each


def _first_of_run(before: Sequence[Node[NumpyOp]]) -> str | None:
    """If only inline ops come `before` some per-sample ops, the place at which their run would begin without those."""
    if not all(node.spec.inline for node in before):
        return None
    inner = list(before)
    while any(node.spec.inline for node in inner):
        inner = [one for node in inner for one in (node.body if node.spec.inline else [node])]
    run = list(itertools.takewhile(lambda node: _kind(node) is _Each, reversed(inner)))
    return run[-1].place if run else None


def _is_trusted(op: Op) -> bool:
    """Whether `op` runs only built-in code, which neither writes in place nor draws from the global generators."""
    if isinstance(op, BatchedOp):
        return type(op).forward is BatchedOp.forward and type(op).forward_batch is BatchedOp.forward_batch
    return not getattr(op, "_draws_from_host", True)


def user_code(nodes: Sequence[Node[NumpyOp]]) -> dict[str, Any]:
    """What may hold the user's own generators, by place: ops, and of a meta op all but the ops inside it."""
    holders: dict[str, Any] = {}
    for node in flatten(nodes):
        if _kind(node) is _Control:
            holders[node.place] = [value for value in vars(node.op).values() if isinstance(value, Predicate)]
        elif not _is_trusted(node.op):
            holders[node.place] = node.op
    return holders


class _Remove:
    def __init__(self, node: Node[NumpyOp]) -> None:
        self._keys = node.spec.removes

    def __call__(self, block: SampleBlock, run: OpContext, passes: Passes) -> SampleBlock:
        for key in self._keys:
            block.columns.pop(key, None)
        return block


class _Each:
    """Consecutive ops that take one sample at a time. Each sample goes through all of them under one seed."""

    def __init__(self, nodes: Sequence[Node[NumpyOp]], seed_place: str | None = None) -> None:
        self._seed_place = seed_place or nodes[0].place
        self._nodes = [(node, node.label, _is_trusted(node.op)) for node in nodes]
        self._places = [node.place for node in nodes]
        self._reads = set(reads(nodes))
        self._writes = writes(nodes)
        self._trusted = all(trusted for _, _, trusted in self._nodes)

    def __call__(self, block: SampleBlock, run: OpContext, passes: Passes) -> SampleBlock:
        samples = block.samples(self._reads)
        kept = np.zeros(len(block), bool)
        places = self._places
        with (
            nullcontext()
            if self._trusted
            else run.each(block.positions, places, "host", self._seed_place, passes=passes) as seed
        ):
            for row, position in enumerate(block.positions.tolist()):
                if seed:
                    seed(row)
                kept[row] = self._forward(samples[row], position, run, passes)
        if not kept.all():
            block, samples = block.select(kept), list(itertools.compress(samples, kept))
        for key in self._writes:
            block.columns[key] = [sample[key] for sample in samples]
        return block

    def _forward(self, sample: dict[str, Any], position: int, run: OpContext, passes: Passes) -> bool:
        state = run.state if isinstance(run.state, UserDict) else dict(run.state)  # A Cache's notes what is read.
        for node, label, trusted in self._nodes:
            op = node.op
            if run.watch:
                run.watch(label, position)
            try:
                given = read_inputs(op, sample)
                if run.whole:
                    rows = np.arange(len(sample[op.inputs[0]]) if op.inputs and runs_on_batches(op) else 1)
                    rng = run.draw(rows, node.place, position, *passes)
                else:
                    rng = run.draw((position,), node.place, *passes)
                if not trusted:
                    given = own(given)
                result = (op.forward_batch if run.whole else op.forward)(given, state | {"_rng": rng})
                if isinstance(result, FilteredData):
                    run.dropped[position] = Dropped(result.replacement)
                    return False
                for key, value in name_outputs(op, given, result).items():
                    sample[key] = value
                    if isinstance(value, np.ndarray) and value.nbytes > run.largest:
                        run.largest = value.nbytes
            except Exception as error:
                run.fail(error, position, node)
                return False
        return True


class _Stacked:
    """A built-in op that takes the stacked block, if its inputs stack."""

    def __init__(self, node: Node[BatchedOp], whole: bool) -> None:
        self._node = node
        self._label = node.label
        self._whole = whole
        self._each = _Each([node])

    def __call__(self, block: SampleBlock, run: OpContext, passes: Passes) -> SampleBlock:
        op = self._node.op
        if isinstance(op, Normalizing) and run.state.get("warmup"):
            self._check_ranges(block, run)
        if self._whole or len(block.positions) == 1 or not run.stacks:
            return self._each(block, run, passes)
        if run.watch:
            run.watch(self._label, -1)
        columns: list[Any] = []
        for key in op.inputs:
            if (column := block.columns[key] if self._node.spec.takes_lists else stack(block.columns[key])) is None:
                return self._each(block, run, passes)
            columns.append(column)
        try:
            results = op._apply(columns, run.draw(block.positions, self._node.place, *passes))
            outputs = name_outputs(op, columns, results)
        except Exception:
            outputs = None
        if outputs is None:  # One sample at a time finds the one at fault.
            return self._each(block, run, passes)
        block.columns.update(outputs)
        return block

    def _check_ranges(self, block: SampleBlock, run: OpContext) -> None:
        for key in self._node.op.inputs:
            try:
                cast(Normalizing, self._node.op).check_range(
                    np.concatenate([np.ravel(value) for value in block.columns[key]])
                )
            except GraphError as error:
                self._node.blame(error, run.phase)
                raise


class _Control:
    """A meta op. Only the columns that it touches are split up and put together again."""

    def __init__(self, node: Node[NumpyOp], whole: bool) -> None:
        self.node = node
        self.body = OpChain(node.body, whole)
        self.branches = [OpChain([inner], whole) for inner in node.body] if node.spec.flow.picks_one else []
        self._touches = {*reads([node]), *writes([node])}
        self._sure = sure_writes([node])
        self.kept: Any = None
        self._removes = {key for inner in flatten([node]) for key in inner.spec.removes} - sure_writes(node.body)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kept": None}

    def __call__(self, block: SampleBlock, run: OpContext, passes: Passes) -> SampleBlock:
        # A key that only some samples may have is dropped, so that a batch's keys never depend on chance.
        keys = (block.columns.keys() - self._removes) | self._sure
        pieces = cast(MetaOp, self.node.op)._route(block.only(self._touches), Body(self, run, passes))
        done = merge([piece.only(keys) for piece in pieces])
        if len(done) < len(block):
            block = block.select(np.isin(block.positions, done.positions))
        block = block.only(keys)
        block.columns.update(done.columns)
        return block


class Body:
    """What a meta op steers: the ops that it holds, in one run."""

    def __init__(self, control: _Control, run: OpContext, passes: Passes) -> None:
        self._control = control
        self.context = run
        self._passes = passes
        self.nodes = control.node.body
        self.ops = [node.op for node in self.nodes]

    def kept(self, make: Callable[[], _Kept]) -> _Kept:
        """What `make` gave when this was first called in the epoch."""
        self._control.kept = self._control.kept or make()
        return self._control.kept

    def uniform(self, block: SampleBlock) -> np.ndarray:
        """The meta op's own draw in [0, 1) for each row."""
        return self.context.draw(block.positions, self._control.node.place, *self._passes).uniform()

    def run(self, block: SampleBlock, number: int = 0) -> SampleBlock:
        """`block` after all the ops, in the loop's pass `number`."""
        return self._control.body(block, self.context, (*self._passes, number))

    def run_one(self, block: SampleBlock, branch: int) -> SampleBlock:
        """`block` after the op numbered `branch`."""
        return self._control.branches[branch](block, self.context, self._passes)

    def ask(self, predicate: Predicate, block: SampleBlock, number: int) -> tuple[SampleBlock, SampleBlock]:
        """The rows for which `predicate` holds before pass `number`, and those for which it does not."""
        node, run = self._control.node, self.context
        yes, no = np.zeros((2, len(block)), bool)
        with run.each(block.positions, [node.place], "ask", node.place, passes=(*self._passes, number)) as seed:
            for row, sample in enumerate(block.samples(predicate.keys)):
                position = int(block.positions[row])
                if run.watch:
                    run.watch(node.label, position)
                seed(row)
                try:
                    (yes if truth(predicate(own(sample)), "The condition") else no)[row] = True
                except Exception as error:
                    run.fail(error, position, node)
        return block.select(yes), block.select(no)


def _direct_run(state: Mapping[str, Any], whole: bool) -> OpContext:
    phase = Phase(state.get("mode", "infer"), state.get("epoch", 1), state.get("ds_id", ""))
    return OpContext(state, phase, int(state["_rng"].bits()[0]) if "_rng" in state else None, whole)


def forward_numpyop(
    ops: Sequence[NumpyOp],
    data: MutableMapping[str, Any],
    state: Mapping[str, Any],
    batched: str | None = None,
    shared: bool = True,
) -> FilteredData | None:
    """Run `ops`, whatever their modes, on `data`, and write their outputs into it.

    Args:
        ops: The ops, in order.
        data: One sample, or a batch.
        state: What the ops get as `state`.
        batched: None for one sample. For a batch, the kind of array that outputs become: "np", "torch" or "tf".
        shared: With False, outputs are copies that share no memory with the inputs.

    Returns:
        None, or a marker with the op's `replacement` if a RemoveIf removed the sample. `data` is then unchanged.
    """
    nodes: list[Node[NumpyOp]] = []
    for number, op in enumerate(to_list(ops), 1):
        check_part(op, NumpyOp, "forward_numpyop")
        body = op._direct_body(state) if isinstance(op, MetaOp) else ()
        if body or not op.__fe_spec__().body:
            nodes.append(Node(op, f"op {number}", cast(_Body, body)))
    run = _direct_run(state, batched is not None)
    given = {key: to_number(data[key]) if batched else data[key] for key in reads(nodes) if key in data}
    block = OpChain(follow_ranges(nodes, {})[0], run.whole)(SampleBlock.of_one({**data, **given}), run)
    if not len(block):
        return FilteredData(run.dropped[0].replacement)
    result = block.samples()[0]
    for key in data.keys() - result.keys():
        del data[key]
    for key in writes(nodes):
        if key in result:
            value = result[key] if shared else own(result[key])
            data[key] = value if batched in (None, "np") else get_framework(batched).to_tensor(np.array(value))
    return None
