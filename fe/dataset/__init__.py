"""Data sets: samples as dicts of keys, from arrays, tables, files and folders."""

from typing import TYPE_CHECKING

from fe._core.imports import lazy_names
from fe.dataset.combined_dataset import CombinedDataset
from fe.dataset.csv_dataset import CSVDataset
from fe.dataset.dataset import FEDataset, InMemoryDataset
from fe.dataset.dir_dataset import DirDataset, LabeledDirDataset, SiameseDirDataset
from fe.dataset.numpy_dataset import NumpyDataset
from fe.dataset.source import Order, Reader, Samples, Shard, Source
from fe.dataset.table_dataset import ParquetDataset, PickleDataset

if TYPE_CHECKING:
    from fe.dataset._composed import BatchDataset, ExtendDataset, InterleaveDataset, OpDataset
    from fe.dataset._stream import GeneratorDataset
    from fe.dataset.sharded_dataset import ShardedDataset
    from fe.dataset.text_dataset import TextDataset

__all__ = [
    "BatchDataset",
    "CSVDataset",
    "CombinedDataset",
    "DirDataset",
    "ExtendDataset",
    "FEDataset",
    "GeneratorDataset",
    "InMemoryDataset",
    "InterleaveDataset",
    "LabeledDirDataset",
    "NumpyDataset",
    "OpDataset",
    "Order",
    "ParquetDataset",
    "PickleDataset",
    "Reader",
    "Samples",
    "Shard",
    "ShardedDataset",
    "SiameseDirDataset",
    "Source",
    "TextDataset",
]

__getattr__ = lazy_names(
    __name__,
    {
        "_composed": ["BatchDataset", "ExtendDataset", "InterleaveDataset", "OpDataset"],
        "_stream": ["GeneratorDataset"],
        "sharded_dataset": ["ShardedDataset"],
        "text_dataset": ["TextDataset"],
    },
)
