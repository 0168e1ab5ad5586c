"""Keep a run in an MLflow tracking store."""

import itertools
import re
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import warn
from fe._core.files import local_copy
from fe._core.imports import require
from fe._core.previous import Previous
from fe._core.seeds import host_rng_kept
from fe._plan.spec import InStep, Priority, TraceSpec, nothing_due
from fe._report.rerun import scratch_folder
from fe._state.identity import Identity
from fe.summary.summary import ValWithError
from fe.summary.system import status_of
from fe.trace.io.test_report import TestReport
from fe.trace.io.traceability import Traceability
from fe.trace.trace import Trace, say

_SECONDS_BETWEEN_SENDS = 10
_MOST_VALUES = 100
"""An array with more values than this is not logged."""
_LONGEST_NAME = 240
_STATUS = "fe.status"
_STATUSES = {"completed": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class MLflow(Trace):
    """Logs the run's settings, its history and its reports to one MLflow run. It needs the extra `mlflow`.

    A resumed `fit`, and a later `evaluate` or `test`, continue that run, with a RestoreWizard in a new process too.
    It leaves MLflow's active run and its global settings alone.

    Args:
        experiment: The experiment's name, which is made if need be. By default the name given to `fit`, or "fe".
        tracking_uri: The store, such as "sqlite:///mlflow.db". By default MLflow's, as `MLFLOW_TRACKING_URI` sets it.
        run_name: The name of a new run. By default MLflow makes one up.
        tags: More tags for a new run.

    Attributes:
        run_id: MLflow's id of the run, once there is one.
    """

    def __init__(
        self,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        *,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        for name, text in (("experiment", experiment), ("tracking_uri", tracking_uri), ("run_name", run_name)):
            if not isinstance(text, str | None):
                raise TypeError(f"{name} takes one string, but got a {type(text).__name__}.")
        _mlflow()
        self._experiment, self._uri, self._run_name = experiment, tracking_uri, run_name
        self._tags = {name: str(value) for name, value in (tags or {}).items()}
        self.run_id: str | None = None
        self._client: Any = None
        self._settings: dict[str, str] = {}
        self._stored: dict[tuple[str, int], float] = {}
        """By name and step, the values that the store has."""
        self._sent_to = 0
        """The step before which all of the history has been sent."""
        self._due = 0.0
        self._trained: str | None = None
        """In a test or an evaluation, how the run's training has ended."""
        self._is_rerun = scratch_folder() is not None
        """Whether this is `fe verify --rerun`, which adds nothing to the store."""

    def on_begin(self, data: Data) -> None:
        if not (self.system.engine.plan.fits or self._is_rerun):
            self._open()

    def _start(self, previous: Previous) -> None:
        if self._is_rerun:
            return
        if previous.new_run:
            self.run_id = None
        self._open()
        self._log_parameters()

    @host_rng_kept()  # MLflow draws a run's name, and the waits between its retries.
    def _open(self) -> None:
        client = _mlflow().MlflowClient(self._uri)
        if self.run_id is None:
            name = self._experiment or self.system.experiment_name or "fe"
            tags = {**self._tags, "fe.version": sys.modules["fe"].__version__}
            self.run_id = client.create_run(
                _experiment_id(client, name), tags=tags, run_name=self._run_name
            ).info.run_id
            say(self, f"Logging to the run {self.run_id} of the experiment {name}")
        try:
            stored = client.get_run(self.run_id).data
            client.update_run(self.run_id, "RUNNING")
            client.set_tag(self.run_id, self._status_tag(), "running", synchronous=True)
        except _mlflow().MlflowException as error:
            error.add_note(f"This run was logged as {self.run_id}. Give MLflow the store that has it, undeleted.")
            raise
        self._trained = None if self.system.engine.plan.fits else stored.tags.get(_STATUS)
        points = (point for name in stored.metrics for point in client.get_metric_history(self.run_id, name))
        self._stored = {(point.key, point.step): point.value for point in sorted(points, key=lambda p: p.timestamp)}
        self._client, self._due = client, 0.0
        self._sent_to = 0 if self.system.engine.plan.fits else self.system.global_step

    def _status_tag(self) -> str:
        plan = self.system.engine.plan
        return _STATUS if plan.fits else f"{_STATUS} of {'test' if 'test' in plan.modes else 'evaluate'}"

    def _identified(self, identity: Identity) -> None:
        duration = self.system.engine.duration
        length = {"epochs": duration.passes, "steps": duration.steps, "eval_every": duration.eval_every}
        found = {name: str(value) for name, value in length.items() if value is not None} | identity.data
        for place, entry in identity.entries().items():
            if entry.kind not in (type(self).__name__, "Means"):
                found[place] = entry.kind
                settings = (
                    pair for pair in entry.settings.items() if not re.match(r"weight |.* \(layer \d+\)", pair[0])
                )
                found |= {f"{place}/{name}": text for name, text in settings}
        self._settings = {_name(name): text for name, text in found.items()}

    def _log_parameters(self) -> None:
        """MLflow never changes a parameter, so one that a resume has changed becomes a tag."""
        entities, stored = _mlflow().entities, self._client.get_run(self.run_id).data.params
        current = {**self._settings, "seed": str(self.system.engine.seed)}
        new = [entities.Param(name, text) for name, text in current.items() if name not in stored]
        changed = [
            entities.RunTag(_name(f"fe.from step {self.system.global_step}/{name}"), text)
            for name, text in current.items()
            if stored.get(name, text) != text
        ]
        self._client.log_batch(self.run_id, params=new, tags=changed, synchronous=True)

    def on_batch_end(self, data: Data) -> None:
        if time.monotonic() >= self._due:
            self.on_epoch_end(data)

    def on_epoch_end(self, data: Data) -> None:
        if self._is_rerun:
            return
        try:
            self._send()
        except _mlflow().MlflowException as error:
            warn(f"MLflow could not take the metrics ({error.error_code}). They are kept, and sent again later.")
        self._due = time.monotonic() + _SECONDS_BETWEEN_SENDS

    @host_rng_kept()
    def _send(self) -> None:
        """Send what the history has and the store lacks. MLflow cannot replace a value, but shows a step's latest."""
        engine, now = self.system.engine, int(1000 * time.time())
        # An unchanged run repeats the steps after its checkpoint with the same results.
        repeats = engine.plan.fits and not any("changes" in resume for resume in engine.resumes[-1:])
        fresh = {
            place: value
            for place, value in self._points()
            if place not in self._stored or not (repeats or np.array_equal(self._stored[place], value, equal_nan=True))
        }
        places = iter(fresh)
        while part := list(itertools.islice(places, 1000)):  # One request each, so that none is ever sent twice.
            metrics = [_mlflow().entities.Metric(name, fresh[name, step], now, step) for name, step in part]
            self._client.log_batch(self.run_id, metrics, synchronous=True)
            self._stored |= {place: fresh[place] for place in part}
        self._sent_to = self.system.global_step

    def _points(self) -> Iterator[tuple[tuple[str, int], float]]:
        for mode in self.system.engine.plan.modes:
            for key, steps in self.system.summary.history.get(mode, {}).items():
                for step in itertools.takewhile(self._sent_to.__le__, reversed(steps)):
                    yield from (((name, step), value) for name, value in _numbers(f"{mode}/{key}", steps[step]))

    def on_close(self, error: BaseException | None) -> None:
        if self._client is None:
            return
        status = status_of(self.system, error)
        try:
            try:
                self._send()
                self._log_reports()
                self._client.set_tag(self.run_id, self._status_tag(), status, synchronous=True)
            finally:
                # Testing the checkpoint of a training that did not finish does not finish it.
                ends = [_STATUSES.get(one, "RUNNING") for one in (self._trained or status, status)]
                if (end := next((one for one in ends if one != "FINISHED"), "FINISHED")) != "RUNNING":
                    self._client.set_terminated(self.run_id, end)
        except (_mlflow().MlflowException, OSError) as fault:
            if error is None:
                raise
            warn(f"MLflow could not end its run: {type(fault).__name__}.")  # The error that ended ours matters more.
        finally:
            self._client, self._stored = None, {}

    def _log_reports(self) -> None:
        reports = [trace for trace in self.system.engine.traces if isinstance(trace, Traceability | TestReport)]
        for trace in reports:
            several = sum(isinstance(other, TestReport) for other in reports) > 1 and isinstance(trace, TestReport)
            for path in trace.__fe_spec__().files():
                if path.is_file():
                    with local_copy(path) as local:
                        folder = f"report/{_name(path.parent.name)}" if several else "report"
                        self._client.log_artifact(self.run_id, str(local), folder)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.run_id = state["run_id"]

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            priority=Priority.TRACK,
            in_step=InStep(at_once=nothing_due),
            due=lambda: False,
            on_start=self._start,
            on_identity=self._identified,
            outlives_fit=True,
        )


def _mlflow() -> ModuleType:
    return require("mlflow", "mlflow", "The MLflow trace")


def _experiment_id(client: Any, name: str) -> str:
    if found := client.get_experiment_by_name(name):
        return found.experiment_id
    try:
        return client.create_experiment(name)
    except _mlflow().MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # As when the trials of a search start together.
            raise
        return client.get_experiment_by_name(name).experiment_id


def _name(text: str) -> str:
    """A name that MLflow takes: some characters only, and a path in its plainest form."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) or "_" for part in re.split(r"[/|]", text[:_LONGEST_NAME]))
    return "/".join(parts)


def _numbers(key: str, value: Any) -> Iterator[tuple[str, float]]:
    """A logged value as named numbers. Text and large arrays give none."""
    if isinstance(value, ValWithError):
        for end, number in zip(("/low", "", "/high"), value, strict=True):
            yield _name(key + end), float(number)
    elif isinstance(value, int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.size <= _MOST_VALUES:
            for place in np.ndindex(array.shape):
                yield _name("/".join([key, *map(str, place)])), float(array[place])
