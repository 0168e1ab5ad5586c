"""Have the workers start alike, and refuse to start if they were given different runs."""

import functools
import re
from collections.abc import Mapping
from contextlib import ExitStack

from fe._collective import Group
from fe._core.errors import DataError, GraphError
from fe._core.seeds import derive
from fe._data.presharding import find_presharded, shared_facts
from fe._engine.identify import data_facts, identify
from fe._engine.parts import PIPELINE, PROGRESS, RunParts
from fe._engine.settings import values_behind
from fe._plan.node import places
from fe._state.codec import pack, unpack
from fe._state.identity import ABSENT, differences
from fe._state.snapshot import capture, restore
from fe._state.spread import holds_shards
from fe.summary import System

_OF_A_WORKER = re.compile(r"device|rank|seed|\b(cuda|gpu|mps|xpu):\d", re.IGNORECASE)
"""Settings that may well differ between the workers of one run."""
_MOST_SHOWN = 8


def share_seed(system: System, group: Group) -> None:
    """Take the first worker's seed, before any data is read."""
    runtime = system.pipeline.runtime
    state = group.broadcast(None if group.rank else runtime.state_dict())
    if group.rank:
        restore({PIPELINE: runtime}, {PIPELINE: state})


def start_alike(system: System, parts: RunParts, stack: ExitStack) -> None:
    """Take the first worker's splits, weights and state, compare what is left, and draw apart from here on."""
    group, pipeline = system.engine.group, system.pipeline.runtime
    begun = {name for name, source in parts.sources.items() if any(stream.consumed for stream in source.streams)}
    data = {name: part for name, part in parts.data().items() if name not in {PROGRESS, *begun}}
    _check_alike(group, _outline(system, parts), GraphError)
    sent = unpack(group.broadcast(None if group.rank else pack(capture(data))))
    try:
        restore(data, sent if group.rank else {})
    except ValueError:  # The first worker's split does not fit this one's data, as the comparison will show.
        failure = True
    else:
        failure = False
    behind = functools.partial(values_behind, seen=set(), framework=system.network.runtime.framework())
    for name, source in parts.sources.items():
        if name.split()[0] in system.engine.plan.modes:
            stack.enter_context(find_presharded(source, pipeline.seed, group, behind))
    check_data(system, parts)
    if group.total([failure])[0]:
        raise DataError("The workers' data sets were split from different data. Give all the same.")
    for part in parts.learnt().values():  # One at a time, as a copy of all may not fit into memory.
        state = {} if group.rank else part.state_dict()
        state = group.broadcast(pack({} if holds_shards(state) else state))
        if group.rank and (state := unpack(state)):
            part.load_state_dict(state)
    if group.rank:
        parts.generators.reseed(derive(pipeline.seed, system.global_step, group.rank))


def end_alike(system: System, parts: RunParts) -> None:
    """Leave all workers with the first one's generators, so that the script goes on drawing alike on all."""
    state = system.engine.group.broadcast(pack(parts.generators.state_dict()))
    parts.generators.load_state_dict(unpack(state))


def check_data(system: System, parts: RunParts | None = None) -> None:
    """Refuse data that differs between the workers, other than a stream that gives each its own part."""
    group, facts = system.engine.group, dict[str, str]()
    for name, source in (parts or RunParts(system)).sources.items():
        facts |= shared_facts(source, data_facts(system, {name: source}, system.engine.plan.modes), group)
    _check_alike(group, facts, DataError)


def _outline(system: System, parts: RunParts) -> dict[str, str]:
    """All but the data that decides the numbers, or the calls that the workers must make together."""
    identity, plan = identify(system, parts, data=False), system.engine.plan
    facts = {"call": ", ".join(plan.modes), "length": repr(plan.duration), "log_steps": str(system.log_steps)}
    facts |= {place: type(trace).__name__ for place, trace in places(plan.traces.given, "trace ")}
    for name, entry in (identity.models | identity.ops).items():
        facts[name] = str(entry)
        settings = {f"{entry.kind} ({name}): {key}": text for key, text in entry.settings.items()}
        facts |= {key: text for key, text in settings.items() if not _OF_A_WORKER.search(f"{key} {text}")}
    return facts


def _check_alike(group: Group, facts: Mapping[str, str], kind: type[Exception]) -> None:
    changes = differences(group.broadcast(facts), facts)
    if not group.total([len(changes)])[0]:
        return
    rank, changes = next(pair for pair in enumerate(group.gather(changes)) if pair[1])
    rows = [f"\n  {what}: {first} on worker 0, {own} on worker {rank}" for what, first, own in changes[:_MOST_SHOWN]]
    fix = "Every worker must be given the same run, since fe divides the work itself."
    if kind is DataError:
        fix = "Give every worker all the data, in the same order, and give any shuffle or split of your own a seed."
    elif any(what.startswith("trace") and ABSENT in sides for what, *sides in changes):
        fix = "Give every worker the same traces: fe itself runs them on the first alone."
    raise kind(f"The workers differ.{''.join(rows)}\n{fix}")
