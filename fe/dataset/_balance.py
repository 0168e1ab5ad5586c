"""The class of each sample, for drawing the classes equally often."""

from typing import Any

import numpy as np

from fe._core.errors import DataError, did_you_mean
from fe.dataset._classes import is_blank
from fe.dataset._columns import factorize, to_column
from fe.dataset._composed import describe
from fe.dataset._lineage import take_columns
from fe.dataset._samples import keys_of, to_sample
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import generators_of
from fe.op.numpyop.numpyop import FilteredData


def class_codes(dataset: Any, key: str, known: np.ndarray | None) -> np.ndarray:
    """For each sample, a number that stands for its value of `key`.

    Where that means reading every sample, the codes that are `known` from an earlier call will do.
    """
    count = len(dataset)
    values = (take_columns(dataset, np.arange(count), [key]) or {}).get(key)
    if values is None:
        if known is not None and len(known) == count:
            return known
        values = _read_each(dataset, key)
    distinct, codes = factorize(values)
    if (blank := np.isin(codes, np.flatnonzero(list(map(is_blank, distinct))))).any():
        first = int(blank.argmax())
        raise DataError(
            f"balance={key!r} needs a class for each sample, but {blank.sum()} of {count} have none, such as "
            f"{describe(dataset, first) or f'sample {first}'}. Fill in the values, or leave those samples out."
        )
    if len(distinct) == count > 2:
        raise DataError(f"Every sample has its own value of {key!r}, so it has no classes. Balance by bins of it.")
    return codes


def _read_each(dataset: Any, key: str) -> np.ndarray | list[Any]:
    values = []
    with seeding(generators_of(dataset).values()) as reseed:
        if key not in (keys := keys_of(dataset)):
            raise DataError(
                f"balance={key!r} is not among the data set's keys, {keys}. It is read before any op runs."
                + did_you_mean(key, keys)
            )
        for index in range(len(dataset)):
            reseed(index)
            try:
                item = dataset[index]
            except Exception as error:
                error.add_note(f"Raised by sample {index}, which balance={key!r} reads to learn its class.")
                raise
            values.append(None if isinstance(item, FilteredData) else to_sample(item, [key]).get(key))
    return to_column(values).take(np.arange(len(values)))
