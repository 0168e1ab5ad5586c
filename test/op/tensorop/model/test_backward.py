"""On torch, what `backward()` and `optimizer.step()` do in a plain loop happens."""

import copy

import numpy as np
import pytest
import torch
from tiny import batches, estimator, mlp, on_device, regression, sgd, weights
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import fe
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.gradient import GradientOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Repeat, Sometimes
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler

ROWS = batches(3, 8)


class Layers(nn.Module):
    """Runs its layers in `order`, and those at the places `saved` under a reentrant checkpoint."""

    def __init__(self, order=(0, 1, 2), saved=()):
        super().__init__()
        self.layers, self.order, self.saved = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), order, saved

    def forward(self, x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        for place, index in enumerate(self.order):
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=True) if place in self.saved else layer(x)).tanh()
        return x


class SAM(torch.optim.Optimizer):
    """Steps with the gradient from a little way uphill. As is usual, its signature calls the closure optional."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None
        moves = [(weight, 0.5 * weight.grad) for weight in self.param_groups[0]["params"] if weight.grad is not None]
        for weight, move in moves:
            weight.data.add_(move)
        self.zero_grad(set_to_none=False)
        torch.enable_grad()(closure)()
        for weight, move in moves:
            weight.data.sub_(move)
        self.inner.step()


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=4, line_search_fn="strong_wolfe")


def with_twin(model_fn, optimizer_fn=None):
    torch.manual_seed(0)
    optimizer_fn = optimizer_fn or sgd("torch")
    twin = model_fn().to(fe.util.get_device("torch"))
    return fe.build(lambda: copy.deepcopy(twin), optimizer_fn), twin, optimizer_fn(list(twin.parameters()))


def plain_loop(model, optimizer, rows=ROWS):
    for row in rows:

        def closure(row=row):
            optimizer.zero_grad()
            loss = mse_loss(model(on_device(row["x"])), on_device(row["y"]))
            loss.backward()
            return loss

        if not isinstance(optimizer, torch.optim.LBFGS):
            closure()
        optimizer.step(*[closure] * isinstance(optimizer, torch.optim.LBFGS | SAM))


def assert_alike(model, twin):
    np.testing.assert_allclose(weights(model), weights(twin), rtol=0, atol=2e-5)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("order", "saved"), [((0, 1, 2), {0}), ((0, 1, 2), {1}), ((0, 1, 0), {0}), ((0, 1), {0, 1})])
def test_reentrant_checkpoints(order, saved):
    model, twin, optimizer = with_twin(lambda: Layers(order, saved))
    estimator(regression(model), ROWS).fit(verbose=0)
    plain_loop(twin, optimizer)
    assert_alike(model, twin)


def test_checkpointing_that_begins_between_steps():
    model, twin, optimizer = with_twin(lambda: Layers((0, 1, 0)))
    network = fe.Network(regression(model))
    network.transform(ROWS, "train")
    model.saved = {0}
    network.transform(ROWS, "train")
    plain_loop(twin, optimizer, ROWS * 2)
    assert_alike(model, twin)


def test_a_whole_backward_leaks_nothing_into_another_model():
    (first, first_twin, first_optimizer), (second, second_twin, second_optimizer) = (
        with_twin(lambda: Layers(saved={0, 2})) for _ in range(2)
    )
    ops = [ModelOp(first, "x", "h"), ModelOp(second, "h", "p"), MeanSquaredError(("p", "y"), "mse")]
    ops += [LambdaOp(torch.neg, "mse", "gain"), UpdateOp(first, "gain"), UpdateOp(second, "mse")]
    estimator(ops, ROWS).fit(verbose=0)
    for row in ROWS:
        first_optimizer.zero_grad(), second_optimizer.zero_grad()
        mse_loss(second_twin(first_twin(on_device(row["x"]))), on_device(row["y"])).backward()
        for weight in first_twin.parameters():
            weight.grad.neg_()
        first_optimizer.step(), second_optimizer.step()
    assert_alike(first, first_twin)
    assert_alike(second, second_twin)


def test_differentiable_gradients_through_a_reentrant_checkpoint_are_refused():
    model, _, _ = with_twin(lambda: Layers(saved={0}))
    with pytest.raises(fe.GraphError, match="use_reentrant=False"):
        fe.Network([*regression(model)[:2], GradientOp("mse", "g", model=model)]).transform(ROWS[0], "train")


def prune(weight):
    weight.grad[:, 0] = 0


def halve(optimizer, *_):
    optimizer.param_groups[0]["params"][0].grad.mul_(0.5)


HOOKS = {
    "tensor": lambda model, _: model.layers[1].weight.register_hook(lambda gradient: gradient * 3),
    "accumulated": lambda model, _: model.layers[1].weight.register_post_accumulate_grad_hook(prune),
    "module": lambda model, _: model.layers[1].register_full_backward_hook(lambda _, found, __: (-found[0],)),
    "step": lambda _, optimizer: optimizer.register_step_pre_hook(halve),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_hooks(hook):
    model, twin, optimizer = with_twin(Layers)
    HOOKS[hook](model, model.current_optimizer), HOOKS[hook](twin, optimizer)
    estimator(regression(model), ROWS).fit(verbose=0)
    plain_loop(twin, optimizer)
    assert_alike(model, twin)


def test_a_gradient_that_was_left_on_an_idle_weight_does_not_move_it():
    model, twin, optimizer = with_twin(lambda: Layers((0, 1)))
    model.layers[2].bias.grad = torch.ones_like(model.layers[2].bias)
    estimator(regression(model), ROWS).fit(verbose=0)
    plain_loop(twin, optimizer)
    assert_alike(model, twin)


@pytest.mark.parametrize("optimizer_fn", [lbfgs, SAM])
@pytest.mark.parametrize("shape", ["plain", "deferred", "in a branch", "in a loop"])
def test_closures(optimizer_fn, shape):
    def model_fn():
        return nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.1 * (optimizer_fn is SAM)))

    model, twin, optimizer = with_twin(model_fn, optimizer_fn)
    ops = regression(model, defer=shape == "deferred")
    ops = {"in a branch": [*ops[:2], Sometimes(ops[2], 1.0)], "in a loop": [Repeat(ops, 1)]}.get(shape, ops)
    run = estimator(ops, ROWS)
    run.check()
    torch.manual_seed(1)
    run.network.transform(ROWS, "train")
    torch.manual_seed(1)
    plain_loop(twin, optimizer)
    assert_alike(model, twin)


def test_a_closure_keeps_the_draws_of_the_batch():
    model, twin, optimizer = with_twin(Layers, lbfgs)
    noise = LambdaOp(lambda x: x + torch.randn_like(x), "x", "x")
    results = fe.Network([noise, *regression(model)]).transform(ROWS, "train")
    plain_loop(twin, optimizer, [{key: result[key].numpy() for key in "xy"} for result in results])
    assert_alike(model, twin)


def test_a_closure_that_is_not_finite_spares_the_weights():
    model, twin, _ = with_twin(Layers, lbfgs)
    factors = iter([1.0, 1.0, np.nan])
    ops = [*regression(model)[:2], LambdaOp(lambda mse: mse * next(factors), "mse", "mse"), UpdateOp(model, "mse")]
    with pytest.raises(fe.NonFiniteError):
        fe.Network(ops).transform(ROWS[0], "train")
    assert_alike(model, twin)


@pytest.mark.parametrize("optimizer_fn", [lbfgs, SAM])
def test_what_a_closure_cannot_do_is_refused(optimizer_fn):
    with pytest.raises(fe.GraphError, match=r"closure.*merge_grad=1"):
        estimator(regression(mlp("torch", optimizer=optimizer_fn), merge_grad=2)).check()
    with pytest.raises(fe.GraphError, match=r"closure.*bfloat16"):
        estimator(regression(mlp("torch", optimizer=optimizer_fn, mixed_precision="float16"))).check()


def test_check_tries_each_scheduled_optimizer(framework):
    import keras

    class Broken(keras.optimizers.SGD):
        def update_step(self, *_):
            raise RuntimeError("It cannot step")

    class BrokenOnTorch(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            raise RuntimeError("It cannot step")

    late = {"torch": BrokenOnTorch, "tf": Broken}[framework]
    model = mlp(framework, optimizer=EpochScheduler({1: "adam", 3: late}))
    before = weights(model)
    with pytest.raises(RuntimeError, match="cannot step"):
        estimator(regression(model), epochs=3).check()
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
def test_the_trial_step_leaves_no_mark(framework, optimizer):
    tried, untried = (mlp(framework, optimizer=optimizer) for _ in range(2))
    calls = []
    if framework == "torch":
        for model in (tried, untried):
            model.current_optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for model in (tried, untried):
        estimator(regression(model), ROWS).fit(warmup=model is tried, eager=True, verbose=0)
    np.testing.assert_array_equal(weights(tried), weights(untried))
    assert len(calls) == 6 * (framework == "torch")


class Critic(nn.Module):
    """One layer, under a checkpoint of the given kind unless that is None."""

    def __init__(self, reentrant):
        super().__init__()
        self.layer, self.reentrant = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), reentrant

    def forward(self, x):
        return self.layer(x) if self.reentrant is None else checkpoint(self.layer, x, use_reentrant=self.reentrant)


def adversaries(reentrant, way):
    """An Estimator that updates a critic and then the model before it, and that model."""
    torch.manual_seed(0)
    maker, critic = fe.build(lambda: nn.Linear(3, 3), sgd("torch")), fe.build(lambda: Critic(reentrant), sgd("torch"))
    judge, loss = ModelOp(critic, "made", "score"), LambdaOp(lambda score: score.abs().mean(), "score", "fooled")
    update = UpdateOp(critic, "mse", defer=way == "deferred")
    rest = {"adjacent": [loss, update], "called again": [update, judge, loss]}.get(way, [update, loss])
    ops = [ModelOp(maker, "x", "made"), judge, MeanSquaredError(("score", "y"), "mse"), *rest]
    return fe.Estimator(fe.Pipeline(ROWS[0], batch_size=8), fe.Network([*ops, UpdateOp(maker, "fooled")]), 2), maker


@pytest.mark.needs_real_device
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_never_run_again_at_weights_that_have_changed(reentrant):
    made, _ = adversaries(reentrant, "stale")
    with pytest.raises(fe.GraphError, match="checkpointed layers of model .* defer=True"):
        made.check()
    assert not any(layer._forward_pre_hooks for model in made.network.models for layer in model.modules())


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("way", ["deferred", "adjacent", "called again"])
def test_a_checkpointed_critic_gives_the_gradients_of_a_plain_one(reentrant, way):
    (made, maker), (plain, twin) = adversaries(reentrant, way), adversaries(None, way)
    made.fit(verbose=0)
    plain.fit(verbose=0)
    torch.testing.assert_close(maker.state_dict(), twin.state_dict())
