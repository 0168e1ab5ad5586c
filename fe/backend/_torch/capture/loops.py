"""The steps of a call with no Python between them: a compiled loop on the CPU, and one CUDA graph on a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fe._core.errors import warn
from fe.backend._framework import Tensor
from fe.backend._torch.capture.inductor import Run, first_line
from fe.backend._torch.capture.native import NativeLoop
from fe.backend._torch.capture.replay import Replay
from fe.backend._torch.capture.segments import Segment
from fe.backend._torch.capture.tape import Tape, Varies
from fe.backend._torch.ordered import OrderedSums

Before = Callable[[int], None] | None


def can_loop(segments: Sequence[Segment], tapes: Sequence[Tape]) -> bool:
    """Whether only decisions divide a tree, nothing is drawn after one, and all ways give results of one kind."""
    endings = {segment.part.ending for segment in segments}
    draws = any(feed.varies is Varies.ALWAYS for segment in segments[1:] for feed in segment.feeds.values())
    return endings <= {"decision", "end"} and not draws and len({tape.result_kind for tape in tapes}) == 1


class Loop:
    """Takes the calls of a tree that `can_loop`. All that the host feeds is made ahead, with a row for each step.

    Args:
        first: The root of the tree.
        start: The tensors of a new run.

    Attributes:
        failure: Why Python takes the steps, if the loop could not be compiled.
    """

    def __init__(self, first: Segment, start: Sequence[Any]) -> None:
        self._first, self._start, self._segments = first, start, list(first.walk())
        self._feeds = [feed for segment in self._segments for feed in segment.feeds.values()]
        self._layouts = self._segments[-1].result_layouts
        if first.on_host and any(each.graph.compiles for each in self._segments):
            for segment in self._segments:  # The small graphs too, since the compiled loop can run nothing else.
                segment.graph.compiles = not segment.graph.is_empty
        self._native: NativeLoop | None = None
        self._replay: tuple[int, Replay] | None = None
        """The length of the longest call, and its graph."""
        self.failure = ""

    def __call__(self, stacked: Sequence[Tensor], before: Before) -> Sequence[Tensor] | None:
        """Each result, with a row for each step. None if nothing has run, as some of the code is not compiled."""
        if isinstance(step := self._first.graph.run, Replay):
            return self._replayed(step, stacked, before)
        if not (native := self._native or self._load_native(len(stacked))):
            return None
        count = len(stacked[0])
        columns = [torch.empty(count, *layout.shape, dtype=layout.dtype, device="cpu") for layout in self._layouts]
        tables = self._tables(stacked, before)
        with OrderedSums():
            native(count, self._start, tables, columns)
        return columns

    def _load_native(self, inputs: int) -> NativeLoop | None:
        graphs = [segment.graph for segment in self._segments if not segment.graph.is_empty]
        if graphs and all(graph.library for graph in graphs) and not self.failure:
            try:
                self._native = NativeLoop(self._segments, inputs, len(self._start))
            except Exception as error:
                self.failure = f"Python takes the steps of a call, as their loop did not compile ({first_line(error)})"
                warn(f"{self.failure}.")
        return self._native

    def _replayed(self, step: Replay, stacked: Sequence[Tensor], before: Before) -> Sequence[Tensor] | None:
        """A CUDA graph has no decisions and one length. Shorter calls replay the graph of a step."""
        first, count = self._first, len(stacked[0])
        if first.following or (self._replay and count < self._replay[0]):
            return None
        if not self._replay or count > self._replay[0]:
            steps = functools.partial(_unrolled, step.run, step.lasting, count)
            self._replay = count, Replay(steps, step.lasting, beside=step)
        tensors = list(self._start)
        for number, table in zip([*range(len(stacked)), *first.feeds], self._tables(stacked, before), strict=True):
            tensors[number] = table
        for number, column in zip(first.gives, self._replay[1]([tensors[n] for n in first.takes]), strict=True):
            tensors[number] = column
        return [tensors[number] for number in first.results]

    def _tables(self, stacked: Sequence[Tensor], before: Before) -> list[Tensor]:
        """Those of the inputs and the feeds. Rates are set and numbers drawn in the order of single steps."""
        count, least = len(stacked[0]), Varies.WITH_RATES if before else Varies.ALWAYS
        rows: dict[int, list[Tensor]] = {at: [] for at, feed in enumerate(self._feeds) if feed.varies >= least}
        for step in range(count if before or rows else 0):
            if before:
                before(step)
            for at, made in rows.items():
                made.append(self._feeds[at].make().clone())
        fed = (torch.stack(rows[at]) if at in rows else _repeated(f.make(), count) for at, f in enumerate(self._feeds))
        return [*stacked, *fed]


def _repeated(tensor: Tensor, count: int) -> Tensor:
    return tensor.as_strided((count, *tensor.shape), (0, *tensor.stride()))


def _unrolled(run: Run, lasting: Sequence[bool], count: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    rows = [run([t if lasts else t[step] for t, lasts in zip(tensors, lasting, strict=True)]) for step in range(count)]
    return list(map(torch.stack, zip(*rows, strict=True)))
