"""What an auditor reads must not look better than the run was, and a checkpoint holds no text that the script gave."""

import html
import json
import os
import random
import shutil
import sys
import types
import uuid

import numpy as np
import pytest
import torch
from chained import fe_says
from reported import record

import fe
from fe._report.leakage_pages import leakage_badge
from fe.backend import load_model, save_model
from fe.op.numpyop import LambdaOp, NumpyOp, RemoveIf
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import ChooseThreshold, LRScheduler
from fe.trace.io import ModelSaver, RestoreWizard, TestCase, TestReport, Traceability
from fe.trace.metric import Accuracy

KEY = "MADEUPglobal"


def estimator(traces, ops=(), model_fn=lambda: torch.nn.Linear(4, 2), on_error="raise", data=None, **length):
    fe.enable_deterministic(0)
    y = np.arange(60) % 2
    x = (np.random.default_rng(0).normal(size=(60, 4)) + y[:, None]).astype("f4")
    data = data or ({"x": x[at : at + 20], "y": y[at : at + 20]} for at in (0, 20, 40))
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
    model = json.loads((tmp_path / "bom.cdx.json").read_text())["components"][0]
    assert {"name": "fe:requirements", "value": "failed"} in model["properties"]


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
    with pytest.warns(UserWarning, match=r"Notify\.keys holds other text than in the saved run"):
        run.fit(verbose=0)
    assert (second.run_id, second.keys[0]) == (first.run_id, "MADEUPrenewed")
    assert second.seen == ["early, open", *["late, shut"] * 5]


def test_a_checkpoint_hides_the_errors_of_skipped_samples(tmp_path, monkeypatch):
    def fetch(x):
        if x[0] == first:
            raise OSError("no such key: MADEUPkey")
        return x

    monkeypatch.setenv("FE_HISTORY", str(tmp_path / "history.db"))
    first = np.float32(np.random.default_rng(0).normal())
    for epochs in (1, 2):
        run = estimator(
            [RestoreWizard(tmp_path), Traceability(tmp_path)],
            [LambdaOp(fetch, "x", "x")],
            on_error="skip",
            epochs=epochs,
        )
        with pytest.warns(UserWarning, match="Skipping a sample"):
            run.fit(verbose=0)
    assert [sample["error"][-4:] for sample in run.pipeline.runtime.skipped] == [" ***", "Pkey"]
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"MADEUP" in path.read_bytes()] == []


class Picks(Trace):
    def __init__(self, arms):
        super().__init__(mode="train")
        self.order = random.SystemRandom().sample([*arms, "e", "f", "g", "h", "i", "j", "k", "l"], 10)
        self.login = os.environ["SERVICE"]


def test_text_that_a_constructor_picks_at_random_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE", "MADEUPenvironment")
    traces = [Picks(["aa", "bb"]), Picks(["aa", "bb"])]
    for epochs, trace in enumerate(traces, 1):
        estimator([trace, RestoreWizard(tmp_path)], epochs=epochs).fit(verbose=0)
    assert traces[0].order == traces[1].order
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"MADEUP" in path.read_bytes()] == []


def page(folder):
    return html.unescape((folder / "report.html").read_text())


def rows(start, stop, dtype="f4"):
    x = np.random.default_rng(1).normal(size=(80, 4))[start:stop]
    return {"x": x.astype(dtype), "y": np.arange(start, stop) % 2}


@pytest.mark.parametrize(
    "train, test",
    [
        (rows(0, 20), rows(15, 35, "f8")),
        (rows(0, 20), {"x": rows(15, 35)["x"][:, None], "y": rows(15, 35)["y"]}),
        ({"x": np.arange(80, dtype="u1").reshape(20, 4)}, {"x": np.arange(60, 140).reshape(20, 4)}),
    ],
)
def test_copies_in_another_type_or_rank_are_leakage(tmp_path, train, test):
    ops = [LambdaOp(lambda x: x.reshape(4).astype("f4"), "x", "x")]
    data = [{"y": np.arange(20) % 2, **one} for one in (train, test)]
    with pytest.warns(
        UserWarning, match=r"5 samples of test have the same 'x' as one of train: test\[0\] = train\[15\]"
    ):
        estimator([Traceability(tmp_path)], ops, data=(data[0], None, data[1])).fit(verbose=0)


