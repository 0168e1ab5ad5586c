"""Kill training runs with SIGKILL at random moments, restart them, and compare each with an unbroken run.

Half of the kills wait until a checkpoint is being written. The exit code is 1 if any run ends differently.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop import LambdaOp, RemoveIf
from fe.op.numpyop.univariate import Minmax, Reshape
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EMA, LRScheduler
from fe.trace.io import BestModelSaver, CSVLogger, RestoreWizard
from fe.trace.metric import Accuracy
from fe.util import to_number


def make_model(backend: str) -> Any:
    if backend == "torch":
        from torch import nn

        return nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10))
    from keras import Input, Sequential, layers

    hidden = [layers.Dense(256), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.3)]
    return Sequential([Input([64]), *hidden, layers.Dense(10)])


class Announce(Trace):
    """Tells the parent that the first step, which is slow on TensorFlow, is over, or that none was left."""

    def __init__(self, pipe: Any) -> None:
        super().__init__()
        untold = [pipe]
        self.on_batch_end = self.on_end = lambda data: untold and untold.pop().send("begun")  # type: ignore


def train(backend: str, folder: Path, pipe: Any) -> None:
    """Train, or go on, and send a digest of the final weights, the history, the CSV file and the best weights."""
    fe.enable_deterministic(0)
    train_data = skl_digits.load_data()
    eval_data = train_data.split(0.2)
    ops = [
        Minmax("x", "x"),
        Reshape((64,), "x", "x"),
        LambdaOp(lambda x: x + np.random.normal(0, 0.05, x.shape).astype("float32"), "x", "x", mode="train"),
        RemoveIf(lambda x: x.sum() > 23, inputs="x", mode="train"),
    ]
    model = fe.build(lambda: make_model(backend), "adam", model_name="net")
    network = fe.Network(
        [
            ModelOp(model, "x", "logits"),
            CrossEntropy(("logits", "y"), "ce", from_logits=True),
            UpdateOp(model, "ce", merge_grad=3),
        ]
    )
    traces = [
        Accuracy("y", "logits"),
        LRScheduler(model, lambda step: 0.01 / (1 + step / 100)),
        EMA(model, 0.9),
        BestModelSaver(model, folder, "accuracy"),
        CSVLogger(folder / "log.csv"),
        RestoreWizard(folder / "checkpoints", every_steps=4),
        Announce(pipe),
    ]
    pipeline = fe.Pipeline(train_data, eval_data, batch_size=32, ops=ops, num_process=0)
    history = fe.Estimator(pipeline, network, epochs=6, traces=traces, log_steps=5).fit(verbose=0).history
    logs = sorted((mode, key, repr(steps)) for mode, keys in history.items() for key, steps in keys.items())
    digest = hashlib.sha256(repr(logs).encode() + (folder / "log.csv").read_bytes())
    for _ in ("final", "best"):
        for weight in model.state_dict().values() if backend == "torch" else model.weights:
            digest.update(to_number(weight).tobytes())
        fe.backend.load_model(model, traces[3].model_path)
    pipe.send(digest.hexdigest())


def half_written(folder: Path) -> set[tuple[str, int]]:
    """The unfinished checkpoints, with their times, since one that a kill has left may pass its name on."""
    found = set()
    for path in folder.glob("checkpoints/*.partial"):
        with contextlib.suppress(FileNotFoundError):
            found.add((path.name, path.stat().st_mtime_ns))
    return found


def attempt(context: Any, backend: str, folder: Path, delay: float | None, aim: bool) -> tuple[str | None, float]:
    """One process. Returns its digest, or None if it was killed first, and the seconds that it trained."""
    (ours, theirs), stale = context.Pipe(), half_written(folder)
    process = context.Process(target=train, args=(backend, folder, theirs))
    process.start()
    theirs.close()
    ours.recv()  # It raises if the restart could not load.
    start = time.monotonic()
    finished = ours.poll(delay)
    while aim and not finished and half_written(folder) <= stale:
        finished = ours.poll(0.0002)
    digest = ours.recv() if finished else os.kill(process.pid, signal.SIGKILL)
    seconds = time.monotonic() - start
    process.join()
    return digest, seconds


def campaign(context: Any, backend: str, kills: int, rng: random.Random) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        expected, seconds = attempt(context, backend, Path(folder), None, False)
    done = mid_write = runs = equal = 0
    while done < kills:
        with tempfile.TemporaryDirectory() as name:
            folder, digest = Path(name), None
            while digest is None:
                delay = rng.uniform(0, seconds / 4) if done < kills else None
                stale = half_written(folder)
                digest, _ = attempt(context, backend, folder, delay, aim=delay is not None and done % 2 == 1)
                done += digest is None
                mid_write += digest is None and not half_written(folder) <= stale
        runs, equal = runs + 1, equal + (digest == expected)
    print(f"{backend}: {done} kills, {mid_write} during a write; {equal} of {runs} runs ended bit-identical")
    return equal == runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="for each framework")
    parser.add_argument("--backend", nargs="+", choices=["torch", "tf"], default=["torch", "tf"])
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    arguments = parser.parse_args()
    fe.record_history(False)
    context = multiprocessing.get_context("forkserver")  # It spares each restart the imports, and nothing else.
    modules = {"torch": "torch._dynamo", "tf": "keras"}
    context.set_forkserver_preload(["__main__", "sklearn.datasets", *map(modules.__getitem__, arguments.backend)])
    rng = random.Random(arguments.seed)
    results = [campaign(context, backend, arguments.kills, rng) for backend in arguments.backend]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
