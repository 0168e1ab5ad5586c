import keras
import numpy as np
import pytest
import torch
from libraries import close, normal
from sklearn.datasets import load_digits

import fe
from fe._core.errors import GraphError
from fe.dataset import NumpyDataset
from fe.op.tensorop import Average, LambdaOp
from fe.op.tensorop.gradient import FGSM, GradientOp, Watch
from fe.op.tensorop.loss import CrossEntropy, SuperLoss
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.metric import Accuracy


def classifier(framework):
    """A model of digits that returns logits."""
    if framework == "torch":
        return fe.build(
            lambda: torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)),
            lambda weights: torch.optim.Adam(weights, 0.01),
        )
    return fe.build(
        lambda: keras.Sequential([keras.Input((64,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]),
        lambda: keras.optimizers.Adam(0.01),
    )


def digits():
    x, y = load_digits(return_X_y=True)
    train, held_out = (NumpyDataset({"x": x[rows] / 16, "y": y[rows]}) for rows in (slice(1400), slice(1400, None)))
    return fe.Pipeline(train, held_out, batch_size=50)


def accuracies(framework, adversarial_training):
    fe.enable_deterministic(0)
    model = classifier(framework)
    ops = [
        Watch("x"),
        ModelOp(model, "x", "y_pred"),
        CrossEntropy(("y_pred", "y"), "ce", from_logits=True),
        FGSM("x", "ce", "x_attacked", epsilon=0.12),
        ModelOp(model, "x_attacked", "y_attacked"),
        CrossEntropy(("y_attacked", "y"), "ce_attacked", from_logits=True),
        Average(("ce", "ce_attacked") if adversarial_training else "ce", "loss"),
        UpdateOp(model, "loss"),
    ]
    traces = [Accuracy("y", "y_pred"), Accuracy("y", "y_attacked", output_name="attacked")]
    history = fe.Estimator(digits(), fe.Network(ops), epochs=6, traces=traces).fit(verbose=0).history["eval"]
    return [list(history[key].values())[-1] for key in ("accuracy", "attacked")]


def test_fgsm_lowers_accuracy_on_real_digits_and_training_on_it_helps(framework):
    clean, attacked = accuracies(framework, adversarial_training=False)
    _, hardened = accuracies(framework, adversarial_training=True)
    assert clean > 0.85
    assert attacked < clean - 0.3
    assert hardened > attacked + 0.05


@pytest.mark.parametrize("wrap", [lambda loss: loss, SuperLoss], ids=["bare", "in SuperLoss"])
def test_logits_without_from_logits_fail_before_the_first_step(framework, wrap):
    model = classifier(framework)
    ops = [ModelOp(model, "x", "y_pred"), wrap(CrossEntropy(("y_pred", "y"), "ce")), UpdateOp(model, "ce")]
    estimator = fe.Estimator(digits(), fe.Network(ops), epochs=1)
    with pytest.raises(ValueError, match="'y_pred' as probabilities.*from_logits=True"):
        estimator.fit(verbose=0)
    assert not estimator.system.global_step


def test_super_losss_average_leaves_out_warm_up_and_evaluation(framework):
    model = classifier(framework)
    loss = SuperLoss(CrossEntropy(("y_pred", "y"), "loss", from_logits=True))
    ops = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce", from_logits=True), loss]
    network = fe.Network([*ops, UpdateOp(model, "loss")])
    estimator = fe.Estimator(digits(), network, epochs=1, train_steps_per_epoch=3, log_steps=1, monitor_names="ce")
    first, second, third = estimator.fit(verbose=0).history["train"]["ce"].values()
    assert loss.state_dict()["averages"]["train"] == pytest.approx(0.81 * first + 0.09 * second + 0.1 * third)


@pytest.mark.parametrize("eager", [True, False])
def test_gradients_of_gradients_in_any_mode(framework, eager):
    ops = [
        Watch(["a", "b"]),
        LambdaOp(lambda a, b: (a**3, a * b), ("a", "b"), ("cube", "product")),
        GradientOp(("cube", "product"), ("slope", "by_b"), ("a", "b")),
        GradientOp("slope", "curvature", "a"),
    ]
    a = normal(4, 2)
    results = fe.Network(ops, framework=framework).transform({"a": a, "b": normal(4, 2, seed=1)}, "infer", eager=eager)
    close(results["slope"], 3 * a**2)
    close(results["curvature"], 6 * a)
    close(results["by_b"], a)


def test_mistakes_are_explained(framework):
    model, other = classifier(framework), classifier(framework)
    forward = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce", from_logits=True)]
    batch = {"x": normal(2, 64), "y": np.array([0, 1])}
    for ops, error, message in [
        ([*forward, FGSM("x", "ce", "attacked")], GraphError, r"Put Watch\(inputs='x'\) before"),
        ([*forward, GradientOp("ce", "g", model=other)], GraphError, "does not depend on the weights"),
        ([Watch("y"), *forward], TypeError, "'y' is int64"),
    ]:
        with pytest.raises(error, match=message):
            fe.Network(ops).transform(batch, "eval")


def test_bad_settings_are_explained():
    with pytest.raises(ValueError, match="exactly one"):
        GradientOp("loss", "g")
    with pytest.raises(ValueError, match="one input for each"):
        GradientOp("loss", "g", ("a", "b"))
    with pytest.raises(ValueError, match="clip_high must be finite and at least 1"):
        FGSM("x", "loss", "attacked", clip_low=1, clip_high=0)
