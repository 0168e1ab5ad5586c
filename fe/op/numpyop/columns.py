"""Turn the columns of a table into a model's input."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError, check_count
from fe._core.keys import Keys, parse_keys
from fe._core.seeds import SampleRandom
from fe._plan.spec import OpSpec
from fe._state.snapshot import State
from fe.op.numpyop._block import Column
from fe.op.numpyop._cells import Category, Lookup, to_categories, to_numbers, to_vocabulary
from fe.op.numpyop._fit import Fit, Read
from fe.op.numpyop.numpyop import BatchedOp

__all__ = ["Columns"]


class Columns(BatchedOp):
    """Standardizes numeric columns and encodes categorical ones. Its Pipeline fits it on the training data alone.

    A missing number becomes its column's mean. A missing category is one of its own if the training data has any.
    The properties fit the op if need be, so a `model_fn` can use them as soon as the Pipeline is made.

    Args:
        numeric: Keys that hold a number, or an array of one size, in each sample.
        categorical: Keys that hold one text or number in each sample.
        outputs: One key, for a float32 vector of the numbers and then each category one-hot, with zeros for an unseen
            one. Or two: for the numbers, and for an int64 vector of the categories' ids, with 0 for an unseen one.
        max_categories: A column with more categories than this is refused.
        max_samples: Fit on at most this many samples of each training data set. By default on all, but on at most
            100,000 of a stream that has no length or can be read only once.
    """

    def __init__(
        self,
        numeric: Keys = None,
        categorical: Keys = None,
        outputs: Keys = "x",
        mode: Keys = None,
        ds_id: Keys = None,
        *,
        max_categories: int = 10_000,
        max_samples: int | None = None,
    ) -> None:
        self.numeric, self.categorical = parse_keys(numeric, "numeric"), parse_keys(categorical, "categorical")
        super().__init__([*self.numeric, *self.categorical], outputs, mode, ds_id)
        if not self.inputs:
            raise ValueError("Columns needs the keys of some columns, under `numeric` or `categorical`.")
        if twice := [key for key in self.inputs if self.inputs.count(key) > 1]:
            raise ValueError(f"Columns was given the column {twice[0]!r} twice. List each once, as one kind.")
        if len(self.outputs) not in (1, 2) or len(set(self.outputs)) < len(self.outputs):
            raise ValueError(f"outputs takes one key, or one for the numbers and one for the ids, but got {outputs!r}.")
        limit = None if max_samples is None else check_count("max_samples", max_samples)
        self._fit = _TableFit(self.numeric, self.categorical, check_count("max_categories", max_categories), limit)

    @property
    def width(self) -> int:
        """The length of the first output."""
        return len(self.names)

    @property
    def names(self) -> list[str]:
        """What each entry of the first output is, such as "age", "vector[2]" or "city=Oslo"."""
        values = self._fit.values(recheck=True)
        names = []
        for key in self.numeric:
            size = len(values["numeric"][key]["mean"])
            names += [key] if size == 1 else [f"{key}[{place}]" for place in range(size)]
        if len(self.outputs) == 1:
            names += [f"{key}={category}" for key in self.categorical for category in values["categorical"][key]]
        return names

    @property
    def sizes(self) -> list[int]:
        """The number of ids of each categorical column, 0 included, as an embedding needs it."""
        vocabularies = self._fit.values(recheck=True)["categorical"]
        return [len(vocabularies[key]) + 1 for key in self.categorical]

    @property
    def fitted(self) -> State:
        """A copy of what was fitted.

        `numeric` has, by key, the arrays `mean`, `scale` and `fill`. `categorical` has, by key, the list of categories
        in the order of their ids. `samples` is the number of samples that these come from.
        """
        return copy.deepcopy(self._fit.values(recheck=True))

    def state_dict(self) -> State:
        return copy.deepcopy(self._fit.held())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state:
            return
        for kind, keys in (("numeric", self.numeric), ("categorical", self.categorical)):
            if set(keys) != set(state[kind]):
                raise ValueError(f"The saved Columns has {kind}={list(state[kind])}, but this one has {keys}.")
        self._fit.load(copy.deepcopy(dict(state)))

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(fit=self._fit, takes_lists=True)

    def _apply(self, columns: Sequence[Column], rng: SampleRandom) -> list[np.ndarray]:
        values, given = self._fit.values(recheck=False), dict(zip(self.inputs, columns, strict=True))
        count = len(columns[0])
        parts = [np.empty((count, 0), np.float32)]
        for key in self.numeric:
            numbers, about = to_numbers(given[key], key), values["numeric"][key]
            _check_size(key, numbers, len(about["mean"]))
            filled = np.where(np.isnan(numbers), about["fill"], numbers)
            parts.append((filled - about["mean"]) / about["scale"])
        ids = np.empty((count, len(self.categorical)), np.int64)
        for place, (key, lookup) in enumerate(zip(self.categorical, self._fit.lookups(values), strict=True)):
            ids[:, place] = lookup.ids(given[key], key)
            if len(self.outputs) == 1:
                parts.append(ids[:, place, None] == np.arange(1, len(values["categorical"][key]) + 1))
        vectors: np.ndarray = np.concatenate(parts, axis=1, dtype=np.float32)
        return [vectors] if len(self.outputs) == 1 else [vectors, ids]


def _check_size(key: str, numbers: np.ndarray, size: int) -> None:
    if numbers.shape[1] != size:
        raise DataError(f"The column {key!r} has {numbers.shape[1]} numbers here, but {size} in the training data.")


class _TableFit(Fit):
    def __init__(self, numeric: list[str], categorical: list[str], max_categories: int, limit: int | None) -> None:
        super().__init__(limit)
        self._numeric, self._categorical, self._max_categories = numeric, categorical, max_categories
        self._lookups: tuple[State, list[Lookup]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lookups": None}

    def values(self, recheck: bool) -> State:
        if values := self.owner.values(recheck) if self.owner else self.own:
            return values
        raise GraphError("Columns has not been fitted. First put it among the ops of a Pipeline that has train_data.")

    def lookups(self, values: State) -> list[Lookup]:
        if self._lookups is None or self._lookups[0] is not values:
            self._lookups = values, [Lookup(values["categorical"][key]) for key in self._categorical]
        return self._lookups[1]

    def learn(self, read: Read) -> State:
        cells = _Cells(self._numeric, self._categorical)
        moments: dict[str, _Moments] = {}
        seen: dict[str, set[int]] = {key: set() for key in self._categorical}
        samples = 0
        for batch in read(cells):
            samples += len(next(iter(batch.values())))
            for key in self._numeric:
                moments.setdefault(key, _Moments(batch[key].shape[1])).add(key, batch[key])
            for key, found in seen.items():
                found.update(np.unique(batch[key]).tolist())
                if len(found) > self._max_categories:
                    raise DataError(
                        f"The column {key!r} has more than {self._max_categories} categories. Leave it out if it is an "
                        "id, list it under `numeric` if it is a measure, or raise max_categories."
                    )
        return {
            "samples": samples,
            "numeric": {key: one.result() for key, one in moments.items()},
            "categorical": {
                key: to_vocabulary(one for one, code in cells.codes[key].items() if code in found)
                for key, found in seen.items()
            },
        }

    def summary(self) -> dict[str, Any]:
        if not (values := self.held()):
            return {}
        numeric = {
            key: {name: array.squeeze().tolist() for name, array in about.items()}
            for key, about in values["numeric"].items()
        }
        columns = {f"fitted {key!r}": about for key, about in (numeric | values["categorical"]).items()}
        return {"fitted samples": values["samples"], **columns}


class _Cells(BatchedOp):
    """Reads the cells as `Columns` does, and so fails on the same samples. `codes` numbers the categories."""

    def __init__(self, numeric: list[str], categorical: list[str]) -> None:
        super().__init__([*numeric, *categorical], [*numeric, *categorical])
        self.codes: dict[str, dict[Category, int]] = {key: {} for key in categorical}

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(takes_lists=True)

    def _apply(self, columns: Sequence[Column], rng: SampleRandom) -> list[np.ndarray]:
        def coded(column: Column, key: str) -> np.ndarray:
            (categories, places), codes = to_categories(column, key), self.codes[key]
            return np.array([codes.setdefault(category, len(codes)) for category in categories], np.int64)[places]

        pairs = zip(self.inputs, columns, strict=True)
        return [(coded if key in self.codes else to_numbers)(column, key) for key, column in pairs]


class _Moments:
    """The count, mean and sum of squared deviations of each entry of a column, merged batch by batch as by Chan."""

    def __init__(self, size: int) -> None:
        self._count, self._mean, self._squares = np.zeros((3, size))
        self._low, self._high = np.full((2, size), np.nan)

    def add(self, key: str, numbers: np.ndarray) -> None:
        _check_size(key, numbers, len(self._mean))
        count = (~np.isnan(numbers)).sum(0)
        mean = np.nansum(numbers, 0) / np.maximum(count, 1)
        shift, share = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += np.nansum((numbers - mean) ** 2, 0) + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count
        self._low = np.fmin(self._low, np.fmin.reduce(numbers, 0))
        self._high = np.fmax(self._high, np.fmax.reduce(numbers, 0))

    def result(self) -> dict[str, np.ndarray]:
        """A column that varies by no more than rounding is not scaled. One without values always gives 0."""
        mean = np.clip(self._mean, np.nan_to_num(self._low), np.nan_to_num(self._high))
        constant = self._high - self._low <= 4 * np.spacing(np.abs(mean))
        scale = np.where(constant, 1.0, np.sqrt(self._squares / np.maximum(self._count, 1)))
        return {"mean": mean, "scale": np.where(self._count > 0, scale, np.inf), "fill": mean.copy()}
