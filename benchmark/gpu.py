"""Training speed of `fe` on one torch device, beside two hand-written loops. It needs only torch and fe.

    python benchmark/gpu.py
    python benchmark/gpu.py --device mps --workloads mlp resnet9

The data is random, and is made here, so that nothing is downloaded. Each runner trains the same model from the same
weights on the same batches, for two epochs, and the second is timed. The runners take turns, and ratios are taken
within a round. The last loss shows that they did the same work.

plain is the loop of torch's tutorials. tuned has pinned copies that do not block, fused Adam and channels-last. fe has
its defaults, and fe-waiting has overlap=False. A workload that ends in -half has mixed precision.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # Measure this checkout, whatever is installed.

import numpy as np
import torch
from race import flags
from torch import nn
from torch.nn import functional

import fe
from fe.architecture.pytorch import ResNet9
from fe.dataset import NumpyDataset
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 8, 1024, dropout=0.0, batch_first=True)
        self.body, self.head = nn.TransformerEncoder(layer, 4), nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x).mean(1))


@dataclass(frozen=True)
class Workload:
    model_fn: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch_size: int
    steps: int
    logits: bool = True
    half: bool = False

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model_fn()

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        x = np.random.default_rng(0).standard_normal((self.steps * self.batch_size, *self.shape), np.float32)
        return x, x.reshape(len(x), -1)[:, :10].argmax(1)


_RESNET = Workload(partial(ResNet9, (3, 32, 32)), (3, 32, 32), 256, 60, logits=False)
WORKLOADS = {
    "mlp": Workload(lambda: nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 10)), (30,), 32, 500),
    "resnet9": _RESNET,
    "resnet9-half": replace(_RESNET, half=True),
    "transformer-half": Workload(Encoder, (128, 256), 64, 60, half=True),
}


def now(device: torch.device) -> float:
    """The time at which the device has done its work."""
    torch.zeros((), device=device).item()
    return time.perf_counter()


def by_hand(workload: Workload, data: Any, device: torch.device, tuned: bool) -> tuple[float, float]:
    """The seconds of the second epoch, and its last loss."""
    model, on_cuda = workload.model().to(device), device.type == "cuda"
    if tuned and len(workload.shape) == 3 and (workload.half or device.type == "cpu"):
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)
    half = torch.bfloat16 if device.type == "cpu" else torch.float16
    scaler = torch.amp.GradScaler(device.type, 2.0**15, enabled=workload.half and half is torch.float16)
    for _ in range(2):
        start = now(device)
        for batch in zip(*(torch.from_numpy(part).split(workload.batch_size) for part in data), strict=True):
            x, y = (t.pin_memory().to(device, non_blocking=True) if tuned and on_cuda else t.to(device) for t in batch)
            optimizer.zero_grad()
            with torch.autocast(device.type, half, workload.half):
                scores = model(x)
            scores = scores.float()
            loss = functional.cross_entropy(scores if workload.logits else scores.clamp_min(1e-38).log(), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return now(device) - start, loss.item()


class Clock(Trace):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.start, self.seconds = device, 0.0, 0.0

    def on_epoch_begin(self, data: Any) -> None:
        self.start = now(self.device)

    def on_epoch_end(self, data: Any) -> None:
        self.seconds = now(self.device) - self.start


def with_fe(workload: Workload, data: Any, device: torch.device, overlap: bool) -> tuple[float, float]:
    pipeline = fe.Pipeline(NumpyDataset({"x": data[0], "y": data[1]}), batch_size=workload.batch_size, shuffle=False)
    model, clock = fe.build(workload.model, "adam", mixed_precision=workload.half), Clock(device)
    ops = [ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce", from_logits=workload.logits), UpdateOp(model, "ce")]
    network = fe.Network(ops, overlap=overlap, device=device)
    history = fe.Estimator(pipeline, network, 2, traces=clock, log_steps=workload.steps).fit(verbose=0).history
    return clock.seconds, float(history["train"]["ce"][2 * workload.steps])


RUNNERS = {
    "plain": partial(by_hand, tuned=False),
    "fe": partial(with_fe, overlap=True),
    "tuned": partial(by_hand, tuned=True),
    "fe-waiting": partial(with_fe, overlap=False),
}


def race(workload: Workload, device: torch.device, rounds: int, seconds: float) -> dict[str, dict[str, float]]:
    """The medians of each runner. No round starts that would end after `seconds`, but for the first."""
    data, start, runs = workload.data(), time.monotonic(), {name: [] for name in RUNNERS}
    for done in range(rounds):
        if done and (time.monotonic() - start) * (done + 1) / done > seconds:
            break
        for name in list(RUNNERS)[:: -1 if done % 2 else 1]:
            runs[name].append(RUNNERS[name](workload, data, device))

    def ratio(name: str, peer: str) -> float:
        return statistics.median(theirs[0] / ours[0] for ours, theirs in zip(runs[name], runs[peer], strict=True))

    return {
        name: {
            "samples/s": statistics.median(len(data[0]) / took for took, _ in found),
            "to plain": ratio(name, "plain"),
            "to tuned": ratio(name, "tuned"),
            "last loss": found[-1][1],
            "rounds": len(found),
        }
        for name, found in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help="of %(choices)s")
    add("--rounds", type=flags.count, default=5, help="the most rounds (default: %(default)s)")
    add("--seconds", type=flags.count, default=180, help="the time to share between workloads (default: %(default)s)")
    add("--steps", type=flags.count, help="steps in an epoch (default: each workload's own)")
    add("--batch-size", type=flags.count, help="default: each workload's own")
    add("--json", type=flags.output_file, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    try:
        device = fe.Network([], framework="torch", device=args.device).device
    except ValueError as error:
        parser.error(str(error))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    results: dict[str, Any] = {"version": 1, "device": name, "torch": torch.__version__, "workloads": {}}
    print(f"{name}, torch {torch.__version__}, random data")
    for title in args.workloads:
        own = WORKLOADS[title]
        workload = replace(own, steps=args.steps or own.steps, batch_size=args.batch_size or own.batch_size)
        rows = results["workloads"][title] = race(workload, device, args.rounds, args.seconds / len(args.workloads))
        print(f"\n{title:<17}" + "".join(f"{column:>12}" for column in rows["fe"]))
        for runner, row in rows.items():
            print(f"{runner:<17}" + "{:12,.0f}{:12.2f}{:12.2f}{:12.4f}{:12}".format(*row.values()), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
