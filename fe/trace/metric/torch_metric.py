"""Score with a metric of the torchmetrics library."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import GraphError, did_you_mean
from fe._core.imports import require
from fe._core.keys import Keys, base_key, parse_keys
from fe._core.nest import map_leaves
from fe._core.part import made_at
from fe._plan.spec import TraceSpec
from fe.backend._dispatch import framework_name, get_framework, to_number
from fe.trace.trace import Trace

if TYPE_CHECKING:
    import torchmetrics


class TorchMetric(Trace):
    """Logs a torchmetrics `Metric` or `MetricCollection` over each epoch. It needs the extra `torchmetrics`.

    With several workers it runs on the first, which is given each whole batch in order, so any metric is exact.

    Args:
        metric: The metric. A copy of it is used.
        inputs: The keys to pass to its `update`, in order: as a rule the prediction, and then the truth.
        outputs: The key to log, by default the class's name in lower case. If the result is a dict or a tuple, the
            names of its entries to log, or a name for each of its items. By default all are logged.
        mode: The modes to run in.
        ds_id: The data sets to score together. None means all.
    """

    def __init__(
        self,
        metric: "torchmetrics.Metric | torchmetrics.MetricCollection",
        inputs: Keys,
        outputs: Keys = None,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
    ) -> None:
        library = require("torchmetrics", "torchmetrics", "TorchMetric")
        if not isinstance(metric, library.Metric | library.MetricCollection):
            raise TypeError(f"metric takes an instance of a torchmetrics Metric or MetricCollection, not {metric!r}.")
        self._metric = metric = copy.deepcopy(metric)
        metric.reset()
        collects = isinstance(metric, library.MetricCollection)
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(metric).__name__).lower()
        self._members = dict(metric.items()) if collects else {name: metric}
        self._named = bool(parse_keys(outputs, "outputs"))
        super().__init__(inputs, outputs or list(self._members), mode, ds_id)
        if not self.inputs:
            raise ValueError("inputs names the keys that the metric's update takes, such as ('y_pred', 'y').")
        self._parts = {path: part for path, part in metric.named_modules() if isinstance(part, library.Metric)}
        for part in self._parts.values():
            part.distributed_available_fn = _alone
        self._at_rest = {path: _numbers_of(part) for path, part in self._parts.items()}
        self._batches = 0

    def on_epoch_begin(self, data: Data) -> None:
        self._metric.reset()
        self._batches = 0

    def on_batch_end(self, data: Data) -> None:
        values = [map_leaves(_as_input, data[key]) for key in self.inputs]
        # One by one, since a collection would let some share their state, which a resume could not undo.
        for member in self._members.values():
            member.update(*_on_device_of(member, values))
        self._batches += 1

    def on_epoch_end(self, data: Data) -> None:
        if not self._batches:
            return
        result = self._metric.compute()
        if isinstance(result, tuple | list):
            names = self.outputs if self._named else [f"{self.outputs[0]}_{n}" for n in range(len(result))]
            if len(names) != len(result):
                raise GraphError(f"The metric gives {len(result)} results, but outputs is {names}.\n{made_at(self)}")
            result = dict(zip(names, result, strict=True))
        elif not isinstance(result, Mapping):
            result = {self.outputs[0]: result}
        for key in self.outputs if self._named else result:
            if key not in result:
                raise GraphError(
                    f"The metric gives {list(result)}, but not {key!r}.{did_you_mean(key, result)}\n{made_at(self)}"
                )
            data.write_with_log(key, map_leaves(_as_result, result[key]))

    def state_dict(self) -> dict[str, Any]:
        """Its declared states, and the numbers that have changed beside them, such as the count of updates."""
        parts = {}
        for path, part in self._parts.items():
            moved = {name: x for name, x in _numbers_of(part).items() if x != self._at_rest[path].get(name)}
            tensors = {name: x for name, x in vars(part).items() if _is_tensor(x) and name[0] != "_"}
            parts[path] = map_leaves(_as_array, {**moved, **tensors, **part.metric_state})
        return {"batches": self._batches, "parts": parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._metric.reset()
        if state["parts"].keys() != self._parts.keys() or any(
            part.metric_state.keys() - state["parts"][path].keys() for path, part in self._parts.items()
        ):
            raise ValueError("The saved state is that of another metric. Give this one other outputs.")
        self._batches = state["batches"]
        for path, part in self._parts.items():
            for name, value in state["parts"][path].items():
                tensors = map_leaves(lambda x: _as_input(x) if isinstance(x, np.ndarray | np.generic) else x, value)
                setattr(part, name, _on_device_of(part, tensors))

    def _higher_is_better(self, key: str) -> bool | None:
        alone = len(self._members) == 1 and self.outputs == [base_key(key)]
        member = next(iter(self._members.values())) if alone else self._members.get(base_key(key))
        return getattr(member, "higher_is_better", None)

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), higher_is_better=self._higher_is_better)


def _alone() -> bool:
    """Tells a metric that there are no other workers to wait for."""
    return False


def _is_tensor(value: Any) -> bool:
    return framework_name(value) == "torch" and get_framework("torch").is_tensor(value)


def _numbers_of(part: "torchmetrics.Metric") -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if type(value) in (bool, int, float)}


def _as_input(value: Any) -> Any:
    """A torch tensor that shares no memory with the batch, or text."""
    if _is_tensor(value):
        return value.detach().clone()
    if isinstance(value, str):
        return value
    array = np.array(to_number(value))
    if array.dtype.kind in "biufc":
        return get_framework("torch").to_host(array)
    return map_leaves(lambda item: item.decode() if isinstance(item, bytes) else item, array.tolist())


def _on_device_of(metric: "torchmetrics.Metric", value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(metric.device) if _is_tensor(leaf) else leaf, value)


def _as_array(value: Any) -> Any:
    return np.array(to_number(value)) if _is_tensor(value) else value


def _as_result(value: Any) -> Any:
    value = _as_array(value)
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value
