"""Time `resnet9` on one worker, on two, and under plain DistributedDataParallel. Every process has one thread.

All take the same global batches of Fashion-MNIST with Adam. They take turns in each round, and the median is shown.

Usage: python benchmark/scaling.py [--rounds 3] [--steps 6]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", FE_HISTORY="0")

import numpy as np
import torch
import torch.distributed as dist

import fe
from fe.architecture.pytorch import ResNet9
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace

BATCH, UNTIMED = 128, 2
RUNNERS = {
    "alone": "fe, 1 worker",
    "ray": "fe, Ray(2)",
    "torchrun": "fe, Torchrun, 2 workers",
    "ddp": "DDP, 2 workers",
    "ddp-tuned": "DDP, 2 workers, channels last, fused Adam",
}


class Clock(Trace):
    def __init__(self):
        super().__init__(mode="train")
        self.times = []

    def on_batch_end(self, data):
        self.times.append(time.perf_counter())


def with_fe(x, y, strategy):
    model, clock = fe.build(lambda: ResNet9((1, 32, 32)), "adam"), Clock()
    ops = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce"), UpdateOp(model, "ce")]
    pipeline = fe.Pipeline({"x": x, "y": y}, batch_size=BATCH, num_process=0, shuffle=False)
    fe.Estimator(pipeline, fe.Network(ops), 1, traces=clock, strategy=strategy).fit(warmup=False, verbose=0)
    return clock.times


def with_ddp(x, y, tuned):
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = torch.nn.parallel.DistributedDataParallel(ResNet9((1, 32, 32)).to(memory_format=layout))
    optimizer, times = torch.optim.Adam(model.parameters(), fused=tuned or None), []
    for start in range(dist.get_rank() * BATCH // 2, len(x), BATCH):
        images, labels = (torch.from_numpy(values[start : start + BATCH // 2]) for values in (x, y))
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(model(images.to(memory_format=layout)).clamp_min(1e-7).log(), labels).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return times


def run_one(runner, folder, rank):
    """Print the median seconds of a step."""
    x, y = (np.load(folder / f"{key}.npy") for key in "xy")
    if runner in ("alone", "ray"):
        times = with_fe(x, y, fe.distribute.Ray(2) if runner == "ray" else None)
    else:  # The group meets in a file, where torchrun's own store would listen on all interfaces.
        dist.init_process_group("gloo", f"file://{folder / runner}", rank=rank, world_size=2)
        times = with_fe(x, y, fe.distribute.Torchrun()) if runner == "torchrun" else with_ddp(x, y, runner != "ddp")
        dist.barrier()
        dist.destroy_process_group()
    print(np.median(np.diff(times[UNTIMED - 1 :])))


def measure(runner, folder):
    (folder / runner).unlink(missing_ok=True)
    command = [sys.executable, __file__, "--runner", runner, "--folder", str(folder), "--rank"]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ}
    processes = [
        subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True, env=environment)
        for rank in range(1 if runner in ("alone", "ray") else 2)
    ]
    printed = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"{RUNNERS[runner]} failed.")
    return float(printed[0].split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="the timed steps of each runner in each round")
    for name, kind in (("--runner", str), ("--folder", Path), ("--rank", int)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runner:
        return run_one(options.runner, options.folder, options.rank)

    from fe.dataset.data import fashion_mnist

    train, count = fashion_mnist.load_data()[0], (UNTIMED + options.steps) * BATCH
    images = np.pad(np.asarray(train["x"])[:count, None], ((0, 0), (0, 0), (2, 2), (2, 2)))
    with tempfile.TemporaryDirectory() as name:
        np.save(Path(name, "x.npy"), images.astype(np.float32) / 255)
        np.save(Path(name, "y.npy"), np.asarray(train["y"][:count], np.int64))
        rounds = [{runner: measure(runner, Path(name)) for runner in RUNNERS} for _ in range(options.rounds)]
    print("| runner | samples/s | speed against 1 worker (range) | speed against DDP |\n|---|---|---|---|")
    for runner, title in RUNNERS.items():
        gains = [times["alone"] / times[runner] for times in rounds]
        speed = statistics.median(BATCH / times[runner] for times in rounds)
        against = statistics.median(times["ddp"] / times[runner] for times in rounds)
        spread = f"{statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
        print(f"| {title} | {speed:.1f} | {spread} | {against:.2f} |")


if __name__ == "__main__":
    main()
