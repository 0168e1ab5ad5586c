import numpy as np
import pytest
import tiny
from tiny import ENGINES, LR, Hook, batches, estimator, mlp, regression, sgd, weights

import fe
from fe.backend._dispatch import get_framework, handle_of
from fe.backend._update import LossScaler
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.gradient import GradientOp
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import Freeze


def moved(framework, eager, rows, model=None, **update):
    """How far the weights move over `rows`."""
    model = mlp(framework) if model is None else model
    before = weights(model)
    fe.Network(regression(model, **update)).transform(rows, "train", eager=eager)
    return weights(model) - before


def joined(rows):
    return {key: np.concatenate([row[key] for row in rows]) for key in "xy"}


def uneven():
    return [batches(1, size, seed=size)[0] for size in (5, 1, 2, 3, 7, 4)]


def poisoned(row):
    return {**row, "x": np.where(np.arange(3) == 0, np.nan, row["x"]).astype("f4")}


@ENGINES
@pytest.mark.parametrize("clip", [{}, {"clip_norm": 0.3}, {"clip_value": 0.05}])
def test_merged_uneven_batches_equal_one_large_batch(framework, eager, clip):
    rows = uneven()
    large = moved(framework, True, [joined(rows[:3]), joined(rows[3:])], **clip)
    np.testing.assert_allclose(moved(framework, eager, rows, merge_grad=3, **clip), large, rtol=0, atol=1e-6)
    assert not moved(framework, eager, rows[:2], merge_grad=3).any()


@ENGINES
def test_clipping(framework, eager):
    gradient = -moved(framework, True, batches(1)) / LR
    norm = np.linalg.norm(gradient)
    for options, expected in [
        ({"clip_norm": norm / 4}, gradient / 4),
        ({"clip_norm": norm * 4}, gradient),
        ({"clip_value": 0.05}, gradient.clip(-0.05, 0.05)),
    ]:
        np.testing.assert_allclose(moved(framework, eager, batches(1), **options), -LR * expected, rtol=0, atol=1e-6)


@pytest.mark.host_only
@ENGINES
def test_a_nonfinite_loss_stops_the_run_and_spares_the_weights(framework, eager):
    rows = batches(5)
    model, clean = (mlp(framework, optimizer="adam", norm=True) for _ in range(2))
    with pytest.raises(fe.NonFiniteError, match="'mse' or its gradient is NaN or infinite at step 3"):
        estimator(regression(model), [*rows[:2], poisoned(rows[2]), *rows[3:]]).fit(eager=eager, verbose=0)
    moved(framework, eager, rows[:2], clean)
    np.testing.assert_array_equal(without_count(model, 3), without_count(clean, 2))


def without_count(model, count):
    """The weights, less torch's count of the batches that batch norm has seen."""
    return weights(model)[weights(model) != count]


@ENGINES
def test_a_finite_loss_with_a_nonfinite_gradient_is_caught(framework, eager):
    model = mlp(framework)
    before = weights(model)
    ops = [ModelOp(model, "x", "p"), LambdaOp(lambda p: (p * 0) ** 0.5, "p", "loss"), UpdateOp(model, "loss")]
    with pytest.raises(fe.NonFiniteError):
        fe.Network(ops).transform(batches(1)[0], "train", eager=eager)
    np.testing.assert_array_equal(weights(model), before)


@ENGINES
def test_skipped_batches_are_counted_and_leave_no_trace(framework, eager):
    rows = batches(4)
    model, clean = (mlp(framework, optimizer="adam", norm=True) for _ in range(2))
    ops = regression(model, on_nonfinite="skip")
    history = estimator(ops, [poisoned(rows[0]), *rows, poisoned(rows[0])]).fit(eager=eager, verbose=0).history
    moved(framework, eager, rows, clean)
    np.testing.assert_array_equal(without_count(model, 6), without_count(clean, 4))
    assert history["train"]["skipped_updates"] == {6: 2}


@ENGINES
def test_a_skipped_batch_drops_out_of_a_merge(framework, eager):
    rows = uneven()[:2]
    merged = moved(framework, eager, [rows[0], poisoned(rows[0]), rows[1]], merge_grad=3, on_nonfinite="skip")
    np.testing.assert_allclose(merged, moved(framework, True, [joined(rows)]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["momentum", "fused"])
def test_the_gpu_path_masks_the_update_and_raises_by_the_next_log(monkeypatch, optimizer):
    """The path that never reads a value during the step, run here on whichever device there is."""
    import torch

    made = {"momentum": sgd("torch", momentum=0.9), "fused": lambda weights: torch.optim.Adam(weights, fused=True)}
    rows, steps = batches(8), []
    model, clean = (mlp("torch", optimizer=made[optimizer]) for _ in range(2))
    monkeypatch.setattr(get_framework("torch"), "asynchronous", True)
    moved("torch", True, [*rows[:2], *rows[3:5]], clean)
    count = Hook(on_batch_begin=lambda system, _: steps.append(system.global_step))
    run = estimator(regression(model), [*rows[:2], poisoned(rows[2]), *rows[3:]], traces=count, log_steps=5)
    with pytest.raises(fe.NonFiniteError, match="at step 3"):
        run.fit(verbose=0)
    assert steps[-1] == 5
    np.testing.assert_array_equal(weights(model), weights(clean))


@ENGINES
@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 3e-3), ("float16", 4e-4)])
def test_mixed_precision_follows_float32(framework, eager, precision, tolerance):
    model = mlp(framework, mixed_precision=precision)
    options = {"merge_grad": 2, "clip_norm": 0.5}
    low, full = moved(framework, eager, batches(4), model, **options), moved(framework, True, batches(4), **options)
    assert 1e-6 < np.abs(low - full).max() < tolerance
    output = fe.Network(ModelOp(model, "x", "p")).transform(batches(1)[0], "infer")["p"]
    assert get_framework(framework).describe(output)[1] == handle_of(model).float_type() == "float32"


