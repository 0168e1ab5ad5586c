"""The losses and monitored keys: logged at log steps, and averaged over each epoch."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError
from fe._core.keys import ds_key, to_list
from fe.backend._dispatch import to_number
from fe.trace.trace import Stage, Trace

_BACKLOG = 32
"""Batches are added up this many at a time, since reading a value from a GPU waits for it."""


class Means(Trace):
    """Weighs each sample once. A loss becomes one number; any other key keeps its shape, less a leading batch axis.

    Args:
        losses: The loss keys.
        logged: Other keys to log.
        unlogged: Keys that traces read at the end of an epoch.
        skippable: The losses whose UpdateOp leaves out a batch that is not finite, as their training mean then does.
    """

    def __init__(self, losses: Set[str], logged: Set[str], unlogged: Set[str], skippable: Set[str]) -> None:
        super().__init__()
        self._skippable = skippable
        self._losses, self._logged = losses, losses | logged
        self.keys = sorted(self._logged | unlogged)
        self.on_epoch_begin(Data())

    def _stage(self) -> Stage:
        return Stage.MEASURE

    def _higher_is_better(self, key: str) -> bool | None:
        return False if key in self._losses else None

    def split_keys(self, present: Set[str], ds_ids: Iterable[str]) -> list[str]:
        """The `key|ds_id` results of an epoch in which the keys `present` come with each batch."""
        return [ds_key(key, ds_id) for key in self.keys if key in present for ds_id in to_list(ds_ids)]

    def on_epoch_begin(self, data: Data) -> None:
        self._totals: dict[str, dict[str, list[Any]]] = {}
        self._per_sample: dict[str, bool] = {}
        self._backlog: list[tuple[str, str, Any, int]] = []

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        logs = system.mode == "train" and system._is_log_step()
        for key in self.keys:
            if key in system._outputs:
                value = system._outputs[key]
                self._backlog.append((key, system.ds_id, value, system._samples))
                if logs and key in self._logged:
                    array = to_number(value)
                    data.write_with_log(key, array.mean() if key in self._losses and array.ndim else data[key])
        if len(self._backlog) >= _BACKLOG * len(self.keys):
            self._add_backlog()

    def _add_backlog(self) -> None:
        for key, ds_id, value, samples in self._backlog:
            array = to_number(value)
            if array.dtype.kind not in "biuf":
                continue
            if key in self._skippable and self.system.mode == "train" and not np.isfinite(array).all():
                continue
            if key in self._losses:
                total = array.mean(dtype=np.float64) * samples if array.ndim else float(array) * samples
            elif self._per_sample.setdefault(key, array.shape[:1] == (samples,)):
                total = array.sum(axis=0, dtype=np.float64)
            else:
                total = array.astype(np.float64) * samples
            entry = self._totals.setdefault(key, {}).setdefault(ds_id, [np.zeros_like(total), 0])
            if np.shape(total) != np.shape(entry[0]):
                raise DataError(
                    f"{key!r} cannot be averaged over the epoch: its shape changes from {np.shape(entry[0])} to "
                    f"{np.shape(total)}. Reduce it in the Network, or stop monitoring it."
                )
            entry[:] = entry[0] + total, entry[1] + samples
        self._backlog.clear()

    def on_epoch_end(self, data: Data) -> None:
        self._add_backlog()
        for key, by_ds in self._totals.items():
            # In training, the history holds single batches, and the epoch's last may be one of them.
            logs = key in self._logged and self.system.mode != "train"
            write = data.write_with_log if logs else data.write_without_log
            write(key, _mean(sum(total for total, _ in by_ds.values()), sum(count for _, count in by_ds.values())))
            for ds_id, (total, count) in by_ds.items():
                if ds_id:
                    write(ds_key(key, ds_id), _mean(total, count))

    def state_dict(self) -> dict[str, Any]:
        self._add_backlog()
        totals = {
            key: {ds_id: [np.array(total), count] for ds_id, (total, count) in by_ds.items()}
            for key, by_ds in self._totals.items()
        }
        return {"totals": totals, "per_sample": dict(self._per_sample)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals = {key: {ds: list(entry) for ds, entry in by_ds.items()} for key, by_ds in state["totals"].items()}
        self._per_sample, self._backlog = dict(state["per_sample"]), []


def _mean(total: Any, count: int) -> Any:
    mean = total / count
    return mean if np.ndim(mean) else float(mean)
