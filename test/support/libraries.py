"""Run one function of tensors on NumPy, torch, eager TensorFlow or a TensorFlow graph, and take its gradient."""

import numpy as np
import tensorflow as tf
import torch

from fe._core.nest import map_leaves

DIFFERENTIABLE = ["torch", "tf", "graph"]
LIBRARIES = ["numpy", *DIFFERENTIABLE]

_MAKERS = {"numpy": np.array, "torch": torch.tensor, "tf": tf.constant, "graph": tf.constant}


def tensor(library, array):
    return _MAKERS[library](np.asarray(array))


def array(value):
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def run(library, fn, *arrays):
    """`fn` of `arrays`, as NumPy. The graph has no autograph, and does not know the size of any first axis."""
    tensors = [tensor(library, item) for item in arrays]
    if library == "graph":
        specs = [tf.TensorSpec([None, *item.shape[1:]][: item.ndim], item.dtype) for item in tensors]
        fn = tf.function(fn, input_signature=specs, autograph=False)
    kinds = {"numpy": np.ndarray | np.generic, "torch": torch.Tensor}.get(library, tf.Tensor)

    def checked(value):
        assert isinstance(value, kinds), f"{library} gave a {type(value)}"
        return array(value)

    return map_leaves(checked, fn(*tensors))


def value_and_gradient(library, fn, *arrays):
    """`fn` of `arrays`, and the gradient of its sum with respect to the first."""

    def on_torch(x, *rest):
        value = fn(x.requires_grad_(), *rest)
        return value, torch.autograd.grad(value.sum(), x)[0]

    def on_tensorflow(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = fn(x, *rest)
        return value, tf.convert_to_tensor(tape.gradient(value, x))

    return run(library, on_torch if library == "torch" else on_tensorflow, *arrays)


def native_layout(library, channels_last):
    """A channels-last batch in the layout of `library`."""
    return np.moveaxis(channels_last, -1, 1).copy() if library == "torch" else channels_last


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(actual, expected, tolerance=1e-5):
    """Equal shapes, and values within `tolerance`."""
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