def test_mixed_precision_leaves_no_global_policy():
    import keras

    assert mlp("tf", mixed_precision="float16").layers[0].compute_dtype == "float16"
    assert keras.config.dtype_policy().name == mlp("tf").layers[0].compute_dtype == "float32"


@ENGINES
def test_loss_scaling_saves_tiny_gradients_and_absorbs_overflows(framework, eager):
    def step(factor, rows):
        model = mlp(framework, optimizer=sgd(framework, LR / factor), mixed_precision="float16")
        forward, loss, update = regression(model)
        before = weights(model)
        fe.Network([forward, loss, LambdaOp(lambda v: v * factor, "mse", "mse"), update]).transform(
            rows, "train", eager=eager
        )
        return weights(model) - before, handle_of(model).record.scaler.state_dict()["factor"]

    np.testing.assert_allclose(step(1e-8, batches(1))[0], moved(framework, True, batches(1)), rtol=0, atol=1e-3)
    change, factor = step(1e4, batches(3))
    assert not change.any()
    assert factor == LossScaler.START / 8


def test_the_loss_scale_grows_again(framework, monkeypatch):
    monkeypatch.setattr(LossScaler, "PATIENCE", 3)
    monkeypatch.setattr(LossScaler, "START", 4.0)
    model = mlp(framework, mixed_precision="float16")
    moved(framework, False, batches(7), model)
    assert handle_of(model).record.scaler.state_dict() == {"factor": 16, "streak": 1}


@ENGINES
def test_given_gradients(framework, eager):
    model = mlp(framework)
    before = weights(model)
    double = LambdaOp(lambda gradients: [2 * gradient for gradient in gradients], "g", "g")
    ops = [*regression(model)[:2], GradientOp("mse", "g", model=model), double, UpdateOp(model, "mse", gradients="g")]
    fe.Network(ops).transform(batches(1)[0], "train", eager=eager)
    np.testing.assert_allclose(weights(model) - before, 2 * moved(framework, True, batches(1)), rtol=0, atol=1e-6)


def test_a_layer_unfreezes_in_the_middle_of_a_merge(framework):
    model, seen = mlp(framework), []
    watch = Hook(on_batch_end=lambda *_: seen.append(weights(model)[:16]))
    estimator(regression(model, merge_grad=2), batches(3), 2, traces=[Freeze(model, 0, until_epoch=1), watch]).fit(
        verbose=0
    )
    assert [np.array_equal(seen[0], first_layer) for first_layer in seen] == [True] * 3 + [False] * 3


def test_keras_regularizers_reach_the_gradient_but_not_the_log():
    import keras

    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5)
    )
    model = fe.build(lambda: keras.Sequential([keras.Input((1,)), layer]), sgd("tf"))
    outputs = fe.Network(regression(model)).transform({"x": np.ones((1, 1)), "y": np.zeros((1, 1))}, "train")
    assert float(outputs["mse"]) == 1
    assert weights(model) == pytest.approx([1 - LR * (2 + 1)])


@pytest.mark.parametrize("options", [{}, {"merge_grad": 2, "clip_value": 10.0}, {"clip_norm": 100.0}])
@pytest.mark.needs_real_device
def test_sparse_gradients(framework, options):
    def embedding():
        if framework == "torch":
            import torch

            return torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        import keras

        return keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(3, 1, "ones")])

    model = fe.build(embedding, sgd(framework))
    batch = {"x": np.array([0, 0, 0, 2]), "y": np.zeros((4, 1))}
    fe.Network(regression(model, **options)).transform([batch] * options.get("merge_grad", 1), "train")
    assert weights(model) == pytest.approx([1 - LR * 1.5, 1, 1 - LR * 0.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge_grad": 0}, "at least 1"),
        ({"clip_norm": 0}, "positive"),
        ({"on_nonfinite": "skipp"}, "Did you mean 'skip'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        UpdateOp(mlp("torch"), "mse", **options)


def test_a_skipped_batch_is_left_out_of_the_training_mean():
    rows, losses, means = tiny.batches(3), [], []
    rows[1]["y"][0] = np.nan
    hook = tiny.Hook(
        on_batch_end=lambda _, data: losses.append(float(data["mse"])),
        on_epoch_end=lambda _, data: means.append(data["mse"]),
    )
    tiny.estimator(tiny.regression(tiny.mlp("torch"), on_nonfinite="skip"), rows, traces=hook).fit(verbose=0)
    assert means == [pytest.approx((losses[0] + losses[2]) / 2)]
