"""Values and gradients against torch's and Keras's own losses, as ops and as functions."""

import keras
import numpy as np
import pytest
import scipy.optimize
import sklearn.metrics
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import DIFFERENTIABLE, LIBRARIES, array, close, native_layout, normal, run, tensor, value_and_gradient
from torch.nn import functional as F

from fe import backend as B
from fe.op.tensorop.loss import CrossEntropy, DiceLoss, FocalLoss, Hinge, L1_Loss, LossOp, MeanSquaredError, SuperLoss

RNG = np.random.default_rng(0)
SCORES, TARGETS = 2 * normal(6, 4), normal(6, 4, seed=1)
CLASSES = np.array([0, 3, 1, 1, 2, 0])
ONE_HOT = np.eye(4, dtype="f")[CLASSES]
SOFT = 0.8 * ONE_HOT + 0.05
BITS = (TARGETS > 0).astype("f")
MAPS, LABEL_MAPS = normal(2, 5, 6, 3), RNG.integers(0, 3, (2, 5, 6))
MASKS = np.eye(3, dtype="f")[LABEL_MAPS]
WEIGHTS = np.float32([0, 1, 2, 0.5, 3, 1])
L = keras.losses


def op(kind, *, warmup=False, **settings):
    loss = kind(("y_pred", "y"), "loss", **settings)
    return lambda *data: loss.forward(list(data), {"warmup": True} if warmup else {})


def softmax(x):
    return x.softmax(1) if isinstance(x, torch.Tensor) else tf.nn.softmax(x)


def sigmoid(x):
    return x.sigmoid() if isinstance(x, torch.Tensor) else tf.sigmoid(x)


def through(activation, loss):
    return lambda x, *rest: loss(activation(x), *rest)


def swapped(loss, *settings, **named):
    return lambda y_pred, y_true: loss(y_true, y_pred, *settings, **named)


def focal(**settings):
    return op(FocalLoss, normalize=False, shape_reduction="mean", **settings)


SPARSE = (CLASSES, F.cross_entropy, L.SparseCategoricalCrossentropy(from_logits=True))
DENSE = (SOFT, F.cross_entropy, L.CategoricalCrossentropy(from_logits=True))
BINARY = (BITS, F.binary_cross_entropy_with_logits, L.BinaryCrossentropy(from_logits=True))
SQUARED = (TARGETS, F.mse_loss, L.MeanSquaredError())
ABSOLUTE = (TARGETS, F.l1_loss, L.MeanAbsoluteError())
HUBER = (TARGETS, lambda p, y: F.huber_loss(p, y, delta=0.5), L.Huber(0.5))
SMOOTH = (TARGETS, lambda p, y: F.smooth_l1_loss(p, y, beta=0.5), None)
FOCAL = (BITS, None, L.BinaryFocalCrossentropy(apply_class_balancing=True, from_logits=True))


def mean_of(loss):
    return lambda *data: B.reduce_mean(loss(*data))


CASES = {
    "sparse logits": (op(CrossEntropy, from_logits=True), *SPARSE),
    "sparse": (through(softmax, op(CrossEntropy)), *SPARSE),
    "sparse function": (through(softmax, B.sparse_categorical_crossentropy), *SPARSE),
    "categorical logits": (op(CrossEntropy, from_logits=True), *DENSE),
    "categorical": (through(softmax, op(CrossEntropy)), *DENSE),
    "categorical function": (through(softmax, B.categorical_crossentropy), *DENSE),
    "binary logits": (op(CrossEntropy, from_logits=True, form="binary"), *BINARY),
    "binary": (through(sigmoid, op(CrossEntropy, form="binary")), *BINARY),
    "binary function": (through(sigmoid, B.binary_crossentropy), *BINARY),
    "squared": (op(MeanSquaredError), *SQUARED),
    "squared function": (mean_of(swapped(B.mean_squared_error)), *SQUARED),
    "l1": (op(L1_Loss), *ABSOLUTE),
    "l1 function": (mean_of(swapped(B.l1_loss)), *ABSOLUTE),
    "huber": (op(L1_Loss, loss_type="Huber", beta=0.5), *HUBER),
    "huber function": (mean_of(swapped(B.huber, 0.5)), *HUBER),
    "smooth": (op(L1_Loss, loss_type="Smooth", beta=0.5), *SMOOTH),
    "smooth function": (mean_of(swapped(B.smooth_l1_loss, 0.5)), *SMOOTH),
    "hinge": (op(Hinge), 2 * BITS - 1, None, L.Hinge()),
    "hinge of 0 and 1": (mean_of(swapped(B.hinge)), BITS, None, L.Hinge()),
    "focal logits": (focal(from_logits=True), *FOCAL),
    "focal": (through(sigmoid, focal()), *FOCAL),
    "focal function": (swapped(B.focal_loss, 2, 0.25, True, False, "mean"), *FOCAL),
    "focal smoothed": (
        focal(from_logits=True, alpha=None, gamma=0.5, label_smoothing=0.2),
        BITS,
        None,
        L.BinaryFocalCrossentropy(gamma=0.5, from_logits=True, label_smoothing=0.2),
    ),
}


