import subprocess
import sys

import keras
import numpy as np
import pytest
import torch

from fe.architecture import pytorch, tensorflow

WIDE = {"depth": 16, "widen_factor": 1, "dropout": 0.2, "classes": 4}
MODELS = {
    "LeNet": ((22, 26, 2), lambda shape: pytorch.LeNet(shape, 4), lambda shape: tensorflow.LeNet(shape, 4)),
    "ResNet9": ((16, 20, 2), lambda shape: pytorch.ResNet9(shape, 4), lambda shape: tensorflow.ResNet9(shape, 4)),
    "UNet": ((16, 32, 2), lambda shape: pytorch.UNet(shape, 3), lambda shape: tensorflow.UNet(shape, 3)),
    "AttentionUNet": ((16, 32, 2), pytorch.AttentionUNet, tensorflow.AttentionUNet),
    "WideResidualNetwork": (
        (12, 9, 3),
        lambda shape: pytorch.WideResidualNetwork(**WIDE),
        lambda shape: tensorflow.WideResidualNetwork(shape, **WIDE),
    ),
}


def weighted_in_call_order(module, x):
    called = []
    leaves = [leaf for leaf in module.modules() if list(leaf.parameters(recurse=False))]
    hooks = [leaf.register_forward_hook(lambda leaf, *_: called.append(leaf)) for leaf in leaves]
    module(x)
    for hook in hooks:
        hook.remove()
    assert set(called) == set(leaves)
    return called


def copy_weights(sources, targets):
    for source, target in zip(sources, targets, strict=True):
        if isinstance(source, torch.nn.BatchNorm2d):
            assert (target.momentum, target.epsilon) == pytest.approx((1 - source.momentum, source.eps))
            for values in (source.weight, source.running_var):
                values.uniform_(0.8, 1.2)
            for values in (source.bias, source.running_mean):
                values.uniform_(-0.2, 0.2)
        kernel, *rest = (value.numpy() for value in source.state_dict().values() if value.ndim)
        if kernel.ndim == 2 and isinstance(before := target.input._keras_history.operation, keras.layers.Flatten):
            height, width, channels = before.input.shape[1:]  # torch flattens with the channels first.
            kernel = kernel.reshape(-1, channels, height, width).transpose(0, 2, 3, 1).reshape(kernel.shape)
        target.set_weights([kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T, *rest])


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_both_frameworks_compute_the_same(name, monkeypatch, tmp_path):
    (height, width, channels), make_torch, make_keras = MODELS[name]
    torch.manual_seed(0)
    x, module = torch.randn(2, channels, height, width), make_torch((channels, height, width)).eval()

    called, call = [], keras.Layer.__call__
    with monkeypatch.context() as patch:
        patch.setattr(keras.Layer, "__call__", lambda layer, *a, **k: called.append(layer) or call(layer, *a, **k))
        model = make_keras((height, width, channels))
    copy_weights(weighted_in_call_order(module, x), [layer for layer in dict.fromkeys(called) if layer.weights])
    if name != "UNet":  # AttentionUNet holds the same layers, and each file takes seconds.
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
        (tmp_path / "model.keras").unlink()

    expected = module(x)
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    np.testing.assert_allclose(model(x.movedim(1, -1).numpy()), expected.movedim(1, -1), atol=2e-5)
    module, x = module.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    np.testing.assert_allclose(module(x), expected, atol=2e-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert module(x[:1]).dtype == torch.float32


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"UNet"}))
def test_keras_outputs_stay_float32_under_a_mixed_policy(name):
    shape, _, make = MODELS[name]
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = make(shape)
    finally:
        keras.config.set_dtype_policy("float32")
    assert (model.layers[1].compute_dtype, model.outputs[0].dtype) == ("float16", "float32")


def test_torch_weights_have_the_documented_names_and_sizes():
    with torch.device("meta"):
        lenet, resnet, unet = (kind().state_dict() for kind in (pytorch.LeNet, pytorch.ResNet9, pytorch.UNet))
        wide = pytorch.WideResidualNetwork()
    assert {key.split(".")[0] for key in lenet} == {"conv1", "conv2", "conv3", "fc1", "fc2"}
    assert lenet["fc1.weight"].shape == (64, 576)
    assert {"conv0_bn.running_mean", "residual2.conv2_bn.weight", "fc1.bias"} < set(resnet)
    assert {"enc4.layers.2.bias", "bottle_neck.layers.5.bias", "dec2.layers.5.bias", "dec1.4.bias"} < set(unet)
    assert round(sum(weight.numel() for weight in wide.parameters()), -5) == 36_500_000  # As published for WRN-28-10.


@pytest.mark.parametrize("name", ["ResNet9", "UNet", "AttentionUNet"])
def test_width_scales_every_layer_alike_on_both_frameworks(name):
    def sizes(module):
        return [conv.out_channels for conv in module.modules() if isinstance(conv, torch.nn.Conv2d)]

    with torch.device("meta"):
        full = getattr(pytorch, name)((1, 16, 16))
    narrow, model = getattr(pytorch, name)((1, 16, 16), width=4), getattr(tensorflow, name)((16, 16, 1), width=4)
    assert sizes(narrow) == [max(size // 16, 1) for size in sizes(full)]
    assert sum(p.numel() for p in narrow.parameters()) == sum(np.prod(w.shape) for w in model.trainable_weights)
    assert narrow(torch.zeros(2, 1, 16, 16)).numel() == model(np.zeros((2, 16, 16, 1))).numpy().size
    for package in (pytorch, tensorflow):
        with pytest.raises(ValueError, match="width"):
            getattr(package, name)(width=0)


def test_a_wide_network_can_return_logits():
    logits = pytorch.WideResidualNetwork(10, 3, 1, activation=None, in_channels=1).eval()
    for activation, apply in (("softmax", torch.nn.Softmax(1)), ("sigmoid", torch.sigmoid)):
        module = pytorch.WideResidualNetwork(10, 3, 1, activation=activation, in_channels=1).eval()
        module.load_state_dict(logits.state_dict())
        torch.testing.assert_close(module(x := torch.randn(2, 1, 8, 8)), apply(logits(x)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pytorch.LeNet((28, 28, 1)), r"\(channels, height, width\) on torch.*at least 18"),
        (lambda: tensorflow.LeNet((1, 28, 28)), r"\(height, width, channels\) on TensorFlow"),
        (lambda: pytorch.ResNet9((32, 32)), "without the batch size"),
        (lambda: tensorflow.UNet((40, 32, 1)), "multiples of 16"),
        (lambda: pytorch.WideResidualNetwork(depth=20), r"6n \+ 4"),
    ],
)
def test_sizes_that_cannot_work_are_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_missing_framework_gives_the_command_that_installs_it():
    script = """
import sys, importlib, fe.architecture, fe.layers
assert not {"torch", "tensorflow", "keras"} & set(sys.modules)
sys.modules.update(torch=None, tensorflow=None)
for package in (fe.architecture, fe.layers):
    for name in ("pytorch", "tensorflow"):
        try:
            getattr(package, name)
        except ModuleNotFoundError as error:
            print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count('pip install ".[torch]"') == printed.count('pip install ".[tensorflow]"') == 2
