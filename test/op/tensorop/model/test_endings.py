"""Under mixed precision, the sigmoid or softmax that ends a torch model keeps the gradient of a confident mistake."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fe
from fe.backend import feed_forward
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp


class Net(nn.Module):
    def __init__(self, ending, logits):
        super().__init__()
        self.head, self.ending, self.gates = nn.Linear(1, len(logits), bias=False), ending, set()
        self.head.weight.data = torch.tensor(logits)[:, None]

    def forward(self, x):
        gate = torch.sigmoid(x @ x.new_full((1, 1), 100.0))
        self.gates.add(gate.dtype)
        return self.ending(self.head(gate))


def learn(ending, logits, precision, y, **options):
    model = fe.build(lambda: Net(ending, logits), lambda p: torch.optim.SGD(p, lr=1.0), mixed_precision=precision)
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")]
    fe.Network(ops, **options).transform({"x": np.ones((4, 1), "f4"), "y": y}, "train")
    assert model.gates == {getattr(torch, precision)}
    return model.head.weight.ravel().tolist()


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "ending",
    [nn.Sigmoid(), lambda x: x.sigmoid().squeeze(1), functional.sigmoid, torch.special.expit, torch.Tensor.sigmoid_],
)
def test_a_sigmoid(ending, precision):
    assert learn(ending, [9.0], precision, np.zeros(4, "f4")) == pytest.approx([8], abs=0.02)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "ending", [nn.Softmax(1), lambda x: torch.softmax(input=x, dim=1), lambda x: functional.log_softmax(x, 1).exp()]
)
def test_a_softmax(ending, precision):
    assert learn(ending, [12.0, -12.0], precision, np.ones(4, "i8")) == pytest.approx([11, -11], abs=0.02)


def test_a_model_whose_number_of_activations_varies():
    def ending(x):
        return torch.stack([row.sigmoid() for row in x])

    model = fe.build(lambda: Net(ending, [9.0]), None, mixed_precision="bfloat16")
    for rows in (2, 3, 5, 1):
        found = feed_forward(model, np.ones((rows, 1), "f4"), training=False).cpu()
        torch.testing.assert_close(found, torch.full((rows, 1), 9.0).sigmoid())