@pytest.mark.parametrize("library", DIFFERENTIABLE)
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_match_both_frameworks_own(case, library):
    ours, truth, of_torch, of_keras = CASES[case]
    value, gradient = value_and_gradient(library, ours, SCORES, truth)
    for home, oracle in (("torch", of_torch), ("tf", of_keras and swapped(of_keras))):
        if oracle:
            expected_value, expected_gradient = value_and_gradient(home, oracle, SCORES, truth)
            close(value, expected_value)
            close(gradient, expected_gradient)


@pytest.mark.parametrize("case", [name for name in CASES if "logits" in name or "squared" in name or "hinge" in name])
def test_numpy_agrees(case):
    ours, truth, *_ = CASES[case]
    close(run("numpy", ours, SCORES, truth), run("torch", ours, SCORES, truth))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("truth", ["indices", "indices with a channel axis", "one-hot"])
def test_each_pixel_is_multi_class_and_weighed_by_its_class(library, truth):
    labels = {"indices": LABEL_MAPS.astype("uint8"), "one-hot": native_layout(library, MASKS)}.get(
        truth, native_layout(library, LABEL_MAPS[..., None].astype("f"))
    )
    settings = {
        "from_logits": True,
        "class_weights": {0: 3, 2: 0.5},
        "form": "categorical" * (truth == "one-hot") or None,
    }
    channels_first = torch.tensor(native_layout("torch", MAPS))
    expected = F.cross_entropy(channels_first, torch.tensor(LABEL_MAPS), torch.tensor([3, 1, 0.5]), reduction="none")
    maps = native_layout(library, MAPS)
    close(run(library, op(CrossEntropy, average_loss=False, **settings), maps, labels), expected)
    close(run(library, op(CrossEntropy, **settings), maps, labels), expected.mean())


@pytest.mark.parametrize("library", LIBRARIES)
def test_tokens_keep_their_class_axis_when_a_batch_is_as_long_as_the_vocabulary(library):
    loss = op(CrossEntropy, from_logits=True)
    for length in (5, 4):
        scores, tokens = normal(2, length, 4), RNG.integers(0, 4, (2, length))
        expected = F.cross_entropy(torch.tensor(scores).flatten(0, 1), torch.tensor(tokens).flatten())
        close(run(library, loss, scores, tokens), expected)
    close(run(library, op(CrossEntropy, from_logits=True, class_axis=-1), scores, tokens), expected)


def test_torchs_class_axis_is_never_a_guess():
    with pytest.raises(ValueError, match="class_axis=-1"):
        run("torch", op(CrossEntropy, from_logits=True, warmup=True), normal(2, 4, 4), np.zeros((2, 4), int))


@pytest.mark.parametrize(
    ("kind", "y_pred", "y_true"),
    [
        (CrossEntropy, 0.7 * MASKS + 0.1, LABEL_MAPS),
        (CrossEntropy, 0.7 * MASKS + 0.1, LABEL_MAPS[..., None]),
        (CrossEntropy, 0.7 * MASKS[..., :1] + 0.1, MASKS[..., 1]),
        (CrossEntropy, 0.7 * MASKS + 0.1, MASKS),
        (MeanSquaredError, MAPS[..., :1], MASKS[..., 0]),
        (DiceLoss, 0.7 * MASKS + 0.1, MASKS),
        (FocalLoss, 0.7 * MASKS + 0.1, MASKS),
    ],
)
def test_a_graph_need_not_know_the_height_and_width(kind, y_pred, y_true):
    data = [y_pred, y_true, np.abs(MAPS[..., 0])]
    specs = [tf.TensorSpec([None, None, None, *item.shape[3:]], item.dtype) for item in data]
    graph = tf.function(op(kind, sample_weight="w"), input_signature=specs, autograph=False)
    close(graph(*data), run("numpy", op(kind, sample_weight="w"), *data))


