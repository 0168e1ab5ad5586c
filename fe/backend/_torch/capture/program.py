"""Capturing code on every way through its decisions, and running the graphs that come of it."""

import contextvars
import gc
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fe._core.nest import leaves
from fe.backend._capture import Uncapturable
from fe.backend._dispatch import get_framework
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._stacks import Stacked
from fe.backend._torch.capture import private
from fe.backend._torch.capture.inductor import first_line
from fe.backend._torch.capture.loops import Before, Loop, can_loop
from fe.backend._torch.capture.nests import Builder, builder_of
from fe.backend._torch.capture.reads import Guard, Reads
from fe.backend._torch.capture.recorder import Held, Recorder
from fe.backend._torch.capture.segments import Segment, tree_of
from fe.backend._torch.capture.tape import Tape
from fe.backend._torch.capture.witness import CodeWitness, TensorWitness
from fe.backend._torch.tracing import NOW

Code = Callable[[Any, Callable[[str], None]], Any]

MOST_WAYS = 16


class Program:
    """The `Captured` of torch.

    Attributes:
        first: The root of its tree of segments.
        steady: Whether running it leaves alone all that `holds` looks at.
    """

    def __init__(self, tapes: Sequence[Tape], held: Sequence[Tensor], guard: Guard) -> None:
        self.first, size = tree_of(tapes)
        self.holds, self.change = guard.holds, guard.change
        self._start: list[Any] = [*[None] * size, *reversed(held)]
        segments = list(self.first.walk())
        outside = any(segment.part.ending == "outside" for segment in segments)
        self.steady = not (outside or any(tape.changes_modes for tape in tapes))
        self._held = held
        self._stacks = tapes[0].gives_only_tensors
        self._action: Any = segments[-1].part.action
        self._loop = Loop(self.first, self._start) if self.steady and can_loop(segments, tapes) else None
        self.digest = hashlib.sha256(repr([(s.graph.digest, s.factors) for s in segments]).encode()).hexdigest()[:16]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return self.run(self.first, self.begin(tensors))[0]

    def loop(self, stacked: Sequence[Tensor], before: Before) -> Iterable[Any] | None:
        if not self.steady:
            return None
        columns = self._loop(stacked, before) if self._loop else None
        if columns is None:
            return self._loop_in_python(stacked, before)
        results = Stacked(self._action, columns, len(stacked[0]))
        return results if self._stacks else list(results)

    def _loop_in_python(self, stacked: Sequence[Tensor], before: Before) -> list[Any]:
        results = []
        for step, inputs in enumerate(zip(*map(torch.unbind, stacked), strict=True)):
            if before:
                before(step)
            results.append(self(inputs))
        return results

    def reads_rates(self, handle: ModelHandle) -> bool:
        groups = handle.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        storages = {private.storage_of(rate) for rate in rates if torch.is_tensor(rate)}
        if storages and not storages.isdisjoint(map(private.storage_of, self._held)):
            return True
        try:
            for group in groups:
                group["lr"] = None
            return not self.holds()
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def begin(self, inputs: Sequence[Tensor]) -> list[Any]:
        """The tensors of a new run, by their numbers."""
        tensors = self._start.copy()
        tensors[: len(inputs)] = inputs
        return tensors

    def run(self, segment: Segment, tensors: list[Any]) -> tuple[Any, Segment]:
        """Go from `segment` to the next pause or the end. Returns the result there, and the last segment."""
        while True:
            results, part = segment.run(tensors), segment.part
            if part.action is None:
                segment = segment.following[bool(results[0])]
                continue
            result = part.action(results)
            if part.ending != "outside":
                return result, segment
            segment = segment.following[0]

    def interruptions(self) -> list[str]:
        notes = [note for segment in self.first.walk() for note in (segment.part.note, segment.graph.failure)]
        return list(filter(None, [*notes, self._loop.failure if self._loop else ""]))


def capture(code: Code, nest: Any, roots: Sequence[Any]) -> Program:
    """See `Capturing`."""
    inputs: list[Tensor] = []
    build, held, reads = builder_of(nest, inputs), Held(), Reads()
    if reason := reads.start(roots):
        raise Uncapturable(f"it {reason}")
    tapes: list[Tape] = []
    waiting: list[list[bool]] = [[]]
    while waiting:
        if len(tapes) + len(waiting) > MOST_WAYS:
            raise Uncapturable(f"its loops and branches make more than {MOST_WAYS} ways through it")
        answers = waiting.pop()
        recorder = Recorder(held, reads, answers, get_framework("torch").device)
        tape = contextvars.copy_context().run(_record, code, build, inputs, recorder)
        if tape.answers[: len(answers)] != answers:
            raise Uncapturable("it does something else each time that it runs")
        tapes.append(tape)
        waiting += [[*tape.answers[:at], True] for at in range(len(answers), len(tape.answers))]
    guard = reads.guard()
    _check_tensors(held, tapes, reads, guard)
    return Program(tapes, held.tensors, guard)


def _record(code: Code, build: Builder, inputs: Sequence[Tensor], recorder: Recorder) -> Tape:
    """The tape of one way. Whatever the code has changed in Python is put back."""
    reads, tensors = recorder.reads, list[Tensor]()
    try:
        nest = build(list(map(recorder.take, inputs)))
        NOW.recorder = recorder
        with (
            torch.autograd.set_multithreading_enabled(False),
            recorder,
            TensorWitness(recorder.refuse),
            CodeWitness(reads, recorder.refuse).watching(),
        ):
            result = code(nest, lambda label: setattr(recorder, "place", label))
        finish = builder_of(result, tensors)
    except Uncapturable as reason:
        recorder.refusal = recorder.refusal or str(reason)
    except Exception as error:  # If it is a fault of the code, running that meets it again.
        recorder.refusal = (
            recorder.refusal or f"{recorder.place or 'it'} cannot run without values ({first_line(error)})"
        )
    finally:
        NOW.recorder = None
        effects = reads.undo_modes()
        change = reads.undo()
    if recorder.refusal or change:
        raise Uncapturable(recorder.refusal or f"it {change}")

    def finish_with_effects(found: Sequence[Tensor]) -> Any:
        for effect in effects:
            effect()
        return finish(found)

    tape = recorder.finish(finish_with_effects if effects else finish, tensors)
    tape.changes_modes = bool(effects)
    tape.gives_only_tensors = all(leaf is None or torch.is_tensor(leaf) for leaf in leaves(result))
    tape.result_kind = repr(finish([(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]))
    return tape


def _check_tensors(held: Held, tapes: Sequence[Tape], reads: Reads, guard: Guard) -> None:
    """Refuse graphs whose tensors could change behind their back, or that miss where the code has put one."""
    if any(made() is not None for made in held.made):
        gc.collect()
    if any(made() is not None for made in held.made):
        raise Uncapturable("it keeps a tensor for later")
    if guard.has_hooks():
        raise Uncapturable("a hook waits for the gradient of a weight")
    for tensor in held.tensors:
        if not reads.knows(tensor):
            raise Uncapturable(f"it uses a tensor of shape {tuple(tensor.shape)} that none of its attributes leads to")
    storages = list(map(private.storage_of, held.tensors))
    if any(storages.count(storages[-1 - number]) > 1 for tape in tapes for number in tape.changed if number < 0):
        raise Uncapturable("it changes a tensor that shares its memory with another")
