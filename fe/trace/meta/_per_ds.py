"""Make an ordinary trace report on each data set as well."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from fe._core.data import Data
from fe._core.errors import warn
from fe._core.keys import base_key, ds_key
from fe._core.part import Part
from fe._plan.spec import TraceSpec
from fe._state.attributes import load_attributes, save_attributes
from fe._state.codec import pack, unpack
from fe.trace.metric.metric import Metric, current_ds_id, outputs_per_ds
from fe.trace.trace import Trace

T = TypeVar("T", bound=Trace)


def per_ds(clz: type[T]) -> type[T]:
    """A class decorator: what the trace writes as `key` for all data, it also writes as `key|ds_id` for each data set.

    The class gains the argument `per_ds=True`, unless it has it already. Each named data set gets an instance of its
    own, made with the same arguments, which sees only that data set's batches. So the trace should keep its tallies
    in its attributes, and not write files. Decorate its subclasses too. A `Metric` needs no decorator.

    Args:
        clz: A subclass of Trace.
    """
    if not (isinstance(clz, type) and issubclass(clz, Trace)):
        raise TypeError(f"per_ds decorates a subclass of Trace, but got {clz!r}.")
    signature = inspect.signature(clz.__init__)
    base: Any = clz

    def leads(trace: "PerDs") -> bool:
        """Whether this decorator, rather than one on a subclass, runs the copies of `trace`."""
        return trace.__fe_per_ds_class__ is PerDs and trace.__fe_per_ds_on__ and not issubclass(clz, Metric)

    def hook(name: str) -> Any:
        def run(self: "PerDs", data: Data) -> None:
            before = dict(data) if leads(self) else None
            getattr(base, name)(self, data)
            if before is not None:
                self.__fe_per_ds_copies__.run(self, name, before, data)

        return run

    class PerDs(base):
        __fe_per_ds_on__: bool
        __fe_per_ds_copies__: _Copies
        __fe_per_ds_class__: type

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            trace = super().__new__(cls, *args, **kwargs)
            trace.__fe_per_ds_copies__, trace.__fe_per_ds_on__ = _Copies(args, kwargs), True
            return trace

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if "per_ds" in signature.parameters:
                bound = signature.bind(self, *args, **kwargs)
                bound.apply_defaults()
                wanted = bound.arguments["per_ds"]
            else:
                wanted = kwargs.pop("per_ds", True)
            super().__init__(*args, **kwargs)
            self.per_ds = self.__fe_per_ds_on__ = (
                self.__fe_per_ds_on__ and getattr(self, "per_ds", True) and bool(wanted)
            )

        on_begin, on_end = hook("on_begin"), hook("on_end")
        on_epoch_begin, on_epoch_end = hook("on_epoch_begin"), hook("on_epoch_end")
        on_batch_begin, on_batch_end = hook("on_batch_begin"), hook("on_batch_end")

        def get_outputs(self, ds_ids: str | Iterable[str] | None) -> list[str]:
            keys = super().get_outputs(ds_ids)
            return outputs_per_ds(self, ds_ids, keys) if leads(self) else keys

        def state_dict(self) -> dict[str, Any]:
            own = _attributes(self) if clz.state_dict is Part.state_dict else super().state_dict()
            return {"all": own, **self.__fe_per_ds_copies__.state_dict()} if leads(self) else own

        def load_state_dict(self, state: Mapping[str, Any]) -> None:
            if leads(self):
                self.__fe_per_ds_copies__.load_state_dict(self, state)
                state = state["all"]
            if clz.state_dict is Part.state_dict:
                load_attributes(self, unpack(pack(state)))
            else:
                super().load_state_dict(state)

        def __fe_spec__(self) -> TraceSpec:
            spec = super().__fe_spec__()
            knows = spec.higher_is_better
            return replace(spec, higher_is_better=knows and (lambda key: knows(base_key(key))))

    PerDs.__fe_per_ds_class__ = PerDs
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(PerDs, name, getattr(clz, name))
    return PerDs


class _Copies:
    """A trace's instance for each named data set, made when that data set's first batch arrives."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._traces: dict[str, Trace] = {}
        self._in_epoch: list[str] = []

    def run(self, owner: Trace, hook: str, before: Mapping[str, Any], data: Data) -> None:
        """Pass a hook on. Copies see the data as it was `before` the owner wrote to it."""
        ds_ids: Iterable[str] = ()
        if hook == "on_begin":
            self._traces = {}
        elif hook == "on_epoch_begin":
            self._in_epoch = []
        elif hook == "on_epoch_end":
            ds_ids = self._in_epoch
        elif hook == "on_end":
            ds_ids = self._traces
        elif ds_id := current_ds_id(owner):
            if ds_id not in self._in_epoch:
                self._in_epoch.append(ds_id)
                self._get(owner, ds_id).on_epoch_begin(Data())
            ds_ids = [ds_id]
        for ds_id in ds_ids:
            own = Data(before)
            getattr(self._get(owner, ds_id), hook)(own)
            for key in own:
                if key in own.read_logs():
                    data.write_with_log(ds_key(key, ds_id), own[key])
                elif key not in before or own[key] is not before[key]:
                    data.write_without_log(ds_key(key, ds_id), own[key])

    def state_dict(self) -> dict[str, Any]:
        return {"by_ds": {name: t.state_dict() for name, t in self._traces.items()}, "in_epoch": list(self._in_epoch)}

    def load_state_dict(self, owner: Trace, state: Mapping[str, Any]) -> None:
        self._traces, self._in_epoch = {}, list(state["in_epoch"])
        for ds_id, part in state["by_ds"].items():
            self._get(owner, ds_id).load_state_dict(part)

    def _get(self, owner: Any, ds_id: str) -> Trace:
        new = ds_id not in self._traces
        if new:
            trace = self._traces[ds_id] = owner.__new__(type(owner))
            trace.__fe_per_ds_on__, trace.__fe_origin__ = False, owner.__fe_origin__
            trace.__init__(*self._args, **self._kwargs)
        trace = self._traces[ds_id]
        if hasattr(owner, "system"):
            trace.system = owner.system
        if new:
            trace.on_begin(Data())
        return trace


def _attributes(trace: Trace) -> dict[str, Any]:
    """A copy of the state of a trace that has no `state_dict`."""
    saved, lost = save_attributes(trace)
    if lost:
        warn(
            f"{type(trace).__name__} cannot save {', '.join(lost)}, which are not plain data. If they change during a "
            "run, define state_dict and load_state_dict."
        )
    return unpack(pack(saved))
