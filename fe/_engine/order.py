"""Which traces run when, and in what order."""

from collections.abc import Callable, Iterable, Sequence

from fe._core.data import Data
from fe._core.keys import WILDCARD
from fe._core.modes import Phase
from fe._core.part import made_at
from fe.summary import System
from fe.trace import Trace

Hooks = list[tuple[Trace, Callable[[Data], None]]]


def in_order(traces: Iterable[Trace], ds_ids: Sequence[str]) -> list[Trace]:
    """`traces` with writers before readers; else by priority, then as listed. A cycle is cut at its first trace."""
    left = sorted(traces, key=lambda trace: trace.__fe_spec__().priority)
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
