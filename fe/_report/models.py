"""Each model's layers, parameter counts, optimizers and weight hash."""

import hashlib
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._core.nest import map_leaves
from fe._core.secrets import mask_text
from fe._report.graph import spec_of, spec_text
from fe._report.stages import settings_text
from fe._state.describe import describe, describe_error
from fe._step.dry_run import leaving_no_mark
from fe.backend._dispatch import handle_of, to_number
from fe.backend._handle import ModelHandle
from fe.network import Network

_PASSES = 60
"""The most forward passes spent on finding which of a model's layers it never calls."""


def hash_weights(model: Any) -> str | None:
    """The SHA-256 of what a weights file would hold, whatever the layers are called. None before there are weights."""
    handle, digest = handle_of(model), hashlib.sha256()
    if not handle.built:
        return None
    for variable in handle.variables().values():
        if getattr(variable, "name", None) != "seed_generator_state":  # Keras does not save that of dropout.
            values = np.asarray(to_number(variable), order="C")
            digest.update(f"{values.dtype.str}{values.shape}".encode())
            digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def hash_models(network: Network) -> dict[str, str | None]:
    """The hash of each model of a Network, by name."""
    return {name: hash_weights(model) for name, model in named_models(network).items()}


def named_models(network: Network) -> dict[str, Any]:
    """The models by name. Namesakes are numbered."""
    found: dict[str, Any] = {}
    for number, model in enumerate(network.runtime.models(), 1):
        name = handle_of(model).name
        found[f"{name} ({number})" if name in found else name] = model
    return found


def describe_model(name: str, model: Any, network: Network) -> dict[str, Any]:
    """The model as it is now. It is run on a dummy input for its shapes, which leaves no mark."""
    handle = handle_of(model)
    weights = handle.weights() if handle.built else {}
    counts: Counter[str] = Counter()
    for path, weight in weights.items():
        counts[path.rpartition("/")[0]] += math.prod(weight.shape)
    layers = {path: layer for path, layer in handle.layers().items() if type(layer).__name__ != "InputLayer"}
    parents = {path.replace(".", "/").rpartition("/")[0] for path in layers}
    own = {path: counts[path] or counts[path.replace(".", "/")] for path in layers}
    layers = {path: layer for path, layer in layers.items() if own[path] or path.replace(".", "/") not in parents}
    inputs, shapes, error = None, {}, None
    try:
        if (spec := getattr(model, "fe_input_spec", None)) is not None and handle.built:
            with leaving_no_mark(network.runtime, handle.framework), handle.framework.recording(False):
                dummy = spec.get_dummy_input()
                inputs = _shapes_text(dummy)
                shapes = _output_shapes(handle, dummy, layers)
    except Exception as failure:
        error = describe_error(failure)
    return {
        "name": name,
        "class": type(model).__name__,
        "model_fn": describe(handle.record.model_fn),
        "sources": _sources(handle),
        "loaded_from": handle.record.loaded_from
        if handle.built and handle.mark() == handle.record.loaded_mark
        else None,
        "stages": [],
        "precision": handle.record.precision or handle.float_type(),
        "optimizers": [_optimizer(handle, optimizer) for optimizer in handle.optimizers()],
        "shortcuts": handle.shortcuts(),
        "optimizer_fn": describe(handle.record.optimizer_fn),
        "parameters": sum(counts.values()),
        "trainable": sum(math.prod(weight.shape) for weight in handle.trainable()) if handle.built else 0,
        "input": inputs,
        "layers": [
            {"name": path, "class": type(layer).__name__, "output": shapes.get(path), "parameters": own[path]}
            for path, layer in layers.items()
        ],
        "error": error,
        "initial_weights": hash_weights(model),
        "final_weights": None,
    }


def _optimizer(handle: ModelHandle, optimizer: Any) -> str:
    groups = [settings_text(settings) for settings, _ in handle.groups(optimizer)]
    numbered = (f"group {number}: " * (len(groups) > 1) + text for number, text in enumerate(groups, 1))
    return f"{type(optimizer).__name__}({'; '.join(numbered)})"


def _sources(handle: ModelHandle) -> list[dict[str, Any]]:
    """The name and revision of each Hugging Face model within this one."""
    configs = (getattr(layer, "config", None) for layer in (handle.model, *handle.layers().values()))
    found: dict[str, str | None] = {}
    for config in configs:
        if isinstance(name := getattr(config, "name_or_path", None), str) and name:
            found[name] = found.get(name) or getattr(config, "_commit_hash", None)
    return [{"name": mask_text(name), "revision": found[name], "cached": _cached_revisions(name)} for name in found]


def _cached_revisions(name: str) -> list[str]:
    """The revisions of a model in Hugging Face's cache. Recent releases of transformers forget which they loaded."""
    constants = sys.modules.get("huggingface_hub.constants")
    if constants is None or Path(name).exists():
        return []
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return sorted({path.parent.name for path in snapshots.glob("*/*") if path.suffix in (".safetensors", ".bin")})


def _output_shapes(handle: ModelHandle, dummy: Any, layers: dict[str, Any]) -> dict[str, str]:
    """A call that taps a layer which is never run fails as a whole, so such a group is tried again in halves."""
    args, kwargs = handle.arrange(dummy if isinstance(dummy, list) else [dummy]), {}
    if isinstance(dummy, dict) and set(dummy) <= {parameter.name for parameter in handle.call_parameters()}:
        args, kwargs = [], dummy
    shapes: dict[str, str] = {}
    groups = [list(layers)]
    for _ in range(_PASSES):
        if not groups:
            break
        group = groups.pop()
        try:
            outputs = handle.call(args, kwargs, False, [layers[path] for path in group])[1]
            shapes |= zip(group, map(_shapes_text, outputs), strict=True)
        except GraphError:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]] if len(group) > 1 else []
    return shapes


def _shapes_text(value: Any) -> str:
    found: list[str] = []
    map_leaves(lambda leaf: found.append(spec_text(spec_of(leaf))) if hasattr(leaf, "shape") else None, value)
    return ", ".join(found)
