"""What traces ask of their run. A System that was made by hand may lack any of it."""

from typing import Any

from fe.trace.trace import Trace


def is_log_step(system: Any) -> bool:
    """Whether the train step that has just run is one that gets logged."""
    every = getattr(system, "log_steps", None)
    return bool(every and (system.global_step == 1 or system.global_step % every == 0))


def traces_beside(trace: Trace) -> list[Trace]:
    """All the traces of the run that `trace` is in, itself included."""
    return list(getattr(getattr(trace, "system", None), "_traces", None) or [trace])


def network_of(trace: Trace) -> Any:
    """The Network of the run that `trace` is in, or None."""
    return getattr(getattr(trace, "system", None), "network", None)


def loss_keys(trace: Trace, model: Any = None) -> list[str]:
    """The keys of the Network's losses, or of those that update `model`."""
    network = network_of(trace)
    if network is None:
        return []
    return sorted(network.get_loss_keys() if model is None else network._loss_keys_of(model))
