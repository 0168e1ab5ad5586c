"""Follow a per-sample metric through training, by sample or by label."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, check_choice, check_count
from fe._core.keys import Keys, ds_key, to_list
from fe._core.part import made_at
from fe.backend._dispatch import to_number
from fe.summary import Summary, ValWithError
from fe.trace.metric.metric import current_ds_id
from fe.trace.trace import Trace
from fe.trace.xai._labels import class_names, classes_of, name_of, one_key, per_sample, plain

_CANDIDATES = 5000
"""How many of an epoch's lowest values InstanceTracker remembers, and how many of its highest."""


class _Tracker(Trace):
    """Keeps a record of each epoch and data set, and at the end of a run turns the records into Summaries."""

    def __init__(self, group: str, metric: str, mode: Keys, ds_id: Keys, outputs: Keys) -> None:
        self._group, self._metric = group, one_key(metric, "metric")
        output = f"{metric}_by_{group}" if outputs is None else one_key(outputs, "outputs")
        super().__init__([group, self._metric], output, mode, ds_id)
        self._current: dict[str, dict[Any, Any]] = {}
        """This epoch's value for each sample or label, by data set."""
        self._records: list[dict[str, Any]] = []

    def _values(self, data: Data, count: int) -> np.ndarray:
        """The metric of each of the batch's `count` samples."""
        values = to_number(data[self._metric])
        if values.shape[:1] != (count,) or values.dtype.kind not in "biuf":
            raise DataError(
                f"{type(self).__name__} needs {self._metric!r} to hold a number for each of the {count} samples of "
                f"{self._group!r}, but it is {values.dtype} of shape {values.shape}. For a loss, add a second one "
                f"with average_loss=False.\n{made_at(self)}"
            )
        return values.mean(tuple(range(1, values.ndim)), np.float64)

    def _summaries(self) -> list[Summary]:
        raise NotImplementedError

    def on_begin(self, data: Data) -> None:
        # A new fit starts again from step 0, whereas a test or a resumed run goes on.
        self._records = [record for record in self._records if 0 < record["step"] <= (self.system.global_step or 0)]

    def on_epoch_begin(self, data: Data) -> None:
        self._current = {}

    def on_epoch_end(self, data: Data) -> None:
        when = {"mode": self.system.mode, "step": self.system.global_step or 0}
        self._records += [{**when, "ds_id": ds_id, **_packed(self._current[ds_id])} for ds_id in sorted(self._current)]
        self._current = {}

    def on_end(self, data: Data) -> None:
        if summaries := self._summaries():
            self.system.add_graph(self.outputs[0], summaries)
            data.write_without_log(self.outputs[0], summaries)

    def state_dict(self) -> dict[str, Any]:
        current = {ds_id: _packed(values) for ds_id, values in self._current.items()}
        return {"current": current, "records": copy.deepcopy(self._records)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._current = {ds_id: _unpacked(values) for ds_id, values in state["current"].items()}
        self._records = copy.deepcopy(list(state["records"]))


class InstanceTracker(_Tracker):
    """Follows single samples: those that end with the highest and the lowest values of a metric, and any you name.

    At the end of the run it writes a list of Summaries, one per sample, to `outputs` and to the run's graphs. Of each
    epoch it remembers the 5,000 lowest and highest values, so beyond 10,000 samples a curve lacks the epochs in which
    its sample was unremarkable. Those in `list_to_keep` are always whole.

    Args:
        index: The key of a number or string that tells the samples of a data set apart.
        metric: The key of a value for each sample, such as a loss with `average_loss=False`. Further axes are averaged.
        n_max_to_keep: How many of the samples with the highest last value to report. NaN counts as highest.
        n_min_to_keep: How many of those with the lowest.
        list_to_keep: The indices of samples to report in any case.
        epoch_frequency: Look only at the epochs whose number this divides. A test is always looked at.
        mode: The modes to run in.
        ds_id: The data sets to run on. Each named one is ranked on its own, under `metric|ds_id`.
        outputs: The key of the Summaries. By default `<metric>_by_<index>`.
    """

    def __init__(
        self,
        index: str,
        metric: str,
        n_max_to_keep: int = 5,
        n_min_to_keep: int = 5,
        list_to_keep: Iterable[Any] | None = None,
        epoch_frequency: int = 1,
        mode: Keys = "eval",
        ds_id: Keys = None,
        outputs: Keys = None,
    ) -> None:
        super().__init__(one_key(index, "index"), metric, mode, ds_id, outputs)
        self._highest = check_count("n_max_to_keep", n_max_to_keep, minimum=0)
        self._lowest = check_count("n_min_to_keep", n_min_to_keep, minimum=0)
        listed = to_number(list_to_keep).tolist() if hasattr(list_to_keep, "shape") else list_to_keep
        self._listed = [plain(item) for item in to_list(listed)]
        self._frequency = check_count("epoch_frequency", epoch_frequency)
        if not (self._highest or self._lowest or self._listed):
            raise ValueError("InstanceTracker would keep nothing. Set n_max_to_keep, n_min_to_keep or list_to_keep.")

    def on_batch_end(self, data: Data) -> None:
        if self.system.mode != "test" and self.system.epoch_idx % self._frequency:
            return
        indices, ds_id = per_sample(data[self._group], self._group), current_ds_id(self)
        values = self._current.setdefault(ds_id, {})
        values.update(zip(indices, self._values(data, len(indices)).tolist(), strict=True))
        if len(values) > 4 * (_CANDIDATES + self._lowest + self._highest + len(self._listed)):
            self._current[ds_id] = self._candidates(values)

    def on_epoch_end(self, data: Data) -> None:
        self._current = {ds_id: self._candidates(values) for ds_id, values in self._current.items()}
        super().on_epoch_end(data)

    def _candidates(self, values: dict[Any, float]) -> dict[Any, float]:
        return self._extremes(values, *(count and max(count, _CANDIDATES) for count in (self._lowest, self._highest)))

    def _extremes(self, values: dict[Any, float], lowest: int, highest: int) -> dict[Any, float]:
        """The highest values, the lowest and the listed ones, from high to low."""
        indices = list(values)
        ranked = [indices[at] for at in np.argsort(list(values.values()), kind="stable")[::-1]]
        chosen = {*ranked[:highest], *ranked[::-1][:lowest], *self._listed}
        return {index: values[index] for index in ranked if index in chosen}

    def _summaries(self) -> list[Summary]:
        last = {(record["mode"], record["ds_id"]): record for record in self._records}
        chosen = {part: self._extremes(_unpacked(last[part]), self._lowest, self._highest) for part in last}
        summaries: dict[Any, Summary] = {}
        for record in reversed(self._records):  # So that the Summaries come in the order of their last values.
            values = _unpacked(record)
            for index in dict.fromkeys([*chosen[record["mode"], record["ds_id"]], *self._listed]):
                if index in values:
                    summary = summaries[index] = summaries.get(index) or Summary(str(index))
                    series = summary.history[record["mode"]]
                    key = ds_key(self._metric, record["ds_id"])
                    series[key] = {record["step"]: values[index], **series[key]}
        return list(summaries.values())


class LabelTracker(_Tracker):
    """Follows the mean of a metric for each label.

    At the end of the run it writes a list of Summaries, one per label, to `outputs` and to the run's graphs.

    Args:
        label: The key of the labels: numbers, strings or one-hot rows.
        metric: The key of a value for each sample, such as a loss with `average_loss=False`. Further axes are averaged.
        label_mapping: Names for the labels, such as `{"cat": 0, "dog": 1}`. If given, only these are followed.
        bounds: The band around the mean: "std" for one standard deviation, "range" for the lowest and highest value,
            or None. A list gives a curve for each, under keys such as `ce (std)`.
        mode: The modes to run in.
        ds_id: The data sets to run on. Each named one also gets curves of its own, under `metric|ds_id`.
        outputs: The key of the Summaries. By default `<metric>_by_<label>`.
    """

    def __init__(
        self,
        label: str,
        metric: str,
        label_mapping: Mapping[str, Any] | None = None,
        bounds: str | Iterable[str | None] | None = "std",
        mode: Keys = "eval",
        ds_id: Keys = None,
        outputs: Keys = None,
    ) -> None:
        super().__init__(one_key(label, "label"), metric, mode, ds_id, outputs)
        self._names = class_names(label_mapping)
        self._bounds = [check_choice("bounds", kind, ("std", "range", None)) for kind in to_list(bounds) or [None]]

    def on_batch_end(self, data: Data) -> None:
        labels = classes_of(data[self._group], self._group)
        tallies = self._current.setdefault(current_ds_id(self), {})
        for label, value in zip(labels, self._values(data, len(labels)).tolist(), strict=True):
            if label in self._names or not self._names:
                tally = [1.0, value, 0.0, value, value]
                tallies[label] = _merged(tallies[label], tally) if label in tallies else tally

    def _summaries(self) -> list[Summary]:
        parts: dict[Any, dict[tuple[str, str, int], dict[str, list[float]]]] = {}
        for record in self._records:
            for label, tally in _unpacked(record).items():
                for ds_id in dict.fromkeys(["", record["ds_id"]]):
                    point = parts.setdefault(label, {}).setdefault((record["mode"], ds_id, record["step"]), {})
                    point[record["ds_id"]] = tally
        summaries = []
        for label in sorted(parts, key=lambda label: (isinstance(label, str), label)):
            summaries.append(Summary(name_of(label, self._names)))
            for (mode, ds_id, step), tallies in parts[label].items():
                for key, value in self._points(functools.reduce(_merged, tallies.values())):
                    summaries[-1].history[mode][ds_key(key, ds_id)][step] = value
        return summaries

    def _points(self, tally: list[float]) -> Iterator[tuple[str, Any]]:
        count, mean, squares, low, high = tally
        std = math.sqrt(squares / count) if squares >= 0 else math.nan
        bands = {"std": ValWithError(mean - std, mean, mean + std), "range": ValWithError(low, mean, high), None: mean}
        for kind in self._bounds:
            yield f"{self._metric} ({kind})" if kind and len(self._bounds) > 1 else self._metric, bands[kind]


def _merged(first: list[float], second: list[float]) -> list[float]:
    """The count, mean, sum of squared deviations, lowest and highest value of two groups together (Chan et al.)."""
    count, gap = first[0] + second[0], second[1] - first[1]
    squares = first[2] + second[2] + gap * gap * first[0] * second[0] / count
    return [count, first[1] + gap * second[0] / count, squares, min(first[3], second[3]), max(first[4], second[4])]


def _packed(values: Mapping[Any, Any]) -> dict[str, Any]:
    """A mapping as two columns, which are compact, and keep keys that are numbers as numbers in JSON."""
    keys = np.array(list(values))
    return {"keys": keys if keys.dtype.kind == "i" else list(values), "values": np.array(list(values.values()))}


def _unpacked(packed: Mapping[str, Any]) -> dict[Any, Any]:
    keys = packed["keys"]
    return dict(zip(keys if isinstance(keys, list) else keys.tolist(), packed["values"].tolist(), strict=True))
