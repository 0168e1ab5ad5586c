"""Calling the traces' hooks, on one worker or on several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from fe._core.data import Data
from fe._core.keys import WILDCARD
from fe._engine.gathering import join_shards, to_arrays
from fe._engine.order import Hooks, fire, hooks, keys_read
from fe._engine.profile import LoadTimer
from fe._state.codec import pack, unpack
from fe._step.values import HostView
from fe.backend._dispatch import handle_of
from fe.op.tensorop._tallies import add_shards
from fe.summary import System
from fe.trace.metric.metric import Metric
from fe.trace.trace import Trace

Event = Callable[..., None]
"""Calls one hook of several traces. For a batch's hook, it takes the batch's values."""


class Dispatcher:
    """Makes the events of a run on one worker."""

    def __init__(self, system: System, clock: LoadTimer) -> None:
        self._system, self._traces, self._clock = system, system.engine.plan.traces, clock

    def event(self, traces: Sequence[Trace], name: str) -> Event:
        system, framework, bound = self._system, self._system.network.runtime.framework(), self._hooks(traces, name)

        def event(values: Any = None) -> None:
            if bound:
                fire(bound, Data(values and HostView(values, framework)), system)

        return event

    def _hooks(self, traces: Sequence[Trace], name: str) -> Hooks:
        return self._clock.timed_hooks(hooks(traces, name))


class GroupDispatcher(Dispatcher):
    """Makes the events of a run on several workers, such that traces see what they would see on one.

    Metrics tally each worker's shard. The other traces run on rank 0, on their inputs gathered in order. Rank 0 then
    sends out the rates, the stop flag and what the `every_worker` traces read, and the other ranks run those.
    """

    _samples = 0
    """The size of this worker's shard of the present batch."""

    def event(self, traces: Sequence[Trace], name: str) -> Event:
        system = self._system
        of_batch = name in ("on_batch_begin", "on_batch_end")
        bound = self._hooks(traces, name)
        local = [pair for pair in bound if pair[0] in self._traces.merged and name != "on_epoch_end"]
        central = [pair for pair in bound if pair not in local]
        following = [pair for pair in central if pair[0].every_worker]
        wanted = _keys_for(central, traces) | set(self._traces.means.keys if name == "on_batch_end" else ())
        passed_on = _keys_for(following, traces)
        framework = system.network.runtime.framework()

        def event(values: Any = None) -> None:
            data = Data(values and HostView(values, framework))
            if name == "on_batch_begin":
                self._samples = values.samples
            if not of_batch or self._samples:
                fire(local, data, system)
            if name == "on_epoch_end":
                self._merge_tallies(traces)
            if central:
                data = self._whole(values, wanted, data) if of_batch else data
                self._lead_and_follow(central, following, passed_on, data)
            if name == "on_epoch_end" and system.mode == "train":
                self._broadcast_statistics()

        return event

    def _whole(self, values: Mapping[str, Any], keys: set[str], own: Data) -> Data:
        """The data of the whole batch, from this worker's `values` and what its metrics wrote."""
        latest, shard = self._system.engine.latest, {key: values[key] for key in keys if key in values}
        own_part = to_arrays([shard, latest.tallies, own.read_per_instance_logs()])
        parts = self._system.engine.group.gather((self._samples, *own_part))
        counts, shards, tallies, logs = zip(*(part for part in parts if part[0]), strict=True)
        latest.samples, latest.values = sum(counts), join_shards(shards, counts)
        latest.tallies = add_shards(tallies, counts)
        data = Data(HostView(latest.values, self._system.network.runtime.framework()))
        for key, value in join_shards(logs, counts).items():
            data.write_per_instance_log(key, value)
        return data

    def _lead_and_follow(self, central: Hooks, following: Hooks, keys: set[str], data: Data) -> None:
        system, group = self._system, self._system.engine.group
        handles = [
            handle_of(model) for model in system.network.runtime.models() if getattr(model, "current_optimizer", None)
        ]
        if not group.rank:
            fire(central, data, system)
            written = to_arrays({key: data[key] for key in keys if key in data.read_written()})
            group.broadcast((system.stop_training, [handle.rates() for handle in handles], written))
            return
        stop, rates, written = group.broadcast(None)
        for key, value in written.items():
            data.write_without_log(key, value)
        fire(following, data, system)
        system.stop_training = stop
        for handle, values in zip(handles, rates, strict=True):
            if values != handle.rates():
                handle.set_rates(values)

    def _merge_tallies(self, traces: Sequence[Trace]) -> None:
        metrics = [cast(Metric, trace) for trace in traces if trace in self._traces.merged]
        parts = self._system.engine.group.gather(pack([metric.state_dict() for metric in metrics]))
        if self._system.engine.group.rank:
            return
        for part in parts[1:]:
            for metric, state in zip(metrics, unpack(part), strict=True):
                metric.merge_state_dict(state)

    def _broadcast_statistics(self) -> None:
        """Give every worker rank 0's batch-norm statistics and other buffers, which followed its shard of the data."""
        group = self._system.engine.group
        for handle in map(handle_of, self._system.network.runtime.models()):
            alike = {*map(id, handle.weights().values()), *map(id, handle.generators())} - {
                *map(id, handle.statistics())
            }
            variables = [variable for variable in handle.variables().values() if id(variable) not in alike]
            values = group.broadcast(None if group.rank else to_arrays(handle.read(variables)))
            if not group.rank:
                continue
            for variable, value in zip(variables, values, strict=True):
                if tuple(variable.shape) == value.shape:  # A cache may have grown with the data.
                    handle.assign([variable], [value])


def _keys_for(readers: Hooks, traces: Sequence[Trace]) -> set[str]:
    """The keys that `readers` may read. With "*", that is whatever any of `traces` reads or writes."""
    if any(WILDCARD in trace.inputs for trace, _ in readers):
        return keys_read(traces) | {key for trace in traces for key in trace.outputs}
    return keys_read(trace for trace, _ in readers)
