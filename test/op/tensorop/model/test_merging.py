"""`merge_grad` and the means of an epoch equal one large batch, whatever the losses count."""

import numpy as np
import pytest
import tiny
from tiny import ENGINES, LR, batches, mlp, regression, weights

import fe
from fe._collective import Group
from fe.backend import cast, reduce_mean, reduce_sum
from fe.backend._dispatch import get_framework, handle_of
from fe.op.tensorop import Average, LambdaOp
from fe.op.tensorop.gradient import GradientOp
from fe.op.tensorop.loss import CrossEntropy, FocalLoss, L2Regularization, MeanSquaredError
from fe.op.tensorop.meta import Fuse, OneOf, Repeat
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.slicer import AxisSlicer, MeanUnslicer

RNG = np.random.default_rng(0)
DATA = {
    "x": RNG.normal(size=(12, 3)).astype("f4"),
    "y": RNG.random((12, 3)).astype("f4"),
    "label": np.array([0, 1, 2, -100, -100, -100, 1, -100, -100, 2, -100, 0]),
}
DATA["kept"] = (DATA["label"] >= 0).astype("f4")
ROWS = [{key: value[at : at + 3] for key, value in DATA.items()} for at in range(0, 12, 3)]


def entropy(output="loss", **options):
    return CrossEntropy(("p", "label"), output, from_logits=True, **options)


def squares(p, y):
    return reduce_sum((p - y) ** 2, 1)


def masked(p, y, kept):
    return reduce_sum(squares(p, y) * kept) / reduce_sum(kept)


LOSSES = {
    "built in": lambda model: ([entropy()], None),
    "per sample": lambda model: ([entropy(average_loss=False)], None),
    "scaled": lambda model: ([entropy(), LambdaOp(lambda loss: 2 * loss, "loss", "loss")], None),
    "regularized": lambda model: ([entropy("ce"), L2Regularization("ce", "loss", model)], None),
    "two alike": lambda model: ([entropy("a"), entropy("b", class_weights={0: 3}), Average(("a", "b"), "loss")], None),
    "overwritten": lambda model: ([entropy(), LambdaOp(squares, ("p", "y"), "loss")], None),
    "in a branch": lambda model: ([OneOf(entropy(), entropy())], None),
    "in a loop": lambda model: ([Repeat(entropy(), lambda loss: loss > -1, max_iter=2)], None),
    "named": lambda model: ([LambdaOp(masked, ("p", "y", "kept"), "loss")], "kept"),
    "named per sample": lambda model: ([LambdaOp(squares, ("p", "y"), "loss")], "kept"),
    "named by a loss": lambda model: ([entropy("a"), LambdaOp(lambda a, x: a + 1, ("a", "x"), "loss")], "a"),
}
SUMS = {
    "sum": lambda model: ([FocalLoss(("p", "y"), "loss", sample_reduction="sum", from_logits=True)], None),
    "named sum": lambda model: ([LambdaOp(lambda p, y: reduce_sum(squares(p, y)), ("p", "y"), "loss")], "sum"),
}


def ops_of(model, losses, **update):
    ops, count = losses(model)
    return [ModelOp(model, "x", "p"), *ops, UpdateOp(model, "loss", count=count, **update)]


def trained(framework, eager, losses, rows, model=None, **update):
    model = model or mlp(framework)
    fe.Network(ops_of(model, losses, **update)).transform(rows, "train", eager=eager)
    return weights(model)


def scored(framework, losses, batch_size, data=DATA, slicers=None, **options):
    pipeline = fe.Pipeline(test_data=data, batch_size=batch_size, num_process=0)
    network = fe.Network(ops_of(mlp(framework), losses), slicers=slicers)
    (value,) = fe.Estimator(pipeline, network, 1, **options).test(verbose=0).history["test"]["loss"].values()
    return value


def whole(framework, losses):
    ops, _ = losses(model := mlp(framework))
    return np.asarray(fe.Network([ModelOp(model, "x", "p"), *ops]).transform(DATA, "test", eager=True)["loss"])


