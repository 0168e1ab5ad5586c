"""The base of all ops, and how their inputs and outputs travel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from fe._core.errors import GraphError
from fe._core.keys import Keys
from fe._core.part import Part
from fe._plan.spec import Draws, OpSpec

__all__ = ["Op"]


_PLAIN = OpSpec()
_AnOp = TypeVar("_AnOp", bound="Op")


class Op(Part):
    """Reads keys and writes keys.

    Args:
        inputs: A key, whose value `forward` gets bare, or a list of keys, whose values it gets as a list.
        outputs: A key, for which `forward` returns a bare value, or a list of keys, for which it returns a list.
        mode: The modes to run in: "train", "eval", "test", "infer", or negated, as in "!train". None means all.
        ds_id: The data sets to run on, by name or negated. None means all.
    """

    def __init__(self, inputs: Keys = None, outputs: Keys = None, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.in_list = not isinstance(inputs, str | None)
        self.out_list = not isinstance(outputs, str | None)

    def __fe_spec__(self) -> OpSpec:
        return _PLAIN


def random_op(when: Draws) -> Callable[[type[_AnOp]], type[_AnOp]]:
    """A class decorator that sets `OpSpec.draws`, for an op and its subclasses."""

    def declare(kind: type[_AnOp]) -> type[_AnOp]:
        inherited = kind.__fe_spec__
        kind.__fe_spec__ = lambda self: replace(inherited(self), draws=when)  # type: ignore[method-assign]
        return kind

    return declare


def read_inputs(op: Op, data: Mapping[str, Any]) -> Any:
    """What `op.forward` takes: a list of values, a bare one, or None."""
    if op.in_list or len(op.inputs) > 1:
        return [data[key] for key in op.inputs]
    return data[op.inputs[0]] if op.inputs else None


def name_outputs(op: Op, given: Any, result: Any) -> dict[str, Any]:
    """What `op.forward` returned for the inputs `given`, by output key. Raises if the counts differ."""
    keys = op.outputs
    if not keys:
        if result is None:
            return {}
        values = result if isinstance(result, list | tuple) else [result]
        passed = given if isinstance(given, list) else [given]
        if any(hasattr(value, "shape") and all(value is not item for item in passed) for value in values):
            raise _wrong_count(op, len(values))
        return {}
    if result is None:
        raise _wrong_count(op, 0)
    if op.out_list or len(keys) > 1:
        values = result if isinstance(result, list | tuple) else [result]
        if len(values) != len(keys):
            raise _wrong_count(op, len(values))
        return dict(zip(keys, values, strict=True))
    if type(result) is tuple and len(result) > 1 and all(len(getattr(item, "shape", ())) for item in result):
        raise _wrong_count(op, len(result))
    return {keys[0]: result}


def _wrong_count(op: Op, count: int) -> GraphError:
    """The error for an op that returned `count` values."""
    declared = len(op.outputs)
    return GraphError(
        f"{type(op).__name__} returned {count} value{'s' * (count != 1)}, but has {declared} "
        f"output{'s' * (declared != 1)}: {op.outputs}. Give `outputs` one key for each value that it returns."
    )
