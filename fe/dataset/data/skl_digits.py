"""The small handwritten digits that come inside scikit-learn, by Ethem Alpaydin and Cenk Kaynak."""

from fe.dataset.data._arrays import check_keys, labeled
from fe.dataset.numpy_dataset import NumpyDataset


def load_data(image_key: str = "x", label_key: str = "y") -> NumpyDataset:
    """Load 1,797 images, float64 of shape (8, 8) with values from 0 to 16, with int labels. Nothing is downloaded.

    Args:
        image_key: The key of the images.
        label_key: The key of the labels.
    """
    from sklearn.datasets import load_digits

    check_keys(image_key, label_key)
    digits = load_digits()
    return labeled(image_key, digits.images.copy(), label_key, digits.target)
