"""Running a step so that nothing shows afterwards that it ran."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from fe._core.attributes import attributes_kept
from fe._core.modes import Phase
from fe._core.seeds import host_rng_kept
from fe._plan.network import NetworkPlan
from fe._plan.node import Node
from fe._step.cache import CompiledPlan
from fe._step.forms import EagerStep
from fe._step.step import Batch
from fe.backend._dispatch import handle_of
from fe.backend._framework import Framework, Values
from fe.backend._handle import ModelHandle
from fe.op.tensorop._scope import DryRun, ProbeHooks
from fe.schedule.schedule import all_values

if TYPE_CHECKING:
    from fe._step.runtime import NetworkRuntime


def dry_run(
    runtime: "NetworkRuntime",
    plan: NetworkPlan,
    phase: Phase,
    batch: Batch,
    observe: Callable[[Node, Values, Values], None] | None = None,
    watch: Callable[[str], None] | None = None,
    summed: set[int] | None = None,
    probe: ProbeHooks | None = None,
) -> Values:
    """Run `batch` eagerly with `state["warmup"]` set, and then put everything back. See `DryRun`."""
    framework, tuning = runtime.framework(batch), dataclasses.replace(runtime.tuning, compile=False)
    with leaving_no_mark(runtime, framework) as protect:
        runtime.begin_mode("eval" if probe and probe.evaluates else phase.mode)
        runtime.prepare_ops(plan, phase, tuning)
        marks = DryRun(protect, observe, set() if summed is None else summed, probe)
        step = EagerStep(plan, phase, framework, dry_run=marks)
        step.watch, step.placement = watch, next(iter(runtime.sharded_placements()), None)
        return runtime.phase_step(CompiledPlan(step, tuning, traced=False), phase)(batch)


def find_sums(runtime: "NetworkRuntime", plan: NetworkPlan, phase: Phase, batch: Batch) -> frozenset[int]:
    """The ids of the UpdateOps that merge a user's loss which turns out to be a sum. All workers ask together."""
    if not plan.merges_users_loss:
        return frozenset()
    summed: set[int] = set()
    if runtime.sharded_placements():  # Its passes must be the same on all.
        batch = runtime.group.broadcast(dict(batch))
    dry_run(runtime, plan, phase, batch, summed=summed)
    ops = [id(node.op) for node in plan.sequence.updates]
    verdicts = zip(ops, *runtime.group.gather([op in summed for op in ops]), strict=True)
    return frozenset(op for op, *found in verdicts if any(found))


@contextmanager
def leaving_no_mark(
    runtime: "NetworkRuntime", framework: Framework, attributes: bool = True
) -> Iterator[Callable[[ModelHandle], None]]:
    """Restore models, ops, slicers and generators. Yields what adds a model once it has made its weights.

    Tracing a graph needs `attributes=False`: it sees no sample, and the graph relies on what it sets.
    """
    network, kept = runtime.network, attributes_kept if attributes else lambda *_: nullcontext()
    protected: dict[int, list[Any]] = {}

    def protect(handle: ModelHandle) -> None:
        if id(handle.model) not in protected and handle.built:
            variables = protected[id(handle.model)] = list(handle.variables().values())
            undo.callback(handle.snapshot())
            undo.enter_context(kept([handle.model, *handle.layers().values()], variables))

    with ExitStack() as undo:
        undo.enter_context(host_rng_kept())
        undo.callback(framework.set_rng_state, framework.rng_state())
        handles = [handle_of(model) for model in runtime.models()]
        for handle in handles:
            protect(handle)
        unbuilt = [layer for h in handles if id(h.model) not in protected for layer in h.layers().values()]
        done = [part for h in handles if id(h.model) in protected for part in (h.model, *protected[id(h.model)])]
        undo.enter_context(kept([*runtime.all_ops(), *all_values(network.slicers), *unbuilt], done))
        undo.callback(network.load_state_dict, network.state_dict())
        yield protect
