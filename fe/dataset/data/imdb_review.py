"""The Large Movie Review Dataset, by Andrew Maas and others, as the word ids that Keras publishes."""

import numpy as np

from fe._core.errors import DataError, check_count
from fe._core.files import PathLike
from fe.dataset.data._arrays import NPZ_NAMES, read_npz
from fe.dataset.data._store import Remote, Store
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(
        "imdb.npz",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/imdb.npz",
        "sha256:69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f",
    )
]
_START, _UNKNOWN, _RESERVED = 1, 2, 3
_ORDER_SEED = 113  # Gives the order that Keras gives.


def load_data(max_len: int, vocab_size: int, root_dir: PathLike | None = None) -> tuple[NumpyDataset, NumpyDataset]:
    """Load the training and evaluation reviews: "x" is `max_len` word ids, and "y" is 1 if the review is positive.

    Id 1 starts a review, 2 is an unknown word, and 0 pads the end. The commonest word is 4.

    Args:
        max_len: Reviews of this many ids or more are dropped, not cut.
        vocab_size: Ids from this one up become unknown.
        root_dir: Where data sets are kept.
    """
    check_count("max_len", max_len)
    check_count("vocab_size", vocab_size, _RESERVED)
    (path,) = Store("imdb_review", root_dir).fetch(*_FILES)
    arrays, rng = read_npz(path, NPZ_NAMES), np.random.RandomState(_ORDER_SEED)
    datasets = []
    for reviews, labels in (arrays[:2], arrays[2:]):
        rows = [row for row in rng.permutation(len(reviews)) if len(reviews[row]) + 1 < max_len]
        if not rows:
            raise DataError(f"No review is shorter than max_len={max_len}, and longer ones are dropped. Raise it.")
        ids = np.zeros((len(rows), max_len), np.int64)
        ids[:, 0] = _START
        for target, row in zip(ids, rows, strict=True):
            target[1 : len(reviews[row]) + 1] = np.asarray(reviews[row], np.int64) + _RESERVED
        ids[ids >= vocab_size] = _UNKNOWN
        datasets.append(NumpyDataset({"x": ids, "y": labels[rows]}))
    return datasets[0], datasets[1]
