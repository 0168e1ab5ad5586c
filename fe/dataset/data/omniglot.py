"""Omniglot: handwritten characters from 50 alphabets, by Brenden Lake, Ruslan Salakhutdinov and Joshua Tenenbaum."""

from fe._core.files import PathLike
from fe.dataset.data._store import Remote, Store
from fe.dataset.dir_dataset import SiameseDirDataset

_MD5 = {
    "images_background": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
}
_FILES = [
    Remote(f"{name}.zip", f"https://github.com/brendenlake/omniglot/raw/master/python/{name}.zip", f"md5:{md5}", name)
    for name, md5 in _MD5.items()
]


def load_data(root_dir: PathLike | None = None) -> tuple[SiameseDirDataset, SiameseDirDataset]:
    """Load pairs from the training and the evaluation alphabets: paths "x_a" and "x_b", and "y", 1 for one character.

    Args:
        root_dir: Where data sets are kept.
    """
    train, evaluation = Store("omniglot", root_dir).unpack(*_FILES)
    return SiameseDirDataset(train, file_extension=".png"), SiameseDirDataset(evaluation, file_extension=".png")
