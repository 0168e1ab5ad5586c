import numpy as np
import pytest
from tiny import Hook, batches, estimator, mlp, regression, weights

import fe
from fe.backend._dispatch import get_framework
from fe.dataset import NumpyDataset
from fe.op.tensorop import Gather
from fe.op.tensorop.gradient import GradientOp
from fe.op.tensorop.model import ModelOp
from fe.trace.xai import EigenCAM, GradCAM, Saliency
from fe.util import Data, to_number
from fe.xai import SaliencyNet

IMAGES = np.random.default_rng(0).normal(size=(6, 8, 7, 1)).astype("f4")
LABELS = np.array([2, 0, 1, 1, 0, 2])
NAMES = {"cat": 0, "dog": 1, "owl": 2}


def small_cnn(framework):
    """The model, its convolution, and the images in its layout."""
    if framework == "torch":
        from torch import nn

        model = fe.build(lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(120, 3)), None)
        return model, model[0], IMAGES.transpose(0, 3, 1, 2).copy()
    import keras
    from keras import layers

    parts = [keras.Input((8, 7, 1)), layers.Conv2D(4, 3), layers.Activation("tanh"), layers.Flatten(), layers.Dense(3)]
    return fe.build(lambda: keras.Sequential(parts), None), parts[1], IMAGES


def by_autograd(framework, model, x):
    """The convolution's output and the top score's gradient for it, channels last."""
    if framework == "torch":
        import torch

        activation = model[0](torch.tensor(x))
        (gradient,) = torch.autograd.grad(model[1:](activation).amax(1).sum(), activation)
        return [value.detach().permute(0, 2, 3, 1).numpy() for value in (activation, gradient)]
    import tensorflow as tf

    with tf.GradientTape() as tape:
        hidden = activation = model.layers[0](x)
        for layer in model.layers[1:]:
            hidden = layer(hidden)
        top = tf.reduce_max(hidden, 1)
    return activation.numpy(), tape.gradient(top, activation).numpy()


def picture(trace, model, layer, x):
    """The columns, by title, of what `trace` writes in a test."""
    ops = [
        ModelOp(model, "x", ["y_pred", "conv"], intermediate_layers=layer),
        Gather(inputs="y_pred", outputs="score"),
        GradientOp(finals="score", inputs="conv", outputs="grads"),
    ]
    found = []
    keep = Hook(trace.outputs, on_epoch_end=lambda _, data: found.append(data[trace.outputs[0]]))
    pipeline = fe.Pipeline(test_data=NumpyDataset({"x": x, "y": LABELS}), batch_size=2)
    fe.Estimator(pipeline, fe.Network(ops), 1, traces=[keep, trace]).test(verbose=0)
    return {column.title: column._cells for column in found[0]._columns}


def normalized(heat):
    return np.maximum(heat, 0) / (np.maximum(heat, 0).max() or 1)


@pytest.mark.parametrize("elementwise", [False, True])
def test_gradcam_matches_plain_autograd(framework, elementwise):
    fe.enable_deterministic(0)
    model, layer, x = small_cnn(framework)
    trace = GradCAM("x", "grads", 1, 5, "y", "y_pred", NAMES, elementwise=elementwise)
    columns = picture(trace, model, layer, x)
    title = "Elementwise" if elementwise else "Grad-CAM"
    assert list(columns) == ["Label", "Prediction", "Image", title, "Top channel 1"]
    assert [cell._text for cell in columns["Label"]] == ["owl", "cat", "dog", "dog", "cat"]
    predicted = to_number(model(get_framework(framework).to_tensor(x))).argmax(1)
    assert [NAMES[cell._text] for cell in columns["Prediction"]] == predicted[:5].tolist()
    for index, (activation, gradient) in enumerate(zip(*by_autograd(framework, model, x[:5]), strict=True)):
        shares = [activation[..., k] * (gradient[..., k] if elementwise else gradient[..., k].mean()) for k in range(4)]
        np.testing.assert_allclose(columns[title][index]._heat, normalized(sum(shares)), atol=1e-4)
        strongest = max(shares, key=lambda share: share[share > 0].sum())
        np.testing.assert_allclose(columns["Top channel 1"][index]._heat, normalized(strongest), atol=1e-4)


