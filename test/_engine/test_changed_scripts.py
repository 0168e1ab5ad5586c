"""A resume sees what a script's functions and arguments hold, and follows the traces that the script has today."""

import argparse
import enum
import re
import types
import warnings

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from resumable import StopAt, seed_or_scramble
from torch.optim import lr_scheduler

import fe
from fe._state.settings import setting_text
from fe.backend import get_lr
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import RestoreWizard

FACTOR = 1


def make(*traces, epochs=1, before=(), lr=0.1, framework="torch", model_fn=None):
    """A run of 4 steps an epoch."""
    seed_or_scramble(3)
    optimizer = tiny.sgd(framework, lr, 0.5)
    model = fe.build(model_fn, optimizer) if model_fn else tiny.mlp(framework, optimizer=optimizer, name="net")
    data = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 16, 3)).astype("f4"), strict=True))
    pipeline = fe.Pipeline(data, data, data, batch_size=4, num_process=0)
    traces = [trace(model) if callable(trace) else trace for trace in traces]
    return fe.Estimator(pipeline, fe.Network([*before, *tiny.regression(model)]), epochs, traces=traces), model


def fit(*traces, **options):
    estimator, model = make(*traces, **options)
    estimator.fit(verbose=0)
    return model


def text(value):
    return setting_text("", value, {})


class Slotted:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k


def keyword_default(k):
    def scale(x, *, by=k):
        return x * by

    return scale


def stores_what_it_reads(table):
    def look_up(x):
        x["y"] = table[x["y"]]

    return look_up


def module(k):
    made = types.ModuleType("config")
    made.__file__, made.k = "config.py", k
    return made


HOLDERS = {
    "namespace": lambda k: (lambda c: lambda x: x * c.k)(argparse.Namespace(k=k)),
    "class": lambda k: (lambda c: lambda x: x * c.k)(type("Config", (), {"k": k})),
    "module": lambda k: (lambda c: lambda x: x * c.k)(module(k)),
    "nested": lambda k: (lambda c: lambda x: x * c["a"].k)({"a": Slotted(k)}),
    "get": lambda k: (lambda c: lambda x: x * c.get("k", 1))({"k": k, "log": object()}),
    "list": lambda k: (lambda mean: lambda x: x - mean)([0, k]),
    "classes": lambda k: (lambda names: lambda y: names.index(y))(["a", "b"][:: 3 - 2 * k]),
    "table": lambda k: stores_what_it_reads({"a": k}),
    "keyword default": keyword_default,
    "frame": lambda k: pd.DataFrame({"a": [0] * 99 + [k], "b": "text"}),
    "series": lambda k: pd.Series([1.0], index=[k]),
    "slots": Slotted,
    "deep": lambda k: [[[[[[[{"a": k}]]]]]]],
    "whole namespace": lambda k: argparse.Namespace(mean=[k]),
    "inner layer": lambda k: torch.nn.Sequential(torch.nn.Dropout(k / 10)),
    "pair in a layer": lambda k: torch.nn.AvgPool2d((1, k)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_value_is_seen_wherever_it_is_held(name):
    assert text(HOLDERS[name](1)) == text(HOLDERS[name](1)) != text(HOLDERS[name](2))


def test_a_global_is_seen_inside_a_generator_expression(monkeypatch):
    function = lambda xs: sum(x * FACTOR for x in xs)  # noqa: E731
    before = text(function)
    monkeypatch.setitem(globals(), "FACTOR", 2)
    assert text(function) != before


def test_what_a_function_notes_down_is_no_setting():
    calls, seen, cache, counts, groups = 0, [], {}, {"n": 0}, {"a": []}

    def noting(x):
        nonlocal calls
        calls += 1
        seen.append(x)
        if x not in cache:
            cache[str(x)] = x
        counts["n"] += 1
        groups["a" * x].append(x)

    before = text(noting)
    noting(1)
    assert text(noting) == before


class Holding(TensorOp):
    def __init__(self, held):
        super().__init__("x", "x")
        self.held = held

    def forward(self, data, state):
        return data


def test_a_configuration_may_change_in_what_the_ops_do_not_use(tmp_path):
    def run(**fields):
        config = argparse.Namespace(**fields)
        ops = [LambdaOp(lambda x: x * config.factor, "x", "x")]
        fit(RestoreWizard(tmp_path), epochs=config.epochs, before=ops)

    run(factor=2, epochs=1, note="a")
    run(factor=2, epochs=2, note="b")
    with pytest.raises(fe.CheckpointError, match=r"config.factor=2 .*config.factor=3"):
        run(factor=3, epochs=3, note="b")
    assert text(argparse.Namespace(k=1, epochs=1, out_dir="a")) == text(argparse.Namespace(k=1, epochs=2, out_dir="b"))


def test_a_constant_argument_draws_no_warning(tmp_path):
    constants = [enum.Enum("Kind", "A").A, re.compile("a"), torch.float16, slice(2), tmp_path]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RestoreWizard cannot save")
        fit(RestoreWizard(tmp_path), before=list(map(Holding, constants)))


def scheduled(make_schedule, length):
    return lambda model: LRScheduler(model, lambda optimizer: make_schedule(optimizer, length))


@pytest.mark.parametrize(
    "schedule",
    [
        lr_scheduler.CosineAnnealingLR,
        lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / length),
        lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=length),
    ],
    ids=["cosine", "lambda", "one cycle"],
)
def test_a_lengthened_torch_schedule_is_the_scripts(schedule, tmp_path):
    def rates(*traces, length, epochs):
        estimator, _ = make(scheduled(schedule, length), *traces, epochs=epochs)
        estimator.system.log_steps = 1
        logged = estimator.fit(verbose=0).history["train"]["net_lr"]
        return [logged[step] for step in range(5, 4 * epochs + 1)]

    rates(RestoreWizard(tmp_path), length=4, epochs=1)
    rates(RestoreWizard(tmp_path), length=20, epochs=2)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, 0.5)
    plain, expected = schedule(optimizer, 20), []
    for _ in range(12):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        plain.step()
    assert rates(RestoreWizard(tmp_path), length=20, epochs=3) == pytest.approx(expected[4:])


