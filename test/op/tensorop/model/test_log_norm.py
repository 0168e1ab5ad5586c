import numpy as np
import pytest
import tiny


@tiny.ENGINES
@pytest.mark.parametrize("merge", [1, 2])
def test_the_norm_of_each_update_is_logged_before_clipping(framework, eager, merge):
    """The gradient of a linear model's squared error is worked out by hand, from the weights before each update."""
    model, rows, seen = tiny.mlp(framework, (3, 3)), tiny.batches(4), []
    watch = tiny.Hook(mode="train", on_batch_begin=lambda *_: seen.append(tiny.weights(model)))
    ops = tiny.regression(model, merge_grad=merge, clip_norm=0.1, log_norm="norm")
    logged = tiny.estimator(ops, rows, traces=watch, log_steps=1).fit(eager=eager, verbose=0).history["train"]["norm"]
    expected = {}
    for start in range(0, 4, merge):
        x, y = (np.concatenate([batch[key] for batch in rows[start : start + merge]]) for key in "xy")
        slope = 2 * (x @ seen[start][:9].reshape(3, 3) + seen[start][9:] - y) / y.size
        expected[start + merge] = np.linalg.norm([*(x.T @ slope).ravel(), *slope.sum(0)])
    assert logged == pytest.approx(expected, rel=1e-5)
