"""What reports and predictions ask of a data set, which need not be one of fe's."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from fe._core.files import as_path, is_uri
from fe._core.secrets import MASK, mask_text
from fe.dataset.dataset import FEDataset

SHARD_INDEXES = "shard indexes"
"""Their name in the state of a ShardedDataset."""


def family(dataset: object) -> list[FEDataset]:
    """`dataset` and those that it draws from, as far as they are fe's."""
    if not isinstance(dataset, FEDataset):
        return []
    inner = getattr(dataset, "datasets", None) or getattr(dataset, "_datasets", None)
    if not isinstance(inner, list):
        return [dataset]
    return [*(found for one in inner for found in family(one)), dataset]


def splits_of(dataset: object) -> list[dict[str, Any]]:
    """The record of each split that `dataset`, or one that it draws from, has been through."""
    return [split for member in family(dataset) for split in member.__fe_splits__]


def class_labels_of(dataset: object) -> dict[Any, Any]:
    """The label of each named class. Empty if it has none."""
    return getattr(dataset, "__fe_class_labels__", None) or {}


def holds_labels(dataset: object, key: str) -> bool:
    """Whether `key` may hold the labels of `class_labels_of`."""
    return key == getattr(dataset, "__fe_label_key__", key)


def table_files(dataset: FEDataset) -> list[str]:
    """The files that a table was loaded from, but for those whose URIs hold a password."""
    given = getattr(dataset, "__fe_path__", None)
    paths = [path for path in (given if isinstance(given, list) else [given]) if isinstance(path, str)]
    inside = [os.path.join(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names]
    local = [os.path.abspath(path) for path in (*paths, *sorted(inside)) if os.path.isfile(path)]
    return [
        *local,
        *(path for path in paths if is_uri(path) and MASK not in mask_text(path) and as_path(path).is_file()),
    ]


def recall_indexes(dataset: object, state: object) -> None:
    """Offer the indexes in a saved state to the shards that `dataset` draws from, before anything asks for theirs."""
    if isinstance(state, dict) and SHARD_INDEXES in state:
        for member in (member for member in family(dataset) if hasattr(member, "_recall_indexes")):
            member._recall_indexes(state[SHARD_INDEXES])  # type: ignore[attr-defined]
    elif isinstance(state, dict | list):
        for inner in state.values() if isinstance(state, dict) else state:
            recall_indexes(dataset, inner)


def take_columns(dataset: object, indices: np.ndarray, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
    """The samples at `indices` as columns, in one read. None if they must be read one by one."""
    return dataset.__fe_take__(indices, keys) if isinstance(dataset, FEDataset) else None