@pytest.mark.parametrize("library", LIBRARIES)
def test_binary_maps_are_weighed_by_class_and_averaged_within_a_sample(library):
    losses = F.binary_cross_entropy_with_logits(
        torch.tensor(MAPS), torch.tensor(MASKS), pos_weight=torch.tensor(4.0), reduction="none"
    )
    loss = op(CrossEntropy, from_logits=True, average_loss=False, class_weights={1: 4.0})
    close(run(library, loss, MAPS, MASKS), losses.mean((1, 2, 3)))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", [CrossEntropy, MeanSquaredError, L1_Loss, Hinge, FocalLoss])
def test_a_column_is_matched_with_a_vector_and_other_shapes_raise(kind, library):
    p, y = np.float32([0.2, 0.7, 0.9]), np.array([0, 1, 1])
    expected = run(library, op(kind), p, y)
    close(run(library, op(kind), p[:, None], y), expected)
    close(run(library, op(kind), p, y[:, None]), expected)
    with pytest.raises(ValueError, match=r"shape \((6|None), 4\).*shape \((6|None), 3\)"):
        run(library, op(kind), SOFT, SOFT[:, :3])


@pytest.mark.parametrize("library", LIBRARIES)
def test_unaveraged_shapes(library):
    def shape(kind, *data):
        return run(library, op(kind, average_loss=False), *data).shape

    assert shape(MeanSquaredError, MAPS, MASKS) == shape(Hinge, MAPS, MASKS) == (2, 5, 6)
    assert shape(L1_Loss, MAPS, MASKS) == shape(DiceLoss, MASKS, MASKS) == (2,)
    assert shape(MeanSquaredError, WEIGHTS, WEIGHTS) == shape(CrossEntropy, SOFT, CLASSES) == (6,)


@pytest.mark.parametrize("library", DIFFERENTIABLE)
@pytest.mark.parametrize(
    ("loss", "truth"),
    [
        (op(CrossEntropy), [0, 0]),
        (op(CrossEntropy), [[1, 0], [1, 0]]),
        (op(CrossEntropy, form="binary"), [[1, 0], [1, 0]]),
        (op(FocalLoss, gamma=0.5), [[1, 0], [1, 0]]),
    ],
)
def test_certainty_gives_finite_losses_and_gradients(library, loss, truth):
    value, gradient = value_and_gradient(library, loss, np.float32([[0, 1], [1, 0]]), truth)
    assert 1 < value < 100
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_a_saturated_softmax_keeps_its_gradient(library):
    activation = softmax if library == "torch" else keras.activations.softmax
    value, gradient = value_and_gradient(library, through(activation, op(CrossEntropy)), np.float32([[0, 40]]), [0])
    close(value, 40)
    close(gradient, [[-1, 1]])


@pytest.mark.parametrize("library", ["tf", "graph"])
def test_kerass_cached_logits_are_used_only_for_their_own_activation(library):
    binary = op(CrossEntropy, form="binary")
    close(run(library, through(keras.activations.sigmoid, binary), np.float32([[40]]), [0]), 40)
    expected = F.binary_cross_entropy(torch.tensor(SCORES).softmax(1), torch.tensor(ONE_HOT))
    close(run(library, through(keras.activations.softmax, binary), SCORES, ONE_HOT), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", [CrossEntropy, MeanSquaredError, L1_Loss, Hinge, FocalLoss, DiceLoss])
def test_half_precision_is_computed_in_float32(framework, kind, dtype):
    half = B.cast(tensor(framework, 0.8 * MASKS + 0.1), dtype)
    result = op(kind)(half, tensor(framework, MASKS))
    assert B.to_type(result) == "float32"
    close(result, op(kind)(B.cast(half, "float32"), tensor(framework, MASKS)), 1e-7)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS[:, None]], ids=["vector", "column"])
@pytest.mark.parametrize(
    ("kind", "settings", "oracle"),
    [
        (CrossEntropy, {"from_logits": True}, SPARSE),
        (CrossEntropy, {"from_logits": True, "form": "binary"}, BINARY),
        (MeanSquaredError, {}, SQUARED),
        (L1_Loss, {}, ABSOLUTE),
        (Hinge, {}, (BITS, None, L.Hinge())),
        (FocalLoss, {"from_logits": True, "normalize": False, "shape_reduction": "mean"}, FOCAL),
    ],
)
def test_sample_weights_match_keras(library, weights, kind, settings, oracle):
    truth, _, of_keras = oracle
    result = run(library, op(kind, sample_weight="w", **settings), SCORES, truth, weights)
    close(result, of_keras(truth, SCORES, WEIGHTS))


