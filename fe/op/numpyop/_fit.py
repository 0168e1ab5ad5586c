"""What an op that is fitted on the training data declares to its Pipeline."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from fe._state.snapshot import State
from fe.op.numpyop.numpyop import NumpyOp

Read = Callable[[NumpyOp], Iterable[Mapping[str, Any]]]
"""Gives batches of the outputs of an op that stands in the fitted op's place, with each training sample once."""


class Owner(Protocol):
    """The Pipeline's side of a fitted op."""

    def held(self) -> State:
        """The fitted values as they stand. Empty if there are none yet."""

    def values(self, recheck: bool) -> State:
        """The fitted values, made now if need be. With `recheck`, anew if the data has changed before any training."""

    def load(self, values: State) -> None:
        """Use these values for the data as it is now."""


class Fit:
    """How an op learns its values. Each Pipeline fits and runs a copy of the op, so that one op can serve several.

    Attributes:
        max_samples: The most samples to read of each training data set. None leaves it to the Pipeline.
        own: The values of an op that has no owner, as a Pipeline's copy has none. They are replaced, never changed.
        owner: The Pipeline that last made or used its copy of the op.
        loaded: `own` came from `load_state_dict`, so the next Pipeline is to keep it.
    """

    def __init__(self, max_samples: int | None) -> None:
        self.max_samples = max_samples
        self.own: State = {}
        self.owner: Owner | None = None
        self.loaded = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the values, but not the Pipeline with its data."""
        return {**vars(self), "own": self.held(), "owner": None}

    def held(self) -> State:
        return self.owner.held() if self.owner else self.own

    def load(self, values: State) -> None:
        if self.owner:
            self.owner.load(values)
        else:
            self.own, self.loaded = values, True

    def learn(self, read: Read) -> State:
        """The values for the training data."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """What a report shows of the values."""
        raise NotImplementedError
