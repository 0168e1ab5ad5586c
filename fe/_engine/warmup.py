"""Find mistakes before step 1, by following the keys of every distinct phase and taking one batch through it."""

from collections.abc import Mapping, Set
from contextlib import nullcontext, suppress
from typing import Any

from fe._collective import shard_of
from fe._core.data import Data
from fe._core.errors import DataError, GraphError, did_you_mean, warn
from fe._core.modes import Phase
from fe._core.part import is_ours, made_at
from fe._data.divide import Divisible
from fe._data.loader import Loader
from fe._data.tail import seek_short_batch
from fe._engine.trials import trial_loader
from fe._engine.workers.splitting import splitting_of
from fe._plan.run import PhasePlan, Stage
from fe._state.progress import Cursor
from fe._step.dry_run import dry_run, leaving_no_mark
from fe._step.values import HostView
from fe.backend._dispatch import handle_of
from fe.op.tensorop import TensorOp
from fe.summary import System
from fe.trace.metric import Metric

Batch = Mapping[str, Any]


def check_run(system: System, eager: bool) -> set[str]:
    """Check the keys of all phases, and then give each a dry run; unless `eager`, compile it too. Returns the keys."""
    plan, network = system.engine.plan, system.network.runtime
    unbuilt = not all(handle_of(model).built for model in network.models())
    known: set[str] = set()
    phases = []
    for first, passes in plan.distinct().items():
        known |= plan.phase(first).keys
        # A resumed run reads nothing that it has done with, unless a model needs a batch to make its weights.
        alike = (first._replace(epoch=number) for number in passes)
        if phase := first if unbuilt else next((phase for phase in alike if _is_left(system, phase)), None):
            phases.append(plan.phase(phase))
    with network.using_models(put_back=True):
        for phase_plan in phases:
            network.select_optimizers(phase_plan.phase.epoch)
            cursor = None if unbuilt else _cursor(system, phase_plan)
            if (batch := first_batch(system, phase_plan, cursor)) is not None:
                _try_phase(system, phase_plan, batch, cursor, eager)
    return known


def make_weights(system: System) -> None:
    """Some models create their weights in their first call, which is too late to load or share them."""
    if not all(handle_of(model).built for model in system.network.runtime.models()):
        check_run(system, eager=True)


def _is_left(system: System, phase: Phase) -> bool:
    """Whether any of `phase` is still to be run."""
    plan, progress = system.engine.plan, system.engine.progress
    if not (system.engine.resumed and plan.fits) or phase.epoch != progress.data_pass:
        return not (system.engine.resumed and plan.fits) or phase.epoch > progress.data_pass
    if (cursor := progress.cursors.get(phase.mode)) is None:
        return phase.mode == "eval" and (progress.stage is not Stage.EVALUATED or "train" in progress.cursors)
    ds_ids = plan.ds_ids(phase.mode, phase.epoch)
    return ds_ids.index(phase.ds_id) >= ds_ids.index(cursor.ds_id)


def _cursor(system: System, plan: PhasePlan) -> Cursor | None:
    """Where a resumed run goes on within this phase, if it does."""
    progress, (mode, number, ds_id) = system.engine.progress, plan.phase
    cursor = progress.cursors.get(mode) if system.engine.resumed and number == progress.data_pass else None
    return cursor if cursor and cursor.ds_id == ds_id else None


def _try_phase(system: System, plan: PhasePlan, batch: Batch, cursor: Cursor | None, eager: bool) -> None:
    network = system.network.runtime
    try:
        outputs = dry_run(network, plan.step, plan.phase, batch)
    except Exception as error:
        if plan.data.batch_size is None and plan.data.source and not plan.data.source.in_batches:
            error.add_note("The Pipeline has no batch_size here, so each sample was taken for a whole batch.")
        raise
    _try_metrics(plan, HostView(outputs, network.framework()))
    _try_short_batch(system, plan)
    if system.engine.group.replicas > 1:
        splitting_of(system, plan, cursor)
    if not eager:
        traces = network.framework().compiles_steps  # Otherwise nothing runs, and a copy of the weights is spared.
        with leaving_no_mark(network, network.framework(), attributes=False) if traces else nullcontext():
            network.step(plan.step, plan.phase, batch, eager).prepare(batch)


