"""What traces ask of their run. A System that was made by hand may lack any of it."""

from collections.abc import Iterable
from typing import Any

from fe._core.keys import base_key
from fe._state.engine import EngineState
from fe.network import Network
from fe.trace.trace import Trace


def engine_of(trace: Trace) -> EngineState | None:
    """That of the run which `trace` is in, or None."""
    return getattr(getattr(trace, "system", None), "engine", None)


def traces_beside(trace: Trace) -> list[Trace]:
    """All the traces of the run that `trace` is in, itself included."""
    engine = engine_of(trace)
    return list(engine.traces if engine else ()) or [trace]


def from_batches(trace: Trace, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that `trace`, which reads "*", must ask the step for.

    The others are losses, which a step always keeps, or come from other traces. They may be absent in some modes.
    """
    known = set(loss_keys(trace))
    for other in traces_beside(trace):
        spec = other.__fe_spec__()
        if spec.bind and spec.priority < trace.__fe_spec__().priority:
            spec.bind()  # It may name its outputs only then.
        known.update(other.outputs)
    return [key for key in keys if key not in known and base_key(key) not in known]


def network_of(trace: Trace) -> Network | None:
    """The Network of the run that `trace` is in, or None."""
    return getattr(getattr(trace, "system", None), "network", None)


def loss_keys(trace: Trace, model: Any = None) -> list[str]:
    """The keys of the Network's losses, or of those that update `model`."""
    network = network_of(trace)
    if network is None:
        return []
    return sorted(network.get_loss_keys() if model is None else network.runtime.loss_keys_of(model))
