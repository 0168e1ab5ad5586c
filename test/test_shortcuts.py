"""Each fast path gives what the plain path gives."""

import ctypes
import sys

import numpy as np
import pytest
import tiny
import torch
from resumable import StopAt

import fe
from fe.architecture.pytorch import LeNet
from fe.backend import reduce_max
from fe.backend._dispatch import get_framework, handle_of
from fe.backend._framework import Tuning
from fe.dataset import NumpyDataset
from fe.dataset.data import skl_digits
from fe.op.numpyop.multivariate import Resize
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.meta import Repeat, While
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import LRScheduler
from fe.trace.io import RestoreWizard

PLAIN = {"fused_optimizers": False, "channels_last": False, "overlap": False}


def fit_digits(model_fn=LeNet, optimizer="adam", traces=(), warmup=True, plain=False):
    fe.enable_deterministic(0)
    ops = [Minmax("x", "x"), Resize(28, 28, image_in="x"), ExpandDims("x", "x", axis=0)]
    pipeline = fe.Pipeline(skl_digits.load_data(), batch_size=8, ops=ops, num_process=0, whole_batches=not plain)
    model = fe.build(model_fn, optimizer)
    steps = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce"), UpdateOp(model, "ce")]
    network = fe.Network(steps, **(PLAIN if plain else {}))
    fe.Estimator(pipeline, network, 1, 8, traces=traces, keep_freed_memory=not plain).fit(warmup=warmup, verbose=0)
    return model


def flat(model):
    return torch.cat([weight.view(-1) for weight in model.parameters()]).numpy(force=True)


class Spy(torch.nn.Module):
    """A small convolutional model that notes the layout of its activations, and flattens them as it is told."""

    def __init__(self, flatten=torch.nn.Flatten()):  # noqa: B008
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(1, 4, 7, stride=7), torch.nn.BatchNorm2d(4)
        self.drop, self.head, self.flatten, self.layouts = torch.nn.Dropout(), torch.nn.Linear(64, 10), flatten, []

    def forward(self, x):
        x = self.norm(self.conv(x))
        self.layouts.append(x.is_contiguous())
        return self.head(self.drop(self.flatten(x))).softmax(-1)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: torch.optim.Adam(weights, eps=1e-4),
        lambda weights: torch.optim.Adam(weights, eps=1e-4, weight_decay=0.1, maximize=True, betas=(0.5, 0.9)),
        lambda weights: torch.optim.AdamW(weights, eps=1e-4, weight_decay=0.5),
        lambda weights: torch.optim.AdamW(weights, eps=1e-4, amsgrad=True),
        lambda weights: torch.optim.Adam([{"params": weights[:2], "lr": 0.01}, {"params": weights[2:]}], eps=1e-4),
        lambda weights: torch.optim.AdamW(
            [{"params": weights[-1::-2], "weight_decay": 0.0}, {"params": weights[2::2], "weight_decay": 2}], eps=1e-4
        ),
    ],
)
def test_the_defaults_match_the_plain_path(optimizer):
    fast, plain = fit_digits(optimizer=optimizer), fit_digits(optimizer=optimizer, plain=True)
    assert fast.optimizer.param_groups[0]["fused"]
    assert not plain.optimizer.param_groups[0]["fused"]
    np.testing.assert_allclose(flat(fast), flat(plain), atol=2e-5)


@pytest.mark.parametrize("optimizer", ["sgd", lambda weights: torch.optim.Adam(weights, foreach=False)])
def test_other_optimizers_and_the_users_own_choice_stay_unfused(optimizer):
    assert not fit_digits(optimizer=optimizer).optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize(
    ("settings", "fused"),
    [({}, True), ({"beta_1": 0.5, "epsilon": 0.1}, True), ({"weight_decay": 0.5}, False), ({"clipnorm": 0.1}, False)],
)
def test_keras_adam_matches_a_plain_loop(settings, fused, compile=False):
    import keras

    from fe.backend._dispatch import handle_of

    def adam():
        return keras.optimizers.Adam(
            keras.optimizers.schedules.ExponentialDecay(0.002, 5, 0.5), **{"epsilon": 1e-4, **settings}
        )

    sizes = (3, 128, 128, 3)  # One weight is large enough for the kernel.
    model, plain, optimizer = tiny.mlp("tf", sizes, optimizer=adam), tiny.native_mlp("tf", sizes), adam()
    pipeline = fe.Pipeline(tiny.dataset(tiny.batches(8)), batch_size=4, shuffle=False)
    network = fe.Network(tiny.regression(model), compile=compile)
    fe.Estimator(pipeline, network, 1, steps_per_execution=4 if compile else 1).fit(verbose=0)
    for x, y in (tiny.as_tensors("tf", batch) for batch in tiny.batches(8)):
        tiny.plain_step([plain], [optimizer], lambda x=x, y=y: [tiny.mean((plain(x) - y) ** 2)])
    assert handle_of(model).shortcuts()["fused_optimizer"] is fused
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(plain), atol=5e-6)


