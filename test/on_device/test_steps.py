"""What differs between a GPU and the CPU within a step."""

import contextlib

import numpy as np
import pytest
import tiny
import torch
from tiny import Hook, mlp, regression, sgd, weights

import fe
from fe.backend._dispatch import get_framework
from fe.op.tensorop.augmentation import CutMixBatch, MixUpBatch
from fe.op.tensorop.gradient import FGSM, GradientOp, Watch
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA
from fe.trace.io import RestoreWizard
from fe.xai import SaliencyNet


def test_the_device_refuses_the_hosts_tensors_and_its_waits_are_noticed(device, no_waits):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="convert"):
        x.numpy()
    for wait in (x.cpu, x.sum().item, lambda: torch.ones(2).to(device), lambda: x[x > 0]):
        with pytest.raises((AssertionError, RuntimeError)), no_waits():
            wait()


def classifier(optimizer="adam", before=(), loss=None, precision=False, **update):
    layers = torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Flatten(), torch.nn.Linear(8, 3)
    model = fe.build(lambda: torch.nn.Sequential(*layers), optimizer, mixed_precision=precision)
    entropy = CrossEntropy(("p", "hot" if before else "y"), "ce", from_logits=True, **(loss or {}))
    return model, [*before, ModelOp(model, "x", "p"), entropy, UpdateOp(model, "ce", **update)]


STEPS = {
    "adam": lambda: classifier(clip_norm=1.0, log_norm="norm"),
    "sgd": lambda: classifier(sgd("torch", momentum=0.9), clip_value=1.0),
    "scheduled": lambda: classifier(lambda p: torch.optim.lr_scheduler.StepLR(torch.optim.Adam(p), 1).optimizer),
    "merged": lambda: classifier(merge_grad=2),
    "float16": lambda: classifier(precision="float16"),
    "class weights": lambda: classifier(loss={"class_weights": {0: 2.0}}),
    "mixup": lambda: classifier(before=[MixUpBatch(("x", "hot"), ("x", "hot"))]),
    "cutmix": lambda: classifier(before=[CutMixBatch(("x", "hot"), ("x", "hot"))]),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_between_logs_never_wait_for_the_device(name, no_waits, device):
    (model, ops), rng, watch = STEPS[name](), np.random.default_rng(0), contextlib.ExitStack()
    labels = rng.integers(0, 3, (14, 4))
    rows = [{"x": rng.random((4, 1, 4, 4), "f4"), "y": y, "hot": np.eye(3, dtype="f4")[y]} for y in labels]
    turns = {9: lambda: watch.enter_context(no_waits()), 13: watch.close}
    hook = Hook(on_batch_begin=lambda system, _: turns.pop(system.global_step, bool)())
    with watch:
        tiny.estimator(ops, rows, traces=[hook, EMA(model)]).fit(verbose=0)
    assert not turns and next(model.parameters()).device == device


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", "rmsprop", sgd("torch", momentum=0.9), torch.optim.NAdam])
def test_a_skipped_batch_leaves_the_weights_of_a_run_without_it(optimizer):
    rows = tiny.batches(4)
    bad = {**rows[0], "y": rows[0]["y"] * np.nan}
    skipping, clean = mlp("torch", optimizer=optimizer), mlp("torch", optimizer=optimizer)
    fe.Network(regression(skipping, on_nonfinite="skip")).transform([bad, *rows[:2], bad, *rows[2:]], "train")
    fe.Network(regression(clean), device="cpu").transform(rows, "train")
    np.testing.assert_allclose(weights(skipping), weights(clean), atol=1e-5)


def test_an_expanded_tensor_reaches_the_device(device):
    places = torch.arange(4).expand(3, 4)
    uploaded = get_framework("torch").upload(places)
    assert (uploaded.device, uploaded.tolist()) == (device, places.tolist())


def test_dropout_resumes_exactly(tmp_path):
    def train(epochs, *traces):
        fe.enable_deterministic(3)
        model = mlp("torch", dropout=0.5)
        tiny.estimator(regression(model), tiny.batches(2), epochs, traces=traces).fit(verbose=0)
        return weights(model)

    train(1, RestoreWizard(tmp_path))
    np.testing.assert_array_equal(train(2, RestoreWizard(tmp_path)), train(2))


def test_a_seed_repeats_the_gradients_of_attention():
    def gradient():
        fe.enable_deterministic(0)
        model = fe.build(lambda: torch.nn.TransformerEncoderLayer(64, 2, 8, batch_first=True), sgd("torch"))
        batch = {key: np.random.default_rng(0).random((2, 512, 64), "f4") for key in "xy"}
        fe.Network(regression(model)).transform(batch, "train")
        return weights(model)

    np.testing.assert_array_equal(gradient(), gradient())
    assert torch.are_deterministic_algorithms_enabled()
    cuda = torch.backends.cuda
    assert not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


class Reader(torch.nn.Module):
    def __init__(self, kind=torch.nn.LSTM):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(3, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


SEQUENCES = {"x": np.random.default_rng(0).random((2, 4, 3), "f4"), "y": np.ones((2, 3), "f4")}


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_gradients_pass_through_a_recurrent_layer_in_eval_mode(kind):
    def run(device):
        reader, maker = fe.build(lambda: Reader(kind), None), mlp("torch")
        ops = [ModelOp(maker, "x", "z"), ModelOp(reader, "z", "p", trainable=False), MeanSquaredError(("p", "y"), "e")]
        fe.Network([*ops, UpdateOp(maker, "e")], device=device).transform(SEQUENCES, "train")
        attack = fe.Network([Watch("x"), *ops, FGSM("x", "e", "changed")]).transform(SEQUENCES, "eval")["changed"]
        return weights(maker), attack, SaliencyNet(reader, "x", "p").get_masks(SEQUENCES)["saliency"]

    for found, expected in zip(run(None), run("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert torch.backends.cudnn.enabled


def test_a_bundle_takes_gradients_through_a_recurrent_layer(tmp_path):
    ops = [Watch("x"), ModelOp(fe.build(Reader, None), "x", "p"), GradientOp("p", "slope", "x")]
    estimator = tiny.estimator(ops, [SEQUENCES])
    bundle = fe.load(estimator.export(tmp_path / "model.fe", keys="slope"))
    expected = estimator.predict(SEQUENCES, "slope")["slope"]
    np.testing.assert_allclose(bundle.predict(SEQUENCES)["slope"], expected, atol=1e-5)
