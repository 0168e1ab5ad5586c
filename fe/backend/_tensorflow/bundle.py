"""A Keras model in a bundle: its `.keras` file, and the import paths of what Keras does not define."""

import inspect
import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import keras

from fe.backend._tensorflow.handle import KerasHandle

_FILE = "model.keras"
_OWN = ("keras", "builtins")
_SETTINGS = (keras.initializers.Initializer, keras.regularizers.Regularizer, keras.constraints.Constraint)


def watching(model: Any) -> AbstractContextManager[None]:
    """A Keras model is stored as its layers, so its calls need not be watched."""
    return nullcontext()


def dump(
    handle: KerasHandle, calls: None, taps: Sequence[Any], refer: Callable[[Any], str]
) -> tuple[dict[str, Any], dict[str, bytes], list[int]]:
    """A description of the model, its files, and where the layers `taps` stand among those of the restored model."""
    layers = list(handle.layers().values())
    custom = {}
    for layer in (handle.model, *layers):
        for part in _code_of(layer):
            if str(part.__module__).partition(".")[0] not in (*_OWN, "fe"):
                try:
                    custom[keras.saving.get_registered_name(part)] = refer(part)
                except ValueError as error:
                    raise ValueError(f"in its layer {layer.name!r}, {error}") from None
    with tempfile.TemporaryDirectory() as folder, handle._bare():
        try:
            handle.model.save(path := Path(folder, _FILE))
        except (NotImplementedError, TypeError) as error:
            raise ValueError(f"Keras cannot save it. Give its layers a get_config method. {error}") from error
        files = {_FILE: path.read_bytes()}
    positions = [next(at for at, layer in enumerate(layers) if layer is tap) for tap in taps]
    return {"keras_version": keras.__version__, "custom": custom}, files, positions


def restore(description: Mapping[str, Any], files: Mapping[str, bytes], resolve: Callable[[str], Any]) -> Any:
    """The model that `dump` stored. Nothing outside Keras and fe is imported, except through `resolve`."""
    custom = {name: resolve(path) for name, path in description["custom"].items()}
    with zipfile.ZipFile(io.BytesIO(files[_FILE])) as archive:
        config = json.loads(archive.read("config.json"))
    for module, name in _classes_in(config):
        if module.startswith("fe.layers.tensorflow."):
            __import__(module)  # This registers its layers with Keras.
        elif module.partition(".")[0] not in _OWN and not custom:
            custom[name] = resolve(f"{module}:{name}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE).write_bytes(files[_FILE])
        try:
            return keras.saving.load_model(Path(folder, _FILE), custom_objects=custom, compile=False, safe_mode=True)
        except (TypeError, ValueError) as error:
            fix = "Give each class of your own a get_config that returns all its arguments."
            if description.get("keras_version") != keras.__version__:
                fix = "A newer Keras may write arguments that an older one does not know."
            raise ValueError(
                f"Keras cannot make the model again from its configuration. {fix} Keras says: {error}"
            ) from error


def _code_of(layer: Any) -> Iterator[Any]:
    """The classes and functions that a layer's configuration names."""
    yield type(layer)
    if isinstance(layer, keras.layers.Lambda):
        yield layer.function
    for name, value in vars(layer).items():
        if isinstance(value, _SETTINGS):
            yield type(value)
        elif inspect.isfunction(value) and name.endswith(("activation", "initializer", "regularizer", "constraint")):
            yield value


def _classes_in(config: Any) -> Iterator[tuple[str, str]]:
    if isinstance(config, dict) and isinstance(config.get("module"), str) and "class_name" in config:
        yield config["module"], str(config["config" if config["class_name"] == "function" else "class_name"])
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _classes_in(item)
