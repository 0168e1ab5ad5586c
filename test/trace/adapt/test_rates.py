"""Parameter groups, and schedules that count optimizer steps, against plain loops."""

import numpy as np
import pytest
import torch
from tiny import (
    ENGINES,
    Hook,
    as_tensors,
    batches,
    estimator,
    mean,
    mlp,
    native_mlp,
    plain_step,
    regression,
    sgd,
    weights,
)
from torch.optim import lr_scheduler

import fe
from fe.backend import get_lr, load_model, save_model, set_lr
from fe.backend._dispatch import handle_of
from fe.schedule import EpochScheduler, linear_decay
from fe.trace.adapt import EMA, LRScheduler, ReduceLROnPlateau
from fe.trace.io import RestoreWizard

ROWS = batches(6)


def grouped(first=1e-3, second=0.1, **settings):
    return lambda p: torch.optim.SGD([{"params": p[:2], "lr": first}, {"params": p[2:], "lr": second, **settings}])


def rates(model, name="lr"):
    return pytest.approx([float(group[name]) for group in model.current_optimizer.param_groups], rel=1e-5)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_groups_keep_their_ratios_through_zero_and_a_file(kind, tmp_path):
    model = mlp("torch", optimizer=grouped(kind(1e-3), kind(0.1), weight_decay=0.5))
    assert get_lr(model) == pytest.approx(0.1)
    set_lr(model, 0, weight_decay=0)
    other = mlp("torch", optimizer=grouped(kind(1.0), kind(1.0)))
    load_model(other, save_model(model, tmp_path, save_optimizer=True), load_optimizer=True)
    for each in (model, other):
        set_lr(each, 0.5, weight_decay=0.25)
        assert (rates(each), rates(each, "weight_decay")) == ([0.005, 0.5], [0, 0.25])


def test_a_plateau_scales_all_groups_until_the_highest_is_at_min_lr():
    model = mlp("torch", optimizer=EpochScheduler({1: grouped(0.5, 0.5), 2: grouped()}))
    flat = Hook(outputs="error", mode="eval", on_epoch_end=lambda _, data: data.write_with_log("error", 1.0))
    plateau = ReduceLROnPlateau(model, "error", patience=1, min_lr=0.005)
    estimator(regression(model), ROWS[:1], 4, True, traces=[flat, plateau]).fit(verbose=0)
    assert rates(model) == [5e-5, 5e-3]


def test_a_group_that_is_added_later_keeps_its_ratio():
    def run(*traces):
        model = mlp("torch", optimizer=lambda p: torch.optim.SGD(p[2:], lr=0.1))
        group = {"params": list(model.parameters())[:2], "lr": 0.01}
        add = Hook(on_batch_end=lambda system, _: system.global_step == 2 and model.optimizer.add_param_group(group))
        estimator(regression(model), ROWS, traces=[add, *(make(model) for make in traces)]).fit(verbose=0)
        return model

    assert rates(run(lambda model: LRScheduler(model, lambda step: 1e-3 * step))) == [6e-3, 6e-4]
    set_lr(model := run(), 0.5)
    assert rates(model) == [0.5, 0.05]


def test_the_levelled_rates_of_format_1_get_their_ratios_back_but_levelled_ones_of_today_stay():
    saved, model = (mlp("torch", optimizer=grouped()) for _ in "ab")
    for group in saved.optimizer.param_groups:
        group["lr"] = 0.05
    state = handle_of(saved).state_dict()
    handle_of(model).load_state_dict({**state, "optimizers": [saved.optimizer.state_dict()]})
    assert rates(model) == [5e-4, 0.05]
    handle_of(model).load_state_dict(state)
    assert rates(model) == [0.05, 0.05]


def test_another_worker_takes_over_the_ratios_with_the_rates():
    first, second = (mlp("torch", optimizer=grouped()) for _ in "ab")
    set_lr(first, 0)
    handle_of(second).set_rates(handle_of(first).rates())
    set_lr(second, 1)
    assert rates(second) == [0.01, 1]


def plain(framework, optimizer, rows, after=lambda: None, twin=None):
    for batch in rows:
        x, y = as_tensors(framework, batch)
        plain_step([twin], [optimizer], lambda x=x, y=y: [mean((twin(x) - y) ** 2)])
        after()
    return weights(twin)