@pytest.mark.parametrize("name", [*LOSSES, *SUMS])
def test_merged_batches_equal_one_large_batch(framework, name):
    losses = {**LOSSES, **SUMS}[name]
    large = trained("torch", True, losses, [DATA])
    assert not np.allclose(large, weights(mlp("torch")))
    np.testing.assert_allclose(trained(framework, False, losses, ROWS, merge_grad=4), large, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_an_epoch_mean_is_that_of_one_large_batch(framework, name):
    values = whole("torch", LOSSES[name])
    expected = values[DATA["kept"] > 0].mean() if "per sample" in name else values.mean()
    assert scored(framework, LOSSES[name], 3) == pytest.approx(expected, rel=1e-5)


def test_counts_leave_a_call_of_several_steps(framework):
    expected = whole("torch", LOSSES["built in"])
    assert scored(framework, LOSSES["built in"], 3, steps_per_execution=3) == pytest.approx(expected, rel=1e-5)


def test_counts_add_up_over_slices(framework):
    data = {"x": DATA["x"].reshape(4, 3, 3), "label": DATA["label"].reshape(4, 3)}
    slicers = [AxisSlicer(axis=1, slice=("x", "label")), MeanUnslicer("loss")]
    expected = whole("torch", LOSSES["built in"])
    assert scored(framework, LOSSES["built in"], 2, data, slicers) == pytest.approx(expected, rel=1e-5)


@ENGINES
@pytest.mark.parametrize("name", ["built in", "named"])
def test_a_batch_with_nothing_to_count_is_no_update(framework, eager, name):
    def after(rows, **update):
        return trained(framework, eager, LOSSES[name], rows, mlp(framework, optimizer="adam"), **update)

    np.testing.assert_array_equal(after(ROWS[:2]), after(ROWS[:1]))


@pytest.mark.parametrize("name", ["built in", "two alike", "named", "sum"])
def test_the_gpu_path_merges_alike(monkeypatch, name):
    """The path that never reads a value during the step, run here on whichever device there is."""
    losses = {**LOSSES, **SUMS}[name]
    large = trained("torch", True, losses, [DATA, DATA])
    monkeypatch.setattr(get_framework("torch"), "asynchronous", True)
    np.testing.assert_allclose(trained("torch", True, losses, ROWS * 2, merge_grad=4), large, rtol=0, atol=2e-6)


def test_a_mean_of_nothing_is_nan():
    assert np.isnan(scored("torch", LOSSES["built in"], 2, ROWS[1]))


def mixed(count=None, join=lambda a, b: a + 0.3 * b):
    return lambda model: ([entropy("a"), MeanSquaredError(("p", "y"), "b"), LambdaOp(join, ("a", "b"), "loss")], count)


@pytest.mark.parametrize("batch_size", [1, 5, 6])
def test_the_mean_of_a_weighted_sum_of_differently_counted_losses(framework, batch_size):
    assert scored(framework, mixed(), batch_size) == pytest.approx(whole("torch", mixed()), rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_the_mean_of_another_function_of_them_is_that_of_its_batches():
    product, rows = (
        mixed(join=lambda a, b: a * b),
        [{k: v[at : at + 2] for k, v in DATA.items()} for at in range(0, 12, 2)],
    )
    network = fe.Network(ops_of(mlp("torch"), product))
    each = [float(outputs["loss"]) for outputs in network.transform(rows, "test")]
    assert scored("torch", product, 2) == pytest.approx(np.mean(each), rel=1e-5)


@pytest.mark.parametrize(
    "control", [lambda ops: OneOf(Fuse(ops)), lambda ops: Repeat(ops, lambda b: b > -1, max_iter=2)]
)
def test_a_weighted_sum_that_is_made_inside_a_branch_or_loop_has_the_same_mean(framework, control):
    assert scored(framework, lambda model: ([control(mixed()(model)[0])], None), 2) == pytest.approx(
        whole("torch", mixed()), rel=1e-5
    )


def test_replicas_refuse_a_mix_that_is_made_inside_a_branch_of_a_graph():
    class Two(Group):
        replicas = 2

    def step(count):
        losses = [OneOf(Fuse(mixed()(None)[0]), Fuse(mixed()(None)[0]))]
        network = fe.Network(ops_of(mlp("tf"), lambda _: (losses, count)))
        with network.runtime.as_member(Two()):
            network.transform(DATA, "train")

    with pytest.raises(fe.GraphError, match="inside a loop or branch"):
        step(None)
    step("samples")


def own(*functions):
    """A user's loss: the first function of the prediction, the truth and a mask, and each later one of the last."""
    first, *rest = functions
    return lambda _: ([LambdaOp(first, ("p", "y", "kept"), "loss"), *(LambdaOp(f, "loss", "loss") for f in rest)], None)


def summed(p, y, kept):
    return reduce_sum(squares(p, y))


@ENGINES
@pytest.mark.parametrize(
    "losses",
    [
        own(summed),
        own(summed, lambda loss: loss / 10),
        own(lambda p, y, kept: squares(p, y) * kept, reduce_sum),
        own(lambda p, y, kept: summed(p, y, kept) / p.shape[0]),
        own(lambda p, y, kept: reduce_mean(squares(p, y) * kept)),
    ],
    ids=["sum", "scaled sum", "sum in two ops", "sum over the size", "mean"],
)
def test_a_users_sum_is_told_from_a_mean(framework, eager, losses):
    large = trained("torch", True, losses, [DATA])
    np.testing.assert_allclose(trained(framework, eager, losses, ROWS, merge_grad=4), large, rtol=0, atol=2e-6)


def test_a_sum_is_told_through_dropout_and_from_batches_of_one():
    import torch

    def moved(count):
        torch.manual_seed(0)
        model = fe.build(lambda: torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 3)), tiny.sgd("torch"))
        rows = [{key: value[at : at + 1] for key, value in DATA.items()} for at in range(4)]
        return trained("torch", True, lambda m: (own(summed)(m)[0], count), rows, model, merge_grad=4)

    np.testing.assert_array_equal(moved(None), moved("sum"))


