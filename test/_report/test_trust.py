"""What an auditor reads must not look better than the run was, and a checkpoint holds no text that the script gave."""

import os
import shutil
import types
import uuid

import numpy as np
import pytest
import torch
from chained import fe_says
from reported import record

import fe
from fe.op.numpyop import LambdaOp, NumpyOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import ChooseThreshold
from fe.trace.io import RestoreWizard, TestCase, TestReport, Traceability
from fe.trace.metric import Accuracy

KEY = "MADEUPglobal"


def estimator(traces, ops=(), model_fn=lambda: torch.nn.Linear(4, 2), on_error="raise", **length):
    fe.enable_deterministic(0)
    y = np.arange(60) % 2
    x = (np.random.default_rng(0).normal(size=(60, 4)) + y[:, None]).astype("f4")
    data = ({"x": x[at : at + 20], "y": y[at : at + 20]} for at in (0, 20, 40))
    model = fe.build(model_fn, "sgd", model_name="net")
    network = [ModelOp(model, "x", "z"), CrossEntropy(("z", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    pipeline = fe.Pipeline(*data, batch_size=10, ops=list(ops), on_error=on_error, num_process=0)
    return fe.Estimator(pipeline, fe.Network(network), traces=traces, **(length or {"epochs": 1}))


def test_an_export_verifies_only_at_the_tested_operating_point(tmp_path):
    def with_target(sensitivity):
        chooser = [ChooseThreshold("y", "z", sensitivity=sensitivity)] if sensitivity else []
        return estimator([*chooser, RestoreWizard(tmp_path / "state"), Traceability(tmp_path)])

    (first := with_target(0.9)).fit(verbose=0)
    first.test(verbose=0)
    for sensitivity, code in [(0.3, 1), (None, 1), (0.9, 0)]:
        with_target(sensitivity).export(tmp_path / "model.fe")
        found, text = fe_says("verify", tmp_path)
        assert (found, "another operating point" in text) == (code, bool(code)), text
        assert ("operating point was not tested" in (tmp_path / "report.html").read_text()) == bool(code)


def test_an_export_of_weights_that_failed_a_requirement_says_so(tmp_path):
    report = TestReport(TestCase("Too much", lambda accuracy: accuracy > 1), tmp_path, resamples=0)
    run = estimator([Accuracy("y", "z"), report, Traceability(tmp_path)])
    run.fit(verbose=0)
    run.test(verbose=0)
    run.export(tmp_path / "model.fe")
    code, text = fe_says("verify", tmp_path)
    assert (code, "which failed a requirement" in text, "1 of its 1 tests failed" in text) == (0, True, True)
    assert "which failed a requirement" in (tmp_path / "report.html").read_text()


def test_a_killed_run_by_steps_is_told_as_it_was(tmp_path):
    out, left = tmp_path / "out", tmp_path / "left"

    class Killed(Trace):
        def on_batch_end(self, data):
            if self.system.global_step == 5 and not left.exists():
                shutil.copytree(out, left)  # The report as a kill would leave it.
                raise KeyboardInterrupt

    def fit():
        traces = [Killed(mode="train"), RestoreWizard(tmp_path / "state"), Traceability(out)]
        estimator(traces, steps=8, eval_every=4).fit(verbose=0)

    with pytest.raises(KeyboardInterrupt):
        fit()
    shutil.copytree(left, out, dirs_exist_ok=True)
    (out / "report.pdf").unlink()
    fit()
    assert "No end was recorded" in (out / "report.html").read_text()
    assert record(out)["phases"][0]["label"] == "train mode, passes 1-4"


class Download(NumpyOp):
    def __init__(self, auth, config):
        super().__init__("x", "x")
        self.auth, self._token = auth, config.token

    def forward(self, data, state):
        return data


class Notify(Trace):
    def __init__(self, token):
        super().__init__(mode="train")
        self.headers = {"Authorization": f"Bearer {token}", "timeout": 5}
        self.keys = [os.environ["SERVICE"], KEY, "MADEUPliteral"]
        self.run_id = f"run-{uuid.uuid4()}"
        self.phase, self.door, self.seen = "early", "shut", []

    def on_begin(self, data):
        self.door = "open"

    def on_batch_end(self, data):
        self.seen.append(f"{self.phase}, {self.door}")
        self.phase, self.door = "late", "shut"


class Net(torch.nn.Linear):
    def __init__(self, hub):
        super().__init__(4, 2)
        self.hub = hub


def test_a_checkpoint_leaves_out_given_text_and_still_resumes_all_state(tmp_path, monkeypatch):
    def made(epochs):
        op = Download(("me", "MADEUPtuple"), types.SimpleNamespace(token="MADEUPfield"))
        traces = [notify := Notify("MADEUPargument"), RestoreWizard(tmp_path)]
        return notify, estimator(traces, [op], lambda: Net("MADEUPlayer"), epochs=epochs)

    monkeypatch.setenv("SERVICE", "MADEUPenvironment")
    first, run = made(2)
    run.fit(verbose=0)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(first.run_id.encode() in path.read_bytes() for path in files)
    assert [path for path in files if b"MADEUP" in path.read_bytes()] == []

    monkeypatch.setenv("SERVICE", "MADEUPrenewed")
    second, run = made(3)
    run.fit(verbose=0)
    assert (second.run_id, second.keys[0]) == (first.run_id, "MADEUPrenewed")
    assert second.seen == ["early, open", *["late, shut"] * 5]


def test_a_checkpoint_hides_the_errors_of_skipped_samples(tmp_path):
    def fetch(x):
        if x[0] == first:
            raise OSError("no such key: MADEUPkey")
        return x

    first = np.float32(np.random.default_rng(0).normal())
    for epochs in (1, 2):
        run = estimator([RestoreWizard(tmp_path)], [LambdaOp(fetch, "x", "x")], on_error="skip", epochs=epochs)
        with pytest.warns(UserWarning, match="Skipping a sample"):
            run.fit(verbose=0)
    assert [sample["error"][-4:] for sample in run.pipeline.runtime.skipped] == [" ***", "Pkey"]
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"MADEUP" in path.read_bytes()] == []
