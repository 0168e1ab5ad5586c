"""The torch models, and two hand-written loops."""

import ctypes
import random

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fe.architecture.pytorch import LeNet, ResNet9
from race.session import Session
from race.workloads import MARGIN, Workload, minmax

_TINY = torch.finfo(torch.float32).tiny
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def make_model(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    if workload.name == "mlp":
        return nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return LeNet() if workload.name == "lenet" else ResNet9((1, 32, 32))


def predict(model: nn.Module, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return model.eval()(torch.from_numpy(x.transpose(0, 3, 1, 2) if x.ndim == 4 else x)).numpy()


def loss_of(workload: Workload, y_pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if workload.images:
        return functional.nll_loss(y_pred.clamp_min(_TINY).log(), y)
    return functional.cross_entropy(y_pred, y)


def steps_of(optimizer: torch.optim.Optimizer) -> int:
    return int(next(iter(optimizer.state.values()))["step"])


class Images(Dataset):
    def __init__(self, x: np.ndarray, y: np.ndarray, augment: bool) -> None:
        self.x, self.y, self.augment = x, y.tolist(), augment

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.x[index]
        if self.augment:
            side, top, left = len(image), random.randint(0, 2 * MARGIN), random.randint(0, 2 * MARGIN)
            image = np.pad(image, ((MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)))[top : top + side, left : left + side]
            image = image[:, ::-1] if random.random() < 0.5 else image
        return torch.from_numpy(minmax(image).transpose(2, 0, 1)), self.y[index]


def data_loader(session: Session) -> DataLoader:
    """It has no workers: the samples are in memory and cheap, and the model uses every core."""
    workload, x, y = session.workload, session.arrays.x, session.arrays.y
    random.seed(0)
    data = Images(x, y, workload.augment) if workload.images else TensorDataset(*map(torch.from_numpy, (x, y)))
    return DataLoader(data, workload.batch_size, shuffle=True)


def plain(session: Session) -> int:
    """The loop of torch's tutorials."""
    model, loader = session.make_model(), data_loader(session)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(session.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss_of(session.workload, model(x), y).backward()
            optimizer.step()
            session.step_ended()
        session.epoch_ended()
    return steps_of(optimizer)


def tuned(session: Session) -> int:
    """The same with whole-batch indexing, channels-last layout, fused Adam, and freed memory kept."""
    _keep_freed_memory()
    workload, arrays, rng = session.workload, session.arrays, np.random.default_rng(0)
    model = session.make_model().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(session.epochs):
        for rows in rng.permutation(len(arrays.y)).reshape(-1, workload.batch_size):
            x = arrays.x[rows]
            if workload.images:
                x = minmax(_crop_and_flip(x, rng) if workload.augment else x).transpose(0, 3, 1, 2)
            optimizer.zero_grad()
            loss_of(workload, model(torch.from_numpy(x)), torch.from_numpy(arrays.y[rows])).backward()
            optimizer.step()
            session.step_ended()
        session.epoch_ended()
    return steps_of(optimizer)


def _crop_and_flip(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, side = images.shape[:2]
    padded = np.pad(images, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)))
    top, left = rng.integers(0, 2 * MARGIN + 1, (2, count))
    crops = sliding_window_view(padded, (side, side), (1, 2))[np.arange(count), top, left].transpose(0, 2, 3, 1)
    return np.where(rng.random((count, 1, 1, 1)) < 0.5, crops[:, :, ::-1], crops)


def _keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel. Some versions cap the mmap threshold at 32 MiB."""
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(_M_TRIM_THRESHOLD, 2**31 - 1) and any(mallopt(_M_MMAP_THRESHOLD, n) for n in (2**30, 2**25))):
        raise RuntimeError("mallopt refused its settings. The tuned loop needs glibc; leave it out with --runners.")
