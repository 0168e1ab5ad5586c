"""What counts in a loss, what is refused, and that batches weighed by their counts equal one large batch."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from libraries import DIFFERENTIABLE, LIBRARIES, close, native_layout, normal, run, value_and_gradient
from scipy.special import expit, softmax
from tiny import ENGINES, dataset, estimator, mlp, weights
from torch.nn import functional as F

import fe
from fe import backend as B
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy, DiceLoss, FocalLoss, Hinge, L1_Loss, MeanSquaredError, SuperLoss
from fe.op.tensorop.meta import Sometimes
from fe.op.tensorop.model import ModelOp, UpdateOp

LOGITS, LABELS = normal(4, 5, 3), np.random.default_rng(0).integers(3, size=(4, 5))
ONE_HOT = np.eye(3, dtype="f")[LABELS]
KEPT = np.arange(5) < np.array([[5], [0], [2], [3]])
BY_ELEMENT = {
    "sparse": (CrossEntropy, {"from_logits": True, "class_weights": {1: 2}}, LABELS),
    "categorical": (CrossEntropy, {"from_logits": True, "class_axis": -1}, ONE_HOT),
    "binary": (CrossEntropy, {"from_logits": True, "form": "binary"}, ONE_HOT),
    "hinge": (Hinge, {}, 2 * ONE_HOT - 1),
    "focal": (FocalLoss, {"from_logits": True, "normalize": False, "shape_reduction": "mean"}, ONE_HOT),
    "squared": (MeanSquaredError, {}, ONE_HOT),
    "l1": (L1_Loss, {}, ONE_HOT),
}
OF_LABELS = list(BY_ELEMENT)[:5]


def counted(kind, state=None, **settings):
    loss = kind(("p", "y"), "loss", **settings)
    return lambda *data: list(loss.counted(list(data), state or {}))


def ignoring(truth, label=-100):
    return np.where(KEPT.reshape(KEPT.shape + (1,) * (truth.ndim - 2)), truth, label).astype(truth.dtype)


def masked(loss):
    def call(y_pred, y_true, mask):
        y_pred = tf.identity(y_pred)
        y_pred._keras_mask = mask
        return loss(y_pred, y_true)

    return call


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", OF_LABELS)
def test_ignored_labels_are_left_out(library, case):
    kind, settings, truth = BY_ELEMENT[case]
    expected = run("numpy", counted(kind, **settings), LOGITS[KEPT], truth[KEPT])[0]
    for label, named in ((-100, {}), (255, {"ignore_index": 255})):
        loss, count = run(library, counted(kind, **settings, **named), LOGITS, ignoring(truth, label))
        close(loss, expected)
        assert count == KEPT.sum() * (1 if case in ("sparse", "categorical") else 3)
    with pytest.raises((fe.DataError, tf.errors.InvalidArgumentError), match="ignore_index"):
        run(library, counted(kind, **settings), LOGITS, ignoring(truth, 255))


@pytest.mark.parametrize("library", ["tf", "graph"])
@pytest.mark.parametrize("case", BY_ELEMENT)
def test_a_keras_mask_is_honoured(library, case):
    kind, settings, truth = BY_ELEMENT[case]
    expected = run("numpy", counted(kind, **settings), LOGITS[KEPT], truth[KEPT])
    close(run(library, masked(counted(kind, **settings)), LOGITS, ignoring(truth, 77), KEPT), expected)


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_the_gradient_with_ignored_labels_is_torchs(library):
    labels = ignoring(LABELS)
    found = value_and_gradient(library, lambda p, y: B.sparse_categorical_crossentropy(p, y, True), LOGITS, labels)
    expected = value_and_gradient("torch", lambda p, y: F.cross_entropy(p.movedim(-1, 1), y), LOGITS, labels)
    close(found[0], expected[0])
    close(found[1], expected[1])


def test_an_8_bit_label_is_not_taken_for_minus_100():
    logits = normal(2, 200)
    expected = F.cross_entropy(torch.tensor(logits), torch.tensor([156, 3]))
    close(run("torch", counted(CrossEntropy, from_logits=True), logits, np.uint8([156, 3]))[0], expected)


@pytest.mark.parametrize("library", DIFFERENTIABLE)
@pytest.mark.parametrize("case", OF_LABELS)
def test_nothing_to_count_gives_zero_and_no_gradient(library, case):
    kind, settings, truth = BY_ELEMENT[case]
    loss, nothing = counted(kind, **settings), np.full_like(truth, -100)
    value, gradient = value_and_gradient(library, lambda *data: loss(*data)[0], LOGITS, nothing)
    assert (value, abs(gradient).max(), run(library, loss, LOGITS, nothing)[1]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("kind", "settings", "truth"),
    [
        *(BY_ELEMENT[case] for case in OF_LABELS),
        *((kind, settings | {"average_loss": False}, y) for kind, settings, y in map(BY_ELEMENT.get, OF_LABELS[:4])),
        *((FocalLoss, {"shape_reduction": shapes}, ONE_HOT) for shapes in ("sum", "none")),
        (DiceLoss, {"channel_axis": -1}, ONE_HOT),
        (DiceLoss, {"channel_axis": None, "average_loss": False}, ONE_HOT),
    ],
)
def test_batches_weighed_by_their_counts_equal_one_batch(kind, settings, truth):
    def total(rows):
        scores = LOGITS if "from_logits" in settings else expit(LOGITS)
        loss, count = run("torch", counted(kind, **settings), scores[rows], ignoring(truth)[rows])
        assert loss.shape == count.shape
        return np.array([(loss * count).sum(), count.sum()])

    close(sum(total([row]) for row in range(4)), total(slice(None)))


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_super_loss_leaves_out_what_its_loss_does(library):
    def wrapped(*data):
        return SuperLoss(CrossEntropy(("p", "y"), "loss", from_logits=True)).forward(list(data), {})

    expected = run("torch", wrapped, LOGITS[KEPT], LABELS[KEPT])
    loss = SuperLoss(CrossEntropy(("p", "y"), "loss", from_logits=True))
    assert run(library, lambda *data: loss.forward(list(data), {}), LOGITS, np.full_like(LABELS, -100)) == 0
    close(run(library, lambda *data: loss.forward(list(data), {}), LOGITS, ignoring(LABELS)), expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_dice_loss_leaves_out_ignored_pixels(library):
    p, y = expit(LOGITS)[KEPT], ONE_HOT[KEPT]
    data = (native_layout(library, x[None]) for x in (expit(LOGITS), ignoring(ONE_HOT)))
    close(run(library, counted(DiceLoss), *data)[0], np.mean(1 - 2 * (p * y).sum(0) / (p + y).sum(0)))


@pytest.mark.parametrize("library", LIBRARIES)
def test_dice_loss_never_takes_rows_for_channels(library):
    p, y = expit(LOGITS), ONE_HOT
    expected = 2 * (p * y).sum((1, 2)) / (p + y).sum((1, 2))
    close(run(library, counted(DiceLoss, channel_axis=None), p, y)[0], 1 - expected.mean())
    close(run(library, lambda *data: B.dice_score(*data, channel_axis=None), p, y), expected[:, None])
    foreign = np.zeros((2, 8, 8, 3) if library == "torch" else (2, 3, 8, 8), "f")
    for loss in (counted(DiceLoss), B.dice_score):
        for masks in (y, foreign):
            with pytest.raises(ValueError, match="channel_axis"):
                run(library, loss, masks, masks)


@pytest.mark.parametrize("library", LIBRARIES[:3])
def test_only_rows_that_give_one_class_get_the_categorical_loss(library):
    logits, rows = LOGITS[0], ONE_HOT[0]
    loss, stated = (counted(CrossEntropy, from_logits=True, form=form) for form in (None, "categorical"))
    for soft in (0.9 * rows + 0.1 / 3, 0.3 * rows + 0.7 * rows[::-1], 0.9 * rows):
        close(run(library, loss, logits, soft)[0], F.cross_entropy(torch.tensor(logits), torch.tensor(soft)))
    for refusing, row in ((loss, [1, 1, 0]), (stated, [1, 1, 0]), (loss, [0, 0, 0])):
        with pytest.raises(fe.DataError, match="form='binary'"):
            run(library, refusing, logits, np.float32([*rows[:4], row]))
    close(run(library, stated, logits, np.float32([*rows[:4], [0, 0, 0]])), run(library, loss, logits[:4], rows[:4]))


def test_probabilities_are_not_taken_for_logits(framework):
    def warm_up(kind, y_pred, y_true, dtype="float32"):
        loss = counted(kind, {"warmup": True}, from_logits=True)
        return run(framework, lambda p, y: loss(B.cast(p, dtype), y), y_pred, y_true)[0]

    for kind, truth in ((CrossEntropy, LABELS), (CrossEntropy, ONE_HOT), (FocalLoss, ONE_HOT)):
        for dtype in ("float32", "bfloat16"):
            with pytest.raises(ValueError, match="from_logits"):
                warm_up(kind, softmax(LOGITS, -1), truth, dtype)
    close(warm_up(CrossEntropy, 0 * LOGITS, LABELS), np.log(3))
    assert warm_up(CrossEntropy, 0.3 + 0.01 * LOGITS, LABELS) > 0


@pytest.mark.parametrize("kind", [CrossEntropy, FocalLoss])
def test_a_sigmoids_output_is_not_taken_for_logits(framework, kind):
    def native():
        if framework == "torch":
            return torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Sigmoid(), torch.nn.Flatten(0))
        return tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1, "sigmoid")])

    model = fe.build(native, "sgd")
    ops = [ModelOp(model, "x", "p"), kind(("p", "y"), "loss", from_logits=True), UpdateOp(model, "loss")]
    with pytest.raises(ValueError, match=r"comes from a sigmoid.*from_logits"):
        estimator(ops, [{"x": LOGITS[0], "y": ONE_HOT[0, :, 0]}]).check()


def test_warm_up_sees_what_the_first_labels_do_not_show(framework):
    loss = counted(CrossEntropy, {"warmup": True})
    sigmoid = torch.sigmoid if framework == "torch" else tf.keras.activations.sigmoid
    with pytest.raises(ValueError, match="form='binary'"):
        value_and_gradient(framework, lambda x, y: loss(sigmoid(x), y)[0], LOGITS[0], ONE_HOT[0])
    with pytest.raises(ValueError, match="from_logits=True"):
        run(framework, loss, 0 * LOGITS, LABELS)


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_a_confident_mistake_keeps_its_gradient(library):
    def plain(name, *axis):
        return lambda x: getattr(torch if library == "torch" else tf.nn, name)(x, *axis)

    for truth in ([0], [[1.0, 0.0]]):
        loss = counted(CrossEntropy)
        found = value_and_gradient(library, lambda x, y, f=loss: f(plain("softmax", 1)(x), y)[0], [[0, 30.0]], truth)
        close(found[1], [[-1, 1]])
    found = value_and_gradient(library, lambda x, y: B.binary_crossentropy(plain("sigmoid")(x), y), [-30.0], [1])
    close(found[1], [-1])


@ENGINES
@pytest.mark.parametrize(
    ("good", "bad", "fix"), [([0, 1], [0, 255], "ignore_index"), (np.eye(3)[:2], np.ones((2, 3)), "form='binary'")]
)
def test_a_later_batch_is_refused_and_changes_no_weight(framework, eager, good, bad, fix):
    def fit(*labels):
        ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
        estimator(ops, [{"x": LOGITS[0, :2], "y": np.array(y)} for y in labels]).fit(verbose=0, eager=eager)

    model = mlp(framework)
    fit(good, good)
    expected, model = weights(model), mlp(framework)
    with pytest.raises(fe.DataError, match=fix):
        fit(good, good, bad, good)
    close(weights(model), expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["in a branch", "XLA"])
def test_a_graph_refuses_a_later_label_in_a_test_too(compiled):
    rows = [{"x": LOGITS[0, :2], "y": np.array(y)} for y in ([0, 1], [0, -1], [2, 1])]
    loss = LambdaOp(lambda p, y: B.sparse_categorical_crossentropy(p, y, True), ("p", "y"), "ce")
    ops = [ModelOp(mlp("tf"), "x", "p"), LambdaOp(tf.reduce_sum, "p", "ce"), loss if compiled else Sometimes(loss, 1.0)]
    pipeline = fe.Pipeline(test_data=dataset(rows), batch_size=2, num_process=0)
    with pytest.raises(fe.DataError, match="ignore_index"):
        fe.Estimator(pipeline, fe.Network(ops, compile=compiled), 1, monitor_names="ce").test(verbose=0)


@pytest.mark.parametrize("library", ["torch", "tf"])
@pytest.mark.parametrize(
    ("scores", "total"),
    [(expit(LOGITS + 2), r"2\.\d+"), (softmax(LOGITS, -1), None), (softmax(LOGITS, -1) / 2, None)],
    ids=["each class on its own", "softmax", "part of a softmax"],
)
def test_class_indices_are_not_scored_by_rows_that_could_all_rise_at_once(library, scores, total):
    network = fe.Network([CrossEntropy(("p", "y"), "ce", class_axis=-1)], framework=library)
    made = fe.Estimator(fe.Pipeline({"p": scores, "y": LABELS}, batch_size=4), network, 1, monitor_names="ce")
    if total and library == "torch":
        with pytest.raises(ValueError, match=f"adds up to {total} over its classes, on axis 2"):
            made.check()
        return
    shares = scores / scores.sum(-1, keepdims=True) if library == "tf" else scores
    expected = -np.log((shares * ONE_HOT).sum(-1)).mean()
    assert made.fit(verbose=0).history["train"]["ce"][1] == pytest.approx(expected, rel=1e-5)


def test_a_torch_sigmoid_is_refused_for_class_indices_even_while_its_rows_are_small():
    scores = torch.tensor(LOGITS - 9, requires_grad=True).sigmoid()
    op = CrossEntropy(("p", "y"), "ce", class_axis=-1)
    with pytest.raises(ValueError, match="must add up to 1"):
        op.forward([scores, torch.tensor(LABELS)], {"mode": "train", "warmup": True})
