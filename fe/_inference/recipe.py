"""The infer-mode ops, and the choice of those that some data allows and some keys need."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from fe._core.errors import GraphError, check_choice, did_you_mean
from fe._core.keys import unique
from fe._core.modes import Phase
from fe._core.part import made_at
from fe._inference.narrowing import narrowed, narrowed_slicer
from fe._plan.network import NetworkPlan
from fe._plan.node import AnOp, Node, flatten, reads, sure_writes, walk, writes
from fe._plan.pipeline import OpPlan
from fe._plan.spec import ControlFlow
from fe.network import Network
from fe.op.numpyop import Batch, Delete, NumpyOp, RemoveIf
from fe.op.op import Op
from fe.op.tensorop import TensorOp
from fe.pipeline import Pipeline
from fe.slicer import Slicer

Nodes = tuple[Node[AnOp], ...]

DATA_MODES = ("test", "eval", "train")
_BATCH_SIZE = 32


@dataclass(frozen=True)
class Recipe:
    """How samples become predictions.

    Attributes:
        phase: Infer mode, with the epoch and the ds_id that the ops were chosen for.
        seed: The seed of random ops.
        batch_size: The default batch size.
        before: The NumpyOps on samples.
        batch: The Batch op, which says only how to collate.
        after: The NumpyOps on batches.
        nodes: The TensorOps.
        pops: The NumpyOps that follow them.
        slicers: The slicers.
        keys: The keys that it predicts. Empty until it has been `fitted`.
        inputs: The keys that it takes from the data. Empty until it has been `fitted`.
    """

    phase: Phase
    seed: int
    batch_size: int
    before: Nodes[NumpyOp]
    batch: Node[Batch]
    after: Nodes[NumpyOp]
    nodes: Nodes[TensorOp]
    pops: Nodes[NumpyOp]
    slicers: tuple[Slicer, ...]
    keys: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()

    @classmethod
    def of(cls, pipeline: Pipeline, network: Network, epoch: int, ds_id: str | None) -> Self:
        """All that a Pipeline and a Network do in infer mode, apart from removing samples and changing weights."""
        phase = Phase("infer", epoch, _choose_ds_id(pipeline, network, epoch, ds_id))
        ops = pipeline.runtime.plan(phase).ops
        pipeline.runtime.fitting.settle(ops.nodes)
        sizes = (pipeline.runtime.plan(phase._replace(mode=mode)).batch_size for mode in ("infer", *DATA_MODES))
        batch = Batch(pad_value=ops.options.pad_value, collate_fn=ops.options.collate_fn)
        batch.__fe_origin__ = ops.options.__fe_origin__
        nodes, pops, slicers = network.runtime.parts(phase)
        return cls(
            phase,
            pipeline.runtime.seed,
            next(filter(None, sizes), _BATCH_SIZE),
            tuple(_plain(ops.before)),
            Node(batch, ops.batch.place if ops.batch else "pipeline"),
            tuple(_plain(ops.after)),
            tuple(_plain(nodes)),
            tuple(_plain(pops)),
            slicers,
        )

    def all_nodes(self) -> Nodes[Op]:
        """The ops of every stage, in order."""
        return (*self.before, *self.after, *self.nodes, *self.pops)

    def takes(self, keys: Sequence[str] = ()) -> Callable[[str], bool]:
        """Whether a key of the data bears on `keys`, or by default on any prediction. A collate_fn may take all."""
        roots = set(self.roots(keys or self.keys or _results((*self.nodes, *self.pops))))
        return lambda key: self.batch.op.collate_fn is not None or key in roots

    def op_plan(self, batch_size: int) -> OpPlan:
        """The Pipeline's part."""
        return OpPlan(self.before, self.batch, self.after, batch_size, self.batch.op if self.batch else Batch())

    def network_plan(self) -> NetworkPlan:
        """The Network's part."""
        return NetworkPlan.of("infer", self.nodes, self.pops, self.slicers, set(self.keys))

    def roots(self, keys: Sequence[str] = ()) -> list[str]:
        """The keys of the data from which `keys` are computed. By default, those from which the models' outputs are."""
        needed = set(keys or self.keys or writes(self._model_nodes() or (*self.nodes, *self.pops)))
        _needed([node for node in self.all_nodes() if node.op.outputs], needed)
        return sorted(needed)

    def fitted(self, given: Collection[str], keys: Sequence[str], collated: Callable[[Self], Iterable[str]]) -> Self:
        """The recipe for data with the keys `given`, cut down to what `keys` need.

        Args:
            given: The keys of a sample.
            keys: The keys to predict. If there are none, all that follow from the models.
            collated: Runs a recipe on a sample and gives the keys of the batch, which a collate_fn may change.
        """
        flow = _Flow(given)
        by_user = self.batch.op.collate_fn is not None
        before = flow.follow(self.before, deletes=by_user)
        if by_user:
            flow.have = set(collated(replace(self, before=before, after=())))
        after, nodes = flow.follow(self.after), flow.follow(self.nodes)
        if self.slicers:
            flow.have -= set(writes(nodes)) - {key for slicer in self.slicers for key in slicer.unslice_inputs}
        pops = flow.follow(self.pops)
        wanted = unique(keys or self.keys or [key for key in _results((*nodes, *pops)) if key in flow.have])
        if not (keys or self.keys) and self._model_nodes() and not replace(self, nodes=nodes)._model_nodes():
            wanted = writes(self._model_nodes())  # No model can run, which is explained below.
        wanted = wanted or writes((*self.nodes, *self.pops))
        if not wanted:
            raise GraphError("The Network writes no key in infer mode. Check the `mode` of its ModelOp.")
        for key in wanted:
            flow.need(key, given)

        needed = set(wanted)
        pops = _needed(pops, needed)
        joined = set(needed)
        nodes = _needed(nodes, needed)
        slicers = tuple(filter(None, (narrowed_slicer(slicer, needed, joined) for slicer in self.slicers)))
        after = _needed(after, needed)
        before = before if by_user else _needed(before, needed)
        inputs = tuple(key for key in given if by_user or key in needed)
        parts = {"before": before, "after": after, "nodes": nodes, "pops": pops, "slicers": slicers}
        return replace(self, **parts, keys=tuple(wanted), inputs=inputs)  # type: ignore[arg-type]

    def models(self) -> list[Any]:
        """The models, in first-use order."""
        leaves = (node for node in flatten(self.nodes) if not node.body)
        return list({id(model): model for node in leaves for model in node.op.get_fe_models()}.values())

    def _model_nodes(self) -> list[Node[TensorOp]]:
        return [node for node in self.nodes if node.op.get_fe_models()]


