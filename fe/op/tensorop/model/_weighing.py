"""How much a loss weighs among merged batches, and among the replicas that share a batch."""

from collections.abc import Sequence
from typing import Any

from fe._collective import Group
from fe._plan.spec import SUM
from fe.backend._framework import Framework, Tensor
from fe.op.tensorop._counts import Mixed, blend, parts_of


class Weighing:
    """The counts of one scalar loss over the whole batch, and this replica's shares of them.

    Attributes:
        samples: The size of the whole batch.
        count: What the whole batch's loss is a mean over. None for its samples, and for a sum.
        blend: See `Contribution`.
        share: What this replica's loss is multiplied by. None if there is no other replica.
        sample_share: The same for a mean over samples.
    """

    def __init__(self, framework: Framework, group: Group, samples: Any, count: Any) -> None:
        self._framework, self.summed = framework, count is SUM
        self.samples, self.share, self.sample_share, self.blend = samples, None, None, None
        self._parts = parts_of(count)
        wholes = [samples if count is None or count is SUM else count for _, count, _ in self._parts]
        if group.replicas > 1:
            wholes = self._share_out(group, wholes)
        self.count = None if count is None or self.summed else sum(wholes[1:], wholes[0])
        if isinstance(count, Mixed):
            self.blend = blend(wholes)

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
        for (value, count, _), share in zip(self._parts[1:], self._shares[1:], strict=True):
            if value is not None and count is not None:
                (slope,) = framework.gradients(loss, [value], tape, retain=True)
                if slope is not None:
                    total = total + framework.scaled([framework.mean(value * slope)], share - self.share)[0]
        return total
