"""The format that CIFAR and ciFAIR share: pickled batches whose rows are images, channel by channel."""

from pathlib import Path

import numpy as np

from fe._core.errors import check_choice
from fe._core.files import PathLike
from fe.dataset.data._arrays import check_keys, labeled, read_pickle
from fe.dataset.data._store import Remote, Store, reading
from fe.dataset.numpy_dataset import NumpyDataset

Pair = tuple[NumpyDataset, NumpyDataset]


def load_10(name: str, remote: Remote, root_dir: PathLike | None, keys: tuple[str, str], last: bool = True) -> Pair:
    """Train and test sets of the edition with 10 classes. `last` puts the channels last."""
    check_keys(*keys)
    (folder,) = Store(name, root_dir).unpack(remote)
    train = [folder / f"data_batch_{number}" for number in range(1, 6)]
    return _read(train, "labels", "uint8", keys, last), _read([folder / "test_batch"], "labels", "uint8", keys, last)


def load_100(
    name: str,
    remote: Remote,
    root_dir: PathLike | None,
    keys: tuple[str, str],
    mode: str,
    dtype: str,
    last: bool = True,
) -> Pair:
    """Train and test sets of the edition with 100 classes, with labels of the given mode and dtype."""
    check_keys(*keys)
    field = f"{check_choice('label_mode', mode, ['fine', 'coarse'])}_labels"
    (folder,) = Store(name, root_dir).unpack(remote)
    return _read([folder / "train"], field, dtype, keys, last), _read([folder / "test"], field, dtype, keys, last)


def _read(paths: list[Path], field: str, dtype: str, keys: tuple[str, str], last: bool) -> NumpyDataset:
    images, labels = [], []
    for path in paths:
        with reading(path.parent), path.open("rb") as file:
            batch = {key.decode() if isinstance(key, bytes) else key: v for key, v in dict(read_pickle(file)).items()}
            labels.append(np.asarray(batch[field], dtype).reshape(-1))
            images.append(np.asarray(batch["data"], np.uint8).reshape(len(labels[-1]), 3, 32, 32))
    stacked = np.concatenate(images)
    if last:
        stacked = np.ascontiguousarray(stacked.transpose(0, 2, 3, 1))
    return labeled(keys[0], stacked, keys[1], np.concatenate(labels))
