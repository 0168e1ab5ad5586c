"""What one run of some code did to tensors, along one way through its branches."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fe.backend._framework import Tensor
from fe.backend._torch.capture.nests import Builder


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor. The inputs come first, and those that outlast the code, such as weights, have numbers below 0."""

    number: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Call(NamedTuple):
    """One of torch's operators. `gives` has each new tensor's number, and its place if the result is a sequence."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    gives: Sequence[tuple[int, int | None]]


class Varies(enum.IntEnum):
    """When a feed is another within a call of several steps."""

    NEVER = 0
    WITH_RATES = 1
    ALWAYS = 2


class Feed(NamedTuple):
    """What makes a tensor on the host for each run. One that always varies is drawn, so making it leaves a mark."""

    make: Callable[[], Tensor]
    varies: Varies = Varies.NEVER


@dataclass
class Part:
    """Calls that follow one another without Python, and what ends them.

    Attributes:
        feeds: The tensors that come from the host, by their numbers. They are made first, in order.
        results: The tensors that its ending needs.
        ending: "decision" if the one result chooses the next part; "outside" if `action` is called with the results;
            "pause" if the caller takes what `action` makes of them, and later `brings` others; and otherwise "end".
        note: What to tell the user of the ending.
    """

    calls: list[Call] = field(default_factory=list)
    feeds: dict[int, Feed] = field(default_factory=dict)
    results: Sequence[int] = ()
    ending: str = "end"
    action: Builder | None = None
    brings: Sequence[int] = ()
    note: str = ""

    def outline(self) -> str:
        return repr((self.calls, list(self.feeds), self.results, self.ending))


@dataclass
class Tape:
    """The parts of one way.

    Attributes:
        answers: Those of its decisions.
        views: For each tensor that shares the memory of another, the call that makes it and its place in the result.
        changed: The tensors whose memory is written in place.
        changes_modes: Whether it leaves a model in another mode.
        result_kind: The structure of its result, with the constants, and the shape, type and device of each tensor.
    """

    parts: list[Part] = field(default_factory=lambda: [Part()])
    answers: list[bool] = field(default_factory=list)
    layouts: dict[int, Layout] = field(default_factory=dict)
    views: dict[int, tuple[Call, int | None]] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    size: int = 0
    changes_modes: bool = False
    gives_only_tensors: bool = True
    result_kind: str = ""

    def add(self, tensor: Tensor) -> int:
        """The number of a new tensor."""
        self.layouts[self.size] = Layout.of(tensor)
        self.size += 1
        return self.size - 1

    def base_of(self, number: int) -> int:
        """The tensor that owns its memory."""
        while number in self.views:
            number = self.views[number][0].args[0].number
        return number
