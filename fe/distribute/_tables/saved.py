"""The file that `TorchEstimator.save` writes: one safetensors file, with JSON in its header."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors
import safetensors.numpy

from fe._core.codec import NotPlain
from fe._core.errors import CheckpointError
from fe._core.files import Location, PathLike, as_path, atomic_path, local_copy
from fe._core.formats import check_format
from fe._state.codec import Arrays, pack, unpack
from fe.backend._dispatch import handle_of
from fe.dataset._files import existing_file

KIND, FORMAT = "fe TorchEstimator", 1


def write(path: PathLike | Location, models: Sequence[Any], progress: Mapping[str, Any]) -> Location:
    """Store the models, their optimizers and `progress`."""
    path = as_path(path)
    if path.is_dir():
        raise IsADirectoryError(f"save writes one file, but {path} is a folder. Try {path / 'model.safetensors'}.")
    if not all(handle_of(model).built for model in models):
        raise CheckpointError("A lazy layer has not made its weights yet, so there is nothing to save. Call fit first.")
    described = [{**handle_of(model).state_dict(), "optimizer": _optimizer_name(model)} for model in models]
    try:
        state, arrays = pack({**progress, "models": described})
    except NotPlain as error:
        raise CheckpointError(f"The state of a model, an optimizer or a scheduler cannot be saved: {error}.") from None
    text = json.dumps(state, allow_nan=False)
    header = {"kind": KIND, "format_version": str(FORMAT), "fe_version": sys.modules["fe"].__version__}
    with atomic_path(path) as temporary:
        safetensors.numpy.save_file(arrays, temporary, {**header, "state": text, "sha256": _digest(text, arrays)})
    return path


def read_into(path: PathLike, models: Sequence[Any]) -> dict[str, Any]:
    """Load the models and their optimizers, and return the progress. If the file does not fit, nothing changes."""
    state = _read(existing_file(path))
    saved, handles = state.pop("models"), [handle_of(model) for model in models]
    if difference := _difference(saved, models):
        raise CheckpointError(
            f"{path} is from another setup: {difference}. Give this TorchEstimator the same model and optimizer, or "
            "no optimizer to restore the weights alone."
        )
    for handle, own in zip(handles, saved, strict=True):
        if not handle.built:  # Lazy layers take their shapes from the file.
            handle.model.load_state_dict(own["model"]["stored"])
        # Where either side has no optimizer, this one's stays as it is.
        both = own["optimizers"] and handle.optimizers()
        handle.load_state_dict(own if both else {**own, "optimizers": handle.state_dict()["optimizers"]})
    return state


def _read(path: str) -> dict[str, Any]:
    try:
        with local_copy(path) as local, safetensors.safe_open(local, "np") as file:
            header = file.metadata() or {}
            if header.get("kind") != KIND:
                raise CheckpointError(f"{path} was not written by TorchEstimator.save.")
            version = int(header["format_version"])
            check_format(path, "TorchEstimator", version, FORMAT, header.get("fe_version"), CheckpointError)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if _digest(header["state"], arrays) != header["sha256"]:
                raise ValueError("it does not match its checksum")
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged, or was not written by TorchEstimator.save: {error}") from error
    return unpack((json.loads(header["state"]), arrays))


def _digest(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _optimizer_name(model: Any) -> str | None:
    optimizer = model.optimizer
    return optimizer and f"{type(optimizer).__name__} of {[len(group['params']) for group in optimizer.param_groups]}"


def _difference(saved: Sequence[Mapping[str, Any]], models: Sequence[Any]) -> str:
    if len(saved) != len(models):
        return f"it has {len(saved)} model(s), not {len(models)}"
    for own, model in zip(saved, models, strict=True):
        then, now = own["model"]["stored"], model.state_dict()
        if odd := sorted(then.keys() ^ now.keys()):
            return f"only {'the file' if odd[0] in then else 'the model'} has {odd[0]!r}"
        if handle_of(model).built:
            for name, weight in model.named_parameters():
                if then[name].shape != weight.shape:
                    return f"{name!r} has the shape {tuple(then[name].shape)} in it, but {tuple(weight.shape)} here"
        if len({own["optimizer"], _optimizer_name(model)} - {None}) > 1:
            return f"its optimizer is {own['optimizer']} weights, but this one is {_optimizer_name(model)}"
    return ""
