"""Time two workers against hand-tuned DistributedDataParallel, and weigh what a worker holds of a sharded model.

Every process has one thread, and all runners take the same global batches with Adam. `resnet9` trains on Fashion-MNIST,
and a transformer on random characters. In each round the runners take turns, and medians are shown.

Usage: python benchmark/scaling.py [--rounds 5] [--steps 4] [--workloads resnet9 transformer] [--ray]
"""

import argparse
import json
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
from race.on_torch import keep_freed_memory
from torch import nn

import fe
from fe.architecture.pytorch import ResNet9
from fe.op.tensorop import TensorOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace

BATCHES, UNTIMED, SYMBOLS, CONTEXT = {"resnet9": 64, "transformer": 32}, 2, 96, 64
RUNNERS = {
    "tuned": "DDP with bucket views, channels last, fused Adam and `mallopt`",
    "plain": "fe, Torchrun",
    "sharded": "fe, Torchrun(shard=True)",
    "alone": "fe, 1 worker",
    "ray": "fe, Ray(2)",
}


class Transformer(nn.Module):
    """Four layers, and 3.2 million weights."""

    def __init__(self, width=256):
        super().__init__()
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(4)]
        self.embed, self.layers, self.head = (
            nn.Embedding(SYMBOLS, width),
            nn.ModuleList(layers),
            nn.Linear(width, SYMBOLS),
        )

    def forward(self, ids):
        hidden, mask = self.embed(ids), nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


def make_model(workload):
    return ResNet9((1, 32, 32)) if workload == "resnet9" else Transformer()


class Clock(TensorOp):
    """An op, since the workers exchange a message after each call of a trace's batch hook."""

    def __init__(self):
        super().__init__()
        self.times = []

    def forward(self, data, state):
        if not state["warmup"]:
            self.times.append(time.perf_counter())


class Scales(Trace):
    every_worker = True

    def __init__(self, model):
        super().__init__(mode="train")
        self.model, self.held = model, 0

    def on_epoch_end(self, data):
        self.held = held_by(self.model, self.model.optimizer)


def held_by(model, optimizer):
    """The bytes of weights and optimizer state in this process."""
    tensors = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
    return sum(getattr(tensor, "to_local", tensor.detach)().untyped_storage().nbytes() for tensor in tensors)


def with_fe(workload, x, y, strategy):
    model = fe.build(lambda: make_model(workload), "adam")
    loss, clock, scales = CrossEntropy(("y_pred", "y"), "ce", from_logits=workload != "resnet9"), Clock(), Scales(model)
    pipeline = fe.Pipeline({"x": x, "y": y}, batch_size=BATCHES[workload], num_process=0, shuffle=False)
    network = fe.Network([ModelOp(model, "x", "y_pred"), loss, UpdateOp(model, "ce"), clock])
    fe.Estimator(pipeline, network, 1, traces=scales, strategy=strategy).fit(warmup=False, verbose=0)
    return clock.times, scales.held


def with_ddp(workload, x, y):
    keep_freed_memory()
    model, share, times = make_model(workload).to(memory_format=torch.channels_last), BATCHES[workload] // 2, []
    model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for start in range(dist.get_rank() * share, len(x), 2 * share):
        inputs, labels = (torch.from_numpy(values[start : start + share]) for values in (x, y))
        optimizer.zero_grad()
        if workload == "resnet9":
            scores = model(inputs.to(memory_format=torch.channels_last))
            nn.functional.nll_loss(scores.clamp_min(1e-7).log(), labels).backward()
        else:
            nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return times, held_by(model, optimizer)


def take_turn(runner, workload, x, y):
    """The median seconds of a step, and the bytes held. Only the first rank runs what brings its own workers."""
    if runner == "tuned":
        times, held = with_ddp(workload, x, y)
    elif runner in ("plain", "sharded"):
        times, held = with_fe(workload, x, y, fe.distribute.Torchrun(shard=runner == "sharded"))
    elif dist.get_rank():
        return None
    else:
        times, held = with_fe(workload, x, y, fe.distribute.Ray(2) if runner == "ray" else None)
    return float(np.median(np.diff(times[UNTIMED - 1 :]))), held


def data_of(workload, steps):
    count = (UNTIMED + steps) * BATCHES[workload]
    if workload == "transformer":
        text = np.random.default_rng(0).integers(0, SYMBOLS, (count, CONTEXT + 1))
        return text[:, :-1].copy(), text[:, 1:].copy()
    train = fe.dataset.data.fashion_mnist.load_data()[0]
    images = np.pad(np.asarray(train["x"])[:count, None], ((0, 0), (0, 0), (2, 2), (2, 2)))
    return images.astype(np.float32) / 255, np.asarray(train["y"][:count], np.int64)


def be_a_rank(options):
    # The group meets in a file, where torchrun's own store would listen on all interfaces.
    dist.init_process_group("gloo", (options.folder / "group").as_uri(), rank=options.rank, world_size=2)
    runners, found = [runner for runner in RUNNERS if options.ray or runner != "ray"], {}
    for workload in options.workloads:
        x, y = data_of(workload, options.steps)
        for number in range(options.rounds):
            for runner in runners[:: 1 if number % 2 else -1]:
                found.setdefault(workload, {}).setdefault(runner, []).append(take_turn(runner, workload, x, y))
                dist.barrier()
    (options.folder / f"{options.rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def show(workload, turns):
    print(f"\n| `{workload}` | samples/s | against tuned DDP (range) | MiB held |\n|---|---|---|---|")
    for runner, own in turns.items():
        ratios = [peer[0] / turn[0] for peer, turn in zip(turns["tuned"], own, strict=True)]
        speed = statistics.median(BATCHES[workload] / seconds for seconds, _ in own)
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {RUNNERS[runner]} | {speed:.1f} | {spread} | {own[0][1] / 2**20:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="the timed steps of each runner in each round")
    parser.add_argument("--workloads", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--ray", action="store_true", help="time Ray too, which starts anew in each round")
    for name, kind in (("--folder", Path), ("--rank", int)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        return be_a_rank(options)
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--folder", folder, "--rank"]
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
        if any([rank.wait() for rank in ranks]):  # noqa: C419
            sys.exit("A rank failed.")
        for workload, turns in json.loads(Path(folder, "0.json").read_text()).items():
            show(workload, {runner: turns[runner] for runner in RUNNERS if runner in turns})


if __name__ == "__main__":
    main()
