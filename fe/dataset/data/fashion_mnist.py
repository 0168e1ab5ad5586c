"""Fashion-MNIST: ten kinds of clothing in the format of MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf."""

from pathlib import Path

from fe._core.files import PathLike
from fe.dataset.data._arrays import IDX_NAMES, load_mnist_like
from fe.dataset.data._store import Remote
from fe.dataset.numpy_dataset import NumpyDataset

# As the data set's README lists them. Debian compresses the files afresh, so its copies have other checksums.
_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
_FILES = [
    Remote(f"{name}.gz", f"http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{name}.gz", f"md5:{md5}")
    for name, md5 in zip(IDX_NAMES, _MD5, strict=True)
]
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def load_data(
    image_key: str = "x", label_key: str = "y", root_dir: PathLike | None = None
) -> tuple[NumpyDataset, NumpyDataset]:
    """Load 60,000 training and 10,000 test images, uint8 of shape (28, 28), with uint8 labels.

    Args:
        image_key: The key of the images.
        label_key: The key of the labels.
        root_dir: Where data sets are kept. `fashion_mnist.npz` or the four IDX files are used if they are there,
            and failing that, those of the Debian package `dataset-fashion-mnist`.
    """
    return load_mnist_like("fashion_mnist", _FILES, (image_key, label_key), root_dir, _DEBIAN)
