import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import DIFFERENTIABLE, LIBRARIES, array, close, native_layout, normal, run, tensor, value_and_gradient

from fe import backend as B
from fe.backend._dispatch import get_framework

X = normal(4, 3, 5)
M = normal(4, 3, seed=1)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)
WHOLE = np.array([[3, -2, 0], [7, 1, -5]], np.int32)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

CASES = {
    "abs": (B.abs, [X], np.abs(X)),
    "abs of unsigned": (B.abs, [PIXELS], PIXELS),
    "sign": (B.sign, [WHOLE], np.sign(WHOLE)),
    "exp": (B.exp, [X], np.exp(X)),
    "exp of integers": (B.exp, [WHOLE], np.exp(WHOLE).astype("f")),
    "sqrt": (B.tensor_sqrt, [PIXELS], np.sqrt(PIXELS.astype("f"))),
    "round": (B.tensor_round, [np.float32([0.5, 1.5, -2.5, 2.6])], np.float32([0, 2, -2, 3])),
    "pow": (lambda x: B.pow(x, 2), [WHOLE], WHOLE**2),
    "negative pow": (lambda x: B.pow(x, -1), [WHOLE + 9], 1 / (WHOLE + 9).astype("f")),
    "tensor_pow": (B.tensor_pow, [np.abs(X), X], np.abs(X) ** X),
    "maximum": (B.maximum, [X, -X], np.abs(X)),
    "maximum with a number": (lambda x: B.maximum(0.5, x), [WHOLE], np.maximum(WHOLE, 0.5).astype("f")),
    "maximum of two dtypes": (B.maximum, [WHOLE, M[:2]], np.maximum(WHOLE, M[:2]).astype("f")),
    "clip": (lambda x: B.clip_by_value(x, 0, 0.5), [X], np.clip(X, 0, 0.5)),
    "clip above only": (lambda x: B.clip_by_value(x, max_value=0), [WHOLE], np.minimum(WHOLE, 0)),
    "clip beyond the dtype": (lambda x: B.clip_by_value(x, 9, 300), [PIXELS], np.maximum(PIXELS, 9).astype("int64")),
    "where": (lambda x: B.where(x > 0, x, 0), [X], np.maximum(X, 0)),
    "where of numbers": (lambda x: B.where(x > 0, np.float32(1), 0), [X], (X > 0).astype("f")),
    "check_nan": (B.check_nan, [X], np.False_),
    "check_nan finds inf": (B.check_nan, [np.float32([1, np.inf])], np.True_),
    "check_nan finds nan": (B.check_nan, [np.float32([np.nan, 1])], np.True_),
    "sum": (lambda x: B.reduce_sum(x, [0, -1], True), [X], X.sum((0, 2), keepdims=True)),
    "sum of bytes": (B.reduce_sum, [PIXELS], PIXELS.sum(dtype="int64")),
    "sum over no axis": (lambda x: B.reduce_sum(x, []), [X], X),
    "mean": (B.reduce_mean, [WHOLE], np.float32(4 / 6)),
    "mean keeping axes": (lambda x: B.reduce_mean(x, keepdims=True), [X], X.mean(keepdims=True)),
    "mean of a list": (lambda x: B.reduce_mean([x, 3 * x], 0), [X], 2 * X),
    "max": (lambda x: B.reduce_max(x, 1), [X], X.max(1)),
    "max of booleans": (lambda x: B.reduce_max(x > 1, 1), [X], (X > 1).any(1)),
    "min": (lambda x: B.reduce_min(x, (0, 1)), [X], X.min((0, 1))),
    "std": (lambda x: B.reduce_std(x, 0), [X], X.std(0)),
    "argmax": (lambda x: B.argmax(x, -1), [X], X.argmax(-1)),
    "percentile": (lambda x: B.percentile(x, 66), [X], np.percentile(X, 66, method="lower", keepdims=True)),
    "percentiles": (
        lambda x: B.percentile(x, [0, 30, 100], [0, 2], False),
        [X],
        np.percentile(X, [0, 30, 100], (0, 2), method="lower"),
    ),
    "zscore": (B.zscore, [X], scipy.stats.zscore(X, None)),
    "zscore of a constant": (B.zscore, [np.full(3, 2)], np.zeros(3, "f")),
    "matmul": (B.matmul, [M, X], M @ X),
    "matmul of vectors": (B.matmul, [M[0], M[1]], M[0] @ M[1]),
    "matmul by a vector": (B.matmul, [M, M[1]], M @ M[1]),
    "iwd": (B.iwd, [np.float32([[0, 1, 1], [1, 2, 4]])], np.float32([[0.95, 0.025, 0.025], [4 / 7, 2 / 7, 1 / 7]])),
    "iwd with a power": (lambda x: B.iwd(x, 2, 0.8, 3), [np.float32([[0, 3]])], np.float32([[0.8, 0.2]])),
    "reshape": (lambda x: B.reshape(x, (-1, 15)), [X], X.reshape(4, 15)),
    "reshape to get_shape": (lambda x: B.reshape(x, [B.get_shape(x)[0], -1]), [X], X.reshape(4, 15)),
    "permute": (lambda x: B.permute(x, [-1, 0, 1]), [X], X.transpose(2, 0, 1)),
    "transpose": (B.transpose, [M], M.T),
    "expand_dims": (B.expand_dims, [M], M[:, None]),
    "squeeze": (B.squeeze, [M[:, None, :1]], M[:, 0]),
    "squeeze nothing": (B.squeeze, [M], M),
    "flip": (lambda x: B.flip(x, [0, -1]), [X], X[::-1, :, ::-1]),
    "roll": (lambda x: B.roll(x, [1, -2], [0, 2]), [X], np.roll(X, (1, -2), (0, 2))),
    "roll by one shift": (lambda x: B.roll(x, 1, [0, 1]), [X], np.roll(X, 1, (0, 1))),
    "concat": (lambda a, b: B.concat([a, b]), [M, WHOLE], np.concatenate([M, WHOLE], dtype="f")),
    "gather": (B.gather, [X, np.int32([3, -4, -1])], X[[3, 0, 3]]),
    "gather by a list": (lambda x: B.gather(x, [[1], [0]]), [X], X[[1, 0]]),
    "gather_from_batch": (B.gather_from_batch, [X, np.uint8([[2], [0], [1], [2]])], X[range(4), [2, 0, 1, 2]]),
    "gather several": (B.gather_from_batch, [M, np.array([[0, -1]] * 4)], M[:, [0, 2]]),
    "zeros_like": (lambda x: B.zeros_like(x, "uint8"), [X], np.zeros(X.shape, "uint8")),
    "ones_like": (B.ones_like, [WHOLE], np.ones_like(WHOLE)),
    "cast": (lambda x: B.cast(x, "int32"), [X * 3], (X * 3).astype("int32")),
    "cast like a tensor": (B.cast, [WHOLE, M], WHOLE.astype("f")),
    "convert_tensor_precision": (B.convert_tensor_precision, [WHOLE], WHOLE.astype("f")),
    "normalize": (B.normalize, [PIXELS], (PIXELS / np.float32(255) - MEAN) / STD),
    "normalize channels first": (
        B.normalize,
        [PIXELS.transpose(0, 3, 1, 2)],
        ((PIXELS / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2),
    ),
    "normalize by numbers": (lambda x: B.normalize(x, 0.5, 2, 1), [X], (X - 0.5) / 2),
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
def test_matches_numpy_in_value_shape_and_dtype(case, library):
    fn, inputs, expected = CASES[case]
    result = run(library, fn, *inputs)
    assert result.dtype == expected.dtype
    close(result, expected)


REFUSED = {
    "an axis out of range": (lambda x: B.reduce_sum(x, 3), "axes -3 to 2"),
    "an axis twice": (lambda x: B.flip(x, [2, -1]), "once each"),
    "squeezing a wide axis": (lambda x: B.squeeze(x, 1), "size 1"),
    "a short permutation": (lambda x: B.permute(x, [1, 0]), "each axis"),
    "transposing a cube": (B.transpose, "Use permute"),
    "too many shifts": (lambda x: B.roll(x, [1, 2], 0), "one for each axis"),
    "bounds the wrong way round": (lambda x: B.clip_by_value(x, 1, 0), "Swap"),
    "a percentile above 100": (lambda x: B.percentile(x, 101), "between 0 and 100"),
    "indices for too few samples": (lambda x: B.gather_from_batch(x, [0]), "for each sample"),
    "a mask as indices": (lambda x: B.gather(x, x[:, 0, 0] > 0), "booleans"),
    "a misspelt dtype": (lambda x: B.cast(x, "flaot32"), "Did you mean 'float32'"),
    "random integers": (lambda x: B.random_normal_like(x, dtype="int32"), "dtype of random values"),
    "statistics for other channels": (lambda x: B.normalize(x, [0, 0], 1), "for 2 channels"),
    "a flat volume": (lambda x: B.resize_3d(x, (2, 2, 2)), "5 axes"),
    "nothing to join": (lambda x: B.concat([]), "empty"),
}


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize("case", REFUSED)
def test_bad_arguments_are_explained(case, library):
    fn, message = REFUSED[case]
    with pytest.raises((ValueError, TypeError), match=message):
        fn(tensor(library, X))


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize("index", [4, -5, -8])
def test_gather_refuses_an_index_out_of_range(library, index):
    with pytest.raises((IndexError, RuntimeError, tf.errors.InvalidArgumentError)):
        B.gather(tensor(library, X), [index])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11)])
