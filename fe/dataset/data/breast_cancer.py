"""The Wisconsin diagnostic breast cancer data inside scikit-learn, by William Wolberg and others."""

import numpy as np

from fe.dataset.numpy_dataset import NumpyDataset


def load_data() -> tuple[NumpyDataset, NumpyDataset]:
    """Load 455 training and 114 evaluation samples, always the same ones. Nothing is downloaded.

    "x" is 30 unscaled float32 features. "y" is 0 for malignant and 1 for benign.
    """
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    x, y = load_breast_cancer(return_X_y=True)
    x_train, x_eval, y_train, y_eval = train_test_split(x.astype(np.float32), y, test_size=0.2, random_state=42)
    return NumpyDataset({"x": x_train, "y": y_train}), NumpyDataset({"x": x_eval, "y": y_eval})
