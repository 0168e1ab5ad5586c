"""Find mistakes before step 1, by following the keys of every distinct phase and rehearsing it on one batch."""

from collections.abc import Iterable, Sequence, Set
from typing import Any

from fe._collective import take_share
from fe._core.attributes import attributes_kept
from fe._core.data import Data
from fe._core.errors import DataError, GraphError, did_you_mean, warn
from fe._core.keys import WILDCARD
from fe._core.modes import Phase
from fe._core.part import is_ours, made_at
from fe._engine.order import batch_traces, keys_read
from fe._engine.traces import Roster
from fe._loader.source import named_sources
from fe._loader.tail import seek_short_batch
from fe._plan.network import NetworkPlan
from fe._step import HostView
from fe.backend._dispatch import handle_of
from fe.op.op import walk
from fe.summary import System
from fe.trace import Trace
from fe.trace.metric import Metric


def check_phase_keys(system: System, roster: Roster, phase: Phase) -> tuple[NetworkPlan, set[str]]:
    """Follow the keys from the data set to the last trace. Returns the plan, and every key that is there at the end."""
    pipeline, network = system.pipeline, system.network
    ds_ids = pipeline.get_ds_ids(phase.epoch, phase.mode)
    traces = roster.of_epoch(phase.epoch, phase.mode)
    readers = batch_traces(traces, phase)
    plan = network._plan(phase, roster.wanted(traces, phase))
    listed = [*walk(pipeline.ops), *network._all_ops(), *(t for t in roster.all if not any(t is r for r in traces))]
    flow = plan.check(pipeline._keys(phase), phase, listed, keys_read(readers))
    flow.keys.update(roster.means.split_keys(flow.keys, ds_ids))
    for index, trace in enumerate(traces):
        if any(trace is reader for reader in readers):
            inputs = [key for key in trace.inputs if key != WILDCARD]
            _refuse_cycle(trace, set(inputs) - flow.keys, traces[index + 1 :], ds_ids)
            flow.need(inputs, trace, f"The trace {type(trace).__name__}")
        flow.keys.update(trace.get_outputs(ds_ids))
    return plan, flow.keys


def _refuse_cycle(trace: Trace, missing: Set[str], later: Sequence[Trace], ds_ids: Sequence[str]) -> None:
    for other in later:
        if keys := sorted(missing & set(other.get_outputs(ds_ids))):
            raise GraphError(
                f"The trace {type(trace).__name__} reads {keys[0]!r} from {type(other).__name__}, which in turn waits "
                f"for one of its outputs, so neither can run first. Break the cycle.\n"
                f"{made_at(trace)}\n{made_at(other)}"
            )


def check_run(system: System, roster: Roster, epochs: Iterable[int], eager: bool, rehearse: bool = True) -> set[str]:
    """Check the keys of all phases and then rehearse each; unless `eager`, compile it too. Returns the keys seen."""
    network = system.network
    plans: dict[Phase, NetworkPlan] = {}
    known: set[str] = set()
    unbuilt = not all(handle_of(model).built for model in network._models())
    for first, alike in roster.distinct_phases(epochs).items():
        plan, keys = check_phase_keys(system, roster, first)
        known |= keys
        # A resumed run reads nothing that it has done with, unless a model needs a batch to make its weights.
        left = filter(system._is_left, (first._replace(epoch=epoch) for epoch in alike))
        if phase := first if unbuilt else next(left, None):
            plans[phase] = plan
    if not rehearse:
        return known

    with network._using_models(put_back=True):
        for phase, plan in plans.items():
            network._select_optimizers(phase.epoch)
            batch = first_batch(system, phase, plan, from_bookmark=not unbuilt)
            if batch is None:
                continue
            try:
                outputs = network._rehearse(plan, phase, batch)
            except Exception as error:
                loading: Any = system.pipeline._plan(phase)
                if loading.batch_size is None and not loading.source.in_batches:
                    error.add_note("The Pipeline has no batch_size here, so each sample was taken for a whole batch.")
                raise
            _try_metrics(roster, phase, HostView(outputs, network._framework()))
            _try_short_batch(system, phase, plan)
            if not eager:
                with network._leaving_no_mark(network._framework(), attributes=False):
                    network._step(plan, phase, batch, eager).prepare(batch)
    return known