def test_keras_adam_matches_a_plain_loop_in_a_compiled_call_of_several_steps():
    test_keras_adam_matches_a_plain_loop({}, True, compile=True)


def test_fused_adam_leaves_out_a_batch_that_is_not_finite(framework):
    def fit(rows):
        model = tiny.mlp(framework, (3, 128, 128, 3), optimizer="adam")
        tiny.estimator(tiny.regression(model, on_nonfinite="skip"), rows).fit(verbose=0)
        return tiny.weights(model)

    rows = tiny.batches(5)
    for row in (rows[0], rows[2]):
        row["y"][0] = np.nan
    assert np.array_equal(fit(rows), fit([rows[1], *rows[3:]]))


def test_adamw_in_groups_matches_a_plain_loop_also_after_a_group_is_added():
    def adamw(weights):
        groups = [{"params": weights[2:0:-1], "weight_decay": 0.5}, {"params": weights[:1], "lr": 0.1}]
        return torch.optim.AdamW(groups, fused=True)

    def add_group(model, optimizer, step):
        if step == 3:
            optimizer.add_param_group({"params": list(model.parameters())[3:], "lr": 0.3})

    model, twin, rows = tiny.mlp("torch", optimizer=adamw), tiny.native_mlp("torch"), tiny.batches(7)
    optimizer = adamw(list(twin.parameters()))
    hook = tiny.Hook(on_batch_end=lambda system, _: add_group(model, model.current_optimizer, system.global_step))
    tiny.estimator(tiny.regression(model), rows, traces=hook).fit(verbose=0)
    for step, (x, y) in enumerate((tiny.as_tensors("torch", row) for row in rows), 1):
        twin.zero_grad()
        tiny.plain_step([twin], [optimizer], lambda x=x, y=y: [tiny.mean((twin(x) - y) ** 2)])
        add_group(twin, optimizer, step)
    np.testing.assert_allclose(tiny.weights(model), tiny.weights(twin), atol=1e-6)


def test_an_optimizers_hooks_still_run():
    calls = []

    def hooked(weights):
        optimizer = torch.optim.Adam(weights)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    fit_digits(optimizer=hooked)
    assert len(calls) == 8


@pytest.mark.host_only
@pytest.mark.parametrize("warmup", [True, False])
@pytest.mark.parametrize(
    ("flatten", "contiguous"),
    [
        (lambda x: x.flatten(1), False),
        (lambda x: x.view(len(x), -1), True),
        (lambda x: x.as_strided((len(x), 64), (64, 1)), True),
    ],
)
def test_channels_last_is_used_only_where_the_model_takes_it(flatten, contiguous, warmup):
    fast, plain = (fit_digits(lambda: Spy(flatten), "sgd", warmup=warmup, plain=plain) for plain in (False, True))
    assert fast.layouts[-8:] == [contiguous] * 8
    assert all(plain.layouts)
    np.testing.assert_allclose(tiny.weights(fast), tiny.weights(plain), atol=1e-6)


def test_what_a_model_returns_keeps_the_usual_layout():
    model = fe.build(lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(4, 2, 1)), "sgd")
    ops = [ModelOp(model, "x", ["out", "inner"], intermediate_layers=0), LambdaOp(lambda a: a.view(-1), "out", "flat")]
    result = fe.Network(ops).transform({"x": np.ones((2, 3, 5, 5), "f4")}, "infer")
    assert result["out"].is_contiguous() and result["inner"].is_contiguous()


def test_resume_is_exact_with_the_defaults(tmp_path):
    fit_digits(Spy, traces=[RestoreWizard(tmp_path), StopAt(3)])
    resumed = fit_digits(Spy, traces=[RestoreWizard(tmp_path)])
    assert np.array_equal(tiny.weights(resumed), tiny.weights(fit_digits(Spy)))


def test_whole_batches_can_be_turned_off():
    class Counting(NumpyDataset):
        def __fe_take__(self, indices, keys=None):
            taken.append(len(indices))
            return super().__fe_take__(indices, keys)

    for whole, expected in ((True, [4]), (False, [])):
        taken = []
        fe.Pipeline(Counting({"x": np.arange(8)}), batch_size=4, num_process=0, whole_batches=whole).get_results()
        assert taken == expected


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("keep", [True, False])
def test_freed_memory_is_kept_during_fit_only(keep):
    class Info(ctypes.Structure):
        _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(9)] + [("at_top", ctypes.c_size_t)]

    mallinfo, seen = ctypes.CDLL(None).mallinfo2, []
    mallinfo.restype = Info

    def churn(*_):
        blocks = [np.empty(20 << 20, np.uint8) for _ in range(45)]
        blocks.clear()
        seen.append(mallinfo().at_top > 200 << 20)

    ops = tiny.regression(tiny.mlp("torch"))
    tiny.estimator(ops, traces=tiny.Hook(on_end=churn), keep_freed_memory=keep).fit(verbose=0)
    churn()
    assert seen == [keep, False]