def test_an_added_torch_schedule_starts_at_its_beginning(tmp_path):
    fit(RestoreWizard(tmp_path), lambda model: LRScheduler(model, lambda step: 0.003))
    model = fit(RestoreWizard(tmp_path), scheduled(lr_scheduler.CosineAnnealingLR, 8), epochs=2)
    assert get_lr(model) == pytest.approx(0.05)


def test_a_removed_scheduler_leaves_the_scripts_rate(framework, tmp_path):
    fit(RestoreWizard(tmp_path), lambda model: LRScheduler(model, lambda step: 0.0), framework=framework)
    assert get_lr(fit(RestoreWizard(tmp_path), epochs=2, framework=framework)) == pytest.approx(0.1)


@pytest.mark.parametrize("stop", [2, 4, None])
def test_without_its_ema_a_run_goes_on_from_the_raw_weights(stop, tmp_path):
    averaged = tiny.weights(fit(RestoreWizard(tmp_path), EMA, *[StopAt(stop)] * bool(stop)))
    if not stop:
        assert np.array_equal(tiny.weights(fit(RestoreWizard(tmp_path))), averaged)  # It has finished.
    assert np.array_equal(tiny.weights(fit(RestoreWizard(tmp_path), epochs=2)), tiny.weights(fit(epochs=2)))


def test_a_model_that_the_run_did_not_have_is_not_tested_untrained(tmp_path):
    fit(RestoreWizard(tmp_path))
    other = tiny.mlp("torch", name="other")
    ops = [ModelOp(other, "x", "z"), MeanSquaredError(("z", "y"), "second"), UpdateOp(other, "second")]
    estimator, _ = make(RestoreWizard(tmp_path, accept_changes=True), before=ops)
    with pytest.raises(fe.CheckpointError, match="'other' has not been trained, and it is not in"):
        estimator.test()


def lazy(framework, option=0):
    """A model that makes its weights in its first call."""
    if framework == "torch":
        return lambda: torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.GELU(["none", "tanh"][option]))
    import keras

    return lambda: keras.Sequential([keras.layers.Dense(3, activation=["relu", "tanh"][option])])


def test_a_model_that_makes_its_weights_late_is_used_with_the_runs(framework, tmp_path):
    options = {"framework": framework, "model_fn": lazy(framework)}
    trained = fit(RestoreWizard(tmp_path), **options)
    for use in (lambda e: e.test(), lambda e: e.predict({"x": np.ones((2, 3), "f4")})):
        estimator, model = make(RestoreWizard(tmp_path), **options)
        use(estimator)
        assert np.array_equal(tiny.weights(model), tiny.weights(trained))


def test_another_option_of_a_layer_is_refused(framework, tmp_path):
    fit(RestoreWizard(tmp_path), framework=framework, model_fn=lazy(framework))
    with pytest.raises(fe.CheckpointError, match=r"\.(approximate|activation) +'?(none|relu)'? +'?tanh"):
        fit(RestoreWizard(tmp_path), framework=framework, model_fn=lazy(framework, 1))


def test_a_password_that_a_function_reads_is_masked():
    config = {"password": "hunter2", "login": {"password": "hunter2"}}
    assert "hunter2" not in text(lambda x: (x, config["password"], config["login"]))
