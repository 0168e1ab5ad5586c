"""A runner's own process: one training run, which waits for its turn after every epoch."""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from race.runners import MODELS
from race.workloads import load_arrays, score


class Session:
    """What a runner trains, and the two calls by which it is timed.

    A slice runs from the end of one wait to the start of the next, so all that a runner does between epochs counts.
    The first slice starts when the first step ends.
    """

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.runner, self.workload, path, self.epochs = pipe.recv()
        self.arrays = load_arrays(path)
        self.framework = importlib.import_module(f"race.{MODELS[self.runner.framework]}")
        self.model: Any = None
        self._since: float | None = None

    def make_model(self) -> Any:
        """The model to train, with the same first weights for every runner of a framework."""
        self.model = self.framework.make_model(self.workload)
        return self.model

    def step_ended(self) -> None:
        """Call this after the first step. Later calls do nothing."""
        if self._since is None:
            self._since = time.monotonic()

    def epoch_ended(self) -> None:
        """Report the slice, and sleep until the next turn."""
        self._pipe.send((self._since, time.monotonic()))
        self._pipe.recv()
        self._since = time.monotonic()

    def run(self) -> None:
        module, name = self.runner.function.split(".")
        steps = getattr(importlib.import_module(f"race.{module}"), name)(self, **self.runner.options)
        if steps != (due := self.epochs * self.workload.steps):
            raise RuntimeError(f"{self.runner.name} took {steps} steps instead of {due}, so its speed means nothing.")
        x = self.arrays.test_x
        predicted = [self.framework.predict(self.model, x[start : start + 128]) for start in range(0, len(x), 128)]
        self._pipe.send(score(self.workload, np.concatenate(predicted), self.arrays))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    Session(Connection(descriptor)).run()
