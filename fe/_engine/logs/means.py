"""The losses and monitored keys: logged at log steps, and averaged over each epoch."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError
from fe._core.keys import ds_key, to_list
from fe._engine.logs.mixed import PartMeans
from fe._plan.spec import InStep, Priority, Steps, TraceSpec
from fe.backend._dispatch import to_number
from fe.op.tensorop._tallies import read_tally
from fe.summary.system import is_log_step
from fe.trace.trace import Trace

_BACKLOG = 32
"""Batches are added up this many at a time, since reading a value from a GPU waits for it."""


class Means(Trace):
    """Weighs each sample once, or each token or pixel where a loss has counted those.

    A loss becomes one number; any other key keeps its shape, less a leading batch axis.

    Args:
        losses: The loss keys.
        logged: Other keys to log.
        unlogged: Keys that traces read at the end of an epoch.
        skippable: The losses whose UpdateOp leaves out a batch that is not finite, as their training mean then does.

    Attributes:
        keys: What it needs of each step.
    """

    def __init__(self, losses: Set[str], logged: Set[str], unlogged: Set[str], skippable: Set[str]) -> None:
        super().__init__()
        self._skippable = skippable
        self._losses, self._logged = losses, losses | logged
        self._averaged = sorted(self._logged | unlogged)
        self.keys = self._averaged
        self.on_epoch_begin(Data())

    def _higher_is_better(self, key: str) -> bool | None:
        return False if key in self._losses else None

    def split_keys(self, present: Set[str], ds_ids: Iterable[str]) -> list[str]:
        """The `key|ds_id` results of an epoch in which the keys `present` come with each batch."""
        return [ds_key(key, ds_id) for key in self._averaged if key in present for ds_id in to_list(ds_ids)]

    def on_epoch_begin(self, data: Data) -> None:
        self._totals: dict[str, dict[str, list[Any]]] = {}
        self._per_sample: dict[str, bool] = {}
        self._by_samples: set[str] = set()
        """The keys whose totals so far were stored without counts, so that this epoch must go on without."""
        self._parts: dict[str, dict[str, PartMeans]] = {}
        self._backlog: list[tuple[str, str, Any, int, Mapping[str, Any] | None]] = []

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        latest, progress = system.engine.latest, system.engine.progress
        outputs, samples, tallies = latest.values, latest.samples, latest.tallies
        logs, shared = progress.mode == "train" and is_log_step(system), system.engine.group.replicas > 1
        for key in self._averaged:
            if key not in outputs:
                continue
            value, tally, rank = outputs[key], tallies.get(key), len(getattr(outputs[key], "shape", ()))
            if rank > 1 and key not in self._losses:
                tally = None
            if tally and shared:
                tally = read_tally(tally)
                if not rank and "value 0" not in tally:  # It was averaged over the replicas by their samples.
                    value = outputs[key] = np.asarray(_of_batch(tally), to_number(value).dtype)
            self._backlog.append((key, progress.ds_id, value, samples, tally))
            if logs and key in self._logged:
                if rank and key in self._losses:
                    counted = tally and "count" in tally
                    mean = np.float32(_of_batch(read_tally(tally))) if counted else to_number(value).mean()  # type: ignore[arg-type]
                    data.write_with_log(key, mean)
                else:
                    data.write_with_log(key, data[key])
        if len(self._backlog) >= _BACKLOG * len(self._averaged):
            self._add_backlog()

    def _at_once(self, steps: Steps) -> Callable[[], None]:
        return functools.partial(self._add_steps, steps)

    def _add_steps(self, steps: Steps) -> None:
        """Adds up in the order of the steps, so that no sum depends on where the calls end."""
        self._add_backlog()
        ds_id, trains = self.system.ds_id, self.system.mode == "train"
        for key in filter(steps.values.__contains__, self._averaged):
            values, tally = steps.values[key], steps.tallies.get(key, {})
            if tally.keys() != {"mean", "count"} or key in self._by_samples:
                tally = {} if values.ndim > 2 and key not in self._losses else tally
                rows = ({name: column[at] for name, column in tally.items()} for at in range(steps.length))
                self._backlog += [(key, ds_id, value, steps.samples, next(rows)) for value in values]
                continue
            pairs = [
                (m * n if n else 0.0, float(n))
                for m, n in zip(tally["mean"].tolist(), tally["count"].tolist(), strict=True)
            ]
            if trains and key in self._skippable:
                pairs = [pair for pair in pairs if math.isfinite(pair[0])]
            entry = self._totals.setdefault(key, {}).setdefault(ds_id, [0.0, 0]) if pairs else []
            for total, count in pairs:
                entry[0], entry[1] = entry[0] + total, entry[1] + count

    def _add_backlog(self) -> None:
        for key, ds_id, value, samples, given in self._backlog:
            tally = read_tally(given) if given and key not in self._by_samples else {}
            if "total" in tally:
                if math.isfinite(tally["total"]) or not (key in self._skippable and self.system.mode == "train"):
                    entry = self._totals.setdefault(key, {}).setdefault(ds_id, [0.0, 0])
                    entry[:] = entry[0] + tally["total"], entry[1] + tally["count"]
                continue
            array = to_number(value)
            if array.dtype.kind not in "biuf":
                continue
            if key in self._skippable and self.system.mode == "train" and not np.isfinite(array).all():
                continue
            total: Any
            if key in self._losses:
                total = array.mean(dtype=np.float64) * samples if array.ndim else float(array) * samples
            elif self._per_sample.setdefault(key, array.shape[:1] == (samples,)):
                total = array.sum(axis=0, dtype=np.float64)
            else:
                total = array.astype(np.float64) * samples
            if "value 0" in tally and not array.ndim:
                self._parts.setdefault(key, {}).setdefault(ds_id, PartMeans()).add(float(array), samples, tally)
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
            write(key, self._mean(key, list(by_ds)))
            for ds_id in filter(None, by_ds):
                write(ds_key(key, ds_id), self._mean(key, [ds_id]))

    def _mean(self, key: str, ds_ids: list[str]) -> Any:
        total, count = (sum(self._totals[key][ds_id][at] for ds_id in ds_ids) for at in (0, 1))
        mean = total / count if count else total * np.nan
        if parts := [found for ds_id in ds_ids if (found := self._parts.get(key, {}).get(ds_id))]:
            mean = mean + PartMeans.correction(parts, count)
        return mean if np.ndim(mean) else float(mean)

    def state_dict(self) -> dict[str, Any]:
        self._add_backlog()
        totals = {
            key: {ds_id: [np.array(total), count] for ds_id, (total, count) in by_ds.items()}
            for key, by_ds in self._totals.items()
        }
        parts = {key: {ds: part.state_dict() for ds, part in by_ds.items()} for key, by_ds in self._parts.items()}
        return {
            "totals": totals,
            "per_sample": dict(self._per_sample),
            "parts": parts,
            "by_samples": sorted(self._by_samples),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals = {key: {ds: list(entry) for ds, entry in by_ds.items()} for key, by_ds in state["totals"].items()}
        self._per_sample, self._backlog = dict(state["per_sample"]), []
        self._parts = {
            key: {ds: PartMeans(saved) for ds, saved in by_ds.items()} for key, by_ds in state.get("parts", {}).items()
        }
        self._by_samples = set(state.get("by_samples", state["totals"]))

    def __fe_spec__(self) -> TraceSpec:
        spec = replace(super().__fe_spec__(), priority=Priority.MEASURE, higher_is_better=self._higher_is_better)
        return replace(spec, in_step=InStep(at_once=self._at_once))


def _of_batch(tally: Mapping[str, float]) -> float:
    """The value of a key for a whole batch. As in a step, a mean of nothing is 0."""
    return tally["sum"] / tally["pieces"] if "sum" in tally else tally["total"] / (tally["count"] or 1)
