"""Becoming one of several workers or replicas for the length of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fe._collective import ALONE, Group
from fe._core.seeds import derive
from fe._state.codec import pack, unpack
from fe._state.state import RunState
from fe.backend._dispatch import backend_module, framework_name, handle_of
from fe.summary import System


def check_strategy(strategy: Any) -> Any:
    """`strategy`, if an Estimator can use it."""
    is_native = framework_name(strategy) == "tf" and backend_module("tf", "mirror").is_strategy(strategy)
    if strategy is None or is_native or (hasattr(strategy, "_launch") and not isinstance(strategy, type)):
        return strategy
    raise TypeError(
        "strategy takes fe.distribute.Ray(...), fe.distribute.Torchrun() or a tf.distribute strategy such as "
        f"MirroredStrategy(), but got {strategy!r}."
    )


def replicas_of(strategy: Any, system: System) -> Group:
    """The group that a `tf.distribute` strategy stands for."""
    if system.network._framework().name != "tf":
        raise TypeError("A tf.distribute strategy runs Keras models. For torch, use fe.distribute.Ray or Torchrun.")
    return backend_module("tf", "mirror").Replicas(strategy)


@contextmanager
def member_of(group: Group, system: System) -> Iterator[None]:
    """During the block, the run is that of all of `group`. The models must have their weights."""
    with ExitStack() as stack:
        system._group = group
        stack.callback(setattr, system, "_group", ALONE)
        stack.enter_context(system.network._as_member(group))
        if group.size > 1:
            _start_alike(group, system)
        elif group is not ALONE:
            stack.enter_context(group.holding([handle_of(model) for model in system.network._models()]))  # type: ignore[attr-defined]
        yield


def _start_alike(group: Group, system: System) -> None:
    """Take over rank 0's weights, seed and splits, whatever this process drew for itself."""
    system.network._framework()  # It builds the ops, which then have their seeds.
    state = RunState(system)
    sent = group.broadcast(None if group.rank else pack([state.save_data(), state.save_models(), state.save_ops()]))
    if group.rank:
        data, models, ops = unpack(sent)
        state.load_data(data)
        state.load_models(models)
        state.load_ops(ops)
        state.reseed(derive(system.pipeline._seed, system.global_step, group.rank))
