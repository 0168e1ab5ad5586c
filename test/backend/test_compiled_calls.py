"""A compiled call takes its steps with no Python between them, and gives what single steps give, bit for bit."""

import shutil

import numpy as np
import pytest
import replayed
import tiny
import torch
from torch import nn

import fe
from fe._core.seeds import set_seed
from fe.backend._torch.capture import native
from fe.backend._torch.capture.segments import Segment
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.augmentation import MixUpBatch
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import LRScheduler

pytestmark = pytest.mark.needs_real_device
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fe.backend._torch.capture.cache.cache_folder", lambda: folder)
        yield


@pytest.fixture
def by_python(monkeypatch):
    """An entry for each graph that Python runs."""
    runs, run = [], Segment.run
    monkeypatch.setattr(Segment, "run", lambda self, tensors: runs.append(self) or run(self, tensors))
    return runs


def fit(steps_per_execution, compile=True, mix=True, **update):
    """The weights after 22 steps, and what a trace sees of each. The ninth has a NaN."""
    set_seed(3)
    torch.manual_seed(3)
    model, rows, seen = tiny.mlp("torch", optimizer=tiny.sgd("torch", momentum=0.9), dropout=0.2), tiny.batches(22), []
    rows[8]["x"][0, 0] = np.nan
    ops = [
        *[MixUpBatch(("x", "y"), ("x", "y"))] * mix,
        ModelOp(model, "x", "p"),
        LambdaOp(lambda p, y: (p * 0.5, p.T, y), ("p", "y"), ("p", "turned", "same")),
        MeanSquaredError(("p", "y"), "loss"),
        UpdateOp(model, "loss", on_nonfinite="skip", **update),
    ]
    keys = ["loss", "turned", "same"]
    look = tiny.Hook(keys, on_batch_end=lambda _, data: seen.append(np.hstack([data[k].flatten() for k in keys])))
    pipeline = fe.Pipeline(tiny.dataset(rows), batch_size=4, num_process=0, shuffle=False)
    traces, options = [LRScheduler(model, lambda step: 0.1 / step), look], {"steps_per_execution": steps_per_execution}
    fe.Estimator(pipeline, fe.Network(ops, compile=compile), 1, traces=traces, log_steps=0, **options).fit(verbose=0)
    return np.hstack([tiny.weights(model), *seen])


@needs_compiler
@pytest.mark.host_only
def test_the_compiled_loop_takes_draws_rates_and_decisions_as_single_steps_do(by_python):
    together = fit(5, merge_grad=2)
    assert len(by_python) == 2 * 7  # The first step, the call in which the update is first due, and the last step.
    np.testing.assert_array_equal(together, fit(1, merge_grad=2))
    np.testing.assert_allclose(together, fit(1, False, merge_grad=2), atol=1e-5)


@needs_compiler
@pytest.mark.host_only
def test_python_takes_the_steps_if_the_loop_does_not_compile(monkeypatch):
    def refuse():
        raise RuntimeError("no such header")

    monkeypatch.setattr(native, "_load", refuse)
    with pytest.warns(UserWarning, match="their loop did not compile.*no such header") as caught:
        np.testing.assert_array_equal(fit(5, merge_grad=2), fit(1, merge_grad=2))
    assert len(caught) == 1


class Tables(nn.Module):
    """Large enough for threads, which share the ten rows of each."""

    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Embedding(10, 512), nn.Parameter(torch.randn(10, 512))

    def forward(self, x):
        return self.layer(x) * self.table[x]


def fit_tables(steps, compile=True, most=4):
    """The weights, and the error if the run has reached the wrong index of the eleventh batch."""
    torch.manual_seed(0)
    rng, model, threads = np.random.default_rng(0), fe.build(Tables, "adam"), torch.get_num_threads()
    data = {"x": rng.integers(0, 10, 12 * 256), "y": rng.random((12 * 256, 512), "f4")}
    data["x"][10 * 256] = 10
    pipeline = fe.Pipeline(data, batch_size=256, num_process=0, shuffle=False)
    network = fe.Network(tiny.regression(model), compile=compile)
    torch.set_num_threads(2)
    try:
        fe.Estimator(pipeline, network, steps=steps, log_steps=0, steps_per_execution=most).fit(verbose=0)
    except IndexError as error:
        return tiny.weights(model), str(error)
    finally:
        torch.set_num_threads(threads)
    return tiny.weights(model), None


@needs_compiler
@pytest.mark.host_only
def test_a_wrong_index_in_threads_is_an_error_that_changes_no_weight(by_python):
    weights, error = fit_tables(12)
    assert "got the index 10, but takes" in error and len(by_python) == 4  # Those of the first call.
    np.testing.assert_array_equal(weights, fit_tables(10)[0])


@pytest.mark.host_only
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=needs_compiler)])
def test_threads_add_up_the_gradients_of_rows_in_one_order(compile):
    first, *others = (fit_tables(10, compile, most)[0] for most in (1, 1, 4, 4))
    np.testing.assert_array_equal(others, [first] * 3)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.host_only
@pytest.mark.parametrize(("update", "replays"), [({}, [1, 3]), ({"merge_grad": 2}, [10, 10, 21])])
def test_a_whole_call_is_one_replay_unless_it_decides(update, replays, monkeypatch):
    graphs = replayed.install(monkeypatch)
    monkeypatch.setattr("fe.backend._torch.capture.inductor.FEWEST_CALLS", 1)
    together = fit(5, **update)
    assert sorted(graph.replays for graph in graphs) == replays
    np.testing.assert_array_equal(together, fit(1, **update))
    np.testing.assert_allclose(together, fit(1, False, **update), atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_whole_call_is_one_cuda_graph(by_python):
    together = fit(5, mix=False)
    assert len(by_python) == 2  # The first step and the last, which are calls of their own.
    np.testing.assert_array_equal(together, fit(1, mix=False))
    np.testing.assert_allclose(together, fit(1, False, mix=False), atol=1e-5)
