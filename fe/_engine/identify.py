"""Read a run's identity from its live parts."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.files import as_text, is_uri, shown
from fe._core.modes import selects
from fe._core.nest import leaves
from fe._core.part import Described, Part, is_ours
from fe._core.seeds import get_seed
from fe._data.entry import DataEntry
from fe._engine.parts import RunParts
from fe._plan.node import walk
from fe._state.attributes import defines_state, save_attributes, save_layer_attributes
from fe._state.describe import SCALARS, live_arguments
from fe._state.identity import Entry, Identity
from fe._state.settings import PATH, digest, setting_text
from fe._state.visible import texts_of
from fe.backend._dispatch import MODULES
from fe.backend._handle import ModelHandle
from fe.dataset._fingerprint import fingerprint
from fe.op.op import Op
from fe.schedule.schedule import Scheduler, all_values
from fe.summary import System

_MODES = ("train", "eval")
"""What only tests or predicts is no part of the identity."""
_LAYER_OPTION = re.compile(
    r"(\w+_)?(activation|regularizer|constraint|padding)|(padding_|merge_)?mode|strides?|dilation(_rate)?|"
    r"(kernel|pool|output)_size|data_format|interpolation|nonlinearity|approximate"
)
"""The options of a layer, other than plain numbers, that change what it computes while its weights still fit."""


def identify(system: System, parts: RunParts, data: bool = True) -> Identity:
    """The identity of the run as its parts are now. Without `data`, the facts about that are left out."""
    names = {id(handle.model): f"<{name}>" for name, handle in parts.models.items()}
    names |= {id(part): type(part).__name__ for part in (*parts.ops.values(), *parts.traces.values())}
    ops = {place: op for place, op in parts.ops.items() if _modes_of(op)}
    return Identity(
        get_seed(),
        data_facts(system, parts.sources) if data else {},
        {name: _model(handle, system) for name, handle in parts.models.items()},
        {place: _part(op, names, parts) for place, op in ops.items()},
        {place: _part(trace, names, parts) for place, trace in parts.traces.items()},
    )


def data_facts(system: System, sources: Mapping[str, DataEntry], modes: Sequence[str] = _MODES) -> dict[str, str]:
    """What decides the batches of the training and its evaluations, or of other `modes`."""
    pipeline = system.pipeline
    facts: dict[str, str] = {}
    prints: dict[int, dict[str, str]] = {}
    for name, source in sources.items():
        if (mode := name.split()[0]) not in modes:
            continue
        found = prints[id(source.given)] = prints.get(id(source.given)) or fingerprint(source.given)
        facts |= {f"{'length' if fact == 'rows' else fact} of {name}": text for fact, text in found.items()}
        if source.presharded:
            facts[f"streams of {name}"] = f"one for each of {source.presharded[1]} workers"
        if (rows := source.rows()) is not None:
            facts[f"validation_split of {name}"] = f"{len(rows)} rows {digest(np.asarray(rows, np.int64).tobytes())}"
        size = pipeline.batch_size.get(mode) if isinstance(pipeline.batch_size, Mapping) else pipeline.batch_size
        facts[f"batch size of {name}"] = setting_text("", size, {})
        steps, most = system.engine.duration.length(mode)
        facts |= {f"{mode}_steps_per_epoch": str(steps), f"max_{mode}_steps_per_epoch": str(most)}
    if pipeline.runtime.balance:
        facts["balance"] = pipeline.runtime.balance
    return {**facts, "shuffle": str(pipeline.runtime.shuffle)}


def _modes_of(item: Any) -> list[str]:
    return [mode for mode in _MODES if any(selects(part.mode, mode) for part in all_values([item]))]


def _part(part: Described, names: Mapping[int, str], parts: RunParts) -> Entry:
    given = live_arguments(part) if not isinstance(part, Part) or part is not parts.traces["means"] else {}
    known = texts_of([part])
    settings = {name: setting_text(name, value, names, known) for name, value in given.items()}
    paths = [given[name] for name, text in settings.items() if text == PATH and given[name]]
    paths = [shown(as_text(path)) if is_uri(path) else os.path.abspath(path) for path in paths]
    entry = Entry(type(part).__name__, settings, label=digest(repr(paths)))
    if isinstance(part, Scheduler) or not isinstance(part, Part):
        return entry
    models = [text for text in settings.values() if text.startswith("<model ")]
    keys = part.inputs if isinstance(part, Op) or not models else []  # A trace's may be named after its model.
    entry.role = ", ".join([*models, *keys, *(settings[name] for name in ("metric",) if name in settings and models)])
    if isinstance(part, Op):
        entry.role += f" for {', '.join(part.outputs)}" * bool(part.outputs)
        settings["mode"] = ", ".join(_modes_of(part))
    elif not models:
        entry.role += f" for {', '.join(part.outputs)} in {', '.join(sorted(part.mode | part.ds_id))}"
    if not (is_ours(type(part)) or defines_state(type(part))):
        values = save_attributes(part, [handle.model for handle in parts.models.values()])[0]["values"]
        entry.start = {name: setting_text(name, value, {}, known) for name, value in values.items()}
        if isinstance(part, Op):
            settings |= {
                name: text
                for name, text in entry.start.items()
                if _is_setting(name, values[name]) and name not in given
            }
    return entry


def _is_setting(name: str, value: Any) -> bool:
    """Without a seed, a list or a dict may have been drawn at random, as a permutation is, and so counts as state."""
    items = list(leaves(value)) if get_seed() is not None else [value]
    return bool(items) and all(isinstance(item, SCALARS) for item in items) and not name.startswith("_")


def _of_one_adapter(value: Any) -> Any:
    return next(iter(value.values()), value) if isinstance(value, dict) else value


def _model(handle: ModelHandle, system: System) -> Entry:
    users = [op for op in walk(system.network.ops) if not op.__fe_spec__().body]
    keys = [key for op in users if handle.model in op.get_fe_models() for key in (*op.outputs, *op.get_fe_loss_keys())]
    settings = {"framework": MODULES[handle.framework.name], "mixed precision": str(handle.record.precision)}
    entry = Entry(
        type(handle.model).__name__, settings, ", ".join(sorted(set(keys))), handle.name * handle.record.named
    )
    if not handle.built:
        return entry
    for name, weight in handle.named_weights().items():
        shape, dtype = handle.framework.describe(weight)
        settings[f"weight {name}"] = f"{dtype} {tuple(map(int, shape))}"  # type: ignore[arg-type]
    optimizers = {id(optimizer): type(optimizer).__name__ for optimizer in handle.optimizers()}
    settings["optimizer"] = setting_text("", getattr(handle.model, "optimizer", None), optimizers)
    settings |= {name: setting_text(name, value, {}) for name, value in handle.optimizer_settings().items()}
    layers = [handle.model, *handle.layers().values()]
    settings["layers"] = setting_text("", [type(layer).__name__ for layer in layers[1:]], {})
    for number, layer in enumerate(layers):
        options = {name: value for name, value in vars(layer).items() if _LAYER_OPTION.fullmatch(name)}
        title = f"{type(layer).__name__} (layer {number})"
        settings |= {f"{title}.{name}": setting_text(name, value, {}) for name, value in options.items()}
    for at, values in save_layer_attributes(handle).items():
        texts = {name: setting_text(name, value, {}, frozenset()) for name, value in values.items()}
        entry.start |= {f"{at}.{name}": text for name, text in texts.items()}
        title = f"{type(layers[int(at)]).__name__} (layer {at})"
        if handle.record.base:  # peft keeps each option of a layer, such as LoRA's scaling, in a dict by adapter.
            values = {name: _of_one_adapter(value) for name, value in values.items()}
        settings |= {f"{title}.{name}": text for name, text in texts.items() if _is_setting(name, values[name])}
    entry.start |= {"trainable": "".join("01"[flag] for flag in handle.own_flags()), "weights": handle.mark()}
    return entry