@pytest.mark.parametrize("library", LIBRARIES)
def test_pixel_weights(library):
    weights, maps, masks = np.abs(normal(2, 5, 6)), native_layout(library, MAPS), native_layout(library, MASKS)
    sparse = run(library, op(CrossEntropy, from_logits=True, sample_weight="w"), maps, LABEL_MAPS, weights)
    close(sparse, L.SparseCategoricalCrossentropy(from_logits=True)(LABEL_MAPS, MAPS, weights))
    for given_weights in (weights, native_layout(library, weights[..., None])):
        squared = run(library, op(MeanSquaredError, sample_weight="w"), maps, masks, given_weights)
        close(squared, L.MeanSquaredError()(MASKS, MAPS, weights))
    with pytest.raises(ValueError, match="one weight for each sample"):
        run(library, op(MeanSquaredError, sample_weight="w"), maps, masks, weights[:, :2])


@pytest.mark.parametrize("library", LIBRARIES)
def test_focal_loss_divides_by_each_samples_positives(library):
    terms = keras.losses.binary_focal_crossentropy(BITS[..., None], SCORES[..., None], True, from_logits=True).numpy()
    expected = terms / np.maximum(BITS.sum(1, keepdims=True), 1)
    for shapes, samples, reduced in [
        ("sum", "mean", expected.sum(1).mean()),
        ("none", "none", expected),
        ("mean", "sum", expected.mean(1).sum()),
    ]:
        loss = op(FocalLoss, from_logits=True, shape_reduction=shapes, sample_reduction=samples)
        close(run(library, loss, SCORES, BITS), reduced)


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_dice_loss_matches_keras(library):
    expected = value_and_gradient("tf", through(sigmoid, swapped(L.Dice(axis=(1, 2)))), MAPS, MASKS)
    data = native_layout(library, MAPS), native_layout(library, MASKS)
    value, gradient = value_and_gradient(library, through(sigmoid, op(DiceLoss)), *data)
    close(value, expected[0])
    close(gradient, native_layout(library, expected[1]))


@pytest.mark.parametrize("library", LIBRARIES)
def test_dice_loss_options(library):
    p = 1 / (1 + np.exp(-MAPS))
    data = native_layout(library, p), native_layout(library, MASKS)
    soft = 1 - 2 * (p * MASKS).sum((1, 2)) / (p**2 + MASKS).sum((1, 2))
    loss = op(DiceLoss, soft_dice=True, channel_average=False, channel_weights={1: 3}, sample_weight="w")
    close(run(library, loss, *data, [2, 0]), soft[0] * [1, 3, 1])
    top_rows = np.zeros((2, 5, 6), "f")
    top_rows[:, :2] = 1
    cropped = run(library, op(DiceLoss), native_layout(library, p[:, :2]), native_layout(library, MASKS[:, :2]))
    close(run(library, op(DiceLoss, sample_weight="w"), *data, top_rows), cropped)