def test_cams_explain_keys_that_do_not_fit():
    parts = small_cnn("torch")
    with pytest.raises(fe.GraphError, match="found no single GradientOp"):
        picture(GradCAM("x", "conv"), *parts)
    with pytest.raises(fe.DataError, match="to be the gradient for 'x'"):
        picture(GradCAM("x", "grads", activations="x"), *parts)
    with pytest.raises(fe.DataError, match="Choose a convolution"):
        picture(EigenCAM("x", "y_pred"), *parts)


def eigen_maps(trace, *activations):
    for activation in activations:
        trace.on_batch_end(Data({"x": IMAGES[:1], "conv": activation}))
    trace.on_epoch_end(data := Data())
    return [[cell._heat for cell in column._cells] for column in data["eigencam"]._columns[1:]]


def test_eigencam_finds_the_patterns_that_the_activations_were_made_of(framework):
    strong, weak = np.zeros((2, 4, 6))
    strong[:2, :2], weak[2:, 4:] = 3, 1
    activation = (strong[..., None] * [0.6, 0.8, 0] + weak[..., None] * [0, 0, 1])[None]
    native = get_framework(framework).to_host(activation.transpose(0, 3, 1, 2) if framework == "torch" else activation)
    expected = [[strong / 3], [weak], [0 * weak]]
    np.testing.assert_allclose(eigen_maps(EigenCAM("x", "conv"), native), expected, atol=1e-6)
    # The stronger pattern holds nine tenths of the sum of squares.
    assert [len(eigen_maps(EigenCAM("x", "conv", share), native)) for share in (0.89, 0.91)] == [1, 2]
    np.testing.assert_allclose(eigen_maps(EigenCAM("x", "conv", 1, downsize=3), native), [[[[1, 0, 0], [0, 0, 0]]]])


def test_a_cam_resumes_inside_an_epoch_and_keeps_only_its_samples():
    activations = np.random.default_rng(0).random((4, 1, 3, 3, 2))
    first, resumed, whole = (EigenCAM("x", "conv", 1, n_samples=2) for _ in range(3))
    first.on_batch_end(Data({"x": IMAGES[:1], "conv": activations[0]}))
    resumed.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(eigen_maps(resumed, *activations[1:]), eigen_maps(whole, *activations[:2]))


@pytest.mark.parametrize("given", [False, True])
def test_saliency_shows_the_masks_of_the_first_samples(framework, given):
    model, layer, x = small_cnn(framework)
    batch = {"x": x[:3], "y": LABELS[:3]}
    trace = Saliency(model, "x", "y_pred", "y", NAMES, samples=batch if given else 3, smoothing=2, integrating=(3, 0))
    columns, net = picture(trace, model, layer, x), SaliencyNet(model, "x", "y_pred")
    assert list(columns) == ["y", "y_pred", "x", "Saliency", "Smoothed", "Integrated"]
    assert [cell._text for cell in columns["y"]] == ["owl", "cat", "dog"]
    for title, masks in {
        "Saliency": net.get_masks(batch),
        "Smoothed": net.get_smoothed_masks(batch, nsamples=2),
        "Integrated": net.get_integrated_masks(batch, 3),
    }.items():
        np.testing.assert_allclose([cell._heat for cell in columns[title]], np.squeeze(masks["saliency"]), atol=1e-6)


def test_saliency_does_not_change_training_and_keeps_its_samples(framework):
    trained = []
    for explained in (False, True):
        fe.enable_deterministic(3)
        model = mlp(framework, norm=True, dropout=0.3)
        trace = Saliency(model, "x", "y_pred", mode="train", smoothing=2, integrating=2)
        estimator(regression(model), batches(3), epochs=2, traces=[trace] * explained).fit(verbose=0)
        trained.append(weights(model))
    np.testing.assert_array_equal(*trained)
    other = Saliency(model, "x", "y_pred")
    other.load_state_dict(trace.state_dict())
    expected = np.concatenate([batch["x"] for batch in batches(3)])[:5]
    np.testing.assert_array_equal(other.state_dict()["samples"]["train"]["x"], expected)
