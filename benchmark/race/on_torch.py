"""Two hand-written loops on torch."""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from race.session import Session
from race.torch_models import CLIP_NORM, adamw, gan_losses, loss_of, rate
from race.workloads import MARGIN, Workload, minmax

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]
Step = Callable[[torch.Tensor, torch.Tensor], None]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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
    loader = data_loader(session)
    return _train(session, session.make_model(), [loader] * session.epochs)


def tuned(session: Session) -> int:
    """The same with whole-batch indexing, channels-last layout, fused Adam, and freed memory kept."""
    keep_freed_memory()
    model = session.make_model().to(memory_format=torch.channels_last)
    return _train(session, model, whole_batches(session), fused=True)


def whole_batches(session: Session) -> Iterator[Batches]:
    """The batches of each epoch, each indexed and transformed at once."""
    workload, arrays, rng = session.workload, session.arrays, np.random.default_rng(0)

    def batch(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        x = arrays.x[rows]
        if workload.images:
            x = minmax(_crop_and_flip(x, rng) if workload.augment else x).transpose(0, 3, 1, 2)
        return torch.from_numpy(x), torch.from_numpy(arrays.y[rows])

    for _ in range(session.epochs):
        yield map(batch, rng.permutation(len(arrays.y)).reshape(-1, workload.batch_size))


def _train(session: Session, model: nn.Module, epochs: Iterable[Batches], **options: bool) -> int:
    make_step = {"transformer": _language_step, "gan": _gan_step}.get(session.workload.name, _classifier_step)
    step, optimizer = make_step(session.workload, model, options)
    for batches in epochs:
        for x, y in batches:
            step(x, y)
            session.step_ended()
        session.epoch_ended()
    return steps_of(optimizer)


def _classifier_step(workload: Workload, model: nn.Module, options: dict) -> tuple[Step, torch.optim.Optimizer]:
    optimizer = torch.optim.Adam(model.parameters(), **options)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_of(workload, model(x), y).backward()
        optimizer.step()

    return step, optimizer


def _language_step(workload: Workload, model: nn.Module, options: dict) -> tuple[Step, torch.optim.Optimizer]:
    weights = list(model.parameters())
    optimizer = adamw(weights, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: rate(done + 1) / optimizer.defaults["lr"])

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_of(workload, model(x), y).backward()
        nn.utils.clip_grad_norm_(weights, CLIP_NORM, foreach=bool(options))
        optimizer.step()
        schedule.step()

    return step, optimizer


def _gan_step(workload: Workload, model: nn.Module, options: dict) -> tuple[Step, torch.optim.Optimizer]:
    """Both models step from the weights of one forward pass."""
    weights = [list(part.parameters()) for part in (model.generator, model.critic)]
    optimizers = [torch.optim.Adam(theirs, **options) for theirs in weights]

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        losses = gan_losses(model.critic(x), model.critic(model(x)))
        for loss, theirs, optimizer in zip(losses, weights, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward(inputs=theirs, retain_graph=loss is losses[0])
        for optimizer in optimizers:
            optimizer.step()

    return step, optimizers[0]


def _crop_and_flip(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, side = images.shape[:2]
    padded = np.pad(images, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)))
    top, left = rng.integers(0, 2 * MARGIN + 1, (2, count))
    crops = sliding_window_view(padded, (side, side), (1, 2))[np.arange(count), top, left].transpose(0, 2, 3, 1)
    return np.where(rng.random((count, 1, 1, 1)) < 0.5, crops[:, :, ::-1], crops)


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel. Some versions cap the mmap threshold at 32 MiB."""
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(_M_TRIM_THRESHOLD, 2**31 - 1) and any(mallopt(_M_MMAP_THRESHOLD, n) for n in (2**30, 2**25))):
        raise RuntimeError("mallopt refused its settings. The tuned loop needs glibc; leave it out with --runners.")
