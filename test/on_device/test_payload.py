"""What Ray sends arrives on the worker's device, and comes back to the caller's. Nothing here starts Ray."""

import numpy as np
import pytest
import tiny
import torch

import fe
from fe.backend._dispatch import get_framework
from fe.distribute._payload import Receiver, Sender
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import CrossEntropy
from fe.trace.adapt import EMA

CPU = torch.device("cpu")


class Shift(TensorOp):
    def build(self, framework, device=None):
        self.device, self.offsets = device, {"x": torch.ones(3, device=device)}

    def forward(self, data, state):
        return data + self.offsets["x"] * torch.full((3,), 0.5, device=self.device)


@pytest.mark.parametrize("to_device", [True, False], ids=["to the device", "from it"])
def test_a_second_fit_goes_on_with_what_ops_and_traces_hold(to_device, device, monkeypatch):
    def be_on(where):
        for name, value in {"device": where, "num_gpus": int(where != CPU), "asynchronous": where != CPU}.items():
            monkeypatch.setattr(get_framework("torch"), name, value)

    def after_three_fits(second):
        fe.enable_deterministic(0)
        model, fixed = tiny.mlp("torch", optimizer="adam"), torch.nn.Linear(3, 3).to(here).requires_grad_(False)
        ops = [Shift("x", "x"), LambdaOp(fixed, "x", "x"), *tiny.regression(model, merge_grad=2)]
        ops += [
            LambdaOp(lambda y: y.argmax(1), "y", "c"),
            CrossEntropy(("y_pred", "c"), "ce", from_logits=True, class_weights={0: 2}),
        ]
        estimator = tiny.estimator(ops, tiny.batches(3), traces=EMA(model, 0.5), monitor_names="ce")
        for strategy in (None, second, None):
            estimator.strategy = strategy
            estimator.fit(verbose=0)
        return tiny.weights(model)

    class Elsewhere(fe.distribute.Strategy):
        def launch(self, job):
            sender, receiver = Sender(job), Receiver()
            be_on(there)
            twin = receiver.open(sender.payload)
            twin.run()
            assert twin.estimator.network.device == twin.estimator.network.ops[0].offsets["x"].device == there
            reply = receiver.outcome()
            be_on(here)
            sender.take_outcome(reply)

    here, there = (CPU, device) if to_device else (device, CPU)
    be_on(here)
    np.testing.assert_allclose(after_three_fits(Elsewhere()), after_three_fits(None), atol=1e-5)
