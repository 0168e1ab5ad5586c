"""A test report says what was tested, on what, and how surely."""

import json

import numpy as np
import pytest
import tiny
from scipy.stats import binomtest

import fe
from fe._core.errors import CriteriaError
from fe.op.numpyop import Batch, RemoveIf
from fe.op.numpyop import LambdaOp as NumpyLambda
from fe.op.numpyop.univariate import Binarize
from fe.op.tensorop import LambdaOp
from fe.trace.adapt import EMA, ChooseThreshold
from fe.trace.io import BestModelSaver, TestCase, TestReport
from fe.trace.io._testing.intervals import of_resamples
from fe.trace.metric import Accuracy, F1Score, Recall, Sensitivity, Specificity

LABELS = (np.arange(100) < 20).astype(int)
SCORES = np.where(np.arange(100) < 18, 0.8, np.where(np.arange(100) < 25, 0.4, 0.1)).astype("f4")
DATA = {"x": SCORES, "y": LABELS, "id": np.arange(100), "site": np.arange(100) // 50}


def judged(folder, cases, traces, data=DATA, pops=None, framework="torch", report=None, strict=False, **options):
    pipeline = fe.Pipeline(test_data=data, batch_size=29, num_process=0, **options)
    network = fe.Network(LambdaOp(lambda x: x + 0, "x", "p"), pops, framework=framework)
    traces = [*traces, TestReport(cases, folder, **{"resamples": 200, **(report or {})})]
    fe.Estimator(pipeline, network, 1, traces=traces).test(verbose=0, strict=strict)
    return json.loads((folder / "test_report.json").read_text()), (folder / "test_report.html").read_text("utf-8")


def read_or_raise(x, i):
    if i < 13:
        raise OSError("unreadable")
    return x


MOSTLY_RIGHT = TestCase("Mostly right", lambda accuracy: accuracy > 0.5)
SKIPPING = {"ops": [NumpyLambda(read_or_raise, ("x", "id"), "x")], "on_error": "skip", "max_skipped": 0.5}
REMOVING = RemoveIf(lambda i: i < 13, replacement=False, inputs="id")


@pytest.mark.filterwarnings("ignore:Skipping a sample")
@pytest.mark.parametrize(
    ("how", "options", "outcome"),
    [
        ("skipped", SKIPPING, "failed"),
        ("skipped", {**SKIPPING, "report": {"max_skipped": 0.13}}, "passed"),
        ("removed", {"ops": [REMOVING]}, "passed"),
        ("dropped", {"ops": [Batch(drop_last=True, mode="test")]}, "passed"),
    ],
)
def test_samples_that_were_not_scored_are_counted(tmp_path, how, options, outcome):
    record, page = judged(tmp_path, MOSTLY_RIGHT, [Accuracy("y", "p")], **options)
    assert (record["samples"], record["outcome"]) == (87, outcome)
    assert record["left_out"] == [{"ds_id": "", "how": how, "samples": 13}]
    assert [row["index"] for row in record["skipped"]] == list(range(13 * (how == "skipped")))
    assert f"13 {how}" in page and ("with samples left out" in page) == (outcome == "passed")


@pytest.mark.filterwarnings("ignore:Skipping a sample")
def test_a_strict_test_raises_for_skipped_samples(tmp_path):
    with pytest.raises(CriteriaError, match="13 of its samples could not be loaded"):
        judged(tmp_path, MOSTLY_RIGHT, [Accuracy("y", "p")], strict=True, **SKIPPING)


def test_a_verdict_can_rest_on_the_exact_interval(tmp_path):
    low, high = binomtest(18, 20).proportion_ci()
    cases = [
        TestCase("Value", lambda sensitivity: sensitivity > 0.85),
        TestCase("Too high", lambda sensitivity: sensitivity > low + 1e-6, on_interval=True),
        TestCase("Both", lambda sensitivity, specificity: min(sensitivity, specificity) > low - 1e-6, on_interval=True),
        TestCase("Upper", lambda sensitivity: sensitivity < high - 1e-6, on_interval=True),
        TestCase("Undefined at a site", lambda recall: not recall < 0.5, by="site", on_interval=True),
    ]
    record, page = judged(
        tmp_path, cases, [Sensitivity("y", "p"), Specificity("y", "p"), Recall("y", "p", pos_label=1)]
    )
    assert [case["passed"] for case in record["cases"]] == [True, False, True, False, False]
    found = record["cases"][0]["overall"]["values"]["sensitivity"]
    assert (found["counts"], found["method"], found["interval"]) == ([18, 20], "exact", pytest.approx([low, high]))
    assert [(row["keys"], row["positive"]) for row in record["decisions"]] == [
        ([key], 1) for key in ("sensitivity", "specificity", "recall")
    ]
    assert "18 of 20" in page and "recall = undefined" in page and "p is above 0.5" in page


def test_pixels_and_clusters_are_not_taken_for_independent_trials(tmp_path):
    case = TestCase("Sure", lambda accuracy: accuracy > 0.5, on_interval=True)
    pixels = {"x": np.full((10, 6, 1), 0.9, "f4"), "y": np.ones((10, 6, 1), int)}
    for options, passed in (({"data": pixels}, False), ({"report": {"cluster": "site"}}, True)):
        result = judged(tmp_path, case, [Accuracy("y", "p")], **options)[0]["cases"][0]["overall"]
        assert (result["values"]["accuracy"]["method"], result["passed"]) == ("bootstrap", passed)


def test_undefined_resamples_are_named_and_left_out():
    assert "undefined in 20 of 100" in of_resamples(1.0, [1.0] * 80 + [np.nan] * 20, 95).note
    bounds, _, note = of_resamples(np.array([0.5, np.nan]), [[x, np.nan] for x in [*np.linspace(0, 1, 99), np.nan]], 90)
    np.testing.assert_allclose(bounds, [[0.05, np.nan], [0.95, np.nan]])
    assert "undefined in 1 of 100" in note


def test_the_threshold_that_was_used_is_named(tmp_path, framework):
    case = TestCase("Sensitive", lambda sensitivity, f1_score, threshold: sensitivity == 1, by="site")
    traces = [ChooseThreshold("y", "p", 1), Sensitivity("y", "p"), F1Score("y", "call")]
    pops, held_out = Binarize(0.9, "p", "call"), {"x": np.float32([0.5, 0.25, 0.125]), "y": np.array([1, 1, 0])}
    pops.threshold = 1 / 64
    record, page = judged(tmp_path, case, traces, pops=pops, framework=framework, eval_data=held_out)
    assert record["cases"][0]["subgroups"][0]["values"]["sensitivity"]["counts"] == [20, 20]
    chosen, cut, decided = record["decisions"]
    assert "p is at least 0.1875, chosen on 3 eval samples" in chosen["rule"] and chosen["rule"] in page
    assert "at least 0.015625" in cut["rule"] and (decided["keys"], decided["threshold"]) == (["p_decision"], 0.1875)


@pytest.mark.parametrize("load_best", [True, False])
def test_the_weights_are_named(tmp_path, load_best):
    model = tiny.mlp("torch")
    score = tiny.Hook(
        outputs="score", on_epoch_end=lambda system, data: data.update(score=float(system.epoch_idx == 2))
    )
    saver = BestModelSaver(model, tmp_path, "score", "max", load_best_final=load_best)
    report = TestReport(TestCase("Small", lambda mse: mse < 99), tmp_path, resamples=0)
    estimator = tiny.estimator(
        tiny.regression(model), tiny.batches(2), 3, True, traces=[score, saver, EMA(model), report]
    )
    estimator.fit(verbose=0)
    estimator.test(verbose=0)
    (tested,) = json.loads((tmp_path / "test_report.json").read_text())["models"]
    assert ("best, epoch 2, EMA" in tested["weights"]) == load_best == (tested["not_best"] is None)
    assert tested["weights"] in (tmp_path / "test_report.html").read_text("utf-8")
