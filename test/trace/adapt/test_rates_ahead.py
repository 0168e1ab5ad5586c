"""A call of several steps computes its rates ahead, but only where each step then gets the rate of a single one."""

import contextlib
import types

import numpy as np
import pytest
import tiny
import torch

import fe
from fe.backend import get_lr
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler


def fit(lr_fn_of, most, framework="torch", on_batch_end=None):
    """The weights after eight steps. `lr_fn_of` is given what an `lr_fn` may use."""
    model = tiny.mlp(framework, optimizer=tiny.sgd(framework, momentum=0.9))
    run = types.SimpleNamespace(model=model, scale=1.0, weight=torch.ones(()), table=torch.linspace(0.2, 0.1, 9))
    run.config, run.options, ops = types.SimpleNamespace(global_step=9), {}, tiny.regression(model)
    if framework == "torch":
        ops.insert(1, fe.op.tensorop.LambdaOp(lambda p, weight=run.weight: p * weight, *ops[0].outputs * 2))
    traces = [LRScheduler(model, lr_fn_of(run))]
    if on_batch_end:
        traces.append(tiny.Hook(on_batch_end=lambda system, _: on_batch_end(run, system.global_step)))
    run.estimator = tiny.estimator(ops, tiny.batches(8), traces=traces, log_steps=0, steps_per_execution=most)
    run.estimator.fit(verbose=0)
    return tiny.weights(model)


def with_momentum(run):
    group = run.model.current_optimizer.param_groups[0]

    def rate(step):
        group["momentum"] = 1 / step
        return 0.1

    return rate


def warns(reason):
    return pytest.warns(UserWarning, match=f"{reason}.*one step for each call") if reason else contextlib.nullcontext()


@pytest.mark.filterwarnings("error:.*one step for each call")
@pytest.mark.parametrize(
    ("lr_fn_of", "reason"),
    [
        (lambda run: lambda step: cosine_decay(step, 8, 0.1) * run.scale, None),
        (lambda run: lambda step: run.table[step], None),
        (lambda run: lambda step: 1 / (run.config.global_step + step), None),
        (lambda run: lambda step: 1 / run.estimator.system.total_epochs / (9 + step), None),
        (lambda run: lambda step: 0.1 / run.estimator.system.batch_idx, "reads batch_idx"),
        (lambda run: lambda step: 0.1 * run.weight.fill_(1 / step), "may change the tensor"),
        (with_momentum, "assigns to something in rate"),
        (lambda run: lambda step: run.options.update(scale=1 / step) or 0.1, "assigns through update"),
    ],
    ids=["plain", "table", "config", "total", "counter", "in place", "momentum", "update"],
)
def test_each_step_gets_the_rate_of_a_single_step(lr_fn_of, reason):
    with warns(reason):
        np.testing.assert_array_equal(fit(lr_fn_of, 4), fit(lr_fn_of, 1))


def test_a_rate_may_follow_from_the_one_before(framework):
    with warns("uses 'SimpleNamespace.model'"):
        found = fit(lambda run: lambda step: get_lr(run.model) / 2, 4, framework)
    np.testing.assert_allclose(found, fit(lambda _: lambda step: 0.1 / 2**step, 1, framework), atol=1e-6)


@pytest.mark.parametrize(
    "lr_fn_of",
    [
        lambda settings: lambda step: 0.1 * settings["scale"],
        lambda settings: lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: settings["scale"]),
    ],
    ids=["function", "LambdaLR"],
)
def test_a_trace_that_changes_what_the_function_reads_is_noticed(lr_fn_of):
    def run(most, at):
        settings = {"scale": 1.0}
        return fit(lambda _: lr_fn_of(settings), most, "torch", lambda _, step: step < at or settings.update(scale=0.1))

    with warns("what lr_fn reads"):
        np.testing.assert_array_equal(run(4, 1), run(1, 1))
    with pytest.raises(fe.GraphError, match="changed what lr_fn reads"):
        run(4, 3)