@ENGINES
@pytest.mark.parametrize("most", [1, 4])
def test_update_counts_optimizer_steps_under_merge_grad(framework, eager, most):
    table, seen = [0.1, 0.02, 0.05], []
    model, twin = mlp(framework, name="net"), native_mlp(framework)
    traces = [
        LRScheduler(model, lambda update: table[update - 1]),
        Hook(inputs="net_lr", mode="train", on_batch_end=lambda _, data: seen.append(float(data["net_lr"]))),
    ]
    estimator(regression(model, merge_grad=2), ROWS, traces=traces, steps_per_execution=most).fit(eager=eager)
    for rate, pair in zip(table, zip(ROWS[::2], ROWS[1::2], strict=True), strict=True):
        optimizer = sgd(framework, rate)(*([twin.parameters()] if framework == "torch" else []))
        plain(framework, optimizer, [{key: np.concatenate([row[key] for row in pair]) for key in "xy"}], twin=twin)
    np.testing.assert_allclose(weights(model), weights(twin), atol=1e-5)
    assert seen == pytest.approx(np.repeat(table, 2))


@pytest.mark.parametrize("most", [1, 4])
def test_a_keras_schedule_matches_its_own_optimizer_and_skips_no_rate(most):
    import keras

    schedule = keras.optimizers.schedules.CosineDecay(0.01, 4, warmup_target=0.1, warmup_steps=2)
    model, rows = mlp("tf"), [*ROWS[:2], {**ROWS[0], "y": ROWS[0]["y"] * np.nan}, *ROWS[2:]]
    ops = regression(model, on_nonfinite="skip")
    estimator(ops, rows, traces=LRScheduler(model, schedule), steps_per_execution=most).fit(verbose=0)
    expected = plain("tf", keras.optimizers.SGD(schedule), ROWS, twin=native_mlp("tf"))
    np.testing.assert_allclose(weights(model), expected, atol=1e-5)


def warm_then_steps(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.MultiStepLR(optimizer, [2, 6])]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


SCHEDULES = [
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.01, 0.2], total_steps=12),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda done: done / 12),
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 3),
    warm_then_steps,
]


@pytest.mark.parametrize("most", [1, 4])
@pytest.mark.parametrize("make", SCHEDULES)
def test_a_torch_schedule_matches_a_plain_loop_and_resumes(make, most, tmp_path):
    def run(*traces):
        model = mlp("torch", optimizer=grouped())
        schedule = LRScheduler(model, make if most == 1 else make(model.optimizer))
        estimator(regression(model), ROWS, 2, traces=[schedule, *traces], steps_per_execution=most).fit(verbose=0)
        return weights(model)

    def cut(system, _):
        if system.global_step == 8:
            raise KeyError

    twin = native_mlp("torch")
    optimizer = grouped()(list(twin.parameters()))
    np.testing.assert_allclose(run(), plain("torch", optimizer, ROWS * 2, make(optimizer).step, twin=twin), atol=1e-6)
    with pytest.raises(KeyError):
        run(RestoreWizard(tmp_path, every_steps=7), Hook(on_batch_end=cut))
    np.testing.assert_array_equal(run(RestoreWizard(tmp_path)), run())


def test_a_torch_schedule_that_cannot_follow_the_model_is_refused():
    model = mlp("torch")
    with pytest.raises(ValueError, match=r"model\.optimizer"):
        LRScheduler(model, lr_scheduler.StepLR(mlp("torch").optimizer, 1))
    with pytest.raises(TypeError, match=r"adapt\.ReduceLROnPlateau"):
        LRScheduler(model, lr_scheduler.ReduceLROnPlateau(model.optimizer))


def test_linear_decay_rises_falls_and_stays():
    found = [linear_decay(time, 6, 1.0, 0.2, warmup=2) for time in range(1, 8)]
    assert found == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    for warmup in (True, 0.1, 6, -1):
        with pytest.raises(ValueError, match="whole number"):
            linear_decay(1, 6, 1.0, warmup=warmup)


def test_adamw_by_name(framework):
    assert type(fe.build(lambda: native_mlp(framework), "adamw").optimizer).__name__ == "AdamW"


@pytest.mark.parametrize("most", [1, 4])
def test_the_default_decay_of_ema_rises_with_the_moves_and_resumes(framework, most, tmp_path):
    def run(epochs):
        model = mlp(framework)
        traces = [EMA(model), RestoreWizard(tmp_path)]
        estimator(regression(model), ROWS, epochs, traces=traces, steps_per_execution=most).fit(verbose=0)
        return weights(model)

    twin = native_mlp(framework)
    optimizer, average = sgd(framework)(*([twin.parameters()] if framework == "torch" else [])), weights(twin)
    for moves, row in enumerate(ROWS * 2):
        decay = (1 + moves) / (10 + moves)
        average = decay * average + (1 - decay) * plain(framework, optimizer, [row], twin=twin)
    run(1)
    np.testing.assert_allclose(run(2), average, atol=1e-5)
