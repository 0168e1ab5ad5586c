"""MNIST: handwritten digits, by Yann LeCun, Corinna Cortes and Christopher Burges."""

from fe._core.files import PathLike
from fe.dataset.data._arrays import load_mnist_like
from fe.dataset.data._store import Remote
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(
        "mnist.npz",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
        "sha256:731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    )
]


def load_data(
    image_key: str = "x", label_key: str = "y", root_dir: PathLike | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Load 60,000 training and 10,000 test images, uint8 of shape (28, 28), with uint8 labels.

    Args:
        image_key: The key of the images.
        label_key: The key of the labels.
        root_dir: Where data sets are kept. `mnist.npz` or the four IDX files are used if they are there.
    """
    return load_mnist_like("mnist", _FILES, (image_key, label_key), root_dir)
