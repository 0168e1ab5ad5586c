"""`Estimator.find_lr`."""

import numpy as np
import pytest
import tiny
from PIL import Image

import fe
from fe.backend import get_lr
from fe.summary import LRSweep
from fe.trace.adapt import Freeze
from fe.trace.io import ModelSaver


def test_the_losses_are_those_of_gradient_descent_until_they_explode(framework, tmp_path):
    rows = tiny.batches(1, size=32)
    x, y = rows[0]["x"].astype("f8"), rows[0]["y"]
    model = tiny.mlp(framework, sizes=(3, 3))
    kernel, bias = np.split(tiny.weights(model), [9])
    kernel = kernel.reshape(3, 3)
    found = tiny.estimator(tiny.regression(model), rows).find_lr(start=1e-5, end=1e3, steps=60)
    expected = []
    for rate in np.geomspace(1e-5, 1e3, 60)[: len(found.rates)]:
        error = x @ kernel + bias - y
        expected.append((error**2).mean())
        kernel, bias = kernel - rate * 2 * x.T @ error / error.size, bias - rate * 2 * error.sum(0) / error.size
    np.testing.assert_allclose(found.losses[:40], expected[:40], rtol=1e-4)
    assert len(found.rates) < 60
    assert found.losses[-1] > 10 * found.losses[0] >= found.losses[-2]
    assert 0.05 < found.suggestion < 1
    found.plot(tmp_path / "lr.png")
    assert np.asarray(Image.open(tmp_path / "lr.png")).std() > 0


@pytest.mark.parametrize("streamed", [False, True])
def test_it_leaves_no_mark(framework, streamed, tmp_path):
    def run(sweeps):
        fe.enable_deterministic(0)
        model = tiny.mlp(framework, optimizer=tiny.sgd(framework, momentum=0.9), norm=True, dropout=0.3)
        data = tiny.dataset(tiny.batches(12))
        stream = (dict(data[at]) for at in range(len(data)))
        pipeline = fe.Pipeline(stream if streamed else data, batch_size=4, num_process=0)
        network = fe.Network(tiny.regression(model, merge_grad=2))
        estimator = fe.Estimator(pipeline, network, 1, traces=ModelSaver(model, tmp_path / str(sweeps)), log_steps=1)
        if sweeps:
            assert len(estimator.find_lr(start=0.01, end=1e30, steps=9).rates) < 9
            assert get_lr(model) == pytest.approx(tiny.LR)
            assert not (tmp_path / "True").exists()
            assert not estimator.system.summary.history
        return estimator.fit(verbose=0).history["train"]["mse"], tiny.weights(model).tolist()

    assert run(True) == run(False)


def test_it_heeds_freeze_and_asks_which_model():
    model, other = tiny.mlp("torch", name="a"), tiny.mlp("torch", name="b")
    frozen = tiny.estimator(tiny.regression(model), tiny.batches(1), traces=Freeze(model, [0, 2])).find_lr(steps=8)
    assert len(set(frozen.losses)) == 1
    assert frozen.suggestion is None
    assert all(weight.requires_grad for weight in model.parameters())
    with pytest.raises(ValueError, match=r"\['a', 'b'\]"):
        tiny.estimator([*tiny.regression(model), *tiny.regression(other)]).find_lr()


def test_noise_is_no_suggestion():
    rates, rng = np.geomspace(1e-7, 10, 100), np.random.default_rng(0)
    assert LRSweep("m", "ce", rates, rng.normal(2, 0.1, 100)).suggestion is None
    valley = 2 - np.exp(-((np.log10(rates) + 2) ** 2)) + rng.normal(0, 0.02, 100)
    assert LRSweep("m", "ce", rates, valley).suggestion == pytest.approx(1e-3, rel=0.5)
