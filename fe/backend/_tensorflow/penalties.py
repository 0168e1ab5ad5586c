"""The losses that Keras layers add in their calls. Keras keeps those of the last call; these are those of all."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from fe.backend._framework import Tensor
from fe.backend._tensorflow import private


@dataclass
class Collected:
    """The losses of a gradient scope, or of a loop's or branch's body within one, by layer.

    Attributes:
        used: The layers whose losses an update has taken. Their next call starts anew.
    """

    tape: Any
    outer: "Collected | None" = None
    losses: dict[str, list[Tensor]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def totals(self) -> dict[str, Tensor]:
        """Each layer's sum, if no update has taken it."""
        return {key: sum(map(_total, losses)) for key, losses in self.losses.items() if key not in self.used}

    def take(self, key: str) -> list[Tensor]:
        own = self.losses.get(key, [])
        earlier = self.outer.take(key) if self.outer and not (own and key in self.outer.used) else []
        self.used.add(key)
        return [*earlier, *own]


class _Thread(threading.local):
    """Each replica of a strategy has a thread."""

    collected: Collected | None = None


_thread = _Thread()


class _Reporting(list[Tensor]):
    """Stands in for the list in which a layer keeps its losses, and so hears of calls from any code."""

    def extend(self, losses: Iterable[Tensor]) -> None:
        losses = list(losses)
        super().extend(losses)
        for loss in losses:
            add({str(id(self)): loss})


def listen_to(model: Any) -> None:
    """Have the layers of `model` report their losses."""
    for layer in private.all_layers(model):
        if not isinstance(private.losses_of(layer), _Reporting):
            private.replace_losses(layer, _Reporting)


@contextmanager
def collecting(tape: Any = None) -> Iterator[Collected]:
    """Collect for the gradient scope of `tape`. Without one, for a body whose tensors cannot leave it by themselves."""
    before = _thread.collected
    _thread.collected = Collected(tape) if tape is not None or before is None else Collected(before.tape, before)
    try:
        yield _thread.collected
    finally:
        _thread.collected = before


def add(losses: Mapping[str, Tensor]) -> None:
    """Take note of losses by layer, if a gradient can flow from them."""
    collected = _thread.collected
    if collected is not None and collected.tape is not None and private.is_recording(collected.tape):
        for key, loss in losses.items():
            if key in collected.used:
                collected.used.remove(key)
                collected.losses.pop(key, None)
            collected.losses.setdefault(key, []).append(loss)


def penalties_of(model: Any) -> list[Tensor]:
    """The losses of each call of the model's layers in this gradient scope, and its weights' regularizers once."""
    collected = _thread.collected
    if collected is None or collected.tape is None:
        return [_total(loss) for loss in model.losses]
    lists = [private.losses_of(layer) for layer in private.all_layers(model)]
    calls = [loss for own in lists for loss in (collected.take(str(id(own))) if isinstance(own, _Reporting) else own)]
    return [_total(loss) for loss in (*calls, *private.regularization_losses(model))]


def _total(loss: Tensor) -> Tensor:
    """As in Keras's `fit`, a loss is summed, in full precision."""
    loss = tf.convert_to_tensor(loss)
    loss = loss if loss.dtype in (tf.float32, tf.float64) else tf.cast(loss, tf.float32)
    return loss if loss.shape.rank == 0 else tf.reduce_sum(loss)
