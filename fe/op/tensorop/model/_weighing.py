"""How much a loss weighs among merged batches, and among the replicas that share a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fe._collective import Group
from fe._plan.spec import SUM
from fe.backend._framework import Framework, Tensor
from fe.op.tensorop._counts import Mixed, Part, parts_of


class Piece(NamedTuple):
    """What the parts with one count add to this replica's loss, with the whole batch's count and the share of it."""

    value: Tensor
    count: Any
    share: Any


class Weighing:
    """The counts of one scalar loss over the whole batch, and this replica's shares of them.

    Attributes:
        samples: The size of the whole batch.
        count: What the whole batch's loss is a mean over. None for its samples, and for a sum.
        counts: The same for each part of a `Mixed`.
        share: What this replica's loss is multiplied by. None if there is no other replica.
        sample_share: The same for a mean over samples.
    """

    share: Any = None
    sample_share: Tensor | None = None
    counts: Sequence[Any] = (None,)
    _parts: Sequence[Part] = ()
    _shares: Sequence[Tensor] = ()

    def __init__(self, framework: Framework, group: Group, samples: Any, count: Any) -> None:
        self._framework, self.samples, self.summed = framework, samples, count is SUM
        if group.replicas == 1 and not isinstance(count, Mixed):  # There is nothing to add up or to share.
            self.count = None if self.summed else count
            return
        self._parts = parts_of(count)
        self.counts = [samples if count is None or count is SUM else count for _, count, _ in self._parts]
        if group.replicas > 1:
            self.counts = self._share_out(group, self.counts)
        self.count = None if count is None or self.summed else sum(self.counts[1:], self.counts[0])

    def _share_out(self, group: Group, counts: Sequence[Any]) -> list[Tensor]:
        where, one = self._framework.where, self._framework.ones((), "float32")
        present = where(one * self.samples > 0, one, 0.0)  # The stand-in for an empty share counts for nothing.
        own = [present * count for count in (self.samples, *counts)]
        wholes = group.all_reduce(own)
        shares = [part / where(whole > 0, whole, 1.0) for part, whole in zip(own, wholes, strict=True)]
        self.samples, self.sample_share, self._shares = wholes[0], shares[0], shares[1:]
        self.share = present if self.summed else shares[1]
        return wholes[1:]

    def weighted(self, loss: Tensor, tape: Any) -> Tensor:
        """This replica's term of the whole batch's loss. Each part of a `Mixed` gets the share of its own count."""
        framework = self._framework
        (total,) = framework.scaled([loss], self.share)
        for piece in self.pieces(loss, tape):
            total = total + framework.scaled([piece.value], piece.share - self.share)[0]
        return total

    def pieces(self, loss: Tensor, tape: Any) -> list[Piece]:
        """What `loss` owes to each count but that of its first part. They have its gradients, not its value."""
        alike: dict[int, list[int]] = {}
        for at, (value, count, _) in enumerate(self._parts):
            if value is not None and count is not None and count is not self._parts[0].count:
                alike.setdefault(id(count), []).append(at)
        return [
            Piece(value, self.counts[places[0]], self._shares[places[0]] if self._shares else None)
            for places in alike.values()
            if (value := self._through(loss, [self._parts[at].value for at in places], tape)) is not None
        ]

    def _through(self, loss: Tensor, values: Sequence[Tensor], tape: Any) -> Tensor | None:
        """A scalar whose gradient is that of `loss` by way of `values`, of which some may be made from others."""
        total = None
        for value in [*values] * len(values):  # A later round takes back what has been counted twice.
            (slope,) = self._framework.gradients(loss, [value], tape, retain=True)
            if slope is not None:
                term = self._framework.mean(value * slope)
                total, loss = term if total is None else total + term, loss - term
        return total
