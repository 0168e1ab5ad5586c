"""ciFAIR-10: CIFAR-10 without the test images that duplicate others, by Björn Barz and Joachim Denzler."""

from fe._core.files import PathLike
from fe.dataset.data._cifar import load_10
from fe.dataset.data._store import Remote
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(
        "ciFAIR-10.zip",
        "https://github.com/cvjena/cifair/releases/download/v1.0/ciFAIR-10.zip",
        "md5:ca08fd390f0839693d3fc45c4e49585f",
        "ciFAIR-10",
    )
]


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y"
) -> tuple[NumpyDataset, NumpyDataset]:
    """Load 50,000 training and 10,000 test images, uint8 of shape (32, 32, 3), with uint8 labels.

    Args:
        root_dir: Where data sets are kept.
        image_key: The key of the images.
        label_key: The key of the labels.
    """
    return load_10("cifair10", _FILES[0], root_dir, (image_key, label_key))
