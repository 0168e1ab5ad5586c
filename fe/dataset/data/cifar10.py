"""CIFAR-10: small colour images in 10 classes, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

from fe._core.files import PathLike
from fe.dataset.data._cifar import load_10
from fe.dataset.data._store import Remote
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(
        "cifar-10-python.tar.gz",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/cifar-10-python.tar.gz",
        "sha256:6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        "cifar-10-batches-py",
    )
]


def load_data(
    root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y", channels_last: bool = True
) -> tuple[NumpyDataset, NumpyDataset]:
    """Load 50,000 training and 10,000 test images, uint8 of shape (32, 32, 3), with uint8 labels.

    Args:
        root_dir: Where data sets are kept.
        image_key: The key of the images.
        label_key: The key of the labels.
        channels_last: False gives the shape (3, 32, 32).
    """
    return load_10("cifar10", _FILES[0], root_dir, (image_key, label_key), channels_last)
