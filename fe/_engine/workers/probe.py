"""Dry runs of one step on a few samples and on two uneven parts of them, with a record of what each op gave."""

import collections
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fe._collective import ALONE
from fe._core.nest import leaves, map_leaves
from fe._engine.workers.joins import Unjoinable, axis_of, close, to_arrays
from fe._plan.network import NetworkPlan
from fe._plan.node import Node
from fe._plan.run import PhasePlan
from fe._plan.spec import SUM
from fe._step.dry_run import dry_run
from fe._step.runtime import NetworkRuntime
from fe._step.step import Batch
from fe.backend._dispatch import handle_of, local_part, mask_of, set_mask, to_number
from fe.backend._framework import Framework, Tensor, Values
from fe.backend._math import FLOATS, get_math
from fe.op.tensorop._counts import Mixed, counted_mean, parts_of
from fe.op.tensorop._scope import Scope
from fe.op.tensorop.model._weighing import Weighing
from fe.op.tensorop.tensorop import TensorOp

_KERNELS = 3e-2
"""How far a model's outputs may move with the batch's size, as in half precision."""
_NUDGE = 0.05


class Scalar(NamedTuple):
    """A loss as one number, with what decides its weight among workers.

    Attributes:
        count: What it is a mean over: a number, `SUM`, or None for the samples.
        pieces: The value and the count of each part that is counted otherwise. None if there are some, but unknown.
    """

    value: float
    count: Any
    pieces: Sequence[tuple[float, float]] | None


@dataclass
class Ran:
    """One call of an op.

    Attributes:
        shapes: By key, those of its tensors.
        scalars: Those of its outputs that are losses, as one number each.
        values: By key, the tensors that are to stand in for those of the parts, as arrays.
        is_exact: The parts could be given such stand-ins, if they need any.
    """

    node: Node[TensorOp]
    shapes: dict[str, list[tuple[int, ...]]]
    scalars: dict[str, Scalar]
    values: dict[str, list[np.ndarray]] = field(default_factory=dict)
    draws: bool = False
    is_exact: bool = True


def is_local(node: Node) -> bool:
    """Whether an op is declared to look across the samples of a worker."""
    return getattr(node.op, "local", False) is True


@contextmanager
def nudged_weights(network: NetworkRuntime) -> Iterator[None]:
    """During the block, trainable vectors and weights that are all zero hold some noise. All workers enter it.

    Untrained, a head of zeros gives each token the same loss, and a student differs from its teacher by nothing. Any
    loss of those would pass for a mean over samples.
    """
    rng = np.random.default_rng(0)
    with ExitStack() as undo:
        for handle in (handle for handle in map(handle_of, network.models()) if handle.built):
            math, trained = get_math(handle.framework.name), set(map(id, handle.trainable()))
            weights = [weight for weight in handle.weights().values() if id(weight) in trained]
            used = network.group.total([not _is_zero(math, local_part(handle.read([w])[0])) for w in weights])
            weights = [
                weight for weight, count in zip(weights, used, strict=True) if len(weight.shape) < 2 or not count
            ]
            undo.callback(handle.assign, weights, values := handle.read(weights))
            for weight, value in zip(weights, values, strict=True):
                noise = np.asarray(_NUDGE * rng.standard_normal(tuple(value.shape), np.float32))
                change = math.convert(handle.framework.to_tensor(noise), math.dtype(value))
                handle.assign([weight], [value + handle.laid_out_as(weight, change)])
        yield


def _is_zero(math: Any, tensor: Tensor) -> bool:
    return not to_number(math.reduce("sum", abs(tensor)))


class Probe:
    """Watches one dry run, in which no UpdateOp does anything. It is a `ProbeHooks`.

    Attributes:
        outputs: The batch and the step's outputs, as arrays.
    """

    outputs: Values

    def __init__(self, plan: NetworkPlan, losses: Set[str], evaluates: bool, whole: "Probe | None" = None) -> None:
        self.calls: list[Ran] = []
        self.evaluates, self._losses, self._whole = evaluates, losses, whole
        self.differentiates = any(node.op.needs_gradients and not node.spec.update for node in plan.sequence.nodes())
        self._answers: list[bool] = []

    def run(self, network: NetworkRuntime, plan: PhasePlan, batch: Batch) -> "Probe":
        outputs = dry_run(network, plan.step, plan.phase, batch, probe=self)
        self.outputs = to_arrays({key: outputs[key] for key in plan.step.wanted if key in outputs})
        return self

    def answer(self, own: Any) -> bool:
        """Workers agree on the passes of a loop, so the parts take those of the whole."""
        known = self._whole._answers[len(self._answers) :] if self._whole else []
        self._answers.append(known[0] if known else bool(to_number(own)))
        return self._answers[-1]

    def see(self, scope: Scope, node: Node[TensorOp], inputs: Values, outputs: Values) -> None:
        framework = scope.call.framework
        ran = Ran(node, {key: [tuple(t.shape) for t in _tensors(framework, v)] for key, v in outputs.items()}, {})
        self._amend(scope, ran, inputs, outputs)
        if node.op.get_fe_models() and scope.call.records and not self.differentiates:  # For the pieces of a loss.
            for tensor in _tensors(framework, outputs):
                if _is_float(framework, tensor):
                    framework.watch(tensor, scope.tape)
        for key, value in outputs.items():
            if key in self._losses and framework.is_tensor(value) and _is_float(framework, value):
                ran.scalars[key] = _scalar(scope, value, scope.call.counts.get(key))
        self.calls.append(ran)

    def _amend(self, scope: Scope, ran: Ran, inputs: Values, outputs: Values) -> None: ...


