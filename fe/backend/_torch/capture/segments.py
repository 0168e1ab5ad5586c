"""From the tapes of all ways through some code to a tree of graphs, between which Python decides or acts."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fe.backend._capture import Uncapturable
from fe.backend._dispatch import get_framework
from fe.backend._framework import Tensor
from fe.backend._torch.capture import ranges
from fe.backend._torch.capture.inductor import CompiledGraph
from fe.backend._torch.capture.kept import kept, product_with_bias
from fe.backend._torch.capture.tape import Call, Feed, Layout, Ref, Tape
from fe.backend._torch.ordered import OrderedSums

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)
_ARITHMETIC = {getattr(_aten, name + end).Tensor for name in ("add", "sub", "mul", "div") for end in ("", "_")}


class Segment:
    """One graph, and the segments that may follow it. They work on a list that has a place for each tensor's number.

    Args:
        tapes: Those that agree on their parts up to this one.
        depth: The place of that part.
        numbers: Gives numbers that no tape uses.

    Attributes:
        following: After a decision, one for False and one for True.
        on_host: Whether the step runs on the CPU.
        takes: The inputs of its graph.
        gives: The outputs of its graph.
        needs: The tensors that it, or a later segment, takes from before it.
    """

    def __init__(self, tapes: Sequence[Tape], depth: int, numbers: Iterator[int]) -> None:
        self.part = part = tapes[0].parts[depth]
        if len({tape.parts[depth].outline() for tape in tapes}) > 1:
            raise Uncapturable("it does something else each time that it runs")
        groups = [] if part.ending == "end" else [tapes]
        if part.ending == "decision":
            at = sum(earlier.ending == "decision" for earlier in tapes[0].parts[:depth])
            groups = [[tape for tape in tapes if tape.answers[at] is answer] for answer in (False, True)]
        self.following = [Segment(group, depth + 1, numbers) for group in groups]
        later = set().union(*(segment.needs for segment in self.following)) - {*part.brings}

        builder = _GraphBuilder(tapes[0], part.calls)
        gives = {number: builder.laid_out(number) for number in sorted(later & builder.made)}
        self.results: list[int] = []
        copies: dict[int, int] = {}
        for number in part.results:
            if number in builder.made:
                gives.setdefault(number, builder.node(number))
            elif (number < 0 or number in tapes[0].views or number in part.feeds) and number not in copies:
                gives[copies.setdefault(number, next(numbers))] = builder.copy_of(number)  # The caller may keep it.
            self.results.append(copies.get(number, number))
        self.result_layouts = [tapes[0].layouts[number] for number in part.results]
        self.feeds, self.factors = dict(part.feeds), builder.factors
        if builder.factors:
            factors = torch.tensor(builder.factors, dtype=torch.float64, device=builder.device)
            self.feeds[number := next(numbers)] = Feed(lambda: factors)
            builder.add_factors(number, Layout.of(factors))
        self.on_host = get_framework("torch").device.type == "cpu"
        self.takes, self.gives = list(builder.takes), list(gives)
        self.graph = CompiledGraph(builder.finish(list(gives.values())), list(builder.takes.values()), self.takes)
        self.needs: set[int] = {*later, *self.takes, *self.results} - {*builder.made, *gives, *self.feeds}

    def run(self, tensors: list[Any]) -> list[Tensor]:
        """Add what it gives to `tensors`. Returns its results."""
        for number, feed in self.feeds.items():
            tensors[number] = feed.make()
        try:
            with OrderedSums(self.on_host):
                found = self.graph.run([tensors[number] for number in self.takes])
        except (RuntimeError, IndexError, ValueError) as error:
            raise ranges.explained(error) from None
        for at, number in enumerate(self.gives):
            tensors[number] = found[at]
        return [tensors[number] for number in self.results]

    def walk(self) -> Iterator["Segment"]:
        yield self
        for segment in self.following:
            yield from segment.walk()


class _GraphBuilder:
    """Views never pass between graphs. Each makes its own, and so sees what shares memory with what.

    A float that a tensor is multiplied by, or the like, becomes an input. Another then needs no other compiled code.

    Attributes:
        made: The tensors that the calls make.
        takes: The layouts of its inputs, by their numbers.
        factors: Those floats.
    """

    def __init__(self, tape: Tape, calls: Sequence[Call]) -> None:
        self._tape, self._calls, self._graph = tape, calls, torch.fx.Graph()
        self._factors = self._graph.placeholder("factors")
        self._nodes: dict[int, torch.fx.Node] = {}
        self.takes: dict[int, Layout] = {}
        self.factors: list[float] = []
        self.device: torch.device | None = None
        self.made = {number for call in calls for number, _ in call.gives}
        for call in calls:
            node = self._add(call)
            self._nodes.update({number: self._item(node, at) for number, at in call.gives})

    def node(self, number: int) -> torch.fx.Node:
        if number not in self._nodes:
            if number in self._tape.views:
                call, at = self._tape.views[number]
                self._nodes[number] = self._item(self._add(call), at)
            else:
                with self._graph.inserting_before(self._factors):
                    self._nodes[number] = self._graph.placeholder(f"tensor_{len(self.takes)}")
                self.takes[number] = self._tape.layouts[number]
        return self._nodes[number]

    def laid_out(self, number: int) -> torch.fx.Node:
        """With the strides on the tape. A few kernels choose others than their stand-ins. The copy is free if not."""
        shape, strides, dtype, device = self._tape.layouts[number]
        if len(shape) < 2:
            return self.node(number)
        add = self._graph.call_function
        empty = add(_aten.empty_strided.default, (shape, strides), {"dtype": dtype, "device": device})
        return add(_aten.copy.default, (empty, self.node(number)))

    def copy_of(self, number: int) -> torch.fx.Node:
        return self._graph.call_function(_aten.clone.default, (self.node(number),))

    def add_factors(self, number: int, layout: Layout) -> None:
        self.takes[number] = layout

    def finish(self, outputs: Sequence[torch.fx.Node]) -> torch.fx.GraphModule:
        if not self.factors:
            self._graph.erase_node(self._factors)
        self._graph.output(tuple(outputs))
        return torch.fx.GraphModule(torch.nn.Module(), self._graph)

    def _item(self, node: torch.fx.Node, at: int | None) -> torch.fx.Node:
        return node if at is None else self._graph.call_function(operator.getitem, (node, at))

    def _is_float32(self, tensor: Any) -> bool:
        return self._tape.layouts[tensor.number].dtype is torch.float32

    def _checked_ranges(self, call: Call) -> dict[int, torch.fx.Node]:
        tape, checked = self._tape, dict[int, torch.fx.Node]()
        for bounds in ranges.bounds_of(call, tape):
            if not ranges.are_within(bounds, tape, self._calls):
                node = checked.get(bounds.number) or self.node(bounds.number)
                checked[bounds.number] = ranges.checked(self._graph, node, bounds, call.op.overloadpacket.__name__)
        return checked

    def _add(self, call: Call) -> torch.fx.Node:
        first: Any = call.args[0] if call.args else None
        on_host = type(first) is Ref and self._tape.layouts[first.number].device.type == "cpu"
        checked = self._checked_ranges(call) if on_host else {}
        args, kwargs = map_aggregate(
            (call.args, call.kwargs), lambda v: checked.get(v.number) or self.node(v.number) if type(v) is Ref else v
        )
        if call.op in _ARITHMETIC and type(call.args[0]) is Ref and type(args[1]) is float:
            _, _, dtype, device = self._tape.layouts[call.args[0].number]
            if dtype in (torch.float32, torch.float64) and self.device in (None, device):
                self.device, add = device, self._graph.call_function
                factor = add(_aten.select.int, (self._factors, 0, len(self.factors)))
                self.factors.append(args[1])
                args = args[0], add(_aten.to.dtype, (factor, dtype)), *args[2:]
        if call.op in _VIEWS and self._tape.base_of(first.number) not in self._tape.changed:
            return self._graph.call_function(_aten.reshape.default, tuple(args))  # See `laid_out`.
        if on_host and call.op is _aten.addmm.default and not kwargs and self._is_float32(first):
            return product_with_bias(self._graph, *args)
        op, args = kept(call.op, tuple(args)) if on_host else (call.op, tuple(args))
        return self._graph.call_function(op, args, dict(kwargs))


def tree_of(tapes: Sequence[Tape]) -> tuple[Segment, int]:
    """The first segment, and how many numbers from 0 up the tensors of all need."""
    numbers = itertools.count(max(tape.size for tape in tapes))
    return Segment(tapes, 0, numbers), next(numbers)
