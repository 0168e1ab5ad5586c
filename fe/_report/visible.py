"""The text that may be written down of a run."""

from collections.abc import Iterable

from fe._core.hiding import Visible
from fe._plan.node import walk
from fe._state.visible import texts_of
from fe.backend._dispatch import handle_of
from fe.schedule.schedule import all_values
from fe.summary import System


def visible_text(system: System, more: Iterable[str] = ()) -> Visible:
    """The run's name, keys, modes and models, the text that fe's own ops and traces were given, and `more`."""
    network, traces = system.network, all_values(system.engine.plan.traces.given)
    ops = [*walk(system.pipeline.ops), *walk(network.ops), *walk(network.pops), *all_values(network.slicers)]
    names = [str(system.experiment_name), *(handle_of(model).name for model in network.runtime.models())]
    logged = (str(key) for keys in system.summary.history.values() for key in keys)
    known = texts_of([*ops, *traces]) | {*names, *logged, *more}
    return Visible(known, everything=any(trace.__fe_spec__().shows_text for trace in traces))
