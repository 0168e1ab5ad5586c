"""Train for some steps under a rising learning rate, and put everything back."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fe._core.attributes import attributes_kept
from fe._core.errors import DataError, GraphError, NonFiniteError
from fe._core.modes import Phase
from fe._core.part import is_active
from fe._data.runtime import PipelineRuntime
from fe._engine.parts import ModelState
from fe._plan.network import NetworkPlan
from fe._plan.node import flatten
from fe._state.codec import pack, unpack
from fe._step.cache import StepCache
from fe._step.dry_run import dry_run, leaving_no_mark
from fe._step.faults import FaultLog
from fe._step.runtime import NetworkRuntime
from fe.backend._dispatch import handle_of, to_number
from fe.schedule.schedule import Scheduled, current_values
from fe.summary._lr_sweep import LRSweep
from fe.trace import Trace
from fe.trace.adapt import Freeze

_CALM = 5
"""The first steps, whose highest loss tells what an exploded one is."""


def sweep(
    pipeline: PipelineRuntime,
    network: NetworkRuntime,
    traces: Sequence[Scheduled[Trace]],
    model: Any,
    rates: np.ndarray,
) -> LRSweep:
    """Take a step of the first epoch at each of `rates`, until the loss of `model` explodes."""
    model = _chosen(network, model)
    phase, loss = _phase_of(pipeline, network, model)
    plan = network.plan(phase, {loss})
    pipeline.check_keys(phase)
    with ExitStack() as stack:
        stack.callback(pipeline.release)
        stack.enter_context(network.using_models(put_back=True))
        stack.callback(network.begin_mode, "eval")
        stack.enter_context(attributes_kept(pipeline.all_ops()))
        network.select_optimizers(1)
        loader = stack.enter_context(pipeline.loader(phase, plan.batch_keys(), len(rates), warmup=True))
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise DataError("find_lr got no batch from the training data.")
        plan.check(first, phase, network.all_ops())
        dry_run(network, plan, phase, first)  # Models and optimizers make their variables.
        stack.enter_context(_training_undone(network))
        for trace in current_values(traces, 1):
            if isinstance(trace, Freeze) and is_active(trace, phase) and trace.until_epoch != 0:
                stack.callback(handle_of(trace.model).freeze(trace.layers))
        losses = list(_losses(network, plan, phase, itertools.chain([first], batches), model, loss, rates))
    return LRSweep(handle_of(model).name, loss, rates[: len(losses)], np.array(losses))


def _chosen(network: NetworkRuntime, model: Any) -> Any:
    trained = [one for one in network.models() if network.loss_keys_of(one)]
    if model is None and len(trained) == 1:
        return trained[0]
    if not any(model is one for one in trained):
        names = [handle_of(one).name for one in trained]
        raise ValueError(
            f"find_lr takes one of the models that have an UpdateOp, {names}. Pass that object as model=."
            if names
            else "find_lr needs a model that is trained, but the Network has no UpdateOp."
        )
    return model


def _phase_of(pipeline: PipelineRuntime, network: NetworkRuntime, model: Any) -> tuple[Phase, str]:
    """The first data set on which the first epoch trains `model`, and the loss that it is trained by."""
    for phase in (Phase("train", 1, ds_id) for ds_id in pipeline.sources("train", 1)):
        for node in flatten(network.nodes(phase)):
            if node.spec.update and model in node.op.get_fe_models():
                return phase, node.spec.update.loss
    raise GraphError(f"find_lr tries the first epoch, in which no data trains model {handle_of(model).name!r}.")


@contextmanager
def _training_undone(network: NetworkRuntime) -> Iterator[None]:
    """Besides all that a dry run puts back: the optimizers, the counts of updates and the compiled steps."""
    with ExitStack() as stack:
        stack.enter_context(leaving_no_mark(network, network.framework()))
        for state in (ModelState(handle_of(model)) for model in network.models()):
            if saved := state.state_dict():
                stack.callback(state.load_state_dict, unpack(pack(saved)))
        stack.callback(vars(network).update, cache=network.cache, faults=network.faults)
        network.cache, network.faults = StepCache(), FaultLog()
        yield


def _losses(
    network: NetworkRuntime,
    plan: NetworkPlan,
    phase: Phase,
    batches: Iterable[Any],
    model: Any,
    key: str,
    rates: np.ndarray,
) -> Iterator[float]:
    step_for, handle, usual = network.stepper(plan, phase, eager=False), handle_of(model), -math.inf
    for number, (rate, batch) in enumerate(zip(rates, batches, strict=False)):
        step = step_for(batch)
        handle.set_lr(float(rate))
        try:
            loss = float(to_number(step(batch)[key]).mean())
            network.faults.settle()
        except NonFiniteError:
            if not number:
                raise
            return
        if math.isfinite(loss):
            yield loss
        elif not number:
            raise NonFiniteError(f"The loss {key!r} of the first batch is {loss}, whatever the rate. Check the data.")
        usual = max(usual, loss) if number < _CALM else usual
        if not math.isfinite(loss) or loss > usual + 9 * abs(usual):
            return
