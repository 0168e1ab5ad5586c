"""Captured steps give the same once Inductor has compiled them, and their code is kept for later runs."""

import shutil

import numpy as np
import pytest
import tiny
import torch
from resumable import StopAt
from torch import nn

import fe
from fe.backend._torch.capture import private
from fe.dataset import NumpyDataset
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import RestoreWizard

pytestmark = pytest.mark.needs_real_device
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


def small_net():
    features = [nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(0.3), nn.Linear(12, 3, bias=False))


def fit(compile, traces=(), **options):
    """Eight steps with all that an update can hold. One has a NaN."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(16, 2, 6, 6)).astype("f4"), rng.integers(0, 3, 16)
    x[5, 0, 0, 0] = np.nan
    model = fe.build(small_net, lambda weights: torch.optim.AdamW(weights, eps=1e-4))
    update = UpdateOp(model, "ce", clip_norm=0.5, on_nonfinite="skip")
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=True), update]
    pipeline = fe.Pipeline(NumpyDataset({"x": x, "y": y}), batch_size=4, num_process=0, shuffle=False)
    network, own = fe.Network(ops, compile=compile), [LRScheduler(model, lambda step: 0.05 / step), EMA(model)]
    fe.Estimator(pipeline, network, 2, traces=[*own, *traces], log_steps=0, **options).fit(verbose=0)
    assert not any(plan.interruptions() for plan in network.runtime.cache)
    return np.append(tiny.weights(model), update.skipped)


@needs_compiler
def test_a_compiled_step_matches_resumes_and_is_compiled_once(tmp_path, monkeypatch):
    compiled, compile_to_file = [], private.compile_to_file
    monkeypatch.setattr("fe.backend._torch.capture.cache.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(private, "compile_to_file", lambda *args: compiled.append(compile_to_file(*args)))
    whole = fit(True)
    np.testing.assert_allclose(whole, fit(False), atol=2e-5)
    assert whole[-1] == 2
    assert np.array_equal(fit(True, steps_per_execution=3), whole)
    fit(True, [RestoreWizard(tmp_path / "run"), StopAt(3)])
    assert np.array_equal(fit(True, [RestoreWizard(tmp_path / "run")]), whole)
    assert len(compiled) == (not torch.cuda.is_available())


def test_a_graph_that_inductor_refuses_runs_as_it_is(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fe.backend._torch.capture.check_compiler", lambda: None)
    for name in ("compile_to_file", "compile_here"):
        monkeypatch.setattr(private, name, refuse)
    model, twin, batch = tiny.mlp("torch"), tiny.mlp("torch"), tiny.batches(1)[0]
    with pytest.warns(UserWarning, match="Inductor could not compile a graph.*no such kernel"):
        fe.Network(tiny.regression(model), compile=True).transform(batch, "train")
    fe.Network(tiny.regression(twin)).transform(batch, "train")
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(twin), atol=1e-6)
    assert not list((tmp_path / "fe").glob("*"))


def test_without_a_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*'no-such-compiler'.*apt install g\+\+"):
        fe.Network(tiny.regression(tiny.mlp("torch")), compile=True).transform(tiny.batches(1)[0], "train")
