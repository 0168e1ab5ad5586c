"""The collectives that the first of many ranks enters in a step, counted on torch's fake process group."""

import pickle
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import fe
from fe._core.nest import leaves
from fe.op.numpyop import Batch
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import CSVLogger, RestoreWizard
from fe.trace.metric import Accuracy

SHARE = 4
"""The samples of each rank in a step."""


class Counted(Exception):
    pass


class Counter(TorchDispatchMode):
    """Adds up the calls, and the bytes of each one's largest buffer."""

    calls = bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(type(leaf).__name__ == "DTensor" for leaf in leaves(args)):
            return NotImplemented
        if "c10d" in function.namespace and "wait" not in function.name() and "wrap" not in function.name():
            self.calls += 1
            self.bytes += max(sum(t.nbytes for t in leaves(given) if torch.is_tensor(t)) for given in args)
        return function(*args, **kwargs or {})


@contextmanager
def pretending(size):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _run(size, shard, steps, folder):
    fe.enable_deterministic(0)
    rows = [np.arange(5) % 3] * (SHARE * size * steps)
    layers = [torch.nn.Embedding(64, 64), torch.nn.Linear(64, 64), torch.nn.Flatten(0, 1)]
    model = fe.build(lambda: torch.nn.Sequential(*layers), "adam")
    flat = fe.op.tensorop.LambdaOp(torch.flatten, "x", "y")
    loss = CrossEntropy(("p", "y"), "ce", from_logits=True)
    # The fake group leaves gathered weights unset, so the losses mean nothing.
    ops = [ModelOp(model, "x", "p"), flat, loss, UpdateOp(model, "ce", clip_norm=1, on_nonfinite="skip")]
    traces = [Accuracy("y", "p", mode="train"), EMA(model), LRScheduler(model, lambda step: 1e-3 / step)]
    traces += [CSVLogger(folder / "log.csv"), RestoreWizard(folder / "state", frequency=9)]
    pipeline = fe.Pipeline({"x": rows}, batch_size=SHARE * size, ops=[Batch(pad_value=0)], num_process=0)
    strategy = fe.distribute.Torchrun(shard=shard)
    estimator = fe.Estimator(pipeline, fe.Network(ops), 2, traces=traces, log_steps=2, strategy=strategy)
    marks = []

    class Mark(fe.trace.Trace):
        every_worker = True

        def on_batch_begin(self, data):
            if self.system.global_step in (2, steps):
                marks.append((counter.calls, counter.bytes, dumps.call_count))
            if self.system.global_step == steps:
                raise Counted  # No checkpoint can be written without the other ranks.

    estimator.traces.append(Mark())
    with Counter() as counter, mock.patch("pickle.dumps", wraps=pickle.dumps) as dumps, suppress(Counted):
        estimator.fit(verbose=0)
    return np.subtract(marks[1], marks[0]) / (steps - 2)


def per_step(size, shard, folder):
    """The calls, bytes and pickled objects of an average step with padding, a metric, a schedule, logs and EMA."""
    with pretending(size):
        return _run(size, shard, 6, folder).tolist()
