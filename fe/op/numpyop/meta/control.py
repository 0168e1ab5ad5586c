"""Sequences, choices and loops of NumpyOps. After a `Batch` op, each decides once for the whole batch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.errors import check_count
from fe._core.keys import to_list
from fe._core.part import check_part
from fe._plan.spec import ControlFlow, OpSpec
from fe.op._control import Predicate, active_shares, check_probability, check_shares
from fe.op.numpyop._block import SampleBlock
from fe.op.numpyop._run import Body, MetaOp
from fe.op.numpyop.numpyop import NumpyOp

__all__ = ["Fuse", "OneOf", "Repeat", "Sometimes", "While"]

Ops = NumpyOp | Sequence[NumpyOp]


class Fuse(MetaOp):
    """Makes one op of several, which run in order.

    Args:
        ops: The ops. Their modes may differ.
    """

    def __init__(self, ops: Ops) -> None:
        super().__init__(ops)

    def _route(self, block: SampleBlock, body: Body) -> Iterator[SampleBlock]:
        yield body.run(block)


class Sometimes(MetaOp):
    """Runs an op on a random share of the samples.

    A key that only this op writes is dropped, since some samples lack it, and reading it is an error.

    Args:
        numpy_op: An op, or a list of ops that run together or not at all.
        prob: The chance that it runs on a sample.
    """

    def __init__(self, numpy_op: Ops, prob: float = 0.5) -> None:
        self.prob = check_probability(prob)
        super().__init__(numpy_op)

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(may_skip=True)

    def _route(self, block: SampleBlock, body: Body) -> Iterator[SampleBlock]:
        chosen = body.uniform(block) < self.prob
        yield block.select(~chosen)
        yield body.run(block.select(chosen))

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), draws="always" if 0 < self.prob < 1 else "never")


class OneOf(MetaOp):
    """Runs one of several ops, drawn for each sample from those that are active in the mode.

    Args:
        *numpy_ops: The ops to choose from.
        probs: The chance of each, adding up to 1. By default they are equal.
    """

    def __init__(self, *numpy_ops: NumpyOp, probs: Sequence[float] | None = None) -> None:
        ops = to_list(numpy_ops[0] if len(numpy_ops) == 1 else numpy_ops)
        for op in ops:
            check_part(op, NumpyOp, "OneOf")
        self.probs = check_shares(probs, len(ops)) if ops else []
        super().__init__(ops)

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(picks_one=True)

    def _route(self, block: SampleBlock, body: Body) -> Iterator[SampleBlock]:
        edges = np.cumsum(active_shares([[op] for op in self.ops], self.probs, body.ops))
        choice = np.searchsorted(edges / edges[-1], body.uniform(block), side="right")
        for branch in np.unique(choice).tolist():
            yield body.run_one(block.select(choice == branch), branch)

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), draws="always", chances=self.probs)


class Repeat(MetaOp):
    """Runs an op again and again, each pass on the outputs of the one before and with its own random draws.

    Args:
        op: An op or a list of ops.
        repeat: The number of passes; or a function whose parameter names are keys, which is asked after each pass
            whether to go on.
        max_iter: With a function, the most passes.
    """

    def __init__(self, op: Ops, repeat: int | Callable[..., Any] = 1, max_iter: int | None = None) -> None:
        if not callable(repeat) and max_iter is not None:
            raise ValueError("max_iter caps a `repeat` that is a function. With a count, leave it out.")
        self.repeat = repeat if callable(repeat) else check_count("repeat", repeat)
        self.max_iter = None if max_iter is None else check_count("max_iter", max_iter)
        self._predicate = Predicate(repeat, "repeat") if callable(repeat) else None
        super().__init__(op)

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(reads_after=self._predicate.keys if self._predicate else (), loops=self.repeat != 1)

    def _route(self, block: SampleBlock, body: Body) -> Iterator[SampleBlock]:
        limit = self.max_iter if callable(self.repeat) else self.repeat
        return _loop(body.run(block), body, self._predicate, 1, limit)


class While(MetaOp):
    """Runs an op for as long as a condition holds, which may be not at all.

    Args:
        op: An op or a list of ops.
        condition: A function whose parameter names are keys. It is asked before each pass.
        max_iter: The most passes.
    """

    def __init__(self, op: Ops, condition: Callable[..., Any], max_iter: int | None = None) -> None:
        self._predicate = Predicate(condition, "condition")
        self.max_iter = None if max_iter is None else check_count("max_iter", max_iter)
        super().__init__(op)

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(reads_before=self._predicate.keys, loops=True, may_skip=True)

    def _route(self, block: SampleBlock, body: Body) -> Iterator[SampleBlock]:
        return _loop(block, body, self._predicate, 0, self.max_iter)


def _loop(
    block: SampleBlock, body: Body, predicate: Predicate | None, done: int, limit: int | None
) -> Iterator[SampleBlock]:
    for number in itertools.count(done):
        if number == limit or not len(block):
            break
        if predicate:
            block, finished = body.ask(predicate, block, number)
            yield finished
        block = body.run(block, number)
    yield block
