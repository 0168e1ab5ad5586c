"""A batch weighs as much as its samples, on whichever axis a `collate_fn` has put them."""

import numpy as np
import pytest
import torch

import fe
from fe.op.numpyop import Batch, RemoveIf
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.model import ModelOp, UpdateOp


@pytest.mark.parametrize("before", [[], [RemoveIf(lambda x: False, inputs="x")]], ids=["direct", "refilled"])
def test_merged_batches_and_the_epochs_mean_equal_one_large_batch(before):
    x = np.random.default_rng(0).normal(size=(10, 6, 3)).astype("f4")
    model = fe.build(lambda: torch.nn.Linear(3, 1, bias=False), lambda weights: torch.optim.SGD(weights, 0.1))
    start = model.weight.detach().clone().requires_grad_()
    (torch.from_numpy(x) @ start.T).square().mean().backward()

    steps_first = Batch(collate_fn=lambda rows: {"x": np.stack([row["x"] for row in rows], 1)})
    loss = LambdaOp(lambda p: p.square().mean(), "p", "loss")
    network = fe.Network([ModelOp(model, "x", "p"), loss, UpdateOp(model, "loss", merge_grad=2, count="samples")])
    pipeline = fe.Pipeline({"x": x}, {"x": x}, batch_size=8, ops=[*before, steps_first], num_process=0)
    history = fe.Estimator(pipeline, network, 1).fit(verbose=0).history

    expected = (start - 0.1 * start.grad).detach()
    np.testing.assert_allclose(model.weight.detach(), expected, atol=1e-6)
    assert history["eval"]["loss"][2] == pytest.approx(float((torch.from_numpy(x) @ expected.T).square().mean()))