@pytest.mark.filterwarnings("ignore:Data leakage")
@pytest.mark.parametrize(
    "first, then, badge",
    [
        ((50, 60), (0, 60), "Found"),  # The weights have seen the test data.
        ((20, 40), (0, 20), "Not fully checked"),  # They have too, but the two were never side by side.
        ((0, 10), (0, 60), "None found"),  # Only the test data was at fault, and is gone.
    ],
)
def test_leakage_counts_the_data_from_before_a_resume(tmp_path, first, then, badge):
    for epochs, (train, test) in enumerate((first, then), 1):
        traces = [RestoreWizard(tmp_path / "state", accept_changes=True), Traceability(tmp_path)]
        estimator(traces, data=(rows(train, train + 20), None, rows(test, test + 20)), epochs=epochs).fit(verbose=0)
    assert leakage_badge(record(tmp_path)).text == badge


def test_weights_from_elsewhere_are_not_taken_for_the_trained_ones(tmp_path):
    out = tmp_path / "out"
    other = estimator([], data=(rows(0, 20),))
    other.fit(verbose=0)
    foreign = save_model(other.network.ops[0].model, tmp_path)
    model = (run := estimator([], epochs=2)).network.ops[0].model
    run = fe.Estimator(run.pipeline, run.network, 2, traces=[ModelSaver(model, out), Traceability(out)])
    run.fit(verbose=0)
    for path, is_own in [(foreign, False), (out / "net_epoch_1.pt", True)]:
        load_model(model, path)
        run.test(verbose=0)
        run.export(out / "model.fe")
        assert (leakage_badge(record(out)).text == "None found") == is_own
        assert ("are not this training's" not in page(out)) == is_own
        assert ("none that its training" not in fe_says("verify", out)[1]) == is_own
        weights = record(out)["evaluations"][-1]["weights"]["net"]
        components = json.loads((out / "bom.cdx.json").read_text())["components"]
        (card,) = (one["modelCard"] for one in components if one["bom-ref"] == f"model:{weights}")
        assert bool(card["modelParameters"]["datasets"]) == is_own


def test_a_second_fit_says_that_the_model_had_been_trained_but_a_resume_does_not(tmp_path):
    run = estimator([RestoreWizard(tmp_path / "state"), Traceability(tmp_path)])
    run.fit(verbose=0)
    fe.Estimator(run.pipeline, run.network, 2, traces=[RestoreWizard(tmp_path / "state"), Traceability(tmp_path)]).fit(
        verbose=0
    )
    assert record(tmp_path)["resumes"] and "Started from" not in page(tmp_path)
    fe.Estimator(run.pipeline, run.network, 1, traces=Traceability(tmp_path)).fit(verbose=0)
    assert "net: weights that had taken 4 updates in an earlier training" in page(tmp_path)


def test_samples_left_out_of_a_test_and_rates_within_an_epoch_are_told(tmp_path):
    run = estimator([], [RemoveIf(lambda y: y == 1, inputs="y", mode="test")])
    report = TestReport(TestCase("Any", lambda accuracy: accuracy >= 0), tmp_path, resamples=0)
    rate = LRScheduler(run.network.ops[0].model, lambda step: 0.5 * (2 - step))
    run = fe.Estimator(
        run.pipeline, run.network, 1, traces=[Accuracy("y", "z"), rate, report, Traceability(tmp_path)], log_steps=1
    )
    run.fit(verbose=0)
    run.test(verbose=0)
    for text in ("All met, with samples left out", "not scored: 10 removed", "it lay between 0 and 0.5."):
        assert text in page(tmp_path)


def test_a_folder_is_the_same_however_it_is_spelled(tmp_path):
    (tmp_path / "work").mkdir()
    out, detour = tmp_path / "out", tmp_path / "work" / ".." / "out"
    run = estimator([Traceability(detour)])
    run.fit(verbose=0)
    run.test(verbose=0)
    run.export(out / "one.fe")
    run.export(detour / "other.fe")
    shutil.copytree(out, tmp_path / "copy")
    for folder in (out, detour, tmp_path / "work" / ".." / "copy"):
        code, text = fe_says("verify", folder)
        assert code == 0 and "not of this report" not in text, text


def test_a_module_that_an_op_imports_is_in_the_chain(tmp_path, monkeypatch):
    def scale(x):
        import late_helper

        return x * late_helper.FACTOR

    (tmp_path / "script.py").write_text("pass")
    (helper := tmp_path / "late_helper.py").write_text("FACTOR = 1")
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "script.py")])
    monkeypatch.syspath_prepend(tmp_path)
    try:
        estimator([Traceability(tmp_path / "out")], [LambdaOp(scale, "x", "x", mode="train")]).fit(verbose=0)
    finally:
        del sys.modules["late_helper"]
    estimator([Traceability(tmp_path / "out")]).test(verbose=0)
    assert "The code was not the same" not in page(tmp_path / "out")
    helper.write_text("FACTOR = 2")
    code, text = fe_says("verify", tmp_path / "out")
    assert code == 1 and f"{helper}: changed" in text
