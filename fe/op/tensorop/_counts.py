"""What a loss was averaged over, so that batches of different sizes can be merged."""

from collections.abc import Mapping
from typing import Any

SUM = "sum"
"""In place of a count: the loss is a sum, so that of several batches is the sum of theirs."""


def note_count(state: Mapping[str, Any], key: str, count: Any) -> None:
    """Say that the loss `key` is a mean over `count` tokens, pixels or samples, or else that it is a `SUM`.

    `count` is a float32 tensor of the loss's shape: a scalar, or for a loss per sample, each sample's own count.
    """
    if scope := state.get("_scope"):
        scope.call.counts[key] = count
