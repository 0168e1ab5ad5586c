import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard

from fe.layers._hadamard import hadamard_codes


def test_codes_are_rows_of_the_hadamard_matrix_with_a_first_column_that_varies():
    expected = hadamard(16)[:10]
    expected[::2, 0] = -1
    codes = hadamard_codes(10)
    assert codes.dtype == np.float32
    np.testing.assert_array_equal(codes, expected)


@given(st.integers(2, 40), st.integers(0, 3))
def test_codes_are_far_apart_and_no_column_is_constant(n_classes, doublings):
    length = hadamard_codes(n_classes).shape[1] << doublings
    codes = hadamard_codes(n_classes, length)
    assert codes.shape == (n_classes, length)
    assert set(np.unique(codes)) == {-1, 1}
    assert (np.ptp(codes, axis=0) == 2).all()
    distances = (codes[:, None] != codes[None]).sum(-1)
    assert distances[~np.eye(n_classes, dtype=bool)].min() >= length // 2


@pytest.mark.parametrize(
    ("arguments", "message"), [((1,), "at least 2"), ((10, 8), "such as 16"), ((10, 24), "power of 2")]
)
def test_impossible_codes_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hadamard_codes(*arguments)