@pytest.mark.parametrize(
    "losses",
    [
        own(masked),
        own(lambda p, y, kept: reduce_sum(squares(p, y) * (1 + kept)) / reduce_sum(1 + kept)),
        own(summed, lambda loss: loss + 1),
        lambda model: ([entropy("a"), *own(summed)(model)[0], Average(("a", "loss"), "loss")], None),
    ],
    ids=["mask", "weights", "sum and constant", "sum and mean"],
)
def test_a_users_loss_that_cannot_be_merged_without_a_count_is_refused_before_step_1(framework, losses):
    model = mlp(framework)
    pipeline = fe.Pipeline(DATA, batch_size=6, shuffle=False, num_process=0)
    with pytest.raises(fe.GraphError, match="count="):
        fe.Estimator(pipeline, fe.Network(ops_of(model, losses, merge_grad=2)), 1).check()
    fe.Estimator(pipeline, fe.Network(ops_of(model, losses)), 1).check()


def test_a_root_of_a_mean_is_not_taken_for_a_mean_over_tokens():
    root = own(lambda p, y, kept: reduce_mean(squares(p, y)) ** 0.5)
    by_samples = trained("torch", True, lambda m: (root(m)[0], "samples"), ROWS, merge_grad=4)
    np.testing.assert_array_equal(trained("torch", True, root, ROWS, merge_grad=4), by_samples)


MIXES = {
    "with samples": mixed(),
    "with one's own": lambda model: (
        [entropy("a"), LambdaOp(lambda a, p, y: 2 * a + reduce_mean(squares(p, y)), ("a", "p", "y"), "loss")],
        None,
    ),
    "used twice": lambda model: (
        [
            MeanSquaredError(("p", "y"), "b"),
            entropy("a"),
            LambdaOp(lambda a: 2 * a, "a", "c"),
            LambdaOp(lambda b, a, c: b + a + c, ("b", "a", "c"), "sum"),
            L2Regularization("sum", "loss", model),
        ],
        None,
    ),
}


@ENGINES
@pytest.mark.parametrize("name", MIXES)
def test_differently_counted_losses_merge_as_one_large_batch(framework, eager, name):
    large = trained("torch", True, MIXES[name], [DATA, DATA])
    merged = trained(framework, eager, MIXES[name], ROWS + ROWS[1:] + ROWS[:1], merge_grad=4)
    np.testing.assert_allclose(merged, large, rtol=0, atol=2e-6)


def test_the_gpu_path_merges_differently_counted_losses_alike(monkeypatch):
    large = trained("torch", True, mixed(), [DATA, DATA])
    monkeypatch.setattr(get_framework("torch"), "asynchronous", True)
    np.testing.assert_allclose(trained("torch", True, mixed(), ROWS * 2, merge_grad=4), large, rtol=0, atol=2e-6)


def test_a_merge_of_differently_counted_losses_resumes(framework):
    model = mlp(framework)
    first, second = (ops_of(model, mixed(), merge_grad=4) for _ in range(2))
    fe.Network(first).transform(ROWS[:3], "train")
    second[-1].load_state_dict(first[-1].state_dict())
    fe.Network(second).transform(ROWS[3:], "train")
    np.testing.assert_allclose(weights(model), trained("torch", True, mixed(), [DATA]), rtol=0, atol=2e-6)


