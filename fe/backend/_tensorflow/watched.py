"""A step under `tf.function` that follows the Python values which its ops read."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fe._core.errors import warn
from fe._core.part import Part
from fe.backend._framework import Invoke, Numbers, Result, Values, invoke_directly
from fe.backend._reads.snapshot import Snapshot
from fe.backend._stacks import Stack
from fe.backend._tensorflow.function import Graph, GraphFunction
from fe.backend._tensorflow.loop import Loop
from fe.backend._tensorflow.reads import snapshot_of

_KEPT = 4
"""The graphs of this many earlier sets of values are kept, as a flag may be switched back and forth."""
_RESTLESS = 4
"""After this many changes at consecutive steps, steps are taken eagerly."""
_BRIEF = 50
"""A graph that serves fewer steps than this was not worth tracing."""
_WASTED = 10
"""The user is told after this many such graphs."""
_ATTEMPTS = 3
"""An op may change its state in its first calls alone, as to fill a cache, so tracing is tried this often."""

_USE_A_VARIABLE = "Keep it in a keras.Variable and change it with `assign`, or pass eager=True."
_USE_KERAS_RANDOM = "Draw from keras.random or tf.random, or pass eager=True."


class _NoGraph(Exception):
    """No graph can stand for this step, since its Python does more than compute tensors."""


class WatchedFunction(GraphFunction[Numbers, Result]):
    """Traces again when a value has changed. Where a graph would differ from eager execution, it runs eagerly."""

    def __init__(
        self, step: Callable[[Values, Numbers, Invoke], Result], ops: Sequence[Part], jit: bool = False
    ) -> None:
        super().__init__(step, jit)
        self._ops = ops
        self._snapshot: Snapshot | None = None
        self._earlier: list[tuple[Snapshot, Any, Any, Any]] = []
        self._age = self._in_a_row = self._wasted = self._failures = 0
        self._warned = False

    def __call__(self, inputs: Values, numbers: Numbers) -> Result:
        if self._follow(1):
            try:
                return super().__call__(inputs, numbers)
            except _NoGraph as reason:
                self._failures += 1
                if self._failures == _ATTEMPTS:
                    self._warn(str(reason))
        return self._step(inputs, numbers, invoke_directly)

    def prepare(self, inputs: Values, numbers: Numbers) -> None:
        if self._follow(0):
            try:
                super().prepare(inputs, numbers)
            except _NoGraph:
                return  # The first step finds this again, and runs eagerly.

    def _loop_for(
        self, stack: Stack, rows: int | None, numbers: Numbers, feed: Callable[[Values], Values]
    ) -> Loop | None:
        try:
            return super()._loop_for(stack, rows, numbers, feed) if self._follow(len(stack.batches)) else None
        except _NoGraph:
            return None

    def _follow(self, steps: int) -> bool:
        """Switch to the graphs for the values as they are now. Returns whether graphs are to take the next `steps`."""
        if self._failures >= _ATTEMPTS:
            return False
        if self._snapshot is not None and not self._snapshot.holds():
            self._switch(self._snapshot)
        self._age += steps
        return self._in_a_row < _RESTLESS or self._age > _BRIEF

    def _switch(self, stale: Snapshot) -> None:
        known = next((version for version in self._earlier if version[0].holds()), None)
        self._earlier = [version for version in self._earlier if version is not known]
        if self._traced:
            self._earlier = [*self._earlier, (stale, self._graphs, self._traced, self._loops)][-_KEPT:]
        if known:
            self._snapshot, self._graphs, self._traced, self._loops = known
            return
        self._in_a_row = self._in_a_row + 1 if self._age <= 1 else 0
        self._wasted += self._age < _BRIEF
        if not self._warned and (self._in_a_row == _RESTLESS or self._wasted == _WASTED):
            label = next(stale.changes())[0]
            if self._in_a_row == _RESTLESS:
                self._warn(f"{label} changes at every step, so the step runs eagerly, which is slow. {_USE_A_VARIABLE}")
            else:
                self._warn(f"{label} changes often, and each time the step is traced again. {_USE_A_VARIABLE}")
        self._snapshot, self._graphs, self._traced, self._loops = snapshot_of(self._ops)[0], {}, [], {}
        self._age = 0

    def _warn(self, message: str) -> None:
        self._warned = True
        warn(f"A TensorFlow graph holds Python's values as constants. {message}")

    def _find_or_trace(self, exact: Any) -> Graph:
        before, source = snapshot_of(self._ops, unbuilt=False)
        if source:
            raise _NoGraph(f"The step draws from {source}, so it runs eagerly, which is slow. {_USE_KERAS_RANDOM}")
        traced = list(self._traced)
        try:
            graph = super()._find_or_trace(exact)
            self._check_effects(before, exact)
        except Exception:
            before.restore()
            self._traced[:] = traced
            raise
        self._snapshot = snapshot_of(self._ops)[0]
        return graph

    def _check_effects(self, before: Snapshot, exact: Any) -> None:
        """Raise if tracing did something in Python that each step should do."""
        for label in before.draws():
            raise _NoGraph(f"The step draws from {label}, so it runs eagerly, which is slow. {_USE_KERAS_RANDOM}")
        changes = list(before.changes())
        if not changes:
            return
        # A layer may keep a tensor for later in the same step, such as attention scores.
        ops = tuple(f"{type(op).__name__}." for op in self._ops)
        kept = all(
            tf.is_symbolic_tensor(value) and "." in label and not label.startswith(ops) for label, value in changes
        )
        if not kept or self._reads_last_step(exact):
            raise _NoGraph(f"The step changes {changes[0][0]}, so it runs eagerly, which is slow. {_USE_A_VARIABLE}")

    def _reads_last_step(self, exact: Any) -> bool:
        """Whether a second trace uses a tensor that the first has left behind."""
        try:
            graph = self._trace(exact)
        except (TypeError, ValueError):
            return True
        self._traced.pop()
        return any(map(tf.is_symbolic_tensor, graph.function.captured_inputs))
