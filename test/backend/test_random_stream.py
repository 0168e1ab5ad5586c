import json
import random

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import torch
from libraries import array, tensor

from fe._core.seeds import set_seed
from fe.backend._dispatch import get_framework
from fe.backend._random import Stream


def built(framework, seed=7):
    stream = Stream(seed)
    stream.build(framework)
    return stream


def test_a_saved_state_continues_in_another_stream_whether_built_or_not(framework):
    stream = built(framework, None)
    first = array(stream.uniform((3,)))
    saved = json.loads(json.dumps(stream.state_dict()))
    expected = array(stream.uniform((3,)))
    assert (first != expected).all()
    for other in (Stream(), built(framework, 1)):
        other.load_state_dict(saved)
        assert (array(other.uniform((3,), like=tensor(framework, 0.0))) == expected).all()


def test_the_runs_seed_fixes_a_streams_seed(framework):
    draws = []
    for seed in (1, 1, 2):
        set_seed(seed)
        draws.append(float(built(framework, None).uniform()))
    assert draws[0] == draws[1] != draws[2]


def test_draws_leave_global_generators_alone(framework):
    def states():
        native = get_framework(framework).rng_state().values()
        return random.getstate(), np.random.get_state()[1].tolist(), [state.tolist() for state in native]

    stream = built(framework)
    before = states()
    stream.uniform((2,)), stream.beta((2,), 0.5)
    assert states() == before


def test_a_graph_loop_draws_what_eager_calls_draw():
    stream, eager = built("tf"), built("tf")

    @tf.function(autograph=False)
    def total():
        return tf.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, t + stream.uniform()), (0, 0.0))[1]

    for _ in range(2):
        assert float(total()) == pytest.approx(sum(float(eager.uniform()) for _ in range(3)))
    assert stream.state_dict() == eager.state_dict() == {"seed": 7, "draws": 6}


@pytest.mark.parametrize("alpha", [0.4, 1.0, 5.0])
def test_beta_has_its_distribution(framework, alpha):
    assert scipy.stats.kstest(array(built(framework).beta((4000,), alpha)), "beta", (alpha, alpha)).pvalue > 1e-3


def test_a_tiny_alpha_gives_values_at_the_ends(framework):
    values = array(built(framework).beta((1000,), 1e-4))
    assert (np.minimum(values, 1 - values) < 0.01).mean() > 0.99


def test_torch_draws_on_the_cpu():
    value = built("torch").uniform()
    assert (value.device.type, value.dtype, value.shape) == ("cpu", torch.float32, ())