def _try_metrics(roster: Roster, phase: Phase, outputs: HostView) -> None:
    """Have fe's own metrics measure a step's outputs, which keeps no state, so that they refuse bad ones now."""
    traces = batch_traces(roster.of_epoch(phase.epoch, phase.mode), phase)
    from_step = set(outputs) - {key for trace in traces for key in trace.outputs}
    for trace in traces:
        if isinstance(trace, Metric) and is_ours(type(trace)) and from_step.issuperset(trace.inputs):
            try:
                trace.measure(Data(outputs))
            except Exception as error:
                error.add_note(f"Raised in {phase}. {made_at(trace)}")
                raise


def _try_short_batch(system: System, phase: Phase, plan: NetworkPlan) -> None:
    """Rehearse this worker's share of the last batch of `phase`, if that is known to be shorter than the others."""
    group, pipeline = system._group, system.pipeline
    with pipeline._loader(phase, plan.batch_keys(), *system._lengths[phase.mode], warmup=True) as loader:
        if not (size := seek_short_batch(loader)):
            return
        with attributes_kept(walk(pipeline.ops)):
            batch = next(iter(loader), None)
    if batch is None:
        return
    try:
        system.network._rehearse(plan, phase, take_share(batch, group.rank, group.size) if group.size > 1 else batch)
    except Exception as error:
        shared = f", which {group.size} workers share" * (group.size > 1)
        advice = (
            f"The last batch in {phase} has only {size} sample{'s' * (size != 1)}{shared}. If its size is the cause, "
            f"choose another batch_size, or leave it out with Batch(drop_last=True, mode={phase.mode!r})."
        )
        if isinstance(error, GraphError | DataError):
            error.add_note(advice)
            raise
        raise GraphError(f"{type(error).__name__}: {error}\n{advice}") from error


def warn_of_idle_parts(system: System, roster: Roster) -> None:
    """Warn of what would silently do nothing: a ds_id that no data set has, or weights with no update."""
    pipeline, network = system.pipeline, system.network
    names = {name for ds_id, source in _all_named_sources(pipeline) for name in (ds_id, *source.part_names()) if name}
    for part in (*walk(pipeline.ops), *network._all_ops(), *roster.all):
        if part.mode != {"infer"} and not getattr(part, "ops", None):
            for name in sorted({name.removeprefix("!") for name in part.ds_id} - {"", *names} if names else ()):
                warn(f"No data set has the ds_id {name!r}.{did_you_mean(name, names)} {made_at(part)}")
    trains = any(op._updates or op.needs_gradients or op.get_fe_loss_keys() for op in network._all_ops())
    if not trains and "train" in pipeline.get_modes() and any(handle_of(m).optimizers() for m in network._models()):
        warn("The Network has no UpdateOp, so no weight will change. Add UpdateOp(model, loss_name) after the loss.")
    updated = [handle_of(model) for model in network._models() if network._loss_keys_of(model)]
    for reason in filter(None, (handle.untrained(updated) for handle in updated)):
        warn(reason)


def _all_named_sources(pipeline: Any) -> list[tuple[str, Any]]:
    return [pair for data in pipeline._data.values() for pair in named_sources(data)]


def check_monitored(monitored: Set[str], known: Set[str]) -> None:
    """Refuse a key of `monitor_names` that no phase has."""
    for key in sorted(monitored - known if known else ()):
        raise GraphError(f"monitor_names holds {key!r}, but nothing writes it in any mode.{did_you_mean(key, known)}")


def first_batch(system: System, phase: Phase, plan: NetworkPlan, from_bookmark: bool = False) -> Any:
    """This worker's share of a batch of `phase`, read without a mark. None if the bookmark is at the phase's end."""
    mark, group, pipeline = system._bookmark, system._group, system.pipeline
    is_stream = pipeline._sources(phase.mode, phase.epoch)[phase.ds_id].stream
    resumes = from_bookmark and mark and mark.phase == phase and mark.cursor and not is_stream
    lengths = system._lengths[phase.mode] if resumes else (None, None)
    loader = pipeline._loader(phase, plan.batch_keys(), *lengths, warmup=True)
    with attributes_kept(walk(pipeline.ops)), loader:
        if mark and resumes:
            loader.load_state_dict(mark.cursor)
        for batch in loader:
            return take_share(batch, group.rank, group.size) if group.size > 1 else batch
    if resumes:
        return None
    raise DataError(
        f"The Pipeline gives no batch in {phase}. Check that the data set is not smaller than a batch with "
        "drop_last=True, and that RemoveIf does not remove every sample."
    )
