"""What a run leaves behind on rank 0, for the processes whose Estimator must then look as if it had done the run."""

import warnings
from typing import TYPE_CHECKING, Any

from fe._state.codec import pack, unpack
from fe._state.state import RunState
from fe.backend._dispatch import handle_of
from fe.schedule.schedule import all_values

if TYPE_CHECKING:
    from fe.estimator import Estimator

_COUNTERS = ("mode", "ds_id", "epoch_idx", "batch_idx", "global_step", "stop_training", "custom_graphs", "_resumes")


def save_outcome(estimator: "Estimator") -> dict[str, Any]:
    """The outcome, for pickle."""
    system, state = estimator.system, RunState(estimator.system)
    models = system.network._models()
    plain = {
        "data": state.save_data(),
        "models": state.save_models(),
        "trainable": [handle_of(model).trainable_flags() for model in models],
        "ops": state.save_ops(),
        "traces": state.save_parts(all_values(estimator.traces)),
    }
    return {
        "plain": pack(plain),
        "counters": {name: getattr(system, name) for name in _COUNTERS},
        "summary": (system.summary.history, system.summary.profile),
        "inputs": [getattr(model, "fe_input_spec", None) for model in models],
    }


def load_outcome(estimator: "Estimator", outcome: dict[str, Any]) -> None:
    """Take over what `save_outcome` returned."""
    system, state, plain = estimator.system, RunState(estimator.system), unpack(outcome["plain"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Resuming a stream")
        state.load_data(plain["data"])
    state.load_models(plain["models"])
    rows = zip(system.network._models(), plain["models"], plain["trainable"], outcome["inputs"], strict=True)
    for model, saved, flags, spec in rows:
        handle = handle_of(model)
        if saved is not None:
            handle.set_trainable_flags(flags)
        if getattr(model, "fe_input_spec", None) is None and spec is not None:
            handle.attach(fe_input_spec=spec)
    state.load_ops(plain["ops"])
    state.load_parts(all_values(estimator.traces), plain["traces"], only=system._traces)
    vars(system).update(outcome["counters"])
    system.summary.history, system.summary.profile = outcome["summary"]
    if system.epoch_idx:
        system.network._select_optimizers(system.epoch_idx)
