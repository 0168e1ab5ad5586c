"""Calling the traces' hooks on several workers, such that they see and do what they would on one."""

import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, cast

from fe._core.data import Data
from fe._core.errors import DataError
from fe._core.keys import WILDCARD
from fe._core.nest import leaves, map_leaves
from fe._core.part import is_ours
from fe._engine.dispatch import Dispatcher, Event
from fe._engine.order import Hooks, fire, keys_read
from fe._engine.profile import LoadTimer
from fe._engine.workers.agreement import check_data
from fe._engine.workers.changes import Changes
from fe._engine.workers.joins import join, to_arrays
from fe._engine.workers.pooling import Pool
from fe._engine.workers.replicas import align
from fe._engine.workers.splitting import Splitting, splitting_of
from fe._engine.workers.whole import shards_as_if_whole, whole_models
from fe._plan.run import PhasePlan
from fe._state.codec import pack, unpack
from fe._state.engine import LatestStep
from fe._state.progress import Cursor
from fe._step.values import HostView
from fe.backend._dispatch import handle_of
from fe.op.tensorop._tallies import add_shards
from fe.summary import System
from fe.summary.system import is_log_step
from fe.trace.metric.metric import Metric
from fe.trace.trace import Trace

_MOST_HELD = 128
"""The losses of this many steps are added up at once, if no trace has asked for them sooner."""


class ReplicaDispatcher(Dispatcher):
    """For one process whose step runs on several replicas."""

    splitting = Splitting()

    def begin(self, plan: PhasePlan, cursor: Cursor) -> None:
        self.splitting = splitting_of(self._system, plan, cursor)