class KeepingProbe(Probe):
    """Keeps the outputs that parts would not reproduce: those of models, of local ops and of ops that draw."""

    def _amend(self, scope: Scope, ran: Ran, inputs: Values, outputs: Values) -> None:
        framework, node = scope.call.framework, ran.node
        arrays = {key: [np.array(to_number(t)) for t in _tensors(framework, value)] for key, value in outputs.items()}
        if outputs and not is_local(node):
            with scope.running_again() as run:
                again = _tensors(framework, run(node.op, inputs))
            pairs = zip(again, leaves(arrays), strict=False)
            ran.draws = not all(close(to_number(second), first, 1e-4) for second, first in pairs)
        if ran.draws or is_local(node) or node.op.get_fe_models():
            ran.values = arrays


class FollowingProbe(Probe):
    """Gives a part its share of what a KeepingProbe has kept, so that all three runs have one forward pass.

    Args:
        shapes: Earlier runs on the two parts.
        place: Which of them this is.
    """

    def __init__(self, plan: NetworkPlan, whole: Probe, shapes: Sequence[Probe], place: int) -> None:
        super().__init__(plan, whole._losses, whole.evaluates, whole)
        self._kept, self._shapes, self._place = whole.calls, shapes, place

    def _amend(self, scope: Scope, ran: Ran, inputs: Values, outputs: Values) -> None:
        framework, number = scope.call.framework, len(self.calls)
        kept, math = self._kept[number], get_math(framework.name)
        differs = kept.draws or is_local(kept.node) or (not self.evaluates and bool(kept.node.op.get_fe_models()))
        for key, arrays in kept.values.items():
            shapes = (probe.calls[number].shapes[key] for probe in self._shapes)
            waiting = collections.deque(zip(arrays, *shapes, strict=False))

            def follow(own: Any, waiting: collections.deque[Any] = waiting) -> Any:
                if not (framework.is_tensor(own) and waiting):
                    return own
                share = self._share(*waiting.popleft())
                if share is None or share.shape != tuple(own.shape):
                    ran.is_exact &= not differs
                    return own
                if not (differs or close(to_number(own), share, _KERNELS)):
                    return own
                new = math.convert(framework.to_tensor(np.ascontiguousarray(share)), math.dtype(own))
                new = (
                    new + (own - math.stop_gradient(own)) if self.differentiates and _is_float(framework, own) else new
                )
                return new if (mask := mask_of(own)) is None else set_mask(new, mask)

            if waiting and (new := map_leaves(follow, outputs[key])) is not outputs[key]:
                outputs[key] = _like(outputs[key], new)

    def _share(self, whole: np.ndarray, *parts: Sequence[int]) -> np.ndarray | None:
        with suppress(Unjoinable):
            if (axis := axis_of(whole.shape, *parts)) is not None:
                starts = [parts[0][axis] * self._place * (other == axis) for other in range(whole.ndim)]
                return whole[tuple(slice(at, at + size) for at, size in zip(starts, parts[self._place], strict=True))]
        return None


def _like(old: Any, new: Any) -> Any:
    """`new`, but a structured output keeps its class."""
    if not isinstance(old, Mapping) or type(old) is dict:
        return new
    for key, value in new.items():
        old[key] = value  # type: ignore[index]
    return old


def _tensors(framework: Framework, value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if framework.is_tensor(leaf) and not getattr(leaf, "is_sparse", False)]


def _is_float(framework: Framework, tensor: Tensor) -> bool:
    return framework.describe(tensor)[1] in FLOATS


def _scalar(scope: Scope, loss: Tensor, count: Any) -> Scalar:
    framework = scope.call.framework
    loss, count = counted_mean(framework, loss, count)
    pieces: list[tuple[float, float]] | None = []
    if isinstance(count, Mixed):
        found = Weighing(framework, ALONE, 1.0, count).pieces(loss, scope.tape) if scope.call.records else []
        pieces = [(_number(piece.value), _number(piece.count)) for piece in found] or None
    first = parts_of(count)[0].count
    return Scalar(_number(loss), first if first is None or first is SUM else _number(first), pieces)


def _number(value: Any) -> float:
    return float(to_number(value))
