"""Excerpts of Shakespeare's plays as one text, put together by Andrej Karpathy."""

import numpy as np

from fe._core.errors import check_count
from fe._core.files import PathLike
from fe.dataset.data._store import Remote, Store, reading
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote("shakespeare.txt", "https://storage.googleapis.com/download.tensorflow.org/data/shakespeare.txt", None)
]


def load_data(root_dir: PathLike | None = None, seq_length: int = 100) -> tuple[NumpyDataset, list[str]]:
    """Load the text as rows "x" of character ids, and the sorted characters that the ids stand for.

    Args:
        root_dir: Where data sets are kept.
        seq_length: The length of a row. The last is padded with id 0.
    """
    check_count("seq_length", seq_length)
    (path,) = Store("shakespeare", root_dir).fetch(*_FILES)
    with reading(path):
        points = np.frombuffer(path.read_text("utf-8-sig").encode("utf-32-le"), "<u4")
        characters, ids = np.unique(points, return_inverse=True)
        rows = np.pad(ids, (0, -len(ids) % seq_length)).reshape(-1, seq_length)
        return NumpyDataset({"x": rows}), list(map(chr, characters))