class GroupDispatcher(ReplicaDispatcher):
    """Metrics tally each worker's shard. `every_worker` traces run on all at once, and the others on rank 0.

    Those get their inputs joined in order, and what they change is sent to the other ranks. While none of them is due,
    a step sends nothing.
    """

    def __init__(self, system: System, clock: LoadTimer) -> None:
        super().__init__(system, clock)
        self._group, self._pool = system.engine.group, Pool(system.engine.group)
        self._framework, self._samples = system.network.runtime.framework(), 0
        self._handles = [handle_of(model) for model in system.network.runtime.models()]

    def event(self, traces: Sequence[Trace], name: str) -> Event:
        bound = self._hooks(traces, name)
        local = [pair for pair in bound if pair[0] in self._traces.merged and name != "on_epoch_end"]
        central = [pair for pair in bound if pair not in local]
        if name in ("on_batch_begin", "on_batch_end"):
            return self._batch_event(traces, local, central, ends=name == "on_batch_end")

        def event() -> None:
            system, data = self._system, Data()
            self.settle()
            fire(local, data, system)
            if name == "on_epoch_end":
                self._merge_tallies(traces)
                self._compare_replicas()
            self._fire(central, data, lambda _: True, Changes(system, of_batch=False))

        return event

    def _batch_event(self, traces: Sequence[Trace], local: Hooks, central: Hooks, ends: bool) -> Event:
        system, means = self._system, self._traces.means
        asked = [(trace, trace.__fe_spec__().due) for trace, _ in central if not self._traces.is_own(trace)]
        joins, changes = self.splitting.after if ends else self.splitting.before, Changes(system, of_batch=True)
        losses = system.network.get_loss_keys()
        adds_up = all(key in losses or joins.get(key, "mean") in ("mean", "sum") for key in means.keys)

        def event(values: Any) -> None:
            data = Data(HostView(values, self._framework))
            if not ends:
                self._samples = values.samples
            if self._samples:
                fire(local, data, system)
            due, firing = [trace for trace, is_due in asked if is_due() or not is_ours(type(trace))], central
            keys = _keys_for(due, traces)
            if keys or (ends and not adds_up):
                self.settle()
                everywhere = any(trace.every_worker and trace.inputs for trace in due)
                data = self._whole(values, keys | set(means.keys if ends else ()), joins, data, everywhere)
            elif ends:
                data, firing = self._pooled(values, joins, data, central)
            self._fire(firing, data, due.__contains__, changes)

        return event

    def _pooled(
        self, values: Mapping[str, Any], joins: Mapping[str, Any], data: Data, central: Hooks
    ) -> tuple[Data, Hooks]:
        """Put off the means, unless this step is logged. Returns the data for the hooks, and those to call."""
        system, means, latest = self._system, self._traces.means, self._system.engine.latest
        own = LatestStep({key: values[key] for key in means.keys if key in values}, latest.tallies, self._samples)
        self._pool.hold(system.ds_id, own, joins)
        if system.mode == "train" and is_log_step(system):
            *earlier, (_, step) = self._pool.drain()
            self._replay(earlier)
            latest.values, latest.tallies, latest.samples = step.values, step.tallies, step.samples
            return Data(HostView(step.values, self._framework)), central
        if len(self._pool) == _MOST_HELD:
            self.settle()
        return data, [pair for pair in central if pair[0] is not means]

    def settle(self) -> None:
        self._replay(self._pool.drain())

    def _replay(self, steps: Sequence[tuple[str, LatestStep]]) -> None:
        engine = self._system.engine
        present = engine.progress.ds_id, engine.latest
        for engine.progress.ds_id, engine.latest in () if self._group.rank else steps:
            self._traces.means.on_batch_end(Data(engine.latest.values))
        engine.progress.ds_id, engine.latest = present

    def _whole(
        self, values: Mapping[str, Any], keys: Set[str], joins: Mapping[str, Any], own: Data, everywhere: bool
    ) -> Data:
        """The data of the whole batch, from this worker's `values` and what its metrics wrote."""
        latest, shard = self._system.engine.latest, {key: values[key] for key in keys if key in values and key in joins}
        part = (self._samples, *to_arrays([shard, latest.tallies, own.read_per_instance_logs()]))
        parts = self._group.gather(part) if everywhere else self._group.exchange({0: part}).values()
        if not (parts := [part for part in parts if part[0]]):
            return Data()
        counts, shards, tallies, logs = zip(*parts, strict=True)
        latest.samples, latest.values = sum(counts), join(dict(joins), shards, counts)
        latest.tallies = add_shards(tallies, counts)
        data = Data(HostView(latest.values, self._framework))
        for key, value in join("rows", logs, counts).items():
            data.write_per_instance_log(key, value)
        return data

    def _fire(self, central: Hooks, data: Data, is_due: Callable[[Trace], bool], changes: Changes) -> None:
        """Call the hooks in order: on all workers those of `every_worker` traces, and on rank 0 the others."""
        system, runs = self._system, [list(run) for _, run in itertools.groupby(central, lambda p: p[0].every_worker)]
        for at, run in enumerate(runs):
            theirs = [trace for trace, _ in run if not self._traces.is_own(trace) and is_due(trace)]
            if run[0][0].every_worker and all(is_ours(type(trace)) for trace in theirs):
                fire(run, data, system)
            elif run[0][0].every_worker:
                with shards_as_if_whole(system):
                    fire(run, data, system)
                system.stop_training = bool(self._group.total([system.stop_training])[0])
            elif theirs or is_due(self._traces.means):
                keys = {key for later in runs[at + 1 :] for t, _ in later if t.every_worker for key in t.inputs}
                self._lead(run, data, theirs, keys, changes)
            elif not self._group.rank:
                fire(run, data, system)

    def _lead(self, run: Hooks, data: Data, theirs: Sequence[Trace], keys: Set[str], changes: Changes) -> None:
        """Call `run` on rank 0, and send the others what it has changed, and what it has written of `keys`."""
        system, group, message = self._system, self._group, None
        users = [trace for trace in theirs if not is_ours(type(trace))] if not group.rank else []
        steered = [handle for handle in self._handles if getattr(handle.model, "current_optimizer", None)]
        before = rates = [handle.rates() for handle in steered]
        if users:
            changes.note()
        with whole_models(system):
            if not group.rank:
                with group.hidden():
                    fire(run, data, system)
        if not group.rank:
            rates, news = [handle.rates() for handle in steered], users and changes.news(users)
            written = {key: value for key, value in data.read_written().items() if keys & {key, WILDCARD}}
            if news or written or _outline(rates) != _outline(before):
                message = news, rates, to_arrays(written)
        numbers = [0.0 if group.rank or message else value for value in _floats(before if message else rates)]
        stops, has_message, *numbers = group.total([system.stop_training and not group.rank, bool(message), *numbers])
        if has_message:
            news, rates, written = group.broadcast(message)
            if news:
                changes.spread(news)
            for key, value in written.items() if group.rank else ():
                data.write_without_log(key, value)
        else:
            rest = iter(numbers)
            rates = map_leaves(lambda old: type(old)(next(rest)) if _is_float(old) else old, before)
        system.stop_training = bool(stops)
        for handle, values in zip(steered, rates, strict=True):
            if group.rank and values != handle.rates():
                handle.set_rates(values)

    def _merge_tallies(self, traces: Sequence[Trace]) -> None:
        metrics = [cast(Metric, trace) for trace in traces if trace in self._traces.merged]
        own = {0: pack([metric.state_dict() for metric in metrics])} if self._group.rank else {}
        for part in self._group.exchange(own).values() if metrics else ():
            for metric, state in zip(metrics, unpack(part), strict=True):
                metric.merge_state_dict(state)

    def _compare_replicas(self) -> None:
        system = self._system
        for handle in self._handles if system.mode == "train" else ():
            align(handle, self._group, f"by step {system.global_step}")
        if any(not (is_ours(type(trace)) or isinstance(trace, Metric)) for trace in self._traces.all):
            try:
                check_data(system)
            except DataError as error:
                error.add_note("They were alike at the start. Give a trace that changes data every_worker = True.")
                raise


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or getattr(value, "dtype", None) in ("float32", "float64")


def _floats(rates: Any) -> list[float]:
    return [float(value) for value in leaves(rates) if _is_float(value)]


def _outline(rates: Any) -> Any:
    return map_leaves(lambda value: type(value) if _is_float(value) else value, rates)


def _keys_for(readers: Sequence[Trace], traces: Sequence[Trace]) -> set[str]:
    """The keys that `readers` may read. With "*", that is whatever any of `traces` reads or writes."""
    if any(WILDCARD in trace.inputs for trace in readers):
        return {WILDCARD} | keys_read(traces) | {key for trace in traces for key in trace.outputs}
    return keys_read(readers)
