import functools
from types import SimpleNamespace

import numpy as np
import pytest
from steering import STEPS, Checkpoints, Scripted, fit, make
from tiny import LR, Hook, as_tensors, batches, dataset, mean, mlp, plain_optimizer, plain_step, regression, weights

import fe
from fe.backend.training import get_lr
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler, ReduceLROnPlateau
from fe.util import Data


def rate_watcher(model, seen):
    return Hook(mode="train", on_batch_end=lambda system, data: seen.append(get_lr(model)))


def test_a_step_schedule_trains_like_a_plain_loop(framework):
    model, twin = mlp(framework, name="m"), mlp(framework)
    history = fit(model, [LRScheduler(model, lambda step: 0.2 / step)], epochs=2, log_steps=2)
    for step, batch in enumerate(batches(STEPS) * 2, 1):
        x, y = as_tensors(framework, batch)
        plain_step([twin], [plain_optimizer(twin, lr=0.2 / step)], lambda x=x, y=y: [mean((twin(x) - y) ** 2)])
    np.testing.assert_allclose(weights(model), weights(twin), atol=1e-6)
    assert history["train"]["m_lr"] == {step: np.float32(0.2 / step) for step in (1, 2, 4, 6)}


def test_an_epoch_schedule_holds_for_each_epoch(framework):
    model, seen = mlp(framework), []
    fit(model, [LRScheduler(model, lambda *, epoch: 0.5**epoch), rate_watcher(model, seen)], epochs=2)
    assert seen == [0.5] * STEPS + [0.25] * STEPS


def test_each_data_set_can_have_its_own_epoch_schedule():
    model, seen = mlp("torch"), []
    pipeline = fe.Pipeline({name: dataset(batches(1)) for name in "ab"}, batch_size=4, num_process=0)
    traces = [LRScheduler(model, lambda epoch: 0.5, "a"), LRScheduler(model, lambda epoch: 0.25, "b")]
    fe.Estimator(pipeline, fe.Network(regression(model)), 2, traces=[*traces, rate_watcher(model, seen)]).fit(verbose=0)
    assert seen == [0.5, 0.25, 0.5, 0.25]


def test_hooks_can_be_called_directly():
    model, data = mlp("torch", name="m"), Data()
    trace = LRScheduler(model, lambda step, scale=0.125: scale * step)
    trace.system = SimpleNamespace(global_step=3, log_steps=3)
    trace.on_batch_begin(data)
    trace.on_batch_end(data)
    assert data.read_logs() == {"m_lr": 0.375}


@pytest.mark.parametrize(
    "lr_fn", [lambda: 1, lambda x: 1, lambda step, epoch: 1, functools.partial(cosine_decay, cycle_length=1, init_lr=1)]
)
def test_the_parameter_must_be_step_or_epoch(lr_fn):
    with pytest.raises(ValueError, match="named `step` or `epoch`"):
        LRScheduler(mlp("torch"), lr_fn)


@pytest.mark.parametrize("rate", [None, float("nan"), -0.1, "0.1"])
def test_a_bad_rate_is_named(rate):
    model = mlp("torch")
    with pytest.raises(ValueError, match="lr_fn returned .* for step 1"):
        fit(model, [LRScheduler(model, lambda step: rate)])


RESULTS = [0.5, 0.4, 0.4, 0.6, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]


def plateau(model):
    return [ReduceLROnPlateau(model, "accuracy", patience=2, factor=0.5, min_lr=0.02), Scripted(RESULTS)]


def test_a_plateau_lowers_the_rate_down_to_the_floor(framework):
    model = mlp(framework, name="m")
    history = fit(model, plateau(model), epochs=10)
    assert history["eval"]["m_lr"] == pytest.approx({3 * STEPS: 0.05, 6 * STEPS: 0.025, 8 * STEPS: 0.02})
    assert get_lr(model) == pytest.approx(0.02)


def test_a_plateau_never_raises_the_rate():
    model = mlp("torch")
    fit(model, [ReduceLROnPlateau(model, "accuracy", patience=0, min_lr=1.0), Scripted(RESULTS)])
    assert get_lr(model) == LR


def test_patience_survives_a_resume():
    model, other = mlp("torch"), mlp("torch")
    fit(model, [*plateau(model), kept := Checkpoints()], epochs=7)
    fit(other, [*plateau(other), Checkpoints(kept.after("train", 6, 2))], epochs=7)
    np.testing.assert_array_equal(weights(other), weights(model))


def test_a_scheduler_beside_a_plateau_is_pointed_out():
    model = mlp("torch")
    with pytest.warns(UserWarning, match="undoes"):
        make(model, [LRScheduler(model, lambda epoch: 0.1), ReduceLROnPlateau(model)], 1).fit(verbose=0)
