import io
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from pypdf import PdfReader
from scipy import stats
from sklearn import metrics

import fe
from fe._core.data import Data
from fe._report.document import to_html, to_pdf
from fe.dataset import NumpyDataset
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp
from fe.trace.io import TestCase, TestReport
from fe.trace.io._testing.ledger import Ledger
from fe.trace.io._testing.pages import document_of
from fe.trace.metric import AUC, MCC, Accuracy, CalibrationError, ConfusionMatrix, Dice, F1Score, Metric

STORED = Path(__file__).parents[2] / "stored/reports/test_report_format_1.json"


def columns(size=120, seed=0):
    """Predictions that are right 95% of the time at site a, and 50% at b."""
    rng = np.random.default_rng(seed)
    y, site = rng.integers(3, size=size), np.where(np.arange(size) % 3, "a", "b")
    said = np.where(rng.random(size) < np.where(site == "a", 0.95, 0.5), y, (y + 1) % 3)
    scores = rng.random((size, 3)) + np.eye(3)[said]
    scores = (scores / scores.sum(1, keepdims=True)).astype("f4")
    return {"x": scores, "y": y, "site": site, "name": np.array([f"s{row}" for row in range(size)])}


def run(folder, cases, traces=(), data=None, framework="torch", ops=(), **options):
    data = data or NumpyDataset(columns())
    report = TestReport(cases, folder, **{"resamples": 0, **options})
    network = fe.Network([LambdaOp(lambda x: x + 0, "x", "p"), *ops], framework=framework)
    pipeline = fe.Pipeline(test_data=data, batch_size=32, num_process=0)
    fe.Estimator(pipeline, network, 1, traces=[report, Accuracy("y", "p"), *traces]).test()
    return json.loads((folder / "test_report.json").read_text()), report._failures()


def accurate(limit, **options):
    return TestCase(f"Accuracy above {limit}", lambda accuracy, limit=limit: accuracy > limit, **options)


def correct(threshold=0, **options):
    return TestCase("Each is right", lambda y, p: p.argmax(1) == y, False, threshold, **options)


def test_verdicts_ids_and_subgroups(tmp_path, framework):
    data = columns()
    right = data["x"].argmax(1) == data["y"]
    wrong = int((~right).sum())
    cases = [
        accurate(0.7),
        accurate(0.7, by="site"),
        correct(wrong),
        correct(wrong - 1),
        correct(0.3, by="site"),
        TestCase("Text is text", lambda site: site != "b", aggregate=False),
    ]
    record, failures = run(tmp_path, cases, framework=framework, data_id="name")
    assert [case["passed"] for case in record["cases"]] == [True, False, True, False, False, False]
    assert (record["outcome"], record["samples"], len(failures)) == ("failed", 120, 4)
    assert "site = b" in failures[0]
    assert failures[1] == f"Each is right: {wrong} of 120 samples fail"
    assert [row["id"] for row in record["cases"][2]["failing"]] == data["name"][~right].tolist()
    assert record["cases"][5]["overall"]["failures"] == 40
    for site, scored, counted in zip("ab", *(record["cases"][n]["subgroups"] for n in (1, 4)), strict=True):
        here = right[data["site"] == site]
        assert (scored["name"], scored["samples"], scored["passed"]) == (site, len(here), site == "a")
        assert scored["values"]["accuracy"]["value"] == pytest.approx(here.mean())
        assert (counted["failures"], counted["passed"]) == ((~here).sum(), site == "a")


class Worst(Metric):
    def __init__(self):
        super().__init__(("y", "p"), "worst")

    def measure(self, data):
        return {"low": np.asarray(data["p"]).max(1).min()}

    def merge(self, total, part):
        return {"low": min(total["low"], part["low"])}

    def result(self, state):
        return state["low"]


ORACLES = [
    (Accuracy("y", "p"), lambda y, p: metrics.accuracy_score(y, p.argmax(1))),
    (MCC("y", "p"), lambda y, p: metrics.matthews_corrcoef(y, p.argmax(1))),
    (F1Score("y", "p"), lambda y, p: metrics.f1_score(y, p.argmax(1), average=None)),
    (ConfusionMatrix("y", "p", 3), lambda y, p: metrics.confusion_matrix(y, p.argmax(1))),
    (AUC("y", "p"), lambda y, p: metrics.roc_auc_score(y, p, multi_class="ovr")),
    (Worst(), lambda y, p: p.max(1).min()),
]


