"""When torch changes a private name or behaviour, fe still imports, and computes the same."""

import functools
import importlib.util

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fe.backend._torch import optimizer as optimizers
from fe.backend._torch import private

MAKERS = {
    "adam": lambda weights: torch.optim.Adam(weights, 0.1, fused=True),
    "plain adam": lambda weights: torch.optim.Adam(weights, 0.1, foreach=True),
    "nadam": lambda weights: torch.optim.NAdam(weights, 0.1),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.1),
    "dampened": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, dampening=0.5),
    "fused sgd": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True, fused=True),
    "rprop": torch.optim.Rprop,
}


@pytest.fixture(autouse=True)
def nothing_tried_yet(monkeypatch):
    for name in ("_kernel_skips", "_kernel_agrees"):
        monkeypatch.setattr(optimizers, name, functools.cache(getattr(optimizers, name).__wrapped__))


def assert_steps_like_torch(make, condition=bool, gradients=(torch.nan, 1.0, torch.nan, -2.0, 3.0, 0.5)):
    weight, expected = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    stepper, plain = optimizers.Stepper(make([weight]), direct=True), make([expected])
    for value in gradients:
        stepper([weight], [torch.full((3,), value)], condition(value == value))
        if value == value:
            expected.grad = torch.full((3,), value)
            plain.step()
    torch.testing.assert_close(weight, expected)
    assert stepper.optimizer.param_groups[0].get("fused") == plain.param_groups[0].get("fused")


@pytest.mark.parametrize("name", MAKERS)
def test_a_step_that_a_tensor_rules_out_leaves_no_mark(name):
    assert_steps_like_torch(MAKERS[name], torch.tensor)


@pytest.mark.parametrize("name", ["dampened", "nadam"])
def test_no_weight_is_copied_to_be_ready_for_a_skip(name):
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(20)]
    stepper, step = optimizers.Stepper(MAKERS[name](weights), True), (weights, [torch.ones(2)] * 20, torch.tensor(True))
    for _ in range(2):
        stepper(*step)
    with Counting():
        stepper(*step)
    assert calls and not {"clone", "copy_", "where"} & set(calls)
    assert name == "nadam" or "_local_scalar_dense" not in calls


@pytest.mark.parametrize("name", ["adam", "dampened"])
def test_a_kernel_that_no_longer_skips_is_not_relied_on(name, monkeypatch):
    kind = type(MAKERS[name]([torch.ones(1)]))
    monkeypatch.setattr(kind, "found_inf", property(lambda _: None, lambda *_: None, lambda _: None), raising=False)
    assert_steps_like_torch(MAKERS[name], torch.tensor)


def test_another_librarys_fused_optimizer_is_not_trusted_to_skip():
    class Other(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= weight.grad

    assert_steps_like_torch(lambda weights: Other(weights, {"fused": True}), torch.tensor)


def test_a_new_option_of_adam_is_honoured(monkeypatch):
    step = torch.optim.Adam.step

    def step_and_shrink(self):
        step(self)
        for group in self.param_groups:
            group["params"][0].data *= group.get("shrink", 1)

    def make(weights):
        optimizer = MAKERS["adam"](weights)
        optimizer.defaults["shrink"] = optimizer.param_groups[0]["shrink"] = 0.5
        return optimizer

    monkeypatch.setattr(torch.optim.Adam, "step", step_and_shrink)
    assert_steps_like_torch(make)


@pytest.mark.parametrize("kernel", [None, lambda weights: None, lambda *args, **options: None])
def test_a_kernel_that_is_gone_or_changed_is_not_called(kernel, monkeypatch):
    assert optimizers._kernel_agrees.__wrapped__()
    monkeypatch.setattr(private, "fused_adam", kernel)
    assert_steps_like_torch(MAKERS["adam"])


def test_shortcuts_that_are_gone_give_way_to_public_functions(monkeypatch):
    spec = importlib.util.find_spec(private.__name__)
    fresh = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        for name in ("_foreach_norm", "_foreach_mul", "_foreach_clamp_min", "_foreach_clamp_max", "_fused_adam_"):
            patch.delattr(torch, name)
        patch.delattr(torch.nn.modules.batchnorm, "_NormBase")
        patch.delattr(torch.nn.modules.conv, "_ConvNd")
        spec.loader.exec_module(fresh)
    x = torch.tensor([3.0, -4.0], requires_grad=True)
    assert (fresh.foreach_norm([x]), fresh.foreach_norm([x], torch.inf)) == ([5], [4])
    assert fresh.foreach_clamp_max(fresh.foreach_clamp_min(fresh.foreach_mul([x], 2), -7), 5)[0].tolist() == [5, -7]
    assert isinstance(torch.nn.LazyBatchNorm1d(), fresh.Normalization)
    assert not isinstance(torch.nn.LayerNorm(2), fresh.Normalization | fresh.Convolution)
    monkeypatch.setattr(torch.autograd.graph, "_engine_run_backward", lambda outputs: None)
    (gradient,) = fresh.backward_engine(True)((x @ x,), (None,), False, False, (x,), True, accumulate_grad=False)
    assert gradient.tolist() == [6, -8]
