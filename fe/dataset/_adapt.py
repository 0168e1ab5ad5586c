"""Prepare what a user hands to a Pipeline as data."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import DataError
from fe.dataset.numpy_dataset import NumpyDataset, is_table

_HELD_OUT = ("test", "validation", "valid", "val", "eval", "dev")


def as_dataset(data: Any) -> Any:
    """A pandas or Arrow table, or a dict of columns, as a NumpyDataset. Anything else is returned as it is."""
    if is_table(data) or (isinstance(data, Mapping) and data and all(map(_is_column, data.values()))):
        return NumpyDataset(data)
    return data


def check_not_splits(data: Mapping[Any, Any], name: str) -> None:
    """Refuse a dict of data sets that holds the splits of one, as all of them would be used in one mode."""
    splits = list(map(str, data))
    of_library = any(kind.__name__.endswith("DatasetDict") for kind in type(data).__mro__)
    held_out = [split for split in splits if split.lower() in _HELD_OUT]
    trains_on_them = name.startswith("train") and held_out and (of_library or "train" in splits)
    if trains_on_them or (of_library and len(splits) > 1):
        raise DataError(
            f"{name} is a {type(data).__name__} of the splits {splits}, and all of them would be used. Pass each "
            "split by itself, as in Pipeline(train_data=splits['train'], test_data=splits['test']). To use several "
            "in one mode, pass a plain dict of those under names of your own."
        )


def _is_column(values: Any) -> bool:
    """Whether an entry of a dict is a column, rather than the data set of a ds_id."""
    if isinstance(values, list | tuple):
        return not values or not isinstance(values[0], Mapping)
    return not is_table(values) and hasattr(values, "__array__") and hasattr(values, "__len__")


def check_compatible(train: Any, other: Any, name: str) -> None:
    """Refuse the data set called `name` if its classes are numbered differently from those of `train`."""
    ours, theirs = getattr(train, "__fe_class_labels__", None), getattr(other, "__fe_class_labels__", None)
    if not ours or not theirs:
        return
    owners = {repr(label): folder for folder, label in ours.items()}
    for folder, label in theirs.items():
        if folder in ours and repr(ours[folder]) != repr(label):
            fault = f"{folder!r} is {ours[folder]!r} in the first and {label!r} in {name}"
        elif folder not in ours and other._numbered_itself and repr(label) in owners:
            fault = f"{label!r} is {owners[repr(label)]!r} in the first and {folder!r} in {name}"
        else:
            continue
        odd = sorted(ours.keys() ^ theirs.keys(), key=str)
        raise DataError(
            f"Two data sets label their classes differently: {fault}. "
            + (f"Only one of them has {odd}. " if odd else "")
            + "Give both the same label_mapping, as in LabeledDirDataset(folder, label_mapping=train_data.mapping) "
            "or eval_data.number_classes(key, train_data.number_classes(key))."
        )
