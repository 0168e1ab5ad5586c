"""Measure what Traceability adds to training LeNet on Fashion-MNIST: in all, and per step.

Usage: python benchmark/report.py [--steps 300] [--rounds 3] [--framework torch]
"""

import argparse
import importlib
import statistics
import tempfile
import time
from dataclasses import replace

import numpy as np

import fe
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.io import Traceability
from fe.trace.metric import Accuracy


class Clock(Trace):
    def __init__(self):
        super().__init__(mode="train")
        self.times = []

    def on_batch_end(self, data):
        self.times.append(time.perf_counter())


class Timed(Traceability):
    """Adds up the time in the constructor, and in all that a run calls of it."""

    def __init__(self, folder):
        self.seconds = 0.0
        self._timed(super().__init__)(folder)
        self.on_begin, self.on_close = self._timed(self.on_begin), self._timed(self.on_close)

    def __fe_spec__(self):
        spec = super().__fe_spec__()
        return replace(spec, **{name: self._timed(getattr(spec, name)) for name in ("bind", "on_start", "on_trained")})

    def _timed(self, function):
        def call(*arguments):
            start = time.perf_counter()
            function(*arguments)
            self.seconds += time.perf_counter() - start

        return call


def step_time(data, framework, steps, traces):
    """The median milliseconds of a training step."""
    torch = framework == "torch"
    model = fe.build(importlib.import_module(f"fe.architecture.{'pytorch' if torch else 'tensorflow'}").LeNet, "adam")
    ops = [ExpandDims("x", "x", axis=0 if torch else -1), Minmax("x", "x")]
    pipeline = fe.Pipeline(*data, batch_size=32, ops=ops, num_process=0)
    network = fe.Network([ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce"), UpdateOp(model, "ce")])
    clock = Clock()
    fe.Estimator(pipeline, network, 1, steps, 10, [Accuracy("y", "y_pred"), clock, *traces]).fit(verbose=0)
    return 1000 * float(np.median(np.diff(clock.times)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--framework", choices=["torch", "tf"], default="torch")
    args = parser.parse_args()
    data, costs, plain, traced = fashion_mnist.load_data(), [], [], []
    for _ in range(args.rounds):
        plain.append(step_time(data, args.framework, args.steps, []))
        with tempfile.TemporaryDirectory() as folder:
            traced.append(step_time(data, args.framework, args.steps, [trace := Timed(folder)]))
        costs.append(trace.seconds)
    print(f"The report of 70,000 images: {costs[0]:.2f} s the first time, {statistics.median(costs):.2f} s median")
    for name, times in (("without", plain), ("with", traced)):
        print(f"A step {name} it: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")
    print(f"Ratio: {statistics.median(traced) / statistics.median(plain):.3f}")


if __name__ == "__main__":
    main()
