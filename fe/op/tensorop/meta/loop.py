"""Control ops that run their body several times."""

from collections.abc import Callable
from typing import Any

from fe._core.errors import GraphError, check_count
from fe._core.nest import map_leaves
from fe._plan.sequence import Instruction, OpSequence
from fe._plan.spec import SUM, ControlFlow
from fe.backend._framework import Values
from fe.backend._math import get_math
from fe.op._control import Predicate
from fe.op.tensorop._counts import Carrier, Mixed
from fe.op.tensorop._scope import Call, Scope
from fe.op.tensorop.meta.control import TensorControlOp
from fe.op.tensorop.tensorop import TensorOp
from fe.schedule.schedule import OneOrMany


class Repeat(TensorControlOp):
    """Runs its body a number of times, or again for as long as a predicate holds. Outputs feed the next pass by key.

    Gradients flow through all passes, unless the body holds an UpdateOp. Then each pass takes its own, and values
    enter and leave it detached.

    Args:
        op: An op or a list of them.
        repeat: The number of passes, or a function whose parameter names are keys, which is asked after each pass.
        max_iter: With a function, the most passes to run in all.
    """

    def __init__(
        self, op: OneOrMany[TensorOp], repeat: int | Callable[..., Any] = 1, max_iter: int | None = None
    ) -> None:
        self._predicate = Predicate(repeat, "repeat") if callable(repeat) else None
        if self._predicate is None and max_iter is not None:
            raise ValueError("max_iter caps a predicate. With a number for `repeat`, leave it out.")
        self.repeat = repeat if callable(repeat) else check_count("repeat", repeat)
        self.max_iter = None if max_iter is None else check_count("max_iter", max_iter)
        super().__init__(op)

    def _control_flow(self) -> ControlFlow:
        keys, capped = self._predicate.keys if self._predicate else (), self.max_iter is not None
        return ControlFlow(reads_after=keys, loops=True, asks=self._predicate is not None, capped=capped)

    def _control(self, instruction: Instruction, data: Values, scope: Scope) -> None:
        (body,) = instruction.bodies
        for _ in range(1 if callable(self.repeat) else self.repeat):
            data.update(scope.run_pass(body, data))
        if self._predicate and self.max_iter != 1:
            _loop(self._predicate, self.max_iter and self.max_iter - 1, body, data, scope)
        for key in body.removes:
            data.pop(key, None)


class While(TensorControlOp):
    """Runs its body for as long as a predicate holds, which may be not at all. Outputs feed the next pass by key.

    So a key that is read afterwards needs a value before the loop. Gradients flow as in `Repeat`.

    Args:
        op: An op or a list of them.
        condition: A function whose parameter names are keys, which is asked before each pass.
        max_iter: The most passes to run.
    """

    def __init__(self, op: OneOrMany[TensorOp], condition: Callable[..., Any], max_iter: int | None = None) -> None:
        self._predicate = Predicate(condition, "condition")
        self.condition = condition
        self.max_iter = None if max_iter is None else check_count("max_iter", max_iter, minimum=0)
        super().__init__(op)

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(
            reads_before=self._predicate.keys, loops=True, may_skip=True, asks=True, capped=self.max_iter is not None
        )

    def _control(self, instruction: Instruction, data: Values, scope: Scope) -> None:
        (body,) = instruction.bodies
        if not _loop(self._predicate, self.max_iter, body, data, scope):
            scope.pass_over(body, data, loops=True)
        for key in body.removes:
            data.pop(key, None)


def _loop(predicate: Predicate, limit: int | None, body: OpSequence, data: Values, scope: Scope) -> bool:
    """Run passes while `predicate` holds, changing `data`. Returns whether the body was entered, or traced."""
    framework = scope.call.framework
    if scope.call.warmup and body.updates:  # A dry run changes no weights, so such a loop might never end.
        limit = 1 if limit is None else min(limit, 1)
    together, probe = scope.call.group.size > 1, scope.call.dry_run and scope.call.dry_run.probe
    entered = False

    def condition(carried: Values) -> Any:
        values = {**data, **Carrier.bare(carried)}
        if together:
            values.update(_whole_batch_means({key: values[key] for key in predicate.keys}, scope.call))
        answer = scope.call.invoke(predicate, values)
        shape = tuple(getattr(answer, "shape", ()))
        if answer is None or any(size not in (1, None) for size in shape):
            raise GraphError(
                f"The predicate must give one True or False for the whole batch, but gave "
                f"{f'shape {shape}' if shape else None}. Reduce it, as in `lambda error: reduce_max(error) > 0.1`."
            )
        if probe:
            return probe.answer(answer)
        return _any_worker(answer, scope.call) if together else answer

    def run(carried: Values) -> Values:
        nonlocal entered
        entered = True
        result = scope.run_pass(body, {**data, **carried})
        return {key: result.get(key, value) for key, value in carried.items()}

    start = {key: data[key] for key in body.gives if key in data}
    carrier = scope.carrier([body])
    start = map_leaves(framework.detach, start) if body.updates else start
    start, each_pass = (carrier.pack(start), carrier.around(run)) if carrier else (start, run)
    if body.updates:  # The outer scope must not try to differentiate a loop that changes weights.
        with framework.paused(scope.tape):
            result = framework.while_loop(condition, each_pass, start, limit)
    else:
        result = framework.while_loop(condition, each_pass, start, limit)
    data.update(carrier.unpack(result) if carrier else result)
    return entered


def _whole_batch_means(values: Values, call: Call) -> Values:
    """Those of `values` that are single floats, such as losses, each as it would be for the whole batch."""
    framework, one = call.framework, call.framework.ones((), "float32")
    kinds = {key: framework.describe(value) for key, value in values.items() if framework.is_tensor(value)}
    keys = [key for key, (shape, dtype) in kinds.items() if not shape and "float" in dtype]
    if not keys:
        return {}
    present, terms = framework.where(one * call.samples > 0, one, 0.0), []
    for key in keys:
        count = call.counts.get(key)
        if count is None or isinstance(count, Mixed) or (framework.compiles_steps and count is not SUM):
            count = call.samples  # In a graph, a count belongs to the pass that made it.
        weight = present if count is SUM else present * count
        terms += [weight, *framework.scaled([values[key]], weight)]
    sums = call.group.all_reduce(terms)
    return {
        key: total if call.counts.get(key) is SUM else framework.scaled([total], 1 / weight)[0]
        for key, weight, total in zip(keys, sums[::2], sums[1::2], strict=True)
    }


def _any_worker(answer: Any, call: Call) -> Any:
    math = get_math(call.framework.name)
    vote = call.framework.ones((), "float32") * math.convert(math.convert(answer, "bool"), "float32")
    return call.group.all_reduce(call.framework.scaled([call.framework.mean(vote)], call.samples))[0] > 0
