import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fe._core.seeds import SampleRandom, derive


@given(key=st.integers(0, 2**64 - 1), positions=st.lists(st.integers(0, 10**12), min_size=1, max_size=8))
def test_a_samples_draws_do_not_depend_on_its_batch(key, positions):
    def draws(rng):
        return np.column_stack([rng.uniform(size=3), rng.integers(2, 9), rng.fork("op").uniform()])

    alone = [draws(SampleRandom.at(key, [position]))[0] for position in positions]
    np.testing.assert_array_equal(draws(SampleRandom.at(key, positions)), alone)


def test_draws_are_uniform_and_unrelated():
    rng = SampleRandom.at(derive(0, "train"), np.arange(20_000))
    columns = np.column_stack([rng.uniform(size=2), rng.uniform(), rng.fork(1).uniform(), rng.fork(2).uniform()])
    assert min(stats.kstest(column, "uniform").pvalue for column in columns.T) > 0.001
    with_neighbours = np.column_stack([columns[1:], columns[:-1]])
    assert np.abs(np.corrcoef(with_neighbours.T) - np.eye(10)).max() < 0.03