def fit_looped(framework, compile, traces=(), max_iter=3, **options):
    """Three epochs with control ops, a changing rate and a short last batch."""
    model = tiny.mlp(framework, optimizer=tiny.sgd(framework, momentum=0.9))
    ops = [
        Repeat(ModelOp(model, "x", "x"), 2),
        While(LambdaOp(lambda x: x * 0.5, "x", "x"), lambda x: reduce_max(x) > 0.3, max_iter),
        MeanSquaredError(("x", "y"), "mse"),
        UpdateOp(model, "mse"),
    ]
    pipeline = fe.Pipeline(tiny.dataset(tiny.batches(7, 2)), batch_size=4, num_process=0, shuffle=False)
    own = LRScheduler(model, lambda step: 0.1 / step)
    traces = traces(model) if callable(traces) else traces
    fe.Estimator(pipeline, fe.Network(ops, compile=compile), 3, traces=[own, *traces], **options).fit(verbose=0)
    return tiny.weights(model)


def test_xla_matches_resumes_and_does_not_recompile(tmp_path):
    graphs = []

    def note(system, data):
        compiled = next(iter(system.network.runtime.cache))
        graphs[:] = [graph.function for _, graph in compiled.function._traced]

    compiled = fit_looped("tf", True, [tiny.Hook(on_end=note)])
    assert [graph.function_def.attr["_XlaMustCompile"].b for graph in graphs] == [True, True]
    np.testing.assert_allclose(compiled, fit_looped("tf", False), atol=1e-5)
    np.testing.assert_allclose(compiled, fit_looped("tf", True, steps_per_execution=3, log_steps=0), atol=1e-6)
    fit_looped("tf", True, [RestoreWizard(tmp_path), StopAt(6)])
    assert np.array_equal(fit_looped("tf", True, [RestoreWizard(tmp_path)]), compiled)


def test_xla_needs_a_bound_on_a_loop():
    with pytest.raises(fe.GraphError, match=r"While \(network op 2\) needs max_iter under compile=True"):
        fit_looped("tf", True, max_iter=None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_overlapped_copies_and_the_fused_kernel_match_the_plain_path_on_cuda():
    def adam(weights):
        return torch.optim.Adam(weights, eps=1e-4)

    fast, plain = fit_digits(optimizer=adam), fit_digits(optimizer=adam, plain=True)
    assert next(fast.parameters()).is_cuda
    np.testing.assert_allclose(tiny.weights(fast), tiny.weights(plain), atol=1e-4)


@pytest.mark.host_only
@pytest.mark.parametrize("update", [{}, {"merge_grad": 2}, {"clip_norm": 0.1, "clip_value": 0.1}])
@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [("adam", False), ("rmsprop", False), (tiny.sgd("torch", momentum=0.9), True), (torch.optim.SparseAdam, True)],
)
def test_an_update_that_does_not_wait_for_the_device_skips_the_same_batches(optimizer, sparse, update, monkeypatch):
    def train(asynchronous):
        monkeypatch.setattr(get_framework("torch"), "asynchronous", asynchronous)
        torch.manual_seed(0)
        model = fe.build(lambda: torch.nn.Embedding(5, 3, sparse=sparse), optimizer)
        start, network = tiny.weights(model), fe.Network(tiny.regression(model, on_nonfinite="skip", **update))
        for row, target in enumerate([np.nan, 1, np.nan, 2, 3]):
            network.transform({"x": np.array([0, 1, 1, row]), "y": np.full((4, 3), target)}, "train")
        return tiny.weights(model) - start

    expected = train(False)
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_allclose(train(True), expected, atol=1e-6)


@pytest.mark.needs_real_device
def test_many_models_are_all_compiled_as_several_workers_compile_them(monkeypatch):
    graphs = []
    counting = torch.compile(lambda model, x: model(x), backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr("fe.backend._torch.dynamo._compiled_call", lambda: counting)
    models = [tiny.mlp("torch", (3, width, 3)) for width in range(2, 12)]
    for handle in map(handle_of, models):
        handle.record.tuning, handle.record.compiled_alone = Tuning(compile=True), True
        handle.call([torch.ones(4, 3)], {}, training=False)
    assert len(graphs) == len(models)
