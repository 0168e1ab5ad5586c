"""A small run that uses every kind of state, and ways to stop it and to compare two of them."""

import random
import secrets

import numpy as np
import tiny

import fe
from fe._core.seeds import set_seed
from fe.dataset import NumpyDataset
from fe.op.numpyop import NumpyOp, RemoveIf
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.meta import Sometimes
from fe.trace import Trace
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.metric import MeanAbsoluteError


class Jitter(NumpyOp):
    def forward(self, data, state):
        return data + np.float32(np.random.normal(0, 0.1) + random.random() / 10)


class Tally(Trace):
    """A user's trace with plain attributes and no state_dict, which also draws from the global generators."""

    def __init__(self):
        super().__init__(inputs="mse", outputs="tally")
        self.begun, self.total = [], 0.0

    def on_epoch_begin(self, data):
        self.begun.append((self.system.mode, self.system.epoch_idx))

    def on_batch_end(self, data):
        self.total += float(data["mse"].numpy()) + random.random() + np.random.rand()

    def on_epoch_end(self, data):
        data.write_with_log("tally", self.total)


class StopAt(Trace):
    """Calls `action` after the batch with this number, counting those of both modes."""

    def __init__(self, batch, action=None):
        super().__init__()
        self.batch, self.action, self.seen = batch, action, 0

    def on_batch_end(self, data):
        self.seen += 1
        if self.seen == self.batch:
            self.action() if self.action else setattr(self.system, "stop_training", True)

    def state_dict(self):
        return {}


def seed_or_scramble(seed):
    """With None, the script has no seed, and its generators stand anywhere."""
    fe.enable_deterministic(secrets.randbits(30) if seed is None else seed)
    if seed is None:
        set_seed(None)


def build(framework, traces=(), seed=7, epochs=3, num_process=0, batch_size=4, rows=22, width=5, **options):
    """With `seed=None`, all but the data's values is different each time."""
    seed_or_scramble(seed)
    rng = np.random.default_rng(0)
    train = NumpyDataset({key: rng.normal(size=(rows + 8, 3)).astype("f4") for key in "xy"})
    held_out = train.split(8)
    pipeline = fe.Pipeline(
        train,
        held_out,
        batch_size=batch_size,
        ops=[Jitter("x", "x", mode="train"), RemoveIf(lambda x: x[0] > 1.2, inputs="x", mode="train")],
        num_process=num_process,
    )
    model = tiny.mlp(framework, (3, width, 3), optimizer="adam", name="net", norm=True, dropout=0.3)
    flip = Sometimes(LambdaOp(lambda x: -x, "x", "x", mode="train"))
    network = fe.Network([flip, *tiny.regression(model, merge_grad=3)])
    own = [
        LRScheduler(model, lambda step: 0.05 / (1 + step / 4)),
        EMA(model, 0.7),
        MeanAbsoluteError("y", "y_pred", mode=("train", "eval")),
        Tally(),
    ]
    traces = traces(model) if callable(traces) else traces
    options.setdefault("log_steps", 2)
    return fe.Estimator(pipeline, network, epochs, traces=[*own, *traces], **options), model


def outcome(estimator, model):
    """The weights and the history as exact values, with their types."""
    history = {
        (mode, key, step): (type(value), np.asarray(value).tobytes())
        for mode, keys in estimator.system.summary.history.items()
        for key, steps in keys.items()
        for step, value in steps.items()
    }
    tally = next(trace for trace in estimator.traces if isinstance(trace, Tally))
    return tiny.weights(model).tobytes(), history, tally.begun


def run(framework, traces=(), verbose=0, eager=False, **options):
    estimator, model = build(framework, traces, **options)
    estimator.fit(verbose=verbose, eager=eager)
    return outcome(estimator, model)
