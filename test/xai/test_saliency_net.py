import random

import numpy as np
import pytest
from tiny import mlp, native_mlp, weights

from fe import DataError, GraphError
from fe.backend._dispatch import framework_name, get_framework
from fe.util import to_number
from fe.xai import SaliencyNet

X = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")


def scores(model, x):
    return to_number(model(get_framework(framework_name(model)).to_tensor(x)))


def model_of(framework, fn):
    """A model with no weights, that computes `fn`."""
    if framework == "torch":
        import torch

        return type("Net", (torch.nn.Module,), {"forward": lambda self, x: fn(x)})()
    import keras

    return type("Net", (keras.Model,), {"call": lambda self, x: fn(x)})()


def test_a_linear_models_saliency_is_the_weights_of_the_predicted_class(framework):
    model = native_mlp(framework, (3, 4))
    kernel, classes = weights(model)[:12].reshape(3, 4), scores(model, X).argmax(1)
    assert len(set(classes)) > 1
    net, expected = SaliencyNet(model, "x", "y_pred"), kernel.T[classes]
    plain = net.get_masks({"x": X}, raw=True)
    assert framework_name(plain["saliency"]) == framework
    np.testing.assert_array_equal(plain["y_pred"], classes)
    np.testing.assert_allclose(plain["saliency"], expected, rtol=1e-5)
    # Noise this strong changes the prediction, but not the class that is explained.
    for magnitude, power in ((True, 2), (False, 1)):
        smooth = net.get_smoothed_masks({"x": X}, stdev_spread=5, magnitude=magnitude, raw=True)
        np.testing.assert_allclose(smooth["saliency"], expected**power, rtol=1e-5)
    both = net.get_smoothed_masks({"x": X}, stdev_spread=0, nsamples=2, nintegration=3, raw=True)
    np.testing.assert_allclose(both["saliency"], (expected * (X - X.min(1, keepdims=True))) ** 2, atol=1e-6)


@pytest.mark.parametrize("baseline", [None, 0.5, {"x": np.array([1, 0, -1])}])
def test_integrated_gradients_add_up_to_the_gain_over_the_baseline(framework, baseline, monkeypatch):
    monkeypatch.setattr("fe.xai.saliency._PASS_ELEMENTS", 70 * X.size)  # Several passes, the last one short.
    model = native_mlp(framework)
    start = X.min(1, keepdims=True) if baseline is None else baseline["x"] if isinstance(baseline, dict) else baseline
    gains = scores(model, X) - scores(model, np.broadcast_to(start, X.shape).astype("f4"))
    found = SaliencyNet(model, "x", "y").get_integrated_masks({"x": X}, 200, baseline=baseline, raw=True)
    expected = gains[np.arange(5), scores(model, X).argmax(1)]
    np.testing.assert_allclose(to_number(found["saliency"]).sum(1), expected, atol=1e-4)


def test_the_noise_follows_each_samples_range(framework):
    # The gradient of x * x / 2 is x, so the mean of its square is x * x plus the noise's variance.
    x = np.array([[0, 1], [0, 10]], "f4")
    net = SaliencyNet(model_of(framework, lambda x: (x * x / 2)[:, 0]), "x", "y")
    found = net.get_smoothed_masks({"x": x}, stdev_spread=0.5, nsamples=4000, raw=True)["saliency"]
    np.testing.assert_allclose(to_number(found)[:, 0], [0.25, 25], rtol=0.1)


def test_an_images_mask_has_one_channel_and_lies_between_0_and_1(framework):
    x = np.full((1, 20, 20, 3), 9, np.uint8)
    x = x.transpose(0, 3, 1, 2) if framework == "torch" else x
    pick = (lambda x: -x[:, 1, 4, 7]) if framework == "torch" else (lambda x: -x[:, 4, 7, 1])
    mask = to_number(SaliencyNet(model_of(framework, pick), "x", "y").get_masks({"x": x})["saliency"])
    assert mask.shape == ((1, 1, 20, 20) if framework == "torch" else (1, 20, 20, 1))
    assert mask.squeeze()[4, 7] == mask.sum() == 1


def test_each_input_gets_a_mask_under_each_output(framework):
    model = model_of(framework, lambda x: [2 * x[0][:, 0] + 3 * x[1][:, 0], 5 * x[1][:, 0]])
    batch = {"a": X[:1, :1], "b": X[:1, :1]}
    found = SaliencyNet(model, ["a", "b"], ["p", "q"], "s").get_masks(batch, raw=True)
    masks = {key: to_number(value).item() for key, value in found.items() if key.startswith("s")}
    assert masks == {"s_a_p": 2, "s_b_p": 3, "s_a_q": 0, "s_b_q": 5}
    paired = SaliencyNet(model, ["a", "b"], ["p", "q"], ["one", "two"]).get_masks(batch, raw=True)
    assert [to_number(paired[key]).item() for key in ("one", "two")] == [2, 5]


def test_it_leaves_no_mark(framework):
    model, x = mlp(framework, norm=True, dropout=0.5), X.copy()

    def state():
        generators = [value.tolist() for value in get_framework(framework).rng_state().values()]
        host = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return weights(model).tolist(), generators, host, getattr(model, "training", None), x.tolist()

    before, net = state(), SaliencyNet(model, "x", "y")
    first, second = (net.get_smoothed_masks({"x": x}, nsamples=2, nintegration=2)["saliency"] for _ in range(2))
    assert state() == before
    np.testing.assert_array_equal(first, second)


def test_mistakes_are_explained(framework):
    model = native_mlp(framework)
    with pytest.raises(GraphError, match="lacks the model input 'image'. Did you mean 'images'"):
        SaliencyNet(model, "image", "y").get_masks({"images": X})
    with pytest.raises(GraphError, match="has 1 outputs"):
        SaliencyNet(model, "x", ["y", "z"]).get_masks({"x": X})
    with pytest.raises(DataError, match="Only floats"):
        SaliencyNet(model, "x", "y").get_masks({"x": X.astype(int)})
    with pytest.raises(GraphError, match="no gradient"):
        SaliencyNet(model_of(framework, get_framework(framework).detach), "x", "y").get_masks({"x": X})
    with pytest.raises(ValueError, match="one for each of their 1 pairs"):
        SaliencyNet(model, "x", "y", ["a", "b"])
