"""Check a model against its requirements, and write the verdicts down."""

import json
import numbers
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fe._core.data import Data
from fe._core.errors import check_count, warn
from fe._core.files import PathLike, atomic_path
from fe._core.keys import Keys, parse_keys, to_list, unique
from fe._plan.spec import Priority, TraceSpec
from fe._report.document import printable, to_html, to_pdf
from fe._report.models import hash_models
from fe._state.describe import describe_error
from fe.trace.io._testing.case import TestCase
from fe.trace.io._testing.evidence import DS_ID, Evidence, Settings
from fe.trace.io._testing.pages import document_of, finding
from fe.trace.trace import Trace, say

__all__ = ["TestCase", "TestReport"]

_FORMAT = 1


class TestReport(Trace):
    """Judges each TestCase during `Estimator.test`, and writes `test_report.html`, `.pdf` and `.json`.

    Each test replaces the files. One that fails or is interrupted leaves a report that says so.

    Args:
        test_cases: The requirements.
        save_path: The folder to write in.
        test_title: The report's title. By default the experiment's name.
        data_id: The key of the samples' ids. Without it, failing samples are named by their position in the test.
        by: The keys that make subgroups, for each case that has no `by` of its own.
        cluster: A key, such as "patient", whose samples are not independent, and so are resampled together.
        confidence: The level of the intervals, in percent.
        resamples: How many bootstrap resamples each interval comes from. 0 gives no intervals.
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
        by = unique(parse_keys(by, "by"))
        self._settings: Settings = Settings(cases, data_id, by, cluster, float(confidence), int(resamples))
        labels = [key for key in self._settings.label_keys() if key != DS_ID]
        super().__init__(unique([*(key for case in cases for key in case._keys), *labels]), mode="test")
        self.save_path: Path = Path(save_path).expanduser()
        self.test_title: str | None = test_title
        self._evidence: Evidence | None = None
        self._models: dict[str, str | None] = {}
        self._failed: list[str] = []

    def _failures(self) -> list[str]:
        """A line for each case that the latest test failed, or one that says why that test did not finish."""
        return list(self._failed)

    def state_dict(self) -> dict[str, Any]:
        return {"failed": list(self._failed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._failed = list(state["failed"])

    def on_begin(self, data: Data) -> None:
        self._failed = []

    def on_epoch_begin(self, data: Data) -> None:
        self.save_path.mkdir(parents=True, exist_ok=True)
        self._models = hash_models(self.system.network)
        self._evidence = Evidence(self, self._settings)

    def on_batch_end(self, data: Data) -> None:
        if self._evidence:
            self._evidence.add(data, self.system.engine.latest.samples, self.system.ds_id)

    def on_epoch_end(self, data: Data) -> None:
        if self._evidence and self._evidence.count:
            cases = self._evidence.conclude(data)
            self._failed = [_line(f"{case['description']}: {finding(case)}") for case in cases if not case["passed"]]
            path = self._write(self._evidence, "failed" if self._failed else "passed", cases)
            for line in self._failed:
                say(self, f"Failed: {line}")
            say(self, f"{len(cases) - len(self._failed)} of {len(cases)} cases passed. The report is {path}")

    def on_close(self, error: BaseException | None) -> None:
        if self._evidence:
            stopped = "The test was stopped early." if self.system.stop_training else "The test had no samples."
            reason = f"The test ended with {describe_error(error)}" if error else stopped
            self._failed = [_line(f"No case was judged. {reason}")]
            try:
                self._write(self._evidence, "incomplete", [], reason)
            except OSError as fault:  # The error that ended the test matters more.
                warn(f"TestReport could not note in {self.save_path} that the test did not finish: {fault}")

    def _write(self, evidence: Evidence, outcome: str, cases: list[dict[str, Any]], error: str | None = None) -> Path:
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
            "models": [{"name": model, "weights_sha256": digest} for model, digest in self._models.items()],
            "samples": evidence.count,
            "data": dict(Counter(evidence.labels[DS_ID][: evidence.count])),
            "data_id": settings.data_id,
            "bootstrap": {key: getattr(settings, key) for key in ("confidence", "resamples", "cluster")},
            "cases": cases,
        }
        stem, document = self.save_path / "test_report", document_of(record)
        for suffix in (".html", ".pdf"):  # Should one of them fail, no older verdict is left beside the new record.
            stem.with_suffix(suffix).unlink(missing_ok=True)
        _save(stem.with_suffix(".json"), (json.dumps(record, indent=1, allow_nan=False) + "\n").encode())
        _save(stem.with_suffix(".html"), to_html(document).encode())
        _save(stem.with_suffix(".pdf"), to_pdf(document))
        return stem.with_suffix(".html")

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            priority=Priority.READ_ALL,
            monitors=frozenset(self._settings.result_keys()),
            folders=(self.save_path,),
            failures=self._failures,
        )


def _line(text: str) -> str:
    return " ".join(printable(text).split())


def _save(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)
