"""The torch models, and the loss of each as a hand-written loop takes it."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fe.architecture.pytorch import LeNet, ResNet9
from race.workloads import CONTEXT, SYMBOLS, Workload

CLIP_NORM = 1.0
MOST_PASSES, TOLERANCE = 8, 0.02
"""The loop ends when its state moves by less than this on average, or after so many passes."""

_TINY = torch.finfo(torch.float32).tiny
_NOISE = 64


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(
            functional.scaled_dot_product_attention(*parts.unbind(), is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.think(x)


class Transformer(nn.Module):
    """Gives the logits of each next character. It has two layers, and 0.25 million weights."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, width), nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.layers = nn.Sequential(Block(width, 4), Block(width, 4), nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(self.symbols(x) + self.places)


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(_NOISE, 128), nn.ReLU(), nn.Linear(128, 784), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(784, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.generator(noise_for(x))


def noise_for(x: torch.Tensor) -> torch.Tensor:
    return torch.randn(len(x), _NOISE)


def gan_losses(real: torch.Tensor, fake: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The generator's and the critic's, from the critic's logits."""
    return functional.softplus(-fake).mean(), (functional.softplus(-real) + functional.softplus(fake)).mean()


class Refinement(nn.Module):
    """Gives the next state, and how far that has moved."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(64, 64)

    def forward(self, given: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        new = (given + self.mix(state)).tanh()
        return new, (new - state).detach().abs().mean()


class Settling(nn.Module):
    """Refines a state until it settles, and classifies that."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.again, self.last = nn.Linear(30, 64), Refinement(), nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = given = self.first(x)
        for _ in range(MOST_PASSES):
            state, change = self.again(given, state)
            if not change > TOLERANCE:
                break
        return self.last(state)


def make_model(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    if workload.name == "mlp":
        return nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    makers = {"lenet": LeNet, "transformer": Transformer, "gan": Gan, "loop": Settling}
    return ResNet9((1, 32, 32)) if workload.name == "resnet9" else makers[workload.name]()


def predict(model: nn.Module, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return model.eval()(torch.from_numpy(x.transpose(0, 3, 1, 2) if x.ndim == 4 else x)).numpy()


def loss_of(workload: Workload, y_pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if workload.images:
        return functional.nll_loss(y_pred.clamp_min(_TINY).log(), y)
    if y.ndim > 1:
        y_pred, y = y_pred.flatten(0, 1), y.flatten()
    return functional.cross_entropy(y_pred, y)


def adamw(weights: Iterable[torch.Tensor], **options: bool) -> torch.optim.Optimizer:
    """With decay for the matrices alone."""
    weights = list(weights)
    matrices, others = ([weight for weight in weights if (weight.ndim > 1) is wide] for wide in (True, False))
    return torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}], **options
    )


def rate(step: int) -> float:
    """A warm-up, and then a cosine. Steps count from 1."""
    return 3e-3 * min(step / 20, 0.55 + 0.45 * math.cos(math.pi * min(step / 1000, 1)))
