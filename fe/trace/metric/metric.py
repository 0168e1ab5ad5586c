"""The base class of metrics."""

import copy
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError
from fe._core.keys import Keys, base_key, ds_key, to_list
from fe._core.modes import selects
from fe._core.nest import map_leaves
from fe._core.part import made_at
from fe._plan.spec import TraceSpec
from fe.trace.trace import Trace

__all__ = ["Metric"]

State = dict[str, Any]


class Metric(Trace):
    """A score for a whole epoch, kept as a state that merges across batches, data sets and workers.

    A subclass defines `measure` and `result`, and `merge` unless its state simply adds up. A state is a dict of
    numbers, NumPy arrays and lists of those. The result for all data is logged as `key`, and that for each named data
    set as `key|ds_id`.

    Args:
        inputs: The keys that `measure` reads.
        outputs: The keys to log.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        per_ds: Whether to also log a result for each named data set.

    Attributes:
        higher_is_better: Which way the score improves, for traces such as BestModelSaver. None if neither.
    """

    higher_is_better: bool | None = None

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = ("eval", "test"), ds_id: Keys = None, per_ds: bool = True
    ) -> None:
        super().__init__(inputs=inputs, outputs=outputs, mode=mode, ds_id=ds_id)
        if not self.outputs:
            raise ValueError(f"{type(self).__name__} needs a name to log its result under, but got {outputs!r}.")
        self.per_ds = per_ds
        self.__fe_states__: dict[str, State] = {}

    def measure(self, data: Data) -> State:
        """The state of one batch. It is kept, so it must not share memory with the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define measure(self, data).")

    def merge(self, total: State, part: State) -> State:
        """The state of both together. Numbers and arrays add up, and lists join. It may change `total`."""
        for name, value in part.items():
            if isinstance(value, list):
                total[name].extend(value)
            else:
                _check_alike(self, name, np.shape(total[name]), np.shape(value))
                total[name] = total[name] + value
        return total

    def result(self, state: State) -> Any:
        """The score of a state: a number or an array, or a dict of those by output key. It must not change `state`."""
        raise NotImplementedError(f"{type(self).__name__} must define result(self, state).")

    def on_epoch_begin(self, data: Data) -> None:
        self.__fe_states__ = {}

    def on_batch_end(self, data: Data) -> None:
        add_part(self, current_ds_id(self), self.measure(data))

    def on_epoch_end(self, data: Data) -> None:
        if not self.__fe_states__:
            return
        whole = results_of(self, whole_state(self))
        data.update(whole)
        if not self.per_ds:
            return
        for ds_id in filter(None, sorted(self.__fe_states__)):
            results = results_of(self, self.__fe_states__[ds_id]) if len(self.__fe_states__) > 1 else whole
            data.update({ds_key(key, ds_id): value for key, value in results.items()})

    def get_outputs(self, ds_ids: str | Iterable[str] | None) -> list[str]:
        return outputs_per_ds(self, ds_ids if self.per_ds else None, self.outputs)

    def state_dict(self) -> dict[str, Any]:
        return {"states": copy.deepcopy(self.__fe_states__)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.__fe_states__ = {}
        self.merge_state_dict(state)

    def merge_state_dict(self, state: Mapping[str, Any]) -> None:
        """Add what another instance, with the same arguments, has seen of this epoch: pass its `state_dict()`."""
        for ds_id, part in state["states"].items():
            add_part(self, ds_id, copy.deepcopy(dict(part)))

    def __fe_spec__(self) -> TraceSpec:
        def higher_is_better(key: str) -> bool | None:
            return self.higher_is_better if base_key(key) in self.outputs else None

        return replace(super().__fe_spec__(), placement="merged", higher_is_better=higher_is_better)


class RowMetric(Metric):
    """A metric that needs every sample. Its state may hold lists of arrays, whose rows `np.concatenate` joins."""

    def merge(self, total: State, part: State) -> State:
        for name, value in part.items():
            if not isinstance(value, list):
                total[name] = total[name] + value
                continue
            chunks = total[name]
            for chunk in value:
                _check_alike(self, name, chunks[-1].shape[1:], chunk.shape[1:])
                chunks.append(chunk)
                # Joining chunks of like size keeps their number logarithmic, and so a checkpoint quick.
                while len(chunks) > 1 and 2 * len(chunks[-1]) >= len(chunks[-2]):
                    chunks[-2:] = [np.concatenate(chunks[-2:])]
        return total


def whole_state(metric: Metric) -> State:
    """The state of all the data that `metric` has seen in this epoch, which must be some."""
    # Sorted, so that floats add up in the same order after a resume.
    first, *others = (metric.__fe_states__[ds_id] for ds_id in sorted(metric.__fe_states__))
    return functools.reduce(metric.merge, others, copy.deepcopy(first)) if others else first


def results_of(metric: Metric, state: State) -> dict[str, Any]:
    """The score of a state, by output key."""
    result = metric.result(state)
    return map_leaves(_plain, result if isinstance(result, Mapping) else {metric.outputs[0]: result})


def add_part(metric: Metric, ds_id: str, part: State) -> None:
    """Merge `part` into what `metric` has seen of a data set."""
    states, part = metric.__fe_states__, map_leaves(_plain, part)
    states[ds_id] = metric.merge(states[ds_id], part) if ds_id in states else part


def _check_alike(metric: Metric, name: str, shape: tuple[int, ...], other: tuple[int, ...]) -> None:
    if shape != other:
        raise DataError(
            f"{type(metric).__name__} cannot add up batches of {metric.inputs} that differ in their number of classes "
            f"or channels: {name!r} has shape {shape}, then {other}. If the data sets differ, give each its own "
            f"metric, with ds_id and output_name.\n{made_at(metric)}"
        )


def current_ds_id(trace: Trace) -> str:
    """The data set whose batches `trace` is being given. Empty if it is unnamed, or outside a run."""
    return getattr(getattr(trace, "system", None), "ds_id", None) or ""


def outputs_per_ds(trace: Trace, ds_ids: str | Iterable[str] | None, keys: list[str]) -> list[str]:
    """`keys`, then each of them for each of the named data sets that `trace` sees."""
    named = sorted(ds_id for ds_id in to_list(ds_ids) if ds_id and selects(trace.ds_id, ds_id))
    return [ds_key(key, ds_id) for ds_id in ["", *named] for key in keys]


def ratio(part: float, whole: float) -> float:
    """`part / whole`, or NaN if there was nothing to score."""
    return part / whole if whole else math.nan


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
