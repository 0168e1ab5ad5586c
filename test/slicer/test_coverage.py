"""What a SlidingSlicer covers by default, and joins without the original batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fe
from fe.backend._dispatch import get_framework, mask_of
from fe.slicer import AxisSlicer, SlidingSlicer, forward_slicers, reverse_slicers
from fe.util import to_number


def round_trip(slicer, x):
    return reverse_slicers([slicer], forward_slicers([slicer], {"x": x}))["x"]


@given(sizes=st.lists(st.integers(1, 9), min_size=4, max_size=4), overlap=st.integers(0, 3))
def test_by_default_windows_cover_the_whole_input(sizes, overlap):
    x = np.arange(1.0, 2 * sizes[0] * sizes[1] + 1).reshape(2, *sizes[:2])
    window = (-1, *sizes[2:])
    strides = (-1, *(max(1, size - overlap) for size in sizes[2:]))
    slicer = SlidingSlicer(window, strides, slice="x")
    pieces = [piece["x"] for piece in forward_slicers([slicer], {"x": x})]
    assert {piece.shape for piece in pieces} == {(2, *sizes[2:])}
    assert np.all(pieces) == (sizes[0] >= sizes[2] and sizes[1] >= sizes[3])
    np.testing.assert_allclose(round_trip(slicer, x), x)
    sums = [SlidingSlicer(window, strides, mode, slice="x", unslice_mode="sum") for mode in ("shift", "constant")]
    np.testing.assert_array_equal(*(round_trip(slicer, x) for slicer in sums))


def test_reverse_slicers_works_without_the_original_data():
    x = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(round_trip(AxisSlicer(1, slice="x"), x), x)
    slicer = SlidingSlicer((-1, 2, 3), slice="x")
    for value in (x, x.reshape(2, 4, 3)):
        np.testing.assert_array_equal(round_trip(slicer, value), value)
    pieces, _ = forward_slicers([slicer], {"x": x}), forward_slicers([slicer], {"x": np.ones((2, 4, 5))})
    with pytest.raises(fe.DataError, match="original data"):
        reverse_slicers([slicer], pieces)


@pytest.mark.parametrize("slicer", [AxisSlicer(1, slice="x"), SlidingSlicer((-1, 2, -1, -1), slice="x")])
def test_a_keras_mask_is_joined_with_its_values(slicer):
    x = np.arange(48, dtype="float32").reshape(2, 3, 4, 2)
    pieces = forward_slicers([slicer], {"x": get_framework("tf").to_tensor(x)})
    for piece in pieces:
        piece["x"]._keras_mask = piece["x"][..., 0] % 3 > 0
    joined = reverse_slicers([slicer], pieces)["x"]
    np.testing.assert_array_equal(to_number(joined), x)
    np.testing.assert_array_equal(to_number(mask_of(joined)), x[..., 0] % 3 > 0)
