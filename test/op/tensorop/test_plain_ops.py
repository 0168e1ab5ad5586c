import numpy as np
import pytest
import torch
from libraries import LIBRARIES, close, normal, run

from fe.layers.pytorch import HadamardCode
from fe.op.numpyop.univariate import Hadamard
from fe.op.tensorop import Argmax, Average, Gather, Normalize, Permute, Reshape, Resize3D, Softmax, UnHadamard


def apply(library, op, *arrays):
    return run(library, lambda *data: op.forward(list(data), {}), *arrays)


@pytest.mark.parametrize("library", LIBRARIES)
def test_unhadamard_undoes_hadamard_despite_a_wrong_bit(library):
    codes = np.stack([Hadamard("y", "y", 10).forward([label], {})[0] for label in range(10)])
    (perfect,) = apply(library, UnHadamard("y", "y", 10), codes)
    close(perfect.max(), 0.95)
    codes[:, 3] *= -1
    assert apply(library, UnHadamard("y", "y", 10), codes)[0].argmax(1).tolist() == list(range(10))


def test_unhadamard_decodes_like_the_hadamard_layer():
    layer, x = HadamardCode(3, 5), torch.tensor(normal(4, 3))
    close(UnHadamard("y", "y", 5).forward([layer.heads[0](x).tanh()], {})[0], layer(x))


@pytest.mark.parametrize("library", LIBRARIES)
def test_average_matches_a_column_with_a_vector_and_takes_scalars(library):
    op = Average(("a", "b", "c"), "mean")
    close(apply(library, op, np.uint8([250, 0]), np.uint8([[250], [3]]), np.uint8(250)), [250, 253 / 3])
    with pytest.raises(ValueError, match="one shape"):
        apply(library, op, normal(2, 2), normal(2), normal(2))


@pytest.mark.parametrize("library", LIBRARIES)
def test_gather_takes_indices_for_each_input(library):
    op = Gather(("a", "b"), ("c", "d"), indices=("i", "j"))
    assert op.inputs == ["i", "j", "a", "b"]
    close(apply(library, op, [0, 1], [1, 0], [[1, 2], [3, 4]], [[5, 6], [7, 8]]), [[1, 4], [6, 7]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Argmax(("a", "b"), "c"), "one output for each"),
        (lambda: apply("numpy", Softmax("a", "b"), normal(2, 3, 4)), "Pass axis"),
        (lambda: apply("numpy", Softmax("a", "b"), normal(2, 1)), "use Sigmoid"),
        (lambda: apply("numpy", Softmax("a", "b"), normal(2)), "use Sigmoid"),
        (lambda: Average(("a", "b"), ("c", "d")), "writes one"),
        (lambda: Gather("a", "b", ("i", "j")), "one for each of the inputs"),
        (lambda: Normalize("a", "b", (0, 0), (1, 1, 1)), "one for each channel"),
        (lambda: Permute("a", "b", (0, 1, 1)), "once each"),
        (lambda: Reshape("a", "b", (-1, -1)), "Only one size"),
        (lambda: Resize3D("a", "b", (2, 2)), "depth, height, width"),
        (lambda: Resize3D("a", "b", (2, 2, 2), "linear"), "'nearest', 'area'"),
        (lambda: apply("numpy", UnHadamard("a", "b", 10), normal(2, 10)), "codes of length 16"),
    ],
)
def test_bad_settings_are_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()