@pytest.mark.parametrize("library", LIBRARIES)
def test_dice_score_is_the_f1_of_each_mask(library):
    p = 1 / (1 + np.exp(-MAPS))

    def score(y_pred, y_true, **settings):
        data = native_layout(library, y_pred), native_layout(library, y_true)
        return run(library, lambda a, b: B.dice_score(a, b, **settings), *data)

    def f1(hard):
        rows = zip(MASKS.reshape(2, 30, 3), hard.reshape(2, 30, 3), strict=True)
        return np.array([sklearn.metrics.f1_score(true, found, average=None) for true, found in rows])

    close(score(p, MASKS, threshold=0.5), f1(p > 0.5))
    close(score(p, MASKS, threshold=0, mask_overlap=False), f1(np.eye(3)[p.argmax(-1)]))
    close(
        score(p, MASKS, threshold=0.5, sample_average=True, channel_weights=[1, 2, 0]), f1(p > 0.5).mean(0) * [1, 2, 0]
    )
    sparse = MASKS * np.float32([[1, 0, 0], [1, 1, 0]])[:, None, None]
    close(score(sparse, sparse), [[1, np.nan, np.nan], [1, 1, np.nan]])
    close(score(sparse, sparse, sample_average=True, channel_average=True), 1)
    close(score(sparse, sparse, empty_nan=False, channel_average=True), [1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("kind", "y_pred", "y_true", "message"),
    [
        (CrossEntropy, SCORES, CLASSES, "from_logits=True"),
        (FocalLoss, SCORES, BITS, "from_logits=True"),
        (DiceLoss, MAPS, MASKS, "pass from_logits=True"),
        (CrossEntropy, SOFT, CLASSES + 1, "holds 4. The prediction has 4 classes"),
        (CrossEntropy, SOFT, CLASSES - 1, "holds -1"),
        (CrossEntropy, SOFT, CLASSES / 2, "holds 1.5"),
        (CrossEntropy, SOFT[:, :1], CLASSES, "one output for each class"),
        (DiceLoss, MASKS, 255 * MASKS, "holds 255"),
        (Hinge, SCORES[:, 0], CLASSES, "labels are 1 and -1"),
    ],
)
def test_warm_up_refuses_values_that_a_loss_is_not_for(framework, kind, y_pred, y_true, message):
    with pytest.raises(ValueError, match=message):
        run(framework, op(kind, warmup=True), y_pred, y_true)


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize("label", [4, -1])
def test_a_stray_label_raises_after_warm_up_too(library, label):
    with pytest.raises(ValueError, match="ignore_index"):
        run(library, op(CrossEntropy), SOFT[:2], [0, label])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CrossEntropy("y_pred", "loss"), "two inputs"),
        (lambda: Hinge(("y_pred", "y"), ("a", "b")), "writes one key"),
        (lambda: op(CrossEntropy, form="sprase"), "Did you mean 'sparse'"),
        (lambda: op(CrossEntropy, class_weights=[1, 2]), "takes a dict"),
        (lambda: op(CrossEntropy, class_weights={0: -1}), "at least 0"),
        (lambda: op(CrossEntropy, class_weights={4: 2})(SOFT, CLASSES), "indices are 0 to 3"),
        (lambda: op(CrossEntropy, class_axis=0)(SOFT, CLASSES), "other than the batch axis"),
        (lambda: op(CrossEntropy, form="categorical")(SOFT, CLASSES), "cannot read"),
        (lambda: op(CrossEntropy)(CLASSES, SOFT), "prediction comes first"),
        (lambda: op(MeanSquaredError, sample_weight=WEIGHTS), "is the key"),
        (lambda: op(L1_Loss, beta=2), "no effect"),
        (lambda: op(FocalLoss, gamma=-1), "gamma"),
        (lambda: SuperLoss(CrossEntropy), "wraps a LossOp"),
    ],
)
def test_bad_settings_are_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@given(st.integers(1, 5), st.integers(2, 5), st.integers(0, 99), st.sampled_from(LIBRARIES[:3]))
def test_indices_and_one_hot_rows_give_one_loss(samples, classes, seed, library):
    scores, labels = normal(samples, classes, seed=seed), np.random.default_rng(seed).integers(0, classes, samples)
    loss = op(CrossEntropy, from_logits=True, average_loss=False, class_weights={1: 2})
    expected = run(library, loss, scores, np.eye(classes)[labels])
    close(run(library, loss, scores, labels), expected)
    close(run(library, loss, scores, labels[:, None]), expected)


class Identity(LossOp):
    def forward(self, data, state):
        return B.reduce_mean(data) if self.average_loss else data


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_super_loss_is_the_minimum_over_the_confidence(library):
    def best(loss):
        found = scipy.optimize.minimize_scalar(
            lambda log_c: (loss - 1) * np.exp(log_c) + 0.5 * log_c**2, bounds=(-9, 1), options={"xatol": 1e-9}
        )
        return found.fun, np.exp(found.x)

    losses, inner = np.float32([0, 0.8, 1, 2, 30]), Identity("l", "loss")
    wrapped = SuperLoss(inner, 1.0, 0.5, average_loss=False, output_confidence="c")
    values, confidences = np.transpose([best(float(loss)) for loss in losses])
    value, gradient = value_and_gradient(library, lambda x: wrapped.forward(x, {})[0], losses)
    close(value, values)
    close(gradient, confidences)
    close(run(library, lambda x: wrapped.forward(x, {})[1], losses), confidences)
    assert (inner.average_loss, wrapped.outputs) == (True, ["loss", "c"])


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_super_loss_saves_an_average_for_each_mode(library):
    def step(loss, mode, *values):
        return run(library, lambda x: loss.forward(x, {"mode": mode}), np.float32(values))

    loss = SuperLoss(Identity("l", "loss"))
    assert loss.state_dict()["averages"] == {}
    step(loss, "train", 1, 3), step(loss, "eval", 7), step(loss, "train", np.inf), step(loss, "train", 12)
    saved = loss.state_dict()
    assert saved["averages"] == pytest.approx({"train": 0.9 * 2 + 0.1 * 12, "eval": 7})
    resumed = SuperLoss(Identity("l", "loss"))
    resumed.load_state_dict(saved)
    expected = array(step(loss, "train", 1, 5))
    assert step(resumed, "train", 1, 5) == expected
    loss.load_state_dict(saved)
    assert step(loss, "train", 1, 5) == expected
