"""What ops, traces and slicers share: keys, a mode and ds_id filter, state, and the line that made them."""

from collections.abc import Mapping
from typing import Any, Self

from fe._core.keys import Keys, parse_keys
from fe._core.modes import Phase, parse_ds_ids, parse_modes, selects
from fe._core.origin import Origin, user_origin


class Described:
    """Remembers the line and the arguments that made it, for error messages, reports and exports."""

    _origin: Origin
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        made._origin, made._arguments = user_origin(), (args, kwargs)
        return made


class Part(Described):
    """A piece of the graph that reads and writes named keys."""

    def __init__(self, inputs: Keys = None, outputs: Keys = None, mode: Keys = None, ds_id: Keys = None) -> None:
        self.inputs = parse_keys(inputs, "inputs")
        self.outputs = parse_keys(outputs, "outputs")
        self.mode = parse_modes(mode)
        self.ds_id = parse_ds_ids(ds_id)

    def state_dict(self) -> dict[str, Any]:
        """A copy of what changes during a run: nested dicts and lists of numbers, strings, None and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""

    def _is_active(self, phase: Phase) -> bool:
        return selects(self.mode, phase.mode) and selects(self.ds_id, phase.ds_id)


def made_at(part: Part) -> str:
    """A line for an error message that shows where `part` was constructed."""
    return f"{type(part).__name__} was made at {part._origin}"


def check_part(part: Any, kind: type[Part], argument: str) -> None:
    """Refuse something in the list `argument` that is not a constructed `kind`."""
    if isinstance(part, type) and issubclass(part, kind):
        raise TypeError(f"{argument} holds the class {part.__name__}. Pass an instance: {part.__name__}(...).")
    if not isinstance(part, kind):
        found = f"{type(part).__module__}.{type(part).__name__}"
        where = f"\n{made_at(part)}" if isinstance(part, Part) else ""
        raise TypeError(
            f"{argument} takes {kind.__name__}s, but got a {found}. NumpyOps go in Pipeline(ops=...) or "
            f"Network(pops=...), TensorOps in Network(ops=...) and Traces in Estimator(traces=...).{where}"
        )
    if not hasattr(part, "ds_id"):
        raise TypeError(f"{type(part).__name__}.__init__ must call super().__init__(...).\n{made_at(part)}")
