"""CIFAR-100: small colour images in 100 classes, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

from fe._core.files import PathLike
from fe.dataset.data._cifar import load_100
from fe.dataset.data._store import Remote
from fe.dataset.numpy_dataset import NumpyDataset

_FILES = [
    Remote(
        "cifar-100-python.tar.gz",
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/cifar-100-python.tar.gz",
        "sha256:85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
        "cifar-100-python",
    )
]


def load_data(
    root_dir: PathLike | None = None,
    image_key: str = "x",
    label_key: str = "y",
    label_mode: str = "fine",
    channels_last: bool = True,
) -> tuple[NumpyDataset, NumpyDataset]:
    """Load 50,000 training and 10,000 test images, uint8 of shape (32, 32, 3), with int64 labels.

    Args:
        root_dir: Where data sets are kept.
        image_key: The key of the images.
        label_key: The key of the labels.
        label_mode: "fine" for the 100 classes, or "coarse" for their 20 groups.
        channels_last: False gives the shape (3, 32, 32).
    """
    return load_100("cifar100", _FILES[0], root_dir, (image_key, label_key), label_mode, "int64", channels_last)
