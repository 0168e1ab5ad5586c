"""What ops, traces and slicers share: keys, a mode and ds_id filter, state, and the line that made them."""

import difflib
import inspect
import re
from collections.abc import Mapping
from typing import Any, Self

from fe._core.errors import warn
from fe._core.keys import Keys, parse_keys
from fe._core.modes import Phase, parse_ds_ids, parse_modes, selects
from fe._core.origin import Origin, user_origin


class Described:
    """Remembers the line and the arguments that made it, for error messages, reports and exports."""

    __fe_origin__: Origin
    __fe_arguments__: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        made.__fe_origin__, made.__fe_arguments__ = user_origin(), (args, kwargs)
        return made


class Part(Described):
    """A piece of the graph that reads and writes named keys."""

    def __init__(self, inputs: Keys = None, outputs: Keys = None, mode: Keys = None, ds_id: Keys = None) -> None:
        self.inputs = parse_keys(inputs, "inputs")
        self.outputs = parse_keys(outputs, "outputs")
        self.mode = parse_modes(mode)
        self.ds_id = parse_ds_ids(ds_id)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_ours(cls):
            _warn_of_misnamed_methods(cls)

    def state_dict(self) -> dict[str, Any]:
        """A copy of what changes during a run: nested dicts and lists of numbers, strings, None and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""


def is_active(part: Part, phase: Phase) -> bool:
    """Whether the mode and ds_id of `part` let it run in `phase`."""
    return selects(part.mode, phase.mode) and selects(part.ds_id, phase.ds_id)


def made_with(part: Described) -> dict[str, Any]:
    """The arguments that `part` was made with by name, those left at their defaults too."""
    args, kwargs = getattr(part, "__fe_arguments__", ((), {}))
    try:
        bound = inspect.signature(type(part).__init__).bind(part, *args, **kwargs)
    except (TypeError, ValueError):
        return {**{f"argument {number}": value for number, value in enumerate(args, 1)}, **kwargs}
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
            named[name] = value
    return named


def is_ours(item: Any) -> bool:
    """Whether a class or function is part of fe, and not a user's."""
    return str(getattr(item, "__module__", "")).partition(".")[0] == "fe"


def _warn_of_misnamed_methods(kind: type) -> None:
    """A misspelt `forward`, or a hook under another library's name, would otherwise just never run."""
    inherited = {name for base in kind.__mro__[1:] for name in vars(base)}
    called = [name for name in sorted(inherited) if name[0] != "_" and inspect.isfunction(getattr(kind, name, None))]
    hooks = [name for name in called if name.startswith("on_") and is_ours(getattr(kind, name))]
    methods = {name: item for name, item in vars(kind).items() if inspect.isfunction(item)}
    used = {name for item in methods.values() for name in item.__code__.co_names}
    for name in sorted(methods.keys() - inherited - used):
        near = difflib.get_close_matches("forward" if name in ("call", "__call__") else name, called, 1, 0.85)
        if hooks and re.fullmatch(r"on_\w*(begin|start|end)", name):
            warn(f"fe never calls {kind.__name__}.{name}. Name it after a hook: {', '.join(hooks)}.")
        elif near and name.lstrip("_") not in called and is_ours(getattr(kind, near[0])):
            warn(f"fe never calls {kind.__name__}.{name}. Did you mean {near[0]!r}?")


def made_at(part: Described) -> str:
    """A line for an error message that shows where `part` was constructed."""
    return f"{type(part).__name__} was made at {part.__fe_origin__}"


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
