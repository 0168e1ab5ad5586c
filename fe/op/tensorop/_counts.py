"""What a loss was averaged over, so that batches of different sizes can be merged.

A key's count is a tensor of its shape, `SUM` or a `Mixed`. A key that has none is a mean over the batch's samples.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from fe._core.errors import GraphError
from fe._plan.spec import SAMPLES, SUM
from fe.backend._framework import Framework, Tensor, Values
from fe.backend._math import FLOATS, get_math
from fe.op.tensorop.tensorop import TensorOp


class Part(NamedTuple):
    """One of the values that a loss was made from.

    Attributes:
        value: The scalar, if it is one and is at hand.
        count: A scalar, `SUM`, or None for the batch's samples.
        carried: It has left a branch or loop of a graph beside its loss, so no gradient leads from one to the other.
    """

    value: Tensor | None
    count: Any
    carried: bool = False


class Mixed(NamedTuple):
    """In place of a count: the loss was made from values that have different counts. Uncounted ones come first."""

    parts: tuple[Part, ...]


def note_count(state: Mapping[str, Any], key: str, count: Any) -> None:
    """Say that the loss `key` is a mean over `count` tokens, pixels or samples, or else that it is a `SUM`.

    `count` is a float32 tensor of the loss's shape: a scalar, or for a loss per sample, each sample's own count.
    A scalar may also be a float.
    """
    if scope := state.get("_scope"):
        scope.noted[key] = count


def parts_of(count: Any) -> tuple[Part, ...]:
    """The parts of a scalar loss that has `count`."""
    return count.parts if isinstance(count, Mixed) else (Part(None, count),)


def has_sum(count: Any) -> bool:
    """Whether a loss that has `count` is a sum, or was made from one."""
    return any(part.count is SUM for part in parts_of(count))


def _rank(count: Any) -> int:
    return len(getattr(count, "shape", ()))


def _is_float(framework: Framework, value: Any) -> bool:
    return framework.is_tensor(value) and framework.describe(value)[1] in FLOATS


def pass_counts_on(
    framework: Framework, counts: dict[str, Any], noted: Mapping[str, Any], op: TensorOp, data: Values, outputs: Values
) -> None:
    """Give each of `outputs` the count that `op` noted, or that follows from its inputs in `data`, or none."""
    inputs = [] if counts.keys().isdisjoint(op.inputs) else [Part(data[key], counts.get(key)) for key in op.inputs]
    for key, value in outputs.items():
        count = noted.get(key)
        if count is not None and count is not SUM and _rank(count) != _rank(value):
            count = None  # A subclass has reduced a built-in loss further.
        elif count is None and inputs and _is_float(framework, value):
            count = _derived(framework, value, inputs)
        if count is SUM and inputs and op.get_fe_models():  # A penalty on weights does not grow with the batch.
            count = Mixed((Part(None, None), Part(None, SUM)))
        if count is None:
            counts.pop(key, None)
        else:
            counts[key] = count


def _derived(framework: Framework, value: Tensor, inputs: Sequence[Part]) -> Any:
    if all(part.count is SUM for part in inputs):
        return SUM if not _rank(value) or _rank(inputs[0].value) else None
    if _rank(value):  # An element counts if it does in any input.
        if not all(_rank(part.count) and tuple(part.count.shape) == tuple(value.shape) for part in inputs):
            return None
        count = inputs[0].count
        for part in inputs[1:]:
            count = get_math(framework.name).maximum(count, part.count)
        return count
    plain: list[Part] = []
    counted: list[Part] = []
    for given, count, _ in inputs:
        if count is None or _rank(count):
            plain.append(Part(given if _is_float(framework, given) and not _rank(given) else None, None))
            continue
        for part in count.parts if isinstance(count, Mixed) else [Part(given, count)]:
            (plain if part.count is None else counted).append(part)
    if not counted:
        return None
    if not plain and all(part.count is counted[0].count for part in counted):
        return counted[0].count
    return Mixed(tuple({(id(part.value), id(part.count)): part for part in (*plain, *counted)}.values()))


def named_count(framework: Framework, name: str, key: str, data: Values, counts: Mapping[str, Any]) -> Any:
    """The count that `UpdateOp(count=name)` gives the loss `key`. If `name` is a loss too, it is that one's count."""
    if name == SUM and _rank(data[key]):
        raise GraphError(f"count='sum' is for a loss of one number, but {key!r} has several. Sum them in its op.")
    if name in (SUM, SAMPLES):
        return SUM if name == SUM else None
    math, loss, count = get_math(framework.name), data[key], counts.get(name, data[name])
    if count is SUM or isinstance(count, Mixed):
        return count
    count = math.stop_gradient(math.convert(count, "float32", loss))
    if not (_rank(loss) and _rank(count)):
        return math.reduce("sum", count)
    sizes = zip(loss.shape, count.shape, strict=False)
    if _rank(count) < _rank(loss) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise GraphError(
            f"The count {name!r} has shape {tuple(count.shape)}, which does not fit the shape {tuple(loss.shape)} of "
            f"the loss {key!r}. Give one number for the batch, or one for each element of the loss."
        )
    return math.reduce("sum", count, tuple(range(_rank(loss), _rank(count))))