def _try_metrics(plan: PhasePlan, outputs: HostView) -> None:
    """Have fe's own metrics measure a step's outputs, which keeps no state, so that they refuse bad ones now."""
    from_step = set(outputs) - {key for trace in plan.traces for key in trace.outputs}
    for trace in plan.traces:
        if isinstance(trace, Metric) and is_ours(type(trace)) and from_step.issuperset(trace.inputs):
            try:
                trace.measure(Data(outputs))
            except Exception as error:
                error.add_note(f"Raised in {plan.phase}. {made_at(trace)}")
                raise


def _try_short_batch(system: System, plan: PhasePlan) -> None:
    """Try the last batch of the phase, if that is known to be shorter than the others."""
    group, phase = system.engine.group, plan.phase
    size, batch = group.from_first(lambda: _short_batch(system, plan))
    if batch is None:
        return
    try:
        dry_run(system.network.runtime, plan.step, phase, batch)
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


def _short_batch(system: System, plan: PhasePlan) -> tuple[int, Batch | None]:
    # A test sample that cannot be loaded is the test's to report, and need not keep a model from being trained.
    unreadable = (DataError, OSError) if plan.phase.mode == "test" else ()
    with suppress(*unreadable), trial_loader(system, plan, None, system.engine.group.size > 1) as loader:
        if size := seek_short_batch(loader):
            return size, _next_of(loader, system, plan)
    return 0, None


def warn_of_idle_parts(system: System) -> None:
    """Warn of what would silently do nothing: a ds_id that no data set has, or weights with no update."""
    pipeline, network = system.pipeline.runtime, system.network.runtime
    names = {name for _, ds_id, source in pipeline.all_sources() for name in (ds_id, *source.part_names()) if name}
    for part in (*pipeline.all_ops(), *network.all_ops(), *system.engine.traces):
        if names and part.mode != {"infer"} and not getattr(part, "ops", None):
            for name in sorted({name.removeprefix("!") for name in part.ds_id} - {"", *names}):
                warn(f"No data set has the ds_id {name!r}.{did_you_mean(name, names)} {made_at(part)}")
    trains = any(op.needs_gradients or op.get_fe_loss_keys() for op in network.all_ops() if isinstance(op, TensorOp))
    if not trains and pipeline.names("train") and any(handle_of(model).optimizers() for model in network.models()):
        warn("The Network has no UpdateOp, so no weight will change. Add UpdateOp(model, loss_name) after the loss.")
    updated = [handle_of(model) for model in network.models() if network.loss_keys_of(model)]
    for reason in filter(None, (handle.untrained(updated) for handle in updated)):
        warn(reason)


def check_monitored(monitored: Set[str], known: Set[str]) -> None:
    """Refuse a key of `monitor_names` that no phase has."""
    if known and (missing := monitored - known):
        key = min(missing)
        raise GraphError(f"monitor_names holds {key!r}, but nothing writes it in any mode.{did_you_mean(key, known)}")


def first_batch(system: System, plan: PhasePlan, cursor: Cursor | None = None) -> Batch | None:
    """The first batch after `cursor`, read without a mark, or None at the end. All workers get its smallest shard."""
    return system.engine.group.from_first(lambda: read_batch(system, plan, cursor))


def read_batch(system: System, plan: PhasePlan, cursor: Cursor | None = None) -> Batch | None:
    """`first_batch`, for the first worker alone."""
    with trial_loader(system, plan, cursor, system.engine.group.size > 1) as loader:
        return _next_of(loader, system, plan)


def has_more_batches(system: System, plan: PhasePlan, cursor: Cursor) -> bool:
    """Whether the data set has a batch after `cursor`. All workers ask together."""
    return first_batch(system, plan, cursor) is not None


def _next_of(loader: Loader, system: System, plan: PhasePlan) -> Batch | None:
    batch, size = next(iter(loader), None), system.engine.group.size
    if not isinstance(batch, Divisible):
        return batch
    if plan.data.source and plan.data.source.presharded and plan.data.source.in_batches:
        return batch.take(range(batch.count))
    shards = (shard_of(batch.count, rank, size, batch.full) for rank in reversed(range(size)))
    return batch.take(next(filter(None, shards)))
