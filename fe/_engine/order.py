"""Which traces run when, and in what order."""

from collections.abc import Callable, Iterable, Sequence

from fe._core.data import Data
from fe._core.keys import WILDCARD
from fe._core.modes import Phase, selects
from fe._core.part import made_at
from fe.summary import System
from fe.trace import Trace

Hooks = list[tuple[Trace, Callable[[Data], None]]]


def in_order(traces: Iterable[Trace], ds_ids: Sequence[str]) -> list[Trace]:
    """`traces` with writers before readers; otherwise by stage, then as listed. A cycle is cut at its first trace."""
    left = sorted(traces, key=lambda trace: trace._stage())
    outputs = {id(trace): set(trace.get_outputs(ds_ids)) for trace in left}

    def waits_for(reader: Trace) -> list[Trace]:
        return [trace for trace in left if trace is not reader and outputs[id(trace)].intersection(reader.inputs)]

    ordered: list[Trace] = []

    def place(trace: Trace) -> None:
        left[:] = [other for other in left if other is not trace]
        for writer in waits_for(trace):
            if any(writer is other for other in left) and not _reads_from(writer, outputs[id(trace)]):
                place(writer)
        ordered.append(trace)

    while left:
        place(left[0])
    return ordered


def _reads_from(reader: Trace, keys: set[str]) -> bool:
    return bool(keys.intersection(reader.inputs))


def epoch_traces(traces: Sequence[Trace], mode: str, ds_ids: Sequence[str]) -> list[Trace]:
    """Those of `traces` that take part in `mode` on any of `ds_ids`, in order."""
    active = {
        id(trace): trace
        for trace in traces
        if selects(trace.mode, mode) and any(selects(trace.ds_id, ds_id) for ds_id in ds_ids)
    }
    return in_order(active.values(), ds_ids)


def batch_traces(traces: Sequence[Trace], phase: Phase) -> list[Trace]:
    """Those of an epoch's traces that see the batches of `phase`."""
    return [trace for trace in traces if selects(trace.ds_id, phase.ds_id)]


def keys_read(traces: Iterable[Trace]) -> set[str]:
    """The keys that `traces` list as inputs."""
    return {key for trace in traces for key in trace.inputs if key != WILDCARD}


def hooks(traces: Iterable[Trace], name: str) -> Hooks:
    """The hook `name` of each trace that defines it."""
    bound = [(trace, getattr(trace, name)) for trace in traces]
    return [(trace, hook) for trace, hook in bound if getattr(hook, "__func__", None) is not getattr(Trace, name)]


def fire(event: Hooks, data: Data, system: System) -> None:
    """Call hooks in order. An exception gains the trace, the hook and the place in the run."""
    for trace, hook in event:
        try:
            hook(data)
        except Exception as error:
            where = f"{Phase(system.mode, system.epoch_idx, system.ds_id)}, step {system.global_step}"
            name = getattr(hook, "__name__", "hook")
            error.add_note(f"Raised by {type(trace).__name__}.{name} in {where}.\n{made_at(trace)}")
            raise
