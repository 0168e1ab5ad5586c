"""ciFAIR-100: CIFAR-100 without the test images that duplicate others, by Björn Barz and Joachim Denzler."""

from fe._core.files import PathLike
from fe.dataset.data._cifar import load_100
from fe.dataset.data._store import Remote
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(
        "ciFAIR-100.zip",
        "https://github.com/cvjena/cifair/releases/download/v1.0/ciFAIR-100.zip",
        "md5:ddc236ab4b12eeb8b20b952614861a33",
        "ciFAIR-100",
    )
]


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", label_mode: str = "fine"
) -> tuple[NumpyDataset, NumpyDataset]:
    """Load 50,000 training and 10,000 test images, uint8 of shape (32, 32, 3), with uint8 labels.

    Args:
        root_dir: Where data sets are kept.
        image_key: The key of the images.
        label_key: The key of the labels.
        label_mode: "fine" for the 100 classes, or "coarse" for their 20 groups.
    """
    return load_100("cifair100", _FILES[0], root_dir, (image_key, label_key), label_mode, "uint8")
