"""Run a metric's hooks as the Estimator does."""

from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

import fe
from fe._core.data import Data

seeds = st.integers(0, 2**32 - 1)
batch_sizes = st.integers(1, 17)


def native(framework, array):
    if framework == "torch":
        import torch

        return torch.as_tensor(np.ascontiguousarray(array))
    import tensorflow as tf

    return tf.constant(array)


def feed(trace, true, pred, batch_size=None, ds_id=None):
    if ds_id is not None:
        trace.system = SimpleNamespace(ds_id=ds_id, network=fe.Network([]))
    size = batch_size or len(true)
    for start in range(0, len(true), size):
        rows = slice(start, start + size)
        trace.on_batch_end(Data({trace.inputs[0]: true[rows], trace.inputs[1]: pred[rows]}))
    return trace


def logs(trace):
    data = Data()
    trace.on_epoch_end(data)
    return data.read_logs()


def score(trace, true, pred):
    return logs(feed(trace, true, pred))[trace.outputs[0]]


def check_every_way(make, true, pred, batch_size, expected, atol=1e-9):
    """`expected` comes out in one batch, in many, after a resume, and from two merged halves."""
    half = len(true) // 2
    merged = feed(make(), true[:half], pred[:half], batch_size)
    resumed = make()
    resumed.load_state_dict(merged.state_dict())
    merged.merge_state_dict(feed(make(), true[half:], pred[half:], batch_size).state_dict())
    feed(resumed, true[half:], pred[half:], batch_size)
    for trace in (feed(make(), true, pred), feed(make(), true, pred, batch_size), resumed, merged):
        results = logs(trace)
        for key, value in (expected if isinstance(expected, dict) else {trace.outputs[0]: expected}).items():
            assert type(results[key]) is (np.ndarray if np.ndim(value) else float)
            assert np.shape(results[key]) == np.shape(value)
            np.testing.assert_allclose(results[key], value, atol=atol, rtol=0)


def classified(seed, classes, samples=40):
    """Class indices, and probabilities that are right more often than chance."""
    rng = np.random.default_rng(seed)
    true = rng.integers(classes, size=samples)
    weights = np.exp(rng.normal(size=(samples, classes)) + np.eye(classes)[true])
    return true, weights / weights.sum(1, keepdims=True)
