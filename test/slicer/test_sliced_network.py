import numpy as np
import pytest
from tiny import Hook, batches, dataset, estimator, mlp, regression, weights

import fe
from fe.dataset import NumpyDataset
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp
from fe.slicer import MeanUnslicer, SlidingSlicer
from fe.util import to_number


def convolution(framework, kernel):
    if framework == "torch":
        import torch

        return fe.build(lambda: torch.nn.Conv2d(2, 3, kernel, padding="same"), None)
    import keras

    layers = [keras.Input((None, None, 2)), keras.layers.Conv2D(3, kernel, padding="same")]
    return fe.build(lambda: keras.Sequential(layers), None)


def layout(framework, n, height, width, channels):
    return (n, channels, height, width) if framework == "torch" else (n, height, width, channels)


def images(framework, *shape):
    return np.random.default_rng(0).random(layout(framework, *shape), np.float32)


def infer(model, x, slicers=None):
    network = fe.Network([ModelOp(model, "x", "y_pred")], slicers=slicers)
    return to_number(network.transform({"x": x}, "infer")["y_pred"])


@pytest.mark.parametrize("pad_mode", ["partial", "mirror"])
def test_a_pointwise_model_gives_what_a_whole_pass_does(framework, pad_mode):
    model, x = convolution(framework, 1), images(framework, 2, 13, 10, 2)
    window, strides = layout(framework, 1, 8, 8, -1), layout(framework, 1, 4, 6, -1)
    slicer = SlidingSlicer(window, strides, pad_mode, slice="x", unslice="y_pred")
    np.testing.assert_allclose(infer(model, x, slicer), infer(model, x), atol=1e-6)


def test_a_wider_kernel_differs_from_a_whole_pass_only_at_the_seam(framework):
    model, x = convolution(framework, 3), images(framework, 1, 4, 16, 2)
    slicer = SlidingSlicer(layout(framework, -1, -1, 8, -1), slice="x", unslice="y_pred")
    differs = np.abs(infer(model, x, slicer) - infer(model, x)) > 1e-5
    assert set(np.nonzero(differs)[3 if framework == "torch" else 2]) == {7, 8}


def test_an_estimator_averages_the_loss_and_hands_traces_whole_values(framework):
    model, x, y = convolution(framework, 1), images(framework, 4, 8, 8, 2), images(framework, 4, 8, 8, 3)
    slicers = [SlidingSlicer(layout(framework, -1, 4, 4, -1), slice=["x", "y"], unslice="y_pred"), MeanUnslicer("mse")]
    network = fe.Network([ModelOp(model, "x", "y_pred"), MeanSquaredError(("y_pred", "y"), "mse")], slicers=slicers)
    seen = {}
    keep = Hook(["x", "y_pred"], on_batch_end=lambda _, data: seen.update({key: data[key] for key in ("x", "y_pred")}))
    pipeline = fe.Pipeline(test_data=NumpyDataset({"x": x, "y": y}), batch_size=4)
    history = fe.Estimator(pipeline, network, 1, traces=keep).test(verbose=0).history
    whole = infer(model, x)
    np.testing.assert_array_equal(seen["x"], x)
    np.testing.assert_allclose(seen["y_pred"], whole, atol=1e-6)
    assert history["test"]["mse"][0] == pytest.approx(((whole - y) ** 2).mean(), rel=1e-5)


def test_in_training_each_piece_is_its_own_update(framework):
    rows, sliced, plain = batches(4), mlp(framework), mlp(framework)
    slicers = [SlidingSlicer((4, -1), slice=["x", "y"], unslice=None), MeanUnslicer("mse")]
    pipeline = fe.Pipeline(dataset(rows), batch_size=8, shuffle=False)
    fe.Estimator(pipeline, fe.Network(regression(sliced), slicers=slicers), 1).fit(verbose=0)
    estimator(regression(plain), rows).fit(verbose=0)
    np.testing.assert_allclose(weights(sliced), weights(plain), atol=1e-6)


def test_a_key_that_a_trace_reads_and_no_slicer_joins_is_refused():
    network = fe.Network(regression(mlp("torch")), slicers=SlidingSlicer((4, -1), slice=["x", "y"]))
    pipeline = fe.Pipeline(dataset(batches(4)), batch_size=8)
    with pytest.raises(fe.GraphError, match="'y_pred' is needed.*no slicer joins"):
        fe.Estimator(pipeline, network, 1, traces=Hook("y_pred")).fit(verbose=0)
