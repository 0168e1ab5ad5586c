"""What one test run gathers, and the verdicts that follow from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, GraphError
from fe._core.hiding import showing
from fe._core.keys import unique
from fe._core.modes import selects
from fe._core.seeds import derive
from fe._report.visible import visible_text
from fe._state.describe import describe
from fe.backend._dispatch import to_number
from fe.summary.summary import ValWithError, plain
from fe.trace.adapt._run import loss_keys
from fe.trace.io._cells import as_text, per_sample
from fe.trace.io._testing.case import TestCase
from fe.trace.io._testing.intervals import FLAT, Interval, absent, of_resamples
from fe.trace.io._testing.ledger import MOST_VALUES, Ledger, SampleMean
from fe.trace.metric._proportion import Counts, exact_interval
from fe.trace.metric.metric import Metric
from fe.trace.trace import Trace

DS_ID = "ds_id"
_MOST_SUBGROUPS = 200

Subgroup = tuple[str, str] | None


class Settings(NamedTuple):
    """The arguments of a TestReport that bear on its results."""

    cases: Sequence[TestCase]
    data_id: str | None
    by: Sequence[str]
    cluster: str | None
    confidence: float
    resamples: int

    def by_of(self, case: TestCase) -> Sequence[str]:
        return self.by if case.by is None else case.by

    def subgroup_keys(self) -> list[str]:
        return unique(key for case in self.cases for key in self.by_of(case))

    def label_keys(self) -> list[str]:
        """The keys that name each sample, or something that it belongs to."""
        return unique(key for key in (self.data_id, self.cluster, *self.subgroup_keys()) if key)

    def result_keys(self) -> list[str]:
        return unique(key for case in self.cases if case.aggregate for key in case._keys)


class Evidence:
    """Follows one pass over the test data for `owner`.

    Attributes:
        count: How many samples there were so far.
        labels: Each sample's text under each of the label keys, and under "ds_id".
    """

    def __init__(self, owner: Trace, settings: Settings) -> None:
        self._owner, self._settings = owner, settings
        self.count = 0
        self.labels: dict[str, list[str]] = {key: [] for key in (*settings.label_keys(), DS_ID)}
        self._passes: list[list[bool]] = [[] for _ in settings.cases]
        self._ledgers: dict[str, Ledger] = {}
        self._obstacles: dict[str, str] = {}
        self._scores: dict[tuple[int, Subgroup, int], Any] = {}
        self._distinct: dict[str, set[str]] = {key: set() for key in settings.subgroup_keys()}
        split = {key for case in settings.cases if settings.by_of(case) for key in case._keys}
        for key in settings.result_keys():
            if settings.resamples or key in split:
                self._find_ledger(key)

    def _find_ledger(self, key: str) -> None:
        traces = self._owner.system.engine.plan.traces_of("test", self._owner.system.pass_idx)
        writers = [trace for trace in traces if key in trace.outputs]
        if writers and not isinstance(writers[-1], Metric):
            self._obstacles[key] = f"{type(writers[-1]).__name__}, which writes it, is not a fe.trace.metric.Metric"
            return
        metrics = [trace for trace in writers if isinstance(trace, Metric)]
        metric = metrics[-1] if metrics else SampleMean(key, key in loss_keys(self._owner))
        shared = (ledger for ledger in self._ledgers.values() if ledger.metric is metric)
        self._ledgers[key] = next(shared, None) or Ledger(metric)

    def add(self, data: Data, size: int, ds_id: str) -> None:
        """Take in one batch."""
        for key, labels in self.labels.items():
            new = [ds_id] * size if key == DS_ID else _labels(key, data[key], size)
            labels += new
            self._distinct.get(key, set()).update(new)
            if len(self._distinct.get(key, ())) > _MOST_SUBGROUPS:
                raise DataError(
                    f"by={key!r} makes more than {_MOST_SUBGROUPS} subgroups. Put its values into bands first."
                )
        for case, passes in zip(self._settings.cases, self._passes, strict=True):
            if not case.aggregate:
                values = {key: _arrays(_read(case, data, key)) for key in case._keys}
                passes += case._judge_samples(values, size).tolist()
        for ledger in {id(ledger): ledger for ledger in self._ledgers.values()}.values():
            if selects(ledger.metric.ds_id, ds_id):
                ledger.add(data, self.count, size, self._owner.system.engine.latest.tallies)
        self._obstacles |= {key: ledger.obstacle for key, ledger in self._ledgers.items() if ledger.obstacle}
        self._need_subgroups()
        self.count += size

    def _need_subgroups(self) -> None:
        for case in self._settings.cases:
            if not (case.aggregate and self._settings.by_of(case)):
                continue
            for key in case._keys:
                if key in self._obstacles:
                    raise GraphError(
                        f"{key!r} cannot be worked out for each subgroup, since {self._obstacles[key]}. "
                        f"Change that, or pass by=() to {case._label()}"
                    )

    def conclude(self, data: Data) -> list[dict[str, Any]]:
        """Each case with its verdict, as JSON values. `data` holds the results of the whole test."""
        cases = self._settings.cases
        totals = {key: plain(_read(case, data, key)) for case in cases if case.aggregate for key in case._keys}
        for key in [key for key in self._ledgers if key not in self._obstacles]:
            if not _same(self._score(key, None, 0)[0], totals[key]):
                self._obstacles[key] = "measuring the samples one at a time gives another result than whole batches do"
        self._need_subgroups()
        records = []
        for case, passes in zip(cases, self._passes, strict=True):
            passed = np.array(passes, bool)
            found = {
                subgroup: self._of_results(case, subgroup, totals)
                if case.aggregate
                else self._of_samples(case, passed[self._members(subgroup)])
                for subgroup in (None, *self._subgroups(case))
            }
            with showing(visible_text(self._owner.system)):
                criteria = case._source()
            record = {
                "description": case.description,
                "criteria": criteria,
                "aggregate": case.aggregate,
                "on_interval": case.on_interval,
                "passed": all(result["passed"] for result in found.values() if result),
                "overall": found.pop(None),
                "subgroups": [
                    {"by": group[0], "name": group[1], **result} for group, result in found.items() if group and result
                ],
            }
            if not case.aggregate:
                record |= {"fail_threshold": float(case.fail_threshold), "failing": self._identify(~passed)}
            records.append(record)
        return records

    def _subgroups(self, case: TestCase) -> Iterator[Subgroup]:
        for key in self._settings.by_of(case):
            yield from ((key, name) for name in sorted(self._distinct[key], key=_by_number))

    def _members(self, subgroup: Subgroup) -> np.ndarray:
        if subgroup is None:
            return np.ones(self.count, bool)
        return np.array([label == subgroup[1] for label in self.labels[subgroup[0]]], bool)

    def _identify(self, chosen: np.ndarray) -> list[dict[str, Any]]:
        ids = self.labels.get(self._settings.data_id or "")
        return [
            {"position": row, "id": ids[row] if ids else None, "ds_id": self.labels[DS_ID][row]}
            for row in np.flatnonzero(chosen).tolist()
        ]

    def _of_samples(self, case: TestCase, passed: np.ndarray) -> dict[str, Any]:
        failures = int((~passed).sum())
        return {"passed": case._allows(failures, len(passed)), "samples": len(passed), "failures": failures}

    def _of_results(self, case: TestCase, subgroup: Subgroup, totals: Mapping[str, Any]) -> dict[str, Any] | None:
        """None for a subgroup that lies outside the data sets which a metric scores."""
        values, records, bounds, sizes = {}, {}, {}, []
        for key in case._keys:
            value, size, counts = totals[key], self.count, None
            if key in self._ledgers and key not in self._obstacles:
                if not (size := len(self._chosen(key, subgroup))):
                    return None
                value = self._score(key, subgroup, 0)[0] if subgroup else value
                counts = self._counts(key, subgroup, value)
            values[key], interval = _point(value), self._interval(key, subgroup, value, counts)
            records[key] = {
                "value": _stored(values[key]),
                "interval": _stored(interval.bounds),
                "method": interval.method,
                "counts": _stored(counts),
                "note": interval.note,
            }
            if interval.bounds and interval.note != FLAT:
                bounds[key] = interval.bounds
            sizes.append(size)
        passed = bool(case._judge(values).all())
        if case.on_interval:
            passed = passed and len(bounds) == len(values) and case._holds_within(bounds)
        return {"passed": passed, "samples": min(sizes), "values": records}

    def _chosen(self, key: str, subgroup: Subgroup) -> np.ndarray:
        """Which of the samples that were measured for `key` are in a subgroup."""
        return np.flatnonzero(self._members(subgroup)[np.array(self._ledgers[key].rows, int)])

    def _score(self, key: str, subgroup: Subgroup, resamples: int) -> tuple[Any, list[Any]]:
        """The result for a subgroup, and that of each resample of it."""
        ledger, cluster = self._ledgers[key], self._settings.cluster
        if (id(ledger), subgroup, resamples) not in self._scores:
            chosen = self._chosen(key, subgroup)
            units = np.array(self.labels[cluster])[np.array(ledger.rows, int)[chosen]] if cluster else chosen
            rng = np.random.default_rng(derive(*(subgroup or ())))
            scores = ledger.score(chosen, units, resamples, rng) if len(chosen) else ({}, [])
            self._scores[id(ledger), subgroup, resamples] = scores
        whole, draws = self._scores[id(ledger), subgroup, resamples]
        return whole.get(key, math.nan), [_point(draw.get(key, math.nan)) for draw in draws]

    def _counts(self, key: str, subgroup: Subgroup, value: Any) -> Counts | None:
        """The successes and the trials whose quotient is `value`, if it is one."""
        ledger = self._ledgers[key]
        counts = ledger.counts(self._chosen(key, subgroup)) if key == ledger.metric.outputs[0] else None
        if counts and _same(counts[0] / np.where(np.asarray(counts[1]) > 0, counts[1], math.nan), value):
            return counts
        return None

    def _interval(self, key: str, subgroup: Subgroup, value: Any, counts: Counts | None) -> Interval:
        settings = self._settings
        if isinstance(value, ValWithError) and not (counts and settings.resamples):
            return Interval([value.y_min, value.y_max], "own", "The interval is the metric's own.")
        value = _point(value)
        if not settings.resamples:
            return Interval()
        if key in self._obstacles:
            return absent(self._obstacles[key])
        if np.asarray(value).dtype.kind not in "biuf":
            return absent("it is not a number")
        if np.size(value) > MOST_VALUES:
            return absent(f"it has over {MOST_VALUES} values")
        if np.isnan(value).all():
            return absent("it is undefined: there is nothing to count")
        if counts and self._ledgers[key].single and not settings.cluster:
            return Interval([bound[()] for bound in exact_interval(*counts, settings.confidence)], "exact")
        if draws := self._score(key, subgroup, settings.resamples)[1]:
            return of_resamples(value, draws, settings.confidence)
        return absent(f"there is only one {settings.cluster or 'sample'}")


def _point(value: Any) -> Any:
    return value.y if isinstance(value, ValWithError) else value


def _read(case: TestCase, data: Data, key: str) -> Any:
    if key not in data:
        where = "the test's results" if case.aggregate else "each batch"
        raise GraphError(f"{key!r} is not among {where}. Pass aggregate={not case.aggregate} to {case._label()}")
    return data[key]


def _labels(key: str, value: Any, size: int) -> list[str]:
    labels = list(map(as_text, per_sample(value)))
    if len(labels) != size:
        raise DataError(f"TestReport needs {key!r} for each of the batch's {size} samples, but it has {len(labels)}.")
    return labels


def _arrays(value: Any) -> Any:
    """A copy of a batch's value in NumPy, with text as `str` on either framework. A ragged one is a list."""
    if isinstance(value, Mapping):
        return {key: _arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_arrays(item) for item in value]
        return np.array(items) if len({getattr(item, "shape", id(item)) for item in items}) == 1 else items
    array = np.array(to_number(value))
    if array.dtype.kind in "OS" and all(isinstance(item, str | bytes) for item in array.flat):
        return np.array(list(map(as_text, array.flat))).reshape(array.shape)
    return array


def _same(one: Any, other: Any) -> bool:
    one, other = (np.asarray(_point(value)) for value in (one, other))
    if one.shape != other.shape or {one.dtype.kind, other.dtype.kind} - set("biuf"):
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=1e-4, atol=1e-7, equal_nan=True)


def _stored(value: Any) -> Any:
    """A result as JSON, which has no NaN or infinity: those become text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_stored, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else describe(value)


def _by_number(name: str) -> tuple[float, str]:
    try:
        number = float(name)
    except ValueError:
        number = math.inf
    return number if number == number else math.inf, name
