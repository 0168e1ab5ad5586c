import json

import numpy as np
import pytest
import tiny
from isolation import SUPPORT, offline  # noqa: F401

import fe
from fe.summary import ValWithError
from fe.trace.io.mlflow import MLflow, _numbers

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_TRACKING_URI": None}


@pytest.fixture(scope="module")
def store(offline):  # noqa: F811
    return json.loads(offline(SUPPORT / "tracked.py", "torch", env=QUIET).stdout.splitlines()[-1])


def test_one_run_goes_through_crashes_resumes_and_a_later_test(store):
    stages = [store[name] for name in ("crashed", "interrupted", "resumed", "tested")]
    assert [stage["status"] for stage in stages] == ["FAILED", "KILLED", "FINISHED", "FINISHED"]
    assert {stage["id"] for stage in stages} == {store["crashed"]["id"]} != {store["other"]["id"]}


def test_a_test_does_not_finish_a_training_that_failed(store):
    run = store["unfinished"]
    assert (run["status"], run["tags"]["fe.status"], run["tags"]["fe.status of test"]) == (
        "FAILED",
        "failed",
        "completed",
    )


def test_a_rerun_opens_no_store(tmp_path, monkeypatch):
    monkeypatch.setenv("FE_RERUN_FOLDER", str(tmp_path))
    monkeypatch.setattr("fe.trace.io.mlflow._mlflow", lambda: None)  # Any use of the client would raise.
    data = {"x": np.eye(3, dtype="f4"), "y": np.ones((3, 3), "f4")}
    pipeline = fe.Pipeline(data, test_data=data, batch_size=3, num_process=0)
    estimator = fe.Estimator(pipeline, fe.Network(tiny.regression(tiny.mlp("torch"))), 1, traces=(trace := MLflow()))
    estimator.fit(verbose=0)
    estimator.test(verbose=0)
    assert trace.run_id is None


def test_each_step_is_there_once(store):
    metrics = store["tested"]["metrics"]
    assert [step for step, _ in store["crashed"]["metrics"]["train/mse"]] == [1, 2, 3, 4, 5, 6]
    assert metrics["train/mse"] == store["history"] and len(store["history"]) == 12
    assert [[step for step, _ in metrics[f"{mode}/mse"]] for mode in ("eval", "test")] == [[4, 8, 12], [12]]
    assert all(len(points) == len(dict(points)) for points in metrics.values())


def test_the_settings_and_the_report_are_there_but_no_secret(store):
    run = store["tested"]
    expected = {"epochs": "2", "seed": "0", "batch size of train data": "4", "network op 1/gain": "2.5"}
    assert expected.items() <= run["params"].items()
    assert {"site": "a", "fe.from step 4/epochs": "3", "fe.status": "completed"}.items() <= run["tags"].items()
    assert run["files"] == ["test_report.html", "test_report.json", "test_report.pdf"]
    assert "network op 1/login" in run["params"] and "MADEUP" not in json.dumps(store)


def test_values_become_numbers_under_names_that_mlflow_takes():
    assert dict(_numbers("eval/f1|site (a)", np.array([0.5, 1]))) == {
        "eval/f1/site _a_/0": 0.5,
        "eval/f1/site _a_/1": 1,
    }
    assert dict(_numbers("r", ValWithError(1, 2, 3))) == {"r/low": 1, "r": 2, "r/high": 3}
    assert not [*_numbers("text", "a"), *_numbers("skipped", [{}]), *_numbers("image", np.zeros((20, 20)))]
