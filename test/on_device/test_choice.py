"""`Network(device=...)` and `fe.load(device=...)`."""

import numpy as np
import pytest
import tiny
import torch
from tiny import Hook, batches, mlp, regression, weights

import fe
from fe.backend._dispatch import get_framework, handle_of
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.model import ModelOp
from fe.trace.adapt import EMA
from fe.trace.io import RestoreWizard

CPU = torch.device("cpu")


def place_of(model):
    (device,) = {tensor.device for tensor in model.state_dict().values()}
    return device


def estimator(ops, device, epochs=1, **options):
    pipeline = fe.Pipeline(tiny.dataset(batches(3)), batch_size=4, num_process=0, shuffle=False)
    return fe.Estimator(pipeline, fe.Network(ops, device=device), epochs, **options)


@pytest.fixture
def no_gpu_by_default(monkeypatch):
    """As on a Mac, the device is used only if it is asked for."""
    for name, value in {"device": CPU, "num_gpus": 0, "asynchronous": False}.items():
        monkeypatch.setattr(get_framework("torch"), name, value)


class Centre(TensorOp):
    """Subtracts a running mean, which it keeps on the device that it is built for."""

    def build(self, framework, device=None):
        self.mean = torch.zeros(3, device=device)

    def forward(self, data, state):
        if state["mode"] == "train":
            self.mean = 0.5 * self.mean + 0.5 * data.mean(0)
        return data - self.mean


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", tiny.sgd("torch", momentum=0.9)])
def test_a_model_trains_on_alike_as_it_moves_between_devices(optimizer, device):
    def train(*devices):
        model = mlp("torch", optimizer=optimizer)
        ops = regression(model, merge_grad=2, clip_norm=1.0)
        for where in devices:
            fe.Network(ops, device=where).transform(batches(3), "train")
            assert place_of(model).type == torch.device(where).type
        return weights(model), int(handle_of(model).record.updates.get())

    (found, count), (expected, _) = train(device.type, "cpu", device, CPU), train(*["cpu"] * 4)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert count == 6


def test_a_network_takes_its_model_back_and_a_new_one_follows_the_model(device):
    model = mlp("torch")
    first = fe.Network(regression(model))
    first.transform(batches(1), "train")
    assert fe.Network(ModelOp(model, "x", "p"), device="cpu").device == place_of(model) == CPU
    assert fe.Network(ModelOp(model, "x", "p")).device == CPU
    first.transform(batches(1), "train")
    assert first.device == place_of(model) == device


def test_a_network_follows_the_current_device_until_its_first_step(device, monkeypatch):
    model = mlp("torch")
    network = fe.Network([Centre("x", "x"), *regression(model)])
    for current in (CPU, device):
        monkeypatch.setattr(get_framework("torch"), "device", current)
        network.transform(batches(1), "train")
        assert network.device == place_of(model) == network.ops[0].mean.device == CPU


def test_a_run_keeps_its_model_and_what_is_made_in_it_follows(device):
    def within(system, data):
        assert fe.util.get_device("torch") == place_of(mlp("torch")) == CPU
        fe.Network(ModelOp(model, "x", "p")).transform(batches(1), "infer")
        fe.Network(ModelOp(model, "x", "p"), device=device)

    model = mlp("torch")
    with pytest.raises(fe.GraphError, match="is in a run on cpu"):
        estimator(regression(model), "cpu", traces=Hook(on_epoch_end=within)).fit(verbose=0)
    assert fe.util.get_device("torch") == device


def test_mixed_precision_follows_the_device(device):
    model = mlp("torch", mixed_precision=True)
    seen = []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    for where, half in (("cpu", torch.bfloat16), (device, torch.float16)):
        fe.Network(regression(model), device=where).transform(batches(1), "train")
        assert (seen[-1], handle_of(model).record.scaler is None) == (half, where == "cpu")


@pytest.mark.parametrize("backwards", [False, True])
def test_a_run_resumes_on_another_device(backwards, device, tmp_path):
    def train(epochs, where, *traces):
        fe.enable_deterministic(0)
        model = mlp("torch", optimizer="adam")
        estimator(regression(model, merge_grad=2), where, epochs, traces=[EMA(model), *traces]).fit(verbose=0)
        return weights(model)

    before, after = ("cpu", device)[:: -1 if backwards else 1]
    train(1, before, RestoreWizard(tmp_path))
    with pytest.warns(UserWarning, match="number of GPUs"):
        resumed = train(2, after, RestoreWizard(tmp_path))
    np.testing.assert_allclose(resumed, train(2, "cpu"), atol=1e-5)


class Placed(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.arange(3, device=x.device)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_bundle_predicts_on_another_device(backwards, device, tmp_path):
    before, after = (CPU, device)[:: -1 if backwards else 1]
    made, x = estimator([Centre("x", "x"), *regression(fe.build(lambda: Placed(3, 3), "sgd"))], before), batches(1)[0]
    made.fit(verbose=0)
    bundle = fe.load(made.export(tmp_path / "model.fe", keys="y_pred"), trust_code=True, device=after)
    np.testing.assert_allclose(bundle.predict(x)["y_pred"], made.predict(x)["y_pred"], atol=1e-5)
    assert (place_of(*bundle._models), made.network.device) == (after, before)


def test_a_device_like_apples_trains_resumes_predicts_and_exports(second, no_gpu_by_default, tmp_path):
    def train(epochs, *traces):
        fe.enable_deterministic(0)
        model = mlp("torch", optimizer="adam", norm=True, dropout=0.5, mixed_precision=True)
        scale = LambdaOp(lambda x: x * fe.backend.percentile(x, 90), "x", "x", mode="train")
        ops = [Centre("x", "x"), scale, *regression(model, merge_grad=2)]
        made = estimator(ops, "gpu", epochs, traces=[EMA(model), *traces])
        made.fit(verbose=0)
        assert (place_of(model), handle_of(model).record.precision) == (second.DEVICE, "float16")
        return made

    with second.like_mps():
        x = {"x": np.ones((2, 3), np.float64)}
        train(1, RestoreWizard(tmp_path))
        resumed, whole = train(2, RestoreWizard(tmp_path)), train(2)
        expected = whole.predict(x)["y_pred"]
        np.testing.assert_array_equal(resumed.predict(x)["y_pred"], expected)
        bundle = fe.load(whole.export(tmp_path / "model.fe", keys="y_pred"), trust_code=True, device="gpu")
        np.testing.assert_allclose(bundle.predict(x)["y_pred"], expected, atol=1e-2)
        with pytest.raises(fe.GraphError, match=r"float64.*model.float\(\)"):
            fe.Network(ModelOp(fe.build(lambda: torch.nn.Linear(3, 3).double(), None), "x", "p"), device="gpu")