def test_a_mix_whose_parts_have_no_gradients_of_their_own_is_refused_before_step_1():
    model = mlp("torch")
    ops = [ModelOp(model, "x", "p"), *mixed()(model)[0], GradientOp("loss", "g", model=model)]
    with pytest.raises(fe.GraphError, match="count="):
        fe.Network([*ops, UpdateOp(model, "loss", "g", merge_grad=2)]).transform(ROWS[0], "train")
    with pytest.raises(fe.GraphError, match="inside a loop or branch"):
        branches = [OneOf(Fuse(mixed()(None)[0]), Fuse(mixed()(None)[0]))]
        trained("tf", False, lambda _: (branches, None), ROWS[:1], merge_grad=2)


@ENGINES
def test_differently_counted_losses_merge_in_proportion_with_a_count_too(framework, eager):
    labelled = {**DATA, "label": np.arange(12) % 3}
    rows = [{key: value[part] for key, value in labelled.items()} for part in (slice(5), slice(5, 12))]
    large = trained("torch", True, mixed(), [labelled])
    for count in (None, "samples"):
        np.testing.assert_allclose(trained(framework, eager, mixed(count), rows, merge_grad=2), large, atol=2e-6)


def test_a_sum_with_a_penalty_is_refused():
    def losses(model):
        return [*SUMS["sum"](model)[0], L2Regularization("loss", "loss", model)], None

    with pytest.raises(fe.GraphError, match="count="):
        trained("torch", True, losses, ROWS, merge_grad=2)


def test_data_sets_with_different_losses_merge_by_samples(framework):
    def step(merge_grad, *ds_ids):
        model = mlp(framework)
        losses = [entropy(ds_id="a"), MeanSquaredError(("p", "y"), "loss", ds_id="b")]
        network = fe.Network(ops_of(model, lambda _: (losses, None), merge_grad=merge_grad))
        for ds_id in ds_ids:
            network.transform(ROWS[0], "train", ds_id=ds_id, eager=True)
        return weights(model)

    np.testing.assert_allclose(step(2, "a", "b"), (step(1, "a") + step(1, "b")) / 2, rtol=0, atol=1e-6)


def test_bad_counts():
    with pytest.raises(TypeError, match="count is a key"):
        UpdateOp(mlp("torch"), "loss", count=3)
    with pytest.raises(fe.GraphError, match="does not fit"):
        trained("torch", True, lambda _: ([LambdaOp(lambda p: p**2, "p", "loss")], "kept"), ROWS)


@pytest.mark.parametrize("name", ["built in", "sum"])
def test_keras_penalties_count_as_in_one_large_batch(name):
    import keras

    def regularized():
        penalties = {"kernel_regularizer": "l2", "activity_regularizer": keras.regularizers.L2(0.3)}
        layer = keras.layers.Dense(3, kernel_initializer=keras.initializers.HeNormal(0), **penalties)
        return fe.build(lambda: keras.Sequential([keras.Input((3,)), layer]), tiny.sgd("tf"))

    losses, rows = {**LOSSES, **SUMS}[name], [ROWS[0], *ROWS[2:]]
    large = {key: np.concatenate([row[key] for row in rows]) for key in DATA}
    merged = trained("tf", False, losses, rows, regularized(), merge_grad=3)
    np.testing.assert_allclose(merged, trained("tf", True, losses, [large], regularized()), rtol=0, atol=2e-6)


def heads(framework):
    """Three heads on one input, under an optimizer that moves any weight that it is given."""
    parts = [tiny.native_mlp(framework, (3, 3), seed) for seed in range(3)]
    if framework == "torch":
        import torch

        class Heads(torch.nn.ModuleList):
            def forward(self, x):
                return [head(x) for head in self]

        return fe.build(lambda: Heads(parts), lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.5))
    import keras

    x = keras.Input((3,))
    return fe.build(
        lambda: keras.Model(x, [head(x) for head in parts]), lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5)
    )


@ENGINES
def test_only_the_weights_that_a_merged_batch_reached_move(framework, eager):
    model = heads(framework)
    losses = [MeanSquaredError((key, "y"), "mse", ds_id=key) for key in "ab"]
    network = fe.Network([ModelOp(model, "x", ("a", "b", "c")), *losses, UpdateOp(model, "mse", merge_grad=2)])
    for ds_ids, expected in [("ab", [True, True, False]), ("aa", [True, False, False]), ("bb", [False, True, False])]:
        before = weights(model)
        for ds_id in ds_ids:
            network.transform(ROWS[0], "train", ds_id=ds_id, eager=eager)
        assert (weights(model) != before).reshape(3, -1).any(1).tolist() == expected


