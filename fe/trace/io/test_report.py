"""Check a model against its requirements, and write the verdicts down."""

import contextlib
import json
import numbers
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from fe._core.data import Data
from fe._core.errors import check_count, warn
from fe._core.files import Location, PathLike, as_path, write_file
from fe._core.hiding import showing
from fe._core.keys import Keys, parse_keys, to_list, unique
from fe._core.previous import Previous
from fe._plan.spec import Priority, TraceSpec
from fe._report.document import printable, to_html, to_pdf
from fe._report.visible import visible_text
from fe._report.weights import Weights, which_weights
from fe._state.describe import describe_error
from fe.schedule.schedule import all_values
from fe.trace.io._testing.case import TestCase
from fe.trace.io._testing.evidence import DS_ID, Evidence, Settings
from fe.trace.io._testing.pages import document_of, finding, omissions
from fe.trace.io._testing.subject import decisions, left_out
from fe.trace.trace import Trace, say

__all__ = ["TestCase", "TestReport"]

_FORMAT = 2


class TestReport(Trace):
    """Judges each TestCase during `Estimator.test`, and writes `test_report.html`, `.pdf` and `.json`.

    A new `fit`, and a test with another result, first move the files to `previous/<number>`. A test that fails or is
    interrupted leaves a report that says so.

    Args:
        test_cases: The requirements.
        save_path: The folder or URI to write in.
        test_title: The report's title. By default the experiment's name.
        data_id: The key of the samples' ids. Without it, failing samples are named by their position in the test.
        by: The keys that make subgroups, for each case that has no `by` of its own.
        cluster: A key, such as "patient", whose samples are not independent, and so are resampled together.
        confidence: The level of the intervals, in percent.
        resamples: How many bootstrap resamples an interval comes from, unless it is exact. 0 gives no intervals.
        max_skipped: How many samples `Pipeline(on_error="skip")` may skip before the test fails. Below 1, a share.
    """

    __test__ = False  # For pytest, which would take this for a class of tests.

    def __init__(
        self,
        test_cases: TestCase | Iterable[TestCase],
        save_path: PathLike,
        test_title: str | None = None,
        data_id: str | None = None,
        *,
        by: Keys = None,
        cluster: str | None = None,
        confidence: float = 95,
        resamples: int = 1000,
        max_skipped: float = 0,
    ) -> None:
        cases = to_list(test_cases)
        if not (cases and all(isinstance(case, TestCase) for case in cases)):
            raise TypeError(f"test_cases takes one or more TestCase(description, criteria), but got {test_cases!r}.")
        for name, text in (("test_title", test_title), ("data_id", data_id), ("cluster", cluster)):
            if not isinstance(text, str | None):
                raise TypeError(f"{name} takes one string, but got {text!r}.")
        if not (isinstance(confidence, numbers.Real) and 50 <= float(confidence) < 100):
            raise ValueError(f"confidence is a percentage from 50 to below 100, such as 95, but got {confidence!r}.")
        if 0 < check_count("resamples", resamples, minimum=0) < 100:
            raise ValueError(f"An interval needs at least 100 resamples, but got {resamples}. 0 gives no intervals.")
        if cluster and not (resamples and any(case.aggregate for case in cases)):
            raise ValueError("cluster shapes the intervals, so it needs an aggregate case, and resamples above 0.")
        if not resamples and any(case.on_interval for case in cases):
            raise ValueError("A case with on_interval=True needs intervals, so resamples must be above 0.")
        if not (isinstance(max_skipped, numbers.Real) and 0 < float(max_skipped) < 1):
            check_count("max_skipped, unless it is a share below 1,", max_skipped, minimum=0)
        self._max_skipped: float = max_skipped
        self._skipped_before: int = 0
        by = unique(parse_keys(by, "by"))
        self._settings: Settings = Settings(cases, data_id, by, cluster, float(confidence), int(resamples))
        labels = [key for key in self._settings.label_keys() if key != DS_ID]
        super().__init__(unique([*(key for case in cases for key in case._keys), *labels]), mode="test")
        self.save_path: Location = as_path(save_path, "save_path")
        self.test_title: str | None = test_title
        self._evidence: Evidence | None = None
        self._models: dict[str, Weights] = {}
        self._failed: list[str] = []
        self._omitted: list[str] = []

    def _failures(self) -> list[str]:
        """A line for each case that the latest test failed, or one that says why that test did not finish."""
        return list(self._failed)

    def state_dict(self) -> dict[str, Any]:
        return {"failed": list(self._failed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._failed = list(state["failed"])

    def on_begin(self, data: Data) -> None:
        self._failed, self._omitted = [], []

    def on_epoch_begin(self, data: Data) -> None:
        self.save_path.mkdir(parents=True, exist_ok=True)
        self._models = which_weights(self.system)
        self._skipped_before = len(self.system.pipeline.runtime.skipped)
        self._evidence = Evidence(self, self._settings)

    def on_batch_end(self, data: Data) -> None:
        if self._evidence:
            self._evidence.add(data, self.system.engine.latest.samples, self.system.ds_id)

    def on_epoch_end(self, data: Data) -> None:
        if self._evidence and self._evidence.count:
            cases = self._evidence.conclude(data)
            self._failed = [_line(f"{case['description']}: {finding(case)}") for case in cases if not case["passed"]]
            passed, error = len(cases) - len(self._failed), self._too_many_skipped(self._evidence.count)
            self._failed += [error] if error else []
            missing = left_out(self.system, Counter(self._evidence.labels[DS_ID]), self._skipped())
            path = self._write(self._evidence, "failed" if self._failed else "passed", cases, error, missing)
            for line in self._failed:
                say(self, f"Failed: {line}")
            if missing:
                self._omitted = [omissions(missing)]
                say(self, self._omitted[0])
            say(self, f"{passed} of {len(cases)} cases passed. The report is {path}")

    def _skipped(self) -> list[dict[str, Any]]:
        return self.system.pipeline.runtime.skipped[self._skipped_before :]

    def _too_many_skipped(self, scored: int) -> str | None:
        count, most = len(self._skipped()), self._max_skipped
        if (count / (count + scored) if 0 < most < 1 else count) <= most:
            return None
        return f"The test fails, as {count} of its samples could not be loaded, and max_skipped is {most:g}."

    def on_close(self, error: BaseException | None) -> None:
        if self._evidence:
            stopped = "The test was stopped early." if self.system.stop_training else "The test had no samples."
            with showing(visible_text(self.system)):
                reason = f"The test ended with {describe_error(error)}" if error else stopped
            self._failed = [_line(f"No case was judged. {reason}")]
            try:
                self._write(self._evidence, "incomplete", [], reason)
            except OSError as fault:  # The error that ended the test matters more.
                warn(f"TestReport could not note in {self.save_path} that the test did not finish: {fault}")

    def _write(
        self,
        evidence: Evidence,
        outcome: str,
        cases: list[dict[str, Any]],
        error: str | None = None,
        missing: Sequence[Mapping[str, Any]] = (),
    ) -> Location:
        system, settings, self._evidence = self.system, self._settings, None
        name = None if system.experiment_name is None else str(system.experiment_name)
        record = {
            "format": _FORMAT,
            "title": self.test_title or name or "Test report",
            "outcome": outcome,
            "error": error,
            "time": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
            "fe": sys.modules["fe"].__version__,
            "experiment": name,
            "epoch": system.epoch_idx,
            "step": system.global_step,
            "models": [
                {"name": model, "weights_sha256": its["sha256"], "weights": its["text"], "not_best": its["not_best"]}
                for model, its in self._models.items()
            ],
            "samples": evidence.count,
            "data": dict(Counter(evidence.labels[DS_ID][: evidence.count])),
            "left_out": list(missing),
            "skipped": [{key: row[key] for key in ("ds_id", "index", "file", "op")} for row in self._skipped()],
            "decisions": list(decisions(system, settings.result_keys())) if cases else [],
            "data_id": settings.data_id,
            "bootstrap": {key: getattr(settings, key) for key in ("confidence", "resamples", "cluster")},
            "cases": cases,
        }
        (as_json, html, pdf), document = self._files(), document_of(record)
        text = json.dumps(record, indent=1, allow_nan=False) + "\n"
        contents: dict[Location, str | bytes] = {html: to_html(document), pdf: to_pdf(document), as_json: text}
        is_linked = any(trace.__fe_spec__().on_export for trace in all_values(system.engine.plan.traces.given))
        if is_linked or not _same_but_for_time(as_json, text):  # A Traceability record holds each test's hashes.
            Previous().move(self._files())
        for path, content in contents.items():
            write_file(path, content)
        return html

    def _files(self) -> list[Location]:
        return [self.save_path / f"test_report{suffix}" for suffix in (".json", ".html", ".pdf")]

    def _start(self, previous: Previous) -> None:
        if previous.new_run:
            previous.move(self._files())

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            priority=Priority.READ_ALL,
            monitors=frozenset(self._settings.result_keys()),
            folders=(self.save_path,),
            files=self._files,
            on_start=self._start,
            failures=self._failures,
            omissions=lambda: list(self._omitted),
        )


def _line(text: str) -> str:
    return " ".join(printable(text).split())


def _same_but_for_time(path: Location, text: str) -> bool:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return {**json.loads(path.read_bytes()), "time": None} == {**json.loads(text), "time": None}
    return False
