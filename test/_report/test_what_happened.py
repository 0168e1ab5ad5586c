import html
import re

import numpy as np
import pypdf
import pytest
import tiny
from reported import record, rows, run

import fe
from fe._report.weights import which_weights
from fe.backend import load_model
from fe.cli import main
from fe.op.numpyop.univariate import Binarize
from fe.op.tensorop import LambdaOp
from fe.trace.adapt import EMA, Freeze, LRScheduler
from fe.trace.io import BestModelSaver, RestoreWizard, TestCase, TestReport, Traceability


@pytest.fixture
def no_pdf(monkeypatch):
    monkeypatch.setattr("fe._report.pages.to_pdf", lambda document: b"")


def page(folder):
    return html.unescape(re.sub(r"<[^>]+>", " ", (folder / "report.html").read_text(encoding="utf-8")))


class Peak(fe.trace.Trace):
    def __init__(self):
        super().__init__(outputs="score", mode="eval")

    def on_epoch_end(self, data):
        data.write_with_log("score", float(self.system.epoch_idx == 2))


def two_groups(first, second):
    import torch

    def make(weights):
        weights = list(weights)
        return torch.optim.SGD([{"params": weights[:2], "lr": first}, {"params": weights[2:], "lr": second}], lr=0.77)

    return make


def test_rates_and_frozen_weights_are_those_that_were_used_across_a_resume(framework, tmp_path, no_pdf):
    for epochs in (1, 4):
        model = tiny.mlp(framework, name="net", optimizer=tiny.sgd(framework, 0.77))
        traces = [Freeze(model, 0, until_epoch=2), LRScheduler(model, lambda epoch: 0.02 if epoch < 4 else 0.01)]
        traces += [RestoreWizard(tmp_path / "state"), Traceability(tmp_path)]
        run(traces, ops=tiny.regression(model), epochs=epochs).fit(verbose=0, eager=True)
    stages = record(tmp_path)["models"][0]["stages"]
    assert [
        (one["first_step"], one["last_step"], one["groups"][0]["rate"], one["trainable"], len(one["frozen"]))
        for one in stages
    ] == [(1, 8, 0.02, 4 * 3 + 3, 1), (9, 12, 0.02, 31, 0), (13, 16, 0.01, 31, 0)]
    assert not re.search(r"0\.77\b", page(tmp_path).partition("Made by")[2].partition("Arguments")[0])


def test_a_rate_that_is_changed_at_the_end_of_an_epoch_belongs_to_the_next(tmp_path, no_pdf):
    model = tiny.mlp("torch", optimizer=two_groups(0.04, 0.002))
    halve = tiny.Hook(mode="train", on_epoch_end=lambda *_: fe.backend.set_lr(model, fe.backend.get_lr(model) / 2))
    run([halve, Traceability(tmp_path)], ops=tiny.regression(model), epochs=2).fit(verbose=0)
    groups = [stage["groups"] for stage in record(tmp_path)["models"][0]["stages"]]
    assert [[(one["rate"], one["parameters"]) for one in some] for some in groups] == [
        [(0.04, 16), (0.002, 15)],
        [(0.02, 16), (0.001, 15)],
    ]


