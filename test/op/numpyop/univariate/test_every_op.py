"""What holds for every univariate op."""

import inspect

import cloudpickle
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from univariate_tools import IMAGE_OPS, OTHER_OPS, apply, assert_near, lookup, picture, seeded

from fe._core.errors import DataError, GraphError
from fe.op.numpyop import univariate
from fe.op.numpyop.univariate._image import ImageOp

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

PIXEL_OPS = [name for name in IMAGE_OPS if issubclass(getattr(univariate, name), ImageOp)] + [
    "Equalize",
    "InvertImg",
    "RUA",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("images")
    for seed, suffix in enumerate(["png", "jpg", "bmp"]):
        cv2.imwrite(str(path / f"image.{suffix}"), picture(seed=seed))
    return path


def test_the_tables_cover_every_op():
    assert sorted([*IMAGE_OPS, *OTHER_OPS]) == sorted(univariate.__all__)


@pytest.mark.parametrize("name", univariate.__all__)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 4),
    size=st.tuples(st.integers(9, 20), st.integers(9, 20)),
    dtype=st.sampled_from(["uint8", "float32", "float64"]),
    vary=st.booleans(),
)
def test_a_batch_equals_its_samples_and_keys_share_draws_and_inputs_are_kept(
    name, folder, seed, count, size, dtype, vary
):
    kind, arguments = lookup(name)
    if name in OTHER_OPS:
        batch = OTHER_OPS[name][1](np.random.default_rng(seed), count, folder)
    else:
        batch = np.stack([picture(*size, seed + index) for index in range(count)])
        batch = batch if dtype == "uint8" else (batch / 255).astype(dtype)
        if vary and name != "RandomRain" and (others := list(IMAGE_OPS[name][1].items())):
            arguments = arguments | dict([others[seed % len(others)]])
    before, positions = batch.copy(), range(seed, seed + count)
    op = kind(inputs=["a", "b"], outputs=["c", "d"], **arguments)
    first, second = op.forward_batch([batch, batch], seeded(*positions))
    singles = [op.forward([sample, sample], seeded(at))[0] for sample, at in zip(batch, positions, strict=True)]
    np.testing.assert_array_equal(first, np.stack(singles), strict=True)
    np.testing.assert_array_equal(first, second, strict=True)
    np.testing.assert_array_equal(batch, before, strict=True)


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_every_argument_has_an_effect(name):
    kind, arguments = lookup(name)
    others = IMAGE_OPS[name][1]
    assert set(inspect.signature(kind.__init__).parameters) - set(others) <= {
        "self",
        "inputs",
        "outputs",
        "mode",
        "ds_id",
        "mask_params",
    }
    batch = np.stack([picture()] * 6)

    def result(**changes):
        op = kind(inputs="x", outputs="x", **arguments | changes)
        return cloudpickle.loads(cloudpickle.dumps(op)).forward_batch([batch], seeded(*range(6)))[0]

    usual = result()
    assert name == "ToArray" or not np.array_equal(usual, batch)
    assert [key for key, value in others.items() if np.array_equal(result(**{key: value}), usual)] == []


@pytest.mark.parametrize("name", PIXEL_OPS)
def test_an_image_keeps_its_shape_and_type_and_looks_alike_in_each_type(name):
    kind, arguments = lookup(name)
    image = picture()
    expected = apply(kind, image, **arguments)
    for other, white in [(image.astype(np.uint16) * 257, 65535), (image / 255, 1), (np.float32(image / 255), 1)]:
        result = apply(kind, other, **arguments)
        assert (result.shape, result.dtype) == (other.shape, other.dtype)
        assert np.abs(result / white * 255 - expected).mean() < 3


@pytest.mark.parametrize("name", PIXEL_OPS)
@pytest.mark.parametrize("shape", [(12, 14), (12, 14, 1), (12, 14, 4), (12, 14, 7), (7, 1, 3)])
def test_other_channel_counts_work_or_are_explained(name, shape):
    kind, arguments = lookup(name)
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    try:
        assert apply(kind, image, **arguments).shape == shape
    except DataError as error:
        assert shape[-1] != 3
        assert "(height, width, " in str(error)


@pytest.mark.parametrize("name", univariate.__all__)
def test_each_input_needs_an_output(name):
    kind, arguments = lookup(name)
    with pytest.raises(GraphError, match="one output for each"):
        kind(inputs=["a", "b"], outputs="c", **arguments)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("cat.png", "ReadImage"),
        (np.zeros((3, 8, 8), np.uint8), "ChannelTranspose"),
        (picture() - 100.0, "before Normalize"),
        (picture().astype(int), "ToArray"),
    ],
)
def test_what_is_not_an_image_is_explained(value, message):
    with pytest.raises(DataError, match=message):
        apply(univariate.ColorJitter, value)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Blur", {"blur_limit": (4, 4)}, "odd"),
        ("Blur", {"beta_limit": 2}, "advanced=True"),
        ("ChannelTranspose", {"axes": (0, 0, 1)}, "once"),
        ("CoarseDropout", {"min_height": 0.1}, "both be whole"),
        ("CoarseDropout", {"min_holes": 9}, "low to high"),
        ("CoarseDropout", {"fill_value": -1}, "uint8"),
        ("ChannelDropout", {"channel_drop_range": (1, 3)}, "fill all"),
        ("ColorJitter", {"hue": 0.6}, "hue"),
        ("Equalize", {"mask_params": "y"}, "function"),
        ("Equalize", {"mask": np.ones((2, 2))}, r"\(32, 40\)"),
        ("FDA", {"reference_images": ["a.png"]}, "read_fn"),
        ("GaussianBlur", {"blur_limit": 0}, "both be 0"),
        ("Normalize", {"std": 0}, "above 0"),
        ("Normalize", {"mean": (1, 2)}, "one for each channel"),
        ("Normalize", {"mean": (1, 2), "std": 1}, "last axis"),
        ("RandomRain", {"drop_length": 32}, "height"),
        ("Reshape", {"shape": 7}, "no batch axis"),
        ("ExpandDims", {"axis": 4}, "from -4 to 3"),
    ],
)
def test_bad_arguments_are_explained(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        apply(lookup(name)[0], picture(), **arguments)


def test_an_op_called_directly_follows_numpys_seed():
    op, image = univariate.GaussianNoise("x", "x"), picture()
    np.random.seed(1)
    first, second = (op.forward([image], {})[0] for _ in range(2))
    np.random.seed(1)
    assert_near(op.forward([image], {})[0], first)
    assert (first != second).any()
