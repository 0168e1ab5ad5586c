import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from fe.layers import pytorch, tensorflow
from fe.layers._hadamard import hadamard_codes

IMAGES = np.random.default_rng(0).normal(3, 2, (2, 6, 7, 3)).astype(np.float32)


def on_torch(module, images):
    return module(torch.from_numpy(images).movedim(-1, 1)).movedim(1, -1).detach().numpy()


@pytest.mark.parametrize("cropping", [0, 1, (2, 1), ((0, 2), (3, 0))])
def test_cropping_matches_keras(cropping):
    expected = keras.layers.Cropping2D(cropping)(IMAGES)
    np.testing.assert_array_equal(on_torch(pytorch.Cropping2D(cropping), IMAGES), expected)


@pytest.mark.parametrize(("padding", "sides"), [(2, 2), ((1, 3), (3, 3, 1, 1)), (((0, 1), (2, 3)), (2, 3, 0, 1))])
def test_reflection_padding_matches_torch(padding, sides):
    layer, expected = tensorflow.ReflectionPadding2D(padding), on_torch(torch.nn.ReflectionPad2d(sides), IMAGES)
    np.testing.assert_array_equal(layer(IMAGES), expected)
    assert layer.compute_output_shape(IMAGES.shape) == expected.shape


@pytest.mark.parametrize(("policy", "atol"), [("float32", 1e-5), ("mixed_float16", 1e-2)])
def test_instance_normalization_matches_torch(policy, atol):
    module, layer = torch.nn.InstanceNorm2d(3, affine=True), tensorflow.InstanceNormalization(dtype=policy)
    layer.build(IMAGES.shape)
    layer.set_weights([torch.nn.init.normal_(weight).detach().numpy() for weight in module.parameters()])
    images = IMAGES * 300  # Their squares overflow float16.
    np.testing.assert_allclose(layer(images), on_torch(module, images), atol=atol)


@pytest.mark.parametrize(("sizes", "power"), [([5], 1.0), ([4, 2, 3], 2.5)])
def test_hadamard_code_is_the_same_on_both_frameworks(sizes, power):
    inputs = [torch.randn(4, size, requires_grad=True) for size in sizes]
    module, layer = pytorch.HadamardCode(sizes, 5, 16, power=power), tensorflow.HadamardCode(5, 16, power=power)
    layer.build([tuple(x.shape) for x in inputs])
    layer.set_weights([weight.detach().numpy().T for weight in module.parameters()])
    expected = module(inputs)
    expected[:, 0].sum().backward()
    variables = [tf.Variable(x.detach().numpy()) for x in inputs]
    with tf.GradientTape() as tape:
        found = layer([tf.identity(x) for x in variables])
        first = found[:, 0]
    np.testing.assert_allclose(found, expected.detach(), atol=1e-6)
    np.testing.assert_allclose(tape.gradient(first, variables[0]), inputs[0].grad, atol=1e-6)
    assert inputs[0].grad.any()


@pytest.mark.parametrize(("classes", "length", "max_prob", "power"), [(2, None, 0.95, 1), (10, 64, 0.8, 3)])
@torch.no_grad()
def test_a_perfect_code_gets_max_prob(classes, length, max_prob, power):
    codes = torch.from_numpy(hadamard_codes(classes, length))
    module = pytorch.HadamardCode(codes.shape[1], classes, length, max_prob, power)
    module.heads[0].weight.copy_(100 * torch.eye(codes.shape[1]))
    with torch.autocast("cpu", torch.bfloat16):
        probabilities = module(codes)
    assert probabilities.argmax(1).tolist() == list(range(classes))
    assert probabilities.max().item() == pytest.approx(max_prob, abs=1e-5)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)


def test_keras_layers_survive_saving_under_a_mixed_policy(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        image = keras.Input(IMAGES.shape[1:])
        x = tensorflow.InstanceNormalization(0.5)(tensorflow.ReflectionPadding2D((1, 2))(image))
        model = keras.Model(image, tensorflow.HadamardCode(3, 8, 0.9, 2.0)([x, image]))
    finally:
        keras.config.set_dtype_policy("float32")
    model.set_weights([np.random.default_rng(0).normal(0, 0.1, weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == 6
    assert loaded(IMAGES).dtype == tf.float32
    np.testing.assert_allclose(tf.function(loaded)(IMAGES), model(IMAGES), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: on_torch(pytorch.Cropping2D(3), IMAGES), "leaves nothing"),
        (lambda: pytorch.Cropping2D((1, 2, 3)), r"\(height, width\)"),
        (lambda: tensorflow.ReflectionPadding2D(6)(IMAGES), "smaller than the image"),
        (lambda: tensorflow.HadamardCode(4, max_prob=0.25), "max_prob"),
        (lambda: pytorch.HadamardCode([3, 3], 4)(torch.ones(1, 3)), "for 2 inputs"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
