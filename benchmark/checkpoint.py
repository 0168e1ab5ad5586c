"""What checkpoints cost: the stall of saving a 100 MB model beside `torch.save`, and the time to resume."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fe
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.io import RestoreWizard

ROUNDS = 9


def estimator(model: Any, data: Any, batch_size: int, traces: list[Any]) -> fe.Estimator:
    ops = [ModelOp(model, "x", "y_pred"), MeanSquaredError(("y_pred", "x"), "mse"), UpdateOp(model, "mse")]
    return fe.Estimator(fe.Pipeline(data, batch_size=batch_size, num_process=0), fe.Network(ops), 1, traces=traces)


class Gaps(Trace):
    """Times what lies between two steps. After each odd one, that is a `torch.save`; after each even, a checkpoint."""

    def __init__(self, model: Any, folder: Path) -> None:
        super().__init__()
        self.model, self.folder = model, folder
        self.seconds: dict[str, list[float]] = {"torch.save": [], "RestoreWizard": []}

    def on_batch_begin(self, data: Any) -> None:
        if self.system.global_step > 1:
            self.seconds[list(self.seconds)[self.system.global_step % 2]].append(time.perf_counter() - self.since)
            time.sleep(1.5)  # The steps between checkpoints, during which the write ends.

    def on_batch_end(self, data: Any) -> None:
        self.since = time.perf_counter()
        if self.system.global_step % 2:
            state = {"model": self.model.state_dict(), "optimizer": self.model.optimizer.state_dict()}
            torch.save(state, self.folder / f"{self.system.global_step}.pt")

    def state_dict(self) -> dict[str, Any]:
        return {}


def stall() -> None:
    model = fe.build(lambda: torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(25))), "sgd")
    with tempfile.TemporaryDirectory() as name:
        gaps = Gaps(model, Path(name))
        data = {"x": np.ones((2 * ROUNDS + 1, 1000), "float32")}
        estimator(model, data, 1, [gaps, RestoreWizard(name, every_steps=2)]).fit(verbose=0)
    medians = {name: statistics.median(seconds) for name, seconds in gaps.seconds.items()}
    for name, seconds in gaps.seconds.items():
        print(f"{name:>14}: stalls {1e3 * medians[name]:.0f} ms (the first time {1e3 * seconds[0]:.0f} ms)")
    print(f"{'ratio':>14}: {medians['RestoreWizard'] / medians['torch.save']:.2f}")


class StopAfter(Trace):
    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def on_batch_end(self, data: Any) -> None:
        self.system.stop_training = self.system.global_step >= self.step


def resume() -> None:
    data = {"x": np.ones((1_000_000, 4), "float32")}

    def fit(folder: Path, step: int) -> float:
        run = estimator(
            fe.build(lambda: torch.nn.Linear(4, 4), "sgd"), data, 50, [StopAfter(step), RestoreWizard(folder)]
        )
        run.system.log_steps, start = 0, time.perf_counter()
        run.fit(verbose=0)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as name:
        seconds: dict[int, list[float]] = {200: [], 10_000: [], 19_800: []}
        for step in seconds:
            fit(Path(name, str(step)), step)
        for _ in range(ROUNDS):
            for step in seconds:
                seconds[step].append(fit(Path(name, str(step)), step))
    for step, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds[200])
        print(f"resume at step {step:>6} of 20,000, take a step and save: {1e3 * median:.0f} ms ({ratio:.2f})")


if __name__ == "__main__":
    fe.record_history(False)
    stall()
    resume()
