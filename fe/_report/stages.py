"""The stages of a model's training: the epochs in which its rates and its frozen weights stayed the same."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fe._state.describe import describe_each
from fe._state.settings import digest
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.summary import System

Stage = dict[str, Any]


def note_stage(stages: list[Stage], model: Any, system: System) -> None:
    """Add to `stages` how `model` stands after the train steps that have just been taken."""
    handle = handle_of(model)
    before = stages[-1]["last_step"] if stages else 0
    if not handle.built or system.global_step <= before:
        return
    optimizer = getattr(model, "current_optimizer", None) if _is_updated(model, system) else None
    groups = handle.groups(optimizer) if optimizer is not None else []
    trained = set(map(id, handle.trainable())) & {id(weight) for _, weights in groups for weight in weights}
    weights = _parameters(handle)
    frozen = {name: id(weight) not in trained for name, weight in weights.items()}
    facts = {
        "optimizer": type(optimizer).__name__ if groups else None,
        "groups": [_group(handle, settings, [w for w in some if id(w) in trained]) for settings, some in groups],
        "trainable": _size([weight for weight in weights.values() if id(weight) in trained]),
        "frozen_mark": digest(bytes(frozen.values())),  # Keras may name the same layers otherwise after a resume.
    }
    latest = {"last_epoch": system.epoch_idx, "last_step": system.global_step, "frozen": _outermost(frozen)}
    if stages and all(stages[-1][key] == value for key, value in facts.items()):
        stages[-1] = stages[-1] | latest
    else:
        first_step = max(before, system.engine.progress.steps_before) + 1
        stages.append({"first_epoch": system.epoch_idx, "first_step": first_step, **latest, **facts})


def settings_text(settings: Mapping[str, Any]) -> str:
    """An optimizer's settings as one would type them."""
    given = {name: value for name, value in settings.items() if value is not None}
    return ", ".join(f"{name}={value}" for name, value in describe_each(given).items())


def _is_updated(model: Any, system: System) -> bool:
    return bool(system.network.runtime.loss_keys_of(model))


def _parameters(handle: ModelHandle) -> dict[str, Any]:
    """Keras counts batch-norm statistics among the weights, but no optimizer is meant to change them."""
    statistics = set(map(id, handle.statistics()))
    return {name: weight for name, weight in handle.weights().items() if id(weight) not in statistics}


def _group(handle: ModelHandle, settings: Mapping[str, Any], weights: Sequence[Any]) -> dict[str, Any]:
    rate = settings["lr"] if "lr" in settings else handle.get_lr()
    # A Keras schedule is text, and stays among the settings.
    others = {k: v for k, v in settings.items() if k not in ("lr", "learning_rate") or isinstance(v, str)}
    shown = float(f"{rate:.7g}") if math.isfinite(rate) else str(rate)
    return {"parameters": _size(weights), "rate": shown, "settings": settings_text(others)}


def _size(weights: Sequence[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _outermost(frozen: Mapping[str, bool]) -> list[str]:
    """The largest layers that are frozen as a whole, and the frozen weights outside those."""
    paths = {name: ["/".join(name.split("/")[: n + 1]) for n in range(name.count("/") + 1)] for name in frozen}
    trained = Counter(path for name, is_frozen in frozen.items() if not is_frozen for path in paths[name])
    found = (next(path for path in paths[name] if not trained[path]) for name in frozen if frozen[name])
    return [path.replace("/", ".") for path in dict.fromkeys(found)]