def test_the_steps_before_an_interruption_are_accounted_for(tmp_path, no_pdf):
    def interrupt(system, data):
        if system.global_step == 6:
            raise KeyboardInterrupt

    model = tiny.mlp("torch")
    traces = [Freeze(model, 0, until_epoch=1), tiny.Hook(on_batch_end=interrupt), Traceability(tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        run(traces, ops=tiny.regression(model), epochs=2).fit(verbose=0)
    stages = record(tmp_path)["models"][0]["stages"]
    assert [(one["last_step"], one["trainable"]) for one in stages] == [(4, 15), (6, 31)]


def test_the_weights_are_told_apart(framework, tmp_path, no_pdf):
    def make():
        model = tiny.mlp(framework, name="net")
        traces = [Peak(), EMA(model), BestModelSaver(model, tmp_path, "score", "max"), Traceability(tmp_path)]
        return model, run(traces, None, rows(4, 1), rows(4, 2), ops=tiny.regression(model), epochs=3)

    def held():
        estimator.test(verbose=0, eager=True)
        found = which_weights(estimator.system)["net"]
        assert found.items() <= record(tmp_path)["evaluations"][-1]["tested"]["net"].items()
        return found["text"], bool(found["not_best"])

    model, estimator = make()
    assert held() == ("as built, not trained here", False)
    estimator.fit(verbose=0, eager=True)
    assert held() == ("final, epoch 3, EMA", True)
    handle = fe.backend._dispatch.handle_of(model)
    handle.assign(handle.trainable()[:1], [np.zeros(tuple(handle.trainable()[0].shape), "f4")])
    assert held() == ("changed by the script after training", True)
    model, estimator = make()
    load_model(model, next(tmp_path.glob("net_best*")))
    assert held() == ("best, epoch 2, EMA (by score)", False)


def test_the_first_page_tells_what_is_wrong_and_layers_come_last(tmp_path):
    model = tiny.mlp("torch", name="net")
    judge = TestReport(TestCase("No error", lambda mse: mse < 0), tmp_path, resamples=0)
    traces = [Peak(), BestModelSaver(model, tmp_path, "score", "max"), judge, Traceability(tmp_path)]
    estimator = run(traces, None, rows(4, 1), rows(4, 2), ops=tiny.regression(model), epochs=3)
    estimator.fit(verbose=0)
    estimator.test(verbose=0)
    first, *_, last = (" ".join(one.extract_text().split()) for one in pypdf.PdfReader(tmp_path / "report.pdf").pages)
    for text in ("Requirement failed", "Requirement not met. No error", "(final, epoch 3) are not the best", "epoch 2"):
        assert text in first
    assert "Layers of net" in last or "Linear" in last


def changed_run(folder, scale=2.0, rate=0.002, row=0.0, weight=0.0, threshold=0.5, frozen=0, tested=0.0, seed=0):
    fe.enable_deterministic(seed)
    model, train = tiny.mlp("torch", name="net", optimizer=two_groups(0.04, rate)), rows(8)
    train["x"][5, 1] += row
    model[2].bias.data[1] += weight
    ops = [LambdaOp(lambda x: x * scale, "x", "x"), *tiny.regression(model)]
    traces = [Freeze(model, frozen), tiny.Hook("call", mode="test"), Traceability(folder)]
    estimator = run(traces, train, test=rows(4, 1), ops=ops)
    estimator.network = fe.Network(ops, pops=(cut := Binarize(0.5, "y_pred", "call")))
    estimator.fit(verbose=0)
    cut.threshold = threshold
    model[2].bias.data[1] += tested
    estimator.test(verbose=0)
    return str(folder)


def test_diff_names_any_one_change(tmp_path, capsys, no_pdf):
    names = {
        "scale": "network op LambdaOp: fn: ",
        "rate": "net rate of group 2: ",
        "row": "train key x: ",
        "weight": "net initial weights: ",
        "threshold": "test: pop Binarize: threshold: ",
        "frozen": "net frozen: 0 ",
        "tested": "test: weights of net: ",
        "seed": "  seed: ",
    }
    base, rng = changed_run(tmp_path / "out"), np.random.default_rng(0)
    first = str((tmp_path / "out").rename(tmp_path / "first"))
    assert main(["diff", first, changed_run(tmp_path / "out"), "--exit-code"]) == 0, capsys.readouterr().out
    for name in names:
        changed_run(tmp_path / "out", **{name: 2 if name in ("frozen", "seed") else rng.uniform(1e-4, 1e-3)})
        capsys.readouterr()
        assert main(["diff", first, base, "--exit-code"]) == 1
        text = capsys.readouterr().out
        assert [other for other in names if names[other] in text] == [name], text
