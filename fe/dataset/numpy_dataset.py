"""Data sets of arrays and tables that are already in memory."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fe._core.errors import DataError
from fe.dataset.dataset import InMemoryDataset

__all__ = ["NumpyDataset"]


class NumpyDataset(InMemoryDataset):
    """Samples from columns: `NumpyDataset({"x": images, "y": labels})`. Arrays are not copied.

    Args:
        data: A dict with a NumPy array, a list or a tensor for each key, all of one length; or a pandas DataFrame
            or an Arrow table. The entries of a list may differ in shape.
    """

    def __init__(self, data: Any) -> None:
        self._set_columns(columns_of(data))


def is_table(data: Any) -> bool:
    """Whether `data` is a pandas or Arrow table, without importing either library."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    return bool(kinds & {("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")})


def columns_of(data: Any, source: str = "The table") -> Mapping[str, Any]:
    """The columns of a dict or a table, by name."""
    if isinstance(data, Mapping):
        return data
    if not is_table(data):
        raise TypeError(
            f"Expected a dict of columns, such as {{'x': images, 'y': labels}}, a pandas DataFrame or an Arrow "
            f"table, but got a {type(data).__name__}."
        )
    if hasattr(type(data), "column_names"):
        names, columns = data.column_names, data.columns
    else:
        names, columns = [str(name) for name in data.columns], [column for _, column in data.items()]
    check_names(names, source)
    return dict(zip(names, columns, strict=True))


def check_names(names: list[str], source: str) -> None:
    """Refuse column names that repeat, as one column would hide the other."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{source} has duplicate column names: {repeated}. Give each column its own name.")