def test_lambertw_matches_scipy(library, dtype, tolerance):
    x = np.concatenate([np.linspace(-0.367, 3, 200), np.logspace(-8, 30, 50), [0]]).astype(dtype)
    close(run(library, B.lambertw, x), scipy.special.lambertw(x.astype("d")).real, tolerance)
    close(run(library, B.lambertw, np.array([-1 / np.e, -5], dtype)), [-1, -1], 1e-3)


@pytest.mark.parametrize("library", DIFFERENTIABLE)
def test_gradients_are_right_at_awkward_points(library):
    x = np.float32([-0.3, 0, 1, 50])
    w = scipy.special.lambertw(x).real
    close(value_and_gradient(library, B.lambertw, x)[1], np.exp(-w) / (1 + w))
    close(value_and_gradient(library, B.lambertw, np.float32([-1]))[1], [0])
    close(value_and_gradient(library, B.reduce_std, np.ones(3, "f"))[1], np.zeros(3))
    close(value_and_gradient(library, lambda x: B.clip_by_value(x, 0, 1), x)[1], [0, 1, 1, 0])
    close(value_and_gradient(library, lambda x: B.reduce_sum([x[0], 2 * x[1]]), x)[1], [1, 2, 0, 0])


@given(st.lists(st.integers(-99, 99), min_size=1, max_size=30), st.integers(0, 100), st.sampled_from(LIBRARIES[:3]))
def test_percentile_is_numpys_lower(values, q, library):
    assert run(library, lambda x: B.percentile(x, q, keepdims=False), values) == np.percentile(
        values, q, method="lower"
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("mode", ["nearest", "area"])
def test_resize_3d_matches_torch(library, mode):
    volumes = normal(2, 4, 7, 3, 2)
    expected = torch.nn.functional.interpolate(torch.tensor(native_layout("torch", volumes)), (2, 3, 5), mode=mode)
    result = run(library, lambda x: B.resize_3d(x, (2, 3, 5), mode), native_layout(library, volumes))
    close(result, native_layout(library, expected.movedim(1, -1).numpy()))


@pytest.mark.parametrize("library", LIBRARIES[:3])
def test_image_dims_follow_the_librarys_layout(library):
    images = tensor(library, native_layout(library, PIXELS))
    assert B.get_image_dims(images) == B.get_image_dims(images[0]) == (3, 4, 5)


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16, tf.float16])
def test_any_name_of_a_dtype_works_on_any_library(library, dtype):
    assert B.to_type(B.cast({"x": [tensor(library, X)]}, dtype)) == {"x": ["float16"]}


