"""The engine's side of a Network: its models, its plans, and the steps that run them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from fe._collective import ALONE, Group
from fe._core.errors import GraphError
from fe._core.modes import Phase
from fe._core.part import check_part, is_active, made_at
from fe._plan.limits import check_limits, check_sharding
from fe._plan.network import NetworkPlan
from fe._plan.node import Node, flatten, resolve, walk
from fe._step.cache import CompiledPlan, StepCache
from fe._step.device import DeviceChoice
from fe._step.dry_run import dry_run, find_sums
from fe._step.faults import FaultLog
from fe._step.forms import EagerStep
from fe._step.step import PhaseStep
from fe.backend._capture import Ledgers
from fe.backend._dispatch import MODULES, default_framework, framework_name, get_framework, handle_of
from fe.backend._framework import Framework, Tuning
from fe.backend._handle import ModelHandle
from fe.backend._placement import Placement
from fe.op._ranges import Ranges, follow_ranges
from fe.op.numpyop import NumpyOp
from fe.op.op import Op
from fe.op.tensorop import TensorOp
from fe.op.tensorop.meta.control import build_one
from fe.op.tensorop.model.model import mode_of
from fe.schedule.schedule import all_values, current_values
from fe.slicer import Slicer

if TYPE_CHECKING:
    from fe.network import Network


class NetworkRuntime:
    """Reads the ops, pops and slicers from `network` each time, as a script may change them.

    Attributes:
        group: The workers that take each step together.
        input_ranges: Gives the keys of a phase's batches that the Pipeline has scaled to [0, 1].
        narrows: Whether a batch's float64 becomes float32, unless a model is float64.
        ledgers: The history that decides which steps are captured under `compile=True`.
    """

    def __init__(self, network: "Network", framework: str | None, tuning: Tuning, device: Any = None) -> None:
        self.network, self._framework_name, self.tuning = network, framework, tuning
        self.group, self.cache, self.faults = ALONE, StepCache(), FaultLog()
        self.input_ranges: Callable[[Phase], Ranges] | None = None
        self.narrows, self.ledgers = True, Ledgers()
        self._built: list[TensorOp] = []
        self._device = DeviceChoice(device)
        self.check_parts()
        if self._framework_name:
            self.framework()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cache": StepCache(), "group": ALONE}

    def pending_updates(self) -> list[TensorOp]:
        """The ops that hold batches which `merge_grad` has summed, but not yet applied."""
        return [op for op in walk(self.network.ops) if (update := op.__fe_spec__().update) and update.pending()]

    def flush(self, ops: Iterable[TensorOp]) -> None:
        """Have each of those `ops` apply its batches. All workers do so together."""
        for update in filter(None, (op.__fe_spec__().update for op in ops)):
            update.flush(self.group)

    def all_ops(self) -> list[Op]:
        return walk([*self.network.ops, *self.network.pops])

    def models(self) -> list[Any]:
        """The models in first-use order."""
        by_op = (
            sorted(op.get_fe_models(), key=lambda m: handle_of(m).name)
            for op in walk(self.network.ops)
            if not op.__fe_spec__().body
        )
        return list({id(model): model for models in by_op for model in models}.values())

    def sharded_placements(self) -> list[Placement]:
        """Those of the models whose weights the present job has spread over its workers."""
        placements = (handle_of(model).record.placement for model in self.models()) if self.group.size > 1 else ()
        return [placement for placement in placements if placement and placement.is_sharded]

    def loss_keys_of(self, model: Any) -> list[str]:
        ops = [op for op in walk(self.network.ops) if not op.__fe_spec__().body and model in op.get_fe_models()]
        return sorted({key for op in ops for key in op.get_fe_loss_keys()})

    def check_parts(self) -> None:
        """Check the kinds of the ops, and settle the framework from their models."""
        for parts, kind, name in (
            (self.network.ops, TensorOp, "ops"),
            (self.network.pops, NumpyOp, "pops"),
            (self.network.slicers, Slicer, "slicers"),
        ):
            for part in all_values(parts):
                check_part(part, kind, f"Network({name}=...)")
        users = {
            framework_name(m): (op, m)
            for op in reversed(walk(self.network.ops))
            if not op.__fe_spec__().body
            for m in op.get_fe_models()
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

    def framework(self, batch: Any = None) -> Framework:
        """The framework, on whose device the models then are, and for which every op has been built."""
        self.check_parts()
        framework = get_framework(self._framework_name) if self._framework_name else default_framework(batch)
        self._framework_name = framework.name
        framework, moved = self._device.apply(framework, [handle_of(model) for model in self.models()])
        if moved:
            self._built.clear()
        for op in walk(self.network.ops):
            if not any(op is built for built in self._built):
                build_one(op, framework.name, framework.device)
                self._built.append(op)
        return framework

    def captures(self) -> bool:
        """Whether `compile=True` captures steps that would otherwise run op by op."""
        return self.tuning.compile and self.group.replicas == 1 and self.framework().captures_steps

    def select_optimizers(self, epoch: int) -> None:
        for model in self.models():
            handle_of(model).select_optimizer(epoch)

    def begin_mode(self, mode: str) -> list[tuple[ModelHandle, str]]:
        """Put every model, with its optimizer, into the mode that it has in `mode`. Returns each with that mode."""
        ops = walk(self.network.ops)
        modes = [(handle_of(model), mode_of(model, ops, mode)) for model in self.models()]
        for handle, own in modes:
            handle.begin(own)
        return modes

    @contextmanager
    def using_models(self, put_back: bool = False) -> Iterator[None]:
        """The block may select optimizers. They are put back if asked, or if it lies within a run of the model."""
        framework = self.framework() if self._framework_name else None
        before = [(handle_of(model), getattr(model, "current_optimizer", None)) for model in self.models()]
        for handle, _ in before:
            if not handle.record.users:
                handle.note_modes()
            handle.record.users += 1
        try:
            with framework.using(framework.device) if framework else nullcontext():
                yield
        finally:
            for handle, optimizer in before:
                handle.record.users -= 1
                if put_back or handle.record.users:
                    handle.attach(current_optimizer=optimizer)

    def nodes(self, phase: Phase) -> tuple[Node[TensorOp], ...]:
        """The TensorOps that are active in `phase`."""
        nodes = resolve(self.network.ops, phase, "network op ")
        return follow_ranges(nodes, self.input_ranges(phase) if self.input_ranges else {})[0]

    def parts(self, phase: Phase) -> tuple[tuple[Node[TensorOp], ...], tuple[Node[NumpyOp], ...], tuple[Slicer, ...]]:
        """The ops, pops and slicers that are active in `phase`."""
        slicers = tuple(
            slicer for slicer in current_values(self.network.slicers, phase.epoch) if is_active(slicer, phase)
        )
        return self.nodes(phase), resolve(self.network.pops, phase, "pop "), slicers

    def plan(self, phase: Phase, wanted: Set[str] | None = None, tallies: bool = False) -> NetworkPlan:
        return NetworkPlan.of(phase.mode, *self.parts(phase), wanted, self.network.ops, tallies)

    def step(self, plan: NetworkPlan, phase: Phase, batch: Mapping[str, Any], eager: bool) -> PhaseStep:
        """The step for batches like `batch`. It is compiled again only if something that it relies on has changed."""
        framework = self.framework(batch)
        plan.check(batch, phase, self.all_ops())
        handles = self._handles(plan)
        if not all(handle.built for handle in handles):
            dry_run(self, plan, phase, batch)
        check_limits(plan, framework, self.group, self.tuning.compile and not eager)
        if plan not in self.cache.summed:
            self.cache.summed[plan] = find_sums(self, plan, phase, batch)
        compiles = self.tuning.compile and not (eager or framework.compiles_steps)
        captures = compiles and self.captures()
        if captures:
            framework.capturing().check_compiler()
        records = [handle.record for handle in handles]
        untried = any(it.precision or (it.channels_last is None and self.tuning.channels_last) for it in records)
        if captures and untried and plan not in self.cache.tried:
            self.cache.tried.add(plan)
            with suppress(Exception):  # A fault that matters shows in the step itself.
                dry_run(self, plan, phase, batch)  # Models find their layout and precision on real values.
        self.prepare_ops(plan, phase, self.tuning)
        for record in records:
            record.compiled_alone = compiles and not captures

        def make() -> CompiledPlan:
            step = EagerStep(plan, phase, framework, self.group, self.cache.summed[plan])
            step.reductions = self.cache.reductions_of(plan) if self.group.replicas > 1 else None
            step.placement = next(iter(self.sharded_placements()), None)
            return CompiledPlan(step, self.tuning, not eager, self.ledgers if captures else None)

        return self.phase_step(self.cache.get(plan, phase, eager, [h.fingerprint() for h in handles], make), phase)

    def phase_step(self, compiled: CompiledPlan, phase: Phase) -> PhaseStep:
        narrows = self.narrows and all(handle_of(model).float_type() != "float64" for model in self.models())
        return PhaseStep(compiled, phase, narrows, self.faults)

    def stepper(self, plan: NetworkPlan, phase: Phase, eager: bool) -> Callable[[Mapping[str, Any]], PhaseStep]:
        """Like `step`, for a whole phase: made at the first batch, and again if a trace freezes a layer meanwhile."""
        records = [handle.record for handle in self._handles(plan)]
        step, made_at_revision = None, 0
        modes = self.begin_mode(phase.mode)

        def step_for(batch: Mapping[str, Any]) -> PhaseStep:
            nonlocal step, made_at_revision
            revision = sum([record.revision for record in records])
            if step is None or revision != made_at_revision:
                step, made_at_revision = self.step(plan, phase, batch, eager), revision
            for record in records:  # A trace may have run the model in a Network of its own.
                record.tuning = self.tuning
            for handle, mode in modes:
                if handle.record.training is not (mode == "train"):
                    handle.begin(mode)
            return step

        return step_for

    @contextmanager
    def as_member(self, group: Group) -> Iterator[None]:
        """During the block, steps are taken together with `group`."""
        before = self.group, self.cache
        if group is not self.group:
            self.group, self.cache = group, StepCache()
        try:
            yield
        finally:
            self.group, self.cache = before

    def _handles(self, plan: NetworkPlan) -> list[ModelHandle]:
        used = {id(model) for node in flatten(plan.nodes) if not node.body for model in node.op.get_fe_models()}
        return [handle_of(model) for model in self.models() if id(model) in used]

    def prepare_ops(self, plan: NetworkPlan, phase: Phase, tuning: Tuning) -> None:
        """Let the ops of `plan` make their state, which they cannot do inside a compiled step."""
        self._device.hold([handle_of(model) for model in self.models()])
        check_sharding(plan, self.tuning.compile)
        for handle in self._handles(plan):
            handle.record.tuning = tuning
        for node in flatten(plan.nodes):
            try:
                if node.spec.prepare:
                    node.spec.prepare()
            except Exception as error:
                node.blame(error, phase)
                raise
