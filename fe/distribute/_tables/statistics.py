"""The statistics that a TorchEstimator returns."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._plan.spec import Priority, TraceSpec
from fe.backend._dispatch import to_number
from fe.distribute._tables.columns import LOSS
from fe.summary import Summary
from fe.summary.summary import plain
from fe.trace.trace import Trace

Entry = dict[str, Any]

_KEY = "worker_statistics"
_PREFIXES = {"train": "train", "eval": "val"}


class Statistics(Trace):
    """Tallies each worker's own samples, loss and time, and leaves them in the history after each mode of an epoch.

    Args:
        info: What traces find as `self.system.info`.
    """

    def __init__(self, info: Mapping[str, Any]) -> None:
        super().__init__()
        self._info = info
        self._tallies: dict[int, np.ndarray] = {}
        """By rank: the samples, the sum of their losses, and the seconds between steps and in them."""
        self._place = ("train", 0)
        self._ended = self._begun = 0.0
        self._samples = 0

    def _bind(self) -> None:
        vars(self.system)["info"] = self._info

    def on_begin(self, data: Data) -> None:
        self._ended = time.perf_counter()

    def on_epoch_begin(self, data: Data) -> None:
        self._tallies, self._ended = {}, time.perf_counter()

    def on_batch_begin(self, data: Data) -> None:
        self._begun, self._samples = (
            time.perf_counter(),
            self.system.engine.latest.samples,
        )  # Later, it is the whole batch's.

    def on_batch_end(self, data: Data) -> None:
        system, loss = self.system, float(to_number(data[LOSS]))
        waited, self._ended = self._begun - self._ended, time.perf_counter()
        tally = np.array([self._samples, loss * self._samples, waited, self._ended - self._begun])
        self._add({system.engine.group.rank: tally})
        self._place = (system.mode, system.epoch_idx)

    def on_epoch_end(self, data: Data) -> None:
        self._record(self.system.mode, self.system.epoch_idx, plain(data.read_logs()), data)

    def on_end(self, data: Data) -> None:
        """Record an epoch that a trace cut short. Only rank 0 can tell, as it alone gets `on_epoch_end`."""
        group = self.system.engine.group
        if group.broadcast(bool(self._tallies) and self._place[1] > 0):
            parts, self._tallies = group.gather(self._tallies), {}
            for part in parts:
                self._add(part)
            if not group.rank:
                self.system.engine.plan.traces.means.on_epoch_end(means := Data())
                self._record(*self._place, {}, means)

    def _add(self, tallies: Mapping[int, np.ndarray]) -> None:
        for rank, tally in tallies.items():
            self._tallies[rank] = self._tallies.get(rank, 0) + tally

    def _record(self, mode: str, epoch: int, logs: Entry, means: Data) -> None:
        system, count = self.system, max(self.system.engine.group.size, max(self._tallies, default=0) + 1)
        workers = np.array([self._tallies.get(rank, np.zeros(4)) for rank in range(count)])
        logs = {key: value for key, value in logs.items() if key != LOSS}
        record = {"epoch": epoch, "workers": workers, "logs": logs, LOSS: float(means.get(LOSS, np.nan))}
        system.summary.history[mode][_KEY][system.global_step] = record
        self._tallies = {}

    def state_dict(self) -> dict[str, Any]:
        return {"tallies": dict(self._tallies)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tallies = dict(state["tallies"])

    def merge_state_dict(self, state: Mapping[str, Any]) -> None:
        self._add(state["tallies"])

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), priority=Priority.REPORT, placement="merged", bind=self._bind)


def take_statistics(summary: Summary, profile: bool, reduce: bool, after: int) -> list[Any]:
    """Move Statistics' records out of `summary`. An epoch past `after` gives a dict or, unless `reduce`, a list."""
    epochs: dict[int, list[Entry]] = {}
    for mode in _PREFIXES:
        for record in summary.history.get(mode, {}).pop(_KEY, {}).values():
            rows = [_whole(record["workers"])] if reduce else record["workers"]
            entries = epochs.setdefault(record["epoch"], [])
            entries += [{"epoch": record["epoch"]} for _ in rows[len(entries) :]]
            for entry, row in zip(entries, rows, strict=False):
                _fill(entry, mode, row, record["logs"], profile)
                if reduce and LOSS in record:  # It weighs each batch by its count, and not by its rows.
                    entry[f"{_PREFIXES[mode]}_loss"] = record[LOSS]
    return [entries[0] if reduce else entries for epoch, entries in sorted(epochs.items()) if epoch > after]


def _whole(workers: np.ndarray) -> np.ndarray:
    return np.concatenate([workers[:, :2].sum(axis=0), workers[:, 2:].mean(axis=0)])


def _fill(entry: Entry, mode: str, row: np.ndarray, logs: Entry, profile: bool) -> None:
    prefix, (samples, total, waited, worked) = _PREFIXES[mode], map(float, row)
    entry[f"{prefix}_num_samples" if "num_samples" in entry else "num_samples"] = int(samples)
    entry[f"{prefix}_loss"] = total / samples if samples else float("nan")
    entry.update({f"{prefix}_{key}": value for key, value in logs.items()})
    if profile:
        times = {
            f"{prefix}_seconds": waited + worked,
            f"{prefix}_data_seconds": waited,
            f"{prefix}_step_seconds": worked,
        }
        entry.setdefault("profile", {}).update(times)