def counted_mean(framework: Framework, loss: Tensor, count: Any) -> tuple[Tensor, Any]:
    """A loss as one number, in which each element weighs as much as it counts, and that number's count."""
    if not _rank(count):
        return framework.mean(loss), count
    math = get_math(framework.name)
    loss, whole = math.precise(loss), math.reduce("sum", count)
    total = math.reduce("sum", math.where(count != 0, loss, math.zeros_like(loss)) * math.constant(count, loss))
    return total / math.constant(framework.where(whole != 0, whole, 1.0), total), whole


class _Packed(NamedTuple):
    """A value with its count, and with the values and the counts of its parts as rows of one length."""

    value: Tensor
    count: Tensor
    part_values: Tensor
    part_counts: Tensor


class Carrier:
    """Takes counts into and out of a branch or loop of a graph, whose tensors can leave it only as its results.

    Args:
        framework: The framework, which is tracing.
        counts: The counts of the step.
        keys: The results that may have a count.
        samples: The size of the batch.
    """

    MOST_PARTS = 32

    def __init__(self, framework: Framework, counts: dict[str, Any], keys: Iterable[str], samples: Any) -> None:
        self._framework, self._counts, self._keys, self._samples = framework, counts, list(keys), samples
        self._math, self._outside = get_math(framework.name), dict(counts)
        self._kinds: dict[str, set[str]] = {}
        self._widths: dict[str, int] = {}

    def around(self, body: Callable[[Values], Values]) -> Callable[[Values], Values]:
        """`body`, made to take and give packed values."""

        def run(packed: Values) -> Values:
            values = self.unpack(packed)
            before = {id(part.value) for key in packed for part in self._parts(key, values[key])}
            return self.pack(body(values), before)

        return run

    @staticmethod
    def bare(packed: Values) -> Values:
        """The values alone."""
        return {key: value.value if isinstance(value, _Packed) else value for key, value in packed.items()}

    def _parts(self, key: str, value: Tensor) -> Sequence[Part]:
        count = self._counts.get(key)
        return count.parts if isinstance(count, Mixed) else [Part(value, count)]

    def pack(self, values: Values, earlier: Set[int] = frozenset()) -> Values:
        """`values` with their counts. A loss that builds on `earlier` passes gives no values of its parts."""
        math, packed = self._math, dict(values)
        for key in self._keys:
            if not _is_float(self._framework, value := values.get(key)):
                continue
            parts, kinds = self._parts(key, value), self._kinds.setdefault(key, set())
            if len(parts) > self.MOST_PARTS:
                raise GraphError(
                    f"{key!r} is made of over {self.MOST_PARTS} losses inside a loop or branch. Combine them after it."
                )
            kinds.update("sum" if p.count is SUM else "plain" if p.count is None else "counted" for p in parts)
            kinds.update(["mixed"] if isinstance(self._counts.get(key), Mixed) else [])
            self._widths[key] = max(self._widths.get(key, 0), len(parts))
            ones = math.convert(math.stop_gradient(math.ones_like(value)), "float32")
            uncounted = ones if _rank(ones) else ones * self._samples
            counts = [uncounted if part.count is None or part.count is SUM else part.count for part in parts]
            if _rank(ones):
                packed[key] = _Packed(value, counts[0], self._row([]), self._row([]))
            else:
                known = earlier.isdisjoint(id(part.value) for part in parts if part.value is not None)
                own = [0.0 if part.value is None else part.value for part in parts] if known else []
                packed[key] = _Packed(value, counts[0], self._row(own), self._row(counts))
        return packed

    def _row(self, scalars: Sequence[Any]) -> Tensor:
        math = self._math
        row = [math.reshape(math.convert(scalar, "float32"), (1,)) for scalar in scalars]
        padding = self._framework.ones((self.MOST_PARTS - len(row),), "float32") * 0
        return math.stop_gradient(math.concat([*row, padding], 0))

    def unpack(self, packed: Values) -> Values:
        """The values alone. The step's counts become those from outside, and those that came with the values."""
        values = dict(packed)
        self._counts.clear()
        self._counts.update(self._outside)
        for key, kinds in self._kinds.items():
            if not isinstance(packed.get(key), _Packed):
                continue
            values[key], *beside = packed[key]
            count, part_values, part_counts = map(self._math.stop_gradient, beside)
            self._counts.pop(key, None)
            if "sum" in kinds:
                self._counts[key] = SUM if len(kinds) == 1 else Mixed((Part(None, None), Part(None, SUM)))
            elif "mixed" in kinds:
                places = range(self._widths[key])
                self._counts[key] = Mixed(tuple(Part(part_values[at], part_counts[at], True) for at in places))
            elif "counted" in kinds:
                self._counts[key] = count
        return values
