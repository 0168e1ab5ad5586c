"""Runs that log to a real MLflow store in the working folder. It prints what the store then holds, as JSON."""

import json
import os
import sys
from contextlib import suppress

import mlflow
import tiny

import fe
from fe.op.tensorop import TensorOp
from fe.trace.io import MLflow, RestoreWizard, TestCase, TestReport

URI = "sqlite:///mlflow.db"


class CallsHome(TensorOp):
    def __init__(self, login, gain):
        super().__init__("x", "x")


def make(framework, epochs, fault=None, folder="run"):
    def stop(system, data):
        if fault and system.global_step == 7:
            raise fault

    fe.enable_deterministic(0)
    ops = [CallsHome("MADEUP-pass", 2.5), *tiny.regression(tiny.mlp(framework, name="net"))]
    report = TestReport(TestCase("Small", lambda mse: mse < 99), f"{folder}-report", resamples=0)
    tracker = MLflow("study", URI, tags={"site": "a"})
    traces = [tracker, RestoreWizard(folder), report, tiny.Hook(mode="train", on_batch_end=stop)]
    return tiny.estimator(ops, tiny.batches(4), epochs, True, traces=traces, log_steps=1), tracker


def stored(tracker):
    client = mlflow.MlflowClient(URI)
    run = client.get_run(tracker.run_id)
    points = {name: client.get_metric_history(tracker.run_id, name) for name in run.data.metrics}
    return {
        "id": tracker.run_id,
        "status": run.info.status,
        "params": run.data.params,
        "tags": run.data.tags,
        "metrics": {name: sorted([point.step, point.value] for point in some) for name, some in points.items()},
        "files": sorted(os.path.basename(file.path) for file in client.list_artifacts(tracker.run_id, "report")),
    }


def main(framework):
    found = {}
    for name, fault in (("crashed", RuntimeError("broken")), ("interrupted", KeyboardInterrupt())):
        estimator, tracker = make(framework, 2, fault)
        with suppress(type(fault)):
            estimator.fit(verbose=0)
        found[name] = stored(tracker)
    estimator, tracker = make(framework, 2, RuntimeError("broken"), "unfinished")
    with suppress(RuntimeError):
        estimator.fit(verbose=0)
    estimator, tracker = make(framework, 2, folder="unfinished")
    estimator.test(verbose=0)
    found["unfinished"] = stored(tracker)
    estimator, tracker = make(framework, 3)
    found["history"] = sorted(estimator.fit(verbose=0).history["train"]["mse"].items())
    found["resumed"] = stored(tracker)
    estimator, tracker = make(framework, 3)
    estimator.test(verbose=0)
    estimator.test(verbose=0)
    found["tested"] = stored(tracker)
    estimator, tracker = make(framework, 1, folder="other")
    estimator.fit(verbose=0)
    found["other"] = stored(tracker)
    print(json.dumps(found, default=float))


if __name__ == "__main__":
    main(sys.argv[1])