class _Flow:
    """The keys that are there as the ops go by, and for those that are not, the op that lacked an input."""

    def __init__(self, given: Iterable[str]) -> None:
        self.have = set(given)
        self._made: set[str] = set()
        self._lost: dict[str, tuple[Node, str]] = {}

    def follow(self, nodes: Nodes[AnOp], deletes: bool = False) -> Nodes[AnOp]:
        """Those of `nodes` that can run. Deleting is needed only where all keys are handed on."""
        kept: list[Node[AnOp]] = []
        for node in nodes:
            if removed := node.spec.removes:
                if deletes and (present := [key for key in removed if key in self.have]):
                    kept.append(Node(cast(AnOp, Delete(present)), node.place))
                self.have -= set(removed)
                continue
            missing = [key for key in reads([node]) if key not in self.have]
            part = narrowed(node, lambda source, _: source in self.have) if missing else node
            parts = [part] if part else []
            for key in set(writes([node])) - set(writes(parts)):
                # What the op would have changed must not go on unchanged.
                if key in reads([node]) or key in self._made or key not in self.have:
                    self.have.discard(key)
                    self._lost[key] = self._lost.get(missing[0], (node, missing[0]))
            self.have |= sure_writes(parts)
            self._made.update(writes(parts))
            kept += parts
        return tuple(kept)

    def need(self, key: str, given: Collection[str]) -> None:
        """Raise unless `key` is there at the end."""
        if key in self.have:
            return
        if key not in self._lost:
            raise GraphError(
                f"Nothing gives {key!r} in infer mode.{did_you_mean(key, self.have)} The keys at the end are "
                f"{', '.join(sorted(self.have))}. Losses run in infer mode only if their `mode` includes it."
            )
        node, absent = self._lost[key]
        raise GraphError(
            f"Cannot predict {key!r}: {node.label} reads {absent!r}, but the data has only "
            f"{', '.join(map(repr, given))}.{did_you_mean(absent, given)} Add that key to the data. If it is a label, "
            f"give the op mode='!infer', and add one for infer mode that does without it.\n{made_at(node.op)}"
        )


def _needed(nodes: Sequence[Node[AnOp]], needed: set[str]) -> Nodes[AnOp]:
    """Those of `nodes` that bear on the keys `needed`, which become the keys that these take from outside."""

    def is_needed(_: str, target: str) -> bool:
        return target in needed

    kept: list[Node[AnOp]] = []
    for node in reversed(nodes):
        if node.op.outputs and not needed.intersection(writes([node])):
            continue
        part = narrowed(node, is_needed) or node
        needed.difference_update(sure_writes([part]))
        needed.update(reads([part]))
        kept.insert(0, part)
    return tuple(kept)


def _results(nodes: Nodes) -> list[str]:
    """The keys that come from a model or from its outputs. If there is no model, all that `nodes` write."""
    found: list[str] = []
    for node in nodes:
        if getattr(node.op, "get_fe_models", set)() or set(reads([node])) & set(found):
            found += writes([node])
    return found or writes(nodes)


def _plain(nodes: Nodes[AnOp]) -> Iterator[Node[AnOp]]:
    """`nodes` with each Fuse opened, and without the ops that remove samples or change weights."""
    for node in nodes:
        if node.body and node.spec.flow == ControlFlow():
            yield from _plain(node.body)
        elif not (isinstance(node.op, RemoveIf) or node.spec.update):
            yield node


def _choose_ds_id(pipeline: Pipeline, network: Network, epoch: int, ds_id: str | None) -> str:
    """The data set whose ops run. It must be named if the ops differ between data sets."""
    parts = [*walk(pipeline.ops), *network.runtime.all_ops()]
    named = sorted({name.removeprefix("!") for part in parts for name in part.ds_id})
    with_data = unique(name for mode in DATA_MODES for name in pipeline.get_ds_ids(epoch, mode))
    if ds_id is not None:
        return check_choice("ds_id", ds_id, unique([*with_data, *named, ""]))
    choices = with_data or [*named, ""]

    def parts_for(name: str) -> object:
        phase = Phase("infer", epoch, name)
        return pipeline.runtime.plan(phase).ops.nodes, network.runtime.parts(phase)

    if any(parts_for(name) != parts_for(choices[0]) for name in choices):
        raise GraphError(
            f"The infer-mode ops differ between the data sets {choices}. Say whose to run, as in ds_id={choices[0]!r}."
        )
    return choices[0]
