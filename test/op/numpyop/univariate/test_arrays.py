"""The ops on shapes, ranges, labels and text, against arithmetic."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from univariate_tools import apply, assert_near, picture

from fe._core.errors import DataError
from fe.op._calibration import fit_calibrator
from fe.op.numpyop import univariate as ops


@given(arrays("i1", array_shapes(min_dims=0)), st.data())
def test_expand_dims_and_transpose_match_numpy(array, data):
    axis = data.draw(st.integers(-array.ndim - 1, array.ndim))
    assert_near(apply(ops.ExpandDims, array, axis=axis), np.expand_dims(array, axis))
    axes = data.draw(st.permutations(range(-array.ndim, 0)))
    moved = apply(ops.ChannelTranspose, array, axes=axes)
    assert_near(moved, array.transpose(axes))
    assert moved.flags.c_contiguous


def test_reshape_and_to_array():
    assert apply(ops.Reshape, np.arange(6), shape=(2, -1)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert apply(ops.Reshape, [4], shape=()).shape == ()
    np.testing.assert_array_equal(apply(ops.ToArray, ["1.5", "2"], dtype="f4"), np.float32([1.5, 2]), strict=True)


@given(st.sampled_from(["i1", "u1", "i4", "u2", "?"]).flatmap(lambda dtype: arrays(dtype, array_shapes())))
def test_minmax_never_overflows(array):
    exact = array.astype(float)
    result = apply(ops.Minmax, array, new_min=-1, new_max=3)
    assert result.dtype == np.float32
    assert_near(result, (exact - exact.min()) / max(np.ptp(exact), 1e-7) * 4 - 1, 1e-6)


@pytest.mark.parametrize("shape", [(50, 32, 32, 3), (2, 200, 210, 3), (4, 3), (2, 30000, 3)])
def test_normalize_and_minmax_follow_their_formulas_on_large_batches(shape):
    batch = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    result = ops.Normalize("x", "x").forward_batch([batch], {})[0]
    assert result.dtype == np.float32
    assert_near(result, (batch / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), 1e-6)
    assert_near(ops.Minmax("x", "x").forward_batch([batch], {})[0], [(x - x.min()) / np.ptp(x) for x in batch], 1e-6)


def test_normalize_with_one_mean_takes_any_shape_and_keeps_small_differences():
    assert apply(ops.Normalize, 1e9 + np.eye(2), mean=1e9, std=2, max_pixel_value=1).tolist() == [[0.5, 0], [0, 0.5]]


@given(st.sampled_from(["u1", "u2"]).flatmap(lambda dtype: arrays(dtype, 20)))
def test_from_float_undoes_to_float(array):
    unit = apply(ops.ToFloat, array)
    assert_near(unit, array / np.iinfo(array.dtype).max, 1e-7)
    np.testing.assert_array_equal(apply(ops.FromFloat, unit, dtype=array.dtype), array, strict=True)


def test_float_conversions_neither_wrap_nor_guess():
    assert apply(ops.FromFloat, [-0.1, 1.1], dtype="uint8").tolist() == [0, 255]
    with pytest.raises(DataError, match="max_value"):
        apply(ops.ToFloat, picture().astype(int))


def test_binarize_includes_the_threshold():
    np.testing.assert_array_equal(apply(ops.Binarize, [1, 2, 3], threshold=2), np.float32([0, 1, 1]), strict=True)


@pytest.mark.parametrize("label", [2, [2], np.uint8(2), 2.0])
def test_one_label_gives_one_vector(label):
    encoded = apply(ops.Onehot, label, num_classes=4, label_smoothing=0.2)
    np.testing.assert_array_equal(encoded, np.float32([0.05, 0.05, 0.85, 0.05]), strict=True)
    assert apply(ops.Hadamard, label, n_classes=4).tolist() == [-1, 1, -1, -1]


def test_a_mask_gains_a_class_axis():
    mask = np.array([[0, 1], [2, 0]])
    assert_near(apply(ops.Onehot, mask, num_classes=3), np.eye(3)[mask])


@pytest.mark.parametrize("label", [-1, 4, 1.5, np.nan, "cat"])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(DataError, match="got"):
        apply(ops.Onehot, label, num_classes=4)


def test_calibrate_reads_its_file_late_and_again_when_it_changes(tmp_path):
    random = np.random.default_rng(0)
    batch = random.dirichlet([1, 1, 1], 60)
    op = ops.Calibrate("p", "p", tmp_path / "calibrator.json")
    assert_near(op.forward_batch([batch], {"warmup": True})[0], batch)
    with pytest.raises(FileNotFoundError, match="PBMCalibrator"):
        op.forward([batch[0]], {})
    for _ in range(2):
        calibrator = fit_calibrator(np.eye(3, dtype=bool)[random.integers(0, 3, 60)], batch, 3)
        calibrator.save(tmp_path / "calibrator.json")
        assert_near(op.forward_batch([batch], {})[0], calibrator(batch), 1e-6)


def test_text_becomes_padded_numbers():
    tokens = apply(ops.Tokenize, np.str_(" The cat\tSAT\n"), to_lower_case=True)
    assert tokens == ["the", "cat", "sat"]
    ids = apply(ops.WordtoId, tokens, mapping=defaultdict(lambda: 9, the=1, cat=2))
    assert apply(ops.PadSequence, ids, max_len=5).tolist() == [1, 2, 9, 0, 0]
    assert apply(ops.PadSequence, ids, max_len=4, value=-1, append=False).tolist() == [-1, 1, 2, 9]
    assert apply(ops.PadSequence, ids, max_len=2).tolist() == [1, 2]


def test_text_ops_take_functions():
    assert apply(ops.Tokenize, b"ab", tokenize_fn=list) == ["a", "b"]
    assert apply(ops.WordtoId, ["a", "bcd"], mapping=lambda words: list(map(len, words))).tolist() == [1, 3]


def test_empty_text_pads_to_integers():
    ids = apply(ops.WordtoId, apply(ops.Tokenize, ""), mapping={})
    for empty in (ids, []):
        np.testing.assert_array_equal(apply(ops.PadSequence, empty, max_len=2), np.int64([0, 0]), strict=True)


@pytest.mark.parametrize(
    ("sequence", "value", "dtype"),
    [
        (np.uint8([1]), 0, "u1"),
        (np.uint8([1]), -1, "i8"),
        ([1], 0.5, "f8"),
        ([1], -np.inf, "f8"),
        (np.float32([1]), 0.5, "f4"),
        (["a"], "[PAD]", "U5"),
    ],
)
def test_padding_widens_the_type_only_if_it_must(sequence, value, dtype):
    padded = apply(ops.PadSequence, sequence, max_len=2, value=value)
    assert (padded.tolist(), padded.dtype) == ([sequence[0], value], dtype)


@pytest.mark.parametrize(
    ("kind", "value", "arguments", "message"),
    [
        (ops.Tokenize, float("nan"), {}, "without text"),
        (ops.WordtoId, ["dog"], {"mapping": {}}, "'dog'"),
        (ops.PadSequence, "a b", {"max_len": 3}, "Tokenize"),
        (ops.PadSequence, ["a"], {"max_len": 3}, "with a string"),
        (ops.Minmax, "a.png", {}, "ReadImage"),
    ],
)
def test_bad_values_are_explained(kind, value, arguments, message):
    with pytest.raises(DataError, match=message):
        apply(kind, value, **arguments)
