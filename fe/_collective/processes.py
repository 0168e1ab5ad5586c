"""What groups of several processes have in common, whichever framework carries their messages."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fe._collective.group import Group

BUCKET_BYTES = 8 << 20
_HEAD = 1 << 10
"""Every message starts with this many bytes, which hold its length. Most fit into them, and take one collective."""


class Processes(Group, ABC):
    """Sends objects as arrays of bytes, whose length every member knows beforehand."""

    @abstractmethod
    def _gather_bytes(self, own: np.ndarray) -> Sequence[np.ndarray]: ...

    @abstractmethod
    def _broadcast_bytes(self, own: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def close(self) -> None:
        """Leave the group. A collective that waits for this process then fails."""

    def interrupt(self) -> None:
        """From another thread, end the wait for a worker that has left, if the framework would not notice."""

    def is_loss(self, error: BaseException) -> bool:
        """Whether `error` only tells that another worker is gone."""
        return False

    def gather(self, value: Any) -> list[Any]:
        message = _frame(value)
        parts = self._gather_bytes(_padded(message[:_HEAD], _HEAD))
        if rest := max(map(_rest, parts)):
            tails = self._gather_bytes(_padded(message[_HEAD:], rest))
            parts = [np.concatenate(pair) for pair in zip(parts, tails, strict=True)]
        return [value if rank == self.rank else pickle.loads(part[8:].data) for rank, part in enumerate(parts)]

    def broadcast(self, value: Any) -> Any:
        message = _frame(None if self.rank else value)
        whole = self._broadcast_bytes(_padded(message[:_HEAD], _HEAD))
        if rest := _rest(whole):
            whole = np.concatenate([whole, self._broadcast_bytes(_padded(message[_HEAD:], rest))])
        return pickle.loads(whole[8:].data) if self.rank else value

    def _rows(self, numbers: ArrayLike) -> list[np.ndarray]:
        own = np.array(numbers, np.float64)
        padded = _padded(own.view(np.uint8), 8 << len(own).bit_length())
        return [part.view(np.float64)[: len(own)] for part in self._gather_bytes(padded)]


def _frame(value: Any) -> np.ndarray:
    body = pickle.dumps(value, protocol=5)
    return np.frombuffer(len(body).to_bytes(8, "little") + body, np.uint8)


def _rest(head: np.ndarray) -> int:
    """How many bytes follow a head. It is rounded up, since TensorFlow keeps a record for each size that it meets."""
    size = max(8 + int.from_bytes(head[:8].tobytes(), "little") - _HEAD, 0)
    unit = max(1 << size.bit_length() >> 4, _HEAD)
    return -(-size // unit) * unit


def _padded(part: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros(size, np.uint8)
    padded[: len(part)] = part
    return padded


def buckets(dtypes: Sequence[Hashable], sizes: Sequence[int]) -> Iterator[list[int]]:
    """The indices of tensors with these dtypes and sizes in bytes, in runs of one dtype that are worth a message."""
    for dtype in dict.fromkeys(dtypes):
        bucket, held = [], 0
        for index, size in enumerate(sizes):
            if dtypes[index] == dtype:
                bucket.append(index)
                held += size
                if held >= BUCKET_BYTES:
                    yield bucket
                    bucket, held = [], 0
        if bucket:
            yield bucket
