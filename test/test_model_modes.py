"""Which mode models and optimizers are in, during a run and around it."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from tiny import Hook, as_tensors, batches, estimator, native_mlp, on_device, regression, weights
from torch import nn

import fe
from fe.backend import save_model
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA
from fe.trace.io import ModelSaver, RestoreWizard

ROWS = batches(3)


def tuned(frozen=True, asleep=True):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.0))
    return nn.Sequential(backbone.requires_grad_(not frozen).train(not asleep), nn.Dropout(0.0), nn.Linear(3, 3))


def in_eval_while_training(model, **options):
    seen = set()
    note = Hook(mode="train", on_batch_end=lambda *_: seen.add(in_eval(model)))
    estimator(regression(model), ROWS, 2, True, traces=[*options.get("traces", ()), note]).fit(verbose=0)
    return seen


def in_eval(model):
    return tuple(name for name, module in model.named_modules() if not module.training)


BACKBONE = ("0", "0.0", "0.1", "0.2")


def test_a_frozen_part_in_eval_mode_stays_so_in_every_run():
    model = fe.build(lambda: tuned().eval(), "sgd")
    assert in_eval_while_training(model) == in_eval_while_training(model) == {BACKBONE}
    assert not model[0][1].running_mean.any()
    model[0].requires_grad_(True)
    assert in_eval_while_training(model) == {()}


@pytest.mark.parametrize("before", ["fit", "test", "check", "predict"])
def test_fe_leaves_no_frozen_part_stuck_in_eval_mode_but_hears_a_later_eval(before):
    model = fe.build(lambda: tuned(asleep=False), "sgd")
    run = estimator(regression(model), ROWS, with_eval=True)
    run.predict({"x": ROWS[0]["x"]}) if before == "predict" else getattr(run, before)()
    assert in_eval_while_training(model) == {()}
    assert not any(name in pickle.dumps(model) for name in (b"_Mark", b"ModelRecord"))
    assert (in_eval(copy.deepcopy(model).train()), model[0].training) == ((), False)
    model[0].eval()
    assert in_eval_while_training(model) == {BACKBONE}


def test_a_part_that_a_trace_thaws_trains_from_then_on():
    model = fe.build(tuned, "sgd")
    thaw = Hook(mode="train", on_batch_begin=lambda system, _: model[0].requires_grad_(system.global_step > 4))
    assert in_eval_while_training(model, traces=[thaw]) == {BACKBONE, ()}
    assert model[0][1].num_batches_tracked == 2


def test_whoever_calls_a_model_finds_it_in_the_mode_of_the_run():
    model, teacher = fe.build(lambda: tuned(False), "sgd"), fe.build(lambda: tuned(False, False), None)
    seen = set()

    def loss(x, y):
        seen.add((run.system.mode, model.training, teacher.training))
        return (model(x) - y).square().mean()

    def outside(*_):
        assert not model.training

    ops = [LambdaOp(loss, ("x", "y"), "mse"), UpdateOp(model, "mse"), ModelOp(teacher, "x", "t", trainable=False)]
    meddle = Hook(on_batch_end=lambda *_: run.predict({"x": ROWS[0]["x"]}, keys="t"))
    hooks = Hook(on_begin=outside, on_epoch_end=outside, on_end=outside)
    run = estimator(ops, ROWS, 2, True, traces=[meddle, hooks])
    run.fit(warmup=False, verbose=0)
    run.test(verbose=0)
    assert seen == {("train", True, False), ("eval", False, False), ("test", False, False)}


class Averaging(torch.optim.SGD):
    """Evaluates the mean of its iterates, which `eval` swaps into the model and `train` out again."""

    swapped = False

    def step(self, closure=None):
        assert not self.swapped
        super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["other"] = (self.state[weight].get("other", weight.data) + weight.data) / 2

    def train(self, mode=True):
        for weight, state in self.state.items() if self.swapped is mode else ():
            weight.data, state["other"] = state["other"], weight.data
        self.swapped = not mode

    def eval(self):
        self.train(False)


def averaging():
    return fe.build(lambda: native_mlp("torch"), lambda p: Averaging(p, lr=0.1), model_name="net")


def plain_averaging(steps):
    twin = native_mlp("torch")
    optimizer = Averaging(twin.parameters(), lr=0.1)
    for step in range(steps):
        x, y = as_tensors("torch", ROWS[step % 3])
        optimizer.zero_grad()
        (twin(x) - y).square().mean().backward()
        optimizer.step()
    optimizer.eval()
    return weights(twin)


def test_savers_and_the_end_of_fit_see_the_weights_that_the_optimizer_evaluates(tmp_path):
    model = averaging()
    save = Hook(on_batch_end=lambda system, _: save_model(model, tmp_path, f"step{system.global_step}"))
    run = estimator(regression(model), ROWS, 2, traces=[save, ModelSaver(model, tmp_path)])
    run.fit(verbose=0)
    run.check()
    np.testing.assert_allclose(weights(model), plain_averaging(6), atol=1e-6)
    for name, steps in (("step2", 2), ("net_epoch_1", 3)):
        saved = fe.build(lambda: native_mlp("torch"), None, tmp_path / f"{name}.pt")
        np.testing.assert_allclose(weights(saved), plain_averaging(steps), atol=1e-6)


@pytest.mark.parametrize("step", [3, 4, 5])
def test_an_optimizer_with_modes_resumes_exactly(step, tmp_path):
    def run(*traces):
        model = averaging()
        estimator(regression(model), ROWS, 2, True, traces=[EMA(model), *traces]).fit(verbose=0)
        return weights(model)

    def cut(system, _):
        if system.global_step == step:
            raise KeyError

    with pytest.raises(KeyError):
        run(RestoreWizard(tmp_path, every_steps=1), Hook(mode="train", on_batch_begin=cut))
    np.testing.assert_array_equal(run(RestoreWizard(tmp_path)), run())


def test_a_dropped_model_is_freed(framework):
    def trial():
        native = native_mlp(framework)
        estimator(regression(fe.build(lambda: native, "adam")), ROWS).fit(verbose=0)
        return weakref.ref(native)

    reference = trial()
    gc.collect()
    assert reference() is None


def test_a_model_with_a_frozen_part_is_exported_with_its_optimizers_eval_weights(tmp_path):
    model = fe.build(lambda: tuned(asleep=False), lambda p: Averaging(p[4:], lr=0.1))
    run = estimator(regression(model), ROWS)
    run.fit(verbose=0)
    x = ROWS[0]["x"]
    run.network.transform(ROWS[0], "train")
    run.export(tmp_path / "net.fe")
    assert not model.optimizer.swapped
    run.network.transform(ROWS[0], "eval")
    found = fe.load(tmp_path / "net.fe").predict({"x": x})["y_pred"]
    np.testing.assert_allclose(found, model(on_device(x)).numpy(force=True), atol=1e-5)


def test_a_buffer_that_the_forward_pass_registers_is_not_made_by_warm_up_and_resumes(tmp_path):
    class Centred(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "centre"):
                self.register_buffer("centre", x.mean(0))
            return super().forward(x - self.centre)

    def run(epochs):
        model = fe.build(lambda: Centred(3, 3), "sgd", model_name="net")
        each = estimator(regression(model), ROWS, epochs, traces=RestoreWizard(tmp_path))
        each.check()
        assert not hasattr(model, "centre")
        each.fit(verbose=0)
        return model.centre

    torch.testing.assert_close(run(1), run(2))