@given(st.integers(0, 10**6), st.sampled_from(ORACLES))
def test_a_resample_scores_as_the_repeated_rows_do(seed, pair):
    (metric, oracle), data = pair, columns(60, seed)
    ledger, rows = Ledger(metric), np.arange(60)
    ledger.add(Data({"y": data["y"], "p": data["x"]}), 0, 60, {})
    whole, (drawn,) = ledger.score(rows, rows, 1, np.random.default_rng(seed))
    rng = np.random.default_rng(seed)
    order = np.argsort(rng.permutation(60)) if isinstance(metric, Worst) else rows
    for results, chosen in ((whole, rows), (drawn, order[rng.integers(60, size=60)])):
        np.testing.assert_allclose(results[metric.outputs[0]], oracle(data["y"][chosen], data["x"][chosen]), atol=1e-7)


def test_intervals_agree_with_the_binomial_and_widen_for_clusters(tmp_path):
    data = columns(100)
    repeated = NumpyDataset({key: np.repeat(values, 4, axis=0) for key, values in data.items()})
    share = np.mean(data["x"].argmax(1) == data["y"])
    exact = stats.binomtest(round(400 * share), 400).proportion_ci(0.9)
    for cluster, expected, slack in (
        (None, exact, 1e-9),
        ("name", np.array(stats.binom.interval(0.9, 100, share)) / 100, 0.011),
    ):
        record, _ = run(tmp_path, accurate(0.5), data=repeated, resamples=2000, confidence=90, cluster=cluster)
        assert record["cases"][0]["overall"]["values"]["accuracy"]["interval"] == pytest.approx(expected, abs=slack)


def test_losses_and_per_instance_logs(tmp_path):
    data = columns()
    data |= {"t": np.eye(3, dtype="f4")[data["y"]], "mask": np.eye(2, dtype="f4")[np.arange(120) % 2, None, None]}
    data["seen"] = np.where(data["site"][:, None, None, None] == "a", data["mask"], 1 - data["mask"])
    errors = ((data["x"] - data["t"]) ** 2).mean(1)
    cases = [TestCase("Loss", lambda mse: mse < 1, by="site"), TestCase("Dice", lambda Dice: Dice > 0.5, False)]

    def tested(average_loss):
        ops = [MeanSquaredError(("p", "t"), "mse", average_loss=average_loss)]
        return run(tmp_path, cases, [Dice("mask", "seen")], NumpyDataset(data), ops=ops, resamples=100)[0]

    loss, dice = tested(False)["cases"]
    assert loss["subgroups"][1]["values"]["mse"]["value"] == pytest.approx(errors[data["site"] == "b"].mean())
    assert [row["position"] for row in dice["failing"]] == list(range(0, 120, 3))
    with pytest.raises(fe.GraphError, match="average_loss=False"):
        tested(True)


class BatchMean(Worst):
    merge = Metric.merge

    def measure(self, data):
        return {"low": np.asarray(data["p"]).mean()}


def test_no_interval_is_made_up(tmp_path):
    own = tiny.Hook(outputs="own", on_epoch_end=lambda _, data: data.update(own=float("nan")))
    case = TestCase("All", lambda own, worst, calibration_error: own < 1)
    traces = [own, BatchMean(), CalibrationError("y", "p", confidence_interval=90)]
    record, _ = run(tmp_path, case, traces, resamples=100)
    values = record["cases"][0]["overall"]["values"]
    assert (record["outcome"], values["own"]["value"]) == ("failed", "nan")
    assert values["own"]["interval"] is values["worst"]["interval"] is None
    assert "is not a fe.trace.metric.Metric" in values["own"]["note"]
    assert "one at a time" in values["worst"]["note"]
    assert "metric's own" in values["calibration_error"]["note"]
    with pytest.raises(fe.GraphError, match="'own' cannot be worked out for each subgroup"):
        run(tmp_path, case, traces, by="site")


def test_a_metric_that_needs_whole_batches_is_still_judged(tmp_path):
    class Squeezes(BatchMean):
        def measure(self, data):
            return {"low": np.asarray(data["p"]).squeeze().max(1).sum()}

    def above(worst, limit=1.5):
        return worst > limit

    (case,) = run(tmp_path, TestCase("Sum", above), [Squeezes()], resamples=100)[0]["cases"]
    assert case["passed"] and "fails on a batch of one" in case["overall"]["values"]["worst"]["note"]
    assert case["criteria"].endswith("[with limit=1.5]\ndef above(worst, limit=1.5):\n    return worst > limit")


def test_several_data_sets(tmp_path):
    parts = {"one": columns(30, 1), "two": columns(50, 2)}
    cases = [accurate(0), TestCase("Only two", lambda mcc: mcc > 0), correct(by=())]
    data = {name: NumpyDataset(part) for name, part in parts.items()}
    record, _ = run(tmp_path, cases, [MCC("y", "p", ds_id="two")], data, by="ds_id", resamples=100)
    both, only, each = record["cases"]
    assert record["data"] == {"one": 30, "two": 50}
    expected = {name: np.mean(part["x"].argmax(1) == part["y"]) for name, part in parts.items()}
    assert {group["name"]: group["values"]["accuracy"]["value"] for group in both["subgroups"]} == expected
    assert ([group["name"] for group in only["subgroups"]], only["overall"]["samples"]) == (["two"], 50)
    assert ({row["ds_id"] for row in each["failing"]}, each["subgroups"]) == ({"one", "two"}, [])


