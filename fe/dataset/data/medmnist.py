"""MedMNIST: 18 sets of small biomedical images and volumes, by Jiancheng Yang and others."""

from fe._core.errors import check_choice
from fe._core.files import PathLike
from fe.dataset.data._arrays import check_keys, labeled, read_npz
from fe.dataset.data._store import Remote, Store
from fe.dataset.numpy_dataset import NumpyDataset

_MD5 = {
    "pathmnist": "a8b06965200029087d5bd730944a56c1",
    "chestmnist": "02c8a6516a18b556561a56cbdd36c4a8",
    "dermamnist": "0744692d530f8e62ec473284d019b0c7",
    "octmnist": "c68d92d5b585d8d81f7112f81e2d0842",
    "pneumoniamnist": "28209eda62fecd6e6a2d98b1501bb15f",
    "retinamnist": "bd4c0672f1bba3e3a89f0e4e876791e4",
    "breastmnist": "750601b1f35ba3300ea97c75c52ff8f6",
    "bloodmnist": "7053d0359d879ad8a5505303e11de1dc",
    "tissuemnist": "ebe78ee8b05294063de985d821c1c34b",
    "organamnist": "68e3f8846a6bd62f0c9bf841c0d9eacc",
    "organcmnist": "b9ceb9546e10131b32923c5bbeaea2b1",
    "organsmnist": "9ab87b696fb54e2a387ebe992d6ed5f1",
    "organmnist3d": "a0c5a1ff56af4f155c46d46fbb45a2fe",
    "nodulemnist3d": "8755a7e9e05a4d9ce80a24c3e7a256f3",
    "adrenalmnist3d": "bbd3c5a5576322bc4cdfea780653b1ce",
    "fracturemnist3d": "6aa7b0143a6b42da40027a9dda61302f",
    "vesselmnist3d": "b41fd4f7e7e2feedddb201585ecafa1b",
    "synapsemnist3d": "1235b78a3cd6280881dd7850a78eadb6",
}
_FILES = [
    Remote(f"{name}.npz", f"https://zenodo.org/records/10519652/files/{name}.npz?download=1", f"md5:{md5}")
    for name, md5 in _MD5.items()
]


def load_data(
    dataset_name: str, root_dir: PathLike | None = None, image_key: str = "x", label_key: str = "y"
) -> tuple[NumpyDataset, NumpyDataset, NumpyDataset]:
    """Load the training, validation and test sets of one subset.

    Images are uint8, of shape (28, 28), (28, 28, 3) or (28, 28, 28). Labels have shape (1,), or (14,) in chestmnist.

    Args:
        dataset_name: The subset, such as "pathmnist" or "organmnist3d".
        root_dir: Where data sets are kept.
        image_key: The key of the images.
        label_key: The key of the labels.
    """
    check_keys(image_key, label_key)
    name = check_choice("dataset_name", str(dataset_name).lower(), _MD5)
    (path,) = Store("medmnist", root_dir).fetch(*(file for file in _FILES if file.name == f"{name}.npz"))
    parts = [read_npz(path, (f"{split}_images", f"{split}_labels")) for split in ("train", "val", "test")]
    train, validation, test = (labeled(image_key, images, label_key, labels) for images, labels in parts)
    return train, validation, test
