"""The clock here moves only when a part of the run spends time on it, so nothing depends on the machine's speed."""

import time

import numpy as np
import pytest
import tiny

import fe
from fe.op import numpyop, tensorop


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]

    def tick():
        now[0] += 1e-7
        return now[0]

    def spend(seconds, value=None):
        now[0] += seconds
        return value

    monkeypatch.setattr(time, "perf_counter", tick)
    return spend


def fit(spend, framework="torch", per_sample=0.0, per_step=0.0, per_hook=0.0, spe=1, **options):
    model = tiny.mlp(framework)
    slow = numpyop.LambdaOp(lambda x: spend(per_sample, x), "x", "x")
    pipeline = fe.Pipeline(tiny.dataset(tiny.batches(10)), batch_size=4, ops=slow, num_process=0, shuffle=False)
    network = fe.Network([tensorop.LambdaOp(lambda x: spend(per_step, x), "x", "x"), *tiny.regression(model)])
    traces = tiny.Hook(on_batch_end=lambda *_: spend(per_hook))
    summary = fe.Estimator(pipeline, network, 2, traces=traces, steps_per_execution=spe).fit(**options)
    return summary.profile, tiny.weights(model)


@pytest.mark.parametrize(
    ("costs", "bottleneck"),
    [
        ((1, 2, 3), "waiting for data, above all LambdaOp (pipeline op 1). Give the Pipeline more workers"),
        ((1, 5, 3), "Network, above all LambdaOp (network op 1). Try Network(compile=True)"),
        ((1, 2, 6), "traces, above all Hook. Run it less often"),
    ],
)
@pytest.mark.parametrize("spe", [1, 32])
def test_the_profile_finds_where_the_time_went(costs, bottleneck, spe, spend, capsys):
    profile, _ = fit(spend, "torch", *costs, spe, profile=True, verbose=0)
    assert profile["waiting for data"]["LambdaOp (pipeline op 1)"] == pytest.approx(80 * costs[0], rel=1e-3)
    assert profile["Network"]["LambdaOp (network op 1)"] == pytest.approx(20 * costs[1], rel=1e-3)
    assert profile["traces"]["Hook"] == pytest.approx(20 * costs[2], rel=1e-3)
    assert f"Bottleneck: {bottleneck}" in capsys.readouterr().out


@pytest.mark.parametrize("spe", [1, 4])
def test_a_profile_lists_each_op_and_changes_nothing(framework, spe):
    def run(profile):
        model = tiny.mlp(framework)
        estimator = tiny.estimator(tiny.regression(model), with_eval=True, steps_per_execution=spe)
        return estimator.fit(verbose=0, profile=profile).profile, tiny.weights(model)

    (profile, weights), (nothing, expected) = run(True), run(False)
    assert np.array_equal(weights, expected)
    assert nothing == {}
    for label in ("ModelOp (network op 1)", "MeanSquaredError (network op 2)", "UpdateOp (network op 3)"):
        assert profile["Network"][label] > 0


@pytest.mark.parametrize(("per_step", "notices"), [(1, 1), (5, 0)])
@pytest.mark.parametrize("spe", [1, 32])
def test_a_run_that_mostly_waits_for_data_says_so_once(per_step, notices, spe, spend, capsys):
    fit(spend, per_sample=1, per_step=per_step, spe=spe)
    assert capsys.readouterr().out.count("of the time goes to waiting for data") == notices
