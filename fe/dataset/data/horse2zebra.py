"""Unpaired photographs of horses and zebras, from the CycleGAN paper by Jun-Yan Zhu and others."""

from fe._core.errors import check_count
from fe._core.files import PathLike
from fe.dataset._composed import BatchDataset
from fe.dataset.data._store import Remote, Store
from fe.dataset.dir_dataset import DirDataset

_FILES = [
    Remote(
        "horse2zebra.zip", "http://efrosgans.eecs.berkeley.edu/cyclegan/datasets/horse2zebra.zip", None, "horse2zebra"
    )
]


def load_data(batch_size: int, root_dir: PathLike | None = None) -> tuple[BatchDataset, BatchDataset]:
    """Load the training and test sets, whose batches hold paths of horses as "A" and of zebras as "B".

    Args:
        batch_size: How many of each a batch holds.
        root_dir: Where data sets are kept.
    """
    check_count("batch_size", batch_size)
    (folder,) = Store("horse2zebra", root_dir).unpack(*_FILES)
    train, test = (
        BatchDataset([DirDataset(folder / f"{split}{key}", key, ".jpg") for key in "AB"], [batch_size, batch_size])
        for split in ("train", "test")
    )
    return train, test
