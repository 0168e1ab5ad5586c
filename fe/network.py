"""The Network: TensorOps that take a batch through models, losses and updates."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from fe._build import build
from fe._collective import ALONE, Group
from fe._core.attributes import attributes_kept
from fe._core.errors import GraphError, check_choice, check_count
from fe._core.keys import to_list
from fe._core.modes import MODES, Phase, selects
from fe._core.part import check_part, made_at
from fe._core.seeds import host_rng_kept
from fe._plan.limits import check_limits
from fe._plan.network import NetworkPlan
from fe._step import CompiledPlan, FaultLog, Step, convert
from fe.backend._dispatch import MODULES, default_framework, framework_name, get_framework, handle_of
from fe.backend._framework import Framework, Tuning, Values
from fe.backend._handle import ModelHandle
from fe.op._node import Node, flatten, resolve
from fe.op._ranges import Ranges, follow_ranges
from fe.op.numpyop import NumpyOp
from fe.op.op import walk
from fe.op.tensorop import TensorOp
from fe.op.tensorop._scope import Rehearsal
from fe.op.tensorop.loss import LossOp
from fe.op.tensorop.meta.control import build_one
from fe.op.tensorop.model.model import mode_of
from fe.pipeline import Pipeline
from fe.schedule.schedule import Scheduler, all_values, current_values
from fe.slicer import Slicer

__all__ = ["BaseNetwork", "Network", "build"]


class Network:
    """What happens to a batch in one step.

    Args:
        ops: TensorOps, or schedulers of them, in the order in which they run. Their models decide the framework.
        pops: NumpyOps that run on the batch afterwards, on the host.
        slicers: Slicers that cut a batch into pieces for `ops`, and join the results, as for sliding windows.
        framework: "torch" or "tf", for a Network that has no model. By default, that of its first batch if this
            holds tensors, and otherwise whichever is imported.
        compile: Compile the whole step with XLA, or on torch each model with `torch.compile`.
        fused_optimizers: Run Adam, and on torch AdamW, with a fused kernel where that computes the same.
        channels_last: On torch, feed convolutional models channels-last images if a trial shows that they take them.
        overlap: Let the host run ahead of a GPU: batches are pinned and copied beside the previous step, and results
            are fetched only when they are read. If False, each step waits for the device.
    """

    def __init__(
        self,
        ops: Any,
        pops: Any = None,
        slicers: Any = None,
        *,
        framework: str | None = None,
        compile: bool = False,
        fused_optimizers: bool = True,
        channels_last: bool = True,
        overlap: bool = True,
    ) -> None:
        self.ops, self.pops, self.slicers = to_list(ops), to_list(pops), to_list(slicers)
        self._framework_name = check_choice("framework", framework, (None, *MODULES))
        self._tuning = Tuning(compile, fused_optimizers, channels_last, overlap)
        for name, value in vars(self._tuning).items():
            check_choice(name, value, (True, False))
        self.input_ranges: Callable[[Phase], Ranges] | None = None  # The keys that the Pipeline scaled to [0, 1].
        self._group = ALONE
        self._built: list[TensorOp] = []
        self._compiled: dict[tuple[NetworkPlan, bool], list[tuple[Any, CompiledPlan]]] = {}
        self._faults = FaultLog()
        self._check_parts()
        if self._framework_name:
            self._framework()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}, "_group": ALONE}

    @property
    def models(self) -> set[Any]:
        """The models that the ops use, in any epoch."""
        return set(self._models())

    def get_loss_keys(self) -> set[str]:
        """The keys that UpdateOps minimize. If there is no UpdateOp, the outputs of the losses."""
        ops = walk(self.ops)
        minimized = {key for op in ops for key in op.get_fe_loss_keys()}
        return minimized or {key for op in ops if isinstance(op, LossOp) for key in op.outputs}

    def get_all_output_keys(self, mode: str, epoch: int) -> set[str]:
        """The keys that the ops and pops write in `mode` and `epoch`, on any data set."""
        ops = walk(current_values([*self.ops, *self.pops], epoch))
        return {key for op in ops if selects(op.mode, mode) and not op._inner() for key in op.outputs}

    def get_scheduled_items(self, mode: str) -> list[Any]:
        """The ops, pops and optimizers that bear on `mode`, schedulers included."""
        items = [item for item in (*self.ops, *self.pops) if isinstance(item, Scheduler) or selects(item.mode, mode)]
        return items + [getattr(model, "optimizer", None) for model in self._models() if mode == "train"]

    def transform(self, data: Any, mode: str, epoch: int = 1, ds_id: str = "", *, eager: bool = False) -> Any:
        """Run one step and return every key, as detached tensors. In train mode, this updates the weights.

        Args:
            data: A batch, as a dict of arrays or tensors. For several batches or a Pipeline, the result is a list.
            mode: "train", "eval", "test" or "infer".
            epoch: The epoch, for schedulers.
            ds_id: The data set's name.
            eager: On TensorFlow, run without `tf.function`.
        """
        phase = Phase(check_choice("mode", mode, MODES), check_count("epoch", epoch), ds_id or "")
        if isinstance(data, Pipeline):
            with data(mode, epoch, ds_id) as loader:
                return self.transform(loader, mode, epoch, ds_id, eager=eager)
        if not isinstance(data, Mapping):
            if not isinstance(data, Iterable) or hasattr(data, "shape"):
                raise TypeError(f"A batch is a dict such as {{'x': images}}, but got a {type(data).__name__}.")
            return [self.transform(batch, mode, epoch, ds_id, eager=eager) for batch in data]
        framework = self._framework(data)
        group = ALONE if self._group.size > 1 else self._group  # Only one worker may be calling.
        with self._using_models(), self._as_member(group):
            self._select_optimizers(epoch)
            self._begin_mode(mode)
            outputs = self._step(self._plan(phase), phase, data, eager)(data)
            self._faults.settle()
        return {key: framework.detach(convert(value, framework, framework.to_host)) for key, value in outputs.items()}

    def state_dict(self) -> dict[str, Any]:
        """The state of the ops and pops. Weights and optimizers belong to the models."""
        return {"ops": [op.state_dict() for op in self._all_ops()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        for op, saved in zip(self._all_ops(), state["ops"], strict=True):
            op.load_state_dict(saved)

    def _all_ops(self) -> list[Any]:
        return walk([*self.ops, *self.pops])

    def _models(self) -> list[Any]:
        """The models in first-use order."""
        by_op = (
            sorted(op.get_fe_models(), key=lambda m: handle_of(m).name) for op in walk(self.ops) if not op._inner()
        )
        return list({id(model): model for models in by_op for model in models}.values())

    def _loss_keys_of(self, model: Any) -> list[str]:
        ops = [op for op in walk(self.ops) if not op._inner() and model in op.get_fe_models()]
        return sorted({key for op in ops for key in op.get_fe_loss_keys()})

    def _check_parts(self) -> None:
        """Check the kinds of the ops, and settle the framework from their models."""
        for parts, kind, name in (
            (self.ops, TensorOp, "ops"),
            (self.pops, NumpyOp, "pops"),
            (self.slicers, Slicer, "slicers"),
        ):
            for part in all_values(parts):
                check_part(part, kind, f"Network({name}=...)")
        users = {
            framework_name(m): (op, m) for op in reversed(walk(self.ops)) if not op._inner() for m in op.get_fe_models()
        }
        if len({self._framework_name, *users} - {None}) > 1:
            found = [
                f"{handle_of(m).name!r} is a {MODULES[str(name)]} model. {made_at(op)}"
                for name, (op, m) in users.items()
            ]
            raise GraphError(
                "This Network mixes frameworks, but one step runs on either PyTorch or TensorFlow. "
                "Build all its models on the same one.\n" + "\n".join(found)
            )
        self._framework_name = self._framework_name or next(iter(users), None)

    def _framework(self, batch: Any = None) -> Framework:
        """The framework, for which every op has then been built."""
        self._check_parts()
        framework = get_framework(self._framework_name) if self._framework_name else default_framework(batch)
        self._framework_name = framework.name
        framework.follow_seed()
        for op in walk(self.ops):
            if not any(op is built for built in self._built):
                build_one(op, framework.name, framework.device)
                self._built.append(op)
        return framework

    def _select_optimizers(self, epoch: int) -> None:
        for model in self._models():
            handle_of(model).select_optimizer(epoch)

    def _begin_mode(self, mode: str) -> list[tuple[ModelHandle, str]]:
        """Put every model, with its optimizer, into the mode that it has in `mode`. Returns each with that mode."""
        ops = walk(self.ops)
        modes = [(handle_of(model), mode_of(model, ops, mode)) for model in self._models()]
        for handle, own in modes:
            handle.begin(own)
        return modes

    @contextmanager
    def _using_models(self, put_back: bool = False) -> Iterator[None]:
        """The block may select optimizers. They are put back if asked, or if it lies within a run of the model."""
        before = [(handle_of(model), getattr(model, "current_optimizer", None)) for model in self._models()]
        for handle, _ in before:
            if not handle.record.users:
                handle.note_modes()
            handle.record.users += 1
        try:
            yield
        finally:
            for handle, optimizer in before:
                handle.record.users -= 1
                if put_back or handle.record.users:
                    handle.attach(current_optimizer=optimizer)

    def _nodes(self, phase: Phase) -> tuple[Node, ...]:
        ranges = self.input_ranges(phase) if self.input_ranges else {}
        return follow_ranges(resolve(self.ops, phase, "network op "), ranges)[0]

    def _parts(self, phase: Phase) -> tuple[tuple[Node, ...], tuple[Node, ...], tuple[Any, ...]]:
        """The ops, pops and slicers that are active in `phase`."""
        slicers = tuple(slicer for slicer in current_values(self.slicers, phase.epoch) if slicer._is_active(phase))
        return self._nodes(phase), resolve(self.pops, phase, "pop "), slicers

    def _plan(self, phase: Phase, wanted: Set[str] | None = None) -> NetworkPlan:
        return NetworkPlan.of(phase.mode, *self._parts(phase), wanted, self.ops)

    def _step(self, plan: NetworkPlan, phase: Phase, batch: Mapping[str, Any], eager: bool) -> Step:
        """The step for batches like `batch`. It is compiled again only if something that it relies on has changed."""
        framework = self._framework(batch)
        plan.check(batch, phase, self._all_ops())
        handles = self._handles(plan)
        if not all(handle.built for handle in handles):
            self._rehearse(plan, phase, batch)
        check_limits(plan, framework, self._group, self._tuning.compile and not eager)
        self._prepare_ops(plan, phase, self._tuning)
        fingerprint = [handle.fingerprint() for handle in handles]
        known = self._compiled.setdefault((plan, eager), [])
        # What was compiled for one epoch alone will not be needed again.
        known[:] = [
            (mark, old) for mark, old in known if "epoch" not in old.consulted or old.phase.epoch == phase.epoch
        ]
        compiled = next((old for mark, old in known if mark == fingerprint and old.serves(phase)), None)
        if compiled is None:
            compiled = CompiledPlan(plan, phase, framework, eager, self._tuning, self._group)
            known[:] = [*known[-15:], (fingerprint, compiled)]
        compiled.phase = phase
        return Step(compiled, phase, self._narrows(), self._faults)

    def _stepper(self, plan: NetworkPlan, phase: Phase, eager: bool) -> Callable[[Mapping[str, Any]], Step]:
        """Like `_step`, for a whole phase: made at the first batch, and again if a trace freezes a layer meanwhile."""
        records = [handle.record for handle in self._handles(plan)]
        step, made_at_revision = None, 0
        modes = self._begin_mode(phase.mode)

        def step_for(batch: Mapping[str, Any]) -> Step:
            nonlocal step, made_at_revision
            revision = sum([record.revision for record in records])
            if step is None or revision != made_at_revision:
                step, made_at_revision = self._step(plan, phase, batch, eager), revision
            for record in records:  # A trace may have run the model in a Network of its own.
                record.tuning = self._tuning
            for handle, mode in modes:
                if handle.record.training is not (mode == "train"):
                    handle.begin(mode)
            return step

        return step_for

    @contextmanager
    def _as_member(self, group: Group) -> Iterator[None]:
        """During the block, steps are taken together with `group`."""
        before = self._group, self._compiled
        if group is not self._group:
            self._group, self._compiled = group, {}
        try:
            yield
        finally:
            self._group, self._compiled = before

    def _handles(self, plan: NetworkPlan) -> list[ModelHandle]:
        used = {id(model) for node in flatten(plan.nodes) if not node.body for model in node.op.get_fe_models()}
        return [handle_of(model) for model in self._models() if id(model) in used]

    def _narrows(self) -> bool:
        return all(handle_of(model).float_type() != "float64" for model in self._models())

    def _prepare_ops(self, plan: NetworkPlan, phase: Phase, tuning: Tuning) -> None:
        for handle in self._handles(plan):
            handle.record.tuning = tuning
        for node in flatten(plan.nodes):
            try:
                node.op._prepare()
            except Exception as error:
                node.blame(error, phase)
                raise

    def _rehearse(
        self, plan: NetworkPlan, phase: Phase, batch: Mapping[str, Any], observe: Any = None, watch: Any = None
    ) -> Values:
        """Run `batch` eagerly with `state["warmup"]` set, and then put everything back. See `Rehearsal`."""
        framework, tuning = self._framework(batch), dataclasses.replace(self._tuning, compile=False)
        with self._leaving_no_mark(framework) as protect:
            self._begin_mode(phase.mode)
            self._prepare_ops(plan, phase, tuning)
            compiled = CompiledPlan(plan, phase, framework, True, tuning, rehearsal=Rehearsal(protect, observe))
            compiled.watch = watch
            return Step(compiled, phase, self._narrows(), self._faults)(batch)

    @contextmanager
    def _leaving_no_mark(
        self, framework: Framework, attributes: bool = True
    ) -> Iterator[Callable[[ModelHandle], None]]:
        """Restore models, ops, slicers and generators. Yields what adds a model once it has made its weights.

        Tracing a graph needs `attributes=False`: it sees no sample, and the graph relies on what it sets.
        """
        kept = attributes_kept if attributes else lambda *_: nullcontext()
        protected: dict[int, list[Any]] = {}

        def protect(handle: ModelHandle) -> None:
            if id(handle.model) not in protected and handle.built:
                variables = protected[id(handle.model)] = list(handle.variables().values())
                undo.callback(handle.snapshot())
                undo.enter_context(kept([handle.model, *handle.layers().values()], variables))

        with ExitStack() as undo:
            undo.enter_context(host_rng_kept())
            undo.callback(framework.set_rng_state, framework.rng_state())
            handles = [handle_of(model) for model in self._models()]
            for handle in handles:
                protect(handle)
            unbuilt = [layer for h in handles if id(h.model) not in protected for layer in h.layers().values()]
            done = [part for h in handles if id(h.model) in protected for part in (h.model, *protected[id(h.model)])]
            undo.enter_context(kept([*self._all_ops(), *all_values(self.slicers), *unbuilt], done))
            undo.callback(self.load_state_dict, self.state_dict())
            yield protect


BaseNetwork = Network