def test_the_hash_follows_the_weights_and_a_second_test_starts_afresh(tmp_path, framework):
    report = TestReport(TestCase("Trained", lambda mse: mse < limit), tmp_path)
    estimator = tiny.estimator(tiny.regression(tiny.mlp(framework)), tiny.batches(2), with_eval=True, traces=report)
    hashes = []
    for limit, train in ((0, False), (99, False), (99, True)):
        if train:
            estimator.fit()
        estimator.test()
        assert bool(report._failures()) == (limit == 0)
        hashes.append(json.loads((tmp_path / "test_report.json").read_text())["models"][0]["weights_sha256"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_an_unfinished_test_does_not_leave_a_pass(tmp_path):
    assert run(tmp_path, accurate(0))[0]["outcome"] == "passed"
    stop = tiny.Hook(on_batch_end=lambda system, _: setattr(system, "stop_training", True))
    record, failures = run(tmp_path, accurate(0), [stop])
    assert (record["outcome"], failures) == ("incomplete", ["No case was judged. The test was stopped early."])
    with pytest.raises(ZeroDivisionError, match="TestCase 'Broken'"):
        run(tmp_path, TestCase("Broken", lambda accuracy: 1 / 0))
    assert "ZeroDivisionError" in (tmp_path / "test_report.html").read_text()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def pdf_text(content):
    return "".join(page.extract_text() for page in PdfReader(io.BytesIO(content)).pages)


def test_names_stay_text(tmp_path):
    names = ["<script>x</script>", '#panic("x")', "$a_b$", "back\\slash'", "Привет"]
    data = columns(20) | {"site": np.array(names * 4)}
    cases = [accurate(0), *(TestCase(name, lambda y: y < 0, False) for name in names)]
    run(tmp_path, cases, data=NumpyDataset(data), test_title=names[0], data_id="site", by="site", resamples=100)
    page = Page((tmp_path / "test_report.html").read_text(encoding="utf-8"))
    assert "svg" in page.tags and "script" not in page.tags
    for text in (page.text, pdf_text((tmp_path / "test_report.pdf").read_bytes()).replace("\u200b", "")):
        assert all(f"site = {name}" in text for name in names)


NEW_IN_FORMAT_2 = {
    "format",
    "fe",
    "time",
    "left_out",
    "skipped",
    "decisions",
    "weights",
    "not_best",
    "on_interval",
    "interval",
    "method",
    "counts",
}


def without(value, names):
    if isinstance(value, dict):
        return {key: without(item, names) for key, item in value.items() if key not in names}
    return [without(item, names) for item in value] if isinstance(value, list) else value


def test_format_1(tmp_path):
    stored = json.loads(STORED.read_text())
    ops = [ModelOp(tiny.mlp("torch", name="net"), "x", "z")]
    record, _ = run(tmp_path, [accurate(0.7), correct(0.3)], ops=ops, by="site", data_id="name", resamples=100)
    assert record["format"] == 2
    assert without(record, NEW_IN_FORMAT_2) == without(stored, NEW_IN_FORMAT_2)
    document = document_of(stored)
    assert "0 of 2 cases passed" in to_html(document)
    assert "0 of 2 cases passed" in pdf_text(to_pdf(document))


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (TestCase("d", lambda acuracy: True), {}, "Did you mean 'accuracy'"),
        (TestCase("d", lambda accuracy: accuracy), {}, "must give True or False"),
        (TestCase("d", lambda accuracy: accuracy > 0, False), {}, "Pass aggregate=True"),
        (TestCase("d", lambda name: True), {}, "Pass aggregate=False"),
        (TestCase("d", lambda y: y[:, None] == y, False), {}, r"gave the shape \(32, 32\)"),
        (accurate(0), {"by": "sight"}, "'sight'"),
        (accurate(0), {"by": "name", "data": NumpyDataset(columns(300))}, "more than 200 subgroups"),
        (accurate(0), {"confidence": 0.95}, "percentage"),
        (accurate(0), {"resamples": 5}, "at least 100"),
        (accurate(0), {"cluster": "name"}, "resamples above 0"),
        (accurate(0, on_interval=True), {}, "needs intervals"),
        ([], {}, "one or more TestCase"),
    ],
)
def test_mistakes(tmp_path, case, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(tmp_path, case, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda a: a, "d"), "in words"),
        (("d", True), "must be a function"),
        (("d", lambda **keys: True), "must name the keys"),
        (("d", lambda a: a, True, 3), "needs aggregate=False"),
        (("d", lambda a: a, False, 1.5), "whole number"),
    ],
)
def test_bad_cases(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TestCase(*arguments)
