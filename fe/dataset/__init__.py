"""Data sets: samples as dicts of keys, from arrays, tables, files and folders."""

from fe._core.imports import lazy_names
from fe.dataset.dataset import FEDataset, InMemoryDataset
from fe.dataset.numpy_dataset import NumpyDataset

__all__ = ["FEDataset", "InMemoryDataset", "NumpyDataset"]

__getattr__ = lazy_names(__name__)
