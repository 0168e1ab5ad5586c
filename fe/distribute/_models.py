"""Built models travel as their call of `fe.build` and their state. What refers to one, or to a part, gets the new."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fe._build import build, construct
from fe._state.codec import pack, unpack
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.backend._input_spec import FeInputSpec
from fe.backend._record import records

Address = tuple[int, int, str, int]
"""Which call of `fe.build`, which of its models, which kind of part, and which part of that kind."""

_NOT_SETTINGS = ("name", "built", "training", "model_name", "mixed_precision")


def live_builds() -> list[dict[int, Any]]:
    """For each call of `fe.build`, in order, those of its models that still exist, by position."""
    builds: list[dict[int, Any]] = []
    last = None
    for model, record in list(records.items()):
        if record.model_fn is not None:
            if last is None or record.model_fn is not last.model_fn or record.position <= last.position:
                builds.append({})
            builds[-1][record.position], last = model, record
    return builds


def parts_of(model: Any) -> dict[str, list[Any]]:
    """The objects that belong to `model`, in an order that is the same in any process."""
    handle = handle_of(model)
    return {
        "model": [model],
        "record": [handle.record],
        "layer": list(handle.layers().values()),
        "variable": list(handle.variables().values()),
        "optimizer": handle.optimizers(),
    }


def addresses(builds: Sequence[dict[int, Any]]) -> Iterator[tuple[Any, Address]]:
    """Each part of each model with its address."""
    for number, models in enumerate(builds):
        for position, model in models.items():
            for kind, parts in parts_of(model).items():
                yield from ((part, (number, position, kind, at)) for at, part in enumerate(parts))


@dataclass
class Member:
    """How one model of a call of `fe.build` was set up, and what it holds now."""

    position: int
    optimizer_fn: Any
    name: str
    mixed_precision: Any
    spec: FeInputSpec | None
    state: Any
    """None if the model has not made its weights yet."""

    @classmethod
    def of(cls, model: Any) -> "Member":
        handle = handle_of(model)
        state = [handle.state_dict(), handle.trainable_flags(), list(map(_settings, _layers(handle)))]
        handle.note_modes()
        state.append(handle.record.kept_in_eval)
        record, spec = handle.record, getattr(model, "fe_input_spec", None)
        packed = pack(state) if handle.built else None
        return cls(record.position, record.optimizer_fn, handle.name, model.mixed_precision, spec, packed)

    def load_into(self, model: Any) -> None:
        handle = handle_of(model)
        state, flags, settings, in_eval = unpack(self.state)
        if handle.record.scaler and not state["scaler"]:  # The caller's device needs none.
            state["scaler"] = handle.record.scaler.state_dict()
        try:
            handle.load_state_dict(state)
            handle.set_trainable_flags(flags)
            handle.keep_in_eval(in_eval)
            for layer, values in zip(_layers(handle), settings, strict=True):
                vars(layer).update(values)
        except Exception as error:
            error.add_note(
                f"A worker builds model {self.name!r} again with its model_fn and optimizer_fn, but what they give "
                "does not fit the model as it is now. Make any change to its layers inside model_fn."
            )
            raise


@dataclass
class BuildCall:
    """One call of `fe.build`. A `precision` of True is for the device of the process that makes the models."""

    model_fn: Any
    precision: bool | str
    members: list[Member]

    @classmethod
    def of(cls, models: dict[int, Any]) -> "BuildCall":
        record = handle_of(first := next(iter(models.values()))).record
        precision = first.mixed_precision is True or record.precision or False
        return cls(record.model_fn, precision, [Member.of(model) for model in models.values()])

    def make(self, waiting: list[tuple[Member, Any]]) -> dict[int, Any]:
        """The models by position. One that needs a real batch to make its weights is added to `waiting`, unloaded."""
        made = construct(self.model_fn, self.precision)
        made, models = made if isinstance(made, list | tuple) else [made], {}
        for member in self.members:
            model = models[member.position] = made[member.position]
            build(lambda model=model: model, member.optimizer_fn, None, member.name, self.precision)  # type: ignore[misc]
            handle = handle_of(model)
            handle.record.model_fn, handle.record.position = self.model_fn, member.position
            handle.attach(mixed_precision=member.mixed_precision)
            if member.spec is not None:
                handle.attach(fe_input_spec=member.spec)
            if member.state is not None and _has_weights(handle, member.spec):
                member.load_into(model)
            elif member.state is not None:
                waiting.append((member, model))
        return models


def _has_weights(handle: ModelHandle, spec: FeInputSpec | None) -> bool:
    """Whether the model has its weights, if need be after a call on stand-ins for its inputs."""
    if not handle.built and spec is not None:
        given = spec.get_dummy_input()
        args = handle.arrange(given) if isinstance(given, list) else [given]
        with suppress(Exception):  # Ones do not suit every model. A real batch is tried later.
            handle.check_call(*(([], given) if isinstance(given, dict) else (args, {})))
    return handle_of(handle.model).built


def _layers(handle: ModelHandle) -> list[Any]:
    return [handle.model, *handle.layers().values()]


def _settings(layer: Any) -> dict[str, Any]:
    """The attributes that a script may have set since `model_fn` ran, such as a dropout rate."""
    simple = {name: value for name, value in vars(layer).items() if type(value) in (bool, int, float, str)}
    return {name: value for name, value in simple.items() if name[0] != "_" and name not in _NOT_SETTINGS}
