"""What users' scripts and traces do to a model or a run behind fe's back."""

import contextlib
import warnings

import numpy as np
import pytest
import tiny
import torch
from tiny import Hook, estimator, mlp, regression, weights

import fe
from fe.schedule import EpochScheduler
from fe.trace.io import RestoreWizard


def stop(system, _=None):
    system.stop_training = True


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_trace_that_runs_a_network_leaves_the_epochs_optimizer_in_place(mode, framework):
    model = mlp(framework, optimizer=EpochScheduler({1: tiny.sgd(framework), 2: tiny.sgd(framework, lr=0.0)}))
    rows, rates = tiny.batches(2), []
    traces = [
        Hook(on_epoch_begin=lambda system, _: system.network.transform(rows[0], mode, eager=True)),
        Hook(on_batch_end=lambda *_: rates.append(fe.backend.get_lr(model))),
    ]
    estimator(regression(model), rows, epochs=2, traces=traces).fit(verbose=0, eager=True)
    assert rates == pytest.approx([0.1, 0.1, 0.0, 0.0])


@pytest.mark.parametrize("method", ["fit", "evaluate", "test", "check"])
def test_a_trace_cannot_start_a_run_within_the_run(method):
    trace = Hook(mode="train", on_epoch_end=lambda *_: getattr(run, method)())
    run = estimator(regression(mlp("torch")), tiny.batches(2), with_eval=True, traces=trace)
    with pytest.raises(RuntimeError, match="second Estimator"):
        run.fit(verbose=0)
    assert run.evaluate(verbose=0).history["eval"]["mse"].keys() == {2}


def test_layers_that_a_trace_froze_at_the_start_and_let_go_later_stay_free_after_a_resume(tmp_path):
    def train(epochs, *traces):
        model = mlp("torch")
        thaw = Hook(
            on_begin=lambda *_: model[0].requires_grad_(False),
            on_epoch_begin=lambda system, _: system.epoch_idx == 2 and model[0].requires_grad_(True),
        )
        estimator(regression(model), tiny.batches(2), epochs, traces=[thaw, *traces]).fit(verbose=0)
        return weights(model)

    train(2, RestoreWizard(tmp_path))
    assert np.array_equal(train(3, RestoreWizard(tmp_path)), train(3))


def test_frozen_layers_survive_a_resume_in_the_same_process_and_then_in_another(tmp_path):
    def make(epochs, *traces):
        model = mlp("torch")
        freeze = Hook(on_epoch_begin=lambda system, _: system.epoch_idx == 1 and model[0].requires_grad_(False))
        return estimator(regression(model), tiny.batches(2), epochs, traces=[freeze, *traces]), model

    first, _ = make(1, RestoreWizard(tmp_path))
    first.fit(verbose=0)
    first.system.total_epochs = 2
    first.fit(verbose=0)
    (resumed, model), (whole, expected) = make(3, RestoreWizard(tmp_path)), make(3)
    resumed.fit(verbose=0), whole.fit(verbose=0)
    assert np.array_equal(weights(model), weights(expected))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_stop_as_an_epoch_begins_is_saved(mode, tmp_path):
    def train(*traces):
        model, events = mlp("torch"), []
        note = Hook(
            on_epoch_begin=lambda system, _: events.append((system.mode, system.epoch_idx)),
            on_batch_end=lambda system, _: events.append(system.batch_idx),
        )
        run = estimator(regression(model), tiny.batches(2), 3, with_eval=True, traces=[note, *traces])
        return run.fit(verbose=0).history["eval"]["mse"], weights(model).tobytes(), events

    pause = Hook(mode=mode, on_epoch_begin=lambda system, _: system.epoch_idx == 2 and stop(system))
    *_, before = train(pause, RestoreWizard(tmp_path, frequency=10))
    *results, after = train(pause, RestoreWizard(tmp_path, frequency=10))
    assert (*results, before + after) == train()


class Centered(torch.nn.Linear):
    """Makes a buffer in its first training step."""

    def __init__(self, persistent):
        super().__init__(3, 3)
        self.register_buffer("center", None, persistent)

    def forward(self, x):
        if self.center is None:
            self.center = x.mean(0)
        return super().forward(x - self.center)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_starts_as_none_survives_a_resume(persistent, tmp_path):
    def train(*traces):
        torch.manual_seed(0)
        model = fe.build(lambda: Centered(persistent), "sgd")
        estimator(regression(model), tiny.batches(4), traces=traces).fit(verbose=0)
        return weights(model)

    train(RestoreWizard(tmp_path), Hook(on_batch_end=stop))
    assert np.array_equal(train(RestoreWizard(tmp_path)), train())


@pytest.mark.parametrize("steps", [{2}, {2, 3, 4, 5}])
def test_fused_adam_follows_a_weight_whose_memory_a_trace_replaces(steps):
    def train(fused):
        model = mlp("torch", optimizer=lambda parameters: torch.optim.Adam(parameters, 0.05))

        def project(system, _):  # The factor of a QR decomposition is laid out by columns.
            weight = model[0].weight
            weight.data = torch.linalg.qr(weight.data)[0] if system.global_step in steps else weight.data.contiguous()

        run = estimator([], tiny.batches(8), traces=Hook(on_batch_end=project))
        run.network = fe.Network(regression(model), fused_optimizers=fused)
        run.fit(verbose=0)
        return weights(model)

    np.testing.assert_allclose(train(True), train(False), atol=1e-5)


def adam(*parameters):
    return torch.optim.Adam([parameter for some in parameters for parameter in some])


def with_outside_weight():
    return regression(mlp("torch", optimizer=lambda own: adam(own, [torch.nn.Parameter(torch.ones(1))])))


def with_new_layer(replace):
    model = mlp("torch")
    model.add_module("2" if replace else "3", torch.nn.Linear(4 if replace else 3, 3, device=model[0].weight.device))
    return regression(model)


def with_shared_optimizer():
    pair = [tiny.native_mlp("torch"), tiny.native_mlp("torch")]
    shared = adam(*(model.parameters() for model in pair))
    return [op for model in fe.build(lambda: pair, [lambda _: shared] * 2) for op in regression(model)]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (with_outside_weight, "1 weight.* of no model"),
        (lambda: with_new_layer(replace=True), "2.weight, 2.bias after fe.build"),
        (lambda: with_new_layer(replace=False), "3.weight, 3.bias after fe.build"),
        (with_shared_optimizer, None),
        (lambda: regression(mlp("torch", optimizer=lambda own: adam(own[2:]))), None),
    ],
)
def test_weights_that_would_never_be_trained_are_warned_of(ops, message):
    with warnings.catch_warnings(action="error"), pytest.warns(match=message) if message else contextlib.nullcontext():
        estimator(ops()).check()


def test_a_resume_notices_a_changed_list_in_a_layer(tmp_path):
    class Scaled(torch.nn.Linear):
        def __init__(self, scales):
            super().__init__(3, 3)
            self.scales = scales

        def forward(self, x):
            return super().forward(x) * x.new_tensor(self.scales)

    def train(scales, epochs, **options):
        fe.enable_deterministic(0)
        model = fe.build(lambda: Scaled(scales), "sgd")
        traces = RestoreWizard(tmp_path, **options)
        estimator(regression(model), tiny.batches(2), epochs, traces=traces).fit(verbose=0)
        return model.scales

    train([1, 2, 3], 1)
    with pytest.raises(fe.CheckpointError, match="scales"):
        train([1, 2, 4], 2)
    assert train([1, 2, 4], 2, accept_changes=True) == [1, 2, 4]
