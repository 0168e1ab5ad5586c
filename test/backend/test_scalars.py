import numpy as np

from fe.backend import argmax, percentile, reduce_max, reduce_mean, reduce_min, reduce_std, reduce_sum


def test_a_full_reduction_of_a_numpy_array_is_a_scalar():
    x = np.float32([1, 1, 5, 5])
    found = [reduce(x) for reduce in (reduce_sum, reduce_mean, reduce_max, reduce_min, reduce_std, argmax)]
    found += [reduce_sum(x, axis=0), percentile(x, 100, keepdims=False)]
    assert found == [12, 3, 5, 1, 2, 2, 12, 5] and all(map(np.isscalar, found))
    assert reduce_sum(x, keepdims=True).shape == (1,)