@pytest.mark.parametrize("source", LIBRARIES[:3])
@pytest.mark.parametrize(("target", "kind"), [("np", np.ndarray), ("torch", torch.Tensor), ("tf", tf.Tensor)])
def test_to_tensor_keeps_nesting_values_and_dtypes(source, target, kind):
    result = B.to_tensor({"a": (tensor(source, PIXELS), X[::-1]), "name": "cat", "none": None}, target)
    assert (result["name"], result["none"], type(result["a"])) == ("cat", None, tuple)
    assert all(isinstance(item, kind) for item in result["a"])
    assert B.to_type(result["a"]) == ("uint8", "float32")
    close(result["a"][1], X[::-1])


def test_only_torch_shares_memory():
    assert B.to_tensor(X.copy(), "torch", shared_memory=True).is_shared()
    with pytest.raises(ValueError, match="Only torch"):
        B.to_tensor(X, "tf", shared_memory=True)


def test_to_shape():
    data = {"x": torch.ones(2, 3), "y": [tf.ones(4), 1.0]}
    assert B.to_shape(data) == {"x": (2, 3), "y": [(4,), ()]}
    assert B.to_shape(X, add_batch=True) == (None, 4, 3, 5)
    assert B.to_shape(X, exact_shape=False) == (None, None, None)


def test_precision_follows_the_frameworks_own_setting():
    with torch.autocast("cpu", torch.bfloat16):
        assert B.convert_tensor_precision(torch.ones(2)).dtype == torch.bfloat16
    keras.config.set_dtype_policy("mixed_float16")
    try:
        assert B.convert_tensor_precision(tf.ones(2)).dtype == tf.float16
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("library", LIBRARIES)
def test_random_values_have_the_distribution_asked_for(library):
    like = np.zeros((100, 100), "uint8")
    gaussian = run(library, lambda x: B.random_normal_like(x, 3, 2), like)
    flat = run(library, lambda x: B.random_uniform_like(x, -1, 5, "float64"), like)
    assert (gaussian.dtype, flat.dtype, flat.shape) == ("float32", "float64", like.shape)
    assert scipy.stats.kstest(gaussian.ravel(), "norm", (3, 2)).statistic < 0.04
    assert scipy.stats.kstest(flat.ravel(), "uniform", (-1, 6)).statistic < 0.04


def test_random_values_come_from_state_that_can_be_saved(framework):
    def draw():
        return B.random_normal_like(tensor(framework, M))

    draw = tf.function(draw, autograph=False) if framework == "tf" else draw
    saved = get_framework(framework).rng_state()
    first, second = array(draw()), array(draw())
    get_framework(framework).set_rng_state(saved)
    assert (array(draw()) == first).all()
    assert (first != second).all()