@ENGINES
@pytest.mark.parametrize("name", ["built in", "sum"])
def test_flush_applies_what_is_pending_as_one_update(framework, eager, name):
    model, losses = mlp(framework), {**LOSSES, **SUMS}[name]
    ops = ops_of(model, losses, merge_grad=9, clip_norm=0.2)
    fe.Network(ops).transform(ROWS, "train", eager=eager)
    resumed = ops_of(model, losses, merge_grad=9, clip_norm=0.2)[-1]
    resumed.load_state_dict(ops[-1].state_dict())
    assert (ops[-1].pending, resumed.pending) == (4, 4)
    for _ in range(2):
        resumed.flush()
    assert (resumed.pending, int(handle_of(model).record.updates.get())) == (0, 1)
    np.testing.assert_allclose(weights(model), trained("torch", True, losses, [DATA], clip_norm=0.2), atol=2e-6)


def test_a_sum_that_was_stored_without_counts_goes_on_by_samples(framework):
    rows, model = batches(2), mlp(framework)
    ops = regression(model, merge_grad=2)
    first = mlp(framework)
    fe.Network(regression(first)).transform(rows[0], "train", eager=True)
    pairs = zip(*(handle_of(each).weights().values() for each in (model, first)), strict=True)
    sums = {str(at): 4 * fe.util.to_number(old - new) / LR for at, (old, new) in enumerate(pairs)}
    ops[-1].load_state_dict({"faults": 0, "merged": {"batches": 1, "samples": 4.0, "sums": sums}})
    fe.Network(ops).transform(rows[1], "train", eager=True)
    fe.Network(regression(unbroken := mlp(framework), merge_grad=2)).transform(rows, "train", eager=True)
    np.testing.assert_allclose(weights(model), weights(unbroken), rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_are_summed_and_resumed_in_float32(framework, dtype):
    """A gradient of 200 for 400 samples overflows float16, and has more digits than bfloat16."""
    if framework == "torch":
        import torch

        layer = torch.nn.Linear(1, 1, bias=False, dtype=getattr(torch, dtype))
        torch.nn.init.zeros_(layer.weight)
    else:
        import keras

        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype=dtype)
        layer = keras.Sequential([keras.Input((1,)), dense])
    model = fe.build(lambda: layer, tiny.sgd(framework, 1.0))
    loss = LambdaOp(lambda p: reduce_mean(cast(p, "float32")), "p", "loss")
    first, second = (UpdateOp(model, "loss", merge_grad=4) for _ in range(2))
    rows = [{"x": np.full((128, 1), 201, "f4")}] * 3
    fe.Network([ModelOp(model, "x", "p"), loss, first]).transform(rows, "train", eager=True)
    assert first.state_dict()["merged"]["sums"]["0"].item() == 3 * 128 * 201
    second.load_state_dict(first.state_dict())
    fe.Network([ModelOp(model, "x", "p"), loss, second]).transform(rows[0], "train")
    assert weights(model).item() == -201


def test_each_update_of_one_model_is_unscaled_by_the_factor_that_it_was_scaled_by(framework, monkeypatch):
    def moved(precision):
        model = mlp(framework, mixed_precision=precision)
        fe.Network([*regression(model), UpdateOp(model, "mse")]).transform(batches(1)[0], "train", eager=True)
        return weights(model)

    monkeypatch.setattr("fe.backend._update.LossScaler.PATIENCE", 1)
    np.testing.assert_allclose(moved("float16"), moved(False), rtol=0, atol=1e-3)


def test_a_test_report_weighs_the_samples_of_a_subgroup_by_their_counts(tmp_path):
    tokens, seen = np.arange(12, dtype="f4") % 5, []
    data = {**DATA, "tokens": tokens, "site": np.arange(12) % 2}
    case = fe.trace.io.TestCase("any", lambda loss: seen.append(float(loss)) or True, by="site")
    report = fe.trace.io.TestReport(case, tmp_path)

    def losses(model):
        return [LambdaOp(squares, ("p", "y"), "loss")], "tokens"

    scored("torch", losses, 5, data, traces=report)
    each = whole("torch", losses)
    expected = [np.average(each[rows], weights=tokens[rows]) for rows in (slice(12), slice(0, 12, 2), slice(1, 12, 2))]
    np.testing.assert_allclose(seen[-3:], expected, rtol=1e-5)
