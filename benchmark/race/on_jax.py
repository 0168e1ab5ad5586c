"""The mlp on JAX, with Adam written out: one step for each call, or a scan over the epoch."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from race.session import Session
from race.workloads import Workload

Layers = list[tuple[Any, Any]]
State = tuple[Any, Layers, Layers, Layers]
"""The number of steps, the weights, and Adam's two moments."""


def make_model(workload: Workload) -> Layers:
    rng = np.random.default_rng(0)
    return [
        tuple(jnp.asarray(rng.uniform(-1, 1, shape) / np.sqrt(size), jnp.float32) for shape in ((size, out), (out,)))
        for size, out in itertools.pairwise((30, 64, 64, 10))
    ]


def predict(layers: Layers, x: Any) -> Any:
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _loss(layers: Layers, x: Any, y: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(predict(layers, x)), y[:, None], 1).mean()


def _step(state: State, batch: tuple[Any, Any]) -> tuple[State, Any]:
    count, layers, means, squares = state
    loss, gradients = jax.value_and_grad(_loss)(layers, *batch)
    count = count + 1
    means = jax.tree.map(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
    squares = jax.tree.map(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)

    def moved(weight: Any, mean: Any, square: Any) -> Any:
        return weight - 1e-3 * mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)

    return (count, jax.tree.map(moved, layers, means, squares), means, squares), loss


def fit(session: Session, scan: bool = False) -> int:
    x, y, rng = session.arrays.x, session.arrays.y.astype(np.int32), np.random.default_rng(0)
    layers = session.make_model()
    state = jnp.zeros((), jnp.float32), layers, *(jax.tree.map(jnp.zeros_like, layers) for _ in range(2))
    call = jax.jit((lambda state, epoch: jax.lax.scan(_step, state, epoch)) if scan else _step, donate_argnums=0)
    for _ in range(session.epochs):
        order = rng.permutation(len(y)).reshape(-1, session.workload.batch_size)
        for rows in [order] if scan else order:
            state, _ = call(state, (x[rows], y[rows]))
            session.step_ended()
        jax.block_until_ready(state)
        session.epoch_ended()
    session.model = state[1]
    return int(state[0])
