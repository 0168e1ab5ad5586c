"""Street View House Numbers, cropped to single digits, by Yuval Netzer and others."""

from pathlib import Path

import numpy as np

from fe._core.files import PathLike
from fe.dataset.data._store import Remote, Store, reading
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(f"{split}_32x32.mat", f"http://ufldl.stanford.edu/housenumbers/{split}_32x32.mat", f"md5:{md5}")
    for split, md5 in [("train", "e26dedcc434d2e4c54c9b2d4a06d8373"), ("test", "eb5a983be6a315427106f1b164d9cef3")]
]


def load_data(root_dir: PathLike | None = None) -> tuple[NumpyDataset, NumpyDataset]:
    """Load the training and test sets: "x" is uint8 of shape (32, 32, 3), and "y" is the digit, of shape (1,).

    Args:
        root_dir: Where data sets are kept.
    """
    train, test = map(_read, Store("svhn_cropped", root_dir).fetch(*_FILES))
    return train, test


def _read(path: Path) -> NumpyDataset:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with reading(path, MatReadError):
        arrays = loadmat(str(path))
        images = np.ascontiguousarray(arrays["X"].transpose(3, 0, 1, 2))
        return NumpyDataset({"x": images, "y": arrays["y"] % 10})  # The files label a zero as 10.
